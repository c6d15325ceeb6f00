"""What each column of a table says about its sample."""

import math
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from .._messages import Misread, clipped, quoted, some
from ..errors import UsageError
from ._cells import as_label, as_rating, as_text, as_transcript
from ._columns import CHANNEL_NAMES, LABEL_NAMES, LANGUAGE_NAMES, SPLIT_NAMES, column_key, find_column
from ._reading import Reading
from ._spans import Times, as_channel, names_channels
from ._split_names import split_named
from ._tables import Table
from .samples import Sample

_MOST_VALUES = 40  # that a column of splits or channels can have
_YES_NO = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


class Roles:
    """Use `surveyed_rows` once, and then `fill`. `named_split` is what the name of a shard says."""

    def __init__(
        self,
        table: Table,
        file: str | None,
        reading: Reading,
        named_split: str | None = None,
        cuts: bool = True,
        mask: str | None = None,
    ) -> None:
        self._table, self._file, self._reading, self._named_split = table, file, reading, named_split
        self._mask = mask
        rest = [name for name in table.header if name and name not in (file, mask)]
        wanted = reading.text_columns
        self._text = self._column(wanted[0], "text") if len(wanted) == 1 else find_column(wanted, rest)
        self._label = self._column(reading.label_column, "label")
        if not self._label and reading.labels != "none":
            self._label = find_column(LABEL_NAMES, rest)
        if not table.headed:
            others = _without_splits(table, rest)
            self._text = self._text or (others[-1] if others and wanted else None)
            self._label = self._label or (others[0] if others and reading.labels != "none" else None)
        if wanted and not self._text:
            raise missing_column(table, f"{wanted[0]!r} of transcripts", "text")
        self._rating = find_column([reading.rating_column], rest) if reading.rating_column else None
        self._group = self._column(reading.group_column, "group")
        self._split = self._column(reading.split_column, "split")
        self._free = [name for name in rest if name not in (self._text, self._label, self._rating, self._group)]
        recorded = cuts and reading.kind != "picture"
        self._times = Times(self._free if recorded else [], table.name)
        self._channel = find_column(CHANNEL_NAMES, self._free) if recorded else None
        self._language = find_column(LANGUAGE_NAMES, self._free) if reading.kind == "sound" else None

    def _column(self, name: str | None, role: str) -> str | None:
        if name and not (found := find_column([name], self._table.header)):
            raise missing_column(self._table, quoted(name), role)
        return found if name else None

    def surveyed_rows(self) -> Iterator[Mapping[str, Any]]:
        """The rows. Some columns are known only by their values, which are noted on the way."""
        first = [row for _, row in islice(self._table.rows(), 20)]
        values: dict[str, set[str]] = {
            name: set()
            for name in self._free
            if name == self._channel
            or column_key(name) in SPLIT_NAMES
            or any(split_named(clipped(as_text(row.get(name)))) for row in first)
        }
        for _, row in self._table.rows():
            for name, seen in values.items():
                if len(seen) <= _MOST_VALUES:
                    seen.add(clipped(as_text(row.get(name))))
            yield row
        if self._channel and not names_channels(self._channel, values[self._channel], self._table.name):
            self._channel = None
        if self._channel and self._reading.kind == "video":
            raise Misread(f"{self._table.name} picks channels, but a video's are all mixed. Drop {self._channel}.")
        self._split = self._split or self._split_column({name: seen - {""} for name, seen in values.items()})

    def _split_column(self, values: Mapping[str, set[str]]) -> str | None:
        found = []
        for name, seen in values.items():
            splits = set(map(split_named, seen))
            usual = column_key(name) in SPLIT_NAMES
            if self._named_split:  # the shard's name holds, unless the column divides it further
                fits = None not in splits and len(splits) > 1
            elif usual:
                fits = column_key(name) == "split" or bool(splits - {None})
            else:
                fits = None not in splits and "train" in splits and len(splits) > 1
            found += [name] if fits else []
        if plain := find_column(["split"], found):
            return plain
        if len(found) > 1:
            raise UsageError(f"each of {some(found)} in {self._table.name} names splits. Choose with --split_column.")
        flags = [name for name in self._free if _flag_of(name) or column_key(name) in SPLIT_NAMES[2:5]]
        if flags and not found and not self._named_split:
            self._reading.tell(f"warning: the column {quoted(flags[0])} is ignored. Is it the --split_column?")
        return found[0] if found else None

    def describe(self) -> None:
        columns = {
            "file": self._file,
            "mask": self._mask,
            "label": self._label,
            "text": self._text,
            "language": self._language,
            "rating": self._rating,
            "split": self._split,
            "group": self._group,
            "start": self._times.start,
            "end": self._times.end,
            "length": self._times.length,
            "channel from 0": self._channel,
        }
        self._reading.roles |= {role for role, name in columns.items() if name}
        used = [name if name == role else f"{clipped(name)} ({role})" for role, name in columns.items() if name]
        ignored = [name for name in self._table.header if name and name not in columns.values()]
        line = f"columns used: {', '.join(used) or 'none'}" + (f"; ignored: {some(ignored, 12)}" if ignored else "")
        self._reading.tell(line)

    def fill(self, sample: Sample, number: int, row: Mapping[str, Any]) -> Sample:
        where = f"{self._table.name}, {self._table.unit} {number}"
        if self._label:
            sample.label = as_label(row.get(self._label), f"{where}: the column {self._label}")
        if self._rating:
            sample.rating = as_rating(row.get(self._rating), where)
        if self._text:
            sample.text = as_transcript(row.get(self._text), where)
        if self._group:
            sample.group = as_text(row.get(self._group)) or None
        if self._language:
            sample.language = as_text(row.get(self._language)) or None
        if self._channel:
            sample.channel = as_channel(row.get(self._channel))
        sample.split = self._split_in(self._split, row, where) if self._split else self._named_split
        sample.span, seconds = self._times.read(row, where)
        sample.seconds = None if math.isnan(seconds) else seconds
        return sample

    def _split_in(self, column: str, row: Mapping[str, Any], where: str) -> str:
        name = as_text(row.get(column)) or "train"
        if (meant := _flag_of(column)) and name.lower() in _YES_NO:
            return meant if _YES_NO[name.lower()] else "val" if meant == "train" else "train"
        if split := split_named(clipped(name)):
            return split
        raise UsageError(f"{where}: split {quoted(name.lower())} is not train, val, test or unused. Rename it.")


def _without_splits(table: Table, columns: list[str]) -> list[str]:
    """Drop those that name splits from the first row to the last."""
    maybe = set(columns)
    for _, row in table.rows():
        maybe = {name for name in maybe if split_named(clipped(as_text(row.get(name))))}
        if not maybe:
            break
    return [name for name in columns if name not in maybe]


def _flag_of(column: str) -> str | None:
    """The split that a column such as `is_valid` marks."""
    words = column_key(column).split("_")
    return split_named(words[1]) if len(words) > 1 and words[0] == "is" else None


def missing_column(table: Table, wanted: str, role: str) -> UsageError:
    names = [clipped(name, 24) for name in table.header[:12]]
    return UsageError(f"{table.name} has no column {wanted}; it has {names}. Name one with --{role}_column.")
