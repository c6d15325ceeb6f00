"""Tables that lie in a folder under names other than `metadata`: train.tsv, or a chapter's transcripts."""

import posixpath
from collections import Counter
from collections.abc import Iterator

from .._messages import some
from ..errors import UsageError
from ._layout import mark_classes, mark_splits
from ._manifests import ListsNoFiles, Manifest
from ._reading import Reading
from ._split_names import split_named, splits_among
from ._trees import Folder, stem_key
from .samples import Sample


def named_for_splits(tables: list[str]) -> dict[str, str]:
    """Such as train.tsv and dev.tsv, in the highest folders that have any."""
    for depth in sorted({path.count("/") for path in tables}):
        stems = {path: posixpath.splitext(posixpath.basename(path))[0] for path in tables if path.count("/") == depth}
        splits = splits_among(set(stems.values()), may_be_classes=False)
        if named := {path: splits[stem] for path, stem in stems.items() if stem in splits}:
            return named
    return {}


def split_tables(tree: Folder, tables: dict[str, str], reading: Reading, lazily: bool) -> Iterator[tuple[Sample, str]]:
    used = [path for path, split in tables.items() if split != "unused"]
    twice = [stem for stem, count in Counter(posixpath.splitext(path)[0] for path in used).items() if count > 1]
    if twice:
        raise UsageError(f"{tree.root} has {twice[0]} in several formats. Give one as --data.")
    reading.tell(f"splits: the tables {some(used)}", topic="splits")
    if unused := [path for path in tables if path not in used]:
        reading.tell(f"note: not reading {some(unused)}")
    for path in used:
        for sample, _ in Manifest(tree, path, reading, tables[path]).rows(lazily):
            sample.split = sample.split or tables[path]
            yield sample, ""


def transcribed(
    tree: Folder, tables: list[str], samples: list[Sample], media: list[str], reading: Reading
) -> list[tuple[Sample, str]]:
    """From tables named for the splits or, failing that, from every table that turns out to list recordings."""
    rows, problems = [], []
    if named := named_for_splits(tables):
        try:
            return list(split_tables(tree, named, reading, lazily=False))
        except UsageError as error:
            if len(named) == len(tables):
                raise
            problems.append(error)
    listed_in: dict[str, str] = {}
    for name in [name for name in tables if name not in named]:
        try:
            manifest = Manifest(tree, name, reading)
            found = list(manifest.rows()) if manifest.locator.found_any else []
        except ListsNoFiles:
            continue
        except UsageError as error:
            problems.append(error)
            continue
        for _, path in found:
            if listed_in.setdefault(path, name) != name:
                raise UsageError(f"both {listed_in[path]} and {name} in {tree.root} list {path}. Give one as --data.")
        rows += found
    if problems and (not rows or any(split_named(stem_key(name)) for name in named)):
        raise problems[0]
    for problem in problems[:3]:
        reading.tell(f"warning: {problem}")
    if rows:  # the rest will be listed as lacking a transcript
        rows += [(sample, path) for sample, path in zip(samples, media, strict=True) if path not in listed_in]
    return rows


def labelled_by_tables(
    tree: Folder, tables: list[str], samples: list[Sample], media: list[str], reading: Reading
) -> list[tuple[Sample, str]]:
    """From train.csv beside val.csv, unless the folders give classes. Other tables are only pointed out."""
    tables = [path for path in tables if not path.lower().endswith(".json")]
    if not tables or not reading.tables:
        return []
    quiet = Reading(reading.extensions, labels=reading.labels)
    trial = [Sample(sample.name, sample.store) for sample in samples]
    mark_classes(trial, media, mark_splits(trial, media, quiet), quiet)
    has_classes = len({sample.label for sample in trial} - {None}) > 1
    named = named_for_splits(tables)
    if not has_classes and {"train"} < set(named.values()) - {"unused"}:
        try:
            if all(Manifest(tree, path, reading, split).locator.found_any for path, split in named.items()):
                return list(split_tables(tree, named, reading, lazily=False))
        except ListsNoFiles:
            pass
        except UsageError as error:
            reading.tell(f"warning: reading {tree.root} without its tables: {error}")
    if not has_classes and (lists := [path for path in tables if not path.lower().endswith(".txt")]):
        reading.tell(f"note: not reading {some(lists, 3)}. To use a table's labels and splits, give it as --data")
    return []
