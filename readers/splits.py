"""Training and validation samples, their classes, and facts that tell whether they have changed."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.config import RunConfig
from common.errors import Misread, UsageError, clipped, quoted, some
from common.files import write_csv
from common.logs import is_main, say
from readers.index import (
    Index,
    as_column,
    as_texts,
    describe_classes,
    digest,
    joined,
    lot,
    mapped,
    settled_labels,
    spelled,
)
from readers.ledger import Ledger, entries, held_before
from readers.manifests import METADATA_FILES
from readers.reading import VERSION, Reading, tell
from readers.samples import Sample
from readers.saved import Listing, saved_listing
from readers.sources import index_source

# Choosing samples, and facts about them. These take an `Index` or a list, and a choice is of the same kind.


def choose(samples: Sequence[Sample], name: str, positions: Callable[[Index], np.ndarray]) -> Sequence[Sample]:
    if isinstance(samples, Index):
        return samples.remember_rows(name, lambda: positions(samples))
    return [samples[position] for position in positions(Index.of(samples)).tolist()]


def having(samples: Sequence[Sample], what: str, wanted: bool = True) -> Sequence[Sample]:
    """Those with a "label", a "rating" or a "mask"; or, if not `wanted`, those without."""
    if not isinstance(samples, Index):
        return [sample for sample in samples if (getattr(sample, what) is not None) == wanted]
    column = "mask_name" if what == "mask" else what
    if (count := samples.count_filled(column)) in (0, len(samples)):
        return samples if bool(count) == wanted else samples[:0]
    return samples.remember_rows(f"{'with' if wanted else 'without'} {what}", lambda: samples.filled(column) == wanted)


def label_counts(samples: Sequence[Sample]) -> dict[str, int]:
    if isinstance(samples, Index):
        return samples.counts("label")
    return Counter(sample.label for sample in samples if sample.label is not None)


def spread_positions(index: Index, count: int) -> np.ndarray:
    """Evenly through the samples, when they are sorted by class and then by lot."""
    if count >= len(index):
        return np.arange(len(index))
    codes = pc.dictionary_encode(index.column("label").fill_null(b""))
    names = as_texts(codes.dictionary)
    classes = np.argsort(sorted(range(len(names)), key=names.__getitem__)).astype(np.min_scalar_type(len(names)))
    ranked = np.lexsort((index.numbers("lot"), classes[codes.indices.to_numpy()]))
    return ranked[(2 * np.arange(count) + 1) * len(index) // (2 * count)]


def facts_about(index: Index) -> dict[str, Any]:
    labels, rated = index.column("label"), np.flatnonzero(index.filled("rating"))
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
        "reading": 1 if any(os.path.isabs(start.decode("latin-1")) for start in starts) else VERSION,
    }


def facts_about_masks(samples: Sequence[Sample]) -> str:
    index = Index.of(having(samples, "mask"))
    return index.remember(
        "masks", lambda: digest(index.column("mask_name")) + digest(spelled(index.column("mask_size")))
    )


def ledger_entries(split: str, index: Index) -> Any:
    contents = joined(index.column("label"), spelled(index.column("rating")), spelled(index.column("mask_size")))
    groups = units(index) if index.has("group") or index.has("start") else None
    return entries(split, index.titles(), index.column("size"), contents, groups)


def units(index: Index) -> Any:
    """What is held out as a whole."""
    return pc.coalesce(index.column("group"), index.column("name"))


def _as_number(label: str) -> str:
    """As the first reading spelled a table's labels, so that its runs can tell that they are the same."""
    number = re.fullmatch(r"(-?\d+)[.,](\d+)", label)
    return f"{number[1]}.{number[2]}".rstrip("0").rstrip(".") if number else label


# From a run's sources to its training and validation samples.


_MAX_HELD_OUT = 10_000


