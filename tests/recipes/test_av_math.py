"""The solver, the schedule, the features and the scores against SeLaVi's outputs and plain versions."""

import itertools
import json
import math

import pytest
import torch
from helpers import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes.av import clustering
from recipes.av.encoders import hide, log_mel
from train_av import (
    Config,
    SeLaVi,
    alignment,
    cluster_masses,
    cluster_sizes,
    learning_rate,
    relabelling_steps,
    self_labelling_loss,
    sinkhorn,
)

VECTORS = json.loads((ROOT / "tests/vectors/av.json").read_text())
VIDEO, AUDIO = (torch.tensor(VECTORS["sk_input"][f"{m}_logits"]).double().log_softmax(1) for m in ("video", "audio"))
seeded = settings(derandomize=True, max_examples=25, deadline=None, database=None)


@pytest.mark.parametrize("name", [name for name in VECTORS if name.startswith("sk_") and name != "sk_input"])
def test_sinkhorn(name):
    case, log_p = VECTORS[name], VIDEO + AUDIO
    labels, converged = sinkhorn(log_p, torch.tensor(case["column_mass"]), case["lam"])
    assert converged and labels.tolist() == case["labels"]
    assert -0.5 * log_p[range(16), labels].mean().item() == pytest.approx(case["cost"], abs=1e-5)


def test_sizes_go_to_clusters_by_rank_whatever_their_stored_order():
    for stored in itertools.permutations([2.0, 3.0, 4.0, 8.0]):
        sizes = torch.tensor(stored)
        assert cluster_masses(VIDEO + AUDIO, sizes).tolist() == pytest.approx(
            VECTORS["sk_given_intended"]["column_mass"]
        )
        assert sizes.tolist() == list(stored)


@seeded
@given(st.integers(2, 12), st.integers(50, 300), st.sampled_from([0.3, 1.0, 3.0]), st.integers(0, 99))
def test_sinkhorn_agrees_with_the_plain_iteration(clusters, videos, scale, seed):
    torch.manual_seed(seed)
    log_p = (scale * (torch.randn(videos, clusters) + torch.randn(clusters))).double().log_softmax(dim=1)
    mass = (torch.rand(clusters).double() + 0.5).softmax(dim=0)
    kernel, beta = log_p.exp() ** 10, torch.full((videos,), 1 / videos).double()
    for _ in range(3000):
        alpha = mass / (beta @ kernel)
        beta = 1 / videos / (kernel @ alpha)
    labels, converged = sinkhorn(log_p, mass, 20)
    assert converged and (labels != (alpha * kernel).argmax(dim=1)).sum() <= 1 + videos // 100


@pytest.mark.parametrize("kind", ["all alike", "random signs", "random"])
def test_logits_of_100_give_no_nan(kind):
    logits = {"all alike": torch.tensor([1.0, -1, -1, -1]).repeat(200, 1), "random": 2 * torch.rand(200, 4) - 1}
    logits = 100 * logits.get(kind, torch.randn(200, 4).sign()) + torch.randn(200, 4)
    labels, _ = sinkhorn(2 * logits.double().log_softmax(dim=1), torch.full((4,), 0.25), 20)
    assert labels.bincount(minlength=4).tolist() == pytest.approx([50] * 4, abs=3)


def test_a_solver_that_runs_out_says_so():
    assert sinkhorn(30 * (VIDEO + AUDIO), torch.full((4,), 0.25), 20, limit=3)[1] is False


def test_gaussian_sizes_are_positive_and_differ_between_heads():
    sizes = cluster_sizes(Config(clusters=400, heads=2), 40_000)
    assert (sizes.mean().item(), sizes.std().item()) == pytest.approx((100, 10), rel=0.1) and not sizes[0].equal(
        sizes[1]
    )
    assert cluster_sizes(Config(sigma=5), 100).min() == 1
    assert cluster_sizes(Config(marginals="uniform"), 100).unique().tolist() == [10]


def test_alignment():
    case, video, audio = VECTORS["alignment"], VIDEO.exp(), AUDIO.exp()[:, [2, 0, 3, 1]]
    order = alignment(video, audio)
    assert order.tolist() == case["optimal_perm"]
    assert (video - audio[:, order]).abs().sum().item() == pytest.approx(case["cost_after"], abs=1e-4)


@pytest.mark.parametrize("case", VECTORS["schedule"]["cases"])
def test_schedule(case):
    assert relabelling_steps(case["epochs"] * case["steps_per_epoch"], case["nopts"], case["power"]) == case["fired"]


@pytest.mark.parametrize("case", VECTORS["metrics"]["cases"], ids=lambda case: case["about"])
def test_metrics(case):
    expected = {name: case[name] for name in ("nmi", "ami", "ari", "accuracy")}
    expected |= {"entropy": case["mean_entropy"], "purity": case["mean_max_purity"]}
    scores = clustering.against_classes(torch.tensor(case["clusters"]), torch.tensor(case["classes"]))
    assert scores == pytest.approx(expected, abs=1e-5)


