"""Delivering a run's batches. Between two of them, the ranks agree on skipped files and on requests to stop."""

import csv
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import psutil
from accelerate.utils import send_to_device

from common.config import seconds, to_dict
from common.data import (
    UNBOUNDED,
    Interrupted,
    Limit,
    Pass,
    ReadAhead,
    Samples,
    Unreachable,
    launch_cache,
    make_cache,
    remove_cache,
)
from common.errors import RunError, UsageError, clipped
from common.files import as_text, write_csv
from common.hardware import loader_workers
from common.launcher import launcher, under_launcher
from common.loader import STOP_SIGNALS, Loaded, Workers
from common.logs import say
from common.orders import Batch, Job, Layout, Shuffled, SinglePass, derive_seed
from common.ranks import gather_objects, largest, main_only, on_main
from common.run.folder import Folder

if TYPE_CHECKING:
    from common.run.run import Run


STOP_FILE = "the STOP file"
# Ranks agree on a reason to stop by taking the largest position in this list.
_REASONS = ("", "the time limit", "the launcher's exit", "a signal", STOP_FILE)
_PARENT_AT_START = os.getppid()


class Stopped(Exception):
    """Leaves the script's `with Run(...)` block, which swallows it."""


class Feed:
    """Each delivery is a moment at which all ranks can stop together. `stop` is called then, and does not return."""

    def __init__(self, run: "Run", folder: Folder, stop: Callable[[str], NoReturn]) -> None:
        cfg, accelerator = run.cfg, run.accelerator
        self._run, self._folder, self._stop = run, folder, stop
        self._rank, self._ranks = accelerator.process_index, accelerator.num_processes
        self._workers = loader_workers(cfg, accelerator)
        self._loaders = Workers(self._workers, pin=accelerator.device.type == "cuda")
        self._requests = StopRequests(cfg.time_limit)
        self._stop_at = cfg.stop_at
        self._ahead: ReadAhead | None = None  # from the first data set whose samples offer one
        self._shards_mixed = 0  # at a time; 0 if all samples are shuffled together
        self._pooled = False  # whether the run began under one limit for all splits together, which it then keeps
        self._limits_passes = True  # where the splits are not known, each pass counts as one
        self._left_out: set[str] = set()  # of the next pass, by a launch that does not train

    @cached_property
    def _skipped(self) -> "Skipped":
        """Not before the folder is open."""
        share = 1.0 if self._run.cfg.predict else self._run.cfg.max_skipped
        skipped = Skipped(self._folder.skipped, share, kept=not self._folder.locked_out)
        if self._folder.predicting:  # it is listed elsewhere until the predictions are complete
            skipped.where = f", listed in {self._folder.predictions / 'skipped.csv'}"
        return skipped

    @property
    def _layout(self) -> Layout:
        """Not fixed when the run is made, because a script may choose its batch size after it has seen the data."""
        cfg = self._run.cfg
        return Layout(cfg.batch_size, cfg.seed, self._rank, self._ranks, cfg.grad_accum)

    def close(self) -> None:
        self._loaders.close()
        if self._ahead:
            self._ahead.close()
        remove_cache(launch_cache())
        self.close_skipped()

    def close_skipped(self) -> None:
        self._skipped.close()

    def plan(self, order: Shuffled, files: int, passes: int) -> int:
        """Returns the steps in an epoch. `files` counts all splits."""
        self._order, self._passes = order, passes
        saved, splits = self._folder.resume_point, self._folder.changes.data
        self._pooled = saved is not None and not saved.manifest.get("limit_per_split")
        if splits is not None and hasattr(splits, "limits") and not self._pooled:
            self._skipped.limits, self._limits_passes = splits.limits(), False
        else:
            self._skipped.limits = [Limit("", max(files, len(order.samples)))]
            self._limits_passes = not self._pooled
        sources = self._sources(order.samples)
        if sources and self._ahead:
            before = saved.manifest.get("shards_mixed", 0) if saved else None
            self._shards_mixed = self._ahead.plan(order, sources, self._layout, before, self._run.cfg)
            if before not in (None, self._shards_mixed):
                text = f"shards are mixed {self._shards_mixed or 'all'} at a time (--cache_gb)"
                self._folder.changes.note("setting", text)
        return order.steps_per_epoch(self._layout)

    def _sources(self, data: Samples) -> Sequence[Any]:
        """The samples behind a data set's items, if they can be read ahead."""
        if not len(data):
            return ()
        sources = getattr(data, "samples", None)
        if not isinstance(sources, Sequence) or len(sources) != len(data) or not hasattr(sources[0], "read_ahead"):
            # Whatever shards it reads, it does so in an order that is not known here.
            make_cache(launch_cache())
            (launch_cache() / UNBOUNDED).touch()
            return ()
        self._ahead = self._ahead or sources[0].read_ahead(self._run.cfg.cache_gb, self._requests.reason)
        return sources

    def announce(self) -> None:
        samples, batch_size, total = len(self._order.samples), self._layout.batch_size, self._run.total_steps
        epochs = total / self._order.steps_per_epoch(self._layout)
        about = "" if self._order.full_batches else "about "
        say(f"plan: {total} updates of {about}{self._usual_batch()} samples, {epochs:.3g} epochs")
        if self._order.full_batches and samples < batch_size:
            say(f"note: only {samples} training samples, so each batch of {batch_size} repeats some")

    def _usual_batch(self) -> int:
        if self._order.full_batches:
            return self._layout.batch_size
        return round(len(self._order.samples) / self._order.steps_per_epoch(self._layout))

    def records(self) -> dict[str, Any]:
        mixed = {"shards_mixed": self._shards_mixed} if self._shards_mixed else {}
        return {"skipped": sorted(self._skipped.known), "limit_per_split": not self._pooled, **mixed}

    def restore(self, records: Mapping[str, Any]) -> None:
        if not self._folder.changes.samples:  # otherwise any of them may have been mended, and the list starts anew
            self._skipped.restore(records["skipped"], records["settings"], to_dict(self._run.cfg))

    def open(self) -> None:
        """From here on there is something to save, so a signal no longer ends the process."""
        on_main(lambda: self._skipped.rewrite(fresh=not self._run.resumed or bool(self._folder.changes.samples)))
        if not self._pooled:
            self._skipped.check()
        self._requests.listen(self._folder.path / "STOP" if self._run.accelerator.is_main_process else None)
        if self._ahead:
            self._ahead.reach(self._run.step, range(self._run.step, self._run.total_steps))

    def stop_listening(self) -> None:
        self._requests.close()

    def steps(self) -> Generator[list[Batch], None, None]:
        order, layout = self._order, self._layout
        steps = range(self._run.step, self._run.total_steps)
        jobs = order.jobs(layout, steps)
        if self._ahead:
            jobs = self._ahead.when_ready(jobs)
        with closing(self._loaders.load(order.samples, jobs, order.full_batches)) as loader:
            for step in steps:
                if step == self._stop_at and step > steps.start:  # so that the same command again goes on
                    self._leave("--stop_at")
                batches = self._deliver(loader, order.jobs_at(layout, step, steps.start))
                if self._ahead:
                    self._ahead.reach(step + 1, steps)
                yield batches

    def samples_at(self, step: int) -> int:
        return self._order.samples_at(self._layout, step)

    def batches(self, samples: Samples, size: int | None, purpose: Sequence[int | str]) -> Iterator[Batch]:
        layout = self._layout
        size = size or math.ceil(layout.batch_size / (layout.ranks * layout.grad_accum))
        limit = None
        if self._limits_passes:
            limit = Limit("", len(samples) + len(self._left_out))
            limit.count(self._left_out)
            self._left_out = set()
        seed = derive_seed(layout.seed, *purpose) if purpose else layout.seed
        most, minus_least = largest(len(samples), -len(samples))
        if most != -minus_least:
            raise UsageError(
                f"the processes see different data: {most} samples and {-minus_least}. Make the copies equal."
            )
        sources = self._sources(samples)
        plan = self._ahead.plan_pass(sources) if sources and self._ahead else Pass(range(len(samples)))
        jobs = SinglePass(plan.order, size, seed, layout.rank, layout.ranks)
        plan.reach(0)
        try:
            with closing(self._load_pass(samples, jobs, plan)) as loader:
                for done in range(1, len(jobs) + 1):
                    if not (batches := self._deliver(loader, 1, limit)):
                        return
                    plan.reach(done * size * layout.ranks)
                    yield batches[0]
                next(loader, None)  # lets it end, which is when a dry run notes its time
        finally:
            plan.reach(len(samples))

    def skip(self, reasons: Mapping[str, str], among: int) -> None:
        limit = None
        if not self._folder.training:
            limit = Limit("", len(reasons) + among)
            self._left_out |= reasons.keys()
        self._skipped.add(reasons, limit)

    def skipped_files(self) -> int:
        return len(self._skipped.known)

    def _load_pass(self, samples: Samples, jobs: Sequence[Job], plan: Pass) -> Generator[Loaded, None, None]:
        return self._loaders.load(samples, plan.when_ready(jobs), substitute=False)

    def _deliver(self, loader: Iterator[Loaded], count: int, limit: Limit | None = None) -> list[Batch]:
        """The one place where ranks compare notes, so that all of them stop, or fail, together.

        `limit` is the pass's own, if it has one.
        """
        loaded: list[Loaded] = []
        outage, requested = "", 0
        try:
            loaded = list(islice(loader, count))
        except Unreachable as error:
            outage = str(error)
        except Interrupted as request:
            requested = request.args[0]
        batches = [batch for batch, _ in loaded if batch is not None]
        counted = limit.lost if limit else self._skipped.known
        new = {file: why for _, failed in loaded for file, why in failed.items() if file not in counted}
        requested = requested or self._requests.reason()
        reason, any_new, any_empty, any_outage = largest(requested, bool(new), len(batches) < len(loaded), bool(outage))
        if any_new:
            self._skipped.add({file: why for part in gather_objects(new) for file, why in part.items()}, limit)
        if any_empty:
            where = "above" if self._folder.predicting else f"in {self._folder.skipped}"
            raise RunError(f"found no readable file to fill a batch. The reasons are {where}.")
        if reason:
            self._leave(_REASONS[reason])
        if any_outage:
            problem = max(gather_objects(outage))
            if self._folder.training and not self._run.cfg.dry_run:
                with suppress(Stopped):
                    self._stop("data that cannot be read")
            raise Unreachable(problem)
        device = self._run.accelerator.device
        if device.type == "cpu":
            return batches
        pinned = device.type == "cuda"
        return [send_to_device(batch, device, non_blocking=pinned, skip_keys="host") for batch in batches]

    def _leave(self, reason: str) -> NoReturn:
        if not self._folder.training:
            raise RunError(f"stopped by {reason} before the end. Run the same command again.")
        self._stop(reason)


