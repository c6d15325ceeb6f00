"""A sample: a name, perhaps a label, and the store that has its bytes."""

import errno
import io
import os
import posixpath
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, BinaryIO, NamedTuple, Protocol, cast

import numpy as np
import pyarrow as pa

from common.data import ReadAhead
from common.errors import RunError, Unreadable, first_line, out_of_memory
from readers.reading import Notes, watch_loose
from readers.tables import cell_bytes


class Store(Protocol):
    """Where a group of samples is kept. Stores are sent to loader workers, so they hold no open file."""

    @property
    def root(self) -> str: ...
    def open(self, sample: "Sample") -> BinaryIO: ...


@dataclass(slots=True)
class Sample:
    name: str  # relative to the source, so it stays the same when the source moves
    store: Store
    label: str | None = None
    split: str | None = None  # "train", "val", "test" or "unused"
    size: int = 0  # in bytes
    key: int = 0  # a row or an offset, if the store needs one
    rating: float | None = None  # a number to predict, such as a mean opinion score
    text: str | None = None  # a transcript
    span: tuple[float, float] | None = None  # in seconds, if it is a part of a recording; the end may be infinite
    channel: int | None = None  # if only one of the recording's is meant
    group: str | None = None  # such as a speaker: a held-out share takes all of a group or nothing
    seconds: float | None = None  # the length that a manifest states
    mask: "Sample | None" = None  # a picture of each pixel's class
    language: str | None = None  # as its source writes it
    tags: str | None = None  # FunASR's, of the emotion, the event and the style: "<|HAPPY|><|Speech|><|withitn|>"
    problem: str | None = None  # why it cannot be used, if listing it has shown that
    mark: int | None = field(default=None, compare=False)  # of its bytes, if listing has seen them: see copies.py

    @property
    def file(self) -> str:
        return os.path.join(self.store.root, self.name)

    @property
    def title(self) -> str:
        """What skipped.csv and predictions.csv call it: the file, and which part of it is meant."""
        return self.file + part_of_file(self.span, self.channel)

    def open(self) -> BinaryIO:
        if self.problem:
            raise ValueError(self.problem)
        return self.store.open(self)

    @staticmethod
    def read_ahead(cache_gb: float, interrupted: Callable[[], object]) -> ReadAhead:
        """For a `Run` that is handed a data set of such samples."""
        from readers import read_ahead  # which is built on samples

        return read_ahead.ReadAhead(cache_gb, interrupted)


class Rows(NamedTuple):
    """What a reader returns. The samples may be a stream, but the notes are complete before it starts."""

    samples: Iterable[Sample]
    notes: Notes

    @classmethod
    def join(cls, parts: Sequence["Rows"]) -> "Rows":
        notes = Notes()
        notes.include(*(part.notes for part in parts))
        return cls(chain.from_iterable(part.samples for part in parts), notes)


# Parts of recordings


def part_of_file(span: tuple[float, float] | None, channel: int | None = None) -> str:
    times = f"#t={span[0]:g},{span[1]:g}".removesuffix(",inf") if span else ""
    return times if channel is None else f"{times}#channel={channel}"


def is_cut_already(span: tuple[float, float], seconds: float, tolerance: float) -> bool:
    """Whether a file of that length is the span itself. Many corpora say where in a longer recording each came from."""
    start, end = span
    return abs(seconds - (end - start)) < min(tolerance, start / 2)


# Stores. A saved index names each by its class and its fields, so those must stay as they are.

_UNPACKED_AT_ONCE = 1 << 26  # bytes; a larger member of a zip file is unpacked as it is read
_LARGE_MEMBER, _MOST_SWELLING = 1 << 28, 100  # no picture, sound or table of that size packs so well


@dataclass(frozen=True)
class Files:
    root: str

    def open(self, sample: Sample) -> BinaryIO:
        if os.path.exists(sample.file) and not os.path.isfile(sample.file):  # opening a pipe would hang
            raise OSError("not a regular file")
        return open(sample.file, "rb")

    def sample(self, name: str) -> Sample:
        path = os.path.join(self.root, name)
        watch_loose(path)
        try:
            size = os.stat(path).st_size
        except (OSError, ValueError):
            size = 0  # reported when it is read, like any other bad file
        return Sample(name, self, size=size)

    def locate(self, name: str, prefix: str = "") -> Sample:
        """Find a file whose name was written down on Windows or macOS."""
        slashed = name.replace("\\", "/")
        for spelling in (slashed, name, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)):
            sample = self.sample(_below(prefix, spelling.removeprefix("./")))
            if sample.size:
                return sample
        return self.sample(_below(prefix, slashed))


