"""What a data set has to offer, and the seeds from which its batches follow."""

import hashlib
from typing import Any, Protocol

import numpy as np

Batch = dict[str, Any]


class Samples(Protocol):
    """A data set. Items are dicts of tensors and numbers; one that cannot be read raises `Unreadable`.

    The global generators of `random`, NumPy and PyTorch are seeded for each item, so use them freely.
    What an item holds under "host" stays on the CPU when the rest of its batch goes to the device.
    Items that cannot be stacked need a method `collate(items)`, whose batch includes their `index`.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> dict[str, Any]: ...


class Batching(Protocol):
    """Batches that a script forms itself, such as by length. They must not depend on the process count."""

    steps_per_epoch: int

    def __call__(self, step: int) -> np.ndarray:
        """The indices of that update's samples, over all ranks."""


def derive_seed(*parts: int | str) -> int:
    """A 32-bit seed that is unrelated to that of any other list of parts."""
    return int.from_bytes(hashlib.blake2s("/".join(map(str, parts)).encode(), digest_size=4).digest(), "big")


def steps_per_epoch(samples: int, batch_size: int) -> int:
    """Every batch is full. The remainder sits an epoch out; a set smaller than a batch is repeated."""
    return max(1, samples // batch_size)
