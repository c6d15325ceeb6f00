"""A distilled student on disk. `model` is the script's `Distiller`, and `targets` its `Targets`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ... import _exports
from ..._exports import export_folder, read_part, write_part
from ...checkpoint import read_weights
from ...logs import say
from ...state import fits, load_weights, subset, weights
from ...vision._timm import timm_config
from ...vision.export import LOADING_SNIPPET, read_encoder, save_encoder
from ._head import find_head, head_weights

_EXTRAS = "projectors.safetensors"
_HEAD_SNIPPET = """\
import timm
from PIL import Image

model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
embedding = model(transform(Image.open(photo).convert("RGB"))[None])  # the head is a projector, not a classifier
"""


def loading_snippet(model: Any) -> str:
    return _HEAD_SNIPPET if model.embeds_through_projector else LOADING_SNIPPET


def check_exportable(model: Any) -> None:
    """Before training, rather than after."""
    if model.embeds_through_projector:
        find_head(model)


def write_export(folder: Path, model: Any, trained: Mapping[str, Tensor], targets: nn.Module) -> None:
    """The student for anyone; beside it the projectors and statistics, which --eval_only needs."""
    student = subset(trained, "student")
    if getattr(model, "embeds_through_projector", False):  # a model of an earlier release lacks the attribute
        layer, head = head_weights(model, trained)
        config = timm_config(model.blueprint, model.normalize, classes=len(head[f"{layer}.bias"]))
        config["pretrained_cfg"]["classifier"] = layer
        _exports.write_export(folder, config, student | head)
    else:
        save_encoder(folder, model.blueprint, student, model.normalize)
    projectors = _under("projectors", subset(trained, "projectors"))
    write_part(folder / _EXTRAS, projectors | _under("targets", weights(targets)))


def read_export(folder: Path) -> dict[str, Tensor]:
    """Under the names that a checkpoint gives them, and the statistics under `targets`."""
    student, normalize = read_encoder(folder)
    extras = read_part(folder / _EXTRAS) if (folder / _EXTRAS).is_file() else {}
    return extras | _under("student", student) | _under("normalize", normalize)


def warm_start(model: Any, path: Path) -> None:
    """The student must fit. Each stored projector is taken if it fits too."""
    stored = read_weights(path) or read_export(export_folder(path))
    load_weights(model.student, subset(stored, "student"))
    load_weights(model.normalize, subset(stored, "normalize"))
    for name, projector in model.projectors.items():
        own = subset(stored, f"projectors.{name}")
        if fits(projector, own):
            load_weights(projector, own)
        else:
            say(f"note: {path} has no matching projector for {name}; it starts afresh")


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": x for name, x in tensors.items()}
