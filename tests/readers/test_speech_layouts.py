"""Speech corpora as they lie, and rows that are parts of recordings."""

import io
import json
import math
import wave

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import call, table
from layouts import corpus, folder, splits, utterances, wav, zipped
from videos import write_video

from common.config import RunConfig
from common.errors import Unreadable, UsageError
from readers.clips import ClipFormat, ClipSet
from readers.samples import Sample
from readers.sound import decode_sound
from readers.speech import build_corpus, hold_out_by_checksum, index_corpus, index_splits
from readers.video import VIDEO_EXTENSIONS, Recording
from recipes.asr.data import write_wav

RATE = 8000


def tone(hertz, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * RATE)) / RATE)


def recording(*channels):
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((len(channels), 2, RATE, 0, "NONE", ""))
        file.writeframes((np.stack(channels, axis=1) * 32767).astype("<i2").tobytes())
    return buffer.getvalue()


def heard(source, **settings):
    """The pitch and the length of each utterance."""
    found = corpus(source, **settings)
    waves = [found.wave(i, RATE, 60) for i in range(len(found))]
    assert found.seconds == pytest.approx([len(each) / RATE for each in waves], abs=0.01)
    return [(round(np.abs(np.fft.rfft(each)).argmax() * RATE / len(each)), len(each) / RATE) for each in waves]


SOUND = object()
CORPORA = {
    "tables beside clips": {
        "train.tsv": "path\tsentence\na1.wav\tone\n",
        "dev.tsv": "path\tsentence\nb2.wav\ttwo\n",
        "validated.tsv": "path\tsentence\na1.wav\tone\nb2.wav\ttwo\n",
        "clips/a1.wav": SOUND,
        "clips/b2.wav": SOUND,
    },
    "a transcript for each chapter": {
        "README.TXT": "Some words about a1.\n",
        "train-clean-100/7/7.trans.txt": "7-1 one\n",
        "train-clean-100/7/7-1.wav": SOUND,
        "dev-clean/8/8.trans.txt": "8-1 two\n",
        "dev-clean/8/8-1.wav": SOUND,
    },
    "bars without a header": {
        "train/metadata.csv": 'LJ001-0001|"1, or|one\n',
        "train/wavs/LJ001-0001.wav": SOUND,
        "dev/metadata.csv": "LJ002-0001|2|two\n",
        "dev/wavs/LJ002-0001.wav": SOUND,
    },
    "beside the sound": {"train/a.wav": SOUND, "train/a.txt": "one\n", "dev/b.wav": SOUND, "dev/b.lab": "two"},
    "two spellings beside the sound": {
        **{"train/a.wav": SOUND, "train/a.normalized.txt": "one", "train/a.original.txt": "1"},
        **{"dev/b.wav": SOUND, "dev/b.normalized.txt": "two", "dev/b.original.txt": "2"},
    },
    "a tree of transcripts": {
        "wav/train/a.wav": SOUND,
        "txt/train/a.txt": "one",
        "wav/dev/b.wav": SOUND,
        "txt/dev/b.txt": "two",
    },
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", CORPORA)
def test_corpora(tmp_path, name, packed):
    files = {f"corpus/{path}": wav(tmp_path) if text is SOUND else text for path, text in CORPORA[name].items()}
    source = zipped(tmp_path / "x.zip", files) if packed else folder(tmp_path / "x", files)
    found = utterances(source)
    assert sorted((each.split, each.text) for each in found) == [("train", "one"), ("val", "two")]
    assert len(corpus(source)) == 2


def test_two_tables_for_one_recording_need_a_choice(tmp_path):
    folder(tmp_path, {"a.wav": wav(tmp_path), "draft.csv": "file,text\na.wav,won", "final.csv": "file,text\na.wav,one"})
    with pytest.raises(UsageError, match=r"both draft\.csv and final\.csv"):
        utterances(tmp_path)


@pytest.fixture
def talk(tmp_path):
    return folder(tmp_path, {"talk.wav": recording(np.concatenate([tone(300, 2), tone(600, 1), tone(900, 2)]))})


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("start;end", ["2;3", "3;5"]),
        ("Start Time;End Time", ["0:02;00:00:03,0", "0:03;"]),
        ("start_ms;end_ms", ["2000;3000", "3000;-1"]),
        ("offset;duration", ["2;1", "3;"]),
        ("onset;offset", ["2,0;3,0", "3;5"]),
    ],
)
def test_rows_are_cut_at_their_times(talk, header, rows):
    folder(talk, {"metadata.csv": f"file;text;{header}\n" + "".join(f"talk.wav;a;{row}\n" for row in rows)})
    assert heard(talk) == heard(talk / "metadata.csv") == [(600, 1), (900, 2)]


