"""train_asr.py from flags to files."""

import json
import re
import shutil
from pathlib import PureWindowsPath
from types import SimpleNamespace

import numpy as np
import pysubs2
import pytest
import torch
import yaml
from helpers import ROOT, assert_same_weights, call, exported, fork, results, rows, table
from layouts import folder
from recognisers import PLAIN, save_ctc, save_whisper

import train_asr
from benchmarks.inputs import SPEECH_KINDS, untrained_recogniser
from common.checkpoint import read_weights
from common.errors import UsageError
from common.files import write_csv
from recipes.asr import models
from recipes.asr.data import sung_words, tones, write_wav
from recipes.asr.models import family_of, load_recogniser, open_recogniser
from recipes.asr.transcripts import error_rates
from train_asr import Config, Objective, learning_rate, spec_augment

CPU = torch.device("cpu")


def corpus(folder, clips):
    """From {name: (seconds, transcript)}."""
    for name, (seconds, _) in clips.items():
        rng = np.random.RandomState(list(f"{folder.name}/{name}".encode()))  # no file is a copy of another
        write_wav(folder / f"{name}.wav", 0.1 * rng.randn(round(16_000 * seconds)))
    write_csv(folder / "metadata.csv", ["file_name", "text"], [(f"{n}.wav", text) for n, (_, text) in clips.items()])
    return folder


def model_and_family(parts, language=None):
    return parts[0], family_of(*parts, language, 60)


def sung(family, text):
    """An item to train on."""
    item = family.item(tones(text, np.random.RandomState(0)))
    return item | {"labels": family.labels(text, item["length"], family.language_of(None))}


def loss_of(model, family, items, **settings):
    return Objective(Config(**{"masks": 0} | settings), model, family)(model, items, CPU)


def skipped(out):
    return {row["file"].split("/")[-1].removesuffix(".wav"): row["reason"] for row in table(out / "skipped.csv")}


def vocabulary(out):
    return json.loads((out / "model/vocab.json").read_text())


def run_snippet(out, wave):
    snippet = re.search(r"```python\n(.*?)```", (out / "model/README.md").read_text(), re.DOTALL)[1]
    exec(snippet, names := {"folder": str(out / "model"), "wave": wave.astype(np.float32)})
    return names["text"].strip()


@pytest.mark.parametrize("flag", ["--text_column", "--label_column"])
def test_the_transcripts_may_be_in_any_column(asr, tmp_path, flag):
    data = corpus(tmp_path / "data", dict.fromkeys("abcd", (1, "")))
    write_csv(data / "metadata.csv", ["file_name", "said"], [(f"{name}.wav", name) for name in "abcd"])
    assert results(asr.run(tmp_path / "run", "--data", data, flag, "said", "--max_steps", 1))["finished"]


def test_error_rates_are_totals_over_the_corpus():
    rates = error_rates(
        ["Put the kettle on, please!", "No.", "it\u2019s 007"], ["PUT A KETTLE ON PLEASE", "", "It's 7"], [None] * 3
    )
    assert rates == pytest.approx({"wer": 3 / 8, "cer": (3 + 2 + 2) / (24 + 2 + 8)})


def test_funasrs_schedules():
    def at(updates, total, **settings):
        return [learning_rate(Config(**settings), update - 1, total) for update in updates]

    assert at([1, 50, 100, 400], 1000, schedule="inverse_sqrt", lr=2) == pytest.approx([0.02, 1, 2, 1])
    transformer_paper = [320**-0.5 * min(s**-0.5, s * 100**-1.5) for s in (1, 100, 999)]
    assert at([1, 100, 999], 1000, schedule="noam", lr=1) == pytest.approx(transformer_paper)
    assert at([5, 10, 55, 99, 100, 120], 99, schedule="linear", lr=2) == pytest.approx([1, 2, 1, 2 / 90, 0, 0])
    stages = at([5, 10, 50, 75, 100, 120], 100, schedule="three_stage", lr=1, hold=0.4)
    assert stages == pytest.approx([0.505, 1, 1, 0.1, 0.01, 0.01])


