"""What every reader is given and gives back: the flags (`Reading`), and what it has understood (`Notes`).

Reading also leaves a `Record` of what was said and looked at, by which a later launch can reuse the saved index.
That includes its losses: samples or labels that are gone without a line in skipped.csv, and so stop a new run.
"""

import codecs
import json
import math
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from tqdm import tqdm

from common.data import READING_VERSION
from common.errors import Misread, UsageError, clipped, harmless, quoted
from common.logs import say

if TYPE_CHECKING:  # the processes that index shards should not have to import PyTorch
    from common.config import RunConfig

T = TypeVar("T")
# A saved index's key holds their values in this order.
FLAGS = ("file_column", "label_column", "split_column", "group_column", "files_dir", "labels", "encoding")
LATER_FLAGS = ("splits", "no_label")  # in the key only where they are not "auto", so that stored runs keep theirs
_WHO = ("speaker", "spk", "patient", "subject", "participant", "group")
GROUP_NAMES = (
    *(who + ending for who in _WHO for ending in ("_id", "id", "", "_name")),
    *("client_id", "person_id", "lesion_id", "video_id", "recording_id"),
)


@dataclass(frozen=True)
class Reading:
    """How to read a source. Unset, a column is found by its usual names."""

    extensions: Collection[str]
    file_column: str | None = None
    label_column: str | None = None
    rating_column: str | None = None  # read only if the recipe asks for it
    text_columns: Sequence[str] = ()  # names for a column of transcripts, if the recipe needs one
    split_column: str | None = None
    group_column: str | None = None
    files_dir: str | None = None
    labels: str = "auto"
    splits: str = "auto"
    no_label: str | None = "auto"
    encoding: str | None = None
    # Whether files that are listed by absolute paths are named relative to the folder that holds them all.
    # The held-out share depends on the names, and so stays the same when that folder moves.
    portable: bool = False
    predicting: bool = False  # then train.csv and val.csv in a folder do not choose its files
    masks: str | None = None  # if the recipe needs them: "auto", or their column, folder or file ending
    cache_gb: float = math.inf  # what downloads may take up
    group_names: Sequence[str] = ()  # of a column of groups, which need not be there
    marks: bool = False  # whether copies will be looked for
    end_of_sound: Callable[[BinaryIO, float], float] | None = None  # that of sound.py, which only speech has
    settled: bool = False  # whether a run has begun on this source, and so goes on with any guess that it began with

    def __post_init__(self) -> None:
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except (LookupError, ValueError):
            raise UsageError(f"--encoding {quoted(self.encoding)} is unknown. Examples: cp1251, gbk.") from None

    @classmethod
    def for_run(cls, cfg: "RunConfig", extensions: Collection[str], divides: bool, **options: Any) -> "Reading":
        """A source that the run never `divides`, as it is all for validation, needs no column of splits or groups."""
        flags = {name: getattr(cfg, name) for name in FLAGS + LATER_FLAGS} | options
        if not divides:
            flags |= {"split_column": None, "group_column": None, "splits": "none" if cfg.splits == "none" else "auto"}
        if cfg.hold_out == "groups":
            flags |= {"group_names": [cfg.group_column] if cfg.group_column else GROUP_NAMES, "marks": True}
        portable = not began_with_absolute_names(Path(cfg.output_dir))
        return cls(extensions, **flags, portable=portable, cache_gb=cfg.cache_gb, settled=_is_settled(cfg, divides))

    @classmethod
    def for_predicting(cls, cfg: "RunConfig", extensions: Collection[str]) -> "Reading":
        return cls(
            extensions,
            file_column=cfg.file_column,
            files_dir=cfg.files_dir,
            labels="folders" if cfg.labels == "folders" else "none",
            splits="none",
            encoding=cfg.encoding,
            predicting=True,
            settled=True,
            cache_gb=cfg.cache_gb,
        )

    @property
    def kind(self) -> str:
        if ".wav" in self.extensions:
            return "sound"
        return "video" if ".mp4" in self.extensions else "picture"

    def wants(self, name: str) -> bool:
        return name[name.rfind(".") :].lower() in self.extensions

    def doubt(self, question: str) -> None:
        """For a guess that may drop, relabel or re-pair samples. `question` ends with the flags that settle it."""
        if not self.settled:
            raise Misread(question)
        if not self.predicting:
            tell(f"warning: the run goes on as it began, but a new one would be refused: {question}")


def _has_begun(cfg: "RunConfig") -> bool:
    return any(Path(cfg.output_dir).glob("checkpoints/step-*/manifest.json"))


def _is_settled(cfg: "RunConfig", divides: bool) -> bool:
    """--eval_only may bring new --val_data, and an imported model has had no data at all."""
    is_own = cfg.action != "list" and (divides or cfg.action != "score")
    return is_own and _has_begun(cfg) and not cfg.accept_changes


