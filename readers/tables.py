"""Parquet files and the tables of `datasets`, as rows."""

import csv
import json
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.compute as pc

from common.errors import Misread, UsageError, first_line, quoted, raise_if_out_of_memory
from common.files import TextFile
from readers.columns import LABEL_NAMES, TEXT_NAMES, column_key

# The rows of CSV, TSV and JSON Lines files, as programs write them and as spreadsheets save them.


_HEADER_WITHIN = 30  # rows
_JSON = json.JSONDecoder(parse_float=str)  # the label 1.10 is not 1.1

Rows = Iterator[tuple[int, Mapping[str, Any]]]  # each row's number, and its cells by column


@dataclass(frozen=True)
class Table:
    """Rows that can be read any number of times, and are never all in memory."""

    name: str
    header: Sequence[str]
    rows: Callable[[], Rows]
    form: str  # in words
    headed: bool = True  # if not, its columns are called "1", "2" and so on
    unit: str = "line"
    packed: Sequence[str] = ()  # the columns that hold media themselves


def read_table(file: TextFile, file_columns: Sequence[str], is_file: Callable[[str], bool]) -> Table:
    """`file_columns` are names that mark a header, and `is_file` tells whether a cell names a file."""
    if str(file.name).lower().endswith((".jsonl", ".ndjson", ".json")):
        return _json_table(file)
    return _delimited_table(file, file_columns, is_file)


def _json_table(file: TextFile) -> Table:
    def rows() -> Rows:
        for number, line in enumerate(file.lines(), 1):
            if not line.strip():
                continue
            try:
                row = _JSON.decode(line)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise UsageError(
                    f"{file.name}, line {number}: not a JSON object, or nested too deeply. "
                    "Write one object a line (JSON Lines)."
                )
            yield number, {column_key(name): value for name, value in row.items()}

    # A column may be missing from the first rows.
    return Table(str(file.name), list(dict.fromkeys(name for _, row in rows() for name in row)), rows, "JSON Lines")


def _delimited_table(file: TextFile, file_columns: Sequence[str], is_file: Callable[[str], bool]) -> Table:
    early = list(islice(file.lines(), _HEADER_WITHIN))
    if not any(map(str.strip, early)):
        raise UsageError(f"{file.name} is empty. It needs one row for each file.")
    delimiter, skipped, header = _find_header(early, file_columns, is_file)
    headed = header is not None
    if header is None:
        width = max(len(_cells(line, delimiter)) for line in early[skipped:])
        header = [str(number + 1) for number in range(width)]
    columns = header
    if twice := [name for name in columns if name and columns.count(name) > 1]:
        raise UsageError(f"{file.name} has two columns named {quoted(twice[0])}. Rename one.")

    def rows(quoting: bool) -> Rows:
        for number, cells in _records(file, skipped, delimiter, quoting):
            if len(cells) > len(columns) and any(map(str.strip, cells[len(columns) :])):
                problem = f"{len(cells)} cells under {len(columns)} columns"
                raise UsageError(f"{file.name}, line {number}: {problem}. Put quotes around cells with {delimiter!r}.")
            # Files that were joined repeat their header. The lengths rule out most rows cheaply.
            alike = headed and len(cells[0].strip()) <= len(columns[0]) + 2 and column_key(cells[0]) == columns[0]
            if not (alike and list(map(column_key, cells)) == columns):
                yield number, dict(zip(columns, cells, strict=False))

    # With commas, a cell that holds one needs quotes. With tabs or bars, many programs never write any.
    quoting = delimiter != " "
    if delimiter in "\t|" and not any(line.startswith('"') for line in early[: skipped + 1]):
        quoting = _follows_quoting(file, skipped, delimiter)
    separator = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}[delimiter]
    form = f"separated by {separator}" + ("" if quoting else ", quotes as text") + ("" if headed else ", no header")
    return Table(str(file.name), columns, lambda: rows(quoting), form, headed)


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":  # a key, and the rest of the line
        return line.strip().split(maxsplit=1)
    if delimiter in "\t|" and line.count('"') % 2:
        return line.rstrip("\n").split(delimiter)
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(
    early: list[str], file_columns: Sequence[str], is_file: Callable[[str], bool]
) -> tuple[str, int, list[str] | None]:
    """The separator, the number of lines before the first row, and the header if there is one."""
    # The header is the widest early row that names a file column. That settles the separator as well.
    candidates = []
    for delimiter in ",;\t|":
        for number, line in enumerate(early, 1):
            cells = [column_key(cell) for cell in _cells(line, delimiter)]
            names_files = any(cell in file_columns for cell in cells)
            candidates.append((names_files, sum(map(bool, cells)), -number, len(cells), delimiter, cells))
    named, _, position, _, delimiter, header = max(candidates, key=lambda candidate: candidate[:4])
    above = early[:-position]
    if named and not any(is_file(cell) for line in above for cell in _cells(line, delimiter) if "." in cell):
        return delimiter, -position, header

    # Otherwise the first row with a file says where the rows begin, and a header is the line above that.
    for number, line in enumerate(early):
        for separator in [*(each for each in "\t|;," if each in line), " ", ","]:
            cells = _cells(line, separator)
            found = [i for i, cell in enumerate(cells[: 1 if separator == " " else None]) if is_file(cell)]
            if found and (separator != " " or len(cells) > 1):
                return _header_above([_cells(line, separator) for line in early[: number + 1]], found[0], separator)
    return delimiter, -position, header


