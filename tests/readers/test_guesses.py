"""A guess may name things. If it would drop, relabel or re-pair samples, it is refused, and a flag settles it."""

import random
import time
from dataclasses import replace

import pytest
from layouts import content, folder, samples_of, splits, tar, zipped

from common.config import RunConfig
from common.errors import UsageError
from readers.images import IMAGE_EXTENSIONS
from readers.layout import split_of_shard
from readers.reading import recording
from readers.sources import read_source
from readers.splits import index_splits, load_validation


def files(*folders, count=3, ending="jpg"):
    return [f"{name}/{number}.{ending}" for name in folders for number in range(count)]


def meanings(source, **flags):
    return {content(sample): (sample.split, sample.label) for sample in samples_of(source, **flags)}


def refusal(source, **flags):
    with pytest.raises(UsageError) as error:
        splits(source, **flags)
    assert "\n" not in str(error.value)
    return str(error.value)


# Folders


@pytest.mark.parametrize(
    "folders",
    [
        ["bus/city", "car/van", "train/steam", "train/diesel"],
        ["development", "training", "marketing"],
        ["train", "test", "cat"],
        ["train", "test", "test_tube"],
        ["train/day", "test/day", "cat/day"],
    ],
    ids=" ".join,
)
def test_classes_that_are_named_like_splits(tmp_path, folders):
    names = files(*folders)
    data = folder(tmp_path / "data", names)
    folder(data, {".list.csv": "file\n" + "\n".join(names)})
    for source in (data, zipped(tmp_path / "a.zip", names), data / ".list.csv"):
        assert "--splits folders" in refusal(source) and "--splits none" in refusal(source, labels="folders")
    assert meanings(data, splits="none") == {name: (None, name.split("/")[0]) for name in names}
    assert "train" in {split for split, _ in meanings(data, splits="folders").values()}
    assert len(read_source(str(data), IMAGE_EXTENSIONS, cfg=RunConfig())) == len(names)  # for --predict


def test_splits_that_are_not_there_are_refused(tmp_path):
    assert "has found no folder" in refusal(folder(tmp_path, files("a", "b")), splits="folders")


@pytest.mark.parametrize(
    "names",
    [
        files("ok", "no_label", "torn_label"),
        files("ok", "torn_label", ending="png"),
        files("train", "mask", ending="png"),
        ["photos/a.jpg", "labels/b.jpg"],
        [*files("gear", count=5), "gear/ski.jpg", "gear/ski_mask.jpg", "hats/0.jpg"],
    ],
    ids=range(5),
)
def test_samples_that_are_named_like_masks(tmp_path, names):
    assert "--labels folders" in refusal(folder(tmp_path, names))
    assert meanings(tmp_path, labels="folders") == {name: (None, name.split("/")[0]) for name in names}


@pytest.mark.parametrize(("odd", "others"), [("-1", ["0", "1"]), ("no_label", ["ok", "torn"])])
def test_a_label_that_may_mean_none(tmp_path, odd, others):
    names = [f"{label}/{label}{i}.jpg" for label in (odd, *others) for i in range(2)]
    assert f"--no_label none, or else --no_label {odd}" in refusal(folder(tmp_path, names))
    assert {label for _, label in meanings(tmp_path, no_label=None).values()} == {odd, *others}
    assert {label for _, label in meanings(tmp_path, no_label=odd).values()} == {None, *others}


def test_any_label_can_mean_none(tmp_path):
    folder(tmp_path, {"x.csv": "file,label\na.jpg,?\nb.jpg,-1\nc.jpg,7\n"})
    assert [sample.label for sample in samples_of(tmp_path / "x.csv", no_label="?")] == [None, "-1", "7"]


@pytest.mark.parametrize(("pack", "name"), [(tar, "set.tar"), (zipped, "set.zip")])
def test_packed_samples_beside_previews(tmp_path, pack, name):
    previews = [f"preview{i}.jpg" for i in range(10)]
    pack(folder(tmp_path, previews) / name, [f"{i}.jpg" for i in range(50)])
    assert f"10 loose files, and others in {name}. Give --data" in refusal(tmp_path)
    assert len(samples_of(tmp_path / name)) == 50
    pack(tmp_path / name, [f"backup/{each}" for each in previews])
    assert list(meanings(tmp_path)) == previews


