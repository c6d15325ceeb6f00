"""What a run tells its user: the screen, metrics.jsonl, results.json, the trackers and the report."""

from __future__ import annotations

import json
import math
import sys
import textwrap
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, suppress
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor
from tqdm import tqdm

from common.errors import RunError, first_line
from common.files import sync, write_text
from common.hardware import cores_per_rank, loader_workers
from common.logs import format_table, is_main, printing, say
from common.ranks import main_only, on_main
from common.run.feed import STOP_FILE, read_skipped
from common.run.folder import Folder, export_settings
from common.run.report import Figure, Report
from common.run.trackers import start_trackers
from common.run.updates import Updates
from common.run.verdict import START, Evidence, Other, PairedTest, Rows, judge

if TYPE_CHECKING:
    from common.run.run import Run

_IF_WORSE = "Try a lower --lr."
# A model has collapsed if it keeps less than this share of its best lead over chance, which was of so many standard
# errors, in all evaluations over this share of the run.
_LEAD_LEFT, _CLEAR_LEAD, _PATIENCE = 0.2, 4, 0.1


class Journal:
    """Records updates and evaluations. From those it knows when to evaluate, and which checkpoints are best."""

    def __init__(self, run: Run, folder: Folder, updates: Updates) -> None:
        self.run, self.cfg, self.folder, self.updates = run, run.cfg, folder, updates
        self.scores: dict[str, Any] = {"initial": {}, "baselines": {}}
        self.evidence: dict[str, Evidence] = {}  # by metric, for the evaluation that is under way
        self.caveats: dict[str, str] = {}  # by metric, what it cannot show
        self.kept: dict[str, Tensor] = {}  # the rows of step 0 and of the baselines, which checkpoints hold
        self._metrics = Metrics(folder.path / "metrics.jsonl")
        self._report = Report(folder.path, run.cfg)
        self.tables = self._report.tables
        self.forecast = Forecast(run)
        self._metric = ""  # the one that the run is judged by
        self._ranked_by = ""  # that, or a steadier form of it
        self._sign = 1
        self._trusted = True  # whether that metric may choose the export
        self.ended_early: dict[str, Any] = {}  # the `step` and the `reason`, once training is given up
        self._if_worse = _IF_WORSE
        self._opened = False
        self.on_screen: Collection[str] | None = None  # the scores to print, if not all

    # Starting

    def rank_by(self, metric: str, higher_is_better: bool, trusted: bool, steadier: str | None) -> None:
        self._metric, self._ranked_by, self._trusted = metric, steadier or metric, trusted
        self._sign = 1 if higher_is_better else -1

    def advise(self, config: str | None, if_worse: str) -> None:
        self.forecast.config = config
        self._if_worse = f"{if_worse} {_IF_WORSE}".strip()

    def records(self) -> dict[str, Any]:
        return {"scores": self.scores}

    def restore(self, records: Mapping[str, Any]) -> None:
        self.scores = records["scores"]

    def open(self) -> None:
        run, folder = self.run, self.folder
        if run.resumed:
            say(f"resuming from step {run.step} of {run.total_steps}")
        if folder.results.get("stopped_by") == STOP_FILE:  # it has been obeyed
            on_main(lambda: (folder.path / "STOP").unlink(missing_ok=True))
        folder.write_results(self._results())  # before any other file, because it marks the folder as ours
        self._metrics.load(run.step if run.resumed else -1)
        if not self.cfg.dry_run:
            start_trackers(run, folder.path)
        self._opened = True

    def close(self) -> None:
        for tracker in self.run.accelerator.trackers:
            tracker.finish()

    # Updates

    def progress_bar(self) -> closing[Progress]:
        self.progress = Progress(self.run.step, self.run.total_steps)
        return closing(self.progress)

    def note_update(self, names: Sequence[str], lr: float, samples: int) -> None:
        """`names` are the values that the script logs. They are null in a row whose updates were all skipped."""
        run, window = self.run, self.updates.window
        note = None
        if run.due(self.cfg.log_every) or run.due(self.cfg.eval_every):
            self.updates.read()
            row = dict.fromkeys(names, math.nan) | window.take() | {"lr": lr}
            self._log(row)
            note = f"loss {row.get('loss', math.nan):.4f}, {row['samples_per_s']:.0f} samples/s"
            if share := window.starved():
                say(f"warning: this run waits for data {share:.0%} of the time. {_feeding_advice(run)}")
        self.progress.update(run.step, note)
        self.forecast.note_update()

    def _log(self, values: Mapping[str, float]) -> None:
        self._metrics.add(self.run.step, values)
        self.run.accelerator.log(dict(values), step=self.run.step)

    # Evaluations

    def needs_evaluation(self) -> bool:
        run = self.run
        if run.step == 0:
            return run.total_steps > 0 and not (self.scores["initial"] and 0 in self._metrics.rows)
        if self.ended_early or (self.updates.non_finite and run.step < run.total_steps):
            return False
        if run.step == run.total_steps and self.cfg.export != "best" and not self.cfg.average_best:
            return False  # it competes with no other, and `finish` scores it
        return run.due(self.cfg.eval_every) and self._metric not in self._metrics.rows.get(run.step, {})

    def keep(self, model: str, metric: str, evidence: Evidence) -> None:
        self.kept[f"{model}/{metric}/keys"], self.kept[f"{model}/{metric}/values"] = evidence.kept()

    def _kept(self, model: str, metric: str) -> Rows | None:
        keys = self.kept.get(f"{model}/{metric}/keys")
        return None if keys is None else Rows(keys, self.kept[f"{model}/{metric}/values"])

    def note_evaluation(self, metrics: Mapping[str, float], baselines: Mapping[str, Mapping[str, float]]) -> None:
        title = f"step {self.run.step}"
        self._log(metrics)
        if self._split == "test":
            start = self._metrics.rows.get(0, {})
            columns = {"step 0": {name: start.get(name) for name in metrics}, title: metrics}
            say(f"\n{self._table(columns, 'validation')}\n")
        else:
            self._note_judged(metrics, baselines)
            self._show_scores(title, metrics)
        if self.cfg.stop_early and self.cfg.export == "best" and on_main(self._has_collapsed):
            self.end_early(f"{self._metric} has fallen to about chance, and has not recovered")
        self.evidence.clear()

    def show_again(self, step: int, metrics: Mapping[str, float]) -> float | None:
        """An earlier step's scores on validation data that has changed. Returns its place in the `ranking`."""
        self.evidence.clear()
        say(f"\n{self._table({f'step {step}': metrics}, 'on the new validation data')}\n")
        score = metrics.get(self._ranked_by, math.nan)
        return self._sign * self._trusted * score if math.isfinite(score) else None

    def note_test(self, metrics: Mapping[str, float], baselines: Mapping[str, Mapping[str, float]]) -> None:
        if self.run.step == 0:
            self.scores["split"] = "test"
            self._note_judged(metrics, baselines)
            self._show_scores("step 0", metrics)
        self.evidence.clear()

    @property
    def _split(self) -> str:
        """The one that `scores` and the verdict are of."""
        return self.scores.get("split", "val")

    def _note_judged(self, metrics: Mapping[str, float], baselines: Mapping[str, Mapping[str, float]]) -> None:
        self.scores["baselines"] |= {name: _finite_or_null(scores) for name, scores in baselines.items()}
        if self.run.step == 0:
            for metric, evidence in self.evidence.items():
                self.keep(START, metric, evidence)
            self.scores["initial"] = _finite_or_null(metrics)
            self.folder.write_results(self._results())

    @property
    def comparable_from(self) -> int:
        """The first step that was scored on the validation data as it is now."""
        changes = self.folder.changes.listed
        return max((change["step"] + 1 for change in changes if change["kind"] == "validation data"), default=0)

    def ranking(self) -> dict[int, float]:
        """The scored steps. Higher is better, and by a metric that cannot be trusted to choose, all are equal."""
        name = self._ranked_by
        scores = {step: row[name] for step, row in self._metrics.rows.items() if row.get(name) is not None}
        if self.cfg.export != "best":
            return {step: self._sign * score for step, score in scores.items()}
        weight, first = self._sign if self._trusted else 0, self.comparable_from
        return {step: weight * score for step, score in scores.items() if step >= first}

    def can_choose(self) -> bool:
        """A last step that the script has not scored cannot be said to be worse than another."""
        return bool(self.ended_early) or self._metric in self._metrics.rows.get(self.run.step, {})

    def _has_collapsed(self) -> bool:
        run, ranking, evidence = self.run, self.ranking(), self.evidence.get(self._metric)
        chance = evidence.chance_score if evidence else None
        if not evidence or chance is None or not self._trusted or run.step == run.total_steps or not ranking:
            return False
        leads = {step: score - self._sign * chance for step, score in ranking.items()}
        best = max(leads.values())
        last_sound = max((step for step, lead in leads.items() if lead >= _LEAD_LEFT * best), default=run.step)
        since = [step for step in leads if step > last_sound]
        if len(since) < 2 or since[-1] - since[0] < _PATIENCE * run.total_steps:
            return False
        return best > _CLEAR_LEAD * (evidence.standard_error() or math.inf)

    def end_early(self, reason: str) -> None:
        if not self.ended_early:
            self.ended_early = {"step": self.run.step, "reason": reason}
            say(f"training ends at step {self.run.step} of {self.run.total_steps}: {reason}")

    @main_only
    def illustrate(self, draw: Callable[[], Figure]) -> None:
        try:
            self._report.figures.append(draw())
        except Exception as error:  # no figure is worth a run
            say(f"warning: the report lacks a figure: {type(error).__name__}: {first_line(error)}")

    def note_scores(self, metrics: Mapping[str, float]) -> None:
        """Of --eval_only. They are printed last, whatever becomes of the report."""
        if self.tables:
            try:
                self.folder.confirm_lock()
                page = on_main(lambda: self._report.write_evaluation(_finite_or_null(metrics)))
                say(f"{page} shows where it fails, and {' and '.join(self.tables)} lie beside that")
            except (OSError, RunError) as error:
                say(f"note: no report is written: {first_line(error)}")
        say(json.dumps(metrics))

    # Saves, stops and the end

    @main_only
    def forget_export(self) -> None:
        self._report.forget_export()

    def needs_checkpoint(self) -> bool:
        """With --average_best, every scored step is saved."""
        scored = bool(self.cfg.average_best) and self.run.due(self.cfg.eval_every)
        return scored or self.run.due(self.cfg.save_every)

    def prepare_save(self) -> Callable[[], None]:
        """Returns what to do once this step's checkpoint is complete. The run will have moved on by then."""
        self._metrics.sync()  # no checkpoint may reach the disk before the rows that lead up to it
        results = deepcopy(self._results()) | {"step": self.run.step}
        rows = self._metrics.copy() if is_main() and self._report.due else None

        def note_save() -> None:
            self.folder.write_results(results)
            on_main(lambda: None if rows is None else self._write_report(results, rows))

        return note_save

    def note_stop(self, reason: str) -> None:
        if self._opened:
            self.folder.write_results(self._results(stopped_by=reason))
            on_main(lambda: self._write_report(self.folder.results, self._metrics.copy()))
        step = self.folder.saved_step
        saved = "nothing to save yet" if step is None else f"step {step} is saved"
        say(f"stopped by {reason}; {saved}. Run the same command again to continue.")

    def finish(self, metrics: Mapping[str, float], skipped: int) -> None:
        folder = self.folder
        folder.replace_export()
        # A row describes its own step's weights on the validation data, and ranks them.
        tested = self._split == "test" or getattr(folder.changes.data, "test", None)
        if self.run.exported_steps == [self.run.step] and not tested:
            self._log(metrics)
        final = _finite_or_null(metrics)
        results = self._results() | {"final": final, "verdict": self._verdict(final)}
        # The report comes first, because a finished run is not touched again.
        on_main(lambda: self._write_report(results, self._metrics.copy()))
        folder.write_results(results)

        self._show_final_scores(metrics)
        if skipped:
            say(f"{skipped} unreadable files are listed in {folder.path / 'skipped.csv'}")
        say(f"finished: the model is in {folder.path / 'model'}, and {self._report.path} shows how it went")
        self._show_verdict()

    def show_finished(self) -> None:
        """For a run that an earlier launch has finished."""
        say(f"{self.folder.path} has finished. To train longer, raise --epochs or --max_steps.")
        self._show_final_scores(self.folder.results["final"])
        self._show_verdict()

    # results.json and the report

    def _results(self, **extra: str) -> dict[str, Any]:
        run = self.run
        complete = run.finished and not self.ended_early
        step = run.step if complete else self.folder.saved_step or 0  # never more than a resume can find
        position: dict[str, Any] = {"finished": run.finished, "step": step, "total_steps": run.total_steps}
        if run.finished:
            position["exported_step"] = run.exported_step
            if len(run.exported_steps) > 1:
                position["averaged_steps"] = run.exported_steps
            if self.ended_early:
                position["ended_early"] = self.ended_early
        if settings := export_settings(self.cfg):
            position["export_settings"] = settings
        position["writes"] = self.folder.names
        if self.folder.changes.listed:
            position["changes"] = self.folder.changes.listed
        return {**position, **extra, "processes": run.accelerator.num_processes, **self.scores, "final": {}}

    @main_only
    def _verdict(self, final: Mapping[str, float | None]) -> dict[str, Any] | None:
        """By the metric that ranks checkpoints, unless the script has given evidence only for another."""
        noted, initial = [*(self.evidence or self.caveats)], self.scores["initial"]
        metric = noted[0] if noted and self._metric not in noted else self._metric
        at_start = metric if metric in initial else self._metric
        if metric not in final or initial.get(at_start) is None:
            return None
        evidence = self.evidence.get(metric)
        changed = {change["kind"] for change in self.folder.changes.listed} & {"validation data", "test data"}

        def other(model: str, name: str, score: float) -> Other:
            only_positions = evidence is None or evidence.names is None
            return Other(score, None if changed and only_positions else self._kept(model, name), not changed)

        others = {START: other(START, at_start, initial[at_start])}
        for model, scores in self.scores["baselines"].items():
            if scores.get(metric) is not None:
                others[model] = other(model, metric, scores[metric])
        chose = self._trusted if self.cfg.export == "best" else bool(self.cfg.average_best)
        on_the_same_samples = self._split == "val" and at_start == self._metric
        choices = max(1, len(self.ranking().keys() - {0})) if chose and on_the_same_samples else 1
        test = PairedTest(evidence, self._sign, choices) if evidence else None
        advice = self._if_worse
        if self.cfg.export != "best":
            advice += " A new run with --export best keeps its best step, also if that is step 0."
        untrained = self.run.exported_step == 0 < self.run.total_steps
        verdict = judge(
            metric, final[metric], test, others, advice, self.caveats.get(metric, ""), self._split, untrained
        )
        if self.ended_early:
            verdict["summary"] += " Training ended at step {step}: {reason}.".format(**self.ended_early)
        if changed:
            verdict["summary"] += f" The {min(changed)} has changed since step 0."
        return verdict

    def _write_report(self, results: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> None:
        self._report.write(results, rows, read_skipped(self.folder.path / "skipped.csv"))

    # The screen

    def _table(self, columns: Mapping[str, Mapping[str, float | None]], corner: str) -> str:
        if shown := self.on_screen:
            columns = {title: {name: x[name] for name in shown if name in x} for title, x in columns.items()}
        return format_table(columns, corner)

    def _show_scores(self, title: str, metrics: Mapping[str, float]) -> None:
        columns = {"step 0": self.scores["initial"], title: metrics}
        say(f"\n{self._table(columns | self.scores['baselines'], self.scores.get('split', ''))}\n")

    def _show_final_scores(self, metrics: Mapping[str, float]) -> None:
        results = self.folder.results
        step = results.get("exported_step", self.run.step)
        title = f"step {step}" if step or not self.scores["initial"] else "export"
        self._show_scores("average" if "averaged_steps" in results else title, metrics)

    def _show_verdict(self) -> None:
        if verdict := self.folder.results.get("verdict"):
            text = f"verdict: {verdict['outcome']}. {verdict['summary']}"
            say("\n" + textwrap.fill(text, 110, break_long_words=False, break_on_hyphens=False))


class Metrics:
    """metrics.jsonl: at most one row per step, in order. Every rank knows the rows; rank 0 writes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.rows: dict[int, dict[str, Any]] = {}

    def load(self, last_step: int) -> None:
        """Drop the rows after `last_step`, which the run is about to repeat, and any torn line."""
        self.rows = on_main(lambda: self._trim(last_step))

    def add(self, step: int, values: Mapping[str, float]) -> None:
        known = step in self.rows
        self.rows.setdefault(step, {"step": step}).update(_finite_or_null(values))
        if not is_main():
            return
        if known:
            self._rewrite()
        else:
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(self.rows[step]) + "\n")

    def copy(self) -> list[dict[str, Any]]:
        return [dict(row) for row in self.rows.values()]

    @main_only
    def sync(self) -> None:
        sync(self._path)

    def _trim(self, last_step: int) -> dict[int, dict[str, Any]]:
        lines = self._path.read_bytes().splitlines() if self._path.exists() else []
        for line in lines:
            with suppress(ValueError, KeyError, TypeError):
                row = json.loads(line)
                if row["step"] <= last_step:
                    self.rows[row["step"]] = row
        self._rewrite()
        return self.rows

    def _rewrite(self) -> None:
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in self.rows.values()))


def _finite_or_null(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


# How fast the run goes


class Progress:
    """A live bar on a terminal; in a log file, one line of it per logged step."""

    def __init__(self, start: int, total: int) -> None:
        self._start, self._total = start, total
        self._began = time.monotonic()
        # stdout, because `accelerate launch` puts a pipe between stderr and the terminal.
        self._live = is_main() and sys.stdout.isatty()
        self._bar = tqdm(
            initial=start, total=total, unit="step", file=sys.stdout, disable=not self._live, dynamic_ncols=True
        )

    def update(self, step: int, note: str | None) -> None:
        if self._live:
            with printing():
                if note:
                    self._bar.set_postfix_str(note, refresh=False)
                self._bar.update()
        elif note:
            took = time.monotonic() - self._began
            say(tqdm.format_meter(step, self._total, took, ascii=True, unit="step", postfix=note, initial=self._start))

    def close(self) -> None:
        with printing():
            self._bar.close()


class Forecast:
    """Says once in a launch how long the run will take. The first update is not timed: it includes warming up."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._first: tuple[int, float] | None = None  # its step and time
        self._done = False
        self.config: str | None = None  # one that suits the data and the machine
        self._cached: deque[float] = deque(maxlen=100)  # of the latest updates: seconds that a cache will save
        self._filling = 0  # updates until it does

    def note_cached(self, seconds: float, epochs: int) -> None:
        self._cached.append(seconds)
        self._filling = epochs * self._run.steps_per_epoch

    def saving(self, timed: int, left: int) -> float:
        """By how many seconds the last `timed` updates overstate the time of those that are `left`."""
        return sum(list(self._cached)[-timed:]) / timed * max(0, left - self._filling)

    def note_update(self) -> None:
        run = self._run
        if self._done:
            return
        if self._first is None:
            self._first = run.step, time.monotonic()
            return
        updates, seconds = run.step - self._first[0], time.monotonic() - self._first[1]
        enough = 3 if run.accelerator.device.type == "cpu" else 20  # a GPU works behind the host, and its loader ahead
        self._done = updates >= enough or seconds >= 15
        left = run.total_steps - run.step
        if self._done and left:
            duration = _in_words(left * seconds / updates - self.saving(updates, left))
            say(f"expected duration: about {duration} for the remaining {left} updates, plus evaluations")
            if self.config and run.cfg.data and not run.cfg.config_file:
                say(f"note: no --config was given. For this data and machine, start from --config {self.config}")


def _in_words(seconds: float) -> str:
    for unit, size in [("days", 86400), ("hours", 3600), ("minutes", 60)]:
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


def _feeding_advice(run: Run) -> str:
    workers = loader_workers(run.cfg, run.accelerator)
    most = cores_per_rank(physical=False) - 1
    if workers < most:
        return f"Raise --workers from {workers} towards {most}. If that does not help, copy the data to a local disk."
    return "Give each process more cores and --workers, store smaller files, or copy the data to a local disk."
