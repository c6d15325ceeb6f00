"""The recipe's mathematics, against values computed by PyContrast, MoCo v3 and lightly themselves."""

import json
from collections import deque

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode

import train_contrast as contrast
from common.errors import UsageError
from recipes import reiqa
from recipes.contrast import LARS, RGB_TO_YDBDR, Halves

CASES = json.loads((ROOT / "tests/vectors/contrast.json").read_text())


def tensor(values):
    return torch.tensor(values, dtype=torch.float32)


def close(actual, expected):
    torch.testing.assert_close(actual, tensor(expected), atol=1e-5, rtol=1e-5)


def filled(kind, *modalities):
    memory = kind(*tensor(modalities).shape)
    memory.rows.copy_(tensor(modalities))
    return memory


def test_queue_wraparound():
    case = CASES["queue_wraparound"]
    queue, temperature = filled(contrast.Queue, case["queue"]), case["temperature"]
    for step in case["steps"]:
        q, k = tensor([step["q"]]).requires_grad_(), tensor([step["k"]])
        close(queue.similarities(q[0], k, 0) / temperature, step["logits"])
        loss = contrast.memory_loss(queue, q, k, temperature)
        loss.backward()
        queue.write(k)
        close(loss, step["loss"])
        close(q.grad[0], step["grad_q"])
        close(queue.rows[0], step["queue_after"])
        assert queue.pointer == step["pointer_after"]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, 9), st.lists(st.integers(1, 20), min_size=1, max_size=6))
def test_a_queue_holds_the_latest_keys_whatever_the_batch(length, batches):
    queue, latest, count = contrast.Queue(1, length, 1), deque(maxlen=length), 0
    for batch in batches:
        queue.write(torch.arange(count, count + batch).float()[None, :, None])
        latest.extend(range(count, count + batch))
        count += batch
    assert all(queue.rows[0, key % length] == key for key in latest) and queue.pointer == count % length


def test_queue_jigsaw():
    case = CASES["queue_jigsaw"]
    queue, k = filled(contrast.Queue, case["queue"]), tensor([case["k"]])
    queries = [tensor([case["q"]]), tensor([case["q_jigsaw"]])]

    def key_encoder(views, output):  # the "pixels" are row numbers, so shuffling must be undone
        return [k[:, views[0]]]

    for weight, expected in [(0, "loss"), (1, "loss_jigsaw"), (case["beta"], "total")]:
        cfg = contrast.Config(method="infomin", jigsaw_weight=weight)
        for step in range(4):
            found, keys = contrast.encode(cfg, step, lambda *_: queries, key_encoder, [None, torch.arange(2)], {})
            close(contrast.contrastive_loss(cfg, found, keys, queue, torch.arange(2)), case[expected])


def test_queue_cmc():
    case = CASES["queue_cmc"]
    queue = filled(contrast.Queue, case["queue_1"], case["queue_2"])
    q, k = tensor([case["q1"], case["q2"]]), tensor([case["k1"], case["k2"]])
    close(queue.similarities(q[0], k, 1) / case["temperature"], case["logits_1"])
    close(queue.similarities(q[1], k, 0) / case["temperature"], case["logits_2"])
    close(contrast.memory_loss(queue, q, k, case["temperature"]), case["total"])


def test_bank():
    case = CASES["bank"]
    bank, q = filled(contrast.Bank, case["bank"]), tensor([case["features"]])
    rows = torch.cat([torch.tensor(case["indices"])[:, None], torch.tensor(case["negative_indices"])], dim=1)
    close(bank.similarities(q[0], rows, 0) / case["temperature"], case["logits"])
    close(contrast.memory_loss(bank, q, rows, case["temperature"]), case["loss"])
    index = torch.tensor(case["indices"] + case["other_rank_indices"])
    bank.write(tensor([case["features"] + case["other_rank_features"]]), index, case["momentum"])
    close(bank.rows[0], case["bank_after"])


def test_bank_update_asymmetric():
    case = CASES["bank_update_asymmetric"]
    bank = filled(contrast.Bank, case["bank"])
    bank.write(tensor([case["features"]]), torch.tensor(case["indices"]), case["momentum"])
    close(bank.rows[0], case["bank_after"])


def test_of_a_repeated_picture_the_last_vector_counts():
    bank = contrast.Bank(1, 3, 4)
    bank.write(torch.eye(4)[None], torch.tensor([2, 0, 2, 2]), momentum=0.0)
    assert bank.rows[0, [0, 2]].tolist() == torch.eye(4)[[1, 3]].tolist()


