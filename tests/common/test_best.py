"""The export is the best model seen, and a run that has broken its model ends early."""

import math
import random
from types import SimpleNamespace

import pytest
import torch
from helpers import results, rows, saved_steps

from common.config import RunConfig
from common.errors import RunError
from common.hardware import make_accelerator
from common.run import Run, folder, outputs


class Numbers:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {}


class Counter:
    """State that is no module."""

    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


def train(out, scores, tests=None, event=None, trusted=True, higher=True, **settings):
    """The weight equals the step. Step n gets the share `scores[n]` of 200 right. Returns the exported step."""
    options = {"batch_size": 2, "max_steps": len(scores) - 1, "eval_every": 1, "save_every": 3, "workers": 0}
    cfg = RunConfig(output_dir=str(out), **options | settings)
    model, counter = torch.nn.Linear(1, 1), Counter()
    model.weight.data.zero_()
    stored = None

    def evaluate(table):
        score = table[int(model.weight.item())]
        run.note_evidence("score", torch.arange(200) < 200 * score, chance=0.1 if higher else None)
        return {"score": score}

    with Run(cfg, make_accelerator(cfg)) as run:
        run.plan(Numbers(), metric="score", higher_is_better=higher, trusted=trusted)
        run.restore(model=model, counter=counter)
        if run.needs_evaluation:
            if tests:
                run.report_test(evaluate(tests))
            run.report(evaluate(scores))
        for _ in run.steps():
            loss = torch.tensor(1.0)
            counter.step = run.step + 1
            model.weight.data.fill_(counter.step)
            if event:
                event(run, model, loss)
            run.should_update(loss, loss)
            run.advance(lr=0)
            if run.needs_evaluation:
                run.report(evaluate(scores))
            run.checkpoint()
        stored = run.best_weights()["weight"].item()
        run.load_best()
        assert model.weight.item() == stored and (cfg.average_best or counter.step == stored)
        run.finish(evaluate(tests or scores))
    return stored


@pytest.mark.parametrize("seed", range(12))
def test_the_best_step_is_exported_wherever_the_run_was_stopped_or_lengthened(tmp_path, seed):
    draw = random.Random(seed)
    scores, higher = [draw.choice([0.5, 0.6, 0.7, 0.8, 0.9, math.nan]) for _ in range(10)], bool(seed % 2)
    scores[0], shorter = 0.7, draw.randrange(2, 9)

    def expected(last):
        sound = [step for step in range(last + 1) if not math.isnan(scores[step])]
        return max(sound, key=lambda step: (scores[step] if higher else -scores[step], step))

    options = {"keep": 1, "higher": higher}
    train_until = {"max_steps": shorter, **options}
    assert train(tmp_path, scores, stop_at=draw.randrange(1, shorter), **train_until) is None
    assert train(tmp_path, scores, **train_until) == results(tmp_path)["exported_step"] == expected(shorter)
    assert train(tmp_path, scores, **options) == results(tmp_path)["exported_step"] == expected(9)
    assert results(tmp_path)["final"]["score"] == scores[expected(9)]
    assert [row["score"] for row in rows(tmp_path)] == [None if math.isnan(x) else x for x in scores]


@pytest.mark.parametrize("flags", [{}, {"average_best": 1}, {"average_best": 3}, {"eval_every": 0}])
def test_a_run_that_only_does_harm_exports_step_0(tmp_path, flags):
    assert train(tmp_path, [0.967, 0.9, 0.8, 0.667], **flags) == 0
    verdict = results(tmp_path)["verdict"]
    assert (verdict["outcome"], verdict["final"]) == ("same", 0.967) and "model of step 0" in verdict["summary"]


def test_a_kill_during_the_export_is_no_obstacle_to_the_next(tmp_path, monkeypatch):
    def kill(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Run, "finish", kill)
        patch.setattr(folder, "shutil", SimpleNamespace(rmtree=lambda *_, **__: None))  # so nothing is cleared up
        train(tmp_path, [0.5, 0.9, 0.6])
    assert list(tmp_path.glob(".plainloop.scratch/*")) and train(tmp_path, [0.5, 0.9, 0.6]) == 1


def test_the_last_step_on_request_and_the_best_afterwards(tmp_path):
    scores = [0.5, 0.6, 0.7, 0.9, 0.6, 0.3]
    assert train(tmp_path, scores, export="last") == 5 and results(tmp_path)["verdict"]["outcome"] == "worse"
    assert train(tmp_path, scores) == 3


