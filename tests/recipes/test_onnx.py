"""Exports away from this project: in onnxruntime, through torch.export, and in libraries that must not misread them."""

import json
import re
import shutil
import sys

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import transformers
from helpers import ROOT, TINY_CNN, call, picture, results, save_timm, snapshot
from PIL import Image

import train_finetune
import train_moe
from common.errors import RunError, UsageError
from recipes.vision.export import centre_crop

ONE_BLOCK = ["--model", "test_vit", "--model_args", "patch_size=4", "embed_dim=8", "depth=1", "num_heads=1"]


def serve(out, pixels, output=0):
    session = onnxruntime.InferenceSession(out / "model/model.onnx")
    return torch.from_numpy(session.run(None, {"pixels": (pixels / 255).numpy()})[output])


def described(out):
    session = onnxruntime.InferenceSession(out / "model/model.onnx")
    metadata = {name: json.loads(text) for name, text in session.get_modelmeta().custom_metadata_map.items()}
    return [output.name for output in session.get_outputs()], metadata["labels"], metadata["preprocessing"]


def test_an_encoder_from_a_finished_run(recipe, tmp_path, capsys):
    data = shutil.copytree(recipe.photos, tmp_path / "data")
    flags = [*TINY_CNN, "--projector", "linear", "--embedding", "projector", "--max_steps", 1]
    out = recipe.run(tmp_path / "run", "--data", data, *flags)
    call("--output_dir", out, "--predict", recipe.photos / "val")
    shutil.rmtree(data)
    before = snapshot(out)
    call("--output_dir", out, "--onnx")
    assert re.search(r"difference from PyTorch is \d.\de-0\d, and onnxruntime takes [\d.]+ ms", capsys.readouterr().out)
    after = snapshot(out)
    assert str(ROOT).encode() not in after.pop("model/model.onnx") and after == before
    pixels = torch.stack([centre_crop(Image.open(file), 32) for file in sorted(recipe.photos.glob("val/*/*"))])
    np.testing.assert_allclose(serve(out, pixels), np.load(out / "embeddings.npy"), atol=1e-4)
    assert described(out)[:2] == (["embedding", "logits"], ["blue", "green", "red"])

    recipe.run(out, *flags, "--max_steps", 2)
    assert not (out / "model/model.onnx").exists() and "held earlier weights" in capsys.readouterr().out


@pytest.mark.parametrize(
    "flags",
    [
        [*ONE_BLOCK, "--top_k", 2, "--shared_expert", "--balance", "bias", "--bias_rate", 0.05],
        pytest.param(["--router", "cosine", "--position_bias", "mlp"], marks=pytest.mark.long),
    ],
)
def test_a_mixture_keeps_its_routing(moe, tmp_path, flags):
    out = moe.run(tmp_path, *flags, "--max_steps", 2, "--onnx", "--int8")
    model = train_moe.load_classifier(out / "model")
    example, free = (model.normalize(torch.zeros(2, 3, 16, 16)),), [{0: torch.export.Dim.DYNAMIC}]
    program, used = torch.export.export(model, example, dynamic_shapes=free).module(), []
    for pixels in (torch.randint(256, (7, 3, 16, 16)), torch.full((1, 3, 16, 16), 255)):
        expected = model(model.normalize(pixels)).logits
        used.append(model.counts()[:, 0] > 0)
        torch.testing.assert_close(program(model.normalize(pixels)).logits, expected)
        torch.testing.assert_close(serve(out, pixels), expected, atol=1e-4, rtol=1e-4)
        embedding = model(model.normalize(pixels)).embedding
        torch.testing.assert_close(serve(out, pixels, 1), embedding, atol=1e-4, rtol=1e-4)
    assert described(out)[:2] == (["logits", "embedding"], ["blue", "green", "red"])
    assert (out / "model/model.int8.onnx").stat().st_size < (out / "model/model.onnx").stat().st_size
    assert used[0].sum(dim=1).min() > 2 and not used[1].all(), "the test needs busy and idle experts"


