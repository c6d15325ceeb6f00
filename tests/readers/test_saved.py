"""A run keeps its saved index from release to release."""

import importlib
from pathlib import Path

from helpers import picture

import common
from common.config import RunConfig
from common.hardware import make_accelerator
from common.run import Run
from readers import saved
from readers.images import IMAGE_EXTENSIONS
from readers.splits import index_splits


def test_a_later_release_looks_for_the_index_under_the_first_ones_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the source's path is a part of the key
    for number in range(4):
        picture(tmp_path / f"data/{number}.jpg", number)
    monkeypatch.setattr(common, "__version__", "7.0.0")
    importlib.reload(saved)
    cfg = RunConfig(data="data", output_dir="run", test_split="val", hold_out="files")
    with Run(cfg, make_accelerator(cfg)):
        index_splits(cfg, IMAGE_EXTENSIONS, list)
        (index,) = Path("run/.plainloop.samples").glob("index-*")
    assert index.name.split("-")[1] == "be2239b72456"
