"""Which of the things in a folder are the data: manifests, shards or loose files."""

import os
import posixpath
from collections.abc import Iterable

from common.errors import UsageError, some
from readers.columns import FILE_NAMES, find_column
from readers.contents import metadata_of, named_for_splits, read_whole, split_tables
from readers.manifests import METADATA_FILES
from readers.reading import Reading, watch
from readers.samples import Sample
from readers.shards import Shard, index_shards
from readers.tables import packed_columns, parquet_schema
from readers.trees import Folder

_TARS = (".tar", ".tar.gz", ".tgz")
_FEW_LOOSE_FILES = 10  # so few beside shards are previews; more, and the shards are someone's backup


def read_folder(tree: Folder, reading: Reading) -> Iterable[Sample]:
    if reading.kind == "sound" and (lists := _funasr_lists(tree)):  # its recordings may be too many to walk through
        return (sample for sample, _ in split_tables(tree, lists, reading, lazily=True))
    loose = [path for path in tree.paths if reading.wants(path)]
    shards = [] if loose and metadata_of(tree) else _shards(tree, reading, bool(loose))
    use_shards = bool(shards) and len(loose) < _FEW_LOOSE_FILES
    if loose and shards:
        chosen = "shards" if use_shards else "files"
        reading.tell(f"note: {tree.root} holds both shards and loose files; reading only the {chosen}")
    if use_shards:
        return index_shards([Shard(tree.root, name) for name in shards], reading)
    return read_whole(tree, reading)


def _funasr_lists(tree: Folder) -> dict[str, str]:
    if not tree.whole:
        return {}
    watch(tree.root)
    top = sorted(os.listdir(tree.root or "."))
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
