"""CSV, TSV and JSON Lines manifests, as programs write them and as spreadsheets save them."""

import csv
import io
import json
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..files import read_text
from .samples import _SPLITS, Sample, _Files, _label, _rating

_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson", ".json")
_FILE_NAMES = ("file_name", "filename", "file", "path", "file_path", "filepath", "image_path", "image", "img", "source")
_VIDEO_NAMES = ("video_path", "video", "clip", "source")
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
    videos: bool = False

    @property
    def file_names(self) -> Sequence[str]:
        usual = (*_FILE_NAMES[:6], *_VIDEO_NAMES) if self.videos else _FILE_NAMES
        return [_column_key(self.file)] if self.file else usual

    def find_file(self, header: Sequence[str], where: object) -> str:
        if found := _first(self.file_names, header):
            return found
        wanted = repr(self.file) if self.file else "of files (such as file_name)"
        raise UsageError(f"{where} has no column {wanted}; it has {list(header)[:12]}. Name one with --file_column.")

    def find_rating(self, header: Sequence[str]) -> str | None:
        return _first([self.rating], header) if self.rating else None

    def find_label(self, header: Sequence[str], where: object) -> str | None:
        found = _first([_column_key(self.label)] if self.label else _LABEL_NAMES, header)
        if self.label and not found:
            raise UsageError(f"{where} has no column {self.label!r}; it has {list(header)[:12]}. Check --label_column.")
        return found


def _column_key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip("\ufeff\u200b").lower())


def _first(wanted: Sequence[str], header: Sequence[str]) -> str | None:
    by_key = {_column_key(name): name for name in header}
    return next((by_key[key] for key in wanted if key in by_key), None)


def _read_manifest(path: Path, columns: _Columns, files: _Files, prefix: str = "") -> list[Sample]:
    """`prefix` leads from the root of `files` to the manifest's folder."""
    text = read_text(path)
    for number, line in enumerate(io.StringIO(text), 1):
        if len(line) > _MAX_LINE:
            raise UsageError(f"{path}, line {number}: longer than the limit of {_MAX_LINE} characters. Split it.")
    is_json = path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    header, rows = _json_rows(path, text) if is_json else _table_rows(path, text, columns)
    file, label, split = columns.find_file(header, path), columns.find_label(header, path), _first(["split"], header)
    rating, samples = columns.find_rating(header), []
    for number, row in rows:
        split_name = str(row.get(split or "") or "").strip().lower()
        if split_name and split_name not in _SPLIT_VALUES:
            raise UsageError(f"{path}, line {number}: split {split_name!r} is not train, val or test. Rename it.")
        name = str(row.get(file) or "").strip() or f"{path.name} (line {number} names no file)"
        sample = _locate(files, prefix, name)
        sample.label = _label(row.get(label)) if label else None
        sample.rating = _rating(row.get(rating), f"{path}, line {number}") if rating else None
        sample.split = _SPLIT_VALUES[split_name or "train"] if split else None
        samples.append(sample)
    return samples


def _locate(files: _Files, prefix: str, name: str) -> Sample:
    """Find a file whose name was written down on Windows or macOS."""
    slashed = name.replace("\\", "/")
    for spelling in (slashed, name, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)):
        sample = files.sample(os.path.join(prefix, spelling.removeprefix("./")))
        if sample.size:
            return sample
    return files.sample(os.path.join(prefix, slashed))


def _json_rows(path: Path, text: str) -> tuple[list[str], _Rows]:
    def rows() -> _Rows:
        for number, line in enumerate(io.StringIO(text), 1):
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


def _table_rows(path: Path, text: str, columns: _Columns) -> tuple[list[str], _Rows]:
    # The header is the widest early row that names a file column. That settles the separator as well.
    candidates = []
    for delimiter in ",;\t|":
        for number, line in enumerate(islice(io.StringIO(text), _HEADER_WITHIN), 1):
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
        lines = islice(io.StringIO(text), header_line, None)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        number = header_line + 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(header) :]):
                    raise csv.Error(f"{len(cells)} cells under {len(header)} columns")
                blank = not any(cell.strip() for cell in cells)
                if not blank and [_column_key(cell) for cell in cells] != header:  # joined files repeat the header
                    yield number, dict(zip(header, cells, strict=False))
                number = header_line + reader.line_num + 1
        except csv.Error as error:
            raise UsageError(
                f"{path}, line {number}: {error}. Put quotes around cells that contain {delimiter!r}, and close them."
            ) from None

    return header, rows()
