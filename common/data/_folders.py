"""Which of the things in a folder or an archive are the data: manifests, shards or loose files."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .._messages import some
from ..errors import UsageError
from ._annotations import annotate
from ._arrow import packed_columns, parquet_schema
from ._columns import FILE_NAMES, find_column
from ._found_tables import labelled_by_tables, named_for_splits, split_tables, transcribed
from ._layout import mark_classes, mark_splits, without_masks
from ._manifests import MANIFEST_SUFFIXES, METADATA_FILES, Manifest
from ._masks import MaskFiles
from ._reading import Reading
from ._shards import read_parquet
from ._sidecars import pair_parts, read_sidecars
from ._split_names import split_of_shard
from ._trees import Archive, Folder, stem_key
from .samples import Sample

_TARS = (".tar", ".tar.gz", ".tgz")
_FEW_LOOSE_FILES = 10  # so few beside shards are previews; more, and the shards are someone's backup


class _Found(NamedTuple):
    samples: list[Sample]
    paths: list[str]
    listed: bool  # by a table, in which case folder names are no classes


def read_folder(tree: Folder, reading: Reading) -> Iterator[Sample]:
    if reading.kind == "sound" and (lists := _funasr_lists(tree)):  # its recordings may be too many to walk through
        for sample, _ in split_tables(tree, lists, reading, lazily=True):
            yield sample
        return
    loose = [path for path in tree.paths if reading.wants(path)]
    shards = [] if loose and _metadata(tree) else _shards(tree, reading, bool(loose))
    use_shards = bool(shards) and len(loose) < _FEW_LOOSE_FILES
    if loose and shards:
        chosen = "shards" if use_shards else "files"
        reading.tell(f"note: {tree.root} holds both shards and loose files; reading only the {chosen}")
    if use_shards:
        yield from _read_shards(tree, shards, reading)
    else:
        yield from _read_trees([tree], reading)[0]


def _funasr_lists(tree: Folder) -> dict[str, str]:
    top = sorted(os.listdir(tree.root or ".")) if tree.whole else []
    if any(name.lower() in METADATA_FILES for name in top):
        return {}
    return named_for_splits([name for name in top if name.lower().endswith(".jsonl")])


def _shards(tree: Folder, reading: Reading, has_loose: bool) -> list[str]:
    shards = [path for path in tree.paths if path.lower().endswith((".parquet", *_TARS))]
    if len(shards) > 1 or has_loose:
        tars = {posixpath.splitext(path)[0] for path in shards if path.lower().endswith(".tar")}
        data = [path for path in shards if not _is_statistics(tree, path, tars, reading)]
        if len(data) < len(shards) and (data or has_loose):
            reading.tell(f"not shards, since they hold no samples: {some(sorted(set(shards) - set(data)), 3)}")
            shards = data
    return shards or [path for path in tree.paths if path.lower().endswith(".zip") and not has_loose]


def _is_statistics(tree: Folder, path: str, tars: set[str], reading: Reading) -> bool:
    if not path.lower().endswith(".parquet"):
        return False
    try:
        schema = parquet_schema(tree.where(path), lambda: tree.open(path))
    except UsageError:
        return posixpath.splitext(path)[0] in tars
    names = [reading.file_column] if reading.file_column else FILE_NAMES[reading.kind]
    lists_files = find_column(names, schema.names) and posixpath.splitext(path)[0] not in tars
    return not packed_columns(schema) and not lists_files


def _read_shards(tree: Folder, shards: list[str], reading: Reading) -> Iterator[Sample]:
    reading.tell(f"layout: packed in {some(shards, 3)}")
    archives = [Archive(tree.root, name, reading) for name in shards if not name.lower().endswith(".parquet")]
    alone = archives[0] if len(shards) == len(archives) == 1 else None
    if alone and alone.is_zip:
        alone.as_folder()
    found = _read_trees(archives, reading)
    if alone and not alone.is_zip and reading.roles & {"file", "folders"}:  # not a shard, but a packed folder
        alone.as_folder()
        found = _read_trees(archives, reading)
    packed = {archive.name: samples for archive, samples in zip(archives, found, strict=True)}
    for name in shards:
        samples = packed[name] if name in packed else read_parquet(tree.root, name, reading)
        if not samples and not alone:
            reading.tell(f"warning: {tree.where(name)} holds no samples")
        yield from samples


def _read_trees(trees: Sequence[Folder], reading: Reading) -> list[list[Sample]]:
    """The samples of each. Their folders are judged together, because one shard may hold a single class."""
    found = [_read_tree(tree, reading) for tree in trees]
    samples = [sample for each in found for sample in each.samples]
    paths = [path for each in found for path in each.paths]
    packed = any(isinstance(tree, Archive) for tree in trees)
    named = [sample.split for sample in samples]  # by a column, or by the name of a shard or a table
    settled = "split" in reading.roles and all(named)
    depth = mark_splits(samples, paths, Reading(reading.extensions) if settled else reading)  # or it would be shown
    divided = len({sample.split for sample in samples} - {None}) > 1
    if divided and "split" not in reading.roles and len(set(named) - {None}) < 2:  # such as train.zip with all splits
        reading.roles.add("folders")
    else:
        for sample, split in zip(samples, named, strict=True):
            sample.split = split or sample.split
    if not any(each.listed for each in found) and "label" not in reading.roles:
        mark_classes(samples, paths, depth, reading, least=2 if packed else 1)
        for tree, each in zip(trees, found, strict=True):
            annotate(tree, each.samples, each.paths, reading)
    return [each.samples for each in found]


def _read_tree(tree: Folder, reading: Reading) -> _Found:
    media = [path for path in tree.paths if reading.wants(path)]
    if metadata := _metadata(tree):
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
    rows = transcribed(tree, tables, samples, media, reading) if lacks_text else []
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
    return _Found(samples, media, listed=False)


def _listed(rows: list[tuple[Sample, str]], split: str | None = None) -> _Found:
    for sample, _ in rows:
        sample.split = sample.split or split
    return _Found([sample for sample, _ in rows], [path for _, path in rows], listed=True)


def _metadata(tree: Folder) -> dict[str, str]:
    """The manifest of each folder that has one."""
    named = [path for path in tree.paths if posixpath.basename(path).lower() in METADATA_FILES]
    texts = {posixpath.dirname(path) for path in named if not path.lower().endswith(".parquet")}
    found: dict[str, str] = {}
    for path in named:
        folder = posixpath.dirname(path)
        if not path.lower().endswith(".parquet") or not (folder in texts or _holds_media(tree, path)):
            found.setdefault(folder, path)
    return found


def _holds_media(tree: Folder, path: str) -> bool:
    return bool(packed_columns(parquet_schema(tree.where(path), lambda: tree.open(path))))


def _with_metadata(tree: Folder, manifests: dict[str, str], media: list[str], reading: Reading) -> _Found:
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
