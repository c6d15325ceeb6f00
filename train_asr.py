"""Fine-tuning a speech recogniser: a transformers CTC model, Whisper, Moonshine, Paraformer or SenseVoice.

With the features of FunASR's trainer: length buckets, data splits, SpecAugment, and averaging of the best checkpoints.

    accelerate launch train_asr.py                          # a one-minute demo on generated audio
    accelerate launch train_asr.py --config configs/asr/cpu.yaml --data recordings --output_dir runs/mine

The same command again resumes the run. See docs/asr.md and docs/runs.md.
"""

import copy
import math
import random
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from common import schedules
from common.checkpoint import read_weights
from common.config import RunConfig, parse, setting
from common.errors import Unreadable, UsageError, exit_on_error
from common.exports import export_folder
from common.files import write_csv
from common.hardware import make_accelerator
from common.logs import say
from common.orders import Batch
from common.ranks import gather_objects, largest, on_main, sum_over_ranks, sync_buffers
from common.run import Bucketed, Run
from common.run.outputs import check_export, write_model_card
from common.run.parameters import freeze
from common.run.speed import compile_layers, send
from common.state import load_weights, unsharded, weights
from readers.sound import cut_at_pauses
from readers.speech import Corpora, Corpus, divide, index_corpus, list_data
from recipes.asr.batches import Buckets, PackedSpeech, pack
from recipes.asr.demo import sung_words
from recipes.asr.family import Family
from recipes.asr.models import (
    SCRATCH,
    add_lora,
    family_of,
    load_recogniser,
    main_metric,
    merged,
    open_recogniser,
    save_only_trained,
)
from recipes.asr.scores import transcripts
from recipes.asr.subtitles import write_subtitles

# Settings


@dataclass
class Config(RunConfig):
    output_dir: str = setting("runs/asr", "The run's folder. The same command again resumes it", harmless=True)
    epochs: int = setting(10, "Passes over the training data", low=1, harmless=True)
    batch_size: int = setting(200, "At most this many utterances per update, over all processes", low=1)
    lr: float = setting(5e-5, "Peak learning rate", low=0)
    model: str = setting("facebook/wav2vec2-base-960h", "A recogniser's Hub id or folder", model=True)
    language: str | None = setting(None, "A name, a code or auto (default: the data's column, or English)")
    lora: int | None = setting(None, "Train only LoRA adapters of this rank; they need a higher --lr", low=1)
    pack: bool = setting(False, "Whisper: fill each 30 s window with consecutive cues or short utterances")
    timestamps: float = setting(0.5, "With --pack: share of the windows that have timestamp tokens", low=0, high=1)
    subtitles: Literal["srt", "vtt"] | None = setting(None, "--predict also writes timed cues", harmless=True)
    text_column: str | None = setting(None, "Column with the transcripts, if it has an unusual name", harmless=True)
    label_column: str | None = setting(None, "The same as --text_column", harmless=True)
    batch_seconds: float = setting(120.0, "Padded audio per update, over all processes; Whisper pads to 30 s", low=0.1)
    max_seconds: float = setting(
        60.0, "Longer training utterances are listed and left out; Whisper: 30", low=1, high=600
    )
    data_splits: int = setting(1, "Walk the training data in this many consecutive parts", low=1)
    dev_share: float | None = setting(
        None, "Rank checkpoints on this share of the training split (default: only beside a `test`)", low=0, high=0.5
    )
    freeze_feature_encoder: bool = setting(True, "Keep a CTC model's convolutions over the waveform fixed")
    speeds: list[float] = setting([0.9, 1.0, 1.1], "Each batch is played at one of these", low=0.5, high=2)
    masks: int = setting(2, "SpecAugment: masks over time, and as many over the channels; 0: off", low=0)
    time_mask: float = setting(0.05, "Largest share of an utterance under one mask", low=0, high=1)
    channel_mask: float = setting(0.1, "Largest share of the channels under one mask", low=0, high=1)
    time_warp: int = setting(0, "SpecAugment: one frame moves by up to this many", low=0)
    optimizer: Literal["adamw", "sgd"] = setting("adamw", "SGD has momentum 0.9")
    schedule: Literal["linear", "inverse_sqrt", "noam", "three_stage", "cosine"] = setting(
        "linear", "Of the rate", adjustable=True
    )
    warmup: float = setting(0.1, "Share of the run spent warming up", low=0, high=1, adjustable=True)
    hold: float = setting(0.4, "For three_stage: share of the run at the peak", low=0, high=1, adjustable=True)
    weight_decay: float = setting(0.0, "None on biases and norms", low=0, adjustable=True)
    clip_grad: float = setting(5.0, "Largest norm of the whole gradient; 0: no clipping", low=0, adjustable=True)

    def check(self) -> None:
        super().check()
        if self.schedule == "three_stage" and self.warmup + self.hold > 1:
            raise UsageError("--warmup and --hold add up to more than the run. Lower one.")
        if self.subtitles and not self.predict:
            raise UsageError("--subtitles only says what --predict writes. Add --predict SOURCE.")
        if (self.pack and self.data_splits > 1) or (not self.pack and self.timestamps != Config().timestamps):
            raise UsageError("--timestamps needs --pack, and --data_splits does not go with it. Drop one.")


