"""Pictures with more than 8 bits or more than three bands, as microscopes and satellites make them."""

import re
import struct
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, TiffImagePlugin

TWELVE_BITS = 4095
_BITS, _BANDS, _FORMAT = 258, 277, 339  # TIFF tags


def white_of(values: np.ndarray) -> int:
    """Of 16-bit values. Those of a 12-bit sensor would all be nearly black; 8-bit ones that were scaled up are."""
    return TWELVE_BITS if values.max() <= TWELVE_BITS and (values % 257).any() else 65535


def is_deep_colour(image: Image.Image) -> bool:
    """Whether Pillow will keep only the high byte of each value. Ask before the picture is loaded."""
    return image.mode in ("RGB", "RGBA") and bool(re.search(";16[BLN]", str(getattr(image, "tile", ""))))


def deep_colours(file: BinaryIO, high: Image.Image) -> np.ndarray:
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
    if image.format != "TIFF" or image.mode != "RGBA":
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
