"""Where videos have classes: a linear probe on the features, and a classifier's start, scores and mistakes.

`rows` are those of the script's `assign`, with each head's choice by the `video`, by the `audio` and by `both`.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from common.errors import Unreadable
from common.logs import say
from common.ranks import on_main
from common.run import Run
from common.state import load_weights, weights
from readers.clips import ClipSet
from readers.samples import Sample
from readers.splits import Splits
from recipes.av.videos import Rows, plain
from recipes.evidence import identify
from recipes.vision import evaluation, mistakes
from recipes.vision.figures import as_image, picture


def stills(clips: ClipSet) -> mistakes.Kind:
    """For the report to show a video by its middle."""
    clips = replace(plain(clips), format=replace(clips.format, size=112), cache=None)

    def still(sample: Sample, caption: str) -> str:
        try:
            video = replace(clips, samples=[sample])[0]["video"]
        except Unreadable:
            return sample.name
        return picture(as_image(video[:, video.shape[1] // 2]), caption, sample.name)

    return mistakes.Kind("videos", still)


def score_probe(run: Run, splits: Splits, known: Rows, judged: ClipSet, rows: Rows) -> dict[str, float]:
    """`known` are the rows of the probe set. A training run stores the probe in its export."""
    if not (known["label"] >= 0).any():
        return {}
    top1 = evaluation.score_linear(run, splits.for_verdict(), known, rows, stills(judged))
    return {"linear_top1": top1} if (rows["label"] >= 0).any() else {}


def start_from_probes(model: nn.Module, rows: Rows) -> None:
    """Fit each stream's head on the frozen features in `rows`, so that a random head's gradients never reach them."""
    say("fitting a linear probe on the frozen features of each stream")
    state = weights(model)
    for name, usable in {"video": rows["label"] >= 0, "audio": rows["audible"] & (rows["label"] >= 0)}.items():
        if len(rows["label"][usable].unique()) > 1:
            head = f"{name}_heads.0.0"
            count = len(state[f"{head}.bias"])
            layer = on_main(lambda: evaluation.fit_layer(rows[name][usable], rows["label"][usable], count))  # noqa: B023
            state[f"{head}.weight"], state[f"{head}.bias"] = (x.float() for x in layer)
    load_weights(model, state)


def accuracies(run: Run, rows: Rows, samples: Sequence[Sample]) -> dict[str, float]:
    """`audio_top1` is of the videos with sound. For the verdict, chance is to guess the commonest class."""
    labels = rows["label"]
    hits = {name: rows[name][:, 0] == labels for name in ("both", "video", "audio")}
    commonest = labels[labels >= 0].bincount(minlength=1).argmax()
    run.note_evidence("top1", hits["both"], chance=labels == commonest, **identify(samples, rows["index"]))
    scored: dict[str, Tensor] = {"top1": hits["both"], "video_top1": hits["video"]}
    if rows["audible"].any():
        scored["audio_top1"] = hits["audio"][rows["audible"]]
    return {name: x.to(torch.float64).mean().item() for name, x in scored.items()}


def show_mistakes(run: Run, clips: ClipSet, rows: Rows) -> None:
    guesses = rows["index"], rows["both"][:, 0], rows["confidence"]
    mistakes.show(run, clips.classes, clips.samples, *guesses, kind=stills(clips))
