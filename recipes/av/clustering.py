"""A run's clusters: their state between rounds, their scores, k-means as a baseline, and the retrieval score."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UsageError
from common.orders import Batch, derive_seed
from common.run import Run
from readers.clips import ClipSet
from readers.samples import Sample
from recipes.av.videos import Rows
from recipes.evidence import identify


class Labels(nn.Module):
    """What relabelling leaves behind. It is the same on every rank, and checkpointed."""

    of_videos: Tensor
    sizes: Tensor
    rounds: Tensor
    last_step: Tensor
    stability: Tensor

    def __init__(self, videos: int, sizes: Tensor) -> None:
        """`sizes` is [heads, clusters]."""
        super().__init__()
        self.register_buffer("of_videos", torch.full((videos, len(sizes)), -1))  # -1: it could not be read
        self.register_buffer("sizes", sizes)
        self.register_buffer("rounds", torch.tensor(0))
        self.register_buffer("last_step", torch.tensor(-1))
        self.register_buffer("stability", torch.tensor(0.0))

    def update(self, new: Tensor, step: int) -> None:
        """End a round. Its stability is the heads' mean NMI with the round before, on the videos that both read."""
        if self.rounds:
            scores = []
            for now, before in zip(new.T, self.of_videos.cpu().T, strict=True):
                read = (now >= 0) & (before >= 0)
                scores.append(nmi(now[read], before[read]))
            self.stability.fill_(fmean(scores))
        self.of_videos.copy_(new)
        self.rounds += 1
        self.last_step.fill_(step)

    def start_from(self, videos: Tensor, clusters: Tensor, step: int) -> None:
        """In place of the first round. Later ones hand out the sizes of these `clusters`, [videos, heads]."""
        self.of_videos[videos] = clusters.to(self.of_videos.device)
        sizes = [head.bincount(minlength=self.sizes.shape[1]) for head in clusters.T]
        self.sizes.copy_(torch.stack(sizes).clamp(min=1))
        self.rounds.fill_(1)
        self.last_step.fill_(step)

    def report(self) -> dict[str, float]:
        return {"stability": self.stability.item()} if self.rounds > 1 else {}

    def carry_over(self, stored: dict[str, Tensor], earlier: Tensor) -> dict[str, Tensor]:
        """For --accept_changes. `earlier` is each video's old row, or -1 for a new one, which waits for a round."""
        return stored | {"of_videos": torch.where(earlier[:, None] >= 0, stored["of_videos"][earlier], -1)}


def check_enough(videos: int, clusters: int) -> None:
    if videos < clusters:
        raise UsageError(f"--clusters {clusters} is more than the {videos} usable training videos. Lower it.")


# Scores


def score(run: Run, rows: Rows, count: int, samples: Sequence[Sample]) -> dict[str, float]:
    """`rows` has each head's cluster, of `count`, by the `video`, by the `audio` and by `both`.

    Every score is the mean over the heads. Choosing a head by its score would use the true classes.
    """
    note_evidence(run, rows, samples)
    metrics: dict[str, float] = {}
    known = rows["label"] >= 0
    classes = rows["label"][known]
    if len(classes.unique()) > 1:
        for name, prefix in [("both", ""), ("video", "video_"), ("audio", "audio_")]:
            heads = [against_classes(clusters, classes) for clusters in rows[name][known].T]
            metrics |= {prefix + key: fmean(head[key] for head in heads) for key in heads[0]}
            if name == "both":
                metrics["nmi_head0"] = heads[0]["nmi"]
    metrics["balance"] = fmean(balance(clusters, count) for clusters in rows["both"].T)
    heard = rows.get("audible", slice(None))
    metrics["agreement"] = fmean(map(ami, rows["video"][heard].T, rows["audio"][heard].T))
    return metrics


def note_evidence(run: Run, rows: Rows, samples: Sequence[Sample]) -> None:
    """For the verdict. Chance is what the same clusters score against shuffled classes."""
    known = rows["label"] >= 0
    if len(rows["label"][known].unique()) > 1:
        classes, clusters = rows["label"][known], rows["both"][known]
        shuffled = classes[torch.randperm(len(classes), generator=torch.Generator().manual_seed(0))]

        def mean_nmi(table: Tensor) -> float:  # the class, and then each head's cluster
            return fmean(nmi(head, table[:, 0]) for head in table[:, 1:].T)

        scored = identify(samples, rows["index"][known])
        chance = torch.column_stack([shuffled, clusters])
        run.note_evidence("nmi", torch.column_stack([classes, clusters]), mean_nmi, chance, **scored)
    caveat = "Without labels, only the agreement of picture and sound was checked, not what the clusters mean."
    run.note_caveat("agreement", caveat)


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


