"""Who may print, and printing that cannot fail."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def printing() -> Iterator[None]:
    """A closed terminal or a dead launcher must not get between a run and its checkpoint."""
    try:
        yield
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
