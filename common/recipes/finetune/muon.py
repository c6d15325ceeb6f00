"""Muon (Jordan et al., 2024) for convolutions too. PyTorch's takes only matrices, and timm's computes in bf16."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._tensors import like, unsharded


class Muon(torch.optim.AdamW):
    """AdamW, except in the groups marked `orthogonal`. Their layers learn equally fast in every direction."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        skip = getattr(self, "found_inf", torch.tensor(0)) != 0
        for group in self.param_groups:
            for p in group["params"]:
                if group["orthogonal"] and p.grad is not None:
                    self._update(p, p.grad, group, skip)
                    p.grad = None  # so that AdamW passes over it
        return super().step()

    def _update(self, p: Tensor, gradient: Tensor, group: dict[str, Any], skip: Tensor) -> None:
        if not self.state[p]:  # AdamW loads no state that lacks a step
            self.state[p] = {"step": torch.zeros((), device=p.device), "exp_avg": torch.zeros_like(p)}
        momentum = self.state[p]["exp_avg"]
        momentum.copy_(torch.where(skip, momentum, momentum.lerp(gradient, 0.1)))
        direction = _orthogonalized(unsharded(gradient.lerp(momentum, 0.9)).flatten(1))
        # Its elements are then about as large as AdamW's, so that one --lr serves both.
        update = like(p, 0.3 * math.sqrt(max(direction.shape)) * direction.reshape(p.shape))
        p.copy_(torch.where(skip, p, p - group["lr"] * (update + group["weight_decay"] * p)))


def _orthogonalized(x: Tensor) -> Tensor:
    """`x` with its singular values moved close to 1, by five Newton-Schulz steps."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalized(x.T).T
    x = x / x.norm().clamp_min(1e-12)
    identity = torch.eye(len(x), device=x.device)
    for steps in (2, 3):  # on the small Gram matrix, which is taken afresh once so that rounding does not build up
        gram, total = x @ x.T, identity
        for _ in range(steps):
            factor = 3.4445 * identity - 4.775 * gram + 2.0315 * gram @ gram
            gram, total = factor @ gram @ factor, factor @ total
        x = total @ x
    return x
