"""--dry_run: a few updates, one evaluation and one checkpoint in a temporary folder, and what they predict."""

import math
import random
import secrets
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import TypeVar

import psutil
import torch
from tqdm import tqdm

from .config import RunConfig, seconds
from .logs import say
from .ranks import gather_objects, largest

_T = TypeVar("_T")
_PASS_S, _STEPS_S = 8, 60  # how long a pass over the data, and all the updates, may take


def _temporary_folder(output_dir: Path) -> Path:
    """On the disk that the real run would use, without creating any of its parents."""
    output_dir = output_dir.absolute()
    return next(filter(Path.exists, [output_dir, *output_dir.parents])) / f".plainloop-dry-run-{secrets.token_hex(4)}"


class _DryRun:
    """Its clock also counts the time that the shortened passes over the data would have taken."""

    def __init__(self, cfg: RunConfig, workers: int) -> None:
        # Workers load ahead, so only later updates show whether they keep up.
        self._cfg, self._steps = cfg, max(8, 6 * workers // cfg.grad_accum)
        self._left_out, self._started, self._scoring_since = 0.0, 0.0, 0.0
        self._step_times: list[tuple[float, float]] = []  # seconds, and the share of them spent waiting
        self.over = False  # whether the last update is done
        self.evaluation: float | None = None  # in seconds
        self.batches_done = 0  # in the latest pass
        self._longest_pass = 0.0  # over the training set

    def _clock(self) -> float:
        return time.time() - psutil.Process().create_time() + self._left_out

    @staticmethod
    def shuffled(jobs: Iterable[_T]) -> list[_T]:
        """So that the start of a pass is a fair sample of it. The last batch, which may be short, stays last."""
        listed = list(jobs)
        return random.Random(0).sample(listed[:-1], len(listed[:-1])) + listed[-1:]

    def shortened(self, batches: Iterator[_T], count: int, training_set: bool) -> Iterator[_T]:
        began, first = time.monotonic(), 0.0
        for self.batches_done, batch in enumerate(batches, 1):
            yield batch
            elapsed = time.monotonic() - began
            first = first or elapsed  # it includes starting the workers
            if self.batches_done > 1 and largest(elapsed > _PASS_S)[0]:
                break
        rest = (elapsed - first) / max(1, self.batches_done - 1) * (count - self.batches_done) if count else 0.0
        self._left_out += rest
        if training_set:
            self._longest_pass = max(self._longest_pass, time.monotonic() - began + rest)

    def note_step(self, duration: float, data_wait: float, last: bool) -> None:
        self._started = self._started or self._clock()  # the first update, with any compiling, counts as start-up
        self._step_times.append((duration, data_wait))
        slow = len(self._step_times) > 2 and sum(duration for duration, _ in self._step_times[1:]) > _STEPS_S
        self.over = bool(largest(last or slow or len(self._step_times) == self._steps)[0])
        self._scoring_since = self._clock()

    def note_evaluation(self) -> None:
        self.evaluation = self._clock() - self._scoring_since

    def summarise(
        self, layout: str, data: str, steps: range, passes: int, checkpoint: Path, save_seconds: float
    ) -> None:
        """`passes` counts the script's own passes over the data between updates."""
        cfg, later = self._cfg, self._step_times[len(self._step_times) // 2 :]
        step, waiting = fmean(t for t, _ in later), fmean(t * share for t, share in later)
        evaluations = 1 + (steps.start == 0) + _multiples(steps, cfg.eval_every)
        saves = 1 + _multiples(steps, cfg.save_every, cfg.eval_every if cfg.average_best else 0)
        parts = {
            "start-up": self._started,
            "updates": step * (len(steps) - 1),
            f"{evaluations} evaluations": evaluations * (self.evaluation or 0),
            "passes over the data": passes * self._longest_pass * len(steps) / steps.stop,
            f"{saves} saves": saves * save_seconds,
        }
        total = sum(parts.values())
        duration = ", ".join(f"{name} {tqdm.format_interval(part)}" for name, part in parts.items() if part)
        size, kept = sum(file.stat().st_size for file in checkpoint.glob("*")), 2 + max(cfg.keep, cfg.average_best or 0)
        free = shutil.disk_usage(checkpoint.parent).free + size
        host, device = (max(each) for each in zip(*gather_objects(_peak_memory()), strict=True))
        lines = {
            "data": data,
            "batch": layout,
            "steps": f"{len(steps)} to go of {steps.stop}; {step:.3g} s each, {waiting / step:.0%} waiting for data",
            "memory": f"{_size(host)} at the peak in each process, without its loader workers"
            + f"; {_size(device)} on its GPU" * bool(device),
            "checkpoint": f"{_size(size)}; up to {_size(size * kept)} on disk, of {_size(free)} free",
            "duration": f"about {tqdm.format_interval(total)} ({duration})",
        }
        if cfg.time_limit and (room := seconds(cfg.time_limit) - self._started) > 0:
            lines["launches"] = f"about {max(1, math.ceil((total - self._started) / room))} of {cfg.time_limit}"
        say("\ndry run: nothing was kept\n" + "\n".join(f"  {name:12}{line}" for name, line in lines.items()))
        if size * kept > free:
            say("warning: the checkpoints will not fit on this disk. Free some space, or lower --keep.")


def _multiples(steps: range, *everies: int) -> int:
    """How many updates before the last are a multiple of any of `everies`."""
    return len({s for n in everies if n for s in range(n * (steps.start // n + 1), steps.stop, n)})


def _peak_memory() -> Sequence[int]:
    device = torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset, device
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024), device


def _size(count: float) -> str:
    return tqdm.format_sizeof(count, "B")
