"""Threads that fill this machine's cache with what is wanted, and keep it within its limit.

Every rank says what it wants, and all want the same. The cache's keeper does the fetching, and the others watch.
"""

import errno
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..logs import say
from . import _remote
from ._blocks import Block, Wanted
from ._cache import WHOLE, cache_folder, make_cache
from ._once import appearing
from ._remote import Unreachable, failure, pauses

_THREADS = 4


class Piece(NamedTuple):
    """A whole block, or an extract with the `wanted` samples."""

    block: Block
    name: str = WHOLE
    wanted: Wanted = ()
    extract_room: int = 0

    @property
    def room(self) -> int:
        return self.extract_room or self.block.room


class Interrupted(Exception):
    """The run has been asked to stop."""


class Fetcher:
    def __init__(self, limit: float) -> None:
        self.limit, self._folder = limit, cache_folder()
        self._lists: dict[str, Sequence[Piece]] = {"pass": [], "training": []}  # the more urgent first
        self._wanted: dict[Path, Piece] = {}
        self._changed, self._closed = threading.Condition(), False
        # Bytes on disk or on their way there, in the order in which they may be deleted.
        self._held: dict[Path, int] = {}
        self._threads = []
        if make_cache():
            self._held = {path: path.stat().st_size for path in self._folder.glob(f"*/{WHOLE}")}  # from indexing
            self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(_THREADS)]
        self._busy: set[Path] = set()
        for thread in self._threads:
            thread.start()

    def _path(self, piece: Piece) -> Path:
        return self._folder / piece.block.name / piece.name

    def want(self, purpose: str, pieces: Sequence[Piece]) -> None:
        """In place of what `purpose` wanted before. Both lists together must fit."""
        with self._changed:
            before = {path: self._held[path] for path in map(self._path, self._lists[purpose]) if path in self._held}
            rest = {path: size for path, size in self._held.items() if path not in before}
            # Training is done with a block for this epoch, whereas the next evaluation needs the same again.
            self._held = before | rest if purpose == "training" else rest | before
            self._lists[purpose] = pieces
            self._wanted = {self._path(piece): piece for each in self._lists.values() for piece in each}
            self._changed.notify_all()

    def wait(self, piece: Piece, interrupted: Callable[[], object]) -> None:
        """Unless it is not wanted yet: then its samples are read from their source."""
        path, began, warned = self._path(piece), time.monotonic(), False
        while path in self._wanted and not path.exists():
            if reason := interrupted():
                raise Interrupted(reason)
            with suppress(FileNotFoundError):
                problem = _note_of(path).read_text("utf-8", "replace")
                if time.monotonic() - began > _remote.PATIENCE_S:
                    raise Unreachable(problem or failure(piece.block.path, OSError(errno.ENOSPC, "")))
                if not warned:
                    say(f"warning: cannot fetch {piece.block.path}; trying again for {_remote.PATIENCE_S:g} s")
                warned = True
            time.sleep(0.005)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        deadline = time.monotonic() + 3  # nothing is gained by finishing a download
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while True:
            with self._changed:
                if self._closed:
                    return
                if not (path := self._claim()):
                    self._changed.wait(1)
                    continue
                piece = self._wanted[path]
            size = self._fetch(piece, path)
            with self._changed:
                self._busy.remove(path)
                self._held[path] = size
                if not size:
                    del self._held[path]
                self._changed.notify_all()

    def _claim(self) -> Path | None:
        """The most urgent piece that is missing, if room can be made for it."""
        path = next((path for path in self._wanted if path not in self._held), None)
        if path is None:
            return None
        excess = sum(self._held.values()) + self._wanted[path].room - self.limit
        for old in list(self._held):
            if excess <= 0:
                break
            if old not in self._wanted and old not in self._busy:
                with suppress(PermissionError):  # on Windows, while a worker reads it
                    old.unlink(missing_ok=True)
                    excess -= self._held.pop(old)
        if excess > 0:
            return None
        self._held[path] = self._wanted[path].room
        self._busy.add(path)
        return path

    def _fetch(self, piece: Piece, path: Path) -> int:
        """Its size. It is 0 if the piece stopped being wanted before an attempt succeeded."""
        for pause in pauses():
            try:
                path.parent.mkdir(exist_ok=True)
                _note_of(path).unlink(missing_ok=True)
                with appearing(path) as partial:
                    if piece.wanted:
                        piece.block.write_extract(partial, piece.wanted)
                    else:
                        piece.block.write_whole(partial)
                return path.stat().st_size
            except Exception as error:  # whoever waits for the piece passes it on
                problem = failure(piece.block.path, error)
            with suppress(OSError):  # on a full disk it stays empty
                path.parent.mkdir(parents=not self._closed, exist_ok=True)
                _note_of(path).write_text(problem, "utf-8", "replace")
            with self._changed:
                if self._changed.wait_for(lambda: self._closed or path not in self._wanted, pause):
                    break
        return 0


def _note_of(path: Path) -> Path:
    """It says why the last attempt failed, until the next begins."""
    return path.with_name(f"{path.name}.failed")
