"""The members of a tar. Python's own reader takes any damage for the end of the file, and says nothing."""

import os
import posixpath
import tarfile
from typing import BinaryIO

from ..errors import UsageError
from ._plain_tar import LONGEST_ENDING, Member, plain_members
from ._reading import Reading

_BLOCK = tarfile.BLOCKSIZE
_MAGIC_AT = 257
_COMPRESSED = (b"\x1f\x8b\x08", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


def list_tar(copy: str, path: str, reading: Reading) -> list[Member]:
    """`path` is what the user calls it."""
    try:
        with open(copy, "rb") as file:
            if members := plain_members(file):
                return members
            file.seek(0)
            if file.read(6).startswith(_COMPRESSED):
                raise UsageError(f"cannot read {path}: tars must be uncompressed. Unpack it, or gunzip a .tar.gz.")
            entries, problems = _scan(file)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if not entries:
        raise UsageError(f"cannot read {path}: it is empty, zeroed or not a tar. Copy it again.")
    if entries[-1].offset_data + entries[-1].size > os.path.getsize(copy):
        raise UsageError(f"{path} is cut short, within its member number {len(entries)}. Copy it again.")
    if problems:
        more = f", and {len(problems) - 1} more such places" if len(problems) > 1 else ""
        reading.tell(f"warning: {path} {problems[0]}{more}. Samples may be missing: copy it again")
    files = {posixpath.normpath(entry.name): entry for entry in entries if entry.isfile()}
    members = []
    for entry in entries:
        link = posixpath.join(posixpath.dirname(entry.name), entry.linkname) if entry.issym() else entry.linkname
        if target := entry if entry.isfile() else files.get(posixpath.normpath(link)):  # tar stores a copy as a link
            members.append(Member(entry.name, target.offset_data, target.size))
    return members


def _scan(file: BinaryIO) -> tuple[list[tarfile.TarInfo], list[str]]:
    """All that can be read, going on after each damaged stretch."""
    entries: list[tarfile.TarInfo] = []
    problems, size = [], file.seek(0, os.SEEK_END)
    start: int | None = 0
    while start is not None:
        end = start
        file.seek(start)
        try:
            with tarfile.open(fileobj=file, mode="r:") as tar:
                while (entry := tar.next()) and tar.offset > end:
                    entries.append(entry)
                    end = tar.offset
        except (tarfile.TarError, ValueError, RecursionError):
            pass  # told apart from the true end below
        start, zeros = _next_header(file, end)
        if not zeros and not (start is None and size - end < _BLOCK):
            problems.append(f"is damaged at byte {end}")
        elif size - end < _BLOCK:
            problems.append(f"ends without tar's end mark, after {len(entries)} members, as if cut short")
        elif start is not None or size - end > LONGEST_ENDING:
            problems.append(f"has {(start or size) - end} bytes of zeros from byte {end}")
    return entries, list(dict.fromkeys(problems))


def _next_header(file: BinaryIO, position: int) -> tuple[int | None, bool]:
    """Where the first header after the block at `position` is, and whether there are only zeros before it."""
    file.seek(position)
    zeros = not file.read(_BLOCK).strip(b"\0")
    while block := file.read(_BLOCK):
        if block.startswith(b"ustar", _MAGIC_AT):
            return file.tell() - len(block), zeros
        zeros = zeros and not block.strip(b"\0")
    return None, zeros
