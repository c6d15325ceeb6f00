"""What a run hands over besides weights: the model card and predictions."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from .files import replacing, write_csv, write_text
from .logs import format_table, say


def write_model_card(folder: Path, title: str, summary: str, scores: Mapping[str, float], snippet: str) -> None:
    header = "---\nlibrary_name: timm\ntags:\n- plainloop\n- transformers\n---"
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
