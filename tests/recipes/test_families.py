"""Moonshine, MMS and FunASR's models behind the one interface; and LoRA."""

import importlib.util
import json
import re

import numpy as np
import pytest
import torch
from helpers import ROOT, assert_same_weights, call, exported, fork, results, rows, table
from recognisers import PLAIN, save_ctc, save_funasr, save_mms, save_moonshine, save_whisper
from safetensors.torch import load_file
from test_asr import CPU, corpus, loss_of, model_and_family, run_snippet, sung

from common.checkpoint import read_weights
from common.errors import UsageError
from readers.sound import decode_sound
from recipes.asr.data import sung_words, tones
from recipes.asr.models import open_recogniser

WORDS = ("do", "re", "mi", "fa", "so", "la", "ti")
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
needs_funasr = pytest.mark.skipif(not importlib.util.find_spec("funasr"), reason="needs the funasr extra")
needs_peft = pytest.mark.skipif(not importlib.util.find_spec("peft"), reason="needs the lora extra")


def predicted(asr, out, source, *flags):
    call("--output_dir", out, "--predict", source, *flags, script=asr.script)
    return table(out / "predictions.csv")


def heard(path):
    with open(path, "rb") as file:
        return decode_sound(file, 16_000, 60)


def test_moonshine(asr, tmp_path):
    folder = save_moonshine(tmp_path / "model")
    model, family = model_and_family(open_recogniser(folder))
    item = sung(family, "la ti")
    labels = item["labels"]
    assert family.tokenizer.decode(labels) == "la ti</s>"
    logits = model(item["input"][None], decoder_input_ids=torch.tensor([[1, *labels[:-1]]])).logits[0]
    torch.testing.assert_close(loss_of(model, family, [item]), -logits.log_softmax(1)[range(6), labels].sum())

    out = asr.run(tmp_path / "run", "--model", folder, "--lr", 0.01, "--max_steps", 70, "--save_every", 0)
    assert rows(out)[-1]["loss"] < 0.6 * rows(out)[1]["loss"]
    (row,) = predicted(asr, out, asr.photos / "val/0.wav")
    assert row["text"] == run_snippet(out, heard(row["file"])) != ""
    assert json.loads((out / "model/generation_config.json").read_text())["num_beams"] == 1
    (row,) = predicted(asr, out, asr.photos / "val/0.wav", "--subtitles", "srt")
    assert f"\n{row['text']}\n" in (out / "subtitles/0.srt").read_text()


def test_a_frozen_whisper_encoder_hears_an_utterance_once(tmp_path):
    model, family = model_and_family(open_recogniser(save_whisper(tmp_path / "model")))
    encoder = model.eval().get_encoder()
    first, second = ([family.item(tones(said, np.random.RandomState(0)))] for said in ("do", "re mi"))
    encoded, decoded = [], []
    encoder.register_forward_hook(lambda _module, _inputs, output: encoded.append(output))
    model.proj_out.register_forward_hook(lambda _module, _inputs, output: decoded.append(output))

    @torch.no_grad()
    def logits():
        encoded.clear(), decoded.clear()
        family.spare_frozen(model)
        for items in (first, second, first):
            family.decode(model, family.batch(items, CPU), items, timed=False)
        return torch.cat(decoded, dim=1)

    expected = logits()
    assert len(encoded) == 3
    encoder.requires_grad_(False)
    assert logits().equal(expected) and len(encoded) == 2


def test_mms_loads_the_languages_adapter(asr, tmp_path):
    flags = ["--model", save_mms(tmp_path / "model"), "--lr", 0, "--max_steps", 1]
    out = asr.run(tmp_path / "run", *flags, "--language", "fra")
    adapter = load_file(tmp_path / "model/adapter.fra.safetensors")
    torch.testing.assert_close({name: exported(out)[name] for name in adapter}, adapter)
    assert json.loads((out / "model/vocab.json").read_text())["\xe9"] == 5
    (row,) = predicted(asr, out, asr.photos / "val/0.wav")
    assert row["text"].split() == re.sub("<.*?>", "", run_snippet(out, heard(row["file"]))).split()
    with pytest.raises(UsageError, match="only its adapter for fra"):
        predicted(asr, out, asr.photos / "val", "--language", "eng")
    with pytest.raises(UsageError, match=r"no adapter for --language fr\..*such as fra"):
        asr.run(tmp_path / "other", *flags, "--language", "fr")


