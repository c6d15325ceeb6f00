"""Pictures with masks, as data sets for `Run`."""

import math
import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageOps

from ...data._selections import facts_about_masks, having
from ...data.samples import Sample
from ...data.splits import Splits, fingerprint
from ...errors import Unreadable, UsageError
from ...media.augment import to_tensor
from ...media.images import ImageSet
from ...ranks import on_main
from ._legend import IGNORED, Legend
from ._survey import survey

__all__ = ["IGNORED", "Legend", "MaskSet", "MaskedCrop", "with_masks"]


@dataclass(frozen=True, kw_only=True)
class _MaskedSplits(Splits):
    legend: Legend
    shares: list[float]  # of the training pixels, for each class
    missing: dict[str, str]  # the pictures that were left out, for `Run.skip`

    @property
    def files(self) -> int:
        return super().files + len(self.missing)

    def fingerprints(self) -> tuple[dict[str, Any], dict[str, Any]]:
        train, val = (
            fingerprint(samples) | {"masks": facts_about_masks(samples)} for samples in (self.train, self.val)
        )
        return train | {"classes": len(self.classes), "classes or ignored values": asdict(self.legend)}, val


def with_masks(cfg: Any, splits: Splits) -> _MaskedSplits:
    """For training a segmenter: only the pictures that have a mask, and what the masks mean. `cfg` is the script's."""
    train, val = (having(samples, "mask") for samples in (splits.train, splits.val))
    for name, kept, samples in [("training", train, splits.train), ("validation", val, splits.val)]:
        if not kept:
            raise UsageError(f"no {name} picture has a mask, such as {samples[0].file}. Check the names, or --masks.")
    legend, shares = on_main(lambda: survey(cfg, Splits(train, val, [])))
    unmasked = (sample for samples in (splits.train, splits.val) for sample in having(samples, "mask", False))
    missing = {sample.file: "it has no mask" for sample in unmasked}
    return _MaskedSplits(train, val, legend.names, splits.unused, legend=legend, shares=shares, missing=missing)


@dataclass(frozen=True)
class MaskedCrop:
    """A square of `size` from a picture and its mask. At zoom 1 their short side is `image_size`, as in evaluation.

    Every second one shows a class that was drawn evenly from those in the mask, so that small things are seen often.
    """

    image_size: int
    size: int
    zoom: float
    flip: bool
    jitter: float

    def __call__(self, image: Image.Image, mask: np.ndarray) -> dict[str, Any]:
        side = max(1, round(min(image.size) * self.size / self.image_size * self.zoom ** random.uniform(-1, 1)))
        ranges = [(min(0, length - side), max(0, length - side)) for length in image.size]
        if random.random() < 0.5 and (point := _point_of_any_class(mask)):
            ranges = [(max(low, at - side + 1), min(high, at)) for (low, high), at in zip(ranges, point, strict=True)]
        left, top = (random.randint(*each) for each in ranges)
        box, size = (left, top, left + side, top + side), (self.size, self.size)
        # Pillow pads with 0, which is to mean "ignored".
        shifted = Image.fromarray(mask - IGNORED).crop(box).resize(size, Image.Resampling.NEAREST)
        image = image.crop(box).resize(size, Image.Resampling.BICUBIC)
        if self.flip and random.random() < 0.5:
            image, shifted = ImageOps.mirror(image), ImageOps.mirror(shifted)
        for change in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color) if self.jitter else ():
            image = change(image).enhance(math.exp(random.uniform(-self.jitter, self.jitter)))
        return {"pixels": to_tensor(image), "label": torch.from_numpy(np.array(shifted)).long() + IGNORED}


def _point_of_any_class(mask: np.ndarray) -> tuple[int, int] | None:
    step = max(1, min(mask.shape) // 128)
    coarse = mask[::step, ::step]
    if not (classes := np.unique(coarse[coarse != IGNORED]).tolist()):
        return None
    rows, columns = np.nonzero(coarse == random.choice(classes))
    chosen = random.randrange(len(rows))
    return step * int(columns[chosen]), step * int(rows[chosen])


class MaskSet:
    """Each item is `view(picture, mask)`, where the mask holds each pixel's class or IGNORED."""

    def __init__(self, samples: Sequence[Sample], view: Any, legend: Legend) -> None:
        self.samples, self._view, self._legend = samples, view, legend
        self._pictures = ImageSet(samples, _as_it_is)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self.samples[index]
        if not sample.mask:
            raise Unreadable(sample.file, "it has no mask")
        image, mask = self._pictures[index]["image"], self._legend.read(sample.mask)
        if mask.shape != (image.height, image.width):
            sizes = f"{mask.shape[1]}x{mask.shape[0]}, but its picture is {image.width}x{image.height}"
            raise Unreadable(sample.mask.file, f"the mask is {sizes}")
        return self._view(image, mask)


def _as_it_is(image: Image.Image) -> dict[str, Any]:
    return {"image": image}
