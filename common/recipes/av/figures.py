"""The report's figure for video clusters."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ...errors import Unreadable
from ...media._thumbnails import caption_of
from ...report._html import as_image, picture, table
from ...report.markup import Figure

_PER_CLUSTER, _MOST_FRAMES = 8, 1500


def contact_sheets(clips: Any, index: Tensor, cluster: Tensor, confidence: Tensor, count: int) -> Figure:
    """`clips` is a `ClipSet`; the tensors have a row for each of its readable videos."""
    rows, most = [], max(1, min(_PER_CLUSTER, _MOST_FRAMES // count))
    for number in range(count):
        members = index[cluster == number][confidence[cluster == number].argsort(descending=True, stable=True)]
        cells = []
        for i in members[torch.linspace(0, len(members) - 1, min(most, len(members))).long()].tolist():
            with suppress(Unreadable):
                video, sample = clips[i]["video"], clips.samples[i]
                cells.append(picture(as_image(video[:, video.shape[1] // 2]), caption_of(sample), sample.name))
        rows.append([f"Cluster {number}: {len(members)} videos", *cells])
    caption = "The middle frames of each cluster's training videos, from its most certain member to its least."
    return Figure("Clusters", caption, table([], rows, "pictures"))
