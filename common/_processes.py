"""The group of launched processes. It lasts as long as the program, which may make several runs."""

import atexit
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_host_groups: dict[Any, Any] = {}  # by the main group, which a program may replace


def several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank() -> int:
    return dist.get_rank() if several() else 0


def host_group() -> Any:
    """Bookkeeping travels between CPUs, so that it never waits for a GPU's queue."""
    if dist.group.WORLD not in _host_groups:
        _host_groups[dist.group.WORLD] = dist.new_group(backend="gloo", timeout=timedelta(hours=1))
    return _host_groups[dist.group.WORLD]


def begin_together() -> None:
    """Until `end_together`, an exit is a failure, and must not wait for ranks that may be stuck."""
    atexit.unregister(_disband)


def end_together() -> None:
    """No rank may leave while another still talks to it."""
    if several():
        dist.barrier(host_group())
    atexit.register(_disband)


def _disband() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.destroy_process_group()
    _host_groups.clear()
