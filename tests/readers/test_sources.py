"""Folders, shards and data sets: which samples, labels and splits they give."""

import io
import json
import shutil
import tarfile
import unicodedata

import datasets
import pytest
from helpers import make_photos, picture
from layouts import samples_of

from common.config import RunConfig
from common.errors import UsageError
from readers.images import IMAGE_EXTENSIONS, ImageSet
from readers.sources import read_source
from readers.splits import fingerprint, index_splits


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def listing(source, **columns):
    return {s.name: (s.split, s.label) for s in samples_of(source, **columns)}


def splits(source, **settings):
    return index_splits(RunConfig(data=str(source), **settings), IMAGE_EXTENSIONS, demo=list)


TREES = {
    "flat": {"a.jpg": (None, None), "test_1.JPG": (None, None), "train.png": (None, None)},
    "split-like names": {"test_tube/a.jpg": (None, "test_tube"), "bullet_train/test_1.jpg": (None, "bullet_train")},
    "a class called train": {"train/a.jpg": (None, "train"), "bus/a.jpg": (None, "bus")},
    "a class called test": {"test/a.jpg": (None, "test"), "control/a.jpg": (None, "control")},
    "splits in any case": {
        "Train/a/1.jpg": ("train", "a"),
        "VALID/a/1.jpg": ("val", "a"),
        "test/b/1.jpg": ("test", "b"),
    },
    "splits without classes": {"train/1.jpg": ("train", None), "val/1.jpg": ("val", None)},
    "only train": {"train/a/1.jpg": ("train", "a"), "train/b/1.jpg": ("train", "b")},
    "mixed depth": {"a/1.jpg": (None, "a"), "a/2020/1.jpg": (None, "a"), "loose.jpg": (None, None)},
    "wrapped classes": {"photos/a/1.jpg": (None, "a"), "photos/b/1.jpg": (None, "b")},
    "wrapped splits": {"set/train/a/1.jpg": ("train", "a"), "set/val/a/1.jpg": ("val", "a")},
    "one class": {"a/1.jpg": (None, "a")},
    "accents": {"fleurs d'été/un œillet.jpg": (None, "fleurs d'été"), "花/1.jpg": (None, "花")},
}


@pytest.mark.parametrize("name", TREES)
def test_folder_layouts(tmp_path, name):
    junk = [".DS_Store", "a/._1.jpg", ".ipynb_checkpoints/1.jpg", "__MACOSX/a/1.jpg", "notes.txt", "a/Thumbs.db"]
    assert listing(tree(tmp_path, *TREES[name], *junk)) == TREES[name]


def test_links_are_followed_but_not_in_circles(tmp_path):
    data = tree(tmp_path / "data", "a/1.jpg")
    (data / "b").symlink_to(tree(tmp_path / "elsewhere", "2.jpg"))
    (data / "a/loop").symlink_to(data)
    assert listing(data) == {"a/1.jpg": (None, "a"), "b/2.jpg": (None, "b")}


def test_a_class_only_in_val_renumbers_nothing(tmp_path):
    found = splits(tree(tmp_path, "train/b/1.jpg", "train/c/1.jpg", "val/a/1.jpg", "val/c/1.jpg", "test/c/1.jpg"))
    assert found.classes == ["b", "c", "a"]
    assert [sample.name for sample in found.val] == ["val/a/1.jpg", "val/c/1.jpg"]


def test_the_held_out_share_is_fixed_and_balanced(tmp_path):
    tree(tmp_path, *(f"{label}/{i}.jpg" for label, count in [("a", 60), ("b", 40)] for i in range(count)))
    found = splits(tmp_path)
    assert sorted(sample.label for sample in found.val) == ["a"] * 6 + ["b"] * 4
    assert len(found.train) == 90 and not {s.name for s in found.train} & {s.name for s in found.val}
    assert list(splits(tmp_path, seed=5).val) == list(found.val)


def test_val_data_replaces_the_held_out_share(tmp_path):
    found = splits(tree(tmp_path / "x", "a/1.jpg", "b/1.jpg"), val_data=str(tree(tmp_path / "y", "b/2.jpg")))
    assert (len(found.train), [sample.label for sample in found.val], found.labelled) == (2, ["b"], True)


def test_the_fingerprint_survives_a_move_from_a_mac(tmp_path):
    for form in ("NFC", "NFD"):
        for name in ("é/1.jpg", "f/1.jpg"):
            picture(tmp_path / form / unicodedata.normalize(form, name))
    assert len({str(fingerprint(read_source(str(tmp_path / f), IMAGE_EXTENSIONS))) for f in ("NFC", "NFD")}) == 1


