"""What the GPU check does, case by case. Each function runs in a process of its own, and returns its findings."""

import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from common.checkpoint import read_weights
from common.run import Run
from common.state import unwrap

from . import experts, inputs
from .harness import Setup, now, timed

Findings = dict[str, Any]
SAVED, LAST = 6, 10  # steps of a check for correctness
FSDP = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "2",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
}


class Skipped(Exception):
    """This machine cannot run the case."""


class _Measured(Exception):
    """Ends a timed run, of which neither a checkpoint nor an export is wanted."""


# Inputs


def small_flags(recipe: str, folder: Path) -> list[object]:
    """Small models of the real architectures, which start in seconds."""
    if recipe == "asr":
        from recipes.asr.data import sung_words

        sung_words(folder / "speech", train=24, val=4)
        return ["--data", folder / "speech", "--model", "scratch", "--batch_seconds", 4, "--time_warp", 2]
    if recipe == "av":
        flags: list[object] = ["--data", _films(folder, 12, 1, (64, 48)), "--clusters", 2, "--heads", 2, "--rounds", 3]
        flags += ["--video_model", "small", "--width", 16, "--frames", 4, "--image_size", 32, "--mel_bands", 32]
        return [*flags, "--audio_seconds", 0.3, "--bn_warmup", 2, "--batch_size", 4, "--retrieval_clips", 1]
    flags = ["--data", inputs.cut_photos(folder / "photos", 64, (96, 72)), "--batch_size", 16, "--image_size", 32]
    if recipe == "distill":
        teacher = inputs.untrained_teacher(folder / "teacher", "test_vit")
        return [*flags, "--teachers", teacher, "--student", "test_vit", "--student_args", "depth=2", "patch_size=8"]
    if recipe == "finetune":
        model = inputs.untrained_teacher(folder / "model", "test_vit")
        return [*flags, "--model", model, "--task", "segment", "--data", inputs.add_masks(folder / "photos")]
    if recipe == "contrast":
        return [*flags, "--backbone", "test_resnet", "--small_stem", "false", "--negatives", 24, "--head_width", 64]
    return [*flags, "--experts", 4, "--model_args", "embed_dim=16", "depths=[1,2]", "num_heads=[1,2]", "window_size=4"]


def real_flags(recipe: str, folder: Path) -> list[object]:
    if recipe == "asr":
        from recipes.asr.data import sung_words

        sung_words(folder / "speech", train=1000, val=8)
        return ["--data", folder / "speech", "--model", inputs.untrained_wav2vec2(folder / "wav2vec2")]
    if recipe == "av":
        films = _films(folder, 64, 10, (640, 360))
        paper = ["--video_model", "r2plus1d_18", "--needs_sound", "--scan_seconds", 0]
        return ["--data", films, *paper, "--clusters", 4, "--rounds", 1, "--head_groups", 1, "--bn_warmup", 2]
    flags: list[object] = ["--data", inputs.cut_photos(folder / "photos", 512, (400, 300)), "--batch_size", 128]
    if recipe == "distill":  # as in UNIC: a ViT-B learns from two others
        teachers = [inputs.untrained_teacher(folder / name, "vit_base_patch16_224") for name in "ab"]
        return [*flags, "--teachers", *teachers, "--student", "vit_base_patch16_224", "--calibration_samples", 128]
    if recipe == "finetune":
        return [*flags, "--model", "resnet50", "--pretrained", "false"]
    return [*flags, *(["--negatives", 256] if recipe == "contrast" else ["--lr", 1e-4])]


def _films(folder: Path, count: int, seconds: int, size: tuple[int, int]) -> Path:
    film = inputs.write_film(folder / "videos/0.mp4", seconds, size)
    for number in range(1, count):
        film.with_stem(str(number)).write_bytes(film.read_bytes() + bytes(number))  # or they would be copies
    return film.parent


def _train(recipe: str, flags: Sequence[object], out: Path) -> dict[int, dict[str, Any]]:
    importlib.import_module(f"train_{recipe}").main([*map(str, flags), "--eval_every", "0", "--output_dir", str(out)])
    return {row["step"]: row for row in map(json.loads, (out / "metrics.jsonl").read_bytes().splitlines())}


