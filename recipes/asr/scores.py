"""The report's figure for speech."""

import re
import tempfile
import unicodedata
from collections.abc import Sequence
from typing import Any

import datasets
import evaluate
import jiwer
import torch
from markupsafe import Markup

from common.run import Run
from common.run.report import Figure, table, tag
from recipes.asr.family import DOTLESS_I, UNSPACED, language_code, lower

# What of a transcript counts in a score.


Languages = str | Sequence[str | None] | None
_GREEK_ACCENTS = str.maketrans("\u03ac\u03ad\u03ae\u03af\u03cc\u03cd\u03ce\u0390\u03b0", "αεηιουωϊϋ")
# NFKC takes the vowel AM of Thai and of Lao apart. Greek writes one letter in two ways.
_SAME = {"\u0e4d\u0e32": "\u0e33", "\u0ecd\u0eb2": "\u0eb3", "\u03c2": "\u03c3", "\u2019": "'", "\u200b": ""}


def normalise(text: str, language: str | None = None) -> str:
    """What is compared: no letter case, and no punctuation but an apostrophe inside a word."""
    text = lower(unicodedata.normalize("NFKC", text), language and language_code(language))
    for written, meant in _SAME.items():
        text = text.replace(written, meant)
    kept = "".join(" " if c != "'" and unicodedata.category(c).startswith("P") else c for c in text)
    return " ".join(filter(None, (word.strip("'") for word in kept.split())))


def comparable(references: Sequence[str], predictions: Sequence[str], language: Languages) -> list[list[str]]:
    """Both, normalised pair by pair."""
    languages = [language] * len(references) if language is None or isinstance(language, str) else language
    both: list[list[str]] = [[], []]
    for *pair, own in zip(references, predictions, languages, strict=True):
        own = own or ("tr" if DOTLESS_I in pair[0] else None)
        in_capitals = any(text.isupper() for text in pair)  # which Greek writes without accents
        for side, text in zip(both, pair, strict=True):
            side.append(normalise(text, own).translate(_GREEK_ACCENTS if in_capitals else {}))
    return both


def as_words(texts: Sequence[str]) -> list[str]:
    """Where a script has no spaces, each character counts as a word."""
    return [" ".join(re.sub(f"[{UNSPACED}]", r" \g<0> ", text).split()) for text in texts]


def as_characters(texts: Sequence[str]) -> list[str]:
    """Spaces count only between the words of a script that has them."""
    return [re.sub(f"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])", "", text) for text in texts]


# Word and character error rates of a whole corpus. `evaluate.load("wer")` would fetch a script from the Hub.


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


_MOST_TRANSCRIPTS = 20


def transcripts(
    files: Sequence[str], references: Sequence[str], predictions: Sequence[str], language: Languages = None
) -> Figure:
    import jiwer

    references, predictions = comparable(references, predictions, language)
    words = jiwer.process_words(as_words(references), as_words(predictions))
    rows = []
    for file, said, heard, chunks in zip(files, words.references, words.hypotheses, words.alignments, strict=True):
        errors, parts = 0, list[str]()
        for chunk in chunks:
            old, new = said[chunk.ref_start_idx : chunk.ref_end_idx], heard[chunk.hyp_start_idx : chunk.hyp_end_idx]
            if chunk.type == "equal":
                parts.append(" ".join(old))
            else:
                errors += max(len(old), len(new))
                parts += [tag(kind, " ".join(text)) for kind, text in [("del", old), ("ins", new)] if text]
        if errors:
            rows.append((errors / max(1, len(said)), [file, f"{errors} in {len(said)}", Markup(" ").join(parts)]))
    worst = [cells for _, cells in sorted(rows, key=lambda row: -row[0])[:_MOST_TRANSCRIPTS]]
    caption = f"{len(rows)} of {len(files)} validation transcripts have errors. "
    caption += "Struck-out words are in the reference only, underlined ones in the model's text only."
    return Figure("Worst transcripts", caption, table(["file", "word errors", "text"], worst) if worst else "")
