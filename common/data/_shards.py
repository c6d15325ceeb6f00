"""Sources that are tables of media: Parquet shards, and data sets that `datasets` has loaded."""

import os
import posixpath
from collections import deque
from pathlib import Path
from typing import Any

from .._memory import raise_if_out_of_memory
from .._messages import quoted
from ..errors import UsageError, first_line
from ._arrow import arrow_table, not_parquet
from ._columns import FILE_NAMES, find_column
from ._manifests import Manifest
from ._masks import mask_column
from ._reading import Reading
from ._roles import Roles
from ._split_names import split_of_shard
from ._stores import Cells, Waves
from ._trees import Folder
from .samples import Sample


def import_datasets() -> Any:
    import datasets

    datasets.disable_progress_bars()
    return datasets


def read_parquet(root: str, name: str, reading: Reading) -> list[Sample]:
    path = os.path.join(root, name)
    try:
        # Converted once into the library's cache: a Parquet file cannot be read one row at a time.
        dataset = import_datasets().Dataset.from_parquet(path)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise not_parquet(path, error) from None
    return read_rows(dataset, root, name, reading)


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def read_saved(folder: str, reading: Reading) -> list[Sample]:
    """A folder written by `save_to_disk`."""
    try:
        loaded = import_datasets().load_from_disk(folder)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise UsageError(f"{folder} cannot be read as a saved data set: {first_line(error)}. Save it again.") from None
    reading.tell("layout: a saved data set")
    splits = loaded if isinstance(loaded, dict) else {"rows": loaded}
    return [sample for name, dataset in splits.items() for sample in read_rows(dataset, folder, name, reading)]


def read_rows(dataset: Any, root: str, name: str, reading: Reading) -> list[Sample]:
    """`name` is that of the shard or the split."""
    where, split = os.path.join(root, name), split_of_shard(name)
    classes = {column: getattr(kind, "names", None) for column, kind in dataset.features.items()}
    table = arrow_table(where, dataset.data.table, classes, (reading.label_column, *reading.text_columns))
    usual = [reading.file_column] if reading.file_column else FILE_NAMES[reading.kind]
    mask = mask_column(table, usual, reading)
    packed = [each for each in table.packed if each != mask]
    column = find_column(usual, packed) or (packed[0] if packed and not reading.file_column else None)
    sizes = _sizes(dataset.data.column(column)) if column else []
    if not column or all(size is None for size in sizes):  # the table only points at its files
        _refuse_arrays(dataset, find_column([*usual, "pixel_values", "pixels"], table.header), where)
        return [sample for sample, _ in Manifest(Folder(root), name, reading, split, table).rows()]

    roles, files = Roles(table, column, reading, split, mask=mask), Folder(root)
    deque(roles.surveyed_rows(), maxlen=0)
    roles.describe()
    store, samples = _store(dataset, column, root), []
    mask_sizes = _sizes(dataset.data.column(mask)) if mask in table.packed else [None] * len(sizes)
    mask_store = Cells(root, dataset.select_columns([mask])) if mask else store

    def in_cell(number: int, path: str | None, size: int | None, store: Cells | Waves) -> Sample:
        if path and size is None:
            return files.locate(path, posixpath.dirname(name))
        return Sample(f"{name}#{number}" + (f":{path}" if path else ""), store, size=size or 0, _key=number)

    for (number, row), size, mask_size in zip(table.rows(), sizes, mask_sizes, strict=True):
        sample = in_cell(number, row.get(column), size, store)
        if mask and (mask_size or row.get(mask)):
            sample.mask = in_cell(number, row.get(mask), mask_size, mask_store)
        samples.append(roles.fill(sample, number, row))
    return samples


def _sizes(cells: Any) -> list[int | None]:
    """The cells stay memory-mapped: only their lengths are read."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_struct(cells.type):
        cells = pc.struct_field(cells, "bytes" if "bytes" in cells.type.names else "array")
    return (pc.list_value_length if pa.types.is_nested(cells.type) else pc.binary_length)(cells).to_pylist()


def _store(dataset: Any, column: str, root: str) -> Cells | Waves:
    import pyarrow as pa

    kind = dataset.data.schema.field(column).type
    if not pa.types.is_nested(kind) or (pa.types.is_struct(kind) and "bytes" in kind.names):
        return Cells(root, dataset.select_columns([column]))
    return Waves(root, dataset.select_columns([column] if pa.types.is_struct(kind) else [column, "sampling_rate"]))


def _refuse_arrays(dataset: Any, column: str | None, where: str) -> None:
    import pyarrow as pa

    kind = dataset.data.schema.field(column).type if column else pa.null()
    kind = getattr(kind, "storage_type", kind)
    if pa.types.is_nested(kind) and not (pa.types.is_struct(kind) and "path" in kind.names):
        raise UsageError(
            f"{where}: the column {quoted(column)} holds decoded arrays, which are supported only for sound with a "
            "`sampling_rate`. Store files instead, as datasets' Image and Audio columns do."
        )
