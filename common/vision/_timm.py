"""Building a trainable timm model from a name, and the config.json that builds it again."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import yaml
from torch import nn

from .._exports import VERSION_KEY
from .._hub import explained, is_timm, model_config, timm_name
from ..errors import UsageError
from . import _mixtures, _transformers_vit
from ._processors import measure_processor
from .features import IMAGENET_MEAN, IMAGENET_STD, Normalize


@dataclass(frozen=True)
class Blueprint:
    """What it takes to build the same network again, without this project."""

    architecture: str
    model_args: Mapping[str, Any]
    image_size: int

    @property
    def tile(self) -> int | None:
        """The one size that the model takes, or None if it takes any."""
        return self.image_size if "img_size" in self.model_args else None


def build_timm(
    name: str, image_size: int, classes: int, pretrained: bool, drop_path: float, args: Sequence[str], remedy: str
) -> tuple[Any, Any, Blueprint]:
    """The model, its `Normalize` and its blueprint. Without `classes`, no head. A transformers ViT is converted."""
    import timm

    config = model_config(name)
    native = is_timm(config)
    if native:
        architecture, stored = _mixtures.architecture(config), config.get("model_args") or {}
        create = partial(create_timm, name, config)
    else:
        architecture = _transformers_vit.ARCHITECTURE
        create = partial(timm.create_model, architecture)
        stored = _transformers_vit.timm_arguments(name, config)
    model_args = _model_arguments(stored, args)
    options: dict[str, Any] = {"pretrained": pretrained and native}
    if drop_path:
        options["drop_path_rate"] = drop_path
    if not classes:
        options["num_classes"] = 0

    with explained(f"cannot build {name} for {image_size} px", remedy):
        try:
            model = create(img_size=image_size, **options, **model_args)
            model_args["img_size"] = image_size
        except TypeError:  # a CNN takes any size, and no argument for it
            model = create(**options, **model_args)
        if classes and model.num_classes != classes:  # otherwise a pretrained head is kept
            model.reset_classifier(classes)
        normalize: Any = Normalize(IMAGENET_MEAN, IMAGENET_STD)
        if pretrained and native:
            normalize = Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        elif pretrained:
            from transformers import AutoImageProcessor

            _transformers_vit.load_into(model, name)
            normalize = measure_processor(AutoImageProcessor.from_pretrained(name))[0]
        with torch.no_grad():
            model.eval()(torch.zeros(2, 3, image_size, image_size))
    _check_patches(model, name, image_size)
    if not drop_path:
        for layer in model.modules():
            if isinstance(layer, timm.layers.DropPath):  # Swin's default is not 0
                layer.drop_prob = 0.0
    return model.train(), normalize, Blueprint(architecture, model_args, image_size)


def create_timm(name: str, config: Mapping[str, Any], **options: Any) -> Any:
    """`timm.create_model`, also for those of our exports that timm cannot open, or not without their head."""
    import timm

    if "label_names" not in config or not config.keys() & {VERSION_KEY, "plainloop"}:
        return timm.create_model(timm_name(name), **options)
    classes = options.pop("num_classes", None)
    if config.get("plainloop"):
        model = _mixtures.open_mixture(name, config, **options)
    else:
        model = timm.create_model(timm_name(name), **options)
    if classes is not None:
        model.reset_classifier(classes)
    return model


def timm_config(blueprint: Blueprint, normalize: Normalize, classes: int = 0, crop_pct: float = 1.0) -> dict[str, Any]:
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


def read_timm_config(config: Mapping[str, Any]) -> tuple[Blueprint, Normalize]:
    """The reverse of `timm_config`."""
    pixels = config["pretrained_cfg"]
    blueprint = Blueprint(_mixtures.architecture(config), config["model_args"], pixels["input_size"][-1])
    return blueprint, Normalize(pixels["mean"], pixels["std"])


def _check_patches(model: nn.Module, name: str, image_size: int) -> None:
    embed = getattr(model, "patch_embed", None)
    if embed is not None and hasattr(embed, "feat_ratio") and image_size % (patch := embed.feat_ratio()):
        raise UsageError(f"{name} has {patch} px patches and would ignore part of {image_size} px. Use a multiple.")


def _model_arguments(stored: Mapping[str, Any], given: Sequence[str]) -> dict[str, Any]:
    """A config's arguments and the user's, without those that have flags of their own."""
    merged = {**stored, **dict(map(_argument, given))}
    return {key: value for key, value in merged.items() if key not in ("num_classes", "drop_path_rate", "img_size")}


def _argument(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    try:
        if equals and key.isidentifier():
            parsed = yaml.safe_load(value)
            # YAML reads 1e-5 as text, because it has no decimal point.
            return key, float(value) if isinstance(parsed, str) and value[0].isdigit() else parsed
    except (yaml.YAMLError, ValueError):
        pass
    raise UsageError(f"cannot read the model argument {text!r}. Write key=value, such as patch_size=8.")
