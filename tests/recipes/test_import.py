"""`plainloop import`, on small checkpoints in the originals' layouts. test_import_full_size.py has the real sizes."""

import json
import os
import pickle
import sys
import types

import numpy as np
import originals
import pytest
import timm
import torch
import yaml
from helpers import ROOT, call, picture, results, table
from originals import mlp, resnet, under
from safetensors.torch import load_file, save_file

import cli
import train_av
import train_moe
from common.checkpoint import read_weights
from common.errors import UsageError
from common.state import subset
from recipes.av.encoders import log_mel
from recipes.av.export import with_stored_statistics
from recipes.vision.export import load_encoder
from recipes.vision.models import IMAGENET_MEAN, IMAGENET_STD


def imported(content, folder, *flags):
    folder.mkdir(exist_ok=True)
    torch.save(content, folder / "file.pth", _use_new_zipfile_serialization=False)
    cli.main(["import", str(folder / "file.pth"), str(folder / "run"), *flags])
    return folder / "run"


def refusal(capsys, *words):
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        cli.main(["import", *map(str, words)])
    error = capsys.readouterr().err
    assert error.count("\n") == 1 and not os.path.exists(words[1])
    return error


def assert_embeds_like(run, model, size=32, mean=IMAGENET_MEAN, std=IMAGENET_STD):
    pixels = torch.randint(256, (2, 3, size, size))
    expected = model((pixels / 255 - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None])
    torch.testing.assert_close(load_encoder(run / "model")[0](pixels), expected, atol=1e-4, rtol=1e-4)


def test_unic_predicts_teaches_and_trains_on(recipe, finetune, tmp_path, capsys):
    model, content = originals.unic()
    run = imported(content, tmp_path)
    assert_embeds_like(run, model)
    card = (run / "model/README.md").read_text()
    assert "naver/unic" in card and "non-commercial" in card and "license: cc-by-nc-sa-4.0" in card
    call("--output_dir", run, "--predict", recipe.photos / "val")
    assert np.load(run / "embeddings.npy").shape == (9, 192)

    flags = ["--data", recipe.photos, "--teachers", recipe.teachers[0], "--max_steps", 1, "--lr", 0, "--batch_size", 4]
    flags += ["--calibration_samples", 0, "--probe_samples", 6, "--config", run / "config.yaml"]
    with pytest.raises(UsageError, match="holds an imported model"):
        call(*flags, "--output_dir", run)
    call(*flags, "--output_dir", tmp_path / "on", "--init_from", run)
    trained = read_weights(tmp_path / "on")
    assert trained["projectors.vit.patch.11.2.weight"].equal(
        content["model"]["module.lp.heads.vit.patch.11.layers.2.weight"]
    )
    assert trained["student.blocks.7.attn.qkv.weight"].equal(model.blocks[7].attn.qkv.weight)

    student = recipe.run(tmp_path / "student", "--teachers", run, "--max_steps", 1)
    assert "imported from UNIC. Licence: CC BY-NC-SA" in (student / "model/README.md").read_text()
    assert results(finetune.run(tmp_path / "tuned", "--model", run, "--mode", "probe", "--max_steps", 1))["finished"]
    cli.main(["compare", str(run), str(student)])


@pytest.mark.parametrize(("make", "size"), [(originals.dune, 28), (originals.moco_v3_vit, 32)])
def test_vits_whose_layout_hides_a_difference(tmp_path, make, size):
    model, content = make()
    assert_embeds_like(imported(content, tmp_path), model, size)


@pytest.mark.parametrize("kind", ["moco", "mocov2", "pirl", "mocov3"])
def test_a_resnet_and_its_heads_go_on_training(contrast, tmp_path, kind):
    model, head = resnet(), torch.nn.Linear(512, 128) if kind in ("moco", "pirl") else mlp(512, 512, 128)
    if kind == "pirl":
        weights = under("module.encoder", model) | under("module.head.0", head) | under("module.head_jig.fc1", head)
        content = {"model": weights | under("module.head_jig.fc2", torch.nn.Linear(1152, 128))}
    else:
        part = "module.base_encoder" if kind == "mocov3" else "module.encoder_q"
        content = {"state_dict": under(part, model) | under(f"{part}.fc", head)}
    run = imported(content, tmp_path)
    assert_embeds_like(run, model)
    assert yaml.safe_load((run / "config.yaml").read_text())["method"] == kind
    if kind == "pirl":
        flags = ["--config", run / "config.yaml", "--data", contrast.photos, "--init_from", run, "--epochs", 0]
        flags += ["--image_size", 32, "--small_stem", "false", "--probe_samples", 6]
        call(*flags, "--output_dir", tmp_path / "on", script=contrast.script)
        for name in ("heads.0", "jigsaw_heads.0"):
            torch.testing.assert_close(subset(read_weights(tmp_path / "on"), name), dict(head.state_dict()))
    else:
        torch.testing.assert_close(
            subset(load_file(run / "model/heads.safetensors"), "heads.0"), dict(head.state_dict())
        )


