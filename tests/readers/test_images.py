"""Pictures read as a viewer shows them."""

import io
import pickle
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, picture
from PIL import Image

from common.config import parse
from common.errors import Unreadable, UsageError
from readers import images
from readers.images import IMAGE_EXTENSIONS, ImageConfig, ImageSet, decode_image, one_scale, training_values
from readers.sources import read_source


def read(path):
    with open(path, "rb") as file:
        return np.asarray(decode_image(file)).astype(float)


def through(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return np.asarray(decode_image(buffer))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "PPM"])
def test_16_bit_is_scaled_not_clipped(kind):
    ramp = Image.fromarray(np.array([[0, 257, 128 * 257, 65535]], dtype=np.uint16))
    assert through(ramp, kind)[0, :, 0].tolist() == [0, 1, 128, 255]


def grey_png(values):
    buffer = io.BytesIO()
    Image.fromarray(values[0]).save(buffer, "PNG")
    return buffer.getvalue()


def deep_png(values):
    """Pillow cannot write 16-bit colour."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    head = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2 if values.shape[2] == 3 else 6, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", head) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def band_tiff(values, deflate=False):
    """[height, width, bands], in one strip."""
    height, width, bands = values.shape
    data = zlib.compress(values.tobytes()) if deflate else values.tobytes()
    tags = {256: width, 257: height, 258: 8 * values.itemsize, 259: 8 if deflate else 1, 262: 2 if bands == 3 else 1}
    tags |= {273: 8, 277: bands, 278: height, 279: len(data), 339: 3 if values.dtype.kind == "f" else 1}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("write", [grey_png, deep_png, band_tiff, lambda values: band_tiff(values, deflate=True)])
def test_a_run_that_was_stored_without_a_range_judges_each_set(tmp_path, write):
    def first_picture():
        pictures = ImageSet(read_source(str(tmp_path), IMAGE_EXTENSIONS), lambda image: {"x": np.asarray(image)})
        return pictures[0]["x"].reshape(2, 3, -1)[..., 0].tolist()

    values = np.array([[[0, 273, 4095], [1365, 2730, 819]]], "<u2")
    (tmp_path / "a.tif").write_bytes(write(values))
    assert first_picture() == [[0, 17, 255], [85, 170, 51]]
    (tmp_path / "b.tif").write_bytes(write(values * 16))
    np.testing.assert_allclose(first_picture(), values[0] / 257, atol=1)


def stored(folder, write, *pictures):
    folder.mkdir()
    for number, values in enumerate(pictures):
        (folder / f"{number:02}.tif").write_bytes(write(values))
    return read_source(str(folder), IMAGE_EXTENSIONS)


def shown(samples, pixel_range):
    """The first band of each. The set is read outside the block, from a copy, as a loader worker does it."""
    with one_scale(ImageConfig(pixel_range=pixel_range)):
        pictures = pickle.loads(pickle.dumps(ImageSet(samples, as_pixels)))
    return [pictures[i]["x"][0, :, 0].tolist() for i in range(len(samples))]


def as_pixels(image):
    return {"x": np.asarray(image)}


@pytest.mark.parametrize("bits", [8, 10, 12, 13, 14, 16])
@pytest.mark.parametrize("write", [grey_png, deep_png, band_tiff])
def test_the_bits_in_use_span_the_range_and_a_dark_picture_stays_dark_wherever_it_is(tmp_path, write, bits):
    white = 2**bits - 1
    bright, dark = (np.rint(white * np.array([[[0, 0.2, 0.8]]]) / by).astype("<u2") for by in (1, 17))
    if write is not grey_png:  # three pixels, and not three bands
        bright, dark = (np.repeat(values.reshape(1, 3, 1), 3, axis=2) for values in (bright, dark))
    train = stored(tmp_path / "train", write, *[dark] * 29, bright)  # a first look misses the last
    assert training_values(train).pixel_range == [0, white]
    assert shown(train, [0, white])[-2:] == [[0, 3, 12], [0, 51, 204]]
    assert shown(stored(tmp_path / "new", write, dark), [0, white]) == [[0, 3, 12]]


def test_deep_colour_keeps_its_alpha(tmp_path):
    samples = stored(tmp_path / "a", deep_png, np.array([[[341, 0, 1023, 65535], [0, 0, 0, 0]]], "<u2"))
    assert training_values(samples).pixel_range == [0, 1023] and shown(samples, [0, 1023]) == [[85, 255]]


@pytest.mark.parametrize(
    ("kind", "first", "second", "expected"),
    [
        ("<f4", [-100, 0, np.nan], [0, 400, -3.4e38], [[0, 51, 0], [51, 255, 0]]),
        ("<f4", [0.2, 0.2, 0.4], [0.2, 0.6, 0.8], [[51, 51, 102], [51, 153, 204]]),
        ("<f4", [0, 0.002, 0.004], [0, 0.01, np.inf], [[0, 51, 102], [0, 255, 255]]),
        ("<i4", [-1000, -200, -200], [-200, 600, 3000], [[0, 51, 51], [51, 102, 255]]),
    ],
)
def test_measurements_share_one_scale(tmp_path, kind, first, second, expected):
    for name, values in [("a", first), ("b", second)]:
        Image.fromarray(np.array([values], kind)).save(tmp_path / f"{name}.tif")
    samples = read_source(str(tmp_path), IMAGE_EXTENSIONS)
    assert shown(samples, training_values(samples).pixel_range) == expected


def test_pictures_that_do_not_suit_the_scale_keep_it_and_are_named_once(tmp_path, capsys):
    samples = stored(tmp_path / "a", grey_png, np.array([[[0, 341, 4095]]], "<u2"))
    assert shown(samples, [0, 4095]) == [[0, 21, 255]] and "warning" not in capsys.readouterr().out
    assert shown(samples, [0, 1023]) == shown(samples, [0, 1023]) == [[0, 85, 255]]
    assert capsys.readouterr().out.count("give it as --pixel_range") == 1
    assert shown(stored(tmp_path / "b", grey_png, np.array([[[0, 4095]]], "<u2")), []) == [[0, 16]]
    assert "values from 0 to 4095, where 0 is black and 65535 white" in capsys.readouterr().out


@pytest.mark.parametrize("wrong", [["4095"], ["9", "1"], ["0", "1", "2"]])
def test_a_range_has_two_rising_values(wrong):
    with pytest.raises(UsageError, match="such as 0 4095"):
        parse(ImageConfig, ["--pixel_range", *wrong])


def test_infrared_that_is_tagged_as_alpha_is_dropped():
    bands = np.random.RandomState(0).randint(0, 256, (16, 16, 4), np.uint8)
    assert np.array_equal(through(Image.fromarray(bands), "TIFF"), bands[..., :3])
    bands[:8, :, 3], bands[8:14, :, 3] = 0, 255  # a cut-out with a soft edge
    assert (through(Image.fromarray(bands), "TIFF")[:8] == 255).all()


def test_other_tiffs_name_their_bands_and_depth():
    for bands, kind, reason in [(13, "<u2", "13 bands of 16-bit unsigned"), (3, "<f4", "3 bands of 32-bit float")]:
        with pytest.raises(ValueError, match=reason):
            decode_image(io.BytesIO(band_tiff(np.ones((4, 4, bands), kind))))


def test_without_a_range_floats_span_0_to_1_or_are_stretched():
    for values in ([0, 0.2, 1], [-100, -60, 100]):
        assert through(Image.fromarray(np.array([values], dtype=np.float32)), "TIFF")[0, :, 0].tolist() == [0, 51, 255]


def test_transparency_shows_white():
    rgba = Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [9, 9, 9, 255]]], dtype=np.uint8))
    assert through(rgba, "PNG")[0, :, 0].tolist() == [255, 127, 9]
    grey = Image.fromarray(np.array([[0, 2570]], dtype=np.uint16))
    assert through(grey, "PNG", transparency=0)[0, :, 0].tolist() == [255, 10]


def test_cmyk():
    np.testing.assert_allclose(through(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")[0, 0], [255, 0, 0], atol=2)


def test_exif_rotation():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned a quarter clockwise
    stored = Image.fromarray(np.array([[1, 2, 3], [4, 5, 6]], dtype=np.uint8))
    for kind in ("PNG", "TIFF"):
        assert through(stored, kind, exif=exif)[..., 0].tolist() == [[4, 1], [5, 2], [6, 3]]


def test_heic():
    left_red_right_blue = read(ROOT / "tests/files/red_blue.heic")
    np.testing.assert_allclose(left_red_right_blue[16, [8, 56]], [[255, 0, 0], [0, 0, 255]], atol=6)


def test_a_large_jpeg_is_decoded_smaller_but_not_too_small(tmp_path):
    with picture(tmp_path / "large.jpg", size=(1600, 1000)).open("rb") as file:
        assert decode_image(file, min_side=200).size == (400, 250)


def test_unusable_files_say_why(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 50_000)
    whole = picture(tmp_path / "truncated.jpg", size=(200, 200))
    whole.write_bytes(whole.read_bytes()[:1500])
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "text.png").write_text("<html>")
    (tmp_path / "link.jpg").symlink_to("nowhere")
    picture(tmp_path / "huge.png", size=(300, 300))
    picture(tmp_path / "thin.png", size=(900, 2))
    reasons = {"truncated": "truncated", "empty": "empty file", "text": "not a picture", "link": "No such file"}
    reasons |= {"huge": "limit of .* pixels", "thin": "limit of 1:200"}
    pictures = ImageSet(read_source(str(tmp_path), IMAGE_EXTENSIONS), lambda image: {})
    assert len(pictures) == len(reasons)
    for index, sample in enumerate(pictures.samples):
        with pytest.raises(Unreadable, match=reasons[sample.name[:-4]]):
            pictures[index]


@pytest.fixture
def formats(real_data):
    return real_data / "image-formats"


def test_every_real_format_is_found_and_read(formats):
    files = {path for path in formats.rglob("*") if path.is_file() and path.suffix not in (".txt", ".md")}
    assert {Path(sample.file) for sample in read_source(str(formats), IMAGE_EXTENSIONS)} == files
    for path in files:
        pixels = read(path)
        assert pixels.shape[2] == 3 and pixels.min() < 250, path


def test_all_eight_orientations_come_out_upright(formats):
    for path in (formats / "exif-orientation").glob("*.jpg"):
        upright = read(path.with_name(path.name.split("_")[0] + "_1.jpg"))
        assert np.abs(read(path) - upright).mean() < 4, path


@pytest.mark.parametrize(
    ("name", "twin", "tolerance"),
    [
        ("pillow/hopper_16bit.pgm", "pillow/hopper_8bit.pgm", 1),
        ("pillow/hopper.Lab.tif", "pillow/hopper.png", 8),
        ("pillow/hopper.avif", "pillow/hopper.png", 8),
        ("pillow/pil_sample_cmyk.jpg", "pillow/pil_sample_rgb.jpg", 30),
        ("pillow/transparent.webp", "pillow/transparent.png", 4),
        ("pillow/16bit.MM.cropped.tif", "pillow/16bit.cropped.jp2", 0.1),
        ("pngsuite/tbwn0g16.png", "pngsuite/tbbn0g04.png", 8),
        ("pngsuite/tbbn3p08.png", "pngsuite/tbrn2c08.png", 1),
        ("avif/fox.profile0.10bpc.yuv420.avif", "avif/fox.profile0.8bpc.yuv420.avif", 4),
    ],
)
def test_odd_encodings_look_like_their_plain_twins(formats, name, twin, tolerance):
    assert np.abs(read(formats / name) - read(formats / twin)).mean() < tolerance
