"""How a run's samples differ from those in its ledger. Both are tables of `entries`."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._messages import some
from ..data._texts import as_texts, joined, spelled


class Difference(NamedTuple):
    named: str  # for a message, such as "added a.jpg; removed b.jpg"
    leaked: list[str]  # held out before, and now in training
    earlier: np.ndarray  # for each training sample, its earlier position among them, or -1
    gone: Any  # the entries that were held out once, and are now absent


def compare(before: Any, now: Any) -> Difference:
    old = before.filter(before["present"])
    places = _places(old, now)
    known = places >= 0
    added, kept = now.filter(~known), now.filter(known)
    removed = old.filter(~np.isin(np.arange(len(old)), places))
    moved = added["name"].filter(pc.is_in(added["name"], removed["name"])).unique().sort()
    kinds = {
        "added": _apart_from(added["name"], moved),
        "removed": _apart_from(removed["name"], moved),
        "changed": kept["name"].filter(pc.not_equal(_contents(kept), _contents(old).take(places[known]))),
        "in another split": moved,
    }
    named = "; ".join(f"{kind} {_some(names)}" for kind, names in kinds.items() if len(names))

    held, still_held = (table.filter(~_trains(table)) for table in (before, now))
    gone = held.filter(pc.invert(pc.is_in(_keys(held), _keys(still_held))))
    gone = gone.drop_columns("present").append_column("present", pa.repeat(False, len(gone)))
    new = added.filter(_trains(added))
    leaked = new["name"].filter(pc.or_(pc.is_in(new["name"], gone["name"]), pc.is_in(_signs(new), _signs(gone))))

    positions = np.append(np.cumsum(_trains(old)) - 1, -1)  # the last is for the place -1
    return Difference(
        named or "the same files in another order", as_texts(leaked), positions[places[_trains(now)]], gone
    )


def _places(old: Any, new: Any) -> np.ndarray:
    """Each new entry's row among the old ones, or -1. A file that is listed several times is matched in turn."""
    codes = pc.dictionary_encode(pa.concat_arrays([_keys(old), _keys(new)])).indices.to_numpy()
    old_codes, new_codes = codes[: len(old)], codes[len(old) :]
    old_order, new_order = (np.argsort(each, kind="stable") for each in (old_codes, new_codes))
    old_codes, new_codes = old_codes[old_order], new_codes[new_order]
    repeats = np.arange(len(new)) - np.searchsorted(new_codes, new_codes)
    at = np.searchsorted(old_codes, new_codes) + repeats
    found = at < np.searchsorted(old_codes, new_codes, "right")
    places = np.full(len(new), -1)
    places[new_order[found]] = old_order[at[found]]
    return places


def _trains(table: Any) -> np.ndarray:
    return pc.equal(table["split"], b"train").to_numpy()


def _keys(table: Any) -> Any:
    return joined(table["split"], table["name"]).combine_chunks()


def _contents(table: Any) -> Any:
    return joined(pc.coalesce(table["unit"], table["name"]), spelled(table["size"]), table["content"])


def _signs(table: Any) -> Any:
    """In another folder or row, a sample is known by the end of its name and its size."""
    return joined(pc.replace_substring_regex(table["name"], r"(?s)^.*(/|#[0-9]+:?)", ""), spelled(table["size"]))


def _apart_from(names: Any, others: Any) -> Any:
    return names.filter(pc.invert(pc.is_in(names, others)))


def _some(names: Any) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return some(as_texts(names[:3]), width=70) + more
