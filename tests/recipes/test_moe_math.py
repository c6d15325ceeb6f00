"""Routing, balance and layers against Tutel's outputs, and against plain loops."""

import json
import math

import pytest
import torch
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.layers import Mlp
from timm.models.swin_transformer import WindowAttention

import train_moe
from common.config import parse
from readers.augment import Mixer
from recipes.vision.mixtures import CosineRouter, use_mlp_position_bias
from train_moe import Config, MoE, Placement, balance_loss, capacity, learning_rate, queue_up

CASES = json.loads((ROOT / "tests/vectors/moe.json").read_text())["cases"]
seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def cases(prefix):
    chosen = [case for case in CASES if case["name"].startswith(prefix)]
    values = [(case["inputs"], case["expected"]) for case in chosen]
    return pytest.mark.parametrize(("inputs", "expected"), values, ids=[case["name"] for case in chosen])


def close(actual, expected):
    torch.testing.assert_close(actual, torch.tensor(expected, dtype=actual.dtype), atol=1e-4, rtol=1e-4)


def layer(width, experts, hidden=None, **options):
    cfg = Config(experts=experts, expert_dropout=0, **options)
    moe = MoE(cfg, Mlp(width, hidden), Placement(experts))
    train_moe.initialise(moe, 0.5, seed=0)
    return moe


def layer_for(inputs, width, experts, **options):
    options |= {"top_k": inputs["top_k"], "capacity_factor": inputs["capacity_factor"]}
    return layer(
        width, experts, prioritize=inputs["batch_prioritized"], normalize_gates=inputs["normalize_gate"], **options
    )


def test_every_kind_of_vector_has_a_test():
    assert {case["name"].split("_")[0] for case in CASES} == {"aux", "capacity", "route", "cosine", "layer"}


@cases("aux")
def test_balance_losses(inputs, expected):
    for kind, name in [("gshard", "gshard"), ("tutel", "load_importance")]:
        logits = torch.tensor(inputs["logits"], requires_grad=True)
        sigma = inputs["gate_noise"] / logits.shape[1]
        noisy = logits + sigma * torch.tensor(inputs["standard_normal"])
        loss = balance_loss(kind, logits, noisy, torch.tensor(expected["experts"]), sigma)
        close(loss, expected[f"{name}_loss"])
        if f"{name}_grad_logits" in expected:
            close(torch.autograd.grad(loss, logits)[0], expected[f"{name}_grad_logits"])


@cases("capacity")
def test_capacity(inputs, expected):
    assert [capacity(*row) for row in inputs["rows"]] == expected["capacity"]


@cases("route")
def test_routing(inputs, expected):
    logits, chosen = torch.tensor(inputs["logits"]), torch.tensor(expected["experts"])
    moe = layer_for(inputs, 4, 4, noise=0, balance="off")
    moe.router = torch.nn.Identity()
    gates, picked = moe.route(logits)
    close(gates, expected["gates"])
    assert sorted(picked.tolist()) == torch.tensor(expected["kept"]).flatten().nonzero()[:, 0].tolist()
    assert chosen.flatten()[picked].tolist() == torch.arange(4).repeat_interleave(moe.counts[1]).tolist()
    assert moe.counts[1].max() == expected["capacity"]
    priority = logits.softmax(dim=1).amax(dim=1) if inputs["batch_prioritized"] else None
    order, place = queue_up(chosen, moe.counts[0], priority)
    assert place[order.argsort()].view_as(chosen).tolist() == expected["slot"]


@cases("cosine")
def test_cosine_router(inputs, expected):
    router = CosineRouter(4, 3)
    assert router.log_scale.item() == pytest.approx(math.log(2))
    router.project.weight.data, router.project.bias.data = (
        torch.tensor(inputs[f"proj_{n}"]) for n in ("weight", "bias")
    )
    router.embeddings.data = torch.tensor(inputs["expert_embeddings"]).T
    router.log_scale.data.fill_(inputs["log_scale"])
    close(router(torch.tensor(inputs["x"])), expected["logits"])


