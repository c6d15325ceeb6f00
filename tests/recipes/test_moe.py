"""train_moe.py from flags to files, in this process."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_weights, call, exported, make_photos, picture, results, rows, save_timm, table
from PIL import Image
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

import train_moe
from common.checkpoint import read_weights
from common.config import parse, read_settings, to_dict
from common.errors import UsageError
from common.schedules import set_lr
from recipes.vision import export
from train_moe import Config, Placement, build_model, load_classifier

EASY = ["--rand_augment", "none", "--mixup", 0, "--cutmix", 0, "--erasing", 0, "--lr", 1e-2, "--save_every", 0]
QUIET = [*EASY, "--log_every", 10]


@pytest.fixture(scope="module")
def trained(moe, tmp_path_factory):
    return moe.run(tmp_path_factory.mktemp("moe") / "run", *QUIET, "--max_steps", 30)


@pytest.fixture(scope="module")
def dense(moe, tmp_path_factory):
    return moe.run(tmp_path_factory.mktemp("dense") / "run", *QUIET, "--max_steps", 20, "--experts", 1)


def test_it_learns_and_logs_each_layers_load(trained):
    assert results(trained)["final"]["top1"] >= 8 / 9 > results(trained)["initial"]["top1"]
    row = rows(trained)[1]
    for block in ("0.1", "1.1"):
        assert sum(row[f"load/{block}/{expert}"] for expert in range(4)) == pytest.approx(1)
        assert 0 < row[f"dropped/{block}"] < 0.75


def test_each_kind_of_balancing_evens_the_load(moe, tmp_path):
    def imbalance(kind):
        flags = ["--balance", kind, "--balance_weight", 1, "--bias_rate", 0.01, "--lr", 3e-3, "--max_steps", 30]
        last = rows(moe.run(tmp_path / kind, *QUIET, *flags, "--flip"))[-1]
        return sum(abs(share - 0.25) for name, share in last.items() if name.startswith("load/"))

    unbalanced = imbalance("off")
    for kind in ("load_importance", "gshard", "bias"):
        assert imbalance(kind) < 0.5 * unbalanced, kind


def test_the_model_cards_snippet_agrees_with_predict(moe, trained, photos, tmp_path):
    new = shutil.copytree(photos / "val", tmp_path / "new")
    (new / "broken.jpg").write_bytes(b"no picture")
    out = shutil.copytree(trained, tmp_path / "run")
    call("--output_dir", out, "--predict", new, script=moe.script)
    predictions = table(out / "predictions.csv")
    assert len(predictions) == len(np.load(out / "embeddings.npy")) == 9
    assert [row["file"] for row in table(out / "skipped.csv")] == [str(new / "broken.jpg")]
    snippet = re.search(r"```python\n(.*?)```", (out / "model/README.md").read_text(), re.DOTALL)[1]
    for row in predictions[::4]:
        exec(snippet, names := {"folder": out / "model", "photo": row["file"]})
        model = names["model"]
        confidence = model(model.normalize(names["pixels"][None])).logits.softmax(dim=1).max().item()
        assert (names["label"], confidence) == (row["label"], pytest.approx(float(row["confidence"]), abs=1e-5))
    right = [row["file"].split("/")[-2] == row["label"] for row in predictions]
    assert np.mean(right) == pytest.approx(results(trained)["final"]["top1"])


def test_eval_only_needs_no_training_data_and_counts_unknown_classes_as_errors(moe, trained, photos, tmp_path, capsys):
    val = shutil.copytree(photos / "val", tmp_path / "val")
    picture(val / "amber/0.jpg")
    call("--output_dir", trained, "--eval_only", "--val_data", val, "--data", tmp_path / "gone", script=moe.script)
    scores = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert (scores["top1"], scores["top5"]) == pytest.approx((0.9 * results(trained)["final"]["top1"], 0.9))


def test_resume_is_exact_with_every_option_on(moe, tmp_path):
    flags = ["--experts", 8, "--top_k", 2, "--normalize_gates", "--router", "cosine", "--balance", "bias"]
    flags += ["--position_bias", "mlp", "--mlp_out_bias", "false", "--grad_accum", 2, "--image_size", 40]
    flags += ["--batch_size", 7, "--max_steps", 4, "--shared_expert", "--optimizer", "muon"]
    whole, broken = moe.run(tmp_path / "whole", *flags), moe.run(tmp_path / "broken", *flags, "--stop_at", 3)
    assert_same_weights(whole, moe.run(broken, *flags))
    assert rows(whole) == rows(broken) and exported(whole)["layers.1.blocks.1.mlp.bias"].any()


def test_accumulation_only_splits_the_batch(moe, tmp_path):
    one, three = (moe.run(tmp_path / str(n), *moe.EXACT, "--batch_size", 11, "--grad_accum", n) for n in (1, 3))
    for name in ("loss", "grad_norm", "load/1.1/0"):
        assert [row[name] for row in rows(three)[1:]] == pytest.approx([row[name] for row in rows(one)[1:]], rel=1e-3)


def test_a_capacity_that_rounds_to_zero_still_admits_one_token(moe, tmp_path):
    out = moe.run(tmp_path, "--batch_size", 1, "--capacity_factor", 0.1, "--max_steps", 2)
    assert all(row["dropped/0.1"] < 1 and row["loss"] > 0 for row in rows(out)[1:])


def test_experts_differ_by_seed_layer_and_index_but_not_by_rank(moe, tmp_path):
    def experts(seed, *place):
        model = build_model(parse(Config, moe.flags(tmp_path, "--seed", seed)), "ab", Placement(4, *place))
        return {name: x for name, x in model.state_dict().items() if "experts" in name and name.endswith("weight")}

    first, second, half = experts(0), experts(1), experts(0, 1, 2)
    assert len({x.flatten()[0].item() for x in [*first.values(), *second.values()]}) == 2 * len(first) == 32
    assert len(half) == 8 and all(x.equal(first[name]) for name, x in half.items())


def test_the_dense_twin_loads_in_timm(dense, photos):
    import timm

    theirs, ours = timm.create_model(f"local-dir:{dense}/model", pretrained=True), load_classifier(dense / "model")
    image = Image.open(photos / "val/red/0.jpg")
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))(image)
    torch.testing.assert_close(
        theirs.eval()(x[None]), ours(ours.normalize(ours.card.view(image)["pixels"][None])).logits
    )
    assert theirs.pretrained_cfg["label_names"] == ["blue", "green", "red"]


@pytest.mark.parametrize(("flag", "folder", "k"), [("--init_from", "", 1), ("--model", "model", 2)])
def test_upcycling_a_dense_run_keeps_its_scores(moe, dense, tmp_path, flag, folder, k):
    flags = [flag, dense / folder, "--top_k", k, "--shared_expert", k == 2, "--max_steps", 3]
    whole, broken = moe.run(tmp_path / "whole", *flags), moe.run(tmp_path / "broken", *flags, "--stop_at", 1)
    assert results(whole)["initial"]["val_loss"] == pytest.approx(results(dense)["final"]["val_loss"], abs=1e-5)
    assert_same_weights(whole, moe.run(broken, *flags[2 * (flag == "--init_from") :]))
    first, second = (exported(whole)[f"layers.0.blocks.1.mlp.experts.{e}.fc1.weight"] for e in (0, 1))
    assert not first.equal(second)


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("test_vit", {"patch_size": 8, "embed_dim": 16, "depth": 1}),
        ("eva02_tiny_patch14_224", {"patch_size": 8, "embed_dim": 24, "depth": 2}),
        ("swinv2_tiny_window8_256", {"embed_dim": 8, "depths": [1, 2], "num_heads": [1, 2], "window_size": 4}),
    ],
)
def test_upcycling_other_families(tmp_path, architecture, arguments):
    import timm

    folder = save_timm(tmp_path / "model", architecture, 32, img_size=32, **arguments)
    model = build_model(Config(model=folder, image_size=32, experts=3), "ab", Placement(3)).eval()
    x, original = torch.randn(3, 3, 32, 32), timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    assert model.mixtures and model.normalize.mean.tolist() == pytest.approx([0.5, 0.4, 0.3])
    torch.testing.assert_close(model(x).embedding, original(x), atol=1e-5, rtol=1e-5)


def test_upcycling_a_transformers_vit(tmp_path):
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
    sizes["id2label"] = {0: "b", 1: "a"}
    original = ViTForImageClassification(ViTConfig(**sizes, image_size=32, patch_size=8, initializer_range=0.3)).eval()
    original.save_pretrained(tmp_path)
    ViTImageProcessor(image_mean=[0.1, 0.2, 0.3]).save_pretrained(tmp_path)
    model = build_model(Config(model=str(tmp_path), image_size=32), "ab", Placement(8)).eval()
    x = torch.randn(3, 3, 32, 32)
    torch.testing.assert_close(model(x).logits, original(x).logits.flip(1), atol=1e-4, rtol=1e-4)
    assert model.normalize.mean.tolist() == pytest.approx([0.1, 0.2, 0.3], abs=1e-6)


def test_upcycling_keeps_a_heads_rows_only_for_classes_of_the_same_names(moe, dense, tmp_path):
    cfg, old = parse(Config, moe.flags(tmp_path, "--model", dense / "model")), exported(dense)["head.fc.weight"]
    assert not build_model(cfg, ["cat", "dog", "fox"], Placement(4)).net.head.fc.weight.any()
    new = build_model(cfg, ["amber", "red"], Placement(4)).net.head.fc.weight
    assert not new[0].any() and new[1].equal(old[2])


def test_an_imagenet_head_is_known_by_its_wordnet_ids(tmp_path):
    folder = Path(save_timm(tmp_path / "model", "test_vit", 32, img_size=32, embed_dim=16, depth=1))
    config, head = json.loads((folder / "config.json").read_text()), torch.randn(1000, 16)
    (folder / "config.json").write_text(json.dumps(config | {"num_classes": 1000}))
    weights = load_file(folder / "model.safetensors") | {"head.weight": head, "head.bias": torch.zeros(1000)}
    save_file({name: x.clone() for name, x in weights.items()}, folder / "model.safetensors")
    goldfish_and_tench = ["n01443537", "n01440764"]
    model = build_model(Config(model=str(folder), image_size=32), goldfish_and_tench, Placement(8))
    assert model.net.head.weight.equal(head[[1, 0]])


def chosen(*flags, pictures=5000, device="cpu"):
    cfg = parse(Config, ["--data", "photos", *map(str, flags)])
    train_moe.choose_settings(cfg, pictures, SimpleNamespace(device=torch.device(device), num_processes=1))
    return cfg


def test_data_alone_gets_the_config_for_a_cpu_and_no_mirroring(capsys):
    cfg = chosen()
    assert read_settings(Config, ROOT / "configs/moe/cpu.yaml").items() <= to_dict(cfg).items() and not cfg.flip
    assert "--image_size 32" in capsys.readouterr().out and chosen("--relative_steps").optimizer == "adamw"
    assert (chosen(pictures=100).max_steps, chosen(pictures=2_048_000).max_steps) == (500, 16_000)
    for other in (chosen("--model", "vit_tiny_patch16_224"), chosen("--image_size", 224), chosen(device="cuda")):
        assert (other.model_args, other.image_size, other.max_steps) == ([], 224, None)


def test_the_dense_twin_has_the_mixtures_work_and_training(capsys):
    mixture, twin = chosen(), chosen("--experts", 1)
    differing = {name for name, value in to_dict(mixture).items() if value != getattr(twin, name)}
    assert differing - set(twin.idle) == {"model_args", "experts"}
    work = []
    for cfg in (mixture, twin):
        model = build_model(cfg, "ab", Placement(cfg.experts)).eval()
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(1, 3, 32, 32))
        work.append(counter.get_total_flops())
    assert work[1] < work[0] < 1.02 * work[1], "only the routers come on top"
    assert len(set(re.findall(r"(\S+) GFLOPs", capsys.readouterr().out))) == 1


@pytest.mark.parametrize("size", ["small", "base"])
def test_nothing_is_chosen_for_a_paper_config(size):
    flags = ["--config", str(ROOT / f"configs/moe/swin_moe_{size}.yaml")]
    stated = parse(Config, ["--data", "photos", *flags])
    assert chosen(*flags, pictures=50) == chosen(*flags, pictures=10**7, device="cuda") == stated and stated.flip


def test_a_warm_start_builds_its_sources_model_and_takes_relative_steps(dense, trained):
    for source, experts in [(dense, 8), (trained, 4), (trained / "checkpoints/step-30", 4)]:
        cfg = chosen("--init_from", source)
        model = build_model(cfg, ["blue", "green", "red"], Placement(cfg.experts))
        assert (cfg.image_size, cfg.experts) == (16, experts)
    weight = model.net.patch_embed.proj.weight
    start, weight.grad = weight.detach().clone(), torch.ones_like(weight)
    optimizer = train_moe.make_optimizer(replace(cfg, weight_decay=0), model)
    set_lr(optimizer, 0.01)
    optimizer.step()
    sizes = start.square().mean(dim=(1, 2, 3), keepdim=True).sqrt()
    torch.testing.assert_close(weight.detach(), start - 0.01 * sizes)
    assert not chosen("--init_from", dense, "--lr", 5e-5).relative_steps  # a rate that was meant for plain steps


def test_a_test_split_gives_the_verdict_and_chooses_nothing(moe, tmp_path):
    data = tmp_path / "data"
    make_photos(data / "train", 8)
    make_photos(data / "test", 3, seed=1)
    out = moe.run(tmp_path / "run", *QUIET, "--data", data, "--export", "best", "--max_steps", 2, "--eval_every", 1)
    call("--output_dir", out, "--predict", data / "test", script=moe.script)
    right = [row["file"].split("/")[-2] == row["label"] for row in table(out / "predictions.csv")]
    verdict = results(out)["verdict"]
    assert (verdict["split"], verdict["samples"], verdict["final"]) == ("test", 9, pytest.approx(np.mean(right)))
    assert results(out)["initial"]["val_loss"] != rows(out)[0]["val_loss"]


def test_a_warm_start_matches_classes_by_name(moe, trained, tmp_path):
    cfg = parse(Config, moe.flags(tmp_path, "--init_from", trained))
    new, old = build_model(cfg, ["amber", "red"], Placement(4)).net.state_dict(), exported(trained)
    assert not new["head.fc.weight"][0].any() and new["head.fc.weight"][1].equal(old["head.fc.weight"][2])
    assert all(x.equal(old[name]) for name, x in new.items() if not name.startswith("head"))


def test_an_unfinished_runs_head_is_kept_only_for_the_same_classes(moe, tmp_path):
    stopped = moe.run(tmp_path / "stopped", "--stop_at", 1)
    cfg, old = parse(Config, moe.flags(tmp_path / "new", "--init_from", stopped)), read_weights(stopped)
    same = build_model(cfg, ["blue", "green", "red"], Placement(4)).state_dict()
    other = build_model(cfg, ["amber", "blue", "green"], Placement(4)).state_dict()
    assert all(x.equal(old[name]) for name, x in same.items())
    assert {name for name, x in other.items() if not x.equal(old[name])} == {"net.head.fc.weight", "net.head.fc.bias"}
    assert not other["net.head.fc.weight"].any()


def test_a_finished_run_starts_another_from_its_export(moe, tmp_path):
    first = moe.run(tmp_path / "first", "--max_steps", 3, "--eval_every", 1, "--average_best", 2)
    assert not exported(first)["head.fc.weight"].equal(read_weights(first)["net.head.fc.weight"])
    cfg = parse(Config, moe.flags(tmp_path / "second", "--init_from", first))
    started = build_model(cfg, ["blue", "green", "red"], Placement(4)).net.state_dict()
    torch.testing.assert_close(dict(started), exported(first), atol=0, rtol=0)


def test_an_encoder_is_a_start_but_no_classifier(moe, dense, tmp_path):
    card, stored = export.read(dense / "model")
    backbone = {name: x for name, x in stored.net.items() if not name.startswith("head.")}
    export.write(tmp_path / "encoder", export.Card(card.blueprint, card.normalize), backbone)
    cfg = parse(Config, moe.flags(tmp_path / "run", "--init_from", tmp_path / "encoder", "--experts", 1))
    started = build_model(cfg, ["a", "b"], Placement(1)).net.state_dict()
    assert all(started[name].equal(x) for name, x in backbone.items()) and not started["head.fc.weight"].any()
    with pytest.raises(UsageError, match="it has no classes"):
        load_classifier(tmp_path / "encoder")


def test_frozen_experts_stay_fixed(moe, trained, tmp_path):
    out = moe.run(tmp_path, "--init_from", trained / "model", "--freeze", "layers.1.blocks.1.mlp.experts")
    before, after = exported(trained), exported(out)
    same = {name for name in after if name.endswith("fc1.weight") and after[name].equal(before[name])}
    assert same == {f"layers.1.blocks.1.mlp.experts.{e}.fc1.weight" for e in range(4)}


def test_throughput_leaves_no_run(moe, tmp_path, capsys):
    moe.run(tmp_path / "run", "--throughput")
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["images_per_s_per_process"] > 0
    assert not (tmp_path / "run").exists()


def test_pictures_without_a_label_are_left_out_or_refused(moe, tmp_path, capsys):
    make_photos(tmp_path / "photos", 5)
    picture(tmp_path / "photos/stray.jpg")
    assert results(moe.run(tmp_path / "run", "--data", tmp_path / "photos", "--max_steps", 1))["finished"]
    assert "without a label, such as" in capsys.readouterr().out
    with pytest.raises(UsageError, match="has no labels"):
        moe.run(tmp_path / "flat", "--data", tmp_path / "photos/red")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--noise", 0], "needs --noise above 0"),
        (["--moe_blocks", "1.2"], "Choose from 0.0 0.1 1.0 1.1"),
        (["--model", "test_resnet", "--model_args"], "a Swin or a ViT"),
        (["--model", "test_vit", "--model_args", "--position_bias", "mlp"], "needs a Swin"),
        (["--pretrained", "--position_bias", "mlp"], "would discard weights"),
        (["--optimizer", "muon", "--relative_steps"], "does not go with --relative_steps"),
        (["--rand_augment", "strong"], "cannot read --rand_augment"),
        (["--freeze", "layers.0.blocks.1.mlp.experts.2"], "single out an expert"),
    ],
)
def test_mistakes_get_a_clear_error(moe, tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        moe.run(tmp_path, *flags)


def test_a_mixture_is_no_timm_model_and_keeps_its_expert_count(moe, trained, tmp_path):
    with pytest.raises(UsageError, match="as --init_from"):
        moe.run(tmp_path / "a", "--model", trained / "model")
    with pytest.raises(UsageError, match="do not fit"):
        moe.run(tmp_path / "b", "--init_from", trained, "--experts", 2)


def test_fsdp_is_refused(moe, tmp_path, monkeypatch):
    monkeypatch.setattr(train_moe, "make_accelerator", lambda *_, **__: type("Sharding", (), {"is_fsdp2": True}))
    with pytest.raises(UsageError, match="Choose DDP"):
        moe.run(tmp_path)