DEMO = Path(__file__).parent / "configs/asr/demo.yaml"

# Data

PIECE_SECONDS = 30  # a longer recording is transcribed in pieces
LONGEST_RECORDING = 6 * 3600
SHORTEST_SECONDS = 0.1  # a shorter one is padded, so that the convolutions give a frame


@dataclass(frozen=True)
class Speech:
    """A data set for `Run`. An item is a list of pieces: one to train on, or as many as it takes to transcribe."""

    corpus: Corpus
    recipe: "Recipe"
    training: bool = False

    def __len__(self) -> int:
        return len(self.corpus)

    def __getitem__(self, index: int) -> dict[str, Any]:
        recipe, sample = self.recipe, self.corpus[index].sample
        if not self.training:
            pieces = cut_at_pauses(self.corpus.wave(index, recipe.rate, LONGEST_RECORDING), recipe.rate, PIECE_SECONDS)
            language = recipe.family.language_of(sample.language)
            return {"pieces": [recipe.item(piece) | {"language": language} for piece in pieces if piece.any()]}
        # A batch's samples draw the same speed, which adds no padding. What fails at that speed is tried as it is.
        for speed in (random.choice(recipe.cfg.speeds or [1]), 1):
            wave = self.corpus.wave(index, round(recipe.rate / speed), recipe.limit)
            if recipe.whisper and speed != 1 and len(wave) > PIECE_SECONDS * recipe.rate:
                continue
            item = recipe.item(wave)
            try:
                item["labels"] = recipe.labels(sample.text or "", item["length"], sample.language)
                return {"pieces": [item]}
            except ValueError as error:
                problem = str(error)
        raise Unreadable(self.corpus[index].file, problem)

    @staticmethod
    def collate(items: list[dict[str, Any]]) -> Batch:
        pieces = [piece | {"index": item["index"]} for item in items for piece in item["pieces"]]
        return {"host": pieces, "index": torch.tensor([item["index"] for item in items])}


def make_buckets(cfg: Config, speech: Speech) -> Buckets:
    if speech.recipe.whisper:  # every utterance costs the same
        most = min(cfg.batch_size, max(1, int(cfg.batch_seconds / PIECE_SECONDS)))
        return Buckets(np.ones(len(speech)), math.inf, most, cfg.seed, cfg.data_splits)
    budget = cfg.batch_seconds * min([1, *cfg.speeds])  # so that it holds at the slowest speed
    return Buckets(speech.corpus.seconds, budget, cfg.batch_size, cfg.seed, cfg.data_splits)


def passes(items: Sequence[dict[str, Any]], budget: float, most: int) -> list[list[dict[str, Any]]]:
    """Groups that fit the budget by their real lengths, whatever the manifest said."""
    items = sorted(items, key=lambda item: -item["cost"])
    return [items[run] for run in pack([item["cost"] for item in items], budget, most, padding=0.1)]


