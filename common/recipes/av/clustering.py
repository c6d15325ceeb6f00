"""How good a clustering is, against true classes or without them, and how good features are for retrieval."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from ...run import Run


def against_classes(clusters: Tensor, classes: Tensor) -> dict[str, float]:
    """`entropy` (in nats) and `purity` are plain means over the clusters that have members."""
    from scipy.optimize import linear_sum_assignment
    from scipy.stats import entropy
    from sklearn import metrics

    table = metrics.cluster.contingency_matrix(clusters.numpy(), classes.numpy())
    scores = {
        "nmi": nmi(clusters, classes),
        "ami": ami(clusters, classes),
        "ari": metrics.adjusted_rand_score(classes.numpy(), clusters.numpy()),
        "accuracy": table[linear_sum_assignment(table, maximize=True)].sum() / table.sum(),
        "entropy": np.mean(entropy(table, axis=1)),
        "purity": np.mean(table.max(axis=1) / table.sum(axis=1)),
    }
    return {name: float(value) for name, value in scores.items()}


def nmi(a: Tensor, b: Tensor) -> float:
    from sklearn.metrics import normalized_mutual_info_score

    return float(normalized_mutual_info_score(a.numpy(), b.numpy())) if _informative(a, b) else 0.0


def ami(a: Tensor, b: Tensor) -> float:
    """NMI adjusted for chance: about 0 for unrelated clusterings, however few the samples."""
    from sklearn.metrics import adjusted_mutual_info_score

    return float(adjusted_mutual_info_score(a.numpy(), b.numpy())) if _informative(a, b) else 0.0


def balance(clusters: Tensor, count: int) -> float:
    """The entropy of the cluster sizes, as a share of the largest possible: 1 if they are equal, 0 for one cluster."""
    most = math.log(min(count, len(clusters)))
    return torch.special.entr(clusters.bincount().double() / len(clusters)).sum().item() / most if most else math.nan


def recall(
    gallery: Tensor, gallery_classes: Tensor, queries: Tensor, classes: Tensor, ks: Sequence[int] = (1, 5, 10, 20, 50)
) -> dict[str, float]:
    """The share of queries with their own class among the k nearest gallery rows, by Euclidean distance."""
    k = min(max(ks), len(gallery))
    nearest = torch.cat([torch.cdist(chunk, gallery).topk(k, largest=False).indices for chunk in queries.split(512)])
    hits = gallery_classes[nearest] == classes[:, None]
    return {f"recall_{k}": hits[:, :k].any(dim=1).double().mean().item() for k in ks}


def _informative(a: Tensor, b: Tensor) -> bool:
    """scikit-learn counts two collapsed clusterings as a perfect match."""
    return len(a.unique()) > 1 and len(b.unique()) > 1


def decide(rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """From the probabilities `both`, `video` and `audio` to each head's cluster, and the first head's `confidence`."""
    chosen = {name: rows[name].argmax(dim=1) for name in ("both", "video", "audio")}
    return {**rows, **chosen, "confidence": rows["both"][:, :, 0].amax(dim=1)}


def note_evidence(run: Run, rows: Mapping[str, Tensor]) -> None:
    """For the verdict, from the script's `assignments`."""
    known = rows["label"] >= 0
    if len(rows["label"][known].unique()) > 1:
        classes, clusters = rows["label"][known], rows["both"][known]
        shuffled = classes[torch.randperm(len(classes), generator=torch.Generator().manual_seed(0))]

        def mean_nmi(table: Tensor) -> float:  # the class, and then each head's cluster
            return fmean(nmi(head, table[:, 0]) for head in table[:, 1:].T)

        chance = mean_nmi(torch.column_stack([shuffled, clusters]))
        run.note_evidence("nmi", torch.column_stack([classes, clusters]), mean_nmi, chance=chance)
    # This score is slow, so the first head's noise stands for that of the heads' mean.
    pairs = torch.stack([rows["video"][:, 0], rows["audio"][:, 0]], dim=1)[rows.get("audible", slice(None))]
    caveat = "Without labels, only the agreement of picture and sound was checked, not what the clusters mean."
    run.note_evidence("agreement", pairs, lambda x: ami(*x.T), chance=0.0, caveat=caveat)
