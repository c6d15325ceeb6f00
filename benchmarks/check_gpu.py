"""python -m benchmarks.check_gpu [RECIPE ...]: each recipe at a realistic size under bf16, fp16 and --compile.

Each case trains, exports, and is then resumed from an earlier checkpoint. Nothing is downloaded. Cases start up side
by side, and are timed one at a time.
"""

import argparse
import importlib
import json
import math
import multiprocessing
import os
import shutil
import tempfile
import traceback
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import BrokenBarrierError
from typing import Any

import torch
from joblib import cpu_count

from common.errors import first_line
from common.files import write_json
from common.logs import format_table
from common.run import Run

from . import inputs
from .harness import apart, now

RECIPES, MODES = ("distill", "contrast", "moe", "av", "asr"), ("bf16", "fp16", "compile")
# The loader gets ahead while a case awaits its turn, so the steps from WARM to TIMED only use up its lead.
ROW, WARM, TIMED, SAVED, LAST = 10, 10, 40, 60, 70
RESUME_TOLERANCE = 0.02  # without --deterministic. tests/test_gpu.py checks that a resume with it is exact


def make_flags(recipe: str, scratch: Path) -> list[object]:
    if recipe == "asr":
        from common.speech.generated import sung_words

        sung_words(scratch / "speech", train=2000, val=8)
        model = inputs.untrained_wav2vec2(scratch / "wav2vec2")
        return ["--data", scratch / "speech", "--model", model, "--batch_seconds", 120]
    if recipe == "av":
        film = inputs.write_film(scratch / "videos/0.mp4")
        for number in range(1, 64):
            shutil.copy(film, film.with_stem(str(number)))
        return ["--data", film.parent, "--clusters", 4, "--rounds", 1, "--head_groups", 1, "--bn_warmup", 2]
    photos = ["--data", inputs.cut_photos(scratch / "photos", 600, (400, 300))]
    if recipe == "distill":
        teachers = [inputs.untrained_teacher(scratch / name, name) for name in ("vit_small_patch16_224", "resnet18")]
        return [*photos, "--teachers", *teachers, "--student", "vit_tiny_patch16_224", "--batch_size", 128]
    return [*photos, "--batch_size", 128, *(["--negatives", 256] if recipe == "contrast" else ["--lr", 1e-4])]


class _Turns:
    """Nobody is timed until all have warmed up, and nobody goes on until all have been timed."""

    def __init__(self, manager: Any, cases: int) -> None:
        self._barrier, self._lock, self._held = manager.Barrier(cases), manager.Lock(), False
        self._meetings = 0

    def take(self) -> None:
        self._meet()
        self._held = self._lock.acquire()

    def leave(self) -> None:
        """Also for a case that has failed, at whichever point."""
        if self._held:
            self._lock.release()
            self._held = False
        while self._meetings < 2:
            self._meet()

    def _meet(self) -> None:
        self._meetings += 1
        with suppress(BrokenBarrierError):  # a process died without a word
            self._barrier.wait(900)


def _case(recipe: str, mode: str, flags: Sequence[object], turns: _Turns) -> dict[str, Any]:
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if mode == "compile" else mode
    flags = [*flags, "--max_steps", LAST, "--log_every", ROW, "--save_every", SAVED, "--eval_every", 0]
    try:
        with tempfile.TemporaryDirectory() as out:
            return _check(recipe, [*map(str, flags), "--compile", str(mode == "compile")], Path(out), turns)
    except Exception as error:
        traceback.print_exc()
        return {"error": first_line(error)}
    finally:
        turns.leave()


