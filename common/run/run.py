"""`Run` keeps the books of a training loop: where it is, what to save and log, and when to stop.

    with Run(cfg, accelerator) as run:
        run.start(Shuffled(train_set), splits, metric="top1", state={"model": model, "optimizer": optimizer})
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

Only `Run` changes the position. Its parts read it, and each has a file here: `Folder` (the lock, and what to resume),
`Changes` (what a resume must match), `Feed` (batches and stops), `Updates` (losses and non-finite steps), `Journal`
(metrics, results and the report), `Saver` (checkpoints), `Best` (the weights to export) and `Predictions`.
"""

import re
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn, Self

import torch
from accelerate import Accelerator
from torch import Tensor

from common.config import RunConfig, interval
from common.data import Samples, Splits
from common.errors import Diverged, RunError, UsageError, first_line, for_shell, out_of_memory
from common.hardware import describe, return_freed_memory
from common.loader import lost_worker, no_shared_memory, seed_host
from common.logs import say
from common.orders import Batch, Shuffled, derive_seed
from common.ranks import begin_together, end_together, gather_rows, on_main, wait_for_all
from common.run import outputs, parameters, speed
from common.run.best import Best
from common.run.dry_run import DryFeed, DryFolder, DryJournal
from common.run.feed import Feed, Stopped
from common.run.folder import Folder
from common.run.journal import Journal
from common.run.report import Figure
from common.run.saver import Saver
from common.run.updates import Updates
from common.run.verdict import Evidence

# Calls in a wrong order would give a run that cannot be resumed exactly. So a run is always in one of these stages,
# each with what to tell a script that calls something else.
_STAGES = {
    "outside": "it belongs inside `with Run(...) as run`",
    "entered": "call run.start() first, or run.plan() and then run.restore()",
    "planned": "run.plan() must be followed by run.restore()",
    "started": "the run has started, and is between two updates",
    "updating": "the run has started, and is in the middle of an update",
    "guarded": "the update is not counted until run.advance()",
}
_ONCE = "A run starts once: with run.start(), or with run.plan() and then run.restore()."
_IN_THE_LOOP = "It belongs in the loop over run.steps(), with run.advance() once in each pass, after the update."


