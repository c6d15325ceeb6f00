"""Checkpoints: safetensors and JSON, checksummed, and complete or absent whenever the run is killed.

    checkpoints/step-N/manifest.json               format, step, the run's records, and each entry's files
                       ENTRY.safetensors           the state of one named object, such as the model
                       ENTRY.rankR.safetensors     what rank R alone holds, and its part of what is sharded

An entry is the union of its files. Tensors are stored whole and by plain names, so any hardware can resume what any
other has saved, and loading runs no code.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer

from common.errors import RunError, UsageError, first_line
from common.files import sync
from common.logs import say
from common.ranks import gather_objects, on_each, on_main, rank
from common.state import like, load_weights, plain_name, unsharded, unwrap, whole_copy

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

Ranking = Mapping[int, float]  # by step; higher is better


class Damaged(Exception):
    """A checkpoint's files are missing, or do not match their checksums."""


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


# Reading


def list_steps(folder: Path) -> dict[int, Path]:
    """The checkpoints in `folder`, newest first."""
    paths = [path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name) and path.is_dir()]
    return dict(sorted(((int(path.name[5:]), path) for path in paths), reverse=True))


def verify(path: Path, files: bool = True) -> Checkpoint:
    """Raises `Damaged` unless the manifest and, with `files`, every file that it lists match their checksums."""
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
                if files and file_digest(path / name) != digest:
                    raise Damaged(f"{name} does not match its checksum")
    except OSError as error:
        raise Damaged(f"{Path(error.filename or path).name}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(f"{MANIFEST} cannot be read") from None
    return Checkpoint(path, manifest)


def open_chosen(path: Path, remedy: str = "Choose another.") -> Checkpoint:
    """One that the user has named, so no other may take its place."""
    try:
        return verify(path)
    except Damaged as problem:
        raise UsageError(f"checkpoint {path} is damaged ({problem}). {remedy}") from None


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


def stored_settings(folder: Path, step: int | None = None) -> dict[str, Any]:
    """Those of the checkpoint of `step` if there is one, or else of the newest. Without any, there are none."""
    found = list_steps(folder)
    for number in sorted(found, key=lambda number: number != step):
        with suppress(Damaged):
            return verify(found[number], files=False).manifest["settings"]
    return {}


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def read_weights(path: Path, name: str = "model") -> dict[str, Tensor] | None:
    """One entry of a checkpoint, or of a run's latest. None if `path` is neither of those."""
    found = open_chosen(path) if (path / MANIFEST).is_file() else find_latest(path / "checkpoints")
    return found.read(name).tensors if found else None


# Writing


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


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Save as safetensors, readable by whoever can read the folder. A failure is an OSError."""
    try:
        save_file(dict(tensors), path, metadata={"format": "pt"})
    except SafetensorError as error:
        code = re.search(r"os error (\d+)", str(error))
        raise (OSError(int(code[1]), str(error)) if code else OSError(str(error))) from None
    path.chmod(path.parent.stat().st_mode & 0o666)


def tidy(folder: Path, step: int) -> None:
    """Clear up before going on from `step`: remove half-done work, and set damaged checkpoints aside."""
    for path in folder.glob(".step-*.partial"):
        shutil.rmtree(path)
    for later, path in list_steps(folder).items():
        if later > step:
            earlier = len(list(folder.glob(f"{path.name}.damaged*")))
            path.rename(folder / f"{path.name}.damaged{earlier or ''}")


# Choosing by score


def prune(folder: Path, keep: int, ranking: Ranking) -> None:
    """Keep the latest and the `keep` best others."""
    found = list_steps(folder)
    for step in _best_first(list(found)[1:], ranking)[keep:]:
        # Renamed first, so that a kill in mid-delete leaves nothing that looks like a checkpoint.
        shutil.rmtree(found[step].rename(folder / f".{found[step].name}.partial"))


def average(folder: Path, name: str, count: int, ranking: Ranking) -> tuple[list[int], dict[str, Tensor]]:
    """The `count` best sound checkpoints, and the mean of their entry `name`. What is no float comes from the best."""
    found = list_steps(folder)
    used: list[int] = []
    sums: dict[str, Tensor] = {}
    for step in _best_first(found.keys() & ranking.keys(), ranking):
        if len(used) == count:
            break
        try:
            tensors = verify(found[step]).read(name).tensors
        except Damaged as problem:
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


def _best_first(steps: Iterable[int], ranking: Ranking) -> list[int]:
    """Unscored ones rank last; ties go to the newer."""
    return sorted(steps, key=lambda step: (step in ranking, ranking.get(step, 0), step), reverse=True)


# Live objects to checkpoint entries, and back.
#
# Ranks may hold different tensors, such as experts, as long as one name means one tensor everywhere.


def own_share(objects: Mapping[str, Any]) -> dict[str, Entry]:
    """A CPU copy of what this rank has to save: all that no lower rank holds, and a fair part of what is sharded."""
    names = _parameter_names(objects)
    states = {key: _live_state(thing, names) for key, thing in objects.items()}
    held = gather_objects({key: set(state) for key, state in states.items()})
    loads = [0] * len(held)  # the elements of sharded tensors that each rank saves
    share: dict[str, Entry] = {}
    for key, state in states.items():
        taken = set().union(*(lower[key] for lower in held[: rank()]))
        tensors, values = {}, {}
        for name, value in state.items():
            mine = name not in taken
            if hasattr(value, "full_tensor"):
                owner = loads.index(min(loads))
                loads[owner] += value.numel()
                value, mine = unsharded(value), owner == rank()  # every rank has to take part, whoever saves it
            if mine and isinstance(value, Tensor):
                tensors[name] = whole_copy(value)
            elif mine:
                values[name] = deepcopy(value)
        if tensors or values or rank() == 0:
            share[key] = Entry(tensors, values)
    return share


def load_entry(objects: Mapping[str, Any], key: str, entry: Entry) -> None:
    """Into `objects[key]`, on all ranks. Each leaves out what only others hold."""
    thing, (tensors, values) = objects[key], entry
    if isinstance(thing, nn.Module):
        elsewhere = _elsewhere(set(map(plain_name, unwrap(thing).state_dict())))
        load_weights(thing, {name: x for name, x in tensors.items() if name not in elsewhere})
    elif isinstance(thing, Optimizer):
        names = _parameter_names(objects)
        elsewhere = _elsewhere(set(names.values()))
        stored = {name: x for name, x in (tensors | values).items() if name.rsplit("/", 1)[0] not in elsewhere}
        _load_optimizer(thing, stored, names)
    else:
        thing.load_state_dict(tensors | values)


def _live_state(thing: Any, names: Mapping[Tensor, str]) -> Mapping[str, Any]:
    if isinstance(thing, nn.Module):
        return {plain_name(name): tensor for name, tensor in unwrap(thing).state_dict().items()}
    if isinstance(thing, Optimizer):
        # Parameter groups are left out: the settings and the step decide them.
        known = [p for group in thing.param_groups for p in group["params"] if p in thing.state]
        return {f"{names[p]}/{slot}": value for p in known for slot, value in thing.state[p].items()}
    return thing.state_dict()


def _elsewhere(names: set[str]) -> set[str]:
    """The names that only other ranks hold."""
    return set().union(*gather_objects(names)) - names


def _load_optimizer(optimizer: Optimizer, stored: Mapping[str, Any], names: Mapping[Tensor, str]) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    position = {names[p]: i for i, p in enumerate(parameters)}
    state: dict[int, dict[str, Any]] = {}
    for key, value in stored.items():
        name, slot = key.rsplit("/", 1)
        parameter = parameters[position[name]]
        if isinstance(value, Tensor):
            per_element = slot != "step" and value.shape == parameter.shape
            value = like(parameter, value) if per_element else value.clone()
        state.setdefault(position[name], {})[slot] = value
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


def _parameter_names(objects: Mapping[str, Any]) -> dict[Tensor, str]:
    modules = {key: unwrap(thing) for key, thing in objects.items() if isinstance(thing, nn.Module)}
    return {p: f"{key}.{plain_name(name)}" for key, module in modules.items() for name, p in module.named_parameters()}
