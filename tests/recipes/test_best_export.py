"""Under the default `--export best`, the image scripts hand over the model that their validation score chose."""

import re
import shutil

import pytest
import torch
from helpers import call, exported, make_photos, results, rows


@pytest.mark.parametrize(("name", "metric"), [("finetune", "top1"), ("recipe", "knn_top1"), ("contrast", "knn_top1")])
def test_training_that_destroys_the_model_exports_its_start(name, metric, request, tmp_path):
    """A rate of 0 shows what the start is. Weight decay of one over the rate wipes out every matrix in one step."""
    recipe, flags = request.getfixturevalue(name), ["--export", "best", "--eval_every", 1, "--max_steps", 2]
    flags += {
        "finetune": ["--relative_steps", "false", "--backbone_rate", 1, "--layer_decay", 1],
        "recipe": ["--min_lr", 0],
        "contrast": ["--method", "simclr", "--optimizer", "sgd", "--stop_early", "false"],
    }[name]
    start = recipe.run(tmp_path / "start", *flags, "--max_steps", 1, "--lr", 0)
    harmful = [*flags, "--lr", 1e-12, "--weight_decay", 1e12, "--warmup", 0]
    recipe.run(tmp_path / "run", *harmful, "--stop_at", 1)
    out = recipe.run(tmp_path / "run", *harmful)

    first, *later = (row[metric] for row in rows(out))
    assert max(later) < first == results(out)["final"][metric] and results(out)["exported_step"] == 0
    matrices = [key for key, x in exported(start).items() if x.ndim > 1]
    torch.testing.assert_close([exported(out)[key] for key in matrices], [exported(start)[key] for key in matrices])


@pytest.mark.parametrize(("name", "metric"), [("finetune", "top1"), ("recipe", "knn_top1"), ("moe", "top1")])
def test_other_test_pictures_change_the_verdict_and_nothing_else(name, metric, request, tmp_path):
    recipe, data = request.getfixturevalue(name), tmp_path / "data"
    shutil.copytree(recipe.photos / "train", data / "train")
    flags = ["--data", data, "--export", "best", "--eval_every", 1, "--max_steps", 2]
    make_photos(data / "test", 2, seed=5)
    first = recipe.run(tmp_path / "first", *flags)
    shutil.rmtree(data / "test")
    make_photos(data / "test", 4, seed=6)
    (data / "test/red").rename(data / "test/other"), (data / "test/blue").rename(data / "test/red")
    second = recipe.run(tmp_path / "second", *flags)

    assert rows(first) == rows(second)
    torch.testing.assert_close(exported(first), exported(second), atol=0, rtol=0)
    verdicts = [results(out)["verdict"] for out in (first, second)]
    assert [(verdict["split"], verdict["samples"]) for verdict in verdicts] == [("test", 6), ("test", 12)]
    assert verdicts[1]["final"] == results(second)["final"][metric]


WIPE_OUT = ("--lr", 1e-12, "--weight_decay", 1e12, "--warmup", 0, "--min_lr", 0, "--export", "best")


def test_without_labels_the_similarity_keeps_a_destroyed_student_from_being_exported(recipe, tmp_path):
    flags = "--labels", "none", "--projector", "linear", "--ridge_start", "--max_steps", 2
    found = results(recipe.run(tmp_path, *flags, *WIPE_OUT))
    assert rows(tmp_path)[-1]["similarity"] < found["initial"]["similarity"] and found["exported_step"] == 0


def test_the_best_step_is_scored_again_when_the_validation_data_changes(finetune, tmp_path):
    data, out = shutil.copytree(finetune.photos, tmp_path / "data"), tmp_path / "run"
    flags = ["--data", data, "--relative_steps", "false", "--backbone_rate", 1, "--layer_decay", 1]
    flags += ["--lr", 1e-12, "--weight_decay", 1e12, "--warmup", 0, "--export", "best"]
    start = exported(finetune.run(out, *flags, "--max_steps", 2))
    assert results(out)["exported_step"] == 0
    (data / "val/red/0.jpg").unlink()
    finetune.run(out, *flags, "--max_steps", 4, "--accept_changes", "--stop_at", 3)
    finetune.run(out, *flags, "--max_steps", 4)
    assert (results(out)["exported_step"], results(out)["verdict"]["samples"]) == (0, 8)
    assert rows(out)[-1]["top1"] < 0.5  # it went on from the wiped weights, and not from the best
    torch.testing.assert_close(exported(out), start, atol=0, rtol=0)


@pytest.mark.parametrize(("name", "metric"), [("recipe", "knn_top1"), ("segment", "miou")])
def test_init_from_alone_goes_on_with_its_sources_model(name, metric, request, tmp_path, capsys):
    recipe = request.getfixturevalue(name)
    source = recipe.run(tmp_path / "source", "--max_steps", 2)
    flags = ["--data", recipe.photos, "--init_from", source, "--output_dir", tmp_path / "on", "--max_steps", 1]
    flags += ["--workers", 0, *(["--task", "segment"] if name == "segment" else [])]
    found = call(*flags, script=recipe.script)
    assert found["initial"][metric] == pytest.approx(results(source)["final"][metric], abs=1e-4)
    assert not re.search("has no (head|matching projector)", capsys.readouterr().out)
