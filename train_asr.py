"""Fine-tuning a speech recogniser: a transformers CTC model, Whisper, Moonshine, Paraformer or SenseVoice.

With the features of FunASR's trainer: length buckets, data splits, SpecAugment, and averaging of the best checkpoints.

    accelerate launch train_asr.py                          # a one-minute demo on generated audio
    accelerate launch train_asr.py --data recordings --output_dir runs/mine

The same command again resumes the run. See docs/asr.md and docs/runs.md.
"""

import copy
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from common.config import PACKAGED, RunConfig, choose, parse, read_settings, setting, settings_of
from common.errors import Unreadable, UsageError, exit_on_error
from common.hardware import make_accelerator
from common.logs import say
from common.ranks import largest, on_main, sum_over_ranks, sync_buffers
from common.run import Bucketed, Run, outputs, parameters
from common.run.speed import compile_layers, send
from common.schedules import set_lr, warmup_cosine
from common.state import load_weights, unsharded, weights
from readers import speech
from recipes.asr import ctc, data, frozen, models, transcripts, whisper
from recipes.asr.family import Family, Inputs, Items, padded, within

# Settings


@dataclass
class Config(RunConfig):
    output_dir: str = setting("runs/asr", "The run's folder. The same command again resumes it", harmless=True)
    epochs: int = setting(10, "Passes over the training data", low=1, harmless=True)

    model: str = setting("facebook/wav2vec2-base-960h", "A recogniser's Hub id or folder", group="Model", model=True)
    language: str | None = setting(None, "A name, a code or auto (default: the data's column, or what Whisper hears)")
    lora: int | None = setting(None, "Train only LoRA adapters of this rank, by default at --lr 1e-3", low=1)
    freeze_feature_encoder: bool = setting(True, "Keep a CTC model's convolutions over the waveform fixed")
    new_head: int | None = setting(None, "Keep so many layers of a Wav2Vec2, frozen, under new convolutions", low=1)
    cache_frozen: bool = setting(False, "Compute a Wav2Vec2's frozen layers once, and mask what they give")

    batch_size: int = setting(200, "Most utterances per update, over all processes", group="Utterances", low=1)
    batch_seconds: float = setting(120.0, "Padded audio per update, over all processes; Whisper pads to 30 s", low=0.1)
    max_seconds: float = setting(60.0, "Longer training utterances are left out; Whisper: 30", low=1, high=600)
    text_column: str | None = setting(None, "Column with the transcripts, if it has an unusual name", harmless=True)
    label_column: str | None = setting(None, "The same as --text_column", harmless=True)
    data_splits: int = setting(1, "Walk the training data in this many consecutive parts", low=1)
    dev_share: float | None = setting(
        None, "Choose the export on this share of training, even beside a validation split", low=0, high=0.5
    )

    pack: bool = setting(False, "Fill 30 s with several cues or utterances; chosen for Whisper", group="Timed cues")
    timestamps: float = setting(0.5, "With --pack: share of the windows that have timestamp tokens", low=0, high=1)
    subtitles: Literal["srt", "vtt"] | None = setting(None, "--predict also writes timed cues", harmless=True)

    masks: int = setting(2, "SpecAugment: masks over time, and as many over the channels", group="Augmentation", low=0)
    time_mask: float = setting(0.05, "Largest share of an utterance under one mask", low=0, high=1)
    channel_mask: float = setting(0.1, "Largest share of the channels under one mask", low=0, high=1)
    time_warp: int = setting(0, "SpecAugment: one frame moves by up to this many", low=0)
    speeds: list[float] = setting([0.9, 1.0, 1.1], "Each batch is played at one of these", low=0.5, high=2)

    lr: float = setting(5e-5, "Peak learning rate", group="Optimizer", low=0, adjustable=True)
    head_rate: float = setting(1.0, "A CTC model's last layer gets this multiple of --lr", low=0, adjustable=True)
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
        if self.lora and (self.new_head or self.cache_frozen):
            raise UsageError("--lora does not go with --new_head or --cache_frozen. Drop one.")
        if self.new_head and not self.freeze_feature_encoder:
            raise UsageError(
                "--new_head trains nothing else, so --freeze_feature_encoder false cannot apply. Drop one."
            )
        if self.no_label != "auto":
            raise UsageError("--no_label is for classes, and speech has transcripts. Drop it.")
        if self.pack and self.data_splits > 1:
            raise UsageError("--data_splits does not go with --pack. Drop one.")

    @property
    def transcript_column(self) -> str | None:
        return self.text_column or self.label_column