def _header_above(lines: list[list[str]], column: int, separator: str) -> tuple[str, int, list[str] | None]:
    """The last of `lines` has a file in `column`. Rows before it may name files that are missing."""
    start, width, shape = len(lines) - 1, len(lines[-1]), _shape(lines[-1][column])
    for number in reversed(range(start)):
        cells = lines[number]
        if not any(map(str.strip, cells)):
            continue
        if len(cells) < width or not cells[column].strip():  # a title
            break
        if not shape or _shape(cells[column]) != shape:
            return separator, number + 1, [column_key(cell) for cell in cells]
        start = number
    return separator, start, None


def _shape(cell: str) -> str:
    """Its extension, "id" for a word with digits, or nothing."""
    extension = posixpath.splitext(cell.strip())[1].lower()
    if extension[1:].isalnum() and not extension[1:].isdecimal():
        return extension
    return "id" if re.fullmatch(r"\S*\d\S*", cell.strip()) else ""


def _records(file: TextFile, skipped: int, delimiter: str, quoting: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the number of its first line."""
    lines = islice(file.lines(), skipped, None)
    if not quoting:
        for number, line in enumerate(lines, skipped + 1):
            cells = _cells(line, " ") if delimiter == " " else line.rstrip("\n").split(delimiter)
            if any(map(str.strip, cells)):
                yield number, cells
        return
    reader, number = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), skipped + 1
    try:
        for cells in reader:
            if skipped + reader.line_num > number and _swallows_rows(cells, delimiter):
                raise csv.Error("a quote opens here and closes in a later row")
            if any(map(str.strip, cells)):
                yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise Misread(
            f"{file.name}, line {number}: {error}. Put quotes around cells that contain {delimiter!r} or a quote, "
            "double the quotes inside them, and close them."
        ) from None


def _swallows_rows(cells: list[str], delimiter: str) -> bool:
    """Whether a cell of several lines is really the end of one row and the start of others."""
    first, *later = (line.split(delimiter) for line in delimiter.join(cells).split("\n"))
    rows = [row for row in later if len(row) >= len(cells)]
    if delimiter in "\t|" and len(cells) > 2:  # prose has no such runs of tabs
        return any(len(row) == len(cells) for row in rows)
    # A row shows itself by a file or an id where the first one has one.
    shapes = [_shape(cell) for cell in first[: len(cells)]]
    shapes = ["" if shape == "id" and "\n" in cell else shape for shape, cell in zip(shapes, cells, strict=False)]
    return any(shape and shape == _shape(cell) for row in rows for shape, cell in zip(shapes, row, strict=False))


def _follows_quoting(file: TextFile, skipped: int, delimiter: str) -> bool:
    """A program that quotes cells closes them within their row, and doubles every quote that is text."""
    if not any('"' in line for line in file.lines()):
        return True
    try:
        with_quotes = sum('"' in "".join(cells) for _, cells in _records(file, skipped, delimiter, quoting=True))
    except Misread:
        return False
    return with_quotes <= sum('""' in line for line in file.lines())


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
