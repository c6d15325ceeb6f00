"""Tars, zip files, patterns and data set repositories."""

import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import picture
from layouts import content, folder, samples_of, splits, tar, utterances, wav, zipped

from common.errors import UsageError
from readers.images import ImageSet


def read(source, **columns):
    return {content(sample): sample.label for sample in samples_of(source, **columns)}


def salvaged(path):
    with pytest.raises(UsageError, match=r"shard\.tar .*copy it again, or add --max_skipped 1"):
        splits(path)
    return set(map(content, splits(path, max_skipped=1).everything))


@pytest.fixture(params=[tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
def shard(tmp_path, request):
    """A tar of 40 pictures, its bytes, and its members."""
    path = tar(tmp_path / "shard.tar", [f"{i}.jpg" for i in range(40)], format=request.param)
    with tarfile.open(path) as archive:
        return path, bytearray(path.read_bytes()), archive.getmembers()


def test_a_whole_tar_gets_no_warning(shard, capsys):
    assert splits(shard[0]).files == 40 and "warning" not in capsys.readouterr().out


@pytest.mark.parametrize("damage", ["cut between members", "cut in a header", "zeroed end", "zeroed middle"])
def test_a_cut_or_zeroed_tar_is_refused_unless_the_rest_is_asked_for(shard, capsys, damage):
    path, data, members = shard
    start, end = members[20].offset, members[30].offset if damage == "zeroed middle" else len(data)
    data[start:end] = {"cut between members": b"", "cut in a header": data[start : start + 99]}.get(
        damage, bytes(end - start)
    )
    path.write_bytes(data)
    rest = {f"{i}.jpg" for i in range(40) if i < 20 or (i >= 30 and damage == "zeroed middle")}
    assert salvaged(path) == rest
    assert f"warning: {path}" in capsys.readouterr().out


def test_a_tar_cut_within_a_member_is_refused(shard):
    path, data, members = shard
    path.write_bytes(data[: members[20].offset_data + 2])
    with pytest.raises(UsageError, match=r"shard\.tar is cut short"):
        read(path)


@pytest.mark.parametrize("number", [0, 17, 39])
def test_one_bad_header_is_refused_or_costs_one_sample(shard, capsys, number):
    path, data, members = shard
    data[members[number].offset_data - 512 + 3] ^= 1
    path.write_bytes(data)
    assert salvaged(path) == {f"{i}.jpg" for i in range(40) if i != number}
    assert f"warning: {path} is damaged" in capsys.readouterr().out


def test_a_copy_that_tar_stored_as_a_link_is_a_sample(tmp_path):
    (folder(tmp_path / "set", ["a.jpg"]) / "b.jpg").hardlink_to(tmp_path / "set/a.jpg")
    with tarfile.open(tmp_path / "x.tar", "w") as archive:
        archive.add(tmp_path / "set", ".")
    assert list(map(content, samples_of(tmp_path / "x.tar"))) == ["a.jpg", "a.jpg"]


@pytest.mark.parametrize(
    ("members", "expected"),
    [
        ({"s.1.jpg": "a", "s.1.cls": "x", "s.2.jpg": "b", "s.2.cls": "y"}, {"a": "x", "b": "y"}),
        ({"0.jpg": "a", "0.seg.png": "m", "0.normals.png": "n", "0.cls": "x"}, {"a": "x"}),
        ({"0.input.jpg": "a", "0.output.cls": "x"}, {"a": "x"}),
        ({"0.jpg": "a", "0.jpg.json": '{"class": "x"}'}, {"a": "x"}),
        ({"s.1.jpg": "a", "s.2.jpg": "b"}, {"a": None, "b": None}),
        (
            {"0.jpg": "a", "0.json": "", "1.jpg": "b", "1.json": "[" * 9999, "2.jpg": "c", "2.cls": "x"},
            {"a": None, "b": None, "c": "x"},
        ),
    ],
)
def test_parts_pair_with_their_sample(tmp_path, members, expected):
    assert read(tar(tmp_path / "x.tar", members)) == expected


def test_parts_that_could_pair_either_way_are_refused(tmp_path):
    path = tar(tmp_path / "x.tar", {"0.left.jpg": "a", "0.right.jpg": "b", "0.cls": "x"})
    with pytest.raises(UsageError, match=r"0\.left\.jpg, 0\.right\.jpg.*--file_column"):
        read(path)
    assert read(path, file_column="right.jpg") == {"b": "x"}


def test_shards_that_each_hold_one_class(tmp_path):
    for number, label in enumerate("ab"):
        tar(tmp_path / f"{number}.tar", [f"{label}/1.jpg"])
    assert read(tmp_path) == {"a/1.jpg": "a", "b/1.jpg": "b"}


@pytest.mark.parametrize("packed", [False, True])
def test_statistics_are_no_shards(tmp_path, packed):
    for shard in ("00000", "00001"):
        files = {f"{shard}0001.jpg": shard, f"{shard}0001.json": json.dumps({"caption": "a"})}
        tar(tmp_path / f"{shard}.tar", files) if packed else folder(tmp_path / shard, files)
        pq.write_table(pa.table({"key": [f"{shard}0001"], "status": ["success"]}), tmp_path / f"{shard}.parquet")
    assert read(tmp_path) == {"00000": None, "00001": None}


def test_braces(tmp_path):
    for name in ("train-008", "train-009", "train-010", "train-011", "val-009"):
        tar(tmp_path / f"{name}.tar", {"0.jpg": name})
    assert list(read(tmp_path / "train-{008..010}.tar")) == ["train-008", "train-009", "train-010"]
    assert list(map(content, splits(tmp_path / "{train,val}-*9.tar").val)) == ["val-009"]
    with pytest.raises(UsageError, match=r"train-012\.tar does not exist"):
        read(tmp_path / "train-{008..012}.tar")
    with pytest.raises(UsageError, match="more than the limit"):
        read(tmp_path / "{0..999999999999}{0..9}.tar")


def test_a_zip_is_read_in_place_and_one_bad_member_costs_one_sample(tmp_path):
    good = picture(tmp_path / "1.jpg").read_bytes()
    path = zipped(tmp_path / "x.zip", {"a/1.jpg": good, "b/1.jpg": good})
    data = bytearray(path.read_bytes())
    data[100] ^= 0xFF
    path.write_bytes(data)
    pictures = ImageSet(samples_of(path), lambda image: {"size": image.size}, ["a", "b"])
    assert pictures[1] == {"size": (48, 40), "label": 1}
    with pytest.raises(Exception, match=r"x\.zip/a/1\.jpg"):
        pictures[0]
    path.write_bytes(data[:-30])
    with pytest.raises(UsageError, match=r"x\.zip.*cut short"):
        read(path)


def card(**subsets):
    lines = ["---", "configs:"]
    for name, files in subsets.items():
        lines += [f"- config_name: {name}", "  data_files:"]
        lines += [f"  - split: {split}\n    path: {path}" for split, path in files.items()]
    return "\n".join([*lines, "---\n"])


@pytest.fixture
def repository(tmp_path):
    root = folder(
        tmp_path / "repo", {"README.md": card(en={"train": "a.parquet", "dev": "b.parquet"}, de={"train": "c.parquet"})}
    )
    for name in "abc":
        pq.write_table(pa.table({"image": [name.encode()]}), root / f"{name}.parquet")
    return root


def test_a_subset_of_a_repository(repository, capsys):
    found = splits(f"{repository}:en")
    assert (list(map(content, found.train)), list(map(content, found.val))) == (["a"], ["b"])
    assert list(read(repository)) == ["a", "b", "c"] and "the subsets en, de as one" in capsys.readouterr().out


def test_a_repositorys_errors_give_their_cause(repository):
    with pytest.raises(UsageError, match=r"has no subset fr\. Name one of en, de"):
        read(f"{repository}:fr")
    (repository / "c.parquet").write_text("this is damaged")
    with pytest.raises(UsageError, match="Parquet magic bytes"):
        read(f"{repository}:de")


def test_a_repository_of_sound_files_needs_no_torchcodec(tmp_path):
    files = {"README.md": card(en={"train": "one/*", "validation": "two/*"})}
    for name in ("one", "two"):
        files |= {f"{name}/a.wav": wav(tmp_path), f"{name}/metadata.csv": f"file_name,text\na.wav,{name}\n"}
    found = utterances(f"{folder(tmp_path / 'repo', files)}:en")
    assert [(each.split, each.text) for each in found] == [("train", "one"), ("val", "two")]
    assert found[0].open().read() == wav(tmp_path)