def divide(
    cfg: RunConfig,
    extensions: Collection[str],
    demo: Callable[[], list[Sample]],
    ratings: str | None,
    masks: str | None,
) -> Listing:
    sources = _read(cfg, extensions, [source for source in (cfg.data, cfg.val_data) if source], ratings, masks)
    sources = sources if cfg.data else [Index.of(demo()), *sources]
    both, count = Index.join(sources) if len(sources) > 1 else sources[0], len(sources[0])
    samples = both[:count]
    train = (
        _only(samples, "train") or _only(samples, None) or samples.take(~samples.equal("split", "unused")) or samples
    )
    if cfg.val_data:
        val = _validation(both[count:])
        refuse_other_classes(val, train.counts("label"), cfg.val_data)
    else:
        val = _scorable_split(samples, train) if train[0].split in ("train", None) else samples[:0]
    if unused := samples.without(train, val):
        tell(f"note: leaving out {len(unused)} files of neither training nor validation, such as {unused[0].file}")
    if not val:
        held = held_before(cfg, "val", units(train))
        held = _hold_out(train, cfg.val_share) if held is None else held
        train, val = train.take(~held), train.take(held)
        whole = f", in whole groups of {cfg.group_column}" if cfg.group_column else ""
        tell(f"note: no validation split, so {len(val)} of {len(train) + len(val)} are held out{whole} (--val_share)")
    elif shared := train.counts("group").keys() & val.counts("group").keys():
        tell(f"warning: training and validation share {cfg.group_column} {some(sorted(shared))}")
    if cfg.rating_column and ratings and not train.count_filled("rating"):
        raise UsageError(f"{cfg.data} has no values in a column {quoted(ratings)}. Check --rating_column.")
    return Listing({"train": train, "val": val, "unused": unused}, _classes(train, val, masks))


def _classes(train: Index, val: Index, masks: str | None) -> list[str]:
    """It also describes the data."""
    seen = train.counts("label").keys()
    unseen = sorted(val.counts("label").keys() - seen)
    if seen and unseen:
        tell(f"note: classes with no training sample count as errors in the scores: {some(unseen, 10)}")
    labels = f"{len(seen) + len(unseen)} classes" if len(seen) > 1 and val.counts("label") else "no usable labels"
    rated = ", rated" if train.count_filled("rating") > 1 and val.count_filled("rating") else ""
    tell(f"data: {len(train)} training and {len(val)} validation samples, {'with masks' if masks else labels}{rated}")
    describe_classes(train)
    missing = [part.take(part.numbers("size") == 0) for part in (train, val)]
    if count := sum(map(len, missing)):
        tell(f"warning: {count} files are missing or empty, such as {clipped((missing[0] or missing[1])[0].file, 200)}")
    return sorted(seen) + unseen


def read_validation(cfg: RunConfig, source: str, extensions: Collection[str], masks: str | None) -> Index:
    return _validation(_read(cfg, extensions, [source], masks=masks, check=False)[0])


def _read(
    cfg: RunConfig,
    extensions: Collection[str],
    sources: list[str],
    ratings: str | None = None,
    masks: str | None = None,
    check: bool = True,
) -> list[Index]:
    """Labels are settled over all sources together, so that "1.0" means the same in each."""
    found, by_origin = {}, defaultdict[bool, list[int]](list)
    for number, source in enumerate(sources):
        divides = check and number == 0 and cfg.data  # a source that is all for validation needs no such columns
        unneeded = {} if divides else {"split_column": None, "group_column": None}
        reading = Reading.for_run(cfg, extensions, rating_column=ratings, masks=masks, **unneeded)
        if masks:
            reading.labels = "none"
        found[number] = index_source(source, reading)
        reading.check_flags(source)
        by_origin["label" in reading.roles].append(number)
    for from_cells, numbers in by_origin.items():
        settled = settled_labels([found[number] for number in numbers], sources[0], from_cells)
        found.update(zip(numbers, settled, strict=True))
    return list(found.values())


