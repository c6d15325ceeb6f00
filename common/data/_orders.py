"""Which samples a rank sees at a step. An order is a function of the seed and the step, with nothing to save."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from ._loader import Job
from ._windows import Windows
from .batches import Batching, Samples, derive_seed, steps_per_epoch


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
    windows: Windows | None = None  # with these, samples mix only within each

    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    @property
    def can_use_windows(self) -> bool:
        return True

    def use_windows(self, windows: Windows) -> None:
        self.windows = windows

    def window_at(self, layout: Layout, step: int, first_step: int) -> int:
        """Of the first sample that is loaded for `step`. They are counted through all epochs."""
        return window_of(self.windows, len(self.samples), layout.batch_size, step)

    def blocks_of(self, window: int) -> list[int]:
        assert self.windows
        epoch, number = divmod(window, self.windows.count)
        return self.windows.of_epoch(epoch)[number]

    def steps_per_epoch(self, layout: Layout) -> int:
        return steps_per_epoch(len(self.samples), layout.batch_size)

    def jobs(self, layout: Layout, steps: range) -> Iterator[Job]:
        """All that this rank loads for `steps`."""
        size, seed, rank, ranks, accum = layout
        return training_jobs(len(self.samples), size, seed, steps, rank, ranks, accum, self.windows)

    def jobs_at(self, layout: Layout, step: int, first_step: int) -> int:
        """How many of those belong to `step`."""
        return layout.grad_accum

    def samples_at(self, layout: Layout, step: int) -> int:
        """How many samples that update learns from, over all ranks."""
        return layout.batch_size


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

    @property
    def can_use_windows(self) -> bool:
        return hasattr(self._batching, "among")

    def use_windows(self, windows: Windows) -> None:
        self.windows, self._batching = windows, _WindowedBatches(self._batching, windows)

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


def window_of(windows: Windows | None, samples: int, batch_size: int, step: int) -> int:
    assert windows
    epoch, position = divmod(step, steps_per_epoch(samples, batch_size))
    return epoch * windows.count + windows.number_at(epoch, position * batch_size)


def training_jobs(
    samples: int,
    batch_size: int,
    seed: int,
    steps: range,
    rank: int,
    ranks: int,
    accum: int,
    windows: Windows | None = None,
) -> Iterator[Job]:
    """This rank's micro-batches. The batch as a whole depends on neither `ranks` nor `accum`."""
    per_epoch, shuffled_for, order = steps_per_epoch(samples, batch_size), -1, np.empty(0, np.uint32)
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
