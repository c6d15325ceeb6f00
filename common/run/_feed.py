"""A run's batches: their order, loading them, and the files that had to be skipped."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any, NoReturn

from accelerate.utils import send_to_device

from ..config import to_dict
from ..data._fetcher import Interrupted
from ..data._loader import Job, Loaded
from ..data._orders import Bucketed, Layout, Shuffled, SinglePass
from ..data._remote import Unreachable
from ..data._reuse import Reuse, Reused
from ..data._workers import Workers
from ..data.batches import Batch, Batching, Samples, derive_seed
from ..errors import RunError, UsageError
from ..hardware import default_workers
from ..logs import say
from ..ranks import gather_objects, largest, on_main
from ._folder import Folder
from ._position import Position
from ._read_ahead import Pass, ReadAhead
from ._skipped import Skipped
from ._stopping import REASONS, Stopped, StopRequests


def order_for(samples: Samples, batching: Batching | None, reuse: Reuse | None) -> Shuffled:
    if batching:
        return Bucketed(samples, batching)
    return Reused(samples, reuse) if reuse else Shuffled(samples)


class Feed:
    """Each delivery is a moment at which all ranks can stop together. `stop` is called then, and does not return."""

    def __init__(self, run: Position, folder: Folder, stop: Callable[[str], NoReturn]) -> None:
        cfg, accelerator = run.cfg, run.accelerator
        self._run, self._folder, self._stop = run, folder, stop
        self._layout = Layout(
            cfg.batch_size, cfg.seed, accelerator.process_index, accelerator.num_processes, cfg.grad_accum
        )
        self._workers = default_workers(accelerator) if cfg.workers is None else cfg.workers
        self._loaders = Workers(self._workers, pin=accelerator.device.type == "cuda")
        self._loaders.fork_anew = True  # programs from before `Run.start` may rely on it
        self._skipped = Skipped(folder.predictions / "skipped.csv", 1.0 if cfg.predict else cfg.max_skipped)
        self._requests = StopRequests(cfg.time_limit)
        self._stop_at = cfg.stop_at
        self._ahead = ReadAhead(run, folder, self._layout, self._requests.reason)

    def keep_workers(self) -> None:
        self._loaders.fork_anew = False

    def close(self) -> None:
        self._loaders.close()
        self._ahead.close()
        self._skipped.close()

    def plan(self, order: Shuffled, files: int, passes: int) -> int:
        """Returns the steps in an epoch. `files` counts all splits."""
        self._order, self._passes = order, passes
        self._skipped.files = max(files, len(order.samples))
        self._ahead.plan(order)
        return order.steps_per_epoch(self._layout)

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
        return {"skipped": sorted(self._skipped.known)} | self._ahead.records()

    def restore(self, records: Mapping[str, Any]) -> None:
        if not self._folder.changes.samples:  # otherwise any of them may have been mended, and the list starts anew
            self._skipped.restore(records["skipped"], records["settings"], to_dict(self._run.cfg))

    def open(self) -> None:
        """From here on there is something to save, so a signal no longer ends the process."""
        on_main(lambda: self._skipped.rewrite(fresh=not self._run.resumed or bool(self._folder.changes.samples)))
        self._requests.listen(self._folder.path / "STOP" if self._run.accelerator.is_main_process else None)
        self._ahead.reach(self._run.step, self._run.step)

    def stop_listening(self) -> None:
        self._requests.close()

    def steps(self) -> Generator[list[Batch], None, None]:
        order, layout = self._order, self._layout
        steps = range(self._run.step, self._run.total_steps)
        jobs = self._ahead.when_ready(order.jobs(layout, steps))
        with closing(self._load(order.samples, jobs, order.full_batches)) as loader:
            for step in steps:
                if step == self._stop_at and step > steps.start:  # so that the same command again goes on
                    self._leave("--stop_at")
                batches = self._deliver(loader, order.jobs_at(layout, step, steps.start))
                self._ahead.reach(step + 1, steps.start)
                yield batches

    def samples_at(self, step: int) -> int:
        return self._order.samples_at(self._layout, step)

    def batches(self, samples: Samples, size: int | None, purpose: Sequence[int | str]) -> Iterator[Batch]:
        layout = self._layout
        size = size or math.ceil(layout.batch_size / (layout.ranks * layout.grad_accum))
        if not self._folder.training:
            self._skipped.files += len(samples)
        seed = derive_seed(layout.seed, *purpose) if purpose else layout.seed
        most, minus_least = largest(len(samples), -len(samples))
        if most != -minus_least:
            raise UsageError(
                f"the processes see different data: {most} samples and {-minus_least}. Make the copies equal."
            )
        plan = self._ahead.plan_pass(samples)
        jobs = SinglePass(plan.order, size, seed, layout.rank, layout.ranks)
        plan.reach(0)
        try:
            with closing(self._load_pass(samples, jobs, plan)) as loader:
                for done in range(1, len(jobs) + 1):
                    if not (batches := self._deliver(loader, 1)):
                        return
                    plan.reach(done * size * layout.ranks)
                    yield batches[0]
                next(loader, None)
        finally:
            plan.reach(len(samples))

    def skip(self, reasons: Mapping[str, str], among: int) -> None:
        if not self._folder.training:
            self._skipped.files += len(reasons) + among
        if new := self._unknown(reasons):
            self._skipped.add(new)

    def skipped_files(self) -> int:
        return len(self._skipped.known)

    def _unknown(self, reasons: Mapping[str, str]) -> dict[str, str]:
        return {file: why for file, why in reasons.items() if file not in self._skipped.known}

    def _load_pass(self, samples: Samples, jobs: Sequence[Job], plan: Pass) -> Generator[Loaded, None, None]:
        return self._load(samples, plan.when_ready(jobs), substitute=False)

    def _load(self, samples: Samples, jobs: Iterable[Job], substitute: bool) -> Generator[Loaded, None, None]:
        return self._loaders.load(samples, jobs, substitute)

    def _deliver(self, loader: Iterator[Loaded], count: int) -> list[Batch]:
        """The one place where ranks compare notes, so that all of them stop, or fail, together."""
        loaded, outage, requested = list[Loaded](), "", 0
        try:
            loaded = list(islice(loader, count))
        except Unreachable as error:
            outage = str(error)
        except Interrupted as request:
            requested = request.args[0]
        batches = [batch for batch, _ in loaded if batch is not None]
        new: dict[str, str] = {}
        for _, failed in loaded:
            new |= self._unknown(failed)
        notes = requested or self._requests.reason(), bool(new), len(batches) < len(loaded), bool(outage)
        reason, any_new, any_empty, any_outage = largest(*notes)
        if any_new:
            self._skipped.add({file: why for part in gather_objects(new) for file, why in part.items()})
        if any_empty:
            listed = self._folder.predictions / "skipped.csv"
            raise RunError(f"found no readable file to fill a batch. The reasons are in {listed}.")
        if reason:
            self._leave(REASONS[reason])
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
