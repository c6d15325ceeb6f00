"""The process count, and sharding, change nothing but rounding."""

import json
from collections import defaultdict

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_weights, call, exported, fork, results, rows

SPY = ROOT / "tests/programs/spy.py"
FLAGS = ["--batch_size", 11, "--max_steps", 12, "--eval_every", 5, "--clip_grad", 0.01]  # 11: ranks get 6 and 5


def seen(out):
    batches = defaultdict(list)
    for path in sorted(out.glob("seen-*.jsonl")):
        for step, indices in map(json.loads, path.read_text().splitlines()):
            batches[step] += indices
    return dict(batches)


def assert_same_run(out, reference):
    assert seen(out) == seen(reference) and len(seen(out)) == 12
    assert [row.get("lr") for row in rows(out)] == [row.get("lr") for row in rows(reference)]
    for row, expected in zip(rows(out), rows(reference), strict=True):
        assert row == pytest.approx(expected, abs=1e-4)
    assert_same_weights(out, reference, atol=1e-4)


@pytest.fixture(scope="module")
def reference(recipe, tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    fork(recipe.flags(out, *FLAGS), script=SPY)
    return out


def test_from_two_processes_to_one_and_back(recipe, reference, tmp_path):
    for processes, extra in [(2, ["--stop_at", 4]), (1, ["--stop_at", 7]), (2, ["--grad_accum", 2])]:
        fork(recipe.flags(tmp_path, *FLAGS, *extra), processes, script=SPY)
        assert results(tmp_path)["processes"] == processes
    assert_same_run(tmp_path, reference)

    fork(["--output_dir", tmp_path, "--predict", recipe.photos], 2)
    files, embeddings = (tmp_path / "predictions.csv").read_text(), np.load(tmp_path / "embeddings.npy")
    call("--output_dir", tmp_path, "--predict", recipe.photos)
    assert (tmp_path / "predictions.csv").read_text() == files and len(embeddings) == 69
    np.testing.assert_allclose(np.load(tmp_path / "embeddings.npy"), embeddings, atol=1e-5)


def test_checkpoints_move_between_sharded_and_whole(recipe, reference, tmp_path):
    for processes, extra in [(2, ["--stop_at", 5]), (1, ["--stop_at", 7]), (2, [])]:
        fork(recipe.flags(tmp_path, *FLAGS, *extra), processes, script=SPY, env={"SHARD": "1" * (processes > 1)})
        assert results(tmp_path)["processes"] == processes
    assert_same_run(tmp_path, reference)


@pytest.mark.parametrize("method", ["batch", "phi_s"])
def test_the_other_statistics_span_all_ranks_too(recipe, tmp_path, method):
    one = recipe.run(tmp_path / "one", "--standardize", method)
    fork(recipe.flags(tmp_path / "two", "--standardize", method), 2)
    assert results(tmp_path / "two")["processes"] == 2
    # PHI-S's rotation is one of many equally good ones, so there only the mean and the scale must agree.
    names = [name for name in exported(one) if method == "batch" or name.endswith((".mean", ".std"))]
    torch.testing.assert_close(
        *([exported(out)[n] for n in names] for out in (one, tmp_path / "two")), atol=1e-4, rtol=0
    )
