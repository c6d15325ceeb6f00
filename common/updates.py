"""Skipping a non-finite update without asking the device whether it is one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def _skip_if(optimizer: Any, bad: Tensor, scaled: bool) -> None:
    """Make the next `optimizer.step()` change nothing if `bad`. With `scaled`, fp16's loss scaler sees to that."""
    optimizer = getattr(optimizer, "optimizer", optimizer)
    if isinstance(optimizer, torch.optim.SGD) and not optimizer.state:
        # If fused SGD skips its first step, it leaves its momentum uninitialised.
        for group in (group for group in optimizer.param_groups if group["momentum"] and not group["dampening"]):
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    if isinstance(optimizer, torch.optim.SGD):
        _unfuse_if_sharded(optimizer)
    if scaled:
        return
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        optimizer.found_inf = bad.float()  # the loss scaler's own way of telling a fused optimizer
    elif bad:
        optimizer.zero_grad()


def _unfuse_if_sharded(optimizer: Any) -> None:
    """FSDP's tensors have no fused SGD, and an optimizer is made before they are."""
    for group in optimizer.param_groups:
        if group["fused"] and group["params"] and hasattr(group["params"][0], "device_mesh"):
            group["fused"], optimizer._step_supports_amp_scaling = None, False


def _detached(values: Mapping[str, Tensor | float]) -> dict[str, Tensor | float]:
    """Copies, because they are read several steps later."""
    return {name: x.detach().clone() if isinstance(x, Tensor) else x for name, x in values.items()}
