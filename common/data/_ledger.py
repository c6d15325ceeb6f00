"""A run's record of its samples. It names what has changed, and keeps held-out samples held out.

    .plainloop.samples/N.jsonl.gz     the samples of the checkpoints from step N on

The first line holds --val_share. Each other line is an `Entry`, and those of training come last.
"""

import gzip
import json
import zlib
from collections.abc import Generator, Iterable
from contextlib import closing
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from ..config import RunConfig
from ..errors import RunError
from ..files import replacing

FOLDER = ".plainloop.samples"


class Entry(NamedTuple):
    split: str  # "train", "val" or "dev"
    name: str
    unit: str  # what is held out as a whole: the name, or the group
    size: int
    content: str  # what else training takes from it, such as its label
    present: bool = True  # a held-out sample stays in the ledger when it leaves the data


def ledgers(run: Path) -> dict[int, Path]:
    """By first step, newest first."""
    found = {path.name.removesuffix(".jsonl.gz"): path for path in (run / FOLDER).glob("*.jsonl.gz")}
    return dict(sorted(((int(step), path) for step, path in found.items() if step.isdecimal()), reverse=True))


def write_ledger(run: Path, first_step: int, share: float, entries: Iterable[Entry]) -> None:
    (run / FOLDER).mkdir(exist_ok=True)
    with replacing(run / FOLDER / f"{first_step}.jsonl.gz") as path, gzip.open(path, "wt", 1, "ascii") as file:
        file.write(f"{json.dumps(share)}\n")
        file.writelines(f"{json.dumps(entry)}\n" for entry in entries)


def read_ledger(path: Path, share: float | None = None) -> Generator[Entry, None, None]:
    """It is empty if it was written for another `share`."""
    try:
        with gzip.open(path, "rt", encoding="ascii") as file:
            if share in (json.loads(file.readline()), None):
                yield from (Entry(*json.loads(line)) for line in file)
    except (OSError, EOFError, ValueError, TypeError, zlib.error):
        raise RunError(f"{path} is damaged. Restore it, or delete it and launch once on unchanged data.") from None


def held_before(cfg: RunConfig, split: str, units: Iterable[str]) -> set[str]:
    """Those of `units` that the run has ever held out as `split`. None, if most are gone: then this is other data."""
    run = Path(cfg.output_dir)
    newest = next(iter(ledgers(run).values()), None)
    if not newest or not (any(run.glob("checkpoints/step-*")) or (run / "model").is_dir()):
        return set()
    with closing(read_ledger(newest, cfg.val_share)) as entries:
        held = [entry for entry in takewhile(lambda entry: entry.split != "train", entries) if entry.split == split]
    found = {entry.unit for entry in held}.intersection(units) if held else set()
    return found if 2 * len(found) >= len({entry.unit for entry in held if entry.present}) else set()
