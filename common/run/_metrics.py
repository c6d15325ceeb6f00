"""metrics.jsonl and the progress bar."""

import json
import math
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .._screen import is_main, printing
from ..files import sync, write_text
from ..logs import say


class Metrics:
    """metrics.jsonl: at most one row per step, in order. Every rank knows the rows; rank 0 writes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.rows: dict[int, dict[str, Any]] = {}

    def load(self, last_step: int) -> dict[int, dict[str, Any]]:
        """Drop the rows after `last_step`, which the run is about to repeat, and any torn line."""
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            try:
                row = json.loads(line)
                if row["step"] <= last_step:
                    self.rows[row["step"]] = row
            except (ValueError, KeyError, TypeError):
                continue
        self._rewrite()
        return self.rows

    def add(self, step: int, values: Mapping[str, float]) -> None:
        known = step in self.rows
        self.rows.setdefault(step, {"step": step}).update(finite_or_null(values))
        if is_main() and known:
            self._rewrite()
        elif is_main():
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(self.rows[step]) + "\n")

    def sync(self) -> None:
        sync(self._path)

    def _rewrite(self) -> None:
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in self.rows.values()))


def finite_or_null(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


class Progress:
    """A live bar on a terminal; in a log file, one line of it per logged step."""

    def __init__(self, start: int, total: int) -> None:
        self._start, self._total, self._began = start, total, time.monotonic()
        # stdout, because `accelerate launch` puts a pipe between stderr and the terminal.
        self._live = is_main() and sys.stdout.isatty()
        self._bar = tqdm(
            initial=start, total=total, unit="step", file=sys.stdout, disable=not self._live, dynamic_ncols=True
        )

    def update(self, step: int, note: str | None) -> None:
        if self._live:
            with printing():
                if note:
                    self._bar.set_postfix_str(note, refresh=False)
                self._bar.update()
        elif note:
            elapsed = time.monotonic() - self._began
            say(
                tqdm.format_meter(
                    step, self._total, elapsed, ascii=True, unit="step", postfix=note, initial=self._start
                )
            )

    def close(self) -> None:
        with printing():
            self._bar.close()
