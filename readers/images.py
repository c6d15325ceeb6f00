"""Decoding pictures into what a viewer shows: upright, 8-bit RGB, on white."""

import io
import logging
import math
import re
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps, TiffImagePlugin, UnidentifiedImageError

from common.config import RunConfig, setting
from common.errors import Unreadable, UsageError, raise_if_out_of_memory
from readers.index import Index
from readers.reading import tell
from readers.samples import Memory, Sample, raise_unless_damaged, unreadable

IMAGE_EXTENSIONS = (
    *(".jpg", ".png", ".webp", ".tif", ".jpeg", ".jpe", ".jfif", ".mpo", ".apng", ".gif", ".bmp", ".tiff"),
    *(".avif", ".heic", ".heif", ".jp2", ".j2k", ".jpx", ".ppm", ".pgm", ".pbm", ".pnm", ".tga"),
)
MAX_PIXELS = 150_000_000
MAX_ASPECT = 200  # resizing the short side of a thinner strip would make it enormous
_THUMBNAIL_PIXELS, _THUMBNAILS_KEPT = 32 * 32, 60_000  # about 300 MB
_TOO_LARGE = f"more than the limit of {MAX_PIXELS:,} pixels"


@dataclass
class ImageConfig(RunConfig):
    """The flags of every script that reads pictures."""

    # Empty: the nominal range of a file's type. None: judged anew for each set, and for each picture of floats.
    pixel_range: list[float] | None = setting(
        [], "Black and white in pictures of over 8 bits, such as 0 4095 (default: from --data)", group="Data", was=None
    )

    def check(self) -> None:
        super().check()
        if self.pixel_range and (len(self.pixel_range) != 2 or self.pixel_range[0] >= self.pixel_range[1]):
            raise UsageError("--pixel_range takes the value of black and a larger one of white, such as 0 4095.")


_launch: ContextVar[ImageConfig | None] = ContextVar("launch", default=None)


@contextmanager
def one_scale(cfg: ImageConfig) -> Iterator[None]:
    """Every `ImageSet` that is made within the block has the --pixel_range of `cfg`, also one that is chosen later."""
    token = _launch.set(cfg)
    try:
        yield
    finally:
        _launch.reset(token)


def current_range() -> list[float] | None:
    cfg = _launch.get()
    return cfg.pixel_range if cfg else None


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
        self._range = current_range()
        self._twelve_bits = self._range is None and _holds_twelve_bits(samples)
        if self._range is not None and isinstance(samples, Index):
            _check_range(samples, self._range)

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
        with picture_file(sample) as file:
            return decode_image(file, self._min_side, self._range, self._twelve_bits)


@contextmanager
def picture_file(sample: Sample) -> Iterator[BinaryIO]:
    """Any error within the block makes the sample `Unreadable`."""
    try:
        with sample.open() as file:
            yield file
    except UnidentifiedImageError:
        raise Unreadable(sample.file, "not a picture in a known format" if sample.size else "empty file") from None
    except Exception as error:  # decoders fail on damaged files in every way imaginable
        raise unreadable(error, sample.file) from None


def decode_image(
    file: BinaryIO, min_side: int | None = None, pixel_range: Sequence[float] | None = None, twelve_bits: bool = False
) -> Image.Image:
    """The first frame. With `min_side`, a large JPEG is decoded at a reduced size, which is much faster.

    `pixel_range` is as in `ImageConfig`. Without one, `twelve_bits` makes 4,095 white in a 16-bit picture.
    """
    _set_up_pillow()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about sizes checked here, and odd metadata
        try:
            image: Image.Image = Image.open(file)
        except Image.DecompressionBombError:
            raise ValueError(_TOO_LARGE) from None
        except UnidentifiedImageError:
            if reason := _unsupported_tiff(file):
                raise ValueError(reason) from None
            raise
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(_TOO_LARGE)
        if max(image.size) > MAX_ASPECT * min(image.size):
            raise ValueError(f"thinner than the limit of 1:{MAX_ASPECT}")
        if min_side:
            image.draft(None, (min_side, min_side))
        deep_colour = _is_deep_colour(image)
        image.load()
        if twelve_bits:
            image = _as_twelve_bits(file, image, deep_colour and (image.format, image.mode) != ("PNG", "RGBA"))
        elif deep_colour and pixel_range and tuple(pixel_range) != (0, _SIXTEEN_BITS):  # else the high bytes will do
            bands = np.array(image)
            bands[..., :3] = _scaled(_deep_colours(file, image), *pixel_range)
            image.paste(Image.fromarray(bands))
        if _has_fourth_band(image):
            image = image.convert("RGB")
        try:
            ImageOps.exif_transpose(image, in_place=True)
        except Exception as error:  # a viewer shows a picture whose EXIF block is broken, too
            raise_if_out_of_memory(error)
        return _to_rgb(image, pixel_range)


