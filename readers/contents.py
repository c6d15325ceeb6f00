"""The samples within one folder or archive, and what the names of their folders say."""

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from common.errors import UsageError, some
from readers.columns import nfc
from readers.layout import mark_classes, mark_splits, split_named, split_of_shard, splits_among, without_masks
from readers.manifests import MANIFEST_SUFFIXES, METADATA_FILES, ListsNoFiles, Manifest
from readers.masks import MaskFiles
from readers.reading import Reading, watch
from readers.samples import Sample
from readers.sidecars import asks_for_subtitles, pair_parts, read_sidecars, subtitled
from readers.tables import packed_columns, parquet_schema
from readers.trees import Archive, Folder, stem_key

# Labels for a split whose files lie in no class folders, from a table that lies with it.


def annotate(tree: Folder, samples: Sequence[Sample], paths: Sequence[str], reading: Reading) -> None:
    classes = {sample.label for sample in samples if sample.split == "train" and sample.label}
    for split in ("val", "test"):
        own = {stem_key(path): sample for sample, path in zip(samples, paths, strict=True) if sample.split == split}
        if len(classes) < 2 or not own or any(sample.label in classes for sample in own.values()):
            continue
        tables = [path for path in tree.paths if path.lower().endswith((".txt", ".csv", ".tsv"))]
        for path in tables:
            if split_of_shard(path) == split and stem_key(path) not in own:
                labels = _labels(tree, path, set(own), classes, reading)
                if 2 * len(labels) > len(own):
                    for key, sample in own.items():
                        sample.label = labels.get(key)
                    reading.tell(f"labels of the {split} split: {tree.where(path)}")
                    break


def _labels(tree: Folder, path: str, stems: set[str], classes: set[str], reading: Reading) -> dict[str, str]:
    """By stem, from the one column that holds nothing but classes. Box corners can look like classes too."""
    columns: dict[int, dict[str, str]] = defaultdict(dict)
    watch(tree.where(path))
    with suppress(UsageError):
        for line in reading.text_file(tree.where(path), lambda: tree.open(path)).lines():
            separator = next((each for each in "\t,;|" if each in line), " ")
            cells = [nfc(cell.strip('" \n')) for cell in line.split(separator)]
            keys = [stem_key(cell.replace("\\", "/")) for cell in cells[:2]]
            if own := next((number for number, key in enumerate(keys, 1) if key in stems), 0):
                for number, cell in enumerate(cells, 1):
                    if number != own:
                        columns[number][keys[own - 1]] = cell if cell in classes else cell.split(" ")[0]
    fitting = [labels for labels in columns.values() if classes.issuperset(labels.values())]
    return fitting[0] if len(fitting) == 1 else {}


# Tables that lie in a folder under names other than `metadata`: train.tsv, or a chapter's transcripts.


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


class Found(NamedTuple):
    samples: list[Sample]
    paths: list[str]
    listed: bool  # by a table, in which case folder names are no classes


def read_whole(tree: Folder, reading: Reading) -> list[Sample]:
    """For a tree that is all of its source."""
    found = read_tree(tree, reading)
    if judge_folders(found, reading, packed=isinstance(tree, Archive)):
        annotate(tree, found.samples, found.paths, reading)
    return found.samples


def judge_folders(found: Found, reading: Reading, packed: bool, counts: Sequence[int] | None = None) -> bool:
    """Mark the splits and, if this returns True, the classes. Each sample may stand for `counts` of its folder."""
    samples, paths = found.samples, found.paths
    named = [sample.split for sample in samples]  # by a column, or by the name of a shard or a table
    settled = "split" in reading.roles and all(named)
    shown = Reading(reading.extensions) if settled else reading
    depth = mark_splits(samples, paths, shown, counts)
    divided = len({sample.split for sample in samples} - {None}) > 1
    if divided and "split" not in reading.roles and len(set(named) - {None}) < 2:  # such as train.zip with all splits
        reading.roles.add("folders")
    else:
        for sample, split in zip(samples, named, strict=True):
            sample.split = split or sample.split
    if found.listed or "label" in reading.roles:
        return False
    mark_classes(samples, paths, depth, reading, least=2 if packed else 1)
    return True


