"""Decoding jobs into batches."""

import random
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, default_collate

from ..errors import Unreadable
from .batches import Batch, Samples

# What one load decodes: an (index, seed) pair per sample. Index -1 asks for any sample, as padding.
Job = list[tuple[int, int]]
# A job's batch, which is None if nothing could be read; and the files that failed, with their reasons.
Loaded = tuple[Batch | None, dict[str, str]]
_SUBSTITUTE_TRIES = 200


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


class Decoder(Dataset[Loaded]):
    """With `substitute`, another sample takes an unreadable one's place. Without, it is left out."""

    def __init__(self, samples: Samples, substitute: bool) -> None:
        self.samples, self.substitute = samples, substitute

    def __getitem__(self, job: Job) -> Loaded:
        items: list[dict[str, Any]] = []
        skipped: dict[str, str] = {}
        for index, seed in job:
            item = self._read(index, seed, skipped) if index >= 0 else None
            if item is None and self.substitute:
                item = self._substitute(seed, skipped)
            if item is not None:
                items.append(item)
        if not items and not self.substitute and (stand_in := self._substitute(job[0][1], skipped)):
            items.append(stand_in | {"index": -1})
        complete = len(items) == len(job) if self.substitute else bool(items)
        return (getattr(self.samples, "collate", default_collate)(items) if complete else None), skipped

    def _read(self, index: int, seed: int, skipped: dict[str, str]) -> dict[str, Any] | None:
        seed_host(seed)
        try:
            return self.samples[index] | {"index": index}
        except Unreadable as error:
            skipped[error.file] = error.reason
            return None

    def _substitute(self, seed: int, skipped: dict[str, str]) -> dict[str, Any] | None:
        count = len(self.samples)
        for index in random.Random(seed).sample(range(count), min(count, _SUBSTITUTE_TRIES)):
            if item := self._read(index, seed, skipped):
                return item
        return None
