"""A sample: a name, perhaps a label, and a way to get its bytes."""

import io
import math
import os
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO, Protocol

from ..errors import UsageError

_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}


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

    def open(self) -> BinaryIO:
        return self._store.open(self)


@dataclass(frozen=True)
class _Files:
    root: str

    def open(self, sample: Sample) -> BinaryIO:
        if os.path.exists(sample.file) and not os.path.isfile(sample.file):  # opening a pipe would hang
            raise OSError("not a regular file")
        return open(sample.file, "rb")

    def sample(self, name: str, label: str | None = None, split: str | None = None) -> Sample:
        try:
            size = os.stat(os.path.join(self.root, name)).st_size
        except (OSError, ValueError):
            size = 0  # reported when it is read, like any other bad file
        return Sample(name, self, label, split, size)


@dataclass(frozen=True)
class _Memory:
    root: str
    contents: Sequence[bytes]

    def open(self, sample: Sample) -> BinaryIO:
        return io.BytesIO(self.contents[sample._key])


def _nfc(text: str) -> str:
    """macOS and Linux spell the same accented name with different code points."""
    return unicodedata.normalize("NFC", text)


def _label(value: object) -> str | None:
    """Labels stay text, so "007" and "NA" survive. Only a spreadsheet's "3.0" or "3,0" becomes "3"."""
    text = "" if value is None or (isinstance(value, float) and math.isnan(value)) else _nfc(str(value)).strip()
    if number := re.fullmatch(r"(-?\d+)[.,](\d+)", text):
        return f"{number[1]}.{number[2]}".rstrip("0").rstrip(".")
    return text or None


def _transcript(value: object) -> str:
    """As written, apart from runs of white space: "007" and "NA" are words."""
    return "" if value is None else " ".join(_nfc(str(value)).split())


def _rating(value: object, where: str) -> float | None:
    """A blank cell is no rating. A decimal comma is a decimal point."""
    text = _label(value)
    if text is None or text.lower() in ("na", "n/a", "nan", "null"):
        return None
    with suppress(ValueError):
        if math.isfinite(number := float(text.replace(",", ".").replace("\u2212", "-"))):
            return number
    raise UsageError(f"{where}: the rating {text!r} is not a number. Correct it, or leave the cell empty.")
