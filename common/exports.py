"""An export on disk: config.json and safetensors files, with a format version."""

import json
import os
import secrets
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from common.checkpoint import MANIFEST, Checkpoint, find_latest, open_chosen, write_tensors
from common.errors import UsageError, first_line
from common.files import replacing, sync, write_json
from common.owned import read_results

EXPORT_VERSION = 1
VERSION_KEY = "plainloop_format"  # in config.json. An export without it has version 1
WEIGHTS = "model.safetensors"
PRODUCER = "plainloop"  # a converted model that names it in its first bytes is ours
_CONTENTS = ".plainloop.contents"  # the names that an export had when it was made


def read_export(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    return read_config(folder), read_part(folder / WEIGHTS)


def write_model(folder: Path, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    """Into a folder that is not in use yet, such as that of `begin_export`."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", {**config, VERSION_KEY: EXPORT_VERSION})
    write_part(folder / WEIGHTS, weights)


def write_part(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with replacing(path) as temporary:
        write_tensors(temporary, tensors)


def read_part(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise _unreadable(path, error) from None


def read_config(folder: Path) -> dict[str, Any]:
    check_version(folder)
    try:
        return json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise _unreadable(folder / "config.json", error) from None


def _unreadable(file: Path, error: Exception) -> UsageError:
    return UsageError(
        f"cannot read the export in {file.parent}: {file.name}: {first_line(error)}. "
        "Give the model folder of a finished run."
    )


def check_version(folder: Path) -> None:
    try:
        version = json.loads((folder / "config.json").read_bytes())[VERSION_KEY]
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return
    if version not in range(1, EXPORT_VERSION + 1):
        raise UsageError(
            f"{folder} has export format {version}, and this version reads up to {EXPORT_VERSION}. Upgrade plainloop."
        )


def export_folder(path: Path | str) -> Path:
    """`path` may be an export, or a run, which stands for its export. A config.json in a run is someone else's."""
    path = Path(path)
    is_export = os.path.exists(path / "config.json") and not read_results(path)
    return path / "model" if os.path.isdir(path / "model") and not is_export else path


def is_model_folder(name: str) -> bool:
    """A bare name such as `resnet18` means a folder only if that holds a model. `scratch` never does."""
    if os.path.basename(name) == name and name not in (".", ".."):
        return name != "scratch" and os.path.isfile(export_folder(name) / "config.json")
    return os.path.isdir(name)


def check_start(source: Path | str) -> None:
    """What can be said against --init_from without reading any weights."""
    if not Path(source).is_dir():
        raise UsageError(f"--init_from {source} is not a folder. Give a run or its model folder.")
    check_version(export_folder(source))


def find_start(source: Path | str) -> Checkpoint | Path:
    """What --init_from means in every script: a checkpoint, or the folder of an export.

    A finished run stands for its export, and an unfinished one for its last checkpoint.
    """
    check_start(source)
    path, folder = Path(source), export_folder(source)
    if (path / MANIFEST).is_file():
        return open_chosen(path)
    exported = (folder / "config.json").is_file()
    finished = exported and read_results(path).get("finished")
    if not finished and (latest := find_latest(path / "checkpoints")):
        return latest
    if not exported:
        raise UsageError(f"--init_from {source} holds neither an export nor a checkpoint. Check the path.")
    return folder


def starting_weights(source: Path | str) -> dict[str, Tensor]:
    """Those of `find_start`: a checkpoint's entry "model", or an export's model.safetensors."""
    start = find_start(source)
    return start.read("model").tensors if isinstance(start, Checkpoint) else read_part(start / WEIGHTS)


# Replacing an export as a whole. A new one is made in .model.partial, and the old one leaves as .model.old.


def begin_export(folder: Path) -> Path:
    """An empty folder for the export that is to replace that in `folder`."""
    finish_replacing(folder)
    partial = partial_export(folder)
    partial.mkdir()
    return partial


def partial_export(folder: Path) -> Path:
    folder = folder.resolve()  # it may be a link to another disk
    return folder.with_name(f".{folder.name}.partial")


def replace_export(folder: Path) -> None:
    """With what `begin_export` now holds. Files that others have put into `folder` stay."""
    folder, partial = folder.resolve(), partial_export(folder)
    names = sorted(os.listdir(partial))
    for path in partial.rglob("*"):
        sync(path)
    write_json(partial / _CONTENTS, names)
    sync(partial)
    if folder.exists():
        folder.rename(partial.with_suffix(".old"))
    partial.rename(folder)
    sync(folder.parent)
    finish_replacing(folder)


def finish_replacing(folder: Path) -> None:
    """Also after a kill at any point: then `folder` has the new export if that was in place, and else the old one."""
    folder, partial = folder.resolve(), partial_export(folder)
    old = partial.with_suffix(".old")
    shutil.rmtree(partial, ignore_errors=True)
    if not old.exists():
        return
    if not folder.exists():
        old.rename(folder)
        return
    for name in _added_by_others(old):
        if not os.path.lexists(folder / name):
            (old / name).rename(folder / name)
        elif (old / _CONTENTS).exists():  # without that list, a file of this name is the earlier export's
            (old / name).rename(folder / f"{name}.{secrets.token_hex(2)}.yours")
    shutil.rmtree(old.rename(partial))


def _added_by_others(folder: Path) -> list[str]:
    ours = {_CONTENTS, *(json.loads((folder / _CONTENTS).read_bytes()) if (folder / _CONTENTS).exists() else ())}
    for path in filter(is_our_conversion, folder.glob("*.onnx")):
        ours |= {path.name, f"{path.name}.data"}
    ours |= {path.name for pattern in (".*partial", ".onnx-*") for path in folder.glob(pattern)}  # of killed launches
    return sorted(set(os.listdir(folder)) - ours)


def add_conversion(folder: Path, files: Sequence[Path]) -> None:
    """Move `files` into an export. The last is the one that names the others, so an earlier one of it goes first."""
    if len(files) > 1:
        (folder / files[-1].name).unlink(missing_ok=True)
    for file in files:
        with replacing(folder / file.name) as temporary:
            shutil.move(file, temporary)


def is_our_conversion(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return PRODUCER.encode() in file.read(32)
    return False
