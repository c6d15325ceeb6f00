"""Where a run meets its data: what it asks of the objects that a script hands it, and the files that it keeps for them.

`readers` has the implementations. A script with a data set of its own needs only `Samples`.
"""

from __future__ import annotations

import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import psutil

from common.errors import RunError
from common.files import LAUNCH

if TYPE_CHECKING:  # the processes that index shards should not have to import PyTorch
    import numpy as np

    from common.config import RunConfig
    from common.orders import Job, Layout, Shuffled

# Stored as "reading" with the facts about a run's data. Runs without it come from a release that misread some layouts.
READING_VERSION = 2


class Samples(Protocol):
    """A data set. Items are dicts of tensors and numbers; one that cannot be read raises `Unreadable`.

    The global generators of `random`, NumPy and PyTorch are seeded for each item, so use them freely.
    What an item holds under "host" stays on the CPU when the rest of its batch goes to the device.
    Items that cannot be stacked need a method `collate(items)`, whose batch includes their `index`.

    It may have `samples`, a sequence with the source of each item. If these have a method
    `read_ahead(cache_gb, interrupted)`, the run fetches their shards through the `ReadAhead` that it returns.
    """

    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> dict[str, Any]: ...


class Splits(Protocol):
    """A run's data as a whole. If it also has a method `ledger()`, changes to it can be named and accepted.

    If it has a method `limits()`, which returns a `Limit` for each split, skipped files count against their own split.
    With a test split it needs a method `facts_about_test()`, which is like `fingerprints`, and empty without one.
    """

    @property
    def files(self) -> int: ...
    def fingerprints(self) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """Facts about the training and the validation data, which a resume must match."""


FEW_FILES = 3  # so many may be unreadable in any split, or one bad file would end a run on a handful of photos


class Limit:
    """The count of unreadable files among the `size` of one split. `holds` tells its files from others.

    `unusable` has those that are known before any is read, with their reasons.
    """

    def __init__(
        self,
        split: str,
        size: int,
        holds: Callable[[str], bool] = lambda file: True,
        unusable: Mapping[str, str] | None = None,
    ) -> None:
        self.split, self.size, self._holds = split, size, holds
        self.unusable = unusable or {}
        self.lost = set(self.unusable)

    def count(self, files: Iterable[str]) -> None:
        self.lost.update(filter(self._holds, files))

    def problem(self, share: float) -> str | None:
        if share >= 1 or len(self.lost) <= max(share * self.size, FEW_FILES if share else 0):
            return None
        files = f"{self.split} files".lstrip()
        return f"{len(self.lost)} of {self.size} {files} are unreadable, more than --max_skipped {share}"


class Difference(NamedTuple):
    """Between the samples that a run has had and those that it has now."""

    named: str  # for a message, such as "added a.jpg; removed b.jpg"
    leaked: list[str]  # held out before, and now in training
    earlier: np.ndarray  # for each training sample, its earlier position among them, or -1
    gone: Any  # the ledger's entries that were held out once, and are now absent


class Ledger(Protocol):
    """The list of a run's samples. Only rank 0 reads and writes it."""

    def entries(self) -> Any: ...
    def compare(self, before: Any, now: Any) -> Difference: ...
    def read(self, run: Path, step: int) -> Any | None:
        """The entries of that step's checkpoint, if the run has them."""

    def write(self, run: Path, step: int, resumed: bool, val_share: float, accepted: Difference | None) -> None:
        """For a launch that goes on from `step`."""


class Unreachable(RunError):
    """A shard cannot be fetched. That says nothing against its samples, so none is skipped."""


class Interrupted(Exception):
    """The run was asked to stop while it waited for a shard. The argument is what `interrupted` returned."""


class Pass:
    """The order of one pass over a data set. This plain one is for data that is read in place."""

    def __init__(self, order: range | np.ndarray) -> None:
        self.order = order

    def when_ready(self, jobs: Iterable[Job]) -> Iterable[Job]:
        return jobs

    def reach(self, position: int) -> None:
        """Once no rank needs the samples before that position in `order`."""


class ReadAhead(Protocol):
    """Has shards in the cache by the time that their samples are loaded. Every rank makes the same calls."""

    def plan(self, order: Shuffled, samples: Sequence[Any], layout: Layout, before: int | None, cfg: RunConfig) -> int:
        """Returns how many shards `order` mixes at a time from now on, or 0 for all.

        A resumed run keeps the number that it had `before`, unless it is to accept changes.
        """

    def reach(self, step: int, steps: range) -> None:
        """Once no rank needs the samples of earlier steps. `steps` are those of this launch."""

    def when_ready(self, jobs: Iterator[Job]) -> Iterator[Job]: ...
    def plan_pass(self, samples: Sequence[Any]) -> Pass: ...
    def close(self) -> None: ...


# In the run's folder: its ledgers, and the indexes that later launches reuse

SAMPLES_FOLDER = ".plainloop.samples"


class Indexes:
    """The folders index-* of the run in `output_dir`. New ones go to `writes_to`, which differs in a dry run."""

    def __init__(self, output_dir: Path, writes_to: Path) -> None:
        self.output_dir, self.folder = output_dir, writes_to / SAMPLES_FOLDER
        self.used: set[str] = set()  # the names of those that this process has opened
        self._earlier = set(self.folder.glob("index-*"))

    def keep_only(self, names: Collection[str]) -> None:
        """For a launch that goes ahead. On rank 0 alone, as is `forget_new`."""
        for path in [*self.folder.glob("index-*"), *self.folder.glob(".*.partial")]:
            if path.name not in names:
                shutil.rmtree(path, ignore_errors=True)
        for path in self.folder.glob(".*.lock"):  # of killed launches, like the partial ones
            path.unlink(missing_ok=True)
        self._earlier = set(self.folder.glob("index-*"))

    def forget_new(self) -> None:
        """A launch that is refused, or only scores, leaves the folder as it was, unless that would waste minutes."""
        for path in {*self.folder.glob("index-*"), *self.folder.glob(".*.partial")} - self._earlier:
            if path.suffix == ".partial" or not (path / "costly").exists():  # the first is of a killed launch
                shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            self.folder.rmdir()


open_indexes: dict[str, Indexes] = {}  # by --output_dir, within `with Run(...)`


# On each machine: the launch's cache, TMPDIR/plainloop-HOST-LAUNCH. The first process to need it marks it as its own
# with a file keeper-PID, and deletes it in the end.

UNBOUNDED = "unbounded"  # a mark that nobody reads ahead, so that each process keeps what it reads


@cache
def cache_prefix() -> str:
    return f"plainloop-{socket.gethostname()}-"


def launch_cache() -> Path:
    """It exists only after `make_cache`."""
    return Path(tempfile.gettempdir(), f"{cache_prefix()}{os.environ.get(LAUNCH, os.getpid())}")


def make_cache(folder: Path) -> bool:
    """Returns whether this process is its keeper. The caches of killed launches are deleted."""
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
        (folder / f"keeper-{os.getpid()}").touch()
        for mark in folder.parent.glob(f"{cache_prefix()}*/keeper-*"):
            if not _is_alive(int(mark.name.removeprefix("keeper-"))):
                shutil.rmtree(mark.parent, ignore_errors=True)
    return (folder / f"keeper-{os.getpid()}").exists()


def remove_cache(folder: Path) -> None:
    if (folder / f"keeper-{os.getpid()}").exists():
        shutil.rmtree(folder, ignore_errors=True)


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)
