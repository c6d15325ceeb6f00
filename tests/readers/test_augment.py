"""The batched operations against torchvision's, which take one picture at a time."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms.v2 import functional as TF

from readers import augment
from readers.augment import Augment, Blur, Grey, Jitter, RandAugment, Solarize, random_box, resize, to_tensor


@pytest.fixture
def pixels():
    x = torch.randint(0, 256, (24, 3, 20, 20), dtype=torch.uint8)
    x[:, :, 0, :3] = torch.tensor([0, 128, 255], dtype=torch.uint8)  # greys have no hue
    return x


def apply(step, pixels):
    pipeline = Augment(1.0, (step,))
    draws = torch.stack([pipeline.draw() for _ in pixels])
    result = pipeline.colour(pixels, draws)
    assert result.dtype == torch.uint8
    return result.float(), draws[:, 1:]


def test_jitter_with_each_images_own_factors_and_order(pixels):
    result, draws = apply(Jitter(0.4, 0.6, 0.8, 0.4), pixels)
    assert len({tuple(u[4:].argsort().tolist()) for u in draws}) > 8
    for before, after, u in zip(pixels, result, draws, strict=True):
        amounts, x = ((2 * u[:4] - 1) * torch.tensor([0.4, 0.6, 0.8, 0.4])).tolist(), before / 255
        for kind in u[4:].argsort().tolist():
            adjust = [TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue][kind]
            x = adjust(x, amounts[kind] + (kind < 3))
        torch.testing.assert_close(after, 255 * x, atol=0.8, rtol=0)


def test_grey_and_solarize(pixels):
    torch.testing.assert_close(apply(Grey(1), pixels)[0], TF.rgb_to_grayscale(pixels.float(), 3), atol=0.6, rtol=0)
    assert torch.equal(apply(Solarize(1), pixels)[0], TF.solarize(pixels, 128).float())


def test_blur(pixels):
    result, draws = apply(Blur(1, (0.1, 5), taps=9), pixels)
    for before, after, u in zip(pixels, result, draws, strict=True):
        torch.testing.assert_close(after, TF.gaussian_blur(before.float(), 9, 0.1 + 4.9 * u.item()), atol=0.51, rtol=0)


def test_a_blurred_impulse_has_the_drawn_sigma():
    impulses, offsets = torch.zeros(3, 3, 41, 41), torch.arange(41) - 20
    impulses[..., 20, 20] = 255
    blurred = Blur(1, (1, 2))(impulses, torch.tensor([[0.0], [0.5], [1.0]]))[:, 0] / 255
    for profile in (blurred.sum(dim=1), blurred.sum(dim=2)):
        assert (profile * offsets**2).sum(dim=1).sqrt().tolist() == pytest.approx([1, 1.5, 2], abs=0.01)


def test_a_sample_does_not_depend_on_its_batch(pixels):
    pipeline = Augment(1.0, (Jitter(0.8, 0.8, 0.8, 0.2, p=0.8), Blur(0.5), RandAugment(), Grey(0.2), Solarize(0.2)))
    draws, before = torch.stack([pipeline.draw() for _ in pixels]), pixels.clone()
    alone = [pipeline.colour(x[None], u[None]) for x, u in zip(pixels, draws, strict=True)]
    assert torch.equal(pipeline.colour(pixels, draws), torch.cat(alone)) and torch.equal(pixels, before)


def test_each_step_happens_to_its_share():
    result, _ = apply(Solarize(0.3), torch.full((2000, 3, 1, 1), 255, dtype=torch.uint8))
    assert (result == 0).float().mean().item() == pytest.approx(0.3, abs=0.03)


@pytest.mark.parametrize("name", [name for name in RandAugment.ALL if not name.startswith("shear")])
def test_randaugment_operations_against_timms(name):
    from timm.data import auto_augment as timm

    image = Image.fromarray(np.random.RandomState(0).randint(40, 200, (5, 5, 3), dtype=np.uint8)).resize((40, 40))
    options = {"fillcolor": (124, 116, 104), "resample": Image.Resampling.BILINEAR}
    function, amount = {
        "autocontrast": (timm.auto_contrast, ()),
        "colour": (timm.color, (1.9,)),
        "posterize": (timm.posterize, (4,)),
        "solarize": (timm.solarize, (256,)),
        "solarize_add": (timm.solarize_add, (110,)),
        "rotate": (timm.rotate, (-30,)),
        "translate_x": (timm.translate_x_rel, (-0.45,)),
        "translate_y": (timm.translate_y_rel, (-0.45,)),
    }.get(name) or (getattr(timm, name), () if name in ("equalize", "invert") else (1.9,))
    expected = to_tensor(function(image, *amount, **options)).float()
    assert (augment._operate(to_tensor(image), name, 1.0, 1) - expected).abs().mean() < 1.5


def test_shear_has_the_stated_slope():
    line = torch.zeros(3, 41, 41, dtype=torch.uint8)
    line[:, :, 20] = 255
    for name, x in [("shear_x", line), ("shear_y", line.mT)]:
        sheared = augment._operate(x, name, 1.0, 1)[0]
        columns = (sheared if name == "shear_x" else sheared.T).argmax(dim=1)
        assert abs(columns[40] - columns[0]) == 12


@pytest.mark.parametrize("size", [(100, 80), (300, 40)])
def test_crops_are_distributed_like_torchvisions(size):
    ours = np.array([random_box(*size, 0.2) for _ in range(1500)])
    image = Image.new("RGB", size)
    top, left, height, width = np.array([RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in ours]).T
    for mine, theirs in zip(ours.T, (left, top, left + width, top + height), strict=True):
        assert ks_2samp(mine, theirs).statistic < 0.06


def test_half_of_the_crops_are_mirrored():
    ramp = Image.linear_gradient("L").rotate(90).convert("RGB")
    for flip, share in [(True, 0.5), (False, 0)]:
        crops = torch.stack([Augment(0.5, flip=flip).crop(ramp, 8) for _ in range(400)])
        assert (crops[:, 0, 0, 0] > crops[:, 0, 0, -1]).float().mean().item() == pytest.approx(share, abs=0.07)


def test_resize_is_pillows(pixels):
    expected = Image.fromarray(pixels[0].permute(1, 2, 0).numpy()).resize((7, 7), Image.Resampling.BICUBIC)
    torch.testing.assert_close(resize(pixels, 7)[0].float(), to_tensor(expected).float(), atol=1, rtol=0)