def test_a_model_that_is_worse_on_the_test_split_is_not_uploaded(tmp_path, monkeypatch):
    uploads = []
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(outputs, "upload", lambda cfg, run: uploads.append(run.name))
    train(tmp_path / "better", [0.5, 0.9], [0.5, 0.9], push_to_hub="me/model")
    with pytest.raises(RunError, match="so it is not uploaded"):
        train(tmp_path / "worse", [0.5, 0.9], [0.9, 0.5], push_to_hub="me/model")
    assert uploads == ["better"] and results(tmp_path / "worse")["finished"]


def test_a_mean_leaves_out_what_is_worse_than_the_start(tmp_path):
    assert train(tmp_path, [0.6, 0.8, 0.5, 0.7, 0.4], average_best=3) == 2
    assert results(tmp_path)["averaged_steps"] == [1, 3]


def test_a_score_that_cannot_be_trusted_chooses_nothing(tmp_path):
    assert train(tmp_path, [0.9, 0.8, 0.1, 0.1, 0.1], trusted=False) == 4


def test_the_test_split_gives_the_verdict_and_chooses_nothing(tmp_path):
    scores, tests = [0.5, 0.9, 0.6, 0.7], [0.4, 0.6, 0.95, 0.8]
    assert train(tmp_path, scores, tests) == 1
    found = results(tmp_path)
    assert (found["initial"], found["final"]) == ({"score": 0.4}, {"score": 0.6})
    assert (found["verdict"]["split"], found["verdict"]["outcome"]) == ("test", "better")
    assert found["verdict"]["p_value"] == pytest.approx(2 * 0.5**40)  # 40 gains and no loss, and no choice to allow for
    assert [row["score"] for row in rows(tmp_path)] == scores
    assert train(tmp_path / "val", scores[:2] + tests[2:]) == 2
    assert results(tmp_path / "val")["verdict"]["split"] == "val"


def test_a_run_of_any_length_is_scored_and_saved_on_the_way(tmp_path):
    train(tmp_path, [0.5] * 24, eval_every=None, save_every=None, keep=9)
    assert [row["step"] for row in rows(tmp_path) if "score" in row] == [0, 5, 10, 15, 20, 23]
    assert sorted(saved_steps(tmp_path)) == [5, 10, 15, 20, 23]


COLLAPSING = [0.7, 0.8, 0.85, 0.3] + [0.11] * 26 + [0.6]


def test_a_model_that_falls_to_chance_ends_the_run(tmp_path):
    for _ in range(2):  # the same command again ends the same way
        assert train(tmp_path, COLLAPSING) == 2
        found = results(tmp_path)
        assert (found["finished"], found["ended_early"]["step"], found["step"]) == (True, 7, 6)
    train(tmp_path, COLLAPSING, stop_early=False)
    assert results(tmp_path)["step"] == 30 and "ended_early" not in results(tmp_path)


@pytest.mark.parametrize("scores", [[0.1, 0.14, 0.1, 0.1, 0.1, 0.1, 0.5], [0.7, 0.1, 0.5, 0.1, 0.6, 0.8]])
def test_a_slow_start_or_a_dip_is_no_collapse(tmp_path, scores):
    assert train(tmp_path, scores) == len(scores) - 1


def _nan_loss(run, model, loss):
    if run.step >= 4:
        loss.fill_(math.nan)


def _nan_weights(run, model, loss):
    if run.step >= 4:
        model.bias.data.fill_(math.nan)


def _collapse(run, model, loss):
    if run.step == 4:
        run.collapsed("all embeddings are equal")


@pytest.mark.parametrize(("event", "cause"), [(_nan_loss, "--rewind 3"), (_nan_weights, "bias"), (_collapse, "equal")])
def test_a_run_that_diverges_fails_early_and_leaves_its_best(tmp_path, event, cause):
    scores = [0.5, 0.6, 0.8, 0.7, 0.7] + [0.9] * 400  # whatever a broken model seems to score
    with pytest.raises(RunError, match=f"step 2 is exported, but .*{cause}"):
        train(tmp_path, scores, event=event)
    found = results(tmp_path)
    assert (found["exported_step"], found["final"], found["step"]) == (2, {"score": 0.8}, 3)
    assert found["ended_early"]["step"] < 20 and saved_steps(tmp_path) == [3]
