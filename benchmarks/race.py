"""How soon a whole run of ours gives a student as good as ten minutes of LightlyTrain does."""

import importlib.util
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import mean

import timm
import torch
from PIL import Image
from torch import Tensor

from recipes.vision.evaluation import knn_top1
from recipes.vision.export import centre_crop, load_encoder

from ._lightly_train import BATCH, STUDENT, STUDENT_SIZE, TEACHER, TEACHER_SIZE
from .harness import ROOT, Comparison, Setup, Unavailable, now

SECONDS = 600
TRIAL_EPOCHS, FIRST_RATE, RATE_FACTOR = 2, 3e-4, 3
OUR_LENGTHS = (0, 100, 300, 600, 1200)  # in updates. With none, a run only fits its projector


@dataclass(frozen=True)
class Result:
    seconds: float  # of the whole process
    val: float  # kNN accuracy
    test: float


def race(setup: Setup) -> Iterator[Comparison]:
    """Each round is a seed. The validation photos choose LightlyTrain's rate and both sides' lengths."""
    if not importlib.util.find_spec("lightly_train"):
        raise Unavailable("lightly-train is not installed: pip install '.[bench]'")
    track, seeds = _Track(setup), range(setup.rounds or 3)
    lightly = cache(track.theirs)  # a trial may be one of its shorter runs
    trials = best_rate(lambda rate: lightly(rate, TRIAL_EPOCHS, 0), FIRST_RATE)
    rate = max(trials, key=lambda rate: trials[rate].val)
    idle = lightly(rate, 0, 0).seconds
    epochs = round(TRIAL_EPOCHS * (SECONDS - idle) / (min(trial.seconds for trial in trials.values()) - idle))
    full = [lightly(rate, epochs, seed) for seed in seeds]
    goal = mean(result.val for result in full)

    steps, ours = shortest(lambda steps: [track.ours(steps, seed) for seed in seeds], OUR_LENGTHS, goal)
    fewer = sorted({max(1, epochs // share) for share in (8, 4, 2)})
    needed, theirs = shortest(lambda epochs: [lightly(rate, epochs, seed) for seed in seeds], fewer, goal)
    if needed is None:
        needed, theirs = epochs, full

    times = [math.inf if steps is None else result.seconds for result in ours]
    for against, length, results in [("its ten minutes", epochs, full), ("its shortest such run", needed, theirs)]:
        notes = {
            "its rates": ", ".join(f"{rate:.2g}: {trial.val:.3f}" for rate, trial in sorted(trials.items())),
            f"LightlyTrain, {length} epochs": _scores(results),
            f"ours, {OUR_LENGTHS[-1] if steps is None else steps} updates": _scores(ours),
        }
        work = "Distillation, time to LightlyTrain's ten-minute kNN"
        yield Comparison(work, against, 10, times, [result.seconds for result in results], notes=notes)


def shortest(
    run: Callable[[int], list[Result]], lengths: Sequence[int], goal: float
) -> tuple[int | None, list[Result]]:
    """The first length whose seeds reach the `goal` on validation, as a mean; or else None. With the last results."""
    for length in lengths:
        results = run(length)
        if mean(result.val for result in results) >= goal:
            return length, results
    return None, results


def _scores(results: Sequence[Result]) -> str:
    return f"val {mean(each.val for each in results):.3f}, test {mean(each.test for each in results):.3f}"


def best_rate(trial: Callable[[float], Result], first: float) -> dict[float, Result]:
    """Trials by rate, until the best has a trial on each side."""
    results = {0: trial(first)}  # by the power of the factor
    while True:
        best = max(results, key=lambda power: results[power].val)
        untried = [power for power in (best - 1, best + 1) if power not in results]
        if not untried:
            return {first * RATE_FACTOR**power: result for power, result in results.items()}
        results[untried[0]] = trial(first * RATE_FACTOR ** untried[0])


class _Track:
    """Runs either side on the same folder without labels, and scores what it exports in the same way."""

    def __init__(self, setup: Setup) -> None:
        flowers, test = setup.real("flowers"), setup.real("flowers-test")
        if not flowers or not test:
            raise Unavailable("it needs labelled photos: give --data a folder that holds `flowers` and `flowers-test`")
        self._photos = Path(tempfile.mkdtemp(dir=setup.scratch))
        for number, file in enumerate(sorted(flowers.glob("train/*/*.jpg"))):
            shutil.copy(file, self._photos / f"{number}.jpg")
        self._splits = [_read(folder) for folder in (flowers / "train", flowers / "val", test)]

    def ours(self, steps: int, seed: int) -> Result:
        flags = ["--data", self._photos, "--seed", seed, "--student", STUDENT, "--batch_size", BATCH]
        flags += ["--teachers", TEACHER, "--teacher_sizes", TEACHER_SIZE, "--export", "last"]
        flags += ["--max_steps", steps] if steps else ["--epochs", 0]
        flags += ["--reuse_buffer", min(1536, 4 * steps + BATCH), "--eval_every", 0, "--save_every", 0]
        with tempfile.TemporaryDirectory() as out:
            seconds = _launch("train_distill.py", *flags, "--output_dir", out)
            return self._score(f"ours, {steps} updates", seconds, load_encoder(Path(out, "model"))[0])

    def theirs(self, rate: float, epochs: int, seed: int) -> Result:
        flags = ["--data", self._photos, "--seed", seed, "--lr", rate, "--epochs", epochs]
        student = timm.create_model(STUDENT.removeprefix("timm/"), num_classes=0).eval()
        with tempfile.TemporaryDirectory() as out:
            seconds = _launch("-m", "benchmarks._lightly_train", *flags, "--out", out)
            student.load_state_dict(torch.load(Path(out, "student.pt")))
        mean, std = (torch.tensor(student.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
        name = f"LightlyTrain, {epochs} epochs at {rate:.2g}"
        return self._score(name, seconds, lambda pixels: student((pixels / 255 - mean) / std))

    @torch.no_grad()
    def _score(self, name: str, seconds: float, encoder: Callable[[Tensor], Tensor]) -> Result:
        train, val, test = [(torch.cat([encoder(x) for x in pixels.split(100)]), y) for pixels, y in self._splits]
        result = Result(seconds, knn_top1(*train, *val), knn_top1(*train, *test))
        print(f"  {name}: {seconds:.0f} s, val {result.val:.3f}, test {result.test:.3f}", flush=True)
        return result


def _read(folder: Path) -> tuple[Tensor, Tensor]:
    files = sorted(folder.glob("*/*.jpg"))
    classes = sorted({file.parent.name for file in files})
    pixels = torch.stack([centre_crop(Image.open(file).convert("RGB"), STUDENT_SIZE) for file in files])
    return pixels, torch.tensor([classes.index(file.parent.name) for file in files])


def _launch(*arguments: object) -> float:
    began = now()
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{done.args} failed:\n{done.stderr[-2000:]}")
    return now() - began
