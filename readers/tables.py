"""The one reader of tables: CSV, TSV, JSON Lines and Parquet as rows, and the media within Parquet's cells.

Text is read as programs write it and as spreadsheets save it. What the columns mean is the matter of columns.py.
"""

import csv
import io
import json
import posixpath
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import Misread, UsageError, explained, quoted
from common.files import TextFile

Row = Mapping[str, Any]  # its cells by column
NumberedRows = Iterator[tuple[int, Row]]


@dataclass(frozen=True)
class Table:
    """Rows that can be read any number of times, and are never all in memory."""

    name: str
    header: Sequence[str]
    rows: Callable[[], NumberedRows]
    form: str  # in words
    headed: bool = True  # if not, its columns are called "1", "2" and so on
    unit: str = "line"
    packed: Sequence[str] = ()  # the columns that hold media themselves


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip("\ufeff\u200b").lower())


def find_column(wanted: Sequence[str], header: Sequence[str]) -> str | None:
    by_key = {column_key(name): name for name in header}
    return next((by_key[key] for key in map(column_key, wanted) if key in by_key), None)


# Text

_HEADER_WITHIN = 30  # rows
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
# By how a line is split: after its key; there and at two spaces or more; or at every space.
_SPACED = {" ": "\n", "aligned": r"\s{2,}", "words": r"\s+"}
TOTAL = re.compile(r"(?i)(grand |sub ?)?(totals?|sum|summe|gesamt|totale):?")  # a spreadsheet's last row
JSON = json.JSONDecoder(parse_float=str)  # the label 1.10 is not 1.1


def read_table(file: TextFile, header_names: Sequence[str], is_file: Callable[[str], bool], prose: bool) -> Table:
    """Any of `header_names` marks the header. Failing that, the rows begin with the first cell that `is_file`.

    Where spaces separate, a row is a key and the rest of its line. Unless that is `prose`, it may be aligned columns.
    """
    if str(file.name).lower().endswith((".jsonl", ".ndjson", ".json")):
        return _json_table(file)
    return _delimited_table(file, header_names, is_file, prose)


def _json_table(file: TextFile) -> Table:
    def rows() -> NumberedRows:
        for number, line in enumerate(file.lines(), 1):
            if not line.strip():
                continue
            try:
                row = JSON.decode(line)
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


def _delimited_table(file: TextFile, header_names: Sequence[str], is_file: Callable[[str], bool], prose: bool) -> Table:
    early = list(islice(file.lines(), _HEADER_WITHIN))
    if not any(map(str.strip, early)):
        raise UsageError(f"{file.name} is empty. It needs one row for each file.")
    delimiter, skipped, header = _find_header(early, header_names, is_file)
    headed = header is not None
    if delimiter == " " and not prose:
        delimiter = _spacing(early[skipped:])
        header = header and [column_key(cell) for cell in _cells(early[skipped - 1], delimiter)]
    if header is None:
        width = max(len(_cells(line, delimiter)) for line in early[skipped:])
        header = [str(number + 1) for number in range(width)]
    columns = header
    if twice := [name for name in columns if name and columns.count(name) > 1]:
        raise UsageError(f"{file.name} has two columns named {quoted(twice[0])}. Rename one.")

    def rows(quoting: bool) -> NumberedRows:
        for number, cells in records(file, skipped, delimiter, quoting):
            if len(cells) > len(columns) and any(map(str.strip, cells[len(columns) :])):
                problem = f"{len(cells)} cells under {len(columns)} columns"
                remedy = (
                    "Separate them by tabs" if delimiter in _SPACED else f"Put quotes around cells with {delimiter!r}"
                )
                raise UsageError(f"{file.name}, line {number}: {problem}. {remedy}.")
            # Files that were joined repeat their header. The lengths rule out most rows cheaply.
            alike = headed and len(cells[0].strip()) <= len(columns[0]) + 2 and column_key(cells[0]) == columns[0]
            if not (alike and list(map(column_key, cells)) == columns):
                yield number, dict(zip(columns, cells, strict=False))

    # With commas, a cell that holds one needs quotes. With tabs or bars, many programs never write any.
    quoting = delimiter not in _SPACED
    if delimiter in "\t|" and not any(line.startswith('"') for line in early[: skipped + 1]):
        quoting = _follows_quoting(file, skipped, delimiter)
    form = f"separated by {_SEPARATORS.get(delimiter, 'spaces')}"
    if not quoting:
        form += ", quotes as text"
    if not headed:
        form += ", no header"
    return Table(str(file.name), columns, lambda: rows(quoting), form, headed)


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter in _SPACED:
        key, *rest = line.strip().split(maxsplit=1) or [""]
        return [key, *re.split(_SPACED[delimiter], rest[0])] if rest else [key]
    if delimiter in "\t|" and line.count('"') % 2:
        return line.rstrip("\n").split(delimiter)
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _spacing(lines: Sequence[str]) -> str:
    """In aligned columns, the widest cell may be followed by a single space."""
    aligned, words = ([len(_cells(line, each)) for line in lines if line.strip()] for each in ("aligned", "words"))
    if 2 * sum(count > 2 for count in aligned) < len(aligned):
        return " "
    return "words" if set(words) == {max(aligned)} else "aligned"


