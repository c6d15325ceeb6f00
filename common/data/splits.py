"""Training and validation samples, their classes, and facts that tell whether they have changed."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .._messages import Misread, clipped, quoted, some
from ..config import RunConfig
from ..errors import UsageError
from ..logs import say
from ._cells import nfc
from ._labels import describe_classes, settle_labels
from ._ledger import Entry, held_before
from ._listing import check_listing, write_listing
from ._reading import VERSION, Reading
from ._sources import list_source
from ._spans import part_of_file
from .samples import Sample

_MAX_HELD_OUT = 10_000


@dataclass(frozen=True)
class Splits:
    train: list[Sample]
    val: list[Sample]
    classes: list[str]  # those of `train` first, so that one found only in `val` renumbers nothing
    unused: Sequence[Sample] = ()  # what the source has besides

    @property
    def labelled(self) -> bool:
        """Whether a classifier can be fitted on `train` and scored on `val`."""
        return self.has_classes and bool(_labels(self.val))

    @property
    def has_classes(self) -> bool:
        """Whether a classifier can be fitted on `train`, even if `val` has no label to score it."""
        return len(_labels(self.train)) > 1

    def probe_set(self, count: int) -> list[Sample]:
        """At most `count` labelled training samples, for a classifier to be fitted on."""
        return spread([sample for sample in self.train if sample.label is not None], count)

    @property
    def rated(self) -> bool:
        """Whether a regressor can be fitted on `train` and scored on `val`."""
        return len(_ratings(self.train)) > 1 and bool(_ratings(self.val))

    @property
    def files(self) -> int:
        return len(self.train) + len(self.val)

    def fingerprints(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Of the training and of the validation data, for `Run.start`."""
        return fingerprint(self.train), fingerprint(self.val)

    def entries(self) -> Iterator[Entry]:
        """For the run's ledger."""
        for split, samples in [("val", self.val), ("train", self.train)]:
            for sample in samples:
                name, content = nfc(sample.name), (sample.label, sample.rating, sample.mask and sample.mask.size)
                yield Entry(split, name + part_of_file(sample.span), _unit(sample), sample.size, nfc(str(content)))


class _LabelledSplits(Splits):
    def fingerprints(self) -> tuple[dict[str, Any], dict[str, Any]]:
        train, val = super().fingerprints()
        return train | {"class names": _digest(self.classes)}, val


def load_splits(
    cfg: RunConfig,
    extensions: Collection[str],
    demo: Callable[[], list[Sample]],
    rating_column: str | None = None,
    masks: str | None = None,
) -> Splits:
    """Read --data (or `demo`) and --val_data. Without a validation split, hold out --val_share.

    A recipe that uses ratings gives their usual `rating_column`. One that uses `masks` gives their name, or "auto".
    """
    if cfg.rating_column and not rating_column:
        say("note: --rating_column has no effect, because this script uses no ratings")
    rating_column = rating_column and (cfg.rating_column or rating_column)
    sources = _read(cfg, extensions, [source for source in (cfg.data, cfg.val_data) if source], rating_column, masks)
    samples = sources[0] if cfg.data else demo()
    train = _only(samples, "train") or _only(samples, None) or [s for s in samples if s.split != "unused"] or samples
    if cfg.val_data:
        val = _validation(sources[-1]) or sources[-1]
        _refuse_other_classes(val, _labels(train), cfg.val_data)
    else:
        val = _scorable_split(samples, train) if train[0].split in ("train", None) else []
    used = set(map(id, train + val))
    unused = [sample for sample in samples if id(sample) not in used]
    if unused:
        say(f"note: leaving out {len(unused)} files of neither training nor validation, such as {unused[0].file}")
    if not val:
        train, val = _hold_out_again(cfg, train) or _hold_out(train, cfg.val_share)
        whole = f", in whole groups of {cfg.group_column}" if cfg.group_column else ""
        say(f"note: no validation split, so {len(val)} of {len(train) + len(val)} are held out{whole} (--val_share)")
    elif shared := {sample.group for sample in train if sample.group} & {sample.group for sample in val}:
        say(f"warning: training and validation share {cfg.group_column} {some(sorted(shared))}")

    seen = _labels(train)
    unseen = sorted(_labels(val) - seen)
    if seen and unseen:
        say(f"note: classes with no training sample count as errors in the scores: {some(unseen, 10)}")
    splits = Splits(train, val, sorted(seen) + unseen, unused)
    if cfg.rating_column and rating_column and not _ratings(train):
        raise UsageError(f"{cfg.data} has no values in a column {quoted(rating_column)}. Check --rating_column.")
    labels = f"{len(splits.classes)} classes" if splits.labelled else "no usable labels"
    labels = "with masks" if masks else labels
    rated = ", rated" if splits.rated else ""
    say(f"data: {len(train)} training and {len(val)} validation samples, {labels}{rated}")
    describe_classes(train)
    if missing := [sample for sample in train + val if not sample.size]:
        say(f"warning: {len(missing)} files are missing or empty, such as {clipped(missing[0].file, 200)}")
    return splits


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
        return load_splits(cfg, extensions, demo, masks=masks).val
    (samples,) = _read(cfg, extensions, [cfg.val_data], masks=masks, check=False)
    val = _validation(samples) or samples
    _refuse_other_classes(val, set(classes), cfg.val_data)
    return val


