"""What paths say: which names are splits, and which folders are classes. Pure functions, which touch no disk.

They judge folders, archives and the rows of a manifest alike.
"""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from common.errors import some

# Paths

FolderPath = tuple[str, ...]  # the names of a file's folders, from the top down


def nfc(text: str) -> str:
    """macOS and Linux spell the same accented name with different code points."""
    return unicodedata.normalize("NFC", text)


def folder_of(path: str) -> FolderPath:
    return tuple(path.split("/")[:-1])


def stem_of(path: str) -> str:
    return posixpath.splitext(path.rpartition("/")[2])[0]


def stem_key(path: str) -> str:
    """For finding a file whose folder, extension and spelling are unsure."""
    return nfc(stem_of(path)).lower()


def shared_folders(folders: Iterable[Iterable[str]]) -> list[str]:
    """The names that all start with."""
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, zip(*folders, strict=False))]


# The names of splits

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
    """A name with a split's word in it."""

    split: str
    rest: tuple[str, ...]  # its other words, apart from numbers and usual parts
    doubt: int  # 0 for "train", 1 for "train2017", 2 for "trainval" and 3 for "train_extra"


@lru_cache(maxsize=4096)
def _parse(name: str) -> _Name | None:
    words: list[str] = []
    for word in re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()):
        joined = None if word in _WORDS else _JOINED.fullmatch(word)
        words += joined.groups() if joined else [word]
    named = [word for word in words if word in _WORDS]
    if not named:
        return None
    if rest := [word for word in words if word not in _WORDS and not re.fullmatch(_PARTS, word)]:
        return _Name(_WORDS[named[-1]], (*rest, *named[:-1]), doubt=3)
    if len(named) > 1 or named[0] in ("trainval", "traindev"):
        return _Name(_WORDS[named[0]], (), doubt=2)
    return _Name(_WORDS[named[0]], (), doubt=0 if name.lower() in _PLAIN else 1)


def split_named(name: str) -> str | None:
    """For a name that is nothing but a split's: "Training", "val2017" or "dev-clean", and not "test_tube"."""
    if name.lower() == "unused":
        return "unused"
    parsed = _parse(name)
    return parsed.split if parsed and not parsed.rest else None


def split_of_shard(name: str) -> str | None:
    """By the last such word in "train-00001.parquet", "data/test/0.parquet" or "bullet_train-dev-3.tar".

    A word that is only a part of a longer name, as in "test/training_shoes-0.tar", yields to a plainer one.
    """
    fields, words = re.split("[-.]", name.lower().rpartition("/")[2]), re.findall("[a-z]+", name.lower())
    for candidates, table in [(fields, _WORDS), (words, _PLAIN | {"dev": "val"}), (words, _WORDS)]:
        if found := [word for word in candidates if word in table]:
            return table[found[-1]]
    for part in reversed(name.split("/")):
        if parsed := _parse(part):
            return parsed.split
    return None


def splits_among(names: Collection[str], may_be_classes: bool) -> dict[str, str]:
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
    if not sure or (may_be_classes and not _outweigh_classes(sure, len(parsed), len(names))):
        return {}
    doubts = {name: each.doubt for name, each in parsed.items()}
    if not may_be_classes:  # then "dev" is as plain as "val"
        doubts |= {name: 0 for name, doubt in doubts.items() if doubt == 1 and name.lower() in _WORDS}
    least: dict[str, int] = {}  # doubt, for each split
    for name, each in parsed.items():
        least[each.split] = min(doubts[name], least.get(each.split, doubts[name]))
    return {name: each.split if doubts[name] == least[each.split] else "unused" for name, each in parsed.items()}


def _outweigh_classes(sure: list[_Name], with_split_word: int, total: int) -> bool:
    """`train` beside `bus` is a class. Splits come as `train` and another, or they are all that there is."""
    splits = {each.split for each in sure}
    plain = {each.split for each in sure if not each.doubt}
    if "train" in plain and len(plain) > 1:
        return True
    if "train" in splits and len(splits) > 1 and 2 * with_split_word > total:
        return True
    return len(sure) == total > 1


