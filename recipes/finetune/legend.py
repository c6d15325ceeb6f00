"""What the values in a data set's masks mean.

`survey` finds a `Legend` by looking at some of the masks, and at the file that names the classes if there is one.
The legend then turns each mask into classes, and is stored with the export.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from common.errors import Unreadable, UsageError, quoted, some
from common.files import TextFile, replacing
from common.logs import say
from common.run import report
from readers.images import MAX_PIXELS, picture_file
from readers.samples import Sample
from readers.splits import spread
from readers.tables import Header, likeliest_header

IGNORED = -1  # in place of a class

# What stands for a class: the stored number or palette index, the grey that is shown, the colour, or dark and light.
Coding = Literal["number", "grey", "colour", "two tones"]
_GREY = 0x010101


@dataclass(frozen=True)
class Legend:
    names: list[str]
    coding: Coding
    values: list[int]  # in the masks, for each class
    ignored: list[int]
    palette: list[int]  # 0xRRGGBB for each class number, if the masks have colours

    @property
    def numbers(self) -> list[int]:
        """What a predicted mask holds for each class: the masks' own number or, for colours, the class's position."""
        return list(range(len(self.names))) if self.coding == "colour" else self.values

    def spell(self, value: int) -> str:
        return _spelled(value, self.coding)

    def read(self, mask: Sample) -> np.ndarray:
        """Each pixel's position in `names`, or IGNORED."""
        found = _codes(_open_mask(mask), self.coding, mask.file)
        known = np.array([*self.values, *self.ignored])
        order = known.argsort()
        position = order[np.searchsorted(known[order], found).clip(max=len(known) - 1)]
        outside = known[position] != found
        if outside.any():
            value = self.spell(int(found[outside][0]))
            raise Unreadable(mask.file, f"the value {value} is not one of the classes (--classes, --ignore)")
        return np.where(position < len(self.values), position, IGNORED).astype(np.int32)


def _spelled(value: int, coding: Coding) -> str:
    return f"#{value:06x}" if coding == "colour" else str(value)


# Mask files


def _open_mask(mask: Sample) -> Image.Image:
    with picture_file(mask) as file:
        image = Image.open(file)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"more than the limit of {MAX_PIXELS:,} pixels")
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return image


def _has_numbers(image: Image.Image) -> bool:
    return len(image.getbands()) == 1


def _numbers(image: Image.Image) -> np.ndarray:
    """Of an image that `_has_numbers`. One bit a pixel is black and white, like any other mask of 0 and 255."""
    return np.asarray(image.convert("L") if image.mode == "1" else image).round().astype(np.int32)


def _colours(image: Image.Image) -> np.ndarray:
    """0xRRGGBB. What is fully transparent counts as black, whatever is stored under it."""
    rgba = np.asarray(image.convert("RGBA")).astype(np.int32)
    return np.where(rgba[..., 3] > 0, rgba[..., 0] << 16 | rgba[..., 1] << 8 | rgba[..., 2], 0)


def _codes(image: Image.Image, coding: Coding, file: str) -> np.ndarray:
    """One integer for each pixel."""
    if coding == "two tones":
        return 255 * (np.asarray(image.convert("L")) > 127).astype(np.int32)
    if coding == "colour":
        return _colours(image)
    if _has_numbers(image) and (coding == "number" or image.mode != "P"):
        return _numbers(image)
    shown = _colours(image)
    if (shown % _GREY).any():
        raise Unreadable(file, "a mask in colour, whereas the others hold numbers")
    return shown // _GREY


def write_mask(path: Path, values: np.ndarray, palette: Sequence[int]) -> None:
    """A PNG of class numbers. With a `palette`, viewers show each number in its colour."""
    image = Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16))
    if palette:
        image.putpalette(b"".join(colour.to_bytes(3) for colour in palette))
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        image.save(temporary, "PNG")


