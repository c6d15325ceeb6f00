"""From a step to its samples. An order is a function of the seed and the step, so it has nothing to save.

`derive_seed`, its labels and the order of the random draws must stay as they are, for the sake of stored runs.
"""

from __future__ import annotations

import hashlib
import math
import random
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils._pytree import tree_map

from common.data import Samples

Job = list[tuple[int, int]]  # what one load decodes: an index and a seed for each sample. Index -1 asks for padding
Batch = dict[str, Any]


def derive_seed(*parts: int | str) -> int:
    """A 32-bit seed that is unrelated to that of any other list of parts."""
    return int.from_bytes(hashlib.blake2s("/".join(map(str, parts)).encode(), digest_size=4).digest(), "big")


class Layout(NamedTuple):
    """How a run divides its batches."""

    batch_size: int
    seed: int
    rank: int
    ranks: int
    grad_accum: int


class Shuffled:
    """Full batches of --batch_size samples, in a new order for each epoch. The other orders vary this one."""

    full_batches = True  # so another sample takes the place of one that cannot be read
    can_use_windows = True
    windows: Windows | None = None  # with these, samples mix only within each

    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def use_windows(self, windows: Windows) -> None:
        self.windows = windows

    def window_at(self, layout: Layout, step: int, first_step: int) -> int:
        """Of the first sample that is loaded for `step`. They are counted through all epochs."""
        return self._window_of(step, layout.batch_size)

    def _window_of(self, batch: int, batch_size: int) -> int:
        assert self.windows
        epoch, position = divmod(batch, steps_per_epoch(len(self.samples), batch_size))
        return epoch * self.windows.count + self.windows.number_at(epoch, position * batch_size)

    def blocks_of(self, window: int) -> list[int]:
        assert self.windows
        epoch, number = divmod(window, self.windows.count)
        return self.windows.of_epoch(epoch)[number]

    def steps_per_epoch(self, layout: Layout) -> int:
        return steps_per_epoch(len(self.samples), layout.batch_size)

    def jobs(self, layout: Layout, steps: range) -> Iterator[Job]:
        """All that this rank loads for `steps`."""
        return training_jobs(len(self.samples), layout, steps, self.windows)

    def jobs_at(self, layout: Layout, step: int, first_step: int) -> int:
        """How many of those belong to `step`."""
        return layout.grad_accum

    def samples_at(self, layout: Layout, step: int) -> int:
        """How many samples that update learns from, over all ranks."""
        return layout.batch_size


