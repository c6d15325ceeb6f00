"""Errors that the user can act on, shown as one line instead of a traceback."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from ._memory import out_of_memory

_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}


class UsageError(Exception):
    """A wrong flag, path, column or model name. Exit status 2."""


class RunError(Exception):
    """The run cannot go on, although the command was right. Exit status 1."""


class Unreadable(Exception):
    """One sample cannot be used. A data set raises it; the run lists the file and carries on."""

    def __init__(self, file: str, reason: str) -> None:
        super().__init__(file, reason)
        self.file, self.reason = file, reason


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


@contextmanager
def exit_on_error() -> Iterator[None]:
    """Wrap a script's entry point. Anything not listed here is a bug and keeps its traceback."""
    try:
        yield
    except UsageError as error:
        _exit(str(error), 2)
    except RunError as error:
        _exit(str(error), 1)
    except KeyboardInterrupt:
        _exit("interrupted before training began", 130)
    except Exception as error:
        if out_of_memory(error):
            advice = getattr(error, "__notes__", ["Lower --batch_size, or give the job more memory."])[-1]  # by `Run`
            _exit(f"memory ran out ({first_line(error).partition('. GPU ')[0][:160].rstrip('.')}). {advice}", 1)
        if not isinstance(error, OSError) or error.errno not in _NO_ROOM:
            raise
        _exit(f"the disk is full ({error}). Free some space and run the same command again.", 1)


def _exit(message: str, status: int) -> NoReturn:
    if os.environ.get("RANK", "0") != "0":
        # Usually every rank has the same error. Rank 0 prints it, and the launcher then ends us.
        time.sleep(5)
    if len(message) > 900:  # a path or a library's message can be of any length
        message = f"{message[:300]} ... {message[-200:]}"
    print(f"error: {message}", file=sys.stderr)
    raise SystemExit(status)
