"""Labels for unlabelled videos: clusters on which the picture and the sound agree.

SeLaVi (Asano, Patrick, Rupprecht and Vedaldi, "Labelling unlabelled videos from scratch with multi-modal
self-supervision", 2020). Two encoders learn to predict one label for each video, and optimal transport
recomputes the labels from time to time.

    accelerate launch train_av.py                           # a one-minute demo on generated videos
    accelerate launch train_av.py --data videos --output_dir runs/videos
    accelerate launch train_av.py --supervised --init_from runs/videos --data labelled --output_dir runs/classes

The defaults below are the paper's; a new run replaces those that do not suit its videos and machine, and says so.
The same command again resumes the run. See docs/av.md and docs/runs.md.
"""

import math
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.config import PACKAGED, RunConfig, choose, parse, read_settings, setting
from common.errors import UsageError, exit_on_error
from common.hardware import make_accelerator
from common.logs import say
from common.orders import Batch, derive_seed
from common.ranks import on_each, on_main, sum_over_ranks, sync_buffers
from common.run import Run, Shuffled, outputs, parameters
from common.schedules import cosine, set_lr
from common.state import load_weights, subset, weights
from readers.augment import Grey, Jitter
from readers.clips import ClipAugment, ClipCache, ClipFormat, ClipSet
from readers.sources import read_source
from readers.splits import Splits, index_splits, labelled, list_data, load_validation, spread, with_labels
from readers.video import VIDEO_EXTENSIONS
from recipes.av import classes, clustering, encoders, export, videos
from recipes.vision.models import synchronise_batch_norms

# Settings


