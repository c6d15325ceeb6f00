"""The file that names a segmenter's classes, and perhaps gives their numbers or colours."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from common.errors import UsageError, quoted, some
from common.files import TextFile
from common.run import report
from readers.layout import split_named
from readers.tables import TOTAL, column_key, find_column, likeliest_header, records

_FILES = re.compile(r"(?i)_?(class(es|_?names|_?dict)|label_?(map|colou?rs)|id2label)\.(txt|csv|json)|labels\.txt")
_MOST_LINES, _MOST_CHARACTERS = 20_000, 4_000_000


class Entry(NamedTuple):
    name: str
    number: int | None = None
    colour: int | None = None  # 0xRRGGBB


def find_class_file(data: str | None, encoding: str | None) -> Path | None:
    """At the top of the data's folder or beside its manifest; or else in its splits, which must agree."""
    if not data or not Path(data).exists():
        return None
    top = Path(data) if Path(data).is_dir() else Path(data).parent

    def within(folder: Path) -> list[Path]:
        found = sorted(path for path in folder.glob("*") if _FILES.fullmatch(path.name) and path != Path(data))
        return [path for path in found if not report.is_ours(path)]  # a classifier's run may have left a classes.csv

    found = within(top) or [
        path for split in sorted(top.iterdir()) if split_named(split.name) for path in within(split)
    ]
    if len(found) > 1 and len({tuple(read_class_file(path, encoding)) for path in found}) > 1:
        names = some([path.relative_to(top).as_posix() for path in found])
        raise UsageError(f"each of {names} could name the classes, and they differ. Choose with --classes.")
    return found[0] if found else None


def read_class_file(path: Path, encoding: str | None) -> list[Entry]:
    if not path.is_file():
        raise UsageError(f"--classes {path} is not a file. Check the path.")
    lines, size = [], 0
    for line in TextFile(path, lambda: path.open("rb"), encoding).lines():
        lines.append(line.rstrip())
        if (size := size + len(line)) > _MOST_CHARACTERS or len(lines) > _MOST_LINES:
            raise UsageError(f"{path} is past a class file's limit of {_MOST_LINES:,} lines or 4 MB. Check --classes.")
    entries = _from_json("".join(lines), path) if path.suffix.lower() == ".json" else _from_lines(lines, path)
    if len(entries) < 2:
        raise UsageError(f"{path} names fewer than two classes. List them all, also the background, one on each line.")
    for field, free in [("number", (None,)), ("colour", (None, 0))]:  # several kinds of void may all be black
        counts = Counter(getattr(entry, field) for entry in entries if getattr(entry, field) not in free)
        if twice := [entry.name for entry in entries if counts[getattr(entry, field)] > 1]:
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
    lines = ["" if re.match(r"\s*(#(?![0-9a-fA-F]{6}\b|[,;\t])|```|sep=|[,;|\s]*$)", line) else line for line in lines]
    while lines and not lines[-1]:
        lines.pop()
    if lines and _is_total(re.split(r"\s*[,;|\t]\s*", lines[-1].replace('"', "").strip(" "))):
        lines.pop()
    if not any(lines):
        return []
    delimiter, skipped, header = likeliest_header(lines[:10], _is_header)
    follows_a_name = skipped > 1 and lines[skipped - 2] and len(list(filter(None, header))) == 1
    if not _is_header(header) or follows_a_name:
        return _without_header(lines, path)
    file = TextFile(path, lambda: io.BytesIO("\n".join(lines).encode()))
    rows = records(file, skipped, delimiter, quoting=True)
    return list(_under_header([column_key(name) for name in header], [cells for _, cells in rows], delimiter, path))


def _is_total(cells: list[str]) -> bool:
    """A class may be called so too, but then has its number."""
    is_first = TOTAL.fullmatch(cells[0]) and (len(cells) > 1 or not cells[0].islower())
    return bool(is_first or ("" in cells and any(map(TOTAL.fullmatch, cells))))


# A table with a header

_NAMES = ("name", "names", "class_name", "classname", "label_name", "class", "classes", "label", "labels", "category")
_NUMBERS = (
    "id",
    "idx",
    "index",
    "value",
    "number",
    "no",
    "no.",
    "nr",
    "#",
    "code",
    "pixel",
    "grey",
    "gray",
    "int",
    "num",
)
_NUMBER = re.compile(
    rf"((class|label|category|pixel|mask|train|gr[ae]y(scale)?)_?)?({'|'.join(map(re.escape, _NUMBERS))})"
)
_COLOURS = ("color", "colour", "hex", "rgb")
_CHANNELS = (("r", "red"), ("g", "green"), ("b", "blue"))


