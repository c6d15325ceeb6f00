"""Fine-tuning a speech recogniser: any transformers CTC model, or Whisper.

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
from itertools import pairwise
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
from common.data.batches import Batch
from common.errors import Unreadable, UsageError, exit_on_error
from common.files import write_csv
from common.hardware import make_accelerator
from common.logs import say
from common.media.sound import cut_at_pauses
from common.ranks import gather_objects, largest, on_main, sum_over_ranks, sync_buffers
from common.run import Bucketed, Run
from common.run.outputs import check_export, export_folder, write_model_card
from common.run.parameters import freeze
from common.run.speed import compile_layers, send
from common.speech.buckets import Buckets, pack
from common.speech.corpus import Corpora, Corpus
from common.speech.figures import transcripts
from common.speech.generated import sung_words
from common.speech.models import SCRATCH, letter_case, load_recogniser, save_recogniser
from common.speech.splits import divide, index_corpus, list_data
from common.state import load_weights, unsharded, weights

# Settings


@dataclass
class Config(RunConfig):
    output_dir: str = setting("runs/asr", "The run's folder. The same command again resumes it", harmless=True)
    epochs: int = setting(10, "Passes over the training data", low=1, harmless=True)
    batch_size: int = setting(200, "At most this many utterances per update, over all processes", low=1)
    lr: float = setting(5e-5, "Peak learning rate", low=0)
    model: str = setting("facebook/wav2vec2-base-960h", "A CTC model or Whisper: Hub id or folder", model=True)
    language: str | None = setting(None, "For a multilingual Whisper: a name or a code (default: English)")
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
    schedule: Literal["linear", "inverse_sqrt", "noam", "three_stage", "cosine"] = setting("linear", "Of the rate")
    warmup: float = setting(0.1, "Share of the run spent warming up", low=0, high=1)
    hold: float = setting(0.4, "For three_stage: share of the run at the peak", low=0, high=1)
    weight_decay: float = setting(0.0, "None on biases and norms", low=0)
    clip_grad: float = setting(5.0, "Largest norm of the whole gradient; 0: no clipping", low=0)

    def check(self) -> None:
        super().check()
        if self.schedule == "three_stage" and self.warmup + self.hold > 1:
            raise UsageError("--warmup and --hold add up to more than the run. Lower one.")


DEMO = {
    "output_dir": "runs/asr-demo",
    "model": "scratch",
    "freeze_feature_encoder": False,
    "speeds": [1.0],
    "masks": 0,
    "batch_seconds": 3.0,
    "epochs": 5,
    "lr": 4e-3,
    "log_every": 50,
    "eval_every": 100,
    "average_best": 2,
}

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
        recipe = self.recipe
        if not self.training:
            pieces = cut_at_pauses(self.corpus.wave(index, recipe.rate, LONGEST_RECORDING), recipe.rate, PIECE_SECONDS)
            return {"pieces": [recipe.item(piece) for piece in pieces if piece.any()]}
        # A batch's samples draw the same speed, which adds no padding. What fails at that speed is tried as it is.
        for speed in (random.choice(recipe.cfg.speeds or [1]), 1):
            wave = self.corpus.wave(index, round(recipe.rate / speed), recipe.limit)
            if recipe.whisper and speed != 1 and len(wave) > PIECE_SECONDS * recipe.rate:
                continue
            item = recipe.item(wave)
            try:
                item["labels"] = recipe.labels(self.corpus[index].sample.text or "", item["length"])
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
    """What differs between CTC and Whisper: inputs, labels, the loss and decoding. It holds no weights."""

    def __init__(self, cfg: Config, model: Any, extractor: Any, tokenizer: Any) -> None:
        self.cfg, self.extractor, self.tokenizer, self.config = cfg, extractor, tokenizer, model.config
        self.rate, self.input_name = extractor.sampling_rate, model.main_input_name
        self.whisper = model.config.model_type == "whisper"
        self.limit = min(cfg.max_seconds, PIECE_SECONDS) if self.whisper else cfg.max_seconds
        # A model that was trained without an attention mask hears padding as silence.
        self.masked = not self.whisper and getattr(extractor, "return_attention_mask", True)
        if not self.whisper:
            self.case = letter_case(tokenizer.get_vocab())
            shrink = getattr(model, "_get_feat_extract_output_lengths", None) or model._get_subsampling_output_length
            longest = int(max(2 * self.limit, PIECE_SECONDS) + 1) * self.rate  # at half speed
            self.frames = shrink(torch.arange(longest)).int()  # for each input length
            self.latent_masks = LatentMasks(cfg)
            if self.input_name == "input_values" and hasattr(model.base_model, "feature_projection"):
                model.base_model.feature_projection.register_forward_hook(self.latent_masks)

    def item(self, wave: np.ndarray) -> dict[str, Any]:
        """`input` is [time] or [time, channels], of which `length` is no padding. `cost` is in padded seconds."""
        wave = np.pad(wave, (0, max(0, int(SHORTEST_SECONDS * self.rate) - len(wave))))
        x = self.extractor(wave, sampling_rate=self.rate, return_tensors="pt")[self.input_name][0]
        seconds = len(wave) / self.rate
        if self.whisper:
            length = len(wave) // self.extractor.hop_length
            return {"input": x.T, "length": length, "seconds": seconds, "cost": PIECE_SECONDS}
        return {"input": x, "length": len(x), "seconds": seconds, "cost": seconds}

    def labels(self, text: str, length: int) -> list[int]:
        """Raises ValueError if the model could not write them for an input of that length."""
        if self.whisper:
            ids = self.tokenizer(" " + text).input_ids[1:]  # the decoder is given its start token
            most = self.config.max_target_positions
            if len(ids) > most:
                raise ValueError(f"its transcript has {len(ids)} tokens, over the limit of {most}")
            return ids
        if delimiter := getattr(self.tokenizer, "word_delimiter_token", None):
            tokens = list(self.case(text).replace(" ", delimiter))  # letter by letter, even "<unk>"
        else:
            tokens = self.tokenizer.tokenize(self.case(text))
        ids = self.tokenizer.convert_tokens_to_ids(tokens)
        if self.tokenizer.unk_token_id in ids:
            raise ValueError("the model's vocabulary cannot spell its transcript")
        needed = len(ids) + sum(a == b for a, b in pairwise(ids))  # a blank separates a doubled letter
        frames = int(self.frames[length])
        if needed > frames:
            raise ValueError(f"its transcript needs {needed} frames, and its sound gives {frames}")
        return ids

    def inputs(self, items: Sequence[dict[str, Any]], device: torch.device, augment: bool = False) -> dict[str, Tensor]:
        x = send(pad_sequence([item["input"] for item in items], batch_first=True), device)
        lengths = lengths_of(items)
        if augment and x.ndim == 3:  # a spectrogram
            x = spec_augment(self.cfg, x, lengths)
        mask = {"attention_mask": within(lengths, x).long()} if self.masked else {}
        return {self.input_name: x.mT if self.whisper else x, **mask}

    def loss(self, model: Any, items: Sequence[dict[str, Any]], device: torch.device) -> Tensor:
        """Summed over the utterances and their labels."""
        inputs, counts = self.inputs(items, device, augment=True), [len(item["labels"]) for item in items]
        labels = pad_sequence([torch.tensor(item["labels"]) for item in items], batch_first=True, padding_value=-100)
        if self.whisper:
            given = F.pad(labels[:, :-1].clamp(min=0), [1, 0], value=self.config.decoder_start_token_id)
            logits = model(**inputs, decoder_input_ids=send(given, device), use_cache=False).logits
            return F.cross_entropy(logits.float().flatten(0, 1), send(labels.flatten(), device), reduction="sum")
        self.latent_masks.lengths = frames = self.frames[lengths_of(items)]
        log_p = model(**inputs).logits.float().log_softmax(dim=2).transpose(0, 1)
        self.latent_masks.lengths = None
        if self.cfg.deterministic or log_p.is_mps:  # CUDA's CTC gradient does not repeat; MPS may have no CTC
            log_p = log_p.cpu()
        targets, blank = send(labels.clamp(min=0), log_p.device), self.config.pad_token_id
        return F.ctc_loss(log_p, targets, frames.long(), torch.tensor(counts), blank, reduction="sum").to(device)

    def logits(self, network: Any, items: Sequence[dict[str, Any]], device: torch.device) -> Tensor:
        """For each frame; for Whisper, for its first token."""
        inputs = self.inputs(items, device)
        if self.whisper:
            inputs["decoder_input_ids"] = torch.full((len(items), 1), self.config.decoder_start_token_id, device=device)
        return network(**inputs).logits

    def transcribe(self, network: Any, items: Sequence[dict[str, Any]], device: torch.device) -> list[str]:
        """Greedy decoding."""
        inputs = self.inputs(items, device)
        if self.whisper:
            ids = network.generate(**inputs, num_beams=1, return_timestamps=False)
            return self.tokenizer.batch_decode(ids, skip_special_tokens=True)
        best, frames = network(**inputs).logits.argmax(dim=2).cpu(), self.frames[lengths_of(items)]
        rows = [row[:count].unique_consecutive().tolist() for row, count in zip(best, frames, strict=True)]
        special = set(self.tokenizer.all_special_ids) - {getattr(self.tokenizer, "word_delimiter_token_id", None)}
        spelled = [[i for i in row if i not in special and i != self.config.pad_token_id] for row in rows]
        return self.tokenizer.batch_decode(spelled, group_tokens=False, clean_up_tokenization_spaces=False)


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


def build_model(cfg: Config, run: Run, characters: frozenset[str]) -> tuple[Any, Recipe]:
    source, start = cfg.model, Path(cfg.init_from) if cfg.init_from else None
    exported = start is not None and (export_folder(start) / "config.json").is_file()
    if exported and start:  # also on a resume: its vocabulary may be larger than --model's
        source = str(export_folder(start))
    model, extractor, tokenizer = load_recogniser(source, characters, cfg.language)
    if start and not exported and not run.resumed:
        if not (stored := read_weights(start)):
            raise UsageError(f"--init_from {start} holds neither an export nor a checkpoint. Check the path.")
        load_weights(model, stored)
    if cfg.freeze_feature_encoder and hasattr(model, "freeze_feature_encoder"):
        model.freeze_feature_encoder()
    if not run.resumed or "the vocabulary" in run.saved_inputs:  # other data may need other characters
        run.expect("the vocabulary", {"characters": "".join(sorted(x for x in tokenizer.get_vocab() if len(x) == 1))})
    freeze(model, cfg.freeze, within=model.base_model_prefix)
    return model.train(), Recipe(cfg, model, extractor, tokenizer)


# Evaluation


@torch.no_grad()
def transcribe(cfg: Config, run: Run, network: Any, recipe: Recipe, corpus: Corpus) -> dict[int, str]:
    """The text of each readable utterance, by its index, on every rank."""
    accelerator, texts = run.accelerator, {}
    budget = cfg.batch_seconds / (accelerator.num_processes * cfg.grad_accum)
    for batch in run.batches(Speech(corpus, recipe), batch_size=8):
        # Without a mask, padding would make a transcript depend on its companions.
        for items in passes(batch["host"], budget, most=8 if recipe.masked or recipe.whisper else 1):
            with accelerator.autocast():
                for item, text in zip(items, recipe.transcribe(network, items, accelerator.device), strict=True):
                    item["text"] = text
        for index in batch["index"].tolist():
            texts[index] = " ".join(" ".join(item["text"] for item in batch["host"] if item["index"] == index).split())
    for part in gather_objects(texts):
        texts |= part
    return {index: texts[index] for index in sorted(texts) if index >= 0}  # a stand-in has index -1


def evaluate(
    cfg: Config, run: Run, network: Any, recipe: Recipe, final: bool = False, **corpora: Corpus | None
) -> dict[str, float]:
    """`wer` and `cer` for `val`; `dev_wer` and `dev_cer` for `dev`."""
    from common.speech.scores import error_rates, note_evidence

    metrics: dict[str, float] = {}
    for name, corpus in corpora.items():
        if corpus:
            texts = transcribe(cfg, run, network, recipe, corpus)
            samples, written = [corpus[index].sample for index in texts], list(texts.values())
            said = [sample.text or "" for sample in samples]
            rates = error_rates(said, written)
            if name == "val" and final:
                note_evidence(run, said, written)
                run.illustrate(partial(transcripts, [sample.name for sample in samples], said, written))
            metrics |= {f"{name}_{key}".removeprefix("val_"): value for key, value in rates.items()}
    return metrics


# Export

LOADING_SNIPPET = """\
from transformers import pipeline

