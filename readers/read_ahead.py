"""Having the blocks of remote shards and of Parquet files in the cache by the time that their samples are loaded.

Training data that takes at most two thirds of --cache_gb is shuffled as a whole. Larger data is trained on in windows
of a few blocks: a third of the cache holds the current window, a third the next one, and the rest serves evaluation.
"""

import errno
import hashlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from tenacity import Retrying, retry_if_result

from common.config import RunConfig
from common.data import Interrupted, Pass, Unreachable
from common.errors import UsageError
from common.files import appearing
from common.logs import say
from common.orders import Blocks, Job, Layout, Shuffled, Windows
from readers import remote
from readers.cache import WHOLE, Block, Wanted, cache_folder, make_cache
from readers.index import Index
from readers.reading import stop_for
from readers.samples import Sample

_THREADS = 4
_WINDOWS_JUDGED = 12


class Piece(NamedTuple):
    """A whole block, or an extract with the `wanted` samples."""

    block: Block
    name: str = WHOLE
    wanted: Wanted = ()
    extract_room: int = 0

    @property
    def room(self) -> int:
        return self.extract_room or self.block.room


class ReadAhead:
    """What `common.data.ReadAhead` describes. For data that can be read in place, it does nothing."""

    def __init__(self, cache_gb: float, interrupted: Callable[[], object]) -> None:
        self._cache_gb, self._interrupted = cache_gb, interrupted
        self._limit = cache_gb * 1e9
        self._fetcher: Fetcher | None = None
        self._blocks: Blocks | None = None  # of the training samples
        self._width = 0  # blocks in a window; 0 if all are shuffled together
        self._window: int | None = None
        self._training_room = 0.0

    def close(self) -> None:
        if self._fetcher:
            self._fetcher.close()

    def want(self, purpose: str, pieces: Sequence[Piece]) -> None:
        self._fetcher = self._fetcher or Fetcher(self._limit)
        self._fetcher.limit = self._limit
        self._fetcher.want(purpose, pieces)

    def waiting(self, jobs: Iterable[Job], blocks: Blocks, pieces: Sequence[Piece | None]) -> Iterator[Job]:
        """Each job, once the pieces of its blocks are there."""
        for job in jobs:
            for number in np.unique(blocks.holding(np.array([index for index, _ in job if index >= 0]))):
                if self._fetcher and (piece := pieces[number]):
                    self._fetcher.wait(piece, self._interrupted)
            yield job

    def _need(self, room: float, blocks: Iterable[Block], remedy: str = "") -> None:
        """Only remote data is refused: runs on local Parquet may have begun without any limit."""
        if room <= self._limit:
            return
        needs = f"this run needs {room / 1e9:.3g} GB of cache, more than --cache_gb {self._cache_gb:g}"
        if any(block.remote for block in blocks):
            raise UsageError(f"{needs}. Raise it to {1.01 * room / 1e9:.3g}{remedy}.")
        say(f"note: {needs}, and takes it")
        self._limit = room

    # Training

    def plan(
        self, order: Shuffled, samples: Sequence[Sample], layout: Layout, before: int | None, cfg: RunConfig
    ) -> int:
        """This may put `order` in windows. A resumed run keeps its own, wherever the data is now."""
        if not before and not _lie_in_blocks(samples):
            return 0
        index = Index.of(samples)
        self._order, self._layout, self._blocks = order, layout, blocks_of(index)
        blocks = [store for store in self._blocks.stores if isinstance(store, Block)]
        rooms = [block.room for block in blocks] or [0]
        if before is not None and not (cfg.accept_changes and any(rooms)):
            self._width = before
        elif order.can_use_windows:
            self._width = _width_within(self._limit, rooms)
        self._training_room = 2 * self._width * max(rooms) if self._width else sum(rooms)
        remedy = "" if before is None else ", or add --accept_changes for a new order"
        self._need(1.5 * self._training_room, blocks, remedy)
        if self._width:
            windows = Windows(self._blocks, self._width, layout.seed)
            order.use_windows(windows)
            say(f"note: the {len(self._blocks)} shards are mixed at most {self._width} at a time (--cache_gb)")
            _check_mixing(cfg, index, windows, resumed=before is not None)
        return self._width

    def reach(self, step: int, steps: range) -> None:
        if not self._blocks or step >= steps.stop:
            return
        window = self._order.window_at(self._layout, step, steps.start) if self._width else 0
        if window == self._window:
            return
        self._window = window
        numbers = list(range(len(self._blocks)))
        if self._width:
            last = self._order.window_at(self._layout, steps.stop, steps.start)
            numbers = self._order.blocks_of(window) + (self._order.blocks_of(window + 1) if window < last else [])
        stores = [self._blocks.stores[number] for number in numbers]
        if pieces := [Piece(store) for store in stores if isinstance(store, Block)]:
            self.want("training", pieces)

    def when_ready(self, jobs: Iterator[Job]) -> Iterator[Job]:
        if not self._blocks or not self._fetcher:
            return jobs
        pieces = [Piece(store) if isinstance(store, Block) else None for store in self._blocks.stores]
        return self.waiting(jobs, self._blocks, pieces)

    # Other passes

    def plan_pass(self, samples: Sequence[Sample]) -> Pass:
        if not self._width and not _lie_in_blocks(samples):
            return Pass(range(len(samples)))
        index = Index.of(samples)
        blocks = blocks_of(index)
        by_block = np.argsort(blocks.holding(np.arange(len(index))), kind="stable")
        members = np.split(by_block, blocks.sizes.cumsum()[:-1])
        training = self._blocks.stores if self._blocks and not self._width else []
        kept = {store.name for store in training if isinstance(store, Block)}  # in the cache for the whole run
        pieces = [_piece(store, index.take(own), kept) for store, own in zip(blocks.stores, members, strict=True)]
        rooms = [0 if not piece or piece.block.name in kept else piece.room for piece in pieces]
        self._need(self._training_room + max(rooms), [piece.block for piece in pieces if piece])
        # Batches follow the blocks, unless all of them fit.
        streams = bool(self._width) or self._training_room + sum(rooms) > self._limit
        spare = self._limit - self._training_room
        return _FetchingPass(self, by_block if streams else range(len(index)), blocks, pieces, rooms, spare)


