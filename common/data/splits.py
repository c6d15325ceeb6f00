"""Training and validation samples, their classes, and facts that tell whether they have changed."""

import hashlib
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..config import RunConfig
from ..errors import UsageError
from ..logs import say
from ._cells import nfc
from .samples import Sample
from .sources import read_source

_MAX_HELD_OUT = 10_000


@dataclass(frozen=True)
class Splits:
    train: list[Sample]
    val: list[Sample]
    classes: list[str]  # those of `train` first, so that one found only in `val` renumbers nothing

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


def load_splits(
    cfg: RunConfig, extensions: Collection[str], demo: Callable[[], list[Sample]], rating_column: str | None = None
) -> Splits:
    """Read --data (or `demo`) and --val_data. Without a validation split, hold out --val_share."""

    def read(source: str) -> list[Sample]:
        return read_source(
            source, extensions, file_column=cfg.file_column, label_column=cfg.label_column, rating_column=rating_column
        )

    samples = read(cfg.data) if cfg.data else demo()
    train = _only(samples, "train") or _only(samples, None) or samples
    val = [] if train is samples else _validation(samples)
    if cfg.val_data:
        other = read(cfg.val_data)
        val = _validation(other) or other
    elif unused := len(samples) - len(train) - len(val):
        say(f"note: leaving out {unused} files that are in neither the training nor the validation split")
    if not val:
        train, val = _hold_out(train, cfg.val_share)
        say(f"note: no validation split, so {len(val)} of {len(train) + len(val)} samples are held out (--val_share)")

    seen = _labels(train)
    unseen = sorted(_labels(val) - seen)
    if seen and unseen:
        say(f"note: classes with no training sample count as errors in the scores: {', '.join(unseen[:10])}")
    splits = Splits(train, val, sorted(seen) + unseen)
    labels = f"{len(splits.classes)} classes" if splits.labelled else "no usable labels"
    rated = ", rated" if splits.rated else ""
    say(f"data: {len(train)} training and {len(val)} validation samples, {labels}{rated}")
    return splits


def load_validation(cfg: RunConfig, extensions: Collection[str], demo: Callable[[], list[Sample]]) -> list[Sample]:
    """For scores that need no training samples: with --val_data, --data is not read and may be gone."""
    if not cfg.val_data:
        return load_splits(cfg, extensions, demo).val
    samples = read_source(cfg.val_data, extensions, file_column=cfg.file_column, label_column=cfg.label_column)
    return _validation(samples) or samples


def with_labels(splits: Splits) -> Splits:
    """For training a classifier: only labelled samples, and only the classes that can be learned."""
    train, val = labelled(splits.train, "training"), labelled(splits.val, "validation")
    if len(classes := sorted(_labels(train))) < 2:
        raise UsageError(f"every training sample has the label {classes[0]!r}, and a classifier needs two classes.")
    return Splits(train, val, classes)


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
        "file names or order": _digest(sample.name for sample in samples),
        "labels": _digest(sample.label or "" for sample in samples),
        "file sizes": _digest(str(sample.size) for sample in samples),
        "ratings": _digest(f"{i}:{sample.rating}" for i, sample in enumerate(samples) if sample.rating is not None),
    }


def _only(samples: list[Sample], split: str | None) -> list[Sample]:
    return [sample for sample in samples if sample.split == split]


def _validation(samples: list[Sample]) -> list[Sample]:
    return _only(samples, "val") or _only(samples, "test")


def _labels(samples: Sequence[Sample]) -> set[str]:
    return {sample.label for sample in samples if sample.label is not None}


def _ratings(samples: Sequence[Sample]) -> list[float]:
    return [sample.rating for sample in samples if sample.rating is not None]


def _hold_out(samples: list[Sample], share: float) -> tuple[list[Sample], list[Sample]]:
    # By name, so that a file listed twice lands on one side. Empty or missing files cannot be scored.
    distinct = list({sample.name: sample for sample in samples if sample.size}.values())
    if len(distinct) < 2:
        raise UsageError(
            f"{len(distinct)} of {len(samples)} files (such as {samples[0].file}) exist and are not empty, and a run "
            "needs two: one to train on and one to hold out. Check the paths, or give --val_data."
        )
    count = min(max(1, round(share * len(distinct))), _MAX_HELD_OUT)
    held = {sample.name for sample in spread(distinct, count)}
    return [s for s in samples if s.name not in held], [s for s in samples if s.name in held]


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(nfc(text).encode("utf-8", "surrogateescape") + b"\0")
    return digest.hexdigest()[:16]
