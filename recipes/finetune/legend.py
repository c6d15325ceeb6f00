"""What the values in a data set's masks mean.

`survey` finds a `Legend` by looking at some of the masks, and at the file that names the classes if there is one.
The legend then turns each mask into classes, and is stored with the export.
"""

import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from common.errors import Unreadable, UsageError, quoted, some
from common.files import replacing
from common.logs import say
from readers.images import MAX_PIXELS, picture_file
from readers.samples import Sample
from readers.splits import spread
from recipes.finetune.class_file import Entry, read_class_file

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

    def read(self, mask: Sample, size: tuple[int, int]) -> np.ndarray:
        """Each pixel's position in `names`, or IGNORED. `size` is that of its picture."""
        image = _open_mask(mask, size)
        known = np.array([*self.values, *self.ignored])
        order = known.argsort()
        parts = []
        for strip in _strips(image):
            found = _codes(strip, self.coding, mask.file)
            position = order[np.searchsorted(known[order], found).clip(max=len(known) - 1)]
            outside = known[position] != found
            if outside.any():
                value = self.spell(int(found[outside][0]))
                raise Unreadable(mask.file, f"the value {value} is not one of the classes (--classes, --ignore)")
            parts.append(np.where(position < len(self.values), position, IGNORED).astype(np.int16))
        return np.concatenate(parts)


def _spelled(value: int, coding: Coding) -> str:
    return f"#{value:06x}" if coding == "colour" else str(value)


# Mask files


def _open_mask(mask: Sample, size: Sequence[int]) -> Image.Image:
    """One that does not have its picture's `size`, upright or turned, is not decoded."""
    with picture_file(mask) as file:
        image = Image.open(file)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"more than the limit of {MAX_PIXELS:,} pixels")
        if sorted(image.size) != sorted(size):
            raise ValueError(misfit(image.size, size))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return image


