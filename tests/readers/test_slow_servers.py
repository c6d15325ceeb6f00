"""A web server on loopback that is slow, stalls, breaks off or wants a signature. The time-outs are shortened."""

import http.server
import re
import threading
import time
from urllib.parse import urlsplit

import pytest
from helpers import results, snapshot
from layouts import tar

from common.errors import RunError, UsageError
from readers import remote

CONTENT = bytes(range(256)) * 64


class Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server, address = self.server, urlsplit(self.path)
        if status := server.status or (403 if address.query != server.query else 0):
            return self.send_error(status)
        body = server.files[address.path]
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")) if server.ranges else None
        if wanted:
            body = body[int(wanted[1]) : int(wanted[2] or len(body)) + 1]
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            server.send(self.wfile, body)


@pytest.fixture
def server(monkeypatch):
    import fsspec.implementations.http

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files, server.status, server.query, server.ranges = {"/a.tar": CONTENT}, 0, "", True
    server.send, server.address = lambda file, body: file.write(body), f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setattr(remote, "SILENCE_S", 0.5, raising=False)
    monkeypatch.setattr(remote, "PATIENCE_S", 1.0)
    monkeypatch.setenv("PLAINLOOP_LOGINS", "{}")
    # aiohttp's own limit for a whole answer is shortened alike.
    monkeypatch.setattr("aiohttp.client.DEFAULT_TIMEOUT", fsspec.implementations.http.aiohttp.ClientTimeout(total=1))
    fsspec.implementations.http.HTTPFileSystem.clear_instance_cache()
    yield server
    server.shutdown()
    server.server_close()
    fsspec.implementations.http.HTTPFileSystem.clear_instance_cache()


def download(server, file):
    (shard,) = remote.list_shards(f"{server.address}/a.tar")
    remote.retrying(shard.address, lambda: shard.download(file))
    return file.read_bytes()


def test_a_slow_download_goes_on_for_as_long_as_it_takes(server, tmp_path, capsys):
    def trickle(file, body):
        for start in range(0, len(body), 1024):
            file.write(body[start : start + 1024])
            time.sleep(0.1)

    server.send = trickle
    assert download(server, tmp_path / "copy") == CONTENT


def test_one_that_keeps_breaking_off_goes_on_from_where_it_was(server, tmp_path):
    server.send = lambda file, body: (file.write(body[:3000]), time.sleep(0.05))
    assert download(server, tmp_path / "copy") == CONTENT


def test_without_ranges_it_starts_again(server, tmp_path):
    lengths = iter([3000])
    server.ranges, server.send = False, lambda file, body: (file.write(body[: next(lengths, None)]), time.sleep(0.05))
    assert download(server, tmp_path / "copy") == CONTENT


def test_a_stall_is_noticed_and_named(server, tmp_path, capsys):
    server.send, began = lambda file, body: time.sleep(5), time.monotonic()
    with pytest.raises(RunError, match=r"cannot read .*a\.tar: the server has stopped answering"):
        download(server, tmp_path / "copy")
    assert time.monotonic() - began < 4 and "warning: cannot fetch" in capsys.readouterr().out


def test_retries_count_from_the_first_failure(server):
    outcomes = iter([OSError("reset"), OSError("reset"), "done"])

    def attempt():
        outcome = next(outcomes)
        time.sleep(0 if attempt.tried else 1.5 * remote.PATIENCE_S)
        attempt.tried = True
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    attempt.tried = False
    assert remote.retrying("a shard", attempt) == "done"


def test_so_they_do_for_a_run_that_has_waited_long_for_a_shard(server, tmp_path, monkeypatch):
    from readers.cache import RemoteTar
    from readers.read_ahead import Fetcher, Piece

    def late_failure(block, file):
        monkeypatch.setattr(RemoteTar, "write_whole", write_whole)
        time.sleep(1.5 * remote.PATIENCE_S)
        raise OSError("reset")

    write_whole = RemoteTar.write_whole
    monkeypatch.setattr(RemoteTar, "write_whole", late_failure)
    monkeypatch.setenv("PLAINLOOP_LAUNCH", "slow")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    piece = Piece(RemoteTar("", *remote.list_shards(f"{server.address}/a.tar")[0]))
    fetcher = Fetcher(1e6)
    fetcher.want("training", [piece])
    try:
        fetcher.wait(piece, lambda: None)
    finally:
        fetcher.close()
    assert [path.read_bytes() for path in tmp_path.rglob("whole")] == [CONTENT]


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("name", ["a.tar", "shards/", "shards/*.tar", "{a,b}.tar"])
def test_a_refusal_is_not_called_a_missing_file(status, name, server):
    server.status = status
    with pytest.raises(UsageError, match=f"{status}.*Check your credentials"):
        remote.list_shards(f"{server.address}/{name}")


def test_a_signed_address_trains_and_its_signature_is_kept_nowhere(server, finetune, tmp_path, capsys):
    for number, split in enumerate(["train", "val"]):
        photos = sorted((finetune.photos / split).rglob("*.jpg"))
        members = {f"{split}/{path.parent.name}/{path.name}": path.read_bytes() for path in photos}
        server.files[f"/{number}.tar"] = tar(tmp_path / "shard.tar", members).read_bytes()
    server.query = "expires=9&sig=s3cr%2Fet%3D%7E"
    run = finetune.run(tmp_path / "run", "--data", f"{server.address}/{{0..1}}.tar?{server.query}", "--max_steps", 1)
    assert results(run)["finished"] and not any(b"s3cr" in content for content in snapshot(run).values())
    with pytest.raises(UsageError, match="credentials") as refusal:
        finetune.run(tmp_path / "other", "--data", f"{server.address}/0.tar?sig=s3cr3t")
    assert "s3cr" not in "".join(capsys.readouterr()) + str(refusal.value)


def test_an_address_on_the_hub_says_that_it_needs_the_network(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match="Set HF_HUB_OFFLINE=0"):
        remote.list_shards("hf://datasets/owner/name/a.tar")
