"""The benchmarks' own logic. Nothing here is timed."""

import math
import random

import pytest
import torch
from helpers import picture
from PIL import Image

from benchmarks import augmentation, drill, race
from benchmarks.harness import Comparison, interleave
from recipes.reiqa import QualityPairs


def test_contestants_take_turns_and_ratios_pair_their_rounds():
    calls = []
    ours, theirs = interleave(
        3, lambda n: calls.append("a") or [1, 2, 9][n], lambda n: calls.append("b") or [3, 4, 9][n]
    )
    assert "".join(calls) == "abbaab"
    assert "2x (1 to 3) as fast as x; at least 2.5x: MISSED" in str(Comparison("w", "x", 2.5, ours, theirs))
    assert "0.5x (0.333 to 1) the time of x; at most 0.6x: met" in str(Comparison("w", "x", 0.6, ours, theirs, True))


@pytest.mark.parametrize("size", [(40, 30), (70, 150), (300, 260)])
def test_a_window_gives_the_patches_of_the_whole_picture(tmp_path, monkeypatch, size):
    """With every draw at its lowest, both cut the same places."""
    monkeypatch.setattr(random, "randint", lambda low, high: low)
    monkeypatch.setattr(random, "randrange", lambda first, end=None: 0 if end is None else first)
    monkeypatch.setattr(random, "sample", lambda *_: ["darken"])
    image = (
        Image.open(picture(tmp_path / "x.png", size=size).as_posix()).reduce(8).resize(size, Image.Resampling.BICUBIC)
    )
    pairs = QualityPairs(32, copies=1, scales=2)
    (queries, keys), (first, second, half_first, half_second) = (
        pairs(image)["views"],
        augmentation._whole_picture(pairs, image),
    )
    assert torch.equal(queries[:2], torch.stack([second[0], first[1]]))
    assert torch.equal(keys[:2], torch.stack([first[0], second[1]]))
    for ours, whole in [(queries[2], half_first[0]), (keys[2], half_second[0]), (queries[3], half_second[1])]:
        assert (ours.float() - whole).abs().mean() < 1.5  # halving a window shifts it by under half a pixel


@pytest.mark.parametrize(("peak", "trials"), [(1e-3, 3), (9e-3, 5), (1e-3 / 27, 5)])
def test_the_peers_rate_is_searched_until_the_best_has_a_trial_on_each_side(peak, trials):
    found = race.best_rate(lambda rate: race.Result(1, val=-abs(math.log(rate / peak)), test=rate), 1e-3)
    assert max(found, key=lambda rate: found[rate].val) == pytest.approx(peak)
    assert len(found) == trials and min(found) < peak / 2 and max(found) > 2 * peak


@pytest.mark.parametrize(("goal", "expected"), [(0.5, 1), (0.75, 3), (0.9, None)])
def test_the_mean_on_validation_chooses_a_length_in_the_race(goal, expected):
    val = {1: [0.5, 0.5], 2: [0.9, 0.5], 3: [0.75, 0.75], 4: [0.8, 0.8]}
    length, results = race.shortest(lambda n: [race.Result(n, x, test=1 - x) for x in val[n]], list(val), goal)
    assert length == expected and results[0].seconds == (expected or 4)


def test_the_drill_kills_resumes_and_can_tell_a_difference(tmp_path, monkeypatch):
    identical, phases = drill.drill("contrast", 2, 0, tmp_path)
    assert identical == phases.total() == 2
    flags = drill.make_flags("contrast", tmp_path)
    drill.launch("contrast", [*flags, "--lr", "0.0301"], tmp_path / "other", 1)
    assert drill.outcome(tmp_path / "other") != drill.outcome(tmp_path / "contrast-whole-1")
