"""`Run` keeps the books of a training loop: where it is, what to save and log, and when to stop.

    with Run(cfg, accelerator) as run:
        run.plan(train_set, metric="top1")
        run.restore(model=model, optimizer=optimizer)
        if run.needs_evaluation:
            run.report(evaluate())
        for micro_batches in run.steps():
            ...forward and backward...
            run.guard(optimizer, loss, grad_norm)
            optimizer.step()
            run.advance(loss=loss, lr=lr)
            if run.needs_evaluation:
                run.report(evaluate())
            run.checkpoint()
        run.load_best()
        run.finish(evaluate())

An early stop saves, then leaves the `with` block from inside `steps` or `batches`.
"""

import math
import shutil
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist
import yaml
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor

from . import checkpoint, config, state
from .batches import (
    Batch,
    Batching,
    Samples,
    _formed_jobs,
    _load,
    _seed_host,
    _single_pass_jobs,
    _training_jobs,
    derive_seed,
    steps_per_epoch,
)
from .dry_run import _DryRun, _temporary_folder
from .errors import RunError, UsageError, _lost_process, first_line
from .files import write_text
from .folder import _SCRATCH, _changed_facts, _Folder
from .hardware import _feeding_advice, _return_freed_memory, default_workers, describe
from .logs import _finite_or_null, _Metrics, _Progress, _Skipped, _Window, format_table, say
from .outputs import _check_version, export_folder
from .parameters import summary
from .ranks import gather_objects, largest, on_each, on_main, sum_over_ranks
from .report.markup import Figure
from .report.page import _Report
from .reuse import Reuse
from .stopping import _REASONS, _STOP_FILE, _StopRequests
from .updates import _skip_if, _Updates
from .upload import _check_upload, _upload


class _Stopped(Exception):
    pass


