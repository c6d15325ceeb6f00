"""Sound files, manifests and length buckets."""

import io
import json
import tarfile
import tracemalloc

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import corpus as read_corpus
from layouts import utterances
from videos import write_video

from common.errors import Unreadable, UsageError
from readers import speech as corpus_module
from readers.sound import cut_at_pauses, decode_sound, sound_seconds
from readers.speech import build_corpus, hold_out_by_checksum
from recipes.asr.data import Buckets, write_wav

seeded = settings(derandomize=True, max_examples=50, deadline=None, database=None)


def tone(seconds, rate=16_000, hertz=500):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def encode(path, codec, rate, layout, wave):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        channels = np.tile(wave.astype(np.float32), (stream.layout.nb_channels, 1))
        frame = av.AudioFrame.from_ndarray(channels, format="fltp", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def texts(corpus):
    return [sample.text for sample in corpus.samples]


@pytest.fixture
def clips(tmp_path):
    for i in range(3):
        write_wav(tmp_path / f"clips/take {i}.wav", tone(i + 1))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "codec", "rate", "layout"),
    [
        ("a.wav", "pcm_u8", 8000, "mono"),
        ("a.wav", "pcm_s24le", 96_000, "7.1"),
        ("a.flac", "flac", 44_100, "stereo"),
        ("a.mp3", "libmp3lame", 22_050, "stereo"),
        ("a.ogg", "libopus", 48_000, "mono"),
        ("a.m4a", "aac", 32_000, "stereo"),
        ("a.mp4", None, 44_100, "stereo"),
    ],
)
def test_any_format_gives_the_same_sound(tmp_path, name, codec, rate, layout):
    path = tmp_path / name
    encode(path, codec, rate, layout, tone(2, rate)) if codec else write_video(
        path, 2, rate=rate, layout=layout, tone=500
    )
    with path.open("rb") as file:
        wave, seconds = decode_sound(file, 16_000, limit=10), sound_seconds(file)
    assert (len(wave) / 16_000, seconds) == pytest.approx((2, 2), abs=0.1)
    assert np.abs(np.fft.rfft(wave[8000:24_000])).argmax() == 500
    assert wave[8000:24_000].std() == pytest.approx(0.5 / 2**0.5, rel=0.1)


