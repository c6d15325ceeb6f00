"""train_contrast.py on real processes."""

import json
import signal

import pytest
import torch
from helpers import ROOT, Launch, assert_same_weights, fork, results, rows, saved_steps

from common.checkpoint import read_weights
from train_contrast import PRESETS


def fork_many(runs, processes, **options):
    fork([json.dumps(runs)], processes, script=ROOT / "tests/programs/many.py", **options)


def test_every_method_on_two_processes(contrast, tmp_path):
    fork_many([contrast.flags(tmp_path / m, "--method", m, "--batch_size", 9, "--max_steps", 3) for m in PRESETS], 2)
    for method in PRESETS:
        out = tmp_path / method
        assert results(out)["finished"] and results(out)["processes"] == 2
        assert all(row["loss"] > 0 for row in rows(out)[1:])
        assert (out / "shared-0.txt").read_text() == (out / "shared-1.txt").read_text(), method


@pytest.mark.parametrize("shard", ["", "1"], ids=["ddp", "sharded"])
def test_two_processes_equal_one_without_batch_norm(contrast, tmp_path, shard):
    """For SimCLR this holds only if gradients flow through the gather; for a queue, if keys are unshuffled."""
    cases = {
        "simclr": ["--method", "simclr", "--head", "mlp", "--optimizer", "lars"],
        "infomin": ["--method", "infomin", "--ema", 0.5],
    }
    common = [*contrast.VIT, "--batch_size", 11]
    fork_many(
        [contrast.flags(tmp_path / f"two {name}", *common, *flags) for name, flags in cases.items()],
        2,
        env={"SHARD": shard},
    )
    for name, flags in cases.items():
        one, two = contrast.run(tmp_path / name, *common, *flags), tmp_path / f"two {name}"
        assert results(two)["processes"] == 2
        assert [row["loss"] for row in rows(two)[1:]] == pytest.approx([row["loss"] for row in rows(one)[1:]], abs=1e-4)
        assert_same_weights(one, two, atol=1e-4)
    torch.testing.assert_close(read_weights(one, "memory"), read_weights(two, "memory"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("method", "processes"), [("pirl", 2), ("mocov2", 2)])
def test_a_killed_run_ends_bit_identical(contrast, tmp_path, method, processes):
    def flags(out):
        return contrast.flags(out, "--method", method, "--max_steps", 30, "--workers", 1, "--eval_every", 8)

    whole, out = tmp_path / "whole", tmp_path / "broken"
    fork(flags(whole), processes, script=contrast.script)
    with Launch(flags(out), processes, script=contrast.script, forked=True) as job:
        job.until(lambda: max(saved_steps(out), default=0) >= 8)
        assert len(job.process.children()) == processes
        job.send(signal.SIGKILL)
        job.wait()
    assert not results(out)["finished"]
    assert "resuming from step" in fork(flags(out), processes, script=contrast.script)
    assert_same_weights(whole, out)
    torch.testing.assert_close(read_weights(whole, "memory"), read_weights(out, "memory"), atol=0, rtol=0)
    assert rows(out) == rows(whole)
