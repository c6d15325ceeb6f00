"""What a table's columns mean: which has the labels, the splits or the times, and what each of its cells says."""

import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from common.errors import Misread, UsageError, clipped, quoted, some
from readers.layout import nfc, split_named
from readers.masks import MASK_NAME
from readers.reading import Notes, Reading, tell
from readers.samples import Sample
from readers.tables import Row, Table, column_key, find_column

# Which column is which

_FILES = ("file_name", "filename", "file", "path", "file_path", "filepath")
_VIDEOS = ("video_path", "video", "clip", "source")
_FILE_NAMES = {
    "picture": (*_FILES, "image_path", "image", "img", "source"),
    "video": (*_FILES, *_VIDEOS),
    "sound": (*_FILES, "audio_filepath", "audio_path", "audio", "wav", *_VIDEOS),
}
TEXT_NAMES = ("text", "target", "transcription", "transcript", "sentence", "normalized_text", "txt", "normalized_txt")
LABEL_NAMES = ("label", "class", "class_name", "category", "labels", "cls", "fine_label")
_SPLIT_NAMES = ("split", "set", "subset", "partition", "splits", "data_split", "split_name", "usage", "phase", "fold")
_SURELY_SPLITS = ("partition", "splits", "data_split", "split_name")  # whatever they hold, as `split` is
_LANGUAGE_NAMES = ("language", "lang", "locale", "text_language", "language_code")
_TAG_NAMES = ("emo_target", "event_target", "with_or_wo_itn")
_CHANNEL_NAMES = ("channel_selector", "channel", "channel_id", "channel_index", "channel_number", "chan")
_YES, _NO = ("1", "1.0", "true", "yes", "y"), ("0", "0.0", "false", "no", "n")
_MOST_VALUES = 40  # that a column of splits or channels can have


def file_columns(reading: Reading) -> Sequence[str]:
    """The names that the column of files may have."""
    return [column_key(reading.file_column)] if reading.file_column else _FILE_NAMES[reading.kind]


def text_and_label_columns(reading: Reading) -> list[str]:
    """The names that those may have. A list in one of them has to be seen, so that it can be refused."""
    usual = [*LABEL_NAMES, *TEXT_NAMES, *reading.text_columns]
    return [*usual, reading.label_column] if reading.label_column else usual


def mask_column(table: Table, reading: Reading) -> str | None:
    """One that is named like masks or, failing that, the one other column of pictures."""
    if not reading.masks:
        return None
    if reading.masks != "auto":
        return find_column([reading.masks], table.header)  # if there is none, it may name a folder
    rows = [row for _, row in islice(table.rows(), 200)]
    file = find_column(file_columns(reading), table.header)
    others = [
        name
        for name in table.header
        if name != file and (name in table.packed or any(reading.wants(as_file_name(row.get(name))) for row in rows))
    ]
    if not file and not table.headed:
        others = others[1:]
    found = [name for name in others if MASK_NAME.fullmatch(column_key(name))]
    if not found and (file or not table.headed):
        found = others
    if len(found) > 1:
        raise Misread(f"each of {some(found)} in {table.name} could hold the masks. Choose with --masks.")
    return found[0] if found else None


