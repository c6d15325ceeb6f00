"""A run's folder: whose it is, who is using it, and whether this launch continues what it holds."""

import dataclasses
import errno
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

from common import __version__, exports
from common.checkpoint import Checkpoint, Entry, find_latest, list_steps, open_chosen, tidy
from common.config import RunConfig, differences, marked, to_dict
from common.data import Indexes, open_indexes
from common.errors import Misread, RunError, UsageError, for_shell
from common.files import LAUNCH, sync, write_json, write_text
from common.logs import say
from common.owned import PREDICTION_FILES, RUN_FILES, read_results
from common.ranks import gather_objects, main_only, on_main
from common.run.changes import Changes, read_differently
from common.run.predictions import Predictions

_REWIND_MARK = ".plainloop.rewind.json"  # the latest rewind: the change that it made, and the settings that it had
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


class Folder:
    """Every rank calls its methods, and rank 0 does the work. `names` are the script's own files."""

    def __init__(self, cfg: RunConfig, names: Sequence[str]) -> None:
        self._cfg, self.names = cfg, list(names)
        self._output_dir = Path(cfg.output_dir)
        self.path = self._writing_place()
        self.export = self.path / "model"  # while a new one is being made, that
        self.predictions = Path(cfg.predict_to) if cfg.predict_to else self.path
        self.predicting = Predictions(self.predictions, self.path, cfg.predict) if cfg.predict else None
        self._lock = Lock(self.path)
        self.training = cfg.action == "train"  # otherwise this launch only uses the export
        self.resume_point: Checkpoint | None = None
        self.saved_step: int | None = None  # of the checkpoint that this launch has last loaded or written
        self.changes = Changes(cfg, {})
        self._rewinding = False
        self.locked_out = False  # then --eval_only goes on, and writes nothing here
        self._indexes: Indexes | None = None
        self.results: dict[str, Any] = {}

    def _writing_place(self) -> Path:
        return self._output_dir

    def open(self) -> None:
        """Lock it, and find what this launch starts from: a checkpoint, an export, or nothing."""
        if self._cfg.list_data:
            raise UsageError("this script does not offer --list_data. Use one of the recipes on the same data.")
        self._refuse_if_foreign()
        try:
            on_main(self._lock.acquire)
        except UsageError:
            converts = any(getattr(self._cfg, form) for form in marked(type(self._cfg), "converts"))
            if self._cfg.action != "score" or converts:
                raise
            self.locked_out = True
        try:
            os.environ[LAUNCH] = on_main(lambda: secrets.token_hex(8))
            if not self.locked_out:
                open_indexes[self._cfg.output_dir] = self._indexes = Indexes(self._output_dir, self.path)
            if not all(gather_objects(self.path.is_dir())):
                raise UsageError(f"not every machine sees {self.path}. Put --output_dir on a shared file system.")
            self.results = on_main(lambda: read_results(self.path))
            if not self.locked_out:
                on_main(self._clear_up)
            if self.training:
                self._find_start()
            else:
                self._require_export()
            if self.predicting:
                on_main(self.predicting.open)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._lock.held:
            with suppress(OSError):  # the next launch tries again
                self._clear_up()
            if self.predicting:
                self.predicting.close()
            if self._indexes:
                self._indexes.forget_new()
        self._lock.release()
        open_indexes.pop(self._cfg.output_dir, None)
        os.environ.pop(LAUNCH, None)

    def _clear_up(self) -> None:
        """What this launch, or one that was killed, has left half done."""
        shutil.rmtree(self.path / _SCRATCH, ignore_errors=True)
        exports.finish_replacing(self.path / "model")

    def make_scratch(self) -> Path:
        (self.path / _SCRATCH).mkdir(exist_ok=True)
        return self.path / _SCRATCH

    @main_only
    def _refuse_if_foreign(self) -> None:
        folder = self._output_dir
        taken = [name for name in (*RUN_FILES, *PREDICTION_FILES, *self.names) if (folder / name).exists()]
        if taken and not read_results(folder) and not any(folder.glob("checkpoints/step-*/manifest.json")):
            raise UsageError(
                f"{folder} holds {', '.join(taken)} from something other than a plainloop run, "
                "which a run would overwrite. Choose another --output_dir."
            )

    def confirm_lock(self) -> None:
        if self.locked_out:
            raise RunError(f"{self.path} is read-only, or another run is using it.")
        on_main(self._lock.confirm)

    def _require_export(self) -> None:
        exports.check_version(self.export)
        if not (self.export / exports.WEIGHTS).is_file():
            raise UsageError(f"{self.path} has no export yet. Run the training command again to finish the run.")
        if self.results.get("imported") and self._cfg.eval_only and not (self._cfg.data or self._cfg.val_data):
            raise UsageError(f"{self.path} holds an imported model, which has no data to be scored on. Add --data.")
        if self.results and not self.results.get("finished"):
            say(f"note: {self.path} has trained on since this export, and has not finished")

    @property
    def skipped(self) -> Path:
        """Where this launch lists the files that it cannot use."""
        if self.predicting and not self.predicting.in_the_run:
            return self.predicting.partial / "skipped.csv"
        return self.path / "skipped.csv"

    # Resuming

    def _find_start(self) -> None:
        if self.results.get("imported"):
            raise UsageError(
                f"{self._output_dir} holds an imported model, which training would overwrite. "
                f"Choose another --output_dir, and add --config {for_shell(self._output_dir / 'config.yaml')} "
                f"--init_from {for_shell(self._output_dir)}"
            )
        target = _rewind_target(self._cfg)
        self._rewinding = target is not None
        self.resume_point = target or self._latest_checkpoint()
        if self.resume_point:
            self.changes = Changes(self._cfg, self.resume_point.manifest)
            self.changes.check_settings()
        elif self._cfg.init_from:
            exports.check_start(self._cfg.init_from)

    @main_only
    def _latest_checkpoint(self) -> Checkpoint | None:
        folder = self._output_dir
        latest = find_latest(folder / "checkpoints")
        reached = read_results(folder).get("step", 0)
        if latest is None and reached > 0:
            raise RunError(
                f"the run in {folder} reached step {reached}, but its checkpoints are gone. Restore them, "
                f"or use a new --output_dir (with --init_from {for_shell(folder / 'model')} if it was exported)."
            )
        return latest

    def read_entry(self, saved: Checkpoint, name: str, thing: Any) -> Entry:
        """For loading into `thing`, whose rows may have to follow the samples that this launch has."""
        entry, changed = saved.read(name), self.changes.samples
        if changed and hasattr(thing, "carry_over"):
            return entry._replace(tensors=thing.carry_over(entry.tensors, torch.from_numpy(changed.earlier)))
        return entry

    def explained(self, error: BaseException | None) -> UsageError | None:
        """For a run whose data was accepted when it began, and is refused now."""
        if isinstance(error, Misread) and any(map(read_differently, self.changes.saved_facts.values())):
            return UsageError(f"{error} The reading was corrected since the run in {self._cfg.output_dir} began.")
        return None

    def has_finished(self, step: int, total_steps: int) -> bool:
        """Whether neither an update nor the export is left to do."""
        exported = on_main((self.path / "model" / exports.WEIGHTS).exists)
        if not exported or self.results.get("export_settings", {}) != export_settings(self._cfg):
            return False
        return bool(self.results.get("finished")) and self.results["step"] == step == total_steps

    # Writing

    def go_ahead(self, step: int) -> None:
        """Once nothing can refuse the launch any more, and before the metrics lose their later rows."""
        if self._rewinding:
            _rewind(self._cfg, self.path, step)
        elif not self.resume_point:
            on_main(lambda: (self.path / _REWIND_MARK).unlink(missing_ok=True))
        self.changes.announce(on_main(lambda: _last_rewind(self.path).get("change")))

    def prepare(self, step: int) -> None:
        """To go on from `step`."""
        if indexes := self._indexes:
            used = set[str]().union(*gather_objects(indexes.used))
            on_main(lambda: indexes.keep_only(used))
        self.changes.write_ledger(self.path)
        settings = yaml.safe_dump(to_dict(self._cfg), sort_keys=False)
        on_main(lambda: write_text(self.path / "config.yaml", settings))
        on_main(lambda: tidy(self.path / "checkpoints", step))

    def write_results(self, results: Mapping[str, Any]) -> None:
        self.confirm_lock()
        self.results = on_main(lambda: write_results(self.path, results))
        if self.results["finished"]:  # a stop during a conversion must leave these results as they are
            self.training = False

    def begin_export(self) -> None:
        self.confirm_lock()
        self.export = on_main(lambda: exports.begin_export(self.path / "model"))

    def replace_export(self) -> None:
        """With the one that was begun, if any was."""
        if self.export != self.path / "model":
            self.confirm_lock()
            on_main(self._replace_export)
            self.export = self.path / "model"

    def _replace_export(self) -> None:
        for field in dataclasses.fields(self._cfg):
            name, flag = field.metadata.get("converts"), field.name
            if name and (path := self.path / "model" / name).is_file() and not getattr(self._cfg, flag):
                fate = "is removed, as it held" if exports.is_our_conversion(path) else "still holds"
                say(f"note: {path} {fate} earlier weights. Add --{flag}")
        exports.replace_export(self.path / "model")