def _read(
    cfg: RunConfig,
    extensions: Collection[str],
    sources: list[str],
    ratings: str | None = None,
    masks: str | None = None,
    check: bool = True,
) -> list[list[Sample]]:
    """Labels are settled over all sources together, so that "1.0" means the same in each."""
    found, by_origin = [], defaultdict[bool, list[Sample]](list)
    for number, source in enumerate(sources):
        divides = check and number == 0 and cfg.data  # a source that is all for validation needs no such columns
        unneeded = {} if divides else {"split_column": None, "group_column": None}
        reading = Reading.for_run(cfg, extensions, rating_column=ratings, masks=masks, **unneeded)
        if masks:
            reading.labels = "none"
        found.append(list_source(source, reading))
        reading.check_flags(source)
        by_origin["label" in reading.roles] += found[-1]
    for from_cells, samples in by_origin.items():
        settle_labels(samples, sources[0], from_cells)
    return found


def _scorable_split(samples: list[Sample], train: list[Sample]) -> list[Sample]:
    """The validation or else the test split, unless its score could only be 0."""
    classes = _labels(train)
    for name in ("val", "test"):
        val = _only(samples, name)
        if val and (len(classes) < 2 or classes & _labels(val) or (_ratings(val) and not _labels(val))):
            return val
        if val:
            has = f"only other classes ({some(sorted(_labels(val)), 3)})" if _labels(val) else "no labels"
            say(f"warning: the {name} split has {has} though the training split has labels, so it is not scored")
    return []


def _refuse_other_classes(val: list[Sample], classes: set[str], source: str) -> None:
    if len(classes) > 1 and _labels(val) and not classes & _labels(val):
        raise Misread(
            f"{source} has the classes {some(sorted(_labels(val)), 3)}, and training has {some(sorted(classes), 3)}, "
            "so every score would be 0. Make the names agree, drop --val_data, or add --labels none."
        )


def list_data(
    cfg: RunConfig,
    extensions: Collection[str],
    rating_column: str | None = None,
    needs_labels: bool = False,
    masks: str | None = None,
) -> dict[str, int]:
    """For --list_data: say what `load_splits` understands, and write a row for each sample. Returns their counts."""
    check_listing(cfg)
    splits = load_splits(cfg, extensions, list, rating_column, masks)
    if needs_labels and splits.labelled:
        splits = with_labels(splits)
    elif needs_labels:
        say("warning: this script trains a classifier, and would refuse data without labels")
    parts = {"train": splits.train, "val": splits.val, "unused": splits.unused}
    return write_listing(cfg, lambda: ((sample, name) for name, samples in parts.items() for sample in samples))


def with_labels(splits: Splits) -> Splits:
    """For training a classifier: only labelled samples, and only the classes that can be learned."""
    train, val = labelled(splits.train, "training"), labelled(splits.val, "validation")
    if len(classes := sorted(_labels(train))) < 2:
        raise UsageError(f"every training sample has the label {quoted(classes[0])}; a classifier needs two classes.")
    unlabelled = [sample for sample in splits.train + splits.val if sample.label is None]
    return _LabelledSplits(train, val, classes, [*unlabelled, *splits.unused])


def labelled(samples: Sequence[Sample], split: str) -> list[Sample]:
    kept = [sample for sample in samples if sample.label is not None]
    if not kept:
        raise UsageError(
            f"the {split} data has no labels, and a classifier needs them. "
            "Put each class in a folder of its own, or name a column with --label_column."
        )
    if others := [sample for sample in samples if sample.label is None]:
        say(f"note: leaving out {len(others)} {split} samples without a label, such as {others[0].file}")
    return kept


