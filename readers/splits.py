"""From a run's sources to its splits; choices among them; and the file of --list_data."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common import owned
from common.config import RunConfig
from common.data import READING_VERSION, Limit
from common.errors import UsageError, clipped, quoted, some
from common.files import write_csv
from common.logs import is_main, say
from readers.dividing import (
    FEW_LABELS,
    check_sources,
    given_for_scoring,
    hold_out_files,
    mostly_unlabelled,
    partition,
    spread_positions,
    units,
    without_listed_copies,
)
from readers.index import Index, as_column, digest, joined, mapped, spelled
from readers.ledger import Ledger, entries
from readers.read_ahead import foresee_mixing
from readers.reading import Reading, check_losses, recording, tell
from readers.samples import Sample
from readers.saved import Listing, saved_listing
from readers.sources import index_sources

Demo = Callable[[], Sequence[Sample]]


@dataclass(frozen=True)
class Splits:
    train: Index
    val: Index
    classes: list[str]  # those of `train` first, so that one found only in `val` renumbers nothing
    unused: Index = field(default_factory=lambda: Index.of([]))  # what the source has besides
    whole: "Splits | None" = None  # with the samples that a script has left out, if it lists them by `Run.skip`
    test: Index = field(default_factory=lambda: Index.of([]))  # it chooses nothing, and gives the verdict
    copies: Sequence[Sequence[str]] = ()  # see `Parts`

    @property
    def has_classes(self) -> bool:
        """Whether a classifier can be fitted on `train`, even if `val` has no label to score it."""
        return len(self.train.counts("label")) > 1

    @property
    def labelled(self) -> bool:
        """Whether a classifier can be fitted on `train` and scored on `val`."""
        return self.has_classes and bool(self.val.counts("label"))

    @property
    def labels_choose(self) -> bool:
        """Whether that score may choose the export. Where labels are scarce, a handful in `val` must not."""
        return self.labelled and (self.val.count_filled("label") >= FEW_LABELS or not mostly_unlabelled(self.train))

    @property
    def rated(self) -> bool:
        """Whether a regressor can be fitted on `train` and scored on `val`."""
        return self.train.count_filled("rating") > 1 and self.val.count_filled("rating") > 0

    @property
    def counts(self) -> list[int]:
        """The training samples of each class."""
        counts = self.train.counts("label")
        return [counts.get(name, 0) for name in self.classes]

    @property
    def everything(self) -> Index:
        return self.train + self.val + self.test if self.test else self.train + self.val

    def for_verdict(self) -> "Splits":
        """With the test split, if there is one, as the samples that are scored."""
        return replace(self, val=self.test or self.val, test=self.test[:0])

    def probe_set(self, count: int) -> Index:
        """At most `count` labelled training samples, for a classifier to be fitted on."""
        return spread(having(self.train, "label"), count)

    # For `Run.start`

    @property
    def files(self) -> int:
        return len(self.train) + len(self.val) + len(self.test)

    def fingerprints(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return fingerprint(self.train), fingerprint(self.val)

    def facts_about_test(self) -> dict[str, Any]:
        if not self.test:
            return {}
        masks = {"masks": facts_about_masks(self.test)} if self.test.count_filled("mask_name") else {}
        return fingerprint(self.test) | masks

    def limits(self) -> list[Limit]:
        if self.whole:
            return self.whole.limits()
        in_val, in_test = among(self.val), among(self.test)
        limits = [
            Limit("validation", len(self.val), in_val, _missing(self.val)),
            Limit("test", len(self.test), in_test, _missing(self.test)),
            Limit("training", len(self.train), lambda file: not (in_val(file) or in_test(file)), _missing(self.train)),
        ]
        return [limit for limit in limits if limit.size]

    def ledger(self) -> Ledger:
        return Ledger(self.entries, (self.whole or self).copies)

    def entries(self) -> Any:
        parts = {"val": self.val, "test": self.test, "train": self.train}
        return pa.concat_tables(_entries(split, part) for split, part in parts.items() if part)


def among(samples: Index) -> Callable[[str], bool]:
    """Whether a skipped file is one of these samples, or the mask of one. They are not listed until it is asked."""

    @cache
    def files() -> set[str]:
        return {part.title for sample in samples for part in (sample, sample.mask) if part}

    return lambda file: file in files()


def _missing(samples: Index) -> dict[str, str]:
    """The files that listing has shown to be of no use."""

    def choose() -> np.ndarray:
        empty = samples.numbers("size") == 0
        return empty | (samples.numbers("mask_size") == 0) if samples.has("mask_size") else empty

    found = samples.remember_rows("missing", choose)
    return {(each.mask if each.size and each.mask else each).title: "missing or empty" for each in found}


def index_splits(
    cfg: RunConfig,
    extensions: Collection[str],
    demo: Demo,
    rating_column: str | None = None,
    masks: str | None = None,
    for_probe: bool = False,
) -> Splits:
    """Read --data (or `demo`) and --val_data. Without a validation split, hold out --val_share.

    The splits are read-only sequences. Within a run they are views of one file, which later launches reuse.
    A recipe that uses ratings gives their usual `rating_column`. One that uses `masks` gives their name, or "auto".
    One that learns without labels and stores a probe says `for_probe`, so that a few labels all go into that.
    """
    check_sources(cfg)
    if cfg.rating_column and not rating_column:
        say("note: --rating_column has no effect, because this script uses no ratings")
    ratings = rating_column and (cfg.rating_column or rating_column)
    sources = [source for source in (cfg.data, cfg.val_data) if source] if cfg.data else []  # a demo is not saved
    options = sorted(extensions), ratings, bool(cfg.rating_column), masks, cfg.val_share  # in a saved index's key
    read = partial(_read_and_divide, cfg, extensions, demo, ratings, masks, for_probe)
    parts, extra = saved_listing(cfg, sources, options, read)
    classes, copies = (extra["classes"], extra["copies"]) if isinstance(extra, dict) else (extra, ())
    test = parts.get("test", parts["val"][:0])
    return Splits(parts["train"], parts["val"], classes, parts["unused"], test=test, copies=copies)


def load_validation(
    cfg: RunConfig, extensions: Collection[str], demo: Demo, classes: Collection[str] = (), masks: str | None = None
) -> Index:
    """The samples of a run's final scores. With --val_data, --data is not read and may be gone.

    `classes` are those of the model that is to be scored.
    """
    if not cfg.val_data:
        splits = index_splits(cfg, extensions, demo, masks=masks)
        return splits.test or splits.val
    reading = _reading(cfg, extensions, None, masks, divides=False)
    with recording() as record:
        (samples,) = index_sources([(cfg.val_data, reading)])
    if classes:
        _check_spellings(samples.counts("label"), classes, replace(reading, labels="folders"))
    check_losses(cfg, record.losses)
    val, test = given_for_scoring(cfg, samples, classes)
    return without_listed_copies(cfg, test) or without_listed_copies(cfg, val) or test or val


def _reading(
    cfg: RunConfig, extensions: Collection[str], ratings: str | None, masks: str | None, divides: bool
) -> Reading:
    labels = "none" if masks else cfg.labels
    return Reading.for_run(cfg, extensions, divides, rating_column=ratings, masks=masks, labels=labels)


def _read_and_divide(
    cfg: RunConfig, extensions: Collection[str], demo: Demo, ratings: str | None, masks: str | None, for_probe: bool
) -> Listing:
    sources = []
    if cfg.data:
        sources.append((cfg.data, _reading(cfg, extensions, ratings, masks, divides=True)))
    if cfg.val_data:
        sources.append((cfg.val_data, _reading(cfg, extensions, ratings, masks, divides=False)))
    found = index_sources(sources)
    if not cfg.data:
        found.insert(0, Index.of(demo()))
    both = Index.join(found) if cfg.val_data else found[0]  # a saved index is one table
    samples, val_data = both[: len(found[0])], both[len(found[0]) :]
    if sources:
        reading = sources[0][1]
        _check_spellings(both.counts("label"), (samples.split("train") or samples).counts("label"), reading)
        _check_one_label_each(samples, reading)
    hold_out = partial(hold_out_files, cfg)
    train, val, test, unused, copies = partition(cfg, samples, val_data, hold_out, for_probe=for_probe)
    if cfg.rating_column and ratings and not train.count_filled("rating"):
        raise UsageError(f"{cfg.data} has no values in a column {quoted(ratings)}. Check --rating_column.")
    seen = train.counts("label").keys()
    unseen = sorted((val.counts("label").keys() | test.counts("label").keys()) - seen)
    if seen and unseen:
        tell(f"note: classes with no training sample count as errors in the scores: {some(unseen, 10)}")
    classes = sorted(seen) + unseen
    _describe(Splits(train, val, classes, test=test), masks)
    parts = {"train": train, "val": val, "unused": unused}
    extra = {"classes": classes, "copies": copies} if copies else classes
    return Listing(parts | {"test": test} if test else parts, extra)


def _describe(splits: Splits, masks: str | None) -> None:
    train, val = splits.train, splits.val
    labels = f"{len(splits.classes)} classes" if splits.labelled else "no usable labels"
    if splits.has_classes and not splits.labelled:
        labels = f"{len(splits.classes)} classes, and no label in validation"
    rated = ", rated" if splits.rated else ""
    sizes = f"{len(train)} training and {len(val)} validation"
    if splits.test:
        sizes = f"{len(train)} training, {len(val)} validation and {len(splits.test)} test"
    tell(f"data: {sizes} samples, {'with masks' if masks else labels}{rated}")
    _describe_classes(train)
    everything = splits.everything
    if missing := everything.take(everything.numbers("size") == 0):
        tell(f"warning: {len(missing)} files are missing or empty, such as {clipped(missing[0].file, 200)}")


def _describe_classes(train: Index) -> None:
    counts = Counter(train.counts("label"))
    if not counts:
        return
    first = [f"{some([name])} ({counts[name]})" for name in sorted(counts)[:8]]
    more = f" and {len(counts) - 8} more" if len(counts) > 8 else ""
    unlabelled = f"; {len(train) - counts.total()} samples have none" if counts.total() < len(train) else ""
    tell(f"  classes in training: {', '.join(first)}{more}{unlabelled}")
    name, most = counts.most_common(1)[0]
    share = most / counts.total()
    if len(counts) > 1 and (share >= 0.8 or share > max(0.5, 2.5 / len(counts))):
        tell(f"warning: the class {quoted(name)} dominates, with {share:.0%} of the labelled training samples")
    if len(counts) > 20 and len(counts) > 0.9 * counts.total():
        tell("warning: nearly every sample has a class of its own. If these are not classes, add --labels none")


def _check_spellings(labels: Iterable[str], trained: Collection[str], reading: Reading) -> None:
    """Training may have both `a` and `A`, or whatever --labels folders insists on."""
    first: dict[str, str] = {}
    for label in sorted({*labels, *trained}):
        other = first.setdefault(label.casefold(), label)
        meant = label in trained and other in trained and (len(label) == 1 or reading.labels == "folders")
        if other != label and not meant:
            question = f"the labels {quoted(other)} and {quoted(label)} differ only in letter case."
            flag = "--labels folders if they are two folders' classes" if other in trained and label in trained else ""
            reading.doubt(f"{question} Spell them alike or rename one, or add {flag or '--labels none'}.")


def _check_one_label_each(samples: Index, reading: Reading) -> None:
    first: dict[str, str] = {}
    for sample in samples.take(samples.may_repeat() & samples.filled("label")):
        if (other := first.setdefault(sample.title, sample.label or "")) != sample.label:
            question = f"{clipped(sample.title, 200)} is listed as {quoted(other)} and as {quoted(sample.label)}."
            reading.doubt(f"{question} Keep one row for each file, or add --labels none.")


# Choosing samples


def having(samples: Sequence[Sample], what: str, wanted: bool = True) -> Index:
    """Those with a "label", a "rating" or a "mask"; or, if not `wanted`, those without."""
    index = Index.of(samples)
    column = "mask_name" if what == "mask" else what
    count = index.count_filled(column)
    if count == 0:
        return index[:0] if wanted else index
    if count == len(index):
        return index if wanted else index[:0]
    return index.remember_rows(f"{'with' if wanted else 'without'} {what}", lambda: index.filled(column) == wanted)


def spread(samples: Sequence[Sample], count: int) -> Index:
    """At most `count` samples: always the same ones, with each class in proportion."""
    index = Index.of(samples)
    if count >= len(index):
        return index
    return index.remember_rows(f"spread {count}", lambda: spread_positions(index, count))


def labelled(samples: Sequence[Sample], split: str) -> Index:
    if not (kept := having(samples, "label")):
        raise UsageError(
            f"the {split} data has no labels, and a classifier needs them. "
            "Put each class in a folder of its own, or name a column with --label_column."
        )
    if others := having(samples, "label", False):
        say(f"note: leaving out {len(others)} {split} samples without a label, such as {others[0].file}")
    return kept


class _LabelledSplits(Splits):
    def fingerprints(self) -> tuple[dict[str, Any], dict[str, Any]]:
        train, val = super().fingerprints()
        return train | {"class names": digest(as_column(self.classes))}, val


def with_labels(splits: Splits) -> Splits:
    """For training a classifier: only labelled samples, and only the classes that can be learned."""
    train, val = labelled(splits.train, "training"), labelled(splits.val, "validation")
    classes = sorted(train.counts("label"))
    if len(classes) < 2:
        raise UsageError(f"every training sample has the label {quoted(classes[0])}; a classifier needs two classes.")
    test = labelled(splits.test, "test") if splits.test else splits.test
    unused = having(splits.train, "label", False) + having(splits.val, "label", False) + splits.unused
    if splits.test:
        unused += having(splits.test, "label", False)
    return _LabelledSplits(train, val, classes, unused, test=test, copies=splits.copies)


# Facts by which a resume tells whether the samples have changed. Checkpoints hold them, so they must stay as they are.


def fingerprint(samples: Sequence[Sample]) -> dict[str, Any]:
    """It ignores where the source is, so data may move between machines."""
    index = Index.of(samples)
    return dict(index.remember("facts", lambda: _facts_about(index)))


def _facts_about(index: Index) -> dict[str, Any]:
    labels = index.column("label")
    rated = np.flatnonzero(index.filled("rating"))
    ratings = zip(rated.tolist(), index.column("rating").take(rated).to_pylist(), strict=True)
    starts = pc.binary_slice(index.column("name"), 0, 3).unique().to_pylist()
    return {
        "files": len(index),
        "classes": len(index.counts("label")),
        "file names or order": digest(index.titles()),
        "labels": digest(labels),
        "file sizes": digest(spelled(index.column("size"))),
        "ratings": digest(as_column(f"{position}:{rating}" for position, rating in ratings)),
        "labels as numbers": digest(mapped(labels, _as_number)),
        "reading": 1 if any(os.path.isabs(start.decode("latin-1")) for start in starts) else READING_VERSION,
    }


def _as_number(label: str) -> str:
    """As the first reading spelled a table's labels, so that its runs can tell that they are the same."""
    number = re.fullmatch(r"(-?\d+)[.,](\d+)", label)
    return f"{number[1]}.{number[2]}".rstrip("0").rstrip(".") if number else label


