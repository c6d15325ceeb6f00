"""Finding samples with equal bytes, without reading all of a large set.

Only files of one size can be equal. Of those, a few pieces are hashed into a `mark`, and files whose marks agree are
then read whole. Both steps are bounded. Shards that pass through memory or the disk anyway, when they are indexed, get
their marks then. The processes that do that import this module, so nothing here may import PyTorch.
"""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from readers.cache import Block, RowGroups
from readers.index import Index, as_column, joined, spelled
from readers.remote import retrying
from readers.samples import Files, Sample, Tar, located, raise_unless_damaged

T = TypeVar("T")
MOST_FILES, MOST_BYTES = 20_000, 1 << 30  # that each step reads. Runs depend on these, as their splits do
_MOST_LOCATED = 100_000  # files whose sizes are looked up, where a manifest was read without them
_PIECES, _PIECE = 4, 4096


class Copies(NamedTuple):
    first: np.ndarray  # for each sample, the position of the first with the same content, which may be its own
    unread: int  # files that could be copies, and were past the bound


def find_copies(samples: Index, others: Index) -> Copies:
    """Among `samples`, and of those in `others`. Positions count through both.

    Parts of recordings are copies if they are the same part of equal files.
    """
    samples, others = _with_sizes(samples), _with_sizes(others)
    sizes = samples.numbers("size")
    possible = np.isin(others.numbers("size"), sizes[sizes > 0]) | np.isin(
        others.numbers("lot"), samples.numbers("lot")
    )
    rows = np.concatenate([np.arange(len(samples)), len(samples) + np.flatnonzero(possible)])
    both = samples + others.take(possible)

    files, file_of = np.unique(_same_file(both), return_inverse=True)
    same, unread = _same_content(both.take(files), files < len(samples))
    found = files[same][file_of]
    if parts := [spelled(both.column(name)) for name in ("start", "end", "channel") if both.has(name)]:
        found = firsts(joined(spelled(pa.array(found)), *parts))
    first = np.arange(len(samples) + len(others))
    first[rows] = rows[found]
    return Copies(first, unread)


def firsts(column: Any) -> np.ndarray:
    """For each row, the first that has its value."""
    codes = pc.dictionary_encode(column, null_encoding="encode").indices.to_numpy()
    return np.unique(codes, return_index=True)[1][codes]


