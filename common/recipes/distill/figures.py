"""The report's figure for distillation."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.samples import Sample
from ...report._html import as_image, picture, table
from ...report.markup import Figure
from ...run import Run
from ...vision.embed import CentreCrops
from ...vision.figures import examples


@torch.no_grad()
def patch_figure(cfg: Any, run: Run, model: Any, targets: Any, samples: Sequence[Sample]) -> Figure:
    """`feature_maps` of a few samples, through the script's `Distiller` and `Targets`."""
    sizes = [cfg.image_size, *(teacher.size for teacher in targets.teachers.values())]
    chosen, batch = examples(samples, CentreCrops(sizes))
    pixels = {size: x.to(run.accelerator.device) for size, x in batch["pixels"].items()}
    wanted = targets(targets.raw(pixels))
    _, predictions = model.eval()(pixels[cfg.image_size])
    maps = {name: (t.patch, p.patch) for name, t, p in zip(targets.teachers, wanted, predictions, strict=True)}
    return feature_maps(chosen, pixels[max(sizes)], maps)


def feature_maps(samples: Sequence[Sample], pixels: Tensor, maps: Mapping[str, tuple[Tensor, Tensor]]) -> Figure:
    """For each teacher, its patches and the student's prediction of them: [images, rows, columns, channels]."""
    columns = {"picture": [picture(as_image(x), name=s.name) for x, s in zip(pixels, samples, strict=True)]}
    single = [name for name, (target, _) in maps.items() if target.shape[1] == 1]
    for name, both in maps.items():
        if name in single:
            continue
        target, predicted = ((x - x.mean(dim=(1, 2), keepdim=True)).float().cpu() for x in both)
        axes = F.pad(torch.linalg.svd(target.flatten(1, 2), full_matrices=False).Vh.mT, [0, 3])[:, None, :, :3]
        for title, x in [(name, target @ axes), (f"student as {name}", predicted @ axes)]:
            scale = x.square().mean(dim=(1, 2, 3), keepdim=True).sqrt().clamp_min(1e-6)
            colours = (255 * (1.5 * x / scale).sigmoid()).to(torch.uint8)
            columns[title] = [picture(as_image(grid.permute(2, 0, 1))) for grid in colours]
    caption = (
        "The three directions in which a teacher's patches differ most within each picture, as red, green and blue. "
    )
    caption += "A good student shows the same pattern."
    if single:
        caption += f" Left out, with only one patch at this size: {', '.join(single)}."
    return Figure("Patch features", caption, table(list(columns), zip(*columns.values(), strict=True), "pictures"))
