"""A sample: a name, perhaps a label, and a way to get its bytes."""

import os
from dataclasses import dataclass
from typing import BinaryIO, Protocol

from ._spans import part_of_file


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
    split: str | None = None  # "train", "val", "test" or "unused"
    size: int = 0  # in bytes
    _key: int = 0  # a row or an offset, if the store needs one
    rating: float | None = None  # a number to predict, such as a mean opinion score
    text: str | None = None  # a transcript
    span: tuple[float, float] | None = None  # in seconds, if it is a part of a recording; the end may be infinite
    channel: int | None = None  # if only one of the recording's is meant
    group: str | None = None  # such as a speaker: a held-out share takes all of a group or nothing
    seconds: float | None = None  # the length that a manifest states
    mask: "Sample | None" = None  # a picture of each pixel's class
    language: str | None = None  # as its source writes it

    @property
    def file(self) -> str:
        return os.path.join(self._store.root, self.name)

    @property
    def title(self) -> str:
        """What skipped.csv and predictions.csv call it: the file, and which part of it is meant."""
        return self.file + part_of_file(self.span, self.channel)

    @property
    def store(self) -> _Store:
        return self._store

    @property
    def key(self) -> int:
        return self._key

    def open(self) -> BinaryIO:
        return self._store.open(self)
