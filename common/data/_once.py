"""Files that the first process to need them makes for all. It takes no collective, so any rank may ask alone."""

import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from filelock import SoftFileLock

from ..files import sync

# A name that the processes of one launch share, and their workers inherit. `Run` sets it.
LAUNCH = "PLAINLOOP_LAUNCH"


@contextmanager
def taking_turns(path: Path) -> Iterator[None]:
    """The lock needs no flock. It is named for the launch, so one that a killed launch has left stops nobody."""
    lock = path.with_name(f".{path.name}.{os.environ.get(LAUNCH, os.getpid())}.lock")
    with nullcontext() if os.environ.get("WORLD_SIZE", "1") == "1" else SoftFileLock(lock):
        yield


def once(path: Path, write: Callable[[Path], None]) -> Path:
    if not path.exists():
        with taking_turns(path):
            if not path.exists():
                with appearing(path) as partial:
                    write(partial)
                    sync(partial)
    return path


@contextmanager
def appearing(path: Path) -> Iterator[Path]:
    """Yields where to make a file or a folder, which then appears whole as `path`. Several processes may try."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield partial
        try:
            partial.replace(path)
        except OSError:
            if not path.exists():
                raise
    finally:
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink(missing_ok=True)
