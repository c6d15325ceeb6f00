"""A trainable timm model: building it, and reading the output of each of its blocks."""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from ..errors import UsageError
from ..speed import _crashes_channels_last
from .features import IMAGENET_MEAN, IMAGENET_STD, Features, Normalize, _square, _timm_grid
from .hub import _explained, _is_timm, _model_config, _timm_name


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


def small_image_stem(name: str, size: int, args: Sequence[str], enlarge: bool = True) -> tuple[int, list[str]]:
    """The input size and model arguments that keep a small picture's detail through the stem.

    A ViT gets patches for an 8x8 grid. For other models the picture is doubled, which halves the
    stem's stride. Editing their layers instead would give an export that timm cannot rebuild.
    """
    config = _model_config(name)
    patch = re.search(r"patch(\d+)", config.get("architecture", ""))
    if not patch or int(patch[1]) < 8:
        return 2 * size if enlarge else size, list(args)
    chosen = "patch_size" in (config.get("model_args") or {}) or any(arg.startswith("patch_size=") for arg in args)
    fitting = max(side for side in range(1, size // 8 + 1) if size % side == 0)
    return size, [*args] if chosen else [*args, f"patch_size={min(fitting, int(patch[1]))}"]


def create_backbone(
    name: str, image_size: int, *, pretrained: bool = False, drop_path: float = 0.0, args: Sequence[str] = ()
) -> tuple[Any, Normalize, Blueprint]:
    """A headless timm model, by timm name, Hub id or folder. `args` are `key=value` constructor arguments."""
    import timm

    config = _model_config(name)
    if not _is_timm(config):
        raise UsageError(f"{name} is a transformers model, and the trained model must be timm's. Use its timm twin.")
    model_args = _model_arguments(config.get("model_args") or {}, args)

    def create(**extra: Any) -> Any:
        options = model_args | extra | ({"drop_path_rate": drop_path} if drop_path else {})
        return timm.create_model(_timm_name(name), pretrained=pretrained, num_classes=0, **options)

    with _explained(f"cannot build {name} for {image_size} px", "Check the size, drop path and model arguments."):
        try:
            model = create(img_size=image_size)
            model_args["img_size"] = image_size
        except TypeError:  # a CNN takes any size, and no argument for it
            model = create()
        with torch.no_grad():
            model.eval()(torch.zeros(2, 3, image_size, image_size))
    _check_patches(model, name, image_size)
    for layer in [] if drop_path else model.modules():
        if isinstance(layer, timm.layers.DropPath):  # Swin's default is not 0
            layer.drop_prob = 0.0
    pixels = model.pretrained_cfg if pretrained else {"mean": IMAGENET_MEAN, "std": IMAGENET_STD}
    blueprint = Blueprint(config["architecture"], model_args, image_size)
    channels_last = not any(map(_crashes_channels_last, model.modules()))
    return model.train(), Normalize(pixels["mean"], pixels["std"], channels_last), blueprint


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


class BlockReader:
    """Runs a timm model and returns its embedding and each block's (for a CNN, each stage's) output.

    The embedding is what `model(x)` returns. For a ViT with a class token, the blocks' outputs are
    raw. For any other model the last level's class vector is the embedding itself, so that whatever
    pools and projects it gets trained too.
    """

    def __init__(self, model: Any, image_size: int) -> None:
        reader = getattr(model, "forward_intermediates", None)
        self._tokens = reader is not None and "return_prefix_tokens" in inspect.signature(reader).parameters
        self._tokens &= getattr(model, "cls_token", None) is not None and getattr(model, "num_prefix_tokens", 0) > 0
        self.raw_class_token = self._tokens and getattr(model, "global_pool", None) == "token"
        self._all_levels = True
        x, training = torch.linspace(-2, 2, 6 * image_size**2).reshape(2, 3, image_size, image_size), model.training
        with torch.no_grad(), _explained(f"cannot read features from {type(model).__name__}", "Choose another model."):
            expected = model.eval()(x)
            try:
                self._all_levels = torch.allclose(self(model, x)[0], expected, atol=1e-4, rtol=1e-3)
            except (AttributeError, AssertionError, RuntimeError, TypeError, ValueError):
                self._all_levels = False  # a few families only hand out their last feature map
            levels = self(model, x)[1]
        model.train(training)
        self.widths = [(level.cls.shape[-1], level.patch.shape[-1]) for level in levels]
        self.grid = levels[-1].patch.shape[1]

    def __call__(self, model: Any, x: Tensor) -> tuple[Tensor, list[Features]]:
        if not self._all_levels:
            output, levels = model.forward_features(x), []
        elif self._tokens:
            output, blocks = model.forward_intermediates(x, return_prefix_tokens=True, output_fmt="NLC")
            levels = [Features(prefix[:, 0], _square(patches)) for patches, prefix in blocks]  # no registers
        else:
            output, maps = model.forward_intermediates(x)
            levels = [Features(stage.mean(dim=(2, 3)), stage.permute(0, 2, 3, 1)) for stage in maps]
        embedding = model.forward_head(output)
        if self.raw_class_token and levels:
            return embedding, levels
        # A few families return several branches (CrossViT) or a class token alone (PiT) instead of a map.
        no_map = not isinstance(output, Tensor) or (output.ndim == 3 and output.shape[1] <= 2)
        patch = levels[-1].patch if no_map and levels else _timm_grid(model, output)
        return embedding, [*levels[:-1], Features(embedding, patch)]
