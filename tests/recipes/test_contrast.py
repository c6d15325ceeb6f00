"""train_contrast.py from end to end, in this process."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from helpers import assert_same_weights, call, exported, picture, results, rows, snapshot, table
from PIL import Image, ImageFilter
from safetensors.torch import load_file
from scipy.stats import spearmanr
from transformers import AutoImageProcessor, AutoModel

import train_contrast
from common.checkpoint import read_weights
from common.errors import UsageError
from common.state import subset
from recipes.contrast import warm_start
from recipes.vision.export import centre_crop


@pytest.fixture(scope="module")
def patterns(tmp_path_factory):
    """Stripes and checks of various periods: what tells them apart survives any change of colour."""
    root, (y, x) = tmp_path_factory.mktemp("patterns"), np.mgrid[:96, :96]
    for i, period in enumerate(np.geomspace(8, 60, 15)):
        across, down = np.sin(2 * np.pi * x / period), np.sin(2 * np.pi * y / period)
        for name, wave in {"across": across, "down": down, "checks": across * down}.items():
            pixels = np.where(wave[..., None] > 0, [240, 200, 60], [20, 40, 140]).astype(np.uint8)
            Image.fromarray(pixels).save(root / f"{name} {i}.png")
    return root


# Harsher augmentation takes longer to see through. Re-IQA makes six pairs of each picture.
SLOW_LEARNERS = {method: ["--max_steps", 150] for method in ("cmcv2", "mocov3", "simclr")} | {
    "infomin": ["--max_steps", 250, "--lr", 1e-3, "--jigsaw_weight", 0.2, "--ema", 0.95, "--bn_splits", 1],
    "reiqa": ["--batch_size", 4],
}
LONG = {"cmcv2", "mocov3", "simclr", "infomin"}


@pytest.mark.parametrize(
    "method", [pytest.param(name, marks=pytest.mark.long if name in LONG else ()) for name in train_contrast.PRESETS]
)
def test_every_method_learns(contrast, patterns, tmp_path, method):
    """A queue's loss rises as real keys replace noise, so the yardstick is the same run without updates."""

    def final_loss(name, *more):
        flags = ["--method", method, "--data", patterns, "--optimizer", "adamw", "--lr", 3e-3, "--ema", 0.8]
        flags += ["--temperature", 0.2, "--min_crop", 0.7, "--bn_splits", 2, "--batch_size", 20, "--max_steps", 50]
        out = contrast.run(tmp_path / name, *flags, "--save_every", 0, *SLOW_LEARNERS.get(method, []), *more)
        return np.mean([row["loss"] for row in rows(out)[-12:]])

    assert final_loss("trained") < 0.92 * final_loss("still", "--lr", 0, "--max_steps", 24)


def test_knn_rises_on_real_digits(contrast, tmp_path):
    call("--output_dir", tmp_path, "--max_steps", 80, "--workers", 0, script=contrast.script)
    assert results(tmp_path)["final"]["knn_top1"] > results(tmp_path)["initial"]["knn_top1"] + 0.1


@pytest.mark.parametrize(
    "flags",
    [
        ["--method", "mocov2", "--small_stem"],
        ["--method", "cmc", "--jigsaw"],
        ["--method", "reiqa"],
        [
            "--method",
            "mocov3",
            "--jigsaw",
            "--backbone",
            "vit_tiny_patch16_224",
            "--backbone_args",
            "depth=1",
            "--small_stem",
        ],
    ],
    ids=lambda flags: flags[1],
)
def test_export_gives_the_features_that_training_saw(contrast, tmp_path, monkeypatch, flags):
    built, build = [], train_contrast.build_model
    monkeypatch.setattr(train_contrast, "build_model", lambda *args: built.append(build(*args)) or built[-1])
    out, photo = contrast.run(tmp_path / "run", *flags), picture(tmp_path / "photo.png", size=(91, 70))
    with torch.no_grad():
        seen = built[0].eval().features(centre_crop(Image.open(photo), built[0].blueprint.image_size)[None])
        model, processor = AutoModel.from_pretrained(out / "model"), AutoImageProcessor.from_pretrained(out / "model")
        torch.testing.assert_close(model(**processor(Image.open(photo))).pooler_output, seen, atol=1e-4, rtol=1e-4)
    call("--output_dir", out, "--predict", photo, script=contrast.script)
    np.testing.assert_allclose(np.load(out / "embeddings.npy"), seen, atol=1e-4, rtol=1e-4)
    assert list(table(out / "predictions.csv")[0]) == ["file", "label", "confidence"]

    for source in (out / "checkpoints/step-6", out / "model"):
        warm = contrast.run(tmp_path / f"from {source.name}", *flags, "--init_from", source, "--stop_at", 1)
        assert results(warm)["initial"]["spread"] == pytest.approx(results(out)["final"]["spread"], abs=1e-4)


