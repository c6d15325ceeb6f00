"""skipped.csv, and the limit on how much of the data may be unreadable."""

import csv
from collections.abc import Mapping
from pathlib import Path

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

    def add(self, reasons: Mapping[str, str]) -> None:
        """Called on all ranks, with the same files."""
        on_main(lambda: self.write(reasons))
        for file, reason in reasons.items():
            self.known.add(file)
            count = len(self.known)
            if count <= self._NAMED_ON_SCREEN or count.bit_count() == 1:
                say(f"warning: skipped {clipped(file, 200)}: {reason} ({count} so far{self._where})")
        if len(self.known) > max(self._share * self.files, self._ALWAYS_ALLOWED if self._share else 0):
            raise RunError(
                f"{len(self.known)} of {self.files} files are unreadable, more than --max_skipped {self._share}"
                f"{self._where}. Mend the data or raise the limit."
            )

    def write(self, reasons: Mapping[str, str], fresh: bool = False) -> None:
        """Add to the list. What training or an earlier prediction put there stays, unless `fresh`."""
        listed = {} if fresh else read_skipped(self._path)
        listed |= {as_text(name): reason for name, reason in reasons.items()}
        write_csv(self._path, ["file", "reason"], sorted(listed.items()))
