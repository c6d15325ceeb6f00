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


def set_lr(optimizer: Optimizer, lr: float) -> None:
    """A group with a `rate` gets that multiple."""
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("rate", 1)
