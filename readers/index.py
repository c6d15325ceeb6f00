"""What can be said of labels only when all of them are known."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import quoted, some
from common.files import once, replacing
from readers.columns import list_of_labels, nfc, part_of_file
from readers.reading import recording, tell
from readers.samples import Sample

# Columns of text. They are stored as bytes, because a file's name need not be valid Unicode.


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


# Samples as the columns of an Arrow table. Mapped from a file, one copy serves all processes of a machine.


_T = TypeVar("_T")
_AT_ONCE_INDEX = 4096
# A column that is empty in every row is left out. `store` is a position in `stores`, and `lot` follows from `name`.
_COLUMNS = {
    **{"name": TEXT, "store": pa.int32(), "size": pa.int64(), "key": pa.int64(), "lot": pa.uint64()},
    **dict.fromkeys(["label", "split", "text", "group", "language"], TEXT),
    **dict.fromkeys(["rating", "start", "end", "seconds"], pa.float64()),
    **{"channel": pa.int64(), "unit": pa.uint32(), "content": pa.uint32()},  # the last two are speech's
    **{"mask_name": TEXT, "mask_store": pa.int32(), "mask_size": pa.int64(), "mask_key": pa.int64()},
}
_PLAIN = ("label", "split", "text", "group", "language", "rating", "channel", "seconds")  # as a sample has them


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
        remaining, tables = iter(samples), [_as_table([], stores)]
        while some := list(islice(remaining, _AT_ONCE_INDEX)):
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

    def saved_as(self, file: Path) -> "Index":
        """A file that was there is replaced, and stays as it was for whoever has it mapped."""
        with replacing(file) as partial:
            self.write(partial)
        return Index.open(file, self.stores)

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
        for start in range(0, len(self), _AT_ONCE_INDEX):
            yield from map(self._sample, self[start : start + _AT_ONCE_INDEX]._own_table().to_pylist())

    def __add__(self, other: Sequence[Sample]) -> Sequence[Sample]:
        if isinstance(other, Index) and other.table is self.table:
            return Index(self.table, self.stores, np.concatenate([self.positions, other.positions]), self.file)
        return [*self, *other]

    def __radd__(self, other: Sequence[Sample]) -> list[Sample]:
        return [*other, *self]

    def _sample(self, cells: dict[str, Any]) -> Sample:
        sample = Sample(decoded(cells["name"]), self.stores[cells["store"]], size=cells["size"], _key=cells["key"])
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

    def counts(self, name: str) -> dict[str, int]:
        """Of each value in a column of text."""

        def count() -> dict[str, int]:
            values, counts = pc.value_counts(self.column(name).drop_null()).flatten()
            return dict(zip(as_texts(values), counts.to_pylist(), strict=True))

        return self.remember(f"counts of {name}", count)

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
        """`others` are selections from the same table."""
        kept = np.ones(len(self.table), bool)
        for other in others:
            kept[other.positions] = False
        return self.take(kept[self.positions])

    # What takes long to work out

    def remember(self, name: str, compute: Callable[[], _T]) -> _T:
        """The result must suit JSON."""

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


_DOMINANT = 0.8


def settled_labels(indexes: Sequence[Index], source: str, from_cells: bool) -> list[Index]:
    """A column of a spreadsheet's "3.0" or "3,0" becomes "3", and -1 becomes no label."""
    labels = {label for index in indexes for label in index.counts("label")}
    meaning: dict[str, str | None] = {label: label for label in labels}
    if from_cells:
        _refuse_lists(labels, source)
        if all(re.fullmatch(r"-?\d+([.,]0{1,2})?", label) for label in labels):
            meaning = {label: re.split("[.,]", label)[0] for label in labels}
    negative = {name for name in meaning.values() if name and re.fullmatch(r"-\d+", name)}
    if set(meaning.values()) == {"-1", "1"}:
        tell(f"note: the only labels of {source} are -1 and 1, so they are read as two classes")
    elif negative == {"-1"}:
        meaning = {label: None if name == "-1" else name for label, name in meaning.items()}
        tell(f"note: the label -1 in {source} is read as no label")
    if all(label == name for label, name in meaning.items()):
        return list(indexes)
    return [index.with_column("label", mapped(index.column("label"), meaning.get)) for index in indexes]


def _refuse_lists(labels: set[str], source: str) -> None:
    """Such as "cat;dog" beside "cat". Commas and spaces occur within names too, so those need more evidence."""
    words = sorted(label for label in labels if re.search(r"\w", label))  # punctuation marks can be classes
    known = set(words)

    def made_of_others(separator: str, enough: Callable[[Iterable[bool]], bool]) -> list[str]:
        parts = {label: {part.strip() for part in re.split(separator, label)} - {""} for label in words}
        return [label for label, each in parts.items() if len(each) > 1 and enough(part in known for part in each)]

    lists = made_of_others("[;|]", any) or made_of_others(r",(?!\d+$)", all)  # "1,5" is a number
    lists = lists or [label for label in words if re.fullmatch(r"\d+( \d+)+", label)]
    if not lists and len(spaced := made_of_others(" ", all)) >= max(3, len(labels) / 10):  # more than a "hot dog"
        lists = spaced
    if lists:
        raise list_of_labels(source, lists[0])


def describe_classes(train: Index) -> None:
    counts = Counter(train.counts("label"))
    if not counts:
        return
    first = [f"{some([name])} ({counts[name]})" for name in sorted(counts)[:8]]
    more = f" and {len(counts) - 8} more" if len(counts) > 8 else ""
    unlabelled = f"; {len(train) - counts.total()} samples have none" if counts.total() < len(train) else ""
    tell(f"  classes in training: {', '.join(first)}{more}{unlabelled}")
    name, most = counts.most_common(1)[0]
    share = most / counts.total()
    if len(counts) > 1 and (share >= _DOMINANT or share > max(0.5, 2.5 / len(counts))):
        tell(f"warning: the class {quoted(name)} dominates, with {share:.0%} of the labelled training samples")
    if len(counts) > 20 and len(counts) > 0.9 * counts.total():
        tell("warning: nearly every sample has a class of its own. If these are not classes, add --labels none")
    first_label: dict[str, str | None] = {}
    for sample in train.take(train.may_repeat()):
        if first_label.setdefault(sample.title, sample.label) != sample.label:
            tell(f"warning: {sample.title} is listed with several labels, and counts as one sample of each")
            break
