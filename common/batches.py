"""Which samples a rank sees at a step, and loading them. Nothing here has state to save."""

import gc
import hashlib
import random
import signal
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from .errors import Unreadable, _lost_worker

Batch = dict[str, Any]
# What one load decodes: an (index, seed) pair per sample. Index -1 asks for any sample, as padding.
_Job = list[tuple[int, int]]
_STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name))
_SUBSTITUTE_TRIES = 200


class Samples(Protocol):
    """A data set. Items are dicts of tensors and numbers; one that cannot be read raises `Unreadable`.

    The global generators of `random`, NumPy and PyTorch are seeded for each item, so use them freely.
    What an item holds under "host" stays on the CPU when the rest of its batch goes to the device.
    Items that cannot be stacked need a method `collate(items)`, whose batch includes their `index`.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> dict[str, Any]: ...


class Batching(Protocol):
    """Batches that a script forms itself, such as by length. They must not depend on the process count."""

    steps_per_epoch: int

    def __call__(self, step: int) -> np.ndarray:
        """The indices of that update's samples, over all ranks."""


def derive_seed(*parts: int | str) -> int:
    """A 32-bit seed that is unrelated to that of any other list of parts."""
    return int.from_bytes(hashlib.blake2s("/".join(map(str, parts)).encode(), digest_size=4).digest(), "big")


def steps_per_epoch(samples: int, batch_size: int) -> int:
    """Every batch is full. The remainder sits an epoch out; a set smaller than a batch is repeated."""
    return max(1, samples // batch_size)


def _seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _training_jobs(
    samples: int, batch_size: int, seed: int, steps: range, rank: int, ranks: int, accum: int
) -> Iterator[_Job]:
    """This rank's micro-batches. The batch as a whole depends on neither `ranks` nor `accum`."""
    per_epoch, shuffled_for, order = steps_per_epoch(samples, batch_size), -1, np.empty(0, int)
    mine = np.array_split(np.array_split(np.arange(batch_size), ranks)[rank], accum)
    for step in steps:
        epoch, position = divmod(step, per_epoch)
        if epoch != shuffled_for:
            # RandomState is the one generator whose stream NumPy promises never to change.
            order, shuffled_for = np.random.RandomState(derive_seed(seed, "order", epoch)).permutation(samples), epoch
        for slots in mine:
            laps, places = np.divmod(position * batch_size + slots, samples)  # laps > 0 only in a tiny set
            picked = zip(order[places].tolist(), laps.tolist(), strict=True)
            yield [(index, derive_seed(seed, "sample", epoch, index, lap)) for index, lap in picked]


def _formed_jobs(batching: Batching, seed: int, steps: range, rank: int, ranks: int, accum: int) -> Iterator[_Job]:
    """A batch's samples share one seed, so they can agree on a draw. A part without samples gets a stand-in."""
    for step in steps:
        shared = derive_seed(seed, "batch", step)
        for part in np.array_split(batching(step)[rank::ranks], accum):
            yield [(index, shared) for index in part.tolist() or [-1]]


def _single_pass_jobs(samples: int, batch_size: int, seed: int, rank: int, ranks: int) -> Iterator[_Job]:
    """Each sample once. All ranks get equally many batches, so they can share collectives."""
    for start in range(rank * batch_size, samples + rank * batch_size, ranks * batch_size):
        indices = list(range(start, min(start + batch_size, samples))) or [-1]
        yield [(index, derive_seed(seed, "pass", index)) for index in indices]


class _Decoder(Dataset[tuple[Batch | None, dict[str, str]]]):
    """Turns a job into a batch and the files that failed. The batch is None if nothing can be read.

    With `substitute`, another sample takes an unreadable one's place. Without, it is left out.
    """

    def __init__(self, samples: Samples, substitute: bool) -> None:
        self.samples, self.substitute = samples, substitute

    def __getitem__(self, job: _Job) -> tuple[Batch | None, dict[str, str]]:
        items: list[dict[str, Any]] = []
        skipped: dict[str, str] = {}
        for index, seed in job:
            item = self._read(index, seed, skipped) if index >= 0 else None
            if item is None and self.substitute:
                item = self._substitute(seed, skipped)
            if item is not None:
                items.append(item)
        if not items and not self.substitute and (stand_in := self._substitute(job[0][1], skipped)):
            items.append(stand_in | {"index": -1})
        complete = len(items) == len(job) if self.substitute else bool(items)
        return (getattr(self.samples, "collate", default_collate)(items) if complete else None), skipped

    def _read(self, index: int, seed: int, skipped: dict[str, str]) -> dict[str, Any] | None:
        _seed_host(seed)
        try:
            return self.samples[index] | {"index": index}
        except Unreadable as error:
            skipped[error.file] = error.reason
            return None

    def _substitute(self, seed: int, skipped: dict[str, str]) -> dict[str, Any] | None:
        count = len(self.samples)
        for index in random.Random(seed).sample(range(count), min(count, _SUBSTITUTE_TRIES)):
            if item := self._read(index, seed, skipped):
                return item
        return None


def _load(
    samples: Samples, jobs: Iterable[_Job], substitute: bool, workers: int, pin: bool
) -> Generator[tuple[Batch | None, dict[str, str]], None, None]:
    loader = DataLoader(
        _Decoder(samples, substitute),
        sampler=jobs,
        batch_size=None,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_ignore_stop_signals,
        generator=torch.Generator(),  # or starting the loader would draw from the global generator
    )
    with _holding_stop_signals(), _keeping_garbage() if workers else nullcontext():
        batches = iter(loader)
    try:
        yield from batches
    except (ConnectionError, EOFError) as error:
        if not workers or "in DataLoader worker" in str(error):  # the data set's own
            raise
        raise _lost_worker() from None  # it died while handing a batch over
    finally:
        # A traceback keeps the loader alive. Python would then wait for ever at exit, as the workers ignore SIGTERM.
        if workers:
            batches._shutdown_workers()  # type: ignore[attr-defined]


def _ignore_stop_signals(_worker: int) -> None:
    """Schedulers and terminals signal every process. Workers must live until the run has saved."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextmanager
def _keeping_garbage() -> Iterator[None]:
    """Forked workers must not collect this process's garbage.

    Freeing an inherited PyAV resampler waits for ever for threads that the worker does not have.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def _holding_stop_signals() -> Iterator[None]:
    """New workers inherit the mask, which covers them until they can ignore the signals themselves."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