@cases("layer")
def test_whole_layer(inputs, expected, monkeypatch):
    moe = layer_for(inputs, 4, 3, noise=inputs["gate_noise"], balance="tutel")
    moe.router.weight.data = torch.tensor(inputs["router_weight"])
    for i, expert in enumerate(moe.experts.values()):
        w1, b1, w2, b2 = (torch.tensor(inputs[name][i]) for name in ("w1", "b1", "w2", "b2"))
        expert.load_state_dict({"fc1.weight": w1, "fc1.bias": b1, "fc2.weight": w2.T, "fc2.bias": b2})
    monkeypatch.setattr(torch, "randn_like", lambda _: torch.tensor(inputs["standard_normal"], dtype=torch.float32))
    output = moe(torch.tensor(inputs["x"]))
    close(output, expected["output"])
    close(moe.loss, expected["aux_loss"])
    (output.square().sum() / 2 + moe.loss).backward()
    close(moe.router.weight.grad, expected["grad_router_weight"])


@seeded
@given(
    st.integers(1, 30), st.integers(2, 6), st.integers(1, 7), st.sampled_from([0, 0.1, 1, -1.5]), *[st.booleans()] * 2
)
def test_a_layer_equals_a_loop_over_tokens(tokens, experts, k, factor, prioritize, shared):
    options = {"top_k": k, "capacity_factor": factor, "prioritize": prioritize, "shared_expert": shared}
    moe = layer(5, experts, noise=0, balance="off", **options)
    x, k = torch.randn(tokens, 5, generator=torch.Generator().manual_seed(tokens)), min(k, experts)
    gates, chosen = moe.router(x).softmax(dim=1).topk(k)
    room = [max(1, k * math.floor(abs(factor) * math.ceil(tokens / experts))) if factor else math.inf] * experts
    expected = moe.shared(x) if shared else torch.zeros_like(x)
    for choice in range(k):
        for t in sorted(range(tokens), key=lambda t: -gates[t, 0].item() if prioritize else t):
            if room[e := int(chosen[t, choice])]:
                room[e] -= 1
                expected[t] += gates[t, choice] * moe.experts[str(e)](x[t])
    torch.testing.assert_close(moe(x), expected)


@seeded
@given(st.integers(1, 12), st.integers(1, 12))
def test_placement_covers_every_expert_and_rank_evenly(experts, ranks):
    places = [Placement(experts, rank, ranks) for rank in range(ranks)]
    sizes, held = [len(place.local) for place in places], [e for place in places for e in place.local]
    assert min(sizes) >= 1 and max(sizes) - min(sizes) <= 1
    assert set(held) == set(range(experts)) and len(held) == max(experts, ranks)
    for row in places[0].destinations.tolist():
        assert row == sorted(row)  # rows sorted by expert are sorted by destination
        assert all(expert in places[rank].local for expert, rank in enumerate(row))


def test_the_default_load_term_tracks_real_load_and_tutels_does_not():
    logits, sigma = torch.randn(4000, 4) + torch.tensor([3.0, 2.0, 2.0, 1.0]), 0.25
    noisy = logits + sigma * torch.randn_like(logits)
    chosen = noisy.argmax(dim=1, keepdim=True)
    importance, real = logits.softmax(dim=1).sum(dim=0), chosen[:, 0].bincount().float()
    truth = sum(v.var() / v.mean() ** 2 for v in (importance, real)).item() / 2
    assert balance_loss("load_importance", logits, noisy, chosen, sigma).item() == pytest.approx(truth, rel=0.1)
    assert balance_loss("tutel", logits, noisy, chosen, sigma).item() != pytest.approx(truth, rel=0.1)


def test_evaluation_drops_nothing_and_ignores_the_batch():
    moe, x = layer(6, 4, capacity_factor=0.3), torch.randn(40, 6)
    assert (moe(x) == 0).all(dim=1).any()
    torch.testing.assert_close(moe.eval()(x), torch.cat([moe(row[None]) for row in x]))


def test_an_upcycled_top_1_router_still_gets_the_tasks_gradient():
    dense, x = Mlp(6, 8), torch.randn(20, 6)
    moe = MoE(Config(experts=4, capacity_factor=0, expert_dropout=0, balance="off"), dense, Placement(4))
    moe.upcycled.fill_(True)
    torch.testing.assert_close(moe(x), dense(x))
    moe(x).square().sum().backward()
    assert moe.router.weight.grad.abs().max() > 1e-2


def test_routing_stays_in_float32_under_autocast():
    moe, x = layer(16, 8).eval(), torch.randn(500, 16)
    exact, counts = moe(x), moe.counts
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(moe(x).float(), exact, atol=0.3, rtol=0.05)
    assert moe.counts.equal(counts)