def read_tree(tree: Folder, reading: Reading) -> Found:
    media = [path for path in tree.paths if reading.wants(path)]
    if metadata := metadata_of(tree):
        return _with_metadata(tree, metadata, media, reading)
    masks = MaskFiles(tree, reading) if reading.masks else None
    if masks:
        media = masks.pictures
    else:
        media = [path for path, kept in zip(media, without_masks(media, reading), strict=True) if kept]
    media, parts = pair_parts(tree, media, reading)
    sidecars = {path for paths in parts.values() for path in paths}
    tables = [path for path in tree.paths if path.lower().endswith(MANIFEST_SUFFIXES) and path not in sidecars]
    tables = [path for path in tables if not any(map(reading.wants, tree.by_stem[stem_key(path)]))]
    split = split_of_shard(tree.name) if isinstance(tree, Archive) else None
    samples = tree.samples(media)
    for sample in samples:
        sample.split = split
    read_sidecars(tree, samples, [parts.get(path, []) for path in media], reading, split)
    lacks_text = bool(reading.text_columns) and not any(sample.text for sample in samples)
    rows = transcribed(tree, tables, samples, media, reading) if lacks_text and not asks_for_subtitles(reading) else []
    if reading.text_columns:
        rows = subtitled(tree, samples, media, reading, needed=lacks_text and not rows) or rows
    if not reading.text_columns and not parts:
        rows = labelled_by_tables(tree, tables, samples, media, reading)
    if rows:
        if (unlisted := len(samples) - len({sample.file for sample, _ in rows})) > 0:
            reading.tell(f"note: leaving out {unlisted} files of {tree.root} that its tables do not list")
        return _listed(rows, split)
    if masks:
        for sample, path in zip(samples, media, strict=True):
            sample.mask = masks.of(path)
    if not isinstance(tree, Archive):
        reading.tell(f"layout: {len(media)} files, without a table")
    return Found(samples, media, listed=False)


def _listed(rows: list[tuple[Sample, str]], split: str | None = None) -> Found:
    for sample, _ in rows:
        sample.split = sample.split or split
    return Found([sample for sample, _ in rows], [path for _, path in rows], listed=True)


def metadata_of(tree: Folder) -> dict[str, str]:
    """The manifest of each folder that has one."""
    named = [path for path in tree.paths if path.rpartition("/")[2].lower() in METADATA_FILES]
    texts = {posixpath.dirname(path) for path in named if not path.lower().endswith(".parquet")}
    found: dict[str, str] = {}
    for path in named:
        folder = posixpath.dirname(path)
        if not path.lower().endswith(".parquet") or not (folder in texts or _holds_media(tree, path)):
            found.setdefault(folder, path)
    return found


def _holds_media(tree: Folder, path: str) -> bool:
    return bool(packed_columns(parquet_schema(tree.where(path), lambda: tree.open(path))))


def _with_metadata(tree: Folder, manifests: dict[str, str], media: list[str], reading: Reading) -> Found:
    """A manifest speaks for its folder and all below it. Files elsewhere count, without labels."""
    rows = []
    for folder, name in manifests.items():
        for sample, path in Manifest(tree, name, reading).rows():
            sample.seconds = sample.seconds if sample.span else None  # files at hand are measured instead
            rows.append((sample, f"{folder}/" if folder and os.path.isabs(path) else path))
    covered = tuple(posixpath.join(folder, "") for folder in manifests)
    named = {path for _, path in rows}
    if reading.masks:
        masks = {os.path.abspath(sample.mask.file) for sample, _ in rows if sample.mask}
        media = [path for path in MaskFiles(tree, reading).pictures if os.path.abspath(tree.where(path)) not in masks]
    rest = [path for path in media if path not in named]  # but perhaps listed under another spelling
    listed = {os.path.abspath(sample.file) for sample, _ in rows} if rest else set()
    pairs = zip(tree.samples(rest), rest, strict=True)
    others = [(sample, path) for sample, path in pairs if os.path.abspath(sample.file) not in listed]
    if unlisted := [path for _, path in others if path.startswith(covered)]:
        count = f"{len(unlisted)} files of {tree.root}"
        reading.tell(f"note: leaving out {count} that its metadata does not list, such as {unlisted[0]}")
    rows += [(sample, path) for sample, path in others if not path.startswith(covered)]
    return _listed(rows, split_of_shard(tree.name) if isinstance(tree, Archive) else None)
