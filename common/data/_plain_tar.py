"""Listing a tar of ordinary files, ten times as fast as Python's reader. Anything unusual is left to that."""

import os
import sys
import tarfile
from typing import BinaryIO, NamedTuple

import numpy as np

_BLOCK = tarfile.BLOCKSIZE
LONGEST_ENDING = tarfile.RECORDSIZE + 2 * _BLOCK  # of zeros
_HARMLESS_FIELDS = {b"mtime", b"atime", b"ctime", b"uid", b"gid", b"uname", b"gname"}
_FILE, _FOLDER, _EXTENDED, _LONG_NAME = b"05xL"
_CHECKED_AT_ONCE = 4096


class Member(NamedTuple):
    name: str  # as stored
    key: int  # where to find its bytes
    size: int


def plain_members(file: BinaryIO) -> list[Member] | None:
    try:
        return _members(file)
    except (ValueError, IndexError):
        return None


def _members(file: BinaryIO) -> list[Member]:
    members, headers, position, long_name = [], [], 0, b""
    end, encoding = file.seek(0, os.SEEK_END), sys.getfilesystemencoding()
    while True:
        file.seek(position)
        header = file.read(_BLOCK)
        if not header[0]:
            break
        headers.append(header)
        position += _BLOCK
        kind, size = header[156], int(header[124:136].rstrip(b"\0"), 8)
        if not 0 <= size <= end - position or (kind != _FILE and size > 1 << 16):
            raise ValueError
        if kind == _FILE:
            name = long_name or header[:100].partition(b"\0")[0]
            if header[345] and not long_name:
                name = header[345:500].partition(b"\0")[0] + b"/" + name
            members.append(Member(name.decode(encoding, "surrogateescape"), position, size))
            long_name = b""
        elif kind == _EXTENDED:
            long_name = _extended_name(file.read(size), encoding) or long_name
        elif kind == _LONG_NAME:
            long_name = file.read(size).partition(b"\0")[0]
        elif kind == _FOLDER and not size:
            long_name = b""
        else:
            raise ValueError
        position += -(-size // _BLOCK) * _BLOCK
        if len(headers) == _CHECKED_AT_ONCE:
            _check_sums(headers)
            headers = []
    _check_sums(headers)
    if not _BLOCK <= end - position <= LONGEST_ENDING or (header + file.read()).strip(b"\0"):
        raise ValueError
    return members


def _extended_name(fields: bytes, encoding: str) -> bytes:
    """Each line is "LENGTH key=value"."""
    name = b""
    for line in fields.splitlines():
        length, _, field = line.partition(b" ")
        key, _, value = field.partition(b"=")
        if int(length) != len(line) + 1 or (key != b"path" and key not in _HARMLESS_FIELDS):
            raise ValueError
        if key == b"path":
            name = value.decode().rstrip("/").encode(encoding)
    return name


def _check_sums(headers: list[bytes]) -> None:
    blocks = np.frombuffer(b"".join(headers), np.uint8).reshape(-1, _BLOCK)
    stated = (blocks[:, 148:154].astype(np.int64) - ord("0")) @ 8 ** np.arange(5, -1, -1)
    counted = blocks.sum(axis=1, dtype=np.uint32) - blocks[:, 148:156].sum(axis=1, dtype=np.uint32) + 8 * ord(" ")
    if (stated != counted).any():
        raise ValueError
