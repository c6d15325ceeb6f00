"""Each shortcut gives what the plain way gives."""

import copy
import math
import re
import time
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same_weights, exported, fork, results, rows
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.layers import Mlp
from torch import nn

import train_contrast
import train_distill
from common.config import RunConfig
from common.errors import UsageError
from common.orders import Reuse
from common.run import parameters
from common.run.speed import WorkingCopy, use_channels_last, use_low_precision
from common.run.updates import Window, skip_if
from readers.images import ImageSet
from recipes.contrast import LARS
from recipes.moe import _batched, _grouped
from recipes.vision.optimizer import Muon

BF16 = SimpleNamespace(device=torch.device("cpu"), autocast=lambda: torch.autocast("cpu", torch.bfloat16))


def batches(times, buffer, size, steps, rank=0, ranks=1, start=0):
    """Each step's (index, seed) rows."""
    reuse = Reuse(times, buffer, size, seed=0, rank=rank, ranks=ranks)
    jobs = reuse.jobs(1000, range(start, steps), None)
    found = []
    for step in range(start, steps):
        found += reuse.mix(step, [torch.tensor(next(jobs)) for _ in reuse.new_groups(step, start)])
    assert next(jobs, None) is None
    return [list(map(tuple, batch.tolist())) for batch in found]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(2, 9), st.integers(1, 80), st.integers(3, 24), st.integers(1, 3), st.integers(0, 19))
def test_reuse_fills_every_batch_and_resumes_anywhere(times, buffer, size, ranks, start):
    whole = [batches(times, buffer, size, 20, rank, ranks) for rank in range(ranks)]
    for parts in zip(*whole, strict=True):
        assert len({row for part in parts for row in part}) == sum(map(len, parts)) == size
    assert batches(times, buffer, size, 20, ranks - 1, ranks, start) == whole[-1][start:]


def test_reuse_draws_each_view_about_n_times_whatever_the_process_count():
    one = batches(4, 64, 16, 200)
    uses = Counter(row for batch in one for row in batch)
    assert len(uses) == 4 * (200 + 3) and max(uses.values()) < 20
    assert all(sum(row in batch for batch in one[200 - 30 :]) == 0 for row in one[100]), "the buffer is bounded"
    halves = [batches(4, 64, 16, 200, rank, 2) for rank in range(2)]
    assert [set(a + b) for a, b in zip(*halves, strict=True)] == list(map(set, one))


def test_reuse_spares_the_teachers_and_resumes_exactly(recipe, tmp_path, monkeypatch):
    flags, raw, taught = ["--reuse", 3, "--reuse_buffer", 20, "--max_steps", 20], train_distill.Targets.raw, []

    def counted(targets, pixels):
        taught.append(len(pixels[32]) * torch.is_grad_enabled())
        return raw(targets, pixels)

    monkeypatch.setattr(train_distill.Targets, "raw", counted)
    whole = recipe.run(tmp_path / "whole", *flags, "--calibration_samples", 0)
    assert sum(taught) == 4 * (20 + 2)
    assert results(whole)["final"]["similarity"] > results(whole)["initial"]["similarity"] + 0.05
    flags += ["--calibration_samples", 0]
    for stop in (2, 11, 20):
        recipe.run(tmp_path / "broken", *flags, "--stop_at", stop, "--workers", stop % 2)
    assert_same_weights(whole, tmp_path / "broken")
    assert rows(whole) == rows(tmp_path / "broken")
    fork(recipe.flags(tmp_path / "two", *flags, "--grad_accum", 2), 2)
    assert_same_weights(whole, tmp_path / "two", atol=2e-4)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("counts", [[5, 0, 17], [16, 16, 16], [0, 0, 1]])
@pytest.mark.parametrize("at_once", [_batched, _grouped])
def test_batched_experts_equal_a_loop(at_once, counts, bias):
    mlps, x = nn.ModuleList(Mlp(6, 10, bias=(True, bias)) for _ in counts), torch.randn(sum(counts), 6).requires_grad_()
    outputs = at_once(mlps, x, counts), torch.cat([mlp(part) for mlp, part in zip(mlps, x.split(counts), strict=True)])
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), [x, *mlps.parameters()]) for y in outputs))


def small_cnn():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(32, 4)
    return nn.Sequential(*layers).requires_grad_(False)


def test_low_precision_weights_give_what_autocast_gives():
    model, x = small_cnn().eval(), torch.randn(5, 3, 4, 4)
    use_low_precision(lowered := copy.deepcopy(model), BF16)
    assert [p.dtype for p in lowered.parameters()][::2] == [torch.bfloat16, torch.float32, torch.bfloat16]
    with BF16.autocast():
        assert torch.equal(lowered(x), model(x))


