"""How well the picture's features alone find videos of the same class. `model` is the script's `SeLaVi`."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.batches import Batch
from ...data.splits import Splits
from ...media.clips import ClipSet
from ...run import Run
from .clustering import recall


def descriptors(model: Any, batch: Batch) -> dict[str, Tensor]:
    picture = model(batch, logits=False)["map"].float()
    pooled = F.max_pool3d(picture, [min(2, side) for side in picture.shape[2:]])
    return {"descriptor": F.normalize(pooled.flatten(1))}


def retrieval(cfg: Any, run: Run, model: nn.Module, splits: Splits, val: ClipSet) -> dict[str, float]:
    """Gallery clips are augmented; a query's are spread evenly over its video."""
    if not (splits.labelled and cfg.retrieval_clips):
        return {}
    gallery = replace(val, samples=splits.probe_set(cfg.probe_samples), augment=cfg.augment)
    known = _mean_descriptors(run, model.eval(), gallery, cfg.retrieval_clips)
    return recall(*known, *_mean_descriptors(run, model, val, cfg.retrieval_clips))


def _mean_descriptors(run: Run, model: nn.Module, clips: ClipSet, count: int) -> tuple[Tensor, Tensor]:
    """Over `count` clips of each readable, labelled video; and those videos' classes."""
    totals, seen, classes = torch.zeros(()), torch.zeros(len(clips), 1), torch.full((len(clips),), -1)
    for j in range(count):
        rows = run.collect(replace(clips, place=j / count), partial(descriptors, model), purpose=["gallery", j])
        if j == 0:
            totals = torch.zeros(len(clips), rows["descriptor"].shape[1])
        totals[rows["index"]] += rows["descriptor"]
        seen[rows["index"]] += 1
        classes[rows["index"]] = rows["label"]
    return (totals / seen)[classes >= 0], classes[classes >= 0]
