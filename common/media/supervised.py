"""timm's augmentation for training a classifier: a view of each picture, then erasing and mixing of the batch."""

import random
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import UsageError
from ._boxes import random_box
from .augment import to_tensor

TINY = 32  # up to this size, pictures are shifted rather than cropped


class TrainingView:
    """A bicubic random resized crop, a flip, and RandAugment as timm spells it: "rand-m9-mstd0.5-inc1"."""

    def __init__(self, size: int, min_area: float, shift: int, flip: bool, rand_augment: str | None) -> None:
        self._size, self._min_area, self._shift, self._flip = size, min_area, shift, flip
        self.min_side = size if size <= TINY else round(size / (min_area * 3 / 4) ** 0.5) + 1
        self._rand_augment = None
        if rand_augment:
            from timm.data import rand_augment_transform

            options = {"img_mean": (124, 116, 104), "interpolation": Image.Resampling.BICUBIC}
            try:
                self._rand_augment = rand_augment_transform(rand_augment, options | {"translate_const": 0.45 * size})
            except (AssertionError, ValueError):
                raise UsageError(
                    f"cannot read --rand_augment {rand_augment}. Write rand-m9-mstd0.5, or none."
                ) from None

    def __call__(self, image: Image.Image) -> dict[str, Any]:
        size = self._size
        if size <= TINY:
            left, top = (random.randint(-self._shift, self._shift) for _ in range(2))
            image = image if image.size == (size, size) else ImageOps.fit(image, (size, size))
            image = image.crop((left, top, left + size, top + size))  # pads with black
        else:
            image = image.resize((size, size), Image.Resampling.BICUBIC, box=random_box(*image.size, self._min_area))
        if self._flip and random.random() < 0.5:
            image = ImageOps.mirror(image)
        return {"pixels": to_tensor(self._rand_augment(image) if self._rand_augment else image)}


class Mixer:
    """From normalised pictures and labels to erased, mixed pictures and smoothed class probabilities."""

    def __init__(self, classes: int, mixup: float, cutmix: float, smoothing: float, erasing: float) -> None:
        from timm.data import Mixup

        self._classes, self._smoothing, self._erasing = classes, smoothing, erasing
        self._mix = Mixup(mixup, cutmix, label_smoothing=smoothing, num_classes=classes) if mixup or cutmix else None

    def __call__(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        from timm.data.random_erasing import RandomErasing

        if self._erasing:
            x = RandomErasing(self._erasing, mode="pixel", device=x.device)(x)
        if not self._mix:
            return x, F.one_hot(labels, self._classes) * (1 - self._smoothing) + self._smoothing / self._classes
        count = len(x)
        if count % 2:  # timm mixes only even batches
            x, labels = torch.cat([x, x[:1]]), torch.cat([labels, labels[:1]])
        x, targets = self._mix(x, labels)
        return x[:count], targets[:count]
