"""Data that is lost without being counted stops a new run, and each split has its own limit on unreadable files."""

import errno
import json
import os
import shutil
import tarfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import call, fork, picture, results, table
from layouts import folder, splits, tar

from common.config import RunConfig
from common.errors import RunError, Unreadable, UsageError
from common.hardware import make_accelerator
from common.run import Run, Shuffled
from common.run.feed import Feed
from readers import saved
from readers.images import IMAGE_EXTENSIONS
from readers.splits import index_splits

GO_ON = r".*, or add --max_skipped 1 to go on"


def cut_tar(path, photos, kept):
    """It ends between two members."""
    tar(path, {file.relative_to(photos).as_posix(): file.read_bytes() for file in sorted(photos.glob("*/*.jpg"))})
    with tarfile.open(path) as archive:
        end = archive.getmembers()[kept].offset
    os.truncate(path, end)
    return path


def close(monkeypatch, *names):
    """As permissions would, which do not hold for every user or on every system."""
    scandir = os.scandir

    def refusing(path="."):
        if not isinstance(path, int) and os.path.basename(path) in names:
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)


def without(values, key):
    return {name: value for name, value in values.items() if name != key}


def test_what_each_launch_does_with_a_damaged_tar(moe, tmp_path, capsys):
    out, data = tmp_path / "run", cut_tar(tmp_path / "a.tar", moe.photos / "train", 45)
    with pytest.raises(UsageError, match=rf"a\.tar ends without tar's end mark, after 45 members{GO_ON}"):
        moe.run(out, "--data", data)
    assert not (out / "checkpoints").exists()

    moe.run(out, "--data", data, "--list_data", tmp_path / "listing.csv")
    assert len(table(tmp_path / "listing.csv")) == 45 and "training would stop" in capsys.readouterr().out

    moe.run(out, "--data", data, "--max_skipped", 1, "--stop_at", 1)
    capsys.readouterr()
    assert results(moe.run(out, "--data", data, "--max_skipped", 0.1))["finished"]
    assert f"warning: {data} ends without" in capsys.readouterr().out

    for source in ([], ["--val_data", data]):
        with pytest.raises(UsageError, match=GO_ON):
            call("--output_dir", out, "--eval_only", *source, script=moe.script)
    call("--output_dir", out, "--predict", data, script=moe.script)
    assert len(table(out / "predictions.csv")) == 45 and f"warning: {data} ends without" in capsys.readouterr().out


def test_a_folder_that_cannot_be_listed(tmp_path, monkeypatch):
    folder(tmp_path, [f"{name}/{i}.jpg" for name in ("cat", "dog", "fox", "lost+found") for i in range(5)])
    close(monkeypatch, "lost+found")
    assert splits(tmp_path).files == 15
    close(monkeypatch, "fox")
    with pytest.raises(UsageError, match=rf"cannot list .*fox: Permission denied{GO_ON}"):
        splits(tmp_path)
    assert splits(tmp_path, max_skipped=1).classes == ["cat", "dog"]


def test_a_link_to_a_folder_that_is_gone(tmp_path):
    (folder(tmp_path, ["cat/1.jpg", "dog/1.jpg"]) / "fox").symlink_to(tmp_path / "unmounted/fox")
    with pytest.raises(UsageError, match=rf"cannot list .*fox{GO_ON}"):
        splits(tmp_path)


def test_a_shard_without_samples_unless_it_is_not_meant_to_have_any(tmp_path):
    tar(tmp_path / "0.tar", ["a.jpg", "b.jpg"])
    tar(tmp_path / "annotations.tar", ["a.xml"])
    pq.write_table(pa.table({"image": pa.array([], pa.binary())}), tmp_path / "part-7.parquet")
    assert splits(tmp_path).files == 2
    tar(tmp_path / "1.tar", ["c.dcm", "d.dcm"])
    with pytest.raises(UsageError, match=rf"1\.tar holds no samples{GO_ON}"):
        splits(tmp_path)


