"""train_av.py where videos have classes: the stored probe, --supervised, and the screen."""

import csv
import re
import shutil

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, call, exported, fork, results, table
from safetensors.torch import load_file
from videos import make_distinct_videos

import train_av
from common.config import parse
from common.errors import UsageError

STILL = ("--max_steps", 1, "--lr", 0, "--weight_decay", 0)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("distinct")
    make_distinct_videos(root / "train", 6)
    make_distinct_videos(root / "val", 2)
    return root


@pytest.fixture(scope="module")
def self_labelled(av, data, tmp_path_factory):
    return av.run(tmp_path_factory.mktemp("self-labelled"), "--data", data, "--max_steps", 12, "--save_every", 0)


@pytest.fixture(scope="module")
def classifier(av, data, self_labelled, tmp_path_factory):
    return av.run(tmp_path_factory.mktemp("classifier"), "--data", data, "--supervised", "--init_from", self_labelled)


def predicted(av, run, source, *flags):
    call("--output_dir", run, "--predict", source, *flags, script=av.script)
    return table(run / "predictions.csv")


def share_right(rows):
    return np.mean([f"/{row['label']}/" in row["file"] for row in rows])


def test_the_stored_probe_gives_the_labels_that_were_scored(av, data, self_labelled):
    rows = predicted(av, self_labelled, data / "val")
    assert list(rows[0]) == ["file", "cluster", "confidence", "label", "label_confidence"]
    assert share_right(rows) == results(self_labelled)["final"]["linear_top1"] > 0.8
    layer = load_file(self_labelled / "model/probe.safetensors")
    logits = np.load(self_labelled / "embeddings.npy") @ layer["weight"].numpy().T + layer["bias"].numpy()
    assert [["high", "low", "middle"][best] for best in logits.argmax(axis=1)] == [row["label"] for row in rows]
    assert [row["samples"] for row in table(self_labelled / "classes.csv")] == ["2"] * 3


def test_a_few_labels_among_many_videos_are_enough_for_a_probe_and_a_classifier(av, data, tmp_path):
    with (tmp_path / "data.csv").open("w", newline="") as file:
        rows = [[path, path.parent.name if int(path.stem) < 3 else ""] for path in sorted(data.glob("train/*/*"))]
        csv.writer(file).writerows([["file_name", "label"], *rows])
    run = av.run(tmp_path / "run", "--data", tmp_path / "data.csv", "--max_steps", 12)
    assert share_right(predicted(av, run, data / "val")) > 0.8
    run = av.run(tmp_path / "next", "--data", tmp_path / "data.csv", "--val_data", data / "val", "--supervised")
    assert "Training: `data.csv`, 9 files" in (run / "model/README.md").read_text()


def test_a_classifier_starts_from_probes_and_predicts_what_it_scored(av, data, classifier):
    found = results(classifier)
    assert found["final"].keys() == {"top1", "video_top1", "audio_top1"} and found["verdict"]["metric"] == "top1"
    assert found["initial"]["top1"] > 0.8 and not (classifier / "clusters.csv").exists()
    rows = predicted(av, classifier, data / "val", "--segments")
    assert list(rows[0]) == ["file", "label", "confidence"] and share_right(rows) == found["final"]["top1"] > 0.8
    assert share_right(table(classifier / "segments.csv")) > 0.8
    snippet = re.search(r"```python\n(.*?)```", (classifier / "model/README.md").read_text(), re.DOTALL)[1]
    exec(snippet, names := {"folder": classifier / "model", "video": rows[0]["file"]})
    assert names["label"] == rows[0]["label"]


