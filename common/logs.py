"""What a run shows and records: messages, the progress bar, metrics.jsonl and skipped.csv."""

import csv
import json
import math
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .errors import RunError
from .files import as_text, sync, write_csv, write_text
from .ranks import on_main


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def _screen() -> Iterator[None]:
    """A closed terminal or a dead launcher must not get between a run and its checkpoint."""
    try:
        yield
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say(message: str) -> None:
    """Print once, from rank 0, without breaking the progress bar."""
    if _is_main():
        encoding = sys.stdout.encoding or "utf-8"
        with _screen():
            tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding), file=sys.stdout)


def format_table(columns: Mapping[str, Mapping[str, float | None]]) -> str:
    """One row per metric and one column per model. Scores that do not apply stay blank."""
    metrics = list(dict.fromkeys(name for scores in columns.values() for name in scores))
    rows = [["", *columns]]
    for name in metrics:
        rows.append([name, *("" if (v := scores.get(name)) is None else f"{v:.3f}" for scores in columns.values())])
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


class _Progress:
    """A live bar on a terminal; in a log file, one line of it per logged step."""

    def __init__(self, start: int, total: int) -> None:
        self._start, self._total, self._began = start, total, time.monotonic()
        # stdout, because `accelerate launch` puts a pipe between stderr and the terminal.
        self._live = _is_main() and sys.stdout.isatty()
        self._bar = tqdm(
            initial=start, total=total, unit="step", file=sys.stdout, disable=not self._live, dynamic_ncols=True
        )

    def update(self, step: int, note: str | None) -> None:
        if self._live:
            with _screen():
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
        with _screen():
            self._bar.close()


class _Metrics:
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
        self.rows.setdefault(step, {"step": step}).update(_finite_or_null(values))
        if _is_main() and known:
            self._rewrite()
        elif _is_main():
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(self.rows[step]) + "\n")

    def sync(self) -> None:
        sync(self._path)

    def _rewrite(self) -> None:
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in self.rows.values()))


def _finite_or_null(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


class _Window:
    """Means and speed over the steps since the last logged row."""

    _JUDGED_AFTER_S = 5

    def __init__(self) -> None:
        # name: [sum, count]. Checkpoints hold it, so a row that spans a stop is still the same row.
        self.sums: dict[str, list[float]] = {}
        self._samples, self._began, self._busy, self._waiting = 0, 0.0, 0.0, 0.0
        self._stretch: list[float] | None = None  # seconds [busy, waiting] over the latest rows
        self._warned = False

    def start_step(self) -> None:
        self._began = time.perf_counter()

    def data_arrived(self) -> None:
        self._waiting += time.perf_counter() - self._began

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            total, count = self.sums.get(name, (0.0, 0))
            self.sums[name] = [total + float(value), count + 1]

    def end_step(self, samples: int) -> None:
        self._samples += samples
        self._busy += time.perf_counter() - self._began

    def take(self) -> dict[str, float]:
        row = {name: total / count for name, (total, count) in self.sums.items()}
        row |= {"samples_per_s": self._samples / self._busy, "data_wait": self._waiting / self._busy}
        # The first row is left out: it includes starting the workers.
        self._stretch = [self._stretch[0] + self._busy, self._stretch[1] + self._waiting] if self._stretch else [0, 0]
        self.sums, self._samples, self._busy, self._waiting = {}, 0, 0.0, 0.0
        return row

    def starved(self) -> float | None:
        """The share of the latest rows' time that went to waiting for data, the first time that it is over half."""
        if self._warned or not self._stretch or self._stretch[0] <= self._JUDGED_AFTER_S:
            return None
        share, self._stretch = self._stretch[1] / self._stretch[0], [0, 0]
        self._warned = share > 0.5
        return share if self._warned else None


def _listed(path: Path) -> dict[str, str]:
    """The files in a skipped.csv, and their reasons."""
    if not path.exists():
        return {}
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        return {row[0]: row[1] for row in list(csv.reader(file))[1:] if len(row) == 2}


class _Skipped:
    """skipped.csv, and the limit on how much of the data may be unreadable."""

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
                say(f"warning: skipped {file}: {reason} ({count} so far{self._where})")
        if len(self.known) > max(self._share * self.files, self._ALWAYS_ALLOWED if self._share else 0):
            raise RunError(
                f"{len(self.known)} of {self.files} files are unreadable, more than --max_skipped {self._share}"
                f"{self._where}. Mend the data or raise the limit."
            )

    def write(self, reasons: Mapping[str, str], fresh: bool = False) -> None:
        """Add to the list. What training or an earlier prediction put there stays, unless `fresh`."""
        listed = {} if fresh else _listed(self._path)
        listed |= {as_text(name): reason for name, reason in reasons.items()}
        write_csv(self._path, ["file", "reason"], sorted(listed.items()))
