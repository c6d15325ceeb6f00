"""train_finetune.py from flags to files."""

import json
import math
import re
import shutil

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    TINY_CNN,
    assert_same_weights,
    call,
    exported,
    fork,
    make_photos,
    make_scenes,
    results,
    rows,
    save_timm,
    scene,
    table,
)
from PIL import Image, ImageDraw, ImageOps
from safetensors.torch import load_file
from sklearn.metrics import jaccard_score

import train_finetune
from common.checkpoint import read_weights
from common.config import parse
from common.errors import UsageError
from common.run.updates import skip_if
from recipes.finetune import segmentation
from recipes.finetune.models import open_source
from recipes.vision.models import Blueprint
from recipes.vision.optimizer import Muon, RelativeAdamW, _orthogonalized
from recipes.vision.teachers import load_teacher
from train_finetune import Classifier, Config, load_model

SCRIPT = ROOT / "train_finetune.py"


def again(out, *flags):
    return call("--output_dir", out, *flags, script=SCRIPT)


@pytest.fixture(scope="module")
def classifier(finetune, tmp_path_factory):
    return finetune.run(tmp_path_factory.mktemp("classifier") / "run", "--fixed_batch_norm")


@pytest.fixture(scope="module")
def segmenter(segment, tmp_path_factory):
    flags = ["--max_steps", 40, "--lr", 1e-2, "--save_every", 0, "--log_every", 10]
    return segment.run(tmp_path_factory.mktemp("segmenter") / "run", *flags)


# Classifying