def steps_per_epoch(samples: int, batch_size: int) -> int:
    """Every batch is full. The remainder sits an epoch out; a set smaller than a batch is repeated."""
    return max(1, samples // batch_size)


def training_jobs(samples: int, layout: Layout, steps: range, windows: Windows | None = None) -> Iterator[Job]:
    """This rank's micro-batches. The batch as a whole depends on neither the ranks nor --grad_accum."""
    batch_size, seed, rank, ranks, accum = layout
    per_epoch = steps_per_epoch(samples, batch_size)
    order, shuffled_for = np.empty(0, np.uint32), -1
    mine = np.array_split(np.array_split(np.arange(batch_size), ranks)[rank], accum)
    for step in steps:
        epoch, position = divmod(step, per_epoch)
        if epoch != shuffled_for and not windows:
            del order  # it takes four bytes a sample, on every rank
            order, shuffled_for = np.arange(samples, dtype=np.uint32), epoch
            # RandomState is the one generator whose stream NumPy promises never to change.
            np.random.RandomState(derive_seed(seed, "order", epoch)).shuffle(order)
        for slots in mine:
            laps, places = np.divmod(position * batch_size + slots, samples)  # laps > 0 only in a tiny set
            indices = windows.samples_at(epoch, places.tolist()) if windows else order[places].tolist()
            picked = zip(indices, laps.tolist(), strict=True)
            yield [(index, derive_seed(seed, "sample", epoch, index, lap)) for index, lap in picked]


class Batching(Protocol):
    """Batches that a script forms itself, such as by length. They must not depend on the process count.

    For data that is larger than the cache, it also needs `among(samples, window)`: a `Batching` of only those.
    """

    steps_per_epoch: int

    def __call__(self, step: int) -> np.ndarray:
        """The indices of that update's samples, over all ranks."""


class Bucketed(Shuffled):
    """Batches that `batching` forms, such as by length.

    They vary in size, so an unreadable sample is left out rather than replaced. A micro-batch that would be empty
    holds a stand-in whose `index` is -1: give that no weight. A batch may also have rows of indices, padded with -1:
    the samples of a row stay together, and share a seed.
    """

    full_batches = False

    def __init__(self, samples: Samples, batching: Batching) -> None:
        super().__init__(samples)
        self._batching: Any = batching
        self.can_use_windows = hasattr(batching, "among")

    def use_windows(self, windows: Windows) -> None:
        self.windows = windows
        self._batching = _WindowedBatches(self._batching, windows)

    def window_at(self, layout: Layout, step: int, first_step: int) -> int:
        return self._batching.place(step)[0]

    def blocks_of(self, window: int) -> list[int]:
        return super().blocks_of(self._batching.first_like(window))

    def steps_per_epoch(self, layout: Layout) -> int:
        return self._batching.steps_per_epoch

    def jobs(self, layout: Layout, steps: range) -> Iterator[Job]:
        for step in steps:
            seed = derive_seed(layout.seed, "batch", step)  # shared, so that a batch's samples can agree on a draw
            batch = self._batching(step)
            for part in np.array_split(np.arange(len(batch))[layout.rank :: layout.ranks], layout.grad_accum):
                if np.ndim(batch) == 1:
                    job = [(int(batch[row]), seed) for row in part]
                else:
                    job = [(int(i), derive_seed(seed, row)) for row in part for i in batch[row] if i >= 0]
                yield job or [(-1, seed)]

    def samples_at(self, layout: Layout, step: int) -> int:
        return int(np.count_nonzero(np.asarray(self._batching(step)) >= 0))


class Reuse:
    """The buffer of a `Reused` order. Prepare each group that `Run.steps` yields, and pass the results to `mix`.

    Each sample is drawn about `times` times, from a buffer of about `buffer` samples over all ranks. That grows from
    one batch, unless it is `full` from the start.
    """

    def __init__(
        self, times: int, buffer: int, batch_size: int, seed: int, rank: int = 0, ranks: int = 1, full: bool = False
    ) -> None:
        self.group = ranks * math.ceil(batch_size / (times * ranks))  # equal shares, so that no rank gets none
        self._layout = Layout(self.group, seed, rank, ranks, grad_accum=1)  # groups are loaded like batches
        self._draws = math.ceil(batch_size / self.group)
        self._rows = len(range(rank, batch_size, ranks))
        self._window = max(self._draws, buffer // self.group)
        self._first = self._window if full else self._draws  # groups that step 0 loads
        self._held: deque[Any] = deque(maxlen=self._window)

    def mix(self, step: int, new: Iterable[Any], parts: int = 1) -> list[Any]:
        """This rank's batch in `parts`. An entry of `new` is any nest of tensors with one row for each sample."""
        self._held.extend(new)
        rng = random.Random(derive_seed(self._layout.seed, "reuse", step))
        older = rng.sample(range(len(self._held) - 1), self._draws - 1)
        batch = tree_map(lambda *rows: torch.cat(rows)[: self._rows], *(self._held[i] for i in [-1, *older]))
        return [tree_map(lambda x: x.tensor_split(parts)[i], batch) for i in range(parts)]  # noqa: B023

    def new_groups(self, step: int, start: int) -> range:
        """The groups to load for `step`, in a launch that began at `start`."""
        end = step + self._first
        return range(max(0, end - self._window) if step == start else end - 1, end)

    def jobs(self, samples: int, steps: range, windows: Windows | None) -> Iterator[Job]:
        groups = range(self.new_groups(steps[0], steps[0]).start, steps[-1] + self._first) if steps else range(0)
        return training_jobs(samples, self._layout, groups, windows)


class Reused(Shuffled):
    """Trains on each loaded sample several times, for when preparing it costs more than learning from it.

    In place of micro-batches, each step yields the groups of samples that are new to `reuse`, usually one. A batch is
    the newest group and a random few of the latest others. Which ones follows from the seed and the step, so a resumed
    run loads those groups again and saves nothing.
    """

    def __init__(self, samples: Samples, reuse: Reuse) -> None:
        super().__init__(samples)
        self._reuse = reuse

    def jobs(self, layout: Layout, steps: range) -> Iterator[Job]:
        return self._reuse.jobs(len(self.samples), steps, self.windows)

    def window_at(self, layout: Layout, step: int, first_step: int) -> int:
        return self._window_of(self._reuse.new_groups(step, first_step).start, self._reuse.group)

    def jobs_at(self, layout: Layout, step: int, first_step: int) -> int:
        return len(self._reuse.new_groups(step, first_step))


class SinglePass(Sequence[Job]):
    """Each of `samples` once. All ranks get equally many batches, so they can share collectives."""

    def __init__(self, samples: range | np.ndarray, batch_size: int, seed: int, rank: int, ranks: int) -> None:
        self._samples, self._size, self._seed = samples, batch_size, seed
        self._starts = range(rank * batch_size, len(samples) + rank * batch_size, ranks * batch_size)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: Any) -> Any:
        start = self._starts[number]
        indices = list(map(int, self._samples[start : start + self._size])) or [-1]
        return [(index, derive_seed(self._seed, "pass", index)) for index in indices]


# For data that is larger than the cache: shuffle its blocks, and then the samples of a few at a time


class Blocks:
    """Where samples lie: those up to each of `ends` in the store of that number. Blocks count as they appear."""

    def __init__(self, stores: Sequence[Any], numbers: Sequence[int], ends: Sequence[int]) -> None:
        blocks = {number: block for block, number in enumerate(dict.fromkeys(numbers))}
        self.stores = [stores[number] for number in blocks]
        self._ends, self._blocks = np.array(ends), np.array([blocks[number] for number in numbers], int)
        self._starts = np.concatenate([[0], self._ends[:-1]])
        self.sizes = np.bincount(self._blocks, self._ends - self._starts).astype(int)

    def __len__(self) -> int:
        return len(self.stores)

    def holding(self, samples: np.ndarray) -> np.ndarray:
        return self._blocks[np.searchsorted(self._ends, samples, "right")]

    def samples_in(self, blocks: list[int]) -> np.ndarray:
        runs = np.flatnonzero(np.isin(self._blocks, blocks))
        return np.concatenate([np.arange(self._starts[run], self._ends[run], dtype=np.uint32) for run in runs])


class Windows:
    """Each epoch's blocks, in groups of at most `width`."""

    def __init__(self, blocks: Blocks, width: int, seed: int) -> None:
        self.blocks, self.seed = blocks, seed
        self.count = math.ceil(len(blocks) / width)
        self.of_epoch = lru_cache(maxsize=3)(self._cut)  # the loader runs ahead of the loop
        self._ends = lru_cache(maxsize=3)(self._count_up)
        self._order = lru_cache(maxsize=2)(self._shuffle)

    def _cut(self, epoch: int) -> list[list[int]]:
        order = np.random.RandomState(derive_seed(self.seed, "blocks", epoch)).permutation(len(self.blocks))
        return [window.tolist() for window in np.array_split(order, self.count)]

    def _count_up(self, epoch: int) -> list[int]:
        return list(accumulate(int(self.blocks.sizes[window].sum()) for window in self.of_epoch(epoch)))

    def _shuffle(self, epoch: int, number: int) -> np.ndarray:
        samples = self.blocks.samples_in(self.of_epoch(epoch)[number])
        np.random.RandomState(derive_seed(self.seed, "window", epoch, number)).shuffle(samples)
        return samples

    def number_at(self, epoch: int, position: int) -> int:
        """Of the window that holds that sample of the epoch."""
        return bisect_right(self._ends(epoch), position)

    def samples_at(self, epoch: int, positions: list[int]) -> list[int]:
        starts, numbers = [0, *self._ends(epoch)], [self.number_at(epoch, position) for position in positions]
        return [int(self._order(epoch, n)[at - starts[n]]) for n, at in zip(numbers, positions, strict=True)]


class _WindowedBatches:
    """Every epoch has the first one's windows, in another order. So all epochs have equally many batches."""

    def __init__(self, batching: Any, windows: Windows) -> None:
        self._batching, self._windows = batching, windows
        self._within = lru_cache(maxsize=3)(self._form)
        self._turns = lru_cache(maxsize=3)(self._take_turns)
        self._steps = [self._within(number)[1].steps_per_epoch for number in range(windows.count)]
        self.steps_per_epoch = sum(self._steps)

    def _form(self, number: int) -> tuple[np.ndarray, Batching]:
        samples = self._windows.blocks.samples_in(self._windows.of_epoch(0)[number])
        return samples, self._batching.among(samples, number)

    def _take_turns(self, epoch: int) -> tuple[list[int], list[int]]:
        """The windows, and the step at which each starts."""
        order = np.random.RandomState(derive_seed(self._windows.seed, "turns", epoch)).permutation(len(self._steps))
        return order.tolist(), [0, *accumulate(self._steps[number] for number in order)]

    def first_like(self, window: int) -> int:
        epoch, turn = divmod(window, len(self._steps))
        return self._turns(epoch)[0][turn]

    def place(self, step: int) -> tuple[int, int]:
        """Its window, and the steps that those blocks have had before it."""
        epoch, position = divmod(step, self.steps_per_epoch)
        order, starts = self._turns(epoch)
        turn = bisect_right(starts, position) - 1
        return epoch * len(order) + turn, epoch * self._steps[order[turn]] + position - starts[turn]

    def __call__(self, step: int) -> np.ndarray:
        window, own_step = self.place(step)
        samples, batches = self._within(self.first_like(window))
        chosen = batches(own_step)
        return np.where(chosen < 0, -1, samples[chosen].astype(int))
