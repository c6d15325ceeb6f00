"""Logistic regression on frozen features, with a penalty that the training rows choose."""

import math
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._processes import rank, several
from ..logs import say
from ..ranks import largest, sum_over_ranks

_PENALTIES = [10.0**power for power in range(-5, 7)]  # scikit-learn's C
_FEW, _FOLDS = 50, 5
_TRIAL, _FINAL = 100, 2000  # iterations for each penalty, and for the chosen one
_CHUNK = 1 << 25  # logits held at once
# In rows x features x classes: the most for all iterations together, and the least in one that ranks share.
_BUDGET, _WORTH_SHARING = 10**14, 10**9


class LinearProbe(NamedTuple):
    centre: Tensor
    weights: Tensor  # [features + 1, classes]: the last row is the bias
    sharpness: float  # multiplies the logits, so that their softmax is a fair confidence

    def predict(self, features: Tensor) -> Tensor:
        return _best(features - self.centre, self.weights)

    def as_layer(self) -> dict[str, Tensor]:
        """For `nn.Linear`, in float64: folding the centre into the bias must not cost a narrow margin."""
        weights = self.sharpness * self.weights.cpu().double()
        return {"weight": weights[:-1].T.contiguous(), "bias": weights[-1] - self.centre.cpu().double() @ weights[:-1]}


def fit_probe(features: Tensor, labels: Tensor, together: bool = False) -> LinearProbe:
    """`together` says that all ranks call it with the same rows. They then share a large fit."""
    # The bias is not penalised, so centring changes no prediction. It only makes the fit converge sooner.
    centre = features.float().mean(dim=0)
    x = features - centre
    start = x.new_zeros(x.shape[1] + 1, int(labels.max()) + 1)
    work = len(x) * start.numel()
    effort = min(1.0, _BUDGET / (work * (len(_PENALTIES) * _TRIAL + _FINAL)))
    trial, final = (max(3, round(effort * iterations)) for iterations in (_TRIAL, _FINAL))
    shared = together and several() and work >= _WORTH_SHARING
    if effort < 1:
        say(f"note: this linear probe is large, so it gets only {final} iterations. Lower --probe_samples for more")
    if len(x) < _FEW:
        c, sharpness = _penalty_by_folds(x, labels, start), 1.0
    else:
        c, start, sharpness = _penalty_by_a_fifth(x, labels, start, trial, shared)
    return LinearProbe(centre, fit_logistic(x, labels, c, start, final, shared), sharpness)


def _penalty_by_a_fifth(
    x: Tensor, y: Tensor, weights: Tensor, iterations: int, shared: bool
) -> tuple[float, Tensor, float]:
    """The most accurate one on a held-out fifth, its weights, and the sharpness that suits them there."""
    held = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).to(x.device) < len(x) // 5
    best_hits, best_c, best_weights = -1, 1.0, weights
    for c in _PENALTIES:
        weights = fit_logistic(x[~held], y[~held], c, weights, iterations, shared)  # from the last one's fit
        hits = int((_best(x[held], weights) == y[held]).sum())
        if hits > best_hits:
            best_hits, best_c, best_weights = hits, c, weights
    held = held.nonzero()[:, 0]
    held = held[:: math.ceil(len(held) / _rows_at_once(weights))]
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


def fit_logistic(x: Tensor, y: Tensor, c: float, start: Tensor, iterations: int, shared: bool = False) -> Tensor:
    """scikit-learn's objective, in PyTorch so that a thousand classes can be fitted on the GPU.

    If it is `shared`, each rank takes some of the rows. Rank 0 alone steers, so that rounding cannot part them.
    """
    weights, count = start.clone().requires_grad_(), len(x)
    if shared:
        x, y = x[rank() :: dist.get_world_size()], y[rank() :: dist.get_world_size()]

    def announce(more: bool) -> bool:
        dist.broadcast(weights.detach(), src=0)
        return bool(largest(more)[0])

    @torch.enable_grad()
    def objective() -> Tensor:
        weights.grad, total = None, weights.new_zeros(())
        for number, (rows, labels) in enumerate(zip(*(z.split(_rows_at_once(start)) for z in (x, y)), strict=True)):
            loss = F.cross_entropy(logits(rows, weights), labels) * (len(rows) / count)
            if number == 0 and not (shared and rank()):
                loss = loss + weights[:-1].square().sum() / (2 * c * count)
            loss.backward()
            total += loss.detach()
        if shared and weights.grad is not None:
            weights.grad, total = sum_over_ranks(weights.grad), sum_over_ranks(total)
        return total

    def steered() -> Tensor:
        announce(True)
        return objective()

    if shared and rank():
        while announce(False):
            objective()
        return weights.detach()
    optimizer = torch.optim.LBFGS(
        [weights], max_iter=iterations, history_size=10, tolerance_grad=1e-5, line_search_fn="strong_wolfe"
    )
    optimizer.step(steered if shared else objective)
    if shared:
        announce(False)
    return weights.detach()


def _rows_at_once(weights: Tensor) -> int:
    return max(1, _CHUNK // weights.shape[1])


def _best(x: Tensor, weights: Tensor) -> Tensor:
    return torch.cat([logits(rows, weights).argmax(dim=1) for rows in x.split(_rows_at_once(weights))])


def logits(x: Tensor, weights: Tensor) -> Tensor:
    return x @ weights[:-1] + weights[-1]
