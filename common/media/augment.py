"""Augmentation in two halves: crops in the loader, colours on whole uint8 batches on the device.

    pixels, draws = augment.crop(picture, 224), augment.draw()    # for each sample, in a worker
    batch = augment.colour(batch_of_pixels, batch_of_draws)       # for each batch

`draws` are a sample's own uniform random numbers, so its result does not depend on its companions.
Keep them on the CPU: they decide which operations run.
"""

import math
import random
from dataclasses import dataclass
from statistics import NormalDist
from typing import ClassVar, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

_FILL = [124.0, 116.0, 104.0]


class Step(Protocol):
    """A colour operation that happens to a share `p` of the samples, using `draws` numbers for each."""

    draws: ClassVar[int]

    @property
    def p(self) -> float: ...
    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        """`x` is [images, 3, height, width], float in 0..255 and free to be overwritten. `u` is [images, draws]."""


@dataclass(frozen=True)
class Augment:
    min_area: float
    steps: tuple[Step, ...] = ()
    flip: bool = True
    resample: Image.Resampling = Image.Resampling.BILINEAR

    def min_side(self, size: int) -> int:
        """For `ImageSet`: a picture with this short side needs no crop enlarged."""
        return math.ceil(size / math.sqrt(self.min_area * 3 / 4))

    def crop(self, image: Image.Image, size: int) -> Tensor:
        """A random resized crop, perhaps mirrored, as uint8 [3, size, size]."""
        pixels = np.asarray(image.resize((size, size), self.resample, box=_random_box(*image.size, self.min_area)))
        if self.flip and random.random() < 0.5:
            pixels = pixels[:, ::-1]
        return torch.from_numpy(pixels.transpose(2, 0, 1).copy())

    def draw(self) -> Tensor:
        return torch.rand(sum(1 + step.draws for step in self.steps))

    def colour(self, pixels: Tensor, draws: Tensor) -> Tensor:
        if not any(step.p for step in self.steps):
            return pixels
        x = pixels.float()
        for step, u in zip(self.steps, draws.cpu().split([1 + step.draws for step in self.steps], dim=1), strict=True):
            if (chosen := u[:, 0] < step.p).any():
                rows = _rows(chosen, x)
                x[rows] = step(x[rows], u[chosen, 1:])
        return x.round_().to(torch.uint8)


def resize(pixels: Tensor, size: int) -> Tensor:
    """Antialiased bicubic resizing of a square uint8 batch."""
    if pixels.shape[-1] == size:
        return pixels
    x = pixels if pixels.is_cpu else pixels.float()  # only the CPU kernel takes bytes
    x = F.interpolate(x, size=(size, size), mode="bicubic", antialias=True)
    return x if pixels.is_cpu else x.round_().clamp_(0, 255).to(torch.uint8)


def to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.asarray(image).transpose(2, 0, 1).copy())


@dataclass(frozen=True)
class Jitter:
    """Brightness, contrast and saturation factors in 1 +/- value, and a hue shift in turns, in random order."""

    brightness: float
    contrast: float
    saturation: float
    hue: float
    p: float = 1.0
    draws: ClassVar[int] = 8

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        spans = torch.tensor([self.brightness, self.contrast, self.saturation, self.hue])
        amounts, order = ((2 * u[:, :4] - 1) * spans).to(x.device, non_blocking=True), u[:, 4:].argsort(dim=1)
        for turn in range(4):
            for kind, change in enumerate((_brightness, _contrast, _saturation, _hue)):
                if spans[kind] and (chosen := order[:, turn] == kind).any():
                    rows = _rows(chosen, x)
                    x[rows] = change(x[rows], amounts[rows, kind, None, None, None]).clamp_(0, 255)
        return x


@dataclass(frozen=True)
class Grey:
    p: float
    draws: ClassVar[int] = 0

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        return _luma(x).expand_as(x)


@dataclass(frozen=True)
class Solarize:
    p: float
    draws: ClassVar[int] = 0

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.where(x >= 127.5, 255 - x, x)


