"""An export on disk: config.json and safetensors files, with a format version."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from common.checkpoint import MANIFEST, Checkpoint, find_latest, open_chosen, write_tensors
from common.errors import UsageError, first_line
from common.files import replacing

EXPORT_VERSION = 1
VERSION_KEY = "plainloop_format"  # in config.json. An export without it has version 1
WEIGHTS = "model.safetensors"


def read_export(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    return read_config(folder), read_part(folder / WEIGHTS)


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


def read_results(run: Path) -> dict[str, Any]:
    """A run's results.json, or nothing if it is missing, damaged or not ours."""
    try:
        results = json.loads((run / "results.json").read_bytes())
        return results if "plainloop" in results["versions"] else {}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}