def export_settings(cfg: RunConfig) -> dict[str, Any]:
    """Those that affect only what is written at the end."""
    names = marked(type(cfg), "export")
    return {name: value for name, value in to_dict(cfg).items() if name in names and value is not None}


def write_results(folder: Path, results: Mapping[str, Any]) -> dict[str, Any]:
    write_json(folder / "results.json", {**results, "versions": _versions()})
    return read_results(folder)


@cache
def _versions() -> dict[str, str]:
    versions = {"plainloop": __version__}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


# --rewind: going back to a kept checkpoint, once.


@main_only
def _rewind_target(cfg: RunConfig) -> Checkpoint | None:
    """None if there is nothing to rewind. A scheduler repeats a command, and that must not undo the progress since."""
    if cfg.rewind is None:
        return None
    run = Path(cfg.output_dir)
    last = _last_rewind(run)
    if last and last["change"]["step"] == cfg.rewind and not differences(cfg, last["settings"]):
        say(f"note: the run was already rewound to step {cfg.rewind}. To do that again, delete {run / _REWIND_MARK}")
        return None
    kept = list_steps(run / "checkpoints")
    if cfg.rewind not in kept:
        choice = f"Choose one of {', '.join(map(str, sorted(kept)))}." if kept else "Drop --rewind."
        raise UsageError(f"{run} has no checkpoint of step {cfg.rewind}. {choice}")
    return open_chosen(kept[cfg.rewind], "Choose another --rewind.")