def test_a_segmenter_takes_any_size(segment, tmp_path):
    out = segment.run(tmp_path, "--max_steps", 2, "--onnx")
    outputs, labels, how = described(out)
    assert (outputs, labels, how["resize"], how["crop"]) == (["logits"], ["ground", "box", "disc"], 64, None)
    for shape in [(1, 3, 64, 96), (3, 3, 75, 33)]:
        pixels = torch.randint(256, shape)
        expected = train_finetune.load_model(out / "model")(pixels)[0]
        torch.testing.assert_close(serve(out, pixels), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("name", ["contrast", "finetune", "segment"])
def test_the_other_image_recipes(name, request, tmp_path):
    recipe = request.getfixturevalue(name)
    out = recipe.run(
        tmp_path, "--onnx", *(["--model", recipe.teachers[0], "--image_size", 32] if name != "contrast" else [])
    )
    model = timm.create_model(f"local-dir:{out / 'model'}", pretrained=True).eval()
    pixels, statistics = torch.randint(256, (3, 3, 32, 32)), model.pretrained_cfg
    mean, std = (torch.tensor(statistics[key])[:, None, None] for key in ("mean", "std"))
    expected = (
        train_finetune.load_model(out / "model")(pixels)[0] if name == "segment" else model((pixels / 255 - mean) / std)
    )
    torch.testing.assert_close(serve(out, pixels), expected, atol=1e-3, rtol=1e-3)


class Unfaithful(torch.nn.Module):
    def __init__(self, wrong):
        super().__init__()
        self.wrong = wrong

    def forward(self, pixels):
        outputs = [pixels.flatten(1)[:, :3], pixels.flatten(1)[:, 3:8]]
        outputs[self.wrong] = outputs[self.wrong] * (1.01 if torch.compiler.is_exporting() else 1)
        return outputs


@pytest.mark.parametrize("wrong", [0, 1])
def test_a_file_that_differs_from_pytorch_in_either_output_is_not_kept(moe, tmp_path, monkeypatch, wrong):
    monkeypatch.setattr(train_moe, "load_with_normalisation", lambda folder: Unfaithful(wrong))
    with pytest.raises(RunError, match=r"differs from PyTorch's by 1.0%, so model.onnx was not kept"):
        moe.run(tmp_path, *ONE_BLOCK, "--max_steps", 1, "--onnx")
    assert results(tmp_path)["finished"] and not list(tmp_path.glob("model/*onnx*"))


@pytest.mark.parametrize("name", ["recipe", "contrast", "moe", "finetune"])
def test_without_the_extra_the_flag_is_an_error_before_training(name, request, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(UsageError, match=r"--onnx needs onnxruntime\. .* pip install"):
        request.getfixturevalue(name).run(tmp_path / "run", "--onnx")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", [[], ["--experts", 1, "--position_bias", "mlp"]])
def test_no_library_serves_a_changed_model_with_random_layers(moe, tmp_path, flags):
    folder = str(moe.run(tmp_path, *flags, "--max_steps", 1) / "model")
    for load in (
        transformers.AutoModel.from_pretrained,
        lambda path: transformers.pipeline("image-classification", path),
        lambda path: timm.create_model(f"local-dir:{path}"),
    ):
        with pytest.raises((RuntimeError, ImportError), match="needs_plainloop_swin"):
            load(folder)


@pytest.mark.parametrize("library", ["timm", "transformers"])
def test_an_upcycled_model_can_keep_its_sources_preprocessing(moe, tmp_path, library):
    photo, source = Image.open(picture(tmp_path / "photo.png", size=(70, 45))), tmp_path / "source"
    if library == "timm":
        save_timm(source, "test_vit", 16, img_size=16, patch_size=8, embed_dim=8, depth=1, num_heads=1)
        config = json.loads((source / "config.json").read_text())
        config["pretrained_cfg"] |= {"crop_pct": 0.7, "interpolation": "bilinear"}
        (source / "config.json").write_text(json.dumps(config))
    else:
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        config = transformers.ViTConfig(image_size=16, patch_size=8, **sizes)
        transformers.ViTForImageClassification(config).save_pretrained(source)
        transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(source)
    expected = transformers.AutoImageProcessor.from_pretrained(source)(photo, return_tensors="pt")["pixel_values"]
    for kept in (True, False):
        flags = ["--model", source, "--model_args", "--source_preprocessing", kept, "--max_steps", 1]
        model = train_moe.load_classifier(moe.run(tmp_path / str(kept), *flags) / "model")
        assert torch.allclose(model.normalize(model.card.view(photo)["pixels"][None]), expected, atol=0.02) == kept


@pytest.mark.parametrize(("flags", "grid"), [([], (28, 42)), (TINY_CNN, (7, 11))])
def test_the_docs_way_to_patch_features_at_another_size(recipe, tmp_path, flags, grid):
    variables = {
        "folder": recipe.run(tmp_path, *flags, "--max_steps", 1) / "model",
        "photo": recipe.photos / "val/red/0.jpg",
    }
    exec(
        re.search(r"## Patch features.*?```python\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.S)[1], variables
    )
    assert variables["patches"].shape[2:] == grid