def test_a_shards_split_is_its_last_such_word():
    names = ["bullet_train-dev-000.tar", "dev_kit-train-0.tar", "test/training_shoes-0.tar", "train-a_evaluation-0.tar"]
    assert list(map(split_of_shard, names)) == ["val", "train", "test", "train"]


WORDS = ["train", "test", "val", "training", "mask", "masks", "labels", "torn_label", "part_1", "part_2", "cat", "bus"]


@pytest.mark.parametrize("seed", range(150))
def test_no_file_of_a_random_tree_is_lost(tmp_path, seed):
    """Each is a sample of its class, unless all the classes' names are those of splits or of parts."""
    rng = random.Random(seed)
    classes, divided = rng.sample(WORDS, rng.randint(2, 5)), rng.random() < 0.5
    wrapper, below = rng.choice(["", "set/"]), rng.choice([[""], [""], ["day/", "night/"]])
    same_names, truth = rng.random() < 0.5, {}
    for split in ("train", "val") if divided else (None,):
        for label in classes:
            for inner in below:
                for number in range(rng.randint(1, 3)):
                    stem = number if same_names else len(truth)
                    truth[f"{wrapper}{split + '/' if split else ''}{label}/{inner}{stem}.jpg"] = (split, label)
    try:
        found = meanings(folder(tmp_path, list(truth)))
    except UsageError as error:
        assert "--splits none" in str(error) or "--labels folders" in str(error)
        found = meanings(tmp_path, labels="folders", splits="auto" if divided else "none")
        assert found == truth
    assert found.keys() == truth.keys()
    are_splits = not divided and set(classes) <= {"train", "test", "val", "training"}
    if not are_splits and not set(classes) <= {"part_1", "part_2"}:
        assert found == truth
    assert "unused" not in {split for split, _ in found.values()}


# Lists and tables within a folder


@pytest.mark.parametrize("place", ["", "meta/", "lists/v1/"])
@pytest.mark.parametrize("spelling", ["{label}/{stem}", "{stem}", "images/{label}/{stem}.jpg {number}"])
def test_lists_divide_class_folders(tmp_path, place, spelling):
    def lines(*numbers):
        rows = [{"label": label, "stem": f"{label}{i}", "number": ord(label)} for label in "ab" for i in numbers]
        return "\r\n".join(spelling.format(**row) for row in rows)

    folder(tmp_path, [f"images/{label}/{label}{i}.jpg" for label in "ab" for i in range(4)])
    folder(tmp_path, {f"{place}train.txt": lines(0, 1), f"{place}val.txt": lines(2)})
    wanted = ["train", "train", "val", "unused"]
    assert meanings(tmp_path) == {f"images/{c}/{c}{i}.jpg": (wanted[i], c) for c in "ab" for i in range(4)}
    assert {split for split, _ in meanings(tmp_path, splits="none").values()} == {None}


@pytest.mark.parametrize("names", [("train1", "val1", "train2", "val2"), ("a/train", "a/val", "b/train", "b/val")])
@pytest.mark.parametrize("classes", ["a", "ab"])
def test_several_sets_of_lists_need_a_choice(tmp_path, names, classes):
    folder(tmp_path, [f"images/{classes[i % len(classes)]}/p{i}.jpg" for i in range(6)])
    rows = ["p0 p1 p2 p3 p4", "p5", "p1 p2 p3 p4 p5", "p0"]
    folder(tmp_path, {f"{name}.txt": each.replace(" ", "\n") for name, each in zip(names, rows, strict=True)})
    assert "into several splits" in refusal(tmp_path)
    found = splits(tmp_path / f"{names[2]}.txt", val_data=str(tmp_path / f"{names[3]}.txt"), files_dir=str(tmp_path))
    assert (len(found.train), list(map(content, found.val))) == (5, ["images/a/p0.jpg"])


def test_a_table_that_lists_all_files_is_read(tmp_path):
    folder(folder(tmp_path, files("images")), {"notes.txt": "some words\n", "prices.csv": "item,price\nhat,3\n"})
    assert {label for _, label in meanings(tmp_path).values()} == {None}
    folder(tmp_path, {"docs/my list.csv": "id;label\n0;cat\n1;dog\n2;cat\nTotal;3\n"})
    assert meanings(tmp_path) == {f"images/{i}.jpg": (None, label) for i, label in enumerate(["cat", "dog", "cat"])}


