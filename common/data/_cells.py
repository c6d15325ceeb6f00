"""What a cell of a table means: a label, a transcript, a rating, a time or a number."""

import math
import re
import unicodedata
from contextlib import suppress

from .._messages import Misread, quoted
from ..errors import UsageError

_LIST = re.compile(r"""\[\s*(['"].*['"]|[\d\s.,-]*)\s*\]""")


def nfc(text: str) -> str:
    """macOS and Linux spell the same accented name with different code points."""
    return unicodedata.normalize("NFC", text)


def as_text(value: object) -> str:
    """A missing value is empty. A nested one is never spelled out, because it may be of any size."""
    if isinstance(value, (list, dict)):
        return quoted(value)
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else nfc(str(value)).strip()


def as_label(value: object, where: str) -> str | None:
    """Labels stay as written, so "007", "1.10" and "NA" survive."""
    text = as_text(value)
    if isinstance(value, (list, dict)) or _LIST.fullmatch(text):
        raise list_of_labels(where, value)
    return text or None


def list_of_labels(where: str, value: object) -> Misread:
    return Misread(
        f"{where} has a list of labels, {quoted(value)}, and a sample can have only one. "
        "Name another column with --label_column, or go without labels with --labels none."
    )


def as_transcript(value: object, where: str = "") -> str:
    """As written, apart from runs of white space: "007" and "NA" are words."""
    if isinstance(value, (list, dict)):
        raise Misread(f"{where}: the transcript {quoted(value)} is not text. Name another column with --text_column.")
    return " ".join(as_text(value).split())


def as_rating(value: object, where: str) -> float | None:
    """A blank cell is no rating. A decimal comma is a decimal point."""
    text = as_text(value)
    if text.lower() in ("", "na", "n/a", "nan", "null"):
        return None
    if math.isnan(number := as_number(text.replace("\u2212", "-"))):
        raise UsageError(f"{where}: the rating {quoted(text)} is not a number. Correct it, or leave the cell empty.")
    return number


def as_number(cell: object) -> float:
    with suppress(ValueError):
        if math.isfinite(number := float(as_text(cell).replace(",", "."))):
            return number
    return math.nan


def as_seconds(cell: object) -> float:
    """A number, or a time such as 1:02:03.5."""
    if clock := re.fullmatch(r"(?:(\d{1,3}):)?(\d{1,4}):(\d\d?(?:[.,]\d+)?)", as_text(cell)):
        return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + as_number(clock[3])
    return as_number(cell)