def read_corpus(cfg: Config, run: Run, source: str, name: str, transcribed: bool = True) -> Corpus:
    return index_corpus(cfg, source, run.scratch / name, cfg.text_column or cfg.label_column, transcribed)


def read_validation(cfg: Config, run: Run, source: str) -> Corpus:
    corpus = read_corpus(cfg, run, source, "val_data")
    return corpus.split("val", "test") or corpus


def load_data(cfg: Config, run: Run) -> Corpora:
    if not cfg.data:
        say(f"demo: this is generated audio, with a tone for each letter, in {run.dir / 'generated'}")
        on_main(lambda: sung_words(run.dir / "generated"))
    corpus = read_corpus(cfg, run, cfg.data or str(run.dir / "generated"), "data")
    val_data = read_corpus(cfg, run, cfg.val_data, "val_data") if cfg.val_data else None
    return divide(cfg, corpus, val_data, cfg.dev_share)


# Model


class Recipe:
    """Inputs, labels and the loss. What differs between kinds of model is in `family`. It holds no weights."""

    def __init__(self, cfg: Config, model: Any, extractor: Any, tokenizer: Any) -> None:
        self.cfg, self.extractor, self.tokenizer, self.config = cfg, extractor, tokenizer, model.config
        self.family = family = family_of(model, extractor, tokenizer, cfg.language, cfg.max_seconds)
        self.rate, self.input_name, self.masked = family.rate, family.input_name, family.masked
        self.whisper, self.limit = bool(family.window), min(cfg.max_seconds, family.window or math.inf)
        if family.objective == "ctc":
            self.case, self.frames, self.latent_masks = family.case, family.frames, LatentMasks(cfg)
            if self.input_name == "input_values" and hasattr(model.base_model, "feature_projection"):
                model.base_model.feature_projection.register_forward_hook(self.latent_masks)

    def item(self, wave: np.ndarray) -> dict[str, Any]:
        """`input` is [time] or [time, channels], of which `length` is no padding. `cost` is in padded seconds."""
        wave = np.pad(wave, (0, max(0, int(SHORTEST_SECONDS * self.rate) - len(wave))))
        (x, length), seconds = self.family.features(wave), len(wave) / self.rate
        return {"input": x, "length": length, "seconds": seconds, "cost": self.family.window or seconds}

    def labels(self, text: str, length: int, language: str | None = None) -> list[int]:
        """Raises ValueError if the model could not write them for an input of that length."""
        return self.family.labels(text, length, self.family.language_of(language))

    def inputs(self, items: Sequence[dict[str, Any]], device: torch.device, augment: bool = False) -> dict[str, Tensor]:
        x = send(pad_sequence([item["input"] for item in items], batch_first=True), device)
        lengths = lengths_of(items)
        if augment and x.ndim == 3:  # a spectrogram
            x = spec_augment(self.cfg, x, lengths)
        return self.family.inputs(x, within(lengths, x))

    def loss(self, model: Any, items: Sequence[dict[str, Any]], device: torch.device) -> Tensor:
        """Summed over the utterances and their labels."""
        inputs, counts = self.inputs(items, device, augment=True), [len(item["labels"]) for item in items]
        labels = pad_sequence([torch.tensor(item["labels"]) for item in items], batch_first=True, padding_value=-100)
        if self.family.objective == "its own":
            return self.family.loss(model, inputs, labels)
        if self.family.objective == "next token":
            given = self.family.given(model, inputs, labels)  # the labels, one place later
            logits = model(**inputs, decoder_input_ids=given, use_cache=False).logits
            return F.cross_entropy(logits.float().flatten(0, 1), send(labels.flatten(), device), reduction="sum")
        self.latent_masks.lengths = frames = self.frames[lengths_of(items)]
        log_p = model(**inputs).logits.float().log_softmax(dim=2).transpose(0, 1)
        self.latent_masks.lengths = None
        if self.cfg.deterministic or log_p.is_mps:  # CUDA's CTC gradient does not repeat; MPS may have no CTC
            log_p = log_p.cpu()
        targets, blank = send(labels.clamp(min=0), log_p.device), self.config.pad_token_id
        return F.ctc_loss(log_p, targets, frames.long(), torch.tensor(counts), blank, reduction="sum").to(device)

    def hear(self, network: Any, items: Sequence[dict[str, Any]], device: torch.device) -> list[Any]:
        """Greedy decoding. Each has a `text`, and a `language` if that was detected."""
        return self.family.decode(network, self.inputs(items, device), items, timed=False)

    def transcribe(self, network: Any, items: Sequence[dict[str, Any]], device: torch.device) -> list[str]:
        return [heard.text for heard in self.hear(network, items, device)]


