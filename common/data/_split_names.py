"""The words that name a split."""

import re
from typing import NamedTuple


class _Word(NamedTuple):
    split: str
    in_paths: bool  # whether it also counts as the name of a folder or shard, where it might be a class instead


SPLITS = ("train", "val", "test")
_WORDS = {
    "train": _Word("train", in_paths=True),
    "training": _Word("train", in_paths=False),
    "val": _Word("val", in_paths=True),
    "valid": _Word("val", in_paths=True),
    "validation": _Word("val", in_paths=True),
    "dev": _Word("val", in_paths=False),
    "eval": _Word("val", in_paths=False),
    "test": _Word("test", in_paths=True),
    "testing": _Word("test", in_paths=False),
}


def split_named(name: str) -> str | None:
    """For a name that can only be a split's, such as a cell of a `split` column."""
    word = _WORDS.get(name.lower())
    return word.split if word else None


def split_of_folder(name: str) -> str | None:
    word = _WORDS.get(name.lower())
    return word.split if word and word.in_paths else None


def split_of_shard(name: str) -> str | None:
    """By the last such word in "train-00001.parquet", "data/test/0.parquet" or "in1k-val-3.tar"."""
    for word in reversed(re.findall("[a-z]+", name.lower())):
        if split := split_of_folder(word):
            return split
    return None
