"""Choosing samples, and facts about them. These take an `Index` or a list, and a choice is of the same kind."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ._index import Index
from ._ledger import entries
from ._reading import VERSION
from ._texts import as_column, as_texts, digest, joined, mapped, spelled
from .samples import Sample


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
