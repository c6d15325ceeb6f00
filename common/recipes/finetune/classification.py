"""A classifier's guesses for a set of pictures."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ...data.batches import Batch
from ...data.samples import Sample
from ...media.images import ImageSet
from ...ranks import on_main
from ...run import Run
from ...run.outputs import write_predictions
from ...vision.classifier import Card


def classify(run: Run, model: Any, card: Card, samples: Sequence[Sample]) -> dict[str, Tensor]:
    """For each readable sample: its `label`, the five `best` classes, and the `confidence` in the first."""

    def compute(batch: Batch) -> dict[str, Tensor]:
        logits, features = model(batch["pixels"])
        best = logits.float().softmax(dim=1).topk(min(5, len(card.labels)), dim=1)
        rows = {"best": best.indices, "confidence": best.values[:, 0]}
        return rows | {"embedding": features.float()} if run.cfg.predict else rows

    return run.collect(ImageSet(samples, card.view, card.labels), compute)


def predict_labels(run: Run, model: Any, samples: Sequence[Sample]) -> None:
    rows = classify(run, model, model.card, samples)
    files = [samples[i].file for i in rows["index"].tolist()]
    columns = {"label": [model.card.labels[i] for i in rows["best"][:, 0]], "confidence": rows["confidence"].tolist()}
    on_main(lambda: write_predictions(run.predictions_dir, files, rows["embedding"], **columns))
