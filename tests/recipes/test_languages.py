"""Scores, letter case and Whisper's tokens in many languages."""
# ruff: noqa: RUF001

import json
import shutil
from functools import wraps
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from helpers import call, results, rows, table
from layouts import listed
from recognisers import save_whisper
from test_asr import corpus, loss_of, model_and_family, sung
from test_families import heard

import train_asr
from common.errors import UsageError
from common.files import write_csv
from recipes.asr.models import open_recogniser
from recipes.asr.transcripts import error_rates
from recipes.asr.whisper import detect_language


@pytest.mark.parametrize(
    ("reference", "prediction", "language", "wer", "cer"),
    [
        ("我们 去 公园", "我们去公园", None, 0, 0),
        ("看菊花。", "看梅花", "zh", 1 / 3, 1 / 3),
        ("打开 the Wi-Fi", "打开the wi fi", None, 0, 0),
        ("ｶﾒﾗを 買う", "カメラを買った", "ja", 2 / 6, 2 / 6),
        ("น้ำ", "น้า", "th", 1 / 3, 1 / 3),
        ("IRMAK İzmir", "ırmak izmir", "Turkish", 0, 0),
        ("IRMAK", "irmak", "tr-TR", 1, 1 / 5),
        ("Işık İstanbul", "ışık istanbul", None, 0, 0),
        ("I love İstanbul", "i love istanbul", None, 0, 0),
        ("Maße", "Masse", "de", 1, 2 / 4),
        ("Maße", "MAẞE", "de", 0, 0),
        ("ΟΔΟΣ", "οδός", "el", 0, 0),
        ("πότε", "ποτέ", "el", 1, 2 / 4),
        ("안녕 하세요", "안녕하세요", "ko", 1, 1 / 6),
    ],
)
def test_scores(reference, prediction, language, wer, cer):
    assert error_rates([reference], [prediction], [language]) == pytest.approx({"wer": wer, "cer": cer})


def texts_in(folder, texts, languages=None):
    corpus(folder, {str(i): (1, text) for i, text in enumerate(texts)})
    if languages:
        lines = [(f"{i}.wav", *pair) for i, pair in enumerate(zip(texts, languages, strict=True))]
        write_csv(folder / "metadata.csv", ["file_name", "text", "Language"], lines)
    return ["--data", folder, "--val_data", folder, "--hold_out", "files", "--pack", "false", "--max_steps", 1]


@pytest.mark.parametrize(
    ("model", "texts", "languages", "letters"),
    [
        ("scratch", ["IŞIK", "İki"], None, "ışki"),
        ("scratch", ["ΟΔΟΣ", "ΣΟ"], None, "οδςσ"),
        ("scratch", ["ΟΔΟΣ", "ΟΔΟΣ"], None, "οδς"),
        ("scratch", ["IS", "IS"], ["en", "tr"], "iıs"),
        (None, ["iki", "ılık"], None, "İK"),
        (None, ["Maße", "so"], None, "ẞ"),
    ],
)
def test_a_ctc_vocabulary_gets_just_the_letters_that_are_needed(asr, tmp_path, model, texts, languages, letters):
    flags = [*texts_in(tmp_path / "data", texts, languages), "--model", model or asr.teachers[0]]
    out = asr.run(tmp_path / "run", *flags, "--batch_seconds", 9)
    found = {token for token in json.loads((out / "model/vocab.json").read_text()) if len(token) == 1}
    assert found - set("|" if model else "|ADEFILMORST") == set(letters) and not table(out / "skipped.csv")


def test_cer_ranks_checkpoints_where_words_have_no_spaces(asr, tmp_path):
    out = asr.run(tmp_path / "run", *texts_in(tmp_path / "data", ["你好", "世界 ok"]), "--model", "scratch")
    assert results(out)["verdict"]["metric"] == "cer" and results(out)["verdict"]["samples"] == 2


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return save_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture
def given(monkeypatch):
    """The first tokens of each utterance in training, and the languages that decoding is told."""
    from transformers import WhisperForConditionalGeneration as Whisper

    seen, forward, generate = {"training": [], "decoding": []}, Whisper.forward, Whisper.generate

    @wraps(forward)
    def noting(model, *args, **options):
        if model.training and options["decoder_input_ids"].shape[1] > 1:
            seen["training"] += options["decoder_input_ids"][:, 1].tolist()
        return forward(model, *args, **options)

    def decoding(model, **options):
        seen["decoding"] += options.get("language", [None])
        return generate(model, **options)

    monkeypatch.setattr(Whisper, "forward", noting)
    monkeypatch.setattr(Whisper, "generate", decoding)
    return seen


EN, DE, FR = 50259, 50261, 50265


