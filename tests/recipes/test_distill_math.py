"""The recipe's mathematics, against values computed by UNIC, DUNE and RADIO themselves."""

import json
import math

import pytest
import torch
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import train_distill as distill
from common.config import parse
from common.schedules import cosine, warmup_cosine
from recipes.distill import hadamard
from recipes.vision.evaluation import knn_predict
from recipes.vision.models import Features

CASES = json.loads((ROOT / "tests/vectors/distill.json").read_text())["cases"]


def case(name):
    return CASES[name]["inputs"], CASES[name]["outputs"]


def tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.float(), tensor(expected), atol=tolerance, rtol=tolerance)


def test_momentum_schedule():
    given, expected = case("momentum_schedule")
    total = given["total_steps"]
    assert [cosine(t, total, given["start"], given["end"]) for t in range(total)] == pytest.approx(expected["m"])


def test_lr_schedule():
    given, expected = case("lr_schedule")
    total = given["total_steps"]
    cfg = distill.Config(lr=given["lr"], lr_batch_size=256, batch_size=given["global_batch"], min_lr=given["min_lr"])
    cfg.warmup = given["warmup_steps"] / total
    assert [distill.learning_rate(cfg, t, total) for t in range(total)] == pytest.approx(expected["lr"])


@pytest.mark.parametrize("warmup", [0, 1])
def test_a_warm_up_too_short_for_a_ramp_starts_at_the_peak(warmup):
    assert warmup_cosine(0, 10, warmup, 0.5) == 0.5


@pytest.mark.parametrize(
    ("name", "method"),
    [("unic_standardise_cls", "running"), ("unic_standardise_patch", "running"), ("dune_standardise_patch", "batch")],
)
def test_standardisation(name, method):
    given, expected = case(name)
    standardizer = distill.Standardizer(3, method)
    for x, momentum, step in zip(given["x"], given["m"], expected["steps"], strict=True):
        y, wanted = standardizer(tensor(x), training=momentum > 0), tensor(step["y"])
        standardizer.update(momentum)
        close(y[..., :2], wanted[..., :2].tolist())
        close(y[..., 2], wanted[..., 2].tolist(), 1e-3 if method == "batch" else 1e-5)  # DUNE's constant channel
        close(standardizer.mean, step["mean_after"])
        close(standardizer.std, step["std_after"])


@pytest.mark.parametrize("method", ["running", "batch"])
@pytest.mark.parametrize("x", [torch.ones(1, 3), torch.full((4, 3), math.inf)], ids=["one image", "overflow"])
def test_statistics_ignore_a_batch_that_has_none(method, x):
    standardizer = distill.Standardizer(3, method)
    standardizer(x, training=True)
    standardizer.update(0.5)
    assert standardizer.mean.tolist() == [0, 0, 0] and standardizer.std.tolist() == [1, 1, 1]


def test_a_silent_channel_that_wakes_up_stays_in_range():
    standardizer, x = distill.Standardizer(8, "running"), torch.randn(64, 8)
    x[:, 0] = 0
    standardizer.observe(x)
    standardizer.update(1.0)
    assert standardizer(torch.ones(1, 8))[0, 0] < 30


def test_statistics_survive_a_large_offset_and_split_batches():
    standardizer, x = distill.Standardizer(4, "running"), torch.randn(100, 4) + 1e4
    for part in x.split([1, 30, 69]):
        standardizer.observe(part)
    standardizer.update(1.0)
    close(standardizer.std, x.double().std(dim=0).tolist())


def test_phi_s():
    given, expected = case("phi_s")
    standardizer, x = distill.Standardizer(4, "phi_s"), tensor(given["x"])
    standardizer.observe(x)
    standardizer.update(1.0)
    y = standardizer(x, training=True)
    close(hadamard(4), expected["H"])
    close(standardizer.mean, expected["mean"])
    close(standardizer.std, [expected["phi"]] * 4)
    close(y.var(dim=0), expected["y_variance"])
    close(y @ y.T, expected["gram"])
    standardizer(x + 5, training=True)
    standardizer.update(1.0)
    assert torch.equal(standardizer(x), y), "training must not refit it"


@pytest.mark.parametrize("width", [2, 12, 20, 192, 384, 512, 768, 1280, 7, 100])
def test_hadamard(width):
    h = hadamard(width)
    torch.testing.assert_close(h @ h.T, torch.eye(width, dtype=torch.float64))
    if width not in (7, 100):  # those have no construction here, and get a random rotation
        torch.testing.assert_close(h.abs(), torch.full_like(h, width**-0.5))


def test_loss_terms():
    given, expected = case("loss_terms")
    both = (tensor(expected["cosine"]) + tensor(expected["smooth_l1"])) / 2
    close(distill.token_loss(tensor(given["student"]), tensor(given["teacher"])), both.tolist())


def test_teacher_drop():
    given, expected = case("teacher_drop")
    losses = tensor(given["loss"])
    for wanted in expected["by_p"]:
        keep = distill.keep_teachers(losses, tensor(given["u"]), wanted["p"])
        assert keep.int().tolist() == wanted["keep"]
        close(keep / keep.sum(), wanted["coefficients"])
        close((keep / keep.sum()).sum(dim=1), wanted["teacher_share"])
        close((keep * losses).sum() / keep.sum(), wanted["total"])


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(1, 5), st.integers(1, 9), st.floats(0, 1), st.integers(0, 999))
def test_each_image_keeps_its_hardest_teacher(teachers, images, drop, seed):
    losses, draws = torch.rand(2, teachers, images, generator=torch.Generator().manual_seed(seed))
    keep = distill.keep_teachers(losses, draws, drop)
    assert torch.equal((losses * keep).amax(dim=0), losses.amax(dim=0))
    assert ((keep & (draws < drop)).sum(dim=0) <= 1).all()