@contextmanager
def _around_each_step(wrap: Callable[[Run], Any]) -> Iterator[None]:
    steps = Run.steps

    def wrapped(run: Run) -> Generator[Any, None, None]:
        for micro_batches in steps(run):
            with wrap(run):
                yield micro_batches

    with patch.object(Run, "steps", wrapped):
        yield


# Correctness


def correctness(recipe: str, mode: str, folder: Path) -> Findings:
    """It trains in the precision and the layout that were asked for, exports, and resumes bit for bit."""
    precision = "fp16" if mode == "fp16" else "bf16"
    os.environ["ACCELERATE_MIXED_PRECISION"] = precision
    flags = [*small_flags(recipe, folder), "--max_steps", LAST, "--save_every", SAVED, "--log_every", 1]
    flags += ["--workers", 1, "--deterministic", "--compile", mode == "compile"]
    if mode == "fsdp":
        _join_a_group_of_one()
        flags += ["--experts", 1] if recipe == "moe" else []
    out, dtypes, sharded = folder / "run", set(), []
    state: dict[str, Any] = {}
    start = Run.start

    def noting_the_state(run: Run, *args: Any, **options: Any) -> None:
        state.update(options["state"])
        start(run, *args, **options)

    @contextmanager
    def look(run: Run) -> Iterator[None]:
        if not run.accelerator.native_amp or (mode == "fsdp" and not run.accelerator.is_fsdp2):
            raise Skipped(f"Accelerate has no {mode} on {run.accelerator.device.type}")
        model = unwrap(state["model"])
        sharded.append(all(hasattr(parameter, "device_mesh") for parameter in model.parameters()))
        layers = [each for name, each in model.named_modules() if isinstance(each, nn.Linear) and "router" not in name]
        if mode == "compile":  # a hook would break the graph
            layers = []
        hooks = [layer.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype)) for layer in layers]
        yield
        for hook in hooks:
            hook.remove()

    with patch.object(Run, "start", noting_the_state), _around_each_step(look):
        rows = _train(recipe, flags, out)
    whole, earlier = (read_weights(out / f"checkpoints/step-{step}") or {} for step in (LAST, SAVED))
    whole = {name: x.clone() for name, x in whole.items()}
    shutil.rmtree(out / f"checkpoints/step-{LAST}")
    _train(recipe, flags, out)
    resumed, wanted = read_weights(out) or {}, torch.float16 if precision == "fp16" else torch.bfloat16
    problems = {
        "the loss is not finite": any(row["loss"] is None for step, row in rows.items() if step),
        "the weights do not change": all(x.equal(earlier[name]) for name, x in whole.items() if "weight" in name),
        f"layers compute in {sorted(map(str, dtypes))}": mode != "compile" and dtypes != {wanted},
        "the model is not sharded": mode == "fsdp" and not all(sharded),
        "the resumed run ends elsewhere": any(not x.equal(resumed[name]) for name, x in whole.items()),
    }
    found = [problem for problem, holds in problems.items() if holds]
    return {"error": "; ".join(found)} if found else {}


def _join_a_group_of_one() -> None:
    """As `accelerate launch` does with configs/accelerate/fsdp.yaml."""
    os.environ.update(FSDP, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(_free_port()), WORLD_SIZE="1")
    os.environ.update(RANK="0", LOCAL_RANK="0")


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


# What only several processes, or loader workers beside a GPU, can show


def speech_under_ddp(folder: Path) -> Findings:
    """Each kind of CTC model, with and without LoRA. DDP objects in the second step to a tensor without a gradient."""
    flags = [*small_flags("asr", folder), "--max_steps", 3]
    ranks = ["none", 2] if importlib.util.find_spec("peft") else ["none"]
    models = [inputs.untrained_recogniser(folder / kind, kind) for kind in inputs.SPEECH_KINDS]
    _on_two_processes("asr", [[*flags, "--model", model, "--lora", rank] for model in models for rank in ranks], folder)
    return {}


def synchronised_batch_norm(folder: Path) -> Findings:
    """The run checks its export, whose timm encoder has plain batch norm, against the synchronised live one."""
    encoder = inputs.untrained_teacher(folder / "encoder", "test_efficientnet")
    _on_two_processes("av", [[*small_flags("av", folder), "--video_model", encoder, "--max_steps", 3]], folder)
    return {}