def test_position_bias_is_the_mlp_of_log_spaced_offsets():
    attention = WindowAttention(8, num_heads=2, window_size=3)
    use_mlp_position_bias(attention)
    # From the token at row 2, column 0 to the one at row 0, column 1: offsets 2 and -1, so u is 8 and -4.
    expected = attention.position_mlp(torch.tensor([math.log2(9) / 3, -math.log2(5) / 3]))
    torch.testing.assert_close(attention._get_rel_pos_bias()[0, :, 6, 1], expected)
    assert not any("table" in name for name in attention.state_dict())


def test_swin_moe_s_has_the_published_size(capsys, monkeypatch):
    monkeypatch.setattr(train_moe, "initialise", lambda *_: None)
    cfg = parse(Config, ["--config", str(ROOT / "configs/moe/swin_moe_small.yaml")])
    model = train_moe.build_model(cfg, [str(i) for i in range(21_841)], Placement(8))
    assert round(sum(p.numel() for p in model.parameters()) / 1e6, 1) == 173.3
    assert list(model.mixtures) == [*(f"2.{i}" for i in range(1, 18, 2)), "3.1"]
    words = capsys.readouterr().out.split()
    single, whole, work = (float(words[words.index(word) - 1].rstrip("M")) for word in ("single", "whole", "GFLOPs"))
    assert (round(single, 1), round(whole, 1), round(work, 2)) == (65.8, 173.3, 7.18)


def test_the_papers_learning_rate():
    cfg = Config(lr=1.25e-4, lr_batch_size=512, batch_size=4096, warmup=1 / 9)
    rates = [learning_rate(cfg, step, 900) for step in (0, 50, 100, 500, 900)]
    assert rates == pytest.approx([1e-6, 5.005e-4, 1e-3, 5.05e-4, 1e-5])


@pytest.mark.parametrize("router", ["linear", "cosine"])
def test_what_is_spared_weight_decay(moe, tmp_path, router):
    cfg = parse(Config, moe.flags(tmp_path, "--router", router, "--position_bias", "mlp"))
    model = train_moe.build_model(cfg, "ab", Placement(4))
    groups = train_moe.make_optimizer(cfg, model).param_groups
    decayed = {p for group in groups if group["weight_decay"] for p in group["params"]}
    layers = {name.split(".")[-2] for name, p in model.named_parameters() if p in decayed}
    assert layers == {"proj", "qkv", "fc1", "fc2", "reduction", "fc"} | ({"router"} if router == "linear" else set())
    assert all(p.ndim > 1 for p in decayed)


@pytest.mark.parametrize("position_bias", ["table", "mlp"])
def test_muon_takes_the_hidden_matrices_and_each_expert_as_if_alone(moe, tmp_path, position_bias):
    cfg = parse(Config, moe.flags(tmp_path, "--optimizer", "muon", "--position_bias", position_bias, "--shared_expert"))
    model = train_moe.build_model(cfg, "ab", Placement(4))
    optimizer = train_moe.make_optimizer(cfg, model)
    hidden = [p for group in optimizer.param_groups if group["orthogonal"] for p in group["params"]]
    layers = {".".join(name.split(".")[-2:]) for name, p in model.named_parameters() if p in set(hidden)}
    assert layers == {f"{name}.weight" for name in ("qkv", "proj", "fc1", "fc2", "reduction")}
    twins = [torch.nn.Parameter(p.detach().clone()) for p in hidden]
    starts = [p.detach().clone() for p in hidden]
    for number, (p, twin) in enumerate(zip(hidden, twins, strict=True)):
        p.grad = twin.grad = 10.0 ** (number % 5 - 3) * torch.randn_like(p)
    # PyTorch's takes one matrix at a time, in bf16. Its updates have 0.2 of the rate in each element, and ours 0.3.
    torch.optim.Muon(twins, 1.5e-3, 0.1 / 1.5, momentum=0.9, adjust_lr_fn="match_rms_adamw").step()
    optimizer.step()
    assert all((p - twin).norm() < 0.1 * (twin - x).norm() for p, twin, x in zip(hidden, twins, starts, strict=True))


@pytest.mark.parametrize(("mixup", "cutmix"), [(0, 0), (0.8, 0), (0, 1)])
@pytest.mark.parametrize("count", [1, 3, 4])
def test_targets_match_the_mixed_pixels(mixup, cutmix, count):
    labels = torch.arange(count)
    one_colour_each = torch.eye(4)[labels, :, None, None].repeat(1, 1, 16, 16)
    x, targets = Mixer(4, mixup, cutmix, smoothing=0.2, erasing=0)(one_colour_each, labels)
    torch.testing.assert_close(targets, 0.8 * x.mean(dim=(2, 3)) + 0.05)
