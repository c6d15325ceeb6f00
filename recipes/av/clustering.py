"""The report's figure for video clusters."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import Unreadable, UsageError
from common.orders import Batch, derive_seed
from common.ranks import on_main, sync_buffers
from common.run import Run
from common.run.report import Figure, as_image, picture, table, tag
from readers.clips import ClipSet
from readers.splits import Splits
from recipes.av.videos import whole_videos
from recipes.vision.figures import caption_of

# How good a clustering is, against true classes or without them, and how good features are for retrieval.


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


# Plain k-means on pretrained encoders' features: the baseline to beat, and a start for the labels.


_Rows = Mapping[str, Tensor]


def start_with_kmeans(
    run: Run, model: nn.Module, labels: Any, train: ClipSet, val: ClipSet, read: Callable[[Batch], _Rows]
) -> dict[str, dict[str, float]]:
    """The baseline's scores, for `Run.report`. With --marginals kmeans, it also sets the script's `labels`."""
    cfg: Any = run.cfg
    sync_buffers(model.eval())
    known, new = (whole_videos(run, replace(clips, augment=None), read) for clips in (train, val))
    model.train()
    if len(known["index"]) < cfg.clusters:
        raise UsageError(f"--clusters {cfg.clusters} is more than the {len(known['index'])} usable training videos.")
    scores, clusters = on_main(lambda: _cluster(cfg, _points(known, known), _points(new, known), new))
    if cfg.marginals == "kmeans":
        labels.of_videos[known["index"]] = clusters.to(labels.of_videos.device)
        labels.sizes.copy_(torch.stack([head.bincount(minlength=cfg.clusters) for head in clusters.T]).clamp(min=1))
        labels.rounds.fill_(1)
        labels.last_step.fill_(run.step)
    return {"k-means": scores}


def _points(rows: _Rows, known: _Rows) -> tuple[Tensor, Tensor]:
    """Picture and sound, each centred and of length 1. A silent video gets the sound of its nearest by picture."""
    heard = known["audible"]
    video, known_video = (F.normalize(x["video"] - known["video"].mean(dim=0)) for x in (rows, known))
    if not heard.any():
        return video, torch.zeros(len(video), 1)
    audio, known_audio = (F.normalize(x["audio"] - known["audio"][heard].mean(dim=0)) for x in (rows, known))
    for silent in (~rows["audible"]).nonzero()[:, 0].split(1024):
        audio[silent] = known_audio[heard][(video[silent] @ known_video[heard].T).argmax(dim=1)]
    return video, audio


def _cluster(
    cfg: Any, known: tuple[Tensor, ...], new: tuple[Tensor, ...], rows: _Rows
) -> tuple[dict[str, float], Tensor]:
    """The scores on `new`, and each head's clusters of `known`."""
    from sklearn.cluster import KMeans

    def fit(parts: slice, head: int = 0) -> tuple[Tensor, Tensor]:
        model = KMeans(cfg.clusters, n_init=10, random_state=derive_seed(cfg.seed, "k-means", head))
        own = model.fit_predict(torch.cat(known[parts], dim=1).numpy())
        return torch.from_numpy(own).long(), torch.from_numpy(
            model.predict(torch.cat(new[parts], dim=1).numpy())
        ).long()

    heads = [fit(slice(2), head) for head in range(cfg.heads if cfg.marginals == "kmeans" else 1)]
    clusters, labelled, heard = heads[0][1], rows["label"] >= 0, rows["audible"]
    scores = {"balance": balance(clusters, cfg.clusters)}
    if len(rows["label"][labelled].unique()) > 1:
        scores |= against_classes(clusters[labelled], rows["label"][labelled])
    if known[1].any():
        scores["agreement"] = ami(fit(slice(1))[1][heard], fit(slice(1, 2))[1][heard])
    return scores, torch.stack([own for own, _ in heads], dim=1)


# How well the picture's features alone find videos of the same class. `model` is the script's `SeLaVi`.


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


_PER_CLUSTER, _MOST_FRAMES = 8, 1500


def contact_sheets(
    clips: Any,
    index: Tensor,
    cluster: Tensor,
    confidence: Tensor,
    count: int,
    places: Tensor | None = None,
    report: Path | None = None,
) -> Figure:
    """`clips` is a `ClipSet`; the tensors have a row for each of its readable videos.

    The highest `confidence` comes first. A still is from its video's `place`, or else its middle.
    It links to the file, as seen from the folder `report`.
    """
    place = dict(zip(index.tolist(), [] if places is None else places.tolist(), strict=False))
    rows, most = [], max(1, min(_PER_CLUSTER, _MOST_FRAMES // count))
    for number in range(count):
        members = index[cluster == number][confidence[cluster == number].argsort(descending=True, stable=True)]
        cells = []
        for i in members[torch.linspace(0, len(members) - 1, min(most, len(members))).long()].tolist():
            with suppress(Unreadable):
                video, sample = replace(clips, place=place.get(i, 0.5))[i]["video"], clips.samples[i]
                still = picture(as_image(video[:, video.shape[1] // 2]), caption_of(sample), sample.name)
                cells.append(_linked(still, sample.file, report) if report and os.path.isfile(sample.file) else still)
        rows.append([f"Cluster {number}: {len(members)} videos", *cells])
    caption = "Stills of each cluster's videos, from its most typical member to its least. Each links to its file."
    return Figure("Clusters", caption, table([], rows, "pictures"))


def typicality(embeddings: Tensor, cluster: Tensor) -> Tensor:
    """How close each video is to the mean of its cluster. Confidences are nearly all 1, and cannot tell."""
    x = F.normalize(embeddings - embeddings.mean(dim=0))
    centres = x.new_zeros(int(cluster.max()) + 1, x.shape[1]).index_add_(0, cluster, x)
    return (x * F.normalize(centres)[cluster]).sum(dim=1)


def _linked(still: str, file: str, report: Path) -> str:
    try:
        address = "./" + quote(os.fsencode(os.path.relpath(file, report).replace(os.sep, "/")))
    except ValueError:  # on another of Windows' drives
        address = Path(file).absolute().as_uri()
    return tag("a", still, href=address)
