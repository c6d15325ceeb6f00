"""Splits that do not flatter: a test split chooses nothing, groups stay whole, and copies do not count."""

import random
import shutil
from collections import Counter, defaultdict

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import table
from layouts import content, folder, listed, splits, tar, zipped

import train_moe
from common.config import RunConfig
from common.errors import UsageError
from common.hardware import make_accelerator
from common.run import Run, Shuffled
from readers import copies, groups
from readers.images import IMAGE_EXTENSIONS
from readers.index import Index, as_column, as_texts
from readers.samples import Files, Sample
from readers.splits import index_splits, load_validation, with_labels
from readers.video import VIDEO_EXTENSIONS
from recipes.evidence import identify


def photos(*parts, count=10):
    return [f"{part}/{label}/{part}{label}{i}.jpg" for part in parts for label in "ab" for i in range(count)]


def tops(samples):
    return dict(Counter(sample.name.split("/")[0] for sample in samples))


def names(samples):
    return sorted(sample.name for sample in samples)


def verdict_groups(samples):
    return identify(samples, range(len(samples)))["groups"]


def manifest(root, header, rows):
    """Each row starts with its file."""
    folder(root, [row[0] for row in rows])
    return folder(root, {"metadata.csv": "\n".join([header, *(",".join(map(str, row)) for row in rows)])})


# The test split


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (("train", "test"), [{"train": 18}, {"train": 2}, {"test": 20}]),
        (("train", "val", "test"), [{"train": 20}, {"val": 20}, {"test": 20}]),
        (("val", "test"), [{"val": 18}, {"val": 2}, {"test": 20}]),
    ],
)
def test_a_test_split_neither_trains_nor_chooses(tmp_path, parts, expected):
    found = with_labels(splits(folder(tmp_path, photos(*parts))))
    assert [tops(found.train), tops(found.val), tops(found.test)] == expected
    assert {limit.split: limit.size for limit in found.limits()}["test"] == 20
    cfg = RunConfig(data=str(tmp_path), output_dir="nowhere")
    assert tops(load_validation(cfg, IMAGE_EXTENSIONS, list)) == {"test": 20}


def test_nor_does_one_that_val_data_brings_or_names(tmp_path):
    data, other = folder(tmp_path / "data", photos("train", "test")), folder(tmp_path / "other", photos("val", "test2"))
    both = splits(data, val_data=str(other))
    assert (tops(both.val), tops(both.test), tops(both.unused)) == ({"val": 20}, {"test2": 20}, {"test": 20})
    assert tops(splits(data, val_data=str(other / "val")).test) == {"test": 20}
    named = splits(data / "train", val_data=f"{data}/test/")
    assert (len(named.train), len(named.val), len(named.test)) == (18, 2, 20)
    before = splits(data / "train", val_data=f"{data}/test/", test_split="val")
    assert (len(before.train), len(before.val), len(before.test)) == (20, 20, 0)
    with pytest.raises(UsageError, match="same as --data"):
        splits(data, val_data=f"{other}/../data/")


def test_a_test_split_without_labels_is_unused(tmp_path):
    found = splits(folder(tmp_path, [*photos("train"), "test/0.jpg", "test/1.jpg"]))
    assert not found.test and tops(found.unused) == {"test": 2}


@pytest.fixture
def launch(tmp_path):
    """Each call is a launch on tmp_path/data, which saves a checkpoint one step further."""
    steps = iter(range(1, 99))

    def launch(**settings):
        settings = {"data": str(tmp_path / "data"), "output_dir": str(tmp_path / "run"), "workers": 0} | settings
        cfg = RunConfig(**settings, max_steps=99, stop_at=next(steps), batch_size=1)
        with Run(cfg, make_accelerator(cfg)) as run:
            found = index_splits(cfg, IMAGE_EXTENSIONS, list)
            run.start(Shuffled([{}] * len(found.train)), found, metric="none", state={})
            for _ in run.steps():
                run.advance(lr=0.0, loss=1.0)
                run.checkpoint()
        return found

    return launch


