"""The report's figure for a mixture of experts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image, ImageColor
from torch import Tensor

from ...data.samples import Sample
from ...ranks import on_main
from ...report._charts import colour, legend
from ...report._html import as_image, picture, table, tag
from ...report.markup import Figure
from ...run import Run
from ...vision.figures import examples

_MOST_LAYERS = 8


@torch.no_grad()
def show_routing(run: Run, model: Any, samples: Sequence[Sample]) -> None:
    """Add `routing` to the report. `model` is the script's `Classifier`."""
    chosen, batch = on_main(lambda: examples(samples, model.card.view))
    if chosen and model.mixtures:
        model(model.normalize(batch["pixels"].to(run.accelerator.device)))  # on all ranks: they hold the experts
        choices = {name: moe.chosen[:, 0].view(len(chosen), -1) for name, moe in model.mixtures.items()}
        run.illustrate(lambda: routing(chosen, batch["pixels"], choices, model.counts().shape[2]))


def routing(samples: Sequence[Sample], pixels: Tensor, choices: Mapping[str, Tensor], experts: int) -> Figure:
    """For each block, every token's expert: [images, tokens], with any class tokens first."""
    photos, names = [as_image(x) for x in pixels], list(choices)
    palette = torch.tensor([ImageColor.getrgb(colour(expert)) for expert in range(experts)], dtype=torch.uint8)
    columns = {"picture": [picture(photo, name=s.name) for photo, s in zip(photos, samples, strict=True)]}
    for name in names[:: math.ceil(len(names) / _MOST_LAYERS)]:
        side = math.isqrt(choices[name].shape[1])
        grids = palette[choices[name][:, -side * side :].cpu().unflatten(1, (side, side))]
        tints = (Image.fromarray(grid.numpy()).resize(photos[0].size, Image.Resampling.NEAREST) for grid in grids)
        greys = (photo.convert("L").convert("RGB") for photo in photos)
        columns[f"block {name}"] = [picture(Image.blend(*pair, 0.6)) for pair in zip(greys, tints, strict=True)]
    grid = table(list(columns), zip(*columns.values(), strict=True), "pictures")
    body = tag("div", legend([f"expert {expert}" for expert in range(experts)]), grid)
    caption = "Each patch is tinted by the expert that it chose first. "
    caption += "Among the curves, load/BLOCK is each expert's share of that block's tokens."
    return Figure("Patches and their experts", caption, body)
