"""A classifier's guesses for a set of pictures: collecting, scoring, calibrating and writing them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from common.errors import UsageError
from common.logs import say
from common.orders import Batch
from common.ranks import on_main, sync_buffers
from common.run import Run, outputs
from common.state import plain_name
from readers.images import ImageSet
from readers.samples import Sample
from readers.splits import spread
from recipes.evidence import identify
from recipes.vision import export, mistakes
from recipes.vision.evaluation import fit_sharpness
from recipes.vision.export import Card, Stored

_FEWEST, _MOST = 20, 5000  # validation pictures for a temperature


def read_export(folder: Path) -> tuple[Card, Stored]:
    card, stored = export.read(folder)
    if not card.labels:
        raise UsageError(f"cannot read the classifier in {folder}: it has no classes. Open it with its own script.")
    return card, stored


def collect(
    run: Run, card: Card, samples: Sequence[Sample], compute: Callable[[Batch], dict[str, Tensor]]
) -> dict[str, Tensor]:
    """For each readable sample: its `index`, its `label`, the five `best` classes, and the `confidence` in the first.

    `compute` gives the `probabilities`, the `embedding`, which only --predict keeps, and any further columns.
    A class that training lacks has the label -1, so it counts as an error.
    """

    def best_five(batch: Batch) -> dict[str, Tensor]:
        rows = compute(batch)
        best = rows.pop("probabilities").topk(min(5, len(card.labels)), dim=1)
        if not run.cfg.predict:
            del rows["embedding"]
        return rows | {"best": best.indices, "confidence": best.values[:, 0]}

    return run.collect(ImageSet(samples, card.view, card.labels), best_five)


def accuracies(run: Run, samples: Sequence[Sample], rows: Mapping[str, Tensor]) -> dict[str, float]:
    """`top1` and `top5`. For the verdict, chance is to guess the commonest class every time."""
    labels = rows["label"]
    hits = rows["best"] == labels[:, None]
    commonest = labels[labels >= 0].bincount(minlength=1).argmax()
    run.note_evidence("top1", hits[:, 0], chance=labels == commonest, **identify(samples, rows["index"]))
    return {"top1": hits[:, 0].double().mean().item(), "top5": hits.any(dim=1).double().mean().item()}


def mean_recall(rows: Mapping[str, Tensor]) -> float:
    """The mean of each class's own `top1`, in which a rare class counts as much as a common one."""
    labels = rows["label"]
    right = (rows["best"][:, 0] == labels).double()
    return torch.stack([right[labels == label].mean() for label in labels.unique()]).mean().item()


def show_mistakes(run: Run, card: Card, samples: Sequence[Sample], rows: Mapping[str, Tensor]) -> None:
    mistakes.show(run, card.labels, samples, rows["index"], rows["best"][:, 0], rows["confidence"])


def calibrate(
    run: Run, model: nn.Module, card: Card, val: Sequence[Sample], logits: Callable[[Batch], Tensor]
) -> float:
    """Temperature scaling (Guo et al., 2017): the factor on the `logits` of `model` that suits `val` best."""
    sync_buffers(model.eval())
    pictures = ImageSet(spread(val, _MOST), card.view, card.labels)
    rows = run.collect(pictures, lambda batch: {"logits": logits(batch).float()})
    known = rows["label"] >= 0
    if known.sum() < _FEWEST:
        say(f"note: the confidence is not calibrated, since that takes {_FEWEST} validation pictures")
        return 1.0
    sharpness = on_main(lambda: fit_sharpness(rows["logits"][known], rows["label"][known]))
    say(f"calibrated the confidence on {int(known.sum())} validation pictures: temperature {1 / sharpness:.2f}")
    return sharpness


def sharpened(
    weights: Mapping[str, Tensor], net: nn.Module, last_layers: Sequence[nn.Module], sharpness: float
) -> dict[str, Tensor]:
    """The `weights` of `net`, changed so that its logits are `sharpness` times as large."""
    last = tuple(plain_name(f"{name}.") for name, layer in net.named_modules() if layer in last_layers)
    return {name: sharpness * x if name.startswith(last) else x for name, x in weights.items()}


def write_predictions(run: Run, card: Card, samples: Sequence[Sample], rows: Mapping[str, Tensor]) -> None:
    files = [samples[i].file for i in rows["index"].tolist()]
    labels = [card.labels[i] for i in rows["best"][:, 0].tolist()]
    outputs.write_predictions(run, files, rows["embedding"], label=labels, confidence=rows["confidence"].tolist())