def lengths_of(items: Sequence[dict[str, Any]]) -> Tensor:
    return torch.tensor([item["length"] for item in items])


def within(lengths: Tensor, x: Tensor) -> Tensor:
    """[utterances, time]: where `x` is no padding."""
    return torch.arange(x.shape[1], device=x.device) < send(lengths, x.device)[:, None]


def warp(x: Tensor, length: int, reach: int) -> Tensor:
    """On [time, channels]: one frame moves by up to `reach`, and the frames on either side stretch to follow."""
    if length <= 2 * reach:
        return x
    old = random.randrange(reach, length - reach)
    new = random.randint(old - reach + 1, old + reach)
    before = F.interpolate(x[None, None, :old], (new, x.shape[1]), mode="bicubic")
    after = F.interpolate(x[None, None, old:length], (length - new, x.shape[1]), mode="bicubic")
    return torch.cat([before[0, 0], after[0, 0], x[length:]])


def spec_augment(cfg: Config, x: Tensor, lengths: Tensor) -> Tensor:
    """On [utterances, time, channels]: a warp, then masks of zeros, all within each utterance's true length."""
    if cfg.time_warp:
        rows = zip(x.cpu() if cfg.deterministic else x, lengths.tolist(), strict=True)  # CUDA's would not repeat
        x = torch.stack([warp(row, length, cfg.time_warp) for row, length in rows]).to(x.device)

    def hidden(sizes: Tensor, share: float, axis: int) -> Tensor:
        widths = (torch.rand(len(x), cfg.masks) * (share * sizes[:, None] + 1).floor()).floor()
        starts = (torch.rand(len(x), cfg.masks) * (sizes[:, None] - widths + 1)).floor()
        offsets = torch.arange(x.shape[axis]) - starts[..., None]
        return send(((offsets >= 0) & (offsets < widths[..., None])).any(dim=1), x.device)

    time = hidden(lengths, cfg.time_mask, 1)
    channels = hidden(torch.full((len(x),), x.shape[2]), cfg.channel_mask, 2)
    return x.masked_fill(time[:, :, None] | (channels[:, None] & within(lengths, x)[:, :, None]), 0)