def named_for_splits(tables: Collection[str]) -> dict[str, str]:
    """The split of each table such as train.tsv and dev.tsv, in the highest folders that have any."""
    for depth in sorted({path.count("/") for path in tables}):
        stems = {path: stem_of(path) for path in tables if path.count("/") == depth}
        splits = splits_among(set(stems.values()), may_be_classes=False)
        if named := {path: splits[stem] for path, stem in stems.items() if stem in splits}:
            return named
    return {}


# Folders as splits


class SplitFolders(NamedTuple):
    """The level of folders that names the splits, and what its names mean."""

    depth: int
    splits: dict[str, str]
    question: str | None = None  # if they may as well be classes, and the folders beside them would go unused

    def split_of(self, folder: FolderPath) -> str | None:
        return self.splits.get(folder[self.depth]) if len(folder) > self.depth else None

    def describe(self) -> str:
        named = [name if name == split else f"{name} ({split})" for name, split in sorted(self.splits.items())]
        return f"splits: the folders {some(named, 8)}"


def find_splits(files: Counter[FolderPath], flag: str = "auto") -> SplitFolders | None:
    """`files` counts each folder's. `flag` is --splits."""
    if flag == "none":
        return None
    wrapped = True  # whether all that is above this level is one chain of folders, as unpacked archives have
    for depth in range(max(map(len, files), default=0)):
        names = {folder[depth] for folder in files if len(folder) > depth}
        splits = splits_among(names, may_be_classes=flag == "auto")
        if not splits and wrapped:  # `train` on its own, or beside other things while it holds the classes
            below = sum(len(folder) > depth + 1 and folder[depth].lower() == "train" for folder in files)
            if len(names) == 1 or below > 1:
                splits = {name: "train" for name in names if split_named(name) == "train"}
        covered = sum(count for folder, count in files.items() if len(folder) > depth and folder[depth] in splits)
        if splits and flag == "folders":
            return SplitFolders(depth, splits)
        if splits and (wrapped or ("train" in splits.values() and 4 * covered > 3 * files.total())):
            return SplitFolders(depth, splits, _question(files, depth, splits))
        wrapped = wrapped and len(names) == 1 and all(len(folder) > depth + 1 for folder in files)
    return None


def _question(folders: Collection[FolderPath], depth: int, splits: Mapping[str, str]) -> str | None:
    """Splits show themselves by having the same folders within them, which their other siblings lack."""
    used = {name: split for name, split in splits.items() if split != "unused"}
    parents = {folder[:depth] for folder in folders if folder[depth : depth + 1] and folder[depth] in used}
    within: dict[str, set[str]] = defaultdict(set)
    for folder in folders:
        if len(folder) > depth and folder[:depth] in parents and not _UNLABELLED.fullmatch(folder[depth]):
            within[folder[depth]].update(folder[depth + 1 :])
    others = sorted(name for name in within if name not in used and name.lower() != "unused")
    trained = set().union(*(within[name] for name in used if used[name] == "train"))
    shared = trained & set().union(*(within[name] for name in used if used[name] != "train"))
    if not others or (shared and not any(shared & within[name] for name in others if name not in splits)):
        return None
    return (
        f"are the folders {some(sorted(used), 3)} splits, so that {some(others, 3)} would go unused? "
        "If so, add --splits folders. If they are like the others, add --splits none."
    )


# Folders as classes

MEDIA_NAME = re.compile(
    r"(?i)(jpe?g|png|raw|rgb|all|input|original)?[-_ ]?(images?|imgs?|photos?|pictures?|pics|frames|files|data|videos?|"
    r"clips|audios?|wavs?|recordings|jpe?g|png|rgb|leftImg8bit)([-_ ]?(dir|folder|\d+))?"
)
_UNLABELLED = re.compile(
    r"(?i)[-_]*(un|no|not|without)[-_ ]?(label+(ed|s)?|annotated|sorted|sup|supervised)([-_ \d].*)?"
)
_SHARD = re.compile(r"(?i)(shard|part|batch|chunk|fold|images|videos)[-_ ]?\d+|\d{3}(apple|canon|nikon|msdcf|media)")
_CAMERA = re.compile(r"(?i)[1-9]\d\d[a-z_]\w{4}")  # as the standard for memory cards, DCF, has them


