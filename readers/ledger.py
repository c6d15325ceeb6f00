"""A run's record of its samples. It names what has changed, and keeps held-out samples held out.

    .plainloop.samples/N.arrow     the samples of the checkpoints from step N on

Unlike an index it outlasts the data, so it is compressed and has only what `entries` gives. The schema is frozen.
"""

import csv
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.config import RunConfig
from common.data import SAMPLES_FOLDER, Difference
from common.errors import RunError, some
from common.files import replacing, write_csv
from readers.index import TEXT, as_texts, canonical, joined, spelled

_AT_ONCE = 1 << 18
COPIES_FILE, _COPY_COLUMNS = "copies.csv", ["file", "split", "copy_of"]


def entries(split: str, names: Any, sizes: Any, contents: Any, groups: Any = None) -> Any:
    """A table. `contents` is what else training takes from a sample, such as its label.

    `groups` says what is held out as a whole, where that is not the sample. A held-out sample stays in the ledger when
    it leaves the data, but is no longer `present`.
    """
    return pa.table(
        {
            "split": pa.repeat(pa.scalar(split.encode(), TEXT), len(names)),
            "name": canonical(names),
            "unit": pa.nulls(len(names), TEXT) if groups is None else canonical(groups),
            "size": pa.array(sizes, pa.int64()),
            "content": canonical(contents),
            "present": pa.repeat(True, len(names)),
        }
    )


class Ledger:
    """What `common.data.Ledger` describes, for splits whose samples `entries` lists.

    `copies` are those that do not count: each one's file, its split, and the file that it is a copy of.
    """

    def __init__(self, entries: Callable[[], Any], copies: Sequence[Sequence[str]] = ()) -> None:
        self.entries, self._copies = entries, copies

    def read(self, run: Path, step: int) -> Any | None:
        earlier = [path for first, path in _files(run).items() if first <= step]
        return _read(earlier[0]) if earlier else None

    def write(self, run: Path, step: int, resumed: bool, val_share: float, accepted: Difference | None) -> None:
        """The checkpoint keeps its own ledger, so that a kill before the next one loses nothing."""
        for first, path in _files(run).items():
            if first > step or not resumed:
                path.unlink()
        if accepted:
            _write(run, step + 1, val_share, pa.concat_tables([accepted.gone, self.entries()]))
        elif not _files(run):
            _write(run, step, val_share, self.entries())
        if self._copies:
            write_csv(run / COPIES_FILE, _COPY_COLUMNS, self._copies)
        elif listed_copies(run):
            (run / COPIES_FILE).unlink()

    def compare(self, before: Any, now: Any) -> Difference:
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


def listed_copies(run: Path) -> set[str]:
    """The absolute paths of the samples that the run has left out as copies."""
    with suppress(OSError, ValueError, csv.Error), (run / COPIES_FILE).open(encoding="utf-8", newline="") as file:
        rows = csv.reader(file)
        if next(rows, None) == _COPY_COLUMNS:
            return {os.path.abspath(row[0]) for row in rows if row}
    return set()


def _files(run: Path) -> dict[int, Path]:
    """By first step, newest first."""
    found = {int(path.stem): path for path in (run / SAMPLES_FOLDER).glob("*.arrow") if path.stem.isdecimal()}
    return dict(sorted(found.items(), reverse=True))


def _write(run: Path, first_step: int, share: float, table: Any) -> None:
    (run / SAMPLES_FOLDER).mkdir(exist_ok=True)
    schema, options = table.schema.with_metadata({"val_share": str(share)}), pa.ipc.IpcWriteOptions(compression="zstd")
    with (
        replacing(run / SAMPLES_FOLDER / f"{first_step}.arrow") as path,
        path.open("wb") as stream,
        pa.ipc.new_file(stream, schema, options=options) as file,
    ):
        file.write_table(table, _AT_ONCE)


def _read(path: Path, split: str | None = None) -> Any:
    try:
        with path.open("rb") as file:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
            kept = [batch.filter(pc.field("split") == split.encode()) if split else batch for batch in batches]
            return pa.Table.from_batches(kept, reader.schema)
    except (OSError, pa.ArrowInvalid):
        raise RunError(f"{path} is damaged. Restore it, or delete it and launch once on unchanged data.") from None


def held_before(cfg: RunConfig, split: str, units: Any) -> np.ndarray | None:
    """Which of `units` the run has ever held out as `split`. None, if most are gone: then this is other data."""
    if cfg.hold_out == "groups" and split == "val":  # `held_by_name` keeps that share
        return None
    if not (held := _ever_held(cfg, split)):
        return None
    units, before = canonical(units), pc.coalesce(held["unit"], held["name"])
    found = pc.is_in(units, before.combine_chunks())
    enough = 2 * len(units.filter(found).unique()) >= len(before.filter(held["present"]).unique())
    chosen = found.to_numpy(zero_copy_only=False)
    return chosen if enough and chosen.any() and not chosen.all() else None


def held_by_name(cfg: RunConfig, names: Any, groupings: Sequence[Any]) -> np.ndarray | None:
    """Like `held_before`, where more data may bring other groups: those of a held-out name, or in a held-out group."""
    if not (held := _ever_held(cfg, "val")):
        return None
    units, present = held["unit"].drop_null().combine_chunks(), held.filter(held["present"])
    found, remain = pc.is_in(canonical(names), held["name"]), pc.is_in(present["name"], canonical(names))
    for groups in map(canonical, groupings):
        found = pc.or_(found, pc.is_in(groups, units))
        remain = pc.or_(remain, pc.is_in(present["unit"], groups.drop_null()))
    chosen = found.to_numpy(zero_copy_only=False)
    enough = 2 * len(present.filter(remain)) >= len(present)
    return chosen if enough and chosen.any() and not chosen.all() else None


def _ever_held(cfg: RunConfig, split: str) -> Any | None:
    run = Path(cfg.output_dir)
    newest = next(iter(_files(run).values()), None)
    if not newest or not (any(run.glob("checkpoints/step-*")) or (run / "model").is_dir()):
        return None
    held = _read(newest, split)
    return held if held and held.schema.metadata[b"val_share"] == str(cfg.val_share).encode() else None


# For comparing two tables of entries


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
