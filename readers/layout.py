"""From paths to splits and classes, alike for folders, archives and the rows of a manifest."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from common.errors import some
from readers.columns import nfc
from readers.reading import Reading
from readers.samples import Sample

# The words that name a split.


SPLITS = ("train", "val", "test", "unused")
_PLAIN = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_SYNONYMS = {
    **dict.fromkeys(["training", "trn", "trainval", "traindev"], "train"),
    **dict.fromkeys(["dev", "devel", "development", "eval", "evaluation", "validate", "validating", "holdout"], "val"),
    **dict.fromkeys(["testing", "tst"], "test"),
}
_WORDS = _PLAIN | _SYNONYMS
# What may stand beside such a word, as in "train-clean-100" or "TestSet", without making it the name of a class.
_PARTS = (
    "set|sets|data|dataset|split|part|shard|batch|fold|folder|dir|files|images|image|imgs|img|photos|pics|audio|wav|"
    "wavs|clips|video|videos|clean|other|public|private|full|all|small|large|hr|lr|v|h|a|b|manifest|list|metadata"
)
_JOINED = re.compile(f"({'|'.join(_WORDS)})({_PARTS})")


class _Name(NamedTuple):
    split: str
    rest: tuple[str, ...]  # its other words, apart from numbers and usual parts
    doubt: int  # from 0 for "train" to 3 for "train_extra"


@lru_cache(maxsize=4096)
def _parse(name: str) -> _Name | None:
    words: list[str] = []
    for word in re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()):
        joined = None if word in _WORDS else _JOINED.fullmatch(word)
        words += joined.groups() if joined else [word]
    named = [word for word in words if word in _WORDS]
    if not named:
        return None
    rest = tuple(word for word in words if word not in _WORDS and not re.fullmatch(_PARTS, word))
    if rest:
        return _Name(_WORDS[named[-1]], (*rest, *named[:-1]), 3)
    mixed = len(named) > 1 or named[0] in ("trainval", "traindev")
    return _Name(_WORDS[named[0]], (), 2 if mixed else 0 if name.lower() in _PLAIN else 1)


def split_named(name: str) -> str | None:
    """For a name that is nothing but a split's: "Training", "val2017" or "dev-clean", and not "test_tube"."""
    if name.lower() == "unused":
        return "unused"
    parsed = _parse(name)
    return parsed.split if parsed and not parsed.rest else None


def splits_among(names: Collection[str], may_be_classes: bool = True) -> dict[str, str]:
    """Which of some sibling names are splits, and which each is. Empty if they are not splits.

    Other words may be attached if two splits share them: `cars_train` and `cars_test` are splits, whereas
    `bullet_train` and `test_tube` are classes. Beside a plain `train`, a `train_old` is "unused".
    """
    parsed = {name: found for name in names if (found := _parse(name))}
    sure = [
        this
        for this in parsed.values()
        if not this.rest or any(other.rest == this.rest and other.split != this.split for other in parsed.values())
    ]
    kinds, plain = {each.split for each in sure}, {each.split for each in sure if not each.doubt}
    if may_be_classes:
        paired = "train" in kinds and len(kinds) > 1 and 2 * len(parsed) > len(names)
        if not (paired or ("train" in plain and len(plain) > 1) or len(sure) == len(names) > 1):
            return {}
    elif not sure:
        return {}

    def doubt(name: str) -> int:
        return 0 if not may_be_classes and name.lower() in _WORDS and parsed[name].doubt < 2 else parsed[name].doubt

    least = {split: min((doubt(name) for name in parsed if parsed[name].split == split), default=0) for split in SPLITS}
    return {name: each.split if doubt(name) == least[each.split] else "unused" for name, each in parsed.items()}


def split_of_shard(name: str) -> str | None:
    """By the last such word in "train-00001.parquet", "data/test/0.parquet" or "in1k-dev-3.tar"."""
    words = re.findall("[a-z]+", name.lower())[::-1]
    for table in (_PLAIN, _SYNONYMS):
        if found := [word for word in words if word in table]:
            return table[found[0]]
    return next((parsed.split for part in name.split("/")[::-1] if (parsed := _parse(part))), None)


_Folder = tuple[str, ...]
MEDIA_NAME = re.compile(
    r"(?i)(jpe?g|png|raw|rgb|all|input|original)?[-_ ]?(images?|imgs?|photos?|pictures?|pics|frames|files|data|videos?|"
    r"clips|audios?|wavs?|recordings|jpe?g|png|rgb|leftImg8bit)([-_ ]?(dir|folder|\d+))?"
)
_MASK_WORDS = r"masks?|seg|segm|segmentations?|gt|ground[-_ ]?truths?|trimaps?|labels?|annot|annotations?|depths?"
MASK_NAME = re.compile(
    rf"(?i)(.*[-_ ]|train|val|test|pixel)?({_MASK_WORDS}|ann|gtFine|gtCoarse)(class|object|[-_ ].*)?"
)
_MASK_ENDING = re.compile(rf"(?i)[-_. ]({_MASK_WORDS})$")
_UNLABELLED = re.compile(r"(?i)[-_]*(un|no|not|without)[-_ ]?(label+(ed|s)?|annotated|sorted|sup|supervised)([-_ ].*)?")
_SHARD = re.compile(r"(?i)(shard|part|batch|chunk|fold|images|videos)[-_ ]?\d+|\d{3}(apple|canon|nikon|msdcf|media)")