def test_a_resume_gives_no_verdict_on_another_test_split(tmp_path, launch):
    data = folder(tmp_path / "data", photos("train", "val", "test"))
    launch()
    (data / "test").rename(tmp_path / "away")
    with pytest.raises(UsageError, match="the test data is missing"):
        launch(accept_changes=True)
    launch(output_dir=str(tmp_path / "without"))
    (tmp_path / "away").rename(data / "test")
    with pytest.raises(UsageError, match="the test data is new"):
        launch(output_dir=str(tmp_path / "without"), accept_changes=True)
    (data / "test/a/testa0.jpg").rename(data / "train/a/testa0.jpg")
    with pytest.raises(UsageError, match=r"train on what was held out: train/a/testa0\.jpg"):
        launch(accept_changes=True)
    (data / "train/a/testa0.jpg").unlink()
    with pytest.raises(UsageError, match="the test data had 20 files, now 19"):
        launch()
    assert len(launch(accept_changes=True).test) == 19


# Groups


@pytest.mark.parametrize(
    "name",
    [
        "{label}/clip{label}{video}_frame_{frame:04}.jpg",
        "{label}/clip{video}_frame_{frame:04}.jpg",
        "{label}/video{video}_{frame}.png",
        "{label}/walk {video}.mp4-{frame}.jpg",
        "{label}/vid{video}/{frame:06}.jpg",
        "{label}/vid{video}/frames/img_{frame}.jpg",
        "{label}/walk{video}/{frame:05}.jpg",
        "{label}/walk{video}/frame{frame}.jpg",
    ],
)
def test_a_videos_frames_stay_together(tmp_path, capsys, name):
    cases = [(label, video, frame) for label in "ab" for video in range(10) for frame in range(6)]
    videos = {name.format(label=label, video=video, frame=frame): (label, video) for label, video, frame in cases}
    found = splits(folder(tmp_path, list(videos)))
    held = Counter(videos[sample.name] for sample in found.val)
    assert list(held.values()) == [6, 6] and {label for label, _ in held} == {"a", "b"}
    assert len(set(verdict_groups(found.val))) == 2 and "keeping videos together" in capsys.readouterr().out


def test_a_video_stays_whole_across_class_folders(tmp_path):
    files = [f"{'ab'[frame // 3]}/clip{video}_frame_{frame}.jpg" for video in range(10) for frame in range(6)]
    assert len({sample.name[2:8] for sample in splits(folder(tmp_path, files)).val}) == 1


