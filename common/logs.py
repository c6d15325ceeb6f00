"""Messages and tables on the screen."""

import sys
from collections.abc import Mapping

from tqdm import tqdm

from ._screen import is_main, printing


def say(message: str) -> None:
    """Print once, from rank 0, without breaking the progress bar."""
    if is_main():
        encoding = sys.stdout.encoding or "utf-8"
        with printing():
            tqdm.write(message.encode(encoding, "backslashreplace").decode(encoding), file=sys.stdout)


def format_table(columns: Mapping[str, Mapping[str, float | None]]) -> str:
    """One row per metric and one column per model. Scores that do not apply stay blank."""
    metrics = list(dict.fromkeys(name for scores in columns.values() for name in scores))
    rows = [["", *columns]]
    for name in metrics:
        rows.append([name, *("" if (v := scores.get(name)) is None else f"{v:.3f}" for scores in columns.values())])
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows)
    return "\n".join(line.rstrip() for line in lines)
