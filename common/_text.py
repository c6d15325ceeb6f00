"""Text files: decoded line by line, within limits, and never garbled."""

import io
import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from charset_normalizer import from_bytes

from ._messages import Misread, quoted
from .errors import UsageError

MAX_LINE = 131_072  # the csv module's own limit for a cell
# Nearly any bytes decode as Windows-1252. They were something else if they give words that its languages cannot have.
_ALPHABETS = ("àâæçéèêëîïôœùûüÿ", "äöüßéåšž", "áéíóúñüï", "áâãàçéêíóôõúü", "àèéìíòóùúçïü", "æøåéèòôö", "áéíóúýþæöðø")
_SIGN = "[¢-¨ª¬¯±-³¶¸-º¼-¾÷ƒ†‡ˆ‰˜]"  # noqa: RUF001
_LETTER = "[À-ÖØ-öø-ÿ]"
_DEBRIS = re.compile(
    r"[ÂÃ][^\w\0-\x7f]|â€"  # UTF-8
    rf"|{_SIGN}{_LETTER}|{_LETTER}{_SIGN}|[a-z][¿¡£¥±³¹¼¾][a-z]|[ß-öø-ÿ][À-ÖØ-Þ]"  # signs or capitals within a word
    rf"|[^\0-\xa0]{{2}}{_LETTER}[^\0-\xa0]{{3}}|\u201a[^\0-\x7f]\u201a"  # characters of two bytes each
)


class TextFile:
    """`encoding` is that of files that are not Unicode. If it is not given, such a file is `assumed` to be Western."""

    def __init__(self, name: object, opener: Callable[[], BinaryIO], encoding: str | None = None) -> None:
        self.name, self._opener = name, opener
        with self._open() as file:
            sample = next((part for part in iter(lambda: file.read(1 << 16), b"") if not part.isascii()), b"")
            sample += file.readline(4 * MAX_LINE)  # so that no character is cut in two
        sample += b"\n" * (len(sample) % 2)
        found = sample and from_bytes(sample, cp_isolation=["utf_8", "utf_16", "utf_32"], threshold=math.inf).best()
        self.assumed = bool(sample) and not found and not encoding
        self._encoding = found.encoding if found else encoding or "cp1252"

    def _open(self) -> BinaryIO:
        try:
            return self._opener()
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror or error}. Check the path.") from None

    def lines(self, limit: int = MAX_LINE) -> Iterator[str]:
        """Each ends in "\\n", except perhaps the last, and none starts with a byte-order mark."""
        with io.TextIOWrapper(self._open(), self._encoding, "surrogateescape", newline="") as file, self._decoding():
            previous = ""
            for number, line in enumerate(iter(lambda: file.readline(limit + 1), ""), 1):
                if len(line) > limit:
                    raise UsageError(f"{self.name}, line {number}: longer than the limit of {limit} characters.")
                if "\0" in line or (not line.isascii() and self._is_garbled(line)):
                    raise Misread(
                        f"{self.name}, line {number}: {quoted(line.strip())} is not text in {self._encoding}. Save the "
                        "whole file as UTF-8 or, for data, name its encoding: --encoding cp1251, for example."
                    )
                text = line.rstrip("\r\n")
                if line != "\r\n" or not previous.endswith("\r"):  # some programs end a line with CR CR LF
                    yield text.lstrip("\ufeff") + ("" if text == line else "\n")
                previous = line

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError:  # UTF-16 and its like cannot pass bad bytes on
            raise Misread(f"{self.name} is not text in {self._encoding}. Check --encoding, or save as UTF-8.") from None

    def _is_garbled(self, line: str) -> bool:
        if re.search("[\udc80-\udcff]", line):  # bytes that the encoding does not have
            return True
        return self.assumed and (bool(_DEBRIS.search(line)) or not all(map(_is_western, re.findall(r"\w+", line))))


def _is_western(word: str) -> bool:
    accented = re.findall("[ß-öø-ÿœšž]", word.lower())
    if len(accented) == len(word) > 2 and word[0] not in "þÞ":
        return False
    return any(set(accented) <= set(alphabet) for alphabet in _ALPHABETS)