def facts_about_masks(samples: Sequence[Sample]) -> str:
    index = having(samples, "mask")
    return index.remember(
        "masks", lambda: digest(index.column("mask_name")) + digest(spelled(index.column("mask_size")))
    )


def _entries(split: str, index: Index) -> Any:
    contents = joined(index.column("label"), spelled(index.column("rating")), spelled(index.column("mask_size")))
    groups = units(index) if index.has("group") or index.has("start") else None
    return entries(split, index.titles(), index.column("size"), contents, groups)


# --list_data

_LISTED = ("label", "rating", "text", "language", "start", "end", "channel", "group", "mask")


def list_data(
    cfg: RunConfig,
    extensions: Collection[str],
    rating_column: str | None = None,
    needs_labels: bool = False,
    masks: str | None = None,
    for_probe: bool = False,
) -> dict[str, int]:
    """For --list_data: say what `index_splits` understands, and write a row for each sample. Returns their counts."""
    check_listing(cfg)
    splits = index_splits(cfg, extensions, list, rating_column, masks, for_probe)
    if needs_labels and splits.labelled:
        splits = with_labels(splits)
    elif needs_labels:
        say("warning: this script trains a classifier, and would refuse data without labels")
    foresee_limits(cfg, splits.limits())
    foresee_mixing(cfg, splits.train)
    parts = {"train": splits.train, "val": splits.val, "test": splits.test, "unused": splits.unused}
    return write_listing(Path(cfg.list_data or ""), parts, splits.copies)


