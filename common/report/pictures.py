"""Figures for `Run.illustrate` that show pictures: views, neighbours, feature maps, routing and clusters."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageColor, ImageOps
from torch import Tensor
from torch.utils.data import default_collate

from ..batches import Batch
from ..errors import Unreadable
from ..media.images import ImageSet
from ..media.samples import Sample
from ..media.splits import spread
from .charts import _colour, _legend
from .markup import Figure, _picture, _table, _tag

_EXAMPLES, _NEIGHBOURS, _PER_CLUSTER, _MOST_FRAMES, _MOST_LAYERS = 6, 7, 8, 1500, 8


def examples(samples: Sequence[Sample], view: Callable[[Image.Image], dict[str, Any]]) -> tuple[list[Sample], Batch]:
    """A few readable samples from all classes, and the batch of their views."""
    chosen, items = [], []
    for sample in spread(samples, _EXAMPLES):
        with suppress(Unreadable):
            items.append(ImageSet([sample], view)[0])
            chosen.append(sample)
    return chosen, default_collate(items) if items else {}


def pairs(samples: Sequence[Sample], view: Any) -> Figure:
    """`view` is a transform whose `finish` turns a batch into views, each with `view.pairs` rows a picture."""
    chosen, batch = examples(samples, view)
    views = [x.unflatten(0, (len(chosen), -1)) for x in view.finish(batch)]
    rows = []
    for i, sample in enumerate(chosen):
        shown = torch.linspace(0, view.pairs - 1, min(4, view.pairs)).long()
        rows.append([_photo(sample), *(_picture(_image(x[i, j])) for j in shown for x in views)])
    names = [f"pair {j + 1}, {side}" for j in range(min(4, view.pairs)) for side in ("query", "key")[: len(views)]]
    caption = "Training pictures, and the views of each that the encoder has to match."
    return Figure("Augmented pairs", caption, _table(["picture", *names], rows, "pictures"))


def neighbours(samples: Sequence[Sample], rows: Mapping[str, Tensor]) -> Figure:
    """`rows` holds the `index` and the `embedding` of each readable sample."""
    known, x = [samples[i] for i in rows["index"].tolist()], F.normalize(rows["embedding"].float(), dim=1)
    place, lines = {id(sample): i for i, sample in enumerate(known)}, []
    for query in spread(known, _EXAMPLES):
        similarity = (x @ x[place[id(query)]]).index_fill(0, torch.tensor(place[id(query)]), -2)
        values, nearest = similarity.topk(min(_NEIGHBOURS, len(x) - 1))
        lines.append([_photo(query), *(_photo(known[i], f"{v:.2f}: ") for v, i in zip(values, nearest, strict=True))])
    caption = "Validation pictures, and the others with the most similar embeddings: their cosine, and class or name."
    return Figure("Nearest neighbours", caption, _table(["picture", "nearest"], lines, "pictures"))


def feature_maps(samples: Sequence[Sample], pixels: Tensor, maps: Mapping[str, tuple[Tensor, Tensor]]) -> Figure:
    """For each teacher, its patches and the student's prediction of them: [images, rows, columns, channels]."""
    columns = {"picture": [_picture(_image(x), name=s.name) for x, s in zip(pixels, samples, strict=True)]}
    single = [name for name, (target, _) in maps.items() if target.shape[1] == 1]
    for name, both in ((name, both) for name, both in maps.items() if name not in single):
        target, predicted = ((x - x.mean(dim=(1, 2), keepdim=True)).float().cpu() for x in both)
        axes = F.pad(torch.linalg.svd(target.flatten(1, 2), full_matrices=False).Vh.mT, [0, 3])[:, None, :, :3]
        for title, x in [(name, target @ axes), (f"student as {name}", predicted @ axes)]:
            scale = x.square().mean(dim=(1, 2, 3), keepdim=True).sqrt().clamp_min(1e-6)
            colours = (255 * (1.5 * x / scale).sigmoid()).to(torch.uint8)
            columns[title] = [_picture(_image(grid.permute(2, 0, 1))) for grid in colours]
    caption = (
        "The three directions in which a teacher's patches differ most within each picture, as red, green and blue. "
    )
    caption += "A good student shows the same pattern."
    caption += f" Left out, with only one patch at this size: {', '.join(single)}." * bool(single)
    return Figure("Patch features", caption, _table(list(columns), zip(*columns.values(), strict=True), "pictures"))


def routing(samples: Sequence[Sample], pixels: Tensor, choices: Mapping[str, Tensor], experts: int) -> Figure:
    """For each block, every token's expert: [images, tokens], with any class tokens first."""
    photos, names = [_image(x) for x in pixels], list(choices)
    palette = torch.tensor([ImageColor.getrgb(_colour(expert)) for expert in range(experts)], dtype=torch.uint8)
    columns = {"picture": [_picture(photo, name=s.name) for photo, s in zip(photos, samples, strict=True)]}
    for name in names[:: math.ceil(len(names) / _MOST_LAYERS)]:
        side = math.isqrt(choices[name].shape[1])
        grids = palette[choices[name][:, -side * side :].cpu().unflatten(1, (side, side))]
        tints = (Image.fromarray(grid.numpy()).resize(photos[0].size, Image.Resampling.NEAREST) for grid in grids)
        greys = (photo.convert("L").convert("RGB") for photo in photos)
        columns[f"block {name}"] = [_picture(Image.blend(*pair, 0.6)) for pair in zip(greys, tints, strict=True)]
    table = _table(list(columns), zip(*columns.values(), strict=True), "pictures")
    body = _tag("div", _legend([f"expert {expert}" for expert in range(experts)]), table)
    return Figure("Patches and their experts", "Each patch is tinted by the expert that it chose first.", body)


def contact_sheets(clips: Any, index: Tensor, cluster: Tensor, confidence: Tensor, count: int) -> Figure:
    """`clips` is a `ClipSet`; the tensors have a row for each of its readable videos."""
    rows, most = [], max(1, min(_PER_CLUSTER, _MOST_FRAMES // count))
    for number in range(count):
        members = index[cluster == number][confidence[cluster == number].argsort(descending=True, stable=True)]
        cells = []
        for i in members[torch.linspace(0, len(members) - 1, min(most, len(members))).long()].tolist():
            with suppress(Unreadable):
                video, sample = clips[i]["video"], clips.samples[i]
                cells.append(_picture(_image(video[:, video.shape[1] // 2]), _caption(sample), sample.name))
        rows.append([f"Cluster {number}: {len(members)} videos", *cells])
    caption = "The middle frames of each cluster's training videos, from its most certain member to its least."
    return Figure("Clusters", caption, _table([], rows, "pictures"))


def _image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).cpu().contiguous().numpy())


def _caption(sample: Sample) -> str:
    return sample.label or os.path.basename(sample.name)


def _photo(sample: Sample, before: str = "") -> str:
    def square(image: Image.Image) -> dict[str, Any]:
        return {"image": ImageOps.fit(image, (side := min(112, *image.size), side))}

    try:
        return _picture(ImageSet([sample], square, min_side=112)[0]["image"], before + _caption(sample), sample.name)
    except Unreadable:
        return sample.name