@pytest.mark.parametrize(
    "tables",
    [
        {"a.csv": "file,label\n0.jpg,cat\n1.jpg,dog\n"},
        {"a.csv": "file,breed\n0.jpg,cat\n1.jpg,dog\n2.jpg,cat\n"},
        dict.fromkeys(["a.csv", "b.csv"], "file,label\n0.jpg,cat\n1.jpg,dog\n2.jpg,cat\n"),
        {"a.csv": "file,label\n0.jpg,cat\n1.jpg,dog,big\n2.jpg,cat\n"},
        {"a.csv/partition.txt": "0.jpg 0\n1.jpg 1\n2.jpg 2\n"},
        {"a.csv": "file,label\n0.jpg,caf\xe9\n".encode("cp1252")},
    ],
    ids=["some files", "no known column", "two", "ragged", "no header", "unreadable"],
)
def test_any_other_table_that_lists_them_is_refused(tmp_path, tables):
    message = refusal(folder(folder(tmp_path, files("images")), tables))
    assert "a.csv" in message and "--labels none" in message
    assert len(meanings(tmp_path, labels="none")) == 3


@pytest.mark.parametrize("folders", [["images"], ["cat", "dog"]])
def test_a_list_of_validation_files_is_not_trained_on(tmp_path, folders):
    folder(folder(tmp_path, files(*folders)), {"val.txt": f"{folders[0]}/1.jpg\n"})
    assert refusal(tmp_path).endswith("To go without, add --splits none.")


def test_a_run_that_has_begun_goes_on_with_its_guesses(tmp_path, capsys):
    data = folder(tmp_path / "data", files("train/steam", "train/diesel", "bus/city"))
    run = folder(tmp_path / "run", {"checkpoints/step-1/manifest.json": "{}"})
    cfg = RunConfig(data=str(data), output_dir=str(run))
    assert index_splits(cfg, IMAGE_EXTENSIONS, list).classes == ["diesel", "steam"]
    assert "a new one would be refused" in capsys.readouterr().out
    for changes in ({"accept_changes": True}, {"list_data": "x.csv"}):
        with pytest.raises(UsageError, match="--splits"):
            index_splits(replace(cfg, **changes), IMAGE_EXTENSIONS, list)


def test_tables_that_only_seem_to_list_numbered_files(tmp_path):
    curve = "epoch,loss\n0,0.5\n1,0.25\n2,0.125\n"
    tables = {"logs/train.csv": curve, "logs/val.csv": curve, "classes.txt": "0 cat\n1 dog\n2 fox\n"}
    tables |= {"LICENSE.txt": "0.jpg by A\n1.jpg by B\n2.jpg by C\n", "boxes.txt": "0.jpg;1;2\n1.jpg;3;4\n2.jpg;5;6\n"}
    assert set(meanings(folder(folder(tmp_path, files("images")), tables)).values()) == {(None, None)}


def test_lists_beside_a_table_of_labels_or_split_folders(tmp_path):
    lists = {"train.txt": "0\n1\n", "val.txt": "2\n", "test.txt": "", "labels.csv": "id,label\n0,a\n1,b\n2,a\n"}
    found = meanings(folder(folder(tmp_path / "flat", files("images")), lists))
    assert list(found.values()) == [("train", "a"), ("train", "b"), ("val", "a")]
    lists = {"train.txt": "train/a/0.jpg\ntrain/b/0.jpg\n", "val.txt": "train/a/1.jpg\n"}
    found = meanings(folder(folder(tmp_path / "deep", files("test/a", "train/a", "train/b", count=2)), lists))
    assert [split for split, _ in found.values()] == ["test", "test", "train", "val", "train", "unused"]


def test_a_table_of_labels_leaves_the_folders_their_splits(tmp_path):
    table = {"labels.csv": "file,label\ntrain/0.jpg,a\nval/0.jpg,b\n"}
    found = meanings(folder(folder(tmp_path, files("train", "val", count=1)), table))
    assert list(found.values()) == [("train", "a"), ("val", "b")]


def test_a_table_beside_class_folders(tmp_path):
    names = files("mon", "tue", count=2)

    def table(column, cells):
        rows = "".join(f"{name},{cell}\n" for name, cell in zip(names, cells.split(), strict=True))
        return folder(folder(tmp_path, names), {"info.csv": f"file,{column}\n{rows}"})

    by_folder = {name: (None, name[:3]) for name in names}
    assert meanings(table("label", "1 1 2 2")) == meanings(table("lens", "a b a b")) == by_folder
    assert "--labels folders" in refusal(table("label", "cat dog cat dog"))
    assert "--labels folders" in refusal(table("label", "cat cat cat cat"))
    assert meanings(tmp_path, labels="folders") == by_folder
    assert list(meanings(table("split", "train val train val")).values()) == [
        (split, day) for day in ("mon", "tue") for split in ("train", "val")
    ]


