"""A progress bar for indexing, which appears only if that takes a while."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm

from .._messages import clipped

_T = TypeVar("_T")


def progress(things: Iterable[_T], source: str, unit: str, total: int | None = None) -> Iterator[_T]:
    pause = 0.2 if sys.stderr.isatty() else 30  # a log gets it only now and then
    remaining, shown_at = iter(things), time.monotonic() + max(2, pause)
    for done, thing in enumerate(remaining, 1):  # tqdm's own delay ends with the first message
        yield thing
        if time.monotonic() > shown_at:
            title = f"indexing {clipped(source, 40)}"
            yield from tqdm(remaining, title, total, False, initial=done, unit=unit, mininterval=pause, maxinterval=60)
