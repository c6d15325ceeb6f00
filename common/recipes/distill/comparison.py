"""The student beside its alternatives: its own downloaded self, and its teachers. `cfg` is the script's."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ...data.splits import Splits
from ...errors import UsageError
from ...files import write_json
from ...hardware import describe
from ...logs import format_table, say
from ...ranks import gather_objects, on_main
from ...report._html import table
from ...report.markup import Figure
from ...run import Run
from ...vision.backbone import create_backbone
from ...vision.embed import embed, probe
from ...vision.export import load_encoder

_STUDENT, _DOWNLOAD = "this student", "the download"  # no teacher's short name has a space
_SMALL_DATA = 20_000  # pictures: with fewer, no student from scratch catches up with a pretrained one
_MOST_TIMINGS, _TIMING_SECONDS = 20, 1.0


def advise(cfg: Any, run: Run, splits: Splits) -> None:
    config = "cpu" if run.accelerator.device.type != "cuda" else "unic"
    if len(splits.train) < _SMALL_DATA:
        config = "adapt"
    hint = ""
    if cfg.pretrained and not (cfg.ridge_start and cfg.fixed_batch_norm):
        hint = "A pretrained student needs the gentle start of --config configs/distill/adapt.yaml."
    run.advise(config=f"configs/distill/{config}.yaml", if_worse=hint)


def score_download(cfg: Any, run: Run, splits: Splits) -> dict[str, dict[str, float]]:
    """A baseline for `Run.report`: the student with timm's own weights, if there are labels and it can be had."""
    if not splits.labelled or not _has_pretrained_weights(cfg):
        return {}
    try:
        model, normalize, _ = create_backbone(cfg.student, cfg.image_size, pretrained=True, args=cfg.student_args)
        loaded = True
    except UsageError:
        loaded = False
    if not all(gather_objects(loaded)):
        say(f"note: the pretrained weights of {cfg.student} cannot be loaded, so the run is not compared with them")
        return {}
    encoder = nn.Sequential(normalize, model).eval().to(run.accelerator.device)
    known = embed(run, encoder, cfg.image_size, splits.probe_set(cfg.probe_samples), splits.classes)
    return {_DOWNLOAD: probe(run, known, embed(run, encoder, cfg.image_size, splits.val, splits.classes))}


def _has_pretrained_weights(cfg: Any) -> bool:
    import timm

    if cfg.pretrained:
        return True
    if cfg.student_args:  # they make it another model
        return False
    return "/" in cfg.student or timm.is_model_pretrained(cfg.student.split(".")[0])


def compare_costs(cfg: Any, run: Run, teachers: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
    """After the export: what each model scores and costs, on the screen, in the report and in costs.json."""
    costs = on_main(lambda: _measure_all(cfg, run, teachers))
    scores = run.results["baselines"] | {_STUDENT: metrics}
    columns = {}
    for name, cost in costs.items():
        score = scores.get(name, {}).get("knn_top1")
        columns[name] = {} if score is None else {"knn_top1": score}
        columns[name] |= {"parameters (M)": cost["parameters"] / 1e6, "multiply-adds (G)": cost["multiply_adds"] / 1e9}
        columns[name]["time (ms)"] = cost["milliseconds"]
    where = describe(run.accelerator)
    caption = f"For one picture at each model's own size. Timed in a batch of one, in a run of {where}."
    say(f"\n{caption}\n{format_table(columns)}")
    rows = [[row, *(f"{c[row]:.3f}" if row in c else "" for c in columns.values())] for row in columns[_STUDENT]]
    run.illustrate(lambda: Figure("The student and its alternatives", caption, table(["", *columns], rows, "numbers")))
    on_main(lambda: write_json(run.dir / "costs.json", {"hardware": where, "models": costs}))


def _measure_all(cfg: Any, run: Run, teachers: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    models = {_STUDENT: (load_encoder(run.dir / "model")[0], cfg.image_size)}
    if _DOWNLOAD in run.results["baselines"]:  # its cost does not depend on its weights
        models[_DOWNLOAD] = _without_head(load_encoder(run.dir / "model")[0]), cfg.image_size
    models |= {name: (teacher, teacher.size) for name, teacher in teachers.items()}
    with run.accelerator.autocast():
        return {name: _measure(model, size, run.accelerator.device) for name, (model, size) in models.items()}


def _without_head(encoder: Any) -> nn.Module:
    if encoder[1].num_classes:
        encoder[1].reset_classifier(0)
    return encoder


@torch.no_grad()
def _measure(model: nn.Module, size: int, device: torch.device) -> dict[str, float]:
    pixels = torch.zeros(1, 3, size, size, dtype=torch.uint8, device=device)
    model.to(device).requires_grad_(False)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(pixels)
    return {
        "image_size": size,
        "parameters": sum(p.numel() for p in model.parameters()),
        "multiply_adds": counter.get_total_flops() // 2,
        "milliseconds": 1000 * _median_seconds(model, pixels),
    }


def _median_seconds(model: Callable[[Tensor], Any], pixels: Tensor) -> float:
    times: list[float] = []
    while len(times) < 3 or (len(times) < _MOST_TIMINGS and sum(times) < _TIMING_SECONDS):
        began = time.perf_counter()
        model(pixels)[0].cpu()  # waits for the device
        times.append(time.perf_counter() - began)
    return median(times)
