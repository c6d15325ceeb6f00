"""A run's checkpoints: restoring, writing, pruning and averaging them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from .. import _checkpoints
from .._checkpoints import Checkpoint, Entry
from .._host import return_freed_memory
from ..checkpoint import read_weights
from ..config import to_dict
from ..logs import say
from ..ranks import on_each, on_main
from . import _writer
from ._folder import Folder
from ._position import Position
from ._snapshot import load_entry, own_share

Ranking = Mapping[int, float]  # by step; higher is better


class Saver:
    def __init__(self, run: Position, folder: Folder) -> None:
        self._run, self._folder = run, folder
        self._path = folder.path / "checkpoints"
        self._announced = False
        self.state: dict[str, Any] = {}

    def track(self, state: Mapping[str, Any]) -> None:
        everything = {**state, "scaler": self._run.accelerator.scaler}
        self.state = {name: thing for name, thing in everything.items() if thing is not None}

    def restore(self, checkpoint: Checkpoint) -> None:
        for name in self.state:
            if name != "scaler" or name in checkpoint.manifest["entries"]:  # precision may change between launches
                load_entry(self.state, name, checkpoint.read(name))
        self._folder.saved_step = checkpoint.manifest["step"]

    def save(self, records: Mapping[str, Any]) -> None:
        """`records` are what the run's other parts need to go on."""
        run = self._run
        return_freed_memory()
        entries = own_share(self.state)
        on_each(lambda: self._refuse_nan(entries))
        self._folder.confirm_lock()
        identity = {
            "total_steps": run.total_steps,
            "processes": run.accelerator.num_processes,
            "settings": to_dict(run.cfg),
            "facts": self._folder.facts,
        }
        _writer.write(self._path, run.step, entries, {**identity, **records})
        self._folder.saved_step = run.step

    def _refuse_nan(self, entries: Mapping[str, Entry]) -> None:
        for key, entry in entries.items():
            for name, tensor in entry.tensors.items():
                if tensor.isnan().any():
                    raise self._folder.diverged(f"{key}.{name} is non-finite at step {self._run.step}")

    def prune(self, ranking: Ranking) -> None:
        keep = max(self._run.cfg.keep, self._run.cfg.average_best or 0)
        on_main(lambda: prune(self._path, keep, ranking))

    def best_weights(self, name: str, ranking: Ranking) -> dict[str, Tensor]:
        """One rank may call this alone."""
        return_freed_memory()
        if count := self._run.cfg.average_best:
            steps, tensors = average(self._path, name, count, ranking)
            self._announce(steps, count)
            if tensors:
                return tensors
        return read_weights(self._folder.path, name) or {}

    def _announce(self, steps: list[int], wanted: int) -> None:
        chosen = f"the mean of steps {', '.join(map(str, sorted(steps)))}" if steps else "the last step"
        shortfall = f": only {len(steps)} scored checkpoints are kept" if len(steps) < wanted else ""
        if not self._announced:
            say(f"exporting {chosen}{shortfall}")
        self._announced = True

    def load_weights(self, name: str, tensors: dict[str, Tensor]) -> None:
        load_entry(self.state, name, Entry(tensors, {}))


def prune(folder: Path, keep: int, ranking: Ranking) -> None:
    """Keep the latest and the `keep` best others."""
    found = _checkpoints.list_steps(folder)
    for step in _best_first(list(found)[1:], ranking)[keep:]:
        _writer.remove(found[step])


def average(folder: Path, name: str, count: int, ranking: Ranking) -> tuple[list[int], dict[str, Tensor]]:
    """The `count` best sound checkpoints, and the mean of their entry `name`. What is no float comes from the best."""
    found = _checkpoints.list_steps(folder)
    used: list[int] = []
    sums: dict[str, Tensor] = {}
    for step in _best_first(found.keys() & ranking.keys(), ranking):
        if len(used) == count:
            break
        try:
            tensors = _checkpoints.verify(found[step]).read(name).tensors
        except _checkpoints.Damaged as problem:
            say(f"warning: checkpoint {found[step]} is damaged ({problem}); leaving it out of the average")
            continue
        for key, x in tensors.items():
            if not used:
                sums[key] = x.double() if x.is_floating_point() else x  # so that the mean of equal values is exact
            elif x.is_floating_point():
                sums[key] = sums[key] + x
        used.append(step)
        kinds = {key: x.dtype for key, x in tensors.items()}
    return used, {key: (x / len(used)).to(kinds[key]) if x.is_floating_point() else x for key, x in sums.items()}


def _best_first(steps: Iterable[int], ranking: Ranking) -> list[int]:
    """Unscored ones rank last; ties go to the newer."""
    return sorted(steps, key=lambda step: (step in ranking, ranking.get(step, 0), step), reverse=True)
