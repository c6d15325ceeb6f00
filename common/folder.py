"""A run's folder: whose it is, who is using it, and whether this launch continues what it holds."""

import json
import math
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from . import __version__, checkpoint
from .errors import RunError, UsageError
from .files import write_json

_OUR_NAMES = (
    "config.yaml",
    "metrics.jsonl",
    "results.json",
    "checkpoints",
    "model",
    "predictions.csv",
    "embeddings.npy",
    "skipped.csv",
)
_SCRATCH = ".plainloop.scratch"
_LIBRARIES = (
    "torch",
    "torchvision",
    "accelerate",
    "transformers",
    "timm",
    "datasets",
    "safetensors",
    "pillow",
    "numpy",
)
# Long enough for the ranks of a killed launcher to save and leave.
_LOCK_WAIT_S = 10


class _Folder:
    """Used by rank 0 only."""

    def __init__(self, path: Path, names: Sequence[str] = ()) -> None:
        self.path, self._names = path, (*_OUR_NAMES, *names)
        self._lock = FileLock(path / ".plainloop.lock", timeout=_LOCK_WAIT_S)

    def refuse_if_foreign(self) -> None:
        taken = [name for name in self._names if (self.path / name).exists()]
        if taken and not self.results() and not any(self.path.glob("checkpoints/step-*/manifest.json")):
            raise UsageError(
                f"{self.path} holds {', '.join(taken)} from something other than a plainloop run, "
                "which a run would overwrite. Choose another --output_dir."
            )

    def claim(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        except Timeout:
            raise UsageError(
                f"another run is using {self.path}. Wait for it, stop it, or choose another --output_dir."
            ) from None
        except OSError as error:
            raise UsageError(f"cannot write to {self.path}: {error.strerror}. Choose another --output_dir.") from None

    def release(self) -> None:
        if self._lock.is_locked:
            shutil.rmtree(self.path / _SCRATCH, ignore_errors=True)
        self._lock.release()

    def results(self) -> dict[str, Any]:
        """results.json, or nothing if it is missing, damaged or not ours."""
        try:
            results = json.loads((self.path / "results.json").read_bytes())
            return results if "plainloop" in results["versions"] else {}
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def write_results(self, results: Mapping[str, Any]) -> None:
        versions = {"plainloop": __version__}
        for name in _LIBRARIES:
            with suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        write_json(self.path / "results.json", {**results, "versions": versions})

    def resume_point(self) -> tuple[Path, dict[str, Any]] | None:
        latest = checkpoint._latest(self.path / "checkpoints")
        reached = self.results().get("step", 0)
        if latest is None and reached > 0:
            raise RunError(
                f"the run in {self.path} reached step {reached}, but its checkpoints are gone. Restore them, "
                f"or use a new --output_dir (with --init_from {self.path / 'model'} if it was exported)."
            )
        return latest


def _changed_facts(subject: str, before: Mapping[str, Any] | None, now: Mapping[str, Any]) -> list[str]:
    if before is None:
        return [f"{subject} is new"]
    changed = [name for name in now if name in before and not _same(before[name], now[name])]
    # Counts say the most, so they come alone. Digests and measurements can only say what differs.
    counts = [f"{subject} had {before[name]} {name}, now {now[name]}" for name in changed if isinstance(now[name], int)]
    return counts or [f"{subject} has different {name}" for name in changed[:1]]


def _same(before: Any, now: Any) -> bool:
    if isinstance(now, list) and isinstance(before, list):
        return len(before) == len(now) and all(map(_same, before, now))
    if isinstance(now, float):  # measured, perhaps on other hardware
        return math.isclose(before, now, rel_tol=1e-2, abs_tol=1e-2)
    return bool(before == now)
