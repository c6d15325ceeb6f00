"""An image encoder as a folder that both timm and transformers load, without this project."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ..outputs import export_folder, read_export, write_export
from .backbone import Blueprint
from .features import Normalize
from .hub import _explained, _model_config

LOADING_SNIPPET = """\
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

model = AutoModel.from_pretrained(folder).eval()
processor = AutoImageProcessor.from_pretrained(folder)
embedding = model(**processor(Image.open(photo).convert("RGB"))).pooler_output
"""


def centre_crop(image: Image.Image, size: int, crop_pct: float = 1.0) -> Tensor:
    """The evaluation view, as uint8. It is exactly what the export's processor does."""
    from torchvision.transforms import functional as TF

    return TF.pil_to_tensor(TF.center_crop(TF.resize(image, int(size / crop_pct), TF.InterpolationMode.BICUBIC), size))


def save_encoder(folder: Path, blueprint: Blueprint, weights: Mapping[str, Tensor], normalize: Normalize) -> None:
    """Each file is replaced whole. Other files in the folder are left alone."""
    write_export(folder, _timm_config(blueprint, normalize), weights)


def _timm_config(blueprint: Blueprint, normalize: Normalize, classes: int = 0, crop_pct: float = 1.0) -> dict[str, Any]:
    size = blueprint.image_size
    return {
        "architecture": blueprint.architecture,
        "num_classes": classes,  # here and not in model_args, where transformers would pass it twice
        "model_args": dict(blueprint.model_args),
        "pretrained_cfg": {
            "input_size": [3, size, size],
            "fixed_input_size": blueprint.tile is not None,
            "interpolation": "bicubic",
            "crop_pct": crop_pct,
            "crop_mode": "center",
            "mean": [round(value, 8) for value in normalize.mean.tolist()],
            "std": [round(value, 8) for value in normalize.std.tolist()],
            "num_classes": classes,
        },
    }


def read_encoder(folder: Path) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The weights in an export (or a run's), and the state of its `Normalize`."""
    folder = export_folder(folder)
    with _explained(f"cannot read the export in {folder}", "Give the model folder of a finished run."):
        config, weights = read_export(folder)
        return weights, {name: torch.tensor(config["pretrained_cfg"][name]) for name in ("mean", "std")}


def load_encoder(folder: Path) -> tuple[nn.Module, Blueprint]:
    """An export as a module from uint8 pictures to embeddings, and what it is."""
    import timm

    with _explained(f"cannot load the export in {folder}", "Delete it and run the training command again."):
        model: Any = timm.create_model(f"local-dir:{folder}", pretrained=True)
        config = _model_config(str(folder))
        pixels = config["pretrained_cfg"]
        blueprint = Blueprint(config["architecture"], config["model_args"], pixels["input_size"][-1])
    return nn.Sequential(Normalize(pixels["mean"], pixels["std"]), model).eval(), blueprint
