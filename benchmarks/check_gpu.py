"""python -m benchmarks.check_gpu [RECIPE ...]: does every recipe work on this GPU, and how fast is it?

First, small runs side by side: each recipe under bf16, fp16, FSDP and --compile, with an export and a resume;
predictions with loader workers; and with two GPUs, the speech models and synchronised batch norm. Then, one at a time,
speed at real sizes. Each result is printed and saved as it comes. Nothing is downloaded.
"""

import argparse
import importlib.util
import json
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import torch
from joblib import cpu_count

from common.errors import first_line
from common.files import write_json

from . import _gpu_cases as cases
from ._gpu_cases import Findings

RECIPES, MODES = (
    ("distill", "contrast", "moe", "av", "asr", "finetune"),
    ("bf16", "fp16", "fsdp", "workers", "ddp", "compile"),
)
NEEDS = {"av": ["av"], "asr": ["av", "evaluate", "jiwer"]}
CORRECTNESS_SHARE = 0.55  # of the time, at most
GOALS: dict[str, dict[str, tuple[float, float]]] = {  # case: {figure: (lowest, highest)}
    "distill speed": {"data_wait": (0, 0.05), "share_of_bf16_rate": (0.45, math.inf)},
    "distill speed, compiled": {"data_wait": (0, 0.05), "share_of_bf16_rate": (0.45, math.inf)},
    "expert layer": {"times_dense": (0, 1.25)},
}


@dataclass
class Case:
    name: str
    work: Callable[[Path], Findings]  # given a folder of its own
    needs: Sequence[str] = ()


class Results:
    def __init__(self, file: Path, device: str) -> None:
        self._file, self._began = file, time.monotonic()
        self._about = {"gpu": device, "torch": torch.__version__}
        self.logs = file.with_suffix(".logs")
        self.logs.mkdir(parents=True, exist_ok=True)
        self.found: dict[str, Findings] = {}
        self._save()

    def add(self, name: str, found: Findings) -> None:
        # A compiled step does the same arithmetic, but cannot be counted.
        work = found.get("tflop_per_step") or self.found.get(name.removesuffix(", compiled"), {}).get("tflop_per_step")
        if work and "step_ms" in found and (rate := self.found.get("bf16 rate", {}).get("tflops")):
            found["share_of_bf16_rate"] = work / (found["step_ms"] / 1000) / rate
        goals = {key: low <= found[key] <= high for key, (low, high) in GOALS.get(name, {}).items() if key in found}
        self.found[name] = found | ({"goals_met": goals} if goals else {})
        self._save()
        verdicts = {key: " (goal met)" if met else " (goal missed)" for key, met in goals.items()}
        shown = {key: f"{value:.3g}" if isinstance(value, float) else value for key, value in found.items()}
        figures = ", ".join(f"{key} {value}{verdicts.get(key, '')}" for key, value in shown.items())
        print(f"{time.monotonic() - self._began:4.0f} s  {name}: {figures or 'ok'}", flush=True)
        if "error" in found:
            print(*self.log(name).read_text(errors="replace").splitlines()[-25:], sep="\n    ", flush=True)

    def log(self, name: str) -> Path:
        return self.logs / f"{name.replace(',', '').replace(' ', '-')}.log"

    def _save(self) -> None:
        write_json(self._file, self._about | {"seconds": round(time.monotonic() - self._began), "results": self.found})


def run_cases(waiting: Sequence[Case], together: int, deadline: float, results: Results) -> None:
    """Each in a process of its own, so that neither a crash nor a hang stops the others."""
    context: Any = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload(["accelerate", "timm", "torch._dynamo", "transformers.modeling_utils"])
    queue, running = list(waiting), dict[str, Any]()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            while queue or running:
                late = time.monotonic() > deadline
                while queue and len(running) < together:
                    case = queue.pop(0)
                    if missing := [name for name in case.needs if not importlib.util.find_spec(name)]:
                        results.add(case.name, {"skipped": f"needs {' and '.join(missing)}: pip install it"})
                    elif late:
                        results.add(case.name, {"skipped": "out of time: raise --minutes, or name fewer recipes"})
                    else:
                        results.log(case.name).write_bytes(b"")
                        arguments = case, Path(scratch, case.name), results.log(case.name), dict(os.environ)
                        running[case.name] = context.Process(target=_work_on, args=arguments)
                        running[case.name].start()
                for name, process in list(running.items()):
                    file = Path(scratch, name, "found.json")
                    if late or not process.is_alive() or file.exists():
                        _end(running.pop(name))
                        died = "not done when the time was up" if late else f"died with status {process.exitcode}"
                        results.add(name, json.loads(file.read_bytes()) if file.exists() else {"error": died})
                time.sleep(0.05)
        finally:
            for process in running.values():
                _end(process)


