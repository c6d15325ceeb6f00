"""Decoding pictures into what a viewer shows: upright, 8-bit RGB, on white."""

import io
import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from .._memory import raise_if_out_of_memory
from ..data._stores import Memory
from ..data.samples import Sample
from ..errors import Unreadable
from ._depths import as_twelve_bits, has_fourth_band, holds_twelve_bits, is_deep_colour, unsupported_tiff
from ._failures import unreadable

IMAGE_EXTENSIONS = (
    *(".jpg", ".png", ".webp", ".tif", ".jpeg", ".jpe", ".jfif", ".mpo", ".apng", ".gif", ".bmp", ".tiff"),
    *(".avif", ".heic", ".heif", ".jp2", ".j2k", ".jpx", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
)
MAX_PIXELS = 150_000_000
MAX_ASPECT = 200  # resizing the short side of a thinner strip would make it enormous
_THUMBNAIL_PIXELS, _THUMBNAILS_KEPT = 32 * 32, 60_000  # about 300 MB
_TOO_LARGE = f"more than the limit of {MAX_PIXELS:,} pixels"


class ImageSet:
    """A data set for `Run`: `transform(picture)`, plus `label`, the position in `classes` or -1.

    `min_side` promises that the transform needs no more than this many pixels on the short side.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        transform: Callable[[Image.Image], dict[str, Any]],
        classes: Sequence[str] = (),
        min_side: int | None = None,
    ) -> None:
        self.samples, self._transform, self._min_side = samples, transform, min_side
        self._numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
        self._thumbnails: dict[int, Image.Image] = {}
        _set_up_pillow()
        self._twelve_bits = holds_twelve_bits(samples)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self.samples[index]
        image = self._thumbnails.get(index) or self._decode(sample)
        # For a thumbnail, parsing the file costs more than all that is done to its pixels.
        if image.width * image.height <= _THUMBNAIL_PIXELS and len(self._thumbnails) < _THUMBNAILS_KEPT:
            self._thumbnails[index] = image
        image = image.copy() if index in self._thumbnails else image  # a transform may draw on it
        return self._transform(image) | {"label": self._numbers.get(sample.label, -1)}

    def _decode(self, sample: Sample) -> Image.Image:
        try:
            with sample.open() as file:
                return decode_image(file, self._min_side, self._twelve_bits)
        except UnidentifiedImageError:
            raise Unreadable(sample.file, "not a picture in a known format" if sample.size else "empty file") from None
        except Exception as error:  # decoders fail on damaged files in every way imaginable
            raise unreadable(error, sample.file) from None


def decode_image(file: BinaryIO, min_side: int | None = None, twelve_bits: bool = False) -> Image.Image:
    """The first frame. With `min_side`, a large JPEG is decoded at a reduced size, which is much faster.

    With `twelve_bits`, 4,095 is white in a 16-bit picture.
    """
    _set_up_pillow()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about sizes checked here, and odd metadata
        try:
            image: Image.Image = Image.open(file)
        except Image.DecompressionBombError:
            raise ValueError(_TOO_LARGE) from None
        except UnidentifiedImageError:
            if reason := unsupported_tiff(file):
                raise ValueError(reason) from None
            raise
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(_TOO_LARGE)
        if max(image.size) > MAX_ASPECT * min(image.size):
            raise ValueError(f"thinner than the limit of 1:{MAX_ASPECT}")
        if min_side:
            image.draft(None, (min_side, min_side))
        deep_colour = twelve_bits and is_deep_colour(image)
        image.load()
        if twelve_bits:
            image = as_twelve_bits(file, image, deep_colour)
        if has_fourth_band(image):
            image = image.convert("RGB")
        try:
            ImageOps.exif_transpose(image, in_place=True)
        except Exception as error:  # a viewer shows a picture whose EXIF block is broken, too
            raise_if_out_of_memory(error)
        return _to_rgb(image)


def digits() -> list[Sample]:
    """scikit-learn's 1,797 handwritten digits (E. Alpaydin and C. Kaynak, UCI), for demos."""
    from sklearn.datasets import load_digits

    data, contents = load_digits(), []
    for pixels in data.images:
        buffer = io.BytesIO()
        Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8)).save(buffer, "BMP")
        contents.append(buffer.getvalue())
    store = Memory("digits", contents)
    return [Sample(f"{i}.bmp", store, str(label), None, len(contents[i]), i) for i, label in enumerate(data.target)]


@cache
def _set_up_pillow() -> None:
    logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)  # it reports what `unsupported_tiff` explains
    with suppress(ImportError):  # without it, HEIC files are listed as unreadable
        import pi_heif

        pi_heif.register_heif_opener()


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bit(image)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # inks have no fixed colour; the profile says what they look like
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    raw = np.asarray(image)
    values = np.nan_to_num(raw.astype(np.float32), posinf=0, neginf=0)
    black, white = 0.0, 1.0 if image.mode == "F" else 65535.0
    if values.min() < black or values.max() > white:  # measurements without a nominal range: stretch them
        black, white = float(values.min()), float(values.max())
    grey = np.rint((values - black) * (255 / ((white - black) or 1))).astype(np.uint8)
    if "transparency" in image.info:
        grey[raw == image.info["transparency"]] = 255
    return Image.fromarray(grey)
