"""Putting a user's input into a message."""

import reprlib
from collections.abc import Collection
from itertools import islice

from .errors import UsageError


class Misread(UsageError):
    """Data that is refused because any reading of it might be wrong. Earlier releases accepted some such data."""


def clipped(text: str, width: int = 60) -> str:
    return text if len(text) <= width else f"{text[: width // 2]}...{text[-width // 3 :]}"


def quoted(value: object) -> str:
    return repr(clipped(value)) if isinstance(value, str) else clipped(reprlib.repr(value))


def some(names: Collection[str], most: int = 6, width: int = 30) -> str:
    """The first few, for a message: "a, b and 7 more"."""
    shown = ", ".join(clipped(name, width) if name.isprintable() else quoted(name) for name in islice(names, most))
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown
