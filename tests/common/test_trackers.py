"""All launches of a run are one run in W&B, MLflow and trackio. The real libraries, writing to local files."""

import json
import sqlite3
from contextlib import closing

import pytest
from helpers import fork

TRACKERS = ["--log_with", "wandb", "mlflow", "trackio"]
LAUNCHES = """
import json, pathlib, shutil, sys
import train_moe

jobs = json.loads(sys.argv[1])
for flags in jobs:
    train_moe.main(flags)
for path in pathlib.Path(sys.argv[2]).glob("[!.]*"):
    shutil.rmtree(path) if path.is_dir() else path.unlink()
train_moe.main(jobs[1])
"""


@pytest.fixture(scope="module")
def tracked(moe, tmp_path_factory):
    """One run in two launches, of which the second makes it longer. Another in a folder of the same name. And a third
    in that folder, once its visible files have been deleted."""
    home = tmp_path_factory.mktemp("trackers")
    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    env |= {f"WANDB_{kind}DIR": str(home) for kind in ("", "CACHE_", "CONFIG_", "DATA_")}
    env |= {"MLFLOW_TRACKING_URI": (home / "mlflow").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    env |= {"TRACKIO_DIR": str(home / "trackio"), "HF_HUB_OFFLINE": "1"}
    launches = [("a", ["--max_steps", 3, "--stop_at", 2]), ("b", ["--max_steps", 1]), ("a", ["--max_steps", 4])]
    jobs = [moe.flags(home / place / "my run", *TRACKERS, *extra) for place, extra in launches]
    (home / "launch.py").write_text(LAUNCHES)
    fork([json.dumps(jobs), home / "b/my run"], script=home / "launch.py", env=env)
    return home


def test_wandb(tracked):
    """Offline, each launch leaves a file, and `wandb sync` joins those of one id."""
    files = sorted(tracked.glob("wandb/offline-run-*/run-*.wandb"), key=lambda file: file.stat().st_mtime_ns)
    first, other, second, anew = (file.name for file in files)
    assert first == second and len({first, other, anew}) == 3
    assert all(b"\x06my run" in file.read_bytes() for file in files)  # a field of these six letters, and not a path


def test_mlflow(tracked):
    runs = [path.parent for path in tracked.glob("mlflow/*/*/metrics")]
    steps = {run: [int(line.split()[2]) for line in (run / "metrics/loss").read_text().splitlines()] for run in runs}
    assert sorted(steps.values()) == [[1], [1], [1, 2, 3, 4]]
    assert {(run / "tags/mlflow.runName").read_text() for run in runs} == {"my run"}
    resumed = max(runs, key=steps.get)
    assert [(resumed / kind / "max_steps").read_text() for kind in ("params", "tags")] == ["3", "4"]


def test_trackio(tracked):
    with closing(sqlite3.connect(tracked / "trackio/plainloop.db")) as database:
        logged = database.execute("SELECT run_id, run_name, step, metrics FROM metrics ORDER BY step").fetchall()
    steps = {}
    for run_id, name, step, metrics in logged:
        if "loss" in json.loads(metrics):
            steps.setdefault((name, run_id), []).append(step)
    assert [steps[run] for run in sorted(steps)] == [[1, 2, 3, 4], [1], [1]]
    assert min(steps)[0] == "my run" and all(name.startswith("my run") for name, _ in steps)
