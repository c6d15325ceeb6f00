"""What of a transcript counts in a score."""

import re
import unicodedata
from collections.abc import Sequence

from ._languages import DOTLESS_I, UNSPACED, language_code, lower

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
