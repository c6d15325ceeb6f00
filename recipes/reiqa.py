"""Re-IQA (Saha et al., CVPR 2023): its distortions, its training pairs, and its regressor for people's ratings."""

import io
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from torch import Tensor

from common.errors import UsageError
from common.exports import read_part, write_part
from common.orders import Batch
from common.run import Run
from readers.augment import to_tensor
from readers.images import ImageSet
from readers.samples import Sample
from readers.splits import Splits, having, spread
from recipes.evidence import Identities, identify
from recipes.vision.export import Embedder
from recipes.vision.models import BlockReader
from recipes.vision.teachers import load_teacher

# 26 kinds of damage to a picture, each at five levels
#
# `x` is float [3, height, width] in 0..1, and `v` is the level's value. Random choices come from the global
# generators of `random` and PyTorch.

_XYZ = torch.tensor([[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]])
_XYZ = _XYZ / _XYZ.sum(dim=1, keepdim=True)  # relative to the D65 white
_LAB = torch.tensor([[0.0, 116, 0], [500, -500, 0], [0, 200, -200]])
_YCBCR = torch.tensor([[65.481, 128.553, 24.966], [-37.797, -74.203, 112], [112, -93.786, -18.214]]) / 255


def distort(pixels: Tensor, kind: str, level: int, share: float = 1.0) -> Tensor:
    """Damage a uint8 [3, height, width] picture. `level` is 0 to 4.

    If `pixels` is only a window of the picture, `share` is its part of the area: the kinds that
    scatter a number of blocks then scatter the window's share of them.
    """
    operation, values = DISTORTIONS[kind]
    value = values[level]
    if kind in ("colour_blocks", "patch_displacement"):
        value = sum(random.random() < share for _ in range(int(value)))
    return _bytes(operation(pixels / 255, value))


def _bytes(x: Tensor) -> Tensor:
    return (x * 255).round_().clamp_(0, 255).to(torch.uint8)


def _picture(x: Tensor) -> Image.Image:
    return Image.fromarray(_bytes(x).permute(1, 2, 0).contiguous().numpy())


def _mix(matrix: Tensor, x: Tensor) -> Tensor:
    return torch.tensordot(matrix, x, dims=1)


def _to_lab(x: Tensor) -> Tensor:
    xyz = _mix(_XYZ, torch.where(x > 0.04045, _power((x + 0.055) / 1.055, 2.4), x / 12.92))
    return _mix(_LAB, torch.where(xyz > 0.008856, _power(xyz, 1 / 3), 7.787 * xyz + 16 / 116) - 16 / 116)


def _from_lab(lab: Tensor) -> Tensor:
    f = _mix(_LAB.inverse(), lab) + 16 / 116
    x = _mix(_XYZ.inverse(), torch.where(f > 0.206893, f**3, (f - 16 / 116) / 7.787).clamp_min(0))
    return torch.where(x > 0.0031308, 1.055 * _power(x, 1 / 2.4) - 0.055, 12.92 * x).clamp(0, 1)


def _power(x: Tensor, exponent: float) -> Tensor:
    return x.clamp_min(1e-8).log_().mul_(exponent).exp_()  # several times faster than pow


