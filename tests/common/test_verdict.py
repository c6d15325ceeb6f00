"""What a run says about itself: the verdict, the comparison with other models, and what to expect."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, call, make_photos, picture, results, save_timm
from safetensors.torch import load_file
from scipy.stats import binomtest, permutation_test, spearmanr

from common.config import RunConfig, parse
from common.hardware import make_accelerator
from common.run import Run, Shuffled, journal
from common.run.verdict import DOWNLOAD, START, Evidence, Other, PairedTest, judge
from recipes.av import clustering
from recipes.finetune.segmentation import guessed
from train_finetune import mean_iou

RECIPES = {"recipe": "knn_top1", "contrast": "knn_top1", "moe": "top1", "av": "nmi", "asr": "wer"}


def hits(right, count=200, first=0):
    return (torch.arange(count) - first) % count < right


def verdict_on(before, after, score=None, sign=1, choices=1, baselines=None, **more):
    """`before` and each of the `baselines` are rows, or only a score."""
    evidence = Evidence(after, score, **more)

    def other(known):
        if isinstance(known, float):
            return Other(known)
        return Other(evidence.value(known), Evidence(known, score, **more).kept())

    others = {name: other(known) for name, known in {START: before, **(baselines or {})}.items()}
    return judge("top1", evidence.value(after), PairedTest(evidence, sign, choices), others, "Lower it.")


def rate(counts):
    errors, length = counts.sum(dim=0).tolist()
    return errors / length


def correlation(rows):
    return spearmanr(rows[:, 0], rows[:, 1])[0]


# The test


@pytest.mark.parametrize(
    ("gains", "losses", "outcome"),
    [
        (10, 0, "better"),
        (29, 4, "better"),
        (5, 0, "same"),
        (30, 20, "same"),
        (0, 0, "same"),
        (3, 9, "same"),
        (1, 12, "worse"),
    ],
)
def test_an_accuracy_gets_mcnemars_exact_test(gains, losses, outcome):
    right = 150 + gains - losses
    verdict = verdict_on(hits(150), hits(right, first=losses))
    assert verdict["outcome"] == outcome and ("Lower it." in verdict["summary"]) == (outcome == "worse")
    assert verdict["p_value"] == pytest.approx(binomtest(gains, gains + losses).pvalue if gains else 1)
    assert verdict["standard_error"] == pytest.approx((right * (200 - right) / 200**3) ** 0.5, rel=0.01)


def test_a_mean_gets_the_permutation_test_and_many_samples_its_limit():
    before, noise = torch.randn(2, 12, generator=torch.Generator().manual_seed(0)).double()
    expected = permutation_test([(noise + 0.6).numpy()], np.mean, permutation_type="samples").pvalue
    assert verdict_on(before, before + noise + 0.6)["p_value"] == pytest.approx(expected, rel=0.05)
    many = verdict_on(hits(3000, 5000), hits(3070, 5000, first=500))
    assert many["p_value"] == pytest.approx(binomtest(570, 1070).pvalue, rel=0.01)


def test_too_few_samples_or_groups_tell_nothing():
    assert [verdict_on(hits(2 * n, 5 * n), hits(5 * n, 5 * n))["outcome"] for n in (1, 4)] == ["unknown", "better"]
    assert verdict_on(hits(0, 1), hits(1, 1))["outcome"] == "unknown"
    verdict = verdict_on(hits(50), hits(200), groups=[str(i % 4) for i in range(200)])
    assert verdict["outcome"] == "unknown" and "only 200 samples in 4 groups" in verdict["summary"]


def test_a_gain_within_one_group_is_one_gain():
    assert verdict_on(hits(150), hits(160), groups=[str(i // 10) for i in range(200)])["outcome"] == "same"
    assert verdict_on(hits(150), hits(160), groups=[str(i % 20) for i in range(200)])["outcome"] == "better"


def test_lower_can_be_better_and_not_finite_is_worse():
    before = torch.tensor([[2, 10]] * 200)
    after = before - torch.tensor([1, 0]) * hits(10)[:, None]
    pairs = [(before, after), (before, before), (after, before)]
    assert [verdict_on(*pair, rate, sign=-1, counts=True)["outcome"] for pair in pairs] == ["better", "same", "worse"]
    assert [judge("wer", end, None, {START: Other(0.3)})["outcome"] for end in (0.1, None)] == ["unknown", "worse"]


@pytest.mark.parametrize("guess", [lambda right: hits(right, first=20), lambda right: right / 200])
def test_better_has_to_beat_chance(guess):
    verdicts = [verdict_on(hits(40), hits(120), chance=guess(right)) for right in (60, 116, 200)]
    assert [verdict["outcome"] for verdict in verdicts] == ["better", "same", "same"]
    assert verdicts[1]["chance"] == 0.58 and "not shown to beat chance" in verdicts[1]["summary"]
    assert verdict_on(hits(0, 25), hits(25, 25), chance=0.9)["outcome"] == "same"  # which guessing does 7% of the time


def test_better_has_to_beat_the_download_but_no_teacher():
    assert verdict_on(hits(40), hits(140), baselines={DOWNLOAD: hits(138)})["outcome"] == "same"
    assert verdict_on(hits(40), hits(140), baselines={DOWNLOAD: hits(180)})["outcome"] == "same"
    verdict = verdict_on(
        hits(154),
        hits(179, first=4),
        chance=hits(40),
        baselines={DOWNLOAD: hits(150), "dinov2-small": hits(191, first=2)},
    )
    assert verdict["summary"] == (
        "The model is better than at step 0: top1 went from 0.770 to 0.895. A paired test on 200 samples gives "
        "p < 0.001. It is better than chance (0.200). It is better than the download (0.750). "
        "It is worse than dinov2-small (0.955)."
    )


def test_a_score_without_rows_is_judged_only_where_any_pairing_would_agree():
    assert [verdict_on(start, hits(160))["outcome"] for start in (0.5, 0.75, 0.99)] == ["better", "unknown", "worse"]
    assert verdict_on(0.5, hits(160))["p_value"] == pytest.approx(binomtest(100, 140).pvalue)
    assert verdict_on(0.5, hits(160), groups=[str(i // 2) for i in range(200)])["outcome"] == "unknown"
    assert verdict_on(0.1, hits(160).double())["outcome"] == "unknown"
    summary = verdict_on(torch.zeros(50), torch.ones(50), baselines={"k-means": 0.5})["summary"]
    assert "How it compares with k-means (0.500) is not established" in summary


# Simulated pairs of models. A model has its own luck with each group, and with each sample.


def simulated(kind, grouped, steps, gain, draws):
    """The share of the draws with each outcome. The export is the best of so many `steps`, which have that `gain`."""
    random = np.random.default_rng(0)
    score, sign = (rate, -1) if kind == "ratio" else (None, 1)
    count = 30 if kind == "ratio" and not grouped else 150
    outcomes = []
    for _ in range(draws):
        group = random.choice(24, count, p=np.arange(4, 28) / 372) if grouped else np.arange(count)
        skill = random.normal(size=count) + 0.5 * random.normal(size=(1 + steps, count))
        skill += 0.5 * random.normal(size=(1 + steps, count))[:, group]
        skill[1:] += gain
        if kind == "ratio":
            words = random.integers(3, 30, count)
            errors = random.binomial(words, 1 / (1 + np.exp(1 + skill)))
            skill = np.stack([errors, np.broadcast_to(words, errors.shape)], axis=2)
        start, *later = torch.from_numpy(skill > -0.5 if kind == "accuracy" else skill)
        before = Evidence(start, score)
        best = max(later, key=lambda rows: sign * before.value(rows))
        test = PairedTest(Evidence(best, score, groups=list(map(str, group)), counts=bool(score)), sign, steps)
        outcomes.append(test.against_rows(before.kept()).outcome)
    return {outcome: outcomes.count(outcome) / draws for outcome in ("better", "worse")}


@pytest.mark.parametrize("steps", [1, 8])
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("kind", ["accuracy", "mean", "ratio"])
def test_equal_models_are_rarely_called_different_and_real_gains_are_found(kind, grouped, steps):
    assert sum(simulated(kind, grouped, steps, gain=0, draws=500 if steps == 1 else 200).values()) <= 0.05
    assert simulated(kind, grouped, steps, gain=0.9, draws=30)["better"] >= 0.8


def test_a_rare_class_does_not_set_equal_segmenters_apart():
    random, different = np.random.default_rng(0), 0
    for _ in range(1000):
        true = (random.lognormal(5, 1, (15, 4)) * (random.random((15, 4)) < [1, 0.6, 0.4, 0.15])).astype(int)
        right = random.binomial(true, random.beta(5, 2, (2, 15, 4)))
        before, after = (torch.tensor(np.stack([x, x + np.roll(true - x, 1, 1), true], axis=1)) for x in right)
        test = PairedTest(Evidence(after, mean_iou, counts=True))
        different += test.against_rows(Evidence(before).kept()).outcome in ("better", "worse")
    assert different <= 50


def test_scores_that_are_not_means():
    random = torch.Generator().manual_seed(0)
    truth = torch.randint(4, (80,), generator=random)

    def guesses(share):
        return truth.where(torch.rand(80, generator=random) < share, torch.randint(4, (80,), generator=random))

    def pixels(guess):
        predicted, true = torch.eye(4)[guess], torch.eye(4)[truth]
        return torch.stack([predicted * true, predicted, true], dim=1)

    def nmi(rows):
        return clustering.nmi(*rows.T)

    poor, good = (torch.stack([guesses(share), truth], dim=1) for share in (0.3, 0.9))
    assert verdict_on(poor, good, correlation, chance=0.0)["outcome"] == "better"
    assert verdict_on(good, poor, nmi)["outcome"] == "worse"
    renumbered = torch.stack([(good[:, 0] + 1) % 4, truth], dim=1)
    assert verdict_on(good, renumbered, nmi)["outcome"] == "same"
    verdict = verdict_on(pixels(poor[:, 0]), pixels(good[:, 0]), mean_iou, counts=True, chance=guessed(pixels(truth)))
    assert verdict["outcome"] == "better" and verdict["chance"] == pytest.approx(truth.bincount().max() / 80 / 4)


@pytest.mark.parametrize("count", [40, 400, 4000])
def test_the_standard_error_of_a_correlation_is_its_spread_over_fresh_samples(count):
    draws = torch.randn(300, count, 2).cumsum(dim=2)
    estimates = [Evidence(rows, correlation).standard_error() for rows in draws[:8]]
    assert np.mean(estimates) == pytest.approx(np.std([correlation(rows) for rows in draws]), rel=0.2)


# Step 0's rows, across launches


def launch(out, evaluate, metric="top1", **settings):
    """Four updates that do nothing. `evaluate(run)` notes the evidence, and returns the scores."""
    cfg = RunConfig(output_dir=str(out), max_steps=4, batch_size=1, workers=0, eval_every=1, **settings)
    with Run(cfg, make_accelerator(cfg)) as run:
        run.start(Shuffled([{"x": 0}] * 4), metric=metric, state={"model": torch.nn.Linear(1, 1)})
        if run.needs_evaluation:
            run.report(evaluate(run))
        for _ in run.steps():
            run.advance(lr=0.0)
            if run.needs_evaluation:
                run.report(evaluate(run))
            run.checkpoint()
        run.load_best()
        run.finish(evaluate(run))
    return run.results


def seven_gains(run, order=range(200)):
    rows = hits(157 if run.step else 150, 210)[list(order)]
    run.note_evidence("top1", rows, names=[f"{i}.jpg" for i in order])
    return {"top1": rows.double().mean().item()}


def test_rows_outlast_a_stop_and_are_paired_by_name(tmp_path):
    whole = launch(tmp_path / "whole", seven_gains, export="last")
    assert (whole["verdict"]["outcome"], whole["verdict"]["p_value"]) == ("better", 2 / 2**7)
    for name in ("resumed", "changed"):
        launch(tmp_path / name, seven_gains, export="last", stop_at=2)
    assert launch(tmp_path / "resumed", seven_gains, export="last") == whole
    changed = launch(tmp_path / "changed", lambda run: seven_gains(run, range(209, 19, -1)), export="last")["verdict"]
    assert changed["p_value"] == 2 / 2**7 and "A paired test on 180 samples" in changed["summary"]


def test_an_export_that_was_chosen_on_the_same_samples_needs_more(tmp_path):
    def with_dev(run):
        return seven_gains(run) | {"dev_top1": 0.5}

    assert launch(tmp_path / "dev", with_dev, "dev_top1")["verdict"]["outcome"] == "better"
    verdict = launch(tmp_path / "val", seven_gains)["verdict"]
    assert (verdict["outcome"], verdict["p_value"]) == ("same", 4 * 2 / 2**7) and "among 4 steps" in verdict["summary"]


def test_without_evidence_or_matching_rows_the_outcome_is_unknown(tmp_path):
    def one_row_fewer(run):
        run.note_evidence("top1", torch.full([99 if run.step else 100], float(run.step)))
        return {"top1": run.step}

    assert launch(tmp_path / "none", lambda run: {"top1": run.step})["verdict"]["outcome"] == "unknown"
    assert launch(tmp_path / "fewer", one_row_fewer)["verdict"]["outcome"] == "unknown"


@pytest.mark.parametrize(("shape", "most"), [([50_000], 1e6), ([3000, 2048], 9e6)])
def test_many_or_wide_rows_leave_checkpoints_small(shape, most, tmp_path):
    def evaluate(run):
        run.note_evidence("top1", torch.full(shape, float(run.step)))
        return {"top1": run.step}

    assert launch(tmp_path, evaluate)["verdict"]["outcome"] == "better"
    sizes = {file.name: file.stat().st_size for file in tmp_path.glob("checkpoints/step-4/*")}
    assert sizes["manifest.json"] < 5000 and sum(sizes.values()) < most


# The recipes


@pytest.mark.parametrize(("name", "metric"), RECIPES.items())
def test_every_recipe_ends_on_a_verdict(name, metric, request, tmp_path, capsys):
    recipe = request.getfixturevalue(name)
    found = results(recipe.run(tmp_path, "--max_steps", 2))
    verdict, screen = found["verdict"], capsys.readouterr().out
    assert (verdict["metric"], verdict["start"]) == (metric, found["initial"][metric])
    assert verdict["final"] == found["final"][metric] and verdict["samples"] == (5 if name == "asr" else 9)
    assert verdict["standard_error"] >= 0 and (verdict["outcome"], verdict["split"]) == ("unknown", "val")
    assert f"only {verdict['samples']} samples" in verdict["summary"] and 0 < verdict["p_value"] <= 1
    if "top1" in metric:
        assert verdict["chance"] == 1 / 3
    assert " ".join(screen.split()).endswith(f"verdict: {verdict['outcome']}. {verdict['summary']}")
    page = (tmp_path / "report.html").read_text()
    assert page.index(f"Verdict: {verdict['outcome']}") < page.index("<section")
    recipe.run(tmp_path, "--max_steps", 2)
    assert f"verdict: {verdict['outcome']}" in capsys.readouterr().out


def test_a_run_that_learns_is_better_and_one_that_wrecks_it_is_worse(moe, tmp_path):
    flags = "--val_data", moe.photos / "train", *moe.EXACT, "--rand_augment", "none", "--save_every", 0
    flags += "--hold_out", "files"
    good = moe.run(tmp_path / "good", *flags, "--max_steps", 30, "--lr", 5e-3)
    bad = results(moe.run(tmp_path / "bad", *flags, "--init_from", good, "--lr", 3))["verdict"]
    assert results(good)["verdict"]["outcome"] == "better"
    assert bad["outcome"] == "worse" and "Training has done harm. Try a lower --lr" in bad["summary"]


@pytest.mark.parametrize(
    ("name", "metric"), [("recipe", "similarity"), ("contrast", "effective_rank"), ("av", "agreement")]
)
def test_without_labels_the_outcome_is_unknown(name, metric, request, tmp_path):
    recipe = request.getfixturevalue(name)
    (tmp_path / "flat").mkdir()
    for number, file in enumerate(sorted(recipe.photos.glob("*/*/*.*"))):
        shutil.copy(file, tmp_path / "flat" / f"{number}{file.suffix}")
    verdict = results(recipe.run(tmp_path / "run", "--data", tmp_path / "flat", "--max_steps", 2))["verdict"]
    assert verdict["metric"] == metric and re.search("Without labels.*was checked, not ", verdict["summary"])
    assert verdict["outcome"] == "unknown"
    assert not (tmp_path / "run/model/probe.safetensors").exists()


def test_groups_reach_the_verdict_and_a_changed_picture_is_not_paired(moe, tmp_path):
    files = sorted(make_photos(tmp_path / "data", 16).glob("*/*"))
    lines = [
        f"{file.parent.name}/{file.name},{file.parent.name},{'train' if i % 2 else 'val'},{i % 2}-{i // 4}\n"
        for i, file in enumerate(files)
    ]
    (tmp_path / "data/list.csv").write_text("file,label,split,patient\n" + "".join(lines))
    flags = "--data", tmp_path / "data/list.csv", "--group_column", "patient", "--max_steps", 2
    moe.run(tmp_path / "run", *flags, "--stop_at", 1)
    picture(files[0], size=(90, 90))
    verdict = results(moe.run(tmp_path / "run", *flags, "--accept_changes"))["verdict"]
    assert (verdict["samples"], verdict["groups"]) == (24, 12) and "23 samples in 12 groups" in verdict["summary"]


def test_baselines_are_paired_after_a_resume(recipe, tmp_path):
    flags = "--val_data", recipe.photos / "train", "--hold_out", "files", "--max_steps", 2
    recipe.run(tmp_path, *flags, "--stop_at", 1)
    found = results(recipe.run(tmp_path, *flags))
    kept = load_file(tmp_path / "checkpoints/step-2/run.evidence.safetensors")
    for name, scores in (found["baselines"] | {START: found["initial"]}).items():
        assert kept[f"{name}/knn_top1/values"].double().mean() == scores["knn_top1"]
    assert "A paired test on 60" in found["verdict"]["summary"] and "not established" not in found["verdict"]["summary"]


def test_a_stored_run_without_step_0s_rows_finishes_as_unknown(tmp_path):
    stored = ROOT / "tests/stored"
    out = shutil.copytree(stored / "stopped/asr", tmp_path / "run")
    flags = "--config", out / "config.yaml", "--output_dir", out, "--data", stored / "speech"
    verdict = call(*flags, script=ROOT / "train_asr.py")["verdict"]
    assert verdict["outcome"] == "unknown" and "no record of how these same samples scored" in verdict["summary"]


def test_speech_is_judged_on_the_split_that_chose_nothing(asr, tmp_path):
    found = results(asr.run(tmp_path, "--dev_share", 0.2, "--max_steps", 2))
    assert "dev_wer" in found["final"] and (found["verdict"]["metric"], found["verdict"]["samples"]) == ("wer", 5)


def test_a_student_stands_beside_its_download_and_its_teachers(recipe, tmp_path, capsys):
    student = save_timm(tmp_path / "student", "test_resnet", 32)
    flags = "--student", student, "--student_args", "--max_steps", 1
    scratch, screen = recipe.run(tmp_path / "scratch", *flags, "--pretrained", "false"), capsys.readouterr().out
    assert "from random weights" in screen and "multiply-adds" in screen
    pretrained = recipe.run(tmp_path / "pretrained", *flags, "--embedding", "backbone")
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
    out = recipe.run(tmp_path / "run", "--student", student, "--student_args", "--pretrained", "false")
    assert "cannot be loaded" in capsys.readouterr().out and list(results(out)["baselines"]) == ["cnn", "vit"]


def test_the_first_updates_give_a_duration(moe, tmp_path, capsys, monkeypatch):
    updates, note_update = [], journal.Journal.note_update
    monkeypatch.setattr(journal.Journal, "note_update", lambda *args: updates.append(1) or note_update(*args))
    monkeypatch.setattr(journal, "time", SimpleNamespace(monotonic=lambda: 4 * len(updates)))  # four seconds each
    moe.run(tmp_path / "run", "--max_steps", 9004, "--stop_at", 5)
    assert capsys.readouterr().out.count("expected duration: about 10 hours for the remaining 9000 updates") == 1


@pytest.mark.parametrize("given", [False, True])
def test_a_scripts_config_is_suggested_only_to_someone_who_gave_none(given, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("seed: 1")
    flags = ["--data", "d", "--output_dir", tmp_path / "run", "--max_steps", 6, "--workers", 0]
    cfg = parse(RunConfig, list(map(str, flags + (["--config", tmp_path / "mine.yaml"] if given else []))))
    with Run(cfg, make_accelerator(cfg)) as run:
        run.start(Shuffled([{"x": 0}] * 4), metric="top1", state={})
        run.advise(config="small.yaml")
        for _ in run.steps():
            run.advance(lr=0.0)
    assert ("start from --config small.yaml" in capsys.readouterr().out) != given
