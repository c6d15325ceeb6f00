"""What lets a small student beat a download: its chosen embedding, its views, and its teachers' precision."""

import json
import random
import shutil
from collections import Counter

import numpy as np
import pytest
import timm
import torch
from helpers import ROOT, assert_same_weights, call, exported, fork, make_photos, results, rows, save_timm
from PIL import Image
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier

import train_distill
from common.errors import UsageError
from common.run import Reuse, speed
from readers import augment
from recipes import distill
from recipes.vision import embedding
from recipes.vision.evaluation import knn_soft


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    torch.manual_seed(2)
    return ["--student", save_timm(tmp_path_factory.mktemp("student") / "cnn", "test_resnet", 32), "--student_args"]


def classes_in(channels, count, seed, noise=1.0):
    """Rows of 12 channels, of which only those two tell the four classes apart."""
    generator = torch.Generator().manual_seed(seed)
    label, x = torch.arange(count) % 4, noise * torch.randn(count, 12, generator=generator)
    x[:, channels] = 0.7 * torch.randn(count, 2, generator=generator) + 3 * torch.stack([label % 2, label // 2], 1)
    return {"embedding": x + 5, "label": label}


@pytest.mark.parametrize(
    ("channels", "noise", "name"),
    [([0, 1], 3, "the features of a,"), ([3, 4], 3, "the features of b,"), ([8, 9], 0.3, "own features")],
)
def test_validation_chooses_the_space_that_holds_the_classes(channels, noise, name):
    known, val = classes_in(channels, 200, 0, noise), classes_in(channels, 100, 1, noise)
    projectors = {"a": torch.eye(12)[:3], "b": torch.eye(12)[3:6]}
    head = embedding.choose(known["embedding"], projectors, known, val)
    assert name in head.name
    assert knn_soft(*({**x, "embedding": head(x["embedding"])} for x in (known, val))) > 0.85


@pytest.mark.parametrize("outputs", [6, 400])
def test_without_labels_it_is_the_teachers_space_mildly_whitened(outputs):
    generator = torch.Generator().manual_seed(0)
    x, weight = 2 + torch.randn(600, 420, generator=generator), torch.randn(outputs, 420, generator=generator)
    weight *= torch.linspace(3, 0.1, outputs)[:, None]
    found = embedding.choose(x, {"a": weight})(x).double().numpy()
    pca = PCA(min(outputs, 384), svd_solver="full")
    expected = pca.fit_transform((x @ weight.T).double().numpy())
    expected /= (pca.explained_variance_ + 0.1 * pca.explained_variance_.mean()) ** 0.125
    expected /= expected.std()
    assert found.shape == expected.shape
    np.testing.assert_allclose(found @ found.T / outputs, expected @ expected.T / outputs, atol=1e-3)


@pytest.mark.parametrize("value", [1.0, float("nan")])
def test_features_without_variety_give_a_head_all_the_same(value):
    assert embedding.choose(torch.full((1, 5), value), {"a": torch.ones(3, 5)}).weight.isfinite().all()


def test_the_soft_score_is_scikit_learns_accuracy_and_probability_of_the_true_class():
    known, val = classes_in([0, 1], 80, 0), classes_in([0, 1], 30, 1)
    val["label"][:2] = torch.tensor([-1, 7])  # none, and one that training lacks
    vote = KNeighborsClassifier(20, weights=lambda distance: np.exp(-distance / 0.07), metric="cosine")
    x, y = val["embedding"][2:], val["label"][2:]
    probabilities = vote.fit(known["embedding"], known["label"]).predict_proba(x)
    expected = (vote.score(x, y) * 28 + probabilities[range(28), y].sum()) / 2 / 29
    assert knn_soft(known, val) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("labels", ["auto", "none"])
def test_the_export_holds_the_chosen_embedding(recipe, student, tmp_path, labels):
    out = recipe.run(tmp_path, *student, "--labels", labels, "--export", "best", "--eval_every", 2)
    photo, found = recipe.photos / "val/red/0.jpg", results(out)
    call("--output_dir", out, "--predict", photo)
    scope = {"folder": out / "model", "photo": photo}
    exec((out / "model/README.md").read_text().split("```python")[1].split("```")[0], scope)
    np.testing.assert_allclose(scope["embedding"].detach(), np.load(out / "embeddings.npy"), atol=1e-3)
    assert call("--output_dir", out, "--eval_only")["final"] == pytest.approx(found["final"])
    assert call("--output_dir", out, "--eval_only", "--embedding", "backbone")["final"] == pytest.approx(found["final"])
    call("--output_dir", out, "--predict", recipe.photos / "train")
    if labels == "auto":  # it was fitted on these
        x = np.load(out / "embeddings.npy")
        assert np.abs(x.mean(axis=0)).max() < 1e-2 and x.std() == pytest.approx(1, abs=1e-2)
        shares = {row["step"]: row["knn_soft"] for row in rows(out) if "knn_soft" in row}
        assert shares[found["exported_step"]] == max(shares.values()) == pytest.approx(found["final"]["knn_soft"])
        assert found["verdict"]["metric"] == "knn_top1"


def test_the_soft_score_chooses_the_step(recipe, student, tmp_path, monkeypatch):
    evaluate, scores = train_distill.evaluate, {0: (0.8, 0.6), 2: (0.9, 0.7), 4: (0.85, 0.8), 6: (0.9, 0.75)}

    def scripted(cfg, run, *args, **options):
        return evaluate(cfg, run, *args, **options) | dict(zip(("knn_top1", "knn_soft"), scores[run.step], strict=True))

    monkeypatch.setattr(train_distill, "evaluate", scripted)
    assert results(recipe.run(tmp_path, *student, "--export", "best", "--eval_every", 2))["exported_step"] == 4


def test_the_test_split_does_not_choose_the_embedding(recipe, student, tmp_path, monkeypatch):
    data = shutil.copytree(recipe.photos, tmp_path / "data")
    make_photos(data / "test", 2, seed=2)
    choose, judges = embedding.choose, []
    monkeypatch.setattr(embedding, "choose", lambda *args: judges.append(len(args[3]["label"])) or choose(*args))
    recipe.run(tmp_path / "run", *student, "--data", data, "--max_steps", 1)
    assert set(judges) == {len(list(data.glob("val/*/*")))} != {6}


def test_growing_and_recropped_views_resume_exactly(recipe, student, tmp_path, monkeypatch):
    flags = [*student, "--reuse", 3, "--start_size", 24, "--recrop", 0.4, "--max_steps", 8]
    flags += ["--patches", "false", "--fill_buffer", "--reuse_buffer", 24]
    forward, sizes = train_distill.Distiller.forward, []

    def noted(model, pixels, project=True):
        if model.training:
            sizes.append(pixels.shape[2:])
        return forward(model, pixels, project)

    monkeypatch.setattr(train_distill.Distiller, "forward", noted)
    whole = recipe.run(tmp_path / "whole", *flags)
    assert sizes == [(24, 24)] * 6 + [(32, 32)] * 2
    for stop in (3, 7, 9):
        broken = recipe.run(tmp_path / "broken", *flags, "--stop_at", stop)
    assert_same_weights(whole, broken)
    assert rows(whole) == rows(broken)


@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=pytest.mark.long)])
def test_two_processes_choose_the_embedding_that_one_does(recipe, student, tmp_path, sharded):
    flags = [*student, "--lr", 1e-4, "--max_steps", 2, "--patches", "false", "--reuse", 3, "--fill_buffer"]
    flags += ["--reuse_buffer", 24]
    options = {"script": ROOT / "tests/programs/spy.py", "env": {"SHARD": "1"}} if sharded else {}
    fork(recipe.flags(tmp_path / "two", *flags), 2, **options)
    one, two = results(recipe.run(tmp_path / "one", *flags)), results(tmp_path / "two")
    assert two["final"] == pytest.approx(one["final"], abs=2e-3)


