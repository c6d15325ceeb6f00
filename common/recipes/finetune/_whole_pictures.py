"""Segmenting a picture of any size and shape. `model` is the script's `Segmenter`, prepared or not."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ...media.augment import to_tensor
from ...vision.backbone import Blueprint

_OVERLAP = 1 / 3
_AT_ONCE = 1 << 26  # logits at the picture's own size


@dataclass(frozen=True)
class WholeView:
    """The picture with its short side at `size`. Pictures differ in shape, so they come one at a time."""

    size: int

    def __call__(self, image: Image.Image, mask: np.ndarray | None = None) -> dict[str, Any]:
        width, height = (round(side * self.size / min(image.size)) for side in image.size)
        pixels = to_tensor(image.resize((width, height), Image.Resampling.BICUBIC))
        item = {"pixels": pixels, "host": torch.tensor([image.height, image.width])}
        return item if mask is None else item | {"mask": torch.from_numpy(mask)}


def segment(model: Any, blueprint: Blueprint, pixels: Tensor, size: list[int]) -> tuple[Tensor, Tensor]:
    """From uint8 [1, 3, height, width]: the class of each pixel at `size`, and the mean of the patch features."""
    if not (tile := blueprint.tile):
        logits, features = model(pixels)
        return _best_class(logits.float(), size), features.float().mean(dim=(1, 2))
    # Overlapping windows along the long side. They make one pass, so that all ranks make equally many.
    dim = 2 if pixels.shape[2] > pixels.shape[3] else 3
    spare = pixels.shape[dim] - tile
    starts = np.linspace(0, spare, math.ceil(spare / (tile * (1 - _OVERLAP))) + 1).round().astype(int).tolist()
    windows, features = model(torch.cat([pixels.narrow(dim, start, tile) for start in starts]))
    logits = torch.zeros(1, windows.shape[1], *pixels.shape[2:], device=pixels.device)
    covered = torch.zeros_like(logits[:, :1])
    for start, window in zip(starts, windows, strict=True):
        logits.narrow(dim, start, tile).add_(window)
        covered.narrow(dim, start, tile).add_(1)
    return _best_class(logits / covered, size), features.float().mean(dim=(0, 1, 2))[None]


def _best_class(logits: Tensor, size: list[int]) -> Tensor:
    """A few classes at a time: for a photo from a phone, all at once would take gigabytes."""
    step = max(1, _AT_ONCE // math.prod(size))
    best, classes = logits.new_full(size, -math.inf), logits.new_zeros(size, dtype=torch.long)
    for first in range(0, logits.shape[1], step):
        values, indices = F.interpolate(logits[:, first : first + step], size, mode="bilinear")[0].max(dim=0)
        best, classes = torch.maximum(best, values), torch.where(values > best, indices + first, classes)
    return classes
