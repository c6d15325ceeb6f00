"""train_contrast.py from end to end, in this process."""

import json
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from helpers import ROOT, assert_same_weights, call, exported, picture, results, rows, snapshot, table
from PIL import Image, ImageFilter
from safetensors.torch import load_file
from scipy.stats import spearmanr
from transformers import AutoImageProcessor, AutoModel

import train_contrast
from common.checkpoint import read_weights
from common.config import parse, to_dict
from common.errors import RunError, UsageError
from common.run import Run
from common.state import subset
from recipes import reiqa
from recipes.contrast import stop_if_collapsed, warm_start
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


def test_a_collapse_ends_the_run_and_leaves_the_last_sound_model(contrast, tmp_path, capsys, monkeypatch):
    steps, features, rate = [], train_contrast.Encoder.features, train_contrast.learning_rate
    monkeypatch.setattr(train_contrast, "learning_rate", lambda *args: steps.append(args[1]) or rate(*args))
    monkeypatch.setattr(train_contrast.Encoder, "features", lambda self, x: features(self, x * (steps[-1:] != [2])))
    collapsed = Run.collapsed
    monkeypatch.setattr(Run, "collapsed", lambda *args: steps.append(None) or collapsed(*args))  # it sees again
    flags = ["--labels", "none", "--eval_every", 1, "--max_steps", 4, "--export", "best"]
    with pytest.raises(RunError, match="step 2 is exported, but the features have collapsed"):
        contrast.run(tmp_path / "stopped", *flags)
    assert results(tmp_path / "stopped")["ended_early"]["step"] == 3
    first, second = (row["effective_rank"] for row in rows(tmp_path / "stopped")[1:3])
    assert first > second  # which is no score to choose by
    assert results(contrast.run(tmp_path / "regardless", *flags, "--stop_early", "false"))["exported_step"] == 4
    assert "warning: the features have collapsed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("step", "start", "now", "queries_alike", "collapsed"),
    [
        (5, (0.2, 6), (1e-5, 3), False, False),  # batch norm's statistics lag behind
        (5, (0.2, 6), (1e-5, 3), True, True),
        (5, (0.2, 6), (0.2, 6), True, False),
        (500, (0.2, 6), (1e-5, 3), False, True),
        (500, (0.2, 6), (0.5, 1.2), False, True),
        (500, (0.004, 1.8), (0.005, 1.5), False, False),  # the validation pictures are alike
    ],
)
def test_what_counts_as_a_collapse(step, start, now, queries_alike, collapsed):
    seen, (start, now) = [], (dict(zip(("spread", "effective_rank"), x, strict=True)) for x in (start, now))
    run = SimpleNamespace(step=step, results={"initial": start}, collapsed=seen.append)
    stop_if_collapsed(run, now, 20, torch.ones(1, 6, 8) if queries_alike else torch.randn(1, 6, 8))
    assert bool(seen) == collapsed


def chosen(*flags, pictures=5000, rated=False, device="cpu"):
    cfg = parse(train_contrast.Config, ["--data", "photos", *map(str, flags)])
    accelerator = SimpleNamespace(device=torch.device(device), num_processes=1)
    train_contrast.choose_settings(cfg, SimpleNamespace(train=range(pictures), rated=rated), accelerator)
    return cfg


@pytest.mark.parametrize(("rated", "config"), [(False, "cpu"), (True, "cpu_reiqa")])
def test_data_alone_gets_the_config_for_a_cpu(rated, config, capsys):
    cfg, file = chosen(rated=rated), ROOT / f"configs/contrast/{config}.yaml"
    assert "--backbone resnet14t" in capsys.readouterr().out
    assert yaml.safe_load(file.read_text()).items() <= to_dict(cfg).items()
    assert cfg == chosen("--config", file, rated=rated)
    assert cfg.content_model == ("facebook/dinov2-small" if rated else None)


def test_choices_fit_what_is_given():
    own = chosen("--backbone", "resnet50")
    assert (own.backbone_args, own.image_size, own.optimizer, own.starts_pretrained) == ([], 224, "sgd", False)
    assert chosen("--method", "moco").parts == train_contrast.PRESETS["moco"]
    assert chosen("--grad_accum", 2).parts.memory == chosen("--grad_accum", 2, rated=True).parts.memory == "queue"
    assert (chosen("--lr", 0.002).optimizer, chosen("--epochs", 3).max_steps) == ("adamw", None)
    assert (chosen("--optimizer", "sgd").lr, chosen("--optimizer", "sgd").weight_decay) == (0.03, 1e-4)
    assert (chosen(pictures=30).batch_size, chosen(pictures=960_000).max_steps) == (30, 10_000)
    assert (chosen("--method", "moco").ema, chosen("--method", "moco", "--max_steps", 10**5).ema) == (0.95, None)
    assert chosen("--content_model", "none", rated=True).content_model is None
    gpu = chosen(device="cuda", pictures=256_000)
    assert (gpu.backbone, gpu.image_size, gpu.max_steps) == ("resnet18", 224, 100_000)


@pytest.mark.parametrize(
    "config",
    [path for path in sorted(ROOT.glob("configs/contrast/*")) if "cpu" not in path.stem and path.stem != "demo"],
    ids=lambda path: path.stem,
)
def test_nothing_is_chosen_for_a_paper_config(config):
    stated = parse(train_contrast.Config, ["--data", "photos", "--config", str(config)])
    for pictures, device in [(50, "cpu"), (10**6, "cuda")]:
        assert chosen("--config", config, pictures=pictures, device=device) == stated
        assert chosen("--config", config, "--content_model", "none", pictures=pictures, rated=True) == stated
    assert (stated.flip, stated.ema, stated.starts_pretrained, stated.relative_steps) == (True, None, False, False)