def test_each_streams_score_is_of_its_mean_over_several_clips(av, data, classifier, tmp_path):
    """One class is given another's name, and one that the model lacks: both are mistakes."""
    from torch.utils.data import default_collate

    from readers.clips import ClipSet
    from readers.sources import read_source

    for old, new in {"low": "low", "middle": "high", "high": "unknown"}.items():
        shutil.copytree(data / "val" / old, tmp_path / new)
    scores = call("--output_dir", classifier, "--eval_only", "--val_data", tmp_path, script=av.script)["final"]
    model, samples, hits = train_av.load_model(classifier / "model"), read_source(str(tmp_path), [".mp4"]), []
    for i, sample in enumerate(samples):
        out = model(default_collate([ClipSet(samples, model.cfg.clip, place=place)[i] for place in (0, 0.5, 0.99)]))
        video, audio = (out[f"{name}_logits"][:, :, 0].log_softmax(dim=1) for name in ("video", "audio"))
        means = [x.softmax(dim=1).mean(dim=0) for x in (video + audio, video, audio)]
        hits.append([model.classes[x.argmax()] == sample.label for x in means])
    assert list(scores.values()) == pytest.approx(np.mean(hits, axis=0)) and scores["top1"] == pytest.approx(1 / 3)
    assert {row["label"] for row in table(classifier / "eval_only/mistakes.csv")} == {"high", "unknown"}
    assert (classifier / "eval_only/report.html").read_text().count("taken for") >= 4


def test_from_scratch_it_learns_and_resumes_exactly_on_two_processes(av, data, tmp_path):
    flags = ["--data", data, "--supervised", "--max_steps", 30, "--lr", 0.01, "--save_every", 0, "--batch_size", 8]
    for out, stop in [("whole", []), ("resumed", ["--stop_at", 7]), ("resumed", [])]:
        fork(av.flags(tmp_path / out, *flags, *stop), 2, script=av.script)
    assert_same_weights(tmp_path / "whole", tmp_path / "resumed")
    assert results(tmp_path / "whole")["initial"]["top1"] < 0.7 < results(tmp_path / "whole")["final"]["top1"]


@pytest.mark.parametrize("source", [".", "checkpoints/step-6"])
def test_heads_are_kept_only_for_classes_of_the_same_names(source, av, data, classifier, tmp_path):
    for split in ("train", "val"):
        for old, new in {"low": "a", "middle": "b", "high": "c"}.items():
            shutil.copytree(data / split / old, tmp_path / "other" / split / new)
    flags, head = ["--supervised", "--init_from", classifier / source, *STILL], "audio_heads.0.0.weight"
    same, other = (av.run(tmp_path / f"run-{x.name}", "--data", x, *flags) for x in (data, tmp_path / "other"))
    assert torch.equal(exported(same)[head], exported(classifier)[head])
    assert results(other)["initial"]["top1"] > 0.8, "the old heads would have each class in another's place"


def test_frozen_pretrained_encoders_become_a_classifier(av, data, tiny_teachers, tmp_path):
    models = "--video_model", tiny_teachers[0], "--audio_model", tiny_teachers[1], "--image_size", 32
    run = av.run(tmp_path / "run", "--data", data, "--supervised", *models, "--freeze", "video", "audio")
    assert results(run)["initial"]["top1"] > 0.8
    assert share_right(predicted(av, run, data / "val")) == results(run)["final"]["top1"]


def test_without_classes_it_is_refused(av, data, tmp_path):
    with pytest.raises(UsageError, match="label"):
        av.run(tmp_path, "--data", data, "--labels", "none", "--supervised")


def test_the_screen_shows_a_few_scores_and_the_results_have_all(av, data, tmp_path, capsys):
    final = results(av.run(tmp_path, "--data", data, "--max_steps", 1))["final"]
    shown = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.strip()} & final.keys()
    assert shown == {"linear_top1", "nmi", "video_nmi", "audio_nmi", "agreement", "balance"} and len(final) > 25


def test_a_flag_for_self_labelling_is_refused_but_a_config_may_have_it():
    flags = ["--data", "videos", "--supervised", "--config", str(train_av.CONFIGS / "cpu.yaml")]
    assert parse(train_av.Config, flags).supervised
    with pytest.raises(UsageError, match="--clusters is for self-labelling"):
        parse(train_av.Config, [*flags, "--clusters", "10"])