def test_a_remote_table_whose_files_are_not_fetched(tmp_path):
    pq.write_table(pa.table({"image": [b"a", b"b"]}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"file_name": ["c.jpg"]}), tmp_path / "1.parquet")
    server = fsspec.filesystem("memory")
    server.pipe({f"/losses/{file.name}": file.read_bytes() for file in tmp_path.iterdir()})
    try:
        with pytest.raises(UsageError, match=rf"1\.parquet has no column of media{GO_ON}"):
            splits("memory://losses/")
    finally:
        server.rm("/losses", recursive=True)


def test_tables_of_splits_that_cannot_be_read(tmp_path):
    folder(tmp_path, ["a.jpg", "b.jpg", "c.jpg"])
    folder(tmp_path, {"train.csv": b"file,label\na.jpg,caf\xe9\nb.jpg,tea\n", "val.csv": "file,label\nc.jpg,tea\n"})
    with pytest.raises(UsageError, match=rf"--encoding cp1252{GO_ON}"):
        splits(tmp_path)


@pytest.mark.parametrize("pack", [folder, tar])
@pytest.mark.parametrize(("ending", "broken"), [("cls", b"caf\xe9"), ("json", b'{"label": ')])
def test_unreadable_labels_count_in_their_own_split(tmp_path, pack, ending, broken):
    def source(name, bad):
        files, good = {}, '{"label": "x"}' if ending == "json" else "x"
        for split, count in {"train": 100, "val": 10}.items():
            for i in range(count):
                files |= {
                    f"{split}/{i}.jpg": f"{split} {i}",
                    f"{split}/{i}.{ending}": broken if i < bad[split] else good,
                }
        return pack(tmp_path / f"{name}{'.tar' * (pack is tar)}", files)

    column = "label" if ending == "json" else None
    assert splits(source("few", {"train": 10, "val": 3}), label_column=column).files == 110
    many = source("many", {"train": 0, "val": 6})
    with pytest.raises(UsageError, match=rf"6 of 10 samples in the val split .* have no label{GO_ON}"):
        splits(many, label_column=column)
    assert splits(many, label_column=column, max_skipped=0.6).files == splits(many, labels="none").files == 110


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """A launch that goes ahead and saves no checkpoint. It returns whether it built the index."""
    make, made = saved._make, []
    monkeypatch.setattr(saved, "_make", lambda *args: made.append(1) or make(*args))

    def launch(**settings):
        cfg = RunConfig(data=str(tmp_path / "data"), output_dir=str(tmp_path / "run"), **settings)
        made.clear()
        with Run(cfg, make_accelerator(cfg)) as run:
            index_splits(cfg, IMAGE_EXTENSIONS, list)
            run.start(Shuffled([{}]), metric="none", state={})
        return bool(made)

    return launch


@pytest.mark.parametrize("released", [False, True])
def test_a_saved_index_decides_as_a_fresh_one(tmp_path, launch, monkeypatch, released):
    def as_released():
        for about in tmp_path.glob("run/.plainloop.samples/index-*/about.json") if released else ():
            about.write_text(json.dumps(without(json.loads(about.read_bytes()), "losses")))

    folder(tmp_path / "data", [f"{name}/{i}.jpg" for name in ("cat", "dog", "fox") for i in range(5)])
    with monkeypatch.context() as patch:
        close(patch, "fox")
        assert launch(max_skipped=1)
        as_released()
        assert not launch(max_skipped=1)
        with pytest.raises(UsageError, match="cannot list"):
            launch()
    assert launch(), "the folder is open again, though its size and time are the same"
    as_released()
    assert not launch()


# The limit on unreadable files


@pytest.fixture
def spoiled(photos, tmp_path):
    """5 of 9 validation files, which are less than a tenth of all 69."""
    data = shutil.copytree(photos, tmp_path / "data")
    for path in sorted(data.glob("val/*/*.jpg"))[:5]:
        path.write_text("not a picture")
    return data


def test_the_limit_holds_for_the_validation_split_on_two_processes(moe, spoiled, tmp_path):
    output = fork(moe.flags(tmp_path / "run", "--data", spoiled), 2, status=1, script=moe.script)
    assert "5 of 9 validation files are unreadable, more than --max_skipped 0.1" in output