CONFIGS = PACKAGED / "asr"
DEMO = CONFIGS / "demo.yaml"
FOREIGN_CER = 0.5  # from which a text counts as another language than the model's


def choose_model(cfg: Config, corpus: speech.Corpus) -> None:
    """The default model knows only English. --init_from brings its own, and --freeze names the default's layers."""
    if cfg.init_from and cfg.unset and not cfg.lora:
        choose(cfg, {"new_head": settings_of(cfg.init_from).get("new_head")}, "the model of --init_from")
    if cfg.init_from or cfg.freeze or cfg.new_head:
        return
    whisper_tiny = {"model": read_settings(Config, CONFIGS / "cpu_whisper.yaml")["model"]}
    if models.is_for_whisper(cfg.language, corpus):
        choose(cfg, whisper_tiny, "another language than English")
    elif cfg.pack or corpus.samples.count_filled("start"):
        choose(cfg, whisper_tiny, "timed cues")
    preset = read_settings(Config, CONFIGS / "new_language.yaml")
    may_freeze_all = cfg.unset >= {"new_head", "freeze"} and cfg.freeze_feature_encoder and not cfg.lora
    if cfg.model == preset["model"] and may_freeze_all:
        wrong = on_main(lambda: models.misspelled_share(cfg.model, corpus))
        if wrong > FOREIGN_CER:
            choose(cfg, {"new_head": preset["new_head"]}, f"text of which the model gets {min(wrong, 1):.0%} wrong")


def choose_training(cfg: Config, family: Family, corpus: speech.Corpus, on_gpu: bool) -> None:
    """The defaults are for a GPU. Elsewhere, a packaged config gives all its settings to the model that it is for."""
    is_whisper = isinstance(family, whisper.Whisper)
    values: dict[str, Any] = {}
    if cfg.new_head or not on_gpu:
        name = "new_language" if cfg.new_head else "cpu_whisper" if is_whisper else "cpu"
        preset = read_settings(Config, CONFIGS / f"{name}.yaml")
        values = {"batch_seconds": preset["batch_seconds"]}
        if cfg.new_head or (cfg.model == preset["model"] and not cfg.init_from):
            values = preset
            if corpus.seconds.sum() > preset["max_steps"] * preset["batch_seconds"]:  # or some would go unheard
                values |= {"max_steps": None, "epochs": 1}
    # Unpacked, Whisper forgets its timestamps.
    values["pack"] = (is_whisper and cfg.data_splits == 1) if "pack" in cfg.unset else cfg.pack
    if not values["pack"]:
        values.pop("timestamps", None)
    values.pop("model", None)
    if cfg.lora:
        values |= {"lr": 1e-3, "head_rate": 1.0}
    choose(cfg, values, f"{corpus.seconds.sum() / 60:.0f} min of speech {'on' if on_gpu else 'without'} a GPU")


# Data


def load_data(cfg: Config, run: Run) -> speech.Corpora:
    source = cfg.data or data.demo_speech(run.dir / "generated")
    return speech.index_splits(cfg, source, cfg.transcript_column, cfg.dev_share)


