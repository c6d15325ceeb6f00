"""--average_best, --keep, and the schedules."""

import os

import pytest
import torch
from helpers import exported, results, rows, saved_steps

from common.checkpoint import read_weights
from common.config import RunConfig
from common.errors import UsageError
from common.hardware import make_accelerator
from common.run import Run
from common.state import subset


class Numbers:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {}


def train(out, scores, higher_is_better=True, **settings):
    """The weight and the counter equal the step. Step n scores `scores[n]`. Returns the exported module."""
    options = {"batch_size": 2, "max_steps": len(scores) - 1, "eval_every": 1, "save_every": 0, "workers": 0}
    options["export"] = "last"
    cfg, model = RunConfig(output_dir=str(out), **options | settings), torch.nn.BatchNorm1d(1)
    with Run(cfg, make_accelerator(cfg)) as run:
        run.plan(Numbers(), metric="score", higher_is_better=higher_is_better)
        run.restore(model=model)
        if run.needs_evaluation:
            run.report({"score": scores[run.step]})
        for _ in run.steps():
            run.advance(lr=0)
            model.weight.data.fill_(run.step), model.num_batches_tracked.fill_(run.step)
            if run.needs_evaluation:
                run.report({"score": scores[run.step]})
            run.checkpoint()
        run.load_best()
        run.finish({"score": model.weight.item()})
    return model


SCORES = [9, 5, 8, 1, 7, 2, 6, 4, 0, 3]


@pytest.mark.parametrize(("higher", "best"), [(True, [2, 4, 6, 1, 7]), (False, [8, 3, 5, 9, 7])])
def test_keep_2_with_average_5(tmp_path, higher, best):
    train(tmp_path, SCORES, higher, keep=2, average_best=5, stop_at=4)
    model = train(tmp_path, SCORES, higher, keep=2, average_best=5)
    assert (model.weight.item(), model.num_batches_tracked.item()) == (pytest.approx(sum(best) / 5), best[0])
    assert {*best, 9} <= set(saved_steps(tmp_path)) and len(saved_steps(tmp_path)) == 6
    assert results(tmp_path)["final"]["score"] == model.weight.item() and rows(tmp_path)[-1]["score"] == 3


def test_a_constant_metric_averages_the_newest(tmp_path):
    assert train(tmp_path, [0] * 10, keep=1, average_best=3).weight.item() == 8


def test_a_damaged_checkpoint_is_left_out_and_the_next_best_taken(tmp_path, capsys):
    train(tmp_path, SCORES, keep=4, average_best=2, stop_at=8)
    os.truncate(tmp_path / "checkpoints/step-2/model.safetensors", 10)
    assert train(tmp_path, SCORES, keep=4, average_best=2).weight.item() == 5
    assert "leaving it out of the average" in capsys.readouterr().out


def test_averaging_needs_evaluations():
    with pytest.raises(UsageError, match="--eval_every"):
        RunConfig(average_best=3, eval_every=0).check()


@pytest.mark.parametrize(
    ("name", "part"),
    [("recipe", "student"), ("contrast", "backbone"), ("moe", "net"), ("av", ""), ("asr", ""), ("finetune", "net")],
)
def test_every_script_averages_a_finished_run_on_request(request, tmp_path, name, part):
    recipe, flags = request.getfixturevalue(name), ["--max_steps", 4, "--eval_every", 2]
    recipe.run(tmp_path, *flags)
    last, average = exported(tmp_path), exported(recipe.run(tmp_path, *flags, "--average_best", 2))
    saved = [read_weights(tmp_path / f"checkpoints/step-{step}") for step in (2, 4)]
    first, second = (subset(weights, part) if part else weights for weights in saved)
    names = [key for key in first.keys() & average.keys() if first[key].is_floating_point()]
    assert any(not average[key].equal(last[key]) for key in names)
    torch.testing.assert_close([average[key] for key in names], [(first[key] + second[key]) / 2 for key in names])