recognise = pipeline("automatic-speech-recognition", folder)
text = recognise(wave)["text"]  # a NumPy array at 16 kHz; a file name needs FFmpeg on the system
"""


def open_export(cfg: Config, run: Run) -> tuple[Any, Recipe]:
    network, extractor, tokenizer = load_recogniser(str(run.dir / "model"))
    return network.to(run.accelerator.device).eval(), Recipe(cfg, network, extractor, tokenizer)


def export(cfg: Config, run: Run, network: Any, recipe: Recipe, **corpora: Corpus | None) -> dict[str, float]:
    """Write the model, read it back, check it against the live one, and score it."""
    folder, device = run.dir / "model", run.accelerator.device
    on_main(lambda: save_recogniser(folder, network, recipe.extractor, recipe.tokenizer, run.best_weights()))
    exported, exported_recipe = open_export(cfg, run)

    def logits(model: Any, recipe: Recipe, batch: Batch) -> Tensor:
        pieces = batch["host"][:1]  # silence has none
        return recipe.logits(model, pieces, device) if pieces else torch.zeros(0)

    if val := corpora.get("val"):
        if cfg.average_best or run.accelerator.is_fsdp2:  # otherwise `network` has these weights already
            load_weights(network.to(device), run.best_weights())
        live, read_back = partial(logits, network, recipe), partial(logits, exported, exported_recipe)
        check_export(run, Speech(val, recipe), network, live, read_back, batch_size=1)
    metrics = evaluate(cfg, run, exported, exported_recipe, True, **corpora)
    summary = f"A speech recogniser, fine-tuned with plainloop from {Path(cfg.model).name}."
    title, sources = recipe.config.model_type, [None if cfg.model == SCRATCH else cfg.model]
    card = folder, title, summary, metrics, LOADING_SNIPPET, "transformers"
    on_main(lambda: write_model_card(*card, run=run, sources=sources))
    return metrics


def predict(cfg: Config, run: Run, source: str) -> None:
    corpus = read_corpus(cfg, run, source, "predict", transcribed=False)
    run.skip(corpus.left_out, len(corpus))
    rows = [(corpus[index].file, text) for index, text in transcribe(cfg, run, *open_export(cfg, run), corpus).items()]
    path = run.predictions_dir / "predictions.csv"
    on_main(lambda: write_csv(path, ["file", "text"], rows))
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
    network, recipe = build_model(cfg, run, corpus.characters)
    train_set = Speech(corpus.without_longer(recipe.limit), recipe, training=True)
    order = Bucketed(train_set, make_buckets(cfg, train_set))

    # Ranks decode for different numbers of steps, which a sharded model cannot do.
    whole = copy.deepcopy(network) if accelerator.is_fsdp2 else network
    model, optimizer = accelerator.prepare(network, make_optimizer(cfg, network))
    if cfg.compile:
        compile_layers(network)  # evaluation stays uncompiled
    metric = "dev_wer" if dev else "wer"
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