@pytest.mark.parametrize(
    ("column", "cells", "wanted"),
    [
        ("is_valid", "False TRUE false", "train val train"),
        ("is_test", "0 0 1", "train train test"),
        ("is_train", "yes no yes", "train val train"),
        ("is_valid", "1 1 1", "None None None"),
        ("is_valid", "1 1 0", "--split_column"),
        ("partition", "0 1 2", "write train, val or test"),
    ],
)
def test_a_column_that_marks_a_split(tmp_path, column, cells, wanted):
    rows = "".join(f"{i}.jpg,{cell}\n" for i, cell in enumerate(cells.split()))
    source = folder(tmp_path, {"x.csv": f"file,{column}\n{rows}"}) / "x.csv"
    if len(wanted.split()) == 3:
        assert [str(sample.split) for sample in samples_of(source)] == wanted.split()
    else:
        assert wanted in refusal(source)
    assert {sample.split for sample in samples_of(source, splits="none")} == {None}


def test_labels_that_differ_only_in_case(tmp_path):
    data = folder(tmp_path / "data", files("train/daisy", "train/rose", "val/Daisy", "val/Rose"))
    assert "'Daisy' and 'daisy' differ only in letter case" in refusal(data)
    with pytest.raises(UsageError, match="letter case"):
        load_validation(RunConfig(val_data=str(data / "val")), IMAGE_EXTENSIONS, list, classes=["daisy", "Rose"])
    for labels, allowed in [("a A b", True), ("cat Cat dog", False)]:
        rows = "".join(f"{i}.jpg,{label}\n" for i, label in enumerate(labels.split() * 4))
        folder(folder(tmp_path, [f"{i}.jpg" for i in range(12)]), {"x.csv": f"file,label\n{rows}"})
        assert len(splits(tmp_path / "x.csv").classes) == 3 if allowed else "case" in refusal(tmp_path / "x.csv")


def test_a_file_with_two_labels(tmp_path):
    folder(folder(tmp_path, ["a.jpg", "b.jpg"]), {"x.csv": "file,label\na.jpg,cat\nb.jpg,dog\na.jpg,dog\n"})
    assert "a.jpg is listed as 'cat' and as 'dog'" in refusal(tmp_path / "x.csv")
    assert splits(tmp_path / "x.csv", labels="none").files == 3


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("a.png  1.0     mono\nb.png  2.5     stereo\n", ["1.0", "2.5"]),
        ("a.png  1.5   mono\nb.png  10.25 stereo\n", ["1.5", "10.25"]),
        ("file   kind    label\na.png  mono    hot dog\nb.png  stereo  cat\n", ["hot dog", "cat"]),
        ("a.png   hot dog\nb.png   cat\n", ["hot dog", "cat"]),
        ("a.png red fox\nb.png grey  wolf\nc.png red fox\n", ["red fox", "grey  wolf", "red fox"]),
    ],
)
def test_columns_that_are_aligned_with_spaces(tmp_path, text, labels):
    assert [sample.label for sample in samples_of(folder(tmp_path, {"x.txt": text}) / "x.txt")] == labels


def test_every_sidecar_is_watched(tmp_path, monkeypatch):
    monkeypatch.setattr("readers.reading._MOST_LOOSE_FILES", 4)
    folder(folder(tmp_path, files("a", count=20)), {f"a/{i}.cls": str(i % 2) for i in range(20)})
    with recording() as record:
        samples_of(tmp_path)
    assert {str(tmp_path / f"a/{i}.cls") for i in range(20)} <= record.stamps.keys()


def test_a_moved_manifest_takes_linear_time_and_one_store(tmp_path):
    def seconds(count):
        names = files(*(f"pics/{number}" for number in range(count)), count=1)
        root = folder(tmp_path / str(count), names)
        folder(root, {"x.csv": "file\n" + "".join(f"/gone/{name}\n" for name in names)})
        began = time.process_time()
        found = read_source(str(root / "x.csv"), IMAGE_EXTENSIONS), splits(root / "x.csv").train
        assert list(map(content, found[0])) == names and len(found[1].stores) == 1
        return time.process_time() - began

    assert seconds(2000) < 30 * max(seconds(200), 0.03)