def _strips(image: Image.Image) -> Iterator[Image.Image]:
    """Of whole rows. A photo's mask takes gigabytes as 64-bit numbers."""
    step = max(1, (1 << 21) // image.width)
    for top in range(0, image.height, step):
        yield image.crop((0, top, image.width, min(image.height, top + step)))


def misfit(mask: Sequence[int], picture: Sequence[int]) -> str:
    return f"the mask is {mask[0]}x{mask[1]}, but its picture is {picture[0]}x{picture[1]}"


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


# The survey

_SURVEYED = 1000  # masks of each split
_MOST_COLOURS, _MOST_CLASSES = 256, 4096
_BACKGROUND = re.compile(r"(?i)_*(background|bg)_*")
_NO_CLASS = re.compile(r"(?i)_*(void|ignored?|unlabell?ed)_*")


class _Seen(NamedTuple):
    """What one mask holds."""

    file: str
    training: bool
    lossy: bool
    indexed: bool  # it has a palette
    pixels: dict[tuple[int | None, int], int]  # by the stored number, if there is one, and the colour


class Survey(NamedTuple):
    legend: Legend
    shares: list[float]  # of the training pixels, for each class
    digest: str  # of how many pixels of each value each mask has, which an edit is all but sure to change


def survey(
    train: Sequence[Sample],
    val: Sequence[Sample],
    file: Path | None,
    encoding: str | None,
    ignore: Sequence[str],
    legend: Legend | None = None,
) -> Survey:
    """`file` names the classes, and `ignore` is --ignore. Neither counts if the `legend` is known."""
    seen = _look_at(train, training=True) + _look_at(val, training=False)
    if not any(mask.training for mask in seen):
        raise UsageError(f"no training mask can be read and has its picture's size, such as that of {train[0].file}.")
    legend = legend or _legend(seen, file, read_class_file(file, encoding) if file else [], ignore)
    counts = [_count(mask, legend.coding) for mask in seen]
    _check(legend, seen, counts, file)
    pixels = sum((count for count, mask in zip(counts, seen, strict=True) if mask.training), Counter[int]())
    total = max(1, sum(pixels[value] for value in legend.values))
    shares = [pixels[value] / total for value in legend.values]
    _describe(legend, shares, file if legend.names != list(map(legend.spell, legend.values)) else None)
    exact = [sorted(count.items()) for count, mask in zip(counts, seen, strict=True) if not mask.lossy]
    return Survey(legend, shares, f"{zlib.crc32(repr(exact).encode()):08x}")


def _legend(seen: list[_Seen], file: Path | None, entries: list[Entry], ignore: Sequence[str]) -> Legend:
    coding = _coding(seen, entries)
    found = sorted(set().union(*(_count(mask, coding) for mask in seen)))
    lossy = [mask.file for mask in seen if mask.lossy]
    if lossy and coding != "two tones":
        raise UsageError(f"{lossy[0]} is a JPEG, whose compression has blurred the classes. Save the masks as PNG.")
    numbers = {int(number) for word in ignore for number in word.split(",") if re.fullmatch(r"-?\d+", number)}
    classes = _named(entries, coding, found, numbers, file)
    if entries and not classes:
        say(f"note: {file} does not say which colour is which class, so they are called by their colours")
    ignored = _ignored(ignore, coding, found, classes, seen)
    spelled = {value: _spelled(value, coding) for value in found}
    kept = {value: name for value, name in (classes or spelled).items() if value not in ignored}
    return Legend(list(kept.values()), coding, list(kept), ignored, _palette(seen, coding, list(kept)))


def _look_at(samples: Sequence[Sample], training: bool) -> list[_Seen]:
    seen = []
    for sample, mask in [(sample, sample.mask) for sample in spread(samples, _SURVEYED) if sample.mask]:
        with suppress(Unreadable):  # it is listed when it is needed
            with picture_file(sample) as file:
                size = Image.open(file).size
            image = _open_mask(mask, size)
            pixels = Counter[tuple[int | None, int]]()
            for strip in _strips(image):
                pixels.update(_histogram(strip))
            if len(pixels) > _MOST_CLASSES and image.format != "JPEG":
                raise UsageError(f"{mask.file} has {len(pixels)} values, so it is no mask of classes. Check --masks.")
            kept = dict(pixels.most_common(_MOST_CLASSES))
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


def _named(
    entries: list[Entry], coding: Coding, found: list[int], ignored: set[int], file: Path | None
) -> dict[int, str]:
    """By value. Empty if the class file does not say. `ignored` has the numbers that --ignore gives."""
    if coding == "colour":
        ordered = sorted(entries, key=lambda entry: entry.number or 0)
        return {entry.colour: entry.name for entry in ordered if entry.colour is not None}
    stated = {index if e.number is None else e.number: e.name for index, e in enumerate(entries)}
    if list(stated) == list(range(len(entries))) and len(found) == len(entries) and _are_grey_levels(found):
        return dict(zip(found, stated.values(), strict=True))
    if entries and entries[0].number is None:
        first = _first_number([entry.name for entry in entries], set(found) - ignored - {255}, ignored, file)
        return {number + first: name for number, name in stated.items()}
    return dict(sorted(stated.items()))


def _first_number(names: list[str], values: set[int], ignored: set[int], file: Path | None) -> int:
    """Bare names count from 0 if the masks hold that, and from 1 if they hold the last number that gives."""
    has_first, has_last = 0 in values, len(names) in values
    if has_first and _BACKGROUND.fullmatch(names[1]) and len(names) - 1 not in values:
        raise UsageError(f"{file}: {quoted(names[0])} may be a title. Remove it, or number the names.")
    if has_first != has_last:
        return int(has_last)
    if len(names) in ignored or _BACKGROUND.fullmatch(names[0]) or _NO_CLASS.fullmatch(names[0]):
        return 0
    held = f"both 0 and {len(names)}" if has_first else f"neither 0 nor {len(names)} as a class"
    remedy = f", or leave out the value that has no name: --ignore 0 or --ignore {len(names)}" if has_first else ""
    raise UsageError(
        f"the {len(names)} names in {file} may start at 0 or at 1, as the masks hold {held}. "
        f"Write each one's number before it{remedy}."
    )


def _ignored(
    wanted: Sequence[str], coding: Coding, found: list[int], classes: dict[int, str], seen: list[_Seen]
) -> list[int]:
    ignored = set[int]()
    for word in wanted:
        if word.lower() == "auto":
            ignored |= {value for value, name in classes.items() if _NO_CLASS.fullmatch(name) or value < 0}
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
