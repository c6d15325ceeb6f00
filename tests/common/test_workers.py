"""Loader workers: one set for all streams, which never changes what is loaded."""

import multiprocessing
import os
import random
import subprocess
import sys
from contextlib import closing

import pytest
import torch
from helpers import ROOT

from common.errors import UsageError
from common.loader import Workers
from readers.clips import ClipCache

forks = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux alone")


class Numbers:
    def __init__(self, base, failing=None):
        self.base, self.failing = base, failing

    def __getitem__(self, index):
        if index == self.failing:
            raise ValueError(f"no {index}")
        return {"value": int(self.base) + index, "worker": os.getpid()}


def values(workers, samples, count, pids=None):
    with closing(workers.load(samples, ([(index, 0)] for index in range(count)), True)) as loader:
        for batch, _ in loader:
            (set() if pids is None else pids).add(batch["worker"].item())
            yield batch["value"].item()


@forks
@pytest.mark.parametrize("count", [1, 3])
def test_streams_may_interleave_and_end_at_any_point(count):
    rng, pids, streams = random.Random(count), set(), []
    with closing(Workers(count, pin=False)) as workers:
        for _ in range(400):
            if not streams or (len(streams) < 3 and rng.random() < 0.15):
                base, length = rng.randrange(10**6), rng.choice([0, 1, 2, 7, 30])
                streams.append((values(workers, Numbers(base), length, pids), iter(range(base, base + length))))
            stream = rng.choice(streams[-1:] * 3 + streams)
            value = next(stream[0], None)
            assert value == next(stream[1], None)
            assert all(len(each.ready) <= 4 * count for each in workers._streams.values())
            if value is None or rng.random() < 0.05:
                stream[0].close()
                streams.remove(stream)
    assert len(pids) == count and not pids & {child.pid for child in multiprocessing.active_children()}


@forks
def test_each_pass_sees_its_data_set_as_it_then_is():
    class Local(Numbers):
        """It cannot be pickled."""

    with closing(Workers(2, pin=False)) as workers:
        training, samples = values(workers, Numbers(0), 20), Numbers(100)
        assert [next(training), *values(workers, samples, 2)] == [0, 100, 101]
        samples.base = 200
        assert [next(training), *values(workers, samples, 2)] == [1, 200, 201]
        assert [*values(workers, Local(300), 3), *training] == [300, 301, 302, *range(2, 20)]


@forks
def test_a_shared_tensor_stays_shared():
    with closing(Workers(1, pin=False)) as workers:
        stream = values(workers, Numbers(shared := torch.tensor(0).share_memory_()), 10)
        assert next(stream) == 0
        shared.fill_(100)
        assert list(stream)[-1] == 109


@forks
def test_an_error_stays_with_its_own_stream():
    with closing(Workers(2, pin=False)) as workers:
        training = values(workers, Numbers(0, failing=2), 20)
        assert [next(training), *values(workers, Numbers(100), 3), next(training)] == [0, 100, 101, 102, 1]
        with pytest.raises(ValueError, match="no 2"):
            next(training)


def test_what_spawned_workers_cannot_get_is_explained():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    try:
        with pytest.raises(UsageError, match="top level of a module, or use --workers 0"), pytest.warns():
            next(values(Workers(1, pin=False), Numbers(lambda: 0), 1))
    finally:
        multiprocessing.set_start_method(before, force=True)


class Counting:
    def __init__(self, cache):
        self.cache = cache

    def __getitem__(self, index):
        self.cache._bytes += 1
        return {"value": self.cache._bytes, "worker": 0}


@forks
def test_a_workers_decoded_videos_last_from_pass_to_pass():
    with closing(Workers(1, pin=False)) as workers:
        cache = ClipCache()
        assert [*values(workers, Counting(cache), 2), *values(workers, Counting(cache), 2)] == [1, 2, 3, 4]


def test_a_script_exits_although_it_never_closes_its_workers():
    program = "from common.loader import Workers; stream = Workers(2, False).load([{}], [[(0, 0)]] * 9, True)"
    subprocess.run([sys.executable, "-c", f"{program}; next(stream)"], cwd=ROOT, check=True, timeout=120)