def began_with_absolute_names(run: Path) -> bool:
    """Such a run must go on holding out the same files."""
    for path in run.glob("checkpoints/step-*/manifest.json"):
        try:
            facts = json.loads(path.read_bytes())["facts"]
            versions = (facts[f"the {split} data"].get("reading", 1) for split in ("training", "validation"))
            return any(version < READING_VERSION for version in versions)
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            continue
    return False


@dataclass
class Notes:
    """What a reader has understood. It returns them with its rows, so a reading that is only tried leaves no trace.

    `roles` names what columns have supplied: "file", "label", "split", "group" and so on. It also has "folders" if
    folder names gave splits or classes, and "part" if --file_column chose among a sample's members in an archive.
    `unread` has the names of the samples with a sidecar that cannot be read, and that sidecar's.
    """

    lines: dict[str, str] = field(default_factory=dict)  # by topic
    roles: set[str] = field(default_factory=set)
    losses: dict[str, float] = field(default_factory=dict)
    unread: dict[str, str] = field(default_factory=dict)

    def add(self, line: str, topic: str | None = None) -> None:
        """Only the first line on a topic is kept, so that 500 shards do not say it 500 times."""
        self.lines.setdefault(topic or line, line)

    def lose(self, problem: str, remedy: str, share: float = 1.0, topic: str | None = None) -> None:
        """A warning that stops a new run, unless --max_skipped covers the `share`. An unknown one may be all."""
        self.add(f"warning: {problem}. {remedy}", topic)
        self.losses[f"{problem}. {remedy}"] = share

    def include(self, *others: "Notes") -> None:
        for other in others:
            self.roles |= other.roles
            self.losses |= other.losses
            self.unread |= other.unread
            for topic, line in other.lines.items():
                self.add(line, topic)

    def show(self, source: str) -> None:
        """The layout comes first, and remarks come last."""
        remarks = [line for line in self.lines.values() if line.startswith(("note", "warning"))]
        findings = [line for line in self.lines.values() if not line.startswith(("note", "warning"))]
        tell(f"reading {source}")
        for line in sorted(findings, key=lambda line: not line.startswith("layout")):
            tell(f"  {line}")
        for line in remarks:
            tell(line)
        if record := _record.get():
            record.losses |= self.losses


def stopping_losses(cfg: "RunConfig", losses: Mapping[str, float]) -> list[str]:
    """Those that this launch does not go on with. A run that has begun on such data may finish on it."""
    if cfg.action == "predict" or (cfg.action == "train" and _has_begun(cfg)):
        return []
    return [problem for problem, share in losses.items() if share > cfg.max_skipped]


def check_losses(cfg: "RunConfig", losses: Mapping[str, float]) -> None:
    if problems := stopping_losses(cfg, losses):
        more = f" (the first of {len(problems)} such warnings)" if len(problems) > 1 else ""
        stop_for(cfg, f"{problems[0]}{more}")


def stop_for(cfg: "RunConfig", problem: str) -> None:
    """`problem` ends with its remedy. --list_data goes on."""
    message = f"{problem}, or add --max_skipped 1 to go on regardless."
    if cfg.action != "list":
        raise UsageError(message)
    say(f"warning: training would stop: {message}")


def progress(things: Iterable[T], source: str, unit: str, total: int | None = None) -> Iterable[T]:
    """A bar that appears only if indexing takes a while."""
    pause = 0.2 if sys.stderr.isatty() else 30  # a log gets it only now and then
    title = f"indexing {harmless(clipped(source, 40))}"
    return tqdm(things, title, total, leave=False, unit=unit, delay=max(2, pause), mininterval=pause, maxinterval=60)


# The record

Stamp = list[int] | None  # a size and a time of change; None for what is not there
_MOST_LOOSE_FILES = 10_000


@dataclass
class Record:
    said: list[str] = field(default_factory=list)
    losses: dict[str, float] = field(default_factory=dict)  # as `Notes.lose` has them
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
    record = Record()
    token = _record.set(record)
    try:
        yield record
    finally:
        _record.reset(token)


def tell(line: str) -> None:
    """`say`, in this launch and in each that reuses what is being read."""
    if record := _record.get():
        record.said.append(line)
    say(line)


def watch(path: str | os.PathLike[str]) -> None:
    """Call it before reading a folder, a table or a shard."""
    if record := _record.get():
        record.stamps.setdefault(os.fspath(path), stamp(path))


def watch_loose(path: str) -> None:
    """For a sample's own file. Of very many, only some are recorded."""
    if record := _record.get():
        record.add_loose(path)


def watch_recorded(other: Record) -> None:
    """All that another process has looked at."""
    if record := _record.get():
        record.stamps |= other.stamps
        for path, _ in other.loose:
            record.add_loose(path)


def stamp(path: str | os.PathLike[str]) -> Stamp:
    try:
        status = os.stat(path or ".")
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]