class Run:
    """One launch on one output folder. Every rank makes the same calls.

    `writes` names further files that the script puts there, so that nobody else's get overwritten.
    """

    def __init__(self, cfg: config.RunConfig, accelerator: Accelerator, writes: Sequence[str] = ()) -> None:
        self.cfg, self.accelerator, self.dir = cfg, accelerator, Path(cfg.output_dir)
        self._output = _Folder(self.dir, writes)  # a dry run reads this one, and writes elsewhere
        if cfg.dry_run:
            self.dir = on_main(lambda: _temporary_folder(self.dir))
        self.step = 0  # updates done so far
        self.total_steps = self.steps_per_epoch = 0
        self.resumed = False
        self.finished = False
        self._training = not (cfg.eval_only or cfg.predict)
        self._folder = _Folder(self.dir) if cfg.dry_run else self._output
        self._report = _Report(self.dir)
        self._metrics = _Metrics(self.dir / "metrics.jsonl")
        self._skipped = _Skipped(self.dir / "skipped.csv", 1.0 if cfg.predict else cfg.max_skipped, not cfg.dry_run)
        self._stop = _StopRequests(cfg.time_limit)
        self._window = _Window()
        self._updates = _Updates(self._window, self._diverged)
        self._workers = default_workers(accelerator) if cfg.workers is None else cfg.workers
        self._dry = _DryRun(cfg, self._workers) if cfg.dry_run else None
        self._resume: tuple[Path, dict[str, Any]] | None = None
        self._facts: dict[str, Mapping[str, Any]] = {}
        self._state: dict[str, Any] = {}
        self._scores: dict[str, Any] = {"initial": {}, "baselines": {}}
        self._saved_step: int | None = None
        self._train_set: Any = None
        self._training_steps: Generator[list[Batch], None, None] | None = None

    def __enter__(self) -> Self:
        if repo := self.cfg.push_to_hub:
            on_main(lambda: _check_upload(repo))
        on_main(self._output.refuse_if_foreign)
        on_main(self._folder.claim)
        try:
            if not all(gather_objects(self.dir.is_dir())):
                raise UsageError(f"not every machine sees {self.dir}. Put --output_dir on a shared file system.")
            self._resume = on_main(self._output.resume_point) if self._training else None
            if self._resume:
                self.resumed = True
                self._refuse(config.differences(self.cfg, self._resume[1]["settings"]))
            elif self._training and self.cfg.init_from and not Path(self.cfg.init_from).is_dir():
                raise UsageError(f"--init_from {self.cfg.init_from} is not a folder. Give a run or its model folder.")
            elif source := self.cfg.init_from if self._training else self.dir:
                _check_version(export_folder(Path(source)))
            if not self._training and not (self.dir / "model" / "model.safetensors").is_file():
                raise UsageError(f"{self.dir} has no export yet. Run the training command again to finish the run.")
        except BaseException:
            self._release()
            raise
        self.reseed()
        say(describe(self.accelerator))
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> bool:
        if self._training_steps:
            self._training_steps.close()
        for tracker in self.accelerator.trackers:
            tracker.finish()
        self._release()
        self._stop.close()
        if lost := _lost_process(error):
            raise lost from None
        if kind in (None, _Stopped) and dist.is_available() and dist.is_initialized():
            largest(0)  # no rank may leave while another still talks to it
            dist.destroy_process_group()
        return kind is _Stopped

    def _release(self) -> None:
        self._folder.release()
        if self._dry and self.accelerator.is_main_process:
            shutil.rmtree(self.dir, ignore_errors=True)

    # Setting up

    @cached_property
    def scratch(self) -> Path:
        """A folder that all ranks see, for files that this launch alone needs. It goes when the launch ends."""
        (folder := self.dir / _SCRATCH).mkdir(exist_ok=True)
        return folder

    def reseed(self, *purpose: int | str) -> None:
        """Seed the global generators from --seed and `purpose`. `steps` does so for each step and rank."""
        seed = derive_seed(self.cfg.seed, *purpose)
        if self.accelerator.device.type != "cpu":  # it would cost a CPU step half a millisecond
            torch.manual_seed(seed)
        _seed_host(seed)

    def expect(self, subject: str, facts: Mapping[str, Any]) -> None:
        """Describe an input, such as the data, and refuse to resume if it was different before."""
        self._facts[subject] = facts
        if self._resume:
            self._refuse(_changed_facts(subject, self._resume[1]["facts"].get(subject), facts))

    def plan(
        self,
        train_set: Samples,
        *,
        metric: str,
        higher_is_better: bool = True,
        files: int = 0,
        batching: Batching | None = None,
        reuse: Reuse | None = None,
        passes: int = 0,
    ) -> None:
        """Fix the run's length, and the metric that ranks checkpoints. `files` counts all splits.

        With `batching`, batches vary in size: an unreadable sample is left out rather than replaced, and a
        micro-batch that would be empty holds a stand-in whose `index` is -1. Give that no weight.
        `passes` tells --dry_run how often the script goes over `train_set` again between updates.
        """
        self._batching, self._reuse, self._passes = batching, reuse, passes
        self._train_set, self._metric, self._sign = train_set, metric, 1 if higher_is_better else -1
        self._skipped.files = max(files, len(train_set))
        self.steps_per_epoch = (
            batching.steps_per_epoch if batching else steps_per_epoch(len(train_set), self.cfg.batch_size)
        )
        self.total_steps = self._updates.last = self.cfg.max_steps or self.cfg.epochs * self.steps_per_epoch
        if self._resume and self.total_steps < (before := self._resume[1]["total_steps"]):
            self._refuse([f"--epochs and --max_steps gave {before} steps, now only {self.total_steps}"])
        epochs = self.total_steps / self.steps_per_epoch
        size = f"about {len(train_set) / self.steps_per_epoch:.0f}" if batching else self.cfg.batch_size
        say(f"plan: {self.total_steps} updates of {size} samples, {epochs:.3g} epochs")
        if not batching and len(train_set) < self.cfg.batch_size:
            say(f"note: only {len(train_set)} training samples, so each batch of {self.cfg.batch_size} repeats some")

    def restore(self, **objects: Any) -> None:
        """Name what checkpoints hold, and load the latest one into it. Call after `accelerator.prepare`.

        An object is a module, an optimizer, or has a flat `state_dict` of tensors and JSON values.
        None stands for a part that this run does not have. Modules may hold different tensors on
        different ranks, under different names: each is saved once, and loaded wherever it then lives.
        """
        objects["scaler"] = self.accelerator.scaler
        self._state = {name: thing for name, thing in objects.items() if thing is not None}
        if isinstance(model := self._state.get("model"), torch.nn.Module):
            say(summary(model))
        if self._resume:
            path, manifest = self._resume
            if gone := manifest["facts"].keys() - self._facts.keys():
                self._refuse([f"{subject} is missing" for subject in sorted(gone)])
            for name in self._state:
                if name != "scaler" or name in manifest["entries"]:  # precision may change between launches
                    state._apply(self._state, name, checkpoint._read(path, manifest, name))
            self.step = self._saved_step = manifest["step"]
            self._scores, self._window.sums = manifest["scores"], manifest["window"]
            self._skipped.known = set(manifest["skipped"])
            if self._dry and self.step == self.total_steps:
                say(f"dry run: {self.cfg.output_dir} has no updates left to do.")
                raise _Stopped
            results = on_main(self._folder.results)
            exported = on_main((self.dir / "model" / "model.safetensors").exists)
            current = exported and results.get("export_settings", {}) == config._export_settings(self.cfg)
            if results.get("finished") and current and results["step"] == self.step == self.total_steps:
                self.finished = True
                say(f"{self.dir} has finished. To train longer, raise --epochs or --max_steps.")
                self._show(results["final"], "average" if self.cfg.average_best else None)
                return self._push()
            say(f"resuming from step {self.step} of {self.total_steps}")
        self._metrics.rows = on_main(self._open_files)
        if self.cfg.log_with and not self._dry:
            settings = {name: str(value) for name, value in config.to_dict(self.cfg).items()}
            purge = {"tensorboard": {"purge_step": self.step + 1 if self.resumed else 0}}
            self.accelerator.init_trackers("plainloop", settings, init_kwargs=purge)
        self._stop.listen(self.dir / "STOP" if self.accelerator.is_main_process else None)

    def _open_files(self) -> dict[int, dict[str, Any]]:
        if self._folder.results().get("stopped_by") == _STOP_FILE:  # it has been obeyed
            (self.dir / "STOP").unlink(missing_ok=True)
        self._write_results()  # first, because it marks the folder as ours
        write_text(self.dir / "config.yaml", yaml.safe_dump(config.to_dict(self.cfg), sort_keys=False))
        checkpoint._tidy(self.dir / "checkpoints", self.step)
        self._skipped.write({}, fresh=not self.resumed)
        return self._metrics.load(self.step if self.resumed else -1)

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise UsageError(
                f"{self.cfg.output_dir} holds a different run: {'; '.join(changes)}. "
                f"Undo that, or use a new --output_dir (--init_from {self.cfg.output_dir} keeps the weights)."
            )

    # Data

    def steps(self) -> Iterator[list[Batch]]:
        """For each remaining update, this rank's micro-batches, on its device."""
        self._training_steps = self._steps()
        return self._training_steps

    def _steps(self) -> Generator[list[Batch], None, None]:
        cfg, rank, ranks = self.cfg, self.accelerator.process_index, self.accelerator.num_processes
        steps = range(self.step, self.total_steps)
        if self._batching:
            jobs = _formed_jobs(self._batching, cfg.seed, steps, rank, ranks, cfg.grad_accum)
        elif self._reuse:
            jobs = self._reuse._jobs(len(self._train_set), steps)
        else:
            jobs = _training_jobs(len(self._train_set), cfg.batch_size, cfg.seed, steps, rank, ranks, cfg.grad_accum)
        self._progress = _Progress(self.step, self.total_steps)
        with (
            closing(self._progress),
            closing(self._loader(self._train_set, jobs, substitute=not self._batching)) as loader,
        ):
            for step in steps:
                if step == cfg.stop_at and step > steps.start and not self._dry:  # so the same command again goes on
                    self._leave("--stop_at")
                self._window.start_step()
                loads = len(self._reuse._new(step, steps.start)) if self._reuse else cfg.grad_accum
                micro_batches = self._receive([next(loader) for _ in range(loads)])
                self._window.data_arrived()
                self.reseed("step", step, rank)
                yield micro_batches
                if self.step != step + 1:
                    raise RuntimeError("call run.advance() exactly once in each pass of run.steps()")
                if self._dry and self._dry.over:
                    break
        if self._dry:
            self._end_dry_run(self._dry, steps)

    def batches(
        self, samples: Samples, batch_size: int | None = None, purpose: Sequence[int | str] = ()
    ) -> Iterator[Batch]:
        """One pass over `samples`, shared between the ranks, leaving out what cannot be read.

        A rank with nothing to do gets a stand-in whose `index` is -1. `gather_rows` drops those.
        `batch_size` is for each rank; the default is that of a training pass. Passes with the same
        `purpose` augment alike.
        """
        rank, ranks = self.accelerator.process_index, self.accelerator.num_processes
        size = batch_size or math.ceil(self.cfg.batch_size / (ranks * self.cfg.grad_accum))
        if not self._training:
            self._skipped.files += len(samples)
        seed = derive_seed(self.cfg.seed, *purpose) if purpose else self.cfg.seed
        jobs = _single_pass_jobs(len(samples), size, seed, rank, ranks)
        jobs = iter(self._dry.shuffled(jobs)) if self._dry else jobs
        with closing(self._loader(samples, jobs, substitute=False)) as loader:
            count = math.ceil(len(samples) / (size * ranks))
            for loaded in self._dry.shortened(loader, count, samples is self._train_set) if self._dry else loader:
                yield self._receive([loaded])[0]

    def skip(self, reasons: Mapping[str, str], among: int = 0) -> None:
        """List files that the script leaves out beforehand. Call it with the same on all ranks.

        In training, call it after `restore`. Otherwise `among` says how many usable files there are.
        """
        self._skipped.files += 0 if self._training else len(reasons) + among
        if new := {file: why for file, why in reasons.items() if file not in self._skipped.known}:
            self._skipped.add(new)

    def _loader(self, samples: Samples, jobs: Iterator[Any], substitute: bool) -> Generator[Any, None, None]:
        return _load(samples, jobs, substitute, self._workers, pin=self.accelerator.device.type == "cuda")

    def _receive(self, loaded: list[tuple[Batch | None, dict[str, str]]]) -> list[Batch]:
        """The one place where ranks compare notes, so that all of them stop, or fail, together."""
        new = {file: why for _, failed in loaded for file, why in failed.items() if file not in self._skipped.known}
        empty = any(batch is None for batch, _ in loaded)
        reason, any_new, any_empty = largest(self._stop.reason(), bool(new), empty)
        if any_new:
            self._skipped.add({file: why for part in gather_objects(new) for file, why in part.items()})
        if any_empty:
            raise RunError(f"found no readable file to fill a batch. The reasons are in {self.dir / 'skipped.csv'}.")
        if reason:
            self._leave(str(_REASONS[reason]))
        if (device := self.accelerator.device).type == "cpu":
            return [batch for batch, _ in loaded if batch]
        return [send_to_device(batch, device, non_blocking=True, skip_keys="host") for batch, _ in loaded]

    # After each update

    def guard(self, optimizer: torch.optim.Optimizer, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """Make the next `optimizer.step()` do nothing if it would poison the weights. Returns whether it is sound.

        With a fused optimizer, the host does not wait for the answer: it finds out at the next logged row or
        checkpoint, and ends the run if that keeps happening.
        """
        bad = self._updates.verdict = sum_over_ranks(self._zero_or_nan(loss, grad_norm)).isnan()
        _skip_if(optimizer, bad, scaled=self.accelerator.scaler is not None)
        return ~bad

    def should_update(self, loss: Tensor, grad_norm: Tensor) -> bool:
        """In place of `guard`, for a script that has to know at once. It waits for the device."""
        self._updates.read()
        (bad,) = largest(bool(self._zero_or_nan(loss, grad_norm).isnan()))
        self._updates.count(self.step + 1, bool(bad))
        return self.accelerator.scaler is not None or not bad

    def _zero_or_nan(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        # Under fp16, overflowing gradients are routine: the scaler must see them, and skips the step itself.
        total = loss + state.unsharded(grad_norm) if self.accelerator.scaler is None else loss
        return (total.detach() * 0).reshape(())

    def _diverged(self, what: str) -> RunError:
        step = self._saved_step
        kept = "Nothing was saved" if step is None else f"The checkpoint of step {step} is intact"
        return RunError(f"{what}. {kept}. Lower --lr, or prefer bf16 to fp16, and start in a new --output_dir.")

    def advance(
        self, deferred: Callable[[], Mapping[str, float]] = dict, /, *, lr: float, **values: Tensor | float
    ) -> None:
        """Count the update as done. A logged row holds the mean of each of `values` since the last row.

        Tensors are not read until then. Likewise `deferred`, which returns further values, is not called until then.
        """
        samples = len(self._batching(self.step)) if self._batching else self.cfg.batch_size
        self.step += 1
        self._updates.hold(self.step, values, deferred)
        note = None
        self._window.end_step(samples)
        if self._dry:
            self._updates.read()
            row = self._window.take()
            self._dry.note_step(samples / row["samples_per_s"], row["data_wait"], self.step == self.total_steps)
        elif self.due(self.cfg.log_every) or self.due(self.cfg.eval_every):
            self._updates.read()
            row = dict.fromkeys(values, math.nan) | self._window.take() | {"lr": lr}
            self._record(row)
            note = f"loss {row.get('loss', math.nan):.4f}, {row['samples_per_s']:.0f} samples/s"
            if share := self._window.starved():
                advice = _feeding_advice(self._workers)
                say(f"warning: this run waits for data {share:.0%} of the time. {advice}")
        self._progress.update(self.step, note)

    def due(self, every: int) -> bool:
        """True every `every` updates, and after the last."""
        return self.step == self.total_steps or (every > 0 and self.step % every == 0)

    @property
    def needs_evaluation(self) -> bool:
        """True at step 0 and every --eval_every, until reported.

        The last step is left to `finish`, unless it has to compete for a place in the average.
        """
        if self._dry:
            return self._dry.over and self._dry.evaluation is None
        if self.step == 0:
            return not self._scores["initial"]
        reported = self._metric in self._metrics.rows.get(self.step, {})
        wanted = self.step < self.total_steps or bool(self.cfg.average_best)
        return wanted and self.due(self.cfg.eval_every) and not reported

    def report(self, metrics: Mapping[str, float], baselines: Mapping[str, Mapping[str, float]] | None = None) -> None:
        """Record an evaluation. `baselines` are other models' scores, shown beside it from now on."""
        if self._dry:  # its scores come from a part of the data
            return self._dry.note_evaluation()
        self._scores["baselines"] |= {name: _finite_or_null(scores) for name, scores in (baselines or {}).items()}
        self._record(metrics)
        if self.step == 0:
            self._scores["initial"] = _finite_or_null(metrics)
            on_main(self._write_results)
        self._show(metrics)

    def illustrate(self, draw: Callable[[], Figure]) -> None:
        """Add a figure to report.html. Only rank 0 calls `draw`, which must not talk to the other ranks."""

        def add() -> None:
            try:
                self._report.figures.append(draw())
            except Exception as error:  # no picture is worth a run
                say(f"warning: the report lacks a figure: {type(error).__name__}: {first_line(error)}")

        if self._training:
            on_main(add)

    def _record(self, values: Mapping[str, float]) -> None:
        self._metrics.add(self.step, values)
        self.accelerator.log(dict(values), step=self.step)

    def _show(self, metrics: Mapping[str, float], title: str | None = None) -> None:
        columns = {"step 0": self._scores["initial"], title or f"step {self.step}": metrics}
        say(f"\n{format_table(columns | self._scores['baselines'])}\n")

    # Saving and ending

    def checkpoint(self) -> None:
        """Save if it is time to. With --average_best, every scored step is saved."""
        if self._dry:
            return
        if self.due(self.cfg.save_every) or (self.cfg.average_best and self.due(self.cfg.eval_every)):
            self._save()

    def _save(self) -> None:
        self._updates.read()
        # While updates are being skipped, a new checkpoint could only push out a better one.
        if self._saved_step == self.step or (self._updates.non_finite and self.step < self.total_steps):
            return
        _return_freed_memory()
        entries = state._own_share(self._state)
        on_each(lambda: self._refuse_nan(entries))
        records = {
            "total_steps": self.total_steps,
            "processes": self.accelerator.num_processes,
            "settings": config.to_dict(self.cfg),
            "facts": self._facts,
            "scores": self._scores,
            "window": self._window.sums,
            "skipped": sorted(self._skipped.known),
        }
        on_main(self._metrics.sync)
        checkpoint._save(self.dir / "checkpoints", self.step, entries, records)
        self._saved_step = self.step
        on_main(self._after_saving)

    def _refuse_nan(self, entries: Mapping[str, state._Entry]) -> None:
        for key, (tensors, _) in entries.items():
            for name, tensor in tensors.items():
                if tensor.isnan().any():
                    raise self._diverged(f"{key}.{name} is non-finite at step {self.step}")

    def _after_saving(self) -> None:
        self._write_results()
        checkpoint._prune(self.dir / "checkpoints", max(self.cfg.keep, self.cfg.average_best or 0), self._ranking())
        if self._report.due:
            self._write_report()

    def _ranking(self) -> dict[int, float]:
        """Higher is better. Step 0 is left out: only a stopped run has a checkpoint of it."""
        rows = self._metrics.rows.items()
        return {
            step: self._sign * row[self._metric] for step, row in rows if step and row.get(self._metric) is not None
        }

    def best_weights(self, name: str = "model") -> dict[str, Tensor]:
        """After the last step, the weights to export, with every rank's tensors: the last, or --average_best's mean."""
        folder, count = self.dir / "checkpoints", self.cfg.average_best
        _return_freed_memory()
        steps, tensors = checkpoint._average(folder, name, count, self._ranking()) if count else ([], {})
        if count:
            chosen = f"the mean of steps {', '.join(map(str, sorted(steps)))}" if steps else "the last step"
            say(
                f"exporting {chosen}"
                + (f": only {len(steps)} scored checkpoints are kept" if len(steps) < count else "")
            )
        return tensors or checkpoint.read_weights(self.dir, name) or {}

    def load_best(self, name: str = "model") -> None:
        """Put `best_weights` into the live module. Without --average_best it has them already."""
        if self.cfg.average_best:
            state._apply(self._state, name, (self.best_weights(name), {}))

    def _leave(self, reason: str) -> None:
        if not self._training:
            raise RunError(f"stopped by {reason} before the end. Run the same command again.")
        if self._dry:
            raise RunError(f"the dry run was stopped by {reason}.")
        if self.step > 0 or self._scores["initial"]:  # earlier, the script may still be setting its state up
            self._save()
        if self._state:
            on_main(lambda: self._write_results(stopped_by=reason))
            on_main(self._write_report)
        saved = "nothing to save yet" if self._saved_step is None else f"step {self._saved_step} is saved"
        say(f"stopped by {reason}; {saved}. Run the same command again to continue.")
        raise _Stopped

    def _end_dry_run(self, dry: _DryRun, steps: range) -> None:
        cfg, ranks, size = self.cfg, self.accelerator.num_processes, 8
        for _ in self.batches(self._train_set, size):
            pass
        read, bad = min(len(self._train_set), dry.batches_done * size * ranks), len(self._skipped.known)
        data = f"read {read} of {len(self._train_set)} training files; {bad} files of all splits are unusable so far"
        samples = round(len(self._train_set) / self.steps_per_epoch) if self._batching else cfg.batch_size
        layout = f"{'about ' * bool(self._batching)}{samples} samples = {ranks} process{'es' * (ranks > 1)}"
        layout += f" x {cfg.grad_accum} accumulated x {samples / (ranks * cfg.grad_accum):.4g}"
        began, self._updates.non_finite = time.monotonic(), 0
        self._save()
        saved, duration = self.dir / "checkpoints" / f"step-{self.step}", time.monotonic() - began
        dry.summarise(f"{layout}; {self._workers} loader workers each", data, steps, self._passes, saved, duration)
        raise _Stopped

    def finish(self, metrics: Mapping[str, float]) -> None:
        """Mark the run as finished, with the scores of its export. Then upload that, if asked to."""
        if not self.cfg.average_best:  # a row describes its own step's weights, and ranks them
            self._record(metrics)
        self.finished, final = True, _finite_or_null(metrics)
        on_main(lambda: self._write_report(self._results(final)))  # first: a finished run is not touched again
        on_main(lambda: self._write_results(final))
        self._show(metrics, "average" if self.cfg.average_best else None)
        if self._skipped.known:
            say(f"{len(self._skipped.known)} unreadable files are listed in {self.dir / 'skipped.csv'}")
        say(f"finished: the model is in {self.dir / 'model'}, and {self._report.path} shows how it went")
        self._push()

    def _push(self) -> None:
        if repo := self.cfg.push_to_hub:
            self._stop.close()  # nothing is left to save, so a signal may end this at once
            on_main(lambda: _upload(self.dir, repo, self.cfg.public))

    def _results(self, final: Mapping[str, float | None] | None = None, **extra: str) -> dict[str, Any]:
        step = self.step if self.finished else self._saved_step or 0  # never more than a resume can find
        position: dict[str, Any] = {"finished": self.finished, "step": step, "total_steps": self.total_steps}
        if settings := config._export_settings(self.cfg):
            position["export_settings"] = settings
        return {**position, **extra, "processes": self.accelerator.num_processes, **self._scores, "final": final or {}}

    def _write_results(self, final: Mapping[str, float | None] | None = None, **extra: str) -> None:
        self._folder.write_results(self._results(final, **extra))

    def _write_report(self, results: Mapping[str, Any] | None = None) -> None:
        rows = list(self._metrics.rows.values())
        self._report.write(results or self._folder.results(), rows, config.to_dict(self.cfg))