class Columns:
    """The role of each column. Go through `survey` once, and then `fill` each sample from its row.

    `named_split` is what the name of a shard says. Unless it `cuts`, a table's times and channels are ignored.
    """

    def __init__(
        self,
        table: Table,
        reading: Reading,
        file: str | None = None,
        mask: str | None = None,
        named_split: str | None = None,
        cuts: bool = True,
    ) -> None:
        self._table, self._kind, self._file, self._mask = table, reading.kind, file, mask
        self._named_split, self._reading = named_split, reading
        self.notes = Notes()  # complete after the survey
        rest = [name for name in table.header if name and name not in (file, mask)]
        texts = reading.text_columns
        self._text = self._named(texts[0], "text") if len(texts) == 1 else find_column(texts, rest)
        self._label = self._named(reading.label_column, "label")
        if not self._label and reading.labels != "none":
            self._label = find_column(LABEL_NAMES, rest)
        if not table.headed and (others := _without_splits(table, rest)):
            if texts and not self._text:
                self._text = others[-1]
            if reading.labels != "none" and not self._label:
                self._label = others[0]
        if texts and not self._text:
            raise missing_column(table, f"{texts[0]!r} of transcripts", "text")
        self._rating = find_column([reading.rating_column], rest) if reading.rating_column else None
        self._group = self._named(reading.group_column, "group")
        self._split = self._named(reading.split_column, "split")
        if not self._group:
            others = [name for name in rest if name not in (self._text, self._label, self._rating, self._split)]
            self._group = find_column(reading.group_names, [name for name in others if not _holds_splits(table, name)])
        self._free = [name for name in rest if name not in (self._text, self._label, self._rating, self._group)]
        cutting = self._free if cuts and reading.kind != "picture" else []
        self._times = _Times(cutting, table.name)
        self._channel = find_column(_CHANNEL_NAMES, cutting)
        self._language = find_column(_LANGUAGE_NAMES, self._free) if reading.kind == "sound" else None
        self._tags = [name for name in self._free if name in _TAG_NAMES and reading.kind == "sound"]

    def _named(self, name: str | None, role: str) -> str | None:
        """A column that a flag names must be there."""
        found = find_column([name], self._table.header) if name else None
        if name and not found:
            raise missing_column(self._table, quoted(name), role)
        return found

    def survey(self) -> Iterator[Row]:
        """Splits and channels are known by their values. It yields the rows, so that a caller can share the pass."""
        first = [row for _, row in islice(self._table.rows(), 20)]
        values: dict[str, set[str]] = {
            name: set()
            for name in self._free
            if name == self._channel
            or column_key(name) in _SPLIT_NAMES
            or _flag_of(name)
            or any(split_named(clipped(as_text(row.get(name)))) for row in first)
        }
        for _, row in self._table.rows():
            for name, seen in values.items():
                if len(seen) <= _MOST_VALUES:
                    seen.add(clipped(as_text(row.get(name))))
            yield row
        if self._channel and not _names_channels(self._channel, values[self._channel], self._table.name):
            self._channel = None
        if self._channel and self._kind == "video":
            raise Misread(f"{self._table.name} picks channels, but a video's are all mixed. Drop {self._channel}.")
        if not self._split and self._reading.splits == "auto":
            self._split = self._split_column(values) or self._column_of_marks(values)
        self._describe()

    def _split_column(self, values: Mapping[str, set[str]]) -> str | None:
        found = []
        for name, seen in values.items():
            splits = set(map(split_named, seen - {""}))
            divides = None not in splits and len(splits) > 1
            if self._named_split:  # the shard's name holds, unless the column divides it further
                fits = divides
            elif column_key(name) in _SPLIT_NAMES:
                fits = column_key(name) == "split" or bool(splits - {None})
            else:
                fits = divides and "train" in splits
            if fits:
                found.append(name)
        if plain := find_column(["split"], found):
            return plain
        if len(found) > 1:
            raise UsageError(f"each of {some(found)} in {self._table.name} names splits. Choose with --split_column.")
        return found[0] if found else None

    def _column_of_marks(self, values: Mapping[str, set[str]]) -> str | None:
        """Such as `is_valid`, if most rows then train. Otherwise it may say which rows are in order."""
        if self._named_split:
            return None
        varied = {name: {cell.lower() for cell in seen} - {""} for name, seen in values.items() if len(seen) > 1}
        marks = [name for name, seen in varied.items() if _flag_of(name) and seen <= {*_YES, *_NO}]
        if len(marks) == 1:
            splits = Counter(self._split_in(marks[0], row, "") for _, row in self._table.rows())
            if 2 * splits["train"] >= splits.total():
                return marks[0]
        coded = [name for name in varied if column_key(name) in _SURELY_SPLITS and "".join(varied[name]).isdigit()]
        if marks or coded:
            remedy = "name it with --split_column" if marks else "write train, val or test in it"
            question = f"does the column {some(marks or coded)} of {self._table.name} give the splits?"
            self._reading.doubt(f"{question} If so, {remedy}. If not, add --splits none.")
        return None

    def _describe(self) -> None:
        columns = {
            "file": self._file,
            "mask": self._mask,
            "label": self._label,
            "text": self._text,
            "language": self._language,
            **{name.removesuffix("_target"): name for name in self._tags},
            "rating": self._rating,
            "split": self._split,
            "group": self._group,
            "start": self._times.start,
            "end": self._times.end,
            "length": self._times.length,
            "channel from 0": self._channel,
        }
        self.notes.roles |= {role for role, name in columns.items() if name}
        used = [name if name == role else f"{clipped(name)} ({role})" for role, name in columns.items() if name]
        ignored = [name for name in self._table.header if name and name not in columns.values()]
        line = f"columns used: {', '.join(used) or 'none'}" + (f"; ignored: {some(ignored, 12)}" if ignored else "")
        self.notes.add(line)

    def fill(self, sample: Sample, number: int, row: Row) -> Sample:
        where = f"{self._table.name}, {self._table.unit} {number}"
        if self._label:
            sample.label = _as_label(row.get(self._label), f"{where}: the column {self._label}")
        if self._rating:
            sample.rating = _as_rating(row.get(self._rating), where)
        if self._text:
            sample.text = as_transcript(row.get(self._text), where)
        if self._group:
            sample.group = as_text(row.get(self._group)) or None
        if tags := [tag for name in self._tags if (tag := as_text(row.get(name)).strip("<|> "))]:
            sample.tags = "".join(f"<|{tag}|>" for tag in tags)
        if self._language:
            sample.language = as_text(row.get(self._language)) or None
        if self._channel:
            sample.channel = as_channel(row.get(self._channel))
        sample.split = self._split_in(self._split, row, where) if self._split else self._named_split
        sample.span, seconds = self._times.read(row, where)
        sample.seconds = None if math.isnan(seconds) else seconds
        return sample

    def _split_in(self, column: str, row: Row, where: str) -> str:
        name = as_text(row.get(column)) or "train"
        marked = _flag_of(column)
        if marked and name.lower() in _YES:
            return marked
        if marked and name.lower() in _NO:
            return "val" if marked == "train" else "train"
        if split := split_named(clipped(name)):
            return split
        raise UsageError(f"{where}: split {quoted(name.lower())} is not train, val, test or unused. Rename it.")


