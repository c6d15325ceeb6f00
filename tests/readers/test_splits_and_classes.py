"""One way from names to splits and classes, whatever holds the files."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import content, folder, splits, tar, zipped

from common.config import RunConfig
from common.errors import UsageError
from readers.images import IMAGE_EXTENSIONS
from readers.sound import AUDIO_EXTENSIONS
from readers.sources import read_source
from readers.splits import load_validation
from readers.video import VIDEO_EXTENSIONS

LEFT_OUT = "not a sample"
FORMS = {"folder": lambda path, files: folder(path / "set", files)}
FORMS |= {"tar": lambda path, files: tar(path / "set.tar", files)}
FORMS |= {"zip": lambda path, files: zipped(path / "set.zip", files)}


def understood(source, extensions=IMAGE_EXTENSIONS):
    return {content(sample): (sample.split, sample.label) for sample in read_source(str(source), extensions)}


def two_classes(**folders):
    return {f"{name}/{label}/1.jpg": (split, label) for split, name in folders.items() for label in "xy"}


TREES = {
    "synonyms": two_classes(train="Training", test="Testing"),
    "dev": two_classes(train="train", val="DEV", test="test"),
    "years": two_classes(train="train2017", val="val2017"),
    "parts": two_classes(train="train-clean-100", val="dev-other"),
    "joined words": two_classes(train="TrainSet", test="testset"),
    "a shared prefix": two_classes(train="cars_train", test="cars_test"),
    "named twice": two_classes(train="seg_train/seg_train", test="seg_test/seg_test"),
    "wrapped, with a preview": two_classes(train="images/train", val="images/valid") | {"preview.jpg": (None, None)},
    "a wrapper below": two_classes(train="train/images", val="val/images"),
    "an old copy": two_classes(train="train", val="val", unused="train_old"),
    "classes above the splits": {f"{c}/{s}/1.jpg": (s, c) for c in ("cat", "dog") for s in ("train", "val")},
    "sports": {f"{name}/1.jpg": (None, name) for name in ("training", "testing", "running", "diving")},
    "stations": {f"{name}/1.jpg": (None, name) for name in ("train_station", "dev_board")},
    "masks beside pictures": {"train/images/1.jpg": ("train", None), "val/images/2.jpg": ("val", None)}
    | {"train/masks/1.png": LEFT_OUT, "val/masks/2.png": LEFT_OUT},
    "masks in a tree of their own": {"img/train/1.jpg": ("train", None), "img/val/2.jpg": ("val", None)}
    | {"annotations/train/1.png": LEFT_OUT, "annotations/val/2.png": LEFT_OUT},
    "masks within classes": {f"{c}/images/1.png": (None, c) for c in "ab"} | {"a/masks/1.png": LEFT_OUT},
    "masks by their ending": {"1.jpg": (None, None), "1_mask.png": LEFT_OUT, "ski_mask.jpg": (None, None)},
    "masks that say so": two_classes(train="train", test="test") | {"gt/x/1_mask.png": LEFT_OUT},
    "face masks": {"mask/1.jpg": (None, "mask"), "nomask/1.jpg": (None, "nomask")},
    "a class of masks": {f"{name}/1.jpg": (None, name) for name in ("masks", "hats", "gloves")},
    "photos and drawings": {"photos/1.jpg": (None, "photos"), "drawings/1.jpg": (None, "drawings")},
    "shard numbers": {"00000/000000007.jpg": (None, None), "00001/000010003.jpg": (None, None)},
    "named shards": {f"part_{n}/{c}/1.jpg": (None, c) for n, c in enumerate("ab")},
    "a memory card": {f"DCIM/{name}/1.jpg": (None, None) for name in ("100GOPRO", "101GOPRO", "104_PANA")},
    "numbered animals": {f"{name}/1.jpg": (None, name) for name in ("101_CATS", "102_DOGS")},
    "years without labels": {
        f"{name}2017/1.jpg": (name if name != "unlabeled" else None, None) for name in ("train", "val", "unlabeled")
    },
    "banknotes": {f"{name}/1.jpg": (None, name) for name in ("100EUROS", "200EUROS")},
    "pictures to predict": two_classes(train="seg_train", test="seg_test") | {"seg_pred/1.jpg": (None, None)},
    "a class alone in its split": {"train/test/1.jpg": ("train", "test"), "train/cat/1.jpg": ("train", "cat")}
    | {"val/test/1.jpg": ("val", "test"), "test/cat/1.jpg": ("test", "cat")},
    "numbered classes": {"00000/00000_00001.jpg": (None, "00000"), "00001/00000_00001.jpg": (None, "00001")},
    "digits": {"0/0.jpg": (None, "0"), "1/1.jpg": (None, "1")},
    "unlabelled": {"a/1.jpg": (None, "a"), "b/1.jpg": (None, "b"), "Unlabeled/1.jpg": (None, None)},
    "minus one": {"0/a.jpg": (None, "0"), "2/a.jpg": (None, "2"), "-1/a.jpg": (None, None)},
    "versions": {"1.1/a.jpg": (None, "1.1"), "1.10/a.jpg": (None, "1.10")},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", TREES)
def test_trees(tmp_path, name, form):
    source = FORMS[form](tmp_path, [*TREES[name], "__MACOSX/a/1.jpg", "a/._1.jpg"])
    assert understood(source) == {path: meaning for path, meaning in TREES[name].items() if meaning != LEFT_OUT}


@pytest.mark.parametrize(("suffix", "extensions"), [(".mp4", VIDEO_EXTENSIONS), (".wav", AUDIO_EXTENSIONS)])
def test_sound_and_video_alike(tmp_path, suffix, extensions):
    expected = {path.replace(".jpg", suffix): meaning for path, meaning in TREES["parts"].items()}
    assert understood(folder(tmp_path, list(expected)), extensions) == expected


NAMES = st.sampled_from(["cat", "dog", "NA", "007", "1.1", "1.10", "é b", "花", "test_tube", "x,y"])
SPELLINGS = st.sampled_from([("train", "val"), ("Training", "Validation"), ("train2014", "val2014"), ("TRAIN", "dev")])


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.sets(NAMES, min_size=2), SPELLINGS, st.sampled_from(["", "images/", "v1/raw/"]), st.randoms(), st.booleans())
def test_every_form_gives_the_same(tmp_path_factory, classes, spelling, wrapper, random, divided):
    root, rows = tmp_path_factory.mktemp("forms"), []
    for split in spelling if divided else [""]:
        for label in sorted(classes):
            place = f"{wrapper}{split}/{label}".replace("//", "/").lstrip("/")
            rows += [(f"{place}/{number}.jpg", label, split) for number in range(random.randint(2, 4))]
    random.shuffle(rows)
    names = [name for name, _, _ in rows]
    sources = [make(root, names) for make in FORMS.values()]
    sources.append(root / "set/list.tsv")
    sources[-1].write_text("file\tlabel\tsubset\n" + "".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")

    def summary(source):
        found = splits(source)
        return found.classes, *({content(sample): sample.label for sample in part} for part in (found.train, found.val))

    first, *others = map(summary, sources)
    assert others == [first] * 3 and first[0] == sorted(classes)
    assert first[1] | first[2] == {name: label for name, label, _ in rows}
    assert not divided or set(first[2]) == {name for name, _, split in rows if split == spelling[1]}


def test_a_flag_overrules_each_guess(tmp_path):
    folder(tmp_path, ["images/1.jpg", "images/2.jpg", "masks/1.png", "masks/2.png"])
    assert splits(tmp_path, labels="folders").classes == ["images", "masks"]
    folder(tmp_path / "days", ["monday/1.jpg", "tuesday/1.jpg"])
    assert splits(tmp_path / "days", labels="none").classes == []


TRAIN = [f"train/{label}/{label}{i}.jpg" for label in ("n1", "n2") for i in range(5)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("val/val_annotations.txt", "v0.jpg\tn2\t0\t5\nv1.jpg\tn1\t3\t9\n"),
        ("LOC_val_solution.csv", "ImageId,PredictionString\nv0,n2 1 2 3 4\nv1,n1 5 6 7 8\n"),
        ("val.txt", "images/v0.jpg n2\nimages/v1.jpg n1\n"),
        ("val.txt", "n2 v0.jpg\nn1 v1.jpg\n"),
        ("val.txt", "v0.jpg 17 n2\nv1.jpg 4 n1\n"),
        ("val.csv", 'Our labels\n\nfile;note;class\nv0.jpg;"a b";n2\nv1.jpg;;n1\n'),
        ("val.csv", "file,class,box\nv0.jpg,n2,1,2,3,4\nv1.jpg,n1,1,2,3,4,5,6,7,8\n"),
        ("val.csv", "file,class,x,y,x,y\nv0.jpg,n2,1,2,3,4\nv1.jpg,n1,5,6,7,8\n"),
        ("val.txt", 'v0.jpg,n2,"5 wide\nv1.jpg\tn1\n'),
        ("val.txt", "".join(f"gone{i}.jpg n1\n" for i in range(40)) + "v0.jpg n2\nv1.jpg n1\n"),
    ],
)
def test_annotations_label_a_flat_validation_split(tmp_path, name, text):
    folder(folder(tmp_path, [*TRAIN, "val/images/v0.jpg", "val/images/v1.jpg"]), {name: text})
    assert [(s.name, s.label) for s in splits(tmp_path).val] == [
        ("val/images/v0.jpg", "n2"),
        ("val/images/v1.jpg", "n1"),
    ]


def test_annotations_in_another_encoding_name_the_flag(tmp_path):
    folder(tmp_path, [*TRAIN, "val/images/v0.jpg", "val/images/v1.jpg"])
    folder(tmp_path, {"val.csv": "v0.jpg,n2,caf\xe9\nv1.jpg,n1,\n".encode("cp1252")})
    with pytest.raises(UsageError, match=r"val split has no labels.*--encoding cp1252"):
        splits(tmp_path)
    assert [s.label for s in splits(tmp_path, encoding="cp1252").val] == ["n2", "n1"]


@pytest.mark.parametrize("val", [["val/1.jpg"], ["val/images/1.jpg"], ["val/cat/1.jpg", "val/dog/1.jpg"]])
def test_a_split_that_could_only_score_0_gives_way_to_a_held_out_share(tmp_path, capsys, val):
    found = splits(folder(tmp_path, TRAIN + val), val_share=0.2)
    assert found.classes == ["n1", "n2"] and sorted(sample.label for sample in found.val) == ["n1", "n2"]
    assert [sample.name for sample in found.unused] == val and "warning: the val split has" in capsys.readouterr().out


def test_val_data_with_other_classes_is_refused(tmp_path):
    other = str(folder(tmp_path / "other", ["cat/1.jpg", "dog/1.jpg"]))
    with pytest.raises(UsageError, match="classes cat, dog, and training has n1, n2"):
        splits(folder(tmp_path / "data", TRAIN), val_data=other)
    with pytest.raises(UsageError, match="every score would be 0"):
        load_validation(RunConfig(val_data=other), IMAGE_EXTENSIONS, list, classes=["n1", "n2"])


def test_rows_that_go_unused_beside_val_data_are_counted(tmp_path, capsys):
    folder(tmp_path, {"all.csv": "file\ntrain/1.jpg\ntest/2.jpg\n", "train.csv": "file\ntrain/1.jpg\ntest/2.jpg\n"})
    other = str(folder(tmp_path / "other", ["3.jpg"]))
    assert len(splits(tmp_path / "all.csv", val_data=other, test_split="val").train) == 1
    assert "leaving out 1 files" in capsys.readouterr().out
    assert len(splits(tmp_path / "train.csv", val_data=other).train) == 2  # its name says what its rows are


@settings(derandomize=True, max_examples=25, deadline=None, database=None)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=12), st.sampled_from([0.1, 0.3]))
def test_a_held_out_share_divides_no_group(tmp_path_factory, sizes, share):
    rows = {f"{group}_{i}.jpg": group for group, size in enumerate(sizes) for i in range(size)}
    root = folder(tmp_path_factory.mktemp("groups"), list(rows))
    folder(root, {"metadata.csv": "file,Scene\n" + "".join(f"{name},{group}\n" for name, group in rows.items())})
    found = splits(root, group_column="scene", val_share=share)
    held = Counter(rows[sample.name] for sample in found.val)
    assert found.train and held and all(count == sizes[group] for group, count in held.items())
    assert len(found.train) + len(found.val) == len(rows) and len(found.val) <= share * len(rows) + max(sizes)


def test_flags_that_meet_no_column_are_refused_or_noted(tmp_path, capsys):
    folder(tmp_path, TRAIN)
    for flag in ("split_column", "group_column"):
        with pytest.raises(UsageError, match=f"no column 'x'. Check --{flag}"):
            splits(tmp_path, **{flag: "x"})
    splits(tmp_path, files_dir=str(tmp_path), rating_column="x")
    assert capsys.readouterr().out.count("has no effect") == 2
