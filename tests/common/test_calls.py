"""`Run` as a script's author meets it: the order of its calls, and several runs in one program."""

import json

import pytest
import torch
from helpers import ROOT, assert_same_weights, call, fork, launch, results

import train_moe
from common.config import RunConfig
from common.hardware import make_accelerator
from common.run import Run, Shuffled

DATA = [{"x": torch.ones(1)}] * 8


def make_calls(run, script):
    model = torch.nn.Linear(1, 1)
    optimizer, steps = torch.optim.SGD(model.parameters()), []
    calls = {
        "expect": lambda: run.expect("the teacher", {}),
        "plan": lambda: run.plan(DATA, metric="score"),
        "restore": lambda: run.restore(model=model),
        "start": lambda: run.start(Shuffled(DATA), metric="score", state={"model": model}),
        "steps": lambda: steps.append(run.steps()),
        "next": lambda: next(steps[0]),
        "guard": lambda: run.guard(optimizer, torch.ones(()), torch.ones(())),
        "advance": lambda: run.advance(lr=0.1),
        "needs_evaluation": lambda: run.needs_evaluation,
        "report": lambda: run.report({"score": 1.0}),
        "checkpoint": run.checkpoint,
        "skip": lambda: run.skip({}),
        "finish": lambda: run.finish({"score": 1.0}),
    }
    for name in script.split():
        calls[name]()


def new_run(folder):
    cfg = RunConfig(output_dir=str(folder), batch_size=2, max_steps=2, workers=0)
    return Run(cfg, make_accelerator(cfg))


@pytest.mark.parametrize("start", ["expect start", "expect plan restore", "plan expect restore"])
def test_the_right_orders(tmp_path, start):
    with new_run(tmp_path) as run:
        make_calls(run, f"{start} skip needs_evaluation report steps {'next guard advance checkpoint ' * 2} finish")
    assert run.results == results(tmp_path) and run.results["finished"] and run.results["step"] == 2


@pytest.mark.parametrize(
    ("script", "advice"),
    [
        ("restore", r"call run.start\(\) first, or run.plan\(\) and then run.restore"),
        ("steps", r"call run.start\(\) first"),
        ("report", r"call run.start\(\) first"),
        ("finish", r"call run.start\(\) first"),
        ("plan steps", "must be followed by run.restore"),
        ("plan needs_evaluation", "must be followed by run.restore"),
        ("plan skip", "must be followed by run.restore"),
        ("plan start", "A run starts once"),
        ("start start", "A run starts once"),
        ("start expect", "belongs before run.start"),
        ("start advance", "belongs in the loop"),
        ("start steps next advance advance", "once in each pass"),
        ("start steps next advance guard", "belongs in the loop"),
        ("start steps next guard checkpoint", "not counted until run.advance"),
        ("start steps next next", "exactly once in each pass"),
    ],
)
def test_a_wrong_order_is_named(tmp_path, script, advice):
    with pytest.raises(RuntimeError, match=advice), new_run(tmp_path) as run:
        make_calls(run, script)
    assert not (tmp_path / "checkpoints").exists()


def test_a_run_needs_its_with_block(tmp_path):
    with pytest.raises(RuntimeError, match="inside `with Run"):
        make_calls(new_run(tmp_path), "start")
    with new_run(tmp_path) as run:
        make_calls(run, "start")
    with pytest.raises(RuntimeError, match="inside `with Run"):
        make_calls(run, "checkpoint")


@pytest.mark.parametrize("name", ["recipe", "contrast", "moe", "av", "asr", "finetune", "segment"])
def test_main_returns_the_results(name, request, tmp_path):
    recipe = request.getfixturevalue(name)

    def main(*flags):
        return call(*recipe.flags(tmp_path, "--max_steps", 2, *flags), script=recipe.script)

    assert main("--dry_run") == {}
    assert main("--stop_at", 1) == results(tmp_path) and results(tmp_path)["stopped_by"] == "--stop_at"
    finished = main()
    assert finished["finished"] and finished == results(tmp_path) == main() == main("--predict", recipe.photos)
    (tmp_path / "results.json").write_text(json.dumps(finished | {"final": {}}))
    scores = main("--eval_only")["final"]
    assert scores and scores == pytest.approx({key: finished["final"][key] for key in scores}, abs=1e-5)


def test_several_runs_in_one_program_on_two_processes(moe, contrast, tmp_path):
    """Under the real launcher, so that the program's own exit counts too."""
    runs = [
        ("train_contrast", contrast.flags(tmp_path / "first", "--grad_accum", 3, "--deterministic")),
        ("train_moe", moe.flags(tmp_path / "unused", "--throughput")),
        ("train_moe", moe.flags(tmp_path / "unused", "--init_from", tmp_path / "nowhere")),
        ("train_moe", moe.flags(tmp_path / "last", "--stop_at", 3)),
        ("train_moe", moe.flags(tmp_path / "last")),
    ]
    launch([tmp_path, json.dumps(runs)], 2, script=ROOT / "tests/programs/runs.py")
    returned = [json.loads((tmp_path / f"returned-{rank}.json").read_text()) for rank in range(2)]
    for first, _, refused, stopped, last in returned:
        assert first == results(tmp_path / "first") and "is not a folder" in refused
        assert stopped["step"] == 3 and last == results(tmp_path / "last") and last["processes"] == 2
    fork(moe.flags(tmp_path / "alone"), 2, script=moe.script)
    assert_same_weights(tmp_path / "last", tmp_path / "alone")


def test_a_run_after_one_that_failed_in_mid_update(moe, asr, tmp_path, monkeypatch):
    """Accelerators share whether gradients are due, and speech never sets that."""
    before = asr.run(tmp_path / "before")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(train_moe.F, "cross_entropy", lambda *_: 1 / 0)
        moe.run(tmp_path / "failed", "--grad_accum", 2)
    assert_same_weights(before, asr.run(tmp_path / "after"))
