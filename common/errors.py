"""Errors that the user can act on, shown as one line instead of a traceback."""

import errno
import os
import re
import reprlib
import shlex
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import NoReturn

from common.logins import without_login

_NO_ROOM = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_NO_MEMORY = r"out of memory|can(no|')t allocate memory|not enough memory|ALLOC_FAILED|bad_alloc|Invalid buffer size"


class UsageError(Exception):
    """A wrong flag, path, column or model name. Exit status 2."""


class Misread(UsageError):
    """Data that is refused because any reading of it might be wrong. A stored run may have begun on such data."""


class RunError(Exception):
    """The run cannot go on, although the command was right. Exit status 1."""


class Diverged(RunError):
    """Training has broken the model. What the run had before may still be exported."""


class Unreadable(Exception):
    """One sample cannot be used. A data set raises it; the run lists the file and carries on."""

    def __init__(self, file: str, reason: str) -> None:
        super().__init__(file, reason)
        self.file, self.reason = file, reason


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
        _exit("interrupted. The same command again goes on from what was saved.", 130)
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
    message = without_login(message)  # of an argument that was refused
    if len(message) > 900:  # a path or a library's message can be of any length
        message = f"{message[:300]} ... {message[-200:]}"
    print(f"error: {harmless(message)}", file=sys.stderr)
    raise SystemExit(status)


@contextmanager
def explained(problem: str, remedy: str) -> Iterator[None]:
    """Libraries reject a wrong name, size or argument with every kind of exception."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error)
        raise UsageError(f"{problem}: {first_line(error).rstrip('.')}. {remedy}") from None


def out_of_memory(error: BaseException) -> bool:
    """Each library reports it in a way of its own."""
    if isinstance(error, OSError) and error.errno:  # its text would include a file's name
        return error.errno == errno.ENOMEM
    worded = isinstance(error, RuntimeError | OSError) and re.search(_NO_MEMORY, str(error), re.IGNORECASE)
    return isinstance(error, MemoryError) or bool(worded)


def raise_if_out_of_memory(error: BaseException) -> None:
    """For a handler that blames any error on a file or a name."""
    if out_of_memory(error):
        raise error


# Putting other people's text into a message


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of ours."""
    lines = without_login(str(error)).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def harmless(text: str) -> str:
    """For a terminal, which would obey an escape code or reorder the line at a mark in a file's name."""
    return _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def for_shell(value: object) -> str:
    """As one word of a command that the user may paste."""
    text = str(value)
    if os.name == "nt":
        return text if re.fullmatch(r"[\w.:/\\=-]+", text) else f'"{text}"'
    return shlex.quote(text)


def clipped(text: str, width: int = 60) -> str:
    return text if len(text) <= width else f"{text[: width // 2]}...{text[-width // 3 :]}"


def quoted(value: object) -> str:
    return repr(clipped(value)) if isinstance(value, str) else clipped(reprlib.repr(value))


def some(names: Collection[str], most: int = 6, width: int = 30) -> str:
    """The first few, for a message: "a, b and 7 more"."""
    shown = ", ".join(clipped(name, width) if name.isprintable() else quoted(name) for name in islice(names, most))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
