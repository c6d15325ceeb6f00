"""The index: the one collection of samples, as the columns of an Arrow table.

It takes about 100 bytes a sample. Mapped from a file, one copy serves all processes and loader workers of a machine.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.files import once
from readers.layout import nfc
from readers.reading import recording, tell
from readers.samples import Sample, part_of_file

T = TypeVar("T")
TEXT = pa.large_binary()  # not strings, because a file's name need not be valid Unicode
_AT_ONCE = 4096  # samples as Python objects
_DIGESTED_AT_ONCE = 1 << 18
# Saved indexes have these, less any that is empty in every row. `store` is a position in `stores`, and `lot` follows
# from `name`.
_COLUMNS = {
    **{"name": TEXT, "store": pa.int32(), "size": pa.int64(), "key": pa.int64(), "lot": pa.uint64()},
    **dict.fromkeys(["label", "split", "text", "group", "language", "tags", "problem"], TEXT),
    **dict.fromkeys(["rating", "start", "end", "seconds"], pa.float64()),
    **{
        "channel": pa.int64(),
        "mark": pa.int64(),
        "unit": pa.uint32(),
        "content": pa.uint32(),
    },  # the last two are speech's
    **{"mask_name": TEXT, "mask_store": pa.int32(), "mask_size": pa.int64(), "mask_key": pa.int64()},
}
# The columns that are just as a sample has them.
_PLAIN = ("label", "split", "text", "group", "language", "tags", "rating", "channel", "seconds", "problem", "mark")


class Index(Sequence[Sample]):
    """The `rows` of `table`, or all. Each sample is made when it is asked for, so changing one changes nothing.

    `file` is where the table is saved. With a `home`, what `remember` works out is saved in files that start so.
    """

    def __init__(
        self,
        table: Any,
        stores: Sequence[Any],
        rows: np.ndarray | None = None,
        file: Path | None = None,
        home: Path | None = None,
    ) -> None:
        self.table, self.stores, self.rows, self.file, self._home = table, stores, rows, file, home
        self._known: dict[str, Any] = {}

    @classmethod
    def of(cls, samples: Iterable[Sample]) -> "Index":
        if isinstance(samples, Index):
            return samples
        stores: dict[int, tuple[int, Any]] = {}
        remaining = iter(samples)
        tables = [_as_table([], stores)]
        while some := list(islice(remaining, _AT_ONCE)):
            tables.append(_as_table(some, stores))
        return cls(_concatenated(tables), [store for _, store in stores.values()])

    @classmethod
    def join(cls, parts: Iterable["Index"]) -> "Index":
        tables, stores = [_as_table([], {})], list[Any]()
        for part in parts:
            for name in {"store", "mask_store"} & set(part.table.column_names):
                part = part.with_column(name, pc.add(part.column(name), pa.scalar(len(stores), pa.int32())))
            tables.append(part.table)
            stores += part.stores
        return cls(_concatenated(tables), stores)

    @classmethod
    def open(
        cls, file: Path, stores: Sequence[Any], rows: np.ndarray | Path | None = None, home: Path | None = None
    ) -> "Index":
        table = pa.ipc.open_file(pa.py_buffer(np.memmap(file, mode="r"))).read_all()
        return cls(table, stores, np.load(rows, mmap_mode="r") if isinstance(rows, Path) else rows, file, home)

    def write(self, file: Path) -> None:
        table = self._own_table()
        with file.open("wb") as stream, pa.ipc.new_file(stream, table.schema) as writer:
            writer.write_table(table)

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.file:
            return Index, (self._own_table(), self.stores)
        saved_rows = getattr(self.rows, "filename", None)
        return Index.open, (self.file, self.stores, Path(saved_rows) if saved_rows else self.rows, self._home)

    # As a sequence

    def __len__(self) -> int:
        return len(self.table if self.rows is None else self.rows)

    @overload
    def __getitem__(self, position: int) -> Sample: ...
    @overload
    def __getitem__(self, position: slice) -> "Index": ...
    def __getitem__(self, position: int | slice) -> "Sample | Index":
        if isinstance(position, slice):
            return self.take(np.arange(*position.indices(len(self))))
        row = int(position if self.rows is None else self.rows[position])
        return self._sample({name: column[row].as_py() for name, column in self._arrays.items() if name != "lot"})

    def __iter__(self) -> Iterator[Sample]:
        for start in range(0, len(self), _AT_ONCE):
            yield from map(self._sample, self[start : start + _AT_ONCE]._own_table().to_pylist())

    def __add__(self, other: "Index") -> "Index":
        if other.table is self.table:
            return Index(self.table, self.stores, np.concatenate([self.positions, other.positions]), self.file)
        return Index.join([self, other])

    def _sample(self, cells: dict[str, Any]) -> Sample:
        sample = Sample(decoded(cells["name"]), self.stores[cells["store"]], size=cells["size"], key=cells["key"])
        for name in _PLAIN:
            if (cell := cells.get(name)) is not None:
                setattr(sample, name, decoded(cell) if isinstance(cell, bytes) else cell)
        if cells.get("start") is not None:
            sample.span = cells["start"], cells["end"]
        if cells.get("mask_name") is not None:
            sample.mask = self._sample({name: cells[f"mask_{name}"] for name in ("name", "store", "size", "key")})
        return sample

    # As columns

    @cached_property
    def _arrays(self) -> dict[str, Any]:
        columns = zip(self.table.column_names, self.table.columns, strict=True)
        return {
            name: column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for name, column in columns
        }

    def _own_table(self) -> Any:
        return self.table if self.rows is None else self.table.take(self.rows)

    def has(self, name: str) -> bool:
        """If not, that column is empty. If so, it may still be empty in these rows."""
        return name in self._arrays

    def column(self, name: str) -> Any:
        if not self.has(name):
            return pa.nulls(len(self), _COLUMNS[name])
        return self._arrays[name] if self.rows is None else self._arrays[name].take(self.rows)

    def numbers(self, name: str) -> np.ndarray:
        return self.column(name).to_numpy(zero_copy_only=False)

    def filled(self, name: str) -> np.ndarray:
        return self.column(name).is_valid().to_numpy(zero_copy_only=False)

    def count_filled(self, name: str) -> int:
        return self.remember(f"count of {name}", lambda: int(self.filled(name).sum())) if self.has(name) else 0

    def equal(self, name: str, text: str | None) -> np.ndarray:
        return pc.is_in(self.column(name), as_column([text])).to_numpy(zero_copy_only=False)

    def split(self, name: str | None) -> "Index":
        return self.take(self.equal("split", name))

    def counts(self, name: str) -> dict[str, int]:
        """Of each value in a column of text."""

        def count() -> dict[str, int]:
            values, counts = pc.value_counts(self.column(name).drop_null()).flatten()
            return dict(zip(as_texts(values), counts.to_pylist(), strict=True))

        return self.remember(f"counts of {name}", count) if self.has(name) else {}

    def may_repeat(self) -> np.ndarray:
        """For each row. It is true for all whose name comes again, and rarely for others."""
        lots = self.numbers("lot")
        ranked = np.sort(lots)
        return np.isin(lots, ranked[1:][ranked[1:] == ranked[:-1]])

    def titles(self) -> Any:
        """The names, with the part of the recording that is meant."""
        if not self.has("start"):
            return self.column("name")
        spans = zip(self.column("start").to_pylist(), self.column("end").to_pylist(), strict=True)
        parts = as_column(part_of_file(None if span[0] is None else span) for span in spans)
        return joined(self.column("name"), parts, between=b"")

    def with_column(self, name: str, column: Any) -> "Index":
        """A new index, in memory."""
        table = self._own_table()
        table = table.drop_columns([name] if self.has(name) else [])
        return Index(table.append_column(name, column) if _is_kept(name, column) else table, self.stores)

    def with_cells(self, name: str, column: Any) -> "Index":
        """The same rows of a new table, in memory, whose other rows are as they were."""
        whole = Index(self.table, self.stores)
        sources = np.arange(len(whole))
        sources[self.positions] = len(whole) + np.arange(len(self))
        cells = pa.concat_arrays([whole.column(name), column]).take(sources)
        return Index(whole.with_column(name, cells).table, self.stores, self.rows)

    def take(self, chosen: np.ndarray) -> "Index":
        """By positions, or by a boolean for each row."""
        chosen = np.flatnonzero(chosen) if chosen.dtype == bool else chosen
        rows = chosen if self.rows is None else np.asarray(self.rows)[chosen]
        return Index(self.table, self.stores, rows.astype(np.uint32), self.file)

    @property
    def positions(self) -> np.ndarray:
        """In the table."""
        return np.arange(len(self), dtype=np.uint32) if self.rows is None else np.asarray(self.rows)

    def without(self, *others: "Index") -> "Index":
        """Less the rows of those `others` that are selections from the same table."""
        kept = np.ones(len(self.table), bool)
        for other in others:
            if other.table is self.table:
                kept[other.positions] = False
        return self.take(kept[self.positions])

    # What takes long to work out

    def remember(self, name: str, compute: Callable[[], T]) -> T:
        """The result must suit JSON. `name` becomes part of a file's name in stored runs."""

        def write(file: Path) -> None:
            with recording() as record:
                self._known[name] = compute()
            file.write_text(json.dumps([self._known[name], record.said]))

        if name not in self._known and self._home:
            saved = once(self._home.with_name(f"{self._home.name}, {name}.json"), write)
            if name not in self._known:
                self._known[name], said = json.loads(saved.read_bytes())
                for line in said:
                    tell(line)
        if name not in self._known:
            self._known[name] = compute()
        return self._known[name]

    def remember_rows(self, name: str, choose: Callable[[], np.ndarray]) -> "Index":
        """Like `take(choose())`."""
        if name not in self._known and self._home:
            home = self._home.with_name(f"{self._home.name}, {name}")
            saved = once(home.with_name(f"{home.name}.npy"), lambda file: self.take(choose()).write_rows(file))
            self._known[name] = self.part(saved, home)
        if name not in self._known:
            self._known[name] = self.take(choose())
        return self._known[name]

    def part(self, saved: Path, home: Path | None) -> "Index":
        """From what `write_rows` has written for a selection from this table."""
        return Index(self.table, self.stores, np.load(saved, mmap_mode="r"), self.file, home)

    def write_rows(self, file: Path) -> None:
        with file.open("wb") as stream:
            np.save(stream, self.positions)


