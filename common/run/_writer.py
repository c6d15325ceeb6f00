"""Writing and removing checkpoints, so that each is complete or absent whenever the run is killed."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .._checkpoints import FORMAT_VERSION, MANIFEST, Entry, file_digest, json_digest, list_steps, write_tensors
from .._processes import rank
from ..errors import RunError, first_line
from ..files import sync
from ..ranks import on_each, on_main


def write(folder: Path, step: int, entries: Mapping[str, Entry], records: Mapping[str, Any]) -> None:
    """Each rank writes its share of the entries. When all have, rank 0 makes them a checkpoint."""
    partial = folder / f".step-{step}.partial"
    try:
        shares = on_each(lambda: _write_share(partial, entries))
        on_main(lambda: _complete(partial, {"format": FORMAT_VERSION, "step": step, **records}, shares))
    except OSError as error:
        on_main(lambda: shutil.rmtree(partial, ignore_errors=True))
        raise RunError(
            f"could not save step {step} in {folder}: {first_line(error)}. Earlier checkpoints are intact. "
            "If the disk is full, free some space; then run the same command again."
        ) from None


def _write_share(partial: Path, entries: Mapping[str, Entry]) -> dict[str, Any]:
    share = {}
    for name, (tensors, values) in entries.items():
        partial.mkdir(parents=True, exist_ok=True)
        file = partial / (f"{name}.rank{rank()}.safetensors" if rank() else f"{name}.safetensors")
        write_tensors(file, tensors)
        sync(file)
        share[name] = {"files": {file.name: file_digest(file)}, "values": values}
    return share


def _complete(partial: Path, records: Mapping[str, Any], shares: Sequence[Mapping[str, Any]]) -> None:
    entries: dict[str, Any] = {}
    for share in shares:
        for name, part in share.items():
            entry = entries.setdefault(name, {"files": {}, "values": {}})
            entry["files"] |= part["files"]
            entry["values"] |= part["values"]
    manifest = {**records, "entries": entries}
    partial.mkdir(parents=True, exist_ok=True)
    (partial / MANIFEST).write_text(json.dumps(manifest | {"sha256": json_digest(manifest)}, indent=2))
    sync(partial / MANIFEST)
    sync(partial)
    partial.rename(partial.with_name(f"step-{records['step']}"))
    sync(partial.parent)


def tidy(folder: Path, step: int) -> None:
    """Clear up before going on from `step`: remove half-done work, and set damaged checkpoints aside."""
    for path in folder.glob(".step-*.partial"):
        shutil.rmtree(path)
    for later, path in list_steps(folder).items():
        if later > step:
            earlier = len(list(folder.glob(f"{path.name}.damaged*")))
            path.rename(folder / f"{path.name}.damaged{earlier or ''}")


def remove(path: Path) -> None:
    # Renamed first, so that a kill in mid-delete leaves nothing that looks like a checkpoint.
    shutil.rmtree(path.rename(path.with_name(f".{path.name}.partial")))