def test_masks_and_warps_stay_within_each_true_length():
    x, lengths = torch.rand(200, 60, 20) + 1, torch.tensor([60, 20] * 100)
    y = spec_augment(Config(masks=1, time_mask=0.25, channel_mask=0.2), x, lengths)
    assert y[1::2, 20:].equal(x[1::2, 20:]) and ((y == x) | (y == 0)).all()
    frames, channels = (y == 0).all(dim=2).sum(dim=1), (y[:, :20] == 0).sum(dim=1).eq(20).sum(dim=1)
    assert (frames[::2].max(), frames[1::2].max(), frames.min(), channels[1::2].max()) == (15, 5, 0, 4)
    ramp = torch.arange(60.0)[None, :, None].repeat(200, 1, 2)
    moved = (spec_augment(Config(masks=0, time_warp=3), ramp, lengths) - ramp).abs()
    assert not moved[1::2, 20:].any() and 2.5 < moved.max() < 4


def test_the_ctc_loss_is_transformers_and_ignores_padding(tmp_path):
    model, family = model_and_family(load_recogniser(save_ctc(tmp_path / "model", masked=True)))
    said = ["do", "la ti"]
    items = [sung(family, text) for text in said]
    labels = [torch.tensor([family.tokenizer(text.upper()).input_ids]) for text in said]
    expected = sum(model(item["input"][None], labels=y).loss for item, y in zip(items, labels, strict=True))
    torch.testing.assert_close(loss_of(model, family, items), expected)
    assert loss_of(model, family, items, masks=2, channel_mask=0.9).item() != pytest.approx(expected.item(), rel=1e-3)