def without_masks(paths: Sequence[str], reading: Reading) -> list[bool]:
    """For each path, whether it is a sample rather than the mask of one."""
    if reading.kind != "picture" or reading.labels == "folders" or not _mentions_masks(paths):
        return [True] * len(paths)
    stems: dict[_Folder, set[str]] = defaultdict(set)
    for path in paths:
        stems[_folder(path)].add(_stem(path))
    named = {f[: depth + 1] for f in stems for depth, name in enumerate(f) if MASK_NAME.fullmatch(name)}
    below: dict[_Folder, list[_Folder]] = {folder[:-1]: [] for folder in named}  # by the parents of those
    for folder in stems:
        for depth in range(len(folder) + 1):
            below.get(folder[:depth], []).append(folder)
    of_masks = {folder for folder in named if _holds_masks(folder, below[folder[:-1]], stems)}
    dropped = {f for f in stems if any(f[:depth] in of_masks for depth in range(1, len(f) + 1))}

    def is_mask(path: str) -> bool:
        folder, stem = _folder(path), _stem(path)
        ending = _MASK_ENDING.search(stem)
        return folder in dropped or bool(ending and stem[: ending.start()] in stems[folder])

    kept = [not is_mask(path) for path in paths]
    if not all(kept):
        reading.tell(
            f"note: leaving out {kept.count(False)} files that look like masks, such as {paths[kept.index(False)]}. "
            "If they are samples, add --labels folders"
        )
    return kept


def _mentions_masks(paths: Sequence[str]) -> bool:
    """A quick look, which spares most data the slow one."""
    return bool(re.search(f"{_MASK_WORDS}|ann", "\n".join(paths).lower()))


def _holds_masks(folder: _Folder, nearby: list[_Folder], stems: dict[_Folder, set[str]]) -> bool:
    """The name is not enough: `mask` beside `no_mask`, or beside `cat` and `dog`, is a class."""
    depth = len(folder) - 1
    others = [f for f in nearby if len(f) == depth or not MASK_NAME.fullmatch(f[depth])]
    siblings = {f[depth] for f in others if len(f) > depth}
    if siblings and all(MEDIA_NAME.fullmatch(name) for name in siblings):
        return True
    classes = [name for name in siblings if not (MEDIA_NAME.fullmatch(name) or split_named(name))]
    if len(classes) > 1 or (classes and (folder[-1].lower() == "mask" or "mask" in classes[0].lower())):
        return False
    pictures = set().union(*(stems[f] for f in others))
    masks = [stem for f in nearby if f[: depth + 1] == folder for stem in stems[f]]
    paired = sum(stem in pictures or re.sub(r"[-_.][^-_.]*$", "", stem) in pictures for stem in masks)
    return 2 * paired > len(masks)


def mark_splits(
    samples: Sequence[Sample], paths: Sequence[str], reading: Reading, counts: Sequence[int] | None = None
) -> int | None:
    """Mark the splits, if some level of folders names them. Returns that level."""
    files = Counter[_Folder]()
    for path, count in zip(paths, counts or [1] * len(paths), strict=True):
        files[_folder(path)] += count
    depth, splits = find_splits(files, reading)
    if depth is not None:
        for sample, path in zip(samples, paths, strict=True):
            sample.split = split_at(path, depth, splits)
    return depth


def split_at(path: str, depth: int, splits: dict[str, str]) -> str | None:
    folder = _folder(path)
    return splits.get(folder[depth]) if len(folder) > depth else None


def find_splits(files: Counter[_Folder], reading: Reading) -> tuple[int | None, dict[str, str]]:
    """The level of folders that names the splits, and what its names mean. `files` counts each folder's."""
    wrapped = True  # whether all that is above this level is one chain of folders, as unpacked archives have
    for depth in range(max(map(len, files), default=0)):
        names = {folder[depth] for folder in files if len(folder) > depth}
        splits = splits_among(names)
        if not splits and wrapped:  # `train` on its own, or beside other things while it holds the classes
            lone = [name for name in names if split_named(name) == "train"]
            below = sum(len(folder) > depth + 1 and folder[depth].lower() == "train" for folder in files)
            splits = dict.fromkeys(lone, "train") if len(names) == 1 or below > 1 else {}
        covered = sum(count for folder, count in files.items() if len(folder) > depth and folder[depth] in splits)
        if splits and (wrapped or ("train" in splits.values() and 4 * covered > 3 * files.total())):
            named = [name if name == split else f"{name} ({split})" for name, split in sorted(splits.items())]
            reading.tell(f"splits: the folders {some(named, 8)}", topic="splits")
            return depth, splits
        wrapped = wrapped and len(names) == 1 and all(len(folder) > depth + 1 for folder in files)
    return None, {}


