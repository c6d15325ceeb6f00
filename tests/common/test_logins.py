"""No secret is written anywhere, and no path or host into model/."""

import base64
import functools
import http.server
import json
import threading

import pytest
from helpers import assert_same_weights, call, snapshot, table
from layouts import tar

from common.config import RunConfig, parse
from common.errors import UsageError, exit_on_error
from common.logins import with_login

PASSWORD = "hunter2"


@pytest.fixture(autouse=True)
def _no_logins(monkeypatch):
    monkeypatch.setenv("PLAINLOOP_LOGINS", "{}")


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ("https://me:pw@host:8443/a/{0..9}.tar", "https://host:8443/a/{0..9}.tar"),
        ("HTTP://token@host/a.tar", "HTTP://host/a.tar"),
        ("sftp://me:p@ss:w%2Frd@host/a@b.tar", "sftp://host/a@b.tar"),
        ("sftp://me@host:22/a.tar", "sftp://me@host:22/a.tar"),
        ("abfs://container@account.example/a.tar", "abfs://container@account.example/a.tar"),
        ("hf://datasets/me/photos@v1/a.parquet", "hf://datasets/me/photos@v1/a.parquet"),
        ("me/photos:en@v1", "me/photos:en@v1"),
    ],
)
def test_settings_lose_only_the_secret_and_requests_get_it_back(given, stored):
    assert parse(RunConfig, ["--data", given]).data == stored
    assert with_login(stored) == given


def test_a_login_goes_only_to_its_own_server_and_folder():
    parse(RunConfig, ["--data", "https://a:1@host/train/", "--val_data", "https://b:2@host/val/"])
    assert with_login("https://host/train/0.tar") == "https://a:1@host/train/0.tar"
    assert with_login("https://host/val/0.tar") == "https://b:2@host/val/0.tar"
    for other in ("http://host/train/0.tar", "https://host.example/train/0.tar", "https://host:81/train/0.tar"):
        assert with_login(other) == other


def test_a_refused_argument_is_shown_without_its_password(capsys):
    with pytest.raises(SystemExit), exit_on_error():
        parse(RunConfig, [f"https://me:{PASSWORD}@host/a.tar"])
    assert "unknown argument https://host/a.tar" in capsys.readouterr().err


class Guarded(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        wanted = base64.b64encode(f"me:{self.server.password}".encode()).decode()
        return super().send_head() if self.headers.get("Authorization") == f"Basic {wanted}" else self.send_error(401)

    def log_message(self, *_):
        pass


@pytest.fixture
def web(photos, tmp_path):
    """It serves two shards, with one broken picture, to those who know its password."""
    for number, part in enumerate(["train", "val"]):
        files = {f"{path.parent.name}/{path.name}": path.read_bytes() for path in (photos / part).rglob("*.jpg")}
        tar(tmp_path / f"served/shards/{part}-{number}.tar", files | {"red/broken.jpg": b"no picture"})
    handler = functools.partial(Guarded, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.password = PASSWORD
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("shards", ["shards/", "shards/{train-0,val-1}.tar"])
def test_a_run_on_a_guarded_server_keeps_no_password(moe, web, shards, tmp_path, monkeypatch, capsys):
    host, out = f"127.0.0.1:{web.server_port}", tmp_path / "run"

    def address():
        monkeypatch.setenv("PLAINLOOP_LOGINS", "{}")  # as in a new launch
        return f"http://me:{web.password}@{host}/{shards}"

    moe.run(out, "--data", address(), "--stop_at", 3, "--log_with", "tensorboard")
    web.password = f"new-{PASSWORD}"
    moe.run(out, "--data", address())
    call("--output_dir", out, "--predict", address(), script=moe.script)
    screen = capsys.readouterr()
    assert "resuming from step 3" in screen.out and PASSWORD not in screen.out + screen.err
    assert host in table(out / "predictions.csv")[0]["file"] and host in table(out / "skipped.csv")[0]["file"]
    assert [name for name, content in snapshot(out).items() if PASSWORD.encode() in content] == []
    assert [name for name, content in snapshot(out / "model").items() if host.encode() in content] == []
    assert_same_weights(out, moe.run(tmp_path / "local", "--data", tmp_path / "served/shards"))

    address()
    with pytest.raises(UsageError, match="A run stores no password"):
        call("--output_dir", out, "--eval_only", script=moe.script)


def test_an_export_names_no_folder(segment, tmp_path):
    out = segment.run(tmp_path / "run", "--classes", segment.photos / "classes.txt", "--max_steps", 1)
    assert json.loads((out / "model/config.json").read_text())["plainloop_settings"]["classes"] == "classes.txt"
    root = str(segment.photos.parent).encode()
    assert [name for name, content in snapshot(out / "model").items() if root in content] == []
