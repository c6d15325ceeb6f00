"""The report's figures for a segmenter."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor
from torch import Tensor

from ...data.samples import Sample
from ...data.splits import spread
from ...errors import Unreadable
from ...report._charts import colour, legend
from ...report._html import as_image, picture, table, tag
from ...report.markup import Figure
from ._legend import Legend
from ._whole_pictures import WholeView, segment
from .masks import MaskSet

_EXAMPLES, _WIDTH = 6, 280


@torch.no_grad()
def overlays(model: Any, samples: Sequence[Sample], device: torch.device) -> Figure:
    blueprint, names, rows = model.card.blueprint, model.legend.names, []
    pictures = MaskSet(spread(samples, _EXAMPLES), WholeView(blueprint.image_size), model.legend)
    palette = np.array([*(ImageColor.getrgb(colour(i)) for i in range(len(names))), (0, 0, 0)], np.uint8)
    for index, sample in enumerate(pictures.samples):
        with suppress(Unreadable):
            item = pictures[index]
            height, width = (max(1, round(side * _WIDTH / max(item["mask"].shape))) for side in item["mask"].shape)
            predicted = segment(model, blueprint, item["pixels"][None].to(device), [height, width])[0].cpu()
            photo = as_image(item["pixels"]).resize((width, height))
            cells = [picture(photo, name=sample.name, side=_WIDTH)]
            for classes in (item["mask"], predicted):
                tint = Image.fromarray(palette[classes.numpy()]).resize(photo.size, Image.Resampling.NEAREST)
                cells.append(picture(Image.blend(photo.convert("L").convert("RGB"), tint, 0.7), side=_WIDTH))
            rows.append(cells)
    body = tag("div", legend(names), table(["picture", "its mask", "predicted"], rows, "pictures"))
    return Figure("Masks", "Validation pictures as the model sees them. Ignored pixels are dark.", body)


def class_table(classes: Legend, counts: Tensor) -> Figure:
    rows, pixels = [], max(1, int(counts[2].sum()))
    for name, number, (right, predicted, true) in zip(classes.names, classes.numbers, counts.T.tolist(), strict=True):
        shares = [(right, predicted + true - right), (right, predicted), (right, true), (true, pixels)]
        rows.append([name, number, *(f"{part / whole:.3f}" if whole else "" for part, whole in shares)])
    header = ["class", "number", "IoU", "precision", "recall", "share of the pixels"]
    return Figure("Classes", "Over all validation pixels. The number is that in predicted masks.", table(header, rows))
