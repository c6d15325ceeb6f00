"""Word and character error rates of a whole corpus. `evaluate.load("wer")` would fetch a script from the Hub."""

import tempfile
import unicodedata
from collections.abc import Sequence

import datasets
import evaluate
import jiwer
import torch

from ..run import Run


def normalise(text: str) -> str:
    """What is compared: no letter case, and no punctuation but an apostrophe inside a word."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
    kept = "".join(" " if c != "'" and unicodedata.category(c).startswith("P") else c for c in text)
    return " ".join(filter(None, (word.strip("'") for word in kept.split())))


class _ErrorRates(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features({name: datasets.Value("string") for name in ("predictions", "references")})
        return evaluate.MetricInfo(description="Edits over reference length", citation="", features=features)

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        return {"wer": float(jiwer.wer(references, predictions)), "cer": float(jiwer.cer(references, predictions))}


def error_rates(references: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
    """All edits over all reference words (or characters, spaces among them), after `normalise`."""
    with tempfile.TemporaryDirectory() as folder:
        metric = _ErrorRates(keep_in_memory=True, cache_dir=folder)
        return metric.compute(
            references=list(map(normalise, references)), predictions=list(map(normalise, predictions))
        )


def note_evidence(run: Run, references: Sequence[str], predictions: Sequence[str]) -> None:
    """For the verdict on `wer`: each utterance's word errors and words. Saying nothing scores 1."""
    counts = []
    for reference, prediction in zip(references, predictions, strict=True):
        words = jiwer.process_words(normalise(reference), normalise(prediction))
        counts.append([words.substitutions + words.deletions + words.insertions, len(words.references[0])])
    rows = torch.tensor(counts, dtype=torch.float64)
    run.note_evidence("wer", rows, lambda x: (x[:, 0].sum() / x[:, 1].sum()).item(), chance=1.0)
