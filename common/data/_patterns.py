"""Patterns: wildcards, and braces such as {000..127} or {train,val}."""

import glob
import itertools
import math
import os
import re

from .._messages import clipped
from ..errors import UsageError

_MAX_NAMES = 1_000_000


def matching_files(pattern: str) -> list[str]:
    """What braces spell out must exist."""
    if (matches := sorted(glob.glob(pattern, recursive=True))) or (names := spelled_out(pattern)) == [pattern]:
        return matches
    for name in names:
        found = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        if not found:
            raise UsageError(f"{clipped(name, 200)} does not exist, although the pattern names it. Check the range.")
        matches += found
    return matches


def spelled_out(pattern: str) -> list[str]:
    pieces = re.split(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}", pattern)
    choices = [_choices(piece) if number % 2 else [piece] for number, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > _MAX_NAMES:
        raise UsageError(f"{clipped(pattern, 200)} spells out more than the limit of {_MAX_NAMES:,} names.")
    return ["".join(parts) for parts in itertools.product(*choices)]


def _choices(braces: str) -> list[str]:
    if "," in braces:
        return braces.split(",")
    first, last = braces.split("..")
    numbers = range(int(first), int(last) + 1)[: _MAX_NAMES + 1]
    return [str(number).zfill(len(first)) for number in numbers]