def _check(recipe: str, flags: list[str], out: Path, turns: _Turns) -> dict[str, Any]:
    from torch._dynamo.utils import counters

    advance, seen, found = Run.advance, {}, {}
    syncs: list[str] = []

    def note_sync(message: Any, _kind: Any, file: str, line: int, *_: Any) -> None:
        if "called a synchronizing" in str(message):
            syncs.append(f"{Path(file).name}:{line}")

    def watched(run: Run, *args: Any, **values: Any) -> None:
        if run.step + 1 == WARM + ROW:  # this one is logged
            torch.cuda.set_sync_debug_mode(0)
        advance(run, *args, **values)
        if run.step == WARM:
            turns.take()
            warnings.filterwarnings("always", "called a synchronizing")
            warnings.showwarning = note_sync  # type: ignore[assignment]
            torch.cuda.set_sync_debug_mode(1)
        if run.step in (TIMED, SAVED):
            seen[run.step] = now(), counters["stats"]["unique_graphs"]
        if run.step == SAVED:
            found["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9
            turns.leave()

    def train() -> dict[int, dict[str, Any]]:
        importlib.import_module(f"train_{recipe}").main([*flags, "--output_dir", str(out)])
        return {row["step"]: row for row in map(json.loads, (out / "metrics.jsonl").read_text().splitlines())}

    Run.advance = watched  # type: ignore[assignment, method-assign]
    rows = train()
    Run.advance = advance  # type: ignore[method-assign]
    shutil.rmtree(out / f"checkpoints/step-{LAST}")
    resumed = train()
    if any(row["loss"] is None for step, row in rows.items() if step):
        return {"error": "the loss is not finite"}
    timed = [row for step, row in rows.items() if TIMED < step <= SAVED]
    seconds, recompiles = (after - before for before, after in zip(seen[TIMED], seen[SAVED], strict=True))
    found |= {
        "samples_per_s": len(timed) / sum(1 / row["samples_per_s"] for row in timed),
        "step_ms": 1000 * seconds / (SAVED - TIMED),
        "data_wait": sum(row["data_wait"] for row in timed) / len(timed),
        "syncs_per_step": len(syncs) / ROW,
        "recompiles": recompiles,
        "resume_error": abs(resumed[LAST]["loss"] / rows[LAST]["loss"] - 1),
    }
    problems = {
        "the resumed run's loss differs": found["resume_error"] > RESUME_TOLERANCE,
        "it keeps recompiling": recompiles > 1,
    }
    error = {"error": " and ".join(name for name, bad in problems.items() if bad)} if any(problems.values()) else {}
    return found | error | {"syncs_at": sorted(set(syncs))}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check_gpu", description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"default: all of {' '.join(RECIPES)}")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--json", type=Path, default=Path("runs/check-gpu.json"), help="default: %(default)s")
    args = parser.parse_args()
    if unknown := set(args.recipes) - set(RECIPES):
        parser.error(f"there is no recipe {unknown.pop()}. Choose from {' '.join(RECIPES)}")
    if not torch.cuda.is_available():
        parser.error("this check needs a CUDA GPU, and PyTorch sees none")
    card, began, recipes = torch.cuda.get_device_properties(), now(), args.recipes or RECIPES
    together = max(1, min(card.total_memory // (14 << 30), cpu_count() // 3))
    results: dict[str, dict[str, Any]] = {}
    args.json.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Manager() as manager:
        flags = {recipe: make_flags(recipe, Path(scratch)) for recipe in recipes}
        cases = [(recipe, mode) for mode in args.modes for recipe in recipes]
        for group in (cases[first : first + together] for first in range(0, len(cases), together)):
            turns = _Turns(manager, len(group))
            with ThreadPoolExecutor(len(group)) as pool:
                jobs = {f"{r} {mode}": pool.submit(apart, _case, r, mode, flags[r], turns) for r, mode in group}
            for name, job in jobs.items():
                results[name] = {"error": first_line(died)} if (died := job.exception()) else job.result()
                print(f"{name}: {results[name].get('error', 'ok')} ({now() - began:.0f} s)", flush=True)
            write_json(args.json, {"gpu": card.name, "torch": torch.__version__, "results": results})
    columns = ("samples_per_s", "step_ms", "data_wait", "peak_gb", "syncs_per_step", "recompiles", "resume_error")
    print(format_table({column: {name: row.get(column) for name, row in results.items()} for column in columns}))
    print(f"{card.name}, PyTorch {torch.__version__}, {math.ceil(now() - began)} s. Saved {args.json}")
    raise SystemExit(any("error" in row for row in results.values()))


if __name__ == "__main__":
    main()
