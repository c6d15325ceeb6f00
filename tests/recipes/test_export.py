"""Students of each kind train, and their export gives other libraries the features that training saw."""

import json
import re
import shutil

import numpy as np
import pytest
import timm
import torch
from helpers import ROOT, TINY_CNN, TINY_VIT, call, exported, make_photos, picture, results, save_timm, snapshot, table
from PIL import Image
from safetensors.torch import load_file
from sklearn.neighbors import KNeighborsClassifier

import train_distill
from common.checkpoint import read_weights
from common.config import parse
from common.errors import UsageError
from common.state import subset
from readers.images import IMAGE_EXTENSIONS, ImageConfig, one_scale
from readers.sources import read_source
from recipes.vision import export
from recipes.vision.export import centre_crop
from recipes.vision.models import BlockReader, create_backbone

SWIN = ["--student", "swin_tiny_patch4_window7_224", "--student_args", "embed_dim=12", "depths=[1,1,1,1]"]
STUDENTS = {
    "vit": TINY_VIT,
    "vit with registers": [*TINY_VIT, "reg_tokens=4", "--projector", "transformer", "--standardize", "batch"],
    "vit with attention pool": [*TINY_VIT, "class_token=false", "global_pool=map", "--standardize", "phi_s"],
    "resnet": [*TINY_CNN, "--image_size", 64],
    "resnet, linear": [*TINY_CNN, "--projector", "linear"],
    "cnn with a wide head": ["--student", "mobilenetv3_small_050", "--student_args", "--projector", "transformer"],
    "strided 1x1 stem": ["--student", "repvgg_a0", "--student_args", "--projector", "linear", "--image_size", 64],
    "swin": [*SWIN, "--image_size", 64],
}


@pytest.mark.parametrize("student", STUDENTS)
def test_export_gives_the_features_that_training_saw(recipe, tmp_path, monkeypatch, student):
    built, build = [], train_distill.build_model
    monkeypatch.setattr(train_distill, "build_model", lambda *args: built.append(build(*args)) or built[0])
    out = recipe.run(tmp_path / "run", *STUDENTS[student])
    photo, folder = picture(tmp_path / "new" / "photo.png", size=(91, 50)), out / "model"
    with torch.no_grad():
        seen, _ = built[0].eval()(centre_crop(Image.open(photo), built[0].blueprint.image_size)[None])

    scope = {"folder": str(folder), "photo": photo}
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1], scope)
    torch.testing.assert_close(scope["embedding"], seen, atol=1e-4, rtol=1e-4)

    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    torch.testing.assert_close(model(transform(Image.open(photo))[None]), seen, atol=1e-4, rtol=1e-4)

    call("--output_dir", out, "--predict", photo.parent)
    np.testing.assert_allclose(np.load(out / "embeddings.npy"), seen, atol=1e-4)

    # Only a ViT's final norm may lie between the trained weights and the embedding.
    frozen = {name for name, p in built[0].student.named_parameters() if not p.requires_grad}
    assert frozen == ({"norm.weight", "norm.bias"} if student in ("vit", "vit with registers") else set())


def test_the_ladder_reads_raw_block_outputs_without_registers():
    model, _, _ = create_backbone("test_vit", 32, args=["reg_tokens=2", "depth=3"])
    reader, x, blocks = BlockReader(model, 32), torch.randn(2, 3, 32, 32), []
    for block in model.blocks:
        block.register_forward_hook(lambda _module, _input, output: blocks.append(output))
    _, levels = reader(model, x)
    for level, block in zip(levels, blocks, strict=True):
        assert torch.equal(level.cls, block[:, 0]) and torch.equal(level.patch.flatten(1, 2), block[:, 3:])


def test_a_pretrained_student_keeps_its_weights_and_pixels_but_not_its_final_norm(recipe, tmp_path):
    source = save_timm(tmp_path / "source", "test_vit", 64, std=0.25, img_size=64, depth=2)
    before = timm.create_model(f"local-dir:{source}", pretrained=True).state_dict()
    flags = "--student", source, "--student_args", "--embedding", "backbone", "--freeze", "blocks.0"
    out = recipe.run(tmp_path / "run", *flags)
    after = exported(out)
    assert torch.equal(after["blocks.0.mlp.fc1.weight"], before["blocks.0.mlp.fc1.weight"])
    assert 0 < (after["blocks.1.mlp.fc1.weight"] - before["blocks.1.mlp.fc1.weight"]).abs().max() < 0.01
    assert (after["norm.weight"] == 1).all() and (before["norm.weight"] != 1).all()
    assert json.loads((out / "model/config.json").read_text())["pretrained_cfg"]["std"] == [0.25] * 3


@pytest.fixture(scope="module")
def trained(recipe, tmp_path_factory):
    return recipe.run(tmp_path_factory.mktemp("trained") / "run", "--max_steps", 60, "--lr", 3e-3, "--save_every", 0)