def _is_header(cells: list[str]) -> bool:
    keys = [key for key in map(column_key, cells) if key]
    if all(find_column(names, keys) for names in _CHANNELS):
        return True
    has_name, has_number = bool(find_column(_NAMES, keys)), any(map(_NUMBER.fullmatch, keys))
    has_values = any(_is_whole(key) or _HEX.search(key) for key in keys)
    return not has_values and (has_name or (has_number and len(keys) > 1))


def _under_header(header: list[str], rows: list[list[str]], delimiter: str, path: Path) -> Iterator[Entry]:
    """Cells beyond the header are someone's notes. Joined files repeat it."""
    rows = [row for row in rows if list(map(column_key, row)) != header]
    columns = {name: [row[i].strip() if i < len(row) else "" for row in rows] for i, name in enumerate(header)}
    channels = [found for names in _CHANNELS if (found := find_column(names, header))]
    channels = channels if len(channels) == 3 else []
    colour = find_column(_COLOURS, header)
    others = [name for name in columns if name not in (*channels, colour) and any(columns[name])]
    whole = [name for name in others if 2 * sum(map(_is_whole, columns[name])) > len(rows)]
    texts = [name for name in others if name not in whole and not _NUMBER.fullmatch(name)]
    distinct = [name for name in texts if len(set(columns[name])) > 0.9 * len(rows)]
    name_column = find_column(_NAMES, distinct) or next(iter(distinct), None) or find_column(_NAMES, texts)
    number_column = _column_of_numbers({name: columns[name] for name in whole}, bool(channels or colour), path)
    if not name_column and not (channels or colour):
        raise UsageError(f"{path} has no column of names among {some(header)}. Call it `name`.")
    for i, row in enumerate(rows):
        try:
            cells = [columns[name][i] for name in channels]
            shown = _colour_in(columns[colour][i])[1] if colour else None
            shown = int.from_bytes(bytes(map(_whole, cells))) if channels else shown
            number = _whole(columns[number_column][i]) if number_column else None
            name = columns[name_column][i] if name_column else ""
            if len(header) == 1:
                name = ", ".join(filter(None, map(str.strip, row)))
            if not name and shown is None:
                raise ValueError
        except ValueError:
            raise UsageError(
                f"{path}: {quoted(delimiter.join(row))} does not fit the header. Mend that line."
            ) from None
        yield Entry(name or f"#{shown:06x}", number, shown)


def _column_of_numbers(columns: dict[str, list[str]], has_colours: bool, path: Path) -> str | None:
    """Among those of whole numbers. One without a name is a data frame's index."""
    named = [name for name in columns if _NUMBER.fullmatch(name)] or [name for name in columns if name in _NAMES]
    if len({tuple(columns[name]) for name in named}) == 1:
        return named[0]
    distinct = [name for name, cells in columns.items() if len(set(cells)) == len(cells)]
    unsure = named or [name for name in distinct if name or columns[name] != list(map(str, range(len(columns[name]))))]
    if has_colours and not named:  # then counts of pixels are no reason to ask
        unsure = [name for name in unsure if all(_whole(cell) < 256 for cell in filter(_is_whole, columns[name]))]
    if unsure:
        names = some([name or "the unnamed one" for name in unsure])
        raise UsageError(f"in {path}, do the masks hold the values of {names}? Call that column `id`, and no other.")
    return None


def _whole(text: str) -> int:
    """Spreadsheets may write 128 as 128.0."""
    value = float(text.replace(",", ".").replace("\u2212", "-"))
    if not value.is_integer():
        raise ValueError(text)
    return int(value)


def _is_whole(text: str) -> bool:
    return bool(re.fullmatch(r"[-\u2212]?\d{1,9}([.,]0+)?", text))


# Lines without a header: a name, perhaps with a colour, and perhaps with a number before or after it

