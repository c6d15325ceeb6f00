"""Dividing samples into training, validation and test, for all recipes, so that no score is flattered."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.config import RunConfig
from common.errors import Misread, UsageError, clipped, quoted, some
from readers.copies import Copies, find_copies
from readers.groups import COLUMN, COPIES, VIDEO, groupings, hold_out_groups, merged, where_shared
from readers.index import TEXT, Index, as_column, as_texts, canonical, lot
from readers.layout import split_named, stem_of
from readers.ledger import COPIES_FILE, held_before, held_by_name, listed_copies
from readers.reading import tell
from readers.samples import part_of_file

HoldOut = Callable[[Index], np.ndarray]
_MAX_HELD_OUT = 10_000
FEW_LABELS = 20  # a score on fewer labelled samples than this is mostly luck
_LARGEST_GUESS = 0.4  # the share of the data that groups may take which no flag has named


class Parts(NamedTuple):
    train: Index
    val: Index  # it chooses among checkpoints
    test: Index  # it chooses nothing, and may be empty
    unused: Index
    copies: Sequence[Sequence[str]] = ()  # of the unused: a file, its split and its original. Give them to the `Ledger`


def partition(
    cfg: RunConfig,
    samples: Index,
    val_data: Index | None,
    hold_out: HoldOut,
    most: int = _MAX_HELD_OUT,
    for_probe: bool = False,
) -> Parts:
    """What --val_data has comes before the splits of --data. Without a validation split, a share is held out.

    With --hold_out groups, that share has whole groups and about `most` samples at most, copies do not count, and the
    column `group` of the scored samples is what the verdict should keep together. `hold_out` then serves only where no
    groups can: it gets samples without any, and must not go by groups that it knows from elsewhere, unless
    --group_column has named them. `for_probe` is for a recipe that learns without labels, and then fits a classifier
    on the few that there may be: those are not held out, and unlabelled samples outside the splits are trained on.
    """
    check_sources(cfg)
    for_verdict = cfg.test_split == "verdict"
    train = samples.split("train") or samples.split(None)
    if not train and for_verdict and samples.split("test"):
        train = samples.split("val")
    if not train:  # the other splits have to serve
        train = samples.take(~samples.equal("split", "unused")) or samples
    if for_probe and cfg.hold_out == "groups" and samples.split("train").count_filled("label"):
        loose = ~(samples.filled("split") | samples.filled("label"))
        if val_data and loose.any():  # which may lie inside --data
            scored = {sample.file for sample in val_data}
            loose[loose] = [sample.file not in scored for sample in samples.take(loose)]
        if loose.any():
            tell(f"note: also training on {loose.sum()} unlabelled files, such as {samples.take(loose)[0].title}")
            train = samples.take(samples.equal("split", "train") | loose)
    rest, classes = samples.without(train), train.counts("label").keys()
    val, test = given_for_scoring(cfg, val_data, classes) if val_data else (samples[:0], samples[:0])
    val_is_named = bool(val)
    val = val or _scorable(rest, "val", classes)
    if for_verdict:
        test = _comparable(test or _scorable(rest, "test", classes), val or train)
    else:
        val = val or _scorable(rest, "test", classes)
    if unused := rest.without(val, test):
        tell(f"note: leaving out {len(unused)} files of neither training nor validation, such as {unused[0].title}")
    if cfg.hold_out == "groups":
        return _kept_apart(cfg, Parts(train, val, test, unused), val_is_named, hold_out, most, for_probe)
    if not val:
        held = hold_out(train)
        train, val = train.take(~held), train.take(held)
        whole = f", in whole groups of {cfg.group_column}" if cfg.group_column else ""
        tell(f"note: no validation split, so {len(val)} of {len(held)} are held out{whole} (--val_share)")
    elif shared := train.counts("group").keys() & val.counts("group").keys():
        tell(f"warning: training and validation share {cfg.group_column} {some(sorted(shared))}")
    return Parts(train, val, test, unused)


def check_sources(cfg: RunConfig) -> None:
    if cfg.hold_out == "files" or not cfg.data or not cfg.val_data:
        return
    if os.path.realpath(cfg.data) == os.path.realpath(cfg.val_data):
        raise UsageError(
            "--val_data is the same as --data. Drop it: the run then uses the data's own validation split, "
            "or holds out a share."
        )


# The splits that the data comes with


def given_for_scoring(cfg: RunConfig, samples: Index, classes: Collection[str]) -> tuple[Index, Index]:
    """The validation and the test samples of --val_data; either may be empty. `classes` are those of training."""
    source, none = cfg.val_data or "", samples[:0]
    if cfg.test_split == "val":
        return validation_in(samples, classes, source), none
    val, test = samples.split("val"), samples.split("test")
    if not val and not test and split_named(stem_of(source.replace(os.sep, "/").rstrip("/"))) == "test":
        test = samples
    if test and not val:
        return none, validation_in(test, classes, source)
    return validation_in(samples, classes, source), _scorable(samples, "test", classes)


def validation_in(samples: Index, classes: Collection[str], source: str) -> Index:
    """What counts of --val_data. `classes` are those of training."""
    val = samples.split("val") or samples.split("test") or samples
    labels = val.counts("label").keys()
    if len(set(classes)) > 1 and labels and labels.isdisjoint(classes):
        raise Misread(
            f"{source} has the classes {some(sorted(labels), 3)}, and training has {some(sorted(classes), 3)}, "
            "so every score would be 0. Make the names agree, drop --val_data, or add --labels none."
        )
    return val


def _scorable(samples: Index, name: str, classes: Collection[str]) -> Index:
    """That split, unless its score could only be 0."""
    split = samples.split(name)
    labels = split.counts("label").keys()
    if not split or len(set(classes)) < 2 or labels & set(classes) or (split.count_filled("rating") and not labels):
        return split
    has = f"only other classes ({some(sorted(labels), 3)})" if labels else "no labels"
    tell(f"warning: the {name} split has {has} though the training split has labels, so it is not scored")
    return samples[:0]


def _comparable(test: Index, val: Index) -> Index:
    """The test split, unless it lacks what validation is scored by."""
    for column in ("label", "rating"):
        if test and val.count_filled(column) and not test.count_filled(column):
            tell(f"warning: the test split has no {column}s though other samples have, so it is not scored")
            return test[:0]
    return test


# Keeping groups together, and copies out of the scores


def _kept_apart(
    cfg: RunConfig, given: Parts, val_is_named: bool, hold_out: HoldOut, most: int, for_probe: bool
) -> Parts:
    train, val, test, unused, _ = given
    copies: list[list[str]] = []
    if val:
        found = find_copies(_both(val, test), train)
        originals = _originals(found, val, test)
        if (originals[: len(val)] >= 0).all():
            if val_is_named:
                raise UsageError(
                    f"every sample of --val_data has a copy in training, such as {clipped(val[0].title, 200)}. "
                    "Take those out of --data, or drop --val_data."
                )
            tell("warning: every validation sample has a copy in training, so that split is not scored")
            copies = _listed(originals[: len(val)], val, test, train)
            unused, val = _both(unused, val), val[:0]
    is_share, share_groups = not val, None
    if is_share:
        spared = _scarce_labels(train, cfg.val_share) if for_probe else np.zeros(len(train), bool)
        held, share_groups, found = _share(cfg, train, test, hold_out, most, spared)
        train, val = train.take(~held), train.take(held)
        originals = _originals(found, val, test)

    scored, counts = _both(val, test), originals < 0
    if not counts[: len(val)].any():
        raise UsageError(
            f"{cfg.data} has too few different files: all that could be held out have a copy in training, such as "
            f"{clipped(val[0].title, 200)}. Give more data or --val_data, or add --hold_out files to go on regardless."
        )
    copies += _listed(originals, val, test, train)
    _tell_copies(cfg, copies, found.unread)
    equal = where_shared(found.first[: len(scored)], scored.titles())
    val_groups, test_groups = _scored_groups(cfg, train, val, test, equal, is_share)
    changes = [(val, val_groups), (test, test_groups)]
    if share_groups is not None:
        changes = [(train, share_groups.filter(~held)), (val, share_groups.filter(held)), (test, test_groups)]
    if not counts.all():
        unused = _both(unused, scored.take(~counts))
    parts = [train, val.take(counts[: len(val)]), test.take(counts[len(val) :]), unused]
    train, val, test, unused = _regrouped(parts, changes)
    return Parts(train, val, test, unused, copies)


def _both(first: Index, second: Index) -> Index:
    return first + second if first and second else first or second


def mostly_unlabelled(samples: Index) -> bool:
    return 2 * samples.count_filled("label") <= len(samples)


def _scarce_labels(samples: Index, share: float) -> np.ndarray:
    """Among unlabelled samples: those of a class too small to give one to the share, or all if it would get few."""
    if not mostly_unlabelled(samples):
        return np.zeros(len(samples), bool)
    counts = samples.counts("label")
    scarce = [label for label, count in counts.items() if share * count < 1]
    if share * sum(count for count in counts.values() if share * count >= 1) < FEW_LABELS:
        scarce = list(counts)
    return pc.is_in(samples.column("label"), as_column(scarce)).to_numpy(zero_copy_only=False)


def _share(
    cfg: RunConfig, samples: Index, test: Index, hold_out: HoldOut, most: int, spared: np.ndarray
) -> tuple[np.ndarray, Any, Copies]:
    """Which samples are held out, their grouping, and the copies through those, `test` and the others.

    Copies are looked for among all samples only if the first choice has some, which spares most sets that search.
    The `spared` samples and their groups stay in training, unless that leaves nothing to hold out.
    """

    def choose() -> tuple[np.ndarray, Any]:
        held, groups = choose_share(cfg, samples, kinds, hold_out, most)
        stays = spared | pc.is_in(groups, groups.filter(spared).drop_null()).to_numpy(zero_copy_only=False)
        return held & ~stays if (held & ~stays).any() else held, groups

    def search(held: np.ndarray) -> tuple[Copies, np.ndarray]:
        """Also for each held-out sample whether it has a copy in training."""
        found, count = find_copies(_both(samples.take(held), test), samples.take(~held)), int(held.sum())
        return found, np.isin(found.first[:count], found.first[count + len(test) :])

    kinds = groupings(samples)
    held, groups = choose()
    found, copied = search(held)
    if copied.any() or len(np.unique(found.first[: len(copied)])) < len(copied):
        kinds[COPIES] = where_shared(find_copies(samples, samples[:0]).first, canonical(samples.titles()))
        held, groups = choose()
        found, copied = search(held)
    # On unchanged data all that comes out as it did, which a bounded search from another start need not.
    earlier = held_by_name(cfg, _ledger_names(samples), list(kinds.values()))
    if earlier is not None and (earlier[~held].any() or not earlier[held][~copied].all()):
        held, (found, _) = earlier, search(earlier)

    divided = [kind for kind, column in kinds.items() if len(_in_both(column.filter(held), column.filter(~held)))]
    whole = [kind for kind in kinds if kind not in divided]
    together = f", keeping {' and '.join(whole)} together" if whole else ""
    tell(f"note: no validation split, so {held.sum()} of {len(held)} are held out{together} (--val_share)")
    if divided := [kind for kind in divided if kind != COPIES]:
        tell(
            f"note: whole {' and '.join(divided)} would make no useful share, so they are on both sides, "
            "and the scores say little about new ones"
        )
    return held, groups, found


def choose_share(
    cfg: RunConfig, samples: Index, kinds: Mapping[str, Any], hold_out: HoldOut, most: int
) -> tuple[np.ndarray, Any]:
    """By as many of these groupings as give a useful share. Returns the held-out samples, and the grouping."""
    usable = (samples.numbers("size") > 0) | samples.filled("text")  # an utterance's size may be unknown
    if (masked := usable & samples.filled("mask_name")).any():
        usable = masked
    total = int(usable.sum())
    count = min(max(1, round(cfg.val_share * total)), most)
    named = bool(cfg.group_column) and COLUMN in kinds
    for chosen in _subsets(list(kinds)):
        if named and COLUMN not in chosen:
            continue
        limit = max(2 * count, (_LARGEST_GUESS if {COLUMN, VIDEO} & set(chosen) and not named else 0.5) * total)
        groups = merged([kinds[kind] for kind in chosen])
        if (held := hold_out_groups(samples, groups, usable, count, limit)) is not None:
            return held, groups
    if named:
        return hold_out(samples), kinds[COLUMN]
    none = pa.nulls(len(samples), TEXT)
    return hold_out(samples.with_cells("group", none) if COLUMN in kinds else samples), none


def _subsets(kinds: list[str]) -> Iterator[list[str]]:
    """All but the empty one. The later a kind is, the sooner it is given up."""
    for number in range(2 ** len(kinds) - 1, 0, -1):
        yield [kind for place, kind in enumerate(kinds) if number >> (len(kinds) - 1 - place) & 1]


def _ledger_names(samples: Index) -> Any:
    if not (samples.has("channel") and samples.has("text")):
        return samples.titles()
    return as_column(sample.name + part_of_file(sample.span, sample.channel) for sample in samples)


def _in_both(groups: Any, others: Any) -> Any:
    distinct = groups.drop_null().unique()
    return distinct.filter(pc.is_in(distinct, others.drop_null()))


def _scored_groups(
    cfg: RunConfig, train: Index, val: Index, test: Index, equal: Any, is_share: bool
) -> tuple[Any, Any]:
    """For the verdict on a split that was given. `equal` is the grouping of the copies among `val` and `test`.

    If training has most of its speakers, its score is about those very speakers, and they are no sample of others.
    """
    kinds = groupings(val, test, train) if test or not is_share else {}
    found = []
    for name, start, count in [("validation", 0, len(val)), ("test", len(val), len(test))]:
        kept = []
        for kind, column in kinds.items():
            own = column[start : start + count]
            shared = as_texts(_in_both(own, column[len(equal) :]).sort())
            if shared and not (is_share and name == "validation"):
                tell(f"warning: training and {name} share the {kind} {some(shared)}, so new ones may score lower")
            is_known = 2 * len(shared) > len(own.drop_null().unique())
            if not is_known or kind == VIDEO or (kind == COLUMN and cfg.group_column):
                kept.append(own)
        found.append(merged([*kept, equal[start : start + count]]))
    return found[0], found[1]


def _regrouped(parts: Sequence[Index], changes: Sequence[tuple[Index, Any]]) -> list[Index]:
    """`changes` gives rows their new groups. Selections from one table remain so."""
    tables: dict[int, Any] = {}
    for rows, groups in changes:
        if not groups.equals(rows.column("group")):
            table = tables.get(id(rows.table), rows.table)
            tables[id(rows.table)] = Index(table, rows.stores, rows.rows).with_cells("group", groups).table
    return [Index(tables[id(p.table)], p.stores, p.rows) if id(p.table) in tables else p for p in parts]


def _originals(found: Copies, val: Index, test: Index) -> np.ndarray:
    """For each sample of `val` and `test`, the position of its copy in training or, for `test`, in `val`; or -1."""
    scored = len(val) + len(test)
    original = np.full(len(found.first), -1)
    original[found.first[scored:]] = np.arange(scored, len(found.first))
    own = found.first[:scored]
    in_val = (np.arange(scored) >= len(val)) & (own < len(val))
    return np.where(in_val & (original[own] < 0), own, original[own])


def _listed(originals: np.ndarray, val: Index, test: Index, train: Index) -> list[list[str]]:
    rows = []
    for row in np.flatnonzero(originals >= 0).tolist():
        copy, split = (val[row], "val") if row < len(val) else (test[row - len(val)], "test")
        place = int(originals[row])
        original = val[place] if place < len(val) else train[place - len(val) - len(test)]
        rows.append([copy.title, split, original.title])
    return rows


def _tell_copies(cfg: RunConfig, copies: Sequence[Sequence[str]], unread: int) -> None:
    listed = "the listing" if cfg.action == "list" else COPIES_FILE
    for split, name, where in [("val", "validation", "training"), ("test", "test", "training or validation")]:
        if own := [row for row in copies if row[1] == split]:
            tell(
                f"warning: {len(own)} {name} samples have a copy in {where} and do not count, such as "
                f"{clipped(own[0][0], 200)}, which equals {clipped(own[0][2], 200)}. All are in {listed}"
            )
    if unread:
        tell(f"note: the search for copies has reached its limit, and left {unread} files of equal sizes unread")


def without_listed_copies(cfg: RunConfig, samples: Index) -> Index:
    """For scoring --val_data again, when the training data is not read."""
    if not (copies := listed_copies(Path(cfg.output_dir))):
        return samples
    kept = samples.take(np.array([os.path.abspath(sample.title) not in copies for sample in samples], bool))
    if len(kept) < len(samples):
        tell(f"note: leaving out the {len(samples) - len(kept)} samples that the run lists in {COPIES_FILE}")
    return kept


# A share of single files


def hold_out_files(cfg: RunConfig, samples: Index) -> np.ndarray:
    """For each sample. By name, so that a file listed twice lands on one side. Empty files cannot be scored."""
    if (held := held_before(cfg, "val", units(samples))) is not None:
        return held
    names = np.arange(len(samples))
    distinct = np.flatnonzero(samples.numbers("size") > 0)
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
    count = min(max(1, round(cfg.val_share * len(distinct))), _MAX_HELD_OUT)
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


def units(index: Index) -> Any:
    """What is held out as a whole."""
    return pc.coalesce(index.column("group"), index.column("name"))


def spread_positions(index: Index, count: int) -> np.ndarray:
    """Evenly through the samples, when they are sorted by class and then by lot."""
    if count >= len(index):
        return np.arange(len(index))
    codes = pc.dictionary_encode(index.column("label").fill_null(b""))
    names = as_texts(codes.dictionary)
    classes = np.argsort(sorted(range(len(names)), key=names.__getitem__)).astype(np.min_scalar_type(len(names)))
    ranked = np.lexsort((index.numbers("lot"), classes[codes.indices.to_numpy()]))
    return ranked[(2 * np.arange(count) + 1) * len(index) // (2 * count)]
