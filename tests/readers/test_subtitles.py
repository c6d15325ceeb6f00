"""Subtitles as a source, Whisper's packed windows, and subtitles as a prediction."""

import tracemalloc
from collections import Counter

import numpy as np
import pysubs2
import pytest
from helpers import assert_same_weights, call, fork, rows
from layouts import folder, utterances, wav, zipped
from recognisers import PLAIN, save_whisper

from common.errors import UsageError
from common.loader import Decoder
from common.orders import Bucketed, Layout
from readers.samples import Files, Sample
from readers.speech import Corpus, Utterance
from recipes.asr import subtitles
from recipes.asr.batches import PackedSpeech, _Packs
from recipes.asr.demo import sung_words, write_wav
from recipes.asr.family import Cue
from recipes.asr.models import open_recogniser
from train_asr import Config, Recipe

CUES = [((0.5, 2.0), "Tom & Jerry, 2 < 3"), ((2.0, 4.25), "in two lines"), ((61.0, 63.5), "1984")]
SRT = """1
00:00:00,500 --> 00:00:02,000
<i>Tom & Jerry,</i> 2 < 3

2
00:00:02,000 --> 00:00:04,250
{\\an8}- in two
- lines [door slams]

3
00:00:05,000 --> 00:00:06,000
[Music]

4
00:01:01,000 --> 00:01:03,500
1984
"""
VTT = """WEBVTT - a talk
Kind: captions

STYLE
::cue { color: red }

opening
00:00.500 --> 00:02.000 align:start position:0%
<v Ann>Tom &amp; Jerry, 2 &lt; 3</v>

NOTE a remark
in two lines

00:00:02.000 --> 00:00:04.250
in<00:00:02.500><c.red> two</c>
lines

the end
01:01.000 --> 01:03.500
1984"""


def read(source, **settings):
    return [(each.span, each.problem or each.sample.text) for each in utterances(source, **settings)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.srt", SRT),
        ("a.SRT", SRT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.wav.srt", SRT.replace("\n\n", "\n").encode("utf-16")),
        ("a.en.srt", SRT.replace("\n\n", "\n\n\n").replace(",500 ", ".500 ")),
        ("a.vtt", VTT),
        ("a.vtt", VTT.replace("\n", "\r")),
        ("a.vtt", VTT.replace("\n", "\r\r\n")),
        ("a.vtt", "\n" + VTT.replace("\n\n", "\n \n")),
    ],
    ids=["plain", "windows", "no blank lines", "loose", "vtt", "cr", "cr cr lf", "spaces on blank lines"],
)
def test_each_cue_is_an_utterance(tmp_path, name, content):
    files = {"a.wav": wav(tmp_path), name: content}
    assert read(folder(tmp_path / "data", files)) == read(zipped(tmp_path / "a.zip", files)) == CUES
    assert {each.sample.language for each in utterances(tmp_path / "data")} == {"en" if ".en." in name else None}


def test_bad_cues_are_listed(tmp_path):
    times = ["01,000 --> 00:00:09,000", "02,000 --> 00:00:03,000", "08,950 --> 00:00:10,000", "12,000 --> 00:00:11,000"]
    times += ["1x,000 --> 00:00:14,000", "15,000 -> 00:00:16,000", "17,000 --> 00:00:18,000"]
    content = "".join(f"{number}\n00:00:{each}\ncue {number}\n\n" for number, each in enumerate(times))
    found = read(folder(tmp_path / "data", {"a.wav": wav(tmp_path), "a.srt": content, "b.wav": wav(tmp_path)}))
    assert [text.removeprefix("a.srt: ") for _, text in found] == [
        *["the cue overlaps another"] * 2,
        "cue 2",
        "the cue does not end after its start",
        "cue 6",
        *["a cue's times cannot be read"] * 2,
        "it has no subtitles",
    ]
    assert len({each.file for each in utterances(tmp_path / "data")}) == 8


def test_a_choice_of_subtitles_is_the_users(tmp_path, capsys):
    data = folder(tmp_path / "data", {"a.wav": wav(tmp_path), "a.en.srt": SRT, "a.de.vtt": VTT.replace("1984", "x")})
    with pytest.raises(UsageError, match=r"a\.de\.vtt, a\.en\.srt.*--text_column de\.vtt"):
        read(data)
    assert read(data, text_column="en.srt") == CUES
    (data / "a.txt").write_text("all of it")
    assert read(data) == [(None, "all of it")] and "--text_column srt" in capsys.readouterr().out
    assert read(data, text_column="vtt")[-1][1] == "x"


