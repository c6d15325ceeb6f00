"""Indexing shards side by side. Their folders are judged together, because one shard may hold a single class."""

import gc
import os
import posixpath
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import Parallel, cpu_count, delayed

from common.errors import UsageError, some
from common.files import appearing
from readers.cache import WHOLE, RemoteTar, RowGroups, cache_folder, make_cache
from readers.contents import Found, annotate, judge_folders, read_tree, read_whole
from readers.index import Index, as_column
from readers.layout import split_of_shard
from readers.manifests import shared_folders
from readers.parquet import read_parquet
from readers.reading import Reading, Record, include, progress, recording, watch
from readers.remote import Remote, list_shards, retrying
from readers.samples import Absent, Sample, Tar
from readers.trees import Archive

_WORTH_PROCESSES = 1 << 26  # bytes of shards
_DOWNLOADS = 8  # at once


class Shard(NamedTuple):
    root: str
    name: str
    remote: Remote | None = None

    @property
    def path(self) -> str:
        return os.path.join(self.root, self.name)

    @property
    def size(self) -> int:
        return self.remote.size if self.remote else os.path.getsize(self.path) if os.path.isfile(self.path) else 0


class _Folders(NamedTuple):
    """An archive's samples, in kinds that have the same folder and the same split so far."""

    firsts: Found  # one of each kind
    kinds: np.ndarray  # of each sample
    annotated: bool  # whether a table in it may have the labels of its validation split


class _Read(NamedTuple):
    samples: Index
    folders: _Folders | None  # if they are still to be judged
    reading: Reading
    record: Record


def remote_shards(source: str, reading: Reading) -> list[Shard]:
    """Named and ordered as a copy on disk would be."""
    remotes, root = list_shards(source), source.rstrip("/") + "/"
    if all(remote.address.startswith(root) for remote in remotes):
        remotes.sort(key=lambda remote: remote.address.split("/"))
    else:
        root = "/".join(shared_folders(remote.address.split("/")[:-1] for remote in remotes)) + "/"
    shards = [Shard(root, remote.address.removeprefix(root), remote) for remote in remotes]
    tars = {posixpath.splitext(shard.name)[0] for shard in shards if not _is_parquet(shard)}
    statistics = [shard.name for shard in shards if _is_parquet(shard) and posixpath.splitext(shard.name)[0] in tars]
    if statistics:
        reading.tell(f"not shards, since tars have the same names: {some(statistics, 3)}")
    return [shard for shard in shards if shard.name not in statistics]


def index_shards(shards: Sequence[Shard], reading: Reading) -> Index:
    reading.tell(f"layout: packed in {some([shard.name for shard in shards], 3)}")
    for shard in shards:
        if not shard.remote:
            watch(shard.path)
    found = list(progress(_read_all(shards, reading), shards[0].root, " shards", len(shards)))
    for shard, each in zip(shards, found, strict=True):
        reading.include(each.reading)
        include(each.record)
        if not each.samples and (len(shards) > 1 or _is_parquet(shard)):
            reading.tell(f"warning: {shard.path} holds no samples")
    return Index.join(_judged(shards, found, reading))


def _read_all(shards: Sequence[Shard], reading: Reading) -> Iterator[_Read]:
    total, largest, limit = sum(shard.size for shard in shards), max(shards, key=_size), reading.cache_gb * 1e9
    processes = min(cpu_count(), len(shards)) if total > _WORTH_PROCESSES else 1
    jobs, downloads, keep = processes, None, False
    if largest.remote:
        if 3 * largest.size > limit:
            raise UsageError(
                f"{largest.path} has {largest.size / 1e9:.3g} GB, and the cache must hold three shards. "
                f"Raise --cache_gb from {reading.cache_gb:g}, or copy the data to a disk."
            )
        make_cache()
        downloads, keep = cache_folder(), total < limit / 3  # then training need not fetch them again
        jobs = int(min(_DOWNLOADS, len(shards), limit / 3 / max(1, largest.size)))
    tasks = (delayed(_read)(shard, reading.fresh(), len(shards) == 1, downloads, keep) for shard in shards)
    if processes == 1:
        return Parallel(jobs, backend="threading", return_as="generator")(tasks)
    return Parallel(jobs, backend="loky", return_as="generator", batch_size=1, idle_worker_timeout=2)(tasks)


