"""Sources that are tables of media: Parquet shards, and data sets that `datasets` has loaded."""

import math
import os
import posixpath
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from common.errors import UsageError, first_line, quoted, raise_if_out_of_memory
from readers.cache import RowGroups
from readers.columns import FILE_NAMES, find_column
from readers.layout import split_of_shard
from readers.manifests import Manifest, Roles
from readers.masks import mask_column
from readers.reading import Reading, stamp, watch
from readers.remote import Remote, is_address
from readers.samples import Absent, Cells, Sample, cell_room, cell_sizes
from readers.tables import Table, arrow_table, class_names, light_columns, not_parquet, packed_columns
from readers.trees import Folder

_BLOCK_BYTES = 1 << 29  # the Hub's usual shard is one block. A run's order depends on it.
_BATCH_BYTES = 1 << 25
# From the columns of the samples and their masks, to a function that gives a row's store and its row in that.
_Placing = Callable[[list[str]], Callable[[int], tuple[Any, int]]]


class _Scan(NamedTuple):
    """A table without its media. The dictionaries have an entry for each column that holds some."""

    table: Table
    schema: Any
    sizes: dict[str, list[int | None]]
    room: dict[str, list[int]]  # the bytes that each cell would be served as


def import_datasets() -> Any:
    import datasets

    datasets.disable_progress_bars()
    return datasets


def read_parquet(
    root: str, name: str, reading: Reading, remote: Remote | None = None, copy: str | None = None
) -> list[Sample]:
    """A `remote` one has been downloaded to `copy`."""
    import pyarrow.parquet as pq

    path = os.path.join(root, name)
    try:
        version = remote.version if remote else str(stamp(path))
        with pq.ParquetFile(copy or path, buffer_size=1 << 20, pre_buffer=False) as parquet:
            schema, size = parquet.schema_arrow, os.path.getsize(copy or path)
            groups = list(map(parquet.metadata.row_group, range(parquet.num_row_groups)))
            rows = parquet.metadata.num_rows * _BATCH_BYTES // (1 + sum(group.total_byte_size for group in groups))
            batches = parquet.iter_batches(min(max(1, rows), 4096), use_threads=False)
            scan = _scan(path, schema, batches, class_names(schema), reading)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise not_parquet(path, error) from None

    def placing(columns: list[str]) -> Callable[[int], tuple[Any, int]]:
        cuts, blocks = _blocks_of(groups), []
        pairs = zip(scan.room[columns[0]], scan.sizes[columns[0]], strict=True)
        swell = max(math.ceil(room / size) if size else 1 for room, size in pairs)  # more than 1 for decoded sound
        starts = [0, *accumulate(sum(groups[number].num_rows for number in cut) for cut in cuts)]
        for cut, start, end in zip(cuts, starts, starts[1:], strict=False):
            room = sum(sum(scan.room[column][start:end]) + 16 * (end - start) for column in columns)
            layout = columns, cut[0], [groups[number].num_rows for number in cut], room + room // 10_000 + 4096
            blocks.append(RowGroups(root, path, size, version, *layout, len(cuts) == 1, swell))
        return lambda row: (blocks[number := bisect_right(starts, row) - 1], row - starts[number])

    return _samples(scan, root, name, reading, placing)


def _blocks_of(groups: list[Any]) -> list[list[int]]:
    """Runs of row groups."""
    cuts, total = list[list[int]](), 0
    for number, group in enumerate(groups):
        if not cuts or total + group.total_byte_size > _BLOCK_BYTES:
            cuts.append([])
            total = 0
        cuts[-1].append(number)
        total += group.total_byte_size
    return cuts


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def read_saved(folder: str, reading: Reading) -> list[Sample]:
    """A folder written by `save_to_disk`."""
    for path in Folder(folder).paths:
        watch(os.path.join(folder, path))
    try:
        loaded = import_datasets().load_from_disk(folder, keep_in_memory=False)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise UsageError(f"{folder} cannot be read as a saved data set: {first_line(error)}. Save it again.") from None
    reading.tell("layout: a saved data set")
    splits = loaded if isinstance(loaded, dict) else {"rows": loaded}
    return [sample for name, dataset in splits.items() for sample in read_rows(dataset, folder, name, reading)]


