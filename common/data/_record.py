"""A record of reading a source: what was said and what was looked at. A later launch checks it, and reads no more."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from ..logs import say

Stamp = list[int] | None  # a size and a time of change; None for what is not there
_MOST_LOOSE_FILES = 10_000


@dataclass
class Record:
    said: list[str] = field(default_factory=list)
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of every folder, table and shard
    loose: list[tuple[str, Stamp]] = field(default_factory=list)  # of every `stride`th other file
    stride: int = 1
    seen: int = 0

    def add_loose(self, path: str) -> None:
        self.seen += 1
        if (self.seen - 1) % self.stride == 0:
            self.loose.append((path, stamp(path)))
        if len(self.loose) > _MOST_LOOSE_FILES:
            self.loose, self.stride = self.loose[::2], 2 * self.stride


_record: ContextVar[Record | None] = ContextVar("record", default=None)


@contextmanager
def recording() -> Iterator[Record]:
    token = _record.set(record := Record())
    try:
        yield record
    finally:
        _record.reset(token)


def include(other: Record) -> None:
    """What another process has looked at."""
    if record := _record.get():
        record.stamps |= other.stamps
        for path, _ in other.loose:
            record.add_loose(path)


def tell(line: str) -> None:
    """`say`, now and in each launch that reuses what is being read."""
    if record := _record.get():
        record.said.append(line)
    say(line)


def watch(path: str | os.PathLike[str]) -> None:
    """Call it before reading a folder, a table or a shard."""
    if record := _record.get():
        record.stamps.setdefault(os.fspath(path), stamp(path))


def watch_loose(path: str) -> None:
    if record := _record.get():
        record.add_loose(path)


def stamp(path: str | os.PathLike[str]) -> Stamp:
    try:
        status = os.stat(path or ".")
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]
