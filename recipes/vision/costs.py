"""What models cost beside what they score: the table at the end of a run, and costs.json."""

import importlib.util
import io
import json
import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

from common.compare import COSTS, cost_rows
from common.errors import first_line, raise_if_out_of_memory
from common.files import write_json
from common.hardware import describe
from common.logs import format_table, say, score_rows
from common.ranks import on_main
from common.run import Run
from common.run.report import Figure, table
from recipes.vision import onnx

_SCORE = "knn_top1"
# Going through ONNX is not worth its time for toys alone, and takes too much time and memory for a giant.
_LEAST_MULTIPLY_ADDS, _MOST_PARAMETERS = 3 * 10**7, 10**8


def compare(run: Run, models: Mapping[str, tuple[nn.Module, int]], scores: Mapping[str, Mapping[str, float]]) -> None:
    """What each model scores and costs: on the screen, in the report and in costs.json. Call it on all ranks.

    `models` has, by column, a module that takes uint8 pictures, and their size. Rank 0 runs them alone.
    """
    costs = on_main(lambda: _measure(run, models))
    for name, cost in costs.items():
        if _SCORE in scores.get(name, {}):
            cost["scores"] = {_SCORE: scores[name][_SCORE]}
    where = describe(run.accelerator)
    on_main(lambda: write_json(run.dir / COSTS, {"hardware": where, "models": costs}))
    if not costs:
        return
    places = {"onnxruntime": "on one thread of this CPU", "PyTorch": f"in a run of {where}"}
    timed = [f"{name} {place}" for name, place in places.items() if any(x["runtime"] == name for x in costs.values())]
    caption = f"For one picture at each model's own size. Timed by {', and by '.join(timed)}."
    columns = {name: cost_rows(cost) for name, cost in costs.items()}
    say(f"\n{caption}\n{format_table(columns)}")
    header, *rows = score_rows(columns)
    run.illustrate(lambda: Figure("The student and its alternatives", caption, table(header, rows, "numbers")))


def record_files(run_dir: Path, files: Mapping[str, Mapping[str, Any]]) -> None:
    """Put these converted files in place of earlier ones, if the run has written a costs.json."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError, RecursionError):
        stored = json.loads((run_dir / COSTS).read_bytes())
        write_json(run_dir / COSTS, {"hardware": stored["hardware"], "models": stored["models"], "files": files})


def multiply_adds(model: nn.Module, size: int) -> int:
    """For one uint8 picture of that size, in convolutions, linear layers and attention."""
    if any(p.requires_grad for p in model.parameters()) or any(layer.training for layer in model.modules()):
        model = deepcopy(model).eval().requires_grad_(False)
    pixels = torch.zeros(1, 3, size, size, dtype=torch.uint8, device=next(model.parameters()).device)
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(pixels)
    return counter.get_total_flops() // 2


def _measure(run: Run, models: Mapping[str, tuple[nn.Module, int]]) -> dict[str, dict[str, Any]]:
    costs: dict[str, dict[str, Any]] = {}
    try:
        for name, (model, size) in models.items():
            parameters = sum(p.numel() for p in model.parameters())
            costs[name] = {"image_size": size, "parameters": parameters, "megabytes": 4 * parameters / 1e6}
            with run.accelerator.autocast():
                costs[name]["multiply_adds"] = multiply_adds(model.to(run.accelerator.device).eval(), size)
        installed = all(map(importlib.util.find_spec, ("onnx", "onnxruntime")))
        use_onnx = installed and any(cost["multiply_adds"] >= _LEAST_MULTIPLY_ADDS for cost in costs.values())
        for name, (model, size) in models.items():
            costs[name] |= _time(run, model, size, use_onnx and costs[name]["parameters"] <= _MOST_PARAMETERS)
    except Exception as error:  # no table is worth a run
        say(f"warning: the models' costs could not be measured: {type(error).__name__}: {first_line(error)}")
        return {}
    return costs


@torch.no_grad()
def _time(run: Run, model: nn.Module, size: int, use_onnx: bool) -> dict[str, Any]:
    pixels = torch.zeros(1, 3, size, size, dtype=torch.uint8)
    if use_onnx:
        try:
            return {"runtime": "onnxruntime", "milliseconds": onnx.milliseconds(_traced(model, pixels), pixels)}
        except Exception as error:  # then PyTorch is timed
            raise_if_out_of_memory(error)
    pixels = pixels.to(run.accelerator.device)
    with run.accelerator.autocast():  # `cpu` waits for the device
        return {"runtime": "PyTorch", "milliseconds": onnx.median_milliseconds(lambda: model(pixels)[0].cpu())}


def _traced(model: nn.Module, pixels: Tensor) -> bytes:
    """An ONNX file that is good only for timing. The exporter of --onnx takes many times as long."""
    file: Any = io.BytesIO()
    screen = os.dup(1)
    try:
        with open(os.devnull, "wb") as nowhere, warnings.catch_warnings(action="ignore"), _WithoutAntialiasing():
            os.dup2(nowhere.fileno(), 1)  # on failing, the exporter prints the whole graph, from C++
            torch.onnx.export(deepcopy(model).cpu().float(), (pixels,), file, input_names=["pixels"], dynamo=False)
    finally:
        os.dup2(screen, 1)
        os.close(screen)
    return file.getvalue()


class _WithoutAntialiasing(TorchFunctionMode):
    """That exporter lacks it. A ViT resamples its positions so, which become a constant either way."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = {name: value for name, value in (kwargs or {}).items() if name != "antialias"}
        return function(*args, **options)
