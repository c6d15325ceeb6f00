"""Decoding a mask into one integer for each pixel, and writing one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ...data.samples import Sample
from ...errors import Unreadable
from ...files import replacing
from ...media._failures import unreadable
from ...media.images import MAX_PIXELS

# What stands for a class: the stored number or palette index, the grey that is shown, the colour, or dark and light.
Coding = Literal["number", "grey", "colour", "two tones"]
GREY = 0x010101


def open_mask(mask: Sample) -> Image.Image:
    try:
        with mask.open() as file:
            image = Image.open(file)
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(f"more than the limit of {MAX_PIXELS:,} pixels")
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return image
    except UnidentifiedImageError:
        raise Unreadable(mask.file, "not a picture in a known format" if mask.size else "empty file") from None
    except Exception as error:  # decoders fail on damaged files in every way imaginable
        raise unreadable(error, mask.file) from None


def has_numbers(image: Image.Image) -> bool:
    return len(image.getbands()) == 1


def numbers(image: Image.Image) -> np.ndarray:
    """Of an image that `has_numbers`. One bit a pixel is black and white, like any other mask of 0 and 255."""
    return np.asarray(image.convert("L") if image.mode == "1" else image).round().astype(np.int32)


def colours(image: Image.Image) -> np.ndarray:
    """0xRRGGBB. What is fully transparent counts as black, whatever is stored under it."""
    rgba = np.asarray(image.convert("RGBA")).astype(np.int32)
    return (rgba[..., 0] << 16 | rgba[..., 1] << 8 | rgba[..., 2]) * (rgba[..., 3] > 0)


def codes(image: Image.Image, coding: Coding, file: str) -> np.ndarray:
    if coding == "two tones":
        return 255 * (np.asarray(image.convert("L")) > 127).astype(np.int32)
    if coding == "colour":
        return colours(image)
    if has_numbers(image) and (coding == "number" or image.mode != "P"):
        return numbers(image)
    shown = colours(image)
    if (shown % GREY).any():
        raise Unreadable(file, "a mask in colour, whereas the others hold numbers")
    return shown // GREY


def write_mask(path: Path, values: np.ndarray, palette: Sequence[int]) -> None:
    """A PNG of class numbers. With a `palette`, viewers show each number in its colour."""
    image = Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16))
    if palette:
        image.putpalette(b"".join(colour.to_bytes(3) for colour in palette))
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        image.save(temporary, "PNG")
