"""Speech: the cache of what frozen layers give, and the new head for another language."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from helpers import ROOT, assert_same_weights, call, exported, fork, results, rows, table
from recognisers import PLAIN, save_ctc, save_whisper
from safetensors.torch import load_file
from test_asr import corpus, loss_of, model_and_family, sung

from common.config import RunConfig
from common.errors import UsageError
from common.run import journal
from readers import speech
from recipes.asr import frozen, models

BASE = "facebook/wav2vec2-base-960h"
BELOW = ["--freeze", "feature_projection", "encoder.pos_conv_embed", "encoder.layer_norm", "encoder.layers.0"]
KINDS = pytest.mark.parametrize("flags", [BELOW, ["--new_head", 1]], ids=["layers", "head"])


def config(out):
    return json.loads((out / "model/config.json").read_text())


@pytest.mark.parametrize("norms_last", [False, True])
@pytest.mark.parametrize("kind", ["Wav2Vec2", "Hubert", "Data2VecAudio"])
def test_a_padded_batch_of_features_has_the_loss_of_its_waveforms(tmp_path, kind, norms_last):
    like, *rest = models.open_recogniser(save_ctc(tmp_path / "model", norms_last))
    known = getattr(transformers, f"{kind}Config")().to_dict().keys() - {"model_type", "architectures"}
    settings = {name: value for name, value in like.config.to_dict().items() if name in known}
    model = getattr(transformers, f"{kind}ForCTC")(getattr(transformers, f"{kind}Config")(**settings))
    model, family = model_and_family([model.eval(), *rest])
    items = [sung(family, text) for text in ("do re mi fa", "la")]
    expected = sum(loss_of(model, family, [item]).item() for item in items)
    base = model.requires_grad_(False).base_model
    base.encoder.layers[1].requires_grad_(True)
    assert frozen.frozen_depth(model) == 1
    frozen.accept_features(model, 1)
    family.trunk = frozen.Trunk()
    family.trunk.open(model, Accelerator(cpu=True))
    assert loss_of(model, family, items, cache_frozen=True).item() == pytest.approx(expected, rel=2e-3)  # kept in bf16
    base.feature_projection.requires_grad_(True)
    assert frozen.frozen_depth(model) == 0


@KINDS
def test_the_run_is_the_same_whatever_is_kept(asr, tmp_path, monkeypatch, flags):
    """Also after stops, which empty the cache, and with a worker, which cannot see it."""
    flags = [*flags, "--max_steps", 24, "--speeds", 1, "--eval_every", 12]
    passes, trunks, opened = [], [], frozen.Trunk.open

    def spy(trunk, *args):
        opened(trunk, *args)
        trunks.append(trunk)
        trunk._layers.register_forward_hook(lambda *_: passes.append(1))

    monkeypatch.setattr(frozen.Trunk, "open", spy)
    whole = asr.run(tmp_path / "whole", *flags)
    assert len(passes) == 24 + 5, "each utterance passes once"
    for extra in (["--stop_at", 5], ["--stop_at", 13, "--workers", 1], []):
        broken = asr.run(tmp_path / "broken", *flags, *extra)
    monkeypatch.setattr(frozen, "CACHE_BYTES", 10_000)
    passes.clear()
    small = asr.run(tmp_path / "small", *flags)
    assert len(passes) > 24 + 5 and 0 < sum(item["features"].nbytes for item in trunks[-1]._kept.values()) <= 10_000
    for out in (broken, small):
        assert_same_weights(out, whole)
        assert rows(out) == rows(whole)


@pytest.mark.parametrize("program", [[], [ROOT / "tests/programs/sharded.py"]], ids=["ddp", "sharded"])
def test_two_processes_equal_one(asr, tmp_path, program):
    flags = [*BELOW, *PLAIN, "--speeds", 1, "--max_steps", 3]
    script, *first = [*program, asr.script]
    fork([*first, *asr.flags(tmp_path / "two", *flags)], 2, script=script)
    assert_same_weights(tmp_path / "two", asr.run(tmp_path / "one", *flags), atol=1e-4)


def test_a_new_head_learns_and_is_an_ordinary_model(asr, tmp_path):
    flags = ["--model", BASE, "--new_head", 1, "--max_steps", 200, "--masks", 0, "--speeds", 1, "--save_every", 0]
    out = asr.run(tmp_path / "run", *flags)
    assert results(out)["final"]["cer"] < 0.3 and results(out)["verdict"]["metric"] == "cer"
    assert config(out)["num_hidden_layers"] == 1
    name = "wav2vec2.encoder.layers.0.attention.q_proj.weight"
    assert torch.equal(exported(out)[name], transformers.AutoModelForCTC.from_pretrained(BASE).get_parameter(name))

    call("--output_dir", out, "--predict", asr.photos / "val", script=asr.script)
    stock = transformers.pipeline("automatic-speech-recognition", str(out / "model"))
    val = speech.index_corpus(RunConfig(), str(asr.photos / "val"), None)
    heard = [stock(val.wave(i, 16_000, 60).astype(np.float32))["text"] for i in range(len(val))]
    assert heard == [row["text"] for row in table(out / "predictions.csv")] and all(heard)


@pytest.mark.parametrize("stop", [[], ["--stop_at", 4]], ids=["export", "checkpoint"])
def test_a_warm_start_keeps_the_new_head(asr, tmp_path, stop):
    source = asr.run(tmp_path / "source", "--new_head", 1, "--max_steps", 6, *stop)
    four = asr.run(tmp_path / "copy", "--init_from", source, "--max_steps", 1, "--lr", 0)
    stored = load_file(source / "checkpoints/step-4/model.safetensors") if stop else exported(source)
    torch.testing.assert_close({name: x for name, x in exported(four).items() if name in stored}, stored)
    assert any(".adapter." in name for name in stored)
    with pytest.raises(UsageError, match="already has such a head, on 1 layers"):
        asr.run(tmp_path / "deeper", "--init_from", source, "--new_head", 2)


def test_what_cannot_have_them_is_refused(asr, tmp_path):
    for flags, message in [
        (["--new_head", 3], "has so many layers"),
        (["--new_head", 1, "--model", save_whisper(tmp_path / "whisper"), "--language", "en"], "is for a Wav2Vec2"),
        (["--new_head", 1, "--lora", 2], "does not go with"),
        (["--new_head", 1, "--freeze_feature_encoder", "false"], "trains nothing else"),
        (["--cache_frozen"], "whose first layers are frozen"),
    ]:
        with pytest.raises(UsageError, match=message):
            asr.run(tmp_path / "run", *flags)
        shutil.rmtree(tmp_path / "run", ignore_errors=True)


def test_a_broken_recording_does_not_stop_the_check_of_the_language(asr, tmp_path):
    data = corpus(tmp_path / "data", dict.fromkeys("abc", (0.5, "xyz xyz")))  # letters that the model lacks
    found = speech.index_corpus(RunConfig(), str(data), None)
    (data / "a.wav").write_text("broken")
    assert models.misspelled_share(asr.teachers[0], found) > 0.8


@pytest.mark.parametrize(("name", "is_foreign"), [("an4", False), ("mboshi", True)])
def test_the_default_model_knows_english_from_mboshi(real_data, name, is_foreign):
    found = speech.index_corpus(RunConfig(), str(real_data / name / "train"), None)
    share = models.misspelled_share(BASE, found)
    assert share > 0.6 if is_foreign else share < 0.2


def test_the_expected_duration_knows_that_the_cache_fills(asr, tmp_path, monkeypatch, capsys):
    """Time passes only in the frozen layers, a minute for each of the 24 utterances, however long the run is."""
    passes, opened = [], frozen.Trunk.open

    def spy(trunk, *args):
        opened(trunk, *args)
        trunk._layers.register_forward_hook(lambda *_: passes.append(1))

    monkeypatch.setattr(frozen.Trunk, "open", spy)
    for module in (frozen, journal):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: 60 * len(passes)))
    asr.run(tmp_path / "run", *BELOW, "--speeds", 1, "--batch_size", 2, "--max_steps", 9000, "--stop_at", 3)
    assert 20 <= int(re.search(r"expected duration: about (\d+) minutes", capsys.readouterr().out)[1]) <= 28
