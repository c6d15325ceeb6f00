"""Messages and tables on the screen."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from tqdm import tqdm

from common.errors import harmless


def is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def printing() -> Iterator[None]:
    """A closed terminal or a dead launcher must not get between a run and its checkpoint."""
    try:
        yield
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say(message: str) -> None:
    """Print once, from rank 0, without breaking the progress bar."""
    if is_main():
        encoding = sys.stdout.encoding or "utf-8"
        with printing():
            tqdm.write(harmless(message).encode(encoding, "backslashreplace").decode(encoding), file=sys.stdout)


def printable(text: str) -> str:
    """With control characters, and whatever the terminal's encoding lacks, spelled out."""
    text = "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table of text, with its first column on the left and the others on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)


def score_rows(columns: Mapping[str, Mapping[str, float | None]]) -> list[list[str]]:
    """A heading, then one row for each metric, with one column for each model. Scores that do not apply stay blank."""
    rows = [["", *columns]]
    for name in dict.fromkeys(name for scores in columns.values() for name in scores):
        values = [scores.get(name) for scores in columns.values()]
        rows.append([name, *("" if value is None else f"{value:.3f}" for value in values)])
    return rows


def format_table(columns: Mapping[str, Mapping[str, float | None]], corner: str = "") -> str:
    header, *rows = score_rows(columns)
    return aligned([[corner, *header[1:]], *rows])
