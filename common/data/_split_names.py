"""The words that name a split."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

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
