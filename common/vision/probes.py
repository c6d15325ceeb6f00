"""How good frozen features are: a nearest-neighbour vote, a linear classifier, and signs of collapse."""

import torch
import torch.nn.functional as F
from torch import Tensor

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
    """Accuracy of L2-penalised logistic regression. A fifth of `train` chooses C; `val` has no say."""
    (train, train_labels), (val, val_labels) = _labelled(train, train_labels), _labelled(val, val_labels)
    if not len(train) or not len(val):
        return float("nan")
    # The bias is not penalised, so centring changes no prediction. It only makes the fit converge sooner.
    centre = train.float().mean(dim=0)
    train, val = train - centre, val - centre
    held = torch.randperm(len(train), generator=torch.Generator().manual_seed(0)).to(train.device) < len(train) // 5
    weights = train.new_zeros(train.shape[1] + 1, int(train_labels.max()) + 1)
    best_score, best_c, best_weights = -1.0, 1.0, weights
    for c in [10.0**power for power in range(-5, 7)] if held.any() else []:
        weights = _fit_logistic(train[~held], train_labels[~held], c, weights, iterations=100)  # from the last C's fit
        score = _accuracy(_logits(train[held], weights).argmax(dim=1), train_labels[held])
        if score > best_score:
            best_score, best_c, best_weights = score, c, weights
    weights = _fit_logistic(train, train_labels, best_c, best_weights, iterations=2000)
    return _accuracy(_logits(val, weights).argmax(dim=1), val_labels)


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


def _fit_logistic(x: Tensor, y: Tensor, c: float, start: Tensor, iterations: int) -> Tensor:
    """scikit-learn's objective, in PyTorch so that a thousand classes can be fitted on the GPU."""
    weights = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=iterations, history_size=10, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(_logits(x, weights), y) + weights[:-1].square().sum() / (2 * c * len(x))
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    return weights.detach()


def _logits(x: Tensor, weights: Tensor) -> Tensor:
    return x @ weights[:-1] + weights[-1]


def _labelled(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    labels = labels.to(features.device)
    return features[labels >= 0], labels[labels >= 0]


def _accuracy(predicted: Tensor, labels: Tensor) -> float:
    return int((predicted == labels).sum()) / len(labels)
