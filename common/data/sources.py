"""From what the user names with --data to a list of samples."""

from collections.abc import Collection, Sequence

from ..config import RunConfig
from ._labels import settled_labels
from ._reading import Reading
from ._sources import index_source
from .samples import Sample


def read_source(
    source: str,
    extensions: Collection[str],
    *,
    file_column: str | None = None,
    label_column: str | None = None,
    rating_column: str | None = None,
    text_columns: Sequence[str] = (),
    cfg: RunConfig | None = None,
) -> list[Sample]:
    """List a folder, archive, manifest, shard, pattern, single file, address or Hub data set. No sample is decoded.

    For --predict, give `cfg` instead of columns: its flags then say how to find the files, and no label is read.
    """
    reading = Reading(extensions, file_column, label_column, rating_column, text_columns)
    if cfg:
        reading = Reading.for_predicting(cfg, extensions)
    index = index_source(source, reading)
    return list(settled_labels([index], source, from_cells="label" in reading.roles)[0])
