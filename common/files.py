"""Reading text as people save it, and writing files that are complete or absent."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from .errors import UsageError


def read_text(path: Path) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, with any byte-order mark removed and "\\n" line ends."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    text = from_bytes(data, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if text is None:
        raise UsageError(f"{path} is not text. Save it as UTF-8.")
    return re.sub(r"\r+\n?", "\n", str(text).lstrip("\ufeff"))


def read_lines(path: Path) -> Iterator[str]:
    """The lines of `read_text`. A UTF-8 file, which any large one will be, is never in memory as a whole."""
    try:
        with path.open(encoding="utf-8") as file:
            plain = not any("\0" in chunk for chunk in iter(lambda: file.read(1 << 20), ""))
    except (OSError, UnicodeDecodeError):
        plain = False
    if not plain:
        yield from io.StringIO(read_text(path))
        return
    with path.open(encoding="utf-8", newline="\n") as file:
        for number, line in enumerate(file):
            line = line if number else line.lstrip("\ufeff")
            yield from io.StringIO(re.sub(r"\r+\n?", "\n", line)) if "\r" in line else [line]


def sync(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk, so that it survives a power cut."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. It takes the place of `path` only if the block succeeds."""
    temporary = path.with_name(f".{path.name}.partial")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        # A file name that is not valid UTF-8 is written with escapes rather than ending the run.
        temporary.write_bytes(text.encode("utf-8", "backslashreplace"))


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a table in which no text cell can run as a spreadsheet formula."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(header)
    writer.writerows([as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    write_text(path, buffer.getvalue())


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would evaluate."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
