"""The shape of `common`, as docs/common.md describes it."""

import ast
import importlib.util
import inspect

import pytest
from helpers import ROOT

from common._moved import MOVED
from common.run import Run

# Lowest first. Packages on one level never import each other.
LEVELS = {"core": 0, "report": 1, "data": 2, "media": 3, "run": 4, "vision": 5, "speech": 5, "recipes": 6}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("common/**/*.py"), *ROOT.glob("train_*.py"), *ROOT.glob("benchmarks/*.py")]
}
COMMON = [name for name in MODULES if name.startswith("common")]
SCRIPTS = [name for name in MODULES if name.startswith("train_")]


def imports(module):
    """(module, name) for each import of the project's own code, inside functions too."""
    path, found = MODULES[module], []
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found += [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                whole = f"{source}.{alias.name}"
                is_module = whole in MODULES or whole.removeprefix("common.") in MOVED
                found.append((whole, None) if is_module else (source, alias.name))
    return [pair for pair in found if pair[0].startswith(("common", "train_", "benchmarks"))]


def room(module):
    """ "core", a package such as "data", or one recipe: "recipes.moe"."""
    parts = module.split(".")[1:]
    if not parts or parts[0] not in LEVELS:
        return "core"
    return ".".join(parts[:2]) if parts[0] == "recipes" else parts[0]


def may_import(importer, imported):
    if not imported.startswith("common"):
        return False
    upper, lower = room(importer), room(imported)
    return upper == lower or LEVELS[upper.split(".")[0]] > LEVELS[lower.split(".")[0]]


def test_imports_go_only_downwards():
    assert {room(name).split(".")[0] for name in COMMON} == LEVELS.keys()
    assert {path.name for path in ROOT.glob("common/[a-z]*/")} == LEVELS.keys() - {"core"}
    assert [(name, other) for name in COMMON for other, _ in imports(name) if not may_import(name, other)] == []


@pytest.mark.parametrize(
    ("importer", "imported", "allowed"),
    [
        ("common.run._run", "common.data._orders", True),
        ("common.config", "common.run", False),
        ("common.speech.models", "common.vision.export", False),
        ("common.recipes.av.mel", "common.recipes.moe.grouped", False),
        ("common.recipes.av.mel", "train_av", False),
    ],
)
def test_what_counts_as_downwards(importer, imported, allowed):
    assert may_import(importer, imported) == allowed


def test_no_modules_import_each_other_in_a_circle():
    from graphlib import TopologicalSorter

    TopologicalSorter({name: {other for other, _ in imports(name)} - {name} for name in COMMON}).prepare()


def test_a_script_takes_only_public_modules_and_its_own_recipe():
    for script in SCRIPTS:
        for module, _ in imports(script):
            assert module.startswith("common") and "._" not in module, (script, module)
            assert room(module) in (*LEVELS, f"recipes.{script.removeprefix('train_')}"), (script, module)


def test_the_project_itself_uses_no_forwarded_path():
    assert [(name, other) for name in MODULES for other, _ in imports(name) if other not in MODULES] == []


def private(name):
    return name.startswith("_") and not name.startswith("__")


def test_no_underscore_name_crosses_a_module():
    assert [(module, name) for module in MODULES for _, name in imports(module) if name and private(name)] == []

    owned = {}  # by module: the private names that it defines or assigns
    trees = {module: ast.parse(path.read_text()) for module, path in MODULES.items()}
    for module, tree in trees.items():
        nodes = [node for node in ast.walk(tree) if not isinstance(getattr(node, "ctx", None), ast.Load)]
        names = {getattr(node, field, None) for node in nodes for field in ("name", "attr", "id")}
        owned[module] = {name for name in names if isinstance(name, str) and private(name)}
    ours = set().union(*owned.values())
    reached = [
        (module, node.attr)
        for module, tree in trees.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr in ours - owned[module]
        if getattr(node.value, "id", None) != "self"  # a subclass may use what it inherits
    ]
    assert reached == []


def test_the_core_and_run_stay_small():
    assert sum(len(path.read_text().splitlines()) for path in ROOT.glob("common/*.py")) <= 1800
    assert len(inspect.getsourcelines(Run)[0]) <= 330
