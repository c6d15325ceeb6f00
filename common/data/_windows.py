"""An order for data that is larger than the cache: shuffle its blocks, and then the samples of a few at a time."""

from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate

import numpy as np
import pyarrow.compute as pc

from ._index import Index
from .batches import derive_seed


class Blocks:
    """Where the samples of an index lie. Each of its stores counts as a block, numbered by its first sample."""

    def __init__(self, index: Index) -> None:
        def runs() -> list[list[int]]:
            encoded = pc.run_end_encode(index.column("store"))
            return [encoded.values.to_pylist(), encoded.run_ends.to_pylist()]

        stores, ends = index.remember("runs", runs)
        numbers = {store: number for number, store in enumerate(dict.fromkeys(stores))}
        self.stores = [index.stores[store] for store in numbers]
        self._ends, self._blocks = np.array(ends), np.array([numbers[store] for store in stores], int)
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
    """Each has at most `width` blocks."""

    def __init__(self, blocks: Blocks, width: int, seed: int) -> None:
        self.blocks, self.seed, self.count = blocks, seed, -(-len(blocks) // width)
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