def test_kaldis_end_of_minus_one(talk):
    folder(talk, {"wav.scp": "r talk.wav", "segments": "u r 3 -1\nv r 0 -1", "text": "u a\nv b"})
    assert [seconds for _, seconds in heard(talk)] == [2, 5]
    assert [each.span for each in utterances(talk)] == [(3, math.inf), None]


def test_files_that_are_cut_already_are_not_cut_again(tmp_path):
    table = "file,text,begin_time,end_time\na.wav,a,0.5,1.5\nb.wav,b,70,72\n"
    folder(tmp_path, {"a.wav": recording(tone(300)), "b.wav": recording(tone(600, 2)), "metadata.csv": table})
    assert heard(tmp_path) == [(300, 1), (600, 2)]


@pytest.mark.parametrize("cut_first", [True, False])
def test_each_file_shows_whether_it_is_cut_already(talk, cut_first):
    cut = [(f"{i}.wav,a,70,71\n", (300, 1)) for i in range(6)]
    uncut = [("talk.wav,b,2,3\n", (600, 1))] * 6
    rows, expected = zip(*(cut + uncut if cut_first else uncut + cut), strict=True)
    folder(talk, {f"{i}.wav": recording(tone(300)) for i in range(6)})
    assert heard(folder(talk, {"metadata.csv": "file,text,start,end\n" + "".join(rows)})) == list(expected)


@pytest.mark.parametrize(
    ("remote", "transcribed", "opened"), [(False, True, 8), (True, True, 8), (False, False, 8), (True, False, 5)]
)
def test_telling_what_is_cut_opens_no_file_twice(tmp_path, monkeypatch, remote, transcribed, opened):
    rows = [{"audio": recording(tone(300)), "text": "a", "start": 70, "end": 71}] * 8
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    names, really_open = [], Sample.open
    monkeypatch.setattr(Sample, "open", lambda sample: names.append(sample.name) or really_open(sample))
    source = (tmp_path / "a.parquet").as_uri() if remote else str(tmp_path / "a.parquet")
    found = index_corpus(RunConfig(data=source, output_dir="nowhere"), source, None, transcribed)
    assert [sample.span for sample in found.samples] == [None] * 8
    assert len(names) == len(set(names)) == opened


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("start,end\n3,2", "line 2: it ends at 2 s"),
        ("start,end\nMonday,2", "no time within a recording"),
        ("start_frame,end_frame\n0,9", "counts samples or frames"),
        ("start,stop,duration\n0,16000,1", "Give times in seconds"),
        ("channel\n1\n2", "Count channels from 0"),
    ],
)
def test_times_and_channels_that_are_unclear_are_refused(talk, table, message):
    header, *rows = table.split("\n")
    folder(talk, {"metadata.csv": f"file,text,{header}\n" + "".join(f"talk.wav,a,{row}\n" for row in rows)})
    with pytest.raises(UsageError, match=message):
        utterances(talk)


@pytest.mark.parametrize(("column", "values"), [("channel_selector", [0, 1]), ("channel", ["A", "B"])])
def test_a_row_hears_only_its_channel(tmp_path, column, values):
    rows = [json.dumps({"audio_filepath": "call.wav", "text": "a", column: value}) for value in values]
    folder(tmp_path, {"call.wav": recording(tone(300), tone(600)), "calls.jsonl": "\n".join(rows)})
    assert heard(tmp_path / "calls.jsonl") == [(300, 1), (600, 1)]


def test_a_column_of_broadcasters_is_no_channel(talk, capsys):
    folder(talk, {"metadata.csv": "file,text,channel\ntalk.wav,a,Radio 4\n"})
    assert utterances(talk)[0].channel is None and "ignored: channel" in capsys.readouterr().out


def test_channels_that_cancel_are_heard_and_others_are_mixed():
    def decoded(*channels):
        return decode_sound(io.BytesIO(recording(*channels)), RATE, 60)

    np.testing.assert_allclose(decoded(-0.95 * tone(300), tone(300)), tone(300), atol=1e-4)
    np.testing.assert_allclose(decoded(tone(300), tone(600)), (tone(300) + tone(600)) / 2, atol=1e-4)
    np.testing.assert_allclose(decoded(tone(300), 0 * tone(300)), tone(300) / 2, atol=1e-4)


