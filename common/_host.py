"""This machine's cores and memory."""

import ctypes
import os
import platform


def cores_per_rank(physical: bool) -> int:
    from joblib import cpu_count  # unlike os.cpu_count, it heeds affinity masks and container quotas

    return max(1, cpu_count(only_physical_cores=physical) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system at once, so every step would fault its activations in anew."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def return_freed_memory() -> None:
    """Before saving or exporting, whose large blocks would come on top of all that training has kept."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
