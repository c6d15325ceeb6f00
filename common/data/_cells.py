"""What a cell of a table means: a label, a transcript, a rating or a number."""

import math
import re
import unicodedata
from contextlib import suppress

from ..errors import UsageError


def nfc(text: str) -> str:
    """macOS and Linux spell the same accented name with different code points."""
    return unicodedata.normalize("NFC", text)


def as_label(value: object) -> str | None:
    """Labels stay text, so "007" and "NA" survive. Only a spreadsheet's "3.0" or "3,0" becomes "3"."""
    text = "" if value is None or (isinstance(value, float) and math.isnan(value)) else nfc(str(value)).strip()
    if number := re.fullmatch(r"(-?\d+)[.,](\d+)", text):
        return f"{number[1]}.{number[2]}".rstrip("0").rstrip(".")
    return text or None


def as_transcript(value: object) -> str:
    """As written, apart from runs of white space: "007" and "NA" are words."""
    return "" if value is None else " ".join(nfc(str(value)).split())


def as_rating(value: object, where: str) -> float | None:
    """A blank cell is no rating. A decimal comma is a decimal point."""
    text = as_label(value)
    if text is None or text.lower() in ("na", "n/a", "nan", "null"):
        return None
    with suppress(ValueError):
        if math.isfinite(number := float(text.replace(",", ".").replace("\u2212", "-"))):
            return number
    raise UsageError(f"{where}: the rating {text!r} is not a number. Correct it, or leave the cell empty.")


def as_number(cell: object) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(str(cell).replace(",", "."))):
            return number
    return math.nan
