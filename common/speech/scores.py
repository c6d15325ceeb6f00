"""Word and character error rates of a whole corpus. `evaluate.load("wer")` would fetch a script from the Hub."""

import tempfile
from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import jiwer
import torch

from ..run import Run
from ._comparing import Languages, as_characters, as_words, comparable, normalise

__all__ = ["error_rates", "normalise", "note_evidence"]


class _ErrorRates(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({name: datasets.Value("string") for name in ("predictions", "references")})
        return evaluate.MetricInfo(description="Edits over reference length", citation="", features=features)

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        return {
            "wer": float(jiwer.wer(as_words(references), as_words(predictions))),
            "cer": float(jiwer.cer(as_characters(references), as_characters(predictions))),
        }


def error_rates(references: Sequence[str], predictions: Sequence[str], language: Languages = None) -> dict[str, float]:
    """All edits over all reference words (or characters, spaces among them), after `normalise`.

    `language` is that of all, or of each.
    """
    said, written = comparable(references, predictions, language)
    with tempfile.TemporaryDirectory() as folder:
        return _ErrorRates(keep_in_memory=True, cache_dir=folder).compute(references=said, predictions=written)


def note_evidence(run: Run, references: Sequence[str], predictions: Sequence[str], language: Languages = None) -> None:
    """For the verdict: each utterance's errors and length. Saying nothing scores 1."""
    texts = comparable(references, predictions, language)
    ways: dict[str, Any] = {"wer": (as_words, jiwer.process_words), "cer": (as_characters, jiwer.process_characters)}
    for metric, (divide, align) in ways.items():
        edits = map(align, *map(divide, texts))
        counts = [[each.substitutions + each.deletions + each.insertions, len(each.references[0])] for each in edits]
        rows = torch.tensor(counts, dtype=torch.float64)
        run.note_evidence(metric, rows, lambda x: (x[:, 0].sum() / x[:, 1].sum()).item(), chance=1.0)
