"""Where a launch keeps blocks on this machine, and how a sample is found there.

TMPDIR/plainloop-HOST-LAUNCH/BLOCK/whole         a block: a tar as it is, or the cells of Parquet rows
                                   NAME.arrow    the few of its samples that some pass needs
                             unbounded           if nobody reads ahead, so that each process keeps what it reads
                             keeper-PID          who deletes it all in the end
"""

import atexit
import os
import shutil
import socket
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from ._once import LAUNCH

WHOLE, UNBOUNDED = "whole", "unbounded"
_SCHEMA = pa.schema({"key": pa.int64(), "bytes": pa.large_binary()})
_OWN = "PLAINLOOP_OWN_CACHE"  # outside a run; a variable, so that loader workers use the same


def cache_folder() -> Path:
    """It exists only after `make_cache`."""
    if launch := os.environ.get(LAUNCH):
        return Path(tempfile.gettempdir(), f"{_prefix()}{launch}")
    if _OWN not in os.environ:
        os.environ[_OWN] = tempfile.mkdtemp(prefix=_prefix())
        for name in (UNBOUNDED, f"keeper-{os.getpid()}"):
            Path(os.environ[_OWN], name).touch()
        atexit.register(_remove, os.environ[_OWN], os.getpid())
    return Path(os.environ[_OWN])


def make_cache() -> bool:
    """Returns whether this process is its keeper: the first of those that share it. What kills have left is deleted."""
    folder = cache_folder()
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
        (folder / f"keeper-{os.getpid()}").touch()
        for mark in folder.parent.glob(f"{_prefix()}*/keeper-*"):
            if not _is_alive(int(mark.name.removeprefix("keeper-"))):
                shutil.rmtree(mark.parent, ignore_errors=True)
    return (folder / f"keeper-{os.getpid()}").exists()


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def keep_all() -> None:
    make_cache()
    (cache_folder() / UNBOUNDED).touch()


def remove_cache() -> None:
    if (cache_folder() / f"keeper-{os.getpid()}").exists():
        shutil.rmtree(cache_folder(), ignore_errors=True)


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


@cache
def _prefix() -> str:
    return f"plainloop-{socket.gethostname()}-"


def write_cells(file: Path, batches: Iterable[tuple[Sequence[int], Sequence[bytes]]]) -> None:
    """Each batch has rising keys, and their bytes."""
    with file.open("wb") as stream, pa.ipc.new_file(stream, _SCHEMA) as writer:
        for keys, cells in batches:
            writer.write_batch(pa.record_batch([keys, cells], schema=_SCHEMA))


def read_cells(file: Path, keys: Sequence[int]) -> list[bytes] | None:
    """None if one is not there. The file is mapped only meanwhile, so that deleting it frees its room."""
    found: dict[int, bytes] = {}
    with pa.memory_map(str(file)) as source:
        reader = pa.ipc.open_file(source)
        for number in range(reader.num_record_batches):
            held, cells = reader.get_batch(number).columns
            for key, row in zip(keys, np.searchsorted(held.to_numpy(), keys).tolist(), strict=True):
                if row < len(held) and held[row].as_py() == key:
                    found[key] = cells[row].as_py()
            if len(found) == len(keys):
                return [found[key] for key in keys]
    return None
