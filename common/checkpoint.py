"""Checkpoints on disk: safetensors and JSON, checksummed, complete or absent.

    checkpoints/step-N/manifest.json     format, step, the run's records, and each entry's files
    checkpoints/step-N/ENTRY.safetensors
    checkpoints/step-N/ENTRY.rankR.safetensors     what rank R holds and no lower rank does, if anything

An entry is the union of the files that the manifest lists for it.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from .errors import RunError, UsageError, first_line
from .files import sync
from .logs import say
from .ranks import _rank, on_each, on_main
from .state import _Entry

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"


class _Damaged(Exception):
    pass


def _steps(folder: Path) -> dict[int, Path]:
    """The checkpoints in `folder`, newest first."""
    paths = [path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name) and path.is_dir()]
    return dict(sorted(((int(path.name[5:]), path) for path in paths), reverse=True))


def _save(folder: Path, step: int, entries: Mapping[str, _Entry], records: Mapping[str, Any]) -> None:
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


def _write_share(partial: Path, entries: Mapping[str, _Entry]) -> dict[str, Any]:
    share = {}
    for name, (tensors, values) in entries.items():
        partial.mkdir(parents=True, exist_ok=True)
        file = partial / (f"{name}.rank{_rank()}.safetensors" if _rank() else f"{name}.safetensors")
        write_tensors(file, tensors)
        sync(file)
        share[name] = {"files": {file.name: _file_digest(file)}, "values": values}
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
    (partial / _MANIFEST).write_text(json.dumps(manifest | {"sha256": _json_digest(manifest)}, indent=2))
    sync(partial / _MANIFEST)
    sync(partial)
    partial.rename(partial.with_name(f"step-{records['step']}"))
    sync(partial.parent)


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Save as safetensors, readable by whoever can read the folder. A failure is an OSError."""
    try:
        save_file(dict(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        raise (OSError(int(code[1]), str(error)) if code else OSError(str(error))) from None
    path.chmod(path.parent.stat().st_mode & 0o666)


def _verify(path: Path) -> dict[str, Any]:
    """The manifest, once it and every file that it lists have matched their checksums."""
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if manifest["format"] > FORMAT_VERSION:  # first, because a newer format may have other checksums
            raise UsageError(
                f"{path} has checkpoint format {manifest['format']}, and this version reads up to "
                f"{FORMAT_VERSION}. Upgrade plainloop."
            )
        if manifest.pop("sha256") != _json_digest(manifest):
            raise _Damaged(f"{_MANIFEST} does not match its checksum")
        for entry in manifest["entries"].values():
            for name, digest in entry["files"].items():
                if _file_digest(path / name) != digest:
                    raise _Damaged(f"{name} does not match its checksum")
    except OSError as error:
        raise _Damaged(f"{Path(error.filename or path).name}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise _Damaged(f"{_MANIFEST} cannot be read") from None
    return manifest


def _latest(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """The newest sound checkpoint and its manifest, or None if there never was one. Changes nothing."""
    found = _steps(folder)
    for path in found.values():
        try:
            return path, _verify(path)
        except _Damaged as problem:
            say(f"warning: checkpoint {path} is damaged ({problem}); trying the one before")
    if found:
        raise RunError(
            f"every checkpoint in {folder} is damaged. Restore one from a backup, or start again in a new --output_dir."
        )
    return None


def _read(path: Path, manifest: Mapping[str, Any], name: str) -> _Entry:
    if name not in manifest["entries"]:
        raise UsageError(f"{path} holds no state named {name!r}. Was it written by another script?")
    entry = manifest["entries"][name]
    return {key: value for file in entry["files"] for key, value in load_file(path / file).items()}, entry["values"]


def read_weights(path: Path, name: str = "model") -> dict[str, Tensor] | None:
    """One entry of a checkpoint, or of a run's latest. None if `path` is neither of those."""
    try:
        found = (path, _verify(path)) if (path / _MANIFEST).is_file() else _latest(path / "checkpoints")
    except _Damaged as problem:
        raise UsageError(f"checkpoint {path} is damaged ({problem}). Choose another.") from None
    return _read(*found, name)[0] if found else None


def _average(folder: Path, name: str, count: int, scores: Mapping[int, float]) -> tuple[list[int], dict[str, Tensor]]:
    """The `count` best sound checkpoints, and the mean of their entry `name`. What is no float comes from the best."""
    found, used, sums = _steps(folder), list[int](), dict[str, Tensor]()
    for step in _best_first(found.keys() & scores.keys(), scores):
        if len(used) == count:
            break
        try:
            tensors = _read(found[step], _verify(found[step]), name)[0]
        except _Damaged as problem:
            say(f"warning: checkpoint {found[step]} is damaged ({problem}); leaving it out of the average")
            continue
        for key, x in tensors.items():
            if not used:
                sums[key] = x.double() if x.is_floating_point() else x  # so that the mean of equal values is exact
            elif x.is_floating_point():
                sums[key] = sums[key] + x
        used.append(step)
        kinds = {key: x.dtype for key, x in tensors.items()}
    return used, {key: (x / len(used)).to(kinds[key]) if x.is_floating_point() else x for key, x in sums.items()}


def _tidy(folder: Path, step: int) -> None:
    """Clear up before going on from `step`: remove half-done work, and set damaged checkpoints aside."""
    for path in folder.glob(".step-*.partial"):
        shutil.rmtree(path)
    for later, path in _steps(folder).items():
        if later > step:
            earlier = len(list(folder.glob(f"{path.name}.damaged*")))
            path.rename(folder / f"{path.name}.damaged{earlier or ''}")


def _prune(folder: Path, keep: int, scores: Mapping[int, float]) -> None:
    """Keep the latest and the `keep` best others."""
    found = _steps(folder)
    for step in _best_first(list(found)[1:], scores)[keep:]:
        # Renamed first, so that a kill in mid-delete leaves nothing that looks like a checkpoint.
        shutil.rmtree(found[step].rename(folder / f".step-{step}.partial"))


def _best_first(steps: Iterable[int], scores: Mapping[int, float]) -> list[int]:
    """Unscored ones rank last; ties go to the newer."""
    return sorted(steps, key=lambda step: (step in scores, scores.get(step, 0), step), reverse=True)


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
