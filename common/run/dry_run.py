"""--dry_run: parts that make a run take a few updates, one evaluation and one checkpoint, and keep nothing."""

import math
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import psutil
import torch
from tqdm import tqdm

from common.config import RunConfig, interval, seconds
from common.data import Pass, Samples
from common.errors import RunError
from common.loader import Loaded
from common.logs import is_main, say
from common.orders import Batch, Job
from common.ranks import gather_objects, largest, on_main
from common.run.feed import Feed, Skipped, Stopped
from common.run.folder import Folder
from common.run.journal import Journal
from common.run.updates import Updates

if TYPE_CHECKING:
    from common.run.run import Run


PASS_SECONDS, UPDATES_SECONDS = 8, 60  # how long a pass over the data, and all the updates, may take


class DryFolder(Folder):
    """Checks --output_dir as a real run would, and writes to a temporary folder."""

    def _writing_place(self) -> Path:
        """On the disk that the real run would use, without creating any of its parents."""
        wanted = self._output_dir.absolute()
        existing = next(folder for folder in (wanted, *wanted.parents) if folder.exists())
        return on_main(lambda: existing / f".plainloop-dry-run-{secrets.token_hex(4)}")

    def close(self) -> None:
        super().close()
        self.results = {}
        if is_main():
            shutil.rmtree(self.path, ignore_errors=True)


class DryJournal(Journal):
    """Records times instead of scores, which would come from only a part of the data."""

    def __init__(self, run: "Run", folder: Folder, updates: Updates) -> None:
        super().__init__(run, folder, updates)
        self.timings = Timings()
        self.wanted_updates = 8
        self.left_out = 0.0  # seconds that the shortened passes would have taken on top
        self.over = False  # whether the last update is done
        self._scoring_since = 0.0

    def _clock(self) -> float:
        return time.time() - psutil.Process().create_time() + self.left_out

    def restore(self, records: Mapping[str, Any]) -> None:
        if self.run.step == self.run.total_steps:
            say(f"dry run: {self.cfg.output_dir} has no updates left to do.")
            raise Stopped
        super().restore(records)

    def note_update(self, names: Sequence[str], lr: float, samples: int) -> None:
        self.updates.read()
        row, updates = self.updates.window.take(), self.timings.updates
        if not updates:
            self.timings.start_up = self._clock()  # the first update, with any compiling, counts as start-up
        duration = samples / row["samples_per_s"]
        updates.append((duration, duration * row["data_wait"]))
        slow = len(updates) > 2 and sum(duration for duration, _ in updates[1:]) > UPDATES_SECONDS
        last = self.run.step == self.run.total_steps or len(updates) == self.wanted_updates
        self.over = bool(largest(last or slow)[0])
        if self.over:
            self.updates.non_finite = 0  # or there would be no checkpoint to measure
        self._scoring_since = self._clock()
        self.progress.update(self.run.step, None)

    def needs_evaluation(self) -> bool:
        return self.over and self.timings.evaluation is None

    def note_evaluation(self, metrics: Mapping[str, float], baselines: Mapping[str, Mapping[str, float]]) -> None:
        self.timings.evaluation = self._clock() - self._scoring_since

    def needs_checkpoint(self) -> bool:
        return False