class _FetchingPass(Pass):
    """It wants as many of the coming `pieces`, one for each block, as fit into `spare` bytes."""

    def __init__(
        self,
        ahead: ReadAhead,
        order: range | np.ndarray,
        blocks: Blocks,
        pieces: list[Piece | None],
        rooms: list[int],
        spare: float,
    ) -> None:
        super().__init__(order)
        self._ahead, self._blocks, self._pieces, self._spare = ahead, blocks, pieces, spare
        self._totals = np.cumsum([0, *rooms])
        self._first = -1  # of the pieces that are wanted

    def when_ready(self, jobs: Iterable[Job]) -> Iterable[Job]:
        return self._ahead.waiting(jobs, self._blocks, self._pieces)

    def reach(self, position: int) -> None:
        if position >= len(self.order):
            first = len(self._pieces)
        elif isinstance(self.order, range):
            first = 0
        else:
            first = int(np.searchsorted(self._blocks.sizes.cumsum(), position, "right"))
        if first != self._first and any(self._pieces):
            end = int(np.searchsorted(self._totals, self._totals[first] + self._spare, "right")) - 1
            self._ahead.want("pass", [piece for piece in self._pieces[first:end] if piece])
        self._first = first


def blocks_of(index: Index) -> Blocks:
    """Each of its stores counts as a block."""

    def runs() -> list[list[int]]:
        encoded = pc.run_end_encode(index.column("store"))
        return [encoded.values.to_pylist(), encoded.run_ends.to_pylist()]

    numbers, ends = index.remember("runs", runs)
    return Blocks(index.stores, numbers, ends)


def _lie_in_blocks(samples: Sequence[Sample]) -> bool:
    stores = samples.stores if isinstance(samples, Index) else (sample.store for sample in samples)
    return any(isinstance(store, Block) for store in stores)


def _piece(store: Any, samples: Index, kept: set[str]) -> Piece | None:
    """What to fetch of a block for these of its samples: all of it, or an extract if they take less than half."""
    if not isinstance(store, Block):
        return None
    if store.name in kept or 2 * samples.numbers("size").sum() > store.room:
        return Piece(store)
    parts = [part for sample in samples for part in (sample, sample.mask) if part and part.store is store]
    wanted = sorted({(part.key, part.size) for part in parts})
    room = store.room_for(wanted)
    name = hashlib.sha256(repr(wanted).encode()).hexdigest()[:16]
    return Piece(store, f"{name}.arrow", wanted, room) if room < store.room else Piece(store)


def _width_within(limit: float, rooms: Sequence[int]) -> int:
    """The blocks in a window, or 0 if all fit."""
    return max(1, int(limit / 3 / max(rooms))) if 1.5 * sum(rooms) > limit else 0


def foresee_mixing(cfg: RunConfig, train: Index) -> None:
    """For --list_data."""
    if not _lie_in_blocks(train):
        return
    blocks = blocks_of(train)
    if width := _width_within(cfg.cache_gb * 1e9, [store.room for store in blocks.stores if isinstance(store, Block)]):
        _check_mixing(cfg, train, Windows(blocks, width, cfg.seed), resumed=False)


def _check_mixing(cfg: RunConfig, index: Index, windows: Windows, resumed: bool) -> None:
    """A window is poor if it has at most half of the classes that shuffling would give it, which rare ones may miss."""
    sizes = np.array(list(index.counts("label").values()))
    if len(sizes) < 2:
        return
    judged, poor = windows.of_epoch(0)[:_WINDOWS_JUDGED], []
    for window in judged:
        counts = index.take(windows.blocks.samples_in(window)).counts("label")
        samples = sum(counts.values())
        expected = round((1 - (1 - samples / sizes.sum()) ** sizes).sum())
        if counts and 2 * len(counts) <= min(expected, samples / 3):  # a handful may be alike by chance
            poor.append(len(counts))
    if 3 * len(poor) < len(judged):
        return
    problem = (
        f"the shards that are mixed together have only {poor[0]} of {len(sizes)} classes, which harms training. "
        "Write the shards from shuffled data, or raise --cache_gb until all of it fits"
    )
    if resumed or cfg.max_skipped >= 1:
        say(f"warning: {problem}")
    else:
        stop_for(cfg, problem)