def test_whisper_follows_a_column_and_its_export_detects(asr, whisper, tmp_path, given):
    flags = [*texts_in(tmp_path / "data", ["a", "b", "c"], ["German", "fr-CA", "en"]), "--model", whisper]
    assert [row["language"] for row in listed(train_asr, tmp_path, *flags[:6])][:3] == ["German", "fr-CA", "en"]
    out = asr.run(tmp_path / "mixed", *flags, "--batch_seconds", 90)
    assert sorted(given["training"]) == [EN, DE, FR] and given["decoding"] == ["de", "fr", "en"] * 2
    assert json.loads((out / "model/generation_config.json").read_text()).get("language") is None

    model, extractor, _ = open_recogniser(str(out))
    call("--output_dir", out, "--predict", file := asr.photos / "val/0.wav", script=asr.script)
    token = model.detect_language(extractor(heard(file), sampling_rate=16_000, return_tensors="pt").input_features)
    assert model.generation_config.lang_to_id[f"<|{table(out / 'predictions.csv')[0]['language']}|>"] == token
    call("--output_dir", out, "--predict", file, "--language", "fr", script=asr.script)
    assert given["decoding"][-1] == "fr"
    with pytest.raises(UsageError, match="no --language xx"):
        call("--output_dir", out, "--predict", file, "--language", "xx", script=asr.script)

    given["training"].clear()
    asr.run(tmp_path / "overruled", *flags, "--batch_seconds", 90, "--language", "de")
    assert given["training"] == [DE] * 3


def test_whisper_packs_and_hears_the_language_that_nothing_states(asr, tmp_path, given):
    torch.manual_seed(0)
    folder = save_whisper(tmp_path / "model")
    data = corpus(tmp_path / "data", dict.fromkeys("abc", (1, "do")))
    flags = ["--model", folder, "--data", data, "--max_steps", 2, "--timestamps", 1]
    asr.run(tmp_path / "run", *flags, "--stop_at", 1)
    out = asr.run(tmp_path / "run", *flags)
    model, extractor, _ = open_recogniser(folder)
    x = extractor(heard(data / "a.wav"), sampling_rate=16_000, return_tensors="pt").input_features
    token = model.detect_language(x).item()
    assert given["training"] == [token, token] and token != EN and rows(out)[1]["audio_seconds"] > 2
    code = json.loads((out / "model/generation_config.json").read_text())["language"]
    assert model.generation_config.lang_to_id[f"<|{code}|>"] == token


@pytest.mark.parametrize(
    ("english", "code"), [([0.01, 0.3, 0.7], "de"), ([0.99, 0.95, 0.2], "en"), ([0.99, 0.99, 0.05], "auto")]
)
def test_whisper_goes_on_detecting_only_if_it_is_sure_of_several_languages(english, code):
    model = Mock(side_effect=[Mock(logits=torch.tensor([[[p, 1 - p]]]).log()) for p in english])
    model.generation_config = Mock(lang_to_id={"<|en|>": 0, "<|de|>": 1}, decoder_start_token_id=2)
    assert detect_language(model, Mock(), np.zeros((3, 1)), torch.device("cpu")) == code


def test_an_utterance_of_unknown_language_gets_the_detected_one_and_no_loss_for_it(whisper):
    model, family = model_and_family(open_recogniser(whisper, "auto"), "auto")
    item, tokenizer = sung(family, "do"), family.tokenizer
    x, rest = item["input"].T[None], tokenizer.convert_tokens_to_ids(["<|transcribe|>", "<|notimestamps|>", "Ġdo"])
    logits = model(x, decoder_input_ids=torch.tensor([[50258, model.detect_language(x), *rest]])).logits[0]
    expected = -logits[1:].log_softmax(1)[range(4), [*rest, 50257]].sum()
    torch.testing.assert_close(loss_of(model, family, [item]), expected)


def test_a_whisper_without_its_generation_config(asr, whisper, tmp_path, given):
    shutil.copytree(whisper, tmp_path / "old", ignore=shutil.ignore_patterns("generation_config.json"))
    config = json.loads((tmp_path / "old/config.json").read_text())
    (tmp_path / "old/config.json").write_text(json.dumps(config | {"max_length": 10}))
    flags = [*texts_in(tmp_path / "data", ["a", "b"]), "--model", tmp_path / "old", "--language", "german"]
    out = asr.run(tmp_path / "run", *flags)
    assert given["training"] == [DE] and set(given["decoding"]) == {"de"}
    assert json.loads((out / "model/generation_config.json").read_text())["language"] == "de"


def test_unknown_languages_are_refused_before_training(asr, whisper, tmp_path):
    flags = texts_in(tmp_path / "data", ["a", "b"], ["en", "elvish"])
    with pytest.raises(UsageError, match="no language elvish"):
        asr.run(tmp_path / "a", *flags, "--model", whisper)
    with pytest.raises(UsageError, match="--language elvish is unknown"):
        asr.run(tmp_path / "b", *flags, "--language", "elvish")
    assert not (tmp_path / "a/metrics.jsonl").exists() and rows(asr.run(tmp_path / "c", *flags))
