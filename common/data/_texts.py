"""Columns of text. They are stored as bytes, because a file's name need not be valid Unicode."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ._cells import nfc

TEXT = pa.large_binary()
_AT_ONCE = 1 << 18


def as_column(texts: Iterable[str | None]) -> Any:
    texts = list(texts)
    try:
        return pa.array(texts, TEXT)
    except UnicodeError:
        return pa.array([None if text is None else text.encode("utf-8", "surrogatepass") for text in texts], TEXT)


def decoded(value: bytes) -> str:
    return value.decode("utf-8", "surrogatepass")


def as_texts(column: Any) -> list[Any]:
    return [None if value is None else decoded(value) for value in column.to_pylist()]


def mapped(column: Any, change: Callable[[str], str | None]) -> Any:
    """For a column with few distinct values."""
    codes = pc.dictionary_encode(column)
    return as_column(map(change, as_texts(codes.dictionary))).take(codes.indices)


def spelled(numbers: Any) -> Any:
    return numbers.cast(pa.large_string()).cast(TEXT)


def joined(*parts: Any, between: bytes = b"\0") -> Any:
    """Row by row, where a missing value is empty."""
    return pc.binary_join_element_wise(*parts, pa.scalar(between, TEXT), null_handling="replace")


def canonical(column: Any) -> Any:
    """Spelled alike on every system."""
    data = column.buffers()[2]
    if not data or np.frombuffer(data, np.uint8).max(initial=0) < 128:
        return column
    return as_column(text and nfc(text) for text in as_texts(column))


def digest(column: Any) -> str:
    """Checkpoints hold these, so they must stay as they are."""
    whole = hashlib.sha256()
    for start in range(0, len(column), _AT_ONCE):
        part = joined(column[start : start + _AT_ONCE], pa.scalar(b"", TEXT))
        whole.update(_as_named(decoded(part.buffers()[2].to_pybytes()[: part.total_values_length])))
    return whole.hexdigest()[:16]


def lot(text: str) -> int:
    """A number that is as good as random, and depends on the text alone."""
    return int.from_bytes(hashlib.sha256(_as_named(text) + b"\0").digest()[:8])


def _as_named(text: str) -> bytes:
    try:
        return nfc(text).encode("utf-8", "surrogateescape")
    except UnicodeError:  # half of a surrogate pair, which JSON can spell
        return nfc(text).encode("utf-8", "surrogatepass")
