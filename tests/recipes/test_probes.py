from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import ROOT, fork
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.neighbors import KNeighborsClassifier

from readers.samples import Files, Sample
from recipes.vision import evaluation


@pytest.fixture(scope="module")
def digits():
    x, y = load_digits(return_X_y=True)
    x, y = torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)
    return x[:600], y[:600], x[1200:], y[1200:]


def linear_top1(train, labels, val, val_labels):
    return (evaluation.fit_probe(train, labels).predict(val) == val_labels).double().mean().item()


def test_knn_in_chunks_agrees_with_scikit_learn(digits, monkeypatch):
    monkeypatch.setattr(evaluation, "_CHUNK", 5000)
    train, labels, val, _ = digits
    knn = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    assert evaluation.knn_predict(train, labels, val).tolist() == knn.fit(train, labels).predict(val).tolist()


@pytest.mark.parametrize("chunk", [1 << 25, 1700])
def test_the_logistic_fit_is_scikit_learns(digits, monkeypatch, chunk):
    monkeypatch.setattr(evaluation, "_CHUNK", chunk)
    train, labels, val, _ = digits
    weights = evaluation.fit_logistic(train, labels, 0.5, torch.zeros(65, 10), iterations=2000)
    expected = LogisticRegression(C=0.5, tol=1e-8, max_iter=2000).fit(train.double(), labels).predict_proba(val)
    np.testing.assert_allclose(evaluation.logits(val, weights).softmax(dim=1), expected, atol=5e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scale", [0.01, 1, 100])
def test_the_linear_probe_finds_its_penalty_at_any_scale(digits, scale):
    train, labels, val, val_labels = digits
    expected = (
        LogisticRegressionCV(Cs=5, cv=3).fit(train.numpy(), labels.numpy()).score(val.numpy(), val_labels.numpy())
    )
    assert linear_top1(train * scale, labels, val * scale, val_labels) == pytest.approx(expected, abs=0.03)


def test_a_large_fit_is_bounded_in_time_and_memory(digits, monkeypatch, capsys):
    (train, labels, val, val_labels), logits, sizes = digits, evaluation.logits, []
    monkeypatch.setattr(evaluation, "_BUDGET", 200 * 600 * 650)
    monkeypatch.setattr(evaluation, "_CHUNK", 1000)
    monkeypatch.setattr(evaluation, "logits", lambda x, weights: sizes.append(len(x)) or logits(x, weights))
    assert linear_top1(train, labels, val, val_labels) > 0.88
    assert max(sizes) == 100 and sum(sizes) < 1.3 * 200 * 600 and "gets only 125 iterations" in capsys.readouterr().out


def test_two_ranks_share_a_fit_and_reach_that_of_one(digits, tmp_path):
    train, labels, val, _ = digits
    torch.save((train[:301], labels[:301]), tmp_path / "rows.pt")
    fork([tmp_path], 2, script=ROOT / "tests/programs/probe.py")
    (first, most), (second, _) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert first.equal(second) and most == 151
    expected = LogisticRegression(C=0.5, tol=1e-8, max_iter=2000).fit(train[:301].double(), labels[:301])
    np.testing.assert_allclose(evaluation.logits(val, first).softmax(dim=1), expected.predict_proba(val), atol=5e-3)


def test_unlabelled_rows_are_left_out_and_unseen_classes_are_errors(tmp_path):
    train, val = torch.eye(3), torch.eye(3)[[0, 1, 2, 2]]
    labels, val_labels = torch.tensor([0, 1, -1]), torch.tensor([0, 1, 2, -1])
    assert evaluation.knn_top1(train, labels, val, val_labels) == 2 / 3

    run, splits = Mock(accelerator=Mock(device="cpu"), dir=tmp_path), Mock(labelled=True, classes=["a", "b", "c"])
    run.export_dir = tmp_path / "model"
    splits.val = [Sample(f"{i}.jpg", Files(""), label) for i, label in enumerate(["a", "b", "c", None])]
    known, queries = {"embedding": train, "label": labels}, {"embedding": val, "label": val_labels}
    queries["index"] = torch.arange(4)
    scores = evaluation.score_probes(run, splits, known, queries, final=True)
    assert scores == {"knn_top1": 2 / 3, "linear_top1": 2 / 3}


@pytest.mark.parametrize("temperature", [0.1, 0.6, 1, 7])
def test_the_sharpness_undoes_a_known_temperature(temperature):
    true = 2 * torch.randn(4000, 5)
    labels = torch.multinomial(true.softmax(dim=1), 1)[:, 0]
    sharpness = evaluation.fit_sharpness(temperature * true, labels)
    assert sharpness * temperature == pytest.approx(1, rel=0.08)
    assert evaluation.fit_sharpness(sharpness * temperature * true, labels) == 1


@pytest.mark.parametrize("count", [20, 200])
def test_no_mistakes_do_not_justify_certainty(count):
    """The best fit is the smoothed label itself, which gives the other class half of 0.5 / (count + 2)."""
    labels = torch.arange(count) % 2
    scores = 30 * torch.eye(2)[labels]
    wrong = (evaluation.fit_sharpness(scores, labels) * scores).softmax(dim=1).min()
    assert wrong == pytest.approx(0.25 / (count + 2), rel=0.3)
    assert evaluation.fit_sharpness(0 * scores, labels) == evaluation.fit_sharpness(scores / 0, labels) == 1


def test_collapse_measures():
    assert evaluation.collapse_measures(torch.ones(20, 8)) == pytest.approx(
        {"spread": 0, "effective_rank": 0}, abs=1e-6
    )
    axes = torch.cat([torch.eye(8), -torch.eye(8)])
    assert evaluation.collapse_measures(axes) == pytest.approx({"spread": 1, "effective_rank": 8})
    assert evaluation.collapse_measures(axes[[0, 8] * 5]) == pytest.approx({"spread": 1, "effective_rank": 1})
