"""Adapting a pretrained student: the ridge start, fixed batch norm, and the embedding through the projector."""

import shutil

import numpy as np
import pytest
import timm
import torch
import yaml
from helpers import ROOT, assert_same_weights, call, exported, fork, make_photos, results, rows, save_timm
from PIL import Image
from safetensors.torch import load_file
from sklearn.linear_model import Ridge
from transformers import AutoImageProcessor, AutoModelForImageClassification

import train_distill
from common.config import parse
from common.errors import UsageError
from common.run import Run
from readers.images import ImageSet
from recipes.distill import _Ridge, start_by_ridge
from recipes.vision.evaluation import CentreCrops

CONFIGS = ROOT / "configs/distill"
ADAPT = ["--pretrained", "--projector", "linear", "--ridge_start", "--fixed_batch_norm", "--embedding", "projector"]
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}


@pytest.fixture(scope="module")
def students(tmp_path_factory):
    root = tmp_path_factory.mktemp("students")
    torch.manual_seed(2)
    return {"cnn": save_timm(root / "cnn", "test_resnet", 32), "vit": save_timm(root / "vit", "test_vit", 32, **VIT)}


def adapt(students, kind="cnn"):
    return ["--student", students[kind], "--student_args", *ADAPT, "--teacher_sizes", 64]


def statistics(tensors):
    return {name: x for name, x in tensors.items() if "running_" in name}


def test_ridge_equals_scikit_learns():
    x, y, fit = 3 + torch.randn(50, 7) * torch.arange(1, 8), torch.randn(50, 4), _Ridge()
    for rows_x, rows_y in zip(x.split(16), y.split(16), strict=True):
        fit.add(rows_x, rows_y)
    expected = Ridge(alpha=3 * 50 * x.double().var(dim=0, correction=0).mean().item()).fit(x.double(), y.double())
    weight, bias = fit.solve()
    np.testing.assert_allclose(weight, expected.coef_, atol=1e-6)
    np.testing.assert_allclose(bias, expected.intercept_, atol=1e-5)


def test_the_ridge_start_already_resembles_the_teachers(recipe, students, tmp_path):
    flags = (
        *adapt(students),
        "--stop_at",
        1,
        "--calibration_samples",
        60,
        "--patches",
        "--color_augment",
        0,
        "--min_crop",
        0.7,
    )
    fitted = results(recipe.run(tmp_path / "fitted", *flags))["initial"]
    random = results(recipe.run(tmp_path / "random", *flags, "--ridge_start", "false"))["initial"]
    for name in ("cls_similarity/cnn", "cls_similarity/vit", "patch_similarity/cnn", "patch_similarity/vit"):
        assert fitted[name] > random[name] + 0.1, name


@pytest.mark.parametrize("method", ["running", "batch", "phi_s"])
def test_the_ridge_start_fits_the_standardised_targets(recipe, students, tmp_path, monkeypatch, method):
    def then_check(run, model, targets, samples):
        start_by_ridge(run, model, targets, samples)

        def features(batch):
            pixels = batch["pixels"]
            _, levels = model.eval().read(model.student, model.normalize(pixels[32]))
            return {"student": levels[-1].cls, "teacher": targets(targets.raw(pixels))[0].cls}

        seen = run.collect(ImageSet(samples, CentreCrops([32, 64])), features)
        x, y = seen["student"].double(), seen["teacher"].double()
        expected = Ridge(alpha=3 * len(x) * x.var(dim=0, correction=0).mean().item()).fit(x, y).predict(x)
        assert y.mean(dim=0).abs().max() < 1e-2
        np.testing.assert_allclose(model.projectors["cnn"].cls(seen["student"]).detach(), expected, atol=1e-2)
        raise StopIteration

    monkeypatch.setattr("recipes.distill.start_by_ridge", then_check)
    with pytest.raises(StopIteration):
        recipe.run(tmp_path, *adapt(students), "--standardize", method, "--calibration_samples", 60)


def test_fixed_batch_norm_keeps_its_statistics_and_trains_its_scales(recipe, contrast, students, tmp_path):
    start = load_file(f"{students['cnn']}/model.safetensors")
    backbone = ["--backbone", students["cnn"], "--pretrained", "--fixed_batch_norm"]
    for name, script, flags in [("distill", recipe, adapt(students)), ("contrast", contrast, backbone)]:
        fixed = exported(script.run(tmp_path / name, *flags, "--eval_every", 2))
        live = exported(script.run(tmp_path / f"{name}-live", *flags, "--fixed_batch_norm", "false", "--max_steps", 1))
        torch.testing.assert_close(statistics(fixed), statistics(start), atol=0, rtol=0)
        assert not torch.equal(fixed["bn1.weight"], start["bn1.weight"])
        assert not torch.equal(live["bn1.running_mean"], start["bn1.running_mean"])