def foresee_limits(cfg: RunConfig, limits: Sequence[Limit]) -> None:
    for limit in limits:
        if problem := limit.problem(cfg.max_skipped):
            say(f"warning: training would stop: {problem}")


def check_listing(cfg: RunConfig) -> None:
    """Only an earlier listing may be replaced, and not while it serves as a manifest."""
    path = Path(cfg.list_data or "")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    is_source = any(source and os.path.exists(source) and path.samefile(source) for source in (cfg.data, cfg.val_data))
    if is_source or not owned.is_listing(path.name, owned.within(path.parent)):
        raise UsageError(f"--list_data would overwrite {path}, which is not an unchanged listing. Give another file.")


def write_listing(path: Path, parts: Mapping[str, Index], copies: Sequence[Sequence[str]] = ()) -> dict[str, int]:
    """A row for each sample of each split, with the columns that apply. Returns the size of each split."""
    columns = {name: "mask_name" if name == "mask" else name for name in _LISTED}
    filled = {name for name in _LISTED if any(part.count_filled(columns[name]) for part in parts.values())}
    if not filled & {"text", "mask"}:
        filled.add("label")
    header = [name for name in _LISTED if name in filled]
    originals = {file: original for file, _, original in copies}
    if originals:
        header.append("copy_of")

    def rows() -> Iterator[list[object]]:
        for split, part in parts.items():
            for sample in part:
                cells = _cells(sample)
                if originals:
                    cells["copy_of"] = originals.get(sample.title) if split == "unused" else None
                yield [sample.file, split, *(cells[name] for name in header)]

    if is_main():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_csv(path, ["file", "split", *header], rows())
            owned.note_listing(path)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}. Give --list_data another file.") from None
    counts = {split: len(part) for split, part in parts.items() if part}
    say(f"wrote {sum(counts.values())} rows to {path}: " + ", ".join(f"{n} {split}" for split, n in counts.items()))
    return counts


def _cells(sample: Sample) -> dict[str, object]:
    start, end = sample.span or (None, None)
    if end == math.inf:
        end = round((start or 0) + sample.seconds, 3) if sample.seconds else None
    mask = sample.mask.file if sample.mask else None
    values = sample.label, sample.rating, sample.text, sample.language, start, end, sample.channel, sample.group, mask
    return dict(zip(_LISTED, values, strict=True))
