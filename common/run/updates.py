"""Skipping non-finite updates and summing logged values, without making the host wait for the device."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from common.logs import say
from common.ranks import largest, sum_over_ranks
from common.state import unsharded

if TYPE_CHECKING:
    from common.run.run import Run

_NON_FINITE_LIMIT = 10  # updates in a row, after which the run has diverged


class _Unread(NamedTuple):
    step: int
    bad: Tensor | None  # None if the script did not call `guard`
    values: Mapping[str, Any]
    deferred: Callable[[], Mapping[str, float]]


class Updates:
    """Holds each update's values, and whether it was finite, as tensors until a row or a checkpoint needs them."""

    def __init__(self, run: Run, diverged: Callable[[str, int], Exception]) -> None:
        self._run, self._diverged = run, diverged
        self._unread: list[_Unread] = []
        self._bad: Tensor | None = None  # whether the current update is non-finite
        self.window = Window()
        self.non_finite = 0  # updates skipped in a row, as far as they have been read

    def records(self) -> dict[str, Any]:
        return {"window": self.window.sums}

    def restore(self, records: Mapping[str, Any]) -> None:
        self.window.sums = records["window"]

    def guard(self, optimizer: torch.optim.Optimizer, loss: Tensor, grad_norm: Tensor) -> Tensor:
        self._bad = sum_over_ranks(self._zero_or_nan(loss, grad_norm)).isnan()
        skip_if(optimizer, self._bad, scaled=self._run.accelerator.scaler is not None)
        return ~self._bad

    def should_update(self, loss: Tensor, grad_norm: Tensor) -> bool:
        self._add_unread()
        (bad,) = largest(bool(self._zero_or_nan(loss, grad_norm).isnan()))
        self._count(self._run.step + 1, bool(bad))
        return self._run.accelerator.scaler is not None or not bad

    def _zero_or_nan(self, loss: Tensor, grad_norm: Tensor) -> Tensor:
        # Under fp16, overflowing gradients are routine: the scaler must see them, and skips the step itself.
        total = loss + unsharded(grad_norm) if self._run.accelerator.scaler is None else loss
        return (total.detach() * 0).reshape(())

    def hold(
        self, values: Mapping[str, Tensor | float], deferred: Callable[[], Mapping[str, float]], samples: int
    ) -> None:
        copies = {name: x.detach().clone() if isinstance(x, Tensor) else x for name, x in values.items()}
        self._unread.append(_Unread(self._run.step, self._bad, copies, deferred))
        self._bad = None
        self.window.end_step(samples)

    def read(self) -> None:
        """Between updates. The wait for the device counts as their time."""
        self.window.start_step()
        self._add_unread()
        self.window.end_step(0)

    def _add_unread(self) -> None:
        unread, self._unread = self._unread, []
        for step, bad, values, deferred in unread:
            if bad is not None:
                self._count(step, bool(bad))
            if not self.non_finite:
                self.window.add({**values, **deferred()})

    def _count(self, step: int, bad: bool) -> None:
        self.non_finite = self.non_finite + 1 if bad else 0
        if bad:
            say(f"warning: the loss or its gradient is not finite at step {step}; skipping this update")
        last = self._run.total_steps
        if self.non_finite >= (min(2, last) if step == last else _NON_FINITE_LIMIT):
            what = f"the loss has been non-finite for {self.non_finite} updates in a row"
            raise self._diverged(what, step - self.non_finite + 1)


class Window:
    """Means and speed over the steps since the last logged row."""

    _JUDGED_AFTER_S = 5  # seconds of updates, from which a wait for data is more than a hiccup

    def __init__(self) -> None:
        # name: [sum, count]. Checkpoints hold it, so a row that spans a stop is still the same row.
        self.sums: dict[str, list[float]] = {}
        self._samples = 0
        self._began = self._busy = self._waiting = 0.0  # seconds
        self._first_row = True
        self._recent_busy = self._recent_waiting = 0.0  # over the rows that `starved` has not judged yet
        self._warned = False

    def start_step(self) -> None:
        self._began = time.perf_counter()

    def data_arrived(self) -> None:
        self._waiting += time.perf_counter() - self._began

    def add(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            total, count = self.sums.get(name, (0.0, 0))
            self.sums[name] = [total + float(value), count + 1]

    def end_step(self, samples: int) -> None:
        self._samples += samples
        self._busy += time.perf_counter() - self._began

    def take(self) -> dict[str, float]:
        row = {name: total / count for name, (total, count) in self.sums.items()}
        row |= {"samples_per_s": self._samples / self._busy, "data_wait": self._waiting / self._busy}
        if not self._first_row:  # which includes starting the workers
            self._recent_busy += self._busy
            self._recent_waiting += self._waiting
        self._first_row = False
        self.sums, self._samples = {}, 0
        self._busy = self._waiting = 0.0
        return row

    def starved(self) -> float | None:
        """The share of the latest rows' time that went to waiting for data, the first time that it is over half."""
        if self._warned or self._recent_busy <= self._JUDGED_AFTER_S:
            return None
        share = self._recent_waiting / self._recent_busy
        self._recent_busy = self._recent_waiting = 0.0
        self._warned = share > 0.5
        return share if self._warned else None


def skip_if(optimizer: Any, bad: Tensor, scaled: bool) -> None:
    """Make the next `optimizer.step()` change nothing if `bad`. With `scaled`, fp16's loss scaler sees to that."""
    optimizer = getattr(optimizer, "optimizer", optimizer)
    if isinstance(optimizer, torch.optim.SGD):
        _ready_sgd(optimizer)
    if bad.is_mps:  # there, PyTorch's older fused optimizers ignore `found_inf`, or refuse it
        optimizer._step_supports_amp_scaling = False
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
            group["fused"] = None
            optimizer._step_supports_amp_scaling = False