def test_a_videos_channels_that_cancel_are_heard(tmp_path):
    import av

    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        video = container.add_stream("mpeg4", rate=5, width=32, height=32)
        audio = container.add_stream("pcm_s16le", rate=RATE, layout="stereo")
        for _ in range(5):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8))))
        frame = av.AudioFrame.from_ndarray(np.stack([tone(300), -tone(300)]).astype("f4"), "fltp", "stereo")
        frame.sample_rate, frame.pts = RATE, 0
        container.mux([*audio.encode(frame), *audio.encode(), *video.encode()])
    with (tmp_path / "a.mkv").open("rb") as file, Recording(file) as opened:
        np.testing.assert_allclose(opened.wave(0, RATE, RATE) / 32768, tone(300), atol=1e-3)


@pytest.mark.parametrize("form", ["struct", "columns", "integers"])
def test_decoded_arrays(tmp_path, form):
    values = (tone(300) * 32768).round().astype(int).tolist() if form == "integers" else tone(300).tolist()
    columns = {"audio": [{"array": values, "sampling_rate": RATE}]}
    columns = {"audio": [values], "sampling_rate": [RATE]} if form == "columns" else columns
    pq.write_table(pa.table(columns | {"text": ["a"]}), tmp_path / "x.parquet")
    np.testing.assert_allclose(corpus(tmp_path / "x.parquet").wave(0, RATE, 60), tone(300), atol=1e-4)


def test_arrays_of_pixels_are_refused_by_name(tmp_path):
    pq.write_table(pa.table({"image": [[[1, 2], [3, 4]]]}), tmp_path / "x.parquet")
    with pytest.raises(UsageError, match="'image' holds decoded arrays"):
        splits(tmp_path / "x.parquet")


def test_a_held_out_share_keeps_each_speaker_whole(tmp_path):
    rows = "".join(f"{i}.wav,a,speaker {i % 10}\n" for i in range(200))
    found = utterances(folder(tmp_path, {"x.csv": f"file,text,who\n{rows}"}) / "x.csv", group_column="who")
    built = build_corpus(found, transcribed=True)
    held = built.samples.take(hold_out_by_checksum(built.samples, 0.2, built.grouped))
    assert (len(built), len(held), len(held.counts("group"))) == (200, 40, 2)


def test_rows_marked_unused_are_never_trained_on(tmp_path):
    rows = "".join(f"{i}.wav,a,{'unused' if i < 2 else 'test'}\n" for i in range(6))
    folder(tmp_path, {"metadata.csv": f"file,text,split\n{rows}"})
    for i in range(6):
        write_wav(tmp_path / f"{i}.wav", np.full(1600, i / 10))
    parts = index_splits(RunConfig(output_dir="nowhere"), str(tmp_path), None, None).parts
    assert list(parts) == ["train", "val"]
    assert sorted(s.name for part in parts.values() for s in part.samples) == [f"{i}.wav" for i in range(2, 6)]


def test_a_videos_rows_are_cut_too(tmp_path):
    write_video(tmp_path / "a.mp4", 4)
    table = "file,start,end,split\na.mp4,0,0.5,train\na.mp4,3,3.5,val\na.mp4,9,10,val\n"
    found = splits(folder(tmp_path, {"metadata.csv": table}), VIDEO_EXTENSIONS)
    clip = ClipFormat(frames=2, fps=4, size=16, audio_seconds=0.5, sample_rate=RATE)
    early, late = ClipSet(found.train, clip)[0]["video"], ClipSet(found.val, clip)[0]["video"]
    with (tmp_path / "a.mp4").open("rb") as file, Recording(file) as opened:
        expected = opened.frames([0, 3], 16).mean(axis=(1, 2, 3))
    assert abs(expected[0] - expected[1]) > 20
    assert [early[:, 0].float().mean(), late[:, 0].float().mean()] == pytest.approx(expected, abs=2)
    with pytest.raises(Unreadable, match=r"#t=9,10.*before its row's start"):
        ClipSet(found.val, clip)[1]


def test_splits_none_pools_the_tables_and_no_label_is_refused(asr, tmp_path):
    for split in ("train", "val"):
        lines = [
            f"{asr.photos / split / row['file_name']},{row['text']}"
            for row in table(asr.photos / split / "metadata.csv")
        ]
        (tmp_path / f"{split}.csv").write_text("\n".join(["file_name,text", *lines]))
    flags = "--data", tmp_path, "--list_data", tmp_path / "listing.csv"
    assert call(*flags, script=asr.script) == {"train": 24, "val": 5}
    assert call(*flags, "--splits", "none", "--val_share", 0.5, script=asr.script)["val"] > 10
    with pytest.raises(UsageError, match="speech has transcripts"):
        call(*flags, "--no_label", "none", script=asr.script)
