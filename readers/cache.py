"""Blocks, the stores whose samples are slow to read one by one: a tar on a server, and row groups of a Parquet file.

read_ahead.py fetches them into the launch's cache. A sample that is not there is still read, straight from its source.

    TMPDIR/plainloop-HOST-LAUNCH/BLOCK/whole         a block: a tar as it is, or the cells of Parquet rows
                                       NAME.arrow    an extract: the few of its samples that some pass needs

A saved index names a block by its class and its fields, in order, so these must stay as they are.
"""

import atexit
import hashlib
import io
import os
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from common import data
from common.data import UNBOUNDED
from common.files import LAUNCH, appearing
from readers.reading import stamp
from readers.remote import Remote, is_address, retrying
from readers.samples import Sample
from readers.tables import cell_bytes

Wanted = Sequence[tuple[int, int]]  # the keys of some samples, rising, and their sizes
_SLICE_BYTES = 1 << 25  # of Parquet that is decoded at once
WHOLE = "whole"
_SCHEMA = pa.schema({"key": pa.int64(), "bytes": pa.large_binary()})
_OWN = "PLAINLOOP_OWN_CACHE"  # outside a run; a variable, so that loader workers use the same


@dataclass(frozen=True, eq=False)
class Block:
    """A store that is fetched as a whole, or as an extract."""

    root: str
    path: str
    size: int  # of the file at `path`
    version: str  # changes with the file

    @property
    def room(self) -> int:
        """The bytes that it takes in the cache."""
        return self.size

    def room_for(self, wanted: Wanted) -> int:
        """The same for an extract."""
        return sum(size + 16 for _, size in wanted) + 1024

    @cached_property
    def name(self) -> str:
        return hashlib.sha256(repr(replace(self, root="")).encode()).hexdigest()[:20]

    @property
    def remote(self) -> Remote | None:
        return Remote(self.path, self.size, self.version) if is_address(self.path) else None

    def write_whole(self, file: Path) -> None:
        raise NotImplementedError

    def read_whole(self, file: Path, wanted: Wanted) -> list[bytes]:
        """From what `write_whole` has written."""
        raise NotImplementedError

    def read_source(self, wanted: Wanted) -> list[bytes]:
        raise NotImplementedError

    def write_extract(self, file: Path, wanted: Wanted) -> None:
        try:
            cells = self.read_whole(file.with_name(WHOLE), wanted)
        except FileNotFoundError:
            cells = self.read_source(wanted)
        write_cells(file, [([key for key, _ in wanted], cells)])

    def open(self, sample: Sample) -> BinaryIO:
        return io.BytesIO(self._read(sample))

    def _read(self, sample: Sample) -> bytes:
        folder, wanted = cache_folder() / self.name, [(sample.key, sample.size)]
        with suppress(FileNotFoundError):
            return self.read_whole(folder / WHOLE, wanted)[0]
        for extract in folder.glob("*.arrow"):
            with suppress(FileNotFoundError):
                if found := read_cells(extract, [sample.key]):
                    return found[0]
        if self.remote or not folder.with_name(UNBOUNDED).exists():
            return retrying(self.path, lambda: self.read_source(wanted))[0]
        folder.mkdir(exist_ok=True)
        with appearing(folder / WHOLE) as partial:
            retrying(self.path, lambda: self.write_whole(partial))
        return self.read_whole(folder / WHOLE, wanted)[0]


@dataclass(frozen=True, eq=False)
class RemoteTar(Block):
    def write_whole(self, file: Path) -> None:
        Remote(self.path, self.size, self.version).download(file)

    def read_whole(self, file: Path, wanted: Wanted) -> list[bytes]:
        found = []
        with file.open("rb") as tar:
            for start, length in wanted:
                tar.seek(start)
                found.append(tar.read(length))
        return found

    def read_source(self, wanted: Wanted) -> list[bytes]:
        return Remote(self.path, self.size, self.version).read(wanted)