def _as_table(samples: list[Sample], stores: dict[int, tuple[int, Any]]) -> Any:
    """New stores are added to `stores`, by their identity."""

    def number(store: Any) -> int:
        return stores.setdefault(id(store), (len(stores), store))[0]

    cells: dict[str, list[Any]] = {
        "store": [number(sample.store) for sample in samples],
        "lot": [lot(sample.name) for sample in samples],
    }
    for name in ("name", "size", "key", *_PLAIN):
        cells[name] = list(map(attrgetter(name), samples))
    if any(sample.span for sample in samples):
        cells["start"] = [sample.span and sample.span[0] for sample in samples]
        cells["end"] = [sample.span and sample.span[1] for sample in samples]
    if any(sample.mask for sample in samples):
        cells["mask_store"] = [sample.mask and number(sample.mask.store) for sample in samples]
        for name in ("name", "size", "key"):
            cells[f"mask_{name}"] = [getattr(sample.mask, name, None) for sample in samples]
    columns = {
        name: as_column(values) if _COLUMNS[name] == TEXT else pa.array(values, _COLUMNS[name])
        for name, values in cells.items()
    }
    return pa.table({name: column for name, column in columns.items() if _is_kept(name, column)})


def _is_kept(name: str, column: Any) -> bool:
    return name in ("name", "store", "size", "key", "lot") or column.null_count < len(column)


def _concatenated(tables: list[Any]) -> Any:
    return pa.concat_tables(tables, promote_options="default").combine_chunks()


# Columns of text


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
    for start in range(0, len(column), _DIGESTED_AT_ONCE):
        part = joined(column[start : start + _DIGESTED_AT_ONCE], pa.scalar(b"", TEXT))
        whole.update(_as_named(decoded(part.buffers()[2].to_pybytes()[: part.total_values_length])))
    return whole.hexdigest()[:16]


def lot(text: str) -> int:
    """A number that is as good as random, and depends on the text alone. Held-out shares follow from it."""
    return int.from_bytes(hashlib.sha256(_as_named(text) + b"\0").digest()[:8])


def _as_named(text: str) -> bytes:
    try:
        return nfc(text).encode("utf-8", "surrogateescape")
    except UnicodeError:  # half of a surrogate pair, which JSON can spell
        return nfc(text).encode("utf-8", "surrogatepass")
