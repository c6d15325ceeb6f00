"""Parquet files and the tables of `datasets`, as rows."""

import json
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from .._memory import raise_if_out_of_memory
from ..errors import UsageError, first_line
from ._columns import LABEL_NAMES, TEXT_NAMES, column_key
from ._tables import Rows, Table


def parquet_schema(where: str, opener: Callable[[], BinaryIO]) -> Any:
    import pyarrow.parquet as pq

    try:
        with opener() as file:
            return pq.read_schema(file)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise not_parquet(where, error) from None


def parquet_table(where: str, opener: Callable[[], BinaryIO]) -> Table:
    """For a file that only points at its samples."""
    import pyarrow.parquet as pq

    try:
        with opener() as file:
            data = pq.read_table(file)
        classes = class_names(data.schema)
    except Exception as error:
        raise_if_out_of_memory(error)
        raise not_parquet(where, error) from None
    return arrow_table(where, data.schema, light_columns(data), classes)


def not_parquet(where: str, error: Exception) -> UsageError:
    return UsageError(f"cannot read {where} as Parquet: {first_line(error)}. Copy or write it again.")


def packed_columns(schema: Any) -> list[str]:
    """Those that can hold media themselves: as a file's bytes, or as decoded sound."""

    def is_packed(name: str, kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return {"bytes"} <= set(kind.names) or {"array", "sampling_rate"} <= set(kind.names)
        if pa.types.is_nested(kind):
            return column_key(name) in ("audio", "array", "speech", "waveform") and "sampling_rate" in schema.names
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    return [field.name for field in schema if is_packed(field.name, field.type)]


def class_names(schema: Any) -> dict[str, Any]:
    """Of each ClassLabel column, as `datasets` notes them."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features")
    return {name: kind.get("names") for name, kind in (features or {}).items() if isinstance(kind, dict)}


def light_columns(data: Any, wanted: tuple[str | None, ...] = ()) -> Any:
    """Of media only the paths, and no arrays but `wanted`."""
    packed, columns = packed_columns(data.schema), {}
    keys = {*LABEL_NAMES, *TEXT_NAMES, *(column_key(name) for name in wanted if name)}
    for field in data.schema:
        if pa.types.is_struct(field.type) and "path" in field.type.names:
            columns[field.name] = pc.struct_field(data.column(field.name), "path")
        elif field.name not in packed and (not pa.types.is_nested(field.type) or column_key(field.name) in keys):
            columns[field.name] = data.column(field.name)
    return pa.table(columns or {"": pa.nulls(len(data))})


def arrow_table(where: str, schema: Any, light: Any, classes: Mapping[str, Any]) -> Table:
    """`light` has the `light_columns` of a table with that `schema`, and `classes` the names of its ClassLabels."""
    numbered = {name: names for name, names in classes.items() if names and name in light.schema.names}

    def rows() -> Rows:
        each = (row for batch in light.to_batches(4096) for row in batch.to_pylist())
        for number, row in enumerate(each):
            for name, names in numbered.items():  # -1 means unlabelled
                row[name] = names[row[name]] if row[name] in range(len(names)) else None
            yield number, row

    return Table(where, schema.names, rows, "Parquet or Arrow", unit="row", packed=packed_columns(schema))