def contents(samples):
    return sorted((sample.label, sample.open().read()) for sample in samples)


TRAIN, VAL = [0, 2, 3, 4], [1, 5]


def divided(pairs):
    return [pairs[i] for i in TRAIN], [pairs[i] for i in VAL]


@pytest.fixture
def packed(tmp_path):
    """(label, bytes) pairs, and the same as a table."""
    pairs = contents(read_source(str(make_photos(tmp_path / "loose", 2)), IMAGE_EXTENSIONS))
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["red", "green", "blue"]))
    columns = {"image": [{"bytes": data, "path": None} for _, data in pairs], "label": [label for label, _ in pairs]}
    return pairs, datasets.Dataset.from_dict(columns, features=features)


def test_parquet(tmp_path, packed):
    pairs, table = packed
    table.select(TRAIN).to_parquet(tmp_path / "set/data/train-00000-of-00001.parquet")
    table.select(VAL).to_parquet(tmp_path / "set/data/test-00000-of-00001.parquet")
    found = splits(tmp_path / "set", test_split="val")
    assert (contents(found.train), contents(found.val)) == divided(pairs)
    alone = splits(tmp_path / "set/data/test-00000-of-00001.parquet")
    assert (len(alone.train), len(alone.val)) == (1, 1)
    assert len(listing(tmp_path / "set/data/*.parquet")) == 6


def test_parquet_that_points_at_files_under_unusual_names(tmp_path, packed):
    datasets.Dataset.from_dict({"pic": ["loose/red/0.jpg"], "kind": [7], "mos": [0.5]}).to_parquet(
        tmp_path / "x.parquet"
    )
    assert listing(tmp_path / "x.parquet", file_column="pic", label_column="kind") == {"loose/red/0.jpg": (None, "7")}
    assert samples_of(tmp_path / "x.parquet", [], file_column="pic", rating_column="mos")[0].rating == 0.5


def test_a_saved_data_set(tmp_path, packed):
    pairs, table = packed
    both = datasets.DatasetDict(train=table.select([3, 0, 1]), validation=table.select([2]))
    both.save_to_disk(tmp_path / "saved")
    found = splits(tmp_path / "saved")
    assert (contents(found.train), contents(found.val)) == ([pairs[0], pairs[1], pairs[3]], [pairs[2]])


def test_webdataset(tmp_path, packed):
    pairs, _ = packed
    (tmp_path / "shards").mkdir()
    for name, part in zip(["set-train-0.tar", "set-val-0.tar"], divided(pairs), strict=True):
        with tarfile.open(tmp_path / "shards" / name, "w") as tar:
            for i, (label, data) in enumerate(part):
                note = {f"{i}.cls": label} if i % 2 else {f"{i}.json": json.dumps({"label": label})}
                for member, content in ({f"{i}.jpg": data} | {k: v.encode() for k, v in note.items()}).items():
                    info = tarfile.TarInfo(member)
                    info.size = len(content)
                    tar.addfile(info, io.BytesIO(content))
    found = splits(tmp_path / "shards")
    assert (contents(found.train), contents(found.val)) == divided(pairs)


def test_wrong_sources_are_named(tmp_path):
    tree(tmp_path, "text/notes.md", "one/1.jpg", "bad.parquet")
    shutil.make_archive(tmp_path / "packed", "gztar", tmp_path / "one")
    problems = {"nowhere": "does not exist", "text": "found no samples", "one": "needs two"}
    for name, message in (problems | {"bad.parquet": "as Parquet", "packed.tar.gz": "gunzip"}).items():
        with pytest.raises(UsageError, match=message):
            splits(tmp_path / name)


def test_real_flowers_and_cifar(real_data):
    flowers, cifar = splits(real_data / "flowers"), splits(real_data / "cifar10")
    assert (len(flowers.train), len(flowers.val), len(flowers.classes)) == (800, 200, 5)
    assert (len(cifar.train), len(cifar.val), len(cifar.test), len(cifar.classes)) == (18_000, 2_000, 2_000, 10)
    assert ImageSet(cifar.test, lambda image: {"size": image.size})[1999]["size"] == (32, 32)
    photos = splits(real_data / "biq2021")
    assert (len(photos.train), len(photos.val), len(photos.test), photos.labelled) == (360, 40, 150, False)