def test_a_working_copy_follows_steps_too_small_for_its_precision():
    model, x = small_cnn(), torch.randn(5, 3, 4, 4)
    working, plain = WorkingCopy(model, BF16), copy.deepcopy(model)
    for _ in range(300):
        torch._foreach_mul_([*model.parameters(), *plain.parameters()], 1.001)
        working.refresh()
    with BF16.autocast():
        assert torch.equal(working(x), plain(x))
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=0, rtol=0)  # its statistics too


def test_a_pass_of_one_sample_is_refused_only_for_batch_norm_that_needs_more():
    def set_up(head, fixed, views=1):
        model = nn.Sequential(nn.BatchNorm1d(2), head)
        cfg, accelerator = RunConfig(batch_size=4, grad_accum=2), SimpleNamespace(num_processes=2, is_fsdp2=False)
        parameters.set_up(model, cfg, accelerator, fixed_batch_norm=model[0] if fixed else None, views=views)
        return model.train()

    model = set_up(nn.Linear(2, 2), fixed=True)
    model(torch.ones(1, 2))
    assert not model[0].running_mean.any()
    set_up(nn.Linear(2, 2), fixed=False, views=2)
    for head, fixed in [(nn.Linear(2, 2), False), (nn.BatchNorm1d(2), True)]:
        with pytest.raises(UsageError, match="needs 2 samples in each pass"):
            set_up(head, fixed)


@pytest.mark.parametrize("fsdp", [False, True])
def test_channels_last_spares_fsdp(fsdp):
    use_channels_last(model := small_cnn(), SimpleNamespace(is_fsdp2=fsdp))
    assert model[0].weight.is_contiguous() == fsdp


OPTIMIZERS = {
    "fused adamw": lambda ps: torch.optim.AdamW(ps, fused=True),
    "fused sgd": lambda ps: torch.optim.SGD(ps, momentum=0.9, weight_decay=0.1, fused=True),
    "plain sgd": lambda ps: torch.optim.SGD(ps, momentum=0.9),
    "lars": lambda ps: LARS(ps, 0.1),
    "muon": lambda ps: Muon([{"params": ps, "orthogonal": True}], fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_skipped_update_is_as_if_it_had_never_been(name):
    def train(gradients, guarded):
        weight = nn.Parameter(torch.ones(40, 40))
        optimizer = OPTIMIZERS[name]([weight])
        optimizer.param_groups[0]["lr"] = 0.1
        for value in gradients:
            weight.grad = torch.full_like(weight, value)
            if guarded:
                skip_if(optimizer, torch.tensor(math.isnan(value)), scaled=False)
            optimizer.step()
        return weight.detach()

    assert torch.equal(train([math.nan, 1.0, math.nan, 2.0], True), train([1.0, 2.0], False))


def test_a_bad_update_between_logged_rows_is_skipped_and_reported(contrast, tmp_path, monkeypatch, capsys):
    forward, calls = train_contrast.Encoder.forward, []

    def poisoned(model, views, jigsaw=None, output="queries"):
        calls.extend([1] * (output == "keys"))
        return [
            x * (math.nan if output == "keys" and len(calls) == 2 else 1) for x in forward(model, views, jigsaw, output)
        ]

    monkeypatch.setattr(train_contrast.Encoder, "forward", poisoned)
    out = contrast.run(tmp_path, "--log_every", 6, "--save_every", 0)
    assert re.findall(r"not finite at step (\d+)", capsys.readouterr().out) == ["2"]  # so the queue is clean too
    assert rows(out)[-1]["loss"] > 0 and all(x.isfinite().all() for x in exported(out).values())


@pytest.mark.parametrize("delay", [0, 0.02])
def test_a_run_that_waits_for_data_says_so_once(recipe, tmp_path, monkeypatch, capsys, delay):
    read, losses = ImageSet.__getitem__, train_distill.teacher_losses
    monkeypatch.setattr(Window, "_JUDGED_AFTER_S", 0)
    monkeypatch.setattr(ImageSet, "__getitem__", lambda *args: time.sleep(delay) or read(*args))
    monkeypatch.setattr(train_distill, "teacher_losses", lambda *args: time.sleep(0.2 * (not delay)) or losses(*args))
    monkeypatch.setattr(train_distill, "evaluate", lambda *_, **__: {"knn_top1": 0.0})
    recipe.run(tmp_path, "--calibration_samples", 0)
    assert len(re.findall(r"waits for data \d+% of the time\. .*--workers", capsys.readouterr().out)) == bool(delay)