def _informative(a: Tensor, b: Tensor) -> bool:
    """scikit-learn counts two collapsed clusterings as a perfect match."""
    return len(a.unique()) > 1 and len(b.unique()) > 1


def balance(clusters: Tensor, count: int) -> float:
    """The entropy of the cluster sizes, as a share of the largest possible: 1 if they are equal, 0 for one cluster."""
    most = math.log(min(count, len(clusters)))
    return torch.special.entr(clusters.bincount().double() / len(clusters)).sum().item() / most if most else math.nan


# Plain k-means on pretrained encoders' features: the baseline to beat, and a start for the labels


def kmeans(train: Rows, val: Rows, count: int, heads: int, seed: int) -> tuple[dict[str, float], Tensor]:
    """From each video's features: the scores on `val`, and the clusters of `train`, [videos, heads]."""
    from sklearn.cluster import KMeans

    check_enough(len(train["index"]), count)
    known, new = _points(train, train), _points(val, train)

    def fit(modalities: Sequence[str], head: int = 0) -> tuple[Tensor, Tensor]:
        """The clusters of `train` and of `val`."""
        model = KMeans(count, n_init=10, random_state=derive_seed(seed, "k-means", head))
        fitted = model.fit_predict(torch.cat([known[name] for name in modalities], dim=1).numpy())
        predicted = model.predict(torch.cat([new[name] for name in modalities], dim=1).numpy())
        return torch.from_numpy(fitted).long(), torch.from_numpy(predicted).long()

    of_train, of_val = zip(*(fit(["video", "audio"], head) for head in range(heads)), strict=True)
    clusters = of_val[0]
    labelled, heard = val["label"] >= 0, val["audible"]
    scores = {"balance": balance(clusters, count)}
    if len(val["label"][labelled].unique()) > 1:
        scores |= against_classes(clusters[labelled], val["label"][labelled])
    if known["audio"].any():
        scores["agreement"] = ami(fit(["video"])[1][heard], fit(["audio"])[1][heard])
    return scores, torch.stack(of_train, dim=1)


def _points(rows: Rows, known: Rows) -> Rows:
    """Picture and sound, each centred and of length 1. A silent video gets the sound of its nearest by picture."""
    heard = known["audible"]
    video, known_video = (F.normalize(x["video"] - known["video"].mean(dim=0)) for x in (rows, known))
    if not heard.any():
        return {"video": video, "audio": torch.zeros(len(video), 1)}
    audio, known_audio = (F.normalize(x["audio"] - known["audio"][heard].mean(dim=0)) for x in (rows, known))
    for silent in (~rows["audible"]).nonzero()[:, 0].split(1024):
        audio[silent] = known_audio[heard][(video[silent] @ known_video[heard].T).argmax(dim=1)]
    return {"video": video, "audio": audio}


# Retrieval: how well the picture's features alone find videos of the same class


def retrieval(run: Run, model: nn.Module, gallery: ClipSet, queries: ClipSet, count: int) -> dict[str, float]:
    """From `count` clips of each video. Unless they are augmented, they are spread evenly over it."""
    return recall(*_mean_descriptors(run, model, gallery, count), *_mean_descriptors(run, model, queries, count))


def recall(
    gallery: Tensor, gallery_classes: Tensor, queries: Tensor, classes: Tensor, ks: Sequence[int] = (1, 5, 10, 20, 50)
) -> dict[str, float]:
    """The share of queries with their own class among the k nearest gallery rows, by Euclidean distance."""
    k = min(max(ks), len(gallery))
    nearest = torch.cat([torch.cdist(chunk, gallery).topk(k, largest=False).indices for chunk in queries.split(512)])
    hits = gallery_classes[nearest] == classes[:, None]
    return {f"recall_{k}": hits[:, :k].any(dim=1).double().mean().item() for k in ks}


def _mean_descriptors(run: Run, model: nn.Module, clips: ClipSet, count: int) -> tuple[Tensor, Tensor]:
    """Over `count` clips of each readable, labelled video; and those videos' classes."""

    def descriptors(batch: Batch) -> Rows:
        picture = model(batch, logits=False)["map"].float()
        pooled = F.max_pool3d(picture, [min(2, side) for side in picture.shape[2:]])
        return {"descriptor": F.normalize(pooled.flatten(1))}

    seen = torch.zeros(len(clips), 1)
    classes = torch.full((len(clips),), -1)
    for j in range(count):
        rows = run.collect(replace(clips, place=j / count), descriptors, purpose=["gallery", j])
        if j == 0:
            totals = torch.zeros(len(clips), rows["descriptor"].shape[1])
        totals[rows["index"]] += rows["descriptor"]
        seen[rows["index"]] += 1
        classes[rows["index"]] = rows["label"]
    return (totals / seen)[classes >= 0], classes[classes >= 0]