def test_timm_and_the_pipeline_give_what_predict_does(classifier, finetune, tmp_path):
    from transformers import pipeline

    assert results(classifier)["initial"]["top1"] > 0.8, "step 0 is the probe"
    again(classifier, "--predict", finetune.photos / "val", "--predict_to", tmp_path)
    served = pipeline("image-classification", str(classifier / "model"))
    model = timm.create_model(f"local-dir:{classifier / 'model'}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    for row in table(tmp_path / "predictions.csv"):
        confidence = pytest.approx(float(row["confidence"]), abs=1e-4)
        assert served(row["file"])[0] == {"label": row["label"], "score": confidence}
        assert model(transform(Image.open(row["file"]))[None]).softmax(dim=1).max().item() == confidence


def test_it_keeps_the_models_size_statistics_and_cropping(finetune, tmp_path):
    folder = tmp_path / "model"
    save_timm(folder, "test_resnet", 40, std=0.3)
    config = json.loads((folder / "config.json").read_text())
    config["pretrained_cfg"] |= {"crop_pct": 0.8, "crop_mode": "squash", "interpolation": "bilinear"}
    (folder / "config.json").write_text(json.dumps(config))
    out = finetune.run(tmp_path / "run", "--model", folder, "--image_size", "none", "--max_steps", 1)
    written = json.loads((out / "model/config.json").read_text())["pretrained_cfg"]
    for name, value in config["pretrained_cfg"].items():
        assert written[name] == pytest.approx(value), name
    photo = Image.open(finetune.photos / "val/red/0.jpg")
    expected = np.asarray(photo.resize((50, 50), Image.Resampling.BILINEAR))[5:45, 5:45]
    assert (load_model(out / "model").card.view(photo)["pixels"].permute(1, 2, 0).numpy() == expected).all()


@pytest.mark.parametrize("name", ["finetune", "segment"])
def test_a_probe_leaves_the_backbone_as_it_was(name, request, tmp_path, capsys):
    recipe = request.getfixturevalue(name)
    out = recipe.run(tmp_path / "run", "--mode", "probe", "--max_steps", 3, "--backbone_rate", 1)
    assert "--backbone_rate has no effect with --mode probe" in capsys.readouterr().out
    fitted = recipe.run(tmp_path / "fitted", "--mode", "probe", "--max_steps", "none", "--epochs", 0)
    before, after = load_file(f"{recipe.teachers[1]}/model.safetensors"), exported(out)
    torch.testing.assert_close({key: after[key] for key in before}, before, atol=0, rtol=0)
    layer = "fc" if name == "finetune" else "linear"
    assert after.keys() - before.keys() == {f"{layer}.weight", f"{layer}.bias"}
    assert not after[f"{layer}.weight"].equal(exported(fitted)[f"{layer}.weight"])
    assert results(fitted)["final"] == results(out)["initial"]


def test_each_layer_moves_at_its_own_rate(finetune, tmp_path):
    """Adam's first update moves a weight by its learning rate."""
    vit = save_timm(tmp_path / "vit", "test_vit", 32, img_size=32, embed_dim=24, depth=3, num_heads=2)
    flags = ["--model", vit, "--backbone_rate", 0.5, "--layer_decay", 0.2, "--weight_decay", 0, "--lr", 0.01]
    start = exported(finetune.run(tmp_path / "start", *flags, "--max_steps", "none", "--epochs", 0))
    flags += ["--max_steps", 1, "--smoothing", 0.5]
    end = exported(finetune.run(tmp_path / "plain", *flags, "--relative_steps", "false"))
    layers = ["head", "norm", "blocks.2.mlp.fc1", "blocks.1.mlp.fc1", "blocks.0.mlp.fc1", "patch_embed.proj"]
    moved = [(end[f"{name}.weight"] - start[f"{name}.weight"]).abs().max().item() for name in layers]
    assert moved == pytest.approx([0.01, *(0.005 * 0.2**depth for depth in (0, 0, 1, 2, 3))], rel=0.02)

    end = exported(finetune.run(tmp_path / "relative", *flags))
    moved = {name: (end[f"{name}.weight"] - start[f"{name}.weight"]).abs() for name in layers}
    assert [moved[name].max().item() for name in ("head", "norm")] == pytest.approx([0.01, 0.1 * 0.005], rel=0.02)
    sizes = start["blocks.1.mlp.fc1.weight"].norm(dim=1) / 24**0.5
    torch.testing.assert_close(moved["blocks.1.mlp.fc1"].amax(dim=1), 0.001 * sizes, rtol=0.02, atol=0)


def test_relative_steps_spare_a_tiny_channel_and_move_one_of_zeros():
    weight = torch.tensor([[3.0, -3.0], [1e-6, 1e-6], [1e-30, 0.0], [0.0, 0.0]]).requires_grad_()
    zeros, bias = torch.zeros(1, 2, requires_grad=True), torch.ones(2, requires_grad=True)
    start = weight.detach().clone()
    optimizer = RelativeAdamW([{"params": [weight, zeros, bias], "relative": True}], 0.01, weight_decay=0, fused=True)
    for _ in range(20):  # under a constant gradient, each of Adam's steps is as long as the rate
        for p in (weight, zeros, bias):
            p.grad = torch.ones_like(p)
        optimizer.step()
    assert (start - weight)[:, 0].tolist() == pytest.approx([0.2 * 3, 0.2 * 1e-6, 0, 0.2 * 1.5], rel=0.02, abs=1e-20)
    assert [zeros[0, 0].item(), bias[0].item()] == pytest.approx([-0.02, 0.98], rel=1e-3)


@pytest.mark.parametrize("fp16", [False, True])
def test_a_relative_step_can_be_skipped(fp16):
    weight = torch.full((2, 3), 0.5, requires_grad=True)
    optimizer = RelativeAdamW([{"params": [weight], "relative": True}], 0.1, weight_decay=0, fused=True)
    scaler = torch.amp.GradScaler("cpu", enabled=fp16)
    for factor, expected in [(math.inf, 0.5), (1.0, 0.45), (math.nan, 0.45), (1.0, 0.4)]:
        optimizer.zero_grad()
        scaler.scale(factor * weight.sum()).backward()
        skip_if(optimizer, torch.tensor(factor != 1), scaled=fp16)
        scaler.step(optimizer)
        scaler.update()
        torch.testing.assert_close(weight.detach(), torch.full((2, 3), expected))


def test_relative_steps_resume_exactly_without_the_starting_weights(classifier, finetune, tmp_path):
    flags = ["--pretrained", "false", "--init_from", classifier, "--max_steps", 3, "--lr", 0.01]
    whole = finetune.run(tmp_path / "whole", *flags)
    finetune.run(tmp_path / "broken", *flags, "--stop_at", 2)
    assert "model.net.conv1.0.weight/scale" in read_weights(tmp_path / "broken", "optimizer")
    assert_same_weights(whole, finetune.run(tmp_path / "broken", *flags))


def test_left_and_right_arrows_stay_apart(finetune, tmp_path):
    rng = np.random.RandomState(0)
    for split, number in [(split, n) for split, count in [("train", 24), ("val", 15)] for n in range(count)]:
        for name in ("left", "right"):
            image, (x, y) = Image.new("RGB", (32, 32)), rng.randint(-2, 3, 2)
            corners = [(3 + x, 16 + y), (28 + x, 3 + y), (28 + x, 29 + y)]
            ImageDraw.Draw(image).polygon(corners, tuple(rng.randint(200, 256, 3)))
            (tmp_path / "data" / split / name).mkdir(parents=True, exist_ok=True)
            (image if name == "left" else ImageOps.mirror(image)).save(tmp_path / f"data/{split}/{name}/{number}.png")
    flags = ["--data", tmp_path / "data", "--max_steps", 30, "--lr", 0.003, "--save_every", 0, "--log_every", 10]
    flags += ["--rand_augment", "none", "--smoothing", 0]
    plain, mirrored = finetune.run(tmp_path / "plain", *flags), finetune.run(tmp_path / "mirrored", *flags, "--flip")
    assert results(plain)["final"]["top1"] == 1
    assert rows(plain)[-1]["loss"] < 0.2 and rows(mirrored)[-1]["loss"] > 0.6  # a coin's is 0.69


def test_a_segmenter_sees_left_on_the_left():
    mask = np.zeros((32, 32), np.int16)
    mask[:, 16:] = 1
    cfg = Config(task="segment", zoom=1)
    crop = segmentation.MaskedCrop(32, 32, cfg.zoom, cfg.flip, cfg.jitter)
    assert all(crop(Image.new("RGB", (32, 32)), mask)["label"][0, 0] == 0 for _ in range(20))


def test_the_test_split_gives_the_verdict_and_changes_no_weight(finetune, classifier, tmp_path):
    data = shutil.copytree(finetune.photos, tmp_path / "data")
    make_photos(data / "test", 2, seed=2)
    for old, new in [("red", "spare"), ("green", "red"), ("spare", "green")]:
        (data / "test" / old).rename(data / "test" / new)
    out = finetune.run(tmp_path / "run", "--data", data)
    found = results(out)
    assert found["initial"]["top1"] == found["final"]["top1"] == 1 / 3 and found["verdict"]["split"] == "test"
    assert rows(out)[0] == rows(classifier)[0] and rows(out)[0]["top1"] > 0.8
    assert_same_weights(out, classifier)


def chosen(*flags, pictures=800, on_cpu=True):
    cfg = parse(Config, ["--data", "photos", *map(str, flags)])
    train_finetune.choose_settings(cfg, pictures, on_cpu)
    return cfg


@pytest.mark.parametrize(("task", "config"), [("classify", "cpu"), ("segment", "cpu_segment")])
def test_data_alone_trains_as_the_packaged_config_does(task, config, capsys):
    alone = chosen("--task", task)
    assert f"--image_size {192 if task == 'classify' else 128}" in capsys.readouterr().out
    assert alone == chosen("--config", ROOT / f"configs/finetune/{config}.yaml")
    assert alone.relative_steps and alone.lr * alone.backbone_rate == pytest.approx(0.006)


def test_the_choices_fit_what_is_given():
    own = chosen("--task", "segment", "--model", "resnet50", "--epochs", 3)
    assert (own.image_size, own.freeze, own.max_steps) == (None, [], None)
    assert chosen(pictures=64_000).max_steps == 2000
    on_a_gpu = chosen(pictures=64_000, on_cpu=False)
    assert (on_a_gpu.max_steps, on_a_gpu.image_size) == (20 * 2000, None)
    assert not chosen("--pretrained", "false").relative_steps
    assert chosen("--relative_steps", "false").backbone_rate == 0.1
    assert not chosen("--mode", "probe").changed(*train_finetune.BACKBONE_SETTINGS)


@pytest.mark.parametrize("seed", range(8))
def test_orthogonalizing_keeps_the_singular_vectors_and_evens_their_values(seed):
    torch.manual_seed(seed)
    rows, rank, columns = torch.randint(1, 200, (3,)).tolist()
    x = (torch.randn(rows, rank) * torch.logspace(0, -2, rank)) @ torch.randn(rank, columns) * 10.0 ** (seed - 6)
    u, values, v = torch.linalg.svd(x.double() / x.double().norm(), full_matrices=False)
    large = values > 0.01
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    assert values[large].min() > 0.65 and values.max() < 1.25
    torch.testing.assert_close(_orthogonalized(x).double(), u * values @ v, atol=2e-3, rtol=0)
    assert not _orthogonalized(0 * x).any()


def test_muon_agrees_with_pytorchs_and_leaves_other_groups_to_adamw():
    torch.manual_seed(0)
    kernel, bias = torch.nn.Parameter(torch.zeros(6, 4, 3, 3)), torch.nn.Parameter(torch.ones(6))
    matrix, twin = torch.nn.Parameter(torch.zeros(6, 36)), torch.nn.Parameter(torch.ones(6))
    groups = [{"params": [kernel], "orthogonal": True}, {"params": [bias], "orthogonal": False}]
    optimizers = [Muon(groups, lr=0.1, weight_decay=0.3, fused=True), torch.optim.AdamW([twin], 0.1, weight_decay=0.3)]
    # PyTorch's updates have 0.2 of the rate in each element, and ours 0.3.
    optimizers.append(torch.optim.Muon([matrix], 0.15, 0.2, momentum=0.9, adjust_lr_fn="match_rms_adamw"))
    for _ in range(4):
        kernel.grad, bias.grad = torch.randn_like(kernel), torch.randn_like(bias)
        matrix.grad, twin.grad = kernel.grad.flatten(1).clone(), bias.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (kernel.flatten(1) - matrix).norm() < 0.03 * matrix.norm()  # PyTorch's computes in bf16
    torch.testing.assert_close(bias, twin)


def test_the_loss_weighs_classes_and_leaves_out_ignored_pixels():
    shares = torch.tensor([0.8, 0.2, 0.0])
    weights = train_finetune.weigh_classes(shares, 1.0)
    assert weights.tolist() == pytest.approx([0.625, 2.5, 0.625])
    assert train_finetune.weigh_classes(shares, 0.0).tolist() == [1, 1, 1]
    logits = torch.tensor([[[1.0, 1.0, 9.0]], [[1.0, 2.0, 9.0]], [[2.0, 1.0, 9.0]]]).log()[None]  # three pixels
    entropy, dice = (0.625 * math.log(4) + 2.5 * math.log(2)) / 3, (1 - 0.5 / 1.5 + 1 - 1 / 1.75) / 2
    loss = train_finetune.picture_losses(Config(task="segment", dice=2), logits, torch.tensor([[[0, 1, -1]]]), weights)
    assert loss.item() == pytest.approx(entropy + 2 * dice)
    logits, labels = torch.randn(5, 3), torch.tensor([0, 1, 2, 1, 0])
    losses = train_finetune.picture_losses(Config(smoothing=0.2), logits, labels, torch.ones(3))
    torch.testing.assert_close(losses, F.cross_entropy(logits, labels, reduction="none", label_smoothing=0.2))


def test_class_weights_lift_a_rare_class(finetune, tmp_path):
    """The pictures are all alike, so the best that a model can say is the share of the weighted labels."""
    for split, counts in [("train", (54, 6)), ("val", (1, 1))]:
        for name, count in zip(("common", "rare"), counts, strict=True):
            (tmp_path / "data" / split / name).mkdir(parents=True)
            for i in range(count):
                Image.new("RGB", (32, 32), "grey").save(tmp_path / "data" / split / name / f"{i}.png")
    shares = []
    for power in (0, 1):
        flags = ["--data", tmp_path / "data", "--mode", "probe", "--class_weights", power, "--max_steps", 1]
        flags += ["--hold_out", "files"]  # they are all copies of one picture
        model = load_model(finetune.run(tmp_path / str(power), *flags) / "model")
        shares.append(model(torch.full((1, 3, 32, 32), 128))[0].softmax(dim=1)[0, 1].item())
    assert shares[0] < 0.2 and 0.3 < shares[1] < 0.7


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("deit_tiny_distilled_patch16_224", {"img_size": 32, "embed_dim": 24, "depth": 1}),
        ("test_convnext", {}),
        ("dla46_c", {}),
    ],
)
def test_the_probe_reaches_other_kinds_of_head(finetune, tmp_path, architecture, arguments):
    model = save_timm(tmp_path / "model", architecture, 32, **arguments)
    out = finetune.run(tmp_path / "run", "--model", model, "--max_steps", "none", "--epochs", 0)
    assert results(out)["final"]["top1"] > 0.8


