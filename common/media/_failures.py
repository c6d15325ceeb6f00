"""Telling a damaged file from a machine that is short of memory."""

import numpy as np

from .._memory import out_of_memory
from ..errors import RunError, Unreadable, first_line

_LARGEST_BLOCK = 1 << 31  # that FFmpeg ever asks for


def unreadable(error: Exception, file: str) -> Unreadable:
    """For whatever a decoder has raised. If the file is not to blame, this ends the run instead."""
    raise_unless_damaged(error, file)
    return Unreadable(file, getattr(error, "strerror", None) or first_line(error))


def raise_unless_damaged(error: Exception, file: str) -> None:
    """Skipping a sound file would change what the run learns, and a resume would not repeat it."""
    if isinstance(error, RunError):  # such as a server that does not answer
        raise error
    # FFmpeg also says "cannot allocate memory" when a damaged header states an absurd size.
    damaged_header = type(error).__module__.startswith("av.") and _can_allocate(_LARGEST_BLOCK)
    if out_of_memory(error) and not damaged_header:
        raise RunError(
            f"memory ran out while reading {file}. Lower --workers, or give the job more memory. "
            "The same command resumes the run."
        ) from None


def _can_allocate(size: int) -> bool:
    try:
        np.empty(size, np.uint8)
    except MemoryError:
        return False
    return True
