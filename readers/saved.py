"""A run's saved indexes: built by the first launch, and reused for as long as their sources look the same.

    .plainloop.samples/index-KEY-STAMPS/samples.arrow   the `Index`
                                        about.json      its stores, and the `Record` of reading it
                                        PART.npy        the rows of each part, such as a split

KEY stands for the sources and the flags, and STAMPS for their sizes and times. So ranks whose copies of the data
differ each get the index of their own copy. An index takes about 100 bytes a sample, and every process and loader
worker maps the same file. Of loose files only up to 10,000 are stamped, so one that was edited in place may be
missed; --accept_changes looks at them all.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from common.config import RunConfig
from common.data import READING_VERSION, SAMPLES_FOLDER, Indexes, open_indexes
from common.files import LAUNCH, appearing, sync, taking_turns
from common.logs import say
from readers.cache import Block, RemoteTar, RowGroups
from readers.index import Index
from readers.reading import (
    FLAGS,
    LATER_FLAGS,
    Record,
    began_with_absolute_names,
    check_losses,
    recording,
    stamp,
    stopping_losses,
)
from readers.samples import Absent, Cells, Files, Tar, Zip
from readers.sources import expanded

_LAYOUT = 1  # of the files
_FIRST_RELEASE = "0.1.0"  # a part of every stored key. It is not the current version: a run keeps its index for good
_LARGE = 100_000  # samples; what follows from fewer is worked out again by each launch
_COSTLY_S = 30  # an index that took longer is kept even by a launch that is refused
_STORES = {kind.__name__: kind for kind in (Files, Tar, Zip, Absent, Cells, RemoteTar, RowGroups)}  # as stored
_About = Mapping[str, Any]  # about.json


class Listing(NamedTuple):
    parts: Mapping[str, Index]  # selections from one table
    extra: Any = None  # for JSON


def saved_listing(
    cfg: RunConfig,
    sources: Sequence[str],
    options: Any,
    read: Callable[[], Listing],
    leaves_out: Callable[[Any], bool] = lambda extra: False,
) -> Listing:
    """What `read` gives. It may depend on `sources`, on the flags that say how to read them, and on `options`.

    Outside a run, it stays in memory. `leaves_out` tells from a listing's `extra` whether it lacks any sample.
    """
    indexes = open_indexes.get(cfg.output_dir)
    if not indexes or not sources:
        with recording() as record:
            listing = read()
        check_losses(cfg, record.losses)
        return listing
    found = [expanded(source) for source in sources]
    flags = [*(getattr(cfg, name) for name in FLAGS), began_with_absolute_names(indexes.output_dir)]
    if (cfg.test_split, cfg.hold_out) != ("val", "files"):  # runs that began before there was a choice keep their key
        flags += [cfg.test_split, cfg.hold_out]
    flags += [[name, getattr(cfg, name)] for name in LATER_FLAGS if getattr(cfg, name) != "auto"]
    key = _digest([_LAYOUT, READING_VERSION, _FIRST_RELEASE, sources, found, flags, options])
    trusted = partial(_is_trusted, cfg, leaves_out)
    saved = _find(indexes, key, trusted)
    if not saved:
        indexes.folder.mkdir(exist_ok=True)
        copy = _digest([stamp(str(names[0])) for names in found if names])  # machines with their own need not wait
        with ExitStack() as turn:
            with suppress(FileNotFoundError):  # rank 0 has refused the data and tidied up. This rank will refuse it too
                turn.enter_context(taking_turns(indexes.folder / f"{key}-{copy}"))
            saved = _find(indexes, key, trusted) or _make(indexes, key, read)
    listing, about = saved
    check_losses(cfg, about.get("losses", {}))
    return listing


def _is_trusted(cfg: RunConfig, leaves_out: Callable[[Any], bool], about: _About) -> bool:
    """An earlier launch's index never stops this one: a folder's permissions can be mended without a new stamp."""
    if about["launch"] == _launch():
        return True
    if cfg.accept_changes and not about["complete"]:  # it is not enough that a sample of the files is unchanged
        return False
    losses = about.get("losses")
    if losses is None:  # earlier releases kept only the signs of any
        suspect = leaves_out(about["extra"]) or any(line.startswith("warning") for line in about["said"])
        losses = {"unknown": 1.0} if suspect else {}
    return not stopping_losses(cfg, losses)


def _find(indexes: Indexes, key: str, trusted: Callable[[_About], bool]) -> tuple[Listing, _About] | None:
    folders = {indexes.output_dir / SAMPLES_FOLDER, indexes.folder}
    for path in [path for folder in folders for path in folder.glob(f"index-{key}-*")]:
        with suppress(OSError, ValueError, KeyError, pa.ArrowException):  # a damaged one is made again
            about = json.loads((path / "about.json").read_bytes())
            if trusted(about) and all(stamp(file) == known for file, known in about["stamps"].items()):
                listing = _open(indexes, path, about)
                for line in about["said"]:
                    say(line)
                return listing, about
    return None


def _make(indexes: Indexes, key: str, read: Callable[[], Listing]) -> tuple[Listing, _About]:
    began = time.monotonic()
    with recording() as record:
        listing = read()
    whole = next(iter(listing.parts.values()))
    about = _about(record, whole.stores, listing)
    path = indexes.folder / f"index-{key}-{_digest(about)}"
    with appearing(path) as folder:
        folder.mkdir()
        Index(whole.table, whole.stores).write(folder / "samples.arrow")
        for name, part in listing.parts.items():
            part.write_rows(folder / f"{name}.npy")
        (folder / "about.json").write_text(json.dumps(about))
        if time.monotonic() - began > _COSTLY_S:
            (folder / "costly").touch()
        for file in folder.iterdir():
            sync(file)
    del listing, whole
    pa.default_memory_pool().release_unused()
    return _open(indexes, path, about), about


def _about(record: Record, stores: Sequence[Any], listing: Listing) -> dict[str, Any]:
    return {
        "launch": _launch(),
        "said": record.said,
        "losses": record.losses,
        "stamps": dict(record.loose) | record.stamps,
        "complete": record.stride == 1,
        "stores": [[type(store).__name__, *(getattr(store, each.name) for each in fields(store))] for store in stores],
        "parts": list(listing.parts),
        "extra": listing.extra,
    }


def _open(indexes: Indexes, path: Path, about: _About) -> Listing:
    path = path.absolute()
    stores = [_STORES[kind](*values) for kind, *values in about["stores"]]
    whole = Index.open(path / "samples.arrow", stores)
    slow = len(whole) > _LARGE or any(isinstance(store, Block) for store in stores)
    parts = {name: whole.part(path / f"{name}.npy", path / name if slow else None) for name in about["parts"]}
    indexes.used.add(path.name)
    return Listing(parts, about["extra"])


def _launch() -> str:
    return os.environ.get(LAUNCH, "")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