# The file that names the classes, and perhaps gives their numbers or colours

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
    found = [path for path in found if not report.is_ours(path)]  # a classifier's run may have left a classes.csv
    if len(found) > 1:
        names = some([path.name for path in found])
        raise UsageError(f"each of {names} could name the classes. Choose with --classes.")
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
        repeated = {value for value, count in Counter(values).items() if value and count > 1}
        if twice := [entry.name for entry in entries if getattr(entry, field) in repeated]:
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
    if not lines:
        return []
    early = lines[:5]  # a title may stand above the header
    header = likeliest_header(early, _has_colour_columns)
    if _has_colour_columns(header.cells):
        return _from_colour_table(header, lines[header.line :], path)
    for number, line in enumerate(early):
        words = set(_words(line.lower()))
        if len(words) > 1 and words <= _HEADER and words & set(_NAME_COLUMNS):
            lines = lines[number:]
            break
    if _is_header(lines[0]):
        lines = lines[1:]
    entries = [_entry(line) for line in lines]
    plain = [line for line, entry in zip(lines, entries, strict=True) if entry.colour is None]
    if plain and len(plain) < len(lines):
        raise UsageError(f"{path}: {quoted(plain[0])} has no colour, as other lines do. Mend or remove that line.")
    shapes = {(entry.number is None, entry.colour is None) for entry in entries}
    if len(shapes) > 1 or len({entry.name for entry in entries}) < len(entries):  # such as "grade 1" and "grade 2"
        return [Entry(line.strip(',;"')) for line in lines]
    return entries


def _columns(cells: list[str]) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    return [name[0] if name in ("red", "green", "blue") else name for name in names]


def _has_colour_columns(cells: list[str]) -> bool:
    return {"r", "g", "b"} <= set(_columns(cells))


def _from_colour_table(header: Header, lines: list[str], path: Path) -> list[Entry]:
    """Spreadsheets may write 128 as 128.0. Cells beyond the header are someone's notes."""
    columns = _columns(header.cells)
    numbered = [column for column in columns if column in _NUMBER_COLUMNS][:1]
    others = [column for column in columns if column not in ("r", "g", "b", *numbered)]
    named = [column for column in others if column in _NAME_COLUMNS] or others
    entries = []
    for cells in csv.reader(lines, delimiter=header.delimiter):
        row = dict(zip(columns, map(str.strip, cells), strict=False))
        try:
            red, green, blue, *number = (_whole(row[column]) for column in ["r", "g", "b", *numbered])
            colour = int.from_bytes(bytes([red, green, blue]))
        except (KeyError, ValueError):
            line = quoted(header.delimiter.join(cells))
            raise UsageError(f"{path}: {line} does not fit the header. Mend or remove that line.") from None
        name = row.get(named[0], "") if named else ""
        entries.append(Entry(name or f"#{colour:06x}", number[0] if number else None, colour))
    return entries


def _whole(text: str) -> int:
    value = float(text.replace(",", "."))
    if not value.is_integer():
        raise ValueError(text)
    return int(value)


def _is_header(line: str) -> bool:
    words = _words(line.lower())
    if len(words) == 1:  # a class may be called red
        return words[0] in _NAME_COLUMNS
    return _HEADER.issuperset(words) or (not re.search(r"\d", line) and bool(re.search("[,;\t]", line)))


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


# The survey

_SURVEYED = 1000  # masks of each split
_MOST_COLOURS, _MOST_CLASSES = 256, 4096
_NO_CLASS = re.compile(r"(?i)_*(void|ignored?|unlabell?ed)_*")


class _Seen(NamedTuple):
    """What one mask holds."""

    file: str
    training: bool
    lossy: bool
    indexed: bool  # it has a palette
    pixels: dict[tuple[int | None, int], int]  # by the stored number, if there is one, and the colour


def survey(
    train: Sequence[Sample], val: Sequence[Sample], file: Path | None, encoding: str | None, ignore: Sequence[str]
) -> tuple[Legend, list[float]]:
    """The legend, and each class's share of the training pixels. `file` names the classes; `ignore` is --ignore."""
    seen = _look_at(train, training=True) + _look_at(val, training=False)
    if not any(mask.training for mask in seen):
        raise UsageError(f"none of the training masks can be read, such as that of {train[0].file}.")
    entries = read_class_file(file, encoding) if file else []
    coding = _coding(seen, entries)
    counts = [_count(mask, coding) for mask in seen]
    found = sorted(set().union(*counts))
    lossy = [mask.file for mask in seen if mask.lossy]
    if lossy and coding != "two tones":
        raise UsageError(f"{lossy[0]} is a JPEG, whose compression has blurred the classes. Save the masks as PNG.")

    classes = _named(entries, coding, found)
    if entries and not classes:
        say(f"note: {file} does not say which colour is which class, so they are called by their colours")
    ignored = _ignored(ignore, coding, found, classes, seen)
    spelled = {value: _spelled(value, coding) for value in found}
    kept = {value: name for value, name in (classes or spelled).items() if value not in ignored}
    legend = Legend(list(kept.values()), coding, list(kept), ignored, _palette(seen, coding, list(kept)))
    _check(legend, seen, counts, file)

    pixels = sum((count for count, mask in zip(counts, seen, strict=True) if mask.training), Counter[int]())
    total = max(1, sum(pixels[value] for value in kept))
    shares = [pixels[value] / total for value in kept]
    _describe(legend, shares, file if classes else None)
    return legend, shares


