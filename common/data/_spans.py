"""Columns that make a row a part of its recording: a start, an end and a channel."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .._messages import Misread, quoted, some
from ._cells import as_number, as_seconds, as_text
from ._columns import column_key

_TIME = re.compile(
    r"(?:(?:segment|seg|clip|audio|utt|utterance|time|t)_?)?(start|begin|onset|from|offset|end|stop|to)"
    r"(?:_?(?:time|timestamp))?(?:_?(?:in_)?[(\[]?(s|secs?|seconds?|ms|msec|millis|milliseconds|samples?|frames?)[)\]]?)?"
)
_LENGTHS = {"source_len": 0.01, "duration": 1.0}  # FunASR's and NeMo's, in seconds
_SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
_MIXED = ("", "average", "mean", "mix", "mono", "stereo", "both", "all", "-1")


class Times:
    """The columns of times in `header`, in seconds or, if their names say so, in milliseconds."""

    def __init__(self, header: Sequence[str], where: object) -> None:
        found = {name: match for name in header if (match := _TIME.fullmatch(column_key(name)))}
        starts = [name for name in found if found[name][1] in ("start", "begin", "onset")]
        ends = [name for name in found if found[name][1] in ("end", "stop")]
        if {"from", "to"} <= {match[1] for match in found.values()} and not starts:
            starts, ends = ([name for name in found if found[name][1] == word] for word in ("from", "to"))
        offsets = [name for name in found if found[name][1] == "offset"]
        starts, ends = (starts, ends or offsets) if starts else (offsets, ends)  # after an onset, an offset is the end
        self._scales = {name: 0.001 if (found[name][2] or "").startswith("m") else 1.0 for name in found}
        counts = {name for name in found if (found[name][2] or "").startswith(("sample", "frame"))}
        self.start, self.end = (_only_one(names, counts, where) for names in (starts, ends))
        keys = {column_key(name): name for name in header}
        stated = next((key for key in _LENGTHS if key in keys), "")
        self.length, self._unit = keys.get(stated), _LENGTHS.get(stated, 1.0)
        if self.start and not self.end and not self.length:
            self.length = keys.get("duration_ms") or keys.get("length") or keys.get("dur")
            self._unit = 0.001 if "duration_ms" in keys else 1

    def read(self, row: Mapping[str, Any], where: str) -> tuple[tuple[float, float] | None, float]:
        """The span, if it is not the whole recording, and the stated length or NaN."""
        length = as_number(row.get(self.length)) * self._unit if self.length else math.nan
        if not self.start and not self.end:
            return None, length
        start, end = (self._seconds(row, name, where) for name in (self.start, self.end))
        if start is None and end is None:
            return None, length
        start = start or 0.0
        if end is None and length > 0 and self._unit != _LENGTHS["source_len"]:
            return (start, start + length), length
        if end is None:
            return ((start, math.inf), math.nan) if start else (None, length)
        if end <= start:
            raise Misread(f"{where}: it ends at {end:g} s, and starts at {start:g} s. Correct that.")
        if length > 0 and end - start > 10 * length + 1:
            raise Misread(
                f"{where}: {self.start} and {self.end} are {end - start:g} apart, but {self.length} is {length:g} s. "
                "Give times in seconds, or name the columns start_ms and end_ms."
            )
        return (start, end), end - start

    def _seconds(self, row: Mapping[str, Any], column: str | None, where: str) -> float | None:
        if not column or not (text := as_text(row.get(column))) or as_number(text) == -1:
            return None
        if not (seconds := as_seconds(text)) >= 0:
            raise Misread(
                f"{where}: {column} is {quoted(text)}, which is no time within a recording. "
                "Write seconds or H:MM:SS, or rename the column if it means something else."
            )
        return seconds * self._scales[column]


def _only_one(names: list[str], counts: set[str], where: object) -> str | None:
    times = [name for name in names if name not in counts]
    if names and not times:
        raise Misread(f"{where}: {names[0]} counts samples or frames. Give `start` and `end` in seconds instead.")
    if len(times) > 1:
        raise Misread(f"{where}: each of {some(times)} could say where to cut. Keep one.")
    return times[0] if times else None


def names_channels(column: str, values: Collection[str], where: object) -> bool:
    """Whether a column with these values picks channels of the sound. It may also name, say, a broadcaster."""
    picks = {_channel(value) for value in values if value.lower() not in _MIXED}
    if None in picks and (column_key(column) == "channel_selector" or any(value[:1] == "[" for value in values)):
        raise Misread(f"{where}: {column} has {some(sorted(values))}. Name one channel, counted from 0, in each row.")
    if {1, 2} <= picks and 0 not in picks and column_key(column) != "channel_selector":
        raise Misread(f"{where}: {column} has 1 and 2 but no 0. Count channels from 0, or write A and B.")
    return bool(picks) and None not in picks


def as_channel(cell: object) -> int | None:
    return None if as_text(cell).lower() in _MIXED else _channel(as_text(cell))


def _channel(text: str) -> int | None:
    number = re.fullmatch(r"\[?(\d\d?)(?:[.,]0)?\]?", text)
    return int(number[1]) if number else _SIDES.get(text.lower())


def part_of_file(span: tuple[float, float] | None, channel: int | None = None) -> str:
    times = f"#t={span[0]:g},{span[1]:g}".removesuffix(",inf") if span else ""
    return times if channel is None else f"{times}#channel={channel}"
