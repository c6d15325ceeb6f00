"""A progress bar for indexing, which appears only if that takes a while."""

import codecs
import json
import math
import os
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from tqdm import tqdm

from common.errors import UsageError, clipped, quoted
from common.files import TextFile
from common.logs import say

# A record of reading a source: what was said and what was looked at. A later launch checks it, and reads no more.


Stamp = list[int] | None  # a size and a time of change; None for what is not there
_MOST_LOOSE_FILES = 10_000


@dataclass
class Record:
    said: list[str] = field(default_factory=list)
    stamps: dict[str, Stamp] = field(default_factory=dict)  # of every folder, table and shard
    loose: list[tuple[str, Stamp]] = field(default_factory=list)  # of every `stride`th other file
    stride: int = 1
    seen: int = 0

    def add_loose(self, path: str) -> None:
        self.seen += 1
        if (self.seen - 1) % self.stride == 0:
            self.loose.append((path, stamp(path)))
        if len(self.loose) > _MOST_LOOSE_FILES:
            self.loose, self.stride = self.loose[::2], 2 * self.stride


_record: ContextVar[Record | None] = ContextVar("record", default=None)


@contextmanager
def recording() -> Iterator[Record]:
    token = _record.set(record := Record())
    try:
        yield record
    finally:
        _record.reset(token)


def include(other: Record) -> None:
    """What another process has looked at."""
    if record := _record.get():
        record.stamps |= other.stamps
        for path, _ in other.loose:
            record.add_loose(path)


def tell(line: str) -> None:
    """`say`, now and in each launch that reuses what is being read."""
    if record := _record.get():
        record.said.append(line)
    say(line)


def watch(path: str | os.PathLike[str]) -> None:
    """Call it before reading a folder, a table or a shard."""
    if record := _record.get():
        record.stamps.setdefault(os.fspath(path), stamp(path))


def watch_loose(path: str) -> None:
    if record := _record.get():
        record.add_loose(path)


def stamp(path: str | os.PathLike[str]) -> Stamp:
    try:
        status = os.stat(path or ".")
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]


# What to read from a source, and a record of what was understood of it.


if TYPE_CHECKING:  # the processes that index shards should not have to import PyTorch
    from common.config import RunConfig

# Stored with the facts about a run's data. Runs without it come from a release that misread some layouts.
VERSION = 2
FLAGS = ("file_column", "label_column", "split_column", "group_column", "files_dir", "labels", "encoding")


@dataclass
class Reading:
    """Made anew for each source. Unset, a column is found by its usual names."""

    extensions: Collection[str]
    file_column: str | None = None
    label_column: str | None = None
    rating_column: str | None = None  # read only if the recipe asks for it
    text_columns: Sequence[str] = ()  # names for a column of transcripts, if the recipe needs one
    split_column: str | None = None
    group_column: str | None = None
    files_dir: str | None = None
    labels: str = "auto"
    encoding: str | None = None
    # Whether files that are listed by absolute paths are named relative to the folder that holds them all.
    # The held-out share depends on the names, and so stays the same when that folder moves.
    portable: bool = False
    tables: bool = True  # whether train.csv and val.csv in a folder choose its files
    masks: str | None = None  # if the recipe needs them: "auto", or their column, folder or file ending
    cache_gb: float = math.inf  # what downloads may take up

    roles: set[str] = field(default_factory=set)  # that columns have filled, such as "label"; or "folders"
    _lines: dict[str, str] = field(default_factory=dict)

    @classmethod
    def for_run(cls, cfg: "RunConfig", extensions: Collection[str], **options: Any) -> "Reading":
        flags = {name: getattr(cfg, name) for name in FLAGS}
        return cls(
            extensions,
            **(flags | options),
            portable=not began_with_absolute_names(Path(cfg.output_dir)),
            cache_gb=cfg.cache_gb,
        )

    @classmethod
    def for_predicting(cls, cfg: "RunConfig", extensions: Collection[str]) -> "Reading":
        flags: dict[str, Any] = {name: getattr(cfg, name) for name in ("file_column", "files_dir", "encoding")}
        return cls(
            extensions,
            labels="folders" if cfg.labels == "folders" else "none",
            tables=False,
            cache_gb=cfg.cache_gb,
            **flags,
        )

    def __post_init__(self) -> None:
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except (LookupError, ValueError):
            raise UsageError(f"--encoding {quoted(self.encoding)} is unknown. Examples: cp1251, gbk.") from None

    @property
    def kind(self) -> str:
        return "sound" if ".wav" in self.extensions else "video" if ".mp4" in self.extensions else "picture"

    def wants(self, name: str) -> bool:
        return name[name.rfind(".") :].lower() in self.extensions

    def text_file(self, name: str, opener: Callable[[], BinaryIO]) -> TextFile:
        return TextFile(name, opener, self.encoding)

    def tell(self, line: str, topic: str | None = None) -> None:
        """Keep a line for `show`. Only the first on a topic is kept, so that 500 shards do not say it 500 times."""
        self._lines.setdefault(topic or line, line)

    def fresh(self) -> "Reading":
        """The same wishes with an empty record, which `include` takes back."""
        return replace(self, roles=set(), _lines={})

    def include(self, other: "Reading") -> None:
        self.roles |= other.roles
        for topic, line in other._lines.items():
            self.tell(line, topic)

    def show(self, source: str) -> None:
        tell(f"reading {source}")
        remarks = ("note", "warning")
        for line in sorted(self._lines.values(), key=lambda line: (line.startswith(remarks), line[:6] != "layout")):
            tell(line if line.startswith(remarks) else f"  {line}")

    def check_flags(self, source: str) -> None:
        """A flag that names a column must have met one."""
        for role, name in {"split": self.split_column, "group": self.group_column}.items():
            if name and role not in self.roles:
                raise UsageError(f"{source} has no column {quoted(name)}. Check --{role}_column.")
        for flag, value in {"--files_dir": self.files_dir, "--file_column": self.file_column}.items():
            if value and not self.roles & {"file", "part"}:
                tell(f"note: {flag} has no effect on {source}, where no table is read")


def began_with_absolute_names(run: Path) -> bool:
    """Such a run must go on holding out the same files."""
    for path in run.glob("checkpoints/step-*/manifest.json"):
        try:
            facts = json.loads(path.read_bytes())["facts"]
            return any(facts[f"the {split} data"].get("reading", 1) < VERSION for split in ("training", "validation"))
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            continue
    return False


_T = TypeVar("_T")


def progress(things: Iterable[_T], source: str, unit: str, total: int | None = None) -> Iterator[_T]:
    pause = 0.2 if sys.stderr.isatty() else 30  # a log gets it only now and then
    remaining, shown_at = iter(things), time.monotonic() + max(2, pause)
    for done, thing in enumerate(remaining, 1):  # tqdm's own delay ends with the first message
        yield thing
        if time.monotonic() > shown_at:
            title = f"indexing {clipped(source, 40)}"
            yield from tqdm(remaining, title, total, False, initial=done, unit=unit, mininterval=pause, maxinterval=60)