@dataclass
class Config(RunConfig):
    output_dir: str = setting("runs/av", "The run's folder. The same command again resumes it", harmless=True)
    batch_size: int = setting(16, "Clips per update, over all processes", low=2)
    supervised: bool = setting(False, "Train a classifier: the data's classes take the place of the self-labels")

    clusters: int = setting(10, "How many labels to hand out", group="Self-labelling", low=2)
    heads: int = setting(10, "Independent clusterings that share the encoders; the first gives the labels", low=1)
    head_groups: int = setting(2, "Passes over the data in a relabelling round, each for some of the heads", low=1)
    rounds: int = setting(100, "Points in the relabelling schedule", low=1)
    round_power: float = setting(1.5, "Above 1, early rounds come closer together", low=0.1)
    marginals: Literal["uniform", "gaussian", "kmeans"] = setting("gaussian", "Sizes: equal, drawn, or k-means'")
    sigma: float = setting(0.1, "Spread of Gaussian cluster sizes, as a share of the mean", low=0)
    sharpness: float = setting(20.0, "Sinkhorn-Knopp's lambda", low=0.01)
    align: bool = setting(True, "Before the first round, match the sound's clusters to the picture's")
    bn_warmup: int = setting(20, "Batches that set batch norm's statistics before the first round", low=0)

    video_model: str = setting(
        "r2plus1d_18", "r2plus1d_18, small, or a pretrained image model", group="Model", model=True
    )
    audio_model: str = setting("resnet9", "resnet9, resnet18, small, or a pretrained sound or image model", model=True)
    width: int = setting(128, "Features of a small encoder", low=8)
    head: Literal["mlp", "linear"] = setting("mlp", "From features to clusters")
    dropout: float = setting(0.3, "In an MLP head", low=0, high=0.99)

    frames: int = setting(30, "Frames in a clip", group="Clips", low=1)
    fps: float = setting(30.0, "Their rate, whatever the file's", low=0.01)
    image_size: int = setting(112, "Side of the crop", low=16)
    motion_only: bool = setting(False, "Subtract a clip's mean frame, so that scenery cannot form clusters")
    audio_seconds: float = setting(1.0, "Length of a clip's sound", low=0.1, high=60)
    sample_rate: int = setting(24_000, "Sound is resampled to this", low=4000, high=encoders.MAX_RATE)
    mel_bands: int = setting(257, "Rows of the spectrogram", low=8, high=512)
    audio_mean: float = setting(1.93, "Subtracted from the log-mels; --init_from brings its own")
    audio_std: float = setting(17.89, "Divides them; likewise", low=1e-6)

    min_zoom: float = setting(128 / 112, "Smallest short side of a clip, over the crop's", group="Augmentation", low=1)
    max_zoom: float = setting(160 / 112, "The largest", low=1, high=8)
    flip: bool = setting(True, "Mirror half of the clips")
    colour_jitter: bool = setting(False, "Change brightness, contrast and saturation in 80% of the clips")
    grey: float = setting(0.0, "Chance that a clip turns grey", low=0, high=1)
    volume_jitter: float = setting(0.1, "The volume changes by up to this share", low=0, high=0.99)
    audio_shift: float = setting(0.0, "The sound starts up to this many seconds early or late", low=0, high=60)
    audio_mask: float = setting(0.0, "Hide up to this share of the bands, and of the time", low=0, high=1)

    lr: float = setting(0.01, "Learning rate after the warm-up", group="Optimizer", low=0, adjustable=True)
    lr_batch_size: int | None = setting(None, "Scale --lr as if meant for this batch size", low=1, adjustable=True)
    optimizer: Literal["sgd", "adamw"] = setting("sgd", "SGD has momentum 0.9")
    weight_decay: float = setting(1e-5, "On every parameter", low=0, adjustable=True)
    warmup_epochs: int = setting(10, "Epochs over which the learning rate rises", low=0, adjustable=True)

    scan_seconds: float = setting(
        1.0, "Judge a video by a clip this often; 0: by its middle", group="Labelling and scoring", low=0, was=0.0
    )
    needs_sound: bool = setting(False, "Skip videos that have no audio track, or else go by their picture", was=True)
    segments: bool = setting(False, "--predict also writes segments.csv, with a row for each scene", harmless=True)
    retrieval_clips: int = setting(10, "Clips of each video in the retrieval score; 0: none", low=0, harmless=True)
    probe_samples: int = setting(10_000, "Most training videos for the probe and for retrieval", low=1, harmless=True)

    def check(self) -> None:
        super().check()
        self.video_model = encoders.own_spelling(self.video_model, encoders.OWN_VIDEO)
        self.audio_model = encoders.own_spelling(self.audio_model, encoders.OWN_AUDIO)
        if self.segments and not self.predict:
            raise UsageError("--segments only says what --predict writes. Add --predict SOURCE.")
        if ignored := sorted(self.typed.intersection(self.idle)):
            raise UsageError(f"--{ignored[0]} is for self-labelling, which --supervised replaces. Drop one.")
        if self.marginals == "kmeans" and not self.pretrained:
            raise UsageError("--marginals kmeans needs a pretrained --video_model or --audio_model. Choose another.")
        if self.min_zoom > self.max_zoom:
            raise UsageError(f"--min_zoom {self.min_zoom:g} exceeds --max_zoom {self.max_zoom:g}. Swap them.")

    @property
    def idle(self) -> Sequence[str]:
        """The settings that do not apply, for the report to leave out."""
        return SELF_LABELLING if self.supervised else ()

    @property
    def pretrained(self) -> dict[str, str]:
        return encoders.pretrained_names(self.video_model, self.audio_model)

    @property
    def clip(self) -> ClipFormat:
        return ClipFormat(self.frames, self.fps, self.image_size, self.audio_seconds, self.sample_rate)

    @property
    def augment(self) -> ClipAugment:
        colours = Jitter(0.4, 0.4, 0.4, 0, p=0.8 if self.colour_jitter else 0.0), Grey(self.grey)
        steps = tuple(step for step in colours if step.p)
        zoom = self.min_zoom, self.max_zoom
        return ClipAugment(zoom, self.flip, steps, self.volume_jitter, self.audio_shift, self.audio_mask)


CONFIGS = PACKAGED / "av"
DEMO = CONFIGS / "demo.yaml"
SELF_LABELLING: tuple[str, ...] = (
    "clusters",
    "heads",
    "head_groups",
    "rounds",
    "round_power",
    "marginals",
    "sigma",
    "sharpness",
    "align",
)
SELF_LABELLING += ("head", "dropout", "retrieval_clips")
ON_SCREEN = ("top1", "video_top1", "audio_top1", "linear_top1", "nmi", "video_nmi", "audio_nmi", "agreement", "balance")
PIXELS = {"video_mean": 0.45, "video_std": 0.225}

# Data


def load_data(cfg: Config, run: Run) -> Splits:
    demo = partial(videos.demo_videos, run.dir / "generated")
    splits = index_splits(cfg, VIDEO_EXTENSIONS, demo, for_probe=not cfg.supervised)
    return with_labels(splits) if cfg.supervised else splits


