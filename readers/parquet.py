"""Samples from tables that hold their media: Parquet shards, and data sets that `datasets` has loaded."""

import math
import os
import posixpath
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import pyarrow as pa

from common.errors import UsageError, quoted
from readers.cache import RowGroups
from readers.columns import Columns, file_columns, mask_column, text_and_label_columns
from readers.copies import mark_of
from readers.layout import split_of_shard
from readers.manifests import Manifest
from readers.reading import Notes, Reading, stamp, watch
from readers.remote import Remote, is_address
from readers.samples import Absent, Cells, Files, Rows, Sample, Store
from readers.tables import ArrowTable, arrow_table, find_column, has_paths, open_parquet, parquet_table
from readers.trees import Folder

_BLOCK_BYTES = 1 << 29  # the Hub's usual shard is one block. A run's order depends on it.
# From the columns of the samples and of their masks, to the stores that serve those, by the first row of each.
_MakeStores = Callable[[list[str]], dict[int, Store]]


def read_parquet(root: str, name: str, reading: Reading, remote: Remote | None, copy: str | None) -> Rows:
    """A `remote` one has been downloaded to `copy`."""
    path = os.path.join(root, name)
    version = remote.version if remote else str(stamp(path))
    with open_parquet(path, partial(pa.OSFile, copy or path)) as parquet:
        mark = mark_of if reading.marks else None
        table = parquet_table(path, parquet, text_and_label_columns(reading), reading.kind, mark)
        groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
        file_size = os.path.getsize(copy or path)

    def make_blocks(columns: list[str]) -> dict[int, Store]:
        pairs = zip(table.room[columns[0]], table.sizes[columns[0]], strict=True)
        swell = max(math.ceil(room / size) if size else 1 for room, size in pairs)  # more than 1 for decoded sound
        runs = _runs_of(groups)
        starts = [0, *accumulate(group.num_rows for group in groups)]
        blocks: dict[int, Store] = {}
        for run in runs:
            start, end = starts[run[0]], starts[run[-1] + 1]
            room = sum(sum(table.room[column][start:end]) + 16 * (end - start) for column in columns)
            room += room // 10_000 + 4096
            rows = [groups[number].num_rows for number in run]
            whole = len(runs) == 1
            blocks[start] = RowGroups(root, path, file_size, version, columns, run[0], rows, room, whole, swell)
        return blocks

    return _read_rows(table, root, name, reading, make_blocks)


def _runs_of(groups: list[Any]) -> list[list[int]]:
    """The numbers of the row groups in each block."""
    runs, total = list[list[int]](), 0
    for number, group in enumerate(groups):
        if not runs or total + group.total_byte_size > _BLOCK_BYTES:
            runs.append([])
            total = 0
        runs[-1].append(number)
        total += group.total_byte_size
    return runs


def read_dataset(dataset: Any, root: str, name: str, reading: Reading) -> Rows:
    """`name` is that of the split."""
    files = [each["filename"] for each in dataset.cache_files]
    data = dataset.data.table
    for file in files:
        watch(file)
    classes = {column: getattr(kind, "names", None) for column, kind in dataset.features.items()}
    wanted = text_and_label_columns(reading)
    table = arrow_table(os.path.join(root, name), data.schema, data.to_batches(), classes, wanted)
    return _read_rows(table, root, name, reading, lambda columns: {0: Cells(root, files, columns)})


def _read_rows(table: ArrowTable, root: str, name: str, reading: Reading, make_stores: _MakeStores) -> Rows:
    mask = mask_column(table, reading)
    packed = [each for each in table.packed if each != mask]
    column = find_column(file_columns(reading), packed)
    if not column and packed and not reading.file_column:
        column = packed[0]
    if not column or all(size is None for size in table.sizes[column]):
        return _read_as_manifest(table, root, name, reading)

    columns = Columns(table, reading, column, mask, named_split=split_of_shard(name))
    deque(columns.survey(), maxlen=0)
    stores = make_stores([column, mask] if mask and mask in table.packed else [column])
    starts = list(stores)
    files = Files(root)
    absent = Absent(root)

    def in_cell(number: int, path: str | None, size: int | None, side: int) -> Sample:
        """`side` is 0 for the sample itself, and 1 for its mask."""
        if path and size is None:  # this cell only points at its file
            return Sample(path, absent) if is_address(root) else files.locate(path, posixpath.dirname(name))
        start = starts[bisect_right(starts, number) - 1]
        title = f"{name}#{number}:{path}" if path else f"{name}#{number}"
        return Sample(title, stores[start], size=size or 0, key=2 * (number - start) + side)

    samples = []
    sizes = table.sizes[column]
    mask_sizes = table.sizes.get(mask or "") or [None] * len(sizes)
    for (number, row), size, mask_size in zip(table.rows(), sizes, mask_sizes, strict=True):
        sample = in_cell(number, row.get(column), size, side=0)
        if size and table.marks[column]:
            sample.mark = table.marks[column][number]
        if mask and (mask_size or row.get(mask)):
            sample.mask = in_cell(number, row.get(mask), mask_size, side=1)
        samples.append(columns.fill(sample, number, row))
    return Rows(samples, columns.notes)


def _read_as_manifest(table: ArrowTable, root: str, name: str, reading: Reading) -> Rows:
    """For a table that only points at its files."""
    if column := find_column([*file_columns(reading), "pixel_values", "pixels"], table.header):
        kind = table.schema.field(column).type
        kind = getattr(kind, "storage_type", kind)
        if pa.types.is_nested(kind) and not has_paths(kind):
            raise UsageError(
                f"{table.name}: the column {quoted(column)} holds decoded arrays, which are supported only for sound "
                "with a `sampling_rate`. Store files instead, as datasets' Image and Audio columns do."
            )
    if is_address(root):
        notes = Notes()
        problem = f"{table.name} has no column of media"
        if column and any(table.rows()):
            notes.lose(problem, "Files that it lists are not fetched: copy the data to a disk", topic="lists")
        else:
            notes.add(f"warning: {problem}. Files that it lists are not fetched", topic="lists")
        return Rows([], notes)
    split = split_of_shard(name)
    return Manifest(Folder(root), name, reading, split, table).as_split(split, lazily=False)
