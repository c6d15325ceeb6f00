"""Restoring a run's state, and saving it in the background."""

import os
import threading
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from torch import Tensor

from common import checkpoint
from common.checkpoint import Checkpoint, Entry, Ranking
from common.config import to_dict
from common.errors import Diverged
from common.hardware import return_freed_memory
from common.logs import is_main, say
from common.ranks import BACKGROUND, host_group, largest, on_each, on_main, several
from common.run.folder import Folder

if TYPE_CHECKING:
    from common.run.run import Run

_EVIDENCE = "run.evidence"  # an entry beside those of the script's state


class Saver:
    """A save holds up training only for a copy of the state. The rest happens in the background, one save at a time."""

    def __init__(self, run: "Run", folder: Folder) -> None:
        self._run, self._folder = run, folder
        self._path = folder.path / "checkpoints"
        self._announced = False
        self._saving: Background | None = None
        self._unchecked = False  # unlike `_saving`, it is the same on all ranks
        self.state: dict[str, Any] = {}

    def track(self, state: Mapping[str, Any]) -> None:
        everything = {**state, "scaler": self._run.accelerator.scaler}
        self.state = {name: thing for name, thing in everything.items() if thing is not None}

    def restore(self, saved: Checkpoint) -> None:
        for name, thing in self.state.items():
            if name == "scaler" and name not in saved.manifest["entries"]:  # precision may change between launches
                continue
            checkpoint.load_entry(self.state, name, self._folder.read_entry(saved, name, thing))
        self._folder.saved_step = saved.manifest["step"]

    def evidence_in(self, saved: Checkpoint) -> dict[str, Tensor]:
        """Copies, since the checkpoint will be pruned. Those of earlier releases have none."""
        tensors = saved.read(_EVIDENCE).tensors if _EVIDENCE in saved.manifest["entries"] else {}
        return {name: tensor.clone() for name, tensor in tensors.items()}

    def save(
        self,
        records: Mapping[str, Any],
        evidence: Mapping[str, Tensor],
        best: Mapping[str, Entry],
        ranking: Ranking,
        afterwards: Callable[[], None],
    ) -> None:
        """Call `wait` first. `records`, `evidence` and `best` are what the run's other parts need to go on."""
        run, step = self._run, self._run.step
        return_freed_memory()
        entries = checkpoint.own_share(self.state)
        manifest = {"total_steps": run.total_steps, "processes": run.accelerator.num_processes}
        manifest = deepcopy(manifest | {"settings": to_dict(run.cfg), **self._folder.changes.records(), **records})
        beside = dict(best)
        if evidence and is_main():
            beside[_EVIDENCE] = Entry(dict(evidence), {})
        keep = max(run.cfg.keep, run.cfg.average_best or 0)

        def write() -> None:
            on_each(lambda: self._refuse_nan(step, entries))
            self._folder.confirm_lock()
            checkpoint.write(self._path, step, entries | beside, manifest)
            entries.clear()
            beside.clear()
            self._folder.saved_step = step
            afterwards()
            on_main(lambda: checkpoint.prune(self._path, keep, ranking))

        self._saving = Background(write)
        self._unchecked = True

    def wait(self) -> None:
        """Until the last save is complete, or raise why it is not. One rank may call this alone."""
        if failure := self._join():
            raise failure

    def _join(self) -> Exception | None:
        saving, self._saving = self._saving, None
        if saving is None:
            return None
        saving.join()
        return saving.failure

    def check(self) -> None:
        """Between updates, on all ranks: end the run together if a save has failed."""
        if not self._unchecked:
            return
        (any_busy,) = largest(self._saving is not None and self._saving.is_alive())
        if not any_busy:
            self._unchecked = False
            self.wait()

    def close(self, error: BaseException | None) -> Exception | None:
        """Wait before the lock is given up. Returns a failure, unless the run ends with an `error` already."""
        failure = self._join()
        if failure and error:
            say(f"warning: {failure}")
            return None
        return failure

    def _refuse_nan(self, step: int, entries: Mapping[str, Entry]) -> None:
        for key, entry in entries.items():
            for name, tensor in entry.tensors.items():
                if tensor.isnan().any():
                    raise self._diverged(f"{key}.{name} is non-finite at step {step}", step)

    def diverged(self, what: str, since: int) -> Diverged:
        """The error for a run whose updates have been non-finite from the step `since` on."""
        self.wait()
        return self._diverged(what, since)

    def _diverged(self, what: str, since: int) -> Diverged:
        # The weights just before that step gave the non-finite loss, so their checkpoint is of no use.
        kept = [step for step in checkpoint.list_steps(self._path) if step < since - 1]
        if not kept:
            remedy = "Lower --lr, or prefer bf16 to fp16, and start in a new --output_dir"
            return Diverged(f"{what}, and no checkpoint is from before that began. {remedy}.")
        flags = f"--rewind {kept[0]} --lr {self._run.cfg.lr / 3:.2g} --accept_changes"
        steps = ", ".join(map(str, sorted(kept)))
        return Diverged(f"{what}. Checkpoints from before: {steps}. To go on at a lower rate, add: {flags}")


class Background(threading.Thread):
    """Work that goes on beside training. All ranks start it together, and their threads may talk to each other."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(target=work, name=BACKGROUND)
        self.failure: Exception | None = None
        if several():
            host_group(BACKGROUND)  # ranks must make their groups in one order, so the main thread does it
        self.start()

    def run(self) -> None:
        try:
            super().run()
        except Exception as error:
            self.failure = error


def wait_for_background() -> None:
    """Before each fork: a loader worker would keep the snapshot in memory for good, and inherit the thread's locks."""
    for thread in threading.enumerate():
        if isinstance(thread, Background) and thread is not threading.current_thread():
            thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=wait_for_background)
