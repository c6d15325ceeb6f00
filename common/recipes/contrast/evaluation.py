"""Scoring an encoder by whatever the data has: labels, ratings or neither. `cfg` is the script's."""

from typing import Any

from ...data.splits import Splits
from ...logs import say
from ...run import Run
from ...vision.embed import embed, probe
from ...vision.figures import neighbours
from ...vision.probes import collapse_measures
from .figures import ratings
from .quality import QualityModel, Viewer


def evaluate(
    cfg: Any, run: Run, viewer: Viewer, size: int, splits: Splits, quality: QualityModel, final: bool = False
) -> dict[str, float]:
    val = embed(run, viewer.embedder, size, splits.val, splits.classes)
    metrics = quality.score(run, viewer, splits, cfg.probe_samples) if splits.rated else {}
    if splits.labelled:
        labelled = splits.probe_set(cfg.probe_samples)
        metrics |= probe(run, embed(run, viewer.embedder, size, labelled, splits.classes), val, linear=final)
    if final:
        run.illustrate(lambda: neighbours(splits.val, val))
    if final and splits.rated:
        run.illustrate(lambda: ratings(*quality.scored))
    metrics |= collapse_measures(val["embedding"])
    if run.step and len(val["embedding"]) >= 8 and (metrics["spread"] < 0.01 or metrics["effective_rank"] < 2):
        say("warning: the features have collapsed: pictures get much the same embedding. Lower --lr or augment less.")
    return metrics