def test_an_adapted_students_probe_is_fitted_on_its_projector(recipe, finetune, tmp_path):
    flags = [*TINY_CNN, "--projector", "linear", "--embedding", "projector", "--teachers", recipe.teachers[0]]
    student = recipe.run(tmp_path / "student", *flags, "--max_steps", 1)
    out = finetune.run(tmp_path / "run", "--model", student, "--max_steps", "none", "--epochs", 0)
    projector, probe = exported(student)["fc.weight"].double(), exported(out)["fc.weight"].double()
    assert projector.shape == (24, 96) and results(out)["final"]["top1"] > 0.8
    torch.testing.assert_close(probe @ projector.pinverse() @ projector, probe, atol=1e-4 * probe.abs().max(), rtol=0)


@pytest.mark.parametrize(
    "flags",
    [
        ["--top_k", 2, "--normalize_gates", "--shared_expert"],
        ["--router", "cosine", "--position_bias", "mlp", "--balance", "bias"],
    ],
)
def test_a_mixture_serves_as_a_teacher_and_as_the_model(moe, finetune, tmp_path, flags):
    import train_moe

    mixture = moe.run(tmp_path / "mixture", *flags, "--max_steps", 2, "--mlp_out_bias", "false", "--bias_rate", 0.05)
    pixels, original = torch.randint(256, (4, 3, 16, 16)), train_moe.load_classifier(mixture / "model")
    expected = original(original.normalize(pixels)).embedding
    torch.testing.assert_close(load_teacher(str(mixture), 16)(pixels).cls, expected)
    net, card = open_source(str(mixture), None, classes=2, pretrained=True, drop_path=0, args=[])
    torch.testing.assert_close(Classifier(Config(), net, card).eval()(pixels)[1], expected)
    out = finetune.run(tmp_path / "run", "--model", mixture, "--image_size", "none", "--max_steps", 1)
    assert any(".experts.3." in name for name in exported(out))
    with pytest.raises(RuntimeError, match="needs_plainloop"):
        timm.create_model(f"local-dir:{out / 'model'}")


