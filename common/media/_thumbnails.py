"""Samples as small pictures in the report."""

import os
from typing import Any

from PIL import Image, ImageOps

from ..data.samples import Sample
from ..errors import Unreadable
from ..report._html import picture
from .images import ImageSet


def caption_of(sample: Sample) -> str:
    return sample.label or os.path.basename(sample.name)


def thumbnail(sample: Sample, before: str = "") -> str:
    def square(image: Image.Image) -> dict[str, Any]:
        return {"image": ImageOps.fit(image, (side := min(112, *image.size), side))}

    try:
        return picture(ImageSet([sample], square, min_side=112)[0]["image"], before + caption_of(sample), sample.name)
    except Unreadable:
        return sample.name
