"""What train_asr.py does unasked: its splits, its settings, and the scores of text as it is written."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import call, results, rows, table
from layouts import listed
from recognisers import save_moonshine
from test_asr import corpus

import train_asr
from common.config import parse
from common.errors import UsageError
from common.files import write_csv
from readers.index import Index
from readers.samples import WORKING_DIRECTORY, Sample
from recipes.asr import models, transcripts
from recipes.asr.data import write_wav
from recipes.asr.family import Heard
from recipes.asr.whisper import Whisper

# Splits


@pytest.mark.parametrize(
    ("splits", "flags", "ranked_by", "judged_on", "sizes"),
    [
        (["test"], [], "dev_wer", "test", (9, 1, 3)),
        (["test"], ["--dev_share", 0], "wer", "test", (9, 1, 3)),
        (["test"], ["--dev_share", 0.3], "dev_wer", "test", (7, 3, 3)),
        (["val", "test"], [], "wer", "test", (10, 2, 3)),
        (["val"], ["--dev_share", 0.3], "dev_wer", "val", (7, 3, 2)),
    ],
)
def test_the_split_that_gives_the_verdict_chooses_nothing(
    asr, tmp_path, monkeypatch, splits, flags, ranked_by, judged_on, sizes
):
    """The judged split is right only at step 1, and the others only at step 2."""
    counts = {"train": 10, "val": 2, "test": 3}
    for split in ["train", *splits]:
        corpus(tmp_path / "data" / split, {f"{split}{i}": (0.3, "do") for i in range(counts[split])})
    scored = []

    def transcribe(run, network, family, corpus, seconds):
        is_judged = corpus.samples[0].split == judged_on
        scored.append((is_judged, run.step, len(corpus)))
        return dict.fromkeys(range(len(corpus)), Heard("do" if run.step == (1 if is_judged else 2) else "re"))

    monkeypatch.setattr(transcripts, "transcribe", transcribe)
    flags = ["--data", tmp_path / "data", "--max_steps", 3, "--eval_every", 1, "--export", "best", *flags]
    out = asr.run(tmp_path / "run", *flags)
    assert [row[ranked_by] for row in rows(out)] == [1, 1, 0, 1] and results(out)["exported_step"] == 2
    assert [step for is_judged, step, _ in scored if is_judged] == [0, 3]
    assert {(is_judged, size) for is_judged, _, size in scored} == {(False, sizes[1]), (True, sizes[2])}
    verdict = results(out)["verdict"]
    assert (verdict["split"], verdict["metric"], verdict["samples"]) == (judged_on, "wer", sizes[2])
    assert [row["split"] for row in listed(train_asr, tmp_path, *flags)].count("train") == sizes[0]
    call("--output_dir", out, "--eval_only", script=asr.script)
    assert scored[-1] == (True, 0, sizes[2])


def ten_groups_of_four(root, layout):
    """Each transcript starts with the number of its group."""
    cells = [(group, take) for group in range(10) for take in range(4)]
    lines = []
    for group, take in cells:
        name = {"folders": f"all/reader{group}/{take}.wav", "cues": f"{group}.wav"}.get(layout, f"{take}{group}.wav")
        seed = [group] if layout in ("cues", "copies") else [group, take]
        write_wav(root / name, 0.1 * np.random.RandomState(seed).randn(6400))
        more = {"column": [f"s{group}"], "cues": [take / 10, (take + 1) / 10]}.get(layout, [])
        lines.append([name, f"{group} {take}", *more])
    if layout == "kaldi":
        columns = {"wav.scp": [line[0] for line in lines], "text": [line[1] for line in lines]}
        for file, values in (columns | {"utt2spk": [group for group, _ in cells]}).items():
            (root / file).write_text("".join(f"u{i} {value}\n" for i, value in enumerate(values)))
    else:
        more = {"column": ["speaker"], "cues": ["start", "end"]}.get(layout, [])
        write_csv(root / "metadata.csv", ["file_name", "text", *more], lines)
    return root


@pytest.mark.parametrize("layout", ["column", "folders", "kaldi", "cues", "copies"])
def test_no_held_out_share_divides_a_group(tmp_path, layout):
    flags = ["--data", ten_groups_of_four(tmp_path / "data", layout), "--val_share", 0.2, "--dev_share", 0.25]

    def groups(*more):
        found = listed(train_asr, tmp_path, *flags, *more)
        return [{row["text"][0] for row in found if row["split"] == split} for split in ("train", "dev", "val")]

    train, dev, val = groups()
    assert (len(train), len(dev), len(val), len(train | dev | val)) == (6, 2, 2, 10)
    assert sum(map(len, groups("--hold_out", "files"))) > 10


def test_folders_of_one_word_each_are_not_speakers(tmp_path):
    data = corpus(tmp_path / "data", {f"{word}/{i}": (0.1, word) for word in "abcde" for i in range(8)})
    held = [row["text"] for row in listed(train_asr, tmp_path, "--data", data, "--val_share", 0.2)][-8:]
    assert len(set(held)) > 2


def test_copies_of_training_files_do_not_count(asr, tmp_path):
    data = shutil.copytree(asr.photos, tmp_path / "data")
    shutil.copy(data / "train/7.wav", data / "val/1.wav")
    out = asr.run(tmp_path / "run", "--data", data, "--max_steps", 1)
    assert results(out)["verdict"]["samples"] == 4
    assert table(out / "copies.csv") == [
        {"file": str(data / "val/1.wav"), "split": "val", "copy_of": str(data / "train/7.wav")}
    ]
    again = call("--output_dir", out, "--eval_only", "--val_data", data / "val", script=asr.script)
    assert again["final"] == results(out)["final"]
    with pytest.raises(UsageError, match="--val_data is the same as --data"):
        asr.run(tmp_path / "same", "--val_data", asr.photos)


# Settings

TINY, BASE = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"


@pytest.mark.parametrize(
    ("flags", "data", "gpu", "expected"),
    [
        ("", {}, False, {"model": BASE, "batch_seconds": 10, "max_steps": 120, "lr": 1.5e-4, "average_best": None}),
        ("", {"minutes": 600}, False, {"max_steps": None, "epochs": 1}),
        ("--epochs 3", {}, False, {"max_steps": None, "epochs": 3}),
        ("", {}, True, {"model": BASE, "batch_seconds": 120, "max_steps": None, "lr": 5e-5, "freeze": []}),
        ("--model a/b", {}, False, {"batch_seconds": 10, "max_steps": None, "lr": 5e-5, "freeze": [], "pack": False}),
        ("--init_from a", {"language": "de"}, False, {"model": BASE, "freeze": []}),
        ("", {"span": (0, 1)}, False, {"model": TINY, "pack": True, "timestamps": 0.25, "max_steps": 64}),
        ("", {"language": "German"}, False, {"model": TINY}),
        ("", {"language": "en-GB"}, False, {"model": BASE}),
        ("--language fr", {}, True, {"model": TINY, "pack": True, "timestamps": 0.5}),
        (f"--model {TINY} --pack false", {}, False, {"pack": False, "timestamps": 0.5}),
        (f"--model {TINY} --data_splits 2", {}, False, {"pack": False, "timestamps": 0.5}),
        ("--model openai/whisper-small --lora 8", {}, True, {"lr": 1e-3, "pack": True}),
        ("--lora 8", {}, False, {"lr": 1e-3}),
        ("", {"wrong": 0.75}, False, {"model": BASE, "new_head": 5, "max_steps": 3000, "freeze": []}),
        ("", {"wrong": 0.75}, True, {"new_head": 5, "max_steps": 3000}),
        ("", {"wrong": 0.75, "language": "de"}, False, {"model": TINY, "new_head": None}),
        ("--model a/b", {"wrong": 0.75}, False, {"new_head": None}),
        ("--freeze_feature_encoder false", {"wrong": 0.75}, False, {"new_head": None}),
        ("--new_head none", {"wrong": 0.75}, False, {"new_head": None, "max_steps": 120}),
        ("--lora 8 --lr 0.01", {}, False, {"lr": 0.01}),
    ],
)
def test_the_settings_follow_the_data_and_the_machine(tmp_path, monkeypatch, flags, data, gpu, expected):
    monkeypatch.setattr(models, "misspelled_share", lambda name, corpus: data.get("wrong", 0.1))
    monkeypatch.setattr(train_asr, "settings_of", lambda source: {})
    cfg = parse(train_asr.Config, ["--data", "speech", "--output_dir", str(tmp_path), *flags.split()])
    sample = Sample("a.wav", WORKING_DIRECTORY, span=data.get("span"), language=data.get("language"))
    speech = SimpleNamespace(samples=Index.of([sample]), seconds=np.array([60 * data.get("minutes", 12)]))
    train_asr.choose_model(cfg, speech)
    train_asr.choose_training(cfg, object.__new__(Whisper) if "whisper" in cfg.model else None, speech, gpu)
    assert {name: getattr(cfg, name) for name in expected} == expected


# Letter case and punctuation


def run_that_writes(asr, tmp_path, monkeypatch, reference, before, after):
    def transcribe(run, network, family, corpus, seconds):
        return dict.fromkeys(range(len(corpus)), Heard(after if run.step else before))

    monkeypatch.setattr(transcripts, "transcribe", transcribe)
    flags = ["--val_data", corpus(tmp_path / "val", dict.fromkeys("ab", (0.3, reference))), "--max_steps", 1]
    return asr.run(tmp_path / "run", "--model", save_moonshine(tmp_path / "model"), *flags)


def test_text_is_scored_and_shown_as_written_too(asr, tmp_path, monkeypatch):
    out = run_that_writes(asr, tmp_path, monkeypatch, "Do re, mi fa.", "Do re, mi la.", "do re mi fa")
    found = results(out)
    assert (found["initial"]["wer"], found["initial"]["wer_as_written"]) == (1 / 4, 1 / 4)
    assert found["final"] == {"wer": 0, "cer": 0, "wer_as_written": 3 / 4, "cer_as_written": 3 / 13}
    assert "<del>Do re,</del>" in (out / "report.html").read_text()
    assert "With letter case and punctuation, wer went from 0.250 to 0.750." in (out / "model/README.md").read_text()


@pytest.mark.parametrize(
    ("after", "lost"), [("IT'S DO RE", ["letter case", "punctuation"]), ("It's do re", ["punctuation"])]
)
def test_a_model_is_said_to_have_lost_what_the_data_lacks(asr, tmp_path, monkeypatch, after, lost):
    out = run_that_writes(asr, tmp_path, monkeypatch, "IT'S DO RE", "It's do, mi.", after)
    assert results(out)["final"] == {"wer": 0, "cer": 0, "cased": "letter case" not in lost, "punctuated": 0}
    for text in (results(out)["verdict"]["summary"], (out / "model/README.md").read_text()):
        assert [what for what in ("letter case", "punctuation") if f"has lost {what}" in text] == lost
