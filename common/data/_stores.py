"""Where the bytes of samples are kept: in files, in memory, in a tar or in a table."""

import io
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

from .samples import Sample


@dataclass(frozen=True)
class Files:
    root: str

    def open(self, sample: Sample) -> BinaryIO:
        if os.path.exists(sample.file) and not os.path.isfile(sample.file):  # opening a pipe would hang
            raise OSError("not a regular file")
        return open(sample.file, "rb")

    def sample(self, name: str, label: str | None = None, split: str | None = None) -> Sample:
        try:
            size = os.stat(os.path.join(self.root, name)).st_size
        except (OSError, ValueError):
            size = 0  # reported when it is read, like any other bad file
        return Sample(name, self, label, split, size)

    def locate(self, name: str, prefix: str = "") -> Sample:
        """Find a file whose name was written down on Windows or macOS."""
        slashed = name.replace("\\", "/")
        for spelling in (slashed, name, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)):
            sample = self.sample(os.path.join(prefix, spelling.removeprefix("./")))
            if sample.size:
                return sample
        return self.sample(os.path.join(prefix, slashed))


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
class Table:
    root: str
    rows: Any  # a memory-mapped datasets.Dataset with one column

    def open(self, sample: Sample) -> BinaryIO:
        # Indexing `rows` would cost more than decoding a small JPEG.
        cell = self.rows.data.fast_slice(sample.key, 1).column(0)[0].as_py()
        return io.BytesIO((cell["bytes"] if isinstance(cell, dict) else cell) or b"")


def located(sample: Sample) -> Sample:
    """Find a listed file. That costs a look at the disk, so a large corpus waits until the file is needed."""
    if not isinstance(sample.store, Files) or sample.size:
        return sample
    found = sample.store.locate(sample.name)
    # Kaldi's and FunASR's own tools resolve paths from the working directory.
    return found if found.size or not os.path.isfile(sample.name) else Files("").sample(sample.name)
