"""--rewind: going back to a kept checkpoint, once. Rank 0 does all of it."""

import json
import shutil
from itertools import count
from pathlib import Path
from typing import Any

from .._checkpoints import Checkpoint, Damaged, list_steps, verify
from ..config import RunConfig, differences, to_dict
from ..errors import UsageError
from ..files import sync, write_json
from ..logs import say

_MARK = ".plainloop.rewind.json"  # the latest rewind: the change that it made, and the settings that it was given


def last_rewind(run: Path) -> dict[str, Any]:
    return json.loads((run / _MARK).read_bytes()) if (run / _MARK).is_file() else {}


def forget_rewind(run: Path) -> None:
    (run / _MARK).unlink(missing_ok=True)


def rewind_target(cfg: RunConfig) -> Checkpoint | None:
    """None if there is nothing to rewind. A scheduler repeats a command, and that must not undo the progress since."""
    if cfg.rewind is None:
        return None
    run = Path(cfg.output_dir)
    last = last_rewind(run)
    if last and last["change"]["step"] == cfg.rewind and not differences(cfg, last["settings"]):
        say(f"note: the run was already rewound to step {cfg.rewind}. To do that again, delete {run / _MARK}")
        return None
    kept = list_steps(run / "checkpoints")
    if cfg.rewind not in kept:
        choice = f"Choose one of {', '.join(map(str, sorted(kept)))}." if kept else "Drop --rewind."
        raise UsageError(f"{run} has no checkpoint of step {cfg.rewind}. {choice}")
    try:
        return verify(kept[cfg.rewind])
    except Damaged as problem:
        raise UsageError(f"checkpoint {kept[cfg.rewind]} is damaged ({problem}). Choose another --rewind.") from None


def rewind(cfg: RunConfig, run: Path, step: int) -> None:
    """The mark comes last, so that the same command completes a rewind that was killed."""
    folder = run / "checkpoints"
    later = {number: path for number, path in list_steps(folder).items() if number > step}
    text = "rewound"
    if later:
        aside = next(path for path in (folder / f"rewound-{number}" for number in count(1)) if not path.exists())
        aside.mkdir()
        if (run / "metrics.jsonl").is_file():
            shutil.copy(run / "metrics.jsonl", aside)
        for path in later.values():
            path.rename(aside / path.name)
        sync(folder)
        text = f"rewound from step {max(later)}, whose checkpoints are in checkpoints/{aside.name}"
    write_json(run / _MARK, {"change": {"step": step, "kind": "rewind", "text": text}, "settings": to_dict(cfg)})
