"""MoCo v3's LARS, which PyTorch lacks."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...state import unsharded


class LARS(torch.optim.Optimizer):
    """SGD with momentum, in which each weight matrix's step is scaled to the matrix's own norm."""

    _step_supports_amp_scaling = True  # like a fused optimizer, it skips a step when `found_inf` is set

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        skip = getattr(self, "found_inf", torch.tensor(0)) != 0
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                update = p.grad
                if p.ndim > 1:
                    update = update + group["weight_decay"] * p
                    size, step = unsharded(p.norm()), unsharded(update.norm())
                    update = update * torch.where((size > 0) & (step > 0), 0.001 * size / step, 1.0)
                if "velocity" not in self.state[p]:
                    self.state[p]["velocity"] = torch.zeros_like(p)
                velocity = self.state[p]["velocity"]
                velocity.copy_(torch.where(skip, velocity, update.add(velocity, alpha=0.9)))
                p.sub_(velocity * ~skip, alpha=group["lr"])
