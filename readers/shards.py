"""Indexing shards side by side. Their folders are judged together, because one shard may hold a single class.

The processes that do it import this module, so nothing here may import PyTorch.
"""

import gc
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import Parallel, cpu_count, delayed

from common.errors import UsageError, some
from common.files import appearing
from readers.cache import WHOLE, RemoteTar, RowGroups, cache_folder, make_cache
from readers.copies import with_marks
from readers.folders import Group, group_by_folder, judge_folders, label_flat_splits, list_tree, read_tree
from readers.index import Index, as_column
from readers.layout import shared_folders, split_of_shard
from readers.parquet import read_parquet
from readers.reading import Notes, Reading, Record, progress, recording, watch, watch_recorded
from readers.remote import Remote, list_shards, retrying
from readers.samples import Rows, Tar
from readers.trees import Archive

_WORTH_PROCESSES = 1 << 26  # bytes of shards
_DOWNLOADS = 8  # at once
_COMPANION = re.compile(r"annot|(?<!un)label(?!l?ed)|caption|meta|devkit|readme", re.IGNORECASE)  # of the shards


class Shard(NamedTuple):
    root: str
    name: str
    remote: Remote | None = None

    @property
    def path(self) -> str:
        return os.path.join(self.root, self.name)

    @property
    def is_parquet(self) -> bool:
        return self.name.lower().endswith(".parquet")

    @property
    def size(self) -> int:
        if self.remote:
            return self.remote.size
        return os.path.getsize(self.path) if os.path.isfile(self.path) else 0


@dataclass
class _Indexed:
    """What one shard gives. An archive among others has `groups`, whose folders are still to be judged."""

    index: Index
    notes: Notes
    groups: Sequence[Group] = ()
    numbers: np.ndarray | None = None  # of each sample's group
    listed: bool = False
    may_label_a_split: bool = False  # by a table in it
    record: Record = field(default_factory=Record)


def read_remote_shards(source: str, reading: Reading) -> Rows:
    """They are named and ordered as a copy on disk would be."""
    remotes = list_shards(source)
    root = source.rstrip("/") + "/"
    if all(remote.address.startswith(root) for remote in remotes):
        remotes.sort(key=lambda remote: remote.address.split("/"))
    else:
        root = "/".join(shared_folders(remote.address.split("/")[:-1] for remote in remotes)) + "/"
    shards = [Shard(root, remote.address.removeprefix(root), remote) for remote in remotes]
    tars = {posixpath.splitext(shard.name)[0] for shard in shards if not shard.is_parquet}
    statistics = [shard.name for shard in shards if shard.is_parquet and posixpath.splitext(shard.name)[0] in tars]
    rows = read_shards([shard for shard in shards if shard.name not in statistics], reading)
    if statistics:
        rows.notes.add(f"not shards, since tars have the same names: {some(statistics, 3)}")
    return rows


def read_shards(shards: Sequence[Shard], reading: Reading) -> Rows:
    """The samples are an `Index`."""
    notes = Notes()
    notes.add(f"layout: packed in {some([shard.name for shard in shards], 3)}")
    for shard in shards:
        if not shard.remote:
            watch(shard.path)
    found = list(progress(_index_all(shards, reading), shards[0].root, " shards", len(shards)))
    for shard, each in zip(shards, found, strict=True):
        notes.include(each.notes)
        watch_recorded(each.record)
        if each.index or (len(shards) == 1 and not shard.is_parquet):
            continue
        # A Parquet file states that it has no rows, as the empty partitions of a large job do.
        if shard.is_parquet or _COMPANION.search(posixpath.basename(shard.name)):
            notes.add(f"warning: {shard.path} holds no samples")
        else:
            notes.lose(f"{shard.path} holds no samples", "Copy it again or move it away")

    groups = [group for each in found for group in each.groups]
    judged = judge_folders(groups, notes.roles, any(each.listed for each in found), reading, packed=True)
    notes.include(judged.notes)
    splits, labels = iter(judged.splits), iter(judged.labels)
    for shard, each in zip(shards, found, strict=True):
        if not each.groups:
            continue
        each.index = each.index.with_column("split", as_column(islice(splits, len(each.groups))).take(each.numbers))
        if judged.labels:
            each.index = each.index.with_column("label", as_column(islice(labels, len(each.groups))).take(each.numbers))
        if judged.labels and each.may_label_a_split:
            archive = Archive(shard.root, shard.name)
            samples = list(each.index)
            contents = list_tree(archive, reading)
            notes.include(label_flat_splits(archive, contents.unread, samples, contents.paths, reading))
            each.index = Index.of(samples)
    return Rows(Index.join(each.index for each in found), notes)


