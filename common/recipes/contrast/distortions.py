"""Re-IQA's 26 kinds of damage to a picture, each at five levels.

Random choices come from the global generators of `random` and PyTorch.
"""

import io
import math
import random
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from torch import Tensor

from ...media.augment import to_tensor

# Below, `x` is float [3, height, width] in 0..1, and `v` is the level's value.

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