def test_a_bank_of_imagenet_size_never_holds_batch_x_negatives_x_width():
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not function.is_view:
                sizes.append(result.numel())
            return result

    bank, queries = contrast.Bank(1, 1_281_167, 128), torch.randn(1, 16, 128, requires_grad=True)
    with Watch():
        contrast.memory_loss(bank, queries, torch.randint(1_281_167, (16, 65_537)), 0.07).backward()
    assert max(sizes) == 16 * 1_281_167 < 16 * 65_536 * 128 / 6 and queries.grad.isfinite().all()


def test_lars():
    case, names = CASES["lars"], ("weight", "bias", "zero_weight")
    parameters = {name: torch.nn.Parameter(tensor(case[name])) for name in names}
    optimizer = LARS(parameters.values(), case["weight_decay"])
    for step in case["steps"]:
        contrast.set_lr(optimizer, step["lr"])
        for name in names:
            parameters[name].grad = tensor(step[f"grad_{name}"])
        optimizer.step()
        for name in names:
            close(parameters[name].data, step[f"{name}_after"])


def unit(x):
    return F.normalize(x, dim=-1)[None]


@pytest.mark.parametrize("expected", CASES["moco_v3"]["cases"])
def test_moco_v3(expected, monkeypatch):
    q1, q2, k1, k2 = (tensor(CASES["moco_v3"][name]) for name in ("q1", "q2", "k1", "k2"))
    q1.requires_grad_()

    def loss(rows):
        monkeypatch.setattr(contrast, "concatenate", lambda keys, dim: (keys, rows))
        return sum(
            contrast.momentum_loss(unit(q[rows]), unit(k), expected["temperature"]) for q, k in [(q1, k2), (q2, k1)]
        )

    close(loss(slice(0, 4)), expected["loss"])
    close(torch.autograd.grad(loss(slice(0, 4)), q1)[0], expected["grad_q1"])
    close(torch.stack([loss(slice(0, 2)), loss(slice(2, 4))]), expected["two_rank_losses"])


@pytest.mark.parametrize("expected", CASES["nt_xent"]["cases"])
def test_nt_xent(expected):
    z1, z2 = (tensor(CASES["nt_xent"][name]).requires_grad_() for name in ("z1", "z2"))
    loss = contrast.batch_loss(unit(z1), unit(z2), expected["temperature"])
    loss.backward()
    close(loss, expected["loss"])
    close(z1.grad, expected["grad_z1"])
    close(z2.grad, expected["grad_z2"])


@pytest.mark.parametrize(("schedule", "name"), [("epoch_cosine", "cosine"), ("step", "step")])
def test_lr_schedule(schedule, name):
    case, cfg = CASES["lr_schedule"], contrast.Config(schedule=schedule, warmup=0)
    for within in (0, 6):
        rates = [contrast.learning_rate(cfg, 7 * (epoch - 1) + within, 7 * 200, 7) for epoch in case["epochs"]]
        assert rates == pytest.approx(case[name], rel=1e-9)


def test_pycontrasts_warm_up_runs_from_001_to_the_schedule():
    cfg = contrast.Config(schedule="step", warmup=0.025)
    assert [contrast.learning_rate(cfg, step, 2000, 10) for step in (0, 25, 50)] == pytest.approx([0.01, 0.02, 0.03])


def test_ydbdr():
    close(tensor(CASES["ydbdr"]["rgb"]) / 255 @ RGB_TO_YDBDR.T, CASES["ydbdr"]["ydbdr"])


def test_cmcs_halves_are_two_half_width_networks():
    model = timm.create_model("resnet18", num_classes=0, zero_init_last=False)
    whole = sum(p.numel() for p in model.parameters())
    halves, pixels = Halves(model, 32), torch.randint(0, 256, (2, 3, 32, 32), dtype=torch.uint8)
    assert sum(p.numel() for p in model.parameters()) / whole == pytest.approx(0.5, abs=0.01)
    x = halves(halves.normalize()(pixels))
    ydbdr = (pixels.permute(0, 2, 3, 1) / 255 @ RGB_TO_YDBDR.T - tensor([0.457, -0.082, -0.052])) / tensor(
        [0.5, 1.331, 1.333]
    )
    torch.testing.assert_close(x[:, [0, 2, 3]], ydbdr.permute(0, 3, 1, 2))
    before, after = model.eval()(x), model(x * tensor([1, 1, -1, 2])[:, None, None])
    assert torch.equal(before[:, :256], after[:, :256]) and not torch.allclose(before[:, 256:], after[:, 256:])


@pytest.mark.parametrize("name", ["test_vit", "test_convnext"])
def test_a_backbone_that_would_leak_between_the_halves_is_refused(name):
    with pytest.raises(UsageError, match="cannot be halved"):
        Halves(timm.create_model(name, num_classes=0), 160)


