"""The table of what models cost."""

import json
import sys
from functools import partial

import pytest
import torch
from torch import nn

from common.config import RunConfig, parse
from common.hardware import make_accelerator
from common.run import Run
from recipes.vision import costs

MULTIPLY_ADDS = 62 * 62 * 300 * 27  # of a `Net` at 64 px


class Net(nn.Module):
    def __init__(self, last=lambda x: x):
        super().__init__()
        self.layers, self.last = nn.Sequential(nn.Conv2d(3, 300, 3), nn.BatchNorm2d(300)), last

    def forward(self, pixels):
        x = self.layers(pixels.float())
        return x.mean(dim=(2, 3)), self.last(x)


@pytest.fixture
def compare(tmp_path):
    def stored(**models):
        cfg = parse(RunConfig, ["--data", "d", "--output_dir", str(tmp_path)])
        with Run(cfg, make_accelerator(cfg)) as run:
            costs.compare(run, models, {"plain": {"knn_top1": 0.5, "loss": 2.0}})
        return json.loads((tmp_path / "costs.json").read_text())["models"]

    return stored


def test_counting_leaves_a_training_model_as_it_is():
    net = Net()
    assert costs.multiply_adds(net, 64) == MULTIPLY_ADDS
    assert net.training and net.layers[0].weight.requires_grad and not net.layers[1].num_batches_tracked


def test_each_time_says_what_measured_it(compare, capfd):
    pytest.importorskip("onnxruntime")
    resampling = partial(nn.functional.interpolate, size=(4, 4), mode="bicubic", antialias=True)  # as a ViT does
    found = compare(plain=(Net(resampling), 64), odd=(Net(torch.lgamma), 64))  # which ONNX lacks
    assert found["plain"].pop("milliseconds") > 0 and found["odd"]["runtime"] == "PyTorch"
    expected = {"image_size": 64, "parameters": 9000, "megabytes": 0.036, "multiply_adds": MULTIPLY_ADDS}
    assert found["plain"] == expected | {"runtime": "onnxruntime", "scores": {"knn_top1": 0.5}}
    screen = capfd.readouterr().out
    assert len(screen.splitlines()) < 12
    assert all(row in screen for row in ("\nsize (MB)", "\nonnxruntime (ms)", "\nPyTorch (ms)"))


def test_without_onnxruntime_pytorch_is_timed(compare, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert compare(plain=(Net(), 64))["plain"]["runtime"] == "PyTorch"


def test_toys_do_not_go_through_onnx(compare):
    assert compare(plain=(Net(), 16))["plain"]["runtime"] == "PyTorch"


def test_a_model_that_fails_does_not_fail_the_run(compare, capsys):
    assert compare(plain=(Net(int), 16)) == {}
    assert "costs could not be measured" in capsys.readouterr().out