class StopRequests:
    """Signals, a STOP file, the time limit, and a launcher that has died.

    It only takes note. The run asks between steps, where all ranks can save together.
    """

    def __init__(self, time_limit: str | None) -> None:
        self._deadline = psutil.Process().create_time() + seconds(time_limit) if time_limit else None
        self._signalled = False
        self._launcher = launcher()
        self._file: Path | None = None
        self._handlers: dict[signal.Signals, Any] = {}

    def listen(self, file: Path | None) -> None:
        self._file = file
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}

    def close(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._handlers = {}

    def reason(self) -> int:
        """A position in `_REASONS`; 0 to carry on."""
        if self._file and os.path.isfile(self._file):
            return _REASONS.index(STOP_FILE)
        if self._signalled:
            return _REASONS.index("a signal")
        if self._orphaned():
            return _REASONS.index("the launcher's exit")
        if self._deadline is not None and time.time() >= self._deadline:
            return _REASONS.index("the time limit")
        return 0

    def _orphaned(self) -> bool:
        """Ranks outlive a killed launcher. Left alone, they would hold the folder against the next launch."""
        if under_launcher() and os.getppid() != _PARENT_AT_START:
            return True
        # On Windows, an orphan keeps its parent's id.
        return sys.platform == "win32" and self._launcher is not None and not self._launcher.is_running()

    def _note(self, _number: int, _frame: object) -> None:
        # A repeat does not force an exit: one Ctrl-C arrives twice, from the terminal and from the launcher.
        self._signalled = True


class Skipped:
    """skipped.csv, and the limit on the `share` of a split that may be unreadable. A dry run's is not `kept`."""

    _NAMED_ON_SCREEN = 5

    def __init__(self, path: Path, share: float, kept: bool = True) -> None:
        self._path, self._share, self._kept = path, share, kept
        self.where = f", listed in {path}" if kept else ""
        self.known: set[str] = set()
        self.limits: Sequence[Limit] = ()
        self._moves: dict[str, str] = {}
        self._appended = False

    def restore(self, known: Iterable[str], before: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        """`before` and `now` are the run's settings. If the data has moved, its bad files are still the same ones."""
        self._moves = _moves(before, now)
        self.known = set(map(self._moved, known))
        for limit in self.limits:
            limit.count(self.known)

    def _moved(self, file: str) -> str:
        for old, new in self._moves.items():
            if file.startswith(old):
                return new + file.removeprefix(old)
        return file

    def add(self, reasons: Mapping[str, str], further: Limit | None = None) -> None:
        """Called on all ranks, with the same files."""
        new = self._list(reasons)
        for file, reason in new.items():
            self.known.add(file)
            count = len(self.known)
            if count <= self._NAMED_ON_SCREEN or count.bit_count() == 1:
                say(f"warning: skipped {clipped(file, 200)}: {reason} ({count} so far{self.where})")
        if further:
            further.count(reasons)
            self._enforce(further)
        if new:
            for limit in self.limits:
                limit.count(new)
            self.check()

    def check(self) -> None:
        for limit in self.limits:
            self._enforce(limit)

    def _enforce(self, limit: Limit) -> None:
        if problem := limit.problem(self._share):
            self._list(limit.unusable)
            raise RunError(f"{problem}{self.where}. Raise the limit, or mend the data and add --accept_changes.")

    def _list(self, reasons: Mapping[str, str]) -> dict[str, str]:
        """Returns those that are new."""
        new = {file: why for file, why in reasons.items() if file not in self.known}
        if new and self._kept:
            self._append(new)
        return new

    @main_only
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
        self._kept = self._appended = False


def read_skipped(path: Path) -> dict[str, str]:
    """The files in a skipped.csv, and their reasons."""
    if not path.exists():
        return {}
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        return {row[0]: row[1] for row in list(csv.reader(file))[1:] if len(row) == 2}


def _moves(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """From each old start of a path to the new one, longest first. A manifest's or a pattern's files lie beside it."""
    pairs = [(before.get(name), now.get(name)) for name in ("data", "val_data", "files_dir")]
    folders = [(old, new) for old, new in pairs if old and new]
    folders += [(os.path.dirname(old), os.path.dirname(new)) for old, new in folders if not os.path.isdir(new)]
    moves = {os.path.join(old, ""): os.path.join(new, "") for old, new in folders if old and new}
    moves |= {new: new for new in moves.values() if new not in moves}  # so that no path moves twice
    return dict(sorted(moves.items(), key=lambda move: -len(move[0])))