class DryFeed(Feed):
    """Cuts the updates and every pass short. After the last update it calls `save`, and ends the run."""

    def __init__(self, run: "Run", folder: Folder, journal: DryJournal, save: Callable[[], None]) -> None:
        super().__init__(run, folder, _refuse_to_stop)
        self._journal, self._save = journal, save
        self._stop_at = None
        self._skipped = Skipped(folder.path / "skipped.csv", run.cfg.max_skipped, kept=False)
        self._train_set: Samples | None = None
        self._batches_read = 0  # in the latest pass
        # Workers load ahead, so only later updates show whether they keep up.
        journal.wanted_updates = max(journal.wanted_updates, 6 * self._workers // run.cfg.grad_accum)

    def open(self) -> None:
        if not self._run.total_steps:
            say("dry run: with --epochs 0 there are no updates to time.")
            raise Stopped
        super().open()
        self._train_set = self._order.samples

    def steps(self) -> Generator[list[Batch], None, None]:
        remaining = range(self._run.step, self._run.total_steps)
        with closing(super().steps()) as steps:
            for micro_batches in steps:
                yield micro_batches
                if self._journal.over:
                    break
        lines = {"data": self._check_files(), "batch": self._describe_batch()}
        timings = self._journal.timings
        began = time.monotonic()
        self._save()
        timings.save = time.monotonic() - began
        checkpoint = self._folder.path / "checkpoints" / f"step-{self._run.step}"
        timings.cached = self._journal.forecast.saving(len(timings.later), len(remaining) - 1)
        print_estimate(self._run.cfg, timings, remaining, self._passes, checkpoint, lines)
        raise Stopped

    def _check_files(self) -> str:
        train_set, size = self._order.samples, 8
        for _ in self.batches(train_set, size, ()):
            pass
        read = min(len(train_set), self._batches_read * size * self._layout.ranks)
        bad = self.skipped_files()
        return f"read {read} of {len(train_set)} training files; {bad} files of all splits are unusable so far"

    def _describe_batch(self) -> str:
        samples, ranks, accum = self._usual_batch(), self._layout.ranks, self._layout.grad_accum
        about = "" if self._order.full_batches else "about "
        processes = "1 process" if ranks == 1 else f"{ranks} processes"
        product = f"{processes} x {accum} accumulated x {samples / (ranks * accum):.4g}"
        return f"{about}{samples} samples = {product}; {self._workers} loader workers each"

    def _load_pass(self, samples: Samples, jobs: Sequence[Job], plan: Pass) -> Generator[Loaded, None, None]:
        # Shuffled, so that the start of a pass is a fair sample of it. The last batch, which may be short, stays last.
        listed = np.arange(len(jobs))
        if isinstance(plan.order, range):  # otherwise it has to follow the shards
            np.random.RandomState(0).shuffle(listed[:-1])
        shuffled = plan.when_ready(jobs[number] for number in listed.tolist())
        began = time.monotonic()
        first = elapsed = 0.0
        done = 0
        with closing(self._loaders.load(samples, shuffled, substitute=False)) as loader:
            for done, loaded in enumerate(loader, 1):
                yield loaded
                elapsed = time.monotonic() - began
                first = first or elapsed  # it includes starting the workers
                if done > 1 and largest(elapsed > PASS_SECONDS)[0]:
                    break
        rest = (elapsed - first) / max(1, done - 1) * (len(listed) - done)
        self._batches_read = done
        self._journal.left_out += rest
        if samples is self._train_set:
            self._journal.timings.longest_pass = max(self._journal.timings.longest_pass, elapsed + rest)


def _refuse_to_stop(reason: str) -> NoReturn:
    raise RunError(f"the dry run was stopped by {reason}.")


# What the few updates predict for the whole run


@dataclass
class Timings:
    """In seconds. What was cut short counts as if it had run to its end."""

    start_up: float = 0.0
    updates: list[tuple[float, float]] = field(default_factory=list)  # each one's time, and the part spent waiting
    evaluation: float | None = None
    longest_pass: float = 0.0  # over the training set
    save: float = 0.0
    cached: float = 0.0  # what a full cache takes off all the updates together

    @property
    def later(self) -> list[tuple[float, float]]:
        return self.updates[len(self.updates) // 2 :]


def print_estimate(
    cfg: RunConfig, timings: Timings, steps: range, passes: int, checkpoint: Path, first_lines: Mapping[str, str]
) -> None:
    """`passes` counts the script's own passes over the data between updates."""
    step, waiting = fmean(whole for whole, _ in timings.later), fmean(wait for _, wait in timings.later)
    eval_every, save_every = interval(cfg.eval_every, steps.stop), interval(cfg.save_every, steps.stop)
    evaluations = _multiples(steps, eval_every) + 1 + (steps.start == 0) + (cfg.export == "best")
    saves = 1 + _multiples(steps, save_every, eval_every if cfg.average_best else 0)
    parts = {
        "start-up": timings.start_up,
        "updates": step * (len(steps) - 1) - timings.cached,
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