def test_full_loss_and_its_gradient():
    given, expected = case("full_loss")

    def features(side):
        return [Features(tensor(x["cls"]), tensor(x["patch"])[:, None]) for x in given[side].values()]

    student = [Features(*(x.requires_grad_() for x in pair)) for pair in features("student")]
    losses = distill.teacher_losses(student, features("teacher"))
    keep = distill.keep_teachers(losses.detach(), tensor(given["u"]), given["p"])
    total = (keep * losses).sum() / keep.sum()
    total.backward()
    close(losses, expected["loss"])
    close(total, expected["total"])
    for prediction, gradient in zip(student, expected["grad"].values(), strict=True):
        close(prediction.cls.grad, gradient["cls"])
        close(prediction.patch.grad[:, 0], gradient["patch"])


def test_ladder():
    given, expected = case("ladder")
    ladder = distill.Ladder([(2, 2), (2, 2)], (2, 2), hidden=2, grid=1)
    for kind in ("cls", "patch"):
        for rung, head in zip(getattr(ladder, kind), given["heads"][kind], strict=True):
            for layer, n in ((rung[0], 1), (rung[2], 2)):
                layer.weight.data, layer.bias.data = tensor(head[f"W{n}"]), tensor(head[f"b{n}"])
    prediction = ladder([Features(block[:, 0], block[:, None, 1:]) for block in tensor(given["block_outputs"])])
    close(prediction.cls, expected["cls"])
    close(prediction.patch[:, 0], expected["patch"])


def test_the_papers_ladder_has_the_papers_size_and_start():
    ladder = distill.Ladder([(768, 768)] * 12, (768, 768), hidden=768, grid=14)
    assert round(4 * sum(p.numel() for p in ladder.parameters()) / 1e6) == 142
    assert ladder.patch[0][0].weight.std().item() == pytest.approx(0.02, rel=0.02)
    assert not ladder.patch[0][0].bias.any()


def test_transformer_projector_is_a_pre_norm_block_then_a_linear_map():
    projector = distill.TransformerProjector((8, 8), (5, 5), heads=2, grid=2).eval()
    block = projector.block
    assert torch.equal(block.ls1.gamma, torch.full((8,), 1e-4))
    block.ls1.gamma.data.fill_(1), block.ls2.gamma.data.fill_(1)
    plain = torch.nn.TransformerEncoderLayer(8, 2, 32, 0.0, "gelu", 1e-6, batch_first=True, norm_first=True)
    plain.self_attn.in_proj_weight, plain.self_attn.in_proj_bias = block.attn.qkv.weight, block.attn.qkv.bias
    plain.self_attn.out_proj, plain.linear1, plain.linear2 = block.attn.proj, block.mlp.fc1, block.mlp.fc2
    tokens = torch.randn(3, 5, 8)
    prediction = projector([Features(tokens[:, 0], tokens[:, 1:].unflatten(1, (2, 2)))])
    joined = torch.cat([prediction.cls[:, None], prediction.patch.flatten(1, 2)], dim=1)
    torch.testing.assert_close(joined, projector.out(plain(tokens)))


def test_knn():
    given, expected = case("knn")

    def unit(degrees):
        return torch.stack([tensor(degrees).deg2rad().cos(), tensor(degrees).deg2rad().sin()], dim=1)

    bank, labels = unit(given["bank_degrees"]), torch.tensor(given["bank_labels"])
    lengths = torch.arange(1, 7)[:, None]  # must not matter
    predicted = knn_predict(bank * lengths, labels, unit(given["query_degrees"]), given["k"], given["temperature"])
    assert predicted.tolist() == expected["prediction"]


def test_weight_decay_spares_biases_and_norms_but_not_embeddings():
    import timm

    model = timm.create_model("test_vit", num_classes=0)
    optimizer = distill.make_optimizer(distill.Config(), model)
    decay = {p: group["weight_decay"] for group in optimizer.param_groups for p in group["params"]}
    assert [decay[p] for p in (model.cls_token, model.pos_embed, model.blocks[0].mlp.fc1.weight)] == [0.03] * 3
    assert [decay[p] for p in (model.blocks[0].mlp.fc1.bias, model.blocks[0].norm1.weight)] == [0, 0]
    assert optimizer.defaults["betas"] == (0.9, 0.99)


def test_unic_yaml_gives_the_papers_schedule():
    cfg = parse(distill.Config, ["--config", str(ROOT / "configs/distill/unic.yaml"), "--data", "x"])
    epoch = 1_281_167 // 512
    assert distill.learning_rate(cfg, 10 * epoch - 1, cfg.epochs * epoch) == pytest.approx(6e-4)
    assert distill.learning_rate(cfg, 105 * epoch, cfg.epochs * epoch) == pytest.approx((6e-4 + 1e-6) / 2)


def test_augmentation_rates_and_one_view_for_all_sizes():
    view = distill.TrainingView(distill.Config(), [32, 16])
    views = view.finish(
        torch.utils.data.default_collate([view(Image.new("RGB", (40, 40), (250, 200, 150))) for _ in range(600)])
    )
    colours = views[32][:, :, 16, 16]
    assert torch.equal(colours, views[16][:, :, 8, 8])
    assert (colours[:, 0] == colours[:, 2]).float().mean().item() == pytest.approx(0.2, abs=0.05)  # grey
    assert (colours.amax(dim=1) < 128).float().mean().item() == pytest.approx(0.2, abs=0.05)  # solarised
    untouched = (colours == torch.tensor([250, 200, 150])).all(dim=1)
    assert untouched.float().mean().item() == pytest.approx(0.2 * 0.8 * 0.8, abs=0.04)
