"""What a release offered and stored keeps working.

promises.json lists the public names and flags. `PYTHONPATH=. python tests/test_promises.py` adds new ones to it.
stored/ holds tiny runs that were written with format 1. Never write them again: add others for a new format.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import shutil
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, call, results, rows, snapshot, table
from safetensors.torch import load_file

from common import state
from common.config import RunConfig
from common.errors import UsageError
from common.run import Run

PINNED, STORED = Path(__file__).with_name("promises.json"), Path(__file__).with_name("stored")
RECIPES = ("distill", "contrast", "moe", "av", "asr")


def parameters(function):
    """As text: "a b= *c d=". A `=` marks a default, and a `*` the keyword-only ones and those that collect."""
    marks = {
        inspect.Parameter.KEYWORD_ONLY: "*",
        inspect.Parameter.VAR_POSITIONAL: "*",
        inspect.Parameter.VAR_KEYWORD: "*",
    }
    found = inspect.signature(function).parameters.values()
    optional = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return " ".join(
        f"{marks.get(p.kind, '')}{p.name}{'=' * (p.default is not p.empty or p.kind in optional)}" for p in found
    )


def members(cls):
    if issubclass(cls, RunConfig):
        yield from ((f" --{name}", json.dumps(value)) for name, value in dataclasses.asdict(cls()).items())
    for name, member in vars(cls).items():
        member = getattr(member, "__func__", member)
        wanted = not name.startswith("_") or (name in ("__init__", "__call__") and not issubclass(cls, RunConfig))
        if wanted and inspect.isfunction(member) and not member.__module__.startswith("typing"):
            yield f".{name}", parameters(member)
        elif wanted and isinstance(member, property | cached_property):
            yield f".{name}", ""


def defined(path):
    for node in ast.parse(path.read_text()).body:
        targets = (
            node.targets if isinstance(node, ast.Assign) else [node.target] if isinstance(node, ast.AnnAssign) else []
        )
        names = [part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]
        yield from (name for name in names or [getattr(node, "name", "_")] if not name.startswith("_"))


def interface():
    found = {}
    for path in sorted([*ROOT.glob("train_*.py"), *ROOT.glob("common/**/[a-z]*.py")]):
        module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for name in defined(path):
            thing, key = getattr(module, name), f"{module.__name__}.{name}"
            found[key] = parameters(thing) if callable(thing) and inspect.isfunction(inspect.unwrap(thing)) else ""
            if inspect.isclass(thing) and thing.__module__ == module.__name__:
                found |= {key + suffix: value for suffix, value in members(thing)}
    return found


def still_works(name, old, new):
    if new is None or " --" in name:
        return new == old
    old, new = ({p.strip("*="): p for p in text.split()} for text in (old, new))
    positional = [[key for key, p in each.items() if "*" not in p] for each in (old, new)]
    required = [{key for key, p in each.items() if "=" not in p} for each in (old, new)]
    return (
        old.keys() <= new.keys() and positional[1][: len(positional[0])] == positional[0] and required[1] <= required[0]
    )


def broken():
    now = interface()
    return [name for name, old in json.loads(PINNED.read_text()).items() if not still_works(name, old, now.get(name))]


def test_no_public_name_or_flag_has_gone_or_changed():
    assert broken() == []


def test_every_public_name_is_pinned():
    assert interface() == json.loads(PINNED.read_text()), "underscore it, or pin it as this file's first lines say"


@pytest.mark.parametrize(
    ("new", "works"),
    [("a b= *c=", True), ("a= b= d= *c= *e=", True), ("b= a *c=", False), ("a b *c=", False), ("a b=", False)],
)
def test_what_counts_as_a_change(new, works):
    assert still_works("f", "a b= *c=", new) == works


def test_a_loop_that_asks_whether_to_update(recipe, tmp_path, monkeypatch):
    def ask(run, optimizer, loss, norm):
        answers.append(run.should_update(loss * (float("nan") if run.step == 2 else 1), norm))

    answers = []
    monkeypatch.setattr(Run, "guard", ask)
    recipe.run(tmp_path)
    assert answers == [row["loss"] is not None for row in rows(tmp_path)[1:]] == [True, True, False, True, True, True]


def stored_run(name, folder):
    """A finished run of 4 steps, whose one checkpoint is of step 2; and the flags that open it here."""
    out, data = (
        shutil.copytree(STORED / name, folder / name),
        STORED / {"av": "videos", "asr": "speech"}.get(name, "photos"),
    )
    flags = ["--output_dir", out, "--data", data, *["--teachers", STORED / "teacher"] * (name == "distill")]
    return out, data, lambda *more: call(*flags, *more, script=ROOT / f"train_{name}.py")


@pytest.mark.parametrize("name", RECIPES)
def test_a_stored_export_predicts_what_it_did(name, tmp_path):
    out, data, run = stored_run(name, tmp_path)
    run("--predict", data)
    for column in {"label", "cluster", "text"} & table(out / "predictions.csv")[0].keys():
        assert [r[column] for r in table(out / "predictions.csv")] == [
            r[column] for r in table(STORED / name / "predictions.csv")
        ]
    if name != "asr":
        np.testing.assert_allclose(
            np.load(out / "embeddings.npy"), np.load(STORED / name / "embeddings.npy"), atol=2e-3
        )


@pytest.mark.parametrize("name", RECIPES)
def test_a_stored_checkpoint_opens_whole_and_goes_on(name, tmp_path, monkeypatch):
    (out, _, run), restore, live = stored_run(name, tmp_path), Run.restore, {}
    monkeypatch.setattr(
        Run, "restore", lambda r, **things: restore(r, **things) or live.update(state._own_share(r._state))
    )
    run("--config", out / "config.yaml")
    stored = {file.stem: load_file(file) for file in STORED.glob(f"{name}/checkpoints/step-2/*.safetensors")}
    torch.testing.assert_close({entry: tensors for entry, (tensors, _) in live.items()}, stored, atol=0, rtol=0)
    assert results(out)["finished"] and rows(out)[:3] == rows(STORED / name)[:3]
    assert [row["loss"] for row in rows(out)[3:]] == pytest.approx(
        [row["loss"] for row in rows(STORED / name)[3:]], rel=0.03
    )


@pytest.mark.parametrize("name", RECIPES)
def test_a_newer_format_gets_a_clear_message(name, tmp_path):
    out, data, run = stored_run(name, tmp_path)
    for file, key in [("model/config.json", "plainloop_format"), ("checkpoints/step-2/manifest.json", "format")]:
        (out / file).write_text(json.dumps(json.loads((out / file).read_text()) | {key: 2}))
    before, settings = snapshot(out), ["--config", out / "config.yaml"]
    for flags, kind in [
        (["--predict", data], "export"),
        (settings, "checkpoint"),
        ([*settings, "--init_from", out / "model", "--output_dir", tmp_path / "new"], "export"),
    ]:
        with pytest.raises(UsageError, match=f"has {kind} format 2, and this version reads up to 1. Upgrade"):
            run(*flags)
    assert snapshot(out) == before


if __name__ == "__main__":
    if PINNED.exists() and (names := broken()):
        raise SystemExit(f"these would break a released program: {names}")
    PINNED.write_text(json.dumps(interface(), indent=0) + "\n")
