"""CSV, TSV and JSON Lines manifests, as programs write them and as spreadsheets save them."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..files import read_lines
from ._cells import as_label, as_rating, as_transcript
from ._split_names import split_named
from ._stores import Files
from .samples import Sample

METADATA_FILES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")
_FILE_NAMES = ("file_name", "filename", "file", "path", "file_path", "filepath", "image_path", "image", "img", "source")
VIDEO_NAMES = ("video_path", "video", "clip", "source")
AUDIO_NAMES = ("audio_filepath", "audio_path", "audio", "wav", *VIDEO_NAMES)
TEXT_NAMES = ("text", "target", "transcription", "transcript", "sentence", "normalized_text", "txt")
_LABEL_NAMES = ("label", "class", "class_name", "category", "labels", "cls", "fine_label")
_MAX_LINE = 131_072  # the csv module's own limit for a cell
_HEADER_WITHIN = 30  # rows

_Rows = Iterator[tuple[int, dict[str, Any]]]  # line number, cells by column


@dataclass(frozen=True)
class Columns:
    """--file_column and --label_column. Unset, a column is found by one of its usual names."""

    file: str | None = None
    label: str | None = None
    rating: str | None = None  # read only if the recipe asks for it, and optional
    media: Sequence[str] = ()  # the file column's usual names, for something other than pictures
    text: Sequence[str] = ()  # names for a column of transcripts, if the recipe needs one

    @property
    def file_names(self) -> Sequence[str]:
        usual = (*_FILE_NAMES[:6], *self.media) if self.media else _FILE_NAMES
        return [_column_key(self.file)] if self.file else usual

    def find_file(self, header: Sequence[str], where: object) -> str:
        if found := find_column(self.file_names, header):
            return found
        wanted = repr(self.file) if self.file else "of files (such as file_name)"
        raise UsageError(f"{where} has no column {wanted}; it has {list(header)[:12]}. Name one with --file_column.")

    def find_rating(self, header: Sequence[str]) -> str | None:
        return find_column([self.rating], header) if self.rating else None

    def find_text(self, header: Sequence[str], where: object) -> str | None:
        found = find_column([_column_key(name) for name in self.text], header)
        if self.text and not found:
            raise UsageError(
                f"{where} has no column {self.text[0]!r} of transcripts; it has {list(header)[:12]}. "
                "Name one with --text_column."
            )
        return found

    def find_label(self, header: Sequence[str], where: object) -> str | None:
        found = find_column([_column_key(self.label)] if self.label else _LABEL_NAMES, header)
        if self.label and not found:
            raise UsageError(f"{where} has no column {self.label!r}; it has {list(header)[:12]}. Check --label_column.")
        return found


@lru_cache(maxsize=1024)
def _column_key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip("\ufeff\u200b").lower())


def find_column(wanted: Sequence[str], header: Sequence[str]) -> str | None:
    by_key = {_column_key(name): name for name in header}
    return next((by_key[key] for key in wanted if key in by_key), None)


class Manifest:
    """The one reader of manifests. It streams, and does not look at the files that they list."""

    def __init__(self, path: Path, columns: Columns, files: Files) -> None:
        self._path, self._files = path, files
        self.header, self._rows = _rows(path, columns)
        self._file = columns.find_file(self.header, path)
        self._label = columns.find_label(self.header, path)
        self._rating = columns.find_rating(self.header)
        self._text = columns.find_text(self.header, path)
        self._split = find_column(["split"], self.header)

    def __iter__(self) -> Iterator[tuple[Sample, dict[str, Any]]]:
        """Each row's sample, named as written and without a size; and all the row's cells."""
        for number, row in self._rows:
            sample = Sample(self._file_name(row.get(self._file), number), self._files)
            if self._label:
                sample.label = as_label(row.get(self._label))
            if self._rating:
                sample.rating = as_rating(row.get(self._rating), f"{self._path}, line {number}")
            if self._text:
                sample.text = as_transcript(row.get(self._text))
            if self._split:
                sample.split = self._split_name(row.get(self._split), number)
            yield sample, row

    def located(self, prefix: str = "") -> list[Sample]:
        """The samples with their files looked up. `prefix` leads from the root of `files` to the manifest's folder."""
        samples = []
        for sample, _ in self:
            found = self._files.locate(sample.name, prefix)
            sample.name, sample.size = found.name, found.size
            samples.append(sample)
        return samples

    def _file_name(self, cell: object, number: int) -> str:
        if isinstance(cell, dict):  # as `datasets` writes a column of media
            cell = cell.get("path")
        return str(cell or "").strip() or f"{self._path.name} (line {number} names no file)"

    def _split_name(self, cell: object, number: int) -> str:
        name = str(cell or "").strip().lower() or "train"
        if split := split_named(name):
            return split
        raise UsageError(f"{self._path}, line {number}: split {name!r} is not train, val or test. Rename it.")


def _rows(path: Path, columns: Columns) -> tuple[list[str], _Rows]:
    """The column names, and the rows as they are read."""
    for number, line in enumerate(read_lines(path), 1):
        if len(line) > _MAX_LINE:
            raise UsageError(f"{path}, line {number}: longer than the limit of {_MAX_LINE} characters. Split it.")
    return _json_rows(path) if path.suffix.lower() in (".jsonl", ".ndjson", ".json") else _table_rows(path, columns)


def _json_rows(path: Path) -> tuple[list[str], _Rows]:
    def rows() -> _Rows:
        for number, line in enumerate(read_lines(path), 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise UsageError(f"{path}, line {number}: not a JSON object. Write one object a line (JSON Lines).")
            yield number, {_column_key(name): value for name, value in row.items()}

    # Two passes, because a column may be missing from the first rows.
    return list(dict.fromkeys(name for _, row in rows() for name in row)), rows()


def _table_rows(path: Path, columns: Columns) -> tuple[list[str], _Rows]:
    # The header is the widest early row that names a file column. That settles the separator as well.
    candidates = []
    for delimiter in ",;\t|":
        for number, line in enumerate(islice(read_lines(path), _HEADER_WITHIN), 1):
            cells = [_column_key(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            names_files = any(cell in columns.file_names for cell in cells)
            candidates.append((names_files, sum(map(bool, cells)), -number, len(cells), delimiter, cells))
    if not candidates:
        raise UsageError(f"{path} is empty. It needs a header row and one row per file.")
    _, _, position, _, delimiter, header = max(candidates, key=lambda candidate: candidate[:4])
    header_line = -position
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise UsageError(f"{path} has two columns named {twice[0]!r}. Rename one.")

    def repeats_header(cells: list[str]) -> bool:  # as files that were joined do
        return _column_key(cells[0]) == header[0] and list(map(_column_key, cells)) == header

    def rows() -> _Rows:
        lines = islice(read_lines(path), header_line, None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        number = header_line + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under {len(header)} columns")
                blank = not any(cell.strip() for cell in cells)
                if not blank and not repeats_header(cells):
                    yield number, dict(zip(header, cells, strict=False))
                number = header_line + reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"{path}, line {number}: {error}. Put quotes around cells that contain {delimiter!r}, and close them."
            ) from None

    return header, rows()