@dataclass(frozen=True)
class TrainingSpeech(data.Utterances):
    """An item is one piece, with its labels, played at one of the `speeds`. One that is cached needs no sound."""

    limit: float  # the longest utterance, in seconds
    speeds: Sequence[float]

    def __getitem__(self, index: int) -> dict[str, Any]:
        family, sample = self.family, self.samples[index]
        # A batch's samples draw the same speed, which adds no padding. What fails at that speed is tried as it is.
        for speed in (random.choice(self.speeds or [1]), 1):
            if family.trunk and (kept := family.trunk.kept(f"{index} {speed}")):
                return {"pieces": [kept]}
            wave = self.corpus.wave(index, round(family.rate / speed), self.limit)
            if family.window and speed != 1 and len(wave) > family.window * family.rate:
                continue
            item: dict[str, Any] = family.item(wave) | {"key": f"{index} {speed}"}
            try:
                item["labels"] = family.labels(sample.text or "", item["length"], family.language_of(sample.language))
                item["labels"] = family.with_tags(item["labels"], sample)
                return {"pieces": [item]}
            except ValueError as error:
                problem = str(error)
        raise Unreadable(sample.title, problem)


def training_order(cfg: Config, family: Family, corpus: speech.Corpus, limit: float) -> Bucketed:
    """Batches of utterances of similar length, under a budget of padded seconds."""
    if family.window:  # every utterance is padded to that, and so costs the same
        seconds = np.ones(len(corpus))
        budget = math.inf
        most = min(cfg.batch_size, max(1, int(cfg.batch_seconds / family.window)))
    else:
        seconds = corpus.seconds
        budget = cfg.batch_seconds * min([1, *cfg.speeds])  # so that it holds at the slowest speed
        most = cfg.batch_size
    if not cfg.pack:
        if cfg.timestamps != Config().timestamps:
            raise UsageError("--timestamps needs Whisper and --pack. Drop it.")
        buckets = data.Buckets(seconds, budget, most, cfg.seed, cfg.data_splits)
        return Bucketed(TrainingSpeech(corpus, family, limit, cfg.speeds), buckets)
    if not isinstance(family, whisper.Whisper):
        raise UsageError("--pack is for Whisper, which pads every input to 30 s. Drop it.")
    windows = data.PackedSpeech(corpus, family, limit, cfg.speeds, cfg.timestamps)
    return Bucketed(windows, windows.batching(most, cfg.seed))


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


# Model


def build_model(cfg: Config, run: Run, corpus: speech.Corpus) -> tuple[Any, Family]:
    """What differs between kinds of model, apart from the loss, is in their `Family`."""
    choose_model(cfg, corpus)
    model, family = models.open_to_train(
        run, cfg.model, cfg.language, corpus, cfg.max_seconds, bool(cfg.lora), cfg.new_head
    )
    choose_training(cfg, family, corpus, on_gpu=run.accelerator.device.type == "cuda")
    if cfg.freeze_feature_encoder and hasattr(model, "freeze_feature_encoder"):
        model.freeze_feature_encoder()
    parameters.freeze(model, cfg.freeze, within=model.base_model_prefix)
    if cfg.lora:
        run.expect("the frozen model", models.add_lora(model, cfg.lora, family))
    if cfg.new_head:
        frozen.train_only_the_head(model)
    depth = frozen.frozen_depth(model)
    if depth and not cfg.lora:
        choose(cfg, {"cache_frozen": True}, f"{depth} frozen layers")
    if cfg.cache_frozen:
        if not depth:
            raise UsageError("--cache_frozen needs a Wav2Vec2, HuBERT or data2vec whose first layers are frozen.")
        frozen.accept_features(model, depth)
        family.trunk = frozen.Trunk()
    family.spare_frozen(model)
    return model.train(), family


# Loss


