"""Which of a folder's pictures are masks, and which picture each belongs to."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from common.errors import Misread, some
from readers.layout import MEDIA_NAME, FolderPath, folder_of, nfc, split_named, split_of_shard, stem_of
from readers.reading import Notes, Reading
from readers.samples import Sample
from readers.trees import Folder

_MASKS = r"masks?|seg|segm|segmentations?|gt|ground[-_ ]?truths?|trimaps?|labels?|annot|annotations?"
_MAPS = rf"{_MASKS}|depths?"  # a depth map is no sample either, but its name does not make it a picture's mask
_PICTURES = r"images?|imgs?|photos?|rgb|input|leftimg8bit|sat"
# For a folder or a column.
MASK_NAME = re.compile(rf"(?i)(.*[-_ ]|train|val|test|pixel)?({_MAPS}|ann|gtFine|gtCoarse)(class|object|[-_ ].*)?")
_MASK_ENDING = re.compile(rf"(?i)[-_. ]({_MAPS})$")
_MARKED = re.compile(rf"(?i)({_MASKS})[-_. ].+|.+[-_. ]({_MASKS})")
_PREVIEWS = re.compile(r"(?i)(visuali[sz]ations?|viz|overlays?|previews?)/")
_ROLE_WORDS = re.compile(rf"\b({_MASKS}|{_PICTURES}|gt(fine|coarse) \w+)\b|(?<=\w)annot\b| l$")

# Telling masks from pictures


_Evidence = Literal["maybe", "likely", "one for each"]


class Masks(NamedTuple):
    paths: set[str]
    doubtful: list[str]  # those of them that may as well be samples, such as the photos of a class `torn_label`


def find_masks(paths: Sequence[str], expected: bool) -> Masks:
    """Those in a folder of masks, and those such as 1_mask.png beside 1.jpg.

    Where masks are `expected`, a name such as mask_1.png is enough by itself.
    """
    if not re.search(f"{_MAPS}|ann", "\n".join(paths).lower()):  # a quick look spares most data the slow one
        return Masks(set(), [])
    stems: dict[FolderPath, set[str]] = defaultdict(set)
    for path in paths:
        stems[folder_of(path)].add(stem_of(path))
    folders = _mask_folders(stems)
    evidence: dict[str, _Evidence] = {}
    for path in paths:
        folder, stem = folder_of(path), stem_of(path)
        ending = _MASK_ENDING.search(stem)
        if folder in folders:
            evidence[path] = folders[folder]
        elif (ending and stem[: ending.start()] in stems[folder]) or (expected and _is_marked(path)):
            evidence[path] = "one for each" if ending else "likely"
    if 3 * len(evidence) < len(paths):  # as with ski_mask.jpg beside ski.jpg, among other photos
        evidence = {path: "likely" if kind == "one for each" else kind for path, kind in evidence.items()}
    is_jpeg = {path for path in evidence if path.lower().endswith((".jpg", ".jpeg"))}
    doubtful = [path for path, kind in evidence.items() if kind == "maybe" or (kind == "likely" and path in is_jpeg)]
    return Masks(set(evidence), doubtful)


def _mask_folders(stems: dict[FolderPath, set[str]]) -> dict[FolderPath, _Evidence]:
    """Those of `stems`, which has the files of each folder, that are a folder of masks or lie below one."""
    named = {folder[: depth + 1] for folder in stems for depth, name in enumerate(folder) if MASK_NAME.fullmatch(name)}
    below: dict[FolderPath, list[FolderPath]] = {folder[:-1]: [] for folder in named}  # by the parents of those
    for folder in stems:
        for depth in range(len(folder) + 1):
            if folder[:depth] in below:
                below[folder[:depth]].append(folder)
    tops = {folder: kind for folder in named if (kind := _evidence(folder, below[folder[:-1]], stems))}
    return {f: tops[f[:depth]] for f in stems for depth in range(len(f), 0, -1) if f[:depth] in tops}


def _evidence(folder: FolderPath, nearby: list[FolderPath], stems: dict[FolderPath, set[str]]) -> _Evidence | None:
    """That it holds masks. `mask` beside `no_mask`, or beside `cat` and `dog`, is a class."""
    depth = len(folder) - 1
    others = [f for f in nearby if len(f) == depth or not MASK_NAME.fullmatch(f[depth])]
    siblings = {f[depth] for f in others if len(f) > depth}
    classes = [name for name in siblings if not (MEDIA_NAME.fullmatch(name) or split_named(name))]
    if len(classes) > 1 or (classes and (folder[-1].lower() == "mask" or "mask" in classes[0].lower())):
        return None
    pictures = set().union(*(stems[f] for f in others))
    masks = [stem for f in nearby if f[: depth + 1] == folder for stem in stems[f]]
    paired = sum(stem in pictures or re.sub(r"[-_.][^-_.]*$", "", stem) in pictures for stem in masks)
    beside_pictures = all(map(MEDIA_NAME.fullmatch, siblings))
    if 2 * paired <= len(masks):
        return "likely" if siblings and beside_pictures else None
    of_a_split = not classes and split_of_shard(folder[-1].lower().replace("annot", "")) is not None
    says_so = all(map(_MASK_ENDING.search, masks)) or any(re.search(rf"(?i)[-_ ]({_PICTURES})$", c) for c in classes)
    return "one for each" if beside_pictures or of_a_split or says_so else "maybe"


def _is_marked(path: str) -> bool:
    """mask_1.png or 1_mask.png, unless it lies among pictures, as a photo of a label may."""
    folder, name = posixpath.split(path)
    among_pictures = MEDIA_NAME.fullmatch(posixpath.basename(folder)) and not name.lower().endswith(".png")
    return bool(_MARKED.fullmatch(posixpath.splitext(name)[0])) and not among_pictures


# Pairing them


class MaskFiles:
    """Pairs a folder's files by their names, apart from the words that say "picture" or "mask"."""

    def __init__(self, tree: Folder, reading: Reading) -> None:
        self._tree = tree
        self._word = "" if reading.masks == "auto" else _words(reading.masks or "")
        media = [path for path in tree.paths if reading.wants(path)]
        like_masks = find_masks(media, expected=True).paths
        masks = {path for path in media if self._is_named(path)} if self._word else like_masks
        self.pictures = [path for path in media if path not in masks and path not in like_masks]
        # Only folders that both sides have say where a file belongs: train/photos and outlines/train are one place.
        self._shared = self._folder_names(self.pictures) & self._folder_names(masks)
        # Labelling tools draw each mask over its picture, into a folder of their own.
        self._previews = [path for path in self.pictures if _PREVIEWS.search(path)]
        originals = {self._key(path) for path in self.pictures if self._previews and not _PREVIEWS.search(path)}
        self._previews = [path for path in self._previews if self._key(path) in originals]
        previews = set(self._previews)
        self.pictures = [path for path in self.pictures if path not in previews]
        self._namesakes = Counter(map(self._key, self.pictures))
        self._masks: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for path in sorted(masks):
            self._masks[self._key(path)].append(path)

    def describe(self, pictures: Iterable[str]) -> Notes:
        """By the first of these that has a mask."""
        notes = Notes()
        if self._previews:
            notes.add(f"note: leaving out {len(self._previews)} previews of masks, such as {self._previews[0]}")
        for picture in pictures:
            if mask := self._masks.get(self._key(picture)):
                notes.add(f"masks: by name, so {picture} has {mask[0]} (--masks overrules that)", topic="masks")
                return notes
        if self._masks and self.pictures:
            masks = [path for found in self._masks.values() for path in found]
            line = f"{len(masks)} files look like masks, such as {masks[0]}, but none is named like a picture"
            notes.add(f"{line}, such as {self.pictures[0]}", topic="unpaired")
        return notes

    def of(self, picture: str) -> Sample | None:
        key = self._key(picture)
        found = self._masks.get(key, [])
        if picture in found:
            raise Misread(
                f"{self._tree.where(picture)} is listed as a picture, but is a mask. See --files_dir, --masks."
            )
        if found and self._namesakes[key] > 1:
            owners = [path for path in self.pictures if self._key(path) == key]
            raise Misread(
                f"{self._tree.where(found[0])} could be the mask of any of {some(owners, 3, 90)}. "
                "Give each picture a name of its own, or list the pairs in a manifest."
            )
        if len(found) > 1:
            raise Misread(
                f"the mask of {self._tree.where(picture)} could be any of {some(found, 3, 90)}. "
                "Name their folder, or the ending of their names, with --masks."
            )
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


def mask_files(tree: Folder, reading: Reading) -> MaskFiles:
    if "pairs" not in tree.known:
        tree.known["pairs"] = MaskFiles(tree, reading)
    return tree.known["pairs"]


def masks_in(tree: Folder, reading: Reading) -> set[str]:
    """The files that are surely no pictures of their own."""
    if "masks" not in tree.known:
        media = [path for path in tree.paths if reading.kind == "picture" and reading.wants(path)]
        if reading.masks:
            tree.known["masks"] = set(media) - set(mask_files(tree, reading).pictures)
        else:
            masks, doubtful = find_masks(media, expected=False)
            tree.known["masks"] = masks - set(doubtful)
    return tree.known["masks"]


def _words(name: str) -> str:
    return re.sub(r"[-_. /\\]+", " ", nfc(name).lower()).strip()
