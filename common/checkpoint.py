"""What a script may want from checkpoints. `Run` writes and restores them."""

from pathlib import Path

from torch import Tensor

from ._checkpoints import FORMAT_VERSION, MANIFEST, Damaged, find_latest, verify, write_tensors
from .errors import UsageError

__all__ = ["FORMAT_VERSION", "read_weights", "write_tensors"]


def read_weights(path: Path, name: str = "model") -> dict[str, Tensor] | None:
    """One entry of a checkpoint, or of a run's latest. None if `path` is neither of those."""
    try:
        found = verify(path) if (path / MANIFEST).is_file() else find_latest(path / "checkpoints")
    except Damaged as problem:
        raise UsageError(f"checkpoint {path} is damaged ({problem}). Choose another.") from None
    return found.read(name).tensors if found else None