def _below(folder: str, name: str) -> str:
    """A sample's name has "/" on every system, since splits and what a resume must match follow from it."""
    return name if os.path.isabs(name) else posixpath.join(folder, name)


@dataclass(frozen=True)
class Memory:
    """For a demo. A sample's key is its position."""

    root: str
    contents: Sequence[bytes]

    def open(self, sample: Sample) -> BinaryIO:
        return io.BytesIO(self.contents[sample.key])


@dataclass(frozen=True)
class Tar:
    """A sample's key is the offset of its bytes."""

    root: str
    path: str

    def open(self, sample: Sample) -> BinaryIO:
        with open(self.path, "rb") as file:
            file.seek(sample.key)
            return io.BytesIO(file.read(sample.size))


@dataclass(frozen=True)
class Zip:
    """A sample's key is its position among the members."""

    root: str
    path: str

    def open(self, sample: Sample) -> BinaryIO:
        archive = _open_zip(self.path, os.getpid(), os.stat(self.path).st_mtime_ns)
        entry = archive.infolist()[sample.key]
        if entry.file_size > max(_LARGE_MEMBER, _MOST_SWELLING * entry.compress_size):
            raise OSError(
                f"it unpacks to {entry.file_size >> 20} MB, more than the limit of {_MOST_SWELLING} times its size"
            )
        member = archive.open(entry)
        if sample.size > _UNPACKED_AT_ONCE:
            return cast(BinaryIO, member)
        with member:
            return io.BytesIO(member.read(sample.size + 1))


@lru_cache(maxsize=64)
def _open_zip(path: str, process: int, version: int) -> zipfile.ZipFile:
    """Once for each process: reading its list of members is slow, and a forked worker would share the position."""
    return zipfile.ZipFile(path)


@dataclass(frozen=True)
class Absent:
    """For what a manifest lists and its archive lacks."""

    root: str

    def open(self, sample: Sample) -> BinaryIO:
        raise FileNotFoundError(errno.ENOENT, "not in the archive")


@dataclass(frozen=True)
class Cells:
    """In the Arrow files that `datasets` keeps. A sample's key is twice its row. Its mask's is one more."""

    root: str
    files: list[str]
    columns: list[str]

    def open(self, sample: Sample) -> BinaryIO:
        return io.BytesIO(cell_bytes(self._table, self.columns[sample.key % 2], sample.key // 2))

    @cached_property
    def _table(self) -> Any:
        return pa.concat_tables(pa.ipc.open_stream(pa.memory_map(file)).read_all() for file in self.files)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cells, (self.root, self.files, self.columns)


WORKING_DIRECTORY = Files("")


def located(sample: Sample) -> Sample:
    """Find a listed file. That costs a look at the disk, so a large corpus waits until the file is needed."""
    if not isinstance(sample.store, Files) or sample.size:
        return sample
    found = sample.store.locate(sample.name)
    # Kaldi's and FunASR's own tools resolve paths from the working directory.
    if not found.size and os.path.isfile(sample.name):
        found = WORKING_DIRECTORY.sample(sample.name)
    return replace(sample, name=found.name, store=found.store, size=found.size)


# Telling a damaged file from a machine that is short of memory

_LARGEST_BLOCK = 1 << 31  # that FFmpeg ever asks for


def unreadable(error: Exception, file: str) -> Unreadable:
    """For whatever a decoder has raised. If the file is not to blame, this ends the run instead."""
    raise_unless_damaged(error, file)
    return Unreadable(file, getattr(error, "strerror", None) or first_line(error))


def raise_unless_damaged(error: Exception, file: str) -> None:
    """Skipping a sound file would change what the run learns, and a resume would not repeat it."""
    if isinstance(error, RunError):  # such as a server that does not answer
        raise error
    # FFmpeg also says "cannot allocate memory" when a damaged header states an absurd size.
    damaged_header = type(error).__module__.startswith("av.") and _can_allocate(_LARGEST_BLOCK)
    if out_of_memory(error) and not damaged_header:
        raise RunError(
            f"memory ran out while reading {file}. Lower --workers, or give the job more memory. "
            "The same command resumes the run."
        ) from None


def _can_allocate(size: int) -> bool:
    try:
        np.empty(size, np.uint8)
    except MemoryError:
        return False
    return True
