"""A manifest saved by a spreadsheet, or on Windows, gives the same samples as a clean one."""

import csv
import io
import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import folder, samples_of

from common.errors import UsageError

CLEAN = "file_name,label\nimg/a.jpg,NA\nimg/é b.jpg,007\nimg/c.jpg,2\n"
EXPECTED = [("img/a.jpg", "NA"), ("img/é b.jpg", "007"), ("img/c.jpg", "2")]


def read(folder, content, name="list.csv", **columns):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return samples_of(folder if "metadata" in name else folder / name, **columns)


def pairs(samples):
    return [(sample.name, sample.label) for sample in samples]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", separator) for separator in (";", "\t", "|", ", ")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16")),
        *(CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", "\n,\n", ",,\n")),
        CLEAN.replace("file_name,label", " File Name , LABEL"),
        CLEAN.replace("/", "\\"),
        "Our photos, spring 2024, by site\n\n" + CLEAN,
        "Image\n" + CLEAN,
        CLEAN + "Total,3\n",
        f"```csv\n{CLEAN}```\n",
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("img/c", "file_name,label\nimg/c"),
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    assert pairs(read(tmp_path, content)) == EXPECTED


def test_windows_1252_needs_the_flag(tmp_path):
    with pytest.raises(UsageError, match="--encoding cp1252"):
        read(tmp_path, CLEAN.encode("cp1252"))
    assert pairs(read(tmp_path, CLEAN.encode("cp1252"), encoding="cp1252")) == EXPECTED


def test_json_lines(tmp_path):
    lines = [
        '{"File": "a.jpg"}',
        '{"file": "n.jpg", "label": NaN}',
        "",
        '{"file": "b.jpg", "Label": 0}',
        '{"file": "c.jpg", "label": "x"}',
    ]
    samples = read(tmp_path, "\r\n".join(lines).encode("utf-8-sig"), "list.jsonl")
    assert pairs(samples) == [("a.jpg", None), ("n.jpg", None), ("b.jpg", "0"), ("c.jpg", "x")]


def test_metadata_in_split_folders_and_a_split_column(tmp_path):
    read(tmp_path, "file_name,label\n1.jpg,a\n", "train/metadata.csv")
    samples = read(tmp_path, '{"file_name": "2.jpg", "label": "b"}', "test/metadata.jsonl")
    assert {(s.name, s.split, s.label) for s in samples} == {("train/1.jpg", "train", "a"), ("test/2.jpg", "test", "b")}
    assert [s.split for s in read(tmp_path, "path,split\n1.jpg,Train\n2.jpg,dev\n")] == ["train", "val"]


def test_paths_are_relative_to_the_manifest(tmp_path):
    (tmp_path / "é.jpg").write_text("content")
    (sample,) = read(tmp_path, "file\n../e\u0301.jpg\n", "lists/list.csv")
    assert sample.open().read() == b"content"


@settings(derandomize=True, max_examples=80, deadline=None)
@given(st.lists(st.text('ab,;|"\té \n', min_size=1).filter(str.strip), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, labels, delimiter):
    # Numbered, so that no label is a list of the others.
    rows = [(f"{i}.jpg", re.sub(r'[\w"]', rf"\g<0>{i}", label.strip())) for i, label in enumerate(labels)]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("file", "label"), *rows])
    assert pairs(read(tmp_path_factory.mktemp("manifest"), buffer.getvalue())) == rows


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("photo,kind\na.jpg,x\n", {}, r"it has \['photo', 'kind'\].*--file_column"),
        (CLEAN, {"label_column": "kind"}, "no column 'kind'"),
        (CLEAN + "a,b.jpg,3\n", {}, "line 5: 3 cells under 2 columns"),
        (CLEAN + '"d.jpg,3\ne.jpg,4\n', {}, "line 5"),
        ("file,label,Label\na.jpg,1,2\n", {}, "two columns"),
        ("file,split\na.jpg,trian\n", {}, "line 2: split 'trian'"),
        (CLEAN + "x" * 200_000, {}, "line 5: longer than the limit"),
        ('{"file": "a.jpg"}\n{"file": ', {"name": "list.jsonl"}, "line 2: not a JSON object"),
        ("", {}, "is empty"),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_named(tmp_path, content, options, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, content, **options)


def test_ratings(tmp_path):
    samples = read(tmp_path, "File;MOS\na.jpg;0,25\nb.jpg;\nc.jpg;70\nd.jpg;1,5E-1\n", rating_column="mos")
    assert [sample.rating for sample in samples] == [0.25, None, 70, 0.15]
    with pytest.raises(UsageError, match="line 2: the rating 'good' is not a number"):
        read(tmp_path, "file,mos\na.jpg,good\n", rating_column="mos")
    assert read(tmp_path, "file,mos\na.jpg,good\n")[0].rating is None  # for a recipe that does not ask


def test_the_manifests_of_a_source_share_one_walk_through_files_dir(tmp_path, monkeypatch):
    folder(tmp_path, {f"{i}.csv": f"file,label\n{i}.jpg,cat\n" for i in range(3)})
    files = folder(tmp_path / "files", [f"deep/{i}.jpg" for i in range(3)])
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert [s.name for s in samples_of(tmp_path / "*.csv", files_dir=str(files))] == [f"deep/{i}.jpg" for i in range(3)]
    assert listed.count(str(files)) == 1
