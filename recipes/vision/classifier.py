"""A classifier's guesses for a set of pictures."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from common.checkpoint import read_weights
from common.errors import UsageError, explained
from common.exports import export_folder, read_export
from common.orders import Batch
from common.ranks import on_main
from common.run import Run
from common.run.outputs import write_export, write_predictions
from common.state import load_weights, subset
from readers.images import ImageSet
from readers.samples import Sample
from recipes.hub import model_config
from recipes.vision.export import centre_crop
from recipes.vision.mixtures import hide_from_timm
from recipes.vision.models import Blueprint, Crop, Normalize, build_timm, read_timm_config, source_crop, timm_config

# A timm Swin or ViT with a head: building it, counting its work, and its export.


def create_classifier(
    name: str, image_size: int, classes: int, *, pretrained: bool, drop_path: float = 0.0, args: Sequence[str] = ()
) -> tuple[Any, Normalize, Blueprint]:
    """By timm name, Hub id or folder. A plain transformers ViT is converted. `args` are `key=value`."""
    if model_config(name).get("plainloop"):
        raise UsageError(f"{name} has layers that timm cannot build. Give it as --init_from, with its run's settings.")
    remedy = "It must be a Swin or a ViT that suits the size and --model_args."
    model, normalize, blueprint = build_timm(name, image_size, classes, pretrained, drop_path, args, remedy)
    if blueprint.tile is None or not transformer_blocks(model):
        raise UsageError(f"{name} has no transformer blocks with an MLP. It must be a Swin or a ViT.")
    if not isinstance(model.get_classifier(), nn.Linear):
        raise UsageError(f"{name} does not end in one linear head. Choose a model without a distillation token.")
    return model, normalize, blueprint


def transformer_blocks(model: nn.Module) -> dict[str, Any]:
    """The blocks that have an `mlp`, in order: "5" is a ViT's sixth, "2.5" the sixth of a Swin's third stage."""
    return {
        ".".join(re.findall(r"\d+", name)): block
        for name, block in model.named_modules()
        if re.fullmatch(r"((layers|stages)\.\d+\.)?blocks\.\d+", name)
        and isinstance(getattr(block, "mlp", None), nn.Module)
        and any(isinstance(layer, nn.Linear) for layer in block.get_submodule("mlp").children())
    }


def use_fused_attention(model: nn.Module) -> None:
    """For GPUs. timm does so by default in a ViT, but not in a Swin."""
    for layer in model.modules():
        if type(layer).__name__.endswith(("WindowAttention", "BiasAttention")) and hasattr(layer, "fused_attn"):
            setattr(layer, "fused_attn", True)  # noqa: B010


@torch.no_grad()
def multiply_adds(model: nn.Module, image_size: int) -> tuple[int, dict[str, int]]:
    """Swin's "FLOPs" for one picture: matrix products, plus one for each normalised value. Also each MLP's."""
    norms = {torch.ops.aten.native_layer_norm: lambda shape, *_, **__: 2 * math.prod(shape)}
    training = model.training
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=norms) as counter:
        model.eval()(torch.zeros(1, 3, image_size, image_size))
    model.train(training)
    counts = {name.partition(".")[2]: sum(ops.values()) // 2 for name, ops in counter.get_flop_counts().items()}
    names = {module: name for name, module in model.named_modules()}
    mlps = {name: counts[names[block.mlp]] for name, block in transformer_blocks(model).items()}
    return counter.get_total_flops() // 2, mlps


@dataclass(frozen=True)
class Card:
    """An exported classifier's config.json. Without `changes`, timm loads the folder by itself."""

    blueprint: Blueprint
    normalize: Normalize
    crop_pct: float
    labels: Sequence[str]
    changes: Mapping[str, Any]  # how it departs from timm's model
    settings: Mapping[str, Any] = field(default_factory=dict)  # all of the script's, which build it again
    crop_mode: str = "center"
    interpolation: str = "bicubic"

    def view(self, image: Image.Image) -> dict[str, Any]:
        """What evaluation sees of a picture."""
        size = self.blueprint.image_size
        if (self.crop_mode, self.interpolation) == ("center", "bicubic"):
            return {"pixels": centre_crop(image, size, self.crop_pct)}
        from timm.data import create_transform

        crop = Crop(self.crop_pct, self.crop_mode, self.interpolation)._asdict()
        return {"pixels": create_transform(size, mean=self.normalize.mean.tolist(), normalize=False, **crop)(image)}

    def cropping_like(self, source: str) -> "Card":
        """With the resizing and cropping that the model `source` was published with."""
        return replace(self, **source_crop(source)[1]._asdict())

    def build(self) -> Any:
        """The model before those changes, untrained."""
        import timm

        return timm.create_model(self.blueprint.architecture, num_classes=len(self.labels), **self.blueprint.model_args)


