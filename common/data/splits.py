"""Training and validation samples, their classes, and facts that tell whether they have changed."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from .._messages import quoted
from ..config import RunConfig
from ..errors import UsageError
from ..logs import say
from ._dividing import divide, read_validation, refuse_other_classes
from ._index import Index
from ._listing import check_listing, write_listing
from ._saved import saved_listing
from ._selections import choose, facts_about, having, label_counts, ledger_entries, spread_positions
from ._texts import as_column, digest
from .samples import Sample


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