def _only(samples: Index, split: str | None) -> Index:
    return samples.take(samples.equal("split", split))


def _validation(samples: Index) -> Index:
    return _only(samples, "val") or _only(samples, "test") or samples


def _scorable_split(samples: Index, train: Index) -> Index:
    """The validation or else the test split, unless its score could only be 0."""
    classes = train.counts("label").keys()
    for name in ("val", "test"):
        val = _only(samples, name)
        labels = val.counts("label").keys()
        if val and (len(classes) < 2 or classes & labels or (val.count_filled("rating") and not labels)):
            return val
        if val:
            has = f"only other classes ({some(sorted(labels), 3)})" if labels else "no labels"
            tell(f"warning: the {name} split has {has} though the training split has labels, so it is not scored")
    return samples[:0]


def refuse_other_classes(val: Index, classes: Collection[str], source: str) -> None:
    labels = val.counts("label").keys()
    if len(set(classes)) > 1 and labels and labels.isdisjoint(classes):
        raise Misread(
            f"{source} has the classes {some(sorted(labels), 3)}, and training has {some(sorted(classes), 3)}, "
            "so every score would be 0. Make the names agree, drop --val_data, or add --labels none."
        )


def _hold_out(samples: Index, share: float) -> np.ndarray:
    """For each sample. By name, so that a file listed twice lands on one side. Empty files cannot be scored."""
    names, distinct = np.arange(len(samples)), np.flatnonzero(samples.numbers("size") > 0)
    if samples.may_repeat().any():
        names = pc.dictionary_encode(samples.column("name")).indices.to_numpy()
        distinct = distinct[::-1][np.unique(names[distinct][::-1], return_index=True)[1]]  # the last of each name
    if (masked := samples.filled("mask_name")[distinct]).any():
        distinct = distinct[masked]
    if len(distinct) < 2:
        raise UsageError(
            f"{len(distinct)} of {len(samples)} files (such as {clipped(samples[0].file, 200)}) exist and are not "
            "empty, and a run needs two: one to train on and one to hold out. "
            "Check the paths, or give --files_dir or --val_data."
        )
    count = min(max(1, round(share * len(distinct))), _MAX_HELD_OUT)
    if samples.count_filled("group"):
        return _hold_out_groups(as_texts(units(samples)), count)
    return np.isin(names, names[distinct[spread_positions(samples.take(distinct), count)]])


def _hold_out_groups(groups: list[str], count: int) -> np.ndarray:
    """Whole groups, in an order that their names decide, while that brings the total nearer to `count`."""
    sizes = Counter(groups)
    if len(sizes) < 2:
        raise UsageError(f"every sample is in the group {quoted(groups[0])}, so none can be held out. Give --val_data.")
    held, total = set[str](), 0
    for group in sorted(sizes, key=lot):
        if abs(total + sizes[group] - count) < abs(total - count) and len(held) + 1 < len(sizes):
            held.add(group)
            total += sizes[group]
    held = held or {min(sorted(sizes), key=sizes.__getitem__)}
    return np.array([group in held for group in groups])


# The file that --list_data writes.


_COLUMNS = ("label", "rating", "text", "language", "start", "end", "channel", "group", "mask")


def write_listing(cfg: RunConfig, rows: Callable[[], Iterable[tuple[Sample, str]]]) -> dict[str, int]:
    """`rows` gives each sample with its split, and is called twice. Returns the size of each split."""
    path, counts, columns = Path(cfg.list_data or ""), Counter[str](), set[str]()
    for sample, split in rows():
        counts[split] += 1
        columns.update(name for name, cell in _cells(sample).items() if cell is not None)
    columns.update(["end"] if "start" in columns else [])
    header = [name for name in _COLUMNS if name in columns or (name == "label" and not columns & {"text", "mask"})]

    def lines() -> Iterator[list[object]]:
        for sample, split in rows():
            cells = _cells(sample)
            yield [sample.file, split, *(cells[name] for name in header)]

    if is_main():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_csv(path, ["file", "split", *header], lines())
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}. Give --list_data another file.") from None
    say(f"wrote {counts.total()} rows to {path}: " + ", ".join(f"{count} {name}" for name, count in counts.items()))
    return dict(counts)