@pytest.mark.parametrize("kind", ["cnn", "vit"])
def test_the_export_is_one_timm_model_that_includes_the_projectors(recipe, contrast, students, tmp_path, kind):
    out, photo = recipe.run(tmp_path / "run", *adapt(students, kind)), recipe.photos / "val/red/0.jpg"
    call("--output_dir", out, "--predict", photo)
    predicted, card = np.load(out / "embeddings.npy"), (out / "model/README.md").read_text()
    scope = {"folder": out / "model", "photo": photo}
    exec(card.split("```python")[1].split("```")[0], scope)
    np.testing.assert_allclose(scope["embedding"].detach(), predicted, atol=1e-4)

    stored, headless = exported(out), timm.create_model(f"local-dir:{out / 'model'}", pretrained=True, num_classes=0)
    pixels = AutoImageProcessor.from_pretrained(out / "model")(Image.open(photo))["pixel_values"]
    with torch.no_grad():
        features = headless.eval()(pixels)
        layers = [(stored[f"projectors.{t}.cls.weight"], stored[f"projectors.{t}.cls.bias"]) for t in ("cnn", "vit")]
        np.testing.assert_allclose(torch.cat([features @ w.T + b for w, b in layers], dim=1), predicted, atol=1e-4)
        logits = AutoModelForImageClassification.from_pretrained(out / "model")(pixel_values=pixels).logits
    np.testing.assert_allclose(logits, predicted, atol=1e-4)

    final = results(out)["final"]
    assert call("--output_dir", out, "--eval_only")["final"] == pytest.approx(final)
    flags = *adapt(students, kind), "--ridge_start", "false", "--init_from", out / "model", "--stop_at", 1
    assert results(recipe.run(tmp_path / "warm", *flags))["initial"]["knn_top1"] == final["knn_top1"]
    contrast.run(tmp_path / "other", "--backbone", students[kind], "--init_from", out / "model", "--stop_at", 1)


def test_resuming_is_exact_and_two_processes_agree_with_one(recipe, students, tmp_path):
    flags = *adapt(students), "--reuse", 3, "--reuse_buffer", 24, "--lr", 1e-4
    whole = recipe.run(tmp_path / "whole", *flags)
    for stop in (1, 3, 9):
        broken = recipe.run(tmp_path / "broken", *flags, "--stop_at", stop)
    assert_same_weights(whole, broken)
    assert rows(whole) == rows(broken) and results(whole) == results(broken)
    fork(recipe.flags(tmp_path / "two", *flags), 2)
    assert_same_weights(whole, tmp_path / "two", atol=2e-3)


def test_it_runs_sharded(recipe, students, tmp_path):
    flags = *adapt(students), "--lr", 1e-4, "--max_steps", 2
    fork(recipe.flags(tmp_path / "two", *flags), 2, script=ROOT / "tests/programs/spy.py", env={"SHARD": "1"})
    assert_same_weights(recipe.run(tmp_path / "one", *flags), tmp_path / "two", atol=2e-3)
    start = load_file(f"{students['cnn']}/model.safetensors")["layer1.0.conv1.weight"]
    one, two = (exported(tmp_path / name)["layer1.0.conv1.weight"] - start for name in ("one", "two"))
    assert (one - two).norm() < 0.1 * one.norm() and 0 < two.abs().max() < 5e-5  # plain steps would be 1e-4


def test_a_named_student_starts_gently_from_its_weights(recipe, students, tmp_path):
    flags = ["--student", students["cnn"], "--student_args", "--max_steps", "none", "--epochs", 0]
    start = load_file(f"{students['cnn']}/model.safetensors")
    out = recipe.run(tmp_path / "named", *flags)
    torch.testing.assert_close({name: exported(out)[name] for name in start}, start, atol=0, rtol=0)
    settings = yaml.safe_load((out / "config.yaml").read_text())
    assert settings["ridge_start"] and settings["fixed_batch_norm"] and settings["relative_steps"]
    random = exported(recipe.run(tmp_path / "random", *flags, "--pretrained", "false"))
    assert not random["conv1.0.weight"].equal(start["conv1.0.weight"])


def test_a_student_that_cannot_hold_a_projector_embeds_without_it(recipe, tmp_path):
    student = save_timm(tmp_path / "deit", "deit_tiny_distilled_patch16_224", 32, **VIT)
    out = recipe.run(tmp_path / "run", "--student", student, "--student_args", "--max_steps", 1)
    assert yaml.safe_load((out / "config.yaml").read_text())["embedding"] == "backbone" and results(out)["finished"]


def test_the_test_split_gives_the_verdict_and_no_probe_sees_it(recipe, students, tmp_path):
    data = shutil.copytree(recipe.photos, tmp_path / "data")
    make_photos(data / "test", 2, seed=2)
    for old, new in [("red", "spare"), ("green", "red"), ("spare", "green")]:
        (data / "test" / old).rename(data / "test" / new)
    flags = *adapt(students), "--max_steps", 1
    without, out = recipe.run(tmp_path / "without", *flags), recipe.run(tmp_path / "run", *flags, "--data", data)
    found = results(out)
    assert found["verdict"]["split"] == "test" and rows(out)[0] == rows(without)[0] and rows(out)[0]["knn_top1"] > 0.8
    scores = [found["initial"], found["final"], found["baselines"]["the download"]]
    assert [each["knn_top1"] for each in scores] == [1 / 3] * 3
    assert (out / "model/probe.safetensors").read_bytes() == (without / "model/probe.safetensors").read_bytes()
    assert call("--output_dir", out, "--eval_only")["final"] == pytest.approx(found["final"])


