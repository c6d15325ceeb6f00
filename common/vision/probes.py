"""How good frozen features are: a nearest-neighbour vote, a linear classifier, and signs of collapse."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._logistic import fit_probe

_CHUNK = 1 << 25  # similarities held at once


def knn_predict(bank: Tensor, labels: Tensor, queries: Tensor, k: int = 20, temperature: float = 0.07) -> Tensor:
    """Each of the k most similar bank rows adds exp(cosine / temperature) to its class."""
    bank, classes, predictions = F.normalize(bank.float(), dim=1), int(labels.max()) + 1, []
    for chunk in queries.split(max(1, _CHUNK // len(bank))):
        similarity, nearest = (F.normalize(chunk.float(), dim=1) @ bank.T).topk(min(k, len(bank)), dim=1)
        weights = ((similarity - similarity[:, :1]) / temperature).exp()  # shifted: same winner, no overflow
        votes = weights.new_zeros(len(chunk), classes).scatter_add_(1, labels[nearest], weights)
        predictions.append(votes.argmax(dim=1))
    return torch.cat(predictions)


def knn_top1(train: Tensor, train_labels: Tensor, val: Tensor, val_labels: Tensor) -> float:
    """Accuracy of `knn_predict`. Here and below, rows labelled -1 are left out."""
    (train, train_labels), (val, val_labels) = _labelled(train, train_labels), _labelled(val, val_labels)
    if not len(train) or not len(val):
        return float("nan")
    return _accuracy(knn_predict(train, train_labels, val), val_labels)


def linear_top1(train: Tensor, train_labels: Tensor, val: Tensor, val_labels: Tensor) -> float:
    """Accuracy of L2-penalised logistic regression. `train` alone chooses the penalty; `val` has no say."""
    (train, train_labels), (val, val_labels) = _labelled(train, train_labels), _labelled(val, val_labels)
    if not len(train) or not len(val):
        return float("nan")
    return _accuracy(fit_probe(train, train_labels).predict(val), val_labels)


def collapse_measures(features: Tensor) -> dict[str, float]:
    """Two signs of life that need no labels.

    `spread` is the root-mean-square distance of the unit-length features from their mean: 0 if all
    are alike, near 1 if they cover the sphere. `effective_rank` counts the directions that they use.
    """
    if not features.isfinite().all():
        return {"spread": float("nan"), "effective_rank": float("nan")}
    x = F.normalize(features[:: max(1, len(features) // 5000)].double(), dim=1)
    singular = torch.linalg.svdvals(x - x.mean(dim=0))
    rank = torch.special.entr(singular / singular.sum()).sum().exp().item() if singular[0] > 1e-9 else 0.0
    return {"spread": (singular.square().sum() / len(x)).sqrt().item(), "effective_rank": rank}


def _labelled(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    labels = labels.to(features.device)
    return features[labels >= 0], labels[labels >= 0]


def _accuracy(predicted: Tensor, labels: Tensor) -> float:
    return int((predicted == labels).sum()) / len(labels)
