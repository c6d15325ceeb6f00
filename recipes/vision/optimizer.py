"""AdamW with steps in proportion to the weights, so that one rate suits any pretrained model."""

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
