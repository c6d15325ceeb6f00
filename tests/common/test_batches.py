import gc
import multiprocessing
import subprocess
import sys
from collections import Counter
from contextlib import closing

import pytest
import torch
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from common.errors import RunError, Unreadable
from common.loader import Decoder, Workers
from common.orders import Layout, SinglePass, steps_per_epoch, training_jobs

seeded = settings(derandomize=True, max_examples=60, deadline=None)


def batches(samples, batch, steps, ranks=1, accum=1, seed=0):
    """Each step's (index, seed) pairs, joined over ranks and micro-batches."""
    per_rank = [list(training_jobs(samples, Layout(batch, seed, rank, ranks, accum), steps)) for rank in range(ranks)]
    assert all(len(jobs) == len(steps) * accum and all(jobs) for jobs in per_rank)
    return [
        [pair for jobs in per_rank for job in jobs[i * accum : (i + 1) * accum] for pair in job]
        for i in range(len(steps))
    ]


@seeded
@given(st.integers(1, 80), st.integers(12, 30), st.integers(1, 4), st.integers(1, 3), st.integers(0, 9))
def test_a_batch_depends_on_the_step_alone(samples, batch, ranks, accum, start):
    assert batches(samples, batch, range(start, 10), ranks, accum) == batches(samples, batch, range(10))[start:]


@seeded
@given(st.integers(1, 80), st.integers(1, 30))
def test_an_epoch_is_fair_and_no_two_views_share_a_seed(samples, batch):
    epoch = [pair for step in batches(samples, batch, range(steps_per_epoch(samples, batch))) for pair in step]
    counts = Counter(index for index, _ in epoch)
    assert len(epoch) == max(batch, samples - samples % batch)
    assert len(counts) == min(samples, len(epoch)) and max(counts.values()) - min(counts.values()) <= 1
    assert len({seed for _, seed in epoch}) == len(epoch)


def test_order_and_augmentation_change_with_the_epoch_and_the_seed():
    first, second = batches(20, 20, range(2))
    for other in (second, batches(20, 20, range(1), seed=1)[0]):
        assert [index for index, _ in other] != [index for index, _ in first]
        assert not set(other) & set(first)


@seeded
@given(st.integers(1, 50), st.integers(1, 9), st.integers(1, 4))
def test_a_single_pass_counts_each_sample_once_in_equally_many_batches(samples, batch, ranks):
    per_rank = [list(SinglePass(range(samples), batch, 0, rank, ranks)) for rank in range(ranks)]
    assert len({len(jobs) for jobs in per_rank}) == 1
    assert sorted(i for jobs in per_rank for job in jobs for i, _ in job if i >= 0) == list(range(samples))


class OddOnesBroken:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index % 2:
            raise Unreadable(f"{index}.jpg", "broken")
        return {"noise": torch.rand(())}


def test_training_substitutes_and_evaluation_leaves_out():
    job = [(0, 10), (1, 11), (2, 12)]
    batch, skipped = Decoder(OddOnesBroken(), substitute=True)[job]
    assert len(batch["index"]) == 3 and (batch["index"] % 2 == 0).all() and skipped["1.jpg"] == "broken"
    assert torch.equal(Decoder(OddOnesBroken(), substitute=True)[job][0]["noise"], batch["noise"])
    assert Decoder(OddOnesBroken(), substitute=False)[job][0]["index"].tolist() == [0, 2]
    assert Decoder(OddOnesBroken(), substitute=False)[[(1, 11)]][0]["index"].tolist() == [-1]


def fail(kind):
    raise kind("cut off")


def load(samples, jobs, substitute, workers, pin):
    with closing(Workers(workers, pin)) as pool:
        yield from pool.load(samples, jobs, substitute)


class Broken:
    """It fails when it is read, or, like the tensors of a worker that has just died, when it is received."""

    def __init__(self, kind, when):
        self.kind, self.when = kind, when

    def __getitem__(self, index):
        return fail(self.kind) if self.when == "read" else {}

    def collate(self, items):
        return {"host": FailsToArrive(self.kind)}


class FailsToArrive:
    def __init__(self, kind):
        self.kind = kind

    def __reduce__(self):
        return fail, (self.kind,)


@pytest.mark.parametrize("kind", [ConnectionResetError, EOFError])
def test_a_broken_hand_over_is_a_dead_worker_and_ends_the_loader(kind):
    before = set(multiprocessing.active_children())
    with pytest.raises(RunError, match="a loader worker has died") as kept:
        next(load(Broken(kind, "received"), [[(0, 0)]], True, workers=1, pin=False))
    assert kept.traceback and set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_sets_own_connection_error_stays_what_it_is(workers):
    with pytest.raises(ConnectionResetError, match="cut off"):
        next(load(Broken(ConnectionResetError, "read"), [[(0, 0)]], True, workers, pin=False))


def test_a_script_exits_after_an_error_in_a_worker():
    program = "from common.loader import Workers; next(Workers(2, pin=False).load([None], [[(0, 0)]], True))"
    ended = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 1 and "Caught TypeError in DataLoader worker" in ended.stderr


class Litter:
    """Only the garbage collector can free it."""

    def __init__(self, freed):
        self.itself, self.freed = self, freed

    def __del__(self):
        self.freed.append(True)


def test_workers_leave_the_parents_garbage_alone():
    freed = []

    class Collecting:
        def __getitem__(self, index):
            gc.collect()
            return {"freed": len(freed)}

    gc.disable()
    try:
        Litter(freed)
        ((batch, _),) = load(Collecting(), [[(0, 0)]], True, workers=1, pin=False)
    finally:
        gc.enable()
    assert batch["freed"].tolist() == [0]
    gc.collect()
    assert freed
