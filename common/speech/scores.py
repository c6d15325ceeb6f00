"""Word and character error rates of a whole corpus. `evaluate.load("wer")` would fetch a script from the Hub."""

import tempfile
import unicodedata
from collections.abc import Sequence

import datasets
import evaluate
import jiwer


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
