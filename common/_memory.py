"""Recognising that memory has run out, which each library reports in a way of its own."""

import errno
import re

_WORDS = r"out of memory|can(no|')t allocate memory|not enough memory|ALLOC_FAILED|bad_alloc|Invalid buffer size"


def out_of_memory(error: BaseException) -> bool:
    if isinstance(error, OSError) and error.errno:  # its text would include a file's name
        return error.errno == errno.ENOMEM
    worded = isinstance(error, RuntimeError | OSError) and re.search(_WORDS, str(error), re.IGNORECASE)
    return isinstance(error, MemoryError) or bool(worded)


def raise_if_out_of_memory(error: BaseException) -> None:
    """For a handler that blames any error on a file or a name."""
    if out_of_memory(error):
        raise error
