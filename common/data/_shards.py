"""Sources that pack many samples into a file: WebDataset tars, Parquet and `datasets` data sets."""

import json
import os
import posixpath
import tarfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ..errors import UsageError, first_line
from ._cells import as_label, as_rating, as_transcript
from ._manifests import Columns, find_column
from ._split_names import split_of_shard
from ._stores import Files, Table, Tar
from .samples import Sample


def read_tar(root: str, name: str, extensions: Collection[str], columns: Columns) -> list[Sample]:
    """Index the members once; a sample is then read by offset, in any order, without unpacking."""
    store, split = Tar(root, os.path.join(root, name)), split_of_shard(name)
    found: list[tuple[str, Sample]] = []
    notes: dict[str, dict[str, Any]] = {}  # the fields of a sample's .json, and its .cls
    sidecars = (".cls", ".json", ".txt") if columns.text else (".cls", ".json")
    try:
        with tarfile.open(store.path, "r:") as tar:
            for member in tar:
                folder, base = posixpath.split(member.name)
                if not member.isfile() or base.startswith("."):
                    continue
                # WebDataset's rule: members that agree up to the first dot are parts of one sample.
                key, suffix = posixpath.join(folder, base.split(".")[0]), posixpath.splitext(base)[1].lower()
                if suffix in extensions:
                    sample = Sample(f"{name}/{member.name}", store, None, split, member.size, member.offset_data)
                    found.append((key, sample))
                elif suffix in sidecars and (part := tar.extractfile(member)):
                    fields = json.load(part) if suffix == ".json" else {suffix[1:]: part.read().decode()}
                    notes.setdefault(key, {}).update(fields if isinstance(fields, dict) else {})
    except (tarfile.TarError, OSError, ValueError) as error:
        raise UsageError(
            f"cannot read {store.path}: {first_line(error)}. Shards must be whole and uncompressed; gunzip a .tar.gz."
        ) from None
    for key, sample in found:
        if fields := notes.get(key):
            sample.label = as_label(fields.get(columns.find_label(list(fields), sample.file) or ""))
            sample.rating = as_rating(fields.get(columns.find_rating(list(fields)) or ""), sample.file)
            if columns.text:
                sample.text = as_transcript(fields.get(find_column(columns.text, list(fields)) or ""))
    return [sample for _, sample in found]


def read_parquet(root: str, name: str, columns: Columns) -> list[Sample]:
    datasets, path = _datasets(), os.path.join(root, name)
    try:
        # Converted once into the library's cache: a Parquet file cannot be read one row at a time.
        table = datasets.Dataset.from_parquet(path)
    except Exception as error:
        raise UsageError(f"cannot read {path} as Parquet: {first_line(error)}. Copy or write it again.") from None
    return _table_samples(table, root, name, split_of_shard(name), columns)


def is_saved_dataset(path: Path) -> bool:
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def read_dataset(name: str, columns: Columns) -> list[Sample]:
    """A folder written by `save_to_disk`, or a Hub id."""
    datasets, local = _datasets(), os.path.isdir(name)
    try:
        loaded = datasets.load_from_disk(name) if local else datasets.load_dataset(name)
    except Exception as error:
        what = "cannot be read as a saved data set" if local else "is not a file or folder, nor a data set on the Hub"
        raise UsageError(f"{name} {what} ({first_line(error)}). Check the name.") from None
    splits = loaded if isinstance(loaded, dict) else {"rows": loaded}
    return [s for key, table in splits.items() for s in _table_samples(table, name, key, split_of_shard(key), columns)]


def _datasets() -> Any:
    import datasets

    datasets.disable_progress_bars()
    return datasets


def _table_samples(table: Any, root: str, name: str, split: str | None, columns: Columns) -> list[Sample]:
    import pyarrow as pa
    import pyarrow.compute as pc

    def holds_bytes(kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    where, header = os.path.join(root, name), table.column_names
    packed = [field.name for field in table.data.schema if holds_bytes(field.type)]
    if packed and not columns.file:
        column = find_column(columns.file_names, packed) or packed[0]
    else:
        column = columns.find_file(header, where)
    label_column = columns.find_label(header, where)
    labels = _table_labels(table, label_column) if label_column else [None] * len(table)

    rows = table.select_columns([column])
    cells = rows.data.column(0)  # still memory-mapped; only lengths and paths are read below
    sizes, paths = [None] * len(table), [None] * len(table)
    if column not in packed:
        paths = cells.to_pylist()
    elif pa.types.is_struct(cells.type):
        sizes = pc.binary_length(pc.struct_field(cells, "bytes")).to_pylist()
        paths = pc.struct_field(cells, "path").to_pylist() if cells.type.get_field_index("path") >= 0 else paths
    else:
        sizes = pc.binary_length(cells).to_pylist()

    store, files, samples = Table(root, rows), Files(root), []
    for row, (size, path, label) in enumerate(zip(sizes, paths, labels, strict=True)):
        if path and size is None:  # the table only points at its files
            samples.append(files.sample(os.path.join(os.path.dirname(name), str(path)), label, split))
        else:
            samples.append(Sample(f"{name}#{row}" + (f":{path}" if path else ""), store, label, split, size or 0, row))
    if rating_column := columns.find_rating(header):
        for sample, value in zip(samples, _values(table, rating_column), strict=True):
            sample.rating = as_rating(value, sample.file)
    if text_column := columns.find_text(header, where):
        for sample, value in zip(samples, _values(table, text_column), strict=True):
            sample.text = as_transcript(value)
    return samples


def _values(table: Any, column: str) -> list[Any]:
    return table.data.column(column).to_pylist()


def _table_labels(table: Any, column: str) -> list[str | None]:
    values = _values(table, column)
    if names := getattr(table.features[column], "names", None):  # a ClassLabel; -1 means unlabelled
        return [as_label(names[value]) if value is not None and value >= 0 else None for value in values]
    return [as_label(value) for value in values]
