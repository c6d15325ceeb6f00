"""An image encoder as a folder that both timm and transformers load, without this project."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor, nn

from common.errors import explained
from common.exports import export_folder, read_config, read_export
from common.run.outputs import write_export
from recipes.vision.models import Blueprint, Normalize, read_timm_config, timm_config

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
    write_export(folder, timm_config(blueprint, normalize), weights)


def read_encoder(folder: Path) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The weights in an export (or a run's) without any head, and the state of its `Normalize`."""
    folder = export_folder(folder)
    with explained(f"cannot read the export in {folder}", "Give the model folder of a finished run."):
        config, weights = read_export(folder)
        head = config["pretrained_cfg"].get("classifier")  # a projector that was exported as the model's head
        backbone = {name: x for name, x in weights.items() if name.rpartition(".")[0] != head} if head else weights
        return backbone, dict(read_timm_config(config)[1].state_dict())


def load_encoder(folder: Path) -> tuple[nn.Module, Blueprint]:
    """An export as a module from uint8 pictures to embeddings, and what it is."""
    import timm

    with explained(f"cannot load the export in {folder}", "Delete it and run the training command again."):
        model: Any = timm.create_model(f"local-dir:{folder}", pretrained=True)  # as its users will load it
        blueprint, normalize = read_timm_config(read_config(folder))
    return nn.Sequential(normalize, model).eval(), blueprint