def test_one_task_starts_from_the_other(classifier, segmenter, finetune, segment, tmp_path, capsys):
    nothing = ["--max_steps", "none", "--epochs", 0]
    for number, (recipe, flag, source) in enumerate(
        [(segment, "--model", classifier), (finetune, "--model", segmenter), (finetune, "--init_from", segmenter)]
    ):
        out = recipe.run(tmp_path / str(number), flag, source, *nothing)
        assert exported(out)["layer1.0.conv1.weight"].equal(exported(source)["layer1.0.conv1.weight"])
    assert "only its backbone is taken" in capsys.readouterr().out
    for source in (segmenter, segmenter / "model"):
        out = segment.run(tmp_path / source.name, "--init_from", source, *nothing)
        assert_same_weights(out, segmenter)


def test_an_unfinished_runs_head_is_kept_only_for_the_same_classes(finetune, tmp_path):
    nothing = ["--max_steps", "none", "--epochs", 0]
    stopped = finetune.run(tmp_path / "stopped", "--stop_at", 1)
    same = finetune.run(tmp_path / "same", "--init_from", stopped, *nothing)
    assert exported(same)["fc.weight"].equal(read_weights(stopped)["net.fc.weight"])
    data = shutil.copytree(finetune.photos, tmp_path / "data")
    for split in ("train", "val"):  # as many classes, and each in another place
        (data / split / "red").rename(data / split / "amber")
    other = finetune.run(tmp_path / "other", "--init_from", stopped, "--data", data, *nothing)
    assert results(other)["final"]["top1"] > 0.8


