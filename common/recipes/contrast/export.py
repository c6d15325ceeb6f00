"""Opening what a contrastive run has left. `model` is the script's `Encoder`."""

from pathlib import Path
from typing import Any

from ..._exports import export_folder, read_part
from ...checkpoint import read_weights
from ...logs import say
from ...run import Run
from ...state import fits, load_weights, subset
from ...vision.export import load_encoder, read_encoder
from .quality import Viewer


def open_export(run: Run) -> tuple[Viewer, int]:
    encoder, blueprint = load_encoder(run.dir / "model")
    return Viewer(encoder.to(run.accelerator.device), blueprint.tile), blueprint.image_size


def warm_start(model: Any, path: Path) -> None:
    """The backbone must fit. A checkpoint also has heads, which are taken if they fit too."""
    stored = read_weights(path)
    if stored and fits(model, stored):
        load_weights(model, stored)
        return
    if stored:
        backbone = subset(stored, "backbone") or subset(stored, "student")  # a distillation run has the latter
        normalize = subset(stored, "normalize")
    else:
        backbone, normalize = read_encoder(path)
        if model.halves:
            backbone = model.halves.parted(backbone)
        _take_imported_heads(model, export_folder(path) / "heads.safetensors")
    load_weights(model.backbone, backbone)
    load_weights(model.normalize, normalize)


def _take_imported_heads(model: Any, file: Path) -> None:
    stored = read_part(file) if file.is_file() else {}
    for name in sorted({key.split(".")[0] for key in stored}):
        if hasattr(model, name) and fits(getattr(model, name), subset(stored, name)):
            load_weights(getattr(model, name), subset(stored, name))
        else:
            say(f"note: the {name} in {file} do not fit this method, and are left out")