def test_reiqas_two_encoders_give_a_regressor_without_training(contrast, tmp_path, capsys):
    models, runs = [resnet(), resnet()], []
    for model, kind in zip(models, ["reiqa-quality", "reiqa_content"], strict=True):
        content = {"model": under("module.encoder", model) | under("module.head", mlp(512, 512, 128))}
        runs.append(imported(content, tmp_path / kind, "--as", kind))
    assert "pycontrast, reiqa-quality, reiqa-content" in refusal(capsys, runs[0].with_name("file.pth"), tmp_path / "no")
    assert_embeds_like(runs[0], models[0], mean=[0, 0, 0], std=[1, 1, 1])
    assert_embeds_like(runs[1], models[1])

    rows = [f"{picture(tmp_path / f'rated/{i}.png', colour=(12 * i, 0, 0)).name},{i}" for i in range(16)]
    (tmp_path / "rated/metadata.csv").write_text("\n".join(["file_name,mos", *rows]))
    flags = ["--backbone", runs[0], "--pretrained", "--content_model", runs[1], "--epochs", 0, "--val_share", 0.25]
    flags += ["--data", tmp_path / "rated", "--output_dir", tmp_path / "mine", "--image_size", 32, "--batch_size", 4]
    assert call(*flags, script=contrast.script)["final"]["srcc"] > 0.7
    assert load_file(tmp_path / "mine/model/regressor.safetensors")["weight"].shape == (4 * 512,)
    assert_embeds_like(tmp_path / "mine", models[0], mean=[0, 0, 0], std=[1, 1, 1])
    call(*flags, script=contrast.script)
    assert "has finished" in capsys.readouterr().out
    call("--output_dir", tmp_path / "mine", "--predict", tmp_path / "rated", script=contrast.script)
    assert np.corrcoef([float(row["score"]) for row in table(tmp_path / "mine/predictions.csv")], range(16))[0, 1] > 0.9


@pytest.mark.parametrize(("router", "slices"), [("linear", 4), ("cosine", 1)])
def test_swin_moes_rank_files_become_one_model(moe, tmp_path, capsys, router, slices):
    """Four slices are square, and make more than ten files."""
    sizes = ["embed_dim=8", "depths=[2,2]", "num_heads=[1,2]", "window_size=2"]
    settings = {"position_bias": "mlp", "mlp_out_bias": False, "experts": 4, "router": router, "init_std": 0.3}
    cfg = train_moe.Config(model_args=sizes, image_size=16, **settings)
    model = train_moe.build_model(cfg, list("abcde"), train_moe.Placement(4)).eval()
    for layer in originals.shaken(model).mixtures.values():
        layer.bias.zero_()
    master = originals.swin_moe(model, tmp_path / "files", slices)
    cli.main(["import", str(master.with_suffix("") if slices > 1 else master.parent), str(tmp_path / "run")])
    x = torch.randn(3, 3, 16, 16)
    torch.testing.assert_close(train_moe.load_classifier(tmp_path / "run/model")(x).logits, model(x).logits)
    call("--output_dir", tmp_path / "run", "--predict", moe.photos / "val", script=moe.script)
    assert {row["label"] for row in table(tmp_path / "run/predictions.csv")} <= set("01234")
    flags = ["--config", tmp_path / "run/config.yaml", "--init_from", tmp_path / "run", "--data", moe.photos]
    assert call(*flags, "--output_dir", tmp_path / "on", "--max_steps", 1, script=moe.script)["finished"]
    assert not yaml.safe_load((tmp_path / "on/config.yaml").read_text())["flip"]

    master.with_suffix(f".rank{4 * slices - 1}").unlink()
    assert f"{4 * slices - 1} rank files hold {4 - 1 / slices:g} of its 4 experts" in refusal(
        capsys, master, tmp_path / "no"
    )
    master.with_suffix(".rank1").unlink()
    assert "swin.pth.rank1 is missing" in refusal(capsys, master, tmp_path / "no")


def test_selavi_keeps_its_raw_log_mels(tmp_path):
    model = train_av.SeLaVi(train_av.Config(heads=2, clusters=3)).eval()
    run = imported(originals.selavi(model), tmp_path)
    loaded, wave = train_av.load_model(run / "model"), 1000 * torch.randn(1, 4000)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())
    assert loaded.spectrogram(wave, None).equal(log_mel(wave, 24_000, 257)[:, None])
    for source in (run, run / "model"):
        cfg = with_stored_statistics(train_av.Config(init_from=str(source), output_dir=str(tmp_path / "new")))
        assert (cfg.audio_mean, cfg.audio_std) == (0, 1)


def test_statistics_from_a_warm_start_last_through_a_resume(av, tmp_path):
    first = av.run(tmp_path / "first", "--audio_mean", 3, "--max_steps", 1, "--retrieval_clips", 0)
    av.run(tmp_path / "on", "--init_from", first, "--max_steps", 2, "--stop_at", 1, "--retrieval_clips", 0)
    out = av.run(tmp_path / "on", "--max_steps", 2, "--retrieval_clips", 0)
    assert json.loads((out / "model/config.json").read_text())["preprocessing"]["audio_mean"] == 3


