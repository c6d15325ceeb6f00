"""A program written against a release keeps working: its names, arguments, attributes and flags.

promises.json pins them. A name is added when the scripts or the docs' examples begin to use it, by
`PYTHONPATH=. python tests/test_interface.py`. A script's own helpers are pinned only if a release has offered them.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
from accelerate import Accelerator
from helpers import ROOT

from common.config import RunConfig
from common.run import Run

PINNED = Path(__file__).with_name("promises.json")
SCRIPTS = sorted(ROOT.glob("train_*.py"))
ABSENT = object()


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


def still_works(name, old, new):
    if new is None or " --" in name:
        return new == old
    old, new = ({p.strip("*="): p for p in text.split()} for text in (old, new))
    positional = [[key for key, p in each.items() if "*" not in p] for each in (old, new)]
    required = [{key for key, p in each.items() if "=" not in p} for each in (old, new)]
    return (
        old.keys() <= new.keys() and positional[1][: len(positional[0])] == positional[0] and required[1] <= required[0]
    )


def look_up(key):
    """ "common.run.Run.step" to that attribute. A run's are looked up on an instance, which sets them."""
    parts = key.split(".")
    for cut in range(len(parts), 0, -1):
        try:
            thing = importlib.import_module(".".join(parts[:cut]))
            break
        except ModuleNotFoundError:
            continue
    for name in parts[cut:]:
        if thing is Run and not hasattr(Run, name):
            thing = Run(RunConfig(), Accelerator(cpu=True))
        thing = getattr(thing, name, ABSENT)
    return thing


def describe(key):
    """A flag's default, a function's parameters, or nothing; None if it is gone."""
    owner, _, flag = key.partition(" --")
    thing = look_up(owner)
    if thing is ABSENT:
        return None
    if flag:
        defaults = dataclasses.asdict(thing())
        return json.dumps(defaults[flag]) if flag in defaults else None
    thing = getattr(thing, "__func__", thing)
    return parameters(thing) if callable(thing) and inspect.isfunction(inspect.unwrap(thing)) else ""


def broken():
    return [key for key, old in json.loads(PINNED.read_text()).items() if not still_works(key, old, describe(key))]


def programs():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/your-own.md").read_text(), re.DOTALL)
    return [ast.parse(text) for text in [*(path.read_text() for path in SCRIPTS), *examples]]


def has_own_constructor(thing):
    if not inspect.isclass(thing) or thing is RunConfig:  # its fields are pinned as flags
        return False
    return getattr(vars(thing).get("__init__"), "__module__", None) == thing.__module__


def in_use():
    """What the scripts and examples take from `common`: names, and the attributes that they read of those."""
    for tree in programs():
        attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
        yield from (f"common.run.Run.{a.attr}" for a in attributes if getattr(a.value, "id", None) == "run")
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("common"):
                for alias in node.names:
                    key = f"{node.module}.{alias.name}"
                    if inspect.ismodule(thing := look_up(key)):
                        yield from (f"{key}.{a.attr}" for a in attributes if getattr(a.value, "id", "") == alias.name)
                        continue
                    yield key
                    if has_own_constructor(thing):
                        yield f"{key}.__init__"


def offered():
    keys = list(in_use())
    for script in SCRIPTS:
        flags = dataclasses.fields(importlib.import_module(script.stem).Config)
        keys += [f"{script.stem}.main", *(f"{script.stem}.Config --{field.name}" for field in flags)]
    return {key: describe(key) for key in keys}


def defined(path):
    for node in ast.parse(path.read_text()).body:
        targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
        names = [part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)]
        yield from (name for name in names or [getattr(node, "name", "_")] if not name.startswith("_"))


def test_nothing_pinned_has_gone_or_changed():
    assert broken() == []


def test_all_that_scripts_and_examples_use_is_pinned():
    pinned = json.loads(PINNED.read_text())
    assert {key: now for key, now in offered().items() if pinned.get(key) != now} == {}, "see this file's first lines"
    assert {f"common.run.Run.{name}" for name in ("step", "dir", "total_steps", "resumed", "finished")} <= pinned.keys()


def test_a_plain_module_holds_no_name_beyond_those():
    pinned = [(key.rpartition(".")[2], look_up(key)) for key in json.loads(PINNED.read_text()) if " " not in key]
    loose = []
    for path in ROOT.glob("common/**/[a-z]*.py"):
        module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
        for name in defined(path):
            if not any(name == other and getattr(module, name) is thing for other, thing in pinned):
                loose.append(f"{module.__name__}.{name}")
    assert loose == [], "move these to a module whose name starts with an underscore"


@pytest.mark.parametrize(
    ("new", "works"),
    [("a b= *c=", True), ("a= b= d= *c= *e=", True), ("b= a *c=", False), ("a b *c=", False), ("a b=", False)],
)
def test_what_counts_as_a_change(new, works):
    assert still_works("f", "a b= *c=", new) == works


@pytest.mark.parametrize("key", ["common.run.Run.gone", "common.gone.f", "train_av.Config --gone"])
def test_a_missing_name_counts_as_one(key):
    assert not still_works(key, "", describe(key))


def test_every_released_module_imports():
    for name in (ROOT / "tests/released/modules.txt").read_text().split():
        assert inspect.ismodule(importlib.import_module(name)), name


def test_a_moved_module_is_the_same_under_both_names():
    from common import batches
    from common.media import splits as old

    assert old is importlib.import_module("common.data.splits") and old.__spec__.name == "common.data.splits"
    assert batches is sys.modules["common.data.batches"]
    assert pickle.loads(b"ccommon.media.splits\nSplits\n.") is old.Splits  # as a release pickled it
    with pytest.raises(ImportError):
        from common.report.pictures import confusion  # noqa: F401


def test_a_divided_module_loads_only_what_is_asked_of_it():
    program = "import sys; from common.report import mistakes; mistakes.transcripts; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True).stdout.split()
    assert "common.speech.figures" in loaded and "common.vision" not in loaded


if __name__ == "__main__":
    if names := broken():
        raise SystemExit(f"these would break a released program: {names}")
    PINNED.write_text(json.dumps(json.loads(PINNED.read_text()) | offered(), indent=0) + "\n")
