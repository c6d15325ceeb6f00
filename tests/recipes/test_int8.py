"""--int8: the quantiser on small graphs, and what a run does with its file."""

import io
import json
import re
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from helpers import ROOT, TINY_CNN, call, fork, make_photos, results
from onnx import numpy_helper
from PIL import Image
from torch import nn

from common.errors import RunError, UsageError
from common.run import feed
from recipes.vision import int8, quantise
from recipes.vision.export import centre_crop

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def serve(content, pixels):
    return onnxruntime.InferenceSession(content).run(None, {"pixels": (pixels / 255).numpy()})


class Uneven(nn.Module):
    """A residual block whose channels differ thirtyfold in size, as a MobileNet's do. One is dead."""

    def __init__(self, activation):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 16, 3, 2, 1), nn.Linear(16 * 8 * 8, 10)
        depthwise = nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=16)
        self.block = nn.Sequential(depthwise, activation, nn.Conv2d(16, 16, (1, 3), padding=(0, 1), groups=2))
        self.last = nn.Sequential(nn.Conv2d(16, 16, 1, groups=16, bias=False), activation)
        self.requires_grad_(False)
        sizes = torch.logspace(0, 1.5, 16)
        for layer in (self.stem, self.block[2]):
            layer.weight *= sizes[:, None, None, None]
        for layer in (depthwise, self.last[0]):
            layer.weight /= sizes[:, None, None, None]
        depthwise.weight[5] = 0
        depthwise.bias[5] = 0.5

    def forward(self, pixels):
        x = self.stem(pixels - 0.5)
        return self.head(self.last(x + self.block(x)).flatten(1))


def traced(module):
    file, names = io.BytesIO(), {"input_names": ["pixels"], "output_names": ["embedding"]}
    torch.onnx.export(module, (torch.zeros(1, 3, 16, 16),), file, dynamo=False, dynamic_axes={"pixels": [0]}, **names)
    return onnx.load_from_string(file.getvalue())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("activation", "integer_layers"), [(nn.ReLU(), 5), (nn.Hardswish(), 0)])
def test_uneven_channels_survive(activation, integer_layers, tmp_path):
    torch.manual_seed(0)
    module, pixels = Uneven(activation), torch.randint(256, (300, 3, 16, 16), dtype=torch.uint8)
    exact = traced(module)
    small = quantise.quantise(exact, pixels[:256])
    onnx.checker.check_model(small, full_check=True)
    expected, found = module(pixels[256:] / 255).numpy(), serve(small.SerializeToString(), pixels[256:])[0]
    assert np.linalg.norm(found - expected) < 0.05 * np.linalg.norm(expected - expected.mean(axis=0))
    assert small.ByteSize() < 0.45 * exact.ByteSize()

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "as_run.onnx")
    onnxruntime.InferenceSession(small.SerializeToString(), options)
    as_run = onnx.load(tmp_path / "as_run.onnx").graph
    kernels = [node for node in as_run.node if node.op_type in ("QLinearConv", "QGemm")]
    assert len(kernels) == integer_layers
    stored = {x.name: numpy_helper.to_array(x).astype(int) for x in as_run.initializer}
    for node in kernels:  # without VNNI, x86 adds two products with bytes in 16 bits
        assert 2 * 255 * np.abs(stored[node.input[3]]).max() < 2**15


def test_rounding_makes_up_for_its_own_errors():
    inputs = torch.randn(2000, 4) @ torch.randn(4, 32) + 0.1 * torch.randn(2000, 32) + 3
    weights, with_one = 20 * torch.randn(8, 32).clamp(-3, 3), nn.functional.pad(inputs, [0, 1], value=1).double()
    whole, lost = quantise._round_weights(weights[None], (with_one.T @ with_one)[None])
    errors = inputs @ (weights - whole[0]).T - lost
    assert torch.equal(whole, whole.round()) and errors.mean(dim=0).abs().max() < 1e-3
    assert errors.std(dim=0).mean() < 0.5 * (inputs @ (weights - weights.round()).T).std(dim=0).mean()


def test_the_score_without_labels():
    bank, query = torch.tensor([[2.0, 0], [0.6, 0.8], [-1, 0]]), torch.tensor([[3.0, 0]])
    assert int8.neighbour_likeness(bank, query, bank + 0.01, query) == 1
    # The cosines are 1, 0.6 and -1, with a mean of 0.2. This query finds the second.
    assert int8.neighbour_likeness(bank, query, bank, torch.tensor([[0.0, 1]])) == pytest.approx(0.4 / 0.8)


