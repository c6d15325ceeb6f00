"""--dry_run: parts that make a run take a few updates, one evaluation and one checkpoint, and keep nothing."""

import secrets
import shutil
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import psutil

from .._screen import is_main
from ..data._loader import Job, Loaded
from ..data.batches import Batch, Samples
from ..errors import RunError
from ..logs import say
from ..ranks import largest, on_main
from ._estimate import Timings, print_estimate
from ._feed import Feed
from ._folder import Folder
from ._journal import Journal
from ._position import Position
from ._read_ahead import Pass
from ._skipped import Skipped
from ._stopping import Stopped
from ._updates import Updates

PASS_SECONDS, UPDATES_SECONDS = 8, 60  # how long a pass over the data, and all the updates, may take


class DryFolder(Folder):
    """Checks --output_dir as a real run would, and writes to a temporary folder."""

    def _writing_place(self) -> Path:
        """On the disk that the real run would use, without creating any of its parents."""
        wanted = self._output_dir.absolute()
        existing = next(filter(Path.exists, [wanted, *wanted.parents]))
        return on_main(lambda: existing / f".plainloop-dry-run-{secrets.token_hex(4)}")

    def close(self) -> None:
        super().close()
        self.results = {}
        if is_main():
            shutil.rmtree(self.path, ignore_errors=True)


class DryJournal(Journal):
    """Records times instead of scores, which would come from only a part of the data."""

    def __init__(self, run: Position, folder: Folder, updates: Updates) -> None:
        super().__init__(run, folder, updates)
        self.timings = Timings()
        self.wanted_updates = 8
        self.left_out = 0.0  # seconds that the shortened passes would have taken on top
        self.over = False  # whether the last update is done
        self._scoring_since = 0.0

    def _clock(self) -> float:
        return time.time() - psutil.Process().create_time() + self.left_out

    def restore(self, records: Mapping[str, Any]) -> None:
        if self._run.step == self._run.total_steps:
            say(f"dry run: {self._cfg.output_dir} has no updates left to do.")
            raise Stopped
        super().restore(records)

    def _start_trackers(self) -> None:
        pass

    def note_update(self, names: Sequence[str], lr: float, samples: int) -> None:
        self._updates.read()
        row, updates = self._updates.window.take(), self.timings.updates
        if not updates:
            self.timings.start_up = self._clock()  # the first update, with any compiling, counts as start-up
        duration = samples / row["samples_per_s"]
        updates.append((duration, duration * row["data_wait"]))
        slow = len(updates) > 2 and sum(duration for duration, _ in updates[1:]) > UPDATES_SECONDS
        last = self._run.step == self._run.total_steps or len(updates) == self.wanted_updates
        self.over = bool(largest(last or slow)[0])
        if self.over:
            self._updates.non_finite = 0  # or there would be no checkpoint to measure
        self._scoring_since = self._clock()
        self._progress.update(self._run.step, None)

    def needs_evaluation(self) -> bool:
        return self.over and self.timings.evaluation is None

    def note_evaluation(self, metrics: Mapping[str, float], baselines: Mapping[str, Mapping[str, float]]) -> None:
        self.timings.evaluation = self._clock() - self._scoring_since

    def needs_checkpoint(self) -> bool:
        return False


class DryFeed(Feed):
    """Cuts the updates and every pass short. After the last update it calls `save`, and ends the run."""

    def __init__(self, run: Position, folder: Folder, journal: DryJournal, save: Callable[[], None]) -> None:
        super().__init__(run, folder, _refuse_to_stop)
        self._journal, self._save, self._stop_at = journal, save, None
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
        timings, began = self._journal.timings, time.monotonic()
        self._save()
        timings.save = time.monotonic() - began
        checkpoint = self._folder.path / "checkpoints" / f"step-{self._run.step}"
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
        began, first, elapsed, done = time.monotonic(), 0.0, 0.0, 0
        with closing(self._load(samples, shuffled, substitute=False)) as loader:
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
