"""Embedding a set of pictures on all ranks, and scoring or saving the result."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from .._exports import read_part, write_part
from .._hub import explained
from ..data.samples import Sample
from ..files import write_json
from ..media.images import ImageSet
from ..ranks import gather_objects, on_main
from ..run import Run
from ._logistic import LinearProbe, fit_probe
from .export import centre_crop
from .probes import knn_predict

_PROBE, _PROBE_LABELS = "probe.safetensors", "probe_labels.json"

# From uint8 [images, 3, height, width] to [images, channels].
Embedder = Callable[[Tensor], Tensor]


@dataclass
class CentreCrops:
    """The evaluation view of a picture, at each size that a model wants."""

    sizes: Sequence[int]

    def __call__(self, image: Image.Image) -> dict[str, Any]:
        return {"pixels": {size: centre_crop(image, size) for size in set(self.sizes)}}


def embed(
    run: Run, embedder: Embedder, size: int, samples: Sequence[Sample], classes: Sequence[str] = ()
) -> dict[str, Tensor]:
    """`index`, `label` and `embedding` of each readable sample, on the CPU of every rank."""
    pictures = ImageSet(samples, CentreCrops([size]), classes)
    return run.collect(pictures, lambda batch: {"embedding": embedder(batch["pixels"][size]).float()})


def probe(
    run: Run,
    known: Mapping[str, Tensor],
    val: Mapping[str, Tensor],
    column: str = "embedding",
    linear: bool = False,
    classes: Sequence[str] = (),
) -> dict[str, float]:
    """`knn_top1` and, if asked, `linear_top1`, for rows such as those of `embed`.

    With `classes`, a training run keeps the linear probe beside its export, even if `val` has no label to score it.
    Call it on all ranks, which share the work.
    """
    bank, bank_labels = _labelled(run, known, column)
    queries, labels = _labelled(run, val, column)
    scores = dict.fromkeys(["knn_top1", "linear_top1"] if linear else ["knn_top1"], math.nan)
    if len(bank) and len(queries):
        mine = queries.tensor_split(run.accelerator.num_processes)[run.accelerator.process_index]
        hits = torch.cat(gather_objects(knn_predict(bank, bank_labels, mine).cpu())) == labels.cpu()
        scores["knn_top1"] = int(hits.sum()) / len(hits)
        if column == "embedding":
            run.note_evidence("knn_top1", hits, chance=int(labels.bincount().max()) / len(labels))
    if len(bank) and linear:
        fitted = fit_probe(bank, bank_labels, together=True)
        if classes and not run.cfg.eval_only:
            on_main(lambda: _save_probe(run.dir / "model", fitted, classes))
        if len(queries):
            scores["linear_top1"] = int((fitted.predict(queries) == labels).sum()) / len(labels)
    return scores


def predicted_labels(folder: Path, embeddings: Tensor) -> dict[str, list[Any]]:
    """The columns `label` and `confidence`, if the export in `folder` has a linear probe."""
    if not (folder / _PROBE).is_file():
        return {}
    layer = read_part(folder / _PROBE)
    with explained(f"cannot read {folder / _PROBE_LABELS}", "Delete the folder and run the training command again."):
        names = json.loads((folder / _PROBE_LABELS).read_bytes())
    confidence, best = (embeddings.double() @ layer["weight"].T + layer["bias"]).softmax(dim=1).max(dim=1)
    return {"label": [names[i] for i in best.tolist()], "confidence": confidence.float().tolist()}


def _labelled(run: Run, rows: Mapping[str, Tensor], column: str) -> tuple[Tensor, Tensor]:
    device, labelled = run.accelerator.device, rows["label"] >= 0
    return rows[column][labelled].to(device).float(), rows["label"][labelled].to(device)


def _save_probe(folder: Path, fitted: LinearProbe, classes: Sequence[str]) -> None:
    layer = fitted.as_layer()
    write_json(folder / _PROBE_LABELS, list(classes[: len(layer["bias"])]))
    write_part(folder / _PROBE, layer)
