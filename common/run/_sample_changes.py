"""How a run's samples differ from those in its ledger."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._messages import some
from ..data._ledger import Entry


class Difference(NamedTuple):
    named: str  # for a message, such as "added a.jpg; removed b.jpg"
    leaked: list[str]  # held out before, and now in training
    earlier: np.ndarray  # for each training sample, its earlier position among them, or -1
    gone: list[Entry]  # held out once, and now absent


def compare(before: Sequence[Entry], now: Sequence[Entry]) -> Difference:
    old, new = dict(_keyed(entry for entry in before if entry.present)), dict(_keyed(now))
    added = [entry for key, entry in new.items() if key not in old]
    removed = [entry for key, entry in old.items() if key not in new]
    moved = {entry.name for entry in added} & {entry.name for entry in removed}
    kinds = {
        "added": [entry.name for entry in added if entry.name not in moved],
        "removed": [entry.name for entry in removed if entry.name not in moved],
        "changed": [entry.name for key, entry in new.items() if old.get(key, entry) != entry],
        "in another split": sorted(moved),
    }
    named = "; ".join(f"{kind} {some(names, 3, width=70)}" for kind, names in kinds.items() if names)

    still_held = {(entry.split, entry.name) for entry in now if entry.split != "train"}
    gone = [entry for entry in before if entry.split != "train" and (entry.split, entry.name) not in still_held]
    signs = {sign for entry in gone for sign in _signs(entry)}
    leaked = [entry.name for entry in added if entry.split == "train" and signs.intersection(_signs(entry))]

    positions = {key: position for position, key in enumerate(key for key in old if key[0] == "train")}
    earlier = np.array([positions.get(key, -1) for key in new if key[0] == "train"])
    return Difference(named or "the same files in another order", leaked, earlier, gone)


def _keyed(entries: Iterable[Entry]) -> Iterator[tuple[tuple[str, str, int], Entry]]:
    """A manifest may list a file several times."""
    seen = Counter[tuple[str, str]]()
    for entry in entries:
        seen[entry.split, entry.name] += 1
        yield (entry.split, entry.name, seen[entry.split, entry.name]), entry


def _signs(entry: Entry) -> tuple[str, str]:
    """A sample is known by its name or, in another folder or row, by the end of its name and its size."""
    return entry.name, f"{re.split(r'/|#[0-9]+:?', entry.name)[-1]}\0{entry.size}"
