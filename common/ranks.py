"""Agreement between processes. Every rank must make the same calls in the same order."""

import atexit
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from common.errors import RunError, UsageError

_T = TypeVar("_T")
_P = ParamSpec("_P")

BACKGROUND = "plainloop background"  # the name of the thread that saves
_host_groups: dict[Any, Any] = {}  # by the main group, which a program may replace, and the purpose
STEP_WAIT, WORK_WAIT = timedelta(hours=1), timedelta(days=2)


# The group of launched processes. It lasts as long as the program, which may make several runs.


def several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank() -> int:
    return dist.get_rank() if several() else 0


def host_group(purpose: str = "") -> Any:
    """Bookkeeping travels between CPUs, so that it never waits for a GPU's queue. No two threads share a group.

    Between steps, a long silence means a dead machine. Elsewhere one rank may be at work for the others.
    """
    if threading.current_thread().name == BACKGROUND:
        purpose = BACKGROUND
    key = dist.group.WORLD, purpose
    if key not in _host_groups:
        _host_groups[key] = dist.new_group(backend="gloo", timeout=STEP_WAIT if purpose == "steps" else WORK_WAIT)
    return _host_groups[key]


def wait_for_all() -> None:
    """After work that may take some ranks far longer than others, and before a collective that would not wait."""
    if several():
        dist.barrier(host_group())


def begin_together() -> None:
    """Until `end_together`, an exit is a failure, and must not wait for ranks that may be stuck."""
    atexit.unregister(_disband)


def end_together() -> None:
    """No rank may leave while another still talks to it."""
    wait_for_all()
    atexit.register(_disband)


def _disband() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
    _host_groups.clear()


# Collectives


def on_main(action: Callable[[], _T]) -> _T:
    """Run `action` on rank 0 alone. All ranks wait for it, then return its result or raise its error."""
    if not several():
        return action()
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = action()
        except (UsageError, RunError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0, group=host_group())
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def main_only(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """`on_main` as a decorator: every rank calls the function, and rank 0 runs it."""

    @wraps(function)
    def on_all_ranks(*args: _P.args, **options: _P.kwargs) -> _T:
        return on_main(lambda: function(*args, **options))

    return on_all_ranks


def on_each(action: Callable[[], _T]) -> list[_T]:
    """Run `action` on every rank, and return all results. If it fails on any, all raise that error."""
    try:
        outcome: tuple[Any, Exception | None] = action(), None
    except (UsageError, RunError, OSError) as error:
        outcome = None, error
    outcomes = gather_objects(outcome)
    for _, failure in outcomes:
        if failure is not None:
            raise failure
    return [result for result, _ in outcomes]


def gather_objects(value: _T) -> list[_T]:
    if not several():
        return [value]
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=host_group())
    return values


def largest(*values: int) -> list[int]:
    """The maximum of each value over all ranks."""
    if not several():
        return list(values)
    tensor = torch.tensor(values, dtype=torch.int64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=host_group("steps"))
    return tensor.tolist()


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """The sum over all ranks, without gradient."""
    tensor = tensor.detach().clone(memory_format=torch.contiguous_format)
    if several():
        dist.all_reduce(tensor)
    return tensor


class _SumWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return sum_over_ranks(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return sum_over_ranks(gradient)


def concatenate(tensor: Tensor, dim: int = 0) -> tuple[Tensor, slice]:
    """All ranks' tensors joined along `dim`, where their lengths may differ, and this rank's place in that.

    Unlike `accelerator.gather`, it lets each rank's loss send gradients back to every other rank.
    """
    if not several():
        return tensor, slice(0, tensor.shape[dim])
    own = rank()
    lengths = largest(*(tensor.shape[dim] if other == own else 0 for other in range(dist.get_world_size())))
    before, after = sum(lengths[:own]), sum(lengths[own + 1 :])
    padded = nn.functional.pad(tensor, [0, 0] * (tensor.ndim - 1 - dim) + [before, after])
    return _SumWithGradient.apply(padded), slice(before, before + lengths[own])


def sync_buffers(module: nn.Module) -> None:
    """Give every rank the buffers of rank 0, which are the ones that get saved."""
    if several():
        for buffer in module.buffers():
            dist.broadcast(buffer, src=0)


def gather_rows(batches: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Join all ranks' results from `Run.batches`: one row per readable sample, in the data set's order.

    Each batch holds CPU tensors with one row per sample, the loader's `index` among them.
    """
    local = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    parts = gather_objects(local)
    index = torch.cat([part["index"] for part in parts])
    order = index.argsort()[int((index < 0).sum()) :]  # stand-ins have index -1
    return {name: torch.cat([part[name] for part in parts])[order] for name in local}
