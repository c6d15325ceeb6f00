"""Fine-tuning wav2vec2-base: our script against transformers' Trainer, in time for a second of real audio."""

import tempfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from common.config import parse
from common.run.parameters import freeze
from readers.samples import located
from readers.sound import decode_sound
from readers.speech import read_utterances
from recipes.asr.models import load_recogniser
from train_asr import Config

from . import inputs
from .harness import ROOT, Comparison, Setup, apart, interleave, now, train

CONFIG = ROOT / "configs/asr/cpu.yaml"  # for the layers that stay fixed


def fine_tuning(setup: Setup) -> Iterator[Comparison]:
    (folder, what), gpu = inputs.speech(setup), setup.device.type == "cuda"
    model = str(inputs.untrained_wav2vec2(setup.scratch / "wav2vec2"))
    batch, warm, steps = (64, 15, 30) if gpu else (8, 1, 8)  # the Trainer sorts AN4 in runs of 8 batches
    mean = (
        sum(len(wave) for wave, _ in _recordings(folder)) / 16_000 / len(list(read_utterances(Config(), str(folder))))
    )
    flags = ["--config", CONFIG, "--model", model, "--data", folder, "--val_share", 0.001, "--dev_share", 0]
    flags += ["--hold_out", "files", "--test_split", "val", "--export", "last"]  # it trains on all, as the Trainer does
    flags += ["--masks", 0, "--batch_seconds", batch * mean, "--batch_size", 1000, "--average_best", "none"]
    flags += ["--cache_frozen", "false"]  # so that both compute the same
    flags += ["--eval_every", 0, "--log_every", warm, "--max_steps", 1000, "--stop_at", warm + steps]

    def ours(seed: int) -> float:
        rows = apart(_our_rows, [*flags, "--seed", seed])[2:]  # without step 0 and the warm-up
        return sum(row["seconds"] for row in rows) / sum(row["audio_seconds"] for row in rows)

    def trainer(grouped: bool) -> Any:
        return lambda seed: apart(_trainer, model, folder, batch, warm, steps, grouped, seed)

    mine, default, grouped = interleave(setup.rounds or 3, ours, trainer(False), trainer(True))
    notes = {"batch": f"{batch} utterances of {what}, on average"}
    yield Comparison("Speech fine-tuning", "transformers' Trainer", 1.3, mine, default, notes=notes)
    yield Comparison("Speech fine-tuning", "the Trainer with length grouping", 1.0, mine, grouped, notes=notes)


def _our_rows(flags: list[object]) -> list[dict[str, Any]]:
    """metrics.jsonl, with each row's mean step time: batches differ in size, so `samples_per_s` does not give it."""
    from common.run import Run

    advance, times = Run.advance, {}

    def noted(run: Run, *args: Any, **values: Any) -> None:
        advance(run, *args, **values)
        if run.due(run.cfg.log_every):
            times[run.step] = now()

    Run.advance = noted  # type: ignore[assignment, method-assign]
    rows = train("asr", flags)
    for before, row in pairwise(rows[1:]):
        row["seconds"] = (times[row["step"]] - times[before["step"]]) / (row["step"] - before["step"])
    return rows


def _recordings(folder: Path) -> Iterator[tuple[Any, str]]:
    for utterance in read_utterances(Config(), str(folder)):
        with located(utterance).open() as file:
            yield decode_sound(file, 16_000, 60), utterance.text or ""


def _trainer(name: str, folder: Path, batch: int, warm: int, steps: int, grouped: bool, seed: int) -> float:
    """As in transformers' CTC example. It is spared decoding: its audio is in memory before the clock starts."""
    from datasets import Dataset
    from transformers import Trainer, TrainerCallback, TrainingArguments

    recordings, gpu = list(_recordings(folder)), torch.cuda.is_available()
    model, extractor, tokenizer = load_recogniser(name, set("".join(text for _, text in recordings)))
    model.freeze_feature_encoder()
    freeze(model, parse(Config, ["--config", str(CONFIG)]).freeze, within=model.base_model_prefix)
    rows = [
        {
            "input_values": extractor(wave, sampling_rate=16_000).input_values[0],
            "labels": tokenizer(text.lower()).input_ids,
        }
        for wave, text in recordings
    ]
    table = Dataset.from_list([row | {"length": len(row["input_values"])} for row in rows]).with_format("numpy")
    heard, times = [], []

    def collate(items: list[dict[str, Any]]) -> Any:
        heard.append(sum(len(item["input_values"]) for item in items) / 16_000)
        padded = extractor.pad([{"input_values": item["input_values"]} for item in items], return_tensors="pt")
        labels = tokenizer.pad([{"input_ids": item["labels"].tolist()} for item in items], return_tensors="pt")
        return {**padded, "labels": labels.input_ids.masked_fill(labels.attention_mask == 0, -100)}

    class Clock(TrainerCallback):
        def on_step_end(self, _args: Any, state: Any, *_: Any, **__: Any) -> None:
            if state.global_step in (warm, warm + steps):
                times.append(now())

    with tempfile.TemporaryDirectory() as out:
        options: dict[str, Any] = {
            "per_device_train_batch_size": batch,
            "max_steps": warm + steps,
            "seed": seed,
            "bf16": gpu,
        }
        options |= {"train_sampling_strategy": "group_by_length"} if grouped else {}
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": gpu}
        arguments = TrainingArguments(out, remove_unused_columns=False, **options, **quiet)
        Trainer(model, arguments, collate, table, callbacks=[Clock()]).train()
    return (times[1] - times[0]) / sum(heard[warm : warm + steps])
