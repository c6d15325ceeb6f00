"""Requests to stop early: signals, a STOP file, the time limit, and a launcher that has died."""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import Any

import psutil

from .._launcher import launcher, under_launcher
from ..config import seconds
from ..data._workers import STOP_SIGNALS

STOP_FILE = "the STOP file"
# Ranks agree on a reason by taking the largest position in this list.
REASONS = ("", "the time limit", "the launcher's exit", "a signal", STOP_FILE)
_PARENT_AT_START = os.getppid()


class Stopped(Exception):
    """Leaves the script's `with Run(...)` block, which swallows it."""


class StopRequests:
    """Only takes note. The run asks between steps, where all ranks can save together."""

    def __init__(self, time_limit: str | None) -> None:
        self._deadline = psutil.Process().create_time() + seconds(time_limit) if time_limit else None
        self._signalled = False
        self._launcher = launcher()
        self._file: Path | None = None
        self._handlers: dict[signal.Signals, Any] = {}

    def listen(self, file: Path | None) -> None:
        self._file = file
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}

    def close(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        self._handlers = {}

    def reason(self) -> int:
        """A position in `REASONS`; 0 to carry on."""
        if self._file and os.path.isfile(self._file):
            return 4
        if self._signalled:
            return 3
        # Ranks outlive a killed launcher. Left alone, they would hold the folder against the next launch.
        if under_launcher() and os.getppid() != _PARENT_AT_START:
            return 2
        if sys.platform == "win32" and self._launcher and not self._launcher.is_running():  # an orphan keeps its ppid
            return 2
        return int(self._deadline is not None and time.time() >= self._deadline)

    def _note(self, _number: int, _frame: object) -> None:
        # A repeat does not force an exit: one Ctrl-C arrives twice, from the terminal and from the launcher.
        self._signalled = True