def test_scores_without_classes():
    even, collapsed = torch.tensor([0, 1, 2, 3] * 2), torch.zeros(8, dtype=torch.long)
    assert [clustering.balance(x, 4) for x in (even, even // 2, collapsed)] == pytest.approx([1, 0.5, 0])
    assert clustering.ami(even, 3 - even) == pytest.approx(1) and clustering.ami(collapsed, collapsed) == 0


def test_recall():
    gallery, queries = torch.tensor([[0.0], [1], [2], [3]]), torch.tensor([[0.1], [2.9], [1.1]])
    scores = clustering.recall(gallery, torch.tensor([0, 1, 0, 2]), queries, torch.tensor([0, 0, 7]), ks=(1, 2, 9))
    assert scores == pytest.approx({"recall_1": 1 / 3, "recall_2": 2 / 3, "recall_9": 2 / 3})


@pytest.mark.parametrize("case", VECTORS["logmel"]["cases"], ids=lambda case: case["about"])
def test_log_mel(case):
    n = torch.arange(24_000)
    wave = (8000 * torch.sin(2 * math.pi * 440 * n.double() / 24_000) + (7 * n * n + 13 * n) % 2001 - 1000).round()
    x = log_mel(wave, 24_000, case["shape"][0])
    assert list(x.shape) == case["shape"] and x.mean().item() == pytest.approx(case["mean"], abs=1e-3)
    assert (x < -36).all(dim=1).sum() == case["all_zero_filters"]
    torch.testing.assert_close(x[case["bands"]][:, case["frames"]], torch.tensor(case["values"]), atol=1e-3, rtol=0)


def test_hiding_bands_and_frames():
    x = torch.rand(2, 4, 10)
    changed = hide(x, torch.tensor([[[0.25, 0.5], [0.8, 1.0]], [[0.3, 0.3], [0, 0]]])) != x
    assert changed[0, 1].all() and changed[0, :, 8:].all() and changed.sum() == 16


def test_learning_rate():
    rates = {
        n: [learning_rate(Config(batch_size=16 * n, lr_batch_size=16, warmup_epochs=4), e) for e in range(7)]
        for n in (1, 8)
    }
    assert rates[8] == pytest.approx(VECTORS["lr_warmup"]["processes_8"])
    assert rates[1] == pytest.approx([0.001, 0.00325, 0.0055, 0.00775, 0.01, 0.01, 0.01])  # the original starts at 0


def test_the_loss_is_the_mean_over_heads_and_modalities():
    out, targets = (
        {f"{m}_logits": torch.randn(3, 5, 2) for m in ("video", "audio")},
        torch.tensor([[0, 4], [-1, -1], [2, 2]]),
    )
    terms = [-x[i, :, h].log_softmax(0)[targets[i, h]] for x in out.values() for i in (0, 2) for h in (0, 1)]
    torch.testing.assert_close(self_labelling_loss(out, targets), sum(terms) / 4)


def test_the_papers_encoders_load_in_torchvision():
    from torchvision.models.resnet import BasicBlock, ResNet
    from torchvision.models.video import r2plus1d_18

    model = SeLaVi(Config(heads=1)).eval()
    batch = {"video": torch.randint(256, (1, 3, 4, 32, 32)), "wave": 1000 * torch.randn(1, 24_000), "hidden": None}
    out, video, audio = model(batch), r2plus1d_18(), ResNet(BasicBlock, [1, 1, 1, 1])
    audio.conv1, audio.fc, video.fc = (
        torch.nn.Conv2d(1, 64, 7, 2, 3, bias=False),
        torch.nn.Identity(),
        torch.nn.Identity(),
    )
    video.load_state_dict(model.video.state_dict()), audio.load_state_dict(model.audio.state_dict())
    torch.testing.assert_close(out["video"], video.eval()((batch["video"] / 255 - 0.45) / 0.225), atol=1e-4, rtol=1e-4)
    spectrogram = (log_mel(batch["wave"], 24_000, 257)[None] - 1.93) / 17.89
    torch.testing.assert_close(out["audio"], audio.eval()(spectrogram), atol=1e-4, rtol=1e-4)


def test_the_verdicts_noise_comes_from_all_heads():
    from types import SimpleNamespace

    from common.run.verdict import Evidence
    from readers.samples import Memory, Sample
    from recipes.av.clustering import note_evidence

    classes, noted = torch.arange(100) % 4, {}
    heads = torch.stack([classes, torch.randint(4, (100,))], dim=1)  # a perfect head, and one that guesses
    run = SimpleNamespace(note_evidence=lambda name, *rest, **more: noted.update({name: Evidence(*rest, **more)}))
    run.note_caveat = lambda *_: None
    store = Memory("videos", [b"x"] * 100)
    samples = [Sample(f"{i}.mp4", store, str(i % 4), None, 1, i) for i in range(100)]
    note_evidence(run, {"index": torch.arange(100), "label": classes, "both": heads}, samples)
    assert 0.5 < noted["nmi"].score(noted["nmi"].rows) < 0.55 and 0.002 < noted["nmi"].standard_error() < 0.05
