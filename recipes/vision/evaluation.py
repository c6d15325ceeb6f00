"""How good an encoder's frozen embeddings are: a nearest-neighbour vote, a linear probe, and signs of collapse."""

import json
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from common.errors import explained
from common.exports import read_part, write_part
from common.files import write_json
from common.logs import say
from common.ranks import gather_objects, largest, on_main, rank, several, sum_over_ranks
from common.run import Run, outputs
from readers.images import ImageSet
from readers.samples import Sample
from readers.splits import Splits
from recipes.evidence import identify
from recipes.vision import mistakes
from recipes.vision.export import Embedder, centre_crop

_PROBE, _PROBE_LABELS = "probe.safetensors", "probe_labels.json"  # in the export
_CHUNK = 1 << 25  # similarities or logits held at once

# Embedding pictures, and scoring or saving the result. All ranks make these calls, and share the work.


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


def needs_probes(splits: Splits, final: bool) -> bool:
    """The export keeps a linear probe, even if no validation picture has a label to score it."""
    return splits.labelled or (final and splits.has_classes)


def score_probes(
    run: Run, splits: Splits, known: Mapping[str, Tensor], val: Mapping[str, Tensor], final: bool
) -> dict[str, float]:
    """`knn_top1` of the embedded validation rows `val`, if they have labels, among the training rows `known`.

    The `final` evaluation adds `linear_top1`, and shows that linear probe's mistakes.
    """
    scores = {"knn_top1": score_knn(run, splits.val, known, val)}
    if final and (known["label"] >= 0).any():
        scores["linear_top1"] = score_linear(run, splits, known, val)
    elif final:
        scores["linear_top1"] = math.nan
    return scores if splits.labelled else {}


def score_linear(
    run: Run,
    splits: Splits,
    known: Mapping[str, Tensor],
    val: Mapping[str, Tensor],
    kind: mistakes.Kind = mistakes.PICTURES,
) -> float:
    """A training run keeps its probe beside the export. --eval_only scores that one, unless it is of other classes."""
    folder, training = run.export_dir, run.cfg.action == "train"
    layer, names = ({}, []) if training else read_probe(folder)
    if not names or names != sorted(splits.train.counts("label")):
        probe = fit_probe(*_labelled(known["embedding"].to(run.accelerator.device), known["label"]), together=True)
        layer, names = probe.as_layer(), splits.classes[: probe.weights.shape[1]]
        if training:
            on_main(lambda: _save_probe(folder, layer, names))
        if training and not (val["label"] >= 0).any():
            _show_held_out(run, splits, known, probe, kind)
    confidence, best = _apply_probe(layer, val["embedding"])
    mistakes.show(run, names, splits.val, val["index"], best, confidence, kind=kind)
    return _accuracy((best == val["label"])[val["label"] >= 0])


def _show_held_out(
    run: Run, splits: Splits, known: Mapping[str, Tensor], probe: "LinearProbe", kind: mistakes.Kind
) -> None:
    """Where training has all the labels. `known` are the rows of its `probe_set`."""
    samples = splits.probe_set(vars(run.cfg)["probe_samples"])
    index = known["index"][known["label"] >= 0][probe.held.rows.cpu()]
    confidence, best = (probe.sharpness * probe.held.logits).softmax(dim=1).max(dim=1)
    note = f"Only training {kind.noun} have labels, so each of these was scored by a probe that was fitted without it."
    mistakes.show(run, splits.classes[: probe.weights.shape[1]], samples, index, best, confidence, note, kind)


def score_knn(
    run: Run,
    samples: Sequence[Sample],
    known: Mapping[str, Tensor],
    val: Mapping[str, Tensor],
    baseline: str | None = None,
) -> float:
    """`knn_top1` of the rows `val` of those `samples`. For the verdict, chance is to guess the commonest class."""
    device = run.accelerator.device
    queries, labels = _labelled(val["embedding"].to(device), val["label"])
    hits = _knn_hits(*_labelled(known["embedding"].to(device), known["label"]), queries, labels)
    if len(hits):
        scored = identify(samples, val["index"][val["label"] >= 0])
        run.note_evidence("knn_top1", hits, chance=labels == labels.bincount().argmax(), baseline=baseline, **scored)
    return _accuracy(hits)


def write_predictions(run: Run, samples: Sequence[Sample], rows: Mapping[str, Tensor], **columns: Any) -> None:
    """The `rows` of `embed`, with each picture's `label` and `confidence` if the export has a linear probe."""
    files = [samples[i].file for i in rows["index"].tolist()]
    outputs.write_predictions(run, files, rows["embedding"], **columns, **probe_columns(run, rows["embedding"]))


def probe_columns(run: Run, embeddings: Tensor) -> dict[str, list[Any]]:
    layer, names = read_probe(run.export_dir)
    if not names:
        return {}
    confidence, best = _apply_probe(layer, embeddings)
    return {"label": [names[i] for i in best.tolist()], "confidence": confidence.tolist()}


def _save_probe(folder: Path, layer: Mapping[str, Tensor], classes: Sequence[str]) -> None:
    write_json(folder / _PROBE_LABELS, list(classes))
    write_part(folder / _PROBE, layer)