@needs_funasr
@pytest.mark.parametrize("kind", ["Paraformer", "SenseVoiceSmall"])
def test_funasr_models_train_resume_and_export(asr, tmp_path, kind):
    sung_words(tmp_path / "data", train=24, val=3)
    flags = ["--model", save_funasr(tmp_path / "model", kind, WORDS), "--data", tmp_path / "data", "--lr", 0.01]
    flags += ["--max_steps", 12, "--save_every", 0, "--language", "en"]
    threads = torch.get_num_threads()
    asr.run(tmp_path / "resumed", *flags, "--stop_at", 5)
    assert_same_weights(asr.run(tmp_path / "resumed", *flags), out := asr.run(tmp_path / "run", *flags))
    assert rows(out)[-1]["loss"] < 0.7 * rows(out)[1]["loss"] and torch.get_num_threads() == threads
    torch.testing.assert_close(torch.load(out / "model/model.pt"), exported(out))
    (tmp_path / "model").rename(tmp_path / "gone")
    assert len(predicted(asr, out, tmp_path / "data/val", "--subtitles", "vtt")) == 3
    assert isinstance(run_snippet(out, heard(tmp_path / "data/val/0.wav")), str)
    torch.set_num_threads(threads)  # FunASR's own loader changes it

    state = torch.load(out / "model/model.pt")
    state.popitem()
    torch.save(state, out / "model/model.pt")
    with pytest.raises(UsageError, match="lacks 1 weights"):
        open_recogniser(str(out))


@needs_funasr
def test_sense_voice_trains_on_the_tags_of_its_data_and_on_no_others(asr, tmp_path, monkeypatch):
    from funasr.models.sense_voice.model import SenseVoiceSmall

    folder, forward, seen = save_funasr(tmp_path / "model", "SenseVoiceSmall", WORDS), SenseVoiceSmall.forward, set()
    tagged = {"emo_target": "<|HAPPY|>", "event_target": "<|BGM|>", "with_or_wo_itn": "<|withitn|>"}
    lines = [{"target": "do"} | tagged, {"target": "re"}, {"target": "mi, mi."}]
    with (tmp_path / "train.jsonl").open("w") as file:
        for number, line in enumerate(lines):
            print(json.dumps(line | {"source": str(asr.photos / f"train/{number}.wav")}), file=file)

    def noted(model, **batch):
        seen.update(tuple(row[1:5]) for row in batch["text"].tolist())
        return forward(model, **batch)

    monkeypatch.setattr(SenseVoiceSmall, "forward", noted)
    out = asr.run(
        tmp_path / "run", "--model", folder, "--data", tmp_path / "train.jsonl", "--val_data", asr.photos / "val"
    )
    assert {(25001, 24995, 25016, 3), (-1, -1, 25017, 4), (-1, -1, 25016, 5)} <= seen
    assert json.loads((out / "model/config.json").read_text())["use_itn"]


@needs_funasr
@pytest.mark.parametrize("kind", ["Paraformer", "SenseVoiceSmall"])
def test_funasr_losses_do_not_depend_on_how_a_batch_is_split(kind, tmp_path):
    model, family = model_and_family(open_recogniser(save_funasr(tmp_path / "model", kind, WORDS)))
    model.eval().sampling_ratio = 0
    items = [sung(family, "do re mi fa") | {"labels": family.labels(text, 99, None)} for text in ("do", "re mi fa so")]
    whole, parts = loss_of(model, family, items), sum(loss_of(model, family, [item]) for item in items)
    torch.testing.assert_close(whole, parts, rtol=1e-3, atol=0)


@needs_funasr
def test_a_funasr_folder_loads_its_own_weights_and_another_kind_names_one_that_works(tmp_path):
    import yaml

    base, tuned = (tmp_path / name for name in ("base", "tuned"))
    for folder in (base, tuned):
        save_funasr(folder, "Paraformer", WORDS)
    weights = {name: x + 1 for name, x in torch.load(tuned / "model.pt").items()}
    torch.save(weights, tuned / "model.pt")
    (tuned / "configuration.json").unlink()  # as FunASR's trainer leaves it
    settings = yaml.safe_load((tuned / "config.yaml").read_text()) | {"init_param": str(base / "model.pt")}
    (tuned / "config.yaml").write_text(yaml.safe_dump(settings))
    torch.testing.assert_close(open_recogniser(str(tuned))[0].state_dict(), weights)
    (tuned / "config.yaml").write_text(yaml.safe_dump(settings | {"model": "SeacoParaformer"}))
    for name in (str(tuned), "paraformer-zh"):
        with pytest.raises(UsageError, match="iic/speech_paraformer-large"):
            open_recogniser(name)


