"""Reading text strictly, and writing files that are complete or absent."""

import csv
import hashlib
import io
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import SoftFileLock

from common.errors import Misread, UsageError, quoted

MAX_LINE = 131_072  # the csv module's own limit for a cell
LAUNCH = "PLAINLOOP_LAUNCH"  # a variable that names the launch, for its ranks and their workers. `Run` sets it


class TextFile(NamedTuple):
    """Text in the encoding that a byte-order mark says, or else in `encoding`, or else in UTF-8."""

    name: object
    opener: Callable[[], BinaryIO]
    encoding: str | None = None

    def lines(self, limit: int = MAX_LINE) -> Iterator[str]:
        """Each ends in "\\n", except perhaps the last, and none starts with a byte-order mark."""
        try:
            binary = self.opener()
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror or error}. Check the path.") from None
        marked = json.detect_encoding(binary.read(4))
        encoding = (self.encoding or marked) if marked == "utf-8" else marked
        binary.seek(0)
        with io.TextIOWrapper(binary, encoding, newline="") as file:
            number, previous = 0, ""
            try:
                while line := file.readline(limit + 1):
                    number += 1
                    if len(line) > limit:
                        raise UsageError(f"{self.name}, line {number}: longer than the limit of {limit} characters.")
                    if "\0" in line:
                        raise self._not_text(encoding, line)
                    text = line.rstrip("\r\n")
                    if line != "\r\n" or not previous.endswith("\r"):  # some programs end a line with CR CR LF
                        yield text.lstrip("\ufeff") + ("" if text == line else "\n")
                    previous = line
            except UnicodeDecodeError as error:
                near = error.object[max(0, error.start - 20) : error.end + 20]
                raise self._not_text(encoding, near.decode(encoding, "replace")) from None
            except UnicodeError:  # --encoding utf-16, without its mark
                raise self._not_text(encoding, "") from None

    def _not_text(self, encoding: str, near: str) -> Misread:
        return Misread(
            f"{self.name} is not text in {encoding}, near {quoted(near.strip())}. Save the whole file as UTF-8 or, "
            "for data, name its encoding: --encoding cp1252 for Western European Windows, for example."
        )


def could_be_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))


# Writing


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
    short = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]  # the name itself may be as long as one can be
    temporary = path.with_name(f".{short}.partial")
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


# Files that the first process to need them makes for all. That takes no collective, so any rank may ask alone.


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """The lock needs no flock. It is named for the launch, so one that a killed launch has left stops nobody."""
    lock = path.with_name(f".{path.name}.{os.environ.get(LAUNCH, os.getpid())}.lock")
    with nullcontext() if os.environ.get("WORLD_SIZE", "1") == "1" else SoftFileLock(lock):
        yield


def once(path: Path, write: Callable[[Path], None]) -> Path:
    if not path.exists():
        with taking_turns(path):
            if not path.exists():
                with appearing(path) as partial:
                    write(partial)
                    sync(partial)
    return path


@contextmanager
def appearing(path: Path) -> Iterator[Path]:
    """Yields where to make a file or a folder, which then appears whole as `path`. Several processes may try."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        try:
            partial.replace(path)
        except OSError:
            if not path.exists():
                raise
    finally:
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink(missing_ok=True)
