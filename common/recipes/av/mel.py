"""Log-mel features as SeLaVi computes them."""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_FFT = 1024
MAX_RATE = 48_000  # 20 ms must fit into the transform


def log_mel(wave: Tensor, rate: int, bands: int) -> Tensor:
    """[..., samples] at int16 scale to [..., bands, frames]: rectangular 20 ms frames every 10 ms."""
    x = wave.float()
    x = x - 0.97 * F.pad(x[..., :-1], [1, 0])
    length, hop = round(0.02 * rate), round(0.01 * rate)
    frames = F.pad(x, [0, max(length - x.shape[-1], -(x.shape[-1] - length) % hop)]).unfold(-1, length, hop)
    spectrum = torch.fft.rfft(frames, _FFT)
    energy = (spectrum.real.square() + spectrum.imag.square()) @ _filters(rate, bands, x.device)
    return energy.masked_fill_(energy == 0, 2.220446e-16).log_().mT


def hide(x: Tensor, spans: Tensor) -> Tensor:
    """Replace some bands and some frames by the mean. `spans` is [clips, bands or frames, from or to], in shares."""
    places = [(torch.arange(length, device=x.device) + 0.5) / length for length in x.shape[1:]]
    bands, frames = ((spans[:, i, :1] <= place) & (place < spans[:, i, 1:]) for i, place in enumerate(places))
    return torch.where(bands[:, :, None] | frames[:, None], x.mean(dim=(1, 2), keepdim=True), x)


@cache
def _filters(rate: int, bands: int, device: torch.device) -> Tensor:
    """[bins, bands]: triangles between whole bins, so the narrowest are empty. They include the power's scale."""
    mels = np.linspace(0, 2595 * np.log10(1 + rate / 2 / 700), bands + 2)
    edges = np.floor((_FFT + 1) * 700 * (10 ** (mels / 2595) - 1) / rate)
    low, middle, high, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(_FFT // 2 + 1)[:, None]
    rising = (bins - low) / np.maximum(middle - low, 1) * ((low <= bins) & (bins < middle))
    falling = (high - bins) / np.maximum(high - middle, 1) * ((middle <= bins) & (bins < high))
    return torch.from_numpy((rising + falling) / _FFT).float().to(device)
