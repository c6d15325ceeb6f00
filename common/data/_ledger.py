"""A run's record of its samples. It names what has changed, and keeps held-out samples held out.

    .plainloop.samples/N.arrow     the samples of the checkpoints from step N on

Unlike an index it outlasts the data, so it is compressed and has only what `entries` gives.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..config import RunConfig
from ..errors import RunError
from ..files import replacing
from ._texts import TEXT, canonical

FOLDER = ".plainloop.samples"
_AT_ONCE = 1 << 18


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


def ledgers(run: Path) -> dict[int, Path]:
    """By first step, newest first."""
    found = {int(path.stem): path for path in (run / FOLDER).glob("*.arrow") if path.stem.isdecimal()}
    return dict(sorted(found.items(), reverse=True))


def write_ledger(run: Path, first_step: int, share: float, table: Any) -> None:
    (run / FOLDER).mkdir(exist_ok=True)
    schema, options = table.schema.with_metadata({"val_share": str(share)}), pa.ipc.IpcWriteOptions(compression="zstd")
    with (
        replacing(run / FOLDER / f"{first_step}.arrow") as path,
        path.open("wb") as stream,
        pa.ipc.new_file(stream, schema, options=options) as file,
    ):
        file.write_table(table, _AT_ONCE)


def read_ledger(path: Path, split: str | None = None) -> Any:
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
    run = Path(cfg.output_dir)
    newest = next(iter(ledgers(run).values()), None)
    if not newest or not (any(run.glob("checkpoints/step-*")) or (run / "model").is_dir()):
        return None
    held = read_ledger(newest, split)
    if not held or held.schema.metadata[b"val_share"] != str(cfg.val_share).encode():
        return None
    units, before = canonical(units), pc.coalesce(held["unit"], held["name"])
    found = pc.is_in(units, before.combine_chunks())
    enough = 2 * len(units.filter(found).unique()) >= len(before.filter(held["present"]).unique())
    chosen = found.to_numpy(zero_copy_only=False)
    return chosen if enough and chosen.any() and not chosen.all() else None
