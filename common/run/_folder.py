"""A run's folder: whose it is, who is using it, and whether this launch continues what it holds."""

import dataclasses
import json
import os
import secrets
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import yaml

from .. import __version__, _checkpoints
from .._exports import WEIGHTS, check_version, export_folder
from .._messages import Misread
from ..config import RunConfig, to_dict
from ..data._once import LAUNCH
from ..data._saved import Indexes, open_runs
from ..errors import RunError, UsageError
from ..files import write_json, write_text
from ..logs import say
from ..ranks import gather_objects, on_main
from . import _writer
from ._changes import Changes
from ._facts import read_differently
from ._lock import Lock
from ._position import trains
from ._rewind import forget_rewind, last_rewind, rewind, rewind_target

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
_PREDICTIONS = ("predictions.csv", "embeddings.npy", "skipped.csv")
_PREDICTIONS_MARK = ".plainloop.predictions"
_SCRATCH = ".plainloop.scratch"
ONNX, ONNX_PRODUCER = "model.onnx", "plainloop"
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

    def __init__(self, cfg: RunConfig, names: Sequence[str] = ()) -> None:
        self._cfg, self._names = cfg, (*_OUR_NAMES, *names)
        self._output_dir = Path(cfg.output_dir)
        self.path = self._writing_place()
        self.predictions = Path(cfg.predict_to) if cfg.predict_to else self.path
        self._lock = Lock(self.path)
        self.training = trains(cfg)
        self.resume_point: _checkpoints.Checkpoint | None = None
        self.saved_step: int | None = None  # of the checkpoint that this launch has last loaded or written
        self.changes = Changes(cfg, {})
        self._rewinding = False
        self._indexes: Indexes | None = None
        self.results: dict[str, Any] = {}

    def _writing_place(self) -> Path:
        return self._output_dir

    def open(self) -> None:
        if self._cfg.list_data:
            raise UsageError("this script does not offer --list_data. Use one of the recipes on the same data.")
        on_main(self._refuse_if_foreign)
        on_main(self._lock.acquire)
        try:
            os.environ[LAUNCH] = on_main(lambda: secrets.token_hex(8))
            open_runs[self._cfg.output_dir] = self._indexes = Indexes(self._output_dir, self.path)
            if not all(gather_objects(self.path.is_dir())):
                raise UsageError(f"not every machine sees {self.path}. Put --output_dir on a shared file system.")
            self.results = on_main(lambda: _read_results(self.path))
            if self.training:
                self._find_start()
            else:
                self._require_export()
            if self._cfg.predict:
                on_main(self._claim_predictions)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._lock.held:
            shutil.rmtree(self.path / _SCRATCH, ignore_errors=True)
            if self._indexes:
                self._indexes.forget_new()
        self._lock.release()
        open_runs.pop(self._cfg.output_dir, None)
        os.environ.pop(LAUNCH, None)

    def make_scratch(self) -> Path:
        (self.path / _SCRATCH).mkdir(exist_ok=True)
        return self.path / _SCRATCH

    def _refuse_if_foreign(self) -> None:
        folder = self._output_dir
        taken = [name for name in self._names if (folder / name).exists()]
        if taken and not _read_results(folder) and not any(folder.glob("checkpoints/step-*/manifest.json")):
            raise UsageError(
                f"{folder} holds {', '.join(taken)} from something other than a plainloop run, "
                "which a run would overwrite. Choose another --output_dir."
            )

    def confirm_lock(self) -> None:
        on_main(self._lock.confirm)

    def _require_export(self) -> None:
        check_version(export_folder(self.path))
        if not (self.path / "model" / WEIGHTS).is_file():
            raise UsageError(f"{self.path} has no export yet. Run the training command again to finish the run.")

    def _claim_predictions(self) -> None:
        """Only what an earlier --predict wrote may be replaced."""
        folder = self.predictions
        if folder.resolve() != self.path.resolve():
            taken = [name for name in _PREDICTIONS if (folder / name).exists()]
            if taken and not (folder / _PREDICTIONS_MARK).exists():
                raise UsageError(f"{folder} holds {', '.join(taken)} of its own. Choose another --predict_to.")
            try:
                folder.mkdir(parents=True, exist_ok=True)
                (folder / _PREDICTIONS_MARK).touch()
            except OSError as error:
                raise UsageError(f"cannot write to {folder}: {error.strerror}. Choose another --predict_to.") from None
            (folder / "skipped.csv").unlink(missing_ok=True)  # it lists an earlier prediction's files
        if (folder / "predictions.csv").exists():
            say(f"note: this replaces the predictions in {folder}. To keep them, give a new --predict_to DIR")

    # Resuming

    def _find_start(self) -> None:
        if self.results.get("imported"):
            raise UsageError(
                f"{self._output_dir} holds an imported model, which training would overwrite. "
                f"Choose another --output_dir, and add --config {self._output_dir / 'config.yaml'} "
                f"--init_from {self._output_dir}."
            )
        target = on_main(lambda: rewind_target(self._cfg))
        self.resume_point, self._rewinding = target or on_main(self._latest_checkpoint), target is not None
        if self.resume_point:
            self.changes = Changes(self._cfg, self.resume_point.manifest)
            self.changes.check_settings()
        elif source := self._cfg.init_from:
            if not Path(source).is_dir():
                raise UsageError(f"--init_from {source} is not a folder. Give a run or its model folder.")
            check_version(export_folder(Path(source)))

    def _latest_checkpoint(self) -> _checkpoints.Checkpoint | None:
        folder = self._output_dir
        latest = _checkpoints.find_latest(folder / "checkpoints")
        reached = _read_results(folder).get("step", 0)
        if latest is None and reached > 0:
            raise RunError(
                f"the run in {folder} reached step {reached}, but its checkpoints are gone. Restore them, "
                f"or use a new --output_dir (with --init_from {folder / 'model'} if it was exported)."
            )
        return latest

    def explained(self, error: BaseException | None) -> UsageError | None:
        """For a run whose data was accepted when it began, and is refused now."""
        if isinstance(error, Misread) and any(map(read_differently, self.changes.saved_facts.values())):
            return UsageError(f"{error} The reading was corrected since the run in {self._cfg.output_dir} began.")
        return None

    def has_finished(self, step: int, total_steps: int) -> bool:
        """Whether neither an update nor the export is left to do."""
        results, exported = self.results, on_main((self.path / "model" / WEIGHTS).exists)
        if not exported or results.get("export_settings", {}) != export_settings(self._cfg):
            return False
        return bool(results.get("finished")) and results["step"] == step == total_steps

    # Writing

    def go_ahead(self, step: int) -> None:
        """Once nothing can refuse the launch any more, and before the metrics lose their later rows."""
        if self._rewinding:
            on_main(lambda: rewind(self._cfg, self.path, step))
        elif not self.resume_point:
            on_main(lambda: forget_rewind(self.path))
        self.changes.announce(on_main(lambda: last_rewind(self.path).get("change")))

    def prepare(self, step: int) -> None:
        """To go on from `step`."""
        if indexes := self._indexes:
            used = set[str]().union(*gather_objects(indexes.used))
            on_main(lambda: indexes.keep_only(used))
        on_main(lambda: self.changes.write_ledger(self.path))
        settings = yaml.safe_dump(to_dict(self._cfg), sort_keys=False)
        on_main(lambda: write_text(self.path / "config.yaml", settings))
        on_main(lambda: _writer.tidy(self.path / "checkpoints", step))

    def write_results(self, results: Mapping[str, Any]) -> None:
        self.confirm_lock()
        self.results = on_main(lambda: write_results(self.path, results))

    def drop_onnx(self) -> None:
        """It holds the weights of an earlier export."""
        path = self.path / "model" / ONNX
        if not path.is_file():
            return
        with path.open("rb") as file:
            ours = ONNX_PRODUCER.encode() in file.read(32)  # the format names its producer first
        if ours:
            path.unlink()
            path.with_name(f"{ONNX}.data").unlink(missing_ok=True)
        if not getattr(self._cfg, "onnx", False):
            say(f"note: {path} {'is removed, as it held' if ours else 'still holds'} earlier weights. Add --onnx")


def export_settings(cfg: RunConfig) -> dict[str, Any]:
    """Those that affect only what is written at the end."""
    names = [field.name for field in dataclasses.fields(cfg) if field.metadata.get("export")]
    return {name: getattr(cfg, name) for name in names if getattr(cfg, name) is not None}


def _read_results(folder: Path) -> dict[str, Any]:
    """results.json, or nothing if it is missing, damaged or not ours."""
    try:
        results = json.loads((folder / "results.json").read_bytes())
        return results if "plainloop" in results["versions"] else {}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return {}


def write_results(folder: Path, results: Mapping[str, Any]) -> dict[str, Any]:
    write_json(folder / "results.json", {**results, "versions": _versions()})
    return _read_results(folder)


@cache
def _versions() -> dict[str, str]:
    versions = {"plainloop": __version__}
    for name in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