class Fetcher:
    """Threads that fill this machine's cache with what is wanted, and keep it within its `limit` of bytes.

    Every rank says what it wants, and all want the same. The cache's keeper does the fetching, and the others watch.
    """

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._folder = cache_folder()
        self._lists: dict[str, Sequence[Piece]] = {"pass": [], "training": []}  # the more urgent first
        self._wanted: dict[Path, Piece] = {}
        self._changed = threading.Condition()
        self._closed = False
        # Bytes on disk or on their way there, in the order in which they may be deleted.
        self._held: dict[Path, int] = {}
        self._busy: set[Path] = set()
        self._threads = []
        if make_cache():
            self._held = {path: path.stat().st_size for path in self._folder.glob(f"*/{WHOLE}")}  # from indexing
            self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(_THREADS)]
        for thread in self._threads:
            thread.start()

    def _path(self, piece: Piece) -> Path:
        return self._folder / piece.block.name / piece.name

    def want(self, purpose: str, pieces: Sequence[Piece]) -> None:
        """In place of what `purpose` wanted before. Both lists together must fit."""
        with self._changed:
            before = {path: self._held[path] for path in map(self._path, self._lists[purpose]) if path in self._held}
            rest = {path: size for path, size in self._held.items() if path not in before}
            # Training is done with a block for this epoch, whereas the next evaluation needs the same again.
            self._held = before | rest if purpose == "training" else rest | before
            self._lists[purpose] = pieces
            self._wanted = {self._path(piece): piece for each in self._lists.values() for piece in each}
            self._changed.notify_all()

    def wait(self, piece: Piece, interrupted: Callable[[], object]) -> None:
        """Unless it is not wanted yet: then its samples are read from their source."""
        path = self._path(piece)
        deadline = None  # from the first failure
        while path in self._wanted and not path.exists():
            if reason := interrupted():
                raise Interrupted(reason)
            with suppress(FileNotFoundError):
                problem = _note_of(path).read_text("utf-8", "replace")
                if deadline is None:
                    say(f"warning: cannot fetch {piece.block.path}; trying again for {remote.PATIENCE_S:g} s")
                    deadline = time.monotonic() + remote.PATIENCE_S
                if time.monotonic() > deadline:
                    raise Unreachable(problem or remote.failure(piece.block.path, OSError(errno.ENOSPC, "")))
            time.sleep(0.005)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        deadline = time.monotonic() + 3  # nothing is gained by finishing a download
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self) -> None:
        while True:
            with self._changed:
                if self._closed:
                    return
                if not (path := self._claim()):
                    self._changed.wait(1)
                    continue
                piece = self._wanted[path]
            size = self._fetch(piece, path)
            with self._changed:
                self._busy.remove(path)
                if size:
                    self._held[path] = size
                else:
                    del self._held[path]
                self._changed.notify_all()

    def _claim(self) -> Path | None:
        """The most urgent piece that is missing, if room can be made for it."""
        path = next((path for path in self._wanted if path not in self._held), None)
        if path is None:
            return None
        excess = sum(self._held.values()) + self._wanted[path].room - self.limit
        for old in list(self._held):
            if excess <= 0:
                break
            if old not in self._wanted and old not in self._busy:
                with suppress(PermissionError):  # on Windows, while a worker reads it
                    old.unlink(missing_ok=True)
                    excess -= self._held.pop(old)
        if excess > 0:
            return None
        self._held[path] = self._wanted[path].room
        self._busy.add(path)
        return path

    def _fetch(self, piece: Piece, path: Path) -> int:
        """Its size. It is 0 if the piece stopped being wanted before an attempt succeeded."""

        def unwanted() -> bool:
            return self._closed or path not in self._wanted

        def pause(seconds: float) -> None:
            with self._changed:
                self._changed.wait_for(unwanted, seconds)

        retry = Retrying(retry=retry_if_result(lambda size: size is None), wait=remote.PAUSES, sleep=pause)
        return retry(lambda: 0 if unwanted() else self._try(piece, path)) or 0

    def _try(self, piece: Piece, path: Path) -> int | None:
        try:
            path.parent.mkdir(exist_ok=True)
            _note_of(path).unlink(missing_ok=True)
            with appearing(path) as partial:
                if piece.wanted:
                    piece.block.write_extract(partial, piece.wanted)
                else:
                    piece.block.write_whole(partial)
            return path.stat().st_size
        except Exception as error:  # whoever waits for the piece passes it on
            problem = remote.failure(piece.block.path, error)
        with suppress(OSError):  # on a full disk it stays empty
            path.parent.mkdir(parents=not self._closed, exist_ok=True)
            _note_of(path).write_text(problem, "utf-8", "replace")
        return None


def _note_of(path: Path) -> Path:
    """It says why the last attempt failed, until the next begins."""
    return path.with_name(f"{path.name}.failed")
