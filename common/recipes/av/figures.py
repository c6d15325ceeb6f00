"""The report's figure for video clusters."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import Unreadable
from ...media._thumbnails import caption_of
from ...report._html import as_image, picture, table, tag
from ...report.markup import Figure

_PER_CLUSTER, _MOST_FRAMES = 8, 1500


def contact_sheets(
    clips: Any,
    index: Tensor,
    cluster: Tensor,
    confidence: Tensor,
    count: int,
    places: Tensor | None = None,
    report: Path | None = None,
) -> Figure:
    """`clips` is a `ClipSet`; the tensors have a row for each of its readable videos.

    The highest `confidence` comes first. A still is from its video's `place`, or else its middle.
    It links to the file, as seen from the folder `report`.
    """
    place = dict(zip(index.tolist(), [] if places is None else places.tolist(), strict=False))
    rows, most = [], max(1, min(_PER_CLUSTER, _MOST_FRAMES // count))
    for number in range(count):
        members = index[cluster == number][confidence[cluster == number].argsort(descending=True, stable=True)]
        cells = []
        for i in members[torch.linspace(0, len(members) - 1, min(most, len(members))).long()].tolist():
            with suppress(Unreadable):
                video, sample = replace(clips, place=place.get(i, 0.5))[i]["video"], clips.samples[i]
                still = picture(as_image(video[:, video.shape[1] // 2]), caption_of(sample), sample.name)
                cells.append(_linked(still, sample.file, report) if report and os.path.isfile(sample.file) else still)
        rows.append([f"Cluster {number}: {len(members)} videos", *cells])
    caption = "Stills of each cluster's videos, from its most typical member to its least. Each links to its file."
    return Figure("Clusters", caption, table([], rows, "pictures"))


def typicality(embeddings: Tensor, cluster: Tensor) -> Tensor:
    """How close each video is to the mean of its cluster. Confidences are nearly all 1, and cannot tell."""
    x = F.normalize(embeddings - embeddings.mean(dim=0))
    centres = x.new_zeros(int(cluster.max()) + 1, x.shape[1]).index_add_(0, cluster, x)
    return (x * F.normalize(centres)[cluster]).sum(dim=1)


def _linked(still: str, file: str, report: Path) -> str:
    try:
        address = "./" + quote(os.fsencode(os.path.relpath(file, report).replace(os.sep, "/")))
    except ValueError:  # on another of Windows' drives
        address = Path(file).absolute().as_uri()
    return tag("a", still, href=address)
