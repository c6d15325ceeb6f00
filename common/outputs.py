"""What a run hands over: the export, its model card, and predictions."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from .checkpoint import write_tensors
from .config import to_dict
from .errors import UsageError, first_line
from .files import _could_be_hub_id, replacing, write_csv, write_json, write_text
from .logs import format_table, say

if TYPE_CHECKING:
    from .run import Run

EXPORT_VERSION = 1
_VERSION_KEY = "plainloop_format"  # in config.json. An export without it has version 1


def write_export(folder: Path, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    """config.json and model.safetensors. Each is replaced whole; other files in the folder are left alone."""
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", {**config, _VERSION_KEY: EXPORT_VERSION})
    with replacing(folder / "model.safetensors") as temporary:
        write_tensors(temporary, weights)


def read_export(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    _check_version(folder)
    try:
        return json.loads((folder / "config.json").read_bytes()), load_file(folder / "model.safetensors")
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(
            f"cannot read the export in {folder}: {first_line(error)}. Give the model folder of a finished run."
        ) from None


def _check_version(folder: Path) -> None:
    try:
        version = json.loads((folder / "config.json").read_bytes())[_VERSION_KEY]
    except (OSError, ValueError, KeyError, TypeError):
        return
    if version not in range(1, EXPORT_VERSION + 1):
        raise UsageError(
            f"{folder} has export format {version}, and this version reads up to {EXPORT_VERSION}. Upgrade plainloop."
        )


def export_folder(path: Path) -> Path:
    """`path` may be an export or a run."""
    return path / "model" if (path / "model").is_dir() else path


def write_model_card(
    folder: Path,
    title: str,
    summary: str,
    scores: Mapping[str, float],
    snippet: str,
    library: str = "timm",
    *,
    run: "Run | None" = None,
    sources: Sequence[str | None] = (),
) -> None:
    """`library` is the one that loads the folder. `run` adds its data and settings, `sources` the pretrained models.

    The card may be published, so local paths appear by their last part only.
    """
    models = [name for name in (*sources, run and run.cfg.init_from) if name]
    header: dict[str, Any] = {"library_name": library, "tags": ["plainloop", *["transformers"] * (library == "timm")]}
    if on_the_hub := [name for name in models if _could_be_hub_id(name) and not os.path.exists(name)]:
        header["base_model"] = on_the_hub
    table = format_table({**({"step 0": run._scores["initial"]} if run else {}), "validation": scores})
    sections = {
        "Use": f"`folder` is a local copy of this model.\n\n```python\n{snippet}```",
        "Scores": f"```\n{table}\n```",
        "Source models": "\n".join(f"- `{_shareable(name)}`" for name in models)
        or "None: it was trained from scratch.",
    }
    if run:
        settings = {name: _shareable(value) for name, value in to_dict(run.cfg).items() if name != "output_dir"}
        sections["Data"] = _data_sources(run)
        sections["Settings"] = f"{run.total_steps} updates.\n\n```yaml\n{yaml.safe_dump(settings, sort_keys=False)}```"
    body = "".join(f"\n## {name}\n\n{text}\n" for name, text in sections.items())
    write_text(folder / "README.md", f"---\n{yaml.safe_dump(header)}---\n# {title}\n\n{summary}\n{body}")


def _data_sources(run: "Run") -> str:
    lines, data = [], run.cfg.data
    for split, source in [("training", data), ("validation", run.cfg.val_data or data)]:
        facts = run._facts.get(f"the {split} data", {})
        counts = "".join(f", {facts[name]} {name}" for name in ("files", "classes") if facts.get(name))
        lines.append(f"- {split.title()}: {f'`{_shareable(source)}`' if source else 'the built-in demo data'}{counts}")
    return "\n".join(lines)


def _shareable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_shareable, value))
    return Path(value).name if isinstance(value, str) and os.path.isabs(value) else value


def write_predictions(folder: Path, files: Sequence[str], embeddings: Tensor, **columns: Sequence[object]) -> None:
    """predictions.csv and embeddings.npy, row for row."""
    with replacing(folder / "embeddings.npy") as temporary:
        with temporary.open("wb") as file:
            np.save(file, embeddings.numpy())
        write_csv(folder / "predictions.csv", ["file", *columns], zip(files, *columns.values(), strict=True))
    say(f"wrote {len(files)} rows to {folder / 'predictions.csv'} and {folder / 'embeddings.npy'}")