def _holds_splits(table: Table, column: str) -> bool:
    """A column called `group` may."""
    return column_key(column) == "group" and not _without_splits(table, [column])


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


# Cells

_LIST = re.compile(r"""\[\s*(['"].*['"]|[\d\s.,-]*)\s*\]""")


def as_text(value: object) -> str:
    """A missing value is empty. A nested one is never spelled out, because it may be of any size."""
    if isinstance(value, (list, dict)):
        return quoted(value)
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else nfc(str(value)).strip()


def as_file_name(cell: object) -> str:
    if isinstance(cell, dict):  # as `datasets` writes a column of media
        cell = cell.get("path")
    return cell.strip() if isinstance(cell, str) else as_text(cell)


def _as_label(value: object, where: str) -> str | None:
    """Labels stay as written, so "007", "1.10" and "NA" survive."""
    text = as_text(value)
    if isinstance(value, (list, dict)) or _LIST.fullmatch(text):
        raise _list_of_labels(where, value)
    return text or None


def _list_of_labels(where: str, value: object) -> Misread:
    return Misread(
        f"{where} has a list of labels, {quoted(value)}, and a sample can have only one. "
        "Name another column with --label_column, or go without labels with --labels none."
    )


def as_transcript(value: object, where: str = "") -> str:
    """As written, apart from runs of white space: "007" and "NA" are words."""
    if isinstance(value, (list, dict)):
        raise Misread(f"{where}: the transcript {quoted(value)} is not text. Name another column with --text_column.")
    return " ".join(as_text(value).split())


def _as_rating(value: object, where: str) -> float | None:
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


def _as_seconds(cell: object) -> float:
    """A number, or a time such as 1:02:03.5."""
    if clock := re.fullmatch(r"(?:(\d{1,3}):)?(\d{1,4}):(\d\d?(?:[.,]\d+)?)", as_text(cell)):
        return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + as_number(clock[3])
    return as_number(cell)


# Labels, once all of them are known


