"""The samples within one folder or archive, and what the names of their folders say."""

import os
import posixpath
from collections.abc import Sequence
from typing import NamedTuple

from ._annotations import annotate
from ._arrow import packed_columns, parquet_schema
from ._found_tables import labelled_by_tables, transcribed
from ._layout import mark_classes, mark_splits, without_masks
from ._manifests import MANIFEST_SUFFIXES, METADATA_FILES, Manifest
from ._masks import MaskFiles
from ._reading import Reading
from ._sidecars import pair_parts, read_sidecars
from ._split_names import split_of_shard
from ._subtitles import asks_for_subtitles, subtitled
from ._trees import Archive, Folder, stem_key
from .samples import Sample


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