_BETWEEN = ' \t,;:=|"()[]'
_GAP, _WHOLE = f"[{re.escape(_BETWEEN)}]{{1,40}}", r"-?\d{1,9}(?:\.0+)?"
_HEX = re.compile(r"#([0-9a-fA-F]{6})\b")
_RGB = re.compile(rf"(?<![\w.-])({_WHOLE}){_GAP}({_WHOLE}){_GAP}({_WHOLE})(?![\w.]|{_GAP}{_WHOLE}(?![\w.]))")
_LEADING = re.compile(
    rf"(?i)(class |label |\[)?(?P<number>{_WHOLE})(?P<gap>(\.| ->?)?{_GAP}|[._-])(?P<name>.*[^\W\d].*)"
)
_TRAILING = re.compile(rf"(?P<name>.*[^\W\d].*?)(?P<gap>{_GAP})(?P<number>{_WHOLE})[)\]]?")
_WITH_OPACITY = re.compile(r"(\d+\s+\D.*(\s+\d+){3})\s+(0|255)")  # as medical viewers list their labels
_LONGEST_LINE = 1000


def _colour_in(line: str) -> tuple[str, int | None]:
    """The line without its colour, and that."""
    if match := _HEX.search(line):
        colour = int(match[1], 16)
    elif (match := _RGB.search(line)) and all(0 <= _whole(each) < 256 for each in match.groups()):
        colour = int.from_bytes(bytes(map(_whole, match.groups())))
    else:
        return line, None
    return f"{line[: match.start()]} {line[match.end() :]}".strip(_BETWEEN), colour


def _without_header(lines: list[str], path: Path) -> list[Entry]:
    def refuse(line: str, problem: str) -> UsageError:
        return UsageError(f"{path}: {quoted(line)} {problem}. Mend or remove that line.")

    filled = [line.partition(" # ")[0].strip().strip(',;"') for line in lines if line]
    if long := [line for line in filled if len(line) > _LONGEST_LINE]:
        raise refuse(long[0], f"is longer than the limit of {_LONGEST_LINE:,} characters")
    if set(re.split(r"[\s:=]+", filled[0].lower())) <= {*_NAMES, *_NUMBERS, *"rgb", *_COLOURS} and " " in filled[0]:
        filled.pop(0)  # a header, in words
    if all(map(_WITH_OPACITY.fullmatch, filled)):
        filled = [line.rsplit(maxsplit=1)[0] for line in filled]
    title = _title_of(lines)
    if title and len(filled) > 1 and not re.search(r"\d", title) and all(re.search(r"\d", each) for each in filled[1:]):
        filled, title = filled[1:], None  # the others state what they stand for
    texts, colours = zip(*map(_colour_in, filled), strict=True) if filled else ((), ())
    plain = [line for line, colour in zip(filled, colours, strict=True) if colour is None]
    if plain and len(plain) < len(filled):
        raise refuse(plain[0], "has no colour, as other lines do")
    for pattern in (_LEADING, _TRAILING):
        matches = [pattern.fullmatch(text) for text in texts]
        names = [_name_in(match) for match in matches if match]
        if 2 * len(names) < len(texts) or len(set(names)) < 0.8 * len(names):  # as in "grade 1" and "grade 2"
            continue
        if len(names) < len(texts):
            raise refuse(filled[matches.index(None)], "has no number, as other lines do")
        numbers = [_whole(match["number"]) for match in matches if match]
        return list(map(Entry, names, numbers, colours))
    if plain and title:
        raise refuse(title, "may be a title, which would shift every name")
    if plain and len({re.sub(r"\d+", "", text) for text in texts if re.search(r"\b\d+\b", text)}) == len(texts):
        raise refuse(texts[0], "has a number, as all lines do, but not first or last")
    if plain and (several := [text for text in texts if len(re.findall(rf"[,;\t|] *{_WHOLE}\b", text)) > 1]):
        raise refuse(several[0], "has several numbers, and no header says which the masks hold")
    return [Entry(text or f"#{colour:06x}", None, colour) for text, colour in zip(texts, colours, strict=True)]


def _name_in(match: re.Match[str]) -> str:
    """In `0,sky,a description`, the name is one cell."""
    delimiter = next((each for each in "\t;|," if each in match["gap"]), None)
    name = match["name"]
    if delimiter and match.re is _LEADING:
        name = name.partition('"' if match["gap"].endswith('"') else delimiter)[0]
    return name.strip(' \t,;:=|"').removesuffix(" -")


def _title_of(lines: Sequence[str]) -> str | None:
    """A first line that ends in a colon, or that a gap sets apart from a list without gaps."""
    blocks = "\n".join(lines).strip("\n").replace("\n\n\n", "\n\n").split("\n\n")
    first = blocks[0].partition("\n")[0]
    is_apart = len(blocks) == 2 and blocks[0].count("\n") < min(2, blocks[1].count("\n"))
    if first.lower().strip("_") == "background":
        return None
    return first if is_apart or first.rstrip(",;\t").endswith(":") else None
