"""What a run hands over: the export, its model card, and predictions."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from .checkpoint import write_tensors
from .errors import UsageError, first_line
from .files import replacing, write_csv, write_json, write_text
from .logs import format_table, say


def write_export(folder: Path, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    """config.json and model.safetensors. Each is replaced whole; other files in the folder are left alone."""
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", config)
    with replacing(folder / "model.safetensors") as temporary:
        write_tensors(temporary, weights)


def read_export(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        return json.loads((folder / "config.json").read_bytes()), load_file(folder / "model.safetensors")
    except (OSError, ValueError, SafetensorError) as error:
        raise UsageError(
            f"cannot read the export in {folder}: {first_line(error)}. Give the model folder of a finished run."
        ) from None


def export_folder(path: Path) -> Path:
    """`path` may be an export or a run."""
    return path / "model" if (path / "model").is_dir() else path


def write_model_card(
    folder: Path, title: str, summary: str, scores: Mapping[str, float], snippet: str, library: str = "timm"
) -> None:
    """`library` is the one that loads the folder."""
    tags = ["plainloop", "transformers"] if library == "timm" else ["plainloop"]
    header = "\n".join(["---", f"library_name: {library}", "tags:", *(f"- {tag}" for tag in tags), "---"])
    table = format_table({"validation": scores})
    write_text(
        folder / "README.md", f"{header}\n# {title}\n\n{summary}\n\n```\n{table}\n```\n\n```python\n{snippet}```\n"
    )


def write_predictions(folder: Path, files: Sequence[str], embeddings: Tensor, **columns: Sequence[object]) -> None:
    """predictions.csv and embeddings.npy, row for row."""
    with replacing(folder / "embeddings.npy") as temporary:
        with temporary.open("wb") as file:
            np.save(file, embeddings.numpy())
        write_csv(folder / "predictions.csv", ["file", *columns], zip(files, *columns.values(), strict=True))
    say(f"wrote {len(files)} rows to {folder / 'predictions.csv'} and {folder / 'embeddings.npy'}")
