"""python -m benchmarks.drill [RECIPE ...]: kill runs at random moments, and check that each ends as an unbroken one.

Each trial starts a small run afresh, sends SIGKILL to all of its processes, and runs the same command again. Its last
checkpoint, its export, results.json and metrics.jsonl must then equal the unbroken run's. Then drill_outputs.py kills
exports and predictions at each file. It uses CPUs only.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import random
import signal
import socket
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from common.errors import exit_on_error

from . import inputs
from .drill_outputs import drill_outputs

RECIPES, STEPS = ("distill", "contrast", "moe", "av", "asr", "finetune"), 12
MARKS = "results.json", "checkpoints/step-*"  # they appear when training starts, and with its first save
SHARED = f"--max_steps {STEPS} --save_every 2 --eval_every 6 --log_every 3 --keep 1 --workers 0"
FLAGS = {
    "distill": "--student test_resnet --image_size 32 --batch_size 8 --reuse 2 --reuse_buffer 16 --drop_path 0.1",
    "contrast": "--backbone test_resnet --small_stem false --image_size 32 --batch_size 8 --negatives 16",
    "moe": "--model_args embed_dim=8 depths=[2,2] num_heads=[1,2] window_size=2 --image_size 16 --batch_size 8 "
    "--experts 4 --average_best 2",
    "av": "--video_model small --audio_model small --width 16 --frames 4 --fps 12 --image_size 16 --audio_seconds 0.3 "
    "--sample_rate 8000 --mel_bands 16 --clusters 3 --heads 2 --rounds 4 --bn_warmup 2 --batch_size 8 "
    "--retrieval_clips 1",
    "asr": "--model scratch --batch_seconds 3 --data_splits 2",
    "finetune": "--task segment --image_size 32 --batch_size 8 --decoder_width 16 --drop_path 0.1 --probe_samples 60",
}
_PRELOADED = ["accelerate", "timm.data", "torch._dynamo", "sklearn.metrics", "av", "evaluate"]
_PRELOADED += ["transformers.models.wav2vec2.modeling_wav2vec2"]


def make_flags(recipe: str, scratch: Path) -> list[str]:
    from recipes.asr.data import sung_words
    from recipes.av.videos import moving_dots

    data, extra = scratch / recipe, list[str]()
    if recipe == "asr":
        sung_words(data, train=24, val=4)
    elif recipe == "av":
        moving_dots(data)
        for video in data.rglob("*.mp4"):
            if int(video.stem) % 160 >= (16 if int(video.stem) < 160 else 8):
                video.unlink()
    else:
        inputs.cut_photos(data, 40, (48, 40))
    if recipe == "distill":
        torch.manual_seed(0)
        extra = [
            "--teachers",
            *(str(inputs.untrained_teacher(scratch / name, name)) for name in ("test_vit", "test_resnet")),
        ]
    if recipe == "finetune":
        torch.manual_seed(0)
        extra = ["--model", str(inputs.untrained_teacher(scratch / "model", "test_resnet"))]
        inputs.add_masks(data)
    return ["--data", str(data), *extra, *FLAGS[recipe].split(), *SHARED.split()]


def _be_a_rank(
    recipe: str, flags: list[str], environment: dict[str, str], log: Path, prepare: Callable[[], None] | None = None
) -> None:
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.environ.update(environment)
    torch.set_num_threads(1)
    tqdm.set_lock(threading.RLock())  # its own would be left behind by every kill
    script = importlib.import_module(f"train_{recipe}")
    if prepare:
        prepare()
    with exit_on_error():
        script.main(flags)


def _context() -> Any:
    context = multiprocessing.get_context("forkserver")  # its children have the libraries imported already
    context.set_forkserver_preload(_PRELOADED)
    return context


def launch_one(recipe: str, flags: Sequence[str], out: Path, prepare: Callable[[], None] | None) -> str:
    """On one process, which calls `prepare` first."""
    log, environment = out.with_suffix(".log"), {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "1"}
    log.write_bytes(b"")
    arguments = recipe, [*flags, "--output_dir", str(out)], environment, log, prepare
    process = _context().Process(target=_be_a_rank, args=arguments)
    process.start()
    process.join()
    if process.exitcode not in (0, 2, -signal.SIGKILL):
        raise SystemExit(f"train_{recipe}.py failed:\n{log.read_text()}")
    return {0: "done", 2: "refused"}.get(process.exitcode, "killed")


def launch(
    recipe: str, flags: Sequence[str], out: Path, processes: int, kill: tuple[str, float] | None = None
) -> dict[str, float]:
    """Returns the seconds from each of `MARKS` to the end. `kill` is one of those, and the seconds after it."""
    context = _context()
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    group |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    ranks, log = [], out.with_suffix(".log")
    for rank in map(str, range(processes)):
        own = group | {"RANK": rank, "LOCAL_RANK": rank} if processes > 1 else {}
        environment = own | {"OMP_NUM_THREADS": "1", "ACCELERATE_USE_CPU": "1"}
        ranks.append(
            context.Process(target=_be_a_rank, args=(recipe, [*flags, "--output_dir", str(out)], environment, log))
        )
        ranks[-1].start()

    def running() -> bool:
        codes = [rank.exitcode for rank in ranks]
        return None in codes and not any(codes)

    seen, deadline = dict[str, float](), time.monotonic() + 600
    while running() and (now := time.monotonic()) < deadline:
        seen |= {mark: now for mark in MARKS if mark not in seen and any(out.glob(mark))}
        deadline = seen[kill[0]] + kill[1] if kill and kill[0] in seen else deadline
        time.sleep(0.003)
    durations, codes = {mark: time.monotonic() - at for mark, at in seen.items()}, [rank.exitcode for rank in ranks]
    for each in ranks:
        each.kill()
    for each in ranks:
        each.join()
    if any(codes) or (kill is None and None in codes):
        raise SystemExit(f"train_{recipe}.py failed:\n{log.read_text()}")
    return durations


def outcome(out: Path) -> dict[str, Any]:
    files = [
        *out.glob("model/*.safetensors"),
        *out.glob(f"checkpoints/step-{STEPS}/*.safetensors"),
        out / "results.json",
    ]
    rows = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    untimed = [{name: x for name, x in row.items() if name not in ("samples_per_s", "data_wait")} for row in rows]
    return {str(file.relative_to(out)): file.read_bytes() for file in files} | {"metrics.jsonl": untimed}


def phase(out: Path) -> str:
    if json.loads((out / "results.json").read_text())["finished"]:
        return "finished"
    if any(out.glob("checkpoints/.step-*")):
        return "while saving"
    if (out / f"checkpoints/step-{STEPS}").exists():
        return "while exporting"
    return "between saves" if any(out.glob("checkpoints/step-*")) else "before the first save"


def drill(recipe: str, kills: int, seed: int, scratch: Path) -> tuple[int, Counter[str]]:
    """How many runs ended bit-identical, and where their kills landed. Every second one has two processes."""
    flags, rng, identical, phases = make_flags(recipe, scratch), random.Random(f"{seed} {recipe}"), 0, Counter[str]()
    unbroken = {count: scratch / f"{recipe}-whole-{count}" for count in (1, 2)[:kills]}
    durations = {count: launch(recipe, flags, out, count) for count, out in unbroken.items()}
    while (done := phases.total()) < kills:
        processes, out = 1 + done % 2, Path(tempfile.mkdtemp(dir=scratch)) / "run"
        mark = MARKS[done % 5 > 0]  # or warming up, which has nothing to resume, would get half of the kills
        launch(recipe, flags, out, processes, (mark, rng.uniform(0, durations[processes][mark])))
        if (where := phase(out)) == "finished":  # too late to count
            continue
        launch(recipe, flags, out, processes)
        expected, found = outcome(unbroken[processes]), outcome(out)
        if different := [name for name in expected | found if expected.get(name) != found.get(name)]:
            print(f"{recipe}, {processes} processes, killed {where}: {', '.join(different)} differ", flush=True)
        identical += not different
        phases[where] += 1
    return identical, phases


def drill_files(recipe: str, scratch: Path, jobs: Sequence[str] = ()) -> dict[str, tuple[int, list[str]]]:
    """By default, all the jobs that the recipe has."""
    converts = recipe not in ("av", "asr") and importlib.util.find_spec("onnxscript")
    jobs = jobs or ["export", "predict", *(["onnx"] if converts else [])]
    return drill_outputs(recipe, make_flags(recipe, scratch), STEPS, partial(launch_one, recipe), scratch, jobs)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.drill", description=__doc__)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help=f"default: all of {' '.join(RECIPES)}")
    parser.add_argument("--kills", type=int, default=20, help="for each recipe (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)
    args, failed = parser.parse_args(argv), False
    if unknown := set(args.recipes) - set(RECIPES):
        parser.error(f"there is no recipe {unknown.pop()}. Choose from {' '.join(RECIPES)}")
    for recipe in args.recipes or RECIPES:
        with tempfile.TemporaryDirectory() as scratch:
            identical, phases = drill(recipe, args.kills, args.seed, Path(scratch))
        where = ", ".join(f"{count} {name}" for name, count in phases.most_common())
        print(f"{recipe}: {identical} of {args.kills} bit-identical; killed {where}", flush=True)
        failed |= identical < args.kills
        with tempfile.TemporaryDirectory() as scratch:
            for job, (kills, faults) in drill_files(recipe, Path(scratch)).items():
                print(
                    f"{recipe}, {job}: killed at each of {kills} changes; {'; '.join(faults) or 'no fault'}", flush=True
                )
                failed |= bool(faults)
    raise SystemExit(int(failed))


if __name__ == "__main__":
    main()
