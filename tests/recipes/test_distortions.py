import colorsys

import numpy as np
import pytest
import torch
from helpers import picture
from PIL import Image
from scipy import ndimage

from readers.augment import to_tensor
from recipes import reiqa
from recipes.reiqa import DISTORTIONS, distort

GREY = torch.full((3, 200, 200), 128, dtype=torch.uint8)


@pytest.fixture(scope="module")
def photo(tmp_path_factory):
    pixels = to_tensor(Image.open(picture(tmp_path_factory.mktemp("photo") / "x.png")).resize((128, 96)))
    grain = torch.randint(-12, 12, (96, 128), generator=torch.Generator().manual_seed(0))
    return (pixels + grain).clamp(0, 255).to(torch.uint8)


def test_there_are_26_kinds_at_five_levels():
    assert len(DISTORTIONS) == 26 and {len(levels) for _, levels in DISTORTIONS.values()} == {5}


@pytest.mark.parametrize("kind", DISTORTIONS)
def test_the_last_level_does_more_harm_than_the_mildest(photo, kind):
    before, mildest = photo.clone(), 2 if kind in ("mean_shift", "contrast") else 0
    harm = [(distort(photo, kind, level).float() - photo).abs().mean() for level in (mildest, 4)]
    assert harm[0] < harm[1] and torch.equal(photo, before)
    for shape in [(3, 2, 2), (3, 5, 60)]:
        tiny = distort(torch.randint(0, 256, shape, dtype=torch.uint8), kind, 4)
        assert tiny.shape == shape and tiny.dtype == torch.uint8


def test_lab(photo):
    red_white_blue = torch.tensor([[1.0, 1, 0], [0, 1, 0], [0, 1, 1]])[:, None]
    expected = torch.tensor([[53.24, 80.09, 67.20], [100, 0, 0], [32.30, 79.19, -107.86]])
    torch.testing.assert_close(reiqa._to_lab(red_white_blue)[:, 0].T, expected, atol=0.05, rtol=0)
    assert torch.equal(distort(photo, "lab_saturation", 0), photo)


def test_sharpening_leaves_a_flat_colour_alone_and_steepens_an_edge():
    """The original converts 0..255 as if it were 0..1, and so ruins both."""
    edge = GREY.clone()
    edge[..., 100:] = 160
    result = distort(edge, "sharpen", 0)[0, 0]
    assert (result[0], result[-1]) == (128, 160) and result[98] < 128 and result[101] > 160


def test_noise_has_the_stated_strength():
    assert (distort(GREY, "white_noise", 4) / 255).var().item() == pytest.approx(0.01, rel=0.03)
    assert (distort(GREY, "multiplicative_noise", 2) / 128).var().item() == pytest.approx(0.01, rel=0.03)
    noisy = Image.fromarray(distort(GREY, "colour_noise", 2).permute(1, 2, 0).numpy()).convert("YCbCr")
    studio = np.asarray(noisy) / 255 * np.array([219, 224, 224]) / 255
    assert studio.var(axis=(0, 1)).tolist() == pytest.approx([0.001] * 3, rel=0.05)
    impulses = distort(GREY, "impulse_noise", 4)
    assert [(impulses == v).float().mean().item() for v in (0, 255)] == pytest.approx([0.015] * 2, abs=0.003)


def test_filters_against_scipy(photo):
    x = photo / 255
    expected = ndimage.gaussian_filter(x.numpy(), (0, 3, 3), mode="nearest", truncate=3)
    np.testing.assert_allclose(reiqa._smooth(x, 3), expected, atol=1e-4)
    boxes = [ndimage.uniform_filter1d(x.numpy(), 12, axis, mode="nearest") for axis in (1, 2)]
    assert min(np.abs(reiqa._motion_blur(x, 12).numpy() - box).max() for box in boxes) < 1e-4
    impulse = torch.zeros(1, 31, 31)
    impulse[0, 15, 15] = 1
    disc = reiqa._lens_blur(impulse, 6)[0]
    assert disc[15, 20].item() == pytest.approx(1 / (36 * np.pi), rel=0.01) and disc[20, 20].abs() < 1e-6


def test_tone_and_colour_curves():
    colour = torch.tensor([200, 120, 40], dtype=torch.uint8)[:, None, None]
    hue, saturation, value = colorsys.rgb_to_hsv(200, 120, 40)
    expected = colorsys.hsv_to_rgb(hue, 0.4 * saturation, value)
    assert distort(colour, "hsv_saturation", 0).flatten().tolist() == pytest.approx(expected, abs=0.5)
    assert distort(GREY, "darken", 3)[0, 0, 0] == 77 and distort(GREY, "mean_shift", 0)[0, 0, 0] == 166
    assert reiqa._contrast(torch.tensor([0.3, 0.7]), 0.3).tolist() == pytest.approx([0.175, 0.825])


def test_a_window_gets_its_share_of_the_blocks():
    touched = [(distort(GREY, "colour_blocks", 0, share=0.25) != 128).any() for _ in range(300)]
    assert np.mean(touched) == pytest.approx(1 - 0.75**2, abs=0.08)