def check_listing(cfg: RunConfig) -> None:
    """Only an earlier listing may be replaced, and not while it serves as a manifest."""
    path = Path(cfg.list_data or "")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    is_source = any(source and os.path.exists(source) and path.samefile(source) for source in (cfg.data, cfg.val_data))
    if path.is_file() and not is_source and path.name.lower() not in METADATA_FILES:
        with path.open("rb") as file:
            if file.read(11) == b"file,split,":
                return
    raise UsageError(f"--list_data would overwrite {path}, which is not an earlier listing. Give another file.")


def _cells(sample: Sample) -> dict[str, object]:
    start, end = sample.span or (None, None)
    if end == math.inf:
        end = round((start or 0) + sample.seconds, 3) if sample.seconds else None
    mask = sample.mask.file if sample.mask else None
    values = sample.label, sample.rating, sample.text, sample.language, start, end, sample.channel, sample.group, mask
    return dict(zip(_COLUMNS, values, strict=True))


@dataclass(frozen=True)
class Splits:
    train: Sequence[Sample]
    val: Sequence[Sample]
    classes: list[str]  # those of `train` first, so that one found only in `val` renumbers nothing
    unused: Sequence[Sample] = ()  # what the source has besides

    @property
    def labelled(self) -> bool:
        """Whether a classifier can be fitted on `train` and scored on `val`."""
        return self.has_classes and bool(label_counts(self.val))

    @property
    def has_classes(self) -> bool:
        """Whether a classifier can be fitted on `train`, even if `val` has no label to score it."""
        return len(label_counts(self.train)) > 1

    @property
    def counts(self) -> list[int]:
        """The training samples of each class."""
        counts = Counter(label_counts(self.train))
        return [counts[name] for name in self.classes]

    def probe_set(self, count: int) -> Sequence[Sample]:
        """At most `count` labelled training samples, for a classifier to be fitted on."""
        return spread(having(self.train, "label"), count)

    @property
    def rated(self) -> bool:
        """Whether a regressor can be fitted on `train` and scored on `val`."""
        return len(having(self.train, "rating")) > 1 and bool(having(self.val, "rating"))

    @property
    def everything(self) -> Sequence[Sample]:
        """`train`, and then `val`."""
        return self.train + self.val  # type: ignore[operator]

    @property
    def files(self) -> int:
        return len(self.train) + len(self.val)

    def fingerprints(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Of the training and of the validation data, for `Run.start`."""
        return fingerprint(self.train), fingerprint(self.val)

    def ledger(self) -> Ledger:
        return Ledger(self.entries)

    def entries(self) -> Any:
        """For the run's ledger."""
        return pa.concat_tables(
            [ledger_entries("val", Index.of(self.val)), ledger_entries("train", Index.of(self.train))]
        )


class _LabelledSplits(Splits):
    def fingerprints(self) -> tuple[dict[str, Any], dict[str, Any]]:
        train, val = super().fingerprints()
        return train | {"class names": digest(as_column(self.classes))}, val


def index_splits(
    cfg: RunConfig,
    extensions: Collection[str],
    demo: Callable[[], list[Sample]],
    rating_column: str | None = None,
    masks: str | None = None,
) -> Splits:
    """Read --data (or `demo`) and --val_data. Without a validation split, hold out --val_share.

    The splits are read-only sequences. Within a run they are views of one file, which later launches reuse.
    A recipe that uses ratings gives their usual `rating_column`. One that uses `masks` gives their name, or "auto".
    """
    if cfg.rating_column and not rating_column:
        say("note: --rating_column has no effect, because this script uses no ratings")
    ratings = rating_column and (cfg.rating_column or rating_column)
    sources = [cfg.data, *filter(None, [cfg.val_data])] if cfg.data else []
    options = sorted(extensions), ratings, bool(cfg.rating_column), masks, cfg.val_share
    parts, classes = saved_listing(cfg, sources, options, lambda: divide(cfg, extensions, demo, ratings, masks))
    return Splits(parts["train"], parts["val"], classes, parts["unused"])


def load_splits(
    cfg: RunConfig,
    extensions: Collection[str],
    demo: Callable[[], list[Sample]],
    rating_column: str | None = None,
    masks: str | None = None,
) -> Splits:
    """`index_splits` as lists, which a script may change. They cost each process about 350 bytes a sample."""
    splits = index_splits(cfg, extensions, demo, rating_column, masks)
    return Splits(list(splits.train), list(splits.val), splits.classes, list(splits.unused))


def load_validation(
    cfg: RunConfig,
    extensions: Collection[str],
    demo: Callable[[], list[Sample]],
    classes: Collection[str] = (),
    masks: str | None = None,
) -> list[Sample]:
    """For scores that need no training samples: with --val_data, --data is not read and may be gone.

    `classes` are those of the model that is to be scored.
    """
    if not cfg.val_data:
        return list(index_splits(cfg, extensions, demo, masks=masks).val)
    val = read_validation(cfg, cfg.val_data, extensions, masks)
    refuse_other_classes(val, classes, cfg.val_data)
    return list(val)


def list_data(
    cfg: RunConfig,
    extensions: Collection[str],
    rating_column: str | None = None,
    needs_labels: bool = False,
    masks: str | None = None,
) -> dict[str, int]:
    """For --list_data: say what `index_splits` understands, and write a row for each sample. Returns their counts."""
    check_listing(cfg)
    splits = index_splits(cfg, extensions, list, rating_column, masks)
    if needs_labels and splits.labelled:
        splits = with_labels(splits)
    elif needs_labels:
        say("warning: this script trains a classifier, and would refuse data without labels")
    parts = {"train": splits.train, "val": splits.val, "unused": splits.unused}
    return write_listing(cfg, lambda: ((sample, name) for name, samples in parts.items() for sample in samples))


def with_labels(splits: Splits) -> Splits:
    """For training a classifier: only labelled samples, and only the classes that can be learned."""
    train, val = labelled(splits.train, "training"), labelled(splits.val, "validation")
    if len(classes := sorted(label_counts(train))) < 2:
        raise UsageError(f"every training sample has the label {quoted(classes[0])}; a classifier needs two classes.")
    unused: Any = having(splits.train, "label", False)
    unused += having(splits.val, "label", False)
    unused += splits.unused
    return _LabelledSplits(train, val, classes, unused)


def labelled(samples: Sequence[Sample], split: str) -> Sequence[Sample]:
    if not (kept := having(samples, "label")):
        raise UsageError(
            f"the {split} data has no labels, and a classifier needs them. "
            "Put each class in a folder of its own, or name a column with --label_column."
        )
    if others := having(samples, "label", False):
        say(f"note: leaving out {len(others)} {split} samples without a label, such as {others[0].file}")
    return kept


def spread(samples: Sequence[Sample], count: int) -> Sequence[Sample]:
    """At most `count` samples: always the same ones, with each class in proportion. From a list, it is a list."""
    if count >= len(samples):
        return samples if isinstance(samples, Index) else list(samples)
    return choose(samples, f"spread {count}", lambda index: spread_positions(index, count))


def fingerprint(samples: Sequence[Sample]) -> dict[str, Any]:
    """For `Run.expect`. It ignores where the source is, so data may move between machines."""
    index = Index.of(samples)
    return dict(index.remember("facts", lambda: facts_about(index)))