def _look_at(samples: Sequence[Sample], training: bool) -> list[_Seen]:
    seen = []
    for mask in [sample.mask for sample in spread(samples, _SURVEYED) if sample.mask]:
        with suppress(Unreadable):  # it is listed when it is needed
            image = _open_mask(mask)
            pixels = _histogram(image)
            if len(pixels) > _MOST_CLASSES and image.format != "JPEG":
                raise UsageError(f"{mask.file} has {len(pixels)} values, so it is no mask of classes. Check --masks.")
            kept = dict(Counter(pixels).most_common(_MOST_CLASSES))
            seen.append(_Seen(mask.file, training, image.format == "JPEG", image.mode == "P", kept))
    return seen


def _histogram(image: Image.Image) -> dict[tuple[int | None, int], int]:
    """See `_Seen.pixels`."""
    if not _has_numbers(image):
        shown, counts = np.unique(_colours(image), return_counts=True)
        return {(None, colour): count for colour, count in zip(shown.tolist(), counts.tolist(), strict=True)}
    stored, counts = np.unique(_numbers(image), return_counts=True)
    if image.mode == "P":
        table = np.zeros(768, np.int32)
        palette = image.getpalette() or []
        table[: len(palette)] = palette
        shown = table.reshape(256, 3)[stored] @ np.array([1 << 16, 1 << 8, 1])
    else:
        shown = stored * _GREY
    return dict(zip(zip(stored.tolist(), shown.tolist(), strict=True), counts.tolist(), strict=True))


