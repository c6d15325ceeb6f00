"""What the parts of a run may know of it, and of its data."""

from collections.abc import Mapping
from typing import Any, Protocol

from accelerate import Accelerator

from common.config import RunConfig


class Position(Protocol):
    """`Run` is one. Its parts read it, and only `Run` changes it."""

    cfg: RunConfig
    accelerator: Accelerator
    step: int
    total_steps: int
    resumed: bool
    finished: bool

    def due(self, every: int) -> bool: ...


class Data(Protocol):
    """A run's splits, such as `Splits` or speech's `Corpora`. With `entries` like theirs, changes can be accepted."""

    @property
    def files(self) -> int: ...
    def fingerprints(self) -> tuple[Mapping[str, Any], Mapping[str, Any]]: ...


def trains(cfg: RunConfig) -> bool:
    """Otherwise this launch only uses the export."""
    return cfg.action == "train"
