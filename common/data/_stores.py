"""Where the bytes of samples are kept: in files, in memory, in an archive or in a table."""

import errno
import io
import os
import posixpath
import unicodedata
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, BinaryIO, cast

import pyarrow as pa

from ._packed import cell_bytes
from ._record import watch_loose
from .samples import Sample

_UNPACKED_AT_ONCE = 1 << 26  # bytes; a larger member of a zip file is unpacked as it is read


@dataclass(frozen=True)
class Files:
    root: str

    def open(self, sample: Sample) -> BinaryIO:
        if os.path.exists(sample.file) and not os.path.isfile(sample.file):  # opening a pipe would hang
            raise OSError("not a regular file")
        return open(sample.file, "rb")

    def sample(self, name: str, label: str | None = None, split: str | None = None) -> Sample:
        watch_loose(path := os.path.join(self.root, name))
        try:
            size = os.stat(path).st_size
        except (OSError, ValueError):
            size = 0  # reported when it is read, like any other bad file
        return Sample(name, self, label, split, size)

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
    root: str
    contents: Sequence[bytes]

    def open(self, sample: Sample) -> BinaryIO:
        return io.BytesIO(self.contents[sample.key])


@dataclass(frozen=True)
class Tar:
    root: str
    path: str

    def open(self, sample: Sample) -> BinaryIO:
        with open(self.path, "rb") as file:
            file.seek(sample.key)
            return io.BytesIO(file.read(sample.size))


@dataclass(frozen=True)
class Zip:
    root: str
    path: str

    def open(self, sample: Sample) -> BinaryIO:
        archive = _open_zip(self.path, os.getpid(), os.stat(self.path).st_mtime_ns)
        member = archive.open(archive.infolist()[sample.key])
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
class Refused:
    """For what a source lists, and is known to be of no use."""

    root: str
    reason: str

    def open(self, sample: Sample) -> BinaryIO:
        raise ValueError(self.reason)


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


def located(sample: Sample) -> Sample:
    """Find a listed file. That costs a look at the disk, so a large corpus waits until the file is needed."""
    if not isinstance(sample.store, Files) or sample.size:
        return sample
    found = sample.store.locate(sample.name)
    # Kaldi's and FunASR's own tools resolve paths from the working directory.
    if not found.size and os.path.isfile(sample.name):
        found = Files("").sample(sample.name)
    return replace(sample, name=found.name, _store=found.store, size=found.size)
