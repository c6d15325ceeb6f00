"""Skipping non-finite updates and summing logged values, without making the host wait for the device."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .logs import _Window, say

_NON_FINITE_LIMIT = 10


class _Updates:
    """Holds each update's verdict and values as tensors, until a logged row or a checkpoint needs them."""

    def __init__(self, window: _Window, diverged: Callable[[str], Exception]) -> None:
        self._window, self._diverged = window, diverged
        self._unread: list[tuple[int, Tensor | None, Mapping[str, Any], Callable[[], Mapping[str, float]]]] = []
        self.verdict: Tensor | None = None  # whether the current update is non-finite
        self.non_finite = 0  # updates skipped in a row, as far as they have been read
        self.last = 0  # the run's last step

    def hold(
        self, step: int, values: Mapping[str, Tensor | float], deferred: Callable[[], Mapping[str, float]]
    ) -> None:
        copies = {name: x.detach().clone() if isinstance(x, Tensor) else x for name, x in values.items()}
        self._unread.append((step, self.verdict, copies, deferred))
        self.verdict = None

    def read(self) -> None:
        """The wait for the device counts as those updates' time."""
        unread, self._unread = self._unread, []
        self._window.start_step()
        for step, bad, values, deferred in unread:
            if bad is not None:
                self.count(step, bool(bad))
            if not self.non_finite:
                self._window.add({**values, **deferred()})
        self._window.end_step(0)

    def count(self, step: int, bad: bool) -> None:
        self.non_finite = self.non_finite + 1 if bad else 0
        if bad:
            say(f"warning: the loss or its gradient is not finite at step {step}; skipping this update")
        if self.non_finite >= (min(2, self.last) if step == self.last else _NON_FINITE_LIMIT):
            raise self._diverged(f"the loss has been non-finite for {self.non_finite} updates in a row")


def _skip_if(optimizer: Any, bad: Tensor, scaled: bool) -> None:
    """Make the next `optimizer.step()` change nothing if `bad`. With `scaled`, fp16's loss scaler sees to that."""
    optimizer = getattr(optimizer, "optimizer", optimizer)
    if isinstance(optimizer, torch.optim.SGD):
        _ready_sgd(optimizer)
    if scaled:
        return
    if getattr(optimizer, "_step_supports_amp_scaling", False):
        optimizer.found_inf = bad.float()  # the loss scaler's own way of telling a fused optimizer
    elif bad:
        optimizer.zero_grad()


def _ready_sgd(optimizer: Any) -> None:
    fresh = not optimizer.state
    for group in optimizer.param_groups:
        # If fused SGD skips its first step, it leaves its momentum uninitialised.
        if fresh and group["momentum"] and not group["dampening"]:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        # FSDP's tensors have no fused SGD, and an optimizer is made before they are.
        if group["fused"] and group["params"] and hasattr(group["params"][0], "device_mesh"):
            group["fused"], optimizer._step_supports_amp_scaling = None, False
