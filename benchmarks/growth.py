"""From 20,000 to 200,000 files: start-up, step time and memory. And how soon a script answers --help."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import psutil

from . import inputs
from .harness import ROOT, Comparison, Setup, interleave

SIZES, STEPS = (20_000, 200_000), 60
# Probes are bounded by --probe_samples and the held-out share, whatever the size; here they are kept small.
FLAGS = ["--config", ROOT / "configs/contrast/cpu.yaml", "--probe_samples", 500, "--batch_size", 32, "--workers", 0]
FLAGS += ["--hold_out", "files"]  # the pictures are links to a few


def growth(setup: Setup) -> Iterator[Comparison]:
    originals = sorted(inputs.cut_photos(setup.scratch / "originals", 100, (64, 48)).rglob("*.jpg"))
    for size in SIZES:
        for number in range(size):
            if number < 100:
                (setup.scratch / f"{size}/{number}").mkdir(parents=True)
            os.link(originals[number % 100], setup.scratch / f"{size}/{number % 100}/{number}.jpg")

    def launch(size: int) -> Any:
        flags = [*FLAGS, "--data", setup.scratch / str(size), "--val_data", setup.scratch / "originals"]
        command = [sys.executable, "-m", "benchmarks.growth", *map(str, flags)]
        return lambda _: list(map(float, subprocess.check_output(command, cwd=ROOT).split()[-3:]))

    few, many = (
        list(map(list, zip(*runs, strict=True))) for runs in interleave(setup.rounds or 3, *map(launch, SIZES))
    )
    per_file = (median(many[2]) - median(few[2])) / (SIZES[1] - SIZES[0])
    notes = {
        "memory": f"{median(many[2]) / 1e6:.0f} MB against {median(few[2]) / 1e6:.0f} MB: {per_file:.0f} bytes a file"
    }
    yield Comparison("Launch to first update, 200,000 files", "20,000 files", 10, many[0], few[0], True, notes)
    yield Comparison("Launch to first update, 200,000 files", "the limit", 1, many[0], [30] * len(many[0]), True)
    yield Comparison("A step, 200,000 files", "20,000 files", 1.1, many[1], few[1], at_most=True)

    answers = {}
    for script in sorted(ROOT.glob("train_*.py")):
        for flag in ("--help", "--no_such_flag"):
            began = time.perf_counter()
            subprocess.run([sys.executable, script, flag], capture_output=True, check=flag == "--help")
            answers[f"{script.name} {flag}"] = time.perf_counter() - began
    slowest = max(answers, key=lambda name: answers[name])
    yield Comparison(f"The slowest answer, {slowest}", "the limit", 1, [answers[slowest]], [5], at_most=True)


def _measure() -> None:
    """Train, and print the seconds to the first update, the median step, and the memory in use."""
    import train_contrast
    from common.run import Run

    advance, process, times = Run.advance, psutil.Process(), []

    def noted(run: Run, *args: Any, **values: Any) -> None:
        advance(run, *args, **values)
        times.append(time.time())
        if run.step == STEPS:
            step = median(times[i] - times[i - 1] for i in range(10, STEPS))
            print("\n", times[0] - process.create_time(), step, process.memory_info().rss)
            raise SystemExit

    Run.advance = noted  # type: ignore[assignment, method-assign]
    with tempfile.TemporaryDirectory() as out:
        train_contrast.main([*sys.argv[1:], "--output_dir", out])


if __name__ == "__main__":
    _measure()