def test_a_finished_run_starts_another_from_its_export(finetune, tmp_path):
    first = finetune.run(tmp_path / "first", "--max_steps", 3, "--eval_every", 1, "--average_best", 2)
    assert not exported(first)["fc.weight"].equal(read_weights(first)["net.fc.weight"])
    second = finetune.run(tmp_path / "second", "--init_from", first, "--max_steps", "none", "--epochs", 0)
    assert_same_weights(first, second)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--masks", "labels"], "no effect with --task classify"),
        (["--task", "segment", "--min_crop", "0.5"], "no effect with --task segment"),
    ],
)
def test_a_flag_of_the_other_task_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        parse(Config, flags)


# Segmenting


def test_predicted_masks_have_their_pictures_size_and_give_the_reported_scores(segmenter, segment, tmp_path):
    again(segmenter, "--predict", segment.photos / "val", "--predict_to", tmp_path)
    listed = table(tmp_path / "predictions.csv")
    true = [np.asarray(Image.open(row["file"].replace("images", "masks"))) for row in listed]
    predicted = [np.asarray(Image.open(row["mask"])) for row in listed]
    assert [x.shape for x in predicted] == [x.shape for x in true] and len({x.shape for x in true}) == 2
    true, predicted = (np.concatenate([x.ravel() for x in masks]) for masks in (true, predicted))
    true, predicted = true[true != 255], predicted[true != 255]
    final, verdict = results(segmenter)["final"], results(segmenter)["verdict"]
    assert final["miou"] == pytest.approx(jaccard_score(true, predicted, average="macro"))
    assert final["pixel_accuracy"] == pytest.approx((true == predicted).mean())
    assert final["miou"] > 0.8 and (verdict["metric"], verdict["samples"]) == ("miou", 5)
    assert (verdict["outcome"], verdict["p_value"]) == ("unknown", 2 / 2**5), "all five gain, and that is too few"


