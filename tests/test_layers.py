"""Imports go only downwards: scripts, recipes, readers, common."""

import ast

import pytest
from helpers import ROOT, SOURCE

LAYERS = ["common", "readers", "recipes"]
MEDIA_AND_MODELS = {"PIL", "av", "datasets", "pyarrow", "timm", "torchvision", "transformers"}


def imported(path):
    packages = set()
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            packages |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "`plainloop copy` follows only absolute imports"
            packages.add(node.module.split(".")[0])
    return packages


@pytest.mark.parametrize("layer", [*LAYERS, "scripts"])
def test_imports_go_only_downwards(layer):
    forbidden = {path.stem for path in ROOT.glob("*.py")}
    if layer in LAYERS:
        forbidden |= set(LAYERS[LAYERS.index(layer) + 1 :])
    if layer == "common":
        forbidden |= MEDIA_AND_MODELS
    folder = ROOT / layer
    files = [path for path in SOURCE if (path.parent == ROOT if layer == "scripts" else folder in path.parents)]
    assert files
    assert {str(path): imported(path) & forbidden for path in files if imported(path) & forbidden} == {}
