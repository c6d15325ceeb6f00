"""Batches of similar length under a budget of padded seconds, as a function of the step."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from ..data.batches import derive_seed

_GRAIN = 1.02  # lengths within this ratio count as equal, and so trade places from epoch to epoch
_PADDING = 0.08  # with the grain, under a tenth


def pack(lengths: Sequence[float], budget: float, most: int, padding: float = _PADDING) -> Iterator[slice]:
    """Cut falling `lengths` into runs whose longest times their count fits the budget, or that hold just one."""
    start, total = 0, 0.0
    for i, length in enumerate(lengths):
        padded = lengths[start] * (i - start + 1)
        if i > start and (padded > budget or i - start == most or total + length < (1 - padding) * padded):
            yield slice(start, i)
            start, total = i, 0.0
        total += length
    if len(lengths):
        yield slice(start, len(lengths))


class Buckets:
    """A `Batching`, for `Bucketed`. An epoch walks `parts` consecutive parts, each shuffled within itself."""

    def __init__(self, seconds: np.ndarray, budget: float, most: int, seed: int, parts: int = 1) -> None:
        self._seconds, self._budget, self._most, self._seed = seconds, budget, most, seed
        self._edges = np.linspace(0, len(seconds), min(parts, len(seconds)) + 1).astype(int)
        self._batches = lru_cache(maxsize=2)(self._form)  # the loader runs ahead of the loop
        self._ends = list(accumulate(len(self._batches(0, part)) for part in range(len(self._edges) - 1)))
        self.steps_per_epoch = self._ends[-1]

    def __call__(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.steps_per_epoch)
        part = bisect_right(self._ends, position)
        return self._batches(epoch, part)[position - (self._ends[part - 1] if part else 0)]

    def among(self, chosen: np.ndarray, number: int) -> "Buckets":
        """For the utterances of one window, when the data is larger than the cache."""
        return Buckets(self._seconds[chosen], self._budget, self._most, derive_seed(self._seed, "window", number))

    def _form(self, epoch: int, part: int) -> list[np.ndarray]:
        """The cuts depend on the rounded lengths alone, so every epoch has equally many batches."""
        first, rng = self._edges[part], np.random.RandomState(derive_seed(self._seed, "buckets", epoch, part))
        seconds = np.maximum(self._seconds[first : self._edges[part + 1]].astype(float), 0.01)
        rounded = _GRAIN ** np.ceil(np.log(seconds) / np.log(_GRAIN) - 1e-9)
        order = np.lexsort((rng.permutation(len(rounded)), -rounded))
        batches = [first + order[run] for run in pack(rounded[order].tolist(), self._budget, self._most)]
        return [batches[i] for i in rng.permutation(len(batches))]
