"""Runs that earlier releases wrote open with today's scripts. Never write them again: add others for a new format.

    stored/RECIPE, stored/stopped/RECIPE    a run of each recipe, by release 0dc087b
    stored/f7f1cb1/finished, stopped        further forms, each with its index and ledger
    stored/f7f1cb1/data                     their generated inputs, which stored/0dc087b/stopped shares

Beside a stopped run, unbroken.jsonl is the release's own continuation. A finished one keeps its predictions.

An index belongs to the absolute path of its source, and a run to that of its --model. So the runs in a release's
folder found both in /proc/self/cwd/data, which on Linux follows the working folder. Their shards came from memory://.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
import torch
import yaml
from helpers import ROOT, call, picture, results, rows, snapshot, table
from PIL import Image
from safetensors.torch import load_file

from common.checkpoint import own_share
from common.errors import UsageError
from common.run.saver import Saver

STORED = Path(__file__).with_name("stored")
RECIPES = ("distill", "contrast", "moe", "av", "asr")


def stored_run(name, folder, source=STORED):
    """A run of 4 steps, whose one checkpoint is of step 2; and the flags that open it here."""
    out = shutil.copytree(source / name, folder / name)
    data = STORED / {"av": "videos", "asr": "speech"}.get(name, "photos")
    flags = ["--output_dir", out, "--data", data, *["--teachers", STORED / "teacher"] * (name == "distill")]
    return out, data, lambda *more: call(*flags, *more, script=ROOT / f"train_{name}.py")


@pytest.mark.parametrize("name", RECIPES)
def test_a_stored_export_predicts_what_it_did(name, tmp_path):
    out, data, run = stored_run(name, tmp_path)
    run("--predict", data)
    for column in {"label", "cluster", "text"} & table(out / "predictions.csv")[0].keys():
        assert [r[column] for r in table(out / "predictions.csv")] == [
            r[column] for r in table(STORED / name / "predictions.csv")
        ]
    if name != "asr":
        np.testing.assert_allclose(
            np.load(out / "embeddings.npy"), np.load(STORED / name / "embeddings.npy"), atol=2e-3
        )


@pytest.mark.parametrize("name", RECIPES)
def test_a_stored_checkpoint_opens_whole_and_goes_on(name, tmp_path, monkeypatch):
    (out, _, run), restore, live = stored_run(name, tmp_path), Saver.restore, {}
    monkeypatch.setattr(Saver, "restore", lambda saver, c: restore(saver, c) or live.update(own_share(saver.state)))
    run("--config", out / "config.yaml")
    stored = {file.stem: load_file(file) for file in STORED.glob(f"{name}/checkpoints/step-2/*.safetensors")}
    torch.testing.assert_close({entry: tensors for entry, (tensors, _) in live.items()}, stored, atol=0, rtol=0)
    assert results(out)["finished"] and rows(out)[:3] == rows(STORED / name)[:3]
    assert [row["loss"] for row in rows(out)[3:]] == pytest.approx(
        [row["loss"] for row in rows(STORED / name)[3:]], rel=0.03
    )


@pytest.mark.parametrize("name", RECIPES)
def test_a_newer_format_gets_a_clear_message(name, tmp_path):
    out, data, run = stored_run(name, tmp_path)
    for file, key in [("model/config.json", "plainloop_format"), ("checkpoints/step-2/manifest.json", "format")]:
        (out / file).write_text(json.dumps(json.loads((out / file).read_text()) | {key: 2}))
    before, settings = snapshot(out), ["--config", out / "config.yaml"]
    for flags, kind in [
        (["--predict", data], "export"),
        (settings, "checkpoint"),
        ([*settings, "--init_from", out / "model", "--output_dir", tmp_path / "new"], "export"),
    ]:
        with pytest.raises(UsageError, match=f"has {kind} format 2, and this version reads up to 1. Upgrade"):
            run(*flags)
    assert snapshot(out) == before


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_that_the_release_stopped_goes_on_as_it_did_there(name, tmp_path, capsys):
    """unbroken.jsonl is the release's own continuation. Another processor may round differently."""
    out, _, run = stored_run(name, tmp_path, STORED / "stopped")
    assert results(out)["stopped_by"] == "--stop_at"
    run("--config", out / "config.yaml")
    assert "resuming from step 2 of 4" in capsys.readouterr().out and results(out)["finished"]
    expected = [json.loads(line) for line in (out / "unbroken.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows(out)] == [row["step"] for row in expected]
    assert [row["loss"] for row in rows(out)[1:]] == pytest.approx([row["loss"] for row in expected[1:]], rel=0.03)


# Further forms, with their indexes and ledgers

HERE = "/proc/self/cwd"
FORMS = {
    "classify": "finetune",
    "segment": "finetune",
    "manifest": "finetune",  # with absolute paths
    "windows": "finetune",  # tars, of which the cache holds too few to shuffle them all together
    "lora": "asr",
    "dev": "asr",
    "speech-windows": "asr",
}
SCRIPTS = FORMS | {"imported": "moe", "vocabulary": "asr", "absolute-names": "asr"}
FINISHED = [name for name in FORMS if name != "speech-windows"]
at_the_same_path = pytest.mark.skipif(sys.platform != "linux", reason=f"needs {HERE}")


class Stored:
    """A copy of a stored run in the working folder, beside a copy of the data."""

    def __init__(self, name, state="stopped", release="f7f1cb1"):
        self.original = STORED / release / state / name
        self.out = shutil.copytree(self.original, Path.cwd() / "run")
        self.script = ROOT / f"train_{SCRIPTS[name]}.py"

    def run(self, *flags):
        return call("--output_dir", self.out, *flags, script=self.script)

    def resume(self, *flags):
        return self.run("--config", self.out / "config.yaml", *flags)

    def moved(self):
        """The flags that name the data by another path. Shards move from the server to the disk."""
        for manifest in Path("data").glob("*.csv"):
            manifest.write_bytes(manifest.read_bytes().replace(HERE.encode(), Path.cwd().as_posix().encode()))
        settings = yaml.safe_load((self.out / "config.yaml").read_text())
        paths = {name: settings[name] for name in ("data", "val_data") if settings[name]}
        return [word for name, path in paths.items() for word in (f"--{name}", Path("data", Path(path).name))]

    def indexes(self):
        return list(self.out.glob(".plainloop.samples/index-*"))

    def assert_ends_as_it_did(self):
        """Another processor may round differently. Other samples in a batch change the loss by far more."""
        expected = [json.loads(line) for line in (self.original / "unbroken.jsonl").read_text().splitlines()]
        assert results(self.original)["step"] == 2 and results(self.out)["finished"]
        assert rows(self.out)[:3] == rows(self.original)
        for found, row in zip(rows(self.out)[3:], expected[3:], strict=True):
            assert found.keys() >= row.keys() - {"samples_per_s", "data_wait"}
            for name in row.keys() & {"step", "loss", "lr", "audio_seconds"}:
                assert found[name] == pytest.approx(row[name], rel=2e-3), f"{name} at step {row['step']}"


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder, server = shutil.copytree(STORED / "f7f1cb1/data", tmp_path / "data"), fsspec.filesystem("memory")
    for shard in folder.glob("*-shards/*.tar"):
        server.pipe(f"/{shard.parent.name}/{shard.name}", shard.read_bytes())
    yield folder
    server.rm(["/photo-shards", "/speech-shards"], recursive=True)


@at_the_same_path
@pytest.mark.parametrize("name", FORMS)
def test_a_stopped_run_goes_on_after_its_data_has_moved(name, data, capsys):
    stored = Stored(name)
    stored.resume(*stored.moved())
    assert "resuming from step 2 of 6" in capsys.readouterr().out
    stored.assert_ends_as_it_did()


@at_the_same_path
@pytest.mark.parametrize("name", FORMS)
def test_a_stopped_run_goes_on_with_its_own_index(name, data, capsys):
    """A launch that reuses an index repeats what was said when it was built, so a line added there shows it."""
    stored = Stored(name)
    (index,) = stored.indexes()
    about = json.loads((index / "about.json").read_text())
    for path, stamp in about["stamps"].items():
        if stamp:  # a checkout keeps neither the times nor the size of a folder
            os.utime(path, ns=(stamp[1], stamp[1]))
            stamp[0] = os.stat(path).st_size if os.path.isdir(path) else stamp[0]
    about["said"].append("this is the stored index")
    (index / "about.json").write_text(json.dumps(about))
    stored.resume()
    output = capsys.readouterr().out
    assert "this is the stored index" in output and stored.indexes() == [index]
    assert "resuming from step 2 of 6" in output
    stored.assert_ends_as_it_did()


@at_the_same_path
@pytest.mark.parametrize(
    ("name", "file", "sample"),
    [
        ("classify", "photos/green/3.png", "green/3.png"),
        ("manifest", "photos/green/3.png", "green/3.png"),
        ("segment", "scenes/train/images/3.png", "train/images/3.png"),
        ("lora", "speech/3.wav", "3.wav"),
        ("dev", "speech/3.wav", "3.wav"),
    ],
)
def test_a_stored_ledger_names_the_sample_that_changed(name, file, sample, data):
    stored = Stored(name)
    flags = stored.moved()
    if file.endswith(".wav"):
        shutil.copy(data / "speech/4.wav", data / file)
    else:
        picture(data / file, size=(44, 56))
    with pytest.raises(UsageError, match=rf"\(changed {sample}\)"):
        stored.resume(*flags)
    (stored.out / ".plainloop.samples/0.arrow").unlink()
    with pytest.raises(UsageError, match="holds a different run") as refusal:
        stored.resume(*flags)
    assert sample not in str(refusal.value)


@at_the_same_path
def test_a_stored_ledger_keeps_the_dev_slice_and_the_held_out_share_when_files_are_added(data, capsys):
    stored, table_file = Stored("dev"), data / "speech/metadata.csv"
    for i in range(12):
        shutil.copy(data / "speech/0.wav", data / f"speech/new{i}.wav")
    table_file.write_text(table_file.read_text() + "".join(f"new{i}.wav,do\n" for i in range(12)))
    assert stored.resume(*stored.moved(), "--accept_changes")["finished"]
    assert "19 training (0.1 min), 2 dev (0.0 min), 3 validation" in capsys.readouterr().out


@pytest.mark.parametrize("name", [*FINISHED, "imported"])
def test_a_finished_run_predicts_what_it_did(name, data):
    stored = Stored(name, "finished")
    for file in [stored.out / "predictions.csv", *stored.out.glob("*.npy"), *stored.out.glob("predicted_masks/*.png")]:
        file.unlink()
    for model in ("vit", "recogniser"):  # an export stands alone
        shutil.rmtree(data / model)
    source = "speech" if SCRIPTS[name] == "asr" else "scenes/val/images" if name == "segment" else "photos"
    stored.run("--predict", data / source)
    for found, row in zip(*(table(run / "predictions.csv") for run in (stored.out, stored.original)), strict=True):
        assert found.keys() == row.keys() and Path(found["file"]).parts[-2:] == Path(row["file"]).parts[-2:]
        assert (found.get("label"), found.get("text")) == (row.get("label"), row.get("text"))
        if "confidence" in row:
            assert float(found["confidence"]) == pytest.approx(float(row["confidence"]), abs=2e-3)
        if "mask" in row:
            mask = stored.original / "predicted_masks" / Path(row["mask"]).name
            assert (np.array(Image.open(found["mask"])) == np.array(Image.open(mask))).mean() > 0.995
    if SCRIPTS[name] != "asr":
        np.testing.assert_allclose(
            *(np.load(run / "embeddings.npy") for run in (stored.out, stored.original)), atol=2e-3
        )


@at_the_same_path
@pytest.mark.parametrize("name", FINISHED)
def test_a_finished_run_stays_finished(name, data, capsys):
    stored = Stored(name, "finished")
    stored.resume(*stored.moved())
    assert "has finished" in capsys.readouterr().out
    assert snapshot(stored.out / "model") == snapshot(stored.original / "model")


def test_an_imported_model_starts_a_run(data):
    stored, out = Stored("imported", "finished"), data.parent / "on"
    flags = ["--init_from", stored.out, "--data", data / "photos", "--batch_size", 4, "--workers", 0]
    stored.resume(*flags, "--max_steps", 1, "--lr", 0, "--output_dir", out)
    before, after = (load_file(run / "model/model.safetensors") for run in (stored.out, out))
    experts = [name for name in before if ".experts." in name]
    assert experts and all(after[name].equal(before[name]) for name in experts)


def test_a_run_of_release_0dc087b_keeps_its_vocabulary(data):
    """That release lowered IŞIK and İki as if they were English. A new run would have other letters."""
    stored = Stored("vocabulary", release="0dc087b")
    flags = stored.moved()
    stored.resume(*flags, "--stop_at", 3)
    stored.resume(*flags)  # from a checkpoint that today's code wrote
    stored.assert_ends_as_it_did()
    files = stored.out / "model/vocab.json", stored.original / "unbroken-vocab.json"
    found, expected = (json.loads(file.read_bytes()) for file in files)
    assert found == expected and "\N{COMBINING DOT ABOVE}" in found


@at_the_same_path
def test_speech_of_release_0dc087b_keeps_the_share_that_absolute_names_gave_it(data):
    stored = Stored("absolute-names", release="0dc087b")
    stored.resume("--stop_at", 3)
    stored.resume()  # from a checkpoint that today's code wrote
    stored.assert_ends_as_it_did()