def test_a_student_of_one_size_cannot_start_smaller(recipe, tmp_path):
    with pytest.raises(UsageError, match="Drop --start_size"):
        recipe.run(tmp_path, "--start_size", 16)


@pytest.mark.parametrize("flip", [False, True])
def test_a_recropped_picture_is_a_large_enough_part_of_its_view(flip):
    """In a picture whose red and green are its coordinates, the corners say which part it is."""
    random.seed(0)
    ramp = (torch.arange(128) * 2).to(torch.uint8)
    pixels = torch.stack([ramp.expand(128, -1), ramp[:, None].expand(-1, 128), ramp.expand(128, -1)])
    crops = augment.recrop(pixels.expand(40, -1, -1, -1).contiguous(), 64, 0.4, flip).float()
    widths, heights = (crops[:, :2, -1, -1] - crops[:, :2, 0, 0]).T / 254
    areas = widths.abs() * heights
    assert 0.37 < areas.min() < 0.5 and areas.max() > 0.8 and (widths < 0).any() == flip


def test_without_patches_they_are_neither_learned_nor_scored(recipe, tmp_path):
    out = recipe.run(tmp_path / "run", "--patches", "false")
    start = exported(recipe.run(tmp_path / "start", "--patches", "false", "--max_steps", "none", "--epochs", 0))
    changed = [name for name, x in exported(out).items() if name.startswith("projectors.") and not x.equal(start[name])]
    assert changed and not any(".patch." in name for name in changed)
    assert not any("patch" in name for name in results(out)["final"])
    with pytest.raises(UsageError, match="Add --patches false"):
        recipe.run(tmp_path / "shifted", "--recrop", 0.5, "--patches")


