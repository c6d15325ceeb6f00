"""Judging an encoder by whatever the data has: labels, ratings or neither. `cfg` is the script's."""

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
    if splits.labelled or (final and splits.has_classes):  # the export keeps the linear probe
        known = embed(run, viewer.embedder, size, splits.probe_set(cfg.probe_samples), splits.classes)
        scores = probe(run, known, val, linear=final, classes=splits.classes)
        metrics |= scores if splits.labelled else {}
    if final:
        run.illustrate(lambda: neighbours(splits.val, val))
    if final and splits.rated:
        run.illustrate(lambda: ratings(*quality.scored))
    metrics |= collapse_measures(val["embedding"])
    caveat = "Without labels or ratings, only collapse was checked, not how useful the embedding is."
    run.note_evidence(
        "effective_rank", val["embedding"], lambda x: collapse_measures(x)["effective_rank"], caveat=caveat
    )
    if run.step and len(val["embedding"]) >= 8 and (metrics["spread"] < 0.01 or metrics["effective_rank"] < 2):
        say("warning: the features have collapsed: pictures get much the same embedding. Lower --lr or augment less.")
    return metrics


def advise(cfg: Any, run: Run, splits: Splits) -> None:
    if run.accelerator.device.type == "cuda":
        config = "reiqa" if splits.rated else cfg.method
    else:
        config = "cpu_reiqa" if splits.rated else "cpu"
    hint = ""
    if cfg.pretrained:
        hint = "" if cfg.fixed_batch_norm else "Add --fixed_batch_norm. "
        hint += (
            "To improve a pretrained model on few pictures, prefer train_distill.py with configs/distill/adapt.yaml."
        )
    run.advise(config=f"configs/contrast/{config}.yaml", if_worse=hint)
