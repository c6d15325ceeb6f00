"""Tables meet their files, and no column or quote changes a meaning unnoticed."""

import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from layouts import content, folder, samples_of, splits, tar, utterances, zipped

from common.errors import UsageError


def read(source, **columns):
    return [(content(sample), sample.label) for sample in samples_of(source, **columns)]


def labels(tmp_path, *cells):
    rows = "".join(f"{i}.jpg\t{cell}\n" for i, cell in enumerate(cells))
    folder(tmp_path, {"list.tsv": f"file\tlabel\n{rows}"})
    return [sample.label for sample in samples_of(tmp_path / "list.tsv")]


@pytest.mark.parametrize(
    "table",
    [
        "id,label\na1,cat\nb2,dog\n",
        "Picture;Class\na1.jpg;cat\nb2.PNG;dog\n",
        ",id,label\n0,a1,cat\n1,b2,dog\n",
        "a1.jpg,cat\nb2.PNG,dog\n",
        "a1 cat\nb2 dog\n",
        "cat\ta1\ndog\tb2\n",
        "My photos\n\na1|cat\nb2|dog\n",
        "file,label\n../input/pics/a1.jpg,cat\n../input/pics/more/b2.PNG,dog\n",
        "file,label\nD:\\pics\\a1.jpg,cat\nD:\\pics\\more\\b2.PNG,dog\n",
    ],
)
def test_ids_and_headers_as_they_come(tmp_path, table):
    folder(folder(tmp_path, ["pics/a1.jpg", "pics/more/b2.PNG", "pics/a1.xml"]), {"labels.txt": table})
    assert read(tmp_path / "labels.txt") == [("pics/a1.jpg", "cat"), ("pics/more/b2.PNG", "dog")]


def test_a_missing_first_file_is_no_header(tmp_path):
    folder(folder(tmp_path, ["b2.jpg"]), {"labels.csv": "a1,cat\nb2,dog\n"})
    samples = samples_of(tmp_path / "labels.csv")
    assert [(sample.name, sample.size > 0) for sample in samples] == [("a1", False), ("b2.jpg", True)]


def test_an_id_in_two_folders_needs_a_choice(tmp_path):
    folder(tmp_path, [f"{split}/{i}.jpg" for split in ("train", "test") for i in range(3)])
    folder(tmp_path, dict.fromkeys(["labels.csv", "train.csv"], "id,label\n0,1\n1,1\n2,0\n"))
    with pytest.raises(UsageError, match=r"test/0.jpg, train/0.jpg.*--files_dir"):
        splits(tmp_path / "labels.csv")
    for found in splits(tmp_path / "labels.csv", files_dir=str(tmp_path / "train")), splits(tmp_path / "train.csv"):
        assert sorted(map(content, found.train + found.val)) == ["train/0.jpg", "train/1.jpg", "train/2.jpg"]


def test_a_namesake_in_another_split_or_class_is_not_taken(tmp_path):
    folder(tmp_path, ["train/1.jpg", "pics/a/2.jpg"])
    folder(tmp_path, {"x.csv": "file\nval/1.jpg\n", "y.csv": "file\na/2.jpg\nb/2.jpg\n"})
    found = [[bool(s.size) for s in samples_of(tmp_path / name)] for name in ("x.csv", "y.csv")]
    assert found == [[False], [True, False]]


def test_metadata_as_parquet_and_inside_archives(tmp_path):
    expected = [("b.jpg", "1"), ("a.jpg", "0")]
    folder(tmp_path / "set", ["a.jpg", "b.jpg"])
    pq.write_table(pa.table({"file_name": ["b.jpg", "a.jpg"], "label": [1.0, 0.0]}), tmp_path / "set/metadata.parquet")
    files = {"top/a.jpg": "a.jpg", "top/b.jpg": "b.jpg", "top/metadata.csv": "file_name,label\nb.jpg,1\na.jpg,0\n"}
    for source in (tmp_path / "set", tar(tmp_path / "x.tar", files), zipped(tmp_path / "x.zip", files)):
        assert read(source) == expected


def test_tables_named_for_splits(tmp_path):
    folder(folder(tmp_path, ["img/1.jpg", "img/2.jpg", "img/3.jpg"]), {"train.txt": "1 a\n3 b\n", "val.txt": "2 a\n"})
    found = splits(tmp_path)
    assert ([s.name for s in found.train], [s.name for s in found.val]) == (["img/1.jpg", "img/3.jpg"], ["img/2.jpg"])