def _coding(seen: list[_Seen], entries: list[Entry]) -> Coding:
    pixels = sum((Counter(mask.pixels) for mask in seen), Counter[tuple[int | None, int]]())
    shown = {colour for _, colour in pixels}
    grey = all(colour % _GREY == 0 for colour in shown)
    if _is_blurred_black_and_white(pixels):
        return "two tones"
    stated = {entry.colour for entry in entries}
    mostly_stated = 2 * sum(count for (_, colour), count in pixels.items() if colour in stated) > pixels.total()
    if mostly_stated and len(shown & stated) > 1 and not (grey and len(shown - stated) > 1):  # black is number 0, too
        return "colour"
    # An optimiser gives each file a palette of its own, in which an index means nothing.
    indexed = {pair for mask in seen if mask.indexed for pair in mask.pixels}
    plain = {number for mask in seen if not mask.indexed for number, _ in mask.pixels}
    one_palette = len({number for number, _ in indexed}) == len(indexed)
    if one_palette and None not in plain and not (grey and plain and any(n != c // _GREY for n, c in indexed)):
        return "number"
    return "grey" if grey else "colour"


def _is_blurred_black_and_white(pixels: Counter[tuple[int | None, int]]) -> bool:
    """As JPEG or smooth resizing leaves a mask of two classes."""
    greens = Counter[int]()
    for (_, colour), count in pixels.items():
        greens[colour >> 8 & 255 if colour <= 0xFFFFFF else 128] += count
    extreme = sum(count for value, count in greens.items() if not 8 <= value < 248)
    return sum(224 <= value < 255 for value in greens) > 4 and extreme > 0.9 * greens.total()


def _count(mask: _Seen, coding: Coding) -> Counter[int]:
    """Its pixels, by the value that `_codes` gives them."""
    counts = Counter[int]()
    for (number, colour), count in mask.pixels.items():
        tone = 255 if (colour >> 8 & 255) > 127 else 0  # by its green
        values = {"number": number or 0, "grey": colour // _GREY, "colour": colour, "two tones": tone}
        counts[values[coding]] += count
    return counts


def _are_grey_levels(values: Sequence[int]) -> bool:
    """Such as 0 and 255, or 0, 128 and 255: spread out to be seen, so that white is a class like the others."""
    others = [value for value in values if value != 255]
    gaps = np.diff([*others, 255])
    return 255 in values and bool(others) and (others == [0] or (len(others) > 1 and min(gaps) >= 16))


def _named(entries: list[Entry], coding: Coding, found: list[int]) -> dict[int, str]:
    """By value. Empty if the class file does not say."""
    if coding == "colour":
        ordered = sorted(entries, key=lambda entry: entry.number or 0)
        return {entry.colour: entry.name for entry in ordered if entry.colour is not None}
    stated = {index if e.number is None else e.number: e.name for index, e in enumerate(entries)}
    counted_from_1 = [value for value in found if value != 255] == list(range(1, len(entries) + 1))
    if list(stated) == list(range(len(entries))) and len(found) == len(entries) and _are_grey_levels(found):
        return dict(zip(found, stated.values(), strict=True))
    if entries and entries[0].number is None and counted_from_1:
        return {number + 1: name for number, name in stated.items()}
    return dict(sorted(stated.items()))


def _ignored(
    wanted: Sequence[str], coding: Coding, found: list[int], classes: dict[int, str], seen: list[_Seen]
) -> list[int]:
    ignored = set[int]()
    for word in wanted:
        if word.lower() == "auto":
            ignored |= {value for value, name in classes.items() if _NO_CLASS.fullmatch(name)}
            is_class = 255 in classes if classes else _are_grey_levels(found)
            if coding != "colour" and not is_class:
                ignored.add(255)
        elif word in classes.values():
            ignored |= {value for value, name in classes.items() if name == word}
        elif re.fullmatch("#?[0-9a-fA-F]{6}", word) and (coding == "colour" or any(mask.indexed for mask in seen)):
            colour = int(word.lstrip("#"), 16)
            numbered = {n for mask in seen for n, shown in mask.pixels if shown == colour and n is not None}
            ignored |= {colour} if coding == "colour" else numbered
        elif re.fullmatch(r"-?\d+(,-?\d+)*", word) and coding != "colour":
            ignored |= set(map(int, word.split(",")))
        elif word.lower() != "none":
            example = "a colour such as e0e0c0" if coding == "colour" else "a number such as 255"
            raise UsageError(f"--ignore {quoted(word)} fits nothing in these masks. Give {example}, or a class's name.")
    return sorted(ignored)


def _palette(seen: list[_Seen], coding: Coding, values: list[int]) -> list[int]:
    if coding == "colour":
        return values
    shown = {number: colour for mask in seen if mask.indexed for number, colour in mask.pixels}
    if coding != "number" or not shown or max(values, default=0) > 255:
        return []
    return [shown.get(number, 0) for number in range(max(values, default=0) + 1)]


def _check(legend: Legend, seen: list[_Seen], counts: list[Counter[int]], file: Path | None) -> None:
    known = {*legend.values, *legend.ignored}
    strays = {mask.file: count.keys() - known for mask, count in zip(seen, counts, strict=True) if count.keys() - known}
    if 2 * len(strays) > len(seen):
        name, values = next(iter(strays.items()))
        raise UsageError(
            f"{name} holds {some([legend.spell(value) for value in sorted(values)], 3)}, which {file} does not list, "
            f"and {len(strays) - 1} other masks hold such values. Add them there, or to --ignore."
        )
    if len(legend.names) < 2:
        raise UsageError(f"the masks, such as {seen[0].file}, hold fewer than two classes. Check --masks and --ignore.")
    if len(legend.names) > (_MOST_COLOURS if legend.coding == "colour" else _MOST_CLASSES):
        raise UsageError(
            f"the masks, such as {seen[0].file}, hold {len(legend.names)} values. "
            "Were they resized smoothly? Save them with one exact value for each class."
        )


def _describe(legend: Legend, shares: list[float], file: Path | None) -> None:
    codings = {"number": "numbers", "grey": "grey levels", "colour": "colours", "two tones": "dark and light"}
    ignored = some([legend.spell(value) for value in legend.ignored]) or "nothing"
    source = f"named in {file}" if file else "as found in the masks"
    say(f"masks: {codings[legend.coding]}, {len(shares)} classes {source} (--classes); ignoring {ignored} (--ignore)")
    listed = []
    for name, value, share in zip(legend.names, legend.values, shares, strict=True):
        listed.append(f"{legend.spell(value)} {name} ({share:.1%})" if file else f"{name} ({share:.1%})")
    say(f"  of the training pixels: {some(listed, 20)}")