def read_probe(folder: Path) -> tuple[dict[str, Tensor], list[str]]:
    """The layer and its classes, or nothing."""
    if not (folder / _PROBE).is_file():
        return {}, []
    layer = read_part(folder / _PROBE)
    with explained(f"cannot read {folder / _PROBE_LABELS}", "Delete the folder and run the training command again."):
        return layer, json.loads((folder / _PROBE_LABELS).read_bytes())


def _apply_probe(layer: Mapping[str, Tensor], embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's confidence, and its class."""
    chunks = embeddings.split(_rows_at_once(layer["weight"].T))
    found = [F.linear(x.double(), layer["weight"], layer["bias"]).softmax(dim=1).max(dim=1) for x in chunks]
    return torch.cat([each.values for each in found]).float(), torch.cat([each.indices for each in found])


# The nearest-neighbour vote, and signs of collapse


def knn_predict(bank: Tensor, labels: Tensor, queries: Tensor, k: int = 20, temperature: float = 0.07) -> Tensor:
    return torch.cat([votes.argmax(dim=1) for votes in _knn_votes(bank, labels, queries, k, temperature)])


def knn_soft(known: Mapping[str, Tensor], val: Mapping[str, Tensor]) -> float:
    """The mean of the accuracy and of the true class's share of the vote, to choose between embeddings.

    On a few hundred samples accuracy alone is much a matter of luck, and the share alone favours lopsided votes.
    """
    bank, bank_labels = _labelled(known["embedding"], known["label"])
    queries, labels = _labelled(val["embedding"], val["label"])
    if not len(bank) or not len(queries):
        return math.nan
    total = 0.0
    for votes in _knn_votes(bank, bank_labels, queries):
        true, labels = labels[: len(votes), None], labels[len(votes) :]
        is_true = torch.arange(votes.shape[1], device=votes.device) == true
        total += (votes.argmax(dim=1, keepdim=True) == true).sum().item()
        total += ((is_true * votes).sum(dim=1) / votes.sum(dim=1)).sum().item()
    return total / (2 * len(queries))


def _knn_votes(
    bank: Tensor, labels: Tensor, queries: Tensor, k: int = 20, temperature: float = 0.07
) -> Iterator[Tensor]:
    """For some queries at a time: each of the k most similar bank rows adds exp(cosine / temperature) to its class."""
    bank, classes = F.normalize(bank.float(), dim=1), int(labels.max()) + 1
    for chunk in queries.split(max(1, _CHUNK // len(bank))):
        similarity, nearest = (F.normalize(chunk.float(), dim=1) @ bank.T).topk(min(k, len(bank)), dim=1)
        weights = ((similarity - similarity[:, :1]) / temperature).exp()  # shifted: same winner, no overflow
        yield weights.new_zeros(len(chunk), classes).scatter_add_(1, labels[nearest], weights)


def knn_top1(train: Tensor, train_labels: Tensor, val: Tensor, val_labels: Tensor) -> float:
    """Accuracy of `knn_predict`, without the rows labelled -1. Call it on all ranks."""
    return _accuracy(_knn_hits(*_labelled(train, train_labels), *_labelled(val, val_labels)))


def _knn_hits(bank: Tensor, bank_labels: Tensor, queries: Tensor, labels: Tensor) -> Tensor:
    if not len(bank) or not len(queries):
        return torch.zeros(0, dtype=torch.bool)
    mine = queries.tensor_split(dist.get_world_size())[rank()] if several() else queries
    return torch.cat(gather_objects(knn_predict(bank, bank_labels, mine).cpu())) == labels.cpu()


def _labelled(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    labels = labels.to(features.device)
    return features[labels >= 0].float(), labels[labels >= 0]


def _accuracy(hits: Tensor) -> float:
    return int(hits.sum()) / len(hits) if len(hits) else math.nan


def collapse_measures(features: Tensor) -> dict[str, float]:
    """Two signs of life that need no labels.

    `spread` is the root-mean-square distance of the unit-length features from their mean: 0 if all
    are alike, near 1 if they cover the sphere. `effective_rank` counts the directions that they use.
    """
    if not features.isfinite().all():
        return {"spread": float("nan"), "effective_rank": float("nan")}
    x = F.normalize(features[:: max(1, len(features) // 5000)].double(), dim=1)
    singular = torch.linalg.svdvals(x - x.mean(dim=0))
    directions = torch.special.entr(singular / singular.sum()).sum().exp().item() if singular[0] > 1e-9 else 0.0
    return {"spread": (singular.square().sum() / len(x)).sqrt().item(), "effective_rank": directions}


# The linear probe: logistic regression, with a penalty that the training rows alone choose

_PENALTIES = [10.0**power for power in range(-5, 7)]  # scikit-learn's C
_FACTORS = [2 ** (power / 8) for power in range(-48, 153)]  # on the logits, from 1/64
_FEW, _FOLDS = 50, 5  # with fewer rows, cross-validation chooses the penalty
_TRIAL, _FINAL = 100, 2000  # iterations for each penalty, and for the chosen one
# In rows x features x classes: the most for all iterations together, and the least in one that ranks share.
_BUDGET, _WORTH_SHARING = 10**14, 10**9


class HeldOut(NamedTuple):
    """Some training rows, and what a fit without them makes of them."""

    rows: Tensor
    logits: Tensor


class LinearProbe(NamedTuple):
    centre: Tensor
    weights: Tensor  # [features + 1, classes]: the last row is the bias
    sharpness: float  # multiplies the logits, so that their softmax is a fair confidence
    held: HeldOut  # which has chosen that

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
        c, held = _penalty_by_folds(x, labels, start)
    else:
        c, start, held = _penalty_by_a_fifth(x, labels, start, trial, shared)
    sharpness = fit_sharpness(held.logits, labels[held.rows])
    return LinearProbe(centre, fit_logistic(x, labels, c, start, final, shared), sharpness, held)


def fit_layer(x: Tensor, labels: Tensor, classes: int, projector: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The weight and bias of a head that is to train on, on the CPU. With a `projector`, the probe reads its output.

    A class without an example gets no weights, and the lowest bias. A fit would push it out of training's reach.
    """
    present, renumbered = labels.cpu().unique(return_inverse=True)
    layer = fit_probe(x if projector is None else x @ projector.T.to(x.device), renumbered.to(x.device)).as_layer()
    fitted = layer["weight"] if projector is None else layer["weight"] @ projector.double()
    weight = torch.zeros(classes, x.shape[1], dtype=torch.float64).index_copy(0, present, fitted)
    lowest = (x.cpu().double().mean(dim=0) @ fitted.T + layer["bias"]).min()
    return weight, lowest.repeat(classes).index_copy(0, present, layer["bias"])


def _penalty_by_a_fifth(
    x: Tensor, y: Tensor, weights: Tensor, iterations: int, shared: bool
) -> tuple[float, Tensor, HeldOut]:
    """The most accurate one on a held-out fifth, its weights, and their logits there."""
    lots = torch.randperm(len(x), generator=torch.Generator().manual_seed(0)).to(x.device)
    held = lots < len(x) // 5
    if y.bincount().min() < _FEW:  # chance could hold out none of a small class, or most
        held = (y * len(x) + lots).argsort().argsort() % 5 == 0
    best_hits, best_c, best_weights = -1, 1.0, weights
    for c in _PENALTIES:
        weights = fit_logistic(x[~held], y[~held], c, weights, iterations, shared)  # from the last one's fit
        hits = int((_best(x[held], weights) == y[held]).sum())
        if hits == held.sum():  # those can tell no more, and a strong penalty may still miss the other rows
            hits += int((_best(x[~held], weights) == y[~held]).sum())
        if hits > best_hits:
            best_hits, best_c, best_weights = hits, c, weights
    held = held.nonzero()[:, 0]
    held = held[:: math.ceil(len(held) / _rows_at_once(weights))]
    return best_c, best_weights, HeldOut(held, logits(x[held], best_weights))


def _penalty_by_folds(x: Tensor, y: Tensor, start: Tensor) -> tuple[float, HeldOut]:
    """A fifth of a few rows says nothing, so every row is held out once. A class's only row cannot be."""
    fold = (y[:, None] == y).tril(-1).sum(dim=1) % _FOLDS  # by its place in its class, so that all classes lose alike
    fold[y.bincount()[y] == 1] = -1
    rows = (fold >= 0).nonzero()[:, 0]
    if not len(rows):
        return 1.0, HeldOut(rows, logits(x[rows], start))
    scores = x.new_zeros(len(_PENALTIES), len(x), start.shape[1])
    for number in fold[fold >= 0].unique():
        held, weights = fold == number, start
        for i, c in enumerate(_PENALTIES):
            weights = fit_logistic(x[~held], y[~held], c, weights, iterations=50)
            scores[i, held] = logits(x[held], weights)
    best = min(range(len(_PENALTIES)), key=lambda i: _loss(scores[i, rows], y[rows]))
    return _PENALTIES[best], HeldOut(rows, scores[best, rows])


def fit_sharpness(scores: Tensor, y: Tensor) -> float:
    """The factor, one over a temperature, that makes the softmax of these held-out logits a fair confidence.

    It is one of `_FACTORS`, so logits that have been calibrated get exactly 1.
    """
    scores, y = scores.cpu().double(), y.cpu()
    if not scores.isfinite().all() or (scores == scores[:, :1]).all():
        return 1.0

    def rises(i: int) -> bool:
        # Platt's own doubt would leave a confidence from a few dozen rows up to ten points too low.
        return _loss(_FACTORS[i + 1] * scores, y, doubt=0.5) > _loss(_FACTORS[i] * scores, y, doubt=0.5)

    return _FACTORS[bisect_left(range(len(_FACTORS) - 1), True, key=rises)]  # the loss is convex


def _loss(scores: Tensor, y: Tensor, doubt: float = 2) -> float:
    """Smoothed as in Platt scaling, so that a few right answers do not justify certainty."""
    return F.cross_entropy(scores, y, label_smoothing=doubt / (len(y) + 2)).item()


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
