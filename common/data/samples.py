"""A sample: a name, perhaps a label, and a way to get its bytes."""

import os
from dataclasses import dataclass
from typing import BinaryIO, Protocol


class _Store(Protocol):
    """Where a group of samples is kept. Stores are sent to loader workers, so they hold no open file."""

    @property
    def root(self) -> str: ...
    def open(self, sample: "Sample") -> BinaryIO: ...


@dataclass(slots=True)
class Sample:
    name: str  # relative to the source, so it stays the same when the source moves
    _store: _Store
    label: str | None = None
    split: str | None = None  # "train", "val" or "test"
    size: int = 0  # in bytes
    _key: int = 0  # a row or an offset, if the store needs one
    rating: float | None = None  # a number to predict, such as a mean opinion score
    text: str | None = None  # a transcript

    @property
    def file(self) -> str:
        """What skipped.csv and predictions.csv call it."""
        return os.path.join(self._store.root, self.name)

    @property
    def store(self) -> _Store:
        return self._store

    @property
    def key(self) -> int:
        return self._key

    def open(self) -> BinaryIO:
        return self._store.open(self)
