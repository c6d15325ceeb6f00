"""Pictures with more than 8 bits or more than three bands, as microscopes and satellites make them."""

import re
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, TiffImagePlugin

from ..data._index import Index
from ..data._record import tell
from ..data.samples import Sample
from ._failures import raise_unless_damaged

TWELVE_BITS = 4095
_LOOKED_AT, _LOOKED_AT_PIXELS = 8, 150_000_000
_BITS, _BANDS, _EXTRA, _FORMAT = 258, 277, 338, 339  # TIFF tags
_said: set[tuple[str, str]] = set()


def as_twelve_bits(file: BinaryIO, image: Image.Image, deep_colour: bool) -> Image.Image:
    """A loaded 16-bit picture in 8 bits, with 4,095 as white. Any other, or one with larger values, stays as it is."""
    if not deep_colour and not image.mode.startswith("I"):
        return image
    values = _deep_colours(file, image) if deep_colour else np.asarray(image)
    if values.min() < 0 or values.max() > TWELVE_BITS:
        return image
    scaled = Image.fromarray(np.rint(values * (255 / TWELVE_BITS)).astype(np.uint8))
    scaled.info["exif"] = image.info.get("exif", b"")
    return scaled


def is_deep_colour(image: Image.Image) -> bool:
    """Whether Pillow will keep only the high byte of each value. Ask before the picture is loaded."""
    coloured = (image.format, image.mode) in (("PNG", "RGB"), ("TIFF", "RGB"), ("TIFF", "RGBA"))
    return coloured and bool(re.search(";16[BLN]", str(getattr(image, "tile", ""))))


def _deep_colours(file: BinaryIO, high: Image.Image) -> np.ndarray:
    """The whole values of such a picture: told the opposite byte order, Pillow decodes the low bytes."""
    low = Image.open(file)

    def swapped(mode: str) -> str:
        return re.sub(";16(.)", lambda order: ";16L" if order[1] == "B" else ";16B", mode)

    tiles: list[Any] = low.tile
    for number, tile in enumerate(tiles):
        args = swapped(tile.args) if isinstance(tile.args, str) else (swapped(tile.args[0]), *tile.args[1:])
        tiles[number] = type(tile)(*tile[:3], args)
    return np.asarray(high)[..., :3].astype(np.uint16) * 256 + np.asarray(low)[..., :3]


def has_fourth_band(image: Image.Image) -> bool:
    """GIS tools tag infrared as alpha. Real alpha is mostly clear or opaque, or else even."""
    if image.mode != "RGBA" or getattr(image, "tag_v2", {}).get(_EXTRA, (0,))[0] != 2:  # a TIFF's unassociated alpha
        return False
    counts = np.array(image.getchannel("A").histogram())
    return bool(np.count_nonzero(counts) > 8 and 2 * (counts[0] + counts[255]) < counts.sum())


def unsupported_tiff(file: BinaryIO) -> str | None:
    """For a file that Pillow does not recognise: the reason, if it is a TIFF after all."""
    file.seek(0)
    with suppress(SyntaxError, OSError, ValueError, TypeError, KeyError, struct.error):
        head = file.read(8)
        tags = TiffImagePlugin.ImageFileDirectory_v2(head + file.read(8) if b"+" in head[2:4] else head)
        file.seek(tags.next)
        tags.load(file)
        kind = {2: "signed", 3: "float"}.get(tags.get(_FORMAT, (1,))[0], "unsigned")
        return (
            f"a TIFF with {tags.get(_BANDS, 1)} bands of {tags[_BITS][0]}-bit {kind} values, which is not supported: "
            "export one band, or three as 8-bit or 16-bit RGB"
        )
    return None


def holds_twelve_bits(samples: Sequence[Sample]) -> bool:
    """Whether a few of the samples all use only 12 of their 16 bits. One file cannot tell: it may just be dark.

    This also warns of what it finds, which the loader's workers would each do again in every pass.
    """
    few = slice(None, None, len(samples) // _LOOKED_AT + 1)
    if isinstance(samples, Index):  # so that later launches need not fetch them
        return samples.remember("twelve bits", lambda: _are_twelve_bits(samples[few]))
    return isinstance(samples, (list, tuple)) and _are_twelve_bits(samples[few])


def _are_twelve_bits(chosen: Sequence[Sample]) -> bool:
    peaks: list[tuple[int, Sample]] = []
    for sample in chosen:
        if sample.name.lower().endswith((".png", ".tif", ".tiff", ".pgm", ".jp2")):
            try:
                peaks += [(peak, sample)] if (peak := _look_at(sample)) else []
            except Exception as error:  # a bad file is listed when its turn comes
                raise_unless_damaged(error, sample.file)
    highest, brightest = max(peaks, key=lambda pair: pair[0], default=(0, None))
    twelve_bits = highest <= TWELVE_BITS and 2 * len(peaks) > len(chosen)
    if brightest and twelve_bits:
        _warn(brightest, "16 bits but no value above 4,095, so they are read as 12-bit pictures")
    elif brightest and highest < 1 << 14:
        _warn(brightest, f"16 bits but no value above {highest:,}, so they will be dark. Scale them up")
    return twelve_bits


def _look_at(sample: Sample) -> int | None:
    """The largest value of a 16-bit picture, to within 256. None for other pictures."""
    with warnings.catch_warnings(action="ignore"), sample.open() as file:
        image = Image.open(file)
        deep_colour = is_deep_colour(image)
        if image.width * image.height > _LOOKED_AT_PIXELS:
            return None
        if has_fourth_band(image):
            _warn(sample, "a fourth band that looks like data rather than alpha, so it is dropped")
        if deep_colour:
            return int(np.asarray(image)[..., :3].max()) * 256 + 255
        return int(np.asarray(image).max()) if image.mode.startswith("I") else None


def _warn(sample: Sample, oddity: str) -> None:
    if (topic := (sample.store.root, oddity[-20:])) not in _said:
        _said.add(topic)
        tell(f"warning: pictures such as {sample.file} have {oddity}")