def _work_on(case: Case, folder: Path, log: Path, environment: dict[str, str]) -> None:
    os.environ.clear()  # the server that forks it has the variables of its own start
    os.environ.update(environment)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    multiprocessing.set_start_method("fork" if sys.platform == "linux" else "spawn", force=True)  # as in a script
    folder.mkdir()
    try:
        found = case.work(folder)
    except cases.Skipped as reason:
        found = {"skipped": str(reason)}
    except Exception as error:
        traceback.print_exc()
        found = {"error": f"{type(error).__name__}: {first_line(error)}"}
    sys.stdout.flush()
    write_json(folder / "found.json", found)


def _end(process: Any) -> None:
    """With its loader workers and compilers."""
    if process.is_alive():
        with suppress(psutil.Error):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
        process.kill()
    process.join()


def correctness_cases(recipes: Sequence[str], modes: Sequence[str]) -> list[Case]:
    found = []
    for mode, recipe in product(modes, recipes):
        work: Any = partial(cases.correctness, recipe, mode)
        if mode == "workers":
            work = partial(cases.with_workers, recipe)
        if mode == "ddp":
            work = {"asr": cases.speech_under_ddp, "av": cases.synchronised_batch_norm}.get(recipe)
        if work:
            found.append(Case(f"{recipe} {mode}", work, NEEDS.get(recipe, ())))
    return found


def speed_cases(recipes: Sequence[str], compiled: bool, toy: bool) -> list[Case]:
    """Those with a goal come first."""
    each = {
        name: Case(f"{name} speed", partial(cases.speed, name, False, toy), NEEDS.get(name, ())) for name in recipes
    }
    first = [Case("bf16 rate", partial(cases.bf16_rate, toy)), each.pop("distill")] if "distill" in each else []
    if "moe" in recipes:
        first.append(Case("expert layer", partial(cases.expert_layer, toy)))
    if "distill" in recipes and compiled:
        first.append(Case("distill speed, compiled", partial(cases.speed, "distill", True, toy)))
    return [*first, *each.values()]


def main(argv: Sequence[str] | None = None) -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.check_gpu", description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"default: all of {' '.join(RECIPES)}")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--json", type=Path, default=Path("runs/check-gpu.json"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=7.5, help="stop after this long; default: %(default)s")
    parser.add_argument("--toy", action="store_true", help="time small models, and accept a CPU: to try the check")
    args = parser.parse_args(argv)
    if unknown := set(args.recipes) - set(RECIPES):
        parser.error(f"there is no recipe {unknown.pop()}. Choose from {' '.join(RECIPES)}")
    on_gpu = torch.cuda.is_available()
    if not on_gpu and not args.toy:
        parser.error(f"this check needs a CUDA GPU, and PyTorch {torch.__version__} sees none. --toy tries it on a CPU")
    together = max(1, cpu_count() * 3 // 4)
    if on_gpu:  # each process takes up to 2 GB of the card
        together = max(1, min(together, torch.cuda.get_device_properties().total_memory >> 31))
    device = torch.cuda.get_device_name() if on_gpu else "a CPU"
    results = Results(args.json, device)
    recipes, seconds = args.recipes or RECIPES, 60 * args.minutes
    checks = correctness_cases(recipes, args.modes)
    with patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        with patch.dict(os.environ, OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="3"):
            run_cases(checks, together, began + CORRECTNESS_SHARE * seconds, results)
        run_cases(speed_cases(recipes, "compile" in args.modes, args.toy), 1, began + seconds, results)
    failed, skipped = ([name for name, found in results.found.items() if key in found] for key in ("error", "skipped"))
    passed = len(results.found) - len(failed) - len(skipped)
    print(f"{passed} ran, {len(failed)} failed, {len(skipped)} skipped on {device}, PyTorch {torch.__version__}.")
    print(f"The results are in {args.json}, and each case's output in {results.logs}")
    raise SystemExit(1 if failed else 0)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that the running cases are ended too
    main()
