"""The file that names a segmentation's classes, and perhaps gives their numbers or colours."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from ..._messages import some
from ..._text import TextFile
from ...errors import UsageError

_NAMES = re.compile(r"(?i)(class(es|_?names|_?dict)|label_?(map|colou?rs)|id2label)\.(txt|csv|json)|labels\.txt")
_HEADER = {"name", "names", "class", "class_name", "label", "id", "class_id", "index", "value", "r", "g", "b", "color"}
_HEADER |= {"red", "green", "blue", "colour", "hex", "rgb", "number", "pixel_value"}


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
    entries = _from_json("".join(lines), path) if path.suffix.lower() == ".json" else _from_lines(lines)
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


def _from_lines(lines: list[str]) -> list[Entry]:
    lines = [line for line in lines if line.strip(",;\t") and not re.match(r"#(?![0-9a-fA-F]{6}\b)", line)]
    if lines and _is_header(lines):
        lines = lines[1:]
    entries = [_entry(line) for line in lines]
    shapes = {(entry.number is None, entry.colour is None) for entry in entries}
    if len(shapes) > 1 or len({entry.name for entry in entries}) < len(entries):  # such as "grade 1" and "grade 2"
        return [Entry(line.strip(',;"')) for line in lines]
    return entries


def _is_header(lines: list[str]) -> bool:
    words = _words(lines[0].lower())
    if len(words) == 1:  # a class may be called red
        return words[0] in ("name", "names", "class", "class_name", "label")
    return _HEADER.issuperset(words) or (not re.search(r"\d", lines[0]) and bool(re.search("[,;\t]", lines[0])))


def _words(line: str) -> list[str]:
    return re.findall(r"[^\s,;:=\"()\[\]]+", line)


def _entry(line: str) -> Entry:
    words = _words(line)
    numbers = [int(word) for word in words if word.isdecimal()]
    colours = [int(word[1:], 16) for word in words if re.fullmatch("#[0-9a-fA-F]{6}", word)]
    name = " ".join(word for word in words if not re.fullmatch(r"\d+|#[0-9a-fA-F]{6}", word))
    if len(numbers) in (3, 4) and max(numbers[-3:]) < 256:
        colours, numbers = [int.from_bytes(bytes(numbers[-3:]))], numbers[:-3]
    if not name or len(numbers) > 1 or not (numbers or colours):
        return Entry(line.strip(',;"'))
    return Entry(name, numbers[0] if numbers else None, colours[0] if colours else None)
