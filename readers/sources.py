"""From what --data names to its samples: a folder, an archive, a manifest, shards, an address or a data set.

Data flows one way. `read_rows` picks the reader, which returns samples and notes; `index_sources` makes an `Index` of
them and shows the notes; and splits.py divides that. No sample is decoded on the way.
"""

import os
import posixpath
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from common.config import RunConfig
from common.data import FEW_FILES
from common.errors import Misread, UsageError, clipped, quoted, some
from readers import hub
from readers.columns import file_columns, label_meanings
from readers.folders import TABLE_SUFFIXES, find_tables, read_tree
from readers.index import Index, as_column, mapped
from readers.layout import named_for_splits, split_named, split_of_shard, stem_key, stem_of
from readers.lists import read_split_tables
from readers.manifests import Manifest
from readers.parquet import read_dataset
from readers.reading import Notes, Reading, progress, tell
from readers.remote import is_address, list_shards, matching_files
from readers.samples import Rows
from readers.shards import Shard, read_remote_shards, read_shards
from readers.tables import find_column, open_parquet, packed_columns
from readers.trees import Archive, Folder, without_outputs

# From a source to an index


def read_source(source: str, extensions: Collection[str], *, cfg: RunConfig | None = None) -> Index:
    """All samples of a source. For --predict, give `cfg`: its flags say how to find the files, and no label is read."""
    reading = Reading.for_predicting(cfg, extensions) if cfg else Reading(extensions)
    return index_sources([(source, reading)])[0]


def index_sources(sources: Sequence[tuple[str, Reading]]) -> list[Index]:
    """Labels are settled over all sources together, so that "1.0" means the same in each."""
    found = [_index(source, reading) for source, reading in sources]
    indexes = [index for index, _ in found]
    for from_cells in (True, False):  # folder names are never numbers that a spreadsheet has reformatted
        alike = [number for number, (_, notes) in enumerate(found) if ("label" in notes.roles) == from_cells]
        labels = {label for number in alike for label in indexes[number].counts("label")}
        meanings = label_meanings(labels, *sources[0], from_cells) if labels else {}
        if any(label != meaning for label, meaning in meanings.items()):
            for number in alike:
                index = indexes[number]
                indexes[number] = index.with_column("label", mapped(index.column("label"), meanings.get))
    return indexes


def _index(source: str, reading: Reading) -> tuple[Index, Notes]:
    samples, notes = read_rows(source, reading)
    index = Index.of(samples if isinstance(samples, Sequence) else progress(samples, source, " samples"))
    if index and reading.masks:
        index = _require_masks(index, source, reading.masks, notes)
    if notes.unread and reading.labels != "none":
        _count_unread_labels(index, source, notes)
    notes.show(source)
    if not index:
        if other := notes.lines.get("other kind"):
            raise UsageError(f"found no {reading.kind}s in {source}: {other}.")
        usual = ", ".join(list(reading.extensions)[:4])
        raise UsageError(f"found no samples in {source}. Expected files such as {usual}, a manifest, Parquet or tars.")
    if reading.label_column and not index.count_filled("label"):
        raise UsageError(f"{source} has no values in a column {quoted(reading.label_column)}. Check --label_column.")
    check_flags(source, reading, notes.roles)
    return index, notes


def _count_unread_labels(index: Index, source: str, notes: Notes) -> None:
    """In each split. Where no sample has a label, only a .cls is known to have held one."""
    labelled = index.filled("label") | index.filled("rating")
    names = [name for name, sidecar in notes.unread.items() if labelled.any() or sidecar.lower().endswith(".cls")]
    unread = pc.is_in(index.column("name"), as_column(names)).to_numpy(zero_copy_only=False) & ~labelled
    splits = {name: index.equal("split", name) for name in ("train", "val", "test")}
    splits["train"] |= ~index.filled("split")
    for name, rows in splits.items():
        lost, size = int((unread & rows).sum()), int(rows.sum())
        if lost > FEW_FILES:
            where = source if size == len(index) else f"the {name} split of {source}"
            problem = f"{lost} of {size} samples in {where} have no label, as their sidecars cannot be read"
            notes.lose(problem, "Mend those", share=lost / size)