@pytest.mark.long
@needs_funasr
@pytest.mark.parametrize("kind", ["Paraformer", "SenseVoiceSmall"])
def test_funasr_models_learn_digits(asr, real_data, tmp_path, kind):
    """docs/asr.md quotes these scores."""
    flags = ["--model", save_funasr(tmp_path / "model", kind, DIGITS, 64, 2), "--data", real_data / "fsdd"]
    flags += ["--language", "en", "--lr", 3e-3, "--batch_seconds", 8, "--max_steps", 800, "--speeds", 1, "--masks", 0]
    flags += ["--test_split", "val", "--hold_out", "files", "--dev_share", 0]  # it trains on all, and exports the last
    out = asr.run(tmp_path / "run", *flags, "--save_every", 0, "--log_every", 100)
    print(results(out)["initial"], results(out)["final"])
    assert results(out)["final"]["wer"] < 0.15
    for row in predicted(asr, out, real_data / "fsdd/test/*_theo_0.wav")[:4]:
        assert run_snippet(out, heard(row["file"])).split("|>")[-1].strip() == row["text"]


@needs_peft
def test_lora_saves_little_resumes_exactly_and_exports_merged(asr, tmp_path):
    model = save_whisper(tmp_path / "model")
    flags = ["--model", model, "--lora", 2, "--freeze", "encoder", "--lr", 0.02, "--max_steps", 4, "--eval_every", 2]
    flags += ["--average_best", 2, "--batch_seconds", 60]
    asr.run(tmp_path / "resumed", *flags, "--stop_at", 1)
    asr.run(tmp_path / "resumed", *flags, "--gradient_checkpointing")
    assert_same_weights(tmp_path / "resumed", out := asr.run(tmp_path / "run", *flags))

    saved = [read_weights(out / f"checkpoints/step-{step}") for step in (2, 4)]
    assert len(saved[0]) == 20 and all(".decoder." in name and ".lora_" in name for name in saved[0])
    before, after = load_file(f"{model}/model.safetensors"), exported(out)
    assert before.keys() == after.keys() and isinstance(run_snippet(out, tones("do", np.random.RandomState(0))), str)
    for name, x in before.items():
        a, b = ([each.get(name.replace("weight", f"lora_{side}.default.weight")) for each in saved] for side in "AB")
        change = 2 * (sum(b) / 2) @ (sum(a) / 2) if a[0] is not None and a[0] is not b[0] else 0
        torch.testing.assert_close(after[name], x + change)
    assert not after["model.decoder.layers.0.fc1.weight"].equal(before["model.decoder.layers.0.fc1.weight"])

    save_whisper(tmp_path / "model")  # other random weights
    with pytest.raises(UsageError, match="the frozen model has different weights"):
        asr.run(tmp_path / "run", *flags, "--max_steps", 5)


@needs_peft
@pytest.mark.parametrize("save", [save_ctc, save_whisper])
def test_a_stopped_lora_run_starts_another_as_its_export_would(asr, tmp_path, save):
    model, few = save(tmp_path / "model"), ["--val_data", corpus(tmp_path / "val", {"a": (1, "do")})]
    flags = ["--model", model, *few, "--lora", 2, "--lr", 0.02, "--schedule", "inverse_sqrt", "--warmup", 0]
    stopped = asr.run(tmp_path / "stopped", *flags, "--stop_at", 2)
    finished = asr.run(tmp_path / "finished", *flags, "--max_steps", 2)
    flags = ["--model", model, *few, "--init_from", stopped, "--lr", 0, "--max_steps", 1]
    assert_same_weights(asr.run(tmp_path / "started", *flags), finished)

    with pytest.raises(UsageError, match="belong to other weights"):
        asr.run(tmp_path / "refused", *flags, "--model", finished)


@needs_peft
@pytest.mark.parametrize("program", [[], pytest.param([ROOT / "tests/programs/sharded.py"], marks=pytest.mark.long)])
def test_lora_on_a_ctc_model_trains_its_head_on_any_number_of_processes(asr, tmp_path, program):
    flags = ["--model", save_ctc(tmp_path / "model", masked=True), "--lora", 2, *PLAIN, "--speeds", 1, "--max_steps", 3]
    one, (script, *first) = asr.run(tmp_path / "one", *flags), [*program, asr.script]
    asr.run(tmp_path / "two", *flags, "--stop_at", 1)
    fork([*first, *asr.flags(tmp_path / "two", *flags)], 2, script=script)
    assert_same_weights(one, tmp_path / "two", atol=1e-4)
    assert {name for name in read_weights(one) if ".lora_" not in name} == {"lm_head.weight", "lm_head.bias"}