def find_classes(
    stems: Mapping[FolderPath, str], split_depth: int | None, whatever_the_names: bool, guess_unlabelled: bool
) -> tuple[dict[FolderPath, str], list[str]]:
    """Each folder's class, and the names that were passed over. `stems` has that of each folder's first file.

    The class is the first name on the way down that is neither a split, nor a wrapper, nor plainly no class.
    """
    left = _without_splits(stems, split_depth)  # of each folder, what may still name a class
    passed, parent = list[str](), ""
    while names := {rest[0] for rest in left.values() if rest}:
        is_wrapper = len(names) == 1 and split_depth is None and all(len(rest) > 1 for rest in left.values())
        if not is_wrapper:
            firsts = {rest[0]: stems[folder] for folder, rest in reversed(left.items()) if rest}
            if whatever_the_names or not _are_no_classes(firsts, parent):
                break
            passed += sorted(names)
        left, parent = {folder: rest[1:] for folder, rest in left.items()}, min(names)
    if not whatever_the_names:
        alone = _alone_in_their_split(left, split_depth)
        unlabelled = {f for f, rest in left.items() if guess_unlabelled and rest and _UNLABELLED.fullmatch(rest[0])}
        passed += sorted(left[folder][0] for folder in alone | unlabelled)
        for folder in alone | unlabelled:
            left[folder] = left[folder][1:] if folder in alone else ()
    return {folder: nfc(rest[0]) for folder, rest in left.items() if rest}, list(dict.fromkeys(passed))


def _without_splits(folders: Collection[FolderPath], depth: int | None) -> dict[FolderPath, FolderPath]:
    """Classes come after the splits or, as in `cats/train`, before them. `val/val/sea` names its split twice."""
    if depth is None:
        return {folder: folder for folder in folders}
    inside = [folder for folder in folders if len(folder) > depth]
    varied = [level for level in range(depth) if len({folder[level] for folder in inside}) > 1]
    if varied and all(len(folder) == depth + 1 or MEDIA_NAME.fullmatch(folder[depth + 1]) for folder in inside):
        return {folder: folder[varied[0] : depth] for folder in folders}
    once = {folder[depth] for folder in inside if folder[depth + 1 : depth + 2] != folder[depth : depth + 1]}
    twice = {folder for folder in inside if folder[depth] not in once}
    return {folder: folder[depth + 2 :] if folder in twice else folder[depth + 1 :] for folder in folders}


def _are_no_classes(firsts: dict[str, str], parent: str) -> bool:
    """`firsts` has the stem of the first file in each of some sibling folders."""
    names = [name for name in firsts if not _UNLABELLED.fullmatch(name)]
    if all(_SHARD.fullmatch(name) or re.fullmatch("(?i)label+ed", name) for name in names):
        return bool(names)
    if all(map(_CAMERA.fullmatch, names)):  # unlike 100EUROS and 200EUROS, they count up
        counts_up = (
            len({name[3:] for name in names}) == 1 < len(names) and int(max(names)[:3]) - int(min(names)[:3]) < 50
        )
        return counts_up or parent.upper() == "DCIM"
    if all(MEDIA_NAME.fullmatch(name) for name in names):
        return len({re.sub(r"[\d\W_]", "", name.lower()) for name in names}) == 1  # photos and frames may be classes
    # Padded numbers are classes as often as not. Shards count from 0, and their files go on counting: 00001/000010000.
    padded = all(re.fullmatch(r"\d{4,}", name) for name in names) and min(map(int, names)) == 0
    return padded and all(firsts[name].isdecimal() and firsts[name].startswith(name) for name in names)


def _alone_in_their_split(left: dict[FolderPath, FolderPath], depth: int | None) -> set[FolderPath]:
    """Such as val/images beside train/cat and train/dog."""
    if depth is None:
        return set()
    names: dict[FolderPath, set[str]] = defaultdict(set)  # in each split
    for folder, rest in left.items():
        names[folder[: depth + 1]].update(rest[:1])
    classes = {name for each in names.values() if len(each) > 1 for name in each}
    in_all = set.intersection(*names.values())

    def is_alone(name: str) -> bool:
        generic = MEDIA_NAME.fullmatch(name) or split_named(name) or name.lower() == "unknown"
        return name not in classes and name not in in_all and bool(generic)

    return {folder for folder, rest in left.items() if rest and is_alone(rest[0])}
