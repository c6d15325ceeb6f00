"""The file that names a segmentation's classes, and perhaps gives their numbers or colours."""

import csv
import json
import re
from pathlib import Path
from typing import NamedTuple

from ..._messages import quoted, some
from ..._text import TextFile
from ...errors import UsageError

_NAMES = re.compile(r"(?i)(class(es|_?names|_?dict)|label_?(map|colou?rs)|id2label)\.(txt|csv|json)|labels\.txt")
_NAME_COLUMNS = ("name", "names", "class", "class_name", "label")
_NUMBER_COLUMNS = ("id", "class_id", "index", "value", "number", "pixel_value")
_HEADER = {*_NAME_COLUMNS, *_NUMBER_COLUMNS, "r", "g", "b", "red", "green", "blue", "color", "colour", "hex", "rgb"}


class Entry(NamedTuple):
    name: str
    number: int | None = None
    colour: int | None = None  # 0xRRGGBB


def find_class_file(data: str | None) -> Path | None:
    """At the top of the data's folder, or beside its manifest."""
    if not data:
        return None
    folder = Path(data) if Path(data).is_dir() else Path(data).parent
    found = sorted(path for path in folder.glob("*") if _NAMES.fullmatch(path.name) and path != Path(data))
    if len(found) > 1:
        raise UsageError(
            f"each of {some([path.name for path in found])} could name the classes. Choose with --classes."
        )
    return found[0] if found and Path(data).exists() else None


def read_class_file(path: Path, encoding: str | None) -> list[Entry]:
    if not path.is_file():
        raise UsageError(f"--classes {path} is not a file. Check the path.")
    lines = [line.strip() for line in TextFile(path, lambda: path.open("rb"), encoding).lines()]
    entries = _from_json("".join(lines), path) if path.suffix.lower() == ".json" else _from_lines(lines, path)
    if len(entries) < 2:
        raise UsageError(f"{path} names fewer than two classes. List them all, also the background, one on each line.")
    for field in ("number", "colour"):
        values = [getattr(entry, field) for entry in entries]
        if twice := [e.name for e, value in zip(entries, values, strict=True) if value and values.count(value) > 1]:
            raise UsageError(f"{path} gives {some(twice)} the same {field}. Give each class its own.")
    return entries


def _from_json(text: str, path: Path) -> list[Entry]:
    try:
        content = json.loads(text)
        if isinstance(content, list):
            return [Entry(name.strip()) for name in content]
        if all(isinstance(value, int) for value in content.values()):
            return [Entry(name, number) for name, number in content.items()]
        return [Entry(name.strip(), int(number)) for number, name in content.items()]
    except (ValueError, AttributeError, RecursionError):
        raise UsageError(f'cannot read {path}. Write a list of names, or pairs such as {{"0": "sky"}}.') from None


def _from_lines(lines: list[str], path: Path) -> list[Entry]:
    lines = [line for line in lines if line.strip(",;\t") and not re.match(r"#(?![0-9a-fA-F]{6}\b)|```|sep=", line)]
    for number, line in enumerate(lines[:5]):  # a title may stand above the header
        if (delimiter := re.search("[,;\t]", line)) and {"r", "g", "b"} <= set(_columns(line, delimiter[0])):
            return _from_colour_table(lines[number:], delimiter[0], path)
        if len(words := set(_words(line.lower()))) > 1 and words <= _HEADER and words & set(_NAME_COLUMNS):
            lines = lines[number:]
            break
    if lines and _is_header(lines):
        lines = lines[1:]
    entries = [_entry(line) for line in lines]
    plain = [line for line, entry in zip(lines, entries, strict=True) if entry.colour is None]
    if plain and len(plain) < len(lines):
        raise UsageError(f"{path}: {quoted(plain[0])} has no colour, as other lines do. Mend or remove that line.")
    shapes = {(entry.number is None, entry.colour is None) for entry in entries}
    if len(shapes) > 1 or len({entry.name for entry in entries}) < len(entries):  # such as "grade 1" and "grade 2"
        return [Entry(line.strip(',;"')) for line in lines]
    return entries


def _columns(header: str, delimiter: str) -> list[str]:
    names = [cell.strip().lower() for cell in next(csv.reader([header], delimiter=delimiter))]
    return [name[0] if name in ("red", "green", "blue") else name for name in names]


def _from_colour_table(lines: list[str], delimiter: str, path: Path) -> list[Entry]:
    """Its header says which cell is which. Spreadsheets may write 128 as 128.0."""
    columns, entries = _columns(lines[0], delimiter), []
    numbered = [column for column in columns if column in _NUMBER_COLUMNS][:1]
    others = [column for column in columns if column not in ("r", "g", "b", *numbered)]
    named = [column for column in others if column in _NAME_COLUMNS] or others
    for cells in csv.reader(lines[1:], delimiter=delimiter):
        row = dict(zip(columns, map(str.strip, cells), strict=False))
        try:
            red, green, blue, *number = (_whole(row[column]) for column in ["r", "g", "b", *numbered])
            colour = int.from_bytes(bytes([red, green, blue]))
        except (KeyError, ValueError):
            line = quoted(delimiter.join(cells))
            raise UsageError(f"{path}: {line} does not fit the header. Mend or remove that line.") from None
        name = row.get(named[0], "") if named else ""
        entries.append(Entry(name or f"#{colour:06x}", number[0] if number else None, colour))
    return entries


def _whole(text: str) -> int:
    if not (value := float(text.replace(",", "."))).is_integer():
        raise ValueError(text)
    return int(value)


def _is_header(lines: list[str]) -> bool:
    words = _words(lines[0].lower())
    if len(words) == 1:  # a class may be called red
        return words[0] in _NAME_COLUMNS
    return _HEADER.issuperset(words) or (not re.search(r"\d", lines[0]) and bool(re.search("[,;\t]", lines[0])))


def _words(line: str) -> list[str]:
    return re.findall(r"[^\s,;:=\"()\[\]]+", line)


def _entry(line: str) -> Entry:
    words = [word.removesuffix(".0") if re.fullmatch(r"\d+\.0", word) else word for word in _words(line)]
    numbers = [int(word) for word in words if word.isdecimal()]
    colours = [int(word[1:], 16) for word in words if re.fullmatch("#[0-9a-fA-F]{6}", word)]
    name = " ".join(word for word in words if not re.fullmatch(r"\d+|#[0-9a-fA-F]{6}", word))
    if len(numbers) in (3, 4) and max(numbers[-3:]) < 256:
        colours, numbers = [int.from_bytes(bytes(numbers[-3:]))], numbers[:-3]
    if not name or len(numbers) > 1 or not (numbers or colours):
        return Entry(line.strip(',;"'))
    return Entry(name, numbers[0] if numbers else None, colours[0] if colours else None)