class Objective:
    """The loss of a pass after SpecAugment, summed over the utterances and their labels."""

    def __init__(self, cfg: Config, network: Any, family: Family) -> None:
        self.cfg, self.family = cfg, family
        self.frames: Tensor | None = None  # of each utterance; set only during a CTC model's training pass
        hears_waveform = isinstance(family, ctc.Ctc) and family.input_name == "input_values"
        if hears_waveform and not cfg.cache_frozen and hasattr(network.base_model, "feature_projection"):
            network.base_model.feature_projection.register_forward_hook(self.mask_features)

    def __call__(self, model: nn.Module, items: Items, device: torch.device) -> Tensor:
        family = self.family
        labels = pad_sequence([torch.tensor(item["labels"]) for item in items], batch_first=True, padding_value=-100)
        if trunk := family.trunk:  # the model starts from what its frozen layers gave
            x, frames = trunk.padded(items)
            inputs = {family.input_name: spec_augment(self.cfg, x, frames), "attention_mask": within(frames, x)}
            with trunk.autocast():
                return self.ctc_loss(model, inputs, labels, frames).to(device)
        x, lengths = padded(items, device)
        if x.ndim == 3:  # a spectrogram
            x = spec_augment(self.cfg, x, lengths)
        inputs = family.inputs(x, within(lengths, x))
        if isinstance(family, ctc.Ctc):
            return self.ctc_loss(model, inputs, labels, family.frames[lengths]).to(device)
        if isinstance(family, whisper.EncoderDecoder):
            given = family.given(model, inputs, labels)  # the labels, one place later
            logits = model(**inputs, decoder_input_ids=given, use_cache=False).logits
            return F.cross_entropy(logits.float().flatten(0, 1), send(labels.flatten(), device), reduction="sum")
        return family.loss(model, inputs, labels)  # FunASR's models bring their own

    def ctc_loss(self, model: nn.Module, inputs: Inputs, labels: Tensor, frames: Tensor) -> Tensor:
        self.frames = frames
        log_p = model(**inputs).logits.float().log_softmax(dim=2).transpose(0, 1)  # [frames, utterances, tokens]
        self.frames = None
        if self.cfg.deterministic or log_p.is_mps:  # CUDA's CTC gradient does not repeat; MPS may have no CTC
            log_p = log_p.cpu()
        targets = send(labels.clamp(min=0), log_p.device)
        counts = (labels != -100).sum(dim=1)
        return F.ctc_loss(log_p, targets, frames.long(), counts, self.family.config.pad_token_id, reduction="sum")

    def mask_features(self, _module: nn.Module, _inputs: Any, output: Any) -> Any:
        """A model that hears the waveform has no spectrogram, so its first features are masked instead."""
        if self.frames is None:
            return output
        if isinstance(output, tuple):
            return spec_augment(self.cfg, output[0], self.frames), *output[1:]
        return spec_augment(self.cfg, output, self.frames)


# Evaluation


def evaluate(
    cfg: Config,
    run: Run,
    network: Any,
    family: Family,
    corpus: speech.Corpus,
    prefix: str = "",
    judged_by: str | None = None,
    final: bool = False,
) -> dict[str, float]:
    """`wer` and `cer`, after the `prefix`. The run gets evidence for the one that it is `judged_by`."""
    heard = transcripts.transcribe(run, network, family, corpus, cfg.batch_seconds)
    return transcripts.score(run, family, corpus, heard, prefix, judged_by, final)


def score_export(cfg: Config, run: Run) -> dict[str, float]:
    val = speech.load_validation(cfg, cfg.transcript_column) if cfg.val_data else load_data(cfg, run).judged
    run.skip(val.left_out, len(val))
    network, family = models.open_export(run, cfg.language, cfg.max_seconds)
    return evaluate(cfg, run, network, family, val)


# Export


