"""Columns that make a row a part of its recording: a start, an end and a channel."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from common.errors import Misread, UsageError, quoted, some

# What a cell of a table means: a label, a transcript, a rating, a time or a number.


_LIST = re.compile(r"""\[\s*(['"].*['"]|[\d\s.,-]*)\s*\]""")


def nfc(text: str) -> str:
    """macOS and Linux spell the same accented name with different code points."""
    return unicodedata.normalize("NFC", text)


def as_text(value: object) -> str:
    """A missing value is empty. A nested one is never spelled out, because it may be of any size."""
    if isinstance(value, (list, dict)):
        return quoted(value)
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else nfc(str(value)).strip()


def as_label(value: object, where: str) -> str | None:
    """Labels stay as written, so "007", "1.10" and "NA" survive."""
    text = as_text(value)
    if isinstance(value, (list, dict)) or _LIST.fullmatch(text):
        raise list_of_labels(where, value)
    return text or None


def list_of_labels(where: str, value: object) -> Misread:
    return Misread(
        f"{where} has a list of labels, {quoted(value)}, and a sample can have only one. "
        "Name another column with --label_column, or go without labels with --labels none."
    )


def as_transcript(value: object, where: str = "") -> str:
    """As written, apart from runs of white space: "007" and "NA" are words."""
    if isinstance(value, (list, dict)):
        raise Misread(f"{where}: the transcript {quoted(value)} is not text. Name another column with --text_column.")
    return " ".join(as_text(value).split())


def as_rating(value: object, where: str) -> float | None:
    """A blank cell is no rating. A decimal comma is a decimal point."""
    text = as_text(value)
    if text.lower() in ("", "na", "n/a", "nan", "null"):
        return None
    if math.isnan(number := as_number(text.replace("\u2212", "-"))):
        raise UsageError(f"{where}: the rating {quoted(text)} is not a number. Correct it, or leave the cell empty.")
    return number


def as_number(cell: object) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(as_text(cell).replace(",", "."))):
            return number
    return math.nan


def as_seconds(cell: object) -> float:
    """A number, or a time such as 1:02:03.5."""
    if clock := re.fullmatch(r"(?:(\d{1,3}):)?(\d{1,4}):(\d\d?(?:[.,]\d+)?)", as_text(cell)):
        return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + as_number(clock[3])
    return as_number(cell)


# The usual names of a table's columns.


_FILES = ("file_name", "filename", "file", "path", "file_path", "filepath")
_VIDEOS = ("video_path", "video", "clip", "source")
FILE_NAMES = {
    "picture": (*_FILES, "image_path", "image", "img", "source"),
    "video": (*_FILES, *_VIDEOS),
    "sound": (*_FILES, "audio_filepath", "audio_path", "audio", "wav", *_VIDEOS),
}
TEXT_NAMES = ("text", "target", "transcription", "transcript", "sentence", "normalized_text", "txt", "normalized_txt")
LABEL_NAMES = ("label", "class", "class_name", "category", "labels", "cls", "fine_label")
SPLIT_NAMES = ("split", "set", "subset", "partition", "splits", "data_split", "split_name", "usage", "phase", "fold")
LANGUAGE_NAMES = ("language", "lang", "locale", "text_language", "language_code")
CHANNEL_NAMES = ("channel_selector", "channel", "channel_id", "channel_index", "channel_number", "chan")


@lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().strip("\ufeff\u200b").lower())


def find_column(wanted: Sequence[str], header: Sequence[str]) -> str | None:
    by_key = {column_key(name): name for name in header}
    return next((by_key[key] for key in map(column_key, wanted) if key in by_key), None)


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