@pytest.mark.parametrize("seed", range(15))
def test_every_epoch_packs_each_utterance_once(seed):
    rng = np.random.RandomState(seed)
    count, windows = rng.randint(1, 150), rng.randint(1, 5)
    seconds, continues = rng.uniform(0.4, rng.choice([4, 29]), count), rng.rand(count) < rng.choice([0, 0.8])
    languages = np.sort(rng.randint(-1, 2, count))
    packs = _Packs(seconds, continues, languages, 30, windows, seed)
    for epoch in range(3):
        batches = [packs(epoch * packs.steps_per_epoch + step) for step in range(packs.steps_per_epoch)]
        found = [row[row >= 0] for batch in batches for row in batch]
        assert Counter(np.concatenate(found).tolist()) == Counter(range(count)) and max(map(len, batches)) <= windows
        for row in found:
            assert seconds[row].sum() <= 30.15 and len(set(languages[row])) == 1
            assert languages[row[0]] >= 0 or (continues[row[1:]].all() and (np.diff(row) == 1).all())


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.mark.parametrize("timed", [0, 1])
def test_a_window_has_its_cues_sound_and_times(tmp_path, whisper, timed):
    write_wav(tmp_path / "data/a.wav", sound := 0.3 * np.random.RandomState(0).uniform(-1, 1, 16_000 * 70))
    (tmp_path / "data/a.srt").write_text(
        SRT.replace("00:00:02,000 -->", "00:00:03,000 -->").replace("Tom & Jerry,</i> 2 < 3", "one")
    )
    corpus, cfg = (
        Corpus.build(utterances(tmp_path / "data"), tmp_path / "index"),
        Config(pack=True, timestamps=timed, speeds=[1]),
    )
    recipe = Recipe(cfg, *open_recogniser(whisper, "de", corpus))
    packed = PackedSpeech(corpus.measured(), recipe)
    (job,) = Bucketed(packed, packed.batching()).jobs(Layout(200, 0, 0, 1, 1), range(1))
    (window,) = Decoder(packed, substitute=False)[job][0]["host"]
    text = (
        "<|0.00|> one<|1.50|><|2.50|> in two lines<|3.76|><|3.90|> 1984<|6.40|>"
        if timed
        else "<|notimestamps|> one in two lines 1984"
    )
    assert (
        recipe.tokenizer.decode(window["labels"], decode_with_timestamps=True)
        == f"<|de|><|transcribe|>{text}<|endoftext|>"
    )
    expected = np.concatenate([sound[8000:68_000], np.zeros(2400), sound[61 * 16_000 : 1_016_000]])
    assert (window["input"] - recipe.item(expected.astype(np.float32))["input"]).abs().mean() < 1e-3


def test_packed_training_resumes_on_any_number_of_processes(asr, whisper, tmp_path):
    sung_words(tmp_path / "data", train=90, val=1)
    flags = ["--model", whisper, "--data", tmp_path / "data", "--pack", "--batch_seconds", 90, *PLAIN, "--max_steps", 3]
    one = asr.run(tmp_path / "one", *flags)
    assert rows(one)[1]["padding"] < 0.4
    asr.run(tmp_path / "two", *flags, "--stop_at", 1)
    fork(asr.flags(tmp_path / "two", *flags), 2, script=asr.script)
    assert_same_weights(one, tmp_path / "two", atol=1e-5)
    call("--output_dir", one, "--predict", tmp_path / "data/val", "--subtitles", "vtt", script=asr.script)
    assert (one / "subtitles/0.vtt").read_text().startswith("WEBVTT")
    with pytest.raises(UsageError, match="--pack is for Whisper"):
        asr.run(tmp_path / "ctc", "--pack")


@pytest.mark.parametrize("form", ["srt", "vtt"])
def test_text_stays_text_in_a_written_file(tmp_path, form):
    cues = [Cue(0.5, 2, "a <b> c --> d & {e}"), Cue(3599.9996, 3601.25, "1984")]
    content = subtitles._as_file(cues, form)
    assert [(each.start, each.end) for each in pysubs2.SSAFile.from_string(content)] == [
        (500, 2000),
        (3_600_000, 3_601_250),
    ]
    assert content.count("-->") == 2 and "<b>" not in content


def test_a_long_recording_is_read_in_bounded_memory(tmp_path):
    rng = np.random.RandomState(0)
    write_wav(
        tmp_path / "a.wav", sound := rng.uniform(-0.5, 0.5, 16_000 * 600) * (np.arange(16_000 * 600) % 99_000 > 9000)
    )
    tracemalloc.start()
    end = 5 * 16_000
    for start, wave in subtitles._pieces(Utterance(Sample("a.wav", Files(str(tmp_path))), span=(5, 590)), 16_000, 30):
        assert round(start * 16_000) == end and np.allclose(wave[::99], sound[end : end + len(wave) : 99], atol=1e-4)
        end += len(wave)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert end == 590 * 16_000 and peak < 12e6  # the whole has 38 MB