def save_classifier(folder: Path, card: Card, weights: Mapping[str, Tensor]) -> None:
    config = timm_config(card.blueprint, card.normalize, len(card.labels), card.crop_pct)
    config["pretrained_cfg"] |= {"crop_mode": card.crop_mode, "interpolation": card.interpolation}
    config |= {"label_names": list(card.labels), "plainloop": dict(card.changes)}
    write_export(folder, hide_from_timm(config) | {"plainloop_settings": dict(card.settings)}, weights)


def read_classifier(folder: Path) -> tuple[Card, dict[str, Tensor]]:
    with explained(f"cannot read the classifier in {folder}", "Give the model folder of a finished run."):
        config, weights = read_export(folder)
        blueprint, normalize = read_timm_config(config)
        crop_pct, *resizing = (config["pretrained_cfg"][name] for name in Crop._fields)
        described = config["label_names"], config["plainloop"], config.get("plainloop_settings", {})
        return Card(blueprint, normalize, crop_pct, *described, *resizing), weights


def warm_start_weights(path: Path, model: Any, card: Card) -> dict[str, Tensor]:
    """A run's or an export's weights, with a head for `card`'s classes. `card` takes over its pixel statistics."""
    folder, checkpoint = export_folder(path), read_weights(path)
    if checkpoint and not (folder / "config.json").is_file():
        stored, pixels, names = subset(checkpoint, "net"), subset(checkpoint, "normalize"), None
    else:
        exported, stored = read_classifier(folder)
        stored = subset(checkpoint, "net") if checkpoint else stored
        pixels, names = exported.normalize.state_dict(), exported.labels
    load_weights(card.normalize, pixels)
    head = next(name for name, module in model.named_modules() if module is model.get_classifier())
    for name, old in subset(stored, head).items():
        # Only an export knows its classes' names. A checkpoint's head is taken if the count is the same.
        rows = dict(zip(names or (card.labels if len(old) == len(card.labels) else []), old, strict=False))
        stored[f"{head}.{name}"] = torch.stack([rows.get(label, torch.zeros_like(old[0])) for label in card.labels])
    return stored


def classify(run: Run, model: Any, card: Card, samples: Sequence[Sample]) -> dict[str, Tensor]:
    """For each readable sample: its `label`, the five `best` classes, and the `confidence` in the first."""

    def compute(batch: Batch) -> dict[str, Tensor]:
        logits, features = model(batch["pixels"])
        best = logits.float().softmax(dim=1).topk(min(5, len(card.labels)), dim=1)
        rows = {"best": best.indices, "confidence": best.values[:, 0]}
        return rows | {"embedding": features.float()} if run.cfg.predict else rows

    return run.collect(ImageSet(samples, card.view, card.labels), compute)


def predict_labels(run: Run, model: Any, samples: Sequence[Sample]) -> None:
    rows = classify(run, model, model.card, samples)
    files = [samples[i].file for i in rows["index"].tolist()]
    columns = {"label": [model.card.labels[i] for i in rows["best"][:, 0]], "confidence": rows["confidence"].tolist()}
    on_main(lambda: write_predictions(run.predictions_dir, files, rows["embedding"], **columns))
