"""Whether a resumed run's inputs are those that it was saved with."""

import math
from collections.abc import Mapping
from typing import Any

from ..data._reading import VERSION

CORRECTED = (
    "If the data itself is unchanged, its reading was corrected: the release that began this run misread some "
    "layouts, and --list_data FILE shows what is understood now."
)
_BOOKKEEPING = ("reading", "labels as numbers")


def read_differently(facts: Mapping[str, Any]) -> bool:
    """Whether these are facts about data, from a release that read it in an earlier way."""
    return "file names or order" in facts and facts.get("reading", 1) < VERSION


def changed_facts(subject: str, before: Mapping[str, Any] | None, now: Mapping[str, Any]) -> list[str]:
    if before is None:
        return [f"{subject} is new"]
    excused = set(_BOOKKEEPING)
    if read_differently(before):  # which spelled 1.0 as 1, and took a lone `images` folder for a class
        respelled = "labels" in before and before["labels"] == now.get("labels as numbers")
        excused |= {"labels"} if respelled else set()
        excused |= {"labels", "classes"} if (before.get("classes"), now.get("classes")) == (1, 0) else set()
    changed = [name for name in now if name in before and name not in excused and not _same(before[name], now[name])]
    # Counts say the most, so they come alone. Digests and measurements can only say what differs.
    counts = [f"{subject} had {before[name]} {name}, now {now[name]}" for name in changed if isinstance(now[name], int)]
    return counts or [f"{subject} has different {name}" for name in changed[:1]]


def _same(before: Any, now: Any) -> bool:
    if isinstance(now, list) and isinstance(before, list):
        return len(before) == len(now) and all(map(_same, before, now))
    if isinstance(now, float):  # measured, perhaps on other hardware
        return math.isclose(before, now, rel_tol=1e-2, abs_tol=1e-2)
    return bool(before == now)
