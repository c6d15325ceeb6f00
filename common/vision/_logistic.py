"""Logistic regression on frozen features, with a penalty that the training rows choose."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_PENALTIES = [10.0**power for power in range(-5, 7)]  # scikit-learn's C
_FEW, _FOLDS = 50, 5


class LinearProbe(NamedTuple):
    centre: Tensor
    weights: Tensor  # [features + 1, classes]: the last row is the bias
    sharpness: float  # multiplies the logits, so that their softmax is a fair confidence

    def predict(self, features: Tensor) -> Tensor:
        return logits(features - self.centre, self.weights).argmax(dim=1)

    def as_layer(self) -> dict[str, Tensor]:
        """For `nn.Linear`, in float64: folding the centre into the bias must not cost a narrow margin."""
        weights = self.sharpness * self.weights.cpu().double()
        return {"weight": weights[:-1].T.contiguous(), "bias": weights[-1] - self.centre.cpu().double() @ weights[:-1]}


def fit_probe(features: Tensor, labels: Tensor) -> LinearProbe:
    # The bias is not penalised, so centring changes no prediction. It only makes the fit converge sooner.
    centre = features.float().mean(dim=0)
    x = features - centre
    start = x.new_zeros(x.shape[1] + 1, int(labels.max()) + 1)
    if len(x) < _FEW:
        c, sharpness = _penalty_by_folds(x, labels, start), 1.0
    else:
        c, start, sharpness = _penalty_by_a_fifth(x, labels, start)
    return LinearProbe(centre, fit_logistic(x, labels, c, start, iterations=2000), sharpness)


def _penalty_by_a_fifth(x: Tensor, y: Tensor, weights: Tensor) -> tuple[float, Tensor, float]:
    """The most accurate one on a held-out fifth, its weights, and the sharpness that suits them there."""
    held = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).to(x.device) < len(x) // 5
    best_hits, best_c, best_weights = -1, 1.0, weights
    for c in _PENALTIES:
        weights = fit_logistic(x[~held], y[~held], c, weights, iterations=100)  # from the last one's fit
        hits = int((logits(x[held], weights).argmax(dim=1) == y[held]).sum())
        if hits > best_hits:
            best_hits, best_c, best_weights = hits, c, weights
    scores = logits(x[held], best_weights)
    sharpness = min((1.25**power for power in range(-20, 60)), key=lambda factor: _loss(factor * scores, y[held]))
    return best_c, best_weights, sharpness


def _penalty_by_folds(x: Tensor, y: Tensor, start: Tensor) -> float:
    """A fifth of a few rows says nothing, so every row is held out once. A class's only row cannot be."""
    fold = y.argsort(stable=True).argsort() % _FOLDS
    fold[y.bincount()[y] == 1] = -1
    if not (fold >= 0).any():
        return 1.0
    scores = x.new_zeros(len(_PENALTIES), len(x), start.shape[1])
    for number in fold[fold >= 0].unique():
        held, weights = fold == number, start
        for i, c in enumerate(_PENALTIES):
            weights = fit_logistic(x[~held], y[~held], c, weights, iterations=50)
            scores[i, held] = logits(x[held], weights)
    losses = [_loss(each[fold >= 0], y[fold >= 0]) for each in scores]
    return _PENALTIES[losses.index(min(losses))]


def _loss(scores: Tensor, y: Tensor) -> float:
    """Smoothed as in Platt scaling, so that a few right answers do not justify certainty."""
    return F.cross_entropy(scores, y, label_smoothing=2 / (len(y) + 2)).item()


def fit_logistic(x: Tensor, y: Tensor, c: float, start: Tensor, iterations: int) -> Tensor:
    """scikit-learn's objective, in PyTorch so that a thousand classes can be fitted on the GPU."""
    weights = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=iterations, history_size=10, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
    )

    def objective() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(logits(x, weights), y) + weights[:-1].square().sum() / (2 * c * len(x))
        loss.backward()
        return loss.detach()

    optimizer.step(objective)
    return weights.detach()


def logits(x: Tensor, weights: Tensor) -> Tensor:
    return x @ weights[:-1] + weights[-1]