def mark_classes(
    samples: Sequence[Sample], paths: Sequence[str], split_depth: int | None, reading: Reading, least: int = 1
) -> None:
    """Label each sample with the first of its folders that is neither a split, nor a wrapper, nor plainly no class."""
    if reading.labels == "none":
        return
    stems: dict[_Folder, str] = {}  # of each folder's first file
    for path in paths:
        stems.setdefault(_folder(path), _stem(path))
    left = _without_splits(stems, split_depth)  # of each folder, what may still name a class
    passed: dict[str, None] = {}
    while names := {rest[0] for rest in left.values() if rest}:
        wrapper = len(names) == 1 and split_depth is None and all(len(rest) > 1 for rest in left.values())
        firsts = {rest[0]: stems[folder] for folder, rest in reversed(left.items()) if rest}
        if not wrapper and (reading.labels == "folders" or not _are_no_classes(firsts)):
            break
        passed |= dict.fromkeys([] if wrapper else sorted(names))
        left = {folder: rest[1:] for folder, rest in left.items()}
    if reading.labels != "folders":
        # Such as val/images beside train/cat and train/dog.
        alone = _alone_in_their_split(left, split_depth)
        unlabelled = {f for f, rest in left.items() if rest and (f in alone or _UNLABELLED.fullmatch(rest[0]))}
        passed |= dict.fromkeys(sorted(left[folder][0] for folder in unlabelled))
        left = {f: rest[1:] if f in alone else () if f in unlabelled else rest for f, rest in left.items()}
    if passed:
        reading.tell(f"not classes: the folders {some(passed)} (--labels folders overrules that)")
    labels = {folder: nfc(rest[0]) for folder, rest in left.items() if rest}
    if len(set(labels.values())) >= least:
        for sample, path in zip(samples, paths, strict=True):
            sample.label = labels.get(_folder(path))
        reading.roles.add("folders")
        reading.tell("labels: folder names (--labels none overrules that)", topic="labels")


def _without_splits(folders: Collection[_Folder], depth: int | None) -> dict[_Folder, _Folder]:
    """Classes come after the splits or, as in `cats/train`, before them. `val/val/sea` names its split twice."""
    if depth is None:
        return {folder: folder for folder in folders}
    inside = [folder for folder in folders if len(folder) > depth]
    varied = [level for level in range(depth) if len({folder[level] for folder in inside}) > 1]
    if varied and all(len(folder) == depth + 1 or MEDIA_NAME.fullmatch(folder[depth + 1]) for folder in inside):
        return {folder: folder[varied[0] : depth] for folder in folders}
    once = {folder[depth] for folder in inside if folder[depth + 1 : depth + 2] != folder[depth : depth + 1]}
    return {f: f[depth + 1 :] if len(f) <= depth or f[depth] in once else f[depth + 2 :] for f in folders}


def _are_no_classes(firsts: dict[str, str]) -> bool:
    """`firsts` has the stem of the first file in each of some sibling folders."""
    names = [name for name in firsts if not _UNLABELLED.fullmatch(name)]
    if all(_SHARD.fullmatch(name) or re.fullmatch("(?i)label+ed", name) for name in names):
        return bool(names)
    if all(MEDIA_NAME.fullmatch(name) for name in names):
        return len({re.sub(r"[\d\W_]", "", name.lower()) for name in names}) == 1  # photos and frames may be classes
    # Padded numbers are classes as often as not. Shards count from 0, and their files go on counting: 00001/000010000.
    padded = all(re.fullmatch(r"\d{4,}", name) for name in names) and min(map(int, names)) == 0
    return padded and all(firsts[name].isdecimal() and firsts[name].startswith(name) for name in names)


def _alone_in_their_split(left: dict[_Folder, _Folder], depth: int | None) -> Collection[_Folder]:
    if depth is None:
        return ()
    names: dict[_Folder, set[str]] = defaultdict(set)
    for folder, rest in left.items():
        names[folder[: depth + 1]].update(rest[:1])
    shared = Counter(name for each in names.values() for name in each)

    def is_alone(folder: _Folder, name: str) -> bool:
        generic = MEDIA_NAME.fullmatch(name) or split_named(name) or name.lower() == "unknown"
        return len(names[folder[: depth + 1]]) == 1 and shared[name] < len(names) and bool(generic)

    return {folder for folder, rest in left.items() if rest and is_alone(folder, rest[0])}


def _folder(path: str) -> _Folder:
    return tuple(path.split("/")[:-1])


def _stem(path: str) -> str:
    return posixpath.splitext(path.rpartition("/")[2])[0]
