"""Plain k-means on pretrained encoders' features: the baseline to beat, and a start for the labels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.batches import Batch, derive_seed
from ...errors import UsageError
from ...media.clips import ClipSet
from ...ranks import on_main, sync_buffers
from ...run import Run
from .clustering import against_classes, ami, balance
from .scanning import whole_videos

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
