"""Under the default `--export best`, the image scripts hand over the model that their validation score chose."""

import shutil

import pytest
import torch
from helpers import exported, make_photos, results, rows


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
