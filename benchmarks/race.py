"""How soon a whole run of ours gives a student as good as ten minutes of LightlyTrain does."""

import importlib.util
import math
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
from PIL import Image
from torch import Tensor

from recipes.vision.evaluation import knn_top1
from recipes.vision.export import centre_crop, load_encoder

from ._lightly_train import BATCH, STUDENT_SIZE, TEACHER, TEACHER_SIZE
from .harness import ROOT, Comparison, Setup, Unavailable, now

SECONDS = 600
TRIAL_EPOCHS, RATE_FACTOR = 5, 3
LENGTHS = (25, 50, 100, 150, 200, 300, 400, 600, 900)  # of our runs, in updates


@dataclass(frozen=True)
class Start:
    name: str
    student: str
    pretrained: bool
    config: str  # ours
    rate: float  # where the search for LightlyTrain's begins


SCRATCH = Start("from scratch", "resnet10t", False, "cpu", 2e-3)
PRETRAINED = Start("pretrained", "resnet18.a1_in1k", True, "adapt", 6e-4)


@dataclass(frozen=True)
class Result:
    seconds: float  # of the whole process
    val: float  # kNN accuracy
    test: float


def from_scratch(setup: Setup) -> Iterator[Comparison]:
    yield _race(setup, SCRATCH)


def pretrained(setup: Setup) -> Iterator[Comparison]:
    yield _race(setup, PRETRAINED)


def _race(setup: Setup, start: Start) -> Comparison:
    """Each round is a seed. The validation photos choose LightlyTrain's rate, and the test photos judge the race."""
    if not importlib.util.find_spec("lightly_train"):
        raise Unavailable("lightly-train is not installed: pip install '.[bench]'")
    track = _Track(setup, start)
    trials = best_rate(lambda rate: track.theirs(rate, TRIAL_EPOCHS, seed=0), start.rate)
    rate = max(trials, key=lambda rate: trials[rate].val)
    idle = track.theirs(rate, epochs=0, seed=0).seconds
    epochs = round(TRIAL_EPOCHS * (SECONDS - idle) / (min(trial.seconds for trial in trials.values()) - idle))
    notes = {"its rates": ", ".join(f"{rate:.2g}: {trial.val:.3f}" for rate, trial in sorted(trials.items()))}
    ours, theirs = [], []
    for seed in range(setup.rounds or 1):
        goal = track.theirs(rate, epochs, seed)
        for steps in LENGTHS:
            result = track.ours(steps, seed)
            if result.test >= goal.test:
                break
        ours.append(result.seconds if result.test >= goal.test else math.inf)
        theirs.append(goal.seconds)
        notes[f"seed {seed}"] = (
            f"LightlyTrain {goal.test:.3f} in {epochs} epochs; ours {result.test:.3f} in {steps} updates"
        )
    return Comparison(f"Distillation {start.name}, time to equal kNN", "LightlyTrain", 5, ours, theirs, notes=notes)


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

    def __init__(self, setup: Setup, start: Start) -> None:
        flowers, test = setup.real("flowers"), setup.real("flowers-test")
        if not flowers or not test:
            raise Unavailable("it needs labelled photos: give --data a folder that holds `flowers` and `flowers-test`")
        self._start, self._photos = start, Path(tempfile.mkdtemp(dir=setup.scratch))
        for number, file in enumerate(sorted(flowers.glob("train/*/*.jpg"))):
            shutil.copy(file, self._photos / f"{number}.jpg")
        self._splits = [_read(folder) for folder in (flowers / "train", flowers / "val", test)]

    def ours(self, steps: int, seed: int) -> Result:
        flags = ["--config", f"configs/distill/{self._start.config}.yaml", "--data", self._photos, "--seed", seed]
        flags += ["--student", self._start.student, "--image_size", STUDENT_SIZE, "--batch_size", BATCH]
        flags += ["--teachers", TEACHER, "--teacher_sizes", TEACHER_SIZE]
        if self._start.pretrained:  # the settings of the published race
            flags += ["--relative_steps", "false", "--lr", 1.5e-3]
        flags += ["--export", "last", "--max_steps", steps, "--eval_every", 0, "--save_every", 0]
        with tempfile.TemporaryDirectory() as out:
            seconds = _launch("train_distill.py", *flags, "--output_dir", out)
            return self._score(f"ours, {steps} updates", seconds, load_encoder(Path(out, "model"))[0])

    def theirs(self, rate: float, epochs: int, seed: int) -> Result:
        flags = ["--data", self._photos, "--student", self._start.student, "--seed", seed]
        flags += ["--lr", rate, "--epochs", epochs, *(["--pretrained"] if self._start.pretrained else [])]
        student = timm.create_model(self._start.student, num_classes=0).eval()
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