def _require_masks(index: Index, source: str, masks: str, notes: Notes) -> Index:
    """A split without any, such as a competition's test set, cannot be scored, and becomes unused."""
    if not index.count_filled("mask_name") and "unpaired" in notes.lines:
        raise Misread(f"in {source}, {notes.lines['unpaired']}. Each picture needs one mask, named as it is.")
    if not index.count_filled("mask_name"):
        named = "" if masks == "auto" else f" called {quoted(masks)}"
        raise Misread(
            f"found no masks{named} for the pictures of {source}. Give the folder that holds both images/ and masks/ "
            "as --data or --files_dir, or name the masks' folder, file ending or column with --masks."
        )
    unscored = {"val", "test"} - index.take(index.filled("mask_name")).counts("split").keys()
    for split in sorted(unscored & index.counts("split").keys()):
        notes.add(f"warning: the {split} split has no masks, so it is not scored")
    return index.with_column("split", mapped(index.column("split"), lambda s: "unused" if s in unscored else s))


def check_flags(source: str, reading: Reading, roles: set[str]) -> None:
    """A flag that names a column must have met one. Those of --predict may be the run's own, for its other data."""
    if reading.predicting:
        return
    for role, name in {"split": reading.split_column, "group": reading.group_column}.items():
        if name and role not in roles:
            raise UsageError(f"{source} has no column {quoted(name)}. Check --{role}_column.")
    for flag, value in {"--files_dir": reading.files_dir, "--file_column": reading.file_column}.items():
        if value and not roles & {"file", "part"}:
            tell(f"note: {flag} has no effect on {source}, where no table is read")


# What kind of source is it?


def read_rows(source: str, reading: Reading, lazily: bool = False) -> Rows:
    """`lazily` allows a large manifest to be read without looking at its files."""
    if is_address(source):
        return read_remote_shards(source, reading)
    if os.path.isdir(source):
        if hub.is_saved_dataset(Path(source)):
            rows = _read_data_sets(hub.load_saved(source), source, reading)
            rows.notes.add("layout: a saved data set")
        else:
            rows = _read_folder(Folder(source), reading)
        rows.notes.include(hub.point_out_subsets(source))
        return rows
    if os.path.isfile(source) and Path(source).suffix.lower() in TABLE_SUFFIXES:
        return _read_manifest(Folder(os.path.dirname(source)), Path(source).name, reading, lazily)
    files = [source] if os.path.isfile(source) else without_outputs(matching_files(source))
    if files:
        return _read_files(files, reading, lazily)
    if repository := hub.as_repository(source):
        splits = hub.load_repository(repository)
        rows = _read_data_sets(splits, repository.name, reading)
        rows.notes.add(f"layout: a data set repository, with the splits {some(list(splits))}")
        return rows
    raise UsageError(
        f"{clipped(source, 200)} does not exist. Give a folder, a manifest, shards, or a Hub id like owner/name."
    )


def expanded(source: str) -> Sequence[object]:
    """What a pattern or an address stands for now."""
    if is_address(source):
        return list_shards(source)
    return [source] if os.path.exists(source) else without_outputs(matching_files(source))


def _read_manifest(tree: Folder, name: str, reading: Reading, lazily: bool) -> Rows:
    rows = Manifest(tree, name, reading).as_source(lazily)
    if split_named(stem_of(name)) == "train":
        siblings = sorted(Path(tree.root).glob(f"*{Path(name).suffix}"))
        if found := [other.name for other in siblings if split_named(other.stem) == "val"]:
            rows.notes.add(f"not read as part of it: {found[0]}, which --val_data can name")
    return rows


def _read_files(files: list[str], reading: Reading, lazily: bool) -> Rows:
    """A single file, or those that a pattern matches."""
    root = os.path.commonpath([os.path.dirname(file) for file in files])
    names = [os.path.relpath(file, root or ".").replace(os.sep, "/") for file in files]
    if not all(name.lower().endswith(TABLE_SUFFIXES) for name in names):
        return _read_folder(Folder(root, names), reading)
    tree = Folder(root)
    return Rows.join([Manifest(tree, name, reading).as_split(split_of_shard(name), lazily) for name in names])


def _read_data_sets(splits: dict[str, Any], root: str, reading: Reading) -> Rows:
    parts = []
    for name, data in splits.items():
        if isinstance(data, Folder):
            found, notes = _read_folder(data, reading)
            samples = list(found)
            for sample in samples:
                sample.split = split_of_shard(name)
            parts.append(Rows(samples, notes))
        else:
            parts.append(read_dataset(data, root, name, reading))
    return Rows.join(parts)


