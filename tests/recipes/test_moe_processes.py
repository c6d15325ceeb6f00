"""Expert parallelism on real processes."""

import pytest
import torch
from helpers import ROOT, assert_same_weights, exported, fork, kill_and_resume, make_photos, results, rows, table

from common.checkpoint import read_weights

CLIPPED = ["--clip_grad", 0.01]


@pytest.fixture
def train(moe, tmp_path):
    def run(name, processes, *flags, **env):
        flags = moe.flags(tmp_path / name, *moe.EXACT, "--max_steps", 4, *flags)
        fork(flags, processes, script=ROOT / "tests/programs/experts.py", env=env)
        assert results(tmp_path / name)["processes"] == processes
        return tmp_path / name

    return run


def seen(out):
    return [torch.load(path) for path in sorted(out.glob("seen-*.pt"))]


def assert_same_state(a, b):
    assert_same_weights(a, b, atol=1e-4)
    torch.testing.assert_close(read_weights(a, "optimizer"), read_weights(b, "optimizer"), atol=1e-6, rtol=1e-3)


def assert_same_run(one, several):
    expected, ranks = seen(one)[0]["gradients"][0], seen(several)
    size = max(gradient.abs().max() for gradient in expected.values())
    for rank in ranks:
        for name, gradient in rank["gradients"][0].items():
            torch.testing.assert_close(gradient, expected[name], atol=1e-5 * size, rtol=1e-4)
    assert {name for rank in ranks for name in rank["gradients"][0]} == expected.keys()
    assert_same_state(one, several)
    # Whatever two ranks both hold is the same to the last bit: shared weights, and copies of an expert.
    last = {name: x for rank in ranks for name, x in rank["weights"][-1].items()}
    assert all(x.equal(last[name]) for rank in ranks for name, x in rank["weights"][-1].items())


def test_two_ranks_equal_one_with_half_the_expert_memory(train):
    one, two = (train(str(n), n, "--clip_grad", 0, "--batch_size", 11) for n in (1, 2))
    assert_same_run(one, two)
    assert [2 * rank["expert_bytes"] for rank in seen(two)] == [seen(one)[0]["expert_bytes"]] * 2


@pytest.mark.parametrize(
    ("experts", "processes", "flags"),
    [(4, 2, ["--top_k", 2, "--grad_accum", 2]), (3, 2, ["--balance", "bias", "--shared_expert"]), (3, 4, [])],
    ids=["4 on 2", "3 on 2", "3 on 4"],
)
def test_a_tight_clip_uses_the_whole_norm(train, experts, processes, flags):
    one, several = (train(str(n), n, *CLIPPED, "--experts", experts, *flags) for n in (1, processes))
    assert_same_run(one, several)
    gradients = {name: x for rank in seen(several) for name, x in rank["gradients"][0].items()}
    assert torch.cat([x.flatten() for x in gradients.values()]).norm().item() == pytest.approx(0.01, rel=1e-3)
    assert all(row["grad_norm"] > 0.1 for row in rows(several)[1:])


def test_muon_on_two_ranks_equals_one(train):
    assert_same_run(*(train(str(n), n, "--optimizer", "muon") for n in (1, 2)))


def test_a_rank_may_receive_no_token(train):
    one, two = (train(str(n), n, ONLY_EXPERT="0") for n in (1, 2))
    assert_same_run(one, two)
    assert rows(two)[1]["load/0.1/0"] == 1
    assert not any(x.any() for name, x in seen(two)[1]["gradients"][0].items() if "experts" in name)


def test_an_overflow_on_one_rank_skips_the_step_on_all(train):
    out = train("two", 2, *CLIPPED, OVERFLOW="1")
    for rank in seen(out):
        first, skipped, third, _ = rank["weights"]
        assert all(x.equal(first[name]) for name, x in skipped.items()) and rank["scale"] == 512
        assert not third["net.head.fc.weight"].equal(first["net.head.fc.weight"])
    gradients = {name: x for rank in seen(out) for name, x in rank["gradients"][0].items()}
    assert torch.cat([x.flatten() for x in gradients.values()]).norm().item() == pytest.approx(0.01 * 1024, rel=1e-3)


def test_a_checkpoint_moves_between_process_counts(train):
    for step, processes in enumerate([2, 1, 2, 4, 2], 1):
        moved = train("moved", processes, "--max_steps", 5, "--stop_at", step)
        assert results(moved)["step"] == step
    assert_same_state(moved, train("one", 1, "--max_steps", 5))


def test_the_best_steps_experts_are_exported_from_every_rank(moe, tmp_path):
    """Validation has other labels, so that learning can only harm. The run is resumed on the way."""
    val = make_photos(tmp_path / "val", 3, seed=1)
    for old, new in [("red", "spare"), ("green", "red"), ("blue", "green"), ("spare", "blue")]:
        (val / old).rename(val / new)
    out = tmp_path / "run"
    flags = moe.flags(out, *moe.EXACT, "--val_data", val, "--export", "best", "--eval_every", 1, "--lr", 1e-2)
    flags += ["--max_steps", 12, "--rand_augment", "none"]
    fork([*flags, "--stop_at", 10], 2, script=ROOT / "tests/programs/experts.py")
    ranks = seen(out)
    fork(flags, 2, script=moe.script)
    step = max(rows(out), key=lambda row: (row["top1"], row["step"]))["step"]
    assert 0 < results(out)["exported_step"] == step < 10
    best = {name.removeprefix("net."): x for rank in ranks for name, x in rank["weights"][step - 1].items()}
    assert len({name.split(".")[6] for name in best if ".experts." in name}) == 4
    assert all(exported(out)[name].equal(x) for name, x in best.items())


def test_each_of_33_validation_pictures_counts_once(moe, train, tmp_path):
    val = make_photos(tmp_path / "val", 11, seed=2)
    one, two = (train(str(n), n, "--batch_size", 8, "--max_steps", 1, "--val_data", val) for n in (1, 2))
    assert results(two)["final"] == pytest.approx(results(one)["final"], abs=1e-5)
    fork(["--output_dir", one, "--predict", val], 2, script=moe.script)
    predictions = table(one / "predictions.csv")
    assert len({row["file"] for row in predictions}) == len(predictions) == 33
    right = sum(row["file"].split("/")[-2] == row["label"] for row in predictions)
    assert results(two)["final"]["top1"] == pytest.approx(right / 33)


def test_the_dense_twin_can_be_sharded(train):
    assert_same_state(train("two", 2, "--experts", 1, *CLIPPED, SHARD="1"), train("one", 1, "--experts", 1, *CLIPPED))


def test_a_killed_run_ends_bit_identical(moe, tmp_path):
    def flags(out):
        return moe.flags(
            out, "--max_steps", 24, "--eval_every", 8, "--save_every", 1, "--top_k", 2, "--optimizer", "muon"
        )

    whole, out = tmp_path / "whole", tmp_path / "broken"
    fork(flags(whole), 2, script=moe.script)
    kill_and_resume(flags(out), out, after=7, script=moe.script)
    assert_same_weights(whole, out)
    assert rows(out) == rows(whole)
