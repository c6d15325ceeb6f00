"""Augmenting pictures, in two halves: crops in the loader, and colours on whole uint8 batches on the device.

    pixels, draws = augment.crop(picture, 224), augment.draw()    # for each sample, in a worker
    batch = augment.colour(batch_of_pixels, batch_of_draws)       # for each batch

`draws` are a sample's own uniform random numbers, so its result does not depend on its companions. Keep them on the
CPU: they decide which operations run. Classifiers use timm's augmentation instead, which is at the end.
"""

import math
import random
from dataclasses import dataclass
from itertools import pairwise
from statistics import NormalDist
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from common.errors import UsageError
from common.run.speed import send

_FILL = [124.0, 116.0, 104.0]
_CHUNK_VALUES = 1 << 20  # a CPU works on this many at a time, so that they stay in its cache
_ALONE_FROM = 1 << 17  # values in a picture that fills that cache well enough by itself, and needs no sorting
_BLUR_BY_PRODUCT = 64  # up to this side, a CPU blurs faster with a matrix than tap by tap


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
        image = image.resize((size, size), self.resample, box=random_box(*image.size, self.min_area))
        pixels = np.frombuffer(image.tobytes(), np.uint8).reshape(size, size, -1)
        if self.flip and random.random() < 0.5:
            pixels = pixels[:, ::-1]
        return torch.from_numpy(pixels.transpose(2, 0, 1).copy())

    def draw(self) -> Tensor:
        return torch.rand(sum(1 + step.draws for step in self.steps))

    def colour(self, pixels: Tensor, draws: Tensor) -> Tensor:
        if not any(step.p for step in self.steps):
            return pixels
        if not pixels.is_cpu:
            return self._apply(pixels.float(), draws.cpu()).round_().to(torch.uint8)
        values = math.prod(pixels.shape[1:])
        count = 1 if values >= _ALONE_FROM else _CHUNK_VALUES // values
        result = torch.empty_like(pixels, dtype=torch.uint8, memory_format=torch.channels_last)  # as models want it
        for x, u, out in zip(pixels.split(count), draws.split(count), result.split(count), strict=True):
            x = self._apply(x.contiguous().float(), u).round_()
            for channel in range(x.shape[1]):  # several times faster than PyTorch's own conversion
                np.copyto(out.numpy()[:, channel], x.numpy()[:, channel], casting="unsafe")
        return result

    def _apply(self, x: Tensor, draws: Tensor) -> Tensor:
        for step, u in zip(self.steps, draws.split([1 + step.draws for step in self.steps], dim=1), strict=True):
            chosen = [row for row, chance in enumerate(u[:, 0].tolist()) if chance < step.p]
            if len(chosen) == len(x):
                x = step(x, u[:, 1:]).contiguous()
            elif chosen:
                rows = torch.tensor(chosen)
                there = send(rows, x.device)
                x.index_copy_(0, there, step(_take(x, there), u[rows, 1:]))
        return x


def random_box(width: int, height: int, min_area: float) -> tuple[int, int, int, int]:
    """torchvision's RandomResizedCrop, at a tenth of the cost of drawing each number as a tensor."""
    for _ in range(10):
        area = width * height * random.uniform(min_area, 1)
        aspect = (4 / 3) ** random.uniform(-1, 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
            return left, top, left + w, top + h
    w, h = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    return (width - w) // 2, (height - h) // 2, (width - w) // 2 + w, (height - h) // 2 + h


def resize(pixels: Tensor, size: int) -> Tensor:
    """Antialiased bicubic resizing of a uint8 batch to squares."""
    if pixels.shape[-2:] == (size, size):
        return pixels
    x = pixels if pixels.is_cpu else pixels.float()  # only the CPU kernel takes bytes
    x = F.interpolate(x, size=(size, size), mode="bicubic", antialias=True)
    return x if pixels.is_cpu else x.round_().clamp_(0, 255).to(torch.uint8)


def recrop(pixels: Tensor, size: int, min_area: float, flip: bool) -> Tensor:
    """A random resized crop of each picture of a uint8 batch, perhaps mirrored. It draws from Python's generator."""
    crops = []
    for picture in pixels.split(1):
        left, top, right, bottom = random_box(picture.shape[3], picture.shape[2], min_area)
        crop = resize(picture[:, :, top:bottom, left:right], size)
        crops.append(crop.flip(3) if flip and random.random() < 0.5 else crop)
    return torch.cat(crops)


def to_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.asarray(image).transpose(2, 0, 1).copy())