class Run:
    """One launch on one output folder. Every rank makes the same calls.

    `writes` names further files that the script puts there, so that nobody else's get overwritten.
    `size_flag` is the one to lower when a batch does not fit into memory.
    """

    def __init__(
        self, cfg: RunConfig, accelerator: Accelerator, writes: Sequence[str] = (), size_flag: str = "--batch_size"
    ) -> None:
        self.cfg, self.accelerator, self._size_flag = cfg, accelerator, size_flag
        self.step = 0  # updates done so far
        self.total_steps = self.steps_per_epoch = 0
        self.resumed = self.finished = False

        self._stage = "outside"
        self._folder = DryFolder(cfg, writes) if cfg.dry_run else Folder(cfg, writes)
        self._saver = Saver(self, self._folder)
        self._best = Best(self, self._folder)
        self._updates = Updates(self, self._saver.diverged)
        if cfg.dry_run:
            journal = DryJournal(self, self._folder, self._updates)
            self._journal: Journal = journal
            self._feed: Feed = DryFeed(self, self._folder, journal, self._save)
        else:
            self._journal = Journal(self, self._folder, self._updates)
            self._feed = Feed(self, self._folder, self._stop)
        self.dir = self._folder.path
        self._open_steps: Generator[list[Batch], None, None] | None = None
        self._failure: Diverged | None = None  # raised once the best weights are exported

    def __enter__(self) -> Self:
        self._check_order("with", ["outside"], "Make a new Run for each launch.")
        begin_together()
        outputs.check_upload(self.cfg)
        self._folder.open()
        self._stage = "entered"
        self.resumed = self._folder.resume_point is not None
        self.reseed()
        say(describe(self.accelerator))
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> bool:
        if error is None and self._folder.predicting:  # those that the script has written by itself
            try:
                self.finish_predictions()
            except (OSError, RunError) as failure:
                self.__exit__(type(failure), failure, None)
                raise
        if self._open_steps:
            self._open_steps.close()
        failed_save = self._saver.close(error)
        self._feed.close()
        self._journal.close()
        self._folder.close()
        self._feed.stop_listening()
        self._stage = "outside"
        if error and out_of_memory(error):  # it keeps its type, which a program may catch to try again
            error.add_note(_memory_advice(error, self.cfg, self._size_flag))
        elif clearer := _explained(error) or self._folder.explained(error) or failed_save:
            raise clearer from None
        if kind in (None, Stopped):
            end_together()
        return kind is Stopped

    def _check_order(
        self, call: str, stages: Sequence[str] = ("started", "updating", "guarded"), advice: str = ""
    ) -> None:
        """A RuntimeError, not a UsageError: the script is at fault, and the traceback shows where."""
        if self._stage not in stages:
            raise RuntimeError(f"run.{call} is called out of order: {_STAGES[self._stage]}. {advice}".rstrip())

    # Starting

    def start(
        self,
        order: Shuffled,
        splits: Splits | None = None,
        *,
        metric: str,
        state: Mapping[str, Any],
        higher_is_better: bool = True,
        trusted: bool = True,
        steadier: str | None = None,
        passes: int = 0,
    ) -> None:
        """Fix the run's length and resume it, if there is anything to resume. Call after `accelerator.prepare`.

        `splits` must be the same on a resume. `metric` ranks checkpoints, and `state` names what they hold: modules,
        optimizers, or objects with a flat `state_dict` of tensors and JSON values; None stands for a part that this
        run lacks. `passes` tells --dry_run how often the script goes over the training set again between updates.
        A metric that is not `trusted` to tell the better model, for want of labels, does not choose the export.
        A `steadier` score on the same scale ranks the steps in its place; the verdict still goes by `metric`.
        """
        self._check_order("start", ["entered"], _ONCE)
        ranking: dict[str, Any] = {"higher_is_better": higher_is_better, "trusted": trusted, "steadier": steadier}
        self.plan(order, splits, metric=metric, passes=passes, **ranking)
        self.restore(**state)

    def expect(self, subject: str, facts: Mapping[str, Any]) -> None:
        """Before `start`: describe a further input, such as a teacher, and refuse to resume if it was different."""
        self._check_order("expect", ["entered", "planned"], "It belongs before run.start() or run.restore().")
        self._folder.changes.expect(subject, facts)

    def plan(
        self,
        train_set: Samples | Shuffled,
        splits: Splits | None = None,
        *,
        metric: str,
        higher_is_better: bool = True,
        trusted: bool = True,
        steadier: str | None = None,
        passes: int = 0,
    ) -> None:
        """The first half of `start`, for a script that needs `total_steps` before it can build its model."""
        self._check_order("plan", ["entered", "planned"], _ONCE)
        if self.cfg.action != "train":
            flags = {"score": "--eval_only", "predict": "--predict"}
            raise UsageError(
                f"this script does not offer {flags.get(self.cfg.action, 'that flag without training')}, and would "
                'train instead. Let it call run.start() only if cfg.action is "train".'
            )
        self._stage = "planned"
        wait_for_all()
        order = train_set if isinstance(train_set, Shuffled) else Shuffled(train_set)
        if splits is not None:
            self._folder.changes.expect_data(splits)
        self.steps_per_epoch = self._feed.plan(order, 0 if splits is None else splits.files, passes)
        self.total_steps = self.cfg.max_steps or self.cfg.epochs * self.steps_per_epoch
        self._folder.changes.check_length(self.total_steps)
        self._journal.rank_by(metric, higher_is_better, trusted, steadier)
        self._feed.announce()

    def restore(self, /, **state: Any) -> None:
        """The second half of `start`."""
        self._check_order("restore", ["planned"], _ONCE)
        self._stage = "started"
        parameters.check_state(state, self.cfg, check_start=not self.resumed and self._folder.changes.data is None)
        self._saver.track(state)
        self._best.track(state)
        model = state.get("model")
        if isinstance(model, torch.nn.Module):
            say(parameters.summary(model))
        if self.cfg.gradient_checkpointing:
            speed.recompute_blocks(model, self.cfg.compile)
        if checkpoint := self._folder.resume_point:
            self._folder.changes.refuse_missing_inputs()
            self._saver.restore(checkpoint)
            self.step = checkpoint.manifest["step"]
            for part in (self._journal, self._updates, self._feed):
                part.restore(checkpoint.manifest)
            self._journal.kept = self._saver.evidence_in(checkpoint)
            self.finished = self._folder.has_finished(self.step, self.total_steps)
        if self.finished:
            self._journal.show_finished()
            outputs.upload(self.cfg, self.dir)
        else:
            self._folder.go_ahead(self.step)
            self._journal.open()
            if checkpoint:
                self._best.restore(checkpoint, self._journal.ranking(), self._journal.comparable_from)
            self._folder.prepare(self.step)
            self._feed.open()

    @cached_property
    def scratch(self) -> Path:
        """A folder that all ranks see, for files that this launch alone needs. It goes when the launch ends."""
        return self._folder.make_scratch()

    @property
    def export_dir(self) -> Path:
        """The `model` folder or, from `begin_export` until `finish`, the one that will then take its place."""
        return self._folder.export

    def begin_export(self) -> Path:
        """On all ranks. Returns the new `export_dir`, which is empty."""
        self._folder.begin_export()
        return self.export_dir

    @property
    def predictions_dir(self) -> Path:
        """Where to write for --predict. Its files replace the earlier predictions together, once the run is left."""
        predicting = self._folder.predicting
        return predicting.partial if predicting else self._folder.predictions

    def prediction_path(self, name: str) -> Path:
        """For a further file or folder in `predictions_dir`. One of the user's under that name is refused at once."""
        if predicting := self._folder.predicting:
            on_main(lambda: predicting.refuse_foreign([name]))
        return self.predictions_dir / name

    def finish_predictions(self) -> None:
        """On all ranks: put them into place now."""
        if predicting := self._folder.predicting:
            self._feed.close_skipped()
            wait_for_all()  # every rank has written its files
            on_main(predicting.publish)
            on_main(predicting.close)
            self._folder.predicting = None

    def reseed(self, *purpose: int | str) -> None:
        """Seed the global generators from --seed and `purpose`. `steps` does so for each step and rank."""
        seed = derive_seed(self.cfg.seed, *purpose)
        if self.accelerator.device.type != "cpu":  # it would cost a CPU step half a millisecond
            torch.manual_seed(seed)
        seed_host(seed)

    # Data

    def steps(self) -> Iterator[list[Batch]]:
        """For each remaining update, this rank's micro-batches, on its device."""
        self._check_order("steps")
        if self._best.stale:  # the script scores nothing before its loop
            self._go_on(None)
        self._open_steps = self._steps()
        return self._open_steps

    def _steps(self) -> Generator[list[Batch], None, None]:
        window = self._updates.window
        with self._journal.progress_bar(), closing(self._feed.steps()) as steps:
            window.start_step()
            for micro_batches in steps:
                window.data_arrived()
                self.reseed("step", self.step, self.accelerator.process_index)
                self._stage = "updating"
                yield micro_batches
                if self._stage != "started":
                    raise RuntimeError("call run.advance() exactly once in each pass of run.steps()")
                if self._journal.ended_early:
                    break
                window.start_step()
        self._settle()

    def batches(
        self, samples: Samples, batch_size: int | None = None, purpose: Sequence[int | str] = ()
    ) -> Iterator[Batch]:
        """One pass over `samples`, shared between the ranks, leaving out what cannot be read.

        A rank with nothing to do gets a stand-in whose `index` is -1. `batch_size` is for each rank; the default is
        that of a training pass. Passes with the same `purpose` augment alike.
        """
        return self._feed.batches(samples, batch_size, purpose)

    @torch.no_grad()
    def collect(
        self,
        samples: Samples,
        compute: Callable[[Batch], Mapping[str, Tensor]],
        batch_size: int | None = None,
        purpose: Sequence[int | str] = (),
    ) -> dict[str, Tensor]:
        """What `compute` gives for each of the `batches`, joined: one row for each readable sample, in order.

        The rows are on the CPU of every rank. They include each sample's `index`, and its `label` if it has one.
        """
        parts = []
        for batch in self.batches(samples, batch_size, purpose):
            rows = {name: batch[name] for name in ("index", "label") if name in batch} | dict(compute(batch))
            parts.append({name: x.to("cpu", copy=True) for name, x in rows.items()})
        return gather_rows(parts)

    def skip(self, reasons: Mapping[str, str], among: int = 0) -> None:
        """List files that the script leaves out beforehand. Call it with the same on all ranks.

        In training, call it after `start`. Otherwise `among` says how many usable files there are.
        """
        if self._folder.training:
            self._check_order("skip")
        self._feed.skip(reasons, among)

    # After each update

    def guard(self, optimizer: torch.optim.Optimizer, loss: Tensor, grad_norm: Tensor) -> Tensor:
        """Make the next `optimizer.step()` do nothing if it would poison the weights. Returns whether it is sound.

        With a fused optimizer, the host does not wait for the answer: it finds out at the next logged row or
        checkpoint, and ends the run if that keeps happening.
        """
        self._check_order("guard", ["updating", "guarded"], _IN_THE_LOOP)
        self._stage = "guarded"
        return self._updates.guard(optimizer, loss, grad_norm)

    def should_update(self, loss: Tensor, grad_norm: Tensor) -> bool:
        """In place of `guard`, for a script that has to know at once. It waits for the device."""
        self._check_order("should_update", ["updating", "guarded"], _IN_THE_LOOP)
        self._stage = "guarded"
        with self._keeping_the_best():
            return self._updates.should_update(loss, grad_norm)
        return False

    def advance(
        self, deferred: Callable[[], Mapping[str, float]] = dict, /, *, lr: float, **values: Tensor | float
    ) -> None:
        """Count the update as done. A logged row holds the mean of each of `values` since the last row.

        Tensors are not read until then. Likewise `deferred`, which returns further values, is not called until then.
        """
        self._check_order("advance", ["updating", "guarded"], _IN_THE_LOOP)
        self._stage = "started"
        samples = self._feed.samples_at(self.step)
        self.step += 1
        self._updates.hold(values, deferred, samples)
        with self._keeping_the_best():
            self._journal.note_update(list(values), lr, samples)

    def collapsed(self, reason: str) -> None:
        """On all ranks, for a model that has lost what it knew in a way that the score need not show.

        The loop ends, the best weights are exported, and `finish` raises the error.
        """
        if not self.cfg.stop_early:
            say(f"warning: {reason}")
            return
        with self._keeping_the_best():
            raise Diverged(f"{reason.rstrip('.')}. To go on regardless, add --stop_early false.")

    @contextmanager
    def _keeping_the_best(self) -> Iterator[None]:
        """Put off the error of a broken model until `finish`, if there is a better one to export."""
        try:
            yield
        except Diverged as error:
            if self._best.step is None:
                raise
            self._failure = self._failure or error
            self._journal.end_early(str(error).partition(". ")[0])

    def due(self, every: int | None) -> bool:
        """True every `every` updates, and after the last. None stands for several times in the run."""
        every = interval(every, self.total_steps)
        return self.step == self.total_steps or (every > 0 and self.step % every == 0)

    @property
    def needs_evaluation(self) -> bool:
        """True at step 0, every --eval_every and at the last step, until reported."""
        self._check_order("needs_evaluation")
        return self._best.stale or self._journal.needs_evaluation()

    def report(self, metrics: Mapping[str, float], baselines: Mapping[str, Mapping[str, float]] | None = None) -> None:
        """Record an evaluation on the validation data. `baselines` are other models' scores, shown beside it."""
        self._check_order("report")
        if self._best.stale:
            self._go_on(self._journal.show_again(self._best.step or 0, metrics))
            return
        self._journal.note_evaluation(metrics, baselines or {})
        if not self._journal.ended_early:
            self._best.consider(self._journal.ranking())

    def _go_on(self, score: float | None) -> None:
        """From the best step's state, which has this score on changed validation data, back to the checkpoint's."""
        self._best.rescored(score)
        if self._folder.resume_point:
            self._saver.restore(self._folder.resume_point)

    def report_test(
        self, metrics: Mapping[str, float], baselines: Mapping[str, Mapping[str, float]] | None = None
    ) -> None:
        """At step 0, before `report`: the scores on a test split, which choose nothing. `finish` needs that split's."""
        self._check_order("report_test")
        self._journal.note_test(metrics, baselines or {})

    def note_evidence(
        self,
        metric: str,
        rows: Tensor,
        score: Callable[[Tensor], float] | None = None,
        chance: Tensor | float | None = None,
        *,
        names: Sequence[str] | None = None,
        groups: Sequence[str] | None = None,
        counts: bool = False,
        baseline: str | None = None,
    ) -> None:
        """For the verdict: `metric` is `score(rows)`, by default their mean, where each row is a validation sample.

        Call it at step 0 and for the export. Their rows are paired by `names`, or else by position. Rows with the same
        of `groups` count as one piece of evidence. `chance` is the rows, or else the score, of a model that guesses.
        Say `counts` if `score` uses only the sum of the rows, as an error rate does: that allows a more exact test.
        With `baseline`, the rows are those of that other model in `report`.
        """
        chance = chance.cpu() if isinstance(chance, Tensor) else chance
        evidence = Evidence(rows.detach().cpu(), score, chance, names, groups, counts)
        if baseline:
            self._journal.keep(baseline, metric, evidence)
        else:
            self._journal.evidence[metric] = evidence

    def note_caveat(self, metric: str, caveat: str) -> None:
        """What that score cannot show, for the verdict to say. Without evidence, its outcome is `unknown`."""
        self._journal.caveats[metric] = caveat

    def advise(self, config: str | None = None, if_worse: str = "") -> None:
        """What to suggest to a user who gave no --config, and to one whose model ends worse than it began."""
        self._journal.advise(config, if_worse)

    def note_cached(self, seconds: float, epochs: int) -> None:
        """For the expected duration: a cache will save so many `seconds` of this update, after so many `epochs`."""
        self._journal.forecast.note_cached(seconds, epochs)

    def show_only(self, *scores: str) -> None:
        """On the screen. The files and the report have all."""
        self._journal.on_screen = scores

    def illustrate(self, draw: Callable[[], Figure]) -> None:
        """Add a figure to report.html. Only rank 0 calls `draw`, which must not talk to the other ranks."""
        if self._folder.training or self._journal.tables:
            self._journal.illustrate(draw)

    def tabulate(self, name: str, rows: Sequence[Sequence[object]]) -> None:
        """On all ranks, for the export: the rows of classes.csv or mistakes.csv, which go beside the report.

        --eval_only then writes a report too, with the figures that follow.
        """
        self._journal.tables[name] = rows

    # Saving and ending

    def checkpoint(self) -> None:
        """Save if it is time to. Except at the last step, the writing goes on in the background."""
        self._check_order("checkpoint", ["started", "updating"])
        with self._keeping_the_best():
            self._saver.check()
            if self._journal.needs_checkpoint():
                self._save(wait=self.step == self.total_steps)

    def _save(self, wait: bool = True) -> None:
        if self._journal.ended_early:  # so the same command again goes on from before, and ends the same way
            return
        self._saver.wait()
        self._updates.read()
        # While updates are being skipped, a new checkpoint could only push out a better one.
        if self._folder.saved_step == self.step or (self._updates.non_finite and self.step < self.total_steps):
            return
        records = self._journal.records() | self._updates.records() | self._feed.records() | self._best.records()
        ranking = {
            step: score for step, score in self._journal.ranking().items() if step
        }  # step 0 is not worth keeping
        self._saver.save(records, self._journal.kept, self._best.entries(), ranking, self._journal.prepare_save())
        if wait:
            self._saver.wait()

    def _settle(self) -> None:
        """Once training is over."""
        with self._keeping_the_best():
            self._saver.wait()
        self._journal.forget_export()
        self._best.settle(self._journal.can_choose(), saved=self._folder.saved_step == self.step)

    @property
    def exported_steps(self) -> list[int]:
        """After `load_best` or `best_weights`: the step whose weights are exported, or those of a mean."""
        return self._best.exported or [self.step]

    @property
    def exported_step(self) -> int:
        return self.exported_steps[-1]

    def best_weights(self, name: str = "model") -> dict[str, Tensor]:
        """After the loop, the weights to export, with every rank's tensors. One rank may call this alone."""
        self._saver.wait()
        return_freed_memory()
        return self._best.weights(name, self._journal.ranking())

    def load_best(self, name: str = "model") -> None:
        """After the loop, put the state back to its best step, except for the optimizers. A mean goes into `name`."""
        self._check_order("load_best")
        if not self.total_steps:  # no pass of the loop has saved it
            self._save()
        self._settle()
        self._best.load(name, self._journal.ranking())

    def finish(self, metrics: Mapping[str, float]) -> None:
        """Mark the run as finished, with the scores of its export. Then upload that, if asked to."""
        self._check_order("finish")
        self._saver.wait()
        self.finished = True
        self._journal.finish(metrics, self._feed.skipped_files())
        self._feed.stop_listening()  # nothing is left to save, so a signal may end an upload or a conversion at once
        if self._failure:
            raise Diverged(f"the model of step {self.exported_step} is exported, but {self._failure}")
        if self.cfg.push_to_hub and (self.results.get("verdict") or {}).get("outcome") == "worse":
            again = f"--output_dir {for_shell(self.dir)} --push_to_hub {self.cfg.push_to_hub}"
            raise RunError(
                f"the model is worse than at step 0, so it is not uploaded. To upload it regardless: {again}"
            )
        outputs.upload(self.cfg, self.dir)

    def print_scores(self, metrics: Mapping[str, float]) -> None:
        """For --eval_only: print them as JSON, and make them the `final` of `results`. results.json stays as it is."""
        self._journal.note_scores(metrics)
        self._folder.results = self._folder.results | {"final": dict(metrics)}

    @property
    def results(self) -> dict[str, Any]:
        """What results.json holds, on every rank, also after the `with` block."""
        return self._folder.results

    @property
    def inputs(self) -> Mapping[str, Mapping[str, Any]]:
        """The facts about its data and other inputs that a resume must match, by subject."""
        return self._folder.changes.facts

    @property
    def saved_inputs(self) -> Mapping[str, Mapping[str, Any]]:
        """The same, as the checkpoint that is being resumed has them."""
        return self._folder.changes.saved_facts

    def _stop(self, reason: str) -> NoReturn:
        if self.step > 0 or self._journal.scores["initial"]:  # earlier, the script may still be setting its state up
            self._save()
        self._journal.note_stop(reason)
        raise Stopped