@pytest.mark.parametrize(
    ("column", "values", "flag"),
    [
        ("set", "training validation test", None),
        ("Stage", "Train dev TEST", None),
        ("is_valid", "False True false", "is_valid"),
    ],
)
def test_a_split_column_under_another_name(tmp_path, column, values, flag):
    rows = "".join(f"{i}.jpg,{value}\n" for i, value in enumerate(values.split()))
    found = splits(folder(tmp_path, {"metadata.csv": f"file,{column}\n{rows}"}), split_column=flag)
    assert (found.train[0].name, [sample.name for sample in found.val]) == ("0.jpg", ["1.jpg"])


def test_a_split_column_without_a_header(tmp_path):
    found = splits(folder(tmp_path, {"metadata.csv": "a.jpg,train,bus\nb.jpg,train,train\nc.jpg,val,bus\n"}))
    assert found.classes == ["bus", "train"] and [sample.name for sample in found.val] == ["c.jpg"]


def test_a_split_column_in_parquet(tmp_path):
    pq.write_table(pa.table({"image": [b"a", b"b"], "subset": ["val", "train"]}), tmp_path / "all.parquet")
    assert list(map(content, splits(tmp_path / "all.parquet").val)) == ["a"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.1", "1.10", "2"], ["1.1", "1.10", "2"]),
        (["1.0", "1.5", "NA"], ["1.0", "1.5", "NA"]),
        (["1.0", "2,0", "3", ""], ["1", "2", "3", None]),
        (["0.0", "-1.0", "2.0"], ["0", None, "2"]),
        (["-1", "1"], ["-1", "1"]),
        (["-2", "-1", "0"], ["-2", "-1", "0"]),
        (["hot dog", "hot", "dog"], ["hot dog", "hot", "dog"]),
        (["1", "5", "1,5"], ["1", "5", "1,5"]),
    ],
)
def test_labels_stay_as_written_unless_all_are_whole_numbers(tmp_path, cells, expected):
    assert labels(tmp_path, *cells) == expected


def test_json_numbers_stay_as_written(tmp_path):
    folder(
        folder(tmp_path, ["a.jpg"]), {"x.jsonl": '{"file": "a.jpg", "label": 1.1}\n{"file": "a.jpg", "label": 1.10}'}
    )
    assert [label for _, label in read(tmp_path / "x.jsonl")] == ["1.1", "1.10"]


def test_lists_of_labels_are_refused_by_name(tmp_path):
    for cells in (
        ["['a', 'b']"],
        ["[0, 2]"],
        ["a", "a;b"],
        ["a", "b", "a, b"],
        ["16 0"],
        ["a", "b", "c", "a b", "b c", "a c"],
    ):
        with pytest.raises(UsageError, match="list of labels"):
            labels(tmp_path, *cells)
    pq.write_table(pa.table({"image": [b"a", b"b"], "labels": [[0], [0, 1]]}), tmp_path / "x.parquet")
    with pytest.raises(UsageError, match="the column labels has a list of labels"):
        splits(tmp_path / "x.parquet")
    assert splits(tmp_path / "x.parquet", labels="none").files == 2


SAID = ['"two', "three", 'five"', '"six" she said', 'a 7" disc']


@pytest.mark.parametrize("rows", [SAID, SAID[:3], SAID[3:4], [SAID[4], '"quoted"']])
@pytest.mark.parametrize("layout", ["path\tsentence", "id\tpath\tsentence\tvotes", "path|sentence"])
def test_quotes_are_text_in_a_table_that_has_no_quoting(tmp_path, layout, rows):
    lines = [layout.replace("path", f"{i}.mp3").replace("sentence", text) for i, text in enumerate(rows)]
    folder(tmp_path, {"x.tsv": "\n".join([layout, *lines])})
    assert [each.text for each in utterances(tmp_path / "x.tsv")] == rows


def test_a_spreadsheets_tabs_keep_their_quoting(tmp_path):
    folder(tmp_path, {"x.tsv": 'path\ttext\na.wav\t"say ""hi"""\nb.wav\t"two\nlines, here"\n'})
    assert [each.text for each in utterances(tmp_path / "x.tsv")] == ['say "hi"', "two lines, here"]


