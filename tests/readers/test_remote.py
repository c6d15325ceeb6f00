"""Shards on a real S3 server on loopback, and Parquet on disk: both go through the bounded cache."""

import functools
import http.server
import io
import itertools
import os
import random
import signal
import tempfile
import threading
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import Launch, assert_same_weights, fork, picture, results, rows, saved_steps, scene, table
from layouts import content, splits, tar

from common.config import RunConfig
from common.errors import RunError, UsageError
from common.hardware import make_accelerator
from common.run import Run, Shuffled
from readers import parquet, remote
from readers.cache import RowGroups
from readers.images import IMAGE_EXTENSIONS
from readers.read_ahead import Fetcher
from readers.reading import Reading
from readers.sources import read_source

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}
SHARDS, EACH = 12, 6
_buckets = itertools.count()


@pytest.fixture(scope="module")
def running():
    pytest.importorskip("s3fs")
    pytest.importorskip("moto")
    from fsspec import config, get_filesystem_class

    from benchmarks.s3_server import S3Server

    server = S3Server()
    with pytest.MonkeyPatch.context() as patch:
        # Without the libraries' own retries, each failure reaches ours at once.
        for name, value in (server.variables | {"AWS_MAX_ATTEMPTS": "1"}).items():
            patch.setenv(name, value)
        patch.setattr(get_filesystem_class("s3"), "retries", 1)
        patch.setitem(config.conf, "s3", {"endpoint_url": server.variables["AWS_ENDPOINT_URL"]})
        yield server
    server.stop()


@pytest.fixture
def server(running):
    yield running
    running.start()


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return tmp_path / "tmp"


def upload(server, folder):
    address = server.upload(folder, f"bucket-{next(_buckets)}")
    server.requests.clear()
    return address


def write_shard(path, files, labels):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        cells = [{"bytes": data, "path": name} for name, data in files.items()]
        return pq.write_table(pa.table({"image": cells, "label": labels}), path, row_group_size=4)
    tar(path, files | {name.replace(".jpg", ".cls"): label for name, label in zip(files, labels, strict=True)})


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """The same pictures in tar/ and parquet/."""
    root = tmp_path_factory.mktemp("packed")
    for shard in range(SHARDS):
        numbers = range(shard * EACH, (shard + 1) * EACH)
        labels = [list(COLOURS)[number % 3] for number in numbers]
        files = {
            f"{number}.jpg": picture(root / "one.jpg", number, colour=COLOURS[label]).read_bytes()
            for number, label in zip(numbers, labels, strict=True)
        }
        for kind in ("tar", "parquet"):
            write_shard(root / kind / f"{shard:02}.{kind}", files, labels)
    return root


def test_without_credentials_a_bucket_is_read_as_a_public_one(server, packed, tmp_path, monkeypatch):
    address, signed, answer = upload(server, packed / "tar"), [], server._app

    def as_public(request, respond):
        signed.append("HTTP_AUTHORIZATION" in request)
        return answer(request | {"HTTP_AUTHORIZATION": "AWS4-HMAC-SHA256 Credential=a/b/us-east-1/s3/c"}, respond)

    monkeypatch.setattr(server, "_app", as_public)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setattr(remote, "_lacks_s3_credentials", remote._lacks_s3_credentials.__wrapped__)
    assert len(read_source(address, IMAGE_EXTENSIONS)) == SHARDS * EACH and signed and not any(signed)


def room_for(folder, blocks):
    """A --cache_gb that holds so many."""
    stores = {sample.store for sample in read_source(str(folder), IMAGE_EXTENSIONS)}
    return (blocks + 0.1) * max(getattr(store, "room", 0) or os.path.getsize(store.path) for store in stores) / 1e9


def seen(source, **settings):
    found = splits(source, **settings)
    return [[(s.name, s.label, s.size, s.open().read()) for s in part] for part in (found.train, found.val)]


@pytest.mark.parametrize("ending", ["tar", "parquet/", "tar/{08..11}.tar", "parquet/0*.parquet", "tar/03.tar"])
def test_an_address_gives_what_a_copy_on_disk_gives(server, packed, ending):
    assert seen(f"{upload(server, packed)}/{ending}") == seen(f"{packed}/{ending}")