def test_it_holds_across_resumes(moe, spoiled, tmp_path):
    out = moe.run(tmp_path / "run", "--data", spoiled, "--max_skipped", 0.6, "--stop_at", 2)
    with pytest.raises(RunError, match="5 of 9 validation files"):
        moe.run(out, "--data", spoiled, "--max_skipped", 0.1)
    assert not (out / "checkpoints/step-4").exists()


def test_an_earlier_releases_run_finishes_but_gets_no_new_score(moe, spoiled, tmp_path, monkeypatch):
    records, flags = Feed.records, ["--data", spoiled, "--max_skipped", 0.1]
    with monkeypatch.context() as patch:
        patch.setattr(Feed, "records", lambda feed: without(records(feed), "limit_per_split"))
        out = moe.run(tmp_path / "run", "--data", spoiled, "--max_skipped", 0.6, "--stop_at", 2)
    moe.run(out, *flags, "--stop_at", 3)
    assert results(moe.run(out, *flags))["finished"]
    with pytest.raises(RunError, match="5 of 9 files"):
        call("--output_dir", out, "--eval_only", script=moe.script)


@pytest.mark.parametrize(("split", "problem"), [("train", "7 of 67 training"), ("val", "7 of 16 validation")])
def test_files_that_are_known_to_be_missing_stop_a_run_before_it_reads_any(moe, tmp_path, capsys, split, problem):
    data = shutil.copytree(moe.photos, tmp_path / "data")
    folder(data, {f"{split}/red/empty{i}.jpg": "" for i in range(7)})
    with pytest.raises(RunError, match=problem):
        moe.run(tmp_path / "run", "--data", data)
    assert "skipped" not in capsys.readouterr().out and len(table(tmp_path / "run/skipped.csv")) == 7
    moe.run(tmp_path / "run", "--data", data, "--list_data", tmp_path / "listing.csv")
    assert f"training would stop: {problem}" in capsys.readouterr().out
    assert results(moe.run(tmp_path / "run", "--data", data, "--max_skipped", 0.5, "--stop_at", 1))["step"] == 1


def test_bad_masks_count_in_their_pictures_split(segment, tmp_path):
    data = shutil.copytree(segment.photos, tmp_path / "data")
    for number in range(4):
        picture(data / f"val/images/{number}.png", size=(30, 30))
    with pytest.raises(RunError, match="4 of 5 validation files"):
        segment.run(tmp_path / "run", "--data", data, "--max_skipped", 0.2)


@pytest.mark.parametrize("bad", [4, 5])
def test_speech_that_is_left_out_counts_in_its_own_split(asr, tmp_path, bad):
    data = shutil.copytree(asr.photos, tmp_path / "data")
    for path in sorted(data.glob("val/*.wav"))[:bad]:
        path.write_text("no sound")
    with pytest.raises(RunError, match=f"{bad} of 5 validation files"):
        asr.run(tmp_path / "run", "--data", data, "--max_skipped", 0.2)


def test_speech_that_training_left_out_does_not_count_against_a_score(asr, tmp_path):
    data = shutil.copytree(asr.photos, tmp_path / "data")
    for path in sorted(data.glob("train/*.wav"))[:4]:
        path.write_text("no sound")
    out = asr.run(tmp_path / "run", "--data", data, "--max_skipped", 0.2, "--max_steps", 1)
    assert call("--output_dir", out, "--eval_only", script=asr.script)["final"] == results(out)["final"]


def test_a_scripts_own_validation_set_has_its_own_limit(tmp_path):
    class Mostly(list):
        def __getitem__(self, index):
            if index < 28:
                raise Unreadable(f"{index}.dat", "broken")
            return {"x": torch.zeros(1)}

    cfg = RunConfig(output_dir=str(tmp_path), workers=0)
    with pytest.raises(RunError, match="28 of 35 files"), Run(cfg, make_accelerator(cfg)) as run:
        run.start(Shuffled([{}] * 1000), metric="none", state={})
        run.collect(Mostly(range(35)), dict)