def test_limits_and_truncation(tmp_path):
    data = encode(tmp_path / "a.flac", "flac", 16_000, "mono", tone(8)).read_bytes()
    with pytest.raises(ValueError, match="longer than the limit of 5 s"):
        decode_sound(io.BytesIO(data), 16_000, limit=5)
    with pytest.raises(ValueError, match=r"truncated|Invalid data"):
        decode_sound(io.BytesIO(data[: len(data) // 2]), 16_000, limit=10)


def test_long_recordings_are_cut_in_their_pauses():
    wave = tone(70, 1000, 50)
    wave[22_000:22_400] = wave[49_000:49_400] = 0
    pieces = cut_at_pauses(wave, 1000, 30)
    assert np.cumsum([len(piece) for piece in pieces]) == pytest.approx([22_200, 49_200, 70_000], abs=200)
    assert np.array_equal(np.concatenate(pieces), wave)


def test_funasr_lists_keep_odd_transcripts_and_correct_lengths(clips):
    rows = [{"source": "../clips/take 0.wav", "target": "NA", "source_len": 9000}]
    rows += [{"source": "../clips/take 1.wav", "target": "007"}, {"source": "../clips/take 2.wav", "target": " "}]
    rows += [{"source": "gone.wav", "target": "a"}, {"source": "https://example.invalid/a.wav", "target": "a"}]
    (clips / "parts").mkdir()
    for i, part in enumerate([rows[:1], rows[1:]]):
        (clips / f"parts/{i}.jsonl").write_text("".join(json.dumps({"key": "k"} | row) + "\n" for row in part))
    (clips / "all.list").write_text("parts/0.jsonl\n\nparts/1.jsonl\n")
    corpus = read_corpus(clips / "all.list")
    assert texts(corpus) == ["NA", "007"] and corpus.seconds.tolist() == [1, 2]
    assert sorted(why[:10] for why in corpus.left_out.values()) == ["No such fi", "an address", "empty tran"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_spreadsheets_manifest(clips, encoding):
    lines = ["Audio;Sentence", "clips\\take 0.wav;NA", "clips\\take 1.wav;007", 'clips\\take 2.wav;"caf\xe9; cr\xe8me"']
    (clips / "metadata.csv").write_bytes("\r\n".join(lines).encode(encoding))
    for source in (clips, clips / "metadata.csv"):
        if encoding == "cp1252":
            with pytest.raises(UsageError, match="--encoding cp1252"):
                read_corpus(source)
        else:
            assert texts(read_corpus(source)) == ["NA", "007", "caf\xe9; cr\xe8me"]
        assert texts(read_corpus(source, encoding="cp1252")) == ["NA", "007", "caf\xe9; cr\xe8me"]


def test_kaldi_names_bad_keys_and_runs_no_command(clips):
    (clips / "wav.scp").write_text(f"a clips/take 0.wav\nb touch {clips}/ran |\nc clips/take 1.wav\n")
    (clips / "text").write_text("a\tone  two\nb three\nd four\n")
    corpus = read_corpus(clips)
    assert texts(corpus) == ["one two"] and not (clips / "ran").exists()
    assert [why[:14] for why in corpus.left_out.values()] == ["b is a command", "c is not in `t", "d is in `text`"]


def test_kaldi_segments_and_splits(tmp_path):
    encode(tmp_path / "long.flac", "flac", 8000, "mono", np.concatenate([tone(2, 8000, 300 * k) for k in (1, 2, 3)]))
    for split, times in [("train", "4 6"), ("dev", "2.0 3.0")]:
        (tmp_path / split).mkdir()
        for name, line in [("wav.scp", "r ../long.flac"), ("segments", f"u r {times}"), ("text", f"u {split}")]:
            (tmp_path / split / name).write_text(line)
    corpus = read_corpus(tmp_path)
    for split, seconds, hertz in [("train", 2, 900), ("val", 1, 600)]:
        wave = corpus.wave([sample.split for sample in corpus.samples].index(split), 16_000, limit=3)
        assert len(wave) == 16_000 * seconds
        np.testing.assert_allclose(wave[200:-200], tone(seconds, hertz=hertz)[200:-200], atol=0.02)


def test_parquet_and_tars(clips):
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = sorted(clips.glob("clips/*"))
    cells = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    pq.write_table(pa.table({"audio": cells, "words": ["a", "NA", None]}), clips / "a.parquet")
    corpus = read_corpus(clips / "a.parquet", text_column="words")
    assert texts(corpus) == ["a", "NA"] and len(corpus.wave(1, 8000, limit=5)) == 16_000 and len(corpus.left_out) == 1
    with pytest.raises(UsageError, match="--text_column"):
        read_corpus(clips / "a.parquet")
    (clips / "words.txt").write_text("hello\n")
    with tarfile.open(clips / "a.tar", "w") as tar:
        tar.add(files[0], "x.wav"), tar.add(clips / "words.txt", "x.txt")
    assert texts(read_corpus(clips / "a.tar")) == ["hello"]


def test_a_large_corpus_is_indexed_without_opening_its_files(clips, monkeypatch):
    monkeypatch.setattr(corpus_module, "MEASURED", 300)
    row = {"source": "somewhere/far/below/recording_{:08}.wav", "source_len": 250, "target": "some words " * 10}
    (clips / "big.jsonl").write_text("".join(json.dumps(row).replace("{:08}", str(i)) + "\n" for i in range(20_000)))
    tracemalloc.start()
    corpus = read_corpus(clips / "big.jsonl")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(corpus) == 20_000 and set(corpus.seconds) == {2.5} and peak < 250 * 20_000
    with pytest.raises(Unreadable, match="No such file"):
        corpus.wave(7, 16_000, limit=5)

    (clips / "bare.csv").write_text("file,text\n" + "".join(f"clips/take {i % 3}.wav,a\n" for i in range(600)))
    assert read_corpus(clips / "bare.csv").seconds[:3] == pytest.approx([1, 2, 3], rel=0.01)  # from file sizes


def test_the_held_out_share_depends_on_names_alone(tmp_path, monkeypatch):
    def held(order):
        (tmp_path / "a.csv").write_text("file,text\n" + "".join(f"{i % 200}.wav,{i % 200}\n" for i in order))
        samples = build_corpus(utterances(tmp_path / "a.csv"), transcribed=True).samples
        chosen = hold_out_by_checksum(samples, 0.1, grouped=False)
        rest, out = (samples.take(rows).counts("text").keys() for rows in (~chosen, chosen))
        assert not rest & out
        return set(out)

    assert held(range(200)) == held(reversed(range(400))) and len(held(range(200))) == 20


@seeded
@given(
    st.lists(st.floats(0.05, 40), min_size=1, max_size=120), st.floats(1, 100), st.integers(1, 20), st.integers(1, 5)
)
def test_buckets(lengths, budget, most, parts):
    seconds = np.array(lengths, np.float32)
    buckets = Buckets(seconds, budget, most, seed=0, parts=parts)
    for epoch in (2, 0):
        batches = [buckets(epoch * buckets.steps_per_epoch + i) for i in range(buckets.steps_per_epoch)]
        assert sorted(np.concatenate(batches)) == list(range(len(seconds)))
        for batch in batches:
            padded = len(batch) * seconds[batch].max()
            assert len(batch) <= most and (padded <= budget * 1.0001 or len(batch) == 1)
            assert seconds[batch].sum() >= 0.9 * padded
        edges = np.linspace(0, len(seconds), min(parts, len(seconds)) + 1).astype(int)
        visited = np.searchsorted(edges, np.concatenate(batches), side="right")
        assert (np.diff(visited) >= 0).all()


def test_batches_change_with_the_epoch_and_the_seed():
    seconds = np.random.RandomState(0).uniform(3, 4, 400)

    def epoch(seed, number):
        buckets = Buckets(seconds, 20, 100, seed)
        return [tuple(buckets(number * buckets.steps_per_epoch + i)) for i in range(buckets.steps_per_epoch)]

    assert epoch(0, 1) == epoch(0, 1) and not set(epoch(0, 0)) & {*epoch(0, 1), *epoch(1, 0)}
    longest = [seconds[list(batch)].max() for batch in epoch(0, 0)]
    assert abs(np.corrcoef(longest, range(len(longest)))[0, 1]) < 0.4