# Errors that are no bugs, although PyTorch reports them like one


def _explained(error: BaseException | None) -> Exception | None:
    """A clearer error in its place, if there is one."""
    if not isinstance(error, RuntimeError):
        return None
    text = str(error)
    if re.match(r"DataLoader worker \(pid.*Bus error", text):
        return no_shared_memory()
    if re.match(r"DataLoader worker \(pid.*(is killed|exited unexpectedly)", text):
        return lost_worker()
    if re.search(r"gloo.*(Connection (closed|reset) by peer|Broken pipe)", text):
        return RunError(
            "another process of this run has died; its own output may say why. The same command resumes the run."
        )
    if re.search(r"InvalidCxxCompiler|Compiler: \S+ is not found|working triton|too old .* triton", text):
        return UsageError(f"this machine cannot compile: {first_line(error).rstrip('.')}. Drop --compile.")
    return None


def _memory_advice(error: BaseException, cfg: RunConfig, size_flag: str) -> str:
    if "in DataLoader worker" in str(error):
        return "Lower --workers, or give the job more memory."
    if cfg.action != "train":
        return f"Lower {size_flag}."
    return (
        f"Raise --grad_accum from {cfg.grad_accum}, which splits each batch, or add --gradient_checkpointing: "
        f"both can resume this run. Otherwise lower {size_flag} in a new --output_dir."
    )