def _filter(x: Tensor, kernel: Tensor) -> Tensor:
    """Correlate each channel with `kernel`, scaled to sum to 1, replicating the border."""
    rows, columns = kernel.shape
    padded = F.pad(x[None], [columns // 2, (columns - 1) // 2, rows // 2, (rows - 1) // 2], mode="replicate")
    spectrum = torch.fft.rfft2(padded[0]) * torch.fft.rfft2(kernel / kernel.sum(), s=padded.shape[2:]).conj()
    return torch.fft.irfft2(spectrum, s=padded.shape[2:])[:, : x.shape[1], : x.shape[2]]


def _smooth(x: Tensor, sigma: float) -> Tensor:
    line = (-0.5 * (torch.arange(-math.ceil(3 * sigma), math.ceil(3 * sigma) + 1) / sigma) ** 2).exp()
    return _filter(x, torch.outer(line, line))


def _gaussian_blur(x: Tensor, v: float) -> Tensor:
    return to_tensor(_picture(x).filter(ImageFilter.GaussianBlur(v))) / 255


def _lens_blur(x: Tensor, v: float) -> Tensor:
    side = 2 * int(v) + 1
    fine = (torch.arange(side * 8) + 0.5) / 8 - side / 2  # each tap is weighted by the area of it inside the disc
    return _filter(x, F.avg_pool2d((fine[:, None] ** 2 + fine**2 <= v**2).float()[None], 8)[0])


def _motion_blur(x: Tensor, v: float) -> Tensor:
    return _filter(x, torch.ones(random.choice([(1, int(v)), (int(v), 1)])))


def _colour_diffusion(x: Tensor, v: float) -> Tensor:
    lab = _to_lab(x)
    return _from_lab(torch.cat([lab[:1], v * _smooth(lab[1:], 1.5 * v + 2)]))


def _colour_shift(x: Tensor, v: float) -> Tensor:
    def stretched(mask: Tensor) -> Tensor:
        return (mask - mask.min()) / (mask.max() - mask.min()).clamp_min(1e-6)

    edges = torch.hypot(*torch.gradient(0.299 * x[0] + 0.587 * x[1] + 0.114 * x[2]))
    mask = stretched(_smooth(edges[None], 4)[0]).clamp_min(0.1)
    mask = stretched(mask.clamp(*np.percentile(mask.numpy(), [1, 99]).tolist()))
    direction = np.array([random.random(), random.random()]) + 1e-9
    shift = int(np.rint(direction / np.linalg.norm(direction) * v).sum())
    displaced = x[1][:, (torch.arange(x.shape[2]) - shift).clamp_min(0)]
    return torch.stack([x[0], torch.lerp(x[1], displaced, mask), x[2]])


def _hsv_saturation(x: Tensor, v: float) -> Tensor:
    value = x.amax(dim=0)  # at a fixed hue and value, each channel's distance from the value is proportional to S
    return value - v * (value - x)


def _lab_saturation(x: Tensor, v: float) -> Tensor:
    return _from_lab(_to_lab(x) * torch.tensor([1, v, v])[:, None, None])


def _jpeg(x: Tensor, v: float) -> Tensor:
    buffer = io.BytesIO()
    _picture(x).save(buffer, "JPEG", quality=int(v))
    return to_tensor(Image.open(buffer)) / 255


def _white_noise(x: Tensor, v: float) -> Tensor:
    return x + math.sqrt(v) * torch.randn(x.shape)


def _colour_noise(x: Tensor, v: float) -> Tensor:
    return x + _mix(_YCBCR.inverse(), math.sqrt(v) * torch.randn(x.shape))


def _impulse_noise(x: Tensor, v: float) -> Tensor:
    u = torch.rand(x.shape[1:])
    return torch.where(u < v, (u < v / 2).float(), x)


def _multiplicative_noise(x: Tensor, v: float) -> Tensor:
    return x * (1 + math.sqrt(v) * torch.randn(x.shape))


def _denoise(x: Tensor, v: float) -> Tensor:
    noisy = _white_noise(x, v).clamp(0, 1)
    return _smooth(noisy, 3) if random.random() < 0.5 else _filter(noisy, torch.ones(5, 5))


def _curve(x: Tensor, v: float) -> Tensor:
    return (x + 2 * v * x * (1 - x)).clamp(0, 1)


def _brighten(x: Tensor, v: float) -> Tensor:
    lab = _to_lab(x)
    return (2 * _curve(x, v) + _from_lab(torch.cat([100 * _curve(lab[:1] / 100, v), lab[1:]]))) / 3


def _rescale(x: Tensor, divisor: float, resample: Image.Resampling) -> Tensor:
    image = _picture(x)
    small = (max(1, int(image.width / divisor)), max(1, int(image.height / divisor)))
    return to_tensor(image.resize(small, resample).resize(image.size, resample)) / 255


def _pixelate(x: Tensor, v: float) -> Tensor:
    return _rescale(x, 1 / (0.95 - v**0.6), Image.Resampling.NEAREST)


def _sharpen(x: Tensor, v: float) -> Tensor:
    lab = _to_lab(x)  # the original passes 0..255 here, which ruins the picture
    laplacian = sum(torch.gradient(slope, dim=dim)[0] for dim, slope in enumerate(torch.gradient(lab[0])))
    return _from_lab(torch.cat([(lab[:1] - v * laplacian).clamp(0, 100), lab[1:]]))


def _contrast(x: Tensor, v: float) -> Tensor:
    a, b, c, d = np.polyfit([0, 0.3, 0.5, 0.7, 1], [0, 0.25 - v / 4, 0.5, 0.75 + v / 4, 1], 3).tolist()
    return ((a * x + b) * x + c) * x + d


def _colour_blocks(x: Tensor, v: float) -> Tensor:
    for _ in range(int(v)):
        top, left = (random.randint(0, max(0, side - 32)) for side in x.shape[1:])
        x[:, top : top + 32, left : left + 32] = torch.rand(3, 1, 1)
    return x


def _patch_displacement(x: Tensor, v: float) -> Tensor:
    result = x.clone()
    for _ in range(int(v) if min(x.shape[1:]) >= 48 else 0):  # a smaller picture is all border
        top, left = (random.randint(16, side - 32) for side in x.shape[1:])
        to_top, to_left = top + random.randint(-8, 8), left + random.randint(-8, 8)
        result[:, to_top : to_top + 16, to_left : to_left + 16] = x[:, top : top + 16, left : left + 16]
    return result


def _pixel_jitter(x: Tensor, v: float) -> Tensor:
    height, width = x.shape[1:]
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 3, height, width], align_corners=False)
    for _ in range(5):
        offsets = torch.randn(grid.shape) * torch.tensor([2 * v / width, 2 * v / height])
        x = F.grid_sample(x[None], grid + offsets, "bicubic", "reflection", align_corners=False)[0]
    return x


