"""What a run tells its user: the screen, metrics.jsonl, results.json, trackers and the report."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from typing import Any

from .._host import cores_per_rank
from .._screen import is_main
from ..config import to_dict
from ..errors import first_line
from ..hardware import default_workers
from ..logs import format_table, say
from ..ranks import on_main
from ..report._page import Report
from ..report.markup import Figure
from ._folder import Folder, export_settings
from ._forecast import Forecast
from ._metrics import Metrics, Progress, finite_or_null
from ._position import Position
from ._skipped import read_skipped
from ._stopping import STOP_FILE
from ._trackers import start_trackers
from ._updates import Updates
from ._verdict import Evidence, judge

_ADVICE = "Try a lower --lr, or export the best checkpoint with --average_best 1 and a small --eval_every."


class Journal:
    """It also knows what has been scored, and so when to evaluate and which checkpoints are best."""

    def __init__(self, run: Position, folder: Folder, updates: Updates) -> None:
        self._run, self._cfg, self._folder, self._updates = run, run.cfg, folder, updates
        self._metrics = Metrics(folder.path / "metrics.jsonl")
        self._report = Report(folder.path)
        self._metric, self._sign = "", 1
        self._opened = False
        self._forecast, self._advice = Forecast(run), _ADVICE
        self.evidence: dict[str, Evidence] = {}  # by metric, for the evaluation that is under way
        self.scores: dict[str, Any] = {"initial": {}, "baselines": {}}

    def rank_by(self, metric: str, higher_is_better: bool) -> None:
        self._metric, self._sign = metric, 1 if higher_is_better else -1

    def advise(self, config: str | None, if_worse: str) -> None:
        self._forecast.config, self._advice = config, f"{if_worse} {_ADVICE}".strip()

    def records(self) -> dict[str, Any]:
        return {"scores": self.scores}

    def restore(self, records: Mapping[str, Any]) -> None:
        self.scores = records["scores"]

    def open(self) -> None:
        run = self._run
        if run.resumed:
            say(f"resuming from step {run.step} of {run.total_steps}")
        if self._folder.results.get("stopped_by") == STOP_FILE:  # it has been obeyed
            on_main(lambda: (self._folder.path / "STOP").unlink(missing_ok=True))
        self._folder.write_results(self._results())  # before any other file, because it marks the folder as ours
        self._metrics.rows = on_main(lambda: self._metrics.load(run.step if run.resumed else -1))
        self._start_trackers()
        self._opened = True

    def _start_trackers(self) -> None:
        start_trackers(self._run, self._folder.path)

    def close(self) -> None:
        for tracker in self._run.accelerator.trackers:
            tracker.finish()

    # Updates

    def progress_bar(self) -> closing[Progress]:
        self._progress = Progress(self._run.step, self._run.total_steps)
        return closing(self._progress)

    def note_update(self, names: Sequence[str], lr: float, samples: int) -> None:
        """`names` are the values that the script logs. They are null in a row whose updates were all skipped."""
        run, window, note = self._run, self._updates.window, None
        if run.due(self._cfg.log_every) or run.due(self._cfg.eval_every):
            self._updates.read()
            row = dict.fromkeys(names, math.nan) | window.take() | {"lr": lr}
            self._record(row)
            note = f"loss {row.get('loss', math.nan):.4f}, {row['samples_per_s']:.0f} samples/s"
            if share := window.starved():
                say(f"warning: this run waits for data {share:.0%} of the time. {self._feeding_advice()}")
        self._progress.update(run.step, note)
        self._forecast.note_update()

    def _feeding_advice(self) -> str:
        workers = default_workers(self._run.accelerator) if self._cfg.workers is None else self._cfg.workers
        most = cores_per_rank(physical=False) - 1
        if workers < most:
            return (
                f"Raise --workers from {workers} towards {most}. If that does not help, copy the data to a local disk."
            )
        return "Give each process more cores and --workers, store smaller files, or copy the data to a local disk."

    def _record(self, values: Mapping[str, float]) -> None:
        self._metrics.add(self._run.step, values)
        self._run.accelerator.log(dict(values), step=self._run.step)

    # Evaluations

    def needs_evaluation(self) -> bool:
        run = self._run
        if run.step == 0:
            return run.total_steps > 0 and not self.scores["initial"]
        if run.step == run.total_steps and not self._cfg.average_best:  # it competes for no place in an average
            return False
        return run.due(self._cfg.eval_every) and self._metric not in self._metrics.rows.get(run.step, {})

    def note_evaluation(self, metrics: Mapping[str, float], baselines: Mapping[str, Mapping[str, float]]) -> None:
        self.scores["baselines"] |= {name: finite_or_null(scores) for name, scores in baselines.items()}
        self._record(metrics)
        self.evidence.clear()
        if self._run.step == 0:
            self.scores["initial"] = finite_or_null(metrics)
            self._folder.write_results(self._results())
        self._show(metrics, f"step {self._run.step}")

    def ranking(self) -> dict[int, float]:
        """Higher is better. Step 0 is left out: only a stopped run has a checkpoint of it."""
        scores = {step: row.get(self._metric) for step, row in self._metrics.rows.items() if step > 0}
        return {step: self._sign * score for step, score in scores.items() if score is not None}

    def illustrate(self, draw: Callable[[], Figure]) -> None:
        def add() -> None:
            try:
                self._report.figures.append(draw())
            except Exception as error:  # no picture is worth a run
                say(f"warning: the report lacks a figure: {type(error).__name__}: {first_line(error)}")

        if self._folder.training:
            on_main(add)

    def _show(self, metrics: Mapping[str, float], title: str) -> None:
        columns = {"step 0": self.scores["initial"], title: metrics}
        say(f"\n{format_table(columns | self.scores['baselines'])}\n")

    def _show_final(self, metrics: Mapping[str, float]) -> None:
        self._show(metrics, "average" if self._cfg.average_best else f"step {self._run.step}")

    # Saves, stops and the end

    def needs_checkpoint(self) -> bool:
        """With --average_best, every scored step is saved."""
        scored = bool(self._cfg.average_best) and self._run.due(self._cfg.eval_every)
        return scored or self._run.due(self._cfg.save_every)

    def prepare_save(self) -> Callable[[], None]:
        """Returns what to do once this step's checkpoint is complete. The run will have moved on by then."""
        on_main(self._metrics.sync)  # no checkpoint may reach the disk before the rows that lead up to it
        results = deepcopy(self._results()) | {"step": self._run.step}
        rows = self._rows() if is_main() and self._report.due else None

        def note_save() -> None:
            self._folder.write_results(results)
            on_main(lambda: None if rows is None else self._write_report(results, rows))

        return note_save

    def note_stop(self, reason: str) -> None:
        if self._opened:
            self._folder.write_results(self._results(stopped_by=reason))
            on_main(lambda: self._write_report(self._folder.results, self._rows()))
        step = self._folder.saved_step
        saved = "nothing to save yet" if step is None else f"step {step} is saved"
        say(f"stopped by {reason}; {saved}. Run the same command again to continue.")

    def finish(self, metrics: Mapping[str, float], skipped: int) -> None:
        folder = self._folder.path
        on_main(self._folder.drop_onnx)
        if not self._cfg.average_best:  # a row describes its own step's weights, and ranks them
            self._record(metrics)
        final = finite_or_null(metrics)
        results = self._results() | {"final": final, "verdict": on_main(lambda: self._judge(final))}
        on_main(lambda: self._write_report(results, self._rows()))  # first: a finished run is not touched again
        self._folder.write_results(results)
        self._show_final(metrics)
        if skipped:
            say(f"{skipped} unreadable files are listed in {folder / 'skipped.csv'}")
        say(f"finished: the model is in {folder / 'model'}, and {self._report.path} shows how it went")
        self._show_verdict()

    def _judge(self, final: Mapping[str, float | None]) -> dict[str, Any] | None:
        """By the metric that ranks checkpoints, unless the script has given evidence only for another."""
        metric = self._metric if self._metric in self.evidence else next(iter(self.evidence), self._metric)
        if metric not in final:
            return None
        start = self.scores["initial"].get(metric, self.scores["initial"].get(self._metric))
        evidence, baselines = self.evidence.get(metric), self.scores["baselines"]
        verdict = judge(metric, self._sign, start, final[metric], evidence, baselines, self._advice)
        if verdict and any(change["kind"] == "validation data" for change in self._folder.changes.listed):
            verdict["summary"] += " The validation data has changed since step 0."
        return verdict

    def _show_verdict(self) -> None:
        if verdict := self._folder.results.get("verdict"):
            text = f"verdict: {verdict['outcome']}. {verdict['summary']}"
            say("\n" + textwrap.fill(text, 110, break_long_words=False, break_on_hyphens=False))

    def show_finished(self) -> None:
        """For a run that an earlier launch has finished."""
        say(f"{self._folder.path} has finished. To train longer, raise --epochs or --max_steps.")
        self._show_final(self._folder.results["final"])
        self._show_verdict()

    def _results(self, **extra: str) -> dict[str, Any]:
        run = self._run
        step = run.step if run.finished else self._folder.saved_step or 0  # never more than a resume can find
        position: dict[str, Any] = {"finished": run.finished, "step": step, "total_steps": run.total_steps}
        if settings := export_settings(self._cfg):
            position["export_settings"] = settings
        if self._folder.changes.listed:
            position["changes"] = self._folder.changes.listed
        return {**position, **extra, "processes": run.accelerator.num_processes, **self.scores, "final": {}}

    def _rows(self) -> list[dict[str, Any]]:
        return [dict(row) for row in self._metrics.rows.values()]

    def _write_report(self, results: Mapping[str, Any], rows: list[dict[str, Any]]) -> None:
        skipped = read_skipped(self._folder.path / "skipped.csv")
        self._report.write(results, rows, to_dict(self._cfg), skipped)
