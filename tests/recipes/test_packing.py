"""Whisper's packed windows, and subtitles as a prediction."""

import tracemalloc
from collections import Counter

import numpy as np
import pysubs2
import pytest
from helpers import assert_same_weights, call, fork, rows
from recognisers import PLAIN, save_whisper
from test_asr import model_and_family

from common.errors import UsageError
from common.loader import Decoder
from common.orders import Layout
from readers.samples import Files, Sample
from readers.speech import index_corpus
from recipes.asr import transcripts
from recipes.asr.data import Packs, sung_words, write_wav
from recipes.asr.family import Cue
from recipes.asr.models import open_recogniser
from train_asr import Config, training_order

SRT = """1
00:00:00,500 --> 00:00:02,000
one

2
00:00:03,000 --> 00:00:04,250
in two
lines

3
00:00:05,000 --> 00:00:06,000
[Music]

4
00:01:01,000 --> 00:01:03,500
1984
"""


@pytest.mark.parametrize("seed", range(15))
def test_every_epoch_packs_each_utterance_once(seed):
    rng = np.random.RandomState(seed)
    count, windows = rng.randint(1, 150), rng.randint(1, 5)
    seconds, continues = rng.uniform(0.4, rng.choice([4, 29]), count), rng.rand(count) < rng.choice([0, 0.8])
    languages = np.sort(rng.randint(-1, 2, count))
    packs = Packs(seconds, continues, languages, 30, windows, seed)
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
    (tmp_path / "data/a.srt").write_text(SRT)
    cfg = Config(output_dir=str(tmp_path / "run"), pack=True, timestamps=timed, speeds=[1])
    corpus = index_corpus(cfg, str(tmp_path / "data"), None)
    _, family = model_and_family(open_recogniser(whisper, "de", corpus))
    order = training_order(cfg, family, corpus, 30)
    (job,) = order.jobs(Layout(200, 0, 0, 1, 1), range(1))
    (window,) = Decoder(order.samples, substitute=False)[job][0]["host"]
    text = (
        "<|0.00|> one<|1.50|><|2.50|> in two lines<|3.76|><|3.90|> 1984<|6.40|>"
        if timed
        else "<|notimestamps|> one in two lines 1984"
    )
    assert (
        family.tokenizer.decode(window["labels"], decode_with_timestamps=True)
        == f"<|de|><|transcribe|>{text}<|endoftext|>"
    )
    expected = np.concatenate([sound[8000:68_000], np.zeros(2400), sound[61 * 16_000 : 1_016_000]])
    assert (window["input"] - family.item(expected.astype(np.float32))["input"]).abs().mean() < 1e-3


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
    content = transcripts._as_file(cues, form)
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
    for start, wave in transcripts._pieces(Sample("a.wav", Files(str(tmp_path)), span=(5, 590)), 16_000, 30):
        assert round(start * 16_000) == end and np.allclose(wave[::99], sound[end : end + len(wave) : 99], atol=1e-4)
        end += len(wave)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert end == 590 * 16_000 and peak < 12e6  # the whole has 38 MB