_NOISE, _SHRINK = (0.001, 0.002, 0.003, 0.005, 0.01), (2, 3, 4, 8, 16)
DISTORTIONS: dict[str, tuple[Callable[[Tensor, float], Tensor], tuple[float, ...]]] = {
    "gaussian_blur": (_gaussian_blur, (0.1, 0.5, 1, 2, 5)),
    "lens_blur": (_lens_blur, (1, 2, 4, 6, 8)),
    "motion_blur": (_motion_blur, (12, 16, 20, 24, 28)),
    "colour_diffusion": (_colour_diffusion, (1, 3, 6, 8, 12)),
    "colour_shift": (_colour_shift, (1, 3, 6, 8, 12)),
    "hsv_saturation": (_hsv_saturation, (0.4, 0.2, 0.1, 0, -0.4)),
    "lab_saturation": (_lab_saturation, (1, 2, 3, 6, 9)),
    "jpeg": (_jpeg, (70, 43, 36, 24, 7)),
    "white_noise": (_white_noise, _NOISE),
    "colour_noise": (_colour_noise, (0.0001, 0.0005, 0.001, 0.002, 0.003)),
    "impulse_noise": (_impulse_noise, (0.001, 0.005, 0.01, 0.02, 0.03)),
    "multiplicative_noise": (_multiplicative_noise, (0.001, 0.005, 0.01, 0.02, 0.05)),
    "denoise": (_denoise, _NOISE),
    "brighten": (_brighten, (0.1, 0.2, 0.4, 0.7, 1.1)),
    "darken": (lambda x, v: _curve(x, -v), (0.05, 0.1, 0.2, 0.4, 0.8)),
    "mean_shift": (torch.add, (0.15, 0.08, 0, -0.08, -0.15)),
    "resize_bicubic": (partial(_rescale, resample=Image.Resampling.BICUBIC), _SHRINK),
    "resize_bilinear": (partial(_rescale, resample=Image.Resampling.BILINEAR), _SHRINK),
    "resize_lanczos": (partial(_rescale, resample=Image.Resampling.LANCZOS), _SHRINK),
    "resize_nearest": (partial(_rescale, resample=Image.Resampling.NEAREST), (2, 3, 4, 5, 6)),
    "sharpen": (_sharpen, (1, 2, 3, 6, 12)),
    "contrast": (_contrast, (0.3, 0.15, 0, -0.4, -0.6)),
    "colour_blocks": (_colour_blocks, (2, 4, 6, 8, 10)),
    "pixelate": (_pixelate, (0.01, 0.05, 0.1, 0.2, 0.5)),
    "patch_displacement": (_patch_displacement, (20, 40, 60, 80, 100)),
    "pixel_jitter": (_pixel_jitter, (0.05, 0.1, 0.2, 0.5, 1)),
}