def test_a_full_buffer_spreads_the_first_updates_over_its_views():
    def uses(full):
        reuse, counts = Reuse(16, 400, 32, seed=0, full=full), Counter()
        for step in range(20):
            new = [torch.arange(2 * group, 2 * group + 2) for group in reuse.new_groups(step, 0)]
            counts.update(reuse.mix(step, new)[0].tolist())
        return counts

    assert len(uses(False)) == 70 and len(uses(True)) > 300 and max(uses(True).values()) < 8


def test_the_teachers_see_each_centre_crop_once(recipe, student, tmp_path, monkeypatch):
    raw, taught = train_distill.Targets.raw, []

    def counted(targets, pixels):
        taught.append(len(pixels[32]) * (not torch.is_grad_enabled()))
        return raw(targets, pixels)

    monkeypatch.setattr(train_distill.Targets, "raw", counted)
    remembering = recipe.run(tmp_path / "remembering", *student, "--eval_every", 2)
    assert sum(taught) == len(list(recipe.photos.glob("*/*/*.jpg"))) + 6  # and the report's figure
    monkeypatch.setattr(distill, "_MOST_REMEMBERED", 0)
    forgetting = recipe.run(tmp_path / "forgetting", *student, "--eval_every", 2)
    assert results(forgetting)["baselines"] == results(remembering)["baselines"]
    assert results(forgetting)["final"] == pytest.approx(results(remembering)["final"], abs=1e-4)


def test_teachers_use_bf16_only_where_the_processor_has_it_and_a_run_moves_on(recipe, tmp_path, monkeypatch):
    load, teachers = distill.load_teachers, []
    monkeypatch.setattr(distill, "load_teachers", lambda *args: teachers.append(load(*args)) or teachers[-1])
    monkeypatch.setattr(speed, "_WORTH_BF16", 1)
    dtypes = []
    for has_bf16, out, stop in [(False, "exact", 9), (True, "moved", 2), (False, "moved", 4), (True, "moved", 9)]:
        monkeypatch.setattr(speed, "has_bf16", lambda has_bf16=has_bf16: has_bf16)
        recipe.run(tmp_path / out, "--stop_at", stop)
        dtypes.append({p.dtype for p in teachers[-1]["vit"].parameters()})
    assert torch.bfloat16 in dtypes[1] and dtypes[2] == {torch.float32}
    exact, moved = ([row["loss"] for row in rows(tmp_path / out)[1:]] for out in ("exact", "moved"))
    assert moved == pytest.approx(exact, rel=0.02) and moved != exact
    assert "vit" in json.loads((tmp_path / "moved/costs.json").read_text())["models"]


def test_the_student_stands_beside_a_mobilenet_of_its_cost(recipe, tmp_path):
    flags = "--student", "resnet18", "--student_args", "--image_size", 48, "--max_steps", 1, "--projector", "linear"
    out = recipe.run(tmp_path, *flags, "--calibration_samples", 0)
    found, costs = results(out), json.loads((out / "costs.json").read_text())["models"]
    rival, student = costs["the MobileNetV3 download"], costs["this student"]
    assert 0.75 < rival["multiply_adds"] / student["multiply_adds"] < 1.1
    assert "the MobileNetV3 download" in found["verdict"]["summary"]

    model = timm.create_model("hf-hub:timm/mobilenetv3_large_100.ra_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(rival["image_size"], crop_pct=1.0, interpolation="bicubic")
    known, val = (sorted(recipe.photos.glob(f"{split}/*/*.jpg")) for split in ("train", "val"))
    with torch.no_grad():
        x = [model(torch.stack([transform(Image.open(file)) for file in files])) for files in (known, val)]
    vote = KNeighborsClassifier(20, weights=lambda distance: np.exp(-distance / 0.07), metric="cosine")
    score = vote.fit(x[0], [file.parent.name for file in known]).score(x[1], [file.parent.name for file in val])
    assert found["baselines"]["the MobileNetV3 download"]["knn_top1"] == pytest.approx(score)


def test_each_script_starts_from_the_model_that_another_has_trained(recipe, finetune, student, tmp_path):
    classifier = tmp_path / "classifier"
    call(
        "--data",
        recipe.photos,
        "--output_dir",
        classifier,
        "--model",
        student[1],
        "--epochs",
        0,
        script=finetune.script,
    )
    flags = "--data", recipe.photos, "--image_size", 32, "--max_steps", 1, "--batch_size", 12, "--workers", 0
    distilled = tmp_path / "distilled"
    call(*flags, "--teachers", *recipe.teachers, "--output_dir", distilled, "--init_from", classifier)
    scratch = recipe.run(tmp_path / "scratch", "--max_steps", 1)  # a ViT without published weights
    call(*flags, "--output_dir", tmp_path / "tuned", "--init_from", scratch, script=finetune.script)
    for out, architecture in [(distilled, "test_resnet"), (tmp_path / "tuned", "test_vit")]:
        assert json.loads((out / "model/config.json").read_text())["architecture"] == architecture