@pytest.mark.parametrize(
    "name",
    [
        "{label}/IMG_{i:04}.jpg",
        "{label}/image_{i:05}.jpg",
        "{label}/{label}.{i}.jpg",
        "{label}/{i:06}.jpg",
        "{label}/frame_{i}.jpg",
        "{label}/video_{i}.jpg",
        "{label}/covid19_{i}.jpg",
        "{label}_frame/{label}_frame_{i}.jpg",
        "{label}/10{part}CANON/IMG_{i:04}.jpg",
        "{label}/part_{part}/{within:04}.jpg",
    ],
)
def test_numbered_photos_are_no_video(tmp_path, capsys, name):
    files = [name.format(label=label, i=i, part=i // 5, within=i % 5) for label in ("cat", "dog") for i in range(30)]
    found = splits(folder(tmp_path, files))
    assert "videos" not in capsys.readouterr().out.replace(str(tmp_path), "")
    assert found.fingerprints() == splits(tmp_path, hold_out="files").fingerprints()
    assert len(set(verdict_groups(found.val))) == 6


@pytest.mark.parametrize("column", ["speaker", "Patient ID", "client_id", "subject"])
def test_a_column_of_people_needs_no_flag(tmp_path, column):
    rows = [(f"{person}-{i}.jpg", "ab"[i % 2], f"p{person}") for person in range(20) for i in range(4)]
    found = splits(manifest(tmp_path, f"file,label,{column}", rows))
    assert list(Counter(sample.name.split("-")[0] for sample in found.val).values()) == [4, 4]
    assert len(set(verdict_groups(found.val))) == 2
    before = splits(tmp_path, hold_out="files")
    assert len({sample.name.split("-")[0] for sample in before.val}) > 2 and not before.val.counts("group")


@pytest.mark.parametrize("who", [lambda i: 0, lambda i: i % 2, lambda i: i // 30, lambda i: min(i, 1)])
def test_groups_that_would_make_a_useless_share_are_divided(tmp_path, capsys, who):
    """One speaker, one for each class, two in all, and one beside a single sample."""
    found = splits(manifest(tmp_path, "file,label,speaker", [(f"{i}.jpg", "ab"[i % 2], who(i)) for i in range(60)]))
    assert found.val.counts("label") == {"a": 3, "b": 3} and len(set(verdict_groups(found.val))) == 6
    assert "would make no useful share" in capsys.readouterr().out


def test_a_share_of_groups_is_whole_of_use_and_leaves_every_class_in_training():
    rng, store, found = random.Random(0), Files(""), 0
    for _ in range(150):
        samples = []
        for group in range(rng.randint(2, 30)):
            labels = rng.sample("abcd", rng.choice([1, 1, 2]))
            size, name = rng.choice([1, 3, 10, 40]), rng.choice([None, f"g{group}", f"g{group}"])
            samples += [Sample(f"{group}-{i}", store, rng.choice(labels), group=name) for i in range(size)]
        index, count = Index.of(samples), max(1, len(samples) // 10)
        held = groups.hold_out_groups(index, index.column("group"), index.filled("name"), count, 0.4 * len(samples))
        if held is not None:
            found += 1
            val, train = index.take(held), index.take(~held)
            assert not val.counts("group").keys() & train.counts("group").keys()
            assert train.counts("label").keys() == index.counts("label").keys()
            assert count / 4 <= len(val) <= 0.4 * len(samples)
    assert found > 130


def test_groupings_merge_through_chains():
    speakers, recordings = ["c", "b", "b", "a", "d", None, None], ["x", "x", "y", "y", None, "z", None]
    assert as_texts(groups.merged([as_column(speakers), as_column(recordings)])) == [*"aaaadz", None]


def test_the_parts_of_a_recording_are_one_group_in_the_verdict(tmp_path):
    rows = [(f"{i}.mp4", start, start + 1, "val" if i < 3 else "train") for i in range(8) for start in range(4)]
    found = splits(manifest(tmp_path, "file,start,end,split", rows), VIDEO_EXTENSIONS)
    assert Counter(verdict_groups(found.val)) == {"0.mp4": 4, "1.mp4": 4, "2.mp4": 4}


@pytest.mark.parametrize(("first", "count"), [(0, 12), (10, 3)])
def test_a_given_split_is_kept_and_judged_by_speaker_if_its_speakers_are_new(tmp_path, capsys, first, count):
    rows = [(f"t{i}.jpg", "train", i % 3) for i in range(12)] + [(f"v{i}.jpg", "val", first + i % 3) for i in range(12)]
    found = splits(manifest(tmp_path, "file,split,speaker", rows))
    assert len(found.val) == 12 and len(set(verdict_groups(found.val))) == count
    assert ("training and validation share the groups 0, 1, 2" in capsys.readouterr().out) == (first == 0)


def test_a_run_keeps_its_share_when_more_data_brings_other_groups(tmp_path, launch):
    rows = [(f"{person}-{i}.jpg", "ab"[i % 2], person) for person in range(10) for i in range(4)]
    manifest(tmp_path / "data", "file,label,patient", rows)
    before = launch().val
    rows += [(f"{person}-{i}.jpg", "ab"[i % 2], person) for person in range(30) for i in (4, 5)]
    manifest(tmp_path / "data", "file,label,patient", rows)
    assert names(launch(accept_changes=True).val) == [f"{before[0].group}-{i}.jpg" for i in range(6)]


# Copies


def parquet(path, files):
    """With the splits in a column."""
    cells = [{"bytes": data.encode(), "path": name} for name, data in files.items()]
    split, label = zip(*(name.split("/")[:2] for name in files), strict=True)
    pq.write_table(pa.table({"image": cells, "split": split, "label": label}), path, row_group_size=7)
    return path


def with_copies():
    files = {name: name for name in photos("train", "val", "test")}
    copied = {"val/a/vala1.jpg": "train/b/trainb2.jpg", "test/a/testa3.jpg": "train/a/traina0.jpg"}
    copied["test/b/testb4.jpg"] = "val/b/valb5.jpg"
    return files | copied, copied


@pytest.mark.parametrize(("pack", "ending"), [(folder, ""), (tar, ".tar"), (zipped, ".zip"), (parquet, ".parquet")])
def test_copies_in_a_given_split_do_not_count(tmp_path, capsys, pack, ending):
    files, copied = with_copies()
    source = pack(tmp_path / f"data{ending}", files)
    found = splits(source)
    assert (len(found.train), len(found.val), len(found.test)) == (20, 19, 18)
    assert sorted(map(content, found.unused)) == sorted(copied.values())
    assert len(set(map(content, found.everything))) == 57
    said = capsys.readouterr().out
    assert "1 validation samples have a copy in training" in said and "2 test samples have a copy" in said
    assert splits(source, hold_out="files").files == 60


def test_copies_are_listed_and_stay_out_of_later_scores(tmp_path, launch):
    files, copied = with_copies()
    data = folder(tmp_path / "data", files)
    expected = {f"{data}/{copy}": f"{data}/{original}" for copy, original in copied.items()}
    rows = listed(train_moe, tmp_path, "--data", data)
    assert {row["file"]: row["copy_of"] for row in rows if row["split"] == "unused"} == expected
    for _ in range(2):  # the second has a saved index
        launch()
        assert {row["file"]: row["copy_of"] for row in table(tmp_path / "run/copies.csv")} == expected
    cfg = RunConfig(val_data=str(data / "val"), output_dir=str(tmp_path / "run"))
    assert len(load_validation(cfg, IMAGE_EXTENSIONS, list)) == 19


def test_a_share_keeps_equal_files_together(tmp_path):
    files = {f"{label}/{i}{copy}.jpg": f"{label}{i}" for label in "ab" for i in range(30) for copy in ("", " (1)")}
    found = splits(folder(tmp_path, files))
    assert found.val.counts("label") == {"a": 6, "b": 6} and len(found.train) == 108
    assert not set(map(content, found.val)) & set(map(content, found.train))
    together = defaultdict(set)
    for group, sample in zip(verdict_groups(found.val), found.val, strict=True):
        together[group].add(content(sample))
    assert [len(each) for each in together.values()] == [1] * 6


def test_a_split_of_nothing_but_copies_is_never_scored(tmp_path):
    data = folder(tmp_path / "data", photos("train"))
    shutil.copytree(data / "train", data / "val")
    assert tops(splits(data).val) == {"train": 2}
    with pytest.raises(UsageError, match="every sample of --val_data has a copy"):
        splits(data / "train", val_data=str(data / "val"))
    with pytest.raises(UsageError, match="too few different files"):
        splits(folder(tmp_path / "same", dict.fromkeys(photos("train"), "x")))


def test_files_that_differ_in_one_byte_are_no_copies(tmp_path):
    blank = bytes(100_000)
    files = {f"val/{i}.bmp": blank[: 10_000 + i] + b"x" + blank[10_001 + i :] for i in range(3)}
    found = splits(folder(tmp_path, files | {"train/0.bmp": blank, "train/1.bmp": files["val/1.bmp"]}))
    assert names(found.unused) == ["val/1.bmp"]


@pytest.fixture
def opened(monkeypatch):
    files, real = set(), Files.open
    monkeypatch.setattr(Files, "open", lambda store, sample: files.add(sample.name) or real(store, sample))
    return files


def test_only_files_of_a_scored_samples_size_are_read(tmp_path, opened):
    files = {f"train/{i}.jpg": "x" * (1 + i // 2) for i in range(100)} | {"val/a.jpg": "xxx", "val/b.jpg": "y" * 99}
    assert names(splits(folder(tmp_path, files)).val) == ["val/b.jpg"]
    assert opened == {"val/a.jpg", "train/4.jpg", "train/5.jpg"}


def test_of_many_files_of_one_size_only_some_are_read_and_namesakes_first(tmp_path, capsys, monkeypatch, opened):
    monkeypatch.setattr(copies, "MOST_FILES", 20)
    files = {f"{'val' if i < 30 else 'train'}/{i}.bmp": f"{i:03}" for i in range(300)} | {"train/7.bmp": "007"}
    assert names(splits(folder(tmp_path, files)).unused) == ["val/7.bmp"]
    assert len(opened) == 20 and "left 281 files of equal sizes unread" in capsys.readouterr().out


def test_moved_data_is_divided_alike_where_the_search_was_cut_short(tmp_path, monkeypatch, launch):
    monkeypatch.setattr(copies, "MOST_FILES", 20)
    data = folder(tmp_path / "data", {f"{i}{copy}.jpg": "x" * i for i in range(1, 99) for copy in "ab"})
    before = launch()
    after = launch(data=str(data.rename(tmp_path / "moved")))
    assert before.copies and (names(before.train), names(before.val)) == (names(after.train), names(after.val))


def test_parquet_and_remote_shards_are_searched_whole_as_they_are_indexed(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "MOST_FILES", 0)
    files, _ = with_copies()
    assert len(splits(parquet(tmp_path / "data.parquet", files)).unused) == 3
    assert len(splits(f"file://{tar(tmp_path / 'data.tar', files)}").unused) == 3
