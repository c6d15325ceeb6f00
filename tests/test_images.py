"""Pictures read as a viewer shows them."""

import io
from pathlib import Path

import numpy as np
import pytest
from helpers import picture
from PIL import Image

from common.data.sources import read_source
from common.errors import Unreadable
from common.media import images
from common.media.images import IMAGE_EXTENSIONS, ImageSet, decode_image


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


def test_floats_span_0_to_1_or_are_stretched():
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
    left_red_right_blue = read(Path(__file__).parent / "files/red_blue.heic")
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
