"""From a run's sources to its training and validation samples."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection

import numpy as np
import pyarrow.compute as pc

from .._messages import Misread, clipped, quoted, some
from ..config import RunConfig
from ..errors import UsageError
from ._index import Index
from ._labels import describe_classes, settled_labels
from ._ledger import held_before
from ._reading import Reading
from ._record import tell
from ._saved import Listing
from ._selections import spread_positions, units
from ._sources import index_source
from ._texts import as_texts, lot
from .samples import Sample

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
