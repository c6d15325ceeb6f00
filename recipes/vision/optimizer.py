"""AdamW with steps in proportion to the weights, so that one rate suits any pretrained model; and Muon."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from common.state import like, unsharded

_VECTOR_SCALE = 0.1  # for biases and norms, whose own size says nothing about how far they may move


class RelativeAdamW(torch.optim.AdamW):
    """In the groups marked `relative`, each step is multiplied by the starting size of its output channel's weights.

    Plain AdamW moves every weight about equally far. But under batch norm a channel's size is arbitrary, and in a
    pretrained model some are thousands of times smaller than others: a rate that moves the large ones wipes those out.
    A number in place of the mark multiplies the steps further.
    The sizes are measured at the first step and are part of the state, so a resume does not need the starting weights.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = [group for group in self.param_groups if group.get("relative")]
        starts = [(p, p.clone(), group["relative"]) for group in groups for p in group["params"] if p.grad is not None]
        super().step()
        for p, start, factor in starts:  # a step that was skipped has no length, and so stays skipped
            p.lerp_(start, 1 - factor * self._scale(p, start))

    def _scale(self, p: Tensor, start: Tensor) -> Any:
        if p.ndim < 2:
            return _VECTOR_SCALE
        if "scale" not in self.state[p]:
            self.state[p]["scale"] = _channel_sizes(unsharded(start))
        scale = self.state[p]["scale"].reshape(-1, *[1] * (p.ndim - 1))
        return like(p, scale) if hasattr(p, "device_mesh") else scale  # FSDP shards the channels


def _channel_sizes(weight: Tensor) -> Tensor:
    """Their root mean squares. A channel of zeros could never move, so it gets that of the whole tensor."""
    rows = weight.flatten(1)
    squares = rows.square().mean(dim=1)
    whole = torch.where(rows.any(), squares.mean().sqrt(), _VECTOR_SCALE)
    return torch.where(rows.any(dim=1), squares.sqrt(), whole)


class Muon(RelativeAdamW):
    """AdamW, except in the groups marked `orthogonal`. Their layers learn equally fast in every direction.

    Muon (Jordan et al., 2024) for convolutions too. PyTorch's takes only matrices, and timm's computes in bf16.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            alike = defaultdict(list)  # such as experts: many small matrices are far faster as one batch
            for p in group["params"]:
                if group.get("orthogonal") and p.grad is not None:
                    alike[p.shape].append(p)
            for ps in alike.values():
                self._update(ps, group)
        return super().step()

    def _update(self, ps: list[Any], group: dict[str, Any]) -> None:
        skip = getattr(self, "found_inf", torch.tensor(0)) != 0
        ahead = []
        for p in ps:
            if not self.state[p]:  # AdamW loads no state that lacks a step
                self.state[p] = {"step": torch.zeros((), device=p.device), "exp_avg": torch.zeros_like(p)}
            momentum = self.state[p]["exp_avg"]
            momentum.copy_(torch.where(skip, momentum, momentum.lerp(p.grad, 0.1)))
            ahead.append(unsharded(p.grad.lerp(momentum, 0.9)).flatten(1))
            p.grad = None  # so that AdamW passes over it
        # Their elements are then about as large as AdamW's, so that one --lr serves both.
        updates = 0.3 * math.sqrt(max(ahead[0].shape)) * _orthogonalized(torch.stack(ahead))
        for p, update in zip(ps, updates, strict=True):
            update = like(p, update.reshape(p.shape))
            p.copy_(torch.where(skip, p, p - group["lr"] * (update + group["weight_decay"] * p)))


def _orthogonalized(x: Tensor) -> Tensor:
    """Each matrix of `x` with its singular values moved close to 1, by five Newton-Schulz steps."""
    if x.shape[-2] > x.shape[-1]:
        return _orthogonalized(x.mT).mT
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp_min(1e-12)
    identity = torch.eye(x.shape[-2], device=x.device)
    for steps in (2, 3):  # on the small Gram matrix, which is taken afresh once so that rounding does not build up
        gram, total = x @ x.mT, identity
        for _ in range(steps):
            factor = 3.4445 * identity - 4.775 * gram + 2.0315 * gram @ gram
            gram, total = factor @ gram @ factor, factor @ total
        x = total @ x
    return x