class Header(NamedTuple):
    delimiter: str
    line: int  # from 1
    cells: list[str]


def likeliest_header(early: Sequence[str], fits: Callable[[list[str]], bool]) -> Header:
    """The widest of these lines whose cells `fits` accepts or, if there is none, of all. It settles the separator."""

    def rank(row: Header) -> tuple[bool, int, int, int]:
        filled = [cell for cell in row.cells if column_key(cell)]
        return fits(row.cells), len(filled), -row.line, len(row.cells)

    rows = [Header(each, number, _cells(line, each)) for each in ",;\t|" for number, line in enumerate(early, 1)]
    return max(rows, key=rank)


def _find_header(
    early: list[str], header_names: Sequence[str], is_file: Callable[[str], bool]
) -> tuple[str, int, list[str] | None]:
    """The separator, the number of lines before the first row, and the header if there is one."""

    def has_a_name(cells: list[str]) -> bool:
        return any(column_key(cell) in header_names for cell in cells)

    delimiter, skipped, cells = likeliest_header(early, has_a_name)
    header = [column_key(cell) for cell in cells]
    so_far = (cell for line in early[:skipped] for cell in _cells(line, delimiter) if "." in cell)
    if has_a_name(cells) and not any(map(is_file, so_far)):
        return delimiter, skipped, header

    # Otherwise the first row with a file says where the rows begin, and a header is the line above that.
    for number, line in enumerate(early):
        for separator in [*(each for each in "\t|;," if each in line), " ", ","]:
            cells = _cells(line, separator)
            if separator == " ":  # the file comes first, and something follows it
                cells = cells[:-1]
            if found := [column for column, cell in enumerate(cells) if is_file(cell)]:
                return _header_above([_cells(line, separator) for line in early[: number + 1]], found[0], separator)
    return delimiter, skipped, header


def _header_above(lines: list[list[str]], column: int, separator: str) -> tuple[str, int, list[str] | None]:
    """The last of `lines` has a file in `column`. Rows before it may name files that are missing."""
    start = len(lines) - 1
    width = len(lines[-1])
    shape = _shape(lines[-1][column])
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


