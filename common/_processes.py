"""The group of launched processes. It lasts as long as the program, which may make several runs."""

import atexit
import threading
from datetime import timedelta
from typing import Any

import torch.distributed as dist

BACKGROUND = "plainloop background"  # the name of the thread that saves
_host_groups: dict[Any, Any] = {}  # by the main group, which a program may replace, and the thread


def several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def rank() -> int:
    return dist.get_rank() if several() else 0


def host_group(thread: str = "") -> Any:
    """Bookkeeping travels between CPUs, so that it never waits for a GPU's queue. Saving has a group of its own."""
    key = dist.group.WORLD, (thread or threading.current_thread().name) == BACKGROUND
    if key not in _host_groups:
        _host_groups[key] = dist.new_group(backend="gloo", timeout=timedelta(hours=1))
    return _host_groups[key]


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
