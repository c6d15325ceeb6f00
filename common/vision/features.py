"""The shape in which every image model, ViT or CNN, hands over its features."""

from collections.abc import Sequence
from typing import NamedTuple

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