def export_model(
    cfg: Config, run: Run, network: Any, family: Family, splits: speech.Corpora, judged_by: str
) -> dict[str, float]:
    """Write the model, read it back, check it against the live one, and score it."""
    device = run.accelerator.device
    load_weights(network.to(device), run.best_weights())

    def write(folder: Path) -> None:
        trained = run.best_weights()
        family.save(folder, network, models.merged(network, trained) if cfg.lora else trained)

    def first_outputs(model: Any, own: Family, pieces: Items) -> Tensor:
        return own.outputs(model, own.batch(pieces[:1], device)) if pieces else torch.zeros(0)  # silence has no piece

    exported, its_family = outputs.export(
        run,
        network,
        data.Utterances(splits.val, family),
        write=write,
        read=lambda run: models.open_export(run, cfg.language, cfg.max_seconds),
        compute=lambda model, batch: first_outputs(model, family, batch["host"]),
        compute_exported=lambda opened, batch: first_outputs(opened[0], opened[1], batch["host"]),
        batch_size=1,
    )
    its_family.spare_frozen(exported, twin=(family, network))
    metrics = evaluate(cfg, run, exported, its_family, splits.ranking, splits.prefix) if splits.prefix else {}
    metrics |= evaluate(cfg, run, exported, its_family, splits.judged, judged_by=judged_by, final=True)
    if style := transcripts.change_of_style(judged_by, run.results["initial"], metrics):
        run.note_caveat(judged_by, style)
    summary = f"A speech recogniser, fine-tuned with plainloop from {Path(cfg.model).name}. {style}".strip()
    sources = [] if cfg.model == models.SCRATCH else [cfg.model]
    outputs.write_model_card(run, family.config.model_type, summary, metrics, family.snippet, family.library, sources)
    return metrics


def predict(cfg: Config, run: Run) -> None:
    corpus = speech.index_corpus(cfg, str(cfg.predict), cfg.transcript_column, transcribed=False)
    run.skip(corpus.left_out, len(corpus))
    network, family = models.open_export(run, cfg.language, cfg.max_seconds)
    if cfg.subtitles:
        transcripts.write_subtitles(run, network, family, corpus, cfg.subtitles)
    else:
        heard = transcripts.transcribe(run, network, family, corpus, cfg.batch_seconds)
        transcripts.write_predictions(run, corpus, heard)


# Training


def make_optimizer(cfg: Config, model: nn.Module) -> torch.optim.Optimizer:
    """A group's `rate` multiplies the schedule's learning rate."""
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    head = [name for name in trained if name.startswith(models.HEADS)]
    if "head_rate" in cfg.typed and not head:
        raise UsageError("--head_rate is for a CTC model whose last layer is trained. Drop it.")
    alike = defaultdict(list)
    for name, p in trained.items():
        alike[cfg.head_rate if name in head else 1.0, cfg.weight_decay if p.ndim > 1 else 0.0].append(p)
    groups = [{"params": ps, "rate": rate, "weight_decay": decay} for (rate, decay), ps in alike.items()]
    if cfg.optimizer == "adamw":
        return torch.optim.AdamW(groups, fused=True)
    return torch.optim.SGD(groups, momentum=0.9, fused=True)


def learning_rate(cfg: Config, step: int, total: int) -> float:
    """FunASR's schedules, which count updates from 1; and a cosine."""
    update = step + 1
    warmup = round(cfg.warmup * total)
    match cfg.schedule:
        case "linear":  # it reaches 0 only after the last update, so that this one is not lost
            if update < warmup:
                return cfg.lr * update / warmup
            return cfg.lr * max(0.0, 1 - (update - warmup) / max(total + 1 - warmup, 1))
        case "inverse_sqrt" | "noam":  # FunASR's `warmuplr`; the Transformer paper's peak follows from a width of 320
            peak = cfg.lr / math.sqrt(320 * max(warmup, 1)) if cfg.schedule == "noam" else cfg.lr
            progress = update / max(warmup, 1)
            return peak * min(progress, progress**-0.5)
        case "three_stage":  # up in a line from a hundredth, hold, then down exponentially to the same
            up, hold, down = (int(total * share) for share in (cfg.warmup, cfg.hold, 1 - cfg.warmup - cfg.hold))
            if update < up:
                return cfg.lr * (0.01 + 0.99 * update / up)
            return cfg.lr * 0.01 ** min(1.0, max(0, update - up - hold) / max(down, 1))
        case "cosine":
            return warmup_cosine(step, total, warmup, cfg.lr)


