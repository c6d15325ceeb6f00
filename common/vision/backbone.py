"""A trainable timm model: building it, and reading the output of each of its blocks."""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._hub import explained, is_timm, model_config
from .._memory import raise_if_out_of_memory
from ..errors import UsageError
from ..run._layouts import crashes_channels_last
from ._grids import square_grid, timm_grid
from ._timm import Blueprint, build_timm
from .features import Features, Normalize

__all__ = ["BlockReader", "Blueprint", "create_backbone", "small_image_stem"]


def small_image_stem(name: str, size: int, args: Sequence[str], enlarge: bool = True) -> tuple[int, list[str]]:
    """The input size and model arguments that keep a small picture's detail through the stem.

    A ViT gets patches for an 8x8 grid. For other models the picture is doubled, which halves the
    stem's stride. Editing their layers instead would give an export that timm cannot rebuild.
    """
    config = model_config(name)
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
    config = model_config(name)
    if config.get("plainloop"):
        raise UsageError(f"{name} has layers that timm cannot build. Give it to --teachers or train_finetune.py.")
    if not is_timm(config):
        raise UsageError(f"{name} is a transformers model, and the trained model must be timm's. Use its timm twin.")
    remedy = "Check the size, drop path and model arguments."
    model, normalize, blueprint = build_timm(name, image_size, 0, pretrained, drop_path, args, remedy)
    normalize.channels_last = not any(map(crashes_channels_last, model.modules()))
    return model, normalize, blueprint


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
        with torch.no_grad(), explained(f"cannot read features from {type(model).__name__}", "Choose another model."):
            expected = model.eval()(x)
            try:
                self._all_levels = torch.allclose(self(model, x)[0], expected, atol=1e-4, rtol=1e-3)
            except (AttributeError, AssertionError, RuntimeError, TypeError, ValueError) as error:
                raise_if_out_of_memory(error)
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
            levels = [Features(prefix[:, 0], square_grid(patches)) for patches, prefix in blocks]  # no registers
        else:
            output, maps = model.forward_intermediates(x)
            levels = [Features(stage.mean(dim=(2, 3)), stage.permute(0, 2, 3, 1)) for stage in maps]
        embedding = model.forward_head(output)
        if self.raw_class_token and levels:
            return embedding, levels
        # A few families return several branches (CrossViT) or a class token alone (PiT) instead of a map.
        no_map = not isinstance(output, Tensor) or (output.ndim == 3 and output.shape[1] <= 2)
        patch = levels[-1].patch if no_map and levels else timm_grid(model, output)
        return embedding, [*levels[:-1], Features(embedding, patch)]
