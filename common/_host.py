"""This machine's cores and memory."""

import ctypes
import os
import platform


def cores_per_rank(physical: bool) -> int:
    from joblib import cpu_count  # unlike os.cpu_count, it heeds affinity masks and container quotas

    return max(1, cpu_count(only_physical_cores=physical) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def keep_freed_memory(keep: bool = True) -> None:
    """Otherwise every step faults its activations in anew. But recomputed blocks leave gaps that glibc cannot reuse."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0 if keep else 65536)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def return_freed_memory() -> None:
    """Before saving or exporting, whose large blocks would come on top of all that training has kept."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
