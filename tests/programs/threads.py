"""As devices.py, and afterwards: no process group may have been used by two threads, or left with work undone."""

import ctypes
import faulthandler
import runpy
import threading
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist

faulthandler.enable()
mmap_threshold, perturb = -3, -6
ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 18)
ctypes.CDLL(None).mallopt(perturb, 165)
users = defaultdict(set)


def noted(method):
    def call(group, *args, **options):
        users[group.group_name].add(threading.current_thread().name)
        return method(group, *args, **options)

    return call


for name in dir(dist.ProcessGroup):
    if name.lstrip("_").startswith(("all", "broadcast", "barrier", "reduce", "gather", "scatter")):
        setattr(dist.ProcessGroup, name, noted(getattr(dist.ProcessGroup, name)))
runpy.run_path(str(Path(__file__).with_name("devices.py")), run_name="__main__")
assert {name for names in users.values() for name in names} == {"MainThread", "plainloop background"}, users
assert all(len(names) == 1 for names in users.values()), users
assert torch._C._distributed_c10d._get_work_registry_size() == 0  # of collectives that nobody has waited for
