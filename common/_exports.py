"""An export on disk: config.json and safetensors files, with a format version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ._checkpoints import write_tensors
from .errors import UsageError, first_line
from .files import replacing, write_json

EXPORT_VERSION = 1
VERSION_KEY = "plainloop_format"  # in config.json. An export without it has version 1
WEIGHTS = "model.safetensors"


def write_export(folder: Path, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    """config.json and model.safetensors. Each is replaced whole; other files in the folder are left alone."""
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", {**config, VERSION_KEY: EXPORT_VERSION})
    write_part(folder / WEIGHTS, weights)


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


def export_folder(path: Path) -> Path:
    """`path` may be an export or a run."""
    return path / "model" if (path / "model").is_dir() else path