@dataclass(frozen=True)
class Blur:
    """Gaussian, with a reflected border and each image's own sigma."""

    p: float
    sigma: tuple[float, float] = (0.1, 2.0)
    taps: int = 23
    draws: ClassVar[int] = 1

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        sigma = self.sigma[0] + u * (self.sigma[1] - self.sigma[0])
        radius = min(self.taps // 2, math.ceil(4 * self.sigma[1]), min(x.shape[2:]) - 1)
        kernel = (
            (-0.5 * (torch.arange(-radius, radius + 1) / sigma) ** 2).softmax(dim=1).to(x.device, non_blocking=True)
        )
        # Shifted sums rather than a grouped convolution, for which cuDNN would plan anew at each batch size.
        padded = F.pad(x, [radius] * 4, mode="reflect")
        for dim in (2, 3):
            blurred = torch.zeros_like(padded.narrow(dim, 0, x.shape[dim]))
            for tap in range(2 * radius + 1):
                blurred.addcmul_(padded.narrow(dim, tap, x.shape[dim]), kernel[:, tap, None, None, None])
            padded = blurred
        return padded.clamp_(0, 255)


@dataclass(frozen=True)
class RandAugment:
    """Two of `operations`, drawn with replacement. Each happens half of the time, near full strength."""

    ALL: ClassVar[tuple[str, ...]] = (
        *("autocontrast", "equalize", "invert", "rotate", "posterize", "solarize", "solarize_add", "colour"),
        *("contrast", "brightness", "sharpness", "shear_x", "shear_y", "translate_x", "translate_y"),
    )
    KEEPING_COLOURS: ClassVar[tuple[str, ...]] = (
        *("autocontrast", "identity", "rotate", "sharpness", "shear_x", "shear_y", "translate_x", "translate_y"),
    )
    operations: tuple[str, ...] = ALL
    p: float = 1.0
    draws: ClassVar[int] = 8

    def __call__(self, x: Tensor, u: Tensor) -> Tensor:
        x = x.round_().to(torch.uint8)
        for row, both in enumerate(u.unflatten(1, (2, 4)).tolist()):
            for happens, which, strength, sign in both:
                if happens < 0.5:
                    t = min(NormalDist(1, 0.05).inv_cdf(max(strength, 1e-9)), 1.0)
                    name = self.operations[int(which * len(self.operations))]
                    x[row] = _operate(x[row], name, t, 1 if sign < 0.5 else -1)
        return x.float()


def _operate(x: Tensor, name: str, t: float, sign: int) -> Tensor:
    from torchvision.transforms.v2 import InterpolationMode
    from torchvision.transforms.v2 import functional as TF

    def warp(angle: float = 0, shift: tuple[float, float] = (0, 0), shear: tuple[float, float] = (0, 0)) -> Tensor:
        return TF.affine(x, angle, list(shift), 1.0, list(shear), InterpolationMode.BILINEAR, _FILL)

    factor, slant, move = 0.1 + 1.8 * t, math.degrees(math.atan(0.3 * t * sign)), 0.45 * t * sign * x.shape[-1]
    return {
        "identity": lambda: x,
        "autocontrast": lambda: TF.autocontrast(x),
        "equalize": lambda: TF.equalize(x),
        "invert": lambda: 255 - x,
        "posterize": lambda: TF.posterize(x, int(4 * t)),
        "solarize": lambda: torch.where(x.int() >= int(256 * t), 255 - x, x),
        "solarize_add": lambda: torch.where(x < 128, x + int(110 * t), x),
        "colour": lambda: TF.adjust_saturation(x, factor),
        "contrast": lambda: TF.adjust_contrast(x, factor),
        "brightness": lambda: TF.adjust_brightness(x, factor),
        "sharpness": lambda: TF.adjust_sharpness(x, factor),
        "rotate": lambda: warp(angle=30 * t * sign),
        "shear_x": lambda: warp(shear=(slant, 0)),
        "shear_y": lambda: warp(shear=(0, slant)),
        "translate_x": lambda: warp(shift=(move, 0)),
        "translate_y": lambda: warp(shift=(0, move)),
    }[name]()


def _random_box(width: int, height: int, min_area: float) -> tuple[int, int, int, int]:
    """torchvision's RandomResizedCrop, at a tenth of the cost of drawing each number as a tensor."""
    for _ in range(10):
        area, aspect = width * height * random.uniform(min_area, 1), (4 / 3) ** random.uniform(-1, 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
            return left, top, left + w, top + h
    w, h = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    return (width - w) // 2, (height - h) // 2, (width - w) // 2 + w, (height - h) // 2 + h


def _rows(chosen: Tensor, x: Tensor) -> Tensor:
    return chosen.nonzero()[:, 0].to(x.device, non_blocking=True)


def _luma(x: Tensor) -> Tensor:
    return (0.299 * x[:, :1]).add_(x[:, 1:2], alpha=0.587).add_(x[:, 2:], alpha=0.114)


def _brightness(x: Tensor, amount: Tensor) -> Tensor:
    return x.mul_(1 + amount)


def _contrast(x: Tensor, amount: Tensor) -> Tensor:
    # Summed as whole numbers, so that the mean is the same however many threads share the work.
    mean = _luma(x).round_().sum(dim=(2, 3), keepdim=True, dtype=torch.int64) / (x.shape[2] * x.shape[3])
    return x.add_((x - mean).mul_(amount))


def _saturation(x: Tensor, amount: Tensor) -> Tensor:
    return x.add_((x - _luma(x)).mul_(amount))


def _hue(x: Tensor, turns: Tensor) -> Tensor:
    """A rotation in HSV that leaves each pixel's largest and smallest value as they are."""
    r, g, b = x.split(1, dim=1)
    top = torch.maximum(torch.maximum(r, g), b)
    chroma = top - torch.minimum(torch.minimum(r, g), b)
    sixths = torch.where(top == r, g - b, torch.where(top == g, b - r + 2 * chroma, r - g + 4 * chroma))
    sixths = sixths.div_(chroma.clamp_min(1e-6)).add_(6 * turns)
    k = torch.cat([sixths + 5, sixths + 3, sixths + 1], dim=1)
    k = k.sub_((k / 6).floor_(), alpha=6)
    return top - torch.minimum(k, 4 - k).clamp_(0, 1).mul_(chroma)
