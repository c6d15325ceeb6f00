import gc
import os
import random
import sys
from pathlib import Path

import pytest
import torch
from helpers import (
    AsrRecipe,
    AvRecipe,
    ContrastRecipe,
    FinetuneRecipe,
    MoeRecipe,
    Recipe,
    SegmentRecipe,
    make_photos,
    make_scenes,
    save_timm,
)

# These send signals, set resource limits or run shell scripts.
if sys.platform != "linux":
    collect_ignore = [
        "common/test_interruptions.py",
        "platforms/test_cluster.py",
        "readers/test_limits.py",
        "test_install.py",
    ]


def pytest_collection_finish():
    gc.freeze()  # the libraries' objects stay for good, and each full collection would walk through them


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    random.seed(0)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("PLAINLOOP_TEST_DATA")
    if not folder:
        pytest.skip("set PLAINLOOP_TEST_DATA to the folder of real data sets")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def tiny_teachers(tmp_path_factory):
    """A ViT and a CNN with random weights, and different widths, grids and pixel statistics."""
    root = tmp_path_factory.mktemp("teachers")
    torch.manual_seed(1)
    vit = {"img_size": 32, "patch_size": 16, "embed_dim": 24, "depth": 1, "num_heads": 2}
    return [save_timm(root / "vit", "test_vit", 32, **vit), save_timm(root / "cnn", "test_resnet", 64, std=0.3)]


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    make_photos(root / "train", 20)
    make_photos(root / "val", 3, seed=1)
    return root


@pytest.fixture(scope="session")
def recipe(photos, tiny_teachers):
    return Recipe(photos, tiny_teachers)


@pytest.fixture(scope="session")
def contrast(photos):
    return ContrastRecipe(photos, teachers=[])


@pytest.fixture(scope="session")
def moe(photos):
    return MoeRecipe(photos, teachers=[])


@pytest.fixture(scope="session")
def finetune(photos, tiny_teachers):
    return FinetuneRecipe(photos, tiny_teachers)


@pytest.fixture(scope="session")
def segment(tmp_path_factory, tiny_teachers):
    root = tmp_path_factory.mktemp("scenes")
    make_scenes(root / "train", 18)
    make_scenes(root / "val", 5, seed=100)
    (root / "classes.txt").write_text("ground\nbox\ndisc\n")
    return SegmentRecipe(root, tiny_teachers)


@pytest.fixture(scope="session")
def av(tmp_path_factory):
    pytest.importorskip("av")
    from videos import make_videos

    root = tmp_path_factory.mktemp("videos")
    make_videos(root / "train", 7)
    make_videos(root / "val", 3)
    return AvRecipe(root, teachers=[])


@pytest.fixture(scope="session")
def asr(tmp_path_factory):
    """Its model is like wav2vec2-base: upper case, and without an attention mask. It has no dropout."""
    pytest.importorskip("av")
    from recognisers import save_ctc

    from recipes.asr.data import sung_words

    root = tmp_path_factory.mktemp("speech")
    sung_words(root / "data", train=24, val=5)
    return AsrRecipe(root / "data", teachers=[save_ctc(root / "model")])
