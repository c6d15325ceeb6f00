"""bf16 on a CPU, where some of PyTorch's convolutions give garbage."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from common.config import RunConfig
from common.hardware import make_accelerator


@pytest.fixture(autouse=True)
def _on_a_cpu():
    if make_accelerator(RunConfig()).device.type != "cpu":
        pytest.skip("about CPUs")


def output_and_gradients(convolve, x, weight, **options):
    x, weight = x.clone().requires_grad_(), weight.clone().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):  # which leaves float64 alone
        y = convolve(x, weight, **options)
    return y, *torch.autograd.grad(y.double().square().sum(), [x, weight])


def assert_near_float64(convolve, x, weight, **options):
    found = output_and_gradients(convolve, x, weight, **options)
    exact = output_and_gradients(convolve, x.double(), weight.double(), **options)
    assert exact[0].dtype == torch.float64
    for low, true in zip(found, exact, strict=True):
        assert (low - true).norm() < 0.03 * true.norm(), (x.shape, weight.shape, options)


@pytest.mark.parametrize(("convolve", "height"), [(F.conv1d, []), (F.conv2d, [1]), (F.conv2d, [9])])
def test_strided_convolutions_over_narrow_maps(convolve, height):
    for width, kernel, stride, channels in itertools.product((1, 2, 3, 12), (2, 3, 7), (2, 4), (3, 64)):
        x, weight = torch.randn(4, channels, *height, width), torch.randn(32, channels, *[kernel] * (1 + len(height)))
        assert_near_float64(convolve, x, weight, stride=stride, padding=kernel // 2)


@pytest.mark.parametrize("padding", [1, "same"])
def test_convolutions_over_few_frames(padding):
    for frames, channels in itertools.product((1, 2), (3, 16)):
        x = torch.randn(7, channels, frames, 3, 4).contiguous(memory_format=torch.channels_last_3d)
        assert_near_float64(F.conv3d, x, torch.randn(32, channels, 3, 3, 3), padding=padding)


def test_other_convolutions_keep_the_speed_of_bf16():
    x, layer = torch.randn(2, 8, 16, 16), torch.nn.Conv2d(8, 8, 3, stride=2)
    with torch.autocast("cpu", torch.bfloat16):
        found = layer(x)
    assert found.equal(F.conv2d(x.bfloat16(), layer.weight.bfloat16(), layer.bias.bfloat16(), stride=2))


def test_compiling_keeps_the_mend():
    x, weight = torch.randn(4, 64, 8, 1), torch.randn(32, 64, 3, 3)
    compiled = torch.compile(lambda x, weight: F.conv2d(x, weight, None, 2, 1), backend="aot_eager")
    assert_near_float64(compiled, x, weight)