def test_a_row_never_swallows_others(tmp_path):
    folder(tmp_path, {"x.csv": 'file,text\na.wav,"one\nb.wav,two\nc.wav,three"\n'})
    with pytest.raises(UsageError, match="line 2: a quote opens here and closes in a later row"):
        utterances(tmp_path / "x.csv")
    folder(tmp_path, {"x.csv": 'file,speaker,text\na.wav,s1,"one\ntwo, three, four"\n'})
    assert utterances(tmp_path / "x.csv")[0].text == "one two, three, four"


FOREIGN = {"cp1251": "привет мир", "gbk": "你好世界", "cp1250": "příliš žlutý", "iso8859_2": "zażółć gęślą"}
FOREIGN |= {"cp1253": "καλημέρα", "shift_jis": "こんにちは", "euc_kr": "안녕하세요", "cp1254": "günaydın arkadaş"}  # noqa: RUF001
FOREIGN |= {"cp1252": "schöne Grüße", "cp1256": "مرحبا", "koi8_r": "привет"}


@pytest.mark.parametrize("encoding", FOREIGN)
def test_other_encodings_ask_for_the_flag(tmp_path, encoding):
    text = "file,text\n" + "a.wav,the quick brown fox\n" * 5000 + f"b.wav,{FOREIGN[encoding]}\n"
    folder(tmp_path, {"x.csv": text.encode(encoding)})
    with pytest.raises(UsageError, match="--encoding"):
        utterances(tmp_path / "x.csv")
    assert utterances(tmp_path / "x.csv", encoding=encoding)[-1].text == FOREIGN[encoding]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16", "utf-16-le", "utf-32"])
def test_western_text_needs_a_flag_only_if_it_is_not_unicode(tmp_path, encoding):
    said = ["déjà vu", "schöne Grüße", "¿Él? año", "São João", "smørrebrød på", "hyvää päivää", "þú það", "œillet"]
    said += ["5 € à 20 °C", "it\u2019s “fine” \u2013 m²", "½ café®", "ÉCOLE", "nº 3", "µm"]
    for text in said:
        folder(tmp_path, {"x.tsv": f"file\ttext\na.wav\t{text}\n".encode(encoding)})
        if encoding == "cp1252":
            with pytest.raises(UsageError, match="--encoding cp1252"):
                utterances(tmp_path / "x.tsv")
        assert utterances(tmp_path / "x.tsv", encoding="cp1252" if encoding == "cp1252" else None)[0].text == text


@pytest.mark.parametrize("order", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
@pytest.mark.parametrize("between", [0, 20_000])
def test_joined_files_of_two_encodings_are_refused(tmp_path, order, between):
    first, last = ("a.wav,café\n".encode(encoding) for encoding in order)
    folder(tmp_path, {"x.csv": b"file,text\n" + first + b"b.wav,plain text\n" * between * 3 + last})
    with pytest.raises(UsageError, match="whole file as UTF-8"):
        utterances(tmp_path / "x.csv")


def test_the_encoding_flag_yields_to_a_byte_order_mark_and_is_checked(tmp_path):
    folder(tmp_path, {"x.csv": "file,text\na.wav,мир\n".encode("utf-8-sig")})
    assert utterances(tmp_path / "x.csv", encoding="cp1251")[0].text == "мир"
    with pytest.raises(UsageError, match="--encoding 'klingon' is unknown"):
        utterances(tmp_path / "x.csv", encoding="klingon")


def test_absolute_paths_keep_their_held_out_share_when_the_data_moves(tmp_path):
    names = [f"photos/{label}/{i}.jpg" for label in "ab" for i in range(20)]

    def held_out(root, written):
        rows = [json.dumps({"file": os.path.join(written, name)}) for name in names]
        found = splits(folder(root, {"list.jsonl": "\n".join(rows)}) / "list.jsonl")
        return list(map(content, found.val)), found.fingerprints()

    before = held_out(folder(tmp_path / "laptop", names), tmp_path / "laptop")
    shutil.move(tmp_path / "laptop", tmp_path / "cluster")
    assert len(before[0]) == 4
    assert held_out(tmp_path / "cluster", written=tmp_path / "cluster") == before
    assert held_out(tmp_path / "cluster", written=tmp_path / "laptop") == before