def _index_all(shards: Sequence[Shard], reading: Reading) -> Iterator[_Indexed]:
    total = sum(shard.size for shard in shards)
    limit = reading.cache_gb * 1e9
    largest = max(shards, key=lambda shard: shard.size)
    processes = min(cpu_count(), len(shards)) if total > _WORTH_PROCESSES else 1
    jobs, downloads, keep = processes, None, False
    if largest.remote:
        if 3 * largest.size > limit:
            raise UsageError(
                f"{largest.path} has {largest.size / 1e9:.3g} GB, and the cache must hold three shards. "
                f"Raise --cache_gb from {reading.cache_gb:g}, or copy the data to a disk."
            )
        make_cache()
        downloads = cache_folder()
        keep = total < limit / 3  # then training need not fetch them again
        jobs = int(min(_DOWNLOADS, len(shards), limit / 3 / max(1, largest.size)))
    tasks = (delayed(_index_one)(shard, reading, len(shards) == 1, downloads, keep) for shard in shards)
    if processes == 1:
        return Parallel(jobs, backend="threading", return_as="generator")(tasks)
    return Parallel(jobs, backend="loky", return_as="generator", batch_size=1, idle_worker_timeout=2)(tasks)


def _index_one(shard: Shard, reading: Reading, alone: bool, downloads: Path | None, keep: bool) -> _Indexed:
    with recording() as record, _without_collecting():
        if remote := shard.remote:
            with tempfile.TemporaryDirectory(dir=downloads) as folder:
                copy = Path(folder, "shard")
                retrying(remote.address, lambda: remote.download(copy))
                found = _index_file(shard, reading, alone, str(copy))
                if reading.marks and not shard.is_parquet:
                    found.index = with_marks(found.index, str(copy))
                index = found.index
                index.stores = [RemoteTar(s.root, *remote) if isinstance(s, Tar) else s for s in index.stores]
                if keep and downloads:
                    _keep(index, copy, downloads)
        else:
            found = _index_file(shard, reading, alone, None)
    found.record = record
    return found


def _index_file(shard: Shard, reading: Reading, alone: bool, copy: str | None) -> _Indexed:
    if shard.is_parquet:
        rows = read_parquet(shard.root, shard.name, reading, shard.remote, copy)
        return _Indexed(Index.of(rows.samples), rows.notes)
    archive = Archive(shard.root, shard.name, copy)
    if alone:
        rows = _read_alone(archive, reading)
        archive.notes.include(rows.notes)
        return _Indexed(Index.of(rows.samples), archive.notes)
    samples, paths, notes, listed, unread = list_tree(archive, reading)
    archive.notes.include(notes)
    groups, numbers = group_by_folder(paths, (sample.split for sample in samples))
    has_table = any(split_of_shard(path) in ("val", "test") for path in unread)
    may_label = has_table and len(groups) > 2 and not shard.remote
    return _Indexed(Index.of(samples), archive.notes, groups, np.array(numbers, np.uint32), listed, may_label)


def _read_alone(archive: Archive, reading: Reading) -> Rows:
    """A zip file is a packed folder. So is a tar with a table or with folders that mean something: it is no shard."""
    if not archive.is_zip:
        rows = read_tree(archive, reading)
        if not rows.notes.roles & {"file", "folders"}:
            return rows
    archive.as_folder()
    return read_tree(archive, reading)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """A shard's many small objects form no cycles, and looking for some would take a fifth of the time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def _keep(index: Index, copy: Path, cache: Path) -> None:
    """Leave a download in the cache, unless it would take much more room there."""
    for block in index.stores:
        if isinstance(block, RowGroups | RemoteTar) and block.room < 1.1 * block.size + 8192:
            (cache / block.name).mkdir(exist_ok=True)
            with appearing(cache / block.name / WHOLE) as partial:
                if isinstance(block, RowGroups):
                    block.write_whole(partial, str(copy))
                else:
                    copy.replace(partial)