def train(cfg: Config, run: Run, splits: speech.Corpora) -> None:
    accelerator = run.accelerator
    corpus = splits.train
    run.reseed()
    network, family = build_model(cfg, run, corpus)
    limit = min(cfg.max_seconds, family.window or math.inf)
    usable = corpus.without_longer(limit)
    order = training_order(cfg, family, usable, limit)

    # Ranks decode for different numbers of steps, which a sharded model cannot do.
    whole = copy.deepcopy(network) if accelerator.is_fsdp2 else network
    objective = Objective(cfg, network, family)
    model, optimizer = accelerator.prepare(network, make_optimizer(cfg, network))
    if cfg.compile:
        compile_layers(network)  # evaluation stays uncompiled
    if cfg.lora:
        for each in {network, whole}:
            models.save_only_trained(each)
    rate = "cer" if cfg.new_head else transcripts.main_metric(family, corpus)  # a new head gets few words right
    metric = splits.prefix + rate
    run.start(order, splits, metric=metric, higher_is_better=False, state={"model": model, "optimizer": optimizer})
    if run.finished:
        return
    run.skip(usable.left_out | splits.left_out)

    def gathered() -> Any:
        sync_buffers(model)
        if whole is not network:
            load_weights(whole.to(accelerator.device), weights(model))
        return whole

    if trunk := family.trunk:
        trunk.open(gathered(), accelerator)

    def score() -> None:
        gathered().eval()
        metrics = evaluate(cfg, run, whole, family, splits.ranking, splits.prefix, rate)
        if run.step == 0 and splits.judged is not splits.ranking:  # it is scored only now and for the export
            initial = (metrics if splits.prefix else {}) | evaluate(cfg, run, whole, family, splits.judged, "", rate)
            if splits.is_tested:
                run.report_test(initial)
            else:
                metrics = initial
        run.report(metrics)
        model.train()

    if run.needs_evaluation:
        say(f"evaluating at step {run.step}")
        score()
    heard = float(usable.seconds.sum()) * len(cfg.speeds or [1])
    budget = 1.1 * (cfg.batch_seconds / (accelerator.num_processes * cfg.grad_accum))  # of one pass
    for micro_batches in run.steps():
        lr = learning_rate(cfg, run.step, run.total_steps)
        set_lr(optimizer, lr)
        groups = [items for batch in micro_batches for items in data.passes(batch["host"], budget, cfg.batch_size)]
        real = [items for items in groups if items[0]["index"] >= 0]  # the others are stand-ins
        sizes = [[len(item["labels"]), item["seconds"], items[0]["cost"]] for items in real for item in items]
        tokens, seconds, cost = sum_over_ranks(send(torch.tensor(sizes).reshape(-1, 3).sum(0), accelerator.device))

        # The loss is the mean over the update's labels, however they are spread. All ranks make equally many passes.
        # Their number varies from update to update, which `accelerator.accumulate` cannot follow: hence `no_sync`.
        count = max(1, *largest(len(real)))
        total = torch.zeros((), device=accelerator.device)
        for i in range(count):
            items, weight = (real[i], 1) if i < len(real) else (groups[-1][-1:], 0)
            with nullcontext() if i == count - 1 else accelerator.no_sync(model):
                with accelerator.autocast():
                    loss = objective(model, items, accelerator.device)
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

        if trunk:  # each process meets each utterance at each speed
            run.note_cached(trunk.saving(heard), len(cfg.speeds or [1]) * accelerator.num_processes)
        run.advance(loss=total, lr=lr, audio_seconds=seconds, padding=(cost - seconds) / cost.clamp(min=1e-9))
        if run.needs_evaluation:
            score()
        run.checkpoint()

    run.finish(export_model(cfg, run, whole, family, splits, rate))


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    cfg = parse(Config, argv, demo=DEMO, description=__doc__)
    if cfg.action == "list":
        return speech.list_data(cfg, cfg.transcript_column, cfg.dev_share, cfg.max_seconds)
    with Run(cfg, make_accelerator(cfg), size_flag="--batch_seconds") as run:
        match cfg.action:
            case "train":
                train(cfg, run, load_data(cfg, run))
            case "score":
                run.print_scores(score_export(cfg, run))
            case "predict":
                predict(cfg, run)
    return run.results


if __name__ == "__main__":
    with exit_on_error():
        main()
