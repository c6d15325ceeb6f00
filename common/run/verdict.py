"""Whether a run has made its model better, the same or worse, given how noisy the score is."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# In standard errors. Claiming a gain takes more than warning of a loss: the start is always there to fall back on.
_BETTER_BY, _WORSE_BY = 2, 1
_LEAST_CHANGE = 5e-4  # scores are shown with three decimals
_GROUPS, _MOST_ROWS = 50, 1000
_PHRASES = {"better": "better than", "same": "the same as", "worse": "worse than"}


@dataclass(frozen=True)
class Evidence:
    """What a score was computed from. See `Run.note_evidence`."""

    rows: Tensor
    score: Callable[[Tensor], float] | None = None
    chance: float | None = None
    caveat: str = ""

    def standard_error(self) -> float | None:
        count = len(self.rows)
        if count < 2:
            return None
        if self.score:
            error = _jackknife(self.rows, self.score)
        elif self.rows.dtype == torch.bool:  # at least one sample's worth, or a perfect score would be a certain one
            share = self.rows.double().mean().item()
            error = max(math.sqrt(share * (1 - share) / count), 1 / count)
        else:
            error = self.rows.double().std().item() / math.sqrt(count)
        return error if math.isfinite(error) else None


def _jackknife(rows: Tensor, score: Callable[[Tensor], float]) -> float:
    """From how the score moves as each of some groups is left out. Of many rows, a sample stands for all."""
    sample = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:_MOST_ROWS]]
    groups = min(_GROUPS, len(sample))
    group_of_row = torch.arange(len(sample)) % groups
    scores = torch.tensor([score(sample[group_of_row != group]) for group in range(groups)], dtype=torch.float64)
    return math.sqrt((groups - 1) * scores.var(correction=0).item() * len(sample) / len(rows))


def judge(
    metric: str,
    sign: int,
    start: float | None,
    final: float | None,
    evidence: Evidence | None,
    baselines: Mapping[str, Mapping[str, float | None]],
    advice: str,
) -> dict[str, Any] | None:
    """The `verdict` of results.json, or None if step 0 has no score. `sign` is -1 where lower is better."""
    if start is None:
        return None
    error = evidence.standard_error() if evidence else None

    def outcome_against(other: float) -> str:
        if final is None:  # not finite
            return "worse"
        if evidence and error is None:  # too few samples to tell
            return "same"
        gain = sign * (final - other)
        if gain > max(_BETTER_BY * (error or 0), _LEAST_CHANGE):
            return "better"
        return "worse" if -gain > max(_WORSE_BY * (error or 0), _LEAST_CHANGE) else "same"

    outcome = outcome_against(start)
    end = "no finite value" if final is None else f"{final:.3f}"
    sentences = [f"The model is {_PHRASES[outcome]} at step 0: {metric} went from {start:.3f} to {end}."]
    sentences.append(_describe(evidence, error))
    for name, scores in baselines.items():
        if (other := scores.get(metric)) is not None:
            sentences.append(f"It is {_PHRASES[outcome_against(other)]} {name} ({other:.3f}).")
    if evidence and evidence.caveat:
        sentences.append(evidence.caveat)
    if outcome == "worse":
        sentences.append(f"Training has done harm. {advice}")
    elif outcome == "same":
        sentences.append("Any change is within the noise: train for longer, or score on more samples.")
    return {
        "metric": metric,
        "start": start,
        "final": final,
        "standard_error": error,
        "samples": len(evidence.rows) if evidence else None,
        "chance": evidence.chance if evidence else None,
        "outcome": outcome,
        "summary": " ".join(sentences),
    }


def _describe(evidence: Evidence | None, error: float | None) -> str:
    if evidence is None:
        return "The script does not say how noisy that score is."
    noise = "unknown" if error is None else f"{error:.3f}"
    chance = "" if evidence.chance is None else f", and chance is {evidence.chance:.3f}"
    return f"The standard error is {noise} on {len(evidence.rows)} samples{chance}."
