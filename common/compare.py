"""`plainloop compare`: the settings that differ between runs, their scores and costs. It does not import torch."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from common.errors import UsageError
from common.logs import aligned, printable

COSTS = "costs.json"
_ABSENT = "-"
_VERDICT = ("outcome", "metric", "split", "start", "final", "standard_error", "samples", "p_value")


class _Run(NamedTuple):
    settings: dict[str, Any]
    results: dict[str, Any]
    costs: dict[str, str] | None  # None if its file is damaged


def compare(folders: Sequence[str]) -> str:
    """The table, with one column for each folder, and any warning."""
    runs = [_read_run(folder) for folder in folders]
    differing = _differing([run.settings for run in runs])
    sections = {
        "settings that differ": [
            {name: _setting(run.settings[name]) for name in differing if name in run.settings} for run in runs
        ],
        "progress": [_progress(run.results) for run in runs],
        "initial": [_scores(run.results.get("initial")) for run in runs],
        "final": [_scores(run.results.get("final")) for run in runs],
        "verdict": [_verdict(run.results.get("verdict")) for run in runs],
        "costs": [run.costs or {} for run in runs],
    }
    rows = [["", *_titles(folders)]]
    for title, columns in sections.items():
        names = dict.fromkeys(name for column in columns for name in column)
        if names:
            rows.append([title] + [""] * len(runs))
        for name in names:
            rows.append([f"  {name}", *(column.get(name, _ABSENT) for column in columns)])
    lines = [aligned([[printable(cell) for cell in row] for row in rows])]
    if flags := _data_flags(runs):
        lines.append(f"\nwarning: these runs differ in {' and '.join(flags)}, so their scores may not be comparable.")
    for folder, run in zip(folders, runs, strict=True):
        if run.costs is None:
            lines.append(f"\nwarning: {printable(str(Path(folder, COSTS)))} is damaged, or was not written by a run.")
    return "\n".join(lines)


def cost_rows(cost: Mapping[str, Any]) -> dict[str, float]:
    """One entry of costs.json, as tables show it. Earlier releases stored no scores, no size and no runtime."""
    units = {
        "parameters": ("parameters (M)", 1e6),
        "multiply_adds": ("multiply-adds (G)", 1e9),
        "megabytes": ("size (MB)", 1),
        "milliseconds": (f"{cost.get('runtime', 'PyTorch')} (ms)", 1),
    }
    scores = {name: float(value) for name, value in cost.get("scores", {}).items()}
    return scores | {title: cost[key] / unit for key, (title, unit) in units.items() if key in cost}


# Reading


def _read_run(folder: str) -> _Run:
    path = Path(os.path.expanduser(folder))
    if not os.path.isdir(path):
        raise UsageError(f"{folder} is not a folder. Give the --output_dir of a run.")
    settings = _read_mapping(path / "config.yaml", yaml.safe_load)
    results = _read_mapping(path / "results.json", json.loads)
    if not _are_results(results):
        raise _damaged(path / "results.json")
    settings.pop("output_dir", None)
    return _Run(settings, results, _read_costs(path / COSTS))


def _read_costs(path: Path) -> dict[str, str] | None:
    """The scores can be compared without them, and the name may be that of a user's own file."""
    if not os.path.exists(path):
        return {}
    try:
        stored = json.loads(path.read_bytes())
        columns = {name: cost_rows(cost) for name, cost in (stored["models"] | stored.get("files", {})).items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        return None
    return {f"{name}: {row}": _score(value) for name, rows in columns.items() for row, value in rows.items()}


def _read_mapping(path: Path, parse: Callable[[bytes], Any]) -> dict[str, Any]:
    try:
        content = parse(path.read_bytes())
        json.dumps(content, default=str)  # fails on YAML that contains itself
    except FileNotFoundError:
        raise UsageError(
            f"{path.parent} holds no run: it has no {path.name}. Give the --output_dir of a run."
        ) from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}. Leave that run out.") from None
    except (ValueError, TypeError, RecursionError, yaml.YAMLError):
        raise _damaged(path) from None
    if not isinstance(content, dict):
        raise _damaged(path)
    return content


def _are_results(results: Mapping[str, Any]) -> bool:
    if not all(isinstance(results.get(key), dict | None) for key in ("initial", "final", "verdict")):
        return False
    return isinstance(results.get("finished"), bool)


def _damaged(path: Path) -> UsageError:
    return UsageError(f"{path} is damaged, or was not written by a run. Restore it, or leave that folder out.")


# What differs


def _differing(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """A setting that some runs lack, being of another recipe or release, differs too."""
    first = settings[0]
    differing = []
    for name in dict.fromkeys(name for each in settings for name in each):
        if name not in first or any(name not in each or each[name] != first[name] for each in settings[1:]):
            differing.append(name)
    return differing


def _data_flags(runs: Sequence[_Run]) -> list[str]:
    """Those that choose the scored samples, and differ."""
    names = ["data", "val_data", "test_split"]
    if not any(run.settings.get("val_data") for run in runs):
        names += ["val_share", "hold_out"]
    sources = [{name: run.settings.get(name) for name in names} for run in runs]
    return [f"--{name}" for name in _differing(sources)]


# Cells


def _titles(folders: Sequence[str]) -> list[str]:
    """The folders' names, with as many parents as it takes to tell them apart."""
    paths = [Path(os.path.abspath(os.path.expanduser(folder))).parts for folder in folders]
    depth = 1
    while len({parts[-depth:] for parts in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*parts[-depth:])) for parts in paths]


def _setting(value: Any) -> str:
    if isinstance(value, list) and value:
        return " ".join(map(_setting, value))
    if isinstance(value, str) and value:
        return value
    return json.dumps(value, default=str)


def _score(value: Any) -> str:
    if value is None:
        return _ABSENT
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def _scores(scores: Mapping[str, Any] | None) -> dict[str, str]:
    return {name: _score(value) for name, value in (scores or {}).items()}


def _progress(results: Mapping[str, Any]) -> dict[str, str]:
    steps = {name: _score(results.get(name)) for name in ("step", "total_steps", "exported_step")}
    return {"finished": "yes" if results["finished"] else "no", **steps}


def _verdict(verdict: Mapping[str, Any] | None) -> dict[str, str]:
    if not verdict:
        return {}
    return {name: _score(verdict.get(name)) for name in _VERDICT if name in verdict}