def test_a_web_server_that_ignores_ranges(packed):
    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=packed)) as web:
        threading.Thread(target=web.serve_forever, args=[0.02], daemon=True).start()
        try:
            for ending in ("tar/{00..01}.tar", "parquet/{00..01}.parquet"):  # too large to be kept from indexing
                address, room = f"http://127.0.0.1:{web.server_port}/{ending}", room_for(packed / ending, 4)
                assert seen(address, cache_gb=room) == seen(packed / ending)
        finally:
            web.shutdown()


def test_wrong_addresses_get_one_line(server, packed, monkeypatch):
    address = upload(server, packed)
    for source, message in {
        f"{address}/tar/{{10..12}}.tar": r"tar/12\.tar does not exist",
        f"{address}/nothing": r"no \.tar or \.parquet files",
        "s3://no-such-bucket/0.tar": "does not exist",
        "nonsense://a/0.tar": "Protocol not known",
    }.items():
        with pytest.raises(UsageError, match=message):
            splits(source)
    with pytest.raises(UsageError, match="Raise --cache_gb"):
        splits(f"{address}/tar", cache_gb=1e-5)
    monkeypatch.setattr(remote, "PATIENCE_S", 0.2)
    server.stop()
    with pytest.raises(RunError, match=r"cannot read s3://.*Could not connect"):
        splits(f"{address}/tar")


def test_what_a_table_lists_is_never_fetched(server, packed, tmp_path):
    address, secret = upload(server, packed), picture(tmp_path / "secret.jpg")
    (tmp_path / "a.csv").write_text(f"file\n{address}/tar/00.tar\n{server.variables['AWS_ENDPOINT_URL']}/a.jpg\n")
    for sample in read_source(str(tmp_path / "a.csv"), IMAGE_EXTENSIONS):
        with pytest.raises(FileNotFoundError):
            sample.open()
    assert not server.requests

    (tmp_path / "up").mkdir()  # nor does a table on a server get to name this machine's files
    pq.write_table(pa.table({"file": [str(secret)]}), tmp_path / "up/a.parquet")
    cells = [{"bytes": b"a", "path": None}, {"bytes": None, "path": str(secret)}]
    pq.write_table(pa.table({"image": cells}), tmp_path / "up/b.parquet")
    own, listed = read_source(upload(server, tmp_path / "up"), IMAGE_EXTENSIONS)
    assert content(own) == "a"
    with pytest.raises(FileNotFoundError):
        listed.open()


class Bytes:
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return {"sum": sum(self.samples[index].open().read())}