def test_predicted_masks_overwrite_neither_each_other_nor_other_files(segmenter, tmp_path):
    (tmp_path / "in").mkdir()
    for name, size in [("in/a.jpg", (60, 40)), ("in/a.png", (50, 70)), ("b.png", (333, 41))]:
        scene(0, size)[0].save(tmp_path / name)
    (tmp_path / "in/list.csv").write_text("file\na.jpg\na.png\n../b.png\n")
    again(segmenter, "--predict", tmp_path / "in/list.csv", "--predict_to", tmp_path / "out")
    masks = [row["mask"] for row in table(tmp_path / "out/predictions.csv")]
    assert [Image.open(mask).size for mask in masks] == [(60, 40), (50, 70), (333, 41)]
    assert sorted(masks) == sorted(map(str, tmp_path.glob("out/predicted_masks/*.png")))
    shutil.copytree(tmp_path / "in", tmp_path / "theirs/predicted_masks")
    with pytest.raises(UsageError, match="holds predicted_masks of its own"):
        again(segmenter, "--predict", tmp_path / "in", "--predict_to", tmp_path / "theirs")


@pytest.mark.parametrize("shape", [(8, 8), (8, 9), (8, 41), (23, 8)])
def test_windows_add_up_to_the_whole_picture(shape, monkeypatch):
    monkeypatch.setattr(segmentation, "_AT_ONCE", 1)
    pixels, size = torch.rand(1, 3, *shape), [3 * side + 1 for side in shape]

    def each_pixel_alone(windows):
        assert windows.shape[2:] == (8, 8)
        return windows, torch.ones(len(windows), 2, 2, 5)

    classes, _ = segmentation.segment(each_pixel_alone, Blueprint("", {"img_size": 8}, 8), pixels, size)
    assert classes.equal(F.interpolate(pixels, size, mode="bilinear")[0].argmax(dim=0))


