"""From what the user names with --data to a list of samples."""

import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from common.config import RunConfig
from common.errors import UsageError, clipped, quoted
from readers.folders import read_folder
from readers.hub import as_repository, point_out_subsets, read_repository
from readers.index import Index, settled_labels
from readers.layout import split_named, split_of_shard
from readers.manifests import MANIFEST_SUFFIXES, Manifest
from readers.masks import require_masks
from readers.parquet import is_saved_dataset, read_saved
from readers.reading import Reading, progress
from readers.remote import is_address, list_shards, matching_files
from readers.samples import Sample
from readers.shards import index_shards, remote_shards
from readers.trees import Folder

# From what the user names with --data to its samples.


def stream_source(source: str, reading: Reading, lazily: bool = False) -> Iterable[Sample]:
    """`lazily` allows a large manifest to be read without looking at its files."""
    path = Path(source)
    if is_address(source):
        return index_shards(remote_shards(source, reading), reading)
    if os.path.isdir(path):
        point_out_subsets(source, reading)
        return read_saved(source, reading) if is_saved_dataset(path) else read_folder(Folder(source), reading)
    if os.path.isfile(path) and path.suffix.lower() in MANIFEST_SUFFIXES:
        return _read_manifest(source, reading, lazily)
    if matches := [source] if os.path.isfile(path) else matching_files(source):
        root = os.path.commonpath([os.path.dirname(match) for match in matches])
        names = [os.path.relpath(match, root or ".").replace(os.sep, "/") for match in matches]
        if all(name.lower().endswith(MANIFEST_SUFFIXES) for name in names):
            return _read_manifests(Folder(root), names, reading, lazily)
        return read_folder(Folder(root, names), reading)
    if repository := as_repository(source):
        return read_repository(repository, reading)
    raise UsageError(
        f"{clipped(source, 200)} does not exist. Give a folder, a manifest, shards, or a Hub id like owner/name."
    )


def expanded(source: str) -> Sequence[object]:
    """What a pattern or an address stands for now."""
    if is_address(source):
        return list_shards(source)
    return [source] if os.path.exists(source) else matching_files(source)


def index_source(source: str, reading: Reading) -> Index:
    """Labels are still as written: see `settled_labels`."""
    samples = stream_source(source, reading)
    index = Index.of(samples if isinstance(samples, Sequence) else progress(samples, source, " samples"))
    if index and reading.masks:
        index = require_masks(index, source, reading)
    reading.show(source)
    if not index:
        usual = ", ".join(list(reading.extensions)[:4])
        raise UsageError(f"found no samples in {source}. Expected files such as {usual}, a manifest, Parquet or tars.")
    if reading.label_column and not index.count_filled("label"):
        raise UsageError(f"{source} has no values in a column {quoted(reading.label_column)}. Check --label_column.")
    return index


def _read_manifest(source: str, reading: Reading, lazily: bool) -> Iterator[Sample]:
    yield from Manifest(Folder(os.path.dirname(source)), Path(source).name, reading).on_its_own(lazily)
    _point_out_siblings(Path(source), reading)


def _read_manifests(tree: Folder, names: list[str], reading: Reading, lazily: bool) -> Iterator[Sample]:
    for name in names:
        for sample, _ in Manifest(tree, name, reading).rows(lazily):
            sample.split = sample.split or split_of_shard(name)
            yield sample


def _point_out_siblings(manifest: Path, reading: Reading) -> None:
    if split_named(manifest.stem) == "train":
        others = sorted(manifest.parent.glob(f"*{manifest.suffix}"))
        if found := [other.name for other in others if split_named(other.stem) == "val"]:
            reading.tell(f"not read as part of it: {found[0]}, which --val_data can name")


def read_source(
    source: str,
    extensions: Collection[str],
    *,
    file_column: str | None = None,
    label_column: str | None = None,
    rating_column: str | None = None,
    text_columns: Sequence[str] = (),
    cfg: RunConfig | None = None,
) -> list[Sample]:
    """List a folder, archive, manifest, shard, pattern, single file, address or Hub data set. No sample is decoded.

    For --predict, give `cfg` instead of columns: its flags then say how to find the files, and no label is read.
    """
    reading = Reading(extensions, file_column, label_column, rating_column, text_columns)
    if cfg:
        reading = Reading.for_predicting(cfg, extensions)
    index = index_source(source, reading)
    return list(settled_labels([index], source, from_cells="label" in reading.roles)[0])