def read_rows(dataset: Any, root: str, name: str, reading: Reading) -> list[Sample]:
    """`name` is that of the split."""
    files, data = [each["filename"] for each in dataset.cache_files], dataset.data.table
    for file in files:
        watch(file)
    classes = {column: getattr(kind, "names", None) for column, kind in dataset.features.items()}

    def placing(columns: list[str]) -> Callable[[int], tuple[Any, int]]:
        store = Cells(root, files, columns)
        return lambda row: (store, row)

    scan = _scan(os.path.join(root, name), data.schema, data.to_batches(), classes, reading)
    return _samples(scan, root, name, reading, placing)


def _scan(where: str, schema: Any, batches: Iterable[Any], classes: Mapping[str, Any], reading: Reading) -> _Scan:
    wanted = reading.label_column, *reading.text_columns
    light = [light_columns(schema.empty_table(), wanted)]
    sizes: dict[str, list[int | None]] = {name: [] for name in packed_columns(schema)}
    room: dict[str, list[int]] = {name: [] for name in sizes}
    for batch in batches:
        light.append(light_columns(batch, wanted))
        for name in sizes:
            sizes[name] += cell_sizes(batch.column(name))
            room[name] += cell_room(batch.column(name))
    return _Scan(arrow_table(where, schema, pa.concat_tables(light), classes), schema, sizes, room)


def _samples(scan: _Scan, root: str, name: str, reading: Reading, placing: _Placing) -> list[Sample]:
    table, split = scan.table, split_of_shard(name)
    usual = [reading.file_column] if reading.file_column else FILE_NAMES[reading.kind]
    mask = mask_column(table, usual, reading)
    packed = [each for each in table.packed if each != mask]
    column = find_column(usual, packed) or (packed[0] if packed and not reading.file_column else None)
    if not column or all(size is None for size in scan.sizes[column]):  # the table only points at its files
        _refuse_arrays(scan, find_column([*usual, "pixel_values", "pixels"], table.header))
        if is_address(root):
            reading.tell(f"warning: {table.name} has no column of media. Files that it lists are not fetched", "lists")
            return []
        return [sample for sample, _ in Manifest(Folder(root), name, reading, split, table).rows()]

    roles, files, absent = Roles(table, column, reading, split, mask=mask), Folder(root), Absent(root)
    deque(roles.surveyed_rows(), maxlen=0)
    roles.describe()
    place = placing([column, mask] if mask and mask in table.packed else [column])

    def in_cell(number: int, path: str | None, size: int | None, side: int) -> Sample:
        if path and size is None:
            return Sample(path, absent) if is_address(root) else files.locate(path, posixpath.dirname(name))
        store, row = place(number)
        return Sample(f"{name}#{number}" + (f":{path}" if path else ""), store, size=size or 0, _key=2 * row + side)

    samples, sizes = [], scan.sizes[column]
    mask_sizes = scan.sizes.get(mask or "") or [None] * len(sizes)
    for (number, row), size, mask_size in zip(table.rows(), sizes, mask_sizes, strict=True):
        sample = in_cell(number, row.get(column), size, 0)
        if mask and (mask_size or row.get(mask)):
            sample.mask = in_cell(number, row.get(mask), mask_size, 1)
        samples.append(roles.fill(sample, number, row))
    return samples


def _refuse_arrays(scan: _Scan, column: str | None) -> None:
    kind = scan.schema.field(column).type if column else pa.null()
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_nested(kind) and not (pa.types.is_struct(kind) and "path" in kind.names):
        raise UsageError(
            f"{scan.table.name}: the column {quoted(column)} holds decoded arrays, which are supported only for sound "
            "with a `sampling_rate`. Store files instead, as datasets' Image and Audio columns do."
        )
