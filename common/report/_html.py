"""HTML in which all text is escaped, unless it is already `Markup`."""

import base64
import io
from collections.abc import Iterable, Sequence
from typing import Any

from markupsafe import Markup
from PIL import Image
from torch import Tensor


def tag(name: str, *content: Any, **attributes: object) -> Markup:
    """In an attribute's name, an underscore stands for a hyphen, and one at the end is dropped."""
    pairs = (Markup(' {}="{}"').format(key.rstrip("_").replace("_", "-"), value) for key, value in attributes.items())
    return Markup("<{0}{1}>{2}</{0}>").format(name, Markup().join(pairs), Markup().join(content))


def table(header: Sequence[object], rows: Iterable[Sequence[object]], kind: str = "") -> Markup:
    head = tag("tr", *(tag("th", cell) for cell in header)) if header else ""
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body, class_=kind), class_="wide")


def picture(image: Image.Image, caption: str = "", name: str = "", side: int = 112) -> Markup:
    """Shown `side` pixels wide. `name` appears on hovering."""
    buffer, image = io.BytesIO(), image.copy()
    image.thumbnail((side, side))
    kind = "png" if max(image.size) <= 64 else "jpeg"  # a small one will be enlarged, and its flaws with it
    image.save(buffer, kind, quality=85)
    source = f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
    img = Markup('<img src="{0}" alt="{1}" title="{1}" width="{2}">').format(source, name, side)
    return tag("figure", img, tag("figcaption", caption) if caption else "")


def as_image(pixels: Tensor) -> Image.Image:
    """From uint8 [3, height, width]."""
    return Image.fromarray(pixels.permute(1, 2, 0).cpu().contiguous().numpy())
