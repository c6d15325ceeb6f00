"""The order in which a script may call `Run`. A wrong one would give a run that cannot be resumed exactly."""

from collections.abc import Iterator
from contextlib import contextmanager

# Each stage, and what to tell a script that is in it and calls something else.
_ADVICE = {
    "outside": "it belongs inside `with Run(...) as run`",
    "entered": "call run.start() first, or run.plan() and then run.restore()",
    "planned": "run.plan() must be followed by run.restore()",
    "started": "the run has started, and is between two updates",
    "updating": "the run has started, and is in the middle of an update",
    "guarded": "the update is not counted until run.advance()",
}
_RUNNING = ("started", "updating", "guarded")
_BEFORE_START = "It belongs before run.start() or run.restore()."
_ONCE = "A run starts once: with run.start(), or with run.plan() and then run.restore()."
_IN_THE_LOOP = "It belongs in the loop over run.steps(), with run.advance() once in each pass, after the update."

# For each call: the stages that allow it, the stage that it leads to, and where it belongs.
_CALLS: dict[str, tuple[tuple[str, ...], str | None, str]] = {
    "with": (("outside",), "entered", "Make a new Run for each launch."),
    "expect": (("entered", "planned"), None, _BEFORE_START),
    "start": (("entered",), "started", _ONCE),
    "plan": (("entered", "planned"), "planned", _ONCE),
    "restore": (("planned",), "started", _ONCE),
    "steps": (_RUNNING, None, ""),
    "skip": (_RUNNING, None, ""),
    "needs_evaluation": (_RUNNING, None, ""),
    "report": (_RUNNING, None, ""),
    "guard": (("updating", "guarded"), "guarded", _IN_THE_LOOP),
    "should_update": (("updating", "guarded"), "guarded", _IN_THE_LOOP),
    "advance": (("updating", "guarded"), "started", _IN_THE_LOOP),
    "checkpoint": (("started", "updating"), None, ""),
    "load_best": (_RUNNING, None, ""),
    "finish": (_RUNNING, None, ""),
}


class CallOrder:
    def __init__(self) -> None:
        self._stage = "outside"

    def make(self, call: str) -> None:
        """A RuntimeError, not a UsageError: the script is at fault, and the traceback shows where."""
        allowed, next_stage, place = _CALLS[call]
        if self._stage not in allowed:
            raise RuntimeError(f"run.{call} is called out of order: {_ADVICE[self._stage]}. {place}".rstrip())
        self._stage = next_stage or self._stage

    @contextmanager
    def update(self) -> Iterator[None]:
        """Around one pass of the script's loop."""
        self._stage = "updating"
        yield
        if self._stage != "started":
            raise RuntimeError("call run.advance() exactly once in each pass of run.steps()")

    def end(self) -> None:
        self._stage = "outside"