# Colour steps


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
        # Each picture takes three blends in its own order, and the hue shift before, between or after them.
        # Sorted by where that comes, every operation works on one run of rows.
        draws = u.numpy()
        spans = np.array([self.brightness, self.contrast, self.saturation, self.hue], np.float32)
        order = draws[:, 4:].argsort(axis=1, kind="stable")
        hue_turn = (order == 3).argmax(axis=1)
        rows = hue_turn.argsort(kind="stable")
        amounts = ((2 * draws[:, :4] - 1) * spans)[rows]
        blends = order[order != 3].reshape(-1, 3)[rows]
        by_turn = np.take_along_axis(amounts, blends, axis=1)
        table = np.stack([1 + by_turn, -by_turn * (blends == 1), -by_turn * (blends == 2), 6 * amounts[:, [3] * 3]])
        gain, of_mean, of_luma, sixths = send(torch.from_numpy(table[..., None, None, None]), x.device)
        there = send(torch.from_numpy(rows), x.device)
        y = _take(x, there) if len(x) > 1 else x
        edges = np.searchsorted(hue_turn[rows], range(5)).tolist()
        for turn, (first, end) in enumerate(pairwise(edges)):
            if self.hue and first < end:
                _shift_hue(y[first:end], sixths[first:end, 0])
            if turn < 3 and blends[:, turn].any():
                luma = _luma(y)
                offset = torch.addcmul(_mean(luma).mul_(of_mean[:, turn]), luma, of_luma[:, turn], out=luma)
                torch.addcmul(offset, y, gain[:, turn], out=y).clamp_(0, 255)
            elif turn < 3:  # only brightness
                y.mul_(gain[:, turn]).clamp_(0, 255)
        return x.index_copy_(0, there, y) if len(x) > 1 else y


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
        reach = (4 * sigma).ceil().clamp_(max=min(self.taps // 2, min(x.shape[2:]) - 1))  # each image's own
        radius = int(reach.max())
        offsets = torch.arange(-radius, radius + 1)
        weights = (-0.5 * (offsets / sigma.double()) ** 2).exp_().mul_(offsets.abs() <= reach)
        kernel = send((weights / weights.sum(dim=1, keepdim=True)).float(), x.device)
        if x.is_cpu and max(x.shape[2:]) <= _BLUR_BY_PRODUCT:
            down, across = (_reflected_band(kernel, side) for side in x.shape[2:])
            x = torch.bmm(x.flatten(1, 2), across.mT).view(x.shape)
            return (down[:, None] @ x).clamp_(0, 255)
        # Shifted sums rather than a grouped convolution, for which cuDNN would plan anew at each batch size.
        padded = F.pad(x, [radius] * 4, mode="reflect")
        taps = kernel[..., None, None, None].unbind(1)
        for dim in (2, 3):
            blurred = padded.narrow(dim, 0, x.shape[dim]) * taps[0]
            for tap in range(1, len(taps)):
                blurred.addcmul_(padded.narrow(dim, tap, x.shape[dim]), taps[tap])
            padded = blurred
        return padded.clamp_(0, 255)


def _reflected_band(kernel: Tensor, side: int) -> Tensor:
    """[images, side, side]: the matrices that apply each image's kernel along one axis."""
    places = (torch.arange(side)[:, None] + torch.arange(kernel.shape[1]) - kernel.shape[1] // 2).abs()
    places = torch.minimum(places, 2 * (side - 1) - places).expand(len(kernel), -1, -1)
    return kernel.new_zeros(len(kernel), side, side).scatter_add_(2, places, kernel[:, None].expand_as(places))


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

    factor = 0.1 + 1.8 * t
    slant = math.degrees(math.atan(0.3 * t * sign))
    move = 0.45 * t * sign * x.shape[-1]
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


def _take(x: Tensor, rows: Tensor) -> Tensor:
    return x.flatten(1).index_select(0, rows).unflatten(1, x.shape[1:])  # in two dimensions, it copies whole rows


def _luma(x: Tensor) -> Tensor:
    return (0.299 * x[:, :1]).add_(x[:, 1:2], alpha=0.587).add_(x[:, 2:], alpha=0.114)


def _mean(x: Tensor) -> Tensor:
    """Of each image, row by row: one long sum would depend on how many threads share it."""
    return x.mean(dim=3, keepdim=True).mean(dim=2, keepdim=True)


def _shift_hue(x: Tensor, sixths: Tensor) -> None:
    """In place: a rotation in HSV that leaves each pixel's largest and smallest value as they are."""
    r, g, b = x.split(1, dim=1)
    top, low = torch.maximum(r, g).clamp_(min=b), torch.minimum(r, g).clamp_(max=b)
    chroma = (top - low).clamp_(min=1e-4)
    # From red at 0 to cyan at 3 through green, or at -3 through blue.
    hue = (g + b).sub_(r).sub_(low).div_(chroma).add_(1).copysign_(g - b).add_(sixths)
    hue.sub_((hue / 6).round_(), alpha=6)
    # A channel falls from top to low between 1 and 2 from its own hue, and so rises with distance from the opposite.
    torch.addcmul(top.add_(chroma), hue.abs().clamp_(1, 2), chroma, value=-1, out=r)
    torch.addcmul(low.sub_(chroma), hue.add_(1).abs().clamp_(1, 2), chroma, out=g)
    torch.addcmul(low, hue.sub_(2).abs_().clamp_(1, 2), chroma, out=b)


# timm's augmentation for a classifier: a view of each picture, then erasing and mixing of the batch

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