def _size(shard: Shard) -> int:
    return shard.size


def _is_parquet(shard: Shard) -> bool:
    return shard.name.lower().endswith(".parquet")


def _read(shard: Shard, reading: Reading, alone: bool, downloads: Path | None, keep: bool) -> _Read:
    with recording() as record, _without_collecting():
        if not (remote := shard.remote):
            return _Read(*_read_copy(shard, reading, alone, None), reading, record)
        with tempfile.TemporaryDirectory(dir=downloads) as folder:
            copy = Path(folder, "shard")
            retrying(remote.address, lambda: remote.download(copy))
            index, folders = _read_copy(shard, reading, alone, str(copy))
            index.stores = [RemoteTar(each.root, *remote) if isinstance(each, Tar) else each for each in index.stores]
            if keep and downloads:
                _keep(index, copy, downloads)
        return _Read(index, folders, reading, record)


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
    for block in index.stores:
        if isinstance(block, RowGroups | RemoteTar) and block.room < 1.1 * block.size + 8192:
            (cache / block.name).mkdir(exist_ok=True)
            with appearing(cache / block.name / WHOLE) as partial:
                if isinstance(block, RowGroups):
                    block.write_whole(partial, str(copy))
                else:
                    copy.replace(partial)


def _read_copy(shard: Shard, reading: Reading, alone: bool, copy: str | None) -> tuple[Index, _Folders | None]:
    if _is_parquet(shard):
        return Index.of(read_parquet(shard.root, shard.name, reading, shard.remote, copy)), None
    archive = Archive(shard.root, shard.name, reading, copy)
    if alone:
        return Index.of(_read_alone(archive, reading)), None
    found = read_tree(archive, reading)
    numbers: dict[tuple[str, str | None], int] = {}
    firsts, kinds = Found([], [], found.listed), []
    for sample, path in zip(found.samples, found.paths, strict=True):
        kinds.append(numbers.setdefault((path.rpartition("/")[0], sample.split), len(numbers)))
        if len(numbers) > len(firsts.paths):
            firsts.samples.append(Sample(path, Absent(""), split=sample.split))
            firsts.paths.append(path)
    tables = (path for path in archive.paths if path.lower().endswith((".txt", ".csv", ".tsv")))
    annotated = (
        not shard.remote and len(numbers) > 2 and any(split_of_shard(path) in ("val", "test") for path in tables)
    )
    return Index.of(found.samples), _Folders(firsts, np.array(kinds, np.uint32), annotated)


def _read_alone(archive: Archive, reading: Reading) -> list[Sample]:
    if archive.is_zip:
        archive.as_folder()
    samples = read_whole(archive, reading)
    if not archive.is_zip and reading.roles & {"file", "folders"}:  # not a shard, but a packed folder
        archive.as_folder()
        samples = read_whole(archive, reading)
    return samples


def _judged(shards: Sequence[Shard], found: list[_Read], reading: Reading) -> Iterator[Index]:
    archives = [each.folders for each in found if each.folders]
    samples = [sample for each in archives for sample in each.firsts.samples]
    paths = [path for each in archives for path in each.firsts.paths]
    counts = [count for each in archives for count in np.bincount(each.kinds).tolist()]
    firsts = Found(samples, paths, any(each.firsts.listed for each in archives))
    by_folders = bool(archives) and judge_folders(firsts, reading, packed=True, counts=counts)
    for shard, (index, folders, *_) in zip(shards, found, strict=True):
        if folders and index:
            for name in ["split", "label"] if by_folders else ["split"]:
                values = as_column(getattr(sample, name) for sample in folders.firsts.samples)
                index = index.with_column(name, values.take(folders.kinds))
            if by_folders and folders.annotated:
                archive, own = Archive(shard.root, shard.name, reading), list(index)
                annotate(archive, own, read_tree(archive, reading).paths, reading)
                index = Index.of(own)
        yield index
