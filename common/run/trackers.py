"""--log_with: starting Accelerate's trackers so that all launches of a run show as one, named after its folder.

After a kill, the steps since the last checkpoint are sent again.
"""

from __future__ import annotations

import json
import os
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any

from common.config import to_dict
from common.errors import explained
from common.files import write_json
from common.logs import say
from common.ranks import main_only

if TYPE_CHECKING:
    from common.run.run import Run

_PROJECT = "plainloop"
_IDS = ".plainloop.trackers.json"  # by tracker: what it calls this run


@main_only
def start_trackers(run: Run, folder: Path) -> None:
    if not run.resumed:  # whatever the folder held before was another run
        (folder / _IDS).unlink(missing_ok=True)
    if not run.cfg.log_with:
        return
    with explained(f"cannot start --log_with {' '.join(run.cfg.log_with)}", "Set it up, or drop the flag."):
        _connect(run, folder)
        settings = {name: str(value) for name, value in to_dict(run.cfg).items()}
        for tracker in run.accelerator.trackers:
            tracker.store_init_configuration(_for_mlflow(tracker, settings) if tracker.name == "mlflow" else settings)


def _connect(run: Run, folder: Path) -> None:
    accelerator, wanted = run.accelerator, run.cfg.log_with
    name, file = folder.resolve().name, folder / _IDS
    ids = json.loads(file.read_bytes()) if file.is_file() else {}
    options: dict[str, dict[str, Any]] = {"tensorboard": {"purge_step": run.step + 1 if run.resumed else 0}}
    if "wandb" in wanted:
        ids["wandb"] = os.environ.get("WANDB_RUN_ID") or ids.get("wandb") or secrets.token_hex(6)
        options["wandb"] = {"id": ids["wandb"], "name": os.environ.get("WANDB_NAME", name), "resume": "allow"}
    if "trackio" in wanted:
        resume = "allow" if "trackio" in ids else "never"
        ids["trackio"] = ids.get("trackio") or _free_trackio_name(name)
        options["trackio"] = {"name": ids["trackio"], "resume": resume}
    if "mlflow" in wanted:
        options["mlflow"] = {"run_id": _living_mlflow_run(ids.get("mlflow")), "run_name": name}
    accelerator.init_trackers(_PROJECT, init_kwargs=options)
    if "mlflow" in wanted:
        ids["mlflow"] = accelerator.get_tracker("mlflow", unwrap=True).info.run_id
    if ids:
        write_json(file, ids)


def _free_trackio_name(name: str) -> str:
    """trackio resumes by name, and two runs' folders may have the same."""
    from trackio.sqlite_storage import SQLiteStorage

    return f"{name}-{secrets.token_hex(2)}" if name in SQLiteStorage.get_runs(_PROJECT) else name


def _living_mlflow_run(run_id: str | None) -> str | None:
    import mlflow

    if run_id is None:
        return None
    try:
        if mlflow.get_run(run_id).info.lifecycle_stage == "active":
            return run_id
    except mlflow.MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
    say(f"note: MLflow no longer has this run ({run_id}), so it continues there as a new one")
    return None


def _for_mlflow(tracker: Any, settings: dict[str, str]) -> dict[str, str]:
    """MLflow refuses to change a parameter, so what differs from the first launch becomes a tag."""
    import mlflow

    first = tracker.tracker.data.params
    mlflow.set_tags({name: value for name, value in settings.items() if first.get(name, value) != value})
    return {name: value for name, value in settings.items() if name not in first}