def mark_of(file: BinaryIO, size: int, start: int = 0) -> int:
    """Of the `size` bytes from `start` on."""
    pieces = [(0, size)]
    if size > _PIECES * _PIECE:
        pieces = [(number * (size - _PIECE) // (_PIECES - 1), _PIECE) for number in range(_PIECES)]
    whole = hashlib.sha256()
    for offset, length in pieces:
        file.seek(start + offset)
        whole.update(file.read(length))
    return int.from_bytes(whole.digest()[:8], signed=True)


def with_marks(members: Index, tar: str) -> Index:
    with open(tar, "rb") as file:
        places = zip(members.numbers("size").tolist(), members.numbers("key").tolist(), strict=True)
        return members.with_column("mark", pa.array([mark_of(file, *place) for place in places], pa.int64()))


def _with_sizes(samples: Index) -> Index:
    """Only speech is listed without a look at its files."""
    if not samples.has("text") or len(samples) > _MOST_LOCATED or samples.numbers("size").all():
        return samples
    return Index.of(map(located, samples))


def _same_file(samples: Index) -> np.ndarray:
    """For each row, the first that names its file."""
    first, rows = np.arange(len(samples)), np.flatnonzero(samples.may_repeat())
    if len(rows):
        repeated = samples.take(rows)
        places = as_column(getattr(store, "path", os.path.abspath(store.root)) for store in samples.stores)
        names = joined(places.take(repeated.column("store")), repeated.column("name"), spelled(repeated.column("key")))
        first[rows] = rows[firsts(names)]
    return first


def _same_content(files: Index, wanted: np.ndarray) -> Copies:
    """Of distinct files, of which the `wanted` come first."""

    def with_equals(rows: np.ndarray, *columns: Any) -> tuple[np.ndarray, np.ndarray]:
        """Those of `rows` that agree with another, and with one that is wanted; and for each the first such."""
        first = firsts(joined(*map(spelled, columns)))
        kept = (np.bincount(first)[first] > 1) & wanted[rows[first]]
        return rows[kept], rows[first[kept]]

    sizes, first = files.numbers("size"), np.arange(len(files))
    rows = np.flatnonzero(sizes > 0)
    rows, _ = with_equals(rows, pa.array(sizes[rows]))

    marked = files.filled("mark")
    marks = files.column("mark").fill_null(0).to_numpy().copy()
    unmarked = rows[~marked[rows]]
    chosen = unmarked[_likeliest(files.take(unmarked))]
    for row, mark in zip(chosen, _read_each(_mark, files.take(chosen)), strict=True):
        marks[row], marked[row] = mark or 0, mark is not None
    rows = rows[marked[rows]]
    rows, alike = with_equals(rows, pa.array(sizes[rows]), pa.array(marks[rows]))

    first[rows] = alike
    rows = rows[np.argsort(alike, kind="stable")]
    digests = _digests(list(files.take(rows[:MOST_FILES])))
    read, rest = rows[: len(digests)], rows[len(digests) :]
    seen: dict[object, int] = {}
    proven = [seen.setdefault(digest or row, row) for row, digest in zip(read.tolist(), digests, strict=True)]
    unread = len(unmarked) - len(chosen)
    if proven != first[read].tolist():  # marks mislead in this set, so they cannot speak for the rest
        first[read], first[rest] = proven, rest
        unread += len(rest)
    return Copies(first, unread)


def _likeliest(files: Index) -> np.ndarray:
    """The positions of as many as may be looked into: first namesakes of one size, and then the rarest sizes."""
    sizes = files.numbers("size")
    in_pieces = np.array([isinstance(store, Files | Tar) for store in files.stores], bool)[files.numbers("store")]
    costs = np.where(in_pieces, np.minimum(sizes, _PIECES * _PIECE), sizes)
    if len(files) <= MOST_FILES and costs.sum() <= MOST_BYTES:
        return np.arange(len(files))
    ends = pc.replace_substring_regex(files.column("name"), r"(?s)^.*/", "")
    size, name = firsts(pa.array(sizes)), firsts(joined(ends, spelled(files.column("size"))))
    namesakes = np.bincount(name)[name]
    paired = namesakes == 2  # more are a way of numbering, as with 001.jpg in each class
    suspects = np.where(paired, name, size)
    order = np.lexsort((files.numbers("lot"), suspects, np.bincount(size)[size], ~paired))[:MOST_FILES]
    return np.sort(order[costs[order].cumsum() <= MOST_BYTES])


def _mark(sample: Sample) -> int:
    if isinstance(sample.store, Tar):
        with open(sample.store.path, "rb") as tar:
            return mark_of(tar, sample.size, sample.key)
    with sample.open() as file:
        return mark_of(file, file.seek(0, os.SEEK_END))


def _digest(sample: Sample) -> bytes:
    whole = hashlib.sha256()
    with sample.open() as file:
        while data := file.read(1 << 20):
            whole.update(data)
    return whole.digest()


def _digests(samples: Sequence[Sample]) -> list[bytes | None]:
    """Of the first so many as may be read whole. A row of Parquet costs as much as its block."""
    by_store: dict[int, list[int]] = defaultdict(list)
    cost = count = 0
    for sample in samples:
        store = sample.store
        if not isinstance(store, RowGroups):
            cost += sample.size
        elif id(store) not in by_store:
            cost += store.room
        if cost > MOST_BYTES:
            break
        by_store[id(store) if isinstance(store, Block) else 0].append(count)
        count += 1
    found: dict[int, bytes | None] = {}
    for numbers in by_store.values():
        numbers.sort(key=lambda number: samples[number].key)
        some = [samples[number] for number in numbers]
        if isinstance(block := some[0].store, Block):
            cells = retrying(block.path, partial(block.read_source, [(each.key, each.size) for each in some]))
            found.update(zip(numbers, (hashlib.sha256(cell).digest() for cell in cells), strict=True))
        else:
            found.update(zip(numbers, _read_each(_digest, some), strict=True))
    return [found[number] for number in range(count)]


def _read_each(read: Callable[[Sample], T], samples: Sequence[Sample]) -> list[T | None]:
    """None for one that cannot be read. The run lists that when it meets it."""

    def attempt(sample: Sample) -> T | None:
        try:
            return read(sample)
        except Exception as error:  # archives fail in many ways
            raise_unless_damaged(error, sample.file)
            return None

    listed = list(samples)
    parts = [listed[start : start + 64] for start in range(0, len(listed), 64)]
    with ThreadPoolExecutor(8) as pool:  # a network file system answers slowly, but many at once
        return [each for part in pool.map(lambda part: list(map(attempt, part)), parts) for each in part]
