"""From what the user names with --data to samples, one at a time."""

import glob
import itertools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .._messages import clipped, quoted
from ..errors import UsageError
from ._folders import read_folder
from ._hub_data import as_repository, point_out_subsets, read_repository
from ._manifests import MANIFEST_SUFFIXES, Manifest
from ._masks import require_masks
from ._reading import Reading
from ._shards import is_saved_dataset, read_saved
from ._split_names import split_named, split_of_shard
from ._trees import Folder
from .samples import Sample

_MAX_NAMES = 1_000_000  # that a pattern may spell out


def stream_source(source: str, reading: Reading, lazily: bool = False) -> Iterator[Sample]:
    """`lazily` allows a large manifest to be read without looking at its files."""
    path = Path(source)
    if os.path.isdir(path):
        point_out_subsets(source, reading)
        yield from read_saved(source, reading) if is_saved_dataset(path) else read_folder(Folder(source), reading)
    elif os.path.isfile(path) and path.suffix.lower() in MANIFEST_SUFFIXES:
        yield from Manifest(Folder(os.path.dirname(source)), path.name, reading).on_its_own(lazily)
        _point_out_siblings(path, reading)
    elif matches := [source] if os.path.isfile(path) else _matches(source):
        root = os.path.commonpath([os.path.dirname(match) for match in matches])
        names = [os.path.relpath(match, root or ".").replace(os.sep, "/") for match in matches]
        if not all(name.lower().endswith(MANIFEST_SUFFIXES) for name in names):
            yield from read_folder(Folder(root, names), reading)
            return
        tree = Folder(root)
        for name in names:
            for sample, _ in Manifest(tree, name, reading).rows(lazily):
                sample.split = sample.split or split_of_shard(name)
                yield sample
    elif repository := as_repository(source):
        yield from read_repository(repository, reading)
    else:
        raise UsageError(
            f"{clipped(source, 200)} does not exist. Give a folder, a manifest, shards, or a Hub id like owner/name."
        )


def list_source(source: str, reading: Reading) -> list[Sample]:
    """Labels are still as written: see `settle_labels`."""
    samples = list(stream_source(source, reading))
    if samples and reading.masks:
        require_masks(samples, source, reading)
    reading.show(source)
    if not samples:
        usual = ", ".join(list(reading.extensions)[:4])
        raise UsageError(f"found no samples in {source}. Expected files such as {usual}, a manifest, Parquet or tars.")
    if reading.label_column and all(sample.label is None for sample in samples):
        raise UsageError(f"{source} has no values in a column {quoted(reading.label_column)}. Check --label_column.")
    return samples


def _point_out_siblings(manifest: Path, reading: Reading) -> None:
    if split_named(manifest.stem) == "train":
        others = sorted(manifest.parent.glob(f"*{manifest.suffix}"))
        if found := [other.name for other in others if split_named(other.stem) == "val"]:
            reading.tell(f"not read as part of it: {found[0]}, which --val_data can name")


def _matches(pattern: str) -> list[str]:
    """Of wildcards, and of braces such as {000..127} or {train,val}. What braces spell out must exist."""
    pieces = re.split(r"\{(\d{1,18}\.\.\d{1,18}|[^{},]*(?:,[^{},]*)+)\}", pattern)
    if len(pieces) == 1 or glob.glob(pattern, recursive=True):
        return sorted(glob.glob(pattern, recursive=True))
    choices = [_choices(piece) if number % 2 else [piece] for number, piece in enumerate(pieces)]
    if math.prod(map(len, choices)) > _MAX_NAMES:
        raise UsageError(f"{clipped(pattern, 200)} spells out more than the limit of {_MAX_NAMES:,} names.")
    matches = []
    for parts in itertools.product(*choices):
        name = "".join(parts)
        found = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
        if not found:
            raise UsageError(f"{clipped(name, 200)} does not exist, although the pattern names it. Check the range.")
        matches += found
    return matches


def _choices(braces: str) -> list[str]:
    if "," in braces:
        return braces.split(",")
    first, last = braces.split("..")
    numbers = range(int(first), int(last) + 1)[: _MAX_NAMES + 1]
    return [str(number).zfill(len(first)) for number in numbers]
