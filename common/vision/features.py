"""The shape in which every image model, ViT or CNN, hands over its features."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Features(NamedTuple):
    cls: Tensor  # [images, channels]
    patch: Tensor  # [images, rows, columns, channels]


class Normalize(nn.Module):
    """uint8 [images, 3, height, width] to a model's input. Pictures travel as bytes up to this point.

    Convolutions follow the memory layout of their input, and channels-last is the faster one.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], channels_last: bool = True) -> None:
        super().__init__()
        self.channels_last = channels_last
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32))

    def forward(self, pixels: Tensor) -> Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        # As wide as a row and in its layout: a CPU is slow at broadcasting over three adjacent values.
        factors = torch.stack([1 / (255 * self.std), self.mean / self.std])[:, :, None, None]
        scale, shift = factors.expand(-1, -1, -1, pixels.shape[-1]).contiguous(memory_format=layout)
        x = pixels.contiguous(memory_format=layout).to(scale.dtype, copy=True)
        return x.mul_(scale).sub_(shift)


def _square(tokens: Tensor) -> Tensor:
    """[images, patches, channels] as a grid."""
    side = math.isqrt(tokens.shape[1])
    if side * side != tokens.shape[1]:
        raise ValueError(f"its {tokens.shape[1]} tokens do not form a square grid")
    return tokens.unflatten(1, (side, side))


def _timm_grid(model: Any, output: Tensor) -> Tensor:
    """The patches in the result of timm's `forward_features`, whichever layout the model uses."""
    if not isinstance(output, Tensor) or (
        output.ndim == 3 and output.shape[1] <= getattr(model, "num_prefix_tokens", 0)
    ):
        raise ValueError("its output is not one grid of patches")
    if output.ndim == 3:
        count = output.shape[1]
        return _square(output[:, getattr(model, "num_prefix_tokens", count - math.isqrt(count) ** 2) :])
    channels_last = (
        getattr(model, "output_fmt", "") == "NHWC" or output.shape[1] != model.num_features == output.shape[3]
    )
    return output if channels_last else output.permute(0, 2, 3, 1)