# Which of the things in a folder are the data: manifests, shards or loose files?

_FEW_LOOSE_FILES = 10  # so few beside shards are previews; more, and the shards are someone's backup
_KINDS = {  # for a folder that was given to the wrong script
    (".mp4", ".mov", ".mkv", ".avi", ".webm"): "videos, which train_av.py reads",
    (".wav", ".flac", ".mp3", ".ogg", ".m4a"): "recordings, which train_asr.py reads",
    (".jpg", ".jpeg", ".png", ".tif", ".webp"): "pictures, which train_finetune.py and the other image scripts read",
}


def _read_folder(tree: Folder, reading: Reading) -> Rows:
    if reading.kind == "sound" and tree.whole:  # FunASR's folders may have too many recordings to walk through
        metadata, tables = find_tables(tree.top())
        lists = named_for_splits([name for name in tables if name.lower().endswith(".jsonl")])
        if lists and not metadata:
            return read_split_tables(tree, lists, reading, lazily=True)
    loose = sum(map(reading.wants, tree.paths))
    shards, statistics = _find_shards(tree, reading, has_loose=loose > 0)
    use_shards = bool(shards) and loose < _FEW_LOOSE_FILES
    if loose and not use_shards and (packed := _packed_besides(tree, shards, reading)):
        question = f"{tree.root} holds {loose} loose files, and others in {packed}."
        reading.doubt(f"{question} Give --data the packed ones, or move those away.")
    rows = read_shards([Shard(tree.root, name) for name in shards], reading) if use_shards else read_tree(tree, reading)
    rows.notes.include(tree.notes)
    if not loose and not shards:
        for endings, reader in _KINDS.items():
            if count := sum(path.lower().endswith(endings) for path in tree.paths):
                rows.notes.add(f"it holds {count} {reader}", "other kind")
    if statistics:
        rows.notes.add(f"not shards, since they hold no samples: {some(sorted(statistics), 3)}")
    if loose and shards:
        chosen = "shards" if use_shards else "files"
        rows.notes.add(f"note: {tree.root} holds both shards and loose files; reading only the {chosen}")
    return rows


def _find_shards(tree: Folder, reading: Reading, has_loose: bool) -> tuple[list[str], set[str]]:
    """The shards, and the Parquet files that are only statistics. Zip files count if there is nothing else."""
    shards = [path for path in tree.paths if path.lower().endswith((".parquet", ".tar", ".tar.gz", ".tgz"))]
    if not shards and not has_loose:
        return [path for path in tree.paths if path.lower().endswith(".zip")], set()
    if not shards or (has_loose and find_tables(tree).metadata):
        return [], set()
    if len(shards) == 1 and not has_loose:
        return shards, set()
    tars = {posixpath.splitext(path)[0] for path in shards if path.lower().endswith(".tar")}
    parquet = [path for path in shards if path.lower().endswith(".parquet")]
    statistics = {path for path in parquet if _is_statistics(tree, path, posixpath.splitext(path)[0] in tars, reading)}
    if len(statistics) == len(shards) and not has_loose:  # reading them will say what they lack
        return shards, set()
    return [path for path in shards if path not in statistics], statistics


def _packed_besides(tree: Folder, shards: list[str], reading: Reading) -> str | None:
    """A shard or a zip file that is no backup of the loose files, since most of its names are not among theirs."""
    if parquet := [path for path in shards if path.lower().endswith(".parquet")]:
        return parquet[0]
    for path in [*shards, *(path for path in tree.paths if path.lower().endswith(".zip"))][:_FEW_LOOSE_FILES]:
        with suppress(UsageError):  # it is compressed or damaged, and so of no use
            members = list(filter(reading.wants, Archive(tree.root, path).paths))
            unpacked = {stem_key(member) for member in members if stem_key(member) in tree.by_stem}
            if 2 * len(unpacked) < len(set(map(stem_key, members))):
                return path
    return None


def _is_statistics(tree: Folder, path: str, beside_tar: bool, reading: Reading) -> bool:
    try:
        with open_parquet(tree.where(path), lambda: tree.open(path)) as parquet:
            schema = parquet.schema_arrow
    except UsageError:
        return beside_tar
    lists_files = not beside_tar and find_column(file_columns(reading), schema.names)
    return not packed_columns(schema) and not lists_files
