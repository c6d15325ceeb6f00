"""Telling the user early how long a run will take."""

import time

from ..logs import say
from ._position import Position

_UPDATES = {"cpu": 3}
_UPDATES_ELSEWHERE = 20  # a GPU works behind the host, and its loader ahead
_LONGEST_WAIT_S = 15


class Forecast:
    """Speaks once in a launch. The first update is not timed, because it includes warming up."""

    def __init__(self, run: Position) -> None:
        self._run = run
        self._first: tuple[int, float] | None = None  # its step and time
        self._done = False
        self.config: str | None = None  # one that suits the data and the machine

    def note_update(self) -> None:
        run = self._run
        if self._done:
            return
        if self._first is None:
            self._first = run.step, time.monotonic()
            return
        updates, elapsed = run.step - self._first[0], time.monotonic() - self._first[1]
        if updates < _UPDATES.get(run.accelerator.device.type, _UPDATES_ELSEWHERE) and elapsed < _LONGEST_WAIT_S:
            return
        self._done, left = True, run.total_steps - run.step
        if left:
            duration = _in_words(left * elapsed / updates)
            say(f"expected duration: about {duration} for the remaining {left} updates, plus evaluations")
        if left and self.config and run.cfg.data and not run.cfg.config_file:
            say(f"note: no --config was given. For this data and machine, start from --config {self.config}")


def _in_words(seconds: float) -> str:
    for unit, size in [("days", 86400), ("hours", 3600), ("minutes", 60)]:
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"