def test_bad_masks_are_listed_by_name(segment, tmp_path):
    data = shutil.copytree(segment.photos, tmp_path / "data")
    (data / "train/masks/1.png").unlink()
    Image.new("L", (30, 20)).save(data / "train/masks/2.png")
    Image.new("L", (60, 40), 7).save(data / "train/masks/4.png")
    (data / "val/masks/1.png").write_text("no picture")
    out = segment.run(tmp_path / "run", "--data", data, "--max_steps", 1, "--max_skipped", 0.2)
    assert {row["file"].removeprefix(f"{data}/"): row["reason"] for row in table(out / "skipped.csv")} == {
        "train/images/1.png": "it has no mask",
        "train/masks/2.png": "the mask is 30x20, but its picture is 60x40",
        "train/masks/4.png": "the value 7 is not one of the classes (--classes, --ignore)",
        "val/masks/1.png": "not a picture in a known format",
    }


def test_a_segmenters_test_split_gives_the_verdict_if_it_has_masks(segment, tmp_path):
    data = shutil.copytree(segment.photos, tmp_path / "data")
    make_scenes(data / "test", 3, seed=200)
    verdict = results(segment.run(tmp_path / "masked", "--data", data, "--max_steps", 1))["verdict"]
    assert (verdict["split"], verdict["samples"]) == ("test", 3)
    shutil.rmtree(data / "test/masks")
    verdict = results(segment.run(tmp_path / "bare", "--data", data, "--max_steps", 1))["verdict"]
    assert (verdict["split"], verdict["samples"]) == ("val", 5)


def test_a_resume_needs_the_same_masks_and_the_same_reading_of_them(segment, tmp_path):
    data = shutil.copytree(segment.photos, tmp_path / "data")
    segment.run(tmp_path / "run", "--stop_at", 1)
    with pytest.raises(UsageError, match="had 3 classes, now 2"):
        segment.run(tmp_path / "run", "--data", data, "--ignore", "auto", "box")
    Image.new("L", (60, 40)).save(data / "train/masks/2.png")
    with pytest.raises(UsageError, match="different masks"):
        segment.run(tmp_path / "run", "--data", data)


def test_two_processes_resume_exactly_and_agree_with_one(segment, tmp_path):
    """On a ViT, which takes windows. Five validation pictures leave one rank a stand-in."""
    flags = ["--model", segment.teachers[0], "--image_size", 32, "--class_weights", 0.5, "--max_steps", 4]
    for name, more in [("whole", []), ("broken", ["--stop_at", 1]), ("broken", [])]:
        fork(segment.flags(tmp_path / name, *flags, *more), 2, script=SCRIPT)
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")
    assert rows(tmp_path / "whole") == rows(tmp_path / "broken")
    one = segment.run(tmp_path / "one", *flags)
    for ours, theirs in zip(rows(one), rows(tmp_path / "whole"), strict=True):
        assert ours == pytest.approx(theirs, rel=0.02)


# The docs and the demos


def test_the_model_cards_snippets_run(classifier, segmenter, finetune):
    for out, name in [(classifier, "label"), (segmenter, "classes")]:
        variables = {"folder": str(out / "model"), "photo": str(finetune.photos / "val/red/0.jpg")}
        exec(re.search(r"```python\n(.*?)```", (out / "model/README.md").read_text(), re.S)[1], variables)
        assert variables[name] == "red" if name == "label" else variables[name].shape == (64, 64)


@pytest.mark.long
@pytest.mark.parametrize(("task", "metric", "least"), [("classify", "top1", 0.95), ("segment", "miou", 0.6)])
def test_the_demo_learns(tmp_path, task, metric, least):
    found = again(tmp_path, "--task", task)
    assert found["final"][metric] > max(least, found["initial"][metric])
    # The classifier starts from a probe that leaves only ten errors to mend, which may be too few to show a gain.
    assert found["verdict"]["outcome"] in (("better", "same") if task == "classify" else ("better",))
    assert "better than chance" in found["verdict"]["summary"]
