"""The drill's second half: kill an export, an ONNX export and a prediction at each file that it renames or removes.

Each replaces an earlier one. After the kill, `model` and the predictions must each be the old, the new or absent.
--predict must give the answers of one of the two models, or one clear line. The same command must then finish the job.
"""

import os
import re
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

Launch = Callable[[Sequence[str], Path, Callable[[], None] | None], str]  # returns "done", "killed" or "refused"
_ANSWERS = ("predictions.csv", "embeddings.npy", "predicted_masks", "subtitles", "segments.csv")
_SETS = {"asr": ["--subtitles", "srt"], "av": ["--segments"]}


def die_at(number: int, once: Path) -> None:
    """In a launch: SIGKILL just before it renames or removes for the `number`th time since `once` has appeared."""

    def hook(event: str, _details: Any) -> None:
        nonlocal number
        if event in ("os.rename", "os.remove", "os.rmdir") and once.exists():
            number -= 1
            if not number:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def _content(folder: Path, names: Sequence[str] | None = None) -> dict[str, bytes]:
    """The visible files. Paths within the run are compared as if it had not been copied."""
    files = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    shown = [name for name in files if "/." not in f"/{name.as_posix()}" and (not names or name.parts[0] in names)]
    return {str(name): files[name].read_bytes().replace(os.fsencode(folder), b"") for name in shown}


def drill_outputs(
    recipe: str, flags: Sequence[str], steps: int, launch: Launch, scratch: Path, jobs: Sequence[str]
) -> dict[str, tuple[int, list[str]]]:
    """For each of the `jobs`, the number of kills and what went wrong. `flags` train for so many `steps`."""
    data = Path(flags[flags.index("--data") + 1])
    media = sorted(path for path in data.rglob("*.*") if path.suffix in (".jpg", ".mp4", ".wav"))
    for name, files in {"first": media[:2], "second": media[2:4]}.items():
        (scratch / name).mkdir()
        for number, file in enumerate(files):
            shutil.copy(file, scratch / name / f"{name}{number}{file.suffix}")
    first, second = (["--predict", str(scratch / name), *_SETS.get(recipe, [])] for name in ("first", "second"))
    train = [*flags, "--export", "last", "--average_best", "none"]
    onnx = ["--onnx"] if "onnx" in jobs else []
    run, before = scratch / "run", scratch / "before"
    launch([*train, "--max_steps", str(steps - 2), *onnx], run, None)
    launch(first, run, None)
    (run / "model/notes.txt").write_text("the user's")
    run.rename(before)

    def fresh() -> Path:
        shutil.rmtree(run, ignore_errors=True)
        return Path(shutil.copytree(before, run))

    def weights() -> dict[str, bytes]:
        return {name: x for name, x in _content(run / "model").items() if name != "notes.txt"}

    def answers() -> dict[str, bytes] | str:
        folder = scratch / "answers"
        shutil.rmtree(folder, ignore_errors=True)
        outcome = launch([*second, "--predict_to", str(folder)], run, None)
        return _content(folder, _ANSWERS) if outcome == "done" else outcome

    def state() -> list[Any]:
        return [weights(), _content(run, _ANSWERS), _content(run / "earlier_predictions")]

    fresh()
    old, old_answers, found = state(), answers(), {}
    commands = {"export": (train, f"checkpoints/step-{steps}"), "onnx": (onnx, "."), "predict": (second, ".")}
    for job in jobs:
        command, mark = commands[job]
        launch(command, fresh(), None)
        new, new_answers, kills, faults = state(), answers(), 0, []
        allowed = old_answers, new_answers, "refused"
        while launch(command, fresh(), partial(die_at, kills + 1, run / mark)) == "killed":
            kills += 1
            model, predictions, _ = state()
            problems = {
                "the export is mixed": model not in (old[0], new[0], {}),
                "the predictions are mixed": "predictions.csv" in predictions and predictions not in (old[1], new[1]),
                "--predict gives other answers": job != "predict" and answers() not in allowed,
                "the same command does not finish": launch(command, run, None) != "done" or state() != new,
                "the user's file is lost": not (run / "model/notes.txt").exists(),
                "hidden files are left": any(re.search("partial|old|ving", path.name) for path in run.rglob(".*")),
            }
            faults += [f"at change {kills}, {problem}" for problem, holds in problems.items() if holds]
        found[job] = kills, faults
    return found
