"""Timing two things in turn, so that a machine whose speed drifts treats them alike."""

import importlib
import io
import json
import multiprocessing
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, TypeVar

import torch

ROOT = Path(__file__).parent.parent
_T = TypeVar("_T")


class Unavailable(Exception):
    """A benchmark lacks its data or its peer."""


@dataclass(frozen=True)
class Setup:
    data: Path | None  # real data sets
    scratch: Path
    rounds: int | None = None  # in place of each benchmark's own number

    @property
    def device(self) -> torch.device:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def real(self, name: str) -> Path | None:
        return self.data / name if self.data and (self.data / name).is_dir() else None


@dataclass(frozen=True)
class Comparison:
    """Seconds for equal work, round by round. The ratio is a speed-up; with `at_most`, our time over theirs."""

    work: str
    against: str
    target: float
    ours: list[float]
    theirs: list[float]
    at_most: bool = False
    notes: dict[str, Any] = field(default_factory=dict)
    unit: str = "s"

    @property
    def ratios(self) -> list[float]:
        return [a / b if self.at_most else b / a for a, b in zip(self.ours, self.theirs, strict=True)]

    @property
    def met(self) -> bool:
        return median(self.ratios) <= self.target if self.at_most else median(self.ratios) >= self.target

    def __str__(self) -> str:
        ratio = f"{median(self.ratios):.3g}x ({min(self.ratios):.3g} to {max(self.ratios):.3g})"
        meaning = (
            f"{'the time of ' if self.unit == 's' else ''}{self.against}; at most"
            if self.at_most
            else f"as fast as {self.against}; at least"
        )
        times = f"{median(self.ours):.3g} {self.unit} against {median(self.theirs):.3g} {self.unit}"
        notes = "".join(f"\n    {name}: {value}" for name, value in self.notes.items())
        return f"{self.work}\n    {ratio} {meaning} {self.target}x: {'met' if self.met else 'MISSED'}. {times}{notes}"


def interleave(rounds: int, *contestants: Callable[[int], _T]) -> list[list[_T]]:
    """Each contestant's result in each round. They are given the round's number, and take turns to go first."""
    results: list[list[_T]] = [[] for _ in contestants]
    for number in range(rounds):
        for turn in range(len(contestants)):
            who = (number + turn) % len(contestants)
            results[who].append(contestants[who](number))
    return results


def cpu_name() -> str:
    """The ratios differ from one processor to the next, so the results name theirs."""
    with suppress(OSError):
        if model := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return model[1]
    return platform.processor() or platform.machine()


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], object], repeats: int = 1, warm: bool = True) -> Callable[[int], float]:
    """A contestant: seconds for one call. It is seeded by the round, and warmed up here."""
    from common.loader import seed_host

    def contestant(number: int) -> float:
        seed_host(number)
        began = now()
        for _ in range(repeats):
            work()
        return (now() - began) / repeats

    if warm:
        work()
    return contestant


@contextmanager
def one_thread() -> Iterator[None]:
    """As in a loader worker."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def apart(function: Callable[..., _T], *args: Any) -> _T:
    """Call it in a process of its own, so that one side's allocator, threads and settings do not help the other."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["accelerate", "timm", "torch._dynamo", "transformers.modeling_utils"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_quietly, function, *args).result()


def _quietly(function: Callable[..., _T], *args: Any) -> _T:
    multiprocessing.set_start_method("fork", force=True)  # for loader workers, as in a script
    with redirect_stdout(io.StringIO()):
        return function(*args)


def train(recipe: str, flags: Sequence[object], precision: str | None = None) -> list[dict[str, Any]]:
    """Run a script in a temporary folder, and return its metrics.jsonl. For `apart`."""
    os.environ["ACCELERATE_MIXED_PRECISION"] = precision or ("bf16" if torch.cuda.is_available() else "no")
    with tempfile.TemporaryDirectory() as out:
        importlib.import_module(f"train_{recipe}").main([*map(str, flags), "--output_dir", out])
        return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def peer(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise Unavailable(f"{name} is not installed: pip install '.[bench]'") from None
