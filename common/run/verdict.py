"""Whether a run has made its model better or worse: a paired test between step 0 and the export.

Each group of validation samples has a share in the change of the score; a sample without a group is one by itself.
If two models are equally good, each share is as likely to have the opposite sign. The test asks how many of all the
ways to give out those signs would show as large a change. For an accuracy without groups, that is McNemar's exact test.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# To be better, a model has to beat both, any other baseline whose name ends in "download", and chance.
START, DOWNLOAD = "step 0", "the download"

_LEVEL = 0.04  # two-sided. It leaves room below 5% for scores that are not means, whose shares are estimates
_ENOUGH_GROUPS = 20  # with fewer, finding no difference says nothing
_MOST_BYTES = 1 << 23  # of one model's rows. Of more, a random choice is kept and tested
_MOST_BLOCKS = 50  # times that a score is computed again, each without some of the groups
_MOST_COUNTED, _RESOLUTION = 500, 240  # shares for which the test is exact, and the levels that they are rounded to
_PHRASES = {"better": "better than", "same": "not clearly different from", "worse": "worse than"}


class Rows(NamedTuple):
    """What is kept of an evaluation, to be paired with a later one."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class Evidence:
    """What a score was computed from. See `Run.note_evidence`."""

    rows: Tensor
    score: Callable[[Tensor], float] | None = None
    chance: Tensor | float | None = None
    names: Sequence[str] | None = None
    groups: Sequence[str] | None = None
    counts: bool = False

    def __post_init__(self) -> None:
        for column in (self.names, self.groups):
            if column is not None and len(column) != len(self.rows):
                raise ValueError(f"the evidence has {len(self.rows)} rows, but {len(column)} names or groups")

    @cached_property
    def keys(self) -> np.ndarray:
        """A number for each sample. Rows without names match only those at the same place among equally many."""
        count = len(self.rows)
        names = [f"{row} of {count}" for row in range(count)] if self.names is None else self.names
        seen: Counter[str] = Counter()
        numbered = []
        for name in names:  # a sample may be listed twice
            seen[name] += 1
            numbered.append(f"{seen[name]} {name}")
        return _hashed(numbered)

    @cached_property
    def group_keys(self) -> np.ndarray:
        return self.keys if self.groups is None else _hashed(self.groups)

    @cached_property
    def chosen(self) -> np.ndarray:
        """The positions of the rows that count. Neither they nor their order depend on the order of the samples."""
        return np.argsort(self.keys)[: _MOST_BYTES // max(1, self.rows[:1].nbytes)]

    @property
    def is_accuracy(self) -> bool:
        return self.score is None and self.rows.dtype == torch.bool and self.rows.ndim == 1

    @property
    def chance_score(self) -> float | None:
        chance = self.value(self.chance) if isinstance(self.chance, Tensor) else self.chance
        return chance if chance is not None and math.isfinite(chance) else None

    def kept(self) -> Rows:
        return Rows(torch.from_numpy(self.keys[self.chosen]), self.rows[self.chosen].contiguous())

    def value(self, rows: Tensor) -> float:
        return self.score(rows) if self.score else rows.double().mean().item()

    def count_groups(self, positions: np.ndarray | slice = slice(None)) -> int:
        return len(np.unique(self.group_keys[positions]))

    def blocks(self, positions: np.ndarray) -> np.ndarray:
        """For each of those rows, the number of its group. A score that is not a mean gets several groups to each."""
        numbers = np.unique(self.group_keys[positions], return_inverse=True)[1]
        return numbers % _MOST_BLOCKS if self.score else numbers

    def shares(self, rows: Tensor, blocks: np.ndarray) -> np.ndarray:
        """What each block adds to the score. Unless that is a mean, the jackknife estimates it."""
        if not self.score:
            return np.bincount(blocks, rows.double().reshape(len(rows), -1).mean(dim=1).numpy()) / len(rows)
        without = [self.score(rows[torch.from_numpy(blocks != block)]) for block in range(blocks.max() + 1)]
        return self.score(rows) - (1 - _sizes(blocks)) * np.array(without)

    def shares_in_change(self, rows: Tensor, other: Tensor, blocks: np.ndarray) -> np.ndarray:
        """The two models can swap a block of counts, but not of clusters, say, which each numbers in its own way."""
        if not self.counts:
            differ = np.bincount(blocks, (rows != other).reshape(len(rows), -1).any(dim=1).numpy()) > 0
            return np.where(differ, self.shares(rows, blocks) - self.shares(other, blocks), 0)
        ours, theirs = (x.sum(dim=0, keepdim=True) for x in (rows, other))
        gaps = (rows - other).to(ours.dtype)
        moved = (gaps[torch.from_numpy(blocks == block)].sum(dim=0) for block in range(blocks.max() + 1))
        swapped = np.array([self.value(ours - gap) - self.value(theirs + gap) for gap in moved])
        return (self.value(ours) - self.value(theirs) - swapped) / 2

    def standard_error(self) -> float | None:
        """Of the score itself, over the groups."""
        groups = self.count_groups(self.chosen)
        if groups < 2:
            return None
        blocks = self.blocks(self.chosen)
        shares = self.shares(self.rows[self.chosen], blocks)
        variance = np.square(shares - shares.sum() * _sizes(blocks)).sum() * len(shares) / (len(shares) - 1)
        error = math.sqrt(variance * groups / self.count_groups())
        if self.is_accuracy:  # at least one sample's worth, or a perfect score would be a certain one
            return max(error, 1 / len(self.rows))
        return error if math.isfinite(error) else None


def _hashed(texts: Sequence[str]) -> np.ndarray:
    """Checkpoints hold these, so they must stay as they are."""
    digests = (hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()[:8] for text in texts)
    return np.frombuffer(b"".join(digests), "<i8")


def _sizes(blocks: np.ndarray) -> np.ndarray:
    return np.bincount(blocks) / len(blocks)


# The test


class Comparison(NamedTuple):
    outcome: str
    p_value: float | None = None
    samples: int = 0
    groups: int = 0


@dataclass(frozen=True)
class PairedTest:
    """The export's `evidence` against others. `sign` is -1 where lower is better.

    The export was the best of so many `choices` on these same samples, so a gain has to be that much less likely.
    """

    evidence: Evidence
    sign: int = 1
    choices: int = 1

    def against_rows(self, other: Rows) -> Comparison:
        """On the samples that both have."""
        if other.values.shape[1:] != self.evidence.rows.shape[1:]:
            return Comparison("unknown")
        _, own, theirs = np.intersect1d(self.evidence.keys, other.keys.numpy(), return_indices=True)
        return self._compare(own, other.values[theirs])

    def against_score(self, score: float) -> Comparison:
        """Without the other model's rows, only an accuracy can be tested: as if the two disagreed wherever possible."""
        evidence, count = self.evidence, len(self.evidence.rows)
        right = round(score * count)
        if not evidence.is_accuracy or evidence.count_groups() < count or abs(right - score * count) > 0.01:
            return Comparison("unknown")
        misses_first = evidence.rows.int().argsort(stable=True)
        found = self._compare(misses_first.numpy(), torch.arange(count) < right)
        return Comparison("unknown") if found.outcome in ("same", "unknown") else found

    def against_chance(self, chance: Tensor | float) -> Comparison:
        chosen = self.evidence.chosen
        return self._compare(chosen, chance[chosen] if isinstance(chance, Tensor) else chance)

    def _compare(self, positions: np.ndarray, other: Tensor | float) -> Comparison:
        evidence = self.evidence
        rows, groups = evidence.rows[positions], evidence.count_groups(positions)
        if groups < 2:
            return Comparison("unknown", None, len(rows), groups)
        blocks = evidence.blocks(positions)
        if isinstance(other, Tensor):
            shares, theirs = evidence.shares_in_change(rows, other, blocks), evidence.value(other)
        else:
            shares, theirs = evidence.shares(rows, blocks) - other * _sizes(blocks), other
        if not np.isfinite(shares).all():
            return Comparison("unknown", None, len(rows), groups)

        ours = evidence.value(rows)
        direction = 1 if ours > theirs else -1
        luck = 1.0 if math.isclose(ours, theirs, rel_tol=1e-5) else _sign_flips(direction * shares)
        if evidence.is_accuracy and not isinstance(other, Tensor):  # hits do not lie evenly around a number
            from scipy.stats import binomtest

            luck = max(
                luck, binomtest(int(rows.sum()), len(rows), other, "greater" if direction > 0 else "less").pvalue
            )
        gained = direction == self.sign
        p_value = min(1.0, 2 * float(luck) * (self.choices if gained else 1))
        if p_value <= _LEVEL:
            outcome = "better" if gained else "worse"
        else:
            outcome = "same" if groups >= _ENOUGH_GROUPS else "unknown"
        return Comparison(outcome, p_value, len(rows), groups)


def _sign_flips(shares: np.ndarray) -> float:
    """How likely their sum would be at least what it is, if each had a random sign."""
    shares = shares[shares != 0]
    if not len(shares):
        return 1.0
    sizes = np.abs(shares)
    if len(shares) > _MOST_COUNTED:  # the normal approximation, corrected for continuity
        return math.erfc((shares.sum() - sizes.min()) / math.sqrt(2 * np.square(shares).sum())) / 2
    weights = np.rint(_RESOLUTION * sizes / sizes.max()).astype(int)
    ways = np.zeros(weights.sum() + 1)  # for the positive weights to have each sum
    ways[0] = 1
    for weight in weights[weights > 0]:
        ways[weight:] = ways[weight:] + ways[:-weight]
    return ways[weights[shares > 0].sum() :].sum() / ways.sum()


# The verdict


class Other(NamedTuple):
    """Step 0 or a baseline. Without `rows`, its score can be tested only if it is of the `same_samples`."""

    score: float
    rows: Rows | None = None
    same_samples: bool = True


def judge(
    metric: str,
    final: float | None,
    test: PairedTest | None,
    others: Mapping[str, Other],
    advice: str = "",
    caveat: str = "",
    split: str = "val",
    untrained: bool = False,
) -> dict[str, Any]:
    """The `verdict` of results.json. `others` has `START`, and any baselines. `caveat` is what the score cannot show.

    An `untrained` export is step 0 itself, which no later step has matched.
    """
    start = others[START].score
    scores = {name: other.score for name, other in others.items()}
    found = dict.fromkeys(others, Comparison("unknown"))
    chance = test.evidence.chance_score if test else None
    if test and chance is not None and test.evidence.chance is not None:
        scores = {"chance": chance} | scores
        found = {"chance": test.against_chance(test.evidence.chance)} | found
    for name, other in others.items():
        if test and other.rows:
            found[name] = test.against_rows(other.rows)
        elif test and other.same_samples:
            found[name] = test.against_score(other.score)
    change = found.pop(START)

    outcome = change.outcome
    to_beat = [name for name in found if name == "chance" or name.endswith(" download")]
    unbeaten = [name for name in to_beat if found[name].outcome != "better"]
    if outcome == "better" and unbeaten:
        outcome = "unknown" if all(found[name].outcome == "unknown" for name in unbeaten) else "same"
    if final is None:
        outcome, sentences = "worse", [f"The model is worse than at step 0: {metric} went from {start:.3f} to NaN."]
    elif untrained:
        outcome = "same" if change.outcome != "unknown" else "unknown"
        sentences = [f"The export is the model of step 0, where {metric} is {final:.3f}: training made it no better."]
        sentences += [_beside(name, scores[name], comparison) for name, comparison in found.items()]
        sentences.append(advice)
    else:
        sentences = [f"{_opening(change.outcome, unbeaten)}: {metric} went from {start:.3f} to {final:.3f}."]
        if test:
            sentences.append(_describe(test, change, split, paired=others[START].rows is not None))
            if caveat:
                sentences.append(caveat)
        else:
            sentences.append(caveat or "The script does not say how each sample scored: see run.note_evidence.")
        sentences += [_beside(name, scores[name], comparison) for name, comparison in found.items()]
    if outcome == "worse":
        sentences.append(f"Training has done harm. {advice}".strip())
    elif change.outcome == "same" and not untrained:
        sentences.append("Any change is within the noise: train for longer, or score on more samples.")
    return {
        "metric": metric,
        "split": split,
        "start": start,
        "final": final,
        "standard_error": test.evidence.standard_error() if test else None,
        "samples": len(test.evidence.rows) if test else None,
        "groups": test.evidence.count_groups() if test else None,
        "chance": chance,
        "p_value": change.p_value,
        "outcome": outcome,
        "summary": " ".join(sentences),
    }


def _opening(change: str, unbeaten: Sequence[str]) -> str:
    if change == "unknown":
        return "Whether the model has improved cannot be told"
    if change == "same":
        return "The model is not clearly different from step 0"
    if change == "better" and unbeaten:
        return f"The model has gained on step 0, but is not shown to beat {' or '.join(unbeaten)}"
    return f"The model is {_PHRASES[change]} at step 0"


def _describe(test: PairedTest, change: Comparison, split: str, paired: bool) -> str:
    tested = f"{change.samples} {'test ' if split == 'test' else ''}sample{'' if change.samples == 1 else 's'}"
    if change.groups < change.samples:
        tested += f" in {change.groups} group{'' if change.groups == 1 else 's'}"
    if not change.samples:
        return "The run has no record of how these same samples scored at step 0."
    if change.outcome == "unknown" and change.groups < _ENOUGH_GROUPS:
        return f"It was scored on only {tested}: give it more {'test' if split == 'test' else 'validation'} data."
    if change.p_value is None:
        return f"The score is undefined on parts of the {tested}."
    p_value = "p < 0.001" if change.p_value < 0.001 else f"p = {change.p_value:.3f}"
    chosen = f", allowing for the choice among {test.choices} steps" if test.choices > 1 else ""
    return f"{'A paired test' if paired else 'The least favourable pairing'} on {tested} gives {p_value}{chosen}."


def _beside(name: str, score: float, comparison: Comparison) -> str:
    if comparison.outcome == "unknown":
        return f"How it compares with {name} ({score:.3f}) is not established."
    return f"It is {_PHRASES[comparison.outcome]} {name} ({score:.3f})."