def choose_settings(cfg: Config, splits: Splits, device: torch.device) -> None:
    """Fill in what the user has left open, from the packaged config that suits the encoders, videos and machine."""
    if not cfg.unset:
        return
    count, kinds = len(splits.train), len(splits.train.counts("label"))
    start = export.architecture(cfg.init_from) if cfg.init_from else {}
    both = {"video_model": cfg.video_model, "audio_model": cfg.audio_model}
    named = {name: both[name] for name in both.keys() - cfg.unset}
    models = {name: start[name] for name in both.keys() & start.keys()} | named
    frozen = [name.removesuffix("_model") for name in encoders.pretrained_names(**both | models)]
    if models and len(frozen) == len(models):
        config, why = "everyday", "pretrained encoders"
    elif not named and set(models.values()) == {"small"}:
        config, why = "cpu", "small encoders"
    elif models:
        config, why = None, "these encoders and videos"
    elif count >= 10_000 and device.type == "cuda":
        config, why = None, f"{count} videos on a GPU"
    elif 200 <= count < 10_000 and on_main(lambda: videos.are_short_events(splits.train)):
        config, why = "cpu", f"{count} short clips with sound"
    else:
        config, why = "everyday", f"{count} videos"
    values: dict[str, Any] = read_settings(Config, CONFIGS / f"{config}.yaml") if config else {"freeze": frozen}
    values["clusters"] = max(2, min(kinds if kinds > 1 else cfg.clusters, count // 2))
    values = {name: value for name, value in (values | start).items() if name not in cfg.idle}
    choose(cfg, values, f"{why}, as in configs/av/{config}.yaml" if config else why)


def validation_set(cfg: Config, splits: Splits) -> ClipSet:
    """A run's other sets are made from this one, and so share its cache."""
    return ClipSet(splits.val, cfg.clip, classes=splits.classes, needs_sound=cfg.needs_sound, cache=ClipCache())


# Model


def make_heads(cfg: Config, width: int, outputs: int = 0) -> nn.ModuleList:
    """A classifier with so many `outputs` has one linear head."""
    if outputs:
        return nn.ModuleList([nn.Sequential(nn.Linear(width, outputs))])
    heads = nn.ModuleList()
    for _ in range(cfg.heads):
        # Made for a linear head too, so that both kinds draw their other weights alike.
        hidden = [nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()]
        layers = [nn.Dropout(cfg.dropout), *hidden, nn.Dropout(cfg.dropout)] if cfg.head == "mlp" else []
        heads.append(nn.Sequential(*layers, nn.Linear(width, cfg.clusters)))
    return heads


class SeLaVi(nn.Module):
    """With `classes`, it is a classifier."""

    def __init__(self, cfg: Config, classes: Sequence[str] = ()) -> None:
        super().__init__()
        self.cfg, self.classes = cfg, list(classes)
        self.video = encoders.video_encoder(cfg.video_model, cfg.clip, cfg.width)
        self.audio = encoders.audio_encoder(cfg.audio_model, cfg.clip, cfg.width, cfg.mel_bands)
        self.video_heads = make_heads(cfg, encoders.width_of(self.video), len(classes))
        self.audio_heads = make_heads(cfg, encoders.width_of(self.audio), len(classes))
        self._no_split_modules = parameters.block_names(self)

    def forward(self, batch: Batch, logits: bool = True) -> dict[str, Tensor]:
        """From a `ClipSet` batch. Logits are [clips, clusters, heads], the layout that cross-entropy takes."""
        if "video_features" in batch:  # of frozen encoders
            picture, sound = batch["video_features"][..., None, None, None], batch["audio_features"][..., None]
        else:
            picture, sound = self.see(batch["video"]), self.hear(batch["wave"], batch["hidden"])
        out = {"map": picture, "video": picture.flatten(2).mean(dim=2), "audio": sound.flatten(2).mean(dim=2)}
        if logits:
            out["video_logits"] = torch.stack([head(out["video"]) for head in self.video_heads], dim=2)
            out["audio_logits"] = torch.stack([head(out["audio"]) for head in self.audio_heads], dim=2)
        return out

    def see(self, video: Tensor) -> Tensor:
        if isinstance(self.video, encoders.Pretrained):  # it normalises in its own way
            return self.video(video)
        x = (video / 255 - PIXELS["video_mean"]) / PIXELS["video_std"]
        if self.cfg.motion_only:
            x = x - x.mean(dim=2, keepdim=True)
        return self.video(x.contiguous(memory_format=torch.channels_last_3d))

    def hear(self, wave: Tensor, hidden: Tensor) -> Tensor:
        return self.audio(wave if isinstance(self.audio, encoders.Speech) else self.spectrogram(wave, hidden))

    @torch.compiler.disable
    def spectrogram(self, wave: Tensor, hidden: Tensor) -> Tensor:
        with torch.autocast(wave.device.type, enabled=False):  # powers at int16 scale overflow float16
            x = encoders.log_mel(wave, self.cfg.sample_rate, self.cfg.mel_bands)
        if self.cfg.audio_mask:
            x = encoders.hide(x, hidden)
        if not isinstance(self.audio, encoders.Pretrained):
            x = (x - self.cfg.audio_mean) / self.cfg.audio_std
        return x[:, None]


def build_model(cfg: Config, run: Run, names: Sequence[str] = ()) -> tuple[SeLaVi, bool]:
    """For the classes with these `names`, if any; and whether it has trained heads for them."""
    accelerator = run.accelerator
    model = SeLaVi(cfg, names)
    has_heads = run.resumed or bool(cfg.init_from and export.warm_start(model, cfg.init_from))
    synchronise_batch_norms(model, accelerator)
    parameters.set_up(model, cfg, accelerator)
    encoders.note_ignored_flags(cfg, model.video, model.audio)
    picture, sound = parameters.millions(model.video), parameters.millions(model.audio)
    say(f"encoders: {picture} parameters for the picture, {sound} for the sound")
    return model, has_heads


def features(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    out = model(batch, logits=False)
    return {"video": out["video"].float(), "audio": out["audio"].float(), "audible": batch["audible"]}


# Labels


def sinkhorn(log_p: Tensor, mass: Tensor, sharpness: float, limit: int = 2000) -> tuple[Tensor, bool]:
    """Labels for [videos, clusters] log-probabilities such that each cluster gets about its `mass`; and convergence.

    The paper scales the rows and columns of p^(sharpness/2) in float64. Here the bulk of the scales is folded into
    the log-scores, so that a float32 kernel is enough and nothing underflows; and the corrections overshoot.
    """
    scores = log_p.new_empty(log_p.T.shape, dtype=torch.float64).copy_(log_p.T).mul_(sharpness / 2)
    kernel = torch.empty_like(scores, dtype=torch.float32)  # [clusters, videos]
    mass, count = mass.float(), len(log_p)

    def rebuild() -> tuple[Tensor, Tensor]:
        kernel.copy_(scores.sub_(scores.amax(dim=0))).clamp_(min=-40).exp_()
        kernel.div_(kernel.sum(dim=0))
        return torch.ones_like(mass), kernel.new_full((count,), 1 / count)

    def overshot(correction: Tensor) -> Tensor:
        return torch.where(correction.log().abs() < 0.5, correction**1.9, correction)

    alpha, beta = rebuild()  # the scales of the clusters and of the videos
    converged = False
    for iteration in range(limit):
        plain = iteration < 10 or iteration % 10 == 0  # the stopping rule means nothing after an overshoot
        correction = mass / (alpha * (kernel @ beta))
        alpha = alpha * (correction if plain else overshot(correction))
        if alpha.log().abs().max() > 10:
            scores.add_(alpha.log().double()[:, None])
            alpha, beta = rebuild()
            continue
        correction = 1 / (count * beta * (alpha @ kernel))
        if iteration % 10 == 0 and (1 / correction - 1).abs().sum() <= 0.1:
            converged = True
            break
        beta = beta * (correction if plain else overshot(correction))
    return scores.add_(alpha.log().double()[:, None]).argmax(dim=0), converged


def cluster_sizes(cfg: Config, count: int) -> Tensor:
    """[heads, clusters]: how many of `count` videos each cluster is to get. They are drawn once."""
    sigma = cfg.sigma if cfg.marginals == "gaussian" else 0.0
    return ((1 + sigma * torch.randn(cfg.heads, cfg.clusters)) * count / cfg.clusters).clamp(min=1)


def cluster_masses(log_p: Tensor, sizes: Tensor) -> Tensor:
    """Hand out the sizes, the largest to the cluster that the model favours most."""
    rank_of_cluster = log_p.logsumexp(dim=0).argsort().argsort()
    return (sizes.sort().values / sizes.sum())[rank_of_cluster]


def alignment(video: Tensor, audio: Tensor) -> Tensor:
    """For each of the picture's clusters, the sound's cluster with the most similar probabilities, each used once."""
    from scipy.optimize import linear_sum_assignment

    costs = torch.stack([(audio - column[:, None]).abs().sum(dim=0) for column in video.T])
    return torch.from_numpy(linear_sum_assignment(costs.cpu().numpy())[1])


def relabelling_steps(total: int, rounds: int, power: float) -> list[int]:
    """The steps before which the labels are recomputed. One step takes at most one of the schedule's points."""
    steps = [0]
    for i in range(1, rounds):
        steps.append(max(steps[-1] + 1, math.ceil(total * (i / (rounds - 1)) ** power)))
    return [step for step in steps if step < total]


@torch.no_grad()
def warm_batch_norm(cfg: Config, run: Run, model: nn.Module, train_set: ClipSet) -> None:
    """From blank statistics, so that it can be done again after a stop."""
    if not cfg.bn_warmup:
        return
    for layer in model.modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.training:  # a pretrained one never is
            layer.reset_running_stats()
    drawn = random.Random(cfg.seed).choices(train_set.samples, k=cfg.bn_warmup * cfg.batch_size // cfg.grad_accum)
    for number, batch in enumerate(run.batches(replace(train_set, samples=drawn))):
        run.reseed("warm-up", number, run.accelerator.process_index)
        rows = torch.arange(max(2, len(batch["index"]))) % len(batch["index"])  # one clip has no statistics
        model({name: x[rows] for name, x in batch.items()})


@torch.no_grad()
def relabel(cfg: Config, run: Run, model: nn.Module, labels: clustering.Labels, train_set: ClipSet) -> None:
    """A stop request can end this during any pass, so nothing changes until the last one is over."""
    accelerator, device = run.accelerator, run.accelerator.device
    sync_buffers(model.eval())
    stored = weights(model)
    heads = {}
    for name in ("video", "audio"):  # whole copies, which one rank can use alone even under FSDP
        own = subset(stored, f"{name}_heads")
        heads[name] = make_heads(cfg, next(x.shape[1] for x in own.values() if x.ndim == 2)).eval().to(device)
        load_weights(heads[name], own)
    aligning = cfg.align and not labels.rounds
    solved: dict[int, tuple[Tensor, Tensor, bool] | None] = {}

    def log_probabilities(head: nn.Module, x: Tensor) -> Tensor:
        logits = torch.cat([head(chunk.to(device)) for chunk in x.split(8192)])
        return (logits.cpu() if logits.is_mps else logits).double().log_softmax(dim=1)  # Apple's GPUs lack float64

    def solve(head: int, rows: dict[str, Tensor]) -> tuple[Tensor, Tensor, bool] | None:
        """Each video's label, the order of the sound's clusters, and whether the solver converged."""
        video = log_probabilities(heads["video"][head], rows["video"])
        audio = log_probabilities(heads["audio"][head], rows["audio"])
        if not (video + audio).isfinite().all():
            return None
        heard = (rows["audible"] | cfg.needs_sound).to(audio.device)
        order = alignment(video[heard].exp(), audio[heard].exp()) if aligning else torch.arange(cfg.clusters)
        log_p = video + audio[:, order] * heard[:, None]
        chosen, converged = sinkhorn(log_p, cluster_masses(log_p, labels.sizes[head].to(log_p.device)), cfg.sharpness)
        column = torch.full((len(train_set),), -1)
        column[rows["index"]] = chosen.cpu()
        return column, order, converged

    shuffled = random.Random(derive_seed(cfg.seed, "heads", run.step)).sample(range(cfg.heads), cfg.heads)
    for group in range(min(cfg.head_groups, cfg.heads)):
        rows = run.collect(train_set, partial(features, model), purpose=["relabel", run.step, group])
        if not cfg.dry_run:  # which reads only a part
            clustering.check_enough(len(rows["index"]), cfg.clusters)
        mine = shuffled[group :: cfg.head_groups][accelerator.process_index :: accelerator.num_processes]
        for part in on_each(lambda: {head: solve(head, rows) for head in mine}):  # noqa: B023
            solved |= part

    model.train()
    solutions = [solution for head in range(cfg.heads) if (solution := solved[head])]
    if len(solutions) < cfg.heads:
        run.collapsed(f"the model's outputs are not finite at step {run.step}. Lower --lr")
        return
    columns, orders, converged = zip(*solutions, strict=True)
    if not all(converged):
        say(f"warning: Sinkhorn-Knopp did not converge at step {run.step}; cluster sizes may be uneven")
    if aligning:  # the last layer of each of the sound's heads takes on the picture's order
        last = 5 if cfg.head == "mlp" else 0
        for head, order in enumerate(orders):
            for key in (f"audio_heads.{head}.{last}.weight", f"audio_heads.{head}.{last}.bias"):
                stored[key] = stored[key][order]
        load_weights(model, stored)
    labels.update(torch.stack(columns, dim=1), run.step)


# Loss


def self_labelling_loss(out: dict[str, Tensor], targets: Tensor, audible: Tensor | None = None) -> Tensor:
    """Summed over the clips; the mean over the heads and both modalities. `targets` is [clips, heads]."""
    audio_targets = targets if audible is None else torch.where(audible[:, None], targets, -1)
    targets = torch.cat([targets, audio_targets], dim=1)
    logits = torch.cat([out["video_logits"], out["audio_logits"]], dim=2).float()
    return F.cross_entropy(logits, targets, ignore_index=-1, reduction="none").mean(dim=1).sum()


# Evaluation


def probabilities(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    """Of each head's clusters by the picture, by the sound, and by the product of both. Silence has no say."""
    out, audible = model(batch), batch["audible"]
    video, audio = (out[f"{name}_logits"].float().log_softmax(dim=1) for name in ("video", "audio"))
    both = (video + audio * audible[:, None, None]).softmax(dim=1)
    embedding = torch.cat([out["video"], out["audio"] * audible[:, None]], dim=1).float()
    return {"both": both, "video": video.exp(), "audio": audio.exp(), "embedding": embedding}


def most_probable(rows: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each head's cluster in place of its `probabilities`, and the first head's `confidence`."""
    chosen = {name: rows[name].argmax(dim=1) for name in ("both", "video", "audio")}
    return rows | chosen | {"confidence": rows["both"][:, :, 0].amax(dim=1)}


def assign(cfg: Config, run: Run, model: nn.Module, clips: ClipSet) -> dict[str, Tensor]:
    """Videos to clusters, without Sinkhorn-Knopp: by their middle clips, or by their clips' mean probabilities."""
    read = partial(probabilities, model)
    if cfg.scan_seconds or cfg.segments or cfg.supervised or not cfg.needs_sound:
        names = clips.classes if cfg.supervised else ()
        return most_probable(videos.whole_videos(run, clips, read, cfg.scan_seconds, cfg.segments, names))
    return run.collect(clips, lambda batch: most_probable(read(batch)))


def score(cfg: Config, run: Run, rows: dict[str, Tensor], val: ClipSet) -> dict[str, float]:
    if cfg.supervised:
        return classes.accuracies(run, rows, val.samples)
    return clustering.score(run, rows, cfg.clusters, val.samples)


def evaluate(cfg: Config, run: Run, model: nn.Module, val: ClipSet) -> dict[str, float]:
    sync_buffers(model.eval())
    rows = assign(cfg, run, model, val)
    model.train()
    return score(cfg, run, rows, val)


def has_collapsed(cfg: Config, run: Run, model: nn.Module, train_set: ClipSet) -> bool:
    """Whether every head puts all videos into one cluster. Validation cannot tell: its videos may be of one kind."""
    rows = assign(cfg, run, model.eval(), replace(train_set, samples=spread(train_set.samples, 200), augment=None))
    model.train()
    return bool((rows["both"] == rows["both"][0]).all())


def report(cfg: Config, run: Run, model: nn.Module, train_set: ClipSet, val: ClipSet) -> None:
    metrics = evaluate(cfg, run, model, val)
    # Untrained heads often favour one cluster.
    if run.step >= 100 and not metrics.get("balance", 1) > 0 and has_collapsed(cfg, run, model, train_set):
        run.collapsed(f"all videos fall into one cluster at step {run.step}. Lower --lr")
    run.report(metrics)


def kmeans_baseline(
    cfg: Config, run: Run, model: nn.Module, labels: clustering.Labels, train_set: ClipSet, val: ClipSet
) -> dict[str, float]:
    """Not in the paper: plain k-means on pretrained features. With --marginals kmeans, it is also the first round."""
    sync_buffers(model.eval())
    known = videos.whole_videos(run, replace(train_set, augment=None), partial(features, model), cfg.scan_seconds)
    new = videos.whole_videos(run, val, partial(features, model), cfg.scan_seconds)
    model.train()
    heads = cfg.heads if cfg.marginals == "kmeans" else 1
    scores, clusters = on_main(lambda: clustering.kmeans(known, new, cfg.clusters, heads, cfg.seed))
    if cfg.marginals == "kmeans":
        labels.start_from(known["index"], clusters, run.step)
    return scores


def score_export(cfg: Config, run: Run, model: SeLaVi, splits: Splits, val: ClipSet) -> dict[str, float]:
    """On the test split, if there is one. With a probe, and retrieval from a gallery of augmented training clips."""
    judged = replace(val, samples=splits.test or splits.val)
    rows = assign(cfg, run, model.eval(), judged)
    metrics = score(cfg, run, rows, judged)
    if cfg.supervised:
        classes.show_mistakes(run, judged, rows)
        return metrics
    if splits.has_classes:
        known = assign(cfg, run, model, replace(val, samples=splits.probe_set(cfg.probe_samples)))
        metrics |= classes.score_probe(run, splits, known, judged, rows)
    if splits.labelled and cfg.retrieval_clips:
        queries = videos.plain(judged)
        gallery = replace(queries, samples=splits.probe_set(cfg.probe_samples), augment=cfg.augment)
        metrics |= clustering.retrieval(run, model.eval(), gallery, queries, cfg.retrieval_clips)
    return metrics


# Export


def load_model(folder: str | os.PathLike[str]) -> SeLaVi:
    """An export, ready to evaluate. Its `cfg` says what it is fed."""
    cfg, names, stored = export.read(Path(folder), Config)
    model = SeLaVi(replace(cfg, audio_mask=0.0), names)  # masks are for training
    load_weights(model, stored)
    return model.eval()


def open_export(run: Run) -> SeLaVi:
    return load_model(run.export_dir).to(run.accelerator.device)


def export_model(cfg: Config, run: Run, model: nn.Module, splits: Splits, val: ClipSet) -> dict[str, float]:
    """Write the model, read it back, check it against the live one, score it, and label the videos."""

    def all_logits(model: nn.Module, batch: Batch) -> Tensor:
        out = model(batch)
        return torch.cat([out["video_logits"], out["audio_logits"]], dim=2)

    def write(folder: Path) -> None:
        export.write(folder, cfg, trained, cfg.pretrained, PIXELS, val.classes if cfg.supervised else ())

    trained = weights(model)
    exported = outputs.export(run, model, videos.plain(val), write=write, read=open_export, compute=all_logits)
    metrics = score_export(cfg, run, exported, splits, val)
    if not cfg.supervised:
        everything = replace(val, samples=splits.everything)
        export.write_clusters(run, everything, assign(cfg, run, exported, everything), cfg.clusters)
    export.write_card(run, exported, metrics, cfg.pretrained)
    return metrics


def predict(cfg: Config, run: Run) -> None:
    samples = read_source(str(cfg.predict), VIDEO_EXTENSIONS, cfg=cfg)
    model = open_export(run)
    clips = ClipSet(samples, model.cfg.clip, classes=model.classes)
    export.write_predictions(run, clips, assign(cfg, run, model, clips), model.classes)


def evaluate_export(cfg: Config, run: Run) -> dict[str, float]:
    """For --eval_only. A classifier needs no training data."""
    model = open_export(run)
    if cfg.supervised and cfg.val_data:
        judged = labelled(load_validation(cfg, VIDEO_EXTENSIONS, list, model.classes), "validation")
        splits = Splits(judged[:0], judged, model.classes)
    else:
        splits = load_data(cfg, run)
        if cfg.val_data and splits.test:  # which may be that of --data
            splits = replace(splits, test=load_validation(cfg, VIDEO_EXTENSIONS, list))
    val = replace(validation_set(cfg, splits), classes=model.classes or splits.classes)
    return score_export(cfg, run, model, splits, val)


# Training


def make_optimizer(cfg: Config, model: nn.Module) -> torch.optim.Optimizer:
    trained = [p for p in model.parameters() if p.requires_grad]
    if cfg.optimizer == "adamw":
        return torch.optim.AdamW(trained, weight_decay=cfg.weight_decay, fused=True)
    return torch.optim.SGD(trained, momentum=0.9, weight_decay=cfg.weight_decay, fused=True)


def learning_rate(cfg: Config, epoch: int) -> float:
    """The paper's rises from --lr to its scaled value. With nothing to scale, it starts at a tenth. It never decays."""
    peak = cfg.lr * cfg.batch_size / (cfg.lr_batch_size or cfg.batch_size)
    start = cfg.lr if peak > cfg.lr else peak / 10
    return peak if epoch >= cfg.warmup_epochs else start + (peak - start) * epoch / cfg.warmup_epochs


def train(cfg: Config, run: Run, splits: Splits) -> None:
    accelerator = run.accelerator
    choose_settings(cfg, splits, accelerator.device)
    if not cfg.supervised:
        clustering.check_enough(len(splits.train), cfg.clusters)
    run.reseed()
    labels = clustering.Labels(len(splits.train), cluster_sizes(cfg, len(splits.train))).to(accelerator.device)
    network, has_heads = build_model(cfg, run, splits.classes if cfg.supervised else ())
    val = validation_set(cfg, splits)
    if encoders.are_fixed(network.video, network.audio):
        val = videos.EncodedClips.of(val)
    train_set = replace(val, samples=splits.train, augment=cfg.augment, classes=network.classes)
    model, optimizer = accelerator.prepare(network, make_optimizer(cfg, network))
    forward = torch.compile(model) if cfg.compile else model  # evaluation stays uncompiled
    metric = "top1" if cfg.supervised else "nmi" if splits.labelled else "agreement"
    state = {"model": model, "optimizer": optimizer, "labels": None if cfg.supervised else labels}
    relabellings = 0 if cfg.supervised else (cfg.rounds - 1) * min(cfg.head_groups, cfg.heads)
    run.show_only(*ON_SCREEN)
    run.start(Shuffled(train_set), splits, metric=metric, trusted=splits.labelled, state=state, passes=relabellings)
    if run.finished:
        return

    due = set(relabelling_steps(run.total_steps, 1 if cfg.dry_run else cfg.rounds, cfg.round_power))
    if isinstance(val, videos.EncodedClips):
        fewest = videos.FEWEST_CLIPS if cfg.supervised else 1
        replace(val, samples=splits.everything).encode(run, partial(features, model), cfg.scan_seconds, fewest)
    judged, baselines = replace(val, samples=splits.test or splits.val), {}
    if cfg.supervised:
        due.clear()
        if not has_heads and (cfg.init_from or cfg.pretrained):
            known = replace(val, samples=splits.probe_set(cfg.probe_samples))
            rows = videos.whole_videos(run, known, partial(features, model.eval()), cfg.scan_seconds)
            classes.start_from_probes(model.train(), rows)
    elif not labels.rounds:
        warm_batch_norm(cfg, run, model, train_set)
        if cfg.pretrained and not cfg.dry_run:
            baselines["k-means"] = kmeans_baseline(cfg, run, model, labels, train_set, judged)
    if run.needs_evaluation:
        say(f"evaluating at step {run.step}")
        if splits.test and run.step == 0:
            run.report_test(evaluate(cfg, run, model, judged), baselines)
        run.report(evaluate(cfg, run, model, val), None if splits.test else baselines)
    if run.step in due and labels.last_step != run.step:
        relabel(cfg, run, model, labels, train_set)
    stability = labels.report()

    passes = accelerator.num_processes * accelerator.gradient_accumulation_steps  # Accelerate averages over these
    for micro_batches in run.steps():
        lr = learning_rate(cfg, run.step // run.steps_per_epoch)
        if cfg.supervised:  # its labels stay, so it can settle
            lr = cosine(run.step, run.total_steps, lr, 0.0)
        set_lr(optimizer, lr)
        total = torch.zeros((), device=accelerator.device)
        for batch in micro_batches:
            with accelerator.accumulate(model):
                with accelerator.autocast():
                    out = forward(batch)
                audible = None if cfg.needs_sound else batch["audible"]  # silence is then no clue to a label
                targets = batch["label"][:, None] if cfg.supervised else labels.of_videos[batch["index"]]
                loss = self_labelling_loss(out, targets, audible) / cfg.batch_size
                accelerator.backward(loss * passes)
            total += loss.detach()

        total = sum_over_ranks(total)
        accelerator.unscale_gradients()
        run.guard(optimizer, total, nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]))
        optimizer.step()
        optimizer.zero_grad()

        run.advance(loss=total, lr=lr, **stability)
        if run.needs_evaluation:
            report(cfg, run, model, train_set, val)
        run.checkpoint()
        if run.step in due:
            relabel(cfg, run, model, labels, train_set)
            stability = labels.report()

    run.load_best()  # the labels too
    run.finish(export_model(cfg, run, model, splits, val) | labels.report())


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    cfg = export.with_stored_statistics(parse(Config, argv, demo=DEMO, description=__doc__))
    if cfg.action == "list":
        return list_data(cfg, VIDEO_EXTENSIONS, needs_labels=cfg.supervised, for_probe=not cfg.supervised)
    with Run(cfg, make_accelerator(cfg, accumulate=True), writes=["clusters.csv"]) as run:
        match cfg.action:
            case "train":
                train(cfg, run, load_data(cfg, run))
            case "score":
                run.print_scores(evaluate_export(cfg, run))
            case "predict":
                predict(cfg, run)
    return run.results


if __name__ == "__main__":
    with exit_on_error():
        main()
