"""The report's figures for contrastive runs."""

from collections.abc import Sequence
from typing import Any

import torch

from ...data.samples import Sample
from ...media._thumbnails import thumbnail
from ...report._charts import chart
from ...report._html import as_image, picture, table, tag
from ...report.markup import Figure
from ...vision.figures import examples

_MOST_POINTS = 2000


def pairs(samples: Sequence[Sample], view: Any) -> Figure:
    """`view` is a transform whose `finish` turns a batch into views, each with `view.pairs` rows a picture."""
    chosen, batch = examples(samples, view)
    views = [x.unflatten(0, (len(chosen), -1)) for x in view.finish(batch)]
    rows = []
    for i, sample in enumerate(chosen):
        shown = torch.linspace(0, view.pairs - 1, min(4, view.pairs)).long()
        rows.append([thumbnail(sample), *(picture(as_image(x[i, j])) for j in shown for x in views)])
    names = [f"pair {j + 1}, {side}" for j in range(min(4, view.pairs)) for side in ("query", "key")[: len(views)]]
    caption = "Training pictures, and the views of each that the encoder has to match."
    return Figure("Augmented pairs", caption, table(["picture", *names], rows, "pictures"))


def ratings(true: Sequence[float], predicted: Sequence[float]) -> Figure:
    points = list(zip(true, predicted, strict=True))[:: 1 + len(true) // _MOST_POINTS]
    scatter = chart("predicted (up) against true (across)", {"true, predicted": points}, lines=False)
    body = tag("div", scatter, style="max-width:560px")
    return Figure("Predicted and true quality", "One point for each rated validation picture.", body)
