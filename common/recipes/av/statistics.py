"""The log-mel statistics that a model was trained with, which have to stay with its weights."""

from dataclasses import fields
from pathlib import Path
from typing import TypeVar

from ..._exports import export_folder, read_config
from ..._settings_file import read_settings
from ...config import RunConfig

_Config = TypeVar("_Config", bound=RunConfig)
_NAMES = ("audio_mean", "audio_std")


def with_stored_statistics(cfg: _Config) -> _Config:
    """Unless flags give others: those that the run began with or, for a new one, those of --init_from."""
    if any(getattr(cfg, name) != getattr(type(cfg)(), name) for name in _NAMES):
        return cfg
    begun = any(Path(cfg.output_dir).glob("checkpoints/step-*"))
    source = cfg.output_dir if begun else cfg.init_from
    stored = _stored(Path(source), {field.name for field in fields(cfg)}) if source else {}
    for name in stored.keys() & set(_NAMES):
        setattr(cfg, name, float(stored[name]))
    return cfg


def _stored(path: Path, names: set[str]) -> dict[str, str]:
    """From a run, one of its checkpoints, or an export."""
    run = path.parent.parent if path.parent.name == "checkpoints" else path
    if (run / "config.yaml").is_file():
        return {name: str(value) for name, value in read_settings(run / "config.yaml", names).items()}
    folder = export_folder(path)
    return read_config(folder).get("preprocessing", {}) if (folder / "config.json").is_file() else {}
