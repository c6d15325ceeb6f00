"""Which files plainloop has written, so that readers take none of them for data, and writers replace no others.

A folder says so itself: a run by its results.json, and predictions and listings by a hidden mark beside them.
"""

import hashlib
import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, BinaryIO

from common.files import write_json

Opener = Callable[[str], BinaryIO]  # for a name in one folder, which may be in an archive

RESULTS = "results.json"
PREDICTIONS_MARK = ".plainloop.predictions"
LISTINGS_MARK = ".plainloop.listings"
MARKS = (RESULTS, PREDICTIONS_MARK, LISTINGS_MARK)

RUN_FILES = ("config.yaml", "metrics.jsonl", RESULTS, "checkpoints", "model", "copies.csv")
PREDICTION_FILES = ("predictions.csv", "embeddings.npy", "skipped.csv")
EVAL_FOLDER = "eval_only"  # in the run's. It has the report of the latest --eval_only
# The tables that may lie beside a report, and their columns.
REPORT_TABLES = {
    "classes.csv": ("label", "samples", "precision", "recall"),
    "mistakes.csv": ("file", "label", "predicted", "confidence"),
}

# Release f7f1cb1 kept no list of what it wrote. These are its further files, and how each shows that it is ours.
_EARLIER_RESULTS = ("clusters.csv", "costs.json")
_EARLIER_PREDICTIONS = {
    "predicted_masks": ("predicted_masks/.plainloop.masks", b""),
    "subtitles": ("subtitles/.plainloop.subtitles", b""),
    "segments.csv": ("segments.csv", b"file,start,end,cluster,confidence"),
}


def outputs_among(names: Collection[str], opener: Opener) -> set[str]:
    """Of the `names` in one folder, hidden ones included, the files and folders that plainloop has written."""
    ours: set[str] = set()
    results = _results(opener) if RESULTS in names else {}
    if results:
        ours |= {*RUN_FILES, "skipped.csv", EVAL_FOLDER, *results.get("writes", _EARLIER_RESULTS)}
        ours |= {
            name for name in names if name.startswith(("report.", "classes.", "mistakes.")) and is_report(name, opener)
        }
    if results or PREDICTIONS_MARK in names:
        ours |= set(predictions_mark(opener)["names"])
    if LISTINGS_MARK in names:
        ours |= {name for name in _read_json(LISTINGS_MARK, opener) if is_listing(name, opener)}
    return ours


def within(folder: Path | str) -> Opener:
    return lambda name: Path(folder, name).open("rb")


def read_results(run: Path) -> dict[str, Any]:
    """A run's results.json, or nothing if it is missing, damaged or not ours."""
    return _results(within(run))


def _results(opener: Opener) -> dict[str, Any]:
    results = _read_json(RESULTS, opener)
    versions = results.get("versions")
    return results if isinstance(versions, dict) and "plainloop" in versions else {}


def predictions_mark(opener: Opener) -> dict[str, Any]:
    """For a run or a marked folder: the `names` of the predictions, and since they are listed, what they are `of`."""
    mark = _read_json(PREDICTIONS_MARK, opener)
    if "names" in mark:
        return mark
    further = [name for name, (file, start) in _EARLIER_PREDICTIONS.items() if _starts_with(file, opener, start)]
    return {"names": [*PREDICTION_FILES, *further]}


def is_report(name: str, opener: Opener) -> bool:
    """Or one of the tables beside one."""
    if name.endswith(".html"):
        return b'content="plainloop"' in (_start(name, opener) or b"")
    return any(_starts_with(name, opener, f"{','.join(columns)}\r\n".encode()) for columns in REPORT_TABLES.values())


def is_listing(name: str, opener: Opener) -> bool:
    """Whether --list_data has written it. Once it is edited, it is the user's."""
    known = _read_json(LISTINGS_MARK, opener).get(name)
    return known is not None and known == _digest(name, opener)


def note_listing(path: Path) -> None:
    opener = within(path.parent)
    write_json(
        path.with_name(LISTINGS_MARK), _read_json(LISTINGS_MARK, opener) | {path.name: _digest(path.name, opener)}
    )


def _read_json(name: str, opener: Opener) -> dict[str, Any]:
    try:
        with opener(name) as file:
            content = json.loads(file.read(1 << 24))  # someone else's may be of any size
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _start(name: str, opener: Opener) -> bytes | None:
    try:
        with opener(name) as file:
            return file.read(200)
    except OSError:
        return None


def _starts_with(name: str, opener: Opener, start: bytes) -> bool:
    found = _start(name, opener)
    return found is not None and found.startswith(start)


def _digest(name: str, opener: Opener) -> str | None:
    try:
        with opener(name) as file:
            return hashlib.sha256(file.read()).hexdigest()
    except OSError:
        return None
