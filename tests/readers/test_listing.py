"""What a run says of its data, --list_data, and runs that an earlier reading began."""

import json
import shutil

import pytest
from helpers import call, results, table
from layouts import folder, listed, samples_of, splits, wav

import train_asr
import train_av
import train_contrast
import train_distill
import train_moe
from common.checkpoint import json_digest
from common.errors import UsageError
from readers.splits import fingerprint, spread

FILES = [f"Training/{name}/{i}.jpg" for name, count in [("cat", 9), ("dog", 1)] for i in range(count)]
FILES += ["Training/unlabelled/0.jpg", "Validation/cat/0.jpg", "Testing/cat/0.jpg"]
AS_RELEASED = ("--test_split", "val", "--hold_out", "files")


def test_a_run_says_what_it_understood(tmp_path, capsys):
    splits(folder(tmp_path, FILES))
    said = capsys.readouterr().out
    assert "layout: 13 files" in said and "Testing (test), Training (train), Validation (val)" in said
    assert "11 training, 1 validation and 1 test" in said and "cat (9), dog (1); 1 samples have none" in said
    assert "warning: the class 'cat' dominates, with 90%" in said
    splits(folder(tmp_path, {"metadata.csv": f"path,Class,note\n{FILES[0]},a,\n{FILES[1]},b,\n"}))
    assert "columns used: path (file), class (label); ignored: note" in capsys.readouterr().out


@pytest.mark.parametrize("script", [train_distill, train_contrast, train_moe, train_av])
def test_one_row_for_each_sample(tmp_path, script):
    suffix = ".mp4" if script is train_av else ".jpg"
    data = folder(tmp_path / "data", [name.replace(".jpg", suffix) for name in FILES])
    rows = {
        row["file"].removesuffix(suffix): (row["split"], row["label"])
        for row in listed(script, tmp_path, "--data", data)
    }
    assert len(rows) == 13 and not (tmp_path / "run").exists()
    assert rows[f"{data}/Training/dog/0"] == ("train", "dog") and rows[f"{data}/Validation/cat/0"] == ("val", "cat")
    assert rows[f"{data}/Testing/cat/0"] == ("test", "cat")
    assert rows[f"{data}/Training/unlabelled/0"] == ("unused" if script is train_moe else "train", "")


def test_ratings_under_another_name(tmp_path):
    data = folder(folder(tmp_path / "data", ["a.jpg", "b.jpg"]), {"metadata.csv": "file,stars\na.jpg,1\nb.jpg,4.5"})
    rows = listed(train_contrast, tmp_path, "--data", data, "--rating_column", "stars")
    assert sorted(row["rating"] for row in rows) == ["1.0", "4.5"]
    with pytest.raises(UsageError, match="--rating_column"):
        listed(train_contrast, tmp_path, "--data", data, "--rating_column", "score")


def test_speech_with_times_a_dev_slice_and_unusable_rows(tmp_path):
    table = "file,text,start,end,split\n" + "".join(f"a.wav,word {i},{i},{i + 1},train\n" for i in range(4))
    table += "a.wav,=last,4,,test\ngone.wav,lost,,,train\n"
    data = folder(tmp_path / "data", {"a.wav": wav(tmp_path, 6), "metadata.csv": table})
    rows = listed(train_asr, tmp_path, "--data", data, "--model", "no/such-model")
    assert sorted(row["split"] for row in rows) == ["test", "train", "train", "train", "unused", "val"]
    assert {"file": f"{data}/a.wav", "split": "test", "text": "'=last", "start": "4.0", "end": "6.0"} in rows


def test_only_an_earlier_listing_is_overwritten(tmp_path):
    data = folder(tmp_path / "data", FILES)
    assert listed(train_distill, tmp_path, "--data", data) == listed(train_distill, tmp_path, "--data", data)
    with pytest.raises(UsageError, match="would overwrite"):
        listed(train_distill, tmp_path, "--data", tmp_path / "listing.csv")
    (tmp_path / "listing.csv").write_text("my notes")
    with pytest.raises(UsageError, match="would overwrite"):
        listed(train_distill, tmp_path, "--data", data)
    assert (tmp_path / "listing.csv").read_text() == "my notes"


def as_first_read(run, train, val):
    """Make a stopped run's facts those that the first reading stored for these samples."""
    for path in run.glob("checkpoints/*/manifest.json"):
        manifest = json.loads(path.read_text())
        for split, samples in [("training", train), ("validation", val)]:
            facts = fingerprint(samples)
            del facts["reading"], facts["labels as numbers"]
            manifest["facts"][f"the {split} data"] = facts
        del manifest["sha256"]
        path.write_text(json.dumps(manifest | {"sha256": json_digest(manifest)}))


def holding_out(samples):
    held = spread(samples, round(0.1 * len(samples)))
    return [sample for sample in samples if sample not in held], [sample for sample in samples if sample in held]


def test_a_run_on_misread_data_predicts_and_says_why_it_cannot_resume(moe, photos, tmp_path):
    data = tmp_path / "data"
    for old, new in [("train", "Training"), ("val", "Testing")]:
        shutil.copytree(photos / old, data / new)
    out = moe.run(tmp_path / "run", "--data", data, "--max_steps", 2, *AS_RELEASED)
    samples = samples_of(data)
    for sample in samples:
        sample.label = sample.name.split("/")[0]
    as_first_read(out, *holding_out(samples))
    with pytest.raises(UsageError, match=r"had 62 files, now 60.*its reading was corrected"):
        moe.run(out, "--data", data)
    call("--output_dir", out, "--predict", data, script=moe.script)
    assert len(table(out / "predictions.csv")) == 69
    folder(data, {"metadata.csv": "file,label\nTraining/red/0.jpg,[1]\n"})
    with pytest.raises(UsageError, match=r"list of labels.*The reading was corrected"):
        moe.run(out, "--data", data)


def test_a_new_run_blames_no_reading_for_changed_data(moe, photos, tmp_path):
    out = moe.run(tmp_path / "run", "--stop_at", 1)
    with pytest.raises(UsageError, match="Undo that") as refusal:
        moe.run(out, "--data", photos / "train")
    assert "corrected" not in str(refusal.value)


def test_an_earlier_run_keeps_the_share_that_absolute_names_gave_it(moe, photos, tmp_path):
    rows = [
        f"{file},{file.parent.name.count('e')}.{len(file.parent.name) % 3}\n"
        for file in sorted(photos.glob("train/*/*"))
    ]
    manifest = folder(tmp_path, {"list.csv": "file,label\n" + "".join(rows)}) / "list.csv"
    out = moe.run(tmp_path / "run", "--data", manifest, "--stop_at", 1)
    samples = samples_of(manifest)
    assert {sample.label for sample in samples} == {"1.0", "1.1", "2.2"} and samples[0].name.startswith(str(photos))
    for sample in samples:
        sample.label = sample.label.removesuffix(".0")
    as_first_read(out, *holding_out(samples))
    moe.run(out, "--data", manifest, "--stop_at", 3)
    assert results(moe.run(out, "--data", manifest))["finished"]  # also from a checkpoint that today's code wrote
