"""How soon our distillation settings reach the scores that UNIC's end with, for the same student and teachers."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any
from unittest import mock

import train_distill
from common.config import parse

from .harness import ROOT, Comparison, Setup, Unavailable, apart, interleave, now, train

STEPS, FIRST_SCORED = 150, 100
# Both sides take the models, sizes, batch and learning rate from the laptop config. UNIC's own rate, scaled to a
# batch of 32, is a fiftieth of that one, and would lose for that reason alone.
SHARED = ["--config", ROOT / "configs/distill/cpu.yaml", "--max_steps", STEPS, "--save_every", 0, "--export", "last"]
UNIC = ["--projector", "ladder", "--ladder_width", 768, "--stats_momentum", 1, "--calibration_samples", 0]
UNIC += ["--min_crop", 0.08, "--color_augment", 1, "--reuse", 1, "--eval_every", 0]
OURS = ["--eval_every", 25]
SCORES = ("similarity", "knn_top1")


def distillation(setup: Setup) -> Iterator[Comparison]:
    """Each round is a seed. Evaluation and loading are not counted; calibration is."""
    if not (flowers := setup.real("flowers")):
        raise Unavailable("it needs labelled photos: give --data a folder that holds `flowers`")

    def side(flags: Sequence[object]) -> Any:
        return lambda seed: apart(_timeline, [*SHARED, *flags, "--data", flowers, "--seed", seed])

    ours, theirs = interleave(setup.rounds or 3, side(OURS), side(UNIC))
    times, notes = [], {}
    for seed, (rows, (*_, goal)) in enumerate(zip(ours, theirs, strict=True)):
        reached = next((row for row in rows if all(row.get(name, -1) >= goal[name] for name in SCORES)), None)
        times.append(reached["seconds"] if reached else math.inf)
        notes[f"seed {seed}"] = (
            f"UNIC {_summary(goal)}; ours {'' if reached else 'only '}{_summary(reached or rows[-1])}"
        )
    baseline = [rows[-1]["seconds"] for rows in theirs]
    yield Comparison("Distillation, time to equal scores", "UNIC's settings", 2.5, times, baseline, notes=notes)


def _summary(row: dict[str, Any]) -> str:
    return ", ".join(f"{name} {row[name]:.3f}" for name in SCORES) + f" at step {row['step']}"


def _timeline(flags: list[object]) -> list[dict[str, Any]]:
    """metrics.jsonl, with the training time up to each row."""
    calibrate, evaluate, spent = train_distill.Targets.calibrate, train_distill.evaluate, [0.0]

    def timed_calibration(*args: Any) -> None:
        began = now()
        calibrate(*args)
        spent[0] = now() - began

    def late_only(cfg: Any, run: Any, *args: Any, **_: Any) -> Any:
        """An evaluation takes as long as twenty steps. Leaving the early ones out can only delay our time."""
        return evaluate(cfg, run, *args) if run.step >= FIRST_SCORED else {"similarity": 0.0}

    with (
        mock.patch.object(train_distill.Targets, "calibrate", timed_calibration),
        mock.patch.object(train_distill, "evaluate", late_only),
    ):
        rows = train("distill", flags)
    batch_size, rows[0]["seconds"] = parse(train_distill.Config, list(map(str, flags))).batch_size, spent[0]
    for before, row in pairwise(rows):
        row["seconds"] = before["seconds"] + (row["step"] - before["step"]) * batch_size / row["samples_per_s"]
    return rows
