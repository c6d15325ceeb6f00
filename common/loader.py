"""Decoding jobs into batches, in workers that last for the run: on macOS and Windows, starting one takes seconds.

One DataLoader serves the training steps and every pass in between. Each such stream sends a pickled copy of its data
set to the workers with its first jobs, and keeps the batches that were loaded ahead while another stream has its turn.
A data set that is large or cannot be pickled gets new forks instead, which share its memory.
"""

import atexit
import gc
import io
import itertools
import multiprocessing
import pickle
import random
import signal
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing import resource_tracker
from operator import length_hint
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, default_collate

from common.data import Samples
from common.errors import RunError, Unreadable, UsageError, first_line, raise_if_out_of_memory
from common.orders import Batch, Job

# A job's batch, which is None if nothing could be read; and the files that failed, with their reasons.
Loaded = tuple[Batch | None, dict[str, str]]

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name))
_AHEAD = 2  # batches for each worker
# Above these, new forks that share a data set cost less than a copy of it for each worker.
_LARGE_SAMPLES, _LARGE_BYTES = 100_000, 1 << 25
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


@dataclass
class _Stream:
    decoder: Decoder
    jobs: Iterator[Job]
    parcel: bytes | None  # the decoder for the workers, until they have it
    ready: deque[Loaded | Exception] = field(default_factory=deque)


class _Task(NamedTuple):
    stream: int
    job: Job
    parcel: bytes | None
    open_streams: tuple[int, ...]


class Workers:
    """`count` of them start with the first stream. With 0, this process decodes."""

    def __init__(self, count: int, pin: bool) -> None:
        self._count, self._pin = count, pin
        self._streams: dict[int, _Stream] = {}
        self._numbers = itertools.count()
        self._loader: DataLoader | None = None
        self._results: Any = iter(())
        self._turn: int | None = None  # the stream whose jobs are being handed out

    def load(self, samples: Samples, jobs: Iterable[Job], substitute: bool) -> Generator[Loaded, None, None]:
        decoder = Decoder(samples, substitute)
        if not self._count:
            yield from DataLoader(decoder, None, sampler=jobs, pin_memory=self._pin, generator=torch.Generator())
            return
        number, stream = next(self._numbers), _Stream(decoder, iter(jobs), self._pack(decoder))
        try:
            if stream.parcel is None:  # only a new process can get it
                stream.decoder = _on_the_host(decoder)
                self._end_turn()
                self.close()
            self._streams[number] = stream
            while True:
                if self._turn != number and len(stream.ready) < _AHEAD * self._count:
                    self._begin_turn(number)
                loaded = stream.ready.popleft() if stream.ready else self._receive()
                if loaded is None:
                    return
                if isinstance(loaded, Exception):
                    raise loaded
                yield loaded
        except (Exception, KeyboardInterrupt):
            self.close()
            raise
        finally:
            self._streams.pop(number, None)
            if self._turn == number:
                self._turn = None

    def close(self) -> None:
        """Without this, Python would wait for ever at exit, as the workers ignore SIGTERM."""
        if self._loader is not None:
            self._results._shutdown_workers()
        self._loader, self._turn = None, None
        atexit.unregister(self.close)

    def __iter__(self) -> Iterator[_Task]:
        """The DataLoader's sampler. It deals tasks out in turn, so the first `count` reach one worker each."""
        number = self._turn
        if number is None:
            return
        stream = self._streams[number]
        parcel, stream.parcel = stream.parcel, None
        for dealt, job in enumerate(stream.jobs):
            yield _Task(number, job, parcel if dealt < self._count else None, tuple(self._streams))
            if self._turn != number:
                return

    def _begin_turn(self, number: int) -> None:
        self._end_turn()
        self._turn = number
        if self._loader is None:
            self._start()
        else:
            self._results = iter(self._loader)

    def _end_turn(self) -> None:
        number, self._turn = self._turn, None
        if number is None:
            return
        ready = self._streams[number].ready
        try:
            while (loaded := self._receive()) is not None:
                ready.append(loaded)
        except Exception as error:  # it belongs to that stream, and is raised in its place there
            ready.append(error)
            self.close()

    def _start(self) -> None:
        inherited = {number: stream.decoder for number, stream in self._streams.items() if stream.parcel is None}
        loader = DataLoader(
            _Worker(inherited),
            sampler=self,
            batch_size=None,
            num_workers=self._count,
            prefetch_factor=_AHEAD,
            persistent_workers=True,
            pin_memory=self._pin,
            worker_init_fn=_ignore_stop_signals,
            generator=torch.Generator(),  # or starting the loader would draw from the global generator
        )
        with _holding_stop_signals(), _keeping_garbage():
            try:
                self._results = iter(loader)
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise UsageError(
                    f"this system starts loader workers afresh, and cannot send them the data set: {first_line(error)}."
                    " Define its classes and functions at the top level of a module, or use --workers 0."
                ) from None
        self._loader = loader
        atexit.register(self.close)

    def _receive(self) -> Loaded | None:
        try:
            result = next(self._results, None)
        except (ConnectionError, EOFError) as error:
            if "in DataLoader worker" in str(error):  # the data set's own
                raise
            raise lost_worker() from None  # it died while handing a batch over
        if isinstance(result, RunError):
            raise result
        return result

    def _pack(self, decoder: Decoder) -> bytes | None:
        large = isinstance(decoder.samples, Sized) and len(decoder.samples) > _LARGE_SAMPLES
        return None if _forking() and large else _pickled(decoder, _Packer)


