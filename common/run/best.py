"""Which weights a run exports: those of its best step, step 0 among them, or of its last, or a mean of several.

The state of the best step so far, without the optimizers', is held in host memory and is part of every checkpoint.
So it needs no checkpoint of its own, and neither pruning nor a longer run can lose it.
"""

import shutil
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from common import checkpoint
from common.checkpoint import Checkpoint, Damaged, Entry, Ranking
from common.logs import say
from common.ranks import largest, on_main
from common.run.folder import Folder
from common.run.report import name_steps

if TYPE_CHECKING:
    from common.run.run import Run

_PREFIX = "best."  # of its entries in a checkpoint


class Best:
    """A `ranking` has the steps that may be exported. With `--export last`, no state is held."""

    def __init__(self, run: "Run", folder: Folder) -> None:
        self._run, self._folder = run, folder
        self._checkpoints = folder.path / "checkpoints"
        self._active = run.cfg.export == "best"
        self._share: dict[str, Entry] = {}  # this rank's part of the state
        self._shared: Checkpoint | None = None  # all ranks' parts, once training is over
        self._state: dict[str, Any] = {}
        self.step: int | None = None
        self.score = 0.0  # higher is better
        self._comparable_from = 0  # which tells one version of the validation data from another
        self.stale = False  # whether `score` is of an earlier version
        self.exported: list[int] = []  # the steps whose weights `weights` has given

    def track(self, state: Mapping[str, Any]) -> None:
        self._state = {name: x for name, x in state.items() if x is not None and not isinstance(x, Optimizer)}

    def consider(self, ranking: Ranking) -> None:
        """After an evaluation, on all ranks. Of equal scores, the later one wins."""
        step = self._run.step
        if not self._active or not on_main(lambda: step in ranking and self._is_beaten_by(step, ranking[step])):
            return
        share = checkpoint.own_share(self._state)
        (poisoned,) = largest(any(x.isnan().any() for entry in share.values() for x in entry.tensors.values()))
        if not poisoned:
            self._share, self.step, self.score = share, step, on_main(lambda: ranking[step])

    def _is_beaten_by(self, step: int, score: float) -> bool:
        return self.step is None or (score, step) > (self.score, self.step)

    # In checkpoints

    def records(self) -> dict[str, Any]:
        if self.step is None:
            return {}
        return {"best": {"step": self.step, "score": self.score, "comparable_from": self._comparable_from}}

    def entries(self) -> dict[str, Entry]:
        """A last step that is the best needs none. Earlier, the script may have changed its state since the score."""
        if self.step == self._run.step == self._run.total_steps:
            return {}
        return {_PREFIX + name: entry for name, entry in self._share.items()}

    def restore(self, saved: Checkpoint, ranking: Ranking, comparable_from: int) -> None:
        """If the validation data has changed, the state is put back to the best step, for the script to score anew."""
        self._comparable_from = comparable_from
        if not self._active:
            return
        record = saved.manifest.get("best")
        prefix = _PREFIX if any(name.startswith(_PREFIX) for name in saved.manifest["entries"]) else ""
        self.stale = bool(record and record["comparable_from"] != comparable_from)
        if record:
            self.step, self.score = record["step"], record["score"]
        self.step, self.score = on_main(lambda: self._read(saved, prefix, {} if self.stale else ranking))
        if self.stale:
            for name, thing in self._state.items():
                checkpoint.load_entry(self._state, name, self._folder.read_entry(saved, prefix + name, thing))

    def _read(self, source: Checkpoint, prefix: str, ranking: Ranking) -> tuple[int | None, float]:
        """Rank 0 holds all of it. A checkpoint may be better than its record, if it was scored after it was saved."""
        for step, path in checkpoint.list_steps(self._checkpoints).items():
            if step in ranking and step != self.step and self._is_beaten_by(step, ranking[step]):
                with suppress(Damaged):
                    source, prefix = checkpoint.verify(path), ""
                    self.step, self.score = step, ranking[step]
        if self.step is not None:
            for name, thing in self._state.items():
                tensors, values = self._folder.read_entry(source, prefix + name, thing)
                self._share[name] = Entry({key: x.clone() for key, x in tensors.items()}, values)  # it may be pruned
        return self.step, self.score

    def rescored(self, score: float | None) -> None:
        """Without a score on the new validation data, it can no longer compete."""
        self.stale = False
        if (score := on_main(lambda: score)) is None:
            self._share, self.step = {}, None
        else:
            self.score = score

    # Once training is over

    def settle(self, comparable: bool, saved: bool) -> None:
        """On all ranks. Unless the last step is `comparable` with the others, it is the one to export.

        `saved` says whether the last checkpoint is of the last step.
        """
        if self._shared or self.step is None or not comparable or (saved and self.step == self._run.step):
            return
        folder = self._run.scratch / "best"
        on_main(lambda: shutil.rmtree(folder, ignore_errors=True))  # that of a launch that was killed
        checkpoint.write(folder, self.step, self._share, {})
        self._shared = checkpoint.verify(folder / f"step-{self.step}", files=False)
        self._share = {}

    def weights(self, name: str, ranking: Ranking) -> dict[str, Tensor]:
        """One rank may call this alone."""
        cfg = self._run.cfg
        if cfg.average_best and (cfg.average_best > 1 or not self._active):
            floor = ranking.get(0) if self._active else None  # what is worse than the start has no part in a mean
            fit = {step: score for step, score in ranking.items() if step and (floor is None or score >= floor)}
            steps, tensors = checkpoint.average(self._checkpoints, name, cfg.average_best, fit)
            if len(steps) >= (2 if self._active else 1):
                self._announce(sorted(steps))
                return tensors
        if self._shared:
            self._announce([self._shared.manifest["step"]])
            return self._shared.read(name).tensors
        self._announce([self._run.step])
        return checkpoint.read_weights(self._folder.path, name) or {}

    def load(self, name: str, ranking: Ranking) -> None:
        """On all ranks. A mean is only of the entry `name`."""
        if self._shared:
            for key in self._state:
                checkpoint.load_entry(self._state, key, self._shared.read(key))
        if self._run.cfg.average_best:
            checkpoint.load_entry(self._state, name, Entry(self.weights(name, ranking), {}))
        elif self._shared:
            self._announce([self._shared.manifest["step"]])

    def _announce(self, steps: list[int]) -> None:
        too_few = len(steps) < (self._run.cfg.average_best or 1)
        if not self.exported and (too_few or steps != [self._run.step]):
            say(
                f"exporting {name_steps(steps)}{': no more of the kept checkpoints can be averaged' if too_few else ''}"
            )
        self.exported = steps
