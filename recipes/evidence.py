"""Which samples a score was computed from, so that the verdict can pair them and keep their groups together."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
import pyarrow.compute as pc
from torch import Tensor

from readers.index import Index, as_texts, canonical, joined, spelled
from readers.samples import Sample


class Identities(TypedDict, total=False):
    names: list[str]
    groups: list[str]


def identify(samples: Sequence[Sample], positions: Tensor | Sequence[int]) -> Identities:
    """The `names` and `groups` of those samples, for `Run.note_evidence`.

    A sample whose file or truth has changed gets another name. Checkpoints depend on how names are made.
    """
    index = Index.of(samples).take(np.asarray(positions, dtype=np.int64))
    titles = joined(index.titles(), spelled(index.column("channel")))
    content = pc.coalesce(index.column("text"), spelled(index.column("size")))  # a recording's size may be unknown
    truth = joined(index.column("label"), spelled(index.column("rating")), spelled(index.column("mask_size")))
    names, groups = joined(titles, content, truth), pc.coalesce(index.column("group"), titles)
    return {"names": as_texts(canonical(names)), "groups": as_texts(canonical(groups))}
