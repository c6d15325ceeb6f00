"""Reading text as people save it, and writing files that are complete or absent."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from ._text import TextFile

_ANY_LENGTH = 1 << 30


def read_text(path: Path) -> str:
    """Decode UTF-8, UTF-16 or Windows-1252, with any byte-order mark removed and "\\n" line ends."""
    data = cache(path.read_bytes)  # a pipe can be read only once
    return "".join(TextFile(path, lambda: io.BytesIO(data())).lines(_ANY_LENGTH))


def read_lines(path: Path) -> Iterator[str]:
    """The lines of `read_text`. The file is never in memory as a whole."""
    return TextFile(path, lambda: path.open("rb")).lines(_ANY_LENGTH)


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
