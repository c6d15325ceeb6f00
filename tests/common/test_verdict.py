"""What a run says about itself: the verdict, the comparison with other models, and what to expect."""

import json
import math
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import results, save_timm
from safetensors.torch import load_file
from scipy.stats import spearmanr

from common.run import journal
from common.run.verdict import Evidence, judge

RECIPES = {"recipe": "knn_top1", "contrast": "knn_top1", "moe": "top1", "av": "nmi", "asr": "wer"}


def hits(right, count):
    return Evidence(torch.arange(count) < right, chance=0.2)


@pytest.mark.parametrize(
    ("start", "right", "outcome"),
    [(0.75, 176, "better"), (0.75, 160, "same"), (0.75, 146, "same"), (0.775, 145, "worse"), (1.0, 200, "same")],
)
def test_an_accuracy_on_200_samples(start, right, outcome):
    verdict = judge("top1", 1, start, right / 200, hits(right, 200), {}, "Lower it.")
    binomial = math.sqrt(right * (200 - right) / 200**3)
    assert verdict["outcome"] == outcome and verdict["standard_error"] == pytest.approx(binomial or 1 / 200)
    assert ("Lower it." in verdict["summary"]) == (outcome == "worse")


def test_the_same_gain_needs_enough_samples():
    outcomes = [judge("top1", 1, 0.6, 0.8, hits(4 * n, 5 * n), {}, "")["outcome"] for n in (1, 20)]
    assert outcomes == ["same", "better"]
    assert judge("top1", 1, 0.0, 1.0, hits(1, 1), {}, "")["outcome"] == "same"


def test_lower_can_be_better_and_not_finite_is_worse():
    assert [judge("wer", -1, 0.3, end, None, {}, "")["outcome"] for end in (0.1, 0.3, 0.5, None)] == [
        *("better", "same", "worse", "worse")
    ]


def test_each_baseline_is_judged_too():
    baselines = {"the download": {"top1": 0.9}, "a teacher": {"top1": 0.5}, "unscored": {}}
    summary = judge("top1", 1, 0.2, 0.7, hits(140, 200), baselines, "")["summary"]
    assert "worse than the download (0.900)" in summary and "better than a teacher (0.500)" in summary


@pytest.mark.parametrize("count", [40, 400, 4000])
def test_the_standard_error_of_a_correlation_is_its_spread_over_fresh_samples(count):
    def correlation(rows):
        return spearmanr(rows[:, 0], rows[:, 1])[0]

    draws = torch.randn(300, count, 2).cumsum(dim=2)
    estimates = [Evidence(rows, correlation).standard_error() for rows in draws[:8]]
    assert np.mean(estimates) == pytest.approx(np.std([correlation(rows) for rows in draws]), rel=0.2)


@pytest.mark.parametrize(("name", "metric"), RECIPES.items())
def test_every_recipe_ends_on_a_verdict(name, metric, request, tmp_path, capsys):
    recipe = request.getfixturevalue(name)
    found = results(recipe.run(tmp_path, "--max_steps", 2))
    verdict, screen = found["verdict"], capsys.readouterr().out
    assert (verdict["metric"], verdict["start"]) == (metric, found["initial"][metric])
    assert verdict["final"] == found["final"][metric] and verdict["samples"] == (5 if name == "asr" else 9)
    assert verdict["standard_error"] >= 0 and verdict["outcome"] in ("better", "same", "worse")
    if "top1" in metric:
        assert verdict["chance"] == 1 / 3
    assert " ".join(screen.split()).endswith(f"verdict: {verdict['outcome']}. {verdict['summary']}")
    page = (tmp_path / "report.html").read_text()
    assert page.index(f"Verdict: {verdict['outcome']}") < page.index("<section")
    recipe.run(tmp_path, "--max_steps", 2)
    assert f"verdict: {verdict['outcome']}" in capsys.readouterr().out


def test_a_run_that_learns_is_better_and_one_that_wrecks_it_is_worse(moe, tmp_path):
    flags = "--val_data", moe.photos / "train", *moe.EXACT, "--rand_augment", "none", "--save_every", 0
    good = moe.run(tmp_path / "good", *flags, "--max_steps", 30, "--lr", 5e-3)
    bad = results(moe.run(tmp_path / "bad", *flags, "--init_from", good, "--lr", 3))["verdict"]
    assert results(good)["verdict"]["outcome"] == "better"
    assert bad["outcome"] == "worse" and "Training has done harm. Try a lower --lr" in bad["summary"]