def _pickled(decoder: Decoder, pickler: type[pickle.Pickler]) -> bytes | None:
    parcel = io.BytesIO()
    try:
        pickler(parcel).dump(decoder)
    except Exception as error:  # pickling fails with every kind of exception
        raise_if_out_of_memory(error)
        return None
    return parcel.getvalue()


class _Packer(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, torch.Tensor) and not thing.is_cpu:  # a transform may be a method of the model
            return thing.detach().cpu().__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        if isinstance(thing, torch.Tensor) and thing.is_shared():
            raise pickle.PicklingError("a copy would not be shared")
        if isinstance(thing, torch.Tensor | np.ndarray) and thing.nbytes > _LARGE_BYTES and _forking():
            raise pickle.PicklingError("too large to copy")
        return NotImplemented


def _on_the_host(decoder: Decoder) -> Decoder:
    """For new forks, which cannot read a GPU's tensors: a copy without any, that shares all else that is large."""
    shared: list[Any] = []
    moved = []

    class Copier(pickle.Pickler):
        def persistent_id(self, thing: Any) -> int | None:
            is_long = isinstance(thing, Collection) and thing is not decoder.samples and length_hint(thing) > 1000
            if not is_long and not isinstance(thing, torch.Tensor | np.ndarray | FunctionType | type):
                return None
            if isinstance(thing, torch.Tensor) and not thing.is_cpu:
                moved.append(thing)
                thing = thing.detach().cpu()
            shared.append(thing)
            return len(shared) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return shared[number]

    parcel = _pickled(decoder, Copier)
    return Reader(io.BytesIO(parcel)).load() if parcel and moved else decoder


class _Worker(Dataset[Loaded | RunError]):
    """A RunError is returned, because PyTorch would put a whole traceback into the message of one that is raised."""

    def __init__(self, decoders: dict[int, Decoder]) -> None:
        self._decoders = decoders

    def __getitem__(self, task: _Task) -> Loaded | RunError:
        for closed in self._decoders.keys() - set(task.open_streams):
            del self._decoders[closed]
        if task.parcel:
            self._decoders[task.stream] = pickle.loads(task.parcel)
        try:
            loaded = self._decoders[task.stream][task.job]
            # Here, and not in the thread that sends the batch: an error there would leave the run waiting for ever.
            tree_map_only(torch.Tensor, torch.Tensor.share_memory_, loaded)
        except RunError as error:
            return error
        except RuntimeError as error:
            if "</torch_" not in str(error):  # the name of a block of shared memory
                raise
            return no_shared_memory()
        return loaded


def lost_worker() -> RunError:
    return RunError("a loader worker has died. If memory ran out, lower --workers. The same command resumes the run.")


def no_shared_memory() -> RunError:
    return RunError(
        "the loader workers ran out of shared memory (/dev/shm). Lower --workers, of which 0 needs none, "
        "or enlarge it, as with Docker's --shm-size. The same command resumes the run."
    )


def _forking() -> bool:
    usual = multiprocessing.get_all_start_methods()[0]
    return (multiprocessing.get_start_method(allow_none=True) or usual) == "fork"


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
    if not _forking():
        resource_tracker.ensure_running()  # starting it later would lift the mask
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
