"""The file that --list_data writes."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from .._screen import is_main
from ..config import RunConfig
from ..errors import UsageError
from ..files import write_csv
from ..logs import say
from ._manifests import METADATA_FILES
from .samples import Sample

_COLUMNS = ("label", "rating", "text", "language", "start", "end", "channel", "group", "mask")


def write_listing(cfg: RunConfig, rows: Callable[[], Iterable[tuple[Sample, str]]]) -> dict[str, int]:
    """`rows` gives each sample with its split, and is called twice. Returns the size of each split."""
    path, counts, columns = Path(cfg.list_data or ""), Counter[str](), set[str]()
    for sample, split in rows():
        counts[split] += 1
        columns.update(name for name, cell in _cells(sample).items() if cell is not None)
    columns.update(["end"] if "start" in columns else [])
    header = [name for name in _COLUMNS if name in columns or (name == "label" and not columns & {"text", "mask"})]

    def lines() -> Iterator[list[object]]:
        for sample, split in rows():
            cells = _cells(sample)
            yield [sample.file, split, *(cells[name] for name in header)]

    if is_main():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_csv(path, ["file", "split", *header], lines())
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}. Give --list_data another file.") from None
    say(f"wrote {counts.total()} rows to {path}: " + ", ".join(f"{count} {name}" for name, count in counts.items()))
    return dict(counts)


def check_listing(cfg: RunConfig) -> None:
    """Only an earlier listing may be replaced, and not while it serves as a manifest."""
    path = Path(cfg.list_data or "")
    if not path.exists() or (path.is_file() and not path.stat().st_size):
        return
    is_source = any(source and os.path.exists(source) and path.samefile(source) for source in (cfg.data, cfg.val_data))
    if path.is_file() and not is_source and path.name.lower() not in METADATA_FILES:
        with path.open("rb") as file:
            if file.read(11) == b"file,split,":
                return
    raise UsageError(f"--list_data would overwrite {path}, which is not an earlier listing. Give another file.")


def _cells(sample: Sample) -> dict[str, object]:
    start, end = sample.span or (None, None)
    if end == math.inf:
        end = round((start or 0) + sample.seconds, 3) if sample.seconds else None
    mask = sample.mask.file if sample.mask else None
    values = sample.label, sample.rating, sample.text, sample.language, start, end, sample.channel, sample.group, mask
    return dict(zip(_COLUMNS, values, strict=True))
