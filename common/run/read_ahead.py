"""Having the blocks of remote shards and of Parquet files in the cache by the time that their samples are loaded.

A third of the cache holds the window that is being trained on, a third the next one, and the rest serves evaluation.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from common.errors import UsageError
from common.logs import say
from common.orders import Blocks, Job, Layout, Samples, Shuffled, Windows
from common.run.folder import Folder
from common.run.position import Position
from readers.cache import Block, Fetcher, Piece, keep_all, remove_cache
from readers.index import Index
from readers.samples import Sample


class ReadAhead:
    """Every rank makes the same calls. For data that can be read in place, they do nothing."""

    def __init__(self, run: Position, folder: Folder, layout: Layout, interrupted: Callable[[], object]) -> None:
        self._run, self._folder, self._layout, self._interrupted = run, folder, layout, interrupted
        self._limit = run.cfg.cache_gb * 1e9
        self._fetcher: Fetcher | None = None
        self._blocks: Blocks | None = None  # of the training samples
        self._width = 0  # blocks in a window; 0 if all are shuffled together
        self._window: int | None = None
        self._training_room = 0.0

    def close(self) -> None:
        if self._fetcher:
            self._fetcher.close()
        remove_cache()

    def records(self) -> dict[str, Any]:
        return {"shards_mixed": self._width} if self._width else {}

    def _want(self, purpose: str, pieces: Sequence[Piece]) -> None:
        self._fetcher = self._fetcher or Fetcher(self._limit)
        self._fetcher.limit = self._limit
        self._fetcher.want(purpose, pieces)

    def _need(self, room: float, blocks: Iterable[Block], remedy: str = "") -> None:
        """Local Parquet was read without any limit before there was one, so it is not refused."""
        if room <= self._limit:
            return
        needs = f"this run needs {room / 1e9:.3g} GB of cache, more than --cache_gb {self._run.cfg.cache_gb:g}"
        if any(block.remote for block in blocks):
            raise UsageError(f"{needs}. Raise it to {1.01 * room / 1e9:.3g}{remedy}.")
        say(f"note: {needs}, and takes it")
        self._limit = room

    # Training

    def plan(self, order: Shuffled) -> None:
        """This may put `order` in windows. A resumed run keeps its own, wherever the data is now."""
        saved: Mapping[str, Any] | None = self._folder.resume_point and self._folder.resume_point.manifest
        index = _index_of(order.samples, always=bool(saved and saved.get("shards_mixed")))
        if index is None:
            return
        self._order, self._blocks = order, Blocks(index)
        rooms = [store.room for store in self._blocks.stores if isinstance(store, Block)] or [0]
        fits = 1.5 * sum(rooms) <= self._limit or not order.can_use_windows
        self._width = 0 if fits else max(1, int(self._limit / 3 / max(rooms)))
        if saved and saved.get("shards_mixed", 0) != self._width:
            if self._run.cfg.accept_changes and any(rooms):
                self._folder.changes.note("setting", f"shards are mixed {self._width or 'all'} at a time (--cache_gb)")
            else:
                self._width = saved.get("shards_mixed", 0)
        self._training_room = 2 * self._width * max(rooms) if self._width else sum(rooms)
        blocks = [store for store in self._blocks.stores if isinstance(store, Block)]
        self._need(1.5 * self._training_room, blocks, ", or add --accept_changes for a new order" if saved else "")
        if self._width:
            order.use_windows(windows := Windows(self._blocks, self._width, self._layout.seed))
            say(f"note: the {len(self._blocks)} shards are mixed at most {self._width} at a time (--cache_gb)")
            _warn_of_sorted_classes(index, windows)

    def reach(self, step: int, first_step: int) -> None:
        """Once no rank needs the samples of earlier steps."""
        if not self._blocks or step >= self._run.total_steps:
            return
        window = self._order.window_at(self._layout, step, first_step) if self._width else 0
        if window == self._window:
            return
        self._window, numbers = window, list(range(len(self._blocks)))
        if self._width:
            last = self._order.window_at(self._layout, self._run.total_steps, first_step)
            numbers = self._order.blocks_of(window) + (self._order.blocks_of(window + 1) if window < last else [])
        if pieces := [Piece(store) for number in numbers if isinstance(store := self._blocks.stores[number], Block)]:
            self._want("training", pieces)

    def when_ready(self, jobs: Iterator[Job]) -> Iterator[Job]:
        if not self._blocks or not self._fetcher:
            return jobs
        pieces = [Piece(store) if isinstance(store, Block) else None for store in self._blocks.stores]
        return self._waiting(jobs, self._blocks, pieces)

    def _waiting(self, jobs: Iterable[Job], blocks: Blocks, pieces: Sequence[Piece | None]) -> Iterator[Job]:
        for job in jobs:
            for number in np.unique(blocks.holding(np.array([index for index, _ in job if index >= 0]))):
                if self._fetcher and (piece := pieces[number]):
                    self._fetcher.wait(piece, self._interrupted)
            yield job

    # Other passes

    def plan_pass(self, samples: Samples) -> "Pass":
        index = _index_of(samples, always=bool(self._width))
        if not index:
            return Pass(range(len(samples)))
        blocks = Blocks(index)
        holding = blocks.holding(np.arange(len(index)))
        by_block = np.argsort(holding, kind="stable")
        kept = self._blocks.stores if self._blocks and not self._width else []
        names = {store.name for store in kept if isinstance(store, Block)}
        members = np.split(by_block, blocks.sizes.cumsum()[:-1])
        pieces = [_piece(store, index.take(own), names) for store, own in zip(blocks.stores, members, strict=True)]
        rooms = [0 if not piece or piece.block.name in names else piece.room for piece in pieces]
        self._need(self._training_room + max(rooms), [piece.block for piece in pieces if piece])
        # Batches follow the blocks, unless all of them fit.
        streams = bool(self._width) or self._training_room + sum(rooms) > self._limit
        spare = self._limit - self._training_room
        return _FetchingPass(self, by_block if streams else range(len(index)), blocks, pieces, rooms, spare)


class Pass:
    def __init__(self, order: range | np.ndarray) -> None:
        self.order = order

    def when_ready(self, jobs: Iterable[Job]) -> Iterable[Job]:
        return jobs

    def reach(self, position: int) -> None:
        """Once no rank needs the samples before that position in `order`."""


class _FetchingPass(Pass):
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
        self._totals, self._first = np.cumsum([0, *rooms]), -1

    def when_ready(self, jobs: Iterable[Job]) -> Iterable[Job]:
        return self._ahead._waiting(jobs, self._blocks, self._pieces)

    def reach(self, position: int) -> None:
        first = (
            0 if isinstance(self.order, range) else int(np.searchsorted(self._blocks.sizes.cumsum(), position, "right"))
        )
        first = len(self._pieces) if position >= len(self.order) else first
        if first != self._first and any(self._pieces):
            end = int(np.searchsorted(self._totals, self._totals[first] + self._spare, "right")) - 1
            self._ahead._want("pass", [piece for piece in self._pieces[first:end] if piece])
        self._first = first


def _index_of(data: Samples, always: bool) -> Index | None:
    """The samples behind a data set, if any of them lies in a block."""
    samples: Any = getattr(getattr(data, "corpus", data), "samples", None)
    if not len(data):
        return None
    if not isinstance(samples, Sequence) or len(samples) != len(data) or not isinstance(samples[0], Sample):
        keep_all()  # whatever blocks it reads, it does so in an order that is not known here
        return None
    stores = samples.stores if isinstance(samples, Index) else (sample.store for sample in samples)
    return Index.of(samples) if always or any(isinstance(store, Block) for store in stores) else None


def _piece(store: Any, samples: Index, kept: set[str]) -> Piece | None:
    """What to fetch of a block for these of its samples."""
    if not isinstance(store, Block):
        return None
    if store.name in kept or 2 * samples.numbers("size").sum() > store.room:
        return Piece(store)
    parts = [part for sample in samples for part in (sample, sample.mask) if part and part.store is store]
    wanted = sorted({(part.key, part.size) for part in parts})
    room = store.room_for(wanted)
    name = hashlib.sha256(repr(wanted).encode()).hexdigest()[:16]
    return Piece(store, f"{name}.arrow", wanted, room) if room < store.room else Piece(store)


def _warn_of_sorted_classes(index: Index, windows: Windows) -> None:
    first = index.take(windows.blocks.samples_in(windows.of_epoch(0)[0]))
    there, classes = len(first.counts("label")), len(index.counts("label"))
    if 2 * there <= min(classes, first.count_filled("label") / 10):
        say(
            f"warning: the shards that are mixed together have only {there} of {classes} classes, which harms "
            "training. Write the shards from shuffled data, or raise --cache_gb until all of it fits"
        )
