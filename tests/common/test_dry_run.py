import re
import shutil
import time

import pytest
from helpers import fork, snapshot

import train_moe
from common.errors import UsageError
from common.run import dry_run
from readers.images import ImageSet


def summary(output):
    return dict(re.findall(r"(?m)^  (\w+) +(.*)$", output.partition("dry run: nothing was kept")[2]))


@pytest.mark.parametrize("name", ["recipe", "contrast", "moe", "av", "asr", "segment"])
def test_it_prints_its_estimates_and_leaves_nothing(request, tmp_path, capsys, monkeypatch, name):
    monkeypatch.setattr(dry_run, "PASS_SECONDS", 0)  # as if every pass were too long to finish
    flags = ["--dry_run", "--max_steps", 1000, "--log_with", "tensorboard", "--time_limit", "9h"]
    request.getfixturevalue(name).run(tmp_path / "new/run", *flags)
    lines = summary(capsys.readouterr().out)
    assert list(lines) == ["data", "batch", "steps", "memory", "checkpoint", "duration", "launches"]
    assert lines["steps"].startswith("1000 to go")
    assert ("passes over the data" in lines["duration"]) == (name == "av")  # only video relabels
    assert list(tmp_path.iterdir()) == []


def test_its_figures_are_those_of_the_real_run(moe, tmp_path, capsys, monkeypatch):
    finish, read, reads = train_moe.finish_gradients, ImageSet.__getitem__, []

    def slow_read(pictures, index):
        reads.append(len(pictures))
        time.sleep(0.2 * (len(pictures) == 9))  # the validation split
        return read(pictures, index)

    real = moe.run(tmp_path / "real", "--stop_at", 1)
    monkeypatch.setattr(train_moe, "finish_gradients", lambda *args: time.sleep(0.3) or finish(*args))
    monkeypatch.setattr(ImageSet, "__getitem__", slow_read)
    monkeypatch.setattr(dry_run, "PASS_SECONDS", 0)
    moe.run(tmp_path / "dry", "--dry_run", "--max_steps", 1001, "--eval_every", 10, "--batch_size", 2)
    lines = summary(capsys.readouterr().out)
    size = sum(file.stat().st_size for file in real.glob("checkpoints/step-1/*"))
    assert float(re.match(r"[\d.]+", lines["checkpoint"])[0]) == pytest.approx(size / 1000, rel=0.03)
    minutes = {name: int(m) + int(s) / 60 for name, m, s in re.findall(r"(\w+) (\d+):(\d+)", lines["duration"])}
    assert 5 <= minutes["updates"] < 10
    assert reads.count(9) == 4 and "102 evaluations" in lines["duration"] and 3 <= minutes["evaluations"] < 6


def test_it_checks_an_existing_run_without_touching_it(moe, tmp_path, capsys):
    before = snapshot(moe.run(tmp_path, "--stop_at", 4))
    with pytest.raises(UsageError, match=r"--lr was 0\.001"):
        moe.run(tmp_path, "--dry_run", "--lr", 0.5)
    lines = summary(fork(moe.flags(tmp_path, "--dry_run", "--grad_accum", 2), 2, script=moe.script))
    assert (
        lines["steps"].startswith("2 to go of 6") and "12 samples = 2 processes x 2 accumulated x 3" in lines["batch"]
    )
    assert snapshot(tmp_path) == before and not list(tmp_path.glob(".plainloop-dry*"))
    before = snapshot(moe.run(tmp_path))
    assert snapshot(moe.run(tmp_path, "--dry_run")) == before and "no updates left" in capsys.readouterr().out


def test_it_finds_bad_files_beyond_its_few_batches(moe, tmp_path, capsys):
    data = shutil.copytree(moe.photos, tmp_path / "data")
    for name in ("train/red/3.jpg", "train/blue/9.jpg", "val/red/0.jpg"):
        (data / name).write_text(f"no picture: {name}")
    moe.run(tmp_path / "run", "--dry_run", "--data", data, "--batch_size", 2)
    output = capsys.readouterr().out
    assert summary(output)["data"].startswith("read 60 of 60 training files; 3 files") and "skipped.csv" not in output


def test_a_run_without_updates_has_nothing_to_time(finetune, tmp_path, capsys):
    finetune.run(tmp_path / "run", "--dry_run", "--epochs", 0, "--max_steps", "none")
    assert "no updates to time" in capsys.readouterr().out and list(tmp_path.iterdir()) == []