@cache
def _set_up_pillow() -> None:
    logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)  # it reports what `_unsupported_tiff` explains
    with suppress(ImportError):  # without it, HEIC files are listed as unreadable
        import pi_heif

        pi_heif.register_heif_opener()


def _to_rgb(image: Image.Image, pixel_range: Sequence[float] | None) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bit(image, pixel_range)
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        with suppress(ImageCms.PyCMSError):  # inks have no fixed colour; the profile says what they look like
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _to_8_bit(image: Image.Image, pixel_range: Sequence[float] | None) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    raw = np.asarray(image)
    values = raw.astype(np.float32)
    black, white = pixel_range or (0, 1 if image.mode == "F" else _SIXTEEN_BITS)
    if pixel_range is None:
        values = np.nan_to_num(values, posinf=0, neginf=0)
        if values.min() < black or values.max() > white:
            black, white = float(values.min()), float(values.max())
    grey = _scaled(values, black, white)
    if "transparency" in image.info:
        grey[raw == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    values = np.nan_to_num(values.astype(np.float32), nan=black).clip(black, white)
    return np.rint((values - black) * (255 / ((white - black) or 1))).astype(np.uint8)


# Pictures with more than 8 bits or more than three bands, as microscopes and satellites make them

_TWELVE_BITS, _SIXTEEN_BITS = 4095, 65535
_LOOKED_AT, _MEASURED = 8, 200  # samples: of any set, and of training pictures that have more than 8 bits
_NO_DATA = 1e30  # GIS tools mark gaps with the largest floats
_MAY_BE_DEEP = (".png", ".tif", ".tiff", ".pgm", ".jp2")
_BITS, _BANDS, _EXTRA, _FORMAT = 258, 277, 338, 339  # TIFF tags
_said: set[tuple[str, str]] = set()


class Values(NamedTuple):
    """Those that occur in some pictures of more than 8 bits."""

    low: float
    high: float
    whole: bool  # whether the pictures hold whole numbers

    @property
    def pixel_range(self) -> list[float]:
        """All that their bits can hold, 0 to 1 for floats that use much of that, and else just what occurs."""
        if self.whole and self.low >= 0 and self.high <= _SIXTEEN_BITS:
            return [0.0, 2.0 ** max(8, int(self.high).bit_length()) - 1]
        if self.low >= 0 and 0.25 < self.high <= 1:
            return [0.0, 1.0]
        return [self.low, self.high if self.high > self.low else self.low + max(1, abs(self.low))]

    def fit_into(self, black: float, white: float) -> bool:
        """A tenth more is allowed, since a range is found from some of the pictures."""
        return max(black - self.low, self.high - white) <= (white - black) / 10


def training_values(samples: Index) -> Values | None:
    """None if they have 8 bits, or if they mix 16 bits with floats up to 1, which share no scale."""
    found = _values(samples, _LOOKED_AT) and _values(samples, _MEASURED)
    if len(found) == 2 and found[0].fit_into(0, 1):
        return None
    return Values(min(x.low for x in found), max(x.high for x in found), found[0].whole) if found else None


def _values(samples: Index, most: int) -> list[Values]:
    """In so many of the samples: of the floats, if there are any, and then of the whole numbers."""

    def measure() -> list[Values]:
        kinds: dict[bool, Values] = {}
        for sample in samples[:: math.ceil(len(samples) / most) or 1]:
            try:
                if new := _values_in(sample):
                    old = kinds.get(new.whole, new)
                    kinds[new.whole] = Values(min(old.low, new.low), max(old.high, new.high), new.whole)
            except Exception as error:  # a bad file is listed when its turn comes
                raise_unless_damaged(error, sample.file)
        return [kinds[whole] for whole in sorted(kinds)]

    return [Values(*each) for each in samples.remember(f"values of {most}", measure)]


def _values_in(sample: Sample) -> Values | None:
    name = sample.name.lower()
    if name.endswith(IMAGE_EXTENSIONS) and not name.endswith((*_MAY_BE_DEEP, ".pnm", ".j2k", ".jpx")):
        return None
    with warnings.catch_warnings(action="ignore"), sample.open() as file:
        image = Image.open(file)
        deep_colour = _is_deep_colour(image)
        if image.width * image.height > MAX_PIXELS:
            return None
        _mention_fourth_band(sample, image)
        if not deep_colour and not image.mode.startswith(("I", "F")):
            return None
        values = _deep_colours(file, image) if deep_colour else np.asarray(image)
    if image.mode == "F":
        values = values[np.abs(values) < _NO_DATA]
    return Values(float(str(values.min())), float(str(values.max())), image.mode != "F") if values.size else None


def _check_range(samples: Index, pixel_range: Sequence[float]) -> None:
    """Pictures that do not suit it may be of another camera, or just unusual. Only their user knows."""
    for values in _values(samples, _LOOKED_AT):
        black, white = pixel_range or (0, _SIXTEEN_BITS if values.whole else 1)
        dark = not pixel_range and values.high < white / 4
        if dark or not values.fit_into(black, white):
            found = f"values from {values.low:g} to {values.high:g}, where {black:g} is black and {white:g} white"
            _warn(samples[0], f"{found}. If they have another scale, give it as --pixel_range")


def _mention_fourth_band(sample: Sample, image: Image.Image) -> None:
    if _has_fourth_band(image):
        _warn(sample, "a fourth band that looks like data rather than alpha, so it is dropped")


def _warn(sample: Sample, oddity: str) -> None:
    if (topic := (sample.store.root, oddity[-20:])) not in _said:
        _said.add(topic)
        tell(f"warning: pictures such as {sample.file} have {oddity}")


def _is_deep_colour(image: Image.Image) -> bool:
    """Whether Pillow will keep only the high byte of each value. Ask before the picture is loaded."""
    coloured = image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA")
    return coloured and bool(re.search("RGB.?;16[BLN]", str(getattr(image, "tile", ""))))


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


def _has_fourth_band(image: Image.Image) -> bool:
    """GIS tools tag infrared as alpha. Real alpha is mostly clear or opaque, or else even."""
    if image.mode != "RGBA" or getattr(image, "tag_v2", {}).get(_EXTRA, (0,))[0] != 2:  # a TIFF's unassociated alpha
        return False
    counts = np.array(image.getchannel("A").histogram())
    return bool(np.count_nonzero(counts) > 8 and 2 * (counts[0] + counts[255]) < counts.sum())


def _unsupported_tiff(file: BinaryIO) -> str | None:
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


# Without a --pixel_range, as in runs that began before there was one


def _holds_twelve_bits(samples: Sequence[Sample]) -> bool:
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
        if sample.name.lower().endswith(_MAY_BE_DEEP):
            try:
                if peak := _look_at(sample):
                    peaks.append((peak, sample))
            except Exception as error:  # a bad file is listed when its turn comes
                raise_unless_damaged(error, sample.file)
    highest, brightest = max(peaks, key=lambda pair: pair[0], default=(0, None))
    twelve_bits = highest <= _TWELVE_BITS and 2 * len(peaks) > len(chosen)
    if brightest and twelve_bits:
        _warn(brightest, "16 bits but no value above 4,095, so they are read as 12-bit pictures")
    elif brightest and highest < 1 << 14:
        _warn(brightest, f"16 bits but no value above {highest:,}, so they will be dark. Scale them up")
    return twelve_bits


def _look_at(sample: Sample) -> int | None:
    """The largest value of a 16-bit picture, to within 256. None for other pictures."""
    with warnings.catch_warnings(action="ignore"), sample.open() as file:
        image = Image.open(file)
        deep_colour = _is_deep_colour(image) and (image.format, image.mode) != ("PNG", "RGBA")
        if image.width * image.height > MAX_PIXELS:
            return None
        _mention_fourth_band(sample, image)
        if deep_colour:
            return int(np.asarray(image)[..., :3].max()) * 256 + 255
        return int(np.asarray(image).max()) if image.mode.startswith("I") else None


def _as_twelve_bits(file: BinaryIO, image: Image.Image, deep_colour: bool) -> Image.Image:
    """A loaded 16-bit picture in 8 bits, with 4,095 as white. Any other, or one with larger values, stays as it is."""
    if not deep_colour and not image.mode.startswith("I"):
        return image
    values = _deep_colours(file, image) if deep_colour else np.asarray(image)
    if values.min() < 0 or values.max() > _TWELVE_BITS:
        return image
    scaled = Image.fromarray(np.rint(values * (255 / _TWELVE_BITS)).astype(np.uint8))
    scaled.info["exif"] = image.info.get("exif", b"")
    return scaled


# For demos


def digits() -> list[Sample]:
    """scikit-learn's 1,797 handwritten digits (E. Alpaydin and C. Kaynak, UCI)."""
    from sklearn.datasets import load_digits

    data, contents = load_digits(), []
    for pixels in data.images:
        buffer = io.BytesIO()
        Image.fromarray((255 - pixels * 255 / 16).astype(np.uint8)).save(buffer, "BMP")
        contents.append(buffer.getvalue())
    store = Memory("digits", contents)
    return [Sample(f"{i}.bmp", store, str(label), None, len(contents[i]), i) for i, label in enumerate(data.target)]
