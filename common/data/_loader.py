"""Decoding jobs into batches, in this process or in workers."""

import gc
import random
import signal
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate

from ..errors import RunError, Unreadable
from .batches import Batch, Samples

# What one load decodes: an (index, seed) pair per sample. Index -1 asks for any sample, as padding.
Job = list[tuple[int, int]]
# A job's batch, which is None if nothing could be read; and the files that failed, with their reasons.
Loaded = tuple[Batch | None, dict[str, str]]
STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name))
_SUBSTITUTE_TRIES = 200


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class Decoder(Dataset[Loaded]):
    """With `substitute`, another sample takes an unreadable one's place. Without, it is left out."""

    def __init__(self, samples: Samples, substitute: bool) -> None:
        self.samples, self.substitute = samples, substitute

    def __getitem__(self, job: Job) -> Loaded:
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
        seed_host(seed)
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


def load(
    samples: Samples, jobs: Iterable[Job], substitute: bool, workers: int, pin: bool
) -> Generator[Loaded, None, None]:
    loader = DataLoader(
        Decoder(samples, substitute),
        sampler=jobs,
        batch_size=None,
        num_workers=workers,
        pin_memory=pin,
        worker_init_fn=_ignore_stop_signals,
        generator=torch.Generator(),  # or starting the loader would draw from the global generator
    )
    if not workers:
        yield from loader
        return
    with _holding_stop_signals(), _keeping_garbage():
        batches = iter(loader)
    try:
        yield from batches
    except (ConnectionError, EOFError) as error:
        if "in DataLoader worker" in str(error):  # the data set's own
            raise
        raise lost_worker() from None  # it died while handing a batch over
    finally:
        # A traceback keeps the loader alive. Python would then wait for ever at exit, as the workers ignore SIGTERM.
        batches._shutdown_workers()  # type: ignore[attr-defined]


def lost_worker() -> RunError:
    return RunError("a loader worker has died. If memory ran out, lower --workers. The same command resumes the run.")


def _ignore_stop_signals(_worker: int) -> None:
    """Schedulers and terminals signal every process. Workers must live until the run has saved."""
    for number in STOP_SIGNALS:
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
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