@main_only
def _rewind(cfg: RunConfig, run: Path, step: int) -> None:
    """The mark comes last, so that the same command completes a rewind that was killed."""
    folder = run / "checkpoints"
    later = {number: path for number, path in list_steps(folder).items() if number > step}
    text = "rewound"
    if later:
        attempt = 1
        while (folder / f"rewound-{attempt}").exists():
            attempt += 1
        aside = folder / f"rewound-{attempt}"
        aside.mkdir()
        if (run / "metrics.jsonl").is_file():
            shutil.copy(run / "metrics.jsonl", aside)
        if (run / "model").exists():  # it may be of a step that is abandoned
            (run / "model").rename(aside / "model")
        for path in later.values():
            path.rename(aside / path.name)
        sync(folder)
        text = f"rewound from step {max(later)}, whose checkpoints are in checkpoints/{aside.name}"
    write_json(run / _REWIND_MARK, {"change": {"step": step, "kind": "rewind", "text": text}, "settings": to_dict(cfg)})


def _last_rewind(run: Path) -> dict[str, Any]:
    return json.loads((run / _REWIND_MARK).read_bytes()) if (run / _REWIND_MARK).is_file() else {}


# Keeping two live runs out of one folder, also where the file system has no flock, as on some Lustre mounts

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
_WAIT_S = 10  # long enough for the ranks of a killed launcher to save and leave
_LEASE_S = 20  # without flock, a holder that has not touched the file for this long counts as dead


class Lock:
    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, folder / ".plainloop.lock"
        self._lock: BaseFileLock | None = None

    @property
    def held(self) -> bool:
        return self._lock is not None and self._lock.is_locked and not self._lost()

    def acquire(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if self._has_flock():
                self._lock = FileLock(self._file, timeout=_WAIT_S, thread_local=False)
            else:
                if self._file.exists():
                    say(f"note: this file system has no flock, so an earlier run's lock expires after {_LEASE_S} s")
                # Not thread-local, because the thread that saves has to confirm it.
                self._lock = SoftFileLease(
                    self._file, lease_duration=_LEASE_S, timeout=_LEASE_S + _WAIT_S, thread_local=False
                )
            self._lock.acquire()
        except Timeout:
            by_hand = f" If none is, delete {self._file}." if isinstance(self._lock, SoftFileLease) else ""
            raise UsageError(
                f"another run is using {self._folder}. Wait for it, stop it, or choose another --output_dir.{by_hand}"
            ) from None
        except OSError as error:
            raise UsageError(
                f"cannot write to {self._folder}: {error.strerror}. Choose another --output_dir."
            ) from None

    def confirm(self) -> None:
        """Before writing. A run that was suspended for longer than its lease may have been replaced."""
        if self._lost():
            raise RunError(f"this run has lost {self._file}, perhaps to another run, so it stops without saving.")

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()

    def _lost(self) -> bool:
        if not isinstance(self._lock, SoftFileLease) or not self._lock.is_locked:
            return False
        owner = self._lock.owner  # read now: the lease's own thread may not have noticed yet
        return owner is None or owner.token != self._lock.token

    def _has_flock(self) -> bool:
        """Tried on a file of its own, which leaves a lease in the real one alone."""
        with tempfile.TemporaryDirectory(prefix=".plainloop.probe", dir=self._folder) as probe:
            try:
                with FileLock(Path(probe, "lock"), fallback_to_soft=False):
                    return True
            except OSError as error:
                if error.errno not in _NO_FLOCK:
                    raise
                return False