def spread(samples: Sequence[Sample], count: int) -> list[Sample]:
    """At most `count` samples: always the same ones, with each class in proportion."""
    if count >= len(samples):
        return list(samples)
    ranked = sorted(samples, key=lambda sample: (sample.label or "", _digest([sample.name])))
    return [ranked[(2 * i + 1) * len(ranked) // (2 * count)] for i in range(count)]


def fingerprint(samples: Sequence[Sample]) -> dict[str, Any]:
    """For `Run.expect`. It ignores where the source is, so data may move between machines."""
    return {
        "files": len(samples),
        "classes": len(_labels(samples)),
        "file names or order": _digest(sample.name + part_of_file(sample.span) for sample in samples),
        "labels": _digest(sample.label or "" for sample in samples),
        "file sizes": _digest(str(sample.size) for sample in samples),
        "ratings": _digest(f"{i}:{sample.rating}" for i, sample in enumerate(samples) if sample.rating is not None),
        "labels as numbers": _digest(_as_number(sample.label or "") for sample in samples),
        "reading": 1 if any(os.path.isabs(sample.name) for sample in samples) else VERSION,
    }


def _as_number(label: str) -> str:
    """As the first reading spelled a table's labels, so that its runs can tell that they are the same."""
    number = re.fullmatch(r"(-?\d+)[.,](\d+)", label)
    return f"{number[1]}.{number[2]}".rstrip("0").rstrip(".") if number else label


def _only(samples: list[Sample], split: str | None) -> list[Sample]:
    return [sample for sample in samples if sample.split == split]


def _validation(samples: list[Sample]) -> list[Sample]:
    return _only(samples, "val") or _only(samples, "test")


def _labels(samples: Sequence[Sample]) -> set[str]:
    return {sample.label for sample in samples if sample.label is not None}


def _ratings(samples: Sequence[Sample]) -> list[float]:
    return [sample.rating for sample in samples if sample.rating is not None]


def _unit(sample: Sample) -> str:
    return nfc(sample.group or sample.name)


def _hold_out_again(cfg: RunConfig, samples: list[Sample]) -> tuple[list[Sample], list[Sample]] | None:
    """What the run has held out stays so, whatever files come or go."""
    held = held_before(cfg, "val", map(_unit, samples))
    rest = [sample for sample in samples if _unit(sample) not in held] if held else []
    return (rest, [sample for sample in samples if _unit(sample) in held]) if rest else None


def _hold_out(samples: list[Sample], share: float) -> tuple[list[Sample], list[Sample]]:
    # By name, so that a file listed twice lands on one side. Empty or missing files cannot be scored.
    distinct = list({sample.name: sample for sample in samples if sample.size}.values())
    distinct = [sample for sample in distinct if sample.mask] or distinct
    if len(distinct) < 2:
        raise UsageError(
            f"{len(distinct)} of {len(samples)} files (such as {clipped(samples[0].file, 200)}) exist and are not "
            "empty, and a run needs two: one to train on and one to hold out. "
            "Check the paths, or give --files_dir or --val_data."
        )
    count = min(max(1, round(share * len(distinct))), _MAX_HELD_OUT)
    if any(sample.group for sample in samples):
        return _hold_out_groups(samples, count)
    held = {sample.name for sample in spread(distinct, count)}
    return [s for s in samples if s.name not in held], [s for s in samples if s.name in held]


def _hold_out_groups(samples: list[Sample], count: int) -> tuple[list[Sample], list[Sample]]:
    """Whole groups, in an order that their names decide, while that brings the total nearer to `count`."""
    groups = [sample.group or sample.name for sample in samples]
    sizes = Counter(groups)
    if len(sizes) < 2:
        raise UsageError(f"every sample is in the group {quoted(groups[0])}, so none can be held out. Give --val_data.")
    held, total = set[str](), 0
    for group in sorted(sizes, key=lambda group: _digest([group])):
        if abs(total + sizes[group] - count) < abs(total - count) and len(held) + 1 < len(sizes):
            held.add(group)
            total += sizes[group]
    held = held or {min(sorted(sizes), key=sizes.__getitem__)}
    pairs = list(zip(samples, groups, strict=True))
    return [s for s, group in pairs if group not in held], [s for s, group in pairs if group in held]


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(nfc(text).encode("utf-8", "surrogateescape") + b"\0")
    return digest.hexdigest()[:16]