@pytest.fixture(scope="module")
def finished(recipe, tmp_path_factory):
    """A student whose data has a test split, with both files."""
    root = tmp_path_factory.mktemp("int8")
    data = shutil.copytree(recipe.photos, root / "data")
    make_photos(data / "test", 2, seed=2)
    flags = ["--data", data, *TINY_CNN, "--max_steps", 1]
    return recipe.run(root / "run", *flags, "--onnx", "--int8"), flags


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def test_a_students_file_stands_in_for_the_float_one(finished, recipe):
    files = [finished[0] / "model" / name for name in ("model.onnx", "model.int8.onnx")]
    exact, small = map(onnx.load, files)
    assert (small.graph.input, small.graph.output) == (exact.graph.input, exact.graph.output)
    assert small.metadata_props == exact.metadata_props and str(ROOT).encode() not in files[1].read_bytes()
    pixels = torch.stack([centre_crop(Image.open(file), 32) for file in sorted(recipe.photos.glob("val/*/*"))])
    for expected, found in zip(*(serve(file, pixels) for file in files), strict=True):
        assert 0 < np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected - expected.mean(axis=0))
    cost = json.loads((finished[0] / "costs.json").read_text())["files"]["model.int8.onnx"]
    assert cost["megabytes"] == files[1].stat().st_size / 1e6 and cost["scores"] == {"knn_top1": 1}


def blinded(model, pixels):
    stem = next(x for x in model.graph.initializer if list(x.dims[1:2]) == [3] and len(x.dims) == 4)
    stem.raw_data = bytes(len(stem.raw_data))
    return model, pixels


@pytest.mark.parametrize(
    ("spoil", "why", "score"),
    [
        (blinded, "loses more than one point", "0.333"),
        (lambda model, pixels: (model, 0 * pixels), "strays too far", "1.000"),  # so it clips all other pictures
    ],
)
def test_a_bad_file_is_not_kept_and_the_test_split_has_no_say(out, monkeypatch, spoil, why, score):
    """The earlier launch's good file must go too."""
    real, before = quantise.quantise, results(out)
    monkeypatch.setattr(quantise, "quantise", lambda model, pixels: real(*spoil(model, pixels)))
    reason = f"{why}: on 9 validation pictures its knn_top1 is {score}, where model.onnx has 1.000"
    with pytest.raises(RunError, match=reason):
        call("--output_dir", out, "--onnx", "--int8")
    assert [path.name for path in out.glob("model/*onnx*")] == ["model.onnx"] and results(out) == before
    assert "int8" not in (out / "costs.json").read_text()


def test_a_new_export_removes_the_file(finished, out, recipe, capsys):
    recipe.run(out, *finished[1], "--max_steps", 2)
    assert not list(out.glob("model/*onnx*")) and "int8" not in (out / "costs.json").read_text()
    assert "model.int8.onnx is removed, as it held earlier weights. Add --int8" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["model.onnx", "model.int8.onnx"])
def test_another_programs_file_is_left_alone(finished, out, recipe, name):
    (out / "model" / name).write_text("mine")
    with pytest.raises(UsageError, match=f"{name} was written by another program"):
        recipe.run(out, *finished[1], "--max_steps", 2, "--onnx", "--int8")
    assert (out / "model" / name).read_text() == "mine"


def test_a_stop_while_quantising_leaves_the_results(contrast, tmp_path, monkeypatch):
    monkeypatch.setattr(feed.StopRequests, "reason", lambda _: int((tmp_path / "model/model.onnx").exists()))
    with pytest.raises(RunError, match="stopped by the time limit"):
        contrast.run(tmp_path, "--max_steps", 1, "--onnx", "--int8")
    assert results(tmp_path)["finished"] and "knn_top1" in results(tmp_path)["final"]


def test_what_is_refused_before_training(finetune, segment, tmp_path):
    with pytest.raises(UsageError, match="Add --onnx"):
        finetune.run(tmp_path / "run", "--int8")
    with pytest.raises(UsageError, match="cannot score a segmenter"):
        segment.run(tmp_path / "run", "--onnx", "--int8")
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_an_imported_model_is_not_calibrated_on_the_demo(out, recipe):
    (out / "results.json").write_text(json.dumps(results(out) | {"imported": {"name": "UNIC"}}))
    (out / "config.yaml").write_text(re.sub(r"(?m)^data: .*", "data: null", (out / "config.yaml").read_text()))
    (out / "model/model.int8.onnx").unlink()
    with pytest.raises(UsageError, match="an imported model has none"):
        call("--output_dir", out, "--onnx", "--int8")
    call("--output_dir", out, "--onnx", "--int8", "--eval_only", "--data", recipe.photos)
    assert (out / "model/model.int8.onnx").exists()


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "flags", "metric"), [("finetune", [], "top1"), ("contrast", ["--labels", "none"], "neighbour_likeness")]
)
def test_on_two_processes(name, flags, metric, request, tmp_path):
    recipe = request.getfixturevalue(name)
    screen = fork(recipe.flags(tmp_path, *flags, "--max_steps", 1, "--onnx", "--int8"), 2, script=recipe.script)
    assert re.search(rf"wrote \S+model.int8.onnx: on 9 validation pictures its {metric} is [\d.]+", screen)
    assert not (tmp_path / "costs.json").exists()
