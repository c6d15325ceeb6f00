"""CSV, TSV and JSON Lines manifests, as programs write them and as spreadsheets save them."""

import csv
import json
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..files import read_lines
from .samples import _SPLITS, Sample, _Files, _label, _rating, _transcript

_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")
_FILE_NAMES = ("file_name", "filename", "file", "path", "file_path", "filepath", "image_path", "image", "img", "source")
_VIDEO_NAMES = ("video_path", "video", "clip", "source")
_AUDIO_NAMES = ("audio_filepath", "audio_path", "audio", "wav", *_VIDEO_NAMES)
_TEXT_NAMES = ("text", "target", "transcription", "transcript", "sentence", "normalized_text", "txt")
_LABEL_NAMES = ("label", "class", "class_name", "category", "labels", "cls", "fine_label")
_SPLIT_VALUES = _SPLITS | {"training": "train", "dev": "val", "eval": "val", "testing": "test"}
_MAX_LINE = 131_072  # the csv module's own limit for a cell
_HEADER_WITHIN = 30  # rows

_Rows = Iterator[tuple[int, dict[str, Any]]]  # line number, cells by column


@dataclass(frozen=True)
class _Columns:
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
        if found := _first(self.file_names, header):
            return found
        wanted = repr(self.file) if self.file else "of files (such as file_name)"
        raise UsageError(f"{where} has no column {wanted}; it has {list(header)[:12]}. Name one with --file_column.")

    def find_rating(self, header: Sequence[str]) -> str | None:
        return _first([self.rating], header) if self.rating else None

    def find_text(self, header: Sequence[str], where: object) -> str | None:
        found = _first([_column_key(name) for name in self.text], header)
        if self.text and not found:
            raise UsageError(
                f"{where} has no column {self.text[0]!r} of transcripts; it has {list(header)[:12]}. "
                "Name one with --text_column."
            )
        return found

    def find_label(self, header: Sequence[str], where: object) -> str | None:
        found = _first([_column_key(self.label)] if self.label else _LABEL_NAMES, header)
        if self.label and not found:
            raise UsageError(f"{where} has no column {self.label!r}; it has {list(header)[:12]}. Check --label_column.")
        return found


@lru_cache(maxsize=1024)
def _column_key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip("\ufeff\u200b").lower())


def _first(wanted: Sequence[str], header: Sequence[str]) -> str | None:
    by_key = {_column_key(name): name for name in header}
    return next((by_key[key] for key in wanted if key in by_key), None)


def _read_manifest(path: Path, columns: _Columns, files: _Files, prefix: str = "") -> list[Sample]:
    """`prefix` leads from the root of `files` to the manifest's folder."""
    header, rows = _rows(path, columns)
    file, label, split = columns.find_file(header, path), columns.find_label(header, path), _first(["split"], header)
    rating, text, samples = columns.find_rating(header), columns.find_text(header, path), []
    for number, row in rows:
        sample = _locate(files, prefix, _file_name(row.get(file), path, number))
        sample.label = _label(row.get(label)) if label else None
        sample.rating = _rating(row.get(rating), f"{path}, line {number}") if rating else None
        sample.text = _transcript(row.get(text)) if text else None
        sample.split = _split(row.get(split), path, number) if split else None
        samples.append(sample)
    return samples


def _rows(path: Path, columns: _Columns) -> tuple[list[str], _Rows]:
    """The column names, and the rows as they are read."""
    for number, line in enumerate(read_lines(path), 1):
        if len(line) > _MAX_LINE:
            raise UsageError(f"{path}, line {number}: longer than the limit of {_MAX_LINE} characters. Split it.")
    return _json_rows(path) if path.suffix.lower() in (".jsonl", ".ndjson", ".json") else _table_rows(path, columns)


def _file_name(cell: object, path: Path, number: int) -> str:
    return str(cell or "").strip() or f"{path.name} (line {number} names no file)"


def _split(cell: object, path: Path, number: int) -> str:
    name = str(cell or "").strip().lower() or "train"
    if name not in _SPLIT_VALUES:
        raise UsageError(f"{path}, line {number}: split {name!r} is not train, val or test. Rename it.")
    return _SPLIT_VALUES[name]


def _locate(files: _Files, prefix: str, name: str) -> Sample:
    """Find a file whose name was written down on Windows or macOS."""
    slashed = name.replace("\\", "/")
    for spelling in (slashed, name, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)):
        sample = files.sample(os.path.join(prefix, spelling.removeprefix("./")))
        if sample.size:
            return sample
    return files.sample(os.path.join(prefix, slashed))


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


def _table_rows(path: Path, columns: _Columns) -> tuple[list[str], _Rows]:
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

    def rows() -> _Rows:
        lines = islice(read_lines(path), header_line, None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        number = header_line + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under {len(header)} columns")
                blank = not any(cell.strip() for cell in cells)
                if not blank and (
                    _column_key(cells[0]) != header[0] or list(map(_column_key, cells)) != header
                ):  # joined files repeat the header
                    yield number, dict(zip(header, cells, strict=False))
                number = header_line + reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"{path}, line {number}: {error}. Put quotes around cells that contain {delimiter!r}, and close them."
            ) from None

    return header, rows()