@dataclass(frozen=True, eq=False)
class RowGroups(Block):
    """A sample's key is twice its row in the block. Its mask's is one more."""

    columns: list[str]  # of the samples, and perhaps of their masks
    first_group: int
    group_rows: list[int]
    unpacked: int  # bytes
    all_of_file: bool
    swell: int  # the most bytes that a cell is served as, for each unit of its size

    @property
    def room(self) -> int:
        return self.unpacked

    def room_for(self, wanted: Wanted) -> int:
        return super().room_for([(key, self.swell * size) for key, size in wanted])

    def write_whole(self, file: Path, copy: str | None = None) -> None:
        """`copy` is the Parquet file, if it has been downloaded."""

        def batches(parquet: Any) -> Iterator[tuple[list[int], list[bytes]]]:
            row, sides = 0, range(len(self.columns))
            for batch in self._batches(parquet, range(len(self.group_rows))):
                keys = [2 * (row + i) + side for i in range(len(batch)) for side in sides]
                yield keys, [cell_bytes(batch, self.columns[key % 2], key // 2 - row) for key in keys]
                row += len(batch)

        with self._parquet(whole=self.all_of_file, copy=copy) as parquet:
            write_cells(file, batches(parquet))

    def read_whole(self, file: Path, wanted: Wanted) -> list[bytes]:
        return read_cells(file, [key for key, _ in wanted]) or [b""] * len(wanted)

    def read_source(self, wanted: Wanted) -> list[bytes]:
        if len(wanted) == 1:  # the next one asked for is often its neighbour
            group, row = self._place(wanted[0][0])
            batch = _slice_of(self, group, row // self._slice_rows)
            return [cell_bytes(batch, self.columns[wanted[0][0] % 2], row % self._slice_rows)]
        found = []
        with self._parquet(whole=False) as parquet:
            for group, keys in groupby((key for key, _ in wanted), lambda key: self._place(key)[0]):
                batches, batch, start = self._batches(parquet, [group]), [], 0
                for key in keys:
                    while (row := self._place(key)[1] - start) >= len(batch):
                        start, batch = start + len(batch), next(batches)
                    found.append(cell_bytes(batch, self.columns[key % 2], row))
        return found

    def read_slice(self, group: int, number: int) -> Any:
        with self._parquet(whole=False) as parquet:
            return next(batch for at, batch in enumerate(self._batches(parquet, [group])) if at == number)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *accumulate(self.group_rows)]

    def _place(self, key: int) -> tuple[int, int]:
        """Its row group within the block, and its row in that."""
        group = bisect_right(self._starts, key // 2) - 1
        return group, key // 2 - self._starts[group]

    @property
    def _slice_rows(self) -> int:
        return max(1, self._starts[-1] * _SLICE_BYTES // self.unpacked)

    def _batches(self, parquet: Any, groups: Sequence[int]) -> Iterator[Any]:
        columns = [*self.columns, *({"sampling_rate"} & set(parquet.schema_arrow.names))]
        numbers = [self.first_group + group for group in groups]
        return parquet.iter_batches(self._slice_rows, numbers, columns, use_threads=False)

    @contextmanager
    def _parquet(self, whole: bool, copy: str | None = None) -> Iterator[Any]:
        import pyarrow.parquet as pq

        if self.remote and not copy:
            with self.remote.open(whole) as file:
                yield pq.ParquetFile(file, pre_buffer=False)
            return
        if not copy and str(stamp(self.path)) != self.version:
            raise OSError("it has changed or gone since it was indexed")
        with pq.ParquetFile(copy or self.path, buffer_size=1 << 20, pre_buffer=False) as parquet:
            yield parquet


@lru_cache(maxsize=2)
def _slice_of(block: RowGroups, group: int, number: int) -> Any:
    return block.read_slice(group, number)


# The cache


def cache_folder() -> Path:
    """The launch's, which exists only after `make_cache`. Outside a run, one that lasts as long as the program."""
    if os.environ.get(LAUNCH):
        return data.launch_cache()
    if _OWN not in os.environ:
        os.environ[_OWN] = tempfile.mkdtemp(prefix=data.cache_prefix())
        for name in (UNBOUNDED, f"keeper-{os.getpid()}"):
            Path(os.environ[_OWN], name).touch()
        atexit.register(data.remove_cache, Path(os.environ[_OWN]))
    return Path(os.environ[_OWN])


def make_cache() -> bool:
    """Returns whether this process is its keeper: the first of those that share it."""
    return data.make_cache(cache_folder())


def write_cells(file: Path, batches: Iterable[tuple[Sequence[int], Sequence[bytes]]]) -> None:
    """Each batch has rising keys, and their bytes."""
    with file.open("wb") as stream, pa.ipc.new_file(stream, _SCHEMA) as writer:
        for keys, cells in batches:
            writer.write_batch(pa.record_batch([keys, cells], schema=_SCHEMA))


def read_cells(file: Path, keys: Sequence[int]) -> list[bytes] | None:
    """None if one is not there. The file is mapped only meanwhile, so that deleting it frees its room."""
    found: dict[int, bytes] = {}
    with pa.memory_map(str(file)) as source:
        reader = pa.ipc.open_file(source)
        for number in range(reader.num_record_batches):
            held, cells = reader.get_batch(number).columns
            for key, row in zip(keys, np.searchsorted(held.to_numpy(), keys).tolist(), strict=True):
                if row < len(held) and held[row].as_py() == key:
                    found[key] = cells[row].as_py()
            if len(found) == len(keys):
                return [found[key] for key in keys]
    return None
