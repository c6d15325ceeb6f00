"""What a run tells its user: the screen, metrics.jsonl, results.json, trackers and the report."""

import json
import math
import os
import secrets
import sys
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common.config import to_dict
from common.errors import explained, first_line
from common.files import sync, write_json, write_text
from common.hardware import cores_per_rank, default_workers
from common.logs import format_table, is_main, printing, say
from common.ranks import on_main
from common.run.feed import STOP_FILE, read_skipped
from common.run.folder import Folder, export_settings
from common.run.position import Position
from common.run.report import Figure, Report
from common.run.updates import Updates
from common.run.verdict import Evidence, judge

# metrics.jsonl and the progress bar.


class Metrics:
    """metrics.jsonl: at most one row per step, in order. Every rank knows the rows; rank 0 writes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.rows: dict[int, dict[str, Any]] = {}

    def load(self, last_step: int) -> dict[int, dict[str, Any]]:
        """Drop the rows after `last_step`, which the run is about to repeat, and any torn line."""
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            try:
                row = json.loads(line)
                if row["step"] <= last_step:
                    self.rows[row["step"]] = row
            except (ValueError, KeyError, TypeError):
                continue
        self._rewrite()
        return self.rows

    def add(self, step: int, values: Mapping[str, float]) -> None:
        known = step in self.rows
        self.rows.setdefault(step, {"step": step}).update(finite_or_null(values))
        if is_main() and known:
            self._rewrite()
        elif is_main():
            with self._path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(self.rows[step]) + "\n")

    def sync(self) -> None:
        sync(self._path)

    def _rewrite(self) -> None:
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in self.rows.values()))


def finite_or_null(values: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


class Progress:
    """A live bar on a terminal; in a log file, one line of it per logged step."""

    def __init__(self, start: int, total: int) -> None:
        self._start, self._total, self._began = start, total, time.monotonic()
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
            elapsed = time.monotonic() - self._began
            say(
                tqdm.format_meter(
                    step, self._total, elapsed, ascii=True, unit="step", postfix=note, initial=self._start
                )
            )

    def close(self) -> None:
        with printing():
            self._bar.close()


# Telling the user early how long a run will take.


_UPDATES = {"cpu": 3}
_UPDATES_ELSEWHERE = 20  # a GPU works behind the host, and its loader ahead
_LONGEST_WAIT_S = 15


class Forecast:
    """Speaks once in a launch. The first update is not timed, because it includes warming up."""

    def __init__(self, run: Position) -> None:
        self._run = run
        self._first: tuple[int, float] | None = None  # its step and time
        self._done = False
        self.config: str | None = None  # one that suits the data and the machine

    def note_update(self) -> None:
        run = self._run
        if self._done:
            return
        if self._first is None:
            self._first = run.step, time.monotonic()
            return
        updates, elapsed = run.step - self._first[0], time.monotonic() - self._first[1]
        if updates < _UPDATES.get(run.accelerator.device.type, _UPDATES_ELSEWHERE) and elapsed < _LONGEST_WAIT_S:
            return
        self._done, left = True, run.total_steps - run.step
        if left:
            duration = _in_words(left * elapsed / updates)
            say(f"expected duration: about {duration} for the remaining {left} updates, plus evaluations")
        if left and self.config and run.cfg.data and not run.cfg.config_file:
            say(f"note: no --config was given. For this data and machine, start from --config {self.config}")


def _in_words(seconds: float) -> str:
    for unit, size in [("days", 86400), ("hours", 3600), ("minutes", 60)]:
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


# Starting Accelerate's trackers so that all launches of a run show as one, named after its folder.


_PROJECT = "plainloop"
_IDS = ".plainloop.trackers.json"  # by tracker: what it calls this run


def start_trackers(run: Position, folder: Path) -> None:
    def start() -> None:
        with explained(f"cannot start --log_with {' '.join(run.cfg.log_with)}", "Set it up, or drop the flag."):
            _start(run, folder)

    if not run.resumed:  # whatever the folder held before was another run
        on_main(lambda: (folder / _IDS).unlink(missing_ok=True))
    if run.cfg.log_with:
        on_main(start)


def _start(run: Position, folder: Path) -> None:
    accelerator, wanted = run.accelerator, run.cfg.log_with
    name, file = folder.resolve().name, folder / _IDS
    ids = json.loads(file.read_bytes()) if file.is_file() else {}
    options: dict[str, dict[str, Any]] = {"tensorboard": {"purge_step": run.step + 1 if run.resumed else 0}}
    if "wandb" in wanted:
        ids["wandb"] = os.environ.get("WANDB_RUN_ID") or ids.get("wandb") or secrets.token_hex(6)
        options["wandb"] = {"id": ids["wandb"], "name": os.environ.get("WANDB_NAME", name), "resume": "allow"}
    if "trackio" in wanted:
        resume = "allow" if "trackio" in ids else "never"
        ids["trackio"] = ids.get("trackio") or _free_trackio_name(name)
        options["trackio"] = {"name": ids["trackio"], "resume": resume}
    if "mlflow" in wanted:
        options["mlflow"] = {"run_id": _living_mlflow_run(ids.get("mlflow")), "run_name": name}
    accelerator.init_trackers(_PROJECT, init_kwargs=options)
    if "mlflow" in wanted:
        ids["mlflow"] = accelerator.get_tracker("mlflow", unwrap=True).info.run_id
    if ids:
        write_json(file, ids)

    settings = {name: str(value) for name, value in to_dict(run.cfg).items()}
    for tracker in accelerator.trackers:
        tracker.store_init_configuration(_for_mlflow(tracker, settings) if tracker.name == "mlflow" else settings)


def _free_trackio_name(name: str) -> str:
    """trackio resumes by name, and two runs' folders may have the same."""
    from trackio.sqlite_storage import SQLiteStorage

    return f"{name}-{secrets.token_hex(2)}" if name in SQLiteStorage.get_runs(_PROJECT) else name


def _living_mlflow_run(run_id: str | None) -> str | None:
    import mlflow

    if run_id is None:
        return None
    try:
        if mlflow.get_run(run_id).info.lifecycle_stage == "active":
            return run_id
    except mlflow.MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
    say(f"note: MLflow no longer has this run ({run_id}), so it continues there as a new one")
    return None


def _for_mlflow(tracker: Any, settings: dict[str, str]) -> dict[str, str]:
    """MLflow refuses to change a parameter, so what differs from the first launch becomes a tag."""
    import mlflow

    first = tracker.tracker.data.params
    mlflow.set_tags({name: value for name, value in settings.items() if first.get(name, value) != value})
    return {name: value for name, value in settings.items() if name not in first}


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