@pytest.fixture(scope="module")
def learned(asr, tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("learned")
    sung_words(tmp_path / "data", train=80, val=10)
    flags = [
        f"--{name}={value}"
        for name, value in yaml.safe_load(train_asr.DEMO.read_text()).items()
        if name in ("model", "lr", "masks")
    ]
    flags += ["--freeze_feature_encoder", "false", "--speeds", 1, "--data", tmp_path / "data", "--log_every", 50]
    return asr.run(tmp_path / "run", *flags, "--max_steps", 300, "--save_every", 0)


@pytest.mark.parametrize("lora", ["none", 2])
def test_a_model_that_training_harms_is_exported_as_it_came(asr, learned, tmp_path, lora):
    if lora != "none":
        pytest.importorskip("peft")
    flags = ["--model", learned, "--lora", lora, "--lr", 0.5, "--max_steps", 2, "--eval_every", 1, "--export", "best"]
    out = asr.run(tmp_path / "run", *flags)
    assert results(out)["exported_step"] == 0 and results(out)["final"] == results(out)["initial"]
    assert rows(out)[-1]["wer"] > 0.5 > results(out)["final"]["wer"]
    assert_same_weights(out, learned)


def test_a_ctc_models_cues_follow_its_frames(tmp_path):
    model, family = model_and_family(open_recogniser(save_ctc(tmp_path / "model")))
    items = [family.item(np.ones(20 * 16_000, np.float32))]
    inputs = family.batch(items, CPU)
    ids = torch.zeros(model(**inputs).logits.shape[1], dtype=torch.long)  # blanks, 20 ms apart
    written = {50: "DDO|MI", 100: "|LA", 200: "SO", 400: "|FA" + "|" * 300 + "RE|", 750: "TI|" * 30}
    for frame, letters in written.items():
        ids[frame : frame + len(letters)] = torch.tensor(family.tokenizer.convert_tokens_to_ids(list(letters)))

    def network(**_):
        return SimpleNamespace(logits=torch.nn.functional.one_hot(ids)[None])

    (heard,) = family.decode(network, inputs, items, timed=True)
    assert [cue.text for cue in heard.cues] == ["DO MI", "LA", "SO", "FA", "RE", " ".join(["TI"] * 28), "TI TI"]
    frames = [(50, 56), (101, 103), (200, 202), (401, 403), (703, 705), (750, 833), (834, 839)]
    np.testing.assert_allclose([cue[:2] for cue in heard.cues], 0.02 * np.array(frames), atol=0.03)


def test_subtitles_are_timed_over_the_whole_recording_and_named_after_it(asr, learned, tmp_path):
    rng, parts, starts = np.random.RandomState(0), [], []
    for _ in range(40):
        starts.append(sum(map(len, parts)) / 16_000)
        parts += [tones("do mi la", rng), 0.02 * rng.randn(rng.randint(24_000, 40_000))]
    write_wav(tmp_path / "talks/a.wav", np.concatenate(parts))
    write_wav(tmp_path / "talks/deep/A.wav", np.zeros(8000))
    (tmp_path / "talks/b.mp3").write_text("broken")
    flags = ["--output_dir", learned, "--predict", tmp_path / "talks", "--subtitles", "srt"]
    call(*flags, "--predict_to", tmp_path / "to", script=asr.script)
    talk, silence = table(tmp_path / "to/predictions.csv")
    assert talk["subtitles"] == str(tmp_path / "to/subtitles/a.srt") and list(skipped(tmp_path / "to")) == ["b.mp3"]
    assert silence["subtitles"] == str(tmp_path / "to/subtitles/deep/A.srt") and silence["text"] == ""
    found = [cue.start / 1000 for cue in pysubs2.load(talk["subtitles"])]
    assert sum(min(abs(start - each) for each in found) < 0.3 for start in starts) >= 37 and len(found) <= 48

    folder(tmp_path / "theirs", ["subtitles/a.srt"])
    with pytest.raises(UsageError, match="holds subtitles of its own"):
        call(*flags, "--predict_to", tmp_path / "theirs", script=asr.script)


def test_it_learns_from_scratch_and_transcribes_a_long_recording(asr, learned, tmp_path, capsys):
    out = learned
    assert results(out)["final"]["wer"] < 0.2 and all(row["padding"] <= 0.1 for row in rows(out)[1:])

    rng = np.random.RandomState(1)
    said = [" ".join(rng.choice(["do", "mi", "la"], 3)) for _ in range(90)]
    write_wav(tmp_path / "new/long.wav", np.concatenate([tones(f"{text} ", rng) for text in said]))  # 100 s
    write_wav(tmp_path / "new/short.wav", short := tones("so fa", rng))
    write_wav(tmp_path / "new/silent.wav", np.zeros(8000))
    (tmp_path / "new/broken.mp3").write_bytes(b"no sound")
    call("--output_dir", out, "--predict", tmp_path / "new", script=asr.script)
    long, one, silent = (row["text"] for row in table(out / "predictions.csv"))
    assert (
        error_rates([" ".join(said)], [long], [None])["cer"] < 0.25 and one == run_snippet(out, short) != silent == ""
    )
    assert list(skipped(out)) == ["broken.mp3"] and not list(out.glob(".plainloop.scratch"))

    call("--output_dir", out, "--eval_only", "--val_data", out.parent / "data/val", script=asr.script)
    assert json.loads(capsys.readouterr().out.splitlines()[-1]) == results(out)["final"]


def test_awkward_clips_are_trained_on_or_listed(asr, tmp_path):
    clips = {"long": (25, "do re"), "tiny": (0.1, "a"), "tinier": (0.01, "a"), "na": (1, "NA"), "bond": (1, "007")}
    clips |= {"dense": (0.5, "do" * 50), "empty": (1, ""), "endless": (61, "do")}
    flags = ["--data", corpus(tmp_path / "data", clips), "--val_data", asr.photos / "val", "--speeds", 1]
    out = asr.run(tmp_path / "run", *flags, "--max_steps", "none", "--epochs", 1)
    assert skipped(out) == {
        "dense": "its transcript needs 100 frames, and its sound gives 24",
        "empty": "empty transcript",
        "endless": "longer than the limit of 60 s",
    }
    assert sum(row["audio_seconds"] for row in rows(out)[1:]) == pytest.approx(25 + 0.1 + 0.1 + 1 + 1)
    tokenizer = load_recogniser(str(out / "model"))[2]
    assert tokenizer.decode(tokenizer("NA 007").input_ids, group_tokens=False) == "NA 007"


def test_new_characters_leave_the_old_outputs_alone(asr):
    (old, *_), (new, _, tokenizer) = (load_recogniser(asr.teachers[0], text) for text in ("do re", "\xe9\xdf?do"))
    assert set(tokenizer.get_vocab()) - set("ADEFILMORST|") == {"\xc9", "?", "<pad>", "<s>", "</s>", "<unk>"}
    x = torch.randn(1, 4000)
    torch.testing.assert_close(new(x).logits[..., :16], old(x).logits)
    assert new(x).logits.argmax(dim=2).equal(old(x).logits.argmax(dim=2))


def test_a_stopped_runs_head_stays_with_its_characters(asr, tmp_path):
    """Each corpus adds one character, so the two heads have the same shape."""
    old, new = (corpus(tmp_path / letter, dict.fromkeys("abcd", (1, f"do {letter}"))) for letter in "zb")
    stopped = asr.run(tmp_path / "stopped", "--data", old, "--stop_at", 2)
    flags = ["--data", new, "--init_from", stopped, "--lr", 0, "--max_steps", 2]
    asr.run(tmp_path / "run", *flags, "--stop_at", 1)
    out = asr.run(tmp_path / "run", *flags)
    before, after = read_weights(stopped)["lm_head.weight"], exported(out)["lm_head.weight"]
    assert vocabulary(out)["Z"] == len(before) - 1 and after[: len(before)].equal(before) and before[-1].any()
    assert not after[vocabulary(out)["B"]].any()


@pytest.fixture
def z_then_b(asr, tmp_path):
    """Flags for two runs. The second starts from the first, and so has Z before B, which by itself it would not."""
    z, bz = (corpus(tmp_path / text, dict.fromkeys("abcd", (1, f"do {text}"))) for text in ("z", "bz"))
    few = ["--val_data", corpus(tmp_path / "val", {"a": (1, "do")}), "--max_steps", 3]
    return ["--data", z, *few], ["--data", bz, *few]


@pytest.mark.parametrize("stop", [[], ["--stop_at", 2]], ids=["finished", "stopped"])
def test_a_run_keeps_the_order_of_its_characters_when_its_source_is_gone(asr, tmp_path, z_then_b, stop):
    source = asr.run(tmp_path / "source", *z_then_b[0], *stop)
    flags = [*z_then_b[1], "--init_from", source]
    whole = asr.run(tmp_path / "whole", *flags)
    stopped = asr.run(tmp_path / "run", *flags, "--stop_at", 1)
    shutil.rmtree(source)
    third = asr.run(tmp_path / "third", *z_then_b[1], "--init_from", stopped)
    out = asr.run(tmp_path / "run", *flags)
    assert vocabulary(whole)["Z"] < vocabulary(whole)["B"]
    assert vocabulary(out) == vocabulary(third) == vocabulary(whole)
    assert_same_weights(out, whole)


def test_a_source_whose_characters_have_changed_places_is_refused(asr, tmp_path, z_then_b):
    flags = [*z_then_b[1], "--init_from", asr.run(tmp_path / "source", *z_then_b[0])]
    asr.run(tmp_path / "run", *flags, "--stop_at", 1)
    shutil.rmtree(tmp_path / "source")
    asr.run(tmp_path / "source", *z_then_b[1])
    with pytest.raises(UsageError, match="the vocabulary has different places for its characters"):
        asr.run(tmp_path / "run", *flags)


def test_a_hub_id_keeps_its_slash_on_windows(monkeypatch):
    monkeypatch.setattr("common.exports.Path", PureWindowsPath)
    monkeypatch.setattr(models, "model_config", lambda name: {"owner/name": {}}[name])
    monkeypatch.setattr(models, "_load_pretrained", lambda name, to_train: name)
    assert models._load("owner/name", to_train=True) == "owner/name"


def test_wrong_stated_lengths_only_split_the_pass(asr, tmp_path, monkeypatch):
    monkeypatch.setattr("readers.speech.MEASURED", 0)
    lines = [
        {"source": str(asr.photos / "train" / r["file_name"]), "target": r["text"], "source_len": 5}
        for r in table(asr.photos / "train/metadata.csv")
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    padded, loss = [], Objective.__call__

    def noted(objective, model, items, device):
        padded.append(len(items) * max(item["seconds"] for item in items))
        return loss(objective, model, items, device)

    monkeypatch.setattr(Objective, "__call__", noted)
    # Nothing is held out: which absolute paths those are would depend on the temporary folder's name.
    manifest = tmp_path / "a.jsonl"
    out = asr.run(tmp_path / "run", "--data", manifest, "--val_data", manifest, "--hold_out", "files", "--max_steps", 1)
    assert rows(out)[1]["audio_seconds"] > 15 and max(padded) <= 3.3


def test_a_test_split_never_ranks_checkpoints(asr, tmp_path):
    data = shutil.copytree(asr.photos, tmp_path / "data")
    (data / "val").rename(data / "test")
    out = asr.run(tmp_path / "run", "--data", data, "--eval_every", 2, "--average_best", 2)
    assert [row["step"] for row in rows(out) if "wer" in row] == [] and results(out)["initial"]["wer"] > 0
    assert [row["step"] for row in rows(out) if "dev_wer" in row] == [0, 2, 4, 6]
    assert results(out)["final"].keys() == {"wer", "cer", "dev_wer", "dev_cer"}


def test_resume_is_exact_after_two_stops_in_one_split(asr, tmp_path):
    flags = ["--data_splits", 2, "--max_steps", 20, "--time_warp", 2, "--schedule", "three_stage", "--save_every", 0]
    flags += ["--model", "scratch", "--eval_every", 8, "--average_best", 2]
    for extra in (["--stop_at", 1], ["--stop_at", 3, "--workers", 1], ["--stop_at", 16], []):
        out = asr.run(tmp_path / "broken", *flags, *extra)
    assert_same_weights(out, whole := asr.run(tmp_path / "whole", *flags))
    assert rows(out) == rows(whole)


@pytest.mark.parametrize("program", [[], [ROOT / "tests/programs/sharded.py"]], ids=["ddp", "sharded"])
def test_unequal_batches_on_two_processes_equal_one(asr, tmp_path, program):
    clips = {str(i): (s, "do re mi"[: i + 1].strip()) for i, s in enumerate([2.9, 0.9, 0.92, 0.95, 0.5, 0.51])}
    flags = ["--data", corpus(tmp_path / "data", clips), "--val_data", asr.photos / "val", *PLAIN, "--speeds", 1]
    flags += ["--model", save_ctc(tmp_path / "model", masked=True), "--max_steps", "none", "--epochs", 2]
    one, (script, *first) = asr.run(tmp_path / "one", *flags), [*program, asr.script]
    for extra in (["--stop_at", 2, "--grad_accum", 2], []):
        fork([*first, *asr.flags(tmp_path / "two", *flags, *extra)], 2, script=script)
    assert results(one)["step"] == 6 and results(tmp_path / "two")["processes"] == 2
    assert [row["loss"] for row in rows(tmp_path / "two")[1:]] == pytest.approx(
        [row["loss"] for row in rows(one)[1:]], rel=1e-4
    )
    assert_same_weights(one, tmp_path / "two", atol=1e-4)
    assert results(tmp_path / "two")["final"] == results(one)["final"]


def test_freezing_and_the_summary(asr, tmp_path, capsys):
    out = asr.run(tmp_path, "--freeze", "encoder.layers.0,feature_projection", "--max_steps", 2)
    before = load_recogniser(asr.teachers[0])[0].state_dict()
    fixed = {name for name, x in exported(out).items() if name in before and x.equal(before[name])}
    frozen = {name for name in before if re.search(r"layers\.0\.|feature_", name)}
    assert frozen <= fixed and not any("layers.1.feed" in name for name in fixed)
    total, trained = (sum(before[name].numel() for name in names) for names in (before, before.keys() - frozen))
    assert f"model: {total:,} parameters, {trained:,} trainable ({trained / total:.1%})" in capsys.readouterr().out


def test_whisper(asr, tmp_path):
    clips = {"a": (1, "do re"), "b": (29.5, "007"), "c": (2, "mi"), "wordy": (5, "zq " * 300), "long": (31, "do")}
    flags = ["--model", save_whisper(tmp_path / "model"), "--data", corpus(tmp_path / "data", clips), "--lr", 0.05]
    flags += ["--val_data", corpus(tmp_path / "val", {"a": (1, "do re"), "long": (40, "do")}), "--language", "German"]
    flags += ["--pack", "false"]
    out = asr.run(tmp_path / "run", *flags, "--batch_seconds", 120, "--speeds", 0.9, "--max_steps", 4, "--warmup", 0)
    assert skipped(out).keys() == {"wordy", "long"} and "over the limit of 448" in skipped(out)["wordy"]
    assert rows(out)[-1]["loss"] < rows(out)[1]["loss"] and rows(out)[1]["audio_seconds"] == pytest.approx(
        32.83, abs=0.01
    )

    model, family = model_and_family(load_recogniser(str(out / "model")))
    item, wave = sung(family, "do"), tones("do", np.random.RandomState(0))
    labels, tokenizer = item["labels"], family.tokenizer
    assert tokenizer.decode(labels) == "<|de|><|transcribe|><|notimestamps|> do<|endoftext|>"
    expected = len(labels) * model(item["input"].T[None], labels=torch.tensor([labels])).loss
    torch.testing.assert_close(loss_of(model, family, [item]), expected)
    assert model.proj_out.weight is model.model.decoder.embed_tokens.weight
    assert isinstance(run_snippet(out, wave), str)
    with pytest.raises(UsageError, match="no --language klingon"):
        load_recogniser(str(out / "model"), language="Klingon")


def test_mistakes_get_a_clear_error(asr, tiny_teachers, tmp_path):
    with pytest.raises(UsageError, match="CTC model or Whisper"):
        asr.run(tmp_path / "a", "--model", tiny_teachers[0])
    write_wav(tmp_path / "bare/a.wav", np.zeros(100))
    with pytest.raises(UsageError, match="sound files with transcripts"):
        asr.run(tmp_path / "b", "--data", tmp_path / "bare")


@pytest.mark.parametrize("kind", SPEECH_KINDS[1:])
def test_other_ctc_families_learn_and_export(asr, tmp_path, kind):
    import transformers

    untrained_recogniser(tmp_path / "model", kind)
    flags = ["--model", tmp_path / "model", "--max_steps", 10, "--save_every", 0, "--log_every", 5]
    out, control = (asr.run(tmp_path / f"lr-{lr}", *flags, "--lr", lr) for lr in (0.02, 0))
    assert rows(out)[-1]["loss"] < 0.7 * rows(control)[-1]["loss"]  # on the same batches
    recognise = transformers.pipeline("automatic-speech-recognition", str(out / "model"), device="cpu")
    assert isinstance(recognise(torch.randn(8000).numpy())["text"], str)


def test_the_head_gets_its_multiple_of_the_rate(asr, tmp_path):
    """Adam's first step moves a weight by the rate."""
    flags = ["--max_steps", 1, "--warmup", 0, "--schedule", "three_stage", "--hold", 1, "--head_rate", 10]
    still, moved = (exported(asr.run(tmp_path / str(lr), *flags, "--lr", lr)) for lr in (0, 1e-3))
    steps = {name: (x - still[name]).abs().max().item() for name, x in moved.items()}
    assert [steps.pop("lm_head.weight"), steps.pop("lm_head.bias")] == pytest.approx([1e-2, 1e-2], rel=0.01)
    assert max(steps.values()) == pytest.approx(1e-3, rel=0.01)
    with pytest.raises(UsageError, match="--head_rate is for a CTC model"):
        asr.run(tmp_path / "frozen", *flags, "--freeze", "lm_head")