def test_a_warm_start_says_when_the_heads_start_afresh(contrast, tmp_path, capsys):
    first = contrast.run(tmp_path / "first", "--max_steps", 2)
    heads = subset(read_weights(first), "heads")

    def start(source, **settings):
        cfg = train_contrast.Config(backbone="test_resnet", image_size=32, small_stem=False, head_width=48, **settings)
        encoder = train_contrast.Encoder(cfg)
        capsys.readouterr()
        warm_start(encoder, source)
        return all(x.equal(heads[name]) for name, x in encoder.heads.state_dict().items()), capsys.readouterr().out

    kept, said = start(first)
    assert not kept and "has no heads, so they start afresh" in said and "checkpoints/step-N" in said
    assert start(first / "checkpoints/step-2") == (True, "")
    kept, said = start(first / "checkpoints/step-2", jigsaw=True)
    assert kept and "has no jigsaw_heads or jigsaw_joins" in said and "step-N" not in said


def test_the_small_image_stem():
    def built(backbone, **settings):
        return train_contrast.Encoder(train_contrast.Config(backbone=backbone, **settings))

    assert built("vit_tiny_patch16_224", image_size=32, backbone_args=["depth=1"]).backbone.patch_embed.grid_size == (
        8,
        8,
    )
    assert [built("test_resnet", image_size=size).blueprint.image_size for size in (32, 96)] == [64, 96]


@pytest.mark.parametrize(
    ("pictures", "batch", "negatives", "length"), [(103, 10, 64, 64), (160, 128, 64, 64), (500, 20, 65536, 250)]
)
def test_awkward_queues_on_a_flat_unlabelled_folder(contrast, tmp_path, capsys, pictures, batch, negatives, length):
    for i in range(pictures):
        picture(tmp_path / f"data/{i}.jpg", seed=i)
    flags = ["--data", tmp_path / "data", "--val_data", contrast.photos / "val/red", "--batch_size", batch]
    out = contrast.run(tmp_path / "run", *flags, "--negatives", negatives, "--max_steps", 11 if batch == 10 else 2)
    queue = read_weights(out, "memory")
    assert queue["rows"].shape[1] == length and queue["pointer"] == results(out)["step"] * batch % length
    assert ("capped to 250" in capsys.readouterr().out) == (pictures == 500)
    assert set(results(out)["final"]) == {"spread", "effective_rank"}


def test_collapse_is_called_out(contrast, tmp_path, capsys, monkeypatch):
    contrast.run(tmp_path / "sound")
    assert "collapsed" not in capsys.readouterr().out
    monkeypatch.setattr(train_contrast.Encoder, "features", lambda self, x: self.backbone(self.normalize(x * 0)))
    contrast.run(tmp_path / "blind", "--eval_every", 3, "--stop_at", 4)
    assert "warning: the features have collapsed" in capsys.readouterr().out


@pytest.mark.parametrize("method", ["pirl", "cmcv2", "mocov3", "reiqa"])
def test_resume_is_exact(contrast, tmp_path, method):
    flags = ["--method", method, "--optimizer", "lars" if method == "reiqa" else "sgd", "--mix_distortions", 0.5]
    whole = contrast.run(tmp_path / "whole", *flags)
    for _ in range(2):
        contrast.run(tmp_path / "broken", *flags, "--stop_at", 3)
    assert_same_weights(whole, tmp_path / "broken")
    assert rows(whole) == rows(tmp_path / "broken")