@pytest.mark.parametrize(
    ("name", "metric"), [("recipe", "similarity"), ("contrast", "effective_rank"), ("av", "agreement")]
)
def test_without_labels_it_says_what_was_not_checked(name, metric, request, tmp_path):
    recipe = request.getfixturevalue(name)
    (tmp_path / "flat").mkdir()
    for number, file in enumerate(sorted(recipe.photos.glob("*/*/*.*"))):
        shutil.copy(file, tmp_path / "flat" / f"{number}{file.suffix}")
    verdict = results(recipe.run(tmp_path / "run", "--data", tmp_path / "flat", "--max_steps", 2))["verdict"]
    assert verdict["metric"] == metric and re.search("Without labels.*was checked, not ", verdict["summary"])
    assert not (tmp_path / "run/model/probe.safetensors").exists()


def test_speech_is_judged_on_the_split_that_chose_nothing(asr, tmp_path):
    found = results(asr.run(tmp_path, "--dev_share", 0.2, "--max_steps", 2))
    assert "dev_wer" in found["final"] and (found["verdict"]["metric"], found["verdict"]["samples"]) == ("wer", 5)


def test_a_student_stands_beside_its_download_and_its_teachers(recipe, tmp_path, capsys):
    student = save_timm(tmp_path / "student", "test_resnet", 32)
    flags = "--student", student, "--student_args", "--max_steps", 1
    scratch, screen = recipe.run(tmp_path / "scratch", *flags), capsys.readouterr().out
    assert "starts from random weights. Add --pretrained" in screen and "multiply-adds" in screen
    pretrained = recipe.run(tmp_path / "pretrained", *flags, "--pretrained")
    assert "random weights" not in capsys.readouterr().out
    assert results(scratch)["baselines"]["the download"]["knn_top1"] == results(pretrained)["initial"]["knn_top1"]
    assert "The student and its alternatives" in (scratch / "report.html").read_text()

    costs = json.loads((scratch / "costs.json").read_text())["models"]
    assert list(costs) == ["this student", "the download", "cnn", "vit"]
    assert all(0 < cost["milliseconds"] < 5000 for cost in costs.values())
    # The ViT has 4 patches of 16x16x3, 5 tokens of width 24, and one block whose MLP is 3 times as wide.
    patches, attention, mlp = 4 * 768 * 24, 5 * 4 * 24 * 24 + 2 * 5 * 5 * 24, 5 * 2 * 24 * 72
    assert costs["vit"]["multiply_adds"] == patches + attention + mlp
    weights = load_file(f"{student}/model.safetensors")
    learned = [x for name, x in weights.items() if name.endswith(("weight", "bias"))]
    assert costs["this student"]["parameters"] == sum(x.numel() for x in learned)


def test_a_download_that_cannot_be_had_is_left_out(recipe, tmp_path, capsys):
    student = save_timm(tmp_path / "student", "test_resnet", 32)
    (tmp_path / "student/model.safetensors").unlink()
    out = recipe.run(tmp_path / "run", "--student", student, "--student_args", "--max_steps", 1)
    assert "cannot be loaded" in capsys.readouterr().out and list(results(out)["baselines"]) == ["cnn", "vit"]


def test_a_backbone_from_the_hub_or_a_folder_is_said_to_start_at_random(contrast, tmp_path, capsys):
    contrast.run(tmp_path / "plain", "--max_steps", 1)
    assert "random weights" not in capsys.readouterr().out
    contrast.run(tmp_path / "named", "--max_steps", 1, "--backbone", save_timm(tmp_path / "net", "test_resnet", 32))
    assert "starts from random weights" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("recipe", "distill/adapt"),
        ("contrast", "contrast/cpu"),
        ("moe", "moe/cpu"),
        ("av", "av/everyday"),
        ("asr", "asr/cpu"),
    ],
)
def test_the_first_updates_give_a_duration_and_a_config(name, config, request, tmp_path, capsys, monkeypatch):
    updates, note_update = [], journal.Journal.note_update
    monkeypatch.setattr(journal.Journal, "note_update", lambda *args: updates.append(1) or note_update(*args))
    monkeypatch.setattr(journal, "time", SimpleNamespace(monotonic=lambda: 4 * len(updates)))  # four seconds each
    recipe = request.getfixturevalue(name)
    recipe.run(tmp_path / "run", "--max_steps", 9004, "--stop_at", 5)
    screen = capsys.readouterr().out
    assert screen.count("expected duration: about 10 hours for the remaining 9000 updates") == 1
    assert f"--config configs/{config}.yaml" in screen and (recipe.script.parent / f"configs/{config}.yaml").is_file()


def test_no_config_is_suggested_to_someone_who_gave_one(moe, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("seed: 1")
    moe.run(tmp_path / "run", "--config", tmp_path / "mine.yaml")
    screen = capsys.readouterr().out
    assert "expected duration" in screen and "--config" not in screen
