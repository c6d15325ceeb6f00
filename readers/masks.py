"""Which file or cell is the mask of which picture."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice

from common.errors import Misread, quoted, some
from readers.columns import column_key, find_column, nfc
from readers.index import Index, mapped
from readers.layout import MASK_NAME, MEDIA_NAME, without_masks
from readers.reading import Reading
from readers.samples import Sample
from readers.tables import Table
from readers.trees import Folder

_OF_MASKS = r"masks?|seg|segm|segmentations?|gt|ground[-_ ]?truths?|trimaps?|labels?|annot|annotations?"
_OF_PICTURES = r"images?|imgs?|photos?|rgb|input|leftimg8bit|sat"
_MARKED = re.compile(rf"(?i)({_OF_MASKS})[-_. ].+|.+[-_. ]({_OF_MASKS})")
_ROLE_WORDS = re.compile(rf"\b({_OF_MASKS}|{_OF_PICTURES}|gt(fine|coarse) \w+)\b|(?<=\w)annot\b| l$")


class MaskFiles:
    """Pairs a folder's files by their names, apart from the words that say "picture" or "mask"."""

    def __init__(self, tree: Folder, reading: Reading) -> None:
        self._tree, self._reading = tree, reading
        self._word = "" if reading.masks == "auto" else _words(reading.masks or "")
        media = [path for path in tree.paths if reading.wants(path)]
        plain = without_masks(media, Reading(reading.extensions))
        like_masks = {path for path, kept in zip(media, plain, strict=True) if not kept or _is_marked(path)}
        masks = {path for path in media if self._is_named(path)} if self._word else like_masks
        self.pictures = [path for path in media if path not in masks and path not in like_masks]
        # Only folders that both sides have say where a file belongs: train/photos and outlines/train are one place.
        self._shared = self._folder_names(self.pictures) & self._folder_names(masks)
        self._namesakes = Counter(map(self._key, self.pictures))
        self._masks: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in sorted(masks):
            self._masks[self._key(path)].append(path)

    def of(self, picture: str) -> Sample | None:
        found = self._masks.get(key := self._key(picture), [])
        if found and self._namesakes[key] > 1:
            owners = [path for path in self.pictures if self._key(path) == key]
            raise Misread(
                f"{self._tree.where(found[0])} could be the mask of any of {some(owners, 3)}. "
                "Give each picture a name of its own, or list the pairs in a manifest."
            )
        if len(found) > 1:
            raise Misread(
                f"the mask of {self._tree.where(picture)} could be any of {some(found, 3)}. "
                "Name their folder, or the ending of their names, with --masks."
            )
        if found:
            self._reading.tell(f"masks: by name, so {picture} has {found[0]} (--masks overrules that)", topic="masks")
        return self._tree.samples(found)[0] if found else None

    def _is_named(self, path: str) -> bool:
        *folders, stem = map(_words, posixpath.splitext(path)[0].split("/"))
        return f" {self._word} " in f" {' '.join(folders)} " or f" {stem}".endswith(f" {self._word}")

    def _without_roles(self, name: str) -> str:
        words = _ROLE_WORDS.sub("", _words(name))
        if self._word:
            words = f" {words} ".replace(f" {self._word} ", " ")
        return " ".join(words.split())

    def _folder_names(self, paths: Iterable[str]) -> set[str]:
        return {self._without_roles(name) for name in {name for path in paths for name in path.split("/")[:-1]}} - {""}

    def _key(self, path: str) -> tuple[str, ...]:
        *folders, name = map(self._without_roles, posixpath.splitext(path)[0].split("/"))
        return name, *sorted(folder for folder in folders if folder in self._shared)


def _words(name: str) -> str:
    return re.sub(r"[-_. /\\]+", " ", nfc(name).lower()).strip()


def _is_marked(path: str) -> bool:
    """mask_1.png or 1_mask.png, unless it lies among pictures, as a photo of a label may."""
    folder, name = posixpath.split(path)
    among_pictures = MEDIA_NAME.fullmatch(posixpath.basename(folder)) and not name.lower().endswith(".png")
    return bool(_MARKED.fullmatch(posixpath.splitext(name)[0])) and not among_pictures


def mask_column(table: Table, files: Sequence[str], reading: Reading) -> str | None:
    """`files` are the names that the column of pictures could have."""
    if not reading.masks:
        return None
    if reading.masks != "auto":
        return find_column([reading.masks], table.header)  # if there is none, it may name a folder
    rows = [row for _, row in islice(table.rows(), 200)]
    file = find_column(files, table.header)
    others = [
        name
        for name in table.header
        if name != file and (name in table.packed or any(_names_a_picture(row.get(name), reading) for row in rows))
    ]
    if not file and not table.headed:
        others = others[1:]
    found = [name for name in others if MASK_NAME.fullmatch(column_key(name))]
    if not found and (file or not table.headed):
        found = others
    if len(found) > 1:
        raise Misread(f"each of {some(found)} in {table.name} could hold the masks. Choose with --masks.")
    return found[0] if found else None


def _names_a_picture(cell: object, reading: Reading) -> bool:
    name = cell.get("path") if isinstance(cell, dict) else cell
    return isinstance(name, str) and reading.wants(name.strip())


def require_masks(samples: Index, source: str, reading: Reading) -> Index:
    """A split without any, such as a competition's test set, cannot be scored."""
    with_masks = set(samples.take(samples.filled("mask_name")).counts("split"))
    if not samples.count_filled("mask_name"):
        named = "" if reading.masks == "auto" else f" called {quoted(reading.masks)}"
        raise Misread(
            f"found no masks{named} for the pictures of {source}. Give the folder that holds both images/ and masks/, "
            "or name the masks' folder, file ending or column with --masks."
        )
    for split in samples.counts("split").keys() & {"val", "test"} - with_masks:
        reading.tell(f"warning: the {split} split has no masks, so it is not scored")
    unscored = {"val", "test"} - with_masks
    return samples.with_column("split", mapped(samples.column("split"), lambda s: "unused" if s in unscored else s))
