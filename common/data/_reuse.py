"""Training on each loaded sample several times, when preparing it costs more than learning from it.

Samples arrive in numbered groups, one in each update. A batch is the newest group and a random few of the latest
others. Which ones follows from the seed and the step, so a resumed run loads those groups again and saves nothing.
"""

import math
import random
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from ._loader import Job
from ._orders import Layout, Shuffled, training_jobs, window_of
from ._windows import Windows
from .batches import Samples, derive_seed


class Reuse:
    """The buffer of a `Reused` order. Prepare each group that `Run.steps` yields, and pass the results to `mix`.

    Each sample is drawn about `times` times, from a buffer of about `buffer` samples over all ranks.
    """

    def __init__(self, times: int, buffer: int, batch_size: int, seed: int, rank: int = 0, ranks: int = 1) -> None:
        self._seed, self._rank, self._ranks = seed, rank, ranks
        self._group = ranks * math.ceil(batch_size / (times * ranks))  # equal shares, so that no rank gets none
        self._draws = math.ceil(batch_size / self._group)
        self._rows = len(range(rank, batch_size, ranks))
        self._window = max(self._draws, buffer // self._group)
        self._held: deque[Any] = deque(maxlen=self._window)

    def mix(self, step: int, new: Iterable[Any], parts: int = 1) -> list[Any]:
        """This rank's batch in `parts`. An entry of `new` is any nest of tensors with one row for each sample."""
        self._held.extend(new)
        older = random.Random(derive_seed(self._seed, "reuse", step)).sample(
            range(len(self._held) - 1), self._draws - 1
        )
        batch = tree_map(lambda *rows: torch.cat(rows)[: self._rows], *(self._held[i] for i in [-1, *older]))
        return [tree_map(lambda x: x.tensor_split(parts)[i], batch) for i in range(parts)]  # noqa: B023

    def _new(self, step: int, start: int) -> range:
        """The groups to load for `step`, in a launch that began at `start`."""
        end = step + self._draws
        return range(max(0, end - self._window) if step == start else end - 1, end)

    def _jobs(self, samples: int, steps: Sequence[int], windows: Windows | None = None) -> Iterator[Job]:
        groups = range(self._new(steps[0], steps[0]).start, steps[-1] + self._draws) if steps else range(0)
        return training_jobs(samples, self._group, self._seed, groups, self._rank, self._ranks, 1, windows)


class Reused(Shuffled):
    """In place of micro-batches, each step yields the groups that are new to `reuse`."""

    def __init__(self, samples: Samples, reuse: Reuse) -> None:
        super().__init__(samples)
        self._reuse = reuse

    def jobs(self, layout: Layout, steps: range) -> Iterator[Job]:
        return self._reuse._jobs(len(self.samples), steps, self.windows)

    def window_at(self, layout: Layout, step: int, first_step: int) -> int:
        return window_of(self.windows, len(self.samples), self._reuse._group, self._reuse._new(step, first_step).start)

    def jobs_at(self, layout: Layout, step: int, first_step: int) -> int:
        return len(self._reuse._new(step, first_step))