def tiny(**settings):
    return contrast.Encoder(contrast.Config(backbone="test_resnet", image_size=32, small_stem=False, **settings))


def test_the_key_encoder_follows_parameters_and_keeps_only_batch_norm_live():
    model = tiny()
    key_encoder = contrast.make_key_encoder(model)
    assert {type(m).__name__ for m in key_encoder.modules() if m.training} == {"BatchNorm2d"}
    old = key_encoder.heads[0][0].weight.clone()
    model.heads[0][0].weight.data += 1
    model.backbone.bn1.running_mean += 1
    contrast.update_momentum_encoder(key_encoder, model, 0.999)
    torch.testing.assert_close(key_encoder.heads[0][0].weight, old + 0.001)
    assert not key_encoder.backbone.bn1.running_mean.any()
    v3 = contrast.Config(method="mocov3")
    assert [contrast.key_momentum(v3, step, 100) for step in (0, 50, 100)] == pytest.approx([0.99, 0.995, 1])


def test_split_batch_norm_gives_queries_and_keys_different_company():
    model, pixels = tiny(), torch.randint(0, 256, (16, 3, 32, 32), dtype=torch.uint8)
    torch.testing.assert_close(contrast.shuffled_keys(model, pixels, seed=0), model([pixels])[0], atol=1e-4, rtol=0)
    first_group = model([pixels[:4]])[0]
    model.splits = 4
    torch.testing.assert_close(model([pixels])[0][:, :4], first_group)
    assert (contrast.shuffled_keys(model, pixels, seed=0) - model([pixels])[0]).abs().max() > 0.01


def test_the_papers_heads():
    def shapes(module):
        return [tuple(m.weight.shape[::-1]) for m in module.modules() if isinstance(m, torch.nn.Linear)]

    assert shapes(tiny(method="moco").heads) == [(96, 128)]
    assert shapes(tiny(method="cmcv2").heads) == [(48, 48), (48, 128)] * 2
    assert shapes(tiny(method="simclr").heads) == [(96, 96), (96, 96), (96, 128)]
    assert shapes(tiny(method="pirl").jigsaw_joins) == [(1152, 128)]
    v3 = tiny(method="mocov3")
    assert shapes(v3.heads) + shapes(v3.predictors) == [(96, 4096), (4096, 256), (256, 4096), (4096, 256)]


def coordinates(side):
    """A picture whose red and green values are its column and row."""
    rows, columns = np.mgrid[:side, :side].astype(np.uint8)
    return Image.fromarray(np.stack([columns, rows, 0 * rows], axis=-1))


def test_the_jigsaw_has_one_patch_from_each_cell_in_its_own_order():
    views = contrast.Views(contrast.Config(method="pirl", flip=False))
    orders = set()
    for _ in range(5):
        patches = views(coordinates(255))["jigsaw"]
        assert patches.shape == (9, 3, 64, 64)
        cells = (patches[:, :2].float().mean(dim=(2, 3)).argsort(dim=0).argsort(dim=0) // 3).tolist()
        assert sorted(cells) == [[x, y] for x in range(3) for y in range(3)]
        orders.add(str(cells))
    assert len(orders) == 5


def test_reiqa_pairs_overlap_swap_and_keep_their_pixels(monkeypatch):
    marks = iter(range(1, 10**6))
    monkeypatch.setattr(reiqa, "distort", lambda x, *_: torch.stack([x[0], x[1], x[2] + next(marks) % 200]))
    pairs = contrast.make_views(contrast.Config(method="reiqa", image_size=60, distortions=5))
    for _ in range(30):
        queries, keys = (x.int() for x in pairs(coordinates(250))["views"])
        assert queries.shape == keys.shape == (12, 3, 60, 60)
        assert torch.equal(queries[:, 2], keys[:, 2]), "a pair shares its distortion"
        assert torch.equal(queries[:6, 2], queries[6:, 2]) and len(queries[:, 2].unique()) >= 5
        for x in (queries, keys):  # whole, uncorrupted patches: one pixel a step, or two at half size
            assert (x[:6, 0].diff(dim=2) == 1).all() and (x[:6, 1].diff(dim=1) == 1).all()
            assert x[6:, 0].diff(dim=2).float().mean() == pytest.approx(2, abs=0.05)
        shift = (keys - queries)[:, :2, 0, 0]
        assert (shift[:, 1] > 0).tolist() == [False] * 3 + [True] * 6 + [False] * 3
        assert 0.095 < (60 - shift[0].abs()).prod() / 60**2 < 0.31