def _on_two_processes(recipe: str, jobs: Sequence[Sequence[object]], folder: Path) -> None:
    if torch.cuda.device_count() == 1:
        raise Skipped("needs two GPUs")
    runs = [[*map(str, flags), "--output_dir", str(folder / f"run-{number}")] for number, flags in enumerate(jobs)]
    (folder / "runs.py").write_text(f"import train_{recipe}\nfor flags in {runs!r}:\n    train_{recipe}.main(flags)\n")
    command = [sys.executable, "-m", "torch.distributed.run", "--master_addr", "127.0.0.1", "--master_port"]
    command += [str(_free_port()), "--nproc_per_node", "2", str(folder / "runs.py")]
    path = os.pathsep.join([str(Path(__file__).parent.parent), *sys.path])
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": path})


def with_workers(recipe: str, folder: Path) -> Findings:
    """--eval_only and --predict, whose workers inherit their data set as they do a large one."""
    flags = small_flags(recipe, folder)
    _train(recipe, [*flags, "--max_steps", 1], folder / "run")
    main, data = importlib.import_module(f"train_{recipe}").main, str(flags[1])
    for large in (0, 10**9):
        with patch("common.loader._LARGE_SAMPLES", large):
            for action in (["--eval_only"], ["--predict", data]):
                main(["--output_dir", str(folder / "run"), "--workers", "2", *action])
    return {}


# Speed


def bf16_rate(toy: bool, folder: Path) -> Findings:
    """What the card does on large matrix products, which is less than its data sheet says."""
    side = 128 if toy else 8192
    x = torch.randn(side, side, dtype=torch.bfloat16, device=Setup(None, folder).device)
    product = timed(lambda: x @ x, repeats=50)
    return {"tflops": 2 * side**3 / median(map(product, range(5))) / 1e12}


def expert_layer(toy: bool, folder: Path) -> Findings:
    tokens, width = (512, 16) if toy else (8 * experts.TOKENS, 4 * experts.WIDTH)
    ours, dense, dropped = experts.measure(Setup(None, folder, rounds=5), tokens, width, experts=32)
    ratio = median(a / b for a, b in zip(ours, dense, strict=True))
    return {"times_dense": ratio, "step_ms": 1000 * median(ours), "tokens_dropped": dropped}


def speed(recipe: str, compile: bool, toy: bool, folder: Path) -> Findings:
    """The loader gets ahead during the slow first steps, so those before the timed ones use up its lead."""
    from torch._dynamo.utils import counters
    from torch.utils.flop_counter import FlopCounterMode

    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16"
    row, first, last = (2, 4, 6) if toy else (10, 40, 70)
    flags = [*(small_flags if toy else real_flags)(recipe, folder), "--compile", compile, "--log_every", row]
    found: Findings = {}
    syncs: list[str] = []
    marks = []

    @contextmanager
    def measure(run: Run) -> Iterator[None]:
        if run.step in (first, last):
            marks.append((now(), counters["stats"]["unique_graphs"]))
        if run.step == last:
            raise _Measured
        if run.step == 1 and recipe == "distill" and not compile:
            with FlopCounterMode(display=False) as counter:
                yield
            found["tflop_per_step"] = counter.get_total_flops() / 1e12
        elif run.step == row and run.accelerator.device.type == "cuda":  # one that is not logged
            with _noting_syncs(syncs):
                yield
        else:
            yield

    with suppress(_Measured), _around_each_step(measure):
        _train(recipe, [*flags, "--max_steps", last + 1, "--save_every", 0], folder / "run")
    rows = map(json.loads, (folder / "run/metrics.jsonl").read_bytes().splitlines())
    measured = [each for each in rows if each["step"] > first]
    (began, graphs), (ended, graphs_later) = marks
    return found | {
        "step_ms": 1000 * (ended - began) / (last - first),
        "samples_per_s": 1 / fmean(1 / each["samples_per_s"] for each in measured),
        "data_wait": fmean(each["data_wait"] for each in measured),
        "peak_gb": torch.cuda.max_memory_allocated() / 1e9 if torch.cuda.is_initialized() else 0,
        "recompiles": graphs_later - graphs,
        "waits_at": sorted(syncs),
    }


@contextmanager
def _noting_syncs(places: list[str]) -> Iterator[None]:
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode(1)
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(0)
    places += [f"{Path(each.filename).name}:{each.lineno}" for each in caught if "called a sync" in str(each.message)]
