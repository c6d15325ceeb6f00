"""Checkpoints on disk: safetensors and JSON, checksummed, complete or absent.

    checkpoints/step-N/manifest.json     format, step, the run's records, and each entry's files
    checkpoints/step-N/ENTRY.safetensors
    checkpoints/step-N/ENTRY.rankR.safetensors     what rank R alone holds, and its part of what is sharded

An entry is the union of the files that the manifest lists for it. `run/_writer.py` writes them.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from .errors import RunError, UsageError
from .logs import say

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class Damaged(Exception):
    pass


class Entry(NamedTuple):
    """The state of one named object, such as the model or the optimizer."""

    tensors: dict[str, Tensor]
    values: dict[str, Any]  # stored as JSON


class Checkpoint(NamedTuple):
    """One whose checksums have matched."""

    path: Path
    manifest: dict[str, Any]

    def read(self, name: str) -> Entry:
        if name not in self.manifest["entries"]:
            raise UsageError(f"{self.path} holds no state named {name!r}. Was it written by another script?")
        entry = self.manifest["entries"][name]
        tensors: dict[str, Tensor] = {}
        for file in entry["files"]:
            tensors |= load_file(self.path / file)
        return Entry(tensors, entry["values"])


def list_steps(folder: Path) -> dict[int, Path]:
    """The checkpoints in `folder`, newest first."""
    paths = [path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name) and path.is_dir()]
    return dict(sorted(((int(path.name[5:]), path) for path in paths), reverse=True))


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Save as safetensors, readable by whoever can read the folder. A failure is an OSError."""
    try:
        save_file(dict(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        raise (OSError(int(code[1]), str(error)) if code else OSError(str(error))) from None
    path.chmod(path.parent.stat().st_mode & 0o666)


def verify(path: Path) -> Checkpoint:
    """Raises `Damaged` unless the manifest and every file that it lists match their checksums."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] > FORMAT_VERSION:  # first, because a newer format may have other checksums
            raise UsageError(
                f"{path} has checkpoint format {manifest['format']}, and this version reads up to "
                f"{FORMAT_VERSION}. Upgrade plainloop."
            )
        if manifest.pop("sha256") != json_digest(manifest):
            raise Damaged(f"{MANIFEST} does not match its checksum")
        for entry in manifest["entries"].values():
            for name, digest in entry["files"].items():
                if file_digest(path / name) != digest:
                    raise Damaged(f"{name} does not match its checksum")
    except OSError as error:
        raise Damaged(f"{Path(error.filename or path).name}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(f"{MANIFEST} cannot be read") from None
    return Checkpoint(path, manifest)


def find_latest(folder: Path) -> Checkpoint | None:
    """The newest sound checkpoint, or None if there never was one. Changes nothing."""
    found = list_steps(folder)
    for path in found.values():
        try:
            return verify(path)
        except Damaged as problem:
            say(f"warning: checkpoint {path} is damaged ({problem}); trying the one before")
    if found:
        raise RunError(
            f"every checkpoint in {folder} is damaged. Restore one from a backup, or start again in a new --output_dir."
        )
    return None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