def label_meanings(labels: set[str], source: str, reading: Reading, from_cells: bool) -> dict[str, str | None]:
    """A column of a spreadsheet's "3.0" or "3,0" becomes "3", and --no_label becomes no label."""
    meaning: dict[str, str | None] = {label: label for label in labels}
    if from_cells:
        _refuse_lists(labels, source)
        if all(re.fullmatch(r"-?\d+([.,]0{1,2})?", label) for label in labels):
            meaning = {label: re.split("[.,]", label)[0] for label in labels}
    names, none = set(meaning.values()), reading.no_label
    if none == "auto":
        negative = {name for name in names if name and re.fullmatch(r"-\d+", name)}
        none = "-1" if negative == {"-1"} and names != {"-1", "1"} else None
        if names == {"-1", "0", "1"}:
            question = f"is -1 a class in {source}, beside 0 and 1? If so, add --no_label none, or else --no_label -1."
            reading.doubt(question)
    if none and none in names:
        tell(f"note: the label {none} in {source} is read as no label (--no_label)")
    elif none:
        tell(f"note: --no_label has no effect on {source}, which has no label {quoted(none)}")
    return {label: None if name == none else name for label, name in meaning.items()}


def _refuse_lists(labels: set[str], source: str) -> None:
    """Such as "cat;dog" beside "cat". Commas and spaces occur within names too, so those need more evidence."""
    words = sorted(label for label in labels if re.search(r"\w", label))  # punctuation marks can be classes
    known = set(words)

    def made_of_others(separator: str, enough: Callable[[Iterable[bool]], bool]) -> list[str]:
        parts = {label: {part.strip() for part in re.split(separator, label)} - {""} for label in words}
        return [label for label, each in parts.items() if len(each) > 1 and enough(part in known for part in each)]

    lists = made_of_others("[;|]", any) or made_of_others(r",(?!\d+$)", all)  # "1,5" is a number
    lists = lists or [label for label in words if re.fullmatch(r"\d+( \d+)+", label)]
    if not lists and len(spaced := made_of_others(" ", all)) >= max(3, len(labels) / 10):  # more than a "hot dog"
        lists = spaced
    if lists:
        raise _list_of_labels(source, lists[0])


# Times and channels, which make a row a part of its recording

_TIME = re.compile(
    r"(?:(?:segment|seg|clip|audio|utt|utterance|time|t)_?)?(?P<word>start|begin|onset|from|offset|end|stop|to)"
    r"(?:_?(?:time|timestamp))?"
    r"(?:_?(?:in_)?[(\[]?(?P<unit>s|secs?|seconds?|ms|msec|millis|milliseconds|samples?|frames?)[)\]]?)?"
)
_LENGTHS = {"source_len": 0.01, "duration": 1.0}  # FunASR's and NeMo's, in seconds
_SIDES = {"a": 0, "b": 1, "l": 0, "r": 1, "left": 0, "right": 1}
_MIXED = ("", "average", "mean", "mix", "mono", "stereo", "both", "all", "-1")


class _Times:
    """The columns of times in `header`, in seconds or, if their names say so, in milliseconds."""

    def __init__(self, header: Sequence[str], where: object) -> None:
        found = {name: match for name in header if (match := _TIME.fullmatch(column_key(name)))}
        units = {name: match["unit"] or "" for name, match in found.items()}

        def called(*words: str) -> list[str]:
            return [name for name, match in found.items() if match["word"] in words]

        starts, ends = called("start", "begin", "onset"), called("end", "stop")
        if not starts and called("from") and called("to"):
            starts, ends = called("from"), called("to")
        if starts:
            ends = ends or called("offset")  # after an onset, an offset is the end
        else:
            starts = called("offset")
        self._scales = {name: 0.001 if unit.startswith("m") else 1.0 for name, unit in units.items()}
        counts = {name for name, unit in units.items() if unit.startswith(("sample", "frame"))}
        self.start, self.end = _only_one(starts, counts, where), _only_one(ends, counts, where)
        keys = {column_key(name): name for name in header}
        stated = next((key for key in _LENGTHS if key in keys), "")
        self.length, self._unit = keys.get(stated), _LENGTHS.get(stated, 1.0)
        if self.start and not self.end and not self.length:
            self.length = keys.get("duration_ms") or keys.get("length") or keys.get("dur")
            self._unit = 0.001 if "duration_ms" in keys else 1

    def read(self, row: Row, where: str) -> tuple[tuple[float, float] | None, float]:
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

    def _seconds(self, row: Row, column: str | None, where: str) -> float | None:
        if not column or not (text := as_text(row.get(column))) or as_number(text) == -1:
            return None
        if not (seconds := _as_seconds(text)) >= 0:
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


def _names_channels(column: str, values: Collection[str], where: object) -> bool:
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