@pytest.fixture
def out(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def test_it_learns_from_each_teacher(trained):
    scores = results(trained)
    for name in ("cls_similarity/vit", "patch_similarity/vit", "cls_similarity/cnn", "patch_similarity/cnn"):
        assert scores["final"][name] > scores["initial"][name] + 0.25, name
    assert scores["finished"] and scores["final"]["linear_top1"] > 0.8
    assert set(scores["baselines"]) == {"vit", "cnn"}


def test_the_reported_knn_is_what_scikit_learn_gets_from_the_embeddings(out, photos):
    call("--output_dir", out, "--predict", photos)
    files, x = [row["file"].split("/") for row in table(out / "predictions.csv")], np.load(out / "embeddings.npy")
    train, y = np.array([parts[-3] == "train" for parts in files]), np.array([parts[-2] for parts in files])
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    assert knn.fit(x[train], y[train]).score(x[~train], y[~train]) == results(out)["final"]["knn_top1"]


def test_predict_lists_what_it_cannot_read_and_keeps_rows_in_step(out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for i, name in enumerate(["a.jpg", "é b.png", "z.jpg"]):
        picture(tmp_path / "=new" / name, seed=i)
    (tmp_path / "=new/b.jpg").touch()
    call("--output_dir", out, "--predict", "=new")
    assert [row["file"] for row in table(out / "predictions.csv")] == ["'=new/a.jpg", "'=new/z.jpg", "'=new/é b.png"]
    assert table(out / "skipped.csv") == [{"file": "'=new/b.jpg", "reason": "empty file"}]
    together = np.load(out / "embeddings.npy")
    call("--output_dir", out, "--predict", "=new/z.jpg")
    np.testing.assert_allclose(np.load(out / "embeddings.npy"), together[1:2], atol=1e-5)


def test_eval_only_repeats_the_final_scores_and_adds_only_its_report(out, photos, capsys):
    before = snapshot(out)
    call("--output_dir", out, "--eval_only")
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == pytest.approx(results(out)["final"])
    call("--output_dir", out, "--eval_only", "--val_data", make_photos(out.parent / "others", 2, seed=9))
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["val_loss"] != results(out)["final"]["val_loss"]
    with pytest.raises(UsageError, match="has a copy in training"):  # each would be its own nearest neighbour
        call("--output_dir", out, "--eval_only", "--val_data", photos / "train")
    shutil.rmtree(out / "eval_only")
    assert snapshot(out) == before


def test_there_is_nothing_to_apply_before_the_export(recipe, tmp_path):
    with pytest.raises(UsageError, match="holds no run"):
        call("--output_dir", tmp_path, "--eval_only")
    with pytest.raises(UsageError, match="no export yet"):
        call("--output_dir", recipe.run(tmp_path, "--stop_at", 1), "--predict", recipe.photos)


@pytest.mark.parametrize("part", ["", "model", "checkpoints/step-60"])
def test_init_from_takes_the_weights_and_starts_at_step_0(recipe, trained, tmp_path, part):
    out = recipe.run(tmp_path, "--init_from", trained / part, "--lr", 0, "--max_steps", 1)
    torch.testing.assert_close(read_weights(out), read_weights(trained), atol=0, rtol=0)
    assert results(out)["initial"]["knn_top1"] == results(trained)["final"]["knn_top1"]


def test_init_from_names_what_does_not_fit(recipe, trained, tmp_path):
    with pytest.raises(UsageError, match=r"blocks\.2\..* is absent there"):
        recipe.run(tmp_path, "--init_from", trained, *TINY_VIT, "depth=3")
    with pytest.raises(UsageError, match="neither an export nor a checkpoint"):
        recipe.run(tmp_path, "--init_from", recipe.photos)
    with pytest.raises(UsageError, match="is not a folder"):
        recipe.run(tmp_path, "--init_from", tmp_path / "nowhere")


def test_init_from_a_finished_run_takes_its_export_and_from_a_stopped_one_its_checkpoint(recipe, tmp_path):
    flags = "--eval_every", 2, "--save_every", 2, "--keep", 3, "--average_best", 3
    finished, stopped = recipe.run(tmp_path / "a", *flags), recipe.run(tmp_path / "b", *flags, "--stop_at", 3)
    averaged = load_file(finished / "model/model.safetensors")
    assert not torch.equal(averaged["pos_embed"], read_weights(finished)["student.pos_embed"])
    for source, expected in [(finished, averaged), (stopped, subset(read_weights(stopped), "student"))]:
        out = recipe.run(tmp_path / f"from {source.name}", "--init_from", source, "--lr", 0, "--max_steps", 1)
        torch.testing.assert_close(subset(read_weights(out), "student"), expected, atol=0, rtol=0)


@pytest.mark.parametrize("stop", [[], ["--stop_at", 2]], ids=["finished", "stopped"])
def test_init_from_takes_the_backbone_of_another_recipe(recipe, contrast, tmp_path, stop):
    """Round the three scripts that take a CNN. The classifier's head is left behind."""
    still, model = ["--lr", 0, "--max_steps", 1], "test_resnet"
    first = contrast.run(tmp_path / "contrast", "--backbone", model, *stop)
    student = ["--student", model, "--student_args", *still]
    distilled = recipe.run(tmp_path / "distill", *student, "--init_from", first)
    assert torch.equal(
        read_weights(distilled)["student.conv1.0.weight"], read_weights(first)["backbone.conv1.0.weight"]
    )

    tuned = tmp_path / "finetune"
    flags = "--model", model, "--pretrained", "false", "--image_size", 32, "--max_steps", 3, "--workers", 0
    call("--data", recipe.photos, "--output_dir", tuned, *flags, *stop, script=ROOT / "train_finetune.py")
    for script, name, flags in [(recipe, "student", student), (contrast, "backbone", ["--backbone", model, *still])]:
        out = script.run(tmp_path / name, *flags, "--init_from", tuned)
        assert torch.equal(read_weights(out)[f"{name}.conv1.0.weight"], read_weights(tuned)["net.conv1.0.weight"])


def test_a_checkpoints_head_counts_only_for_classes_of_the_same_names(moe, tmp_path):
    stored = export.read_start(moe.run(tmp_path, "--stop_at", 1))
    assert stored.head_labels(["blue", "green", "red"]) == ["blue", "green", "red"]
    assert stored.head_labels(["cat", "dog", "fish"]) == []


# Pictures of more than 8 bits


def deep_pictures(folder, *peaks):
    folder.mkdir()
    for number, peak in enumerate(peaks):
        Image.fromarray(np.linspace(0, peak, 64).reshape(8, 8).astype(np.uint16)).save(folder / f"{number}.png")
    return folder


def test_a_run_keeps_the_scale_of_the_export_that_it_starts_from_unless_its_pictures_exceed_it(tmp_path):
    def scale(name, peak, *flags):
        data = deep_pictures(tmp_path / name, peak)
        cfg = parse(ImageConfig, [str(flag) for flag in ["--data", data, "--output_dir", tmp_path / "run", *flags]])
        export.choose_scale(cfg, read_source(str(data), IMAGE_EXTENSIONS))
        return cfg.pixel_range

    card, _ = export.read(ROOT / "tests/stored/distill/model")
    with one_scale(ImageConfig(pixel_range=[0, 16383])):
        export.write(tmp_path / "model", card, {"x": torch.zeros(1)})
    assert json.loads((tmp_path / "model/config.json").read_text())["plainloop_pixel_range"] == [0, 16383]
    assert scale("alone", 900) == [0, 1023]
    assert scale("dark", 900, "--init_from", tmp_path / "model") == [0, 16383]
    assert scale("bright", 60_000, "--init_from", tmp_path / "model") == [0, 65535]
    assert scale("given", 900, "--pixel_range", -5, 2000) == [-5, 2000]


def test_a_model_card_brings_its_photo_to_the_runs_scale(tmp_path):
    snippet = 'from PIL import Image\npixels = Image.open(photo).convert("RGB")\n'
    assert export.with_scale(snippet) == snippet
    with one_scale(ImageConfig(pixel_range=[0.0, 1023.0])):
        exec(export.with_scale(snippet), names := {"photo": deep_pictures(tmp_path / "new", 341) / "0.png"})
    assert names["pixels"].getextrema() == ((0, 85),) * 3


@pytest.mark.parametrize("name", ["recipe", "contrast", "moe", "finetune"])
def test_the_scale_of_training_lasts_through_a_resume_into_the_export_and_its_predictions(name, request, tmp_path):
    recipe, rng, new = request.getfixturevalue(name), np.random.RandomState(0), tmp_path / "new"
    for number in range(16):
        (folder := tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.randint(0, 15_000, (32, 32), np.uint16)).save(folder / f"{number}.png")
    flags = ["--data", tmp_path / "data", "--max_steps", 2, "--batch_size", 4]
    recipe.run(tmp_path / "run", *flags, "--stop_at", 1)
    out = recipe.run(tmp_path / "run", *flags)
    assert json.loads((out / "model/config.json").read_text())["plainloop_pixel_range"] == [0, 16383]

    new.mkdir()
    dark = rng.randint(0, 60, (32, 32), np.uint8)  # by itself, it would pass for 12 bits
    Image.fromarray(dark).save(new / "8.bmp")
    Image.fromarray(np.rint(dark * (16383 / 255)).astype(np.uint16)).save(new / "14.png")
    found = []
    for file in new.iterdir():
        call("--output_dir", out, "--predict", file, script=recipe.script)
        found.append(np.load(out / "embeddings.npy"))
    np.testing.assert_array_equal(*found)
    snippet = re.search(r"```python\n(.*?)```", (out / "model/README.md").read_text(), re.DOTALL)[1]
    exec(snippet, names := {"folder": str(out / "model"), "photo": str(new / "14.png")})
    assert np.array_equal(names["photo"], dark)