def chosen(*flags, pictures=800, on_cpu=True):
    cfg = parse(train_distill.Config, ["--data", "photos", *map(str, flags)])
    train_distill.choose_settings(cfg, pictures, on_cpu)
    return cfg


def test_data_alone_adapts_a_pretrained_student(capsys):
    alone = chosen()
    assert "--student timm/mobilenetv4_conv_small.e2400_r224_in1k" in capsys.readouterr().out
    assert alone == chosen("--config", CONFIGS / "adapt.yaml") == chosen("--student", alone.student)
    assert alone == chosen("--config", CONFIGS / "mobile.yaml") == chosen("--embedding", "auto")
    assert chosen("--teacher_sizes", 168, 160).teachers == alone.teachers
    assert (alone.start_size, alone.embedding, len(alone.teachers)) == (128, "auto", 2)
    assert alone.pretrained and alone.relative_steps and (alone.image_size, alone.max_steps) == (192, 1200)
    assert chosen("--pretrained", "false") == chosen("--config", CONFIGS / "cpu.yaml", "--pretrained", "false")


def test_the_earlier_adapt_yaml_still_resumes_its_runs():
    """Such a run has its own values for what the file has since left to mobile.yaml."""
    then = {"pretrained": True, "projector": "linear", "ridge_start": True, "fixed_batch_norm": True}
    then |= {"calibration_samples": 800, "stats_momentum": 0.001, "min_crop": 0.3, "color_augment": 0}
    then |= {"batch_size": 32, "warmup": 0.15, "embedding": "projector", "reuse": 4, "max_steps": 600}
    assert yaml.safe_load((CONFIGS / "adapt.yaml").read_text()).items() <= then.items()


def test_the_choices_fit_what_is_given():
    assert chosen(pictures=64_000).max_steps == 8000
    on_a_gpu = chosen(pictures=64_000, on_cpu=False)
    assert (on_a_gpu.max_steps, on_a_gpu.image_size, on_a_gpu.ridge_start) == (100 * 1000, 192, True)
    assert (on_a_gpu.teacher_sizes, on_a_gpu.reuse, on_a_gpu.freeze, on_a_gpu.start_size) == ([224], 1, [], None)
    for student, size in [("resnet18.a1_in1k", 64), ("mobilenetv3_large_100.ra_in1k", 176)]:  # 0.148 G and 0.139 G
        other = chosen("--student", student)
        assert (other.image_size, other.freeze, other.start_size) == (size, [], None)
    vit = chosen("--student", "vit_small_patch14_dinov2.lvd142m", "--projector", "ladder", "--teacher_sizes", 56, 64)
    assert (vit.pretrained, vit.image_size, vit.ridge_start, len(vit.teachers)) == (True, 224, False, 2)
    assert not chosen("--student", "resnet18").starts_pretrained
    assert chosen("--student", "resnet18", "--pretrained").fixed_batch_norm


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("flags", [[], ["--student", "resnet18.a1_in1k"], ["--pretrained"]])
def test_the_papers_config_leaves_nothing_to_choose(flags, on_cpu):
    flags = ["--config", str(CONFIGS / "unic.yaml"), *flags]
    assert chosen(*flags, on_cpu=on_cpu) == parse(train_distill.Config, ["--data", "photos", *flags])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ridge_start"], "need --projector linear"),
        (["--embedding", "projector"], "need --projector linear"),
        (["--fixed_batch_norm"], "Add --pretrained"),
        (["--ridge_start", "--projector", "linear", "--calibration_samples", "0"], "Raise --calibration_samples"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        parse(train_distill.Config, flags)


def test_a_student_without_one_linear_head_is_refused_before_training(recipe, tmp_path):
    flags = "--student", "deit_tiny_distilled_patch16_224", "--student_args", "depth=1", "--projector", "linear"
    with pytest.raises(UsageError, match="cannot hold a projector"):
        recipe.run(tmp_path, *flags, "--embedding", "projector")
    assert not (tmp_path / "metrics.jsonl").exists()


def test_the_baselines_share_the_students_passes_over_the_pictures(recipe, students, tmp_path, monkeypatch):
    collect, raw, passes, taught = Run.collect, train_distill.Targets.raw, [], []

    def noted_pass(run, samples, compute):
        passes.append(len(samples))
        return collect(run, samples, compute)

    def noted_teachers(targets, pixels):
        taught.append(len(pixels[32]))
        return raw(targets, pixels)

    monkeypatch.setattr(Run, "collect", noted_pass)
    monkeypatch.setattr(train_distill.Targets, "raw", noted_teachers)
    flags = [*adapt(students), "--ridge_start", "false", "--calibration_samples", 0, "--stop_at", 1]
    scores = results(recipe.run(tmp_path, *flags))
    assert list(scores["baselines"]) == ["the download", "cnn", "vit"]
    assert not any("baseline" in name for name in scores["initial"])
    assert len(passes) == 2 and sum(taught) == sum(passes) + 12  # and one training batch