# Training pairs


class QualityPairs:
    """Two overlapping patches of `size` pixels from the picture and from each of its distorted `copies`, at each scale.

    `mix` is the chance of a second distortion on a copy.
    """

    min_side = None  # the pixels are the point: never decode at a reduced size

    def __init__(self, size: int, copies: int, scales: int, mix: float = 0.0) -> None:
        self.size, self.copies, self.scales, self.mix = size, copies, scales, mix
        self.pairs = (copies + 1) * scales

    def offset(self) -> tuple[int, int]:
        """Where the key starts, so that it shares 10 to 30% of the query."""
        p = self.size
        y = random.randrange(int(0.7 * p), int(0.9 * p))
        first, end = max(0, int(p - 0.3 * p * p / (p - y))), int(p - 0.1 * p * p / (p - y))
        return y, random.randrange(first, max(end, first + 1))

    @staticmethod
    def square(x: Tensor, side: int) -> Tensor:
        """A random square. Where the picture is too small, it is centred on black."""
        short = [max(0, side - length) for length in x.shape[-2:]]
        if any(short):
            x = F.pad(x, [short[1] // 2, (short[1] + 1) // 2, short[0] // 2, (short[0] + 1) // 2])
        top, left = (random.randint(0, length - side) for length in x.shape[-2:])
        return x[..., top : top + side, left : left + side]

    def damaged(self, pixels: Tensor, kind: str, share: float) -> Tensor:
        level = random.randrange(5)
        if random.random() >= self.mix:
            return distort(pixels, kind, level, share)
        second = random.randint(0, level)
        return distort(distort(pixels, kind, level - second, share), random.choice(list(DISTORTIONS)), second, share)

    def window(self, length: int, offset: int, side: int) -> tuple[int, int, int]:
        """Along one axis: the pixels that the coarsest patches come from, and the black before them."""
        room = length // self.scales - side
        if room < 0:  # their square is larger than the picture, which is centred in it
            return 0, length, -room // 2
        first = self.scales * random.randint(0, room)
        return first, first + self.scales * (self.size + offset), 0

    def __call__(self, image: Image.Image) -> dict[str, Any]:
        p, offsets = self.size, [self.offset() for _ in range(self.scales)]
        # Only a window that holds the patches of both scales is distorted. The original does the whole picture.
        down, across = offsets[-1]
        top, bottom, above = self.window(image.height, down, p + max(down, across))
        left, right, before = self.window(image.width, across, p + max(down, across))
        window = to_tensor(image.crop((left, top, right, bottom)))
        share = window[0].numel() / math.prod(image.size)
        if min(window.shape) < 2:  # gradients need two pixels
            window = F.pad(window, [0, 1, 0, 1])
        kinds = random.sample(list(DISTORTIONS), self.copies)
        stack = torch.stack([window, *(self.damaged(window, kind, share) for kind in kinds)])
        queries, keys = [], []
        for scale, (y, x) in enumerate(offsets):
            if scale:
                stack = stack.contiguous(memory_format=torch.channels_last)
                stack = F.interpolate(stack, scale_factor=0.5, mode="bicubic", align_corners=True)
            if scale == self.scales - 1:
                square = F.pad(stack, [before, p + x - before - stack.shape[3], above, p + y - above - stack.shape[2]])
            else:
                square = self.square(stack, p + max(y, x))
            first, second = square[..., :p, :p], square[..., y : y + p, x : x + p]
            # Half of the copies swap their patches, so that content alone cannot find the key. `where` makes
            # copies: the original swaps overlapping views in place, which corrupts them.
            swap = ((torch.arange(len(stack)) < len(stack) // 2) != bool(scale))[:, None, None, None]
            queries.append(torch.where(swap, second, first))
            keys.append(torch.where(swap, first, second))
        return {"views": [torch.cat(queries), torch.cat(keys)]}

    def finish(self, batch: Batch) -> list[Tensor]:
        return [x.flatten(0, 1) for x in batch["views"]]


# Predicting ratings: whole-picture features at two scales, and a ridge regressor

_MAX_SIDE = 1024  # larger photos are cropped to their centre: shrinking them would hide noise and blur
_MIN_SIDE = 64
_CONTENT_SIZE = 224
CONTENT_MODEL = "facebook/dinov2-small"
_FILE = "regressor.safetensors"


@dataclass(frozen=True)
class Viewer:
    """An embedder, and the one size that it takes if it cannot take whole pictures."""

    embedder: Embedder
    tile: int | None = None

    def __call__(self, picture: Tensor) -> Tensor:
        """uint8 [1, 3, height, width] to [1, channels]."""
        height, width = (max(side, self.tile or _MIN_SIDE) for side in picture.shape[2:])
        picture = F.pad(picture, [0, width - picture.shape[3], 0, height - picture.shape[2]])
        if tile := self.tile:  # tiles that cover the picture, overlapping as little as they can
            tops, lefts = (np.linspace(0, side - tile, math.ceil(side / tile)).astype(int) for side in (height, width))
            picture = torch.cat([picture[:, :, y : y + tile, x : x + tile] for y in tops for x in lefts])
        return self.embedder(picture).float().mean(dim=0, keepdim=True)


class Content:
    """A pretrained model's features of a photo. With `levels` they come from four depths, and else from its output.

    A model learns to ignore blur and noise, so its early layers know more about them than its last.
    """

    def __init__(self, name: str, levels: bool) -> None:
        self.model = load_teacher(name, _CONTENT_SIZE)
        tile = None if self.model.any_shape else self.model.size
        self.square = tile if levels else None  # two views of that size cost a ViT far less than all the tiles
        self.viewer = Viewer(self._levels if levels else lambda pixels: self.model(pixels).cls, tile)
        self._inner: Any = getattr(self.model, "model", None)
        self._read: BlockReader | None = None
        self._hidden: list[Tensor] = []
        if levels and hasattr(self._inner, "forward_features"):  # timm's
            self._read = BlockReader(self._inner, self.model.size)
        elif levels and self._inner is not None:
            self._inner.register_forward_pre_hook(self._ask_for_hidden_states, with_kwargs=True)
            self._inner.register_forward_hook(lambda _, __, output: self._hidden.extend(output.hidden_states or ()))

    @staticmethod
    def _ask_for_hidden_states(_model: Any, args: Any, options: dict[str, Any]) -> Any:
        return args, options | {"output_hidden_states": True}

    def _levels(self, pixels: Tensor) -> Tensor:
        if self._read:
            blocks = self._read(self._inner, self.model.normalize(pixels))[1]
            levels = [block.cls if self._read.raw_class_token else _moments(block.patch) for block in blocks]
        else:
            self._hidden.clear()
            output = self.model(pixels).cls
            levels = [*map(_summary, self._hidden[:-1]), output]
        chosen = {len(levels) * quarter // 4 for quarter in (1, 2, 3)} | {len(levels) - 1}
        return torch.cat([levels[i] for i in sorted(chosen)], dim=1)


def _summary(state: Tensor) -> Tensor:
    """Of one of transformers' hidden states, the class token, or without one the moments of its patches."""
    if state.ndim == 4:
        return _moments(state.movedim(1, -1))
    only_patches = math.isqrt(state.shape[1]) ** 2 == state.shape[1]
    return _moments(state) if only_patches else state[:, 0]


def _moments(patches: Tensor) -> Tensor:
    """The mean and the deviation of each channel, which come last."""
    x = patches.flatten(1, -2).float()
    mean = x.mean(dim=1, keepdim=True)
    return torch.cat([mean[:, 0], (x - mean).square().mean(dim=1).sqrt()], dim=1)


def _centre(image: Image.Image, side: int) -> Image.Image:
    left, top = (max(0, length - side) // 2 for length in image.size)
    return image.crop((left, top, min(image.width, left + side), min(image.height, top + side)))


def _views(image: Image.Image, square: int | None) -> dict[str, Any]:
    """The photo at full and at half size. For a content model that takes a `square`, its centre and all of it."""
    full = _centre(image, _MAX_SIDE)
    half = full.resize((max(1, full.width // 2), max(1, full.height // 2)), Image.Resampling.BICUBIC)
    views = {"scales": [to_tensor(full), to_tensor(half)]}
    if square:
        whole = image.resize((square, square), Image.Resampling.BICUBIC)
        views["squares"] = [to_tensor(_centre(image, square)), to_tensor(whole)]
    return views


class QualityModel:
    """A linear score on an encoder's features, joined by those of a pretrained content model if one is named."""

    def __init__(self, content_model: str | None = None, levels: bool = False) -> None:
        self._content = Content(content_model, levels) if content_model else None
        self._known: dict[str, Tensor] = {}  # the content model's features by file: they are the same at every step
        self._fit: dict[str, Tensor] = {}
        self.loaded = False  # then `score` keeps its regressor
        # The score of the encoder alone. It compares steps, as the joined score hardly depends on them.
        self.metric = "encoder_srcc" if content_model else "srcc"
        self.scored: tuple[list[float], list[float]] = [], []  # the ratings and predictions of the last `score`

    @classmethod
    def load(cls, folder: Path, content_model: str | None, levels: bool) -> "QualityModel":
        """With the export's regressor, if it has one."""
        model = cls(content_model, levels)
        if (folder / _FILE).is_file():
            model._fit, model.loaded = read_part(folder / _FILE), True
            stored, now = model._fit["content_response"], model._response()
            if stored.shape != now.shape or not torch.allclose(stored, now, atol=0.02):
                raise UsageError(
                    f"the regressor in {folder} was fitted with another --content_model. "
                    "Run the training command again with this one: it refits without training."
                )
        return model

    def save(self, folder: Path) -> None:
        if self._fit:
            write_part(folder / _FILE, self._fit)

    def for_steps(self, initial: Mapping[str, Any]) -> "QualityModel":
        """What scores a run's steps. --content_model may have come or gone since step 0 got its `initial` scores."""
        if "encoder_srcc" in initial:
            self.metric = "encoder_srcc"
        elif initial:
            return QualityModel()
        return self

    def score(self, run: Run, viewer: Viewer, splits: Splits, limit: int) -> dict[str, float]:
        """Correlations with the ratings of `splits.val`. Unless it was loaded, first fit on `limit` of `train`."""
        if not self.loaded:
            parts, ratings, _ = self._features(run, viewer, spread(having(splits.train, "rating"), limit))
            self._fit = _ridge(torch.cat(parts, dim=1), ratings) | {"content_response": self._response()}
            if self._content:
                self._fit |= {f"encoder_{name}": x for name, x in _ridge(parts[0], ratings).items()}
        rated = having(splits.val, "rating")
        parts, ratings, positions = self._features(run, viewer, rated)
        alone = predictions = self._apply(parts)
        metrics, self.scored = _correlations(predictions, ratings), (ratings, predictions.tolist())
        if self._content:
            alone = parts[0] @ self._fit["encoder_weight"] + self._fit["encoder_bias"]
        if self.metric == "encoder_srcc":
            metrics |= {f"encoder_{name}": value for name, value in _correlations(alone, ratings).items()}
        _note_evidence(run, self.metric, alone, ratings, identify(rated, positions))
        return metrics

    def predict(self, run: Run, viewer: Viewer, samples: Sequence[Sample]) -> list[float]:
        return self._apply(self._features(run, viewer, samples)[0]).tolist()

    def _apply(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=1) @ self._fit["weight"] + self._fit["bias"]

    def _response(self) -> Tensor:
        return torch.tensor(self._content.model.response if self._content else [])

    def _features(self, run: Run, viewer: Viewer, samples: Sequence[Sample]) -> tuple[list[Tensor], list[Any], Tensor]:
        """For the readable samples: each model's features of its two views side by side, ratings, positions."""
        content = self._content
        if content:
            content.model.to(run.accelerator.device)

        def view(batch: Batch) -> dict[str, Tensor]:
            rows = {"encoder": torch.cat([viewer(x) for x in batch["scales"]], dim=1)}
            if content:
                position = int(batch["index"])
                key = f"{samples[position].file} {samples[position].key}" if position >= 0 else "a stand-in"
                if key not in self._known:
                    pictures = batch["squares" if "squares" in batch else "scales"]
                    self._known[key] = torch.cat([content.viewer(x) for x in pictures], dim=1).cpu()
                rows["content"] = self._known[key]
            return rows

        pictures = ImageSet(samples, partial(_views, square=content.square if content else None))
        rows = run.collect(pictures, view, batch_size=1)  # photos differ in size
        ratings = [samples[i].rating for i in rows["index"].tolist()]
        return [rows[name].double() for name in ("encoder", "content") if name in rows], ratings, rows["index"]


def _note_evidence(run: Run, metric: str, predictions: Tensor, ratings: Sequence[float], scored: Identities) -> None:
    def srcc(rows: Tensor) -> float:
        return _correlations(rows[:, 0], rows[:, 1].tolist())["srcc"]

    pairs = torch.stack([predictions, torch.tensor(ratings, dtype=predictions.dtype)], dim=1)
    run.note_evidence(metric, pairs, srcc, chance=0.0, **scored)


def _ridge(x: Tensor, ratings: Sequence[float]) -> dict[str, Tensor]:
    """Ridge on standardised features. Leave-one-out error on these same samples chooses the penalty."""
    from sklearn.linear_model import RidgeCV

    if len(x) < 2 or not x.isfinite().all():
        return {"weight": x.new_zeros(x.shape[1]), "bias": x.new_full((1,), math.nan)}
    mean, std = x.mean(dim=0), x.std(dim=0)
    std = std.clamp_min(max(0.05 * std.median().item(), 1e-12))  # a nearly dead channel must not be blown up
    ridge = RidgeCV(alphas=np.logspace(-3, 6, 100)).fit(((x - mean) / std).numpy(), np.array(ratings))
    weight = torch.from_numpy(ridge.coef_) / std
    return {"weight": weight, "bias": (ridge.intercept_ - mean @ weight).reshape(1)}


def _correlations(scores: Tensor, ratings: Sequence[float]) -> dict[str, float]:
    from scipy.stats import pearsonr, spearmanr

    if len(set(ratings)) < 2 or not scores.max() > scores.min():
        return {"srcc": math.nan, "plcc": math.nan}
    return {"srcc": float(spearmanr(scores, ratings)[0]), "plcc": float(pearsonr(scores.numpy(), ratings)[0])}
