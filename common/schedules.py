"""Schedules as plain functions of the step, so that they have nothing to restore."""

import math

from torch.optim import Optimizer


def cosine(step: int, total: int, start: float, end: float) -> float:
    """Half a cosine from `start` at step 0 to `end` at step `total`."""
    return end + (start - end) * (1 + math.cos(math.pi * step / max(total, 1))) / 2


def warmup_cosine(step: int, total: int, warmup: int, peak: float, end: float = 0.0) -> float:
    """A line from 0 that reaches `peak` on the last warm-up step, then a cosine to `end`."""
    if step < warmup:
        return peak * step / (warmup - 1) if warmup > 1 else peak
    return cosine(step - warmup, total - warmup, peak, end)


# FunASR's schedules. It counts updates from 1, so `step` 0 is its first.


def inverse_sqrt(step: int, warmup: int, peak: float) -> float:
    """A line up to `peak`, then down with the square root of the step. FunASR calls it `warmuplr`."""
    progress = (step + 1) / max(warmup, 1)
    return peak * min(progress, progress**-0.5)


def noam(step: int, warmup: int, factor: float, width: int = 320) -> float:
    """The Transformer paper's: `inverse_sqrt`, with a peak that follows from the model's width."""
    return inverse_sqrt(step, warmup, factor / math.sqrt(width * max(warmup, 1)))


def warmup_linear(step: int, total: int, warmup: int, peak: float) -> float:
    """A line up to `peak`, and a line down to 0."""
    if step + 1 < warmup:
        return peak * (step + 1) / warmup
    return peak * max(0.0, 1 - (step + 1 - warmup) / max(total - warmup, 1))


def three_stage(step: int, total: int, peak: float, shares: tuple[float, float, float], edge: float = 0.01) -> float:
    """Up in a line from `edge` times `peak`, hold, then down exponentially to the same. `shares` sum to 1."""
    (up, hold, down), update = (int(total * share) for share in shares), step + 1
    if update < up:
        return peak * (edge + (1 - edge) * update / up)
    return peak * edge ** min(1.0, max(0, update - up - hold) / max(down, 1))


def set_lr(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr
