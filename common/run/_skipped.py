"""skipped.csv, and the limit on how much of the data may be unreadable."""

import csv
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._messages import clipped
from ..errors import RunError
from ..files import as_text, write_csv
from ..logs import say
from ..ranks import on_main


def read_skipped(path: Path) -> dict[str, str]:
    """The files in a skipped.csv, and their reasons."""
    if not path.exists():
        return {}
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        return {row[0]: row[1] for row in list(csv.reader(file))[1:] if len(row) == 2}


class Skipped:
    _ALWAYS_ALLOWED = 3  # or one bad file would end a run on a handful of photos
    _NAMED_ON_SCREEN = 5

    def __init__(self, path: Path, share: float, kept: bool = True) -> None:
        self._path, self._share = path, share
        self._where = f", listed in {path}" if kept else ""
        self.known: set[str] = set()
        self.files = 0
        self._moves: dict[str, str] = {}
        self._appended = False

    def restore(self, known: Iterable[str], before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        """`before` and `now` are the run's settings. If the data has moved, its bad files are still the same ones."""
        self._moves = _moves(before, now)
        self.known = set(map(self._moved, known))

    def _moved(self, file: str) -> str:
        old = next((old for old in self._moves if file.startswith(old)), None)
        return file if old is None else self._moves[old] + file.removeprefix(old)

    def add(self, reasons: Mapping[str, str]) -> None:
        """Called on all ranks, with the same files."""
        on_main(lambda: self._append(reasons))
        for file, reason in reasons.items():
            self.known.add(file)
            count = len(self.known)
            if count <= self._NAMED_ON_SCREEN or count.bit_count() == 1:
                say(f"warning: skipped {clipped(file, 200)}: {reason} ({count} so far{self._where})")
        if len(self.known) > max(self._share * self.files, self._ALWAYS_ALLOWED if self._share else 0):
            raise RunError(
                f"{len(self.known)} of {self.files} files are unreadable, more than --max_skipped {self._share}"
                f"{self._where}. Raise the limit, or mend the data and add --accept_changes."
            )

    def _append(self, reasons: Mapping[str, str]) -> None:
        if not self._appended:
            self.rewrite()  # for its header, and so that its last line is whole
        with self._path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
            csv.writer(file).writerows((as_text(name), as_text(reason)) for name, reason in reasons.items())
        self._appended = True

    def rewrite(self, fresh: bool = False) -> None:
        """In order, and each file once. What training or an earlier prediction put there stays, unless `fresh`."""
        listed = {} if fresh else {self._moved(file): why for file, why in read_skipped(self._path).items()}
        write_csv(self._path, ["file", "reason"], sorted(listed.items()))

    def close(self) -> None:
        if self._appended:
            with suppress(OSError):  # it is complete already, and a full disk has its own message
                self.rewrite()


def _moves(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """From each old start of a path to the new one, longest first. A manifest's or a pattern's files lie beside it."""
    pairs = [(before.get(name), now.get(name)) for name in ("data", "val_data", "files_dir")]
    folders = [(old, new) for old, new in pairs if old and new]
    folders += [(os.path.dirname(old), os.path.dirname(new)) for old, new in folders if not os.path.isdir(new)]
    moves = {os.path.join(old, ""): os.path.join(new, "") for old, new in folders if old and new}
    moves |= {new: new for new in moves.values() if new not in moves}  # so that no path moves twice
    return dict(sorted(moves.items(), key=lambda move: -len(move[0])))