def records(file: TextFile, skipped: int, delimiter: str, quoting: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the number of its first line."""
    lines = islice(file.lines(), skipped, None)
    if not quoting:
        for number, line in enumerate(lines, skipped + 1):
            cells = _cells(line, delimiter) if delimiter in _SPACED else line.rstrip("\n").split(delimiter)
            if any(map(str.strip, cells)):
                yield number, cells
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = skipped + 1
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
        with_quotes = sum('"' in "".join(cells) for _, cells in records(file, skipped, delimiter, quoting=True))
    except Misread:
        return False
    return with_quotes <= sum('""' in line for line in file.lines())


# Parquet and Arrow

_BATCH_BYTES = 1 << 25
_LARGEST_CELL = {"picture": 1 << 27, "sound": 1 << 30, "video": 1 << 30}  # in bytes. Text is limited as pictures are


Mark = Callable[[Any, int], int]  # from a file and its size


@dataclass(frozen=True, kw_only=True)
class ArrowTable(Table):
    """Its rows have only the paths of media. The dictionaries have a list for each `packed` column."""

    schema: Any
    sizes: dict[str, list[int | None]]  # in bytes or, for decoded sound, in values; None for an empty cell
    room: dict[str, list[int]]  # at least the length of each cell's `cell_bytes`
    marks: dict[str, list[int]]  # empty, unless they were asked for


@contextmanager
def open_parquet(where: str, opener: Callable[[], Any]) -> Iterator[Any]:
    """Any error within the block is blamed on the file."""
    import pyarrow.parquet as pq

    with explained(f"cannot read {where} as Parquet", "Copy or write it again."), opener() as file:
        yield pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)


def parquet_table(where: str, parquet: Any, wanted: Sequence[str], kind: str, mark: Mark | None = None) -> ArrowTable:
    """It is read a batch at a time, so that its media are never all in memory."""
    schema, metadata = parquet.schema_arrow, parquet.metadata
    _check_cells(where, metadata, dict.fromkeys(packed_columns(schema), _LARGEST_CELL[kind]))
    size = sum(metadata.row_group(number).total_byte_size for number in range(parquet.num_row_groups))
    rows = min(max(1, metadata.num_rows * _BATCH_BYTES // (1 + size)), 4096)
    # The names of ClassLabels, as `datasets` notes them.
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    classes = {name: each.get("names") for name, each in features.items() if isinstance(each, dict)}
    return arrow_table(where, schema, parquet.iter_batches(rows, use_threads=False), classes, wanted, mark)


def _check_cells(where: str, metadata: Any, limits: Mapping[str, int]) -> None:
    """Before any is unpacked. Only sums are stated, so a large cell shows in a mean, or by how well it packs."""
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            name, size = chunk.path_in_schema.partition(".")[0], chunk.total_uncompressed_size
            limit, mean = limits.get(name, _LARGEST_CELL["picture"]), size / max(1, group.num_rows)
            if mean > limit or (size > limit and mean > limit / 1000 and size > 15 * chunk.total_compressed_size):
                raise Misread(
                    f"{where}: the column {quoted(name)} has a cell larger than the limit of {limit >> 20} MB, or "
                    "unpacks as if it had. Take that row out, or write smaller row groups."
                )


def arrow_table(
    where: str,
    schema: Any,
    batches: Iterable[Any],
    classes: Mapping[str, Any],
    wanted: Sequence[str],
    mark: Mark | None = None,
) -> ArrowTable:
    """`classes` has the names of each ClassLabel column. Columns of arrays are left out, unless they are `wanted`."""
    packed = packed_columns(schema)
    sizes: dict[str, list[int | None]] = {name: [] for name in packed}
    room: dict[str, list[int]] = {name: [] for name in packed}
    marks: dict[str, list[int]] = {name: [] for name in packed}
    parts = [_without_media(schema.empty_table(), packed, wanted)]
    for batch in batches:
        parts.append(_without_media(batch, packed, wanted))
        for name in packed:
            batch_sizes, batch_room = _measure(batch.column(name))
            sizes[name] += batch_sizes
            room[name] += batch_room
            if mark:
                marks[name] += [mark(io.BytesIO(cell), len(cell)) for cell in _raw(batch.column(name))]
    light = pa.concat_tables(parts)
    numbered = {name: names for name, names in classes.items() if names and name in light.schema.names}

    def rows() -> NumberedRows:
        for number, row in enumerate(row for batch in light.to_batches(4096) for row in batch.to_pylist()):
            for name, names in numbered.items():  # -1 means unlabelled
                row[name] = names[row[name]] if row[name] in range(len(names)) else None
            yield number, row

    form = "Parquet or Arrow"
    return ArrowTable(
        where, schema.names, rows, form, unit="row", packed=packed, schema=schema, sizes=sizes, room=room, marks=marks
    )


def _without_media(batch: Any, packed: Sequence[str], wanted: Sequence[str]) -> Any:
    columns = {}
    keys = set(map(column_key, wanted))
    for field in batch.schema:
        if has_paths(field.type):
            columns[field.name] = pc.struct_field(batch.column(field.name), "path")
        elif field.name not in packed and (not pa.types.is_nested(field.type) or column_key(field.name) in keys):
            columns[field.name] = batch.column(field.name)
    return pa.table(columns or {"": pa.nulls(len(batch))})


# Media in cells: a file's bytes or decoded sound, either bare or in a struct, as `datasets` writes them

_WAV_HEADER = 44


def has_paths(kind: Any) -> bool:
    return pa.types.is_struct(kind) and "path" in kind.names


def packed_columns(schema: Any) -> list[str]:
    """Those that can hold media themselves: as a file's bytes, or as decoded sound."""

    def is_packed(name: str, kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return "bytes" in kind.names or {"array", "sampling_rate"} <= set(kind.names)
        if pa.types.is_nested(kind):
            return column_key(name) in ("audio", "array", "speech", "waveform") and "sampling_rate" in schema.names
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    return [field.name for field in schema if is_packed(field.name, field.type)]


def _media_field(kind: Any) -> str | None:
    """Where the cells of a packed column have their media, if they are structs. Media that are nested are sound."""
    if not pa.types.is_struct(kind):
        return None
    return "bytes" if "bytes" in kind.names else "array"


def _measure(cells: Any) -> tuple[list[int | None], list[int]]:
    """The `sizes` and the `room` of an `ArrowTable`."""
    field = _media_field(cells.type)
    media = pc.struct_field(cells, field) if field else cells
    if not pa.types.is_nested(media.type):
        sizes = pc.binary_length(media).to_pylist()
        return sizes, [size or 0 for size in sizes]
    values, rows = media, np.arange(len(media))
    while pa.types.is_nested(values.type):
        values, rows = pc.list_flatten(values), rows[pc.list_parent_indices(values).to_numpy()]
    room = _WAV_HEADER + 4 * np.bincount(rows, minlength=len(media))
    return pc.list_value_length(media).to_pylist(), room.tolist()


def _raw(cells: Any) -> list[bytes]:
    """Each cell's file, or the values of its decoded sound."""
    field = _media_field(cells.type)
    media = pc.struct_field(cells, field) if field else cells
    if not pa.types.is_nested(media.type):
        return [cell or b"" for cell in media.to_pylist()]
    waves = (pc.list_flatten(media[row : row + 1], recursive=True) for row in range(len(media)))
    return [wave.to_numpy(zero_copy_only=False).tobytes() for wave in waves]


def cell_bytes(table: Any, column: str, row: int) -> bytes:
    """Decoded sound is served as a WAV file. A cell that makes no sense is empty."""
    cell = table.column(column)[row]
    if not cell.is_valid:
        return b""
    field = _media_field(cell.type)
    media = cell[field] if field else cell
    if not pa.types.is_nested(media.type):
        return media.as_py() or b""
    rate = cell["sampling_rate"] if field else table.column("sampling_rate")[row]
    try:
        flat = media.is_valid and not pa.types.is_nested(media.values.type)
        return _as_wav(media.values.to_numpy(zero_copy_only=False) if flat else media.as_py() or [], rate.as_py())
    except (ValueError, TypeError, struct.error):
        return b""


def _as_wav(values: Any, rate: float) -> bytes:
    wave = np.atleast_2d(np.array(values, "<f4"))
    wave = wave.T if len(wave) < wave.shape[1] else wave  # [time, channels]
    if (peak := np.abs(wave).max(initial=0)) > 2 and np.array_equal(wave, wave.round()):  # integer samples
        wave = wave / np.float32(2**15 if peak <= 2**15 else 2**31)
    frame, size = 4 * wave.shape[1], wave.nbytes
    form = struct.pack("<IHHIIHH", 16, 3, wave.shape[1], int(rate), int(rate) * frame, frame, 32)
    return (
        b"RIFF" + struct.pack("<I", 36 + size) + b"WAVEfmt " + form + b"data" + struct.pack("<I", size) + wave.tobytes()
    )