def test_accumulation_only_splits_the_batch(contrast, tmp_path):
    one, five = (contrast.run(tmp_path / str(n), *contrast.VIT, "--ema", 0.5, "--grad_accum", n) for n in (1, 5))
    assert_same_weights(one, five, atol=1e-4)
    torch.testing.assert_close(read_weights(one, "memory"), read_weights(five, "memory"), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--method", "simclr", "--grad_accum", 2], "in one piece"),
        (["--method", "reiqa", "--memory", "bank"], "no bank row"),
        (["--content_model", "resnet18"], "no `mos` column"),
        (["--batch_size", 1], "batch norm"),
    ],
)
def test_what_cannot_work_is_refused(contrast, tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        contrast.run(tmp_path, *flags)


@pytest.fixture(scope="module")
def rated(tmp_path_factory):
    """Noise, rated by how little it is blurred. Sizes vary, and the first is smaller than a patch."""
    root, rng = tmp_path_factory.mktemp("rated"), np.random.RandomState(0)
    for split, count in [("train", 30), ("test", 12)]:
        (root / split).mkdir()
        lines = ["File_Name;MOS"]
        for i, blur in enumerate(rng.uniform(0.2, 1.5, count)):
            noise = rng.randint(0, 255, (*(rng.randint(64, 90, 2) if i else (9, 20)), 3), dtype=np.uint8)
            Image.fromarray(noise).filter(ImageFilter.GaussianBlur(float(blur))).save(root / split / f"{i}.png")
            lines.append(f"{i}.png;{2 - blur:.3f}".replace(";0.", ";0,").replace(";1.", ";1,"))
        (root / split / "metadata.csv").write_text("\n".join(lines))
    return root


def ratings(folder):
    lines = (folder / "metadata.csv").read_text().replace(",", ".").splitlines()[1:]
    return [float(line.split(";")[1]) for line in lines]


def scores(contrast, out, source):
    call("--output_dir", out, "--predict", source, script=contrast.script)
    return [float(row["score"]) for row in table(out / "predictions.csv")]


@pytest.mark.parametrize("backbone", ["cnn", "vit"])
def test_ratings_give_a_regressor_that_scores_new_photos(contrast, rated, tiny_teachers, tmp_path, capsys, backbone):
    flags = ["--data", rated, "--method", "reiqa", "--batch_size", 5, *(contrast.VIT if backbone == "vit" else [])]
    out = contrast.run(tmp_path / "run", *flags)
    alone, predicted = results(out)["final"], scores(contrast, out, rated / "test")
    assert alone["srcc"] == pytest.approx(spearmanr(predicted, ratings(rated / "test"))[0]) and alone["srcc"] > 0.6
    assert alone["plcc"] == pytest.approx(np.corrcoef(predicted, ratings(rated / "test"))[0, 1])

    # A content model joins a finished run without more training.
    content, weights, before = tiny_teachers[backbone == "cnn"], exported(out), snapshot(out / "checkpoints")
    joined = results(contrast.run(out, *flags, "--content_model", content))["final"]
    assert joined["encoder_plcc"] == pytest.approx(alone["plcc"]) and joined["plcc"] != alone["plcc"]
    torch.testing.assert_close(exported(out), weights, atol=0, rtol=0)
    assert snapshot(out / "checkpoints") == before
    assert joined["plcc"] == pytest.approx(
        np.corrcoef(scores(contrast, out, rated / "test"), ratings(rated / "test"))[0, 1]
    )

    call("--output_dir", out, "--eval_only", script=contrast.script)
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == pytest.approx(joined)
    with pytest.raises(UsageError, match="another --content_model"):
        call("--output_dir", out, "--eval_only", "--content_model", "none", script=contrast.script)


def test_the_validation_ratings_have_no_say_in_the_regressor(contrast, rated, tmp_path):
    other = shutil.copytree(rated, tmp_path / "other")
    (other / "test/metadata.csv").write_text("file,mos\n" + "".join(f"{i}.png,{math.sin(i)}\n" for i in range(12)))
    runs = [contrast.run(tmp_path / f"run {data.name}", "--data", data, "--max_steps", 1) for data in (rated, other)]
    torch.testing.assert_close(*(load_file(out / "model/regressor.safetensors") for out in runs), atol=0, rtol=0)