def test_a_plain_state_dict_with_and_without_a_head(finetune, tmp_path, capsys):
    model = originals.shaken(timm.create_model("test_vit", img_size=32, num_classes=3))
    pixels = model.pretrained_cfg
    save_file(model.state_dict(), tmp_path / "vit.safetensors")
    assert "--as resnet50" in refusal(capsys, tmp_path / "vit.safetensors", tmp_path / "no")
    cli.main(["import", str(tmp_path / "vit.safetensors"), str(tmp_path / "headed"), "--as=test_vit"])
    assert_embeds_like(tmp_path / "headed", model, mean=pixels["mean"], std=pixels["std"])
    call("--output_dir", tmp_path / "headed", "--predict", finetune.photos / "val", script=finetune.script)
    assert {row["label"] for row in table(tmp_path / "headed/predictions.csv")} <= set("012")

    model.reset_classifier(0)
    content = {"teacher": under("backbone", model) | under("head", mlp(64, 8, 8))}
    assert_embeds_like(imported(content, tmp_path, "--as", "test_vit"), model, mean=pixels["mean"], std=pixels["std"])


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_in_a_file_runs(tmp_path, capsys):
    content = {"model": {"a": torch.zeros(1)}, "args": Payload(str(tmp_path / "ran"))}
    torch.save(content, tmp_path / "saved.pth")
    (tmp_path / "pickled.pth").write_bytes(pickle.dumps(content["args"], protocol=2))
    for name in ("saved.pth", "pickled.pth"):
        assert "could run code" in refusal(capsys, tmp_path / name, tmp_path / "no")
    assert not (tmp_path / "ran").exists()


def test_swins_settings_do_not_need_their_library(tmp_path, monkeypatch):
    module = types.ModuleType("yacs.config")
    module.CfgNode = type("CfgNode", (dict,), {"__module__": "yacs.config"})
    settings, model = module.CfgNode(DATA=module.CfgNode(IMG_SIZE=192)), timm.create_model("test_resnet")
    vars(settings)["__immutable__"] = True
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "yacs.config", module)
        patch.setitem(sys.modules, "yacs", module)
        torch.save({"model": model.state_dict(), "config": settings}, tmp_path / "file.pth")
    cli.main(["import", str(tmp_path / "file.pth"), str(tmp_path / "run"), "--as", "test_resnet"])
    assert load_file(tmp_path / "run/model/model.safetensors")["fc.weight"].equal(model.fc.weight)


def without(start):
    return lambda weights: {name: x for name, x in weights.items() if not name.startswith(f"encoder_q.{start}")}


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        (without("layer3.1.bn2.bias"), [], "lacks 1 tensors of resnet18, such as layer3.1.bn2.bias"),
        (without("layer4.1."), [], "[2, 2, 2, 1] blocks, which is no usual ResNet"),
        (lambda w: w | {"encoder_q.bn1.bias": torch.zeros(3)}, [], "bn1.bias is [3], and in resnet18 [64]"),
        (lambda w: w | {"encoder_q.bn1.bias": torch.zeros(64) / 0}, [], "is not finite"),
        (lambda w: w, ["--as", "selavi"], "no selavi checkpoint. It looks like moco"),
        (lambda w: w, ["--as", "resnet34"], "lacks 80 tensors of resnet34"),
        (lambda w: w, ["--as", "mocco"], "'mocco' is unknown"),
        (lambda w: {"encoder1.conv1.weight": torch.zeros(1)}, [], "PyContrast's CMC"),
        (lambda w: {"net.a": torch.zeros(1), "net.b": torch.zeros(1)}, [], "2 tensors, under net (2)"),
        (lambda w: {}, [], "holds the entries state_dict, and no weights"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_with_what_it_holds(tmp_path, capsys, change, flags, message):
    with torch.device("meta"):
        shapes = under("encoder_q", originals.torchvision.models.resnet18())
    weights = {name: torch.zeros(()).expand(x.shape) for name, x in shapes.items()}
    torch.save({"state_dict": change(weights)}, tmp_path / "file.pth")
    assert message in refusal(capsys, tmp_path / "file.pth", tmp_path / "run", *flags)


def test_a_damaged_file_and_a_folder_that_is_in_use(tmp_path, capsys):
    torch.save({"a": torch.zeros(1000)}, tmp_path / "cut.pth")
    os.truncate(tmp_path / "cut.pth", 2000)
    (tmp_path / "page.pth").write_text("<html>Access denied</html>")
    for name in ("cut.pth", "page.pth"):
        assert "download it again" in refusal(capsys, tmp_path / name, tmp_path / "run")
    with pytest.raises(SystemExit, match="2"):
        cli.main(["import", str(ROOT / "LICENSE"), str(tmp_path)])
    assert "is not an empty folder" in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 2