def test_named_weights_are_loaded_and_move_gently(contrast, tiny_teachers, tmp_path):
    source, flags = load_file(f"{tiny_teachers[1]}/model.safetensors"), ["--backbone", tiny_teachers[1]]
    trained = exported(contrast.run(tmp_path / "run", *flags, "--max_steps", 2))
    for name, x in source.items():
        if "running" in name:
            assert trained[name].equal(x)
        elif x.ndim == 4:
            assert 0 < (trained[name] - x).norm() < 0.01 * x.norm()
    fresh = train_contrast.Encoder(chosen(*flags, "--pretrained", "false", "--image_size", 64))
    assert (fresh.backbone.conv1[0].weight - source["conv1.0.weight"]).norm() > source["conv1.0.weight"].norm()
    for start in (tmp_path / "run", tmp_path / "run/checkpoints/step-2"):
        warm_start(train_contrast.Encoder(chosen("--init_from", start)), start)  # whose backbone it builds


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
    out = contrast.run(tmp_path / "run", *flags, "--content_model", "none")
    alone, predicted = results(out)["final"], scores(contrast, out, rated / "test")
    assert alone["srcc"] == pytest.approx(spearmanr(predicted, ratings(rated / "test"))[0]) and alone["srcc"] > 0.6
    assert alone["plcc"] == pytest.approx(np.corrcoef(predicted, ratings(rated / "test"))[0, 1])

    # A content model joins a finished run without more training.
    content, weights, before = tiny_teachers[backbone == "cnn"], exported(out), snapshot(out / "checkpoints")
    joined = results(contrast.run(out, *flags, "--content_model", content))["final"]
    assert results(out)["verdict"]["final"] == pytest.approx(alone["srcc"])  # as step 0 had no content model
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


def test_the_test_ratings_choose_nothing(contrast, rated, tiny_teachers, tmp_path, monkeypatch):
    monkeypatch.setattr(reiqa, "CONTENT_MODEL", tiny_teachers[0])
    other = shutil.copytree(rated, tmp_path / "other")
    (other / "test/metadata.csv").write_text("file,mos\n" + "".join(f"{i}.png,{math.sin(i)}\n" for i in range(12)))
    flags = ["--max_steps", 1, "--export", "best", "--val_share", 0.2]
    runs = [contrast.run(tmp_path / f"run {data.name}", "--data", data, *flags) for data in (rated, other)]
    torch.testing.assert_close(*(load_file(out / "model/regressor.safetensors") for out in runs), atol=0, rtol=0)
    assert rows(runs[0]) == rows(runs[1]) and results(runs[0])["verdict"]["split"] == "test"


def test_step_0_is_scored_as_the_export_is(contrast, rated, tiny_teachers, tmp_path, monkeypatch):
    """With an encoder that cannot change, no score may: not even by the content model, which ratings bring in."""
    monkeypatch.setattr(reiqa, "CONTENT_MODEL", tiny_teachers[1])
    flags = ["--data", rated, *contrast.VIT, "--max_steps", 1, "--lr", 0]
    found = results(out := contrast.run(tmp_path, *flags))
    assert found["initial"] == pytest.approx(found["final"], abs=1e-4)
    assert found["final"]["plcc"] != found["final"]["encoder_plcc"]
    assert found["final"]["srcc"] == pytest.approx(
        spearmanr(scores(contrast, out, rated / "test"), ratings(rated / "test"))[0]
    )
    verdict = results(contrast.run(out, *flags, "--content_model", "none"))["verdict"]
    assert (verdict["start"], verdict["final"]) == pytest.approx([found["final"]["encoder_srcc"]] * 2)


@torch.no_grad()
def test_a_content_model_is_read_at_four_depths(tiny_teachers, tmp_path):
    import timm
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    pixels = torch.randint(256, (1, 3, 224, 224), dtype=torch.uint8)
    vit = Dinov2Model(Dinov2Config(hidden_size=8, num_attention_heads=1, initializer_range=0.3, patch_size=56)).eval()
    vit.save_pretrained(tmp_path)
    BitImageProcessor(image_mean=[0.5] * 3, image_std=[0.5] * 3).save_pretrained(tmp_path)
    output = vit(pixels / 127.5 - 1, output_hidden_states=True)
    tokens = [*(output.hidden_states[block][:, 0] for block in (3, 6, 9)), output.pooler_output]
    torch.testing.assert_close(
        reiqa.Content(str(tmp_path), True).viewer(pixels), torch.cat(tokens, 1), atol=1e-4, rtol=1e-4
    )

    cnn = timm.create_model(f"local-dir:{tiny_teachers[1]}", pretrained=True).eval()
    stages = cnn.forward_intermediates((pixels / 255 - torch.tensor([0.5, 0.4, 0.3])[:, None, None]) / 0.3)[1][1:]
    moments = [x for stage in stages for x in (stage.mean(dim=(2, 3)), stage.std(dim=(2, 3), correction=0))]
    torch.testing.assert_close(
        reiqa.Content(tiny_teachers[1], True).viewer(pixels), torch.cat(moments, 1), atol=1e-4, rtol=1e-4
    )