class LatentMasks:
    """A hook for a model that hears the waveform, and so has no spectrogram: its first features are masked instead."""

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self.lengths: Tensor | None = None  # set only during a training pass

    def __call__(self, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        if self.lengths is None:
            return output
        if isinstance(output, tuple):
            return spec_augment(self.cfg, output[0], self.lengths), *output[1:]
        return spec_augment(self.cfg, output, self.lengths)


def build_model(cfg: Config, run: Run, characters: frozenset[str], corpus: Corpus | None = None) -> tuple[Any, Recipe]:
    source, start = cfg.model, Path(cfg.init_from) if cfg.init_from else None
    exported = start is not None and (export_folder(start) / "config.json").is_file()
    if exported and start:  # also on a resume: its vocabulary may be larger than --model's
        source = str(export_folder(start))
    if corpus is None or (run.resumed and "the language" not in run.saved_inputs):  # begun by an earlier release
        model, extractor, tokenizer = load_recogniser(source, characters, cfg.language)
    else:
        model, extractor, tokenizer = open_recogniser(source, cfg.language, corpus)
    recipe = Recipe(cfg, model, extractor, tokenizer)
    if recipe.family.language is not None and (not run.resumed or "the language" in run.saved_inputs):
        run.expect("the language", {"code": recipe.family.language})
    if start and not exported and (cfg.lora or not run.resumed):
        if not (stored := read_weights(start)):
            raise UsageError(f"--init_from {start} holds neither an export nor a checkpoint. Check the path.")
        load_weights(model, stored)
    if cfg.freeze_feature_encoder and hasattr(model, "freeze_feature_encoder"):
        model.freeze_feature_encoder()
    if hasattr(tokenizer, "get_vocab") and (not run.resumed or "the vocabulary" in run.saved_inputs):
        run.expect("the vocabulary", {"characters": "".join(sorted(x for x in tokenizer.get_vocab() if len(x) == 1))})
    freeze(model, cfg.freeze, within=model.base_model_prefix)
    if cfg.lora:
        run.expect("the frozen model", add_lora(model, cfg.lora))
    if cfg.pack and not recipe.whisper:
        raise UsageError("--pack is for Whisper, which pads every input to 30 s. Drop it.")
    recipe.family.spare_frozen(model)
    return model.train(), recipe


# Evaluation


@torch.no_grad()
def hear(cfg: Config, run: Run, network: Any, recipe: Recipe, corpus: Corpus) -> dict[int, tuple[str, str | None]]:
    """The text of each readable utterance and the language that was detected, by its index, on every rank."""
    accelerator, texts = run.accelerator, {}
    for language in corpus.samples.counts("language"):
        recipe.family.language_of(language)  # one that the model lacks is refused
    budget = max(cfg.batch_seconds / (accelerator.num_processes * cfg.grad_accum), recipe.family.least_budget)
    for batch in run.batches(Speech(corpus, recipe), batch_size=8):
        # Without a mask, padding would make a transcript depend on its companions.
        for items in passes(batch["host"], budget, most=8 if recipe.masked or recipe.whisper else 1):
            with accelerator.autocast():
                for item, heard in zip(items, recipe.hear(network, items, accelerator.device), strict=True):
                    item["heard"] = heard
        for index in batch["index"].tolist():
            pieces = [item["heard"] for item in batch["host"] if item["index"] == index]
            text = " ".join(word for piece in pieces for word in piece.text.split())
            texts[index] = text, pieces[0].language if pieces else None
    for part in gather_objects(texts):
        texts |= part
    return {index: texts[index] for index in sorted(texts) if index >= 0}  # a stand-in has index -1


def transcribe(cfg: Config, run: Run, network: Any, recipe: Recipe, corpus: Corpus) -> dict[int, str]:
    return {index: text for index, (text, _) in hear(cfg, run, network, recipe, corpus).items()}


def evaluate(
    cfg: Config, run: Run, network: Any, recipe: Recipe, final: bool = False, **corpora: Corpus | None
) -> dict[str, float]:
    """`wer` and `cer` for `val`; `dev_wer` and `dev_cer` for `dev`."""
    from recipes.asr.scores import error_rates, note_evidence

    metrics: dict[str, float] = {}
    for name, corpus in corpora.items():
        if corpus:
            texts = transcribe(cfg, run, network, recipe, corpus)
            samples, written = [corpus[index].sample for index in texts], list(texts.values())
            said = [sample.text or "" for sample in samples]
            languages = [recipe.family.language_of(sample.language) for sample in samples]
            rates = error_rates(said, written, languages)
            if name == "val" and final:
                note_evidence(run, said, written, languages)
                run.illustrate(partial(transcripts, [sample.name for sample in samples], said, written, languages))
            metrics |= {f"{name}_{key}".removeprefix("val_"): value for key, value in rates.items()}
    return metrics


# Export

LOADING_SNIPPET = Family.snippet


def open_export(cfg: Config, run: Run) -> tuple[Any, Recipe]:
    language = cfg.language if cfg.predict or cfg.eval_only else None  # otherwise the export must remember it
    network, extractor, tokenizer = open_recogniser(str(run.dir / "model"), language)
    return network.to(run.accelerator.device).eval(), Recipe(cfg, network, extractor, tokenizer)


def export(cfg: Config, run: Run, network: Any, recipe: Recipe, **corpora: Corpus | None) -> dict[str, float]:
    """Write the model, read it back, check it against the live one, and score it."""
    folder, device, family = run.dir / "model", run.accelerator.device, recipe.family
    if cfg.average_best or run.accelerator.is_fsdp2:  # otherwise `network` has these weights already
        load_weights(network.to(device), run.best_weights())
    on_main(
        lambda: family.save(folder, network, merged(network, run.best_weights()) if cfg.lora else run.best_weights())
    )
    exported, exported_recipe = open_export(cfg, run)
    exported_recipe.family.spare_frozen(exported, twin=(family, network))

    def logits(model: Any, recipe: Recipe, batch: Batch) -> Tensor:
        pieces = batch["host"][:1]  # silence has none
        return recipe.family.outputs(model, recipe.inputs(pieces, device)) if pieces else torch.zeros(0)

    if val := corpora.get("val"):
        live, read_back = partial(logits, network, recipe), partial(logits, exported, exported_recipe)
        check_export(run, Speech(val, recipe), network, live, read_back, batch_size=1)
    metrics = evaluate(cfg, run, exported, exported_recipe, True, **corpora)
    summary = f"A speech recogniser, fine-tuned with plainloop from {Path(cfg.model).name}."
    title, sources = recipe.config.model_type, [None if cfg.model == SCRATCH else cfg.model]
    card = folder, title, summary, metrics, family.snippet, family.library
    on_main(lambda: write_model_card(*card, run=run, sources=sources))
    return metrics


def predict(cfg: Config, run: Run, source: str) -> None:
    corpus = read_corpus(cfg, run, source, "predict", transcribed=False)
    run.skip(corpus.left_out, len(corpus))
    if cfg.subtitles:
        return write_subtitles(run, *open_export(cfg, run), corpus, cfg.subtitles)
    rows = [(corpus[i].file, *heard) for i, heard in hear(cfg, run, *open_export(cfg, run), corpus).items()]
    header = ["file", "text", "language"] if any(language for *_, language in rows) else ["file", "text"]
    path = run.predictions_dir / "predictions.csv"
    on_main(lambda: write_csv(path, header, [row[: len(header)] for row in rows]))
    say(f"wrote {len(rows)} rows to {path}")


# Training


def make_optimizer(cfg: Config, model: nn.Module) -> torch.optim.Optimizer:
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": cfg.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if cfg.optimizer == "adamw":
        return torch.optim.AdamW(groups, fused=True)
    return torch.optim.SGD(groups, momentum=0.9, fused=True)


def learning_rate(cfg: Config, step: int, total: int) -> float:
    warmup, stages = round(cfg.warmup * total), (cfg.warmup, cfg.hold, 1 - cfg.warmup - cfg.hold)
    return {
        "linear": schedules.warmup_linear(step, total + 1, warmup, cfg.lr),  # so that the last update is not lost
        "inverse_sqrt": schedules.inverse_sqrt(step, warmup, cfg.lr),
        "noam": schedules.noam(step, warmup, cfg.lr),
        "three_stage": schedules.three_stage(step, total, cfg.lr, stages),
        "cosine": schedules.warmup_cosine(step, total, warmup, cfg.lr),
    }[cfg.schedule]


def train(cfg: Config, run: Run) -> None:
    accelerator = run.accelerator
    corpus, dev, val = corpora = load_data(cfg, run)
    run.reseed()
    network, recipe = build_model(cfg, run, corpus.characters, corpus)
    usable = corpus.without_longer(recipe.limit)
    train_set: Any = PackedSpeech(usable, recipe) if cfg.pack else Speech(usable, recipe, training=True)
    order = Bucketed(train_set, train_set.batching() if cfg.pack else make_buckets(cfg, train_set))

    # Ranks decode for different numbers of steps, which a sharded model cannot do.
    whole = copy.deepcopy(network) if accelerator.is_fsdp2 else network
    model, optimizer = accelerator.prepare(network, make_optimizer(cfg, network))
    if cfg.compile:
        compile_layers(network)  # evaluation stays uncompiled
    if cfg.lora:
        for each in {network, whole}:
            save_only_trained(each)
    metric = ("dev_" if dev else "") + ("wer" if recipe.family.language is None else main_metric(corpus))
    run.start(order, corpora, metric=metric, higher_is_better=False, state={"model": model, "optimizer": optimizer})
    if run.finished:
        return
    run.advise(config=None if accelerator.device.type == "cuda" else "configs/asr/cpu.yaml")
    run.skip(train_set.corpus.left_out | val.left_out)

    def score() -> None:
        sync_buffers(model)
        if whole is not network:
            load_weights(whole.to(accelerator.device), weights(model))
        only_dev = dev is not None and run.step > 0  # beside it, `val` is for the first and the final score
        run.report(evaluate(cfg, run, whole.eval(), recipe, dev=dev, val=None if only_dev else val))
        model.train()

    if run.needs_evaluation:
        say(f"evaluating at step {run.step}")
        score()
    share = cfg.batch_seconds / (accelerator.num_processes * cfg.grad_accum)
    for micro_batches in run.steps():
        lr = learning_rate(cfg, run.step, run.total_steps)
        schedules.set_lr(optimizer, lr)
        groups = [items for batch in micro_batches for items in passes(batch["host"], 1.1 * share, cfg.batch_size)]
        real = [items for items in groups if items[0]["index"] >= 0]  # the others are stand-ins
        sizes = [[len(item["labels"]), item["seconds"], items[0]["cost"]] for items in real for item in items]
        tokens, seconds, padded = sum_over_ranks(send(torch.tensor(sizes).reshape(-1, 3).sum(0), accelerator.device))

        # The loss is the mean over the update's labels, however they are spread. All ranks make equally many passes.
        # Their number varies from update to update, which `accelerator.accumulate` cannot follow: hence `no_sync`.
        count = max(1, *largest(len(real)))
        total = torch.zeros((), device=accelerator.device)
        for i in range(count):
            items, weight = (real[i], 1) if i < len(real) else (groups[-1][-1:], 0)
            with nullcontext() if i == count - 1 else accelerator.no_sync(model):
                with accelerator.autocast():
                    loss = recipe.loss(model, items, accelerator.device)
                loss = loss * weight / tokens.clamp(min=1)
                accelerator.backward(loss * accelerator.num_processes)  # Accelerate averages over the ranks
            total += loss.detach()

        total = sum_over_ranks(total)
        accelerator.unscale_gradients()
        norm = unsharded(nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]))
        nn.utils.clip_grads_with_norm_(model.parameters(), cfg.clip_grad or math.inf, norm)
        run.guard(optimizer, total, norm)
        optimizer.step()
        optimizer.zero_grad()

        run.advance(loss=total, lr=lr, audio_seconds=seconds, padding=(padded - seconds) / padded.clamp(min=1e-9))
        if run.needs_evaluation:
            score()
        run.checkpoint()

    run.finish(export(cfg, run, whole, recipe, dev=dev, val=val))


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    cfg = parse(Config, argv, demo=DEMO, description=__doc__)
    if cfg.list_data:
        return list_data(cfg, cfg.text_column or cfg.label_column, cfg.dev_share, cfg.max_seconds)
    with Run(cfg, make_accelerator(cfg)) as run:
        if cfg.predict:
            predict(cfg, run, cfg.predict)
        elif cfg.eval_only:
            val = read_validation(cfg, run, cfg.val_data) if cfg.val_data else load_data(cfg, run).val
            run.skip(val.left_out, len(val))
            run.print_scores(evaluate(cfg, run, *open_export(cfg, run), val=val))
        else:
            train(cfg, run)
    return run.results


if __name__ == "__main__":
    with exit_on_error():
        main()
