"""Which samples a rank sees at a step. An order is a function of the seed and the step, with nothing to save."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ._loader import Job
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

    def __init__(self, samples: Samples) -> None:
        self.samples = samples

    def steps_per_epoch(self, layout: Layout) -> int:
        return steps_per_epoch(len(self.samples), layout.batch_size)

    def jobs(self, layout: Layout, steps: range) -> Iterator[Job]:
        """All that this rank loads for `steps`."""
        return training_jobs(
            len(self.samples), layout.batch_size, layout.seed, steps, layout.rank, layout.ranks, layout.grad_accum
        )

    def jobs_at(self, layout: Layout, step: int, first_step: int) -> int:
        """How many of those belong to `step`."""
        return layout.grad_accum

    def samples_at(self, layout: Layout, step: int) -> int:
        """How many samples that update learns from, over all ranks."""
        return layout.batch_size


class Bucketed(Shuffled):
    """Batches that `batching` forms, such as by length.

    They vary in size, so an unreadable sample is left out rather than replaced. A micro-batch that would be empty
    holds a stand-in whose `index` is -1: give that no weight.
    """

    full_batches = False

    def __init__(self, samples: Samples, batching: Batching) -> None:
        super().__init__(samples)
        self._batching = batching

    def steps_per_epoch(self, layout: Layout) -> int:
        return self._batching.steps_per_epoch

    def jobs(self, layout: Layout, steps: range) -> Iterator[Job]:
        for step in steps:
            seed = derive_seed(layout.seed, "batch", step)  # shared, so that a batch's samples can agree on a draw
            mine = self._batching(step)[layout.rank :: layout.ranks]
            for part in np.array_split(mine, layout.grad_accum):
                yield [(index, seed) for index in part.tolist() or [-1]]

    def samples_at(self, layout: Layout, step: int) -> int:
        return len(self._batching(step))


def training_jobs(
    samples: int, batch_size: int, seed: int, steps: range, rank: int, ranks: int, accum: int
) -> Iterator[Job]:
    """This rank's micro-batches. The batch as a whole depends on neither `ranks` nor `accum`."""
    per_epoch, shuffled_for, order = steps_per_epoch(samples, batch_size), -1, np.empty(0, int)
    mine = np.array_split(np.array_split(np.arange(batch_size), ranks)[rank], accum)
    for step in steps:
        epoch, position = divmod(step, per_epoch)
        if epoch != shuffled_for:
            # RandomState is the one generator whose stream NumPy promises never to change.
            order, shuffled_for = np.random.RandomState(derive_seed(seed, "order", epoch)).permutation(samples), epoch
        for slots in mine:
            laps, places = np.divmod(position * batch_size + slots, samples)  # laps > 0 only in a tiny set
            picked = zip(order[places].tolist(), laps.tolist(), strict=True)
            yield [(index, derive_seed(seed, "sample", epoch, index, lap)) for index, lap in picked]


def single_pass_jobs(samples: int, batch_size: int, seed: int, rank: int, ranks: int) -> Iterator[Job]:
    """Each sample once. All ranks get equally many batches, so they can share collectives."""
    for start in range(rank * batch_size, samples + rank * batch_size, ranks * batch_size):
        indices = list(range(start, min(start + batch_size, samples))) or [-1]
        yield [(index, derive_seed(seed, "pass", index)) for index in indices]
