"""Names of languages, and what differs between their scripts: letter case, and spaces between words."""

import re
from collections.abc import Sequence

AUTO = "auto"
# Han, kana, Thai, Lao, Tibetan, Burmese and Khmer
UNSPACED = "\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
DOTLESS_I, DOTTED_I = "\u0131", "\u0130"
_DOTTED = ("tr", "tur", "az", "aze")  # these have both, each in both cases


def language_code(name: str) -> str:
    """From "German", "de", "de-AT" or "<|de|>". Anything else comes back in lower case."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    name = name.strip("<|> ").lower()
    return TO_LANGUAGE_CODE.get(name) or {"jv": "jw", "nb": "no"}.get(code := re.split("[-_]", name)[0], code)


def is_known(code: str) -> bool:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return code in LANGUAGES or code in _DOTTED


def lower(text: str, code: str | None) -> str:
    """Python would add a dot to a dotted capital I."""
    return (text.replace("I", DOTLESS_I) if code in _DOTTED else text).replace(DOTTED_I, "i").lower()


def upper(text: str, code: str | None) -> str:
    """Letter for letter. Python would turn a sharp s into SS, for example."""
    text = (text.replace("i", DOTTED_I) if code in _DOTTED else text).replace("\u00df", "\u1e9e")
    if len(capitals := text.upper()) == len(text):
        return capitals
    return "".join(letter if len(letter.upper()) > 1 else letter.upper() for letter in text)


def looks_turkish(texts: Sequence[str]) -> bool:
    text = "".join(texts)
    return 10 * (text.count(DOTLESS_I) + text.count(DOTTED_I)) > text.count("i") + text.count("I")


def is_unspaced(texts: Sequence[str]) -> bool:
    """For most of them. A Latin word counts as much as a Chinese character."""
    text = " ".join(texts)
    return len(re.findall(f"[{UNSPACED}]", text)) > len(re.findall(rf"[^\W{UNSPACED}]+", text))
