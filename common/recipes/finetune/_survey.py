"""Finding the legend of a data set's masks, by looking at some of them."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._messages import quoted, some
from ...data.samples import Sample
from ...data.splits import Splits, spread
from ...errors import Unreadable, UsageError
from ...logs import say
from ._class_files import Entry, find_class_file, read_class_file
from ._legend import Legend
from ._mask_files import GREY, Coding, colours, has_numbers, numbers, open_mask

_SURVEYED = 1000  # masks of each split
_MOST_COLOURS, _MOST_CLASSES = 256, 4096
_NO_CLASS = re.compile(r"(?i)_*(void|ignored?|unlabell?ed)_*")


class _Seen(NamedTuple):
    file: str
    training: bool
    lossy: bool
    indexed: bool  # it has a palette
    pixels: dict[tuple[int | None, int], int]  # by the stored number, if there is one, and the colour


def survey(cfg: Any, splits: Splits) -> tuple[Legend, list[float]]:
    """The legend, and each class's share of the training pixels. `cfg` is the script's."""
    seen = _look_at(splits.train, training=True) + _look_at(splits.val, training=False)
    if not any(mask.training for mask in seen):
        raise UsageError(f"none of the training masks can be read, such as that of {splits.train[0].file}.")
    file = Path(cfg.classes) if cfg.classes else find_class_file(cfg.data)
    entries = read_class_file(file, cfg.encoding) if file else []
    coding = _coding(seen, entries)
    counts = [_count(mask, coding) for mask in seen]
    found = sorted(set().union(*counts))
    if coding != "two tones" and (lossy := next((mask.file for mask in seen if mask.lossy), None)):
        raise UsageError(f"{lossy} is a JPEG, whose compression has blurred the classes. Save the masks as PNG.")

    classes = _named(entries, coding, found)
    if entries and not classes:
        say(f"note: {file} does not say which colour is which class, so they are called by their colours")
    ignored = _ignored(cfg.ignore, coding, found, classes, seen)
    spelled = {value: f"#{value:06x}" if coding == "colour" else str(value) for value in found}
    kept = {value: name for value, name in (classes or spelled).items() if value not in ignored}
    legend = Legend(list(kept.values()), coding, list(kept), ignored, _palette(seen, coding, list(kept)))
    _check(legend, seen, counts, file)

    pixels = sum((count for count, mask in zip(counts, seen, strict=True) if mask.training), Counter[int]())
    shares = [pixels[value] / max(1, sum(pixels[each] for each in kept)) for value in kept]
    _describe(legend, shares, file if classes else None)
    return legend, shares


def _look_at(samples: Sequence[Sample], training: bool) -> list[_Seen]:
    seen = []
    for mask in [sample.mask for sample in spread(samples, _SURVEYED) if sample.mask]:
        with suppress(Unreadable):  # it is listed when it is needed
            image = open_mask(mask)
            plain = has_numbers(image)
            values, counts = np.unique(numbers(image) if plain else colours(image), return_counts=True)
            if image.mode == "P":
                table = np.zeros(768, np.int32)
                palette = image.getpalette() or []
                table[: len(palette)] = palette
                shown = table.reshape(256, 3)[values] @ np.array([1 << 16, 1 << 8, 1])
            else:
                shown = values * GREY if plain else values
            keys = zip(values.tolist() if plain else [None] * len(values), shown.tolist(), strict=True)
            pixels = dict(zip(keys, counts.tolist(), strict=True))
            if len(pixels) > _MOST_CLASSES and image.format != "JPEG":
                raise UsageError(f"{mask.file} has {len(pixels)} values, so it is no mask of classes. Check --masks.")
            kept = dict(Counter(pixels).most_common(_MOST_CLASSES))
            seen.append(_Seen(mask.file, training, image.format == "JPEG", image.mode == "P", kept))
    return seen


def _coding(seen: list[_Seen], entries: list[Entry]) -> Coding:
    pixels = sum((Counter(mask.pixels) for mask in seen), Counter[tuple[int | None, int]]())
    shown = {colour for _, colour in pixels}
    grey = all(colour % GREY == 0 for colour in shown)
    if _is_blurred_black_and_white(pixels):
        return "two tones"
    if (
        2 * sum(count for (_, colour), count in pixels.items() if colour in {e.colour for e in entries})
        > pixels.total()
    ):
        stated = {entry.colour for entry in entries}
        if len(shown & stated) > 1 and not (grey and len(shown - stated) > 1):  # black is number 0, too
            return "colour"
    # An optimiser gives each file a palette of its own, in which an index means nothing.
    indexed = {pair for mask in seen if mask.indexed for pair in mask.pixels}
    plain = {number for mask in seen if not mask.indexed for number, _ in mask.pixels}
    one_palette = len({number for number, _ in indexed}) == len(indexed)
    if one_palette and None not in plain and not (grey and plain and any(n != c // GREY for n, c in indexed)):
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
    counts = Counter[int]()
    for (number, colour), count in mask.pixels.items():
        light = 255 * (colour >> 8 & 255 > 127)
        counts[{"number": number or 0, "grey": colour // GREY, "colour": colour, "two tones": light}[coding]] += count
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
            ignored |= set() if coding == "colour" or is_class else {255}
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
