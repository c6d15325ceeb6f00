"""A distilled student on disk. `model` is the script's `Distiller`, and `targets` its `Targets`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ..._exports import export_folder, read_part, write_part
from ...checkpoint import read_weights
from ...logs import say
from ...state import fits, load_weights, subset, weights
from ...vision.export import read_encoder, save_encoder

_EXTRAS = "projectors.safetensors"


def write_export(folder: Path, model: Any, trained: Mapping[str, Tensor], targets: nn.Module) -> None:
    """The student for anyone; beside it the projectors and statistics, which --eval_only needs."""
    save_encoder(folder, model.blueprint, subset(trained, "student"), model.normalize)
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
