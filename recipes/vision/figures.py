"""Pictures in the report: thumbnails, and the figures for `Run.illustrate` that any image recipe can use."""

import base64
import io
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from markupsafe import Markup
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import default_collate

from common.errors import Unreadable
from common.orders import Batch
from common.run.report import Figure, table, tag
from readers.images import ImageSet
from readers.samples import Sample
from readers.splits import spread

_EXAMPLES, _NEIGHBOURS, _MOST_CLASSES = 6, 7, 25
_SIDE = 112  # of a thumbnail, in pixels


def picture(image: Image.Image, caption: str = "", name: str = "", side: int = _SIDE) -> Markup:
    """Shown `side` pixels wide. `name` appears on hovering."""
    image = image.copy()
    image.thumbnail((side, side))
    kind = "png" if max(image.size) <= 64 else "jpeg"  # a small one will be enlarged, and its flaws with it
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=85)
    source = f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
    img = Markup('<img src="{0}" alt="{1}" title="{1}" width="{2}">').format(source, name, side)
    return tag("figure", img, tag("figcaption", caption) if caption else "")


def as_image(pixels: Tensor) -> Image.Image:
    """From uint8 [3, height, width]."""
    return Image.fromarray(pixels.permute(1, 2, 0).cpu().contiguous().numpy())


def caption_of(sample: Sample) -> str:
    return sample.label or os.path.basename(sample.name)


def thumbnail(sample: Sample, caption: str = "") -> str:
    """The sample's centre, by default above its class or its name. If it cannot be read, its name."""

    def square(image: Image.Image) -> dict[str, Any]:
        side = min(_SIDE, *image.size)
        return {"image": ImageOps.fit(image, (side, side))}

    try:
        image = ImageSet([sample], square, min_side=_SIDE)[0]["image"]
    except Unreadable:
        return sample.name
    return picture(image, caption or caption_of(sample), sample.name)


def examples(samples: Sequence[Sample], view: Callable[[Image.Image], dict[str, Any]]) -> tuple[list[Sample], Batch]:
    """A few readable samples from all classes, and the batch of their views."""
    chosen, items = [], []
    for sample in spread(samples, _EXAMPLES):
        with suppress(Unreadable):
            items.append(ImageSet([sample], view)[0])
            chosen.append(sample)
    return chosen, default_collate(items) if items else {}


def neighbours(samples: Sequence[Sample], rows: Mapping[str, Tensor]) -> Figure:
    """`rows` holds the `index` and the `embedding` of each readable sample."""
    readable = [samples[i] for i in rows["index"].tolist()]
    row_of = {sample.name: row for row, sample in enumerate(readable)}
    x = F.normalize(rows["embedding"].float(), dim=1)
    lines = []
    for query in spread(readable, _EXAMPLES):
        similarity = x @ x[row_of[query.name]]
        similarity[row_of[query.name]] = -2  # below any cosine: a picture is not its own neighbour
        cosines, nearest = similarity.topk(min(_NEIGHBOURS, len(x) - 1))
        pairs = zip(cosines, (readable[row] for row in nearest), strict=True)
        found = [thumbnail(other, f"{cosine:.2f}: {caption_of(other)}") for cosine, other in pairs]
        lines.append([thumbnail(query), *found])
    caption = "Scored pictures, and the others with the most similar embeddings: their cosine, and class or name."
    return Figure("Nearest neighbours", caption, table(["picture", "nearest"], lines, "pictures"))


def confusion(classes: Sequence[str], true: Tensor, predicted: Tensor) -> Figure:
    wrong = torch.cat([true[true != predicted], predicted[true != predicted]])
    shown = wrong.bincount(minlength=len(classes)).argsort(descending=True, stable=True)[:_MOST_CLASSES].sort().values
    rows = []
    for row in shown.tolist():
        counts = predicted[true == row].bincount(minlength=len(classes))
        cells = []
        for count in counts[shown].tolist():
            share = count / max(1, int(counts.sum()))
            style = f"background:rgba(0,114,178,{share**0.7:.2f});color:{'#fff' if share > 0.55 else 'inherit'}"
            cells.append(tag("b", count or Markup("&nbsp;"), style=style))
        rows.append([classes[row], *cells])
    caption = "The pictures by their true class (rows) and the predicted one (columns)."
    if len(classes) > _MOST_CLASSES:
        caption += f" These are the {_MOST_CLASSES} most confused of {len(classes)} classes."
    return Figure("Confusion matrix", caption, table(["", *(classes[i] for i in shown.tolist())], rows, "matrix"))
