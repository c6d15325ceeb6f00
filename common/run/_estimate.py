"""What a dry run's few updates predict for the whole run."""

import math
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import psutil
import torch
from tqdm import tqdm

from ..config import RunConfig, seconds
from ..logs import say
from ..ranks import gather_objects


@dataclass
class Timings:
    """In seconds. What was cut short counts as if it had run to its end."""

    start_up: float = 0.0
    updates: list[tuple[float, float]] = field(default_factory=list)  # each one's time, and the part spent waiting
    evaluation: float | None = None
    longest_pass: float = 0.0  # over the training set
    save: float = 0.0


def print_estimate(
    cfg: RunConfig, timings: Timings, steps: range, passes: int, checkpoint: Path, first_lines: Mapping[str, str]
) -> None:
    """`passes` counts the script's own passes over the data between updates."""
    later = timings.updates[len(timings.updates) // 2 :]
    step, waiting = fmean(whole for whole, _ in later), fmean(wait for _, wait in later)
    evaluations = _multiples(steps, cfg.eval_every) + (2 if steps.start == 0 else 1)
    saves = 1 + _multiples(steps, cfg.save_every, cfg.eval_every if cfg.average_best else 0)
    parts = {
        "start-up": timings.start_up,
        "updates": step * (len(steps) - 1),
        f"{evaluations} evaluations": evaluations * (timings.evaluation or 0),
        "passes over the data": passes * timings.longest_pass * len(steps) / steps.stop,
        f"{saves} saves": saves * timings.save,
    }
    total = sum(parts.values())
    duration = ", ".join(f"{name} {tqdm.format_interval(part)}" for name, part in parts.items() if part)

    size = sum(file.stat().st_size for file in checkpoint.glob("*"))
    needed = size * (2 + max(cfg.keep, cfg.average_best or 0))
    free = shutil.disk_usage(checkpoint.parent).free + size
    host, device = (max(each) for each in zip(*gather_objects(_peak_memory()), strict=True))
    on_gpu = f"; {_size(device)} on its GPU" if device else ""
    lines = {
        **first_lines,
        "steps": f"{len(steps)} to go of {steps.stop}; {step:.3g} s each, {waiting / step:.0%} waiting for data",
        "memory": f"{_size(host)} at the peak in each process, without its loader workers{on_gpu}",
        "checkpoint": f"{_size(size)}; up to {_size(needed)} on disk, of {_size(free)} free",
        "duration": f"about {tqdm.format_interval(total)} ({duration})",
    }
    if cfg.time_limit and (room := seconds(cfg.time_limit) - timings.start_up) > 0:
        lines["launches"] = f"about {max(1, math.ceil((total - timings.start_up) / room))} of {cfg.time_limit}"
    say("\ndry run: nothing was kept\n" + "\n".join(f"  {name:12}{line}" for name, line in lines.items()))
    if needed > free:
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