def disk_use(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                total += os.stat(os.path.join(parent, name)).st_size
            except FileNotFoundError:
                continue
    return total


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_each_shard_is_fetched_once_an_epoch_into_a_bounded_cache(server, packed, tmp_path, temporary, kind):
    address, room = f"{upload(server, packed)}/{kind}", room_for(packed / kind, 6)
    sums = [sum(sample.open().read()) for sample in read_source(str(packed / kind), IMAGE_EXTENSIONS)]
    cfg = RunConfig(output_dir=str(tmp_path / "run"), batch_size=4, epochs=3, workers=0, cache_gb=room)
    order, most, before = [], 0, disk_use(temporary)
    with Run(cfg, make_accelerator(cfg)) as run:
        samples = read_source(address, IMAGE_EXTENSIONS, cfg=cfg)
        server.requests.clear()
        run.start(Shuffled(Bytes(samples)), metric="none", state={})
        for (batch,) in run.steps():
            order += batch["index"].tolist()
            assert batch["sum"].tolist() == [sums[index] for index in batch["index"]]
            most = max(most, disk_use(temporary) - before)
            run.advance(lr=0)
        fetched = server.bytes_sent() / disk_use(packed / kind)
        for chosen in (range(len(sums)), range(len(sums) - 1, 0, -EACH)):  # whole shards, and one sample of each
            found = run.collect(Bytes([samples[i] for i in chosen]), lambda batch: {"sum": batch["sum"]})
            assert found["sum"].tolist() == [sums[i] for i in chosen]
            most = max(most, disk_use(temporary) - before)
    epochs = [order[start : start + len(sums)] for start in range(0, len(order), len(sums))]
    assert (
        len(epochs) == 3 and all(sorted(each) == list(range(len(sums))) for each in epochs) and epochs[0] != epochs[1]
    )
    assert 1 < fetched <= 3 and 0 < most <= room * 1e9 and disk_use(temporary) == before


@pytest.fixture(scope="module")
def unbroken(running, packed, contrast, tmp_path_factory):
    flags = ["--data", f"{upload(running, packed)}/tar/{{00..11}}.tar", "--cache_gb", room_for(packed / "tar", 6)]
    flags += ["--max_steps", 12]
    return flags, contrast.run(tmp_path_factory.mktemp("unbroken"), *flags)


def test_a_resume_is_exact_wherever_the_shards_are(server, unbroken, contrast, packed, tmp_path):
    (flags, whole), out = unbroken, tmp_path / "run"
    contrast.run(out, *flags, "--stop_at", 3)
    server.requests.clear()
    contrast.run(out, *flags, "--stop_at", 4, "--cache_gb", 1, "--workers", 1)  # more room changes no order
    assert len({each.path for each in server.requests if each.method == "GET"}) < SHARDS  # it was not indexed again
    with pytest.raises(UsageError, match=r"more than --cache_gb.*--accept_changes"):
        contrast.run(out, *flags, "--cache_gb", room_for(packed / "tar", 4))
    contrast.run(out, *flags, "--stop_at", 7, "--data", packed / "tar")
    contrast.run(out, *flags)
    assert rows(out) == rows(whole) and not table(out / "skipped.csv")
    assert_same_weights(out, whole)


def test_a_new_order_is_a_recorded_change(server, unbroken, contrast, packed, tmp_path):
    flags, out = unbroken[0], tmp_path / "run"
    contrast.run(out, *flags, "--stop_at", 3, "--data", packed / "tar")
    with pytest.raises(UsageError, match="more than --cache_gb"):
        contrast.run(out, *flags)
    contrast.run(out, *flags, "--accept_changes", "--stop_at", 5)
    assert [(each["step"], "2 at a time" in each["text"]) for each in results(out)["changes"]] == [(3, True)]


def at_step(monkeypatch, step, action):
    advance = Run.advance

    def advancing(run, *args, **values):
        advance(run, *args, **values)
        if run.step == step:
            action()

    monkeypatch.setattr(Run, "advance", advancing)


def test_a_server_that_goes_away_and_returns(server, unbroken, contrast, tmp_path, monkeypatch, capsys):
    wait = Fetcher.wait

    def waiting(*args):
        returning = threading.Timer(1, server.start)  # once the run has been held up for a second
        returning.start()
        wait(*args)
        returning.cancel()

    at_step(monkeypatch, 1, server.stop)
    monkeypatch.setattr(Fetcher, "wait", waiting)
    contrast.run(tmp_path / "run", *unbroken[0])
    assert "trying again" in capsys.readouterr().out and not table(tmp_path / "run/skipped.csv")
    assert_same_weights(tmp_path / "run", unbroken[1])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_server_that_stays_away_stops_the_run_after_a_save(
    server, unbroken, contrast, tmp_path, monkeypatch, workers
):
    flags, out = [*unbroken[0], "--save_every", 0, "--workers", workers], tmp_path / "run"
    with monkeypatch.context() as patch:
        at_step(patch, 1, server.stop)
        patch.setattr(remote, "PATIENCE_S", 0.5)
        with pytest.raises(RunError, match=r"^cannot read s3://\S+\.tar: [^\n]*same command again\.$"):
            contrast.run(out, *flags)
    assert saved_steps(out) == [results(out)["step"]] and 1 <= results(out)["step"] < 12
    server.start()
    contrast.run(out, *flags)
    assert not table(out / "skipped.csv")
    assert_same_weights(out, unbroken[1])


def test_a_signal_need_not_wait_for_the_server(server, unbroken, contrast, tmp_path, monkeypatch):
    def fail():
        server.stop()
        threading.Timer(1.5, os.kill, [os.getpid(), signal.SIGTERM]).start()

    at_step(monkeypatch, 1, fail)
    began = time.monotonic()
    contrast.run(tmp_path / "run", *unbroken[0])
    assert results(tmp_path / "run")["stopped_by"] == "a signal" and time.monotonic() - began < remote.PATIENCE_S / 2


def test_a_shard_that_is_replaced_is_not_read(server, packed, contrast, tmp_path, monkeypatch):
    address = upload(server, packed)
    for shard in range(SHARDS):
        write_shard(tmp_path / f"other/tar/{shard:02}.tar", {"0.jpg": b"other"}, ["red"])
    at_step(monkeypatch, 1, lambda: server.upload(tmp_path / "other", address.removeprefix("s3://")))
    monkeypatch.setattr(remote, "PATIENCE_S", 0.5)
    with pytest.raises(RunError, match="has changed since it was indexed"):
        contrast.run(tmp_path / "run", "--data", f"{address}/tar", "--cache_gb", room_for(packed / "tar", 6))


def test_two_ranks_share_each_download_and_survive_a_kill(server, packed, moe, tmp_path, temporary):
    flags = ["--data", f"{upload(server, packed)}/tar", "--cache_gb", room_for(packed / "tar", 9), *moe.EXACT]
    flags += ["--val_data", packed / "tar/00.tar", "--hold_out", "files", "--max_steps", 18, "--workers", 1]
    fork(moe.flags(tmp_path / "two", *flags), 2, script=moe.script)
    assert server.bytes_sent() < 4.6 * disk_use(packed / "tar")  # the index and three epochs
    with Launch(moe.flags(tmp_path / "killed", *flags), 2, script=moe.script, forked=True) as job:
        job.until(lambda: saved_steps(tmp_path / "killed"))
        job.send(signal.SIGKILL)
        job.wait()
    assert not results(tmp_path / "killed")["finished"] and list(temporary.glob("plainloop-*/*/whole"))
    fork(moe.flags(tmp_path / "killed", *flags), 2, script=moe.script)
    assert_same_weights(tmp_path / "killed", tmp_path / "two")
    assert not list(temporary.glob("plainloop-*/*/whole"))


def distinct(jpeg, shard, count):
    return {f"{i}.jpg": jpeg + bytes([shard, i]) for i in range(count)}


def test_shards_of_one_class_each_stop_a_new_run(moe, tmp_path, capsys):
    data = picture(tmp_path / "a.jpg").read_bytes()
    for shard in range(6):
        write_shard(tmp_path / f"data/{shard}.parquet", distinct(data, shard, 30), [str(shard)] * 30)
    flags = ["--data", tmp_path / "data", "--cache_gb", room_for(tmp_path / "data", 3)]
    with pytest.raises(UsageError, match=r"have only 1 of 6 classes.*--cache_gb.*--max_skipped 1"):
        moe.run(tmp_path / "run", *flags)
    moe.run(tmp_path / "run", *flags, "--list_data", tmp_path / "listing.csv")
    assert "training would stop: the shards" in capsys.readouterr().out
    for more in (["--max_skipped", 1, "--stop_at", 1], ["--max_skipped", 0.1, "--stop_at", 2]):
        assert results(moe.run(tmp_path / "run", *flags, *more))["step"] == more[-1]
        assert "have only 1 of 6 classes" in capsys.readouterr().out


def test_rare_classes_do_not_make_shards_look_sorted(moe, tmp_path, capsys):
    data = picture(tmp_path / "a.jpg").read_bytes()
    for shard in range(6):
        labels = ["a", "b"] * 49 + [f"rare {shard}", f"rarer {shard}"]
        write_shard(tmp_path / f"data/{shard}.parquet", distinct(data, shard, 100), labels)
    moe.run(tmp_path / "run", "--data", tmp_path / "data", "--cache_gb", room_for(tmp_path / "data", 3), "--stop_at", 1)
    said = capsys.readouterr().out
    assert "mixed at most 1 at a time" in said and "have only" not in said


def test_parquet_on_disk_is_not_copied_and_an_earlier_runs_order_holds(recipe, packed, tmp_path, temporary, capsys):
    import datasets

    kept = set(Path(datasets.config.HF_DATASETS_CACHE).glob("parquet/*"))
    flags, small = ["--data", packed / "parquet", "--reuse", 2], ["--cache_gb", room_for(packed / "parquet", 6)]
    before = disk_use(temporary)
    for name, room in {"all": [], "windows": small}.items():
        recipe.run(tmp_path / name, *flags, *room)
        recipe.run(tmp_path / f"{name} resumed", *flags, *room, "--stop_at", 3)
        recipe.run(tmp_path / f"{name} resumed", *flags, *small)
        assert_same_weights(tmp_path / name, tmp_path / f"{name} resumed")
        assert ("and takes it" in capsys.readouterr().out) == (name == "all")
    assert rows(tmp_path / "all") != rows(tmp_path / "windows")
    assert set(Path(datasets.config.HF_DATASETS_CACHE).glob("parquet/*")) == kept and disk_use(temporary) == before


@pytest.mark.parametrize("seed", range(4))
def test_any_cell_of_any_block_reads_the_same_in_every_way(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    cells = [[rng.randbytes(rng.randrange(1, 900)) for _ in range(70)] for _ in range(2)]
    pq.write_table(pa.table({"image": cells[0], "mask": cells[1]}), tmp_path / "a.parquet", rng.randrange(1, 30))
    monkeypatch.setattr(parquet, "_BLOCK_BYTES", 25_000)
    monkeypatch.setattr("readers.cache._SLICE_BYTES", 4000)
    samples = parquet.read_parquet(
        str(tmp_path), "a.parquet", Reading(IMAGE_EXTENSIONS, masks="auto"), None, None
    ).samples
    expected = {(s.store, s.key): cell for pair in zip(samples, *cells, strict=True) for s, cell in _both(*pair)}
    assert len({sample.store for sample in samples}) > 1
    for block in {sample.store for sample in samples}:
        assert isinstance(block, RowGroups)
        keys = sorted(rng.sample([key for store, key in expected if store is block], 2))
        wanted, right = [(key, 0) for key in keys], [expected[block, key] for key in keys]
        block.write_whole(tmp_path / "whole")
        assert block.read_whole(tmp_path / "whole", wanted) == block.read_source(wanted) == right
        assert block.read_source(wanted[1:]) == right[1:] and (tmp_path / "whole").stat().st_size <= 1.1 * block.room


def _both(sample, cell, mask_cell):
    return [(sample, cell), (sample.mask, mask_cell)]


def test_speech_and_masks_in_windows(server, asr, segment, tmp_path, capsys):
    def png(image):
        image.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    texts = table(asr.photos / "train/metadata.csv")
    for shard in range(8):
        files = {}
        for row in texts[shard::8]:
            files[row["file_name"]] = (asr.photos / "train" / row["file_name"]).read_bytes()
            files[row["file_name"].replace(".wav", ".txt")] = row["text"]
        tar(tmp_path / f"up/speech/{shard}.tar", files)
        scenes = {
            f"{i}{end}": png(part)
            for i in range(3)
            for end, part in zip((".png", ".mask.png"), scene(3 * shard + i), strict=True)
        }
        tar(tmp_path / f"up/scenes/{shard}.tar", scenes)
    address = upload(server, tmp_path / "up")
    for name, recipe in {"speech": asr, "scenes": segment}.items():
        room = 6.1 * max(path.stat().st_size for path in (tmp_path / "up" / name).iterdir()) / 1e9
        flags = ["--data", f"{address}/{name}", "--cache_gb", room]
        recipe.run(tmp_path / name, *flags)
        recipe.run(tmp_path / f"{name} resumed", *flags, "--stop_at", 3)
        recipe.run(tmp_path / f"{name} resumed", *flags)
        said = capsys.readouterr().out
        assert "mixed at most 2 at a time" in said and "harms training" not in said  # neither has classes
        assert not table(tmp_path / name / "skipped.csv")
        assert_same_weights(tmp_path / name, tmp_path / f"{name} resumed")


def test_near_ranges_share_a_request_and_far_ones_do_not(server, tmp_path):
    data = random.Random(0).randbytes(3 << 20)
    (tmp_path / "up").mkdir()
    (tmp_path / "up/a.tar").write_bytes(data)
    (shard,) = remote.list_shards(upload(server, tmp_path / "up"))
    ranges = [(0, 0), (5, 10), (9000, 7), (5 << 19, 100), ((5 << 19) + 100, 3)]
    server.requests.clear()
    assert shard.read(ranges) == [data[start : start + length] for start, length in ranges]
    assert sum(each.method == "GET" for each in server.requests) == 2


def test_braces_leave_a_windows_path_whole():
    assert remote.spelled_out(r"C:\shards\{08..10}.tar") == [rf"C:\shards\{n}.tar" for n in ("08", "09", "10")]
