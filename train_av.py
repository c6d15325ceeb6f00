"""Labels for unlabelled videos: clusters on which the picture and the sound agree.

SeLaVi (Asano, Patrick, Rupprecht and Vedaldi, "Labelling unlabelled videos from scratch with multi-modal
self-supervision", 2020). Two encoders learn to predict one label for each video, and optimal transport
recomputes the labels from time to time.

    accelerate launch train_av.py                           # a one-minute demo on generated videos
    accelerate launch train_av.py --config configs/av/everyday.yaml --data videos --output_dir runs/videos

The same command again resumes the run. See docs/av.md and docs/runs.md.
"""

import math
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.checkpoint import read_weights
from common.config import RunConfig, parse, setting
from common.errors import RunError, UsageError, exit_on_error
from common.files import write_csv
from common.hardware import make_accelerator
from common.logs import say
from common.orders import Batch, derive_seed
from common.ranks import on_each, on_main, sum_over_ranks, sync_buffers
from common.run import Run, Shuffled, outputs
from common.run.parameters import block_names, freeze, millions
from common.run.speed import use_channels_last
from common.schedules import set_lr
from common.state import fits, load_weights, subset, weights
from readers.augment import Grey, Jitter
from readers.clips import ClipAugment, ClipCache, ClipFormat, ClipSet
from readers.sources import read_source
from readers.splits import Splits, index_splits, list_data
from readers.video import VIDEO_EXTENSIONS
from recipes.av import clustering, encoders
from recipes.av.clustering import contact_sheets, retrieval, start_with_kmeans, typicality
from recipes.av.encoders import MAX_RATE, audio_encoder, hide, log_mel, video_encoder, with_stored_statistics
from recipes.av.videos import EncodedClips, demo_videos, plain, whole_videos

# Settings


@dataclass
class Config(RunConfig):
    output_dir: str = setting("runs/av", "The run's folder. The same command again resumes it", harmless=True)
    batch_size: int = setting(16, "Clips per update, over all processes", low=2)
    lr: float = setting(0.01, "Learning rate after the warm-up", low=0)
    clusters: int = setting(10, "How many labels to hand out", low=2)
    heads: int = setting(10, "Independent clusterings that share the encoders; the first gives the labels", low=1)
    head_groups: int = setting(2, "Passes over the data in a relabelling round, each for some of the heads", low=1)
    rounds: int = setting(100, "Points in the relabelling schedule", low=1)
    round_power: float = setting(1.5, "Above 1, early rounds come closer together", low=0.1)
    marginals: Literal["uniform", "gaussian", "kmeans"] = setting(
        "gaussian", "Cluster sizes: equal, drawn, or k-means'"
    )
    sigma: float = setting(0.1, "Spread of Gaussian cluster sizes, as a share of the mean", low=0)
    sharpness: float = setting(20.0, "Sinkhorn-Knopp's lambda", low=0.01)
    align: bool = setting(True, "Before the first round, match the sound's clusters to the picture's")
    bn_warmup: int = setting(20, "Batches that set batch norm's statistics before the first round", low=0)
    video_model: str = setting("r2plus1d_18", "r2plus1d_18, small, or a pretrained image model", model=True)
    audio_model: str = setting("resnet9", "resnet9, resnet18, small, or a pretrained sound or image model", model=True)
    width: int = setting(128, "Features of a small encoder", low=8)
    head: Literal["mlp", "linear"] = setting("mlp", "From features to clusters")
    dropout: float = setting(0.3, "In an MLP head", low=0, high=0.99)
    frames: int = setting(30, "Frames in a clip", low=1)
    fps: float = setting(30.0, "Their rate, whatever the file's", low=0.01)
    image_size: int = setting(112, "Side of the crop", low=16)
    motion_only: bool = setting(False, "Subtract a clip's mean frame, so that scenery cannot form clusters")
    audio_seconds: float = setting(1.0, "Length of a clip's sound", low=0.1, high=60)
    sample_rate: int = setting(24_000, "Sound is resampled to this", low=4000, high=MAX_RATE)
    mel_bands: int = setting(257, "Rows of the spectrogram", low=8, high=512)
    min_zoom: float = setting(128 / 112, "Smallest short side of a training clip, as a multiple of the crop", low=1)
    max_zoom: float = setting(160 / 112, "The largest", low=1, high=8)
    flip: bool = setting(True, "Mirror half of the clips")
    colour_jitter: bool = setting(False, "Change brightness, contrast and saturation in 80% of the clips")
    grey: float = setting(0.0, "Chance that a clip turns grey", low=0, high=1)
    volume_jitter: float = setting(0.1, "The volume changes by up to this share", low=0, high=0.99)
    audio_shift: float = setting(0.0, "The sound starts up to this many seconds early or late", low=0, high=60)
    audio_mask: float = setting(0.0, "Hide up to this share of the bands, and of the time", low=0, high=1)
    optimizer: Literal["sgd", "adamw"] = setting("sgd", "SGD has momentum 0.9")
    weight_decay: float = setting(1e-5, "On every parameter", low=0, adjustable=True)
    lr_batch_size: int | None = setting(
        None, "If set, --lr is meant for this batch size and is scaled", low=1, adjustable=True
    )
    warmup_epochs: int = setting(10, "Epochs over which the learning rate rises", low=0, adjustable=True)
    retrieval_clips: int = setting(10, "Clips of each video in the retrieval score; 0: none", low=0, harmless=True)
    probe_samples: int = setting(10_000, "Most training videos in the retrieval gallery", low=1, harmless=True)
    scan_seconds: float = setting(0.0, "A video's cluster comes from a clip this often; 0: from its middle", low=0)
    needs_sound: bool = setting(True, "Skip videos that have no audio track; false: the picture labels them")
    segments: bool = setting(False, "--predict also writes segments.csv, with a row for each scene", harmless=True)
    audio_mean: float = setting(1.93, "Subtracted from the log-mels; --init_from brings its own")
    audio_std: float = setting(17.89, "Divides them; likewise", low=1e-6)

    def check(self) -> None:
        super().check()
        encoders.settle_names(self)
        if self.segments and not self.predict:
            raise UsageError("--segments only says what --predict writes. Add --predict SOURCE.")
        if self.marginals == "kmeans" and not encoders.pretrained_names(self):
            raise UsageError("--marginals kmeans needs a pretrained --video_model or --audio_model. Choose another.")
        if self.min_zoom > self.max_zoom:
            raise UsageError(f"--min_zoom {self.min_zoom:g} exceeds --max_zoom {self.max_zoom:g}. Swap them.")

    @property
    def clip(self) -> ClipFormat:
        return ClipFormat(self.frames, self.fps, self.image_size, self.audio_seconds, self.sample_rate)

    @property
    def augment(self) -> ClipAugment:
        colours = Jitter(0.4, 0.4, 0.4, 0, p=0.8 if self.colour_jitter else 0.0), Grey(self.grey)
        steps = tuple(step for step in colours if step.p)
        zoom = self.min_zoom, self.max_zoom
        return ClipAugment(zoom, self.flip, steps, self.volume_jitter, self.audio_shift, self.audio_mask)


# What config.json says of the networks and of their input. Loading uses all settings, so add nothing here.
MODEL_SETTINGS = ("video_model", "audio_model", "width", "head", "heads", "clusters")
INPUT_SETTINGS = ("frames", "fps", "image_size", "motion_only", "audio_seconds", "sample_rate", "mel_bands")
SOUND_STATISTICS = ("audio_mean", "audio_std")
NORMALISATION = {"video_mean": 0.45, "video_std": 0.225, "audio_mean": 1.93, "audio_std": 17.89}

DEMO = Path(__file__).parent / "configs/av/demo.yaml"


# Model


def make_heads(cfg: Config, encoder: str, width: int | None = None) -> nn.ModuleList:
    width = width or (cfg.width if encoder == "small" else 512)
    heads = nn.ModuleList()
    for _ in range(cfg.heads):
        # Made for a linear head too, so that both kinds draw their other weights alike.
        hidden = [nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()]
        layers = [nn.Dropout(cfg.dropout), *hidden, nn.Dropout(cfg.dropout)] if cfg.head == "mlp" else []
        heads.append(nn.Sequential(*layers, nn.Linear(width, cfg.clusters)))
    return heads


class SeLaVi(nn.Module):
    def __init__(self, cfg: Config) -> None:
        super().__init__()
        self.cfg, self.video, self.audio = cfg, video_encoder(cfg), audio_encoder(cfg)
        self.pretrained = encoders.pretrained_names(cfg)
        self.video_heads = make_heads(cfg, cfg.video_model, getattr(self.video, "width", None))
        self.audio_heads = make_heads(cfg, cfg.audio_model, getattr(self.audio, "width", None))
        self._no_split_modules = block_names(self)

    def forward(self, batch: Batch, logits: bool = True) -> dict[str, Tensor]:
        """From a `ClipSet` batch. Logits are [clips, clusters, heads], the layout that cross-entropy takes."""
        if "video_features" in batch:  # of frozen encoders
            picture, sound = batch["video_features"][..., None, None, None], batch["audio_features"][..., None]
        else:
            picture, sound = self.see(batch["video"]), self.hear(batch)
        out = {"map": picture, "video": picture.flatten(2).mean(dim=2), "audio": sound.flatten(2).mean(dim=2)}
        if logits:
            out["video_logits"] = torch.stack([head(out["video"]) for head in self.video_heads], dim=2)
            out["audio_logits"] = torch.stack([head(out["audio"]) for head in self.audio_heads], dim=2)
        return out

    def see(self, video: Tensor) -> Tensor:
        if "video_model" in self.pretrained:
            return self.video(video)
        # On a CPU, PyTorch 2.14 gets the bf16 gradients of some 3D convolutions wrong. A GPU's autocast stays on.
        with torch.autocast("cpu", enabled=False):
            return self.video(self.pixels(video))

    def hear(self, batch: Batch) -> Tensor:
        if "audio_model" in self.pretrained:
            return encoders.pretrained_sound(self.cfg, self.audio, batch)
        return self.audio(self.spectrogram(batch["wave"], batch["hidden"]))

    def pixels(self, video: Tensor) -> Tensor:
        x = (video / 255 - NORMALISATION["video_mean"]) / NORMALISATION["video_std"]
        if self.cfg.motion_only:
            x = x - x.mean(dim=2, keepdim=True)
        return x.contiguous(memory_format=torch.channels_last_3d)

    @torch.compiler.disable
    def spectrogram(self, wave: Tensor, hidden: Tensor) -> Tensor:
        with torch.autocast(wave.device.type, enabled=False):  # powers at int16 scale overflow float16
            x = log_mel(wave, self.cfg.sample_rate, self.cfg.mel_bands)
        if self.cfg.audio_mask:
            x = hide(x, hidden)
        return (x[:, None] - self.cfg.audio_mean) / self.cfg.audio_std


def build_model(cfg: Config, run: Run) -> SeLaVi:
    model, accelerator = SeLaVi(cfg), run.accelerator
    if cfg.init_from and not run.resumed:
        path = Path(cfg.init_from)
        stored = read_weights(path) or outputs.read_export(outputs.export_folder(path))[1]
        for name, part in model.named_children():
            if name.endswith("heads") and not fits(part, subset(stored, name)):
                say(f"note: the {name} of {path} have another shape; they start afresh")
            else:
                load_weights(part, subset(stored, name))
    freeze(model, cfg.freeze)
    encoders.note_idle_settings(model)
    if cfg.batch_size // (accelerator.num_processes * cfg.grad_accum) < 2:
        raise UsageError("batch norm needs 2 clips in each pass. Raise --batch_size.")
    if accelerator.num_processes > 1 and accelerator.device.type == "cuda":
        nn.SyncBatchNorm.convert_sync_batchnorm(model)
    say(f"encoders: {millions(model.video)} parameters for the picture, {millions(model.audio)} for the sound")
    use_channels_last(model, accelerator)
    return model


# Labels


def sinkhorn(log_p: Tensor, mass: Tensor, sharpness: float, limit: int = 2000) -> tuple[Tensor, bool]:
    """Labels for [videos, clusters] log-probabilities such that each cluster gets about its `mass`; and convergence.

    The paper scales the rows and columns of p^(sharpness/2) in float64. Here the bulk of the scales is folded into
    the log-scores, so that a float32 kernel is enough and nothing underflows; and the corrections overshoot.
    """
    scores = log_p.new_empty(log_p.T.shape, dtype=torch.float64).copy_(log_p.T).mul_(sharpness / 2)
    kernel = torch.empty_like(scores, dtype=torch.float32)  # [clusters, videos]
    mass, videos = mass.float(), len(log_p)

    def rebuild() -> tuple[Tensor, Tensor]:
        kernel.copy_(scores.sub_(scores.amax(dim=0))).clamp_(min=-40).exp_()
        kernel.div_(kernel.sum(dim=0))
        return torch.ones_like(mass), kernel.new_full((videos,), 1 / videos)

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
        correction = 1 / (videos * beta * (alpha @ kernel))
        if iteration % 10 == 0 and (1 / correction - 1).abs().sum() <= 0.1:
            converged = True
            break
        beta = beta * (correction if plain else overshot(correction))
    return scores.add_(alpha.log().double()[:, None]).argmax(dim=0), converged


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


class Labels(nn.Module):
    """What relabelling leaves behind. It is the same on every rank, and checkpointed."""

    of_videos: Tensor
    sizes: Tensor
    rounds: Tensor
    last_step: Tensor
    stability: Tensor

    def __init__(self, cfg: Config, videos: int) -> None:
        super().__init__()
        sigma = cfg.sigma if cfg.marginals == "gaussian" else 0.0
        spread = sigma * torch.randn(cfg.heads, cfg.clusters)
        self.register_buffer("of_videos", torch.full((videos, cfg.heads), -1))  # -1: it could not be read
        self.register_buffer("sizes", ((1 + spread) * videos / cfg.clusters).clamp(min=1))
        self.register_buffer("rounds", torch.tensor(0))
        self.register_buffer("last_step", torch.tensor(-1))
        self.register_buffer("stability", torch.tensor(0.0))

    def report(self) -> dict[str, float]:
        return {"stability": self.stability.item()} if self.rounds > 1 else {}

    def carry_over(self, stored: dict[str, Tensor], earlier: Tensor) -> dict[str, Tensor]:
        """For --accept_changes. `earlier` is each video's old row, or -1 for a new one, which waits for a round."""
        return stored | {"of_videos": torch.where(earlier[:, None] >= 0, stored["of_videos"][earlier], -1)}


def check_enough(cfg: Config, videos: int) -> None:
    if videos < cfg.clusters:
        raise UsageError(f"--clusters {cfg.clusters} is more than the {videos} usable training videos. Lower it.")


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
def relabel(cfg: Config, run: Run, model: nn.Module, labels: Labels, train_set: ClipSet) -> None:
    """A stop request can end this during any pass, so nothing changes until the last one is over."""
    accelerator, device = run.accelerator, run.accelerator.device
    sync_buffers(model.eval())
    stored = weights(model)
    heads = {}
    for name in ("video", "audio"):  # whole copies, which one rank can use alone even under FSDP
        own = subset(stored, f"{name}_heads")
        heads[name] = make_heads(cfg, name, next(x.shape[1] for x in own.values() if x.ndim == 2)).eval().to(device)
        load_weights(heads[name], own)
    aligning = cfg.align and not labels.rounds
    solved: dict[int, tuple[Tensor, Tensor, bool]] = {}

    def log_probabilities(head: nn.Module, x: Tensor) -> Tensor:
        logits = torch.cat([head(chunk.to(device)) for chunk in x.split(8192)])
        return (logits.cpu() if logits.is_mps else logits).double().log_softmax(dim=1)  # Apple's GPUs lack float64

    def solve(head: int, rows: dict[str, Tensor]) -> tuple[Tensor, Tensor, bool]:
        video = log_probabilities(heads["video"][head], rows["video"])
        audio = log_probabilities(heads["audio"][head], rows["audio"])
        if not (video + audio).isfinite().all():
            raise RunError(f"the model's outputs are not finite at step {run.step}. Use --rewind and a lower --lr.")
        heard = (rows["audible"] | cfg.needs_sound).to(audio.device)
        order = alignment(video[heard].exp(), audio[heard].exp()) if aligning else torch.arange(cfg.clusters)
        log_p = video + audio[:, order] * heard[:, None]
        chosen, converged = sinkhorn(log_p, cluster_masses(log_p, labels.sizes[head].to(log_p.device)), cfg.sharpness)
        column = torch.full((len(train_set),), -1)
        column[rows["index"]] = chosen.cpu()
        return column, order, converged

    shuffled = random.Random(derive_seed(cfg.seed, "heads", run.step)).sample(range(cfg.heads), cfg.heads)
    for group in range(min(cfg.head_groups, cfg.heads)):
        rows = collect(run, model, train_set, features, "relabel", run.step, group)
        check_enough(cfg, len(train_set if cfg.dry_run else rows["index"]))  # a dry run reads only a part
        mine = shuffled[group :: cfg.head_groups][accelerator.process_index :: accelerator.num_processes]
        for part in on_each(lambda: {head: solve(head, rows) for head in mine}):  # noqa: B023
            solved |= part

    columns, orders, converged = zip(*(solved[head] for head in range(cfg.heads)), strict=True)
    if not all(converged):
        say(f"warning: Sinkhorn-Knopp did not converge at step {run.step}; cluster sizes may be uneven")
    if aligning:
        for head, order in enumerate(orders):
            for name in ("weight", "bias"):
                key = f"audio_heads.{head}.{5 if cfg.head == 'mlp' else 0}.{name}"
                stored[key] = stored[key][order]
        load_weights(model, stored)
    if labels.rounds:
        agreements = []
        for new, old in zip(columns, labels.of_videos.cpu().T, strict=True):
            read = (new >= 0) & (old >= 0)
            agreements.append(clustering.nmi(new[read], old[read]))
        labels.stability.fill_(fmean(agreements))
    labels.of_videos.copy_(torch.stack(columns, dim=1))
    labels.rounds += 1
    labels.last_step.fill_(run.step)
    model.train()


# Loss


def self_labelling_loss(out: dict[str, Tensor], targets: Tensor, audible: Tensor | None = None) -> Tensor:
    """Summed over the clips; the mean over the heads and both modalities. `targets` is [clips, heads]."""
    targets = torch.cat([targets, targets if audible is None else torch.where(audible[:, None], targets, -1)], dim=1)
    logits = torch.cat([out["video_logits"], out["audio_logits"]], dim=2).float()
    return F.cross_entropy(logits, targets, ignore_index=-1, reduction="none").mean(dim=1).sum()


# Evaluation


def collect(run: Run, model: Any, clips: ClipSet, read: Any, *purpose: int | str) -> dict[str, Tensor]:
    """`read(model, batch)` for each readable video, once, with its `index` and `label`, on every rank."""
    return run.collect(clips, lambda batch: read(model, batch), purpose=purpose)


def features(model: Any, batch: Batch) -> dict[str, Tensor]:
    out = model(batch, logits=False)
    return {name: out[name].float() for name in ("video", "audio")} | {"audible": batch["audible"]}


def probabilities(model: Any, batch: Batch) -> dict[str, Tensor]:
    """Of each head's clusters by the picture, by the sound, and by the product of both. Silence has no say."""
    out, audible = model(batch), batch["audible"]
    video, audio = (out[f"{name}_logits"].float().log_softmax(dim=1) for name in ("video", "audio"))
    both = (video + audio * audible[:, None, None]).softmax(dim=1)
    embedding = torch.cat([out["video"], out["audio"] * audible[:, None]], dim=1).float()
    return {"both": both, "video": video.exp(), "audio": audio.exp(), "embedding": embedding}


def assignments(model: Any, batch: Batch) -> dict[str, Tensor]:
    return clustering.decide(probabilities(model, batch))


def assign_videos(run: Run, model: Any, clips: ClipSet) -> dict[str, Tensor]:
    """By their middle clips, or by their clips' mean probabilities."""
    cfg: Any = run.cfg
    if cfg.scan_seconds or cfg.segments or not cfg.needs_sound:
        return clustering.decide(whole_videos(run, clips, partial(probabilities, model), cfg.segments))
    return collect(run, model, clips, assignments)


def evaluate(cfg: Config, run: Run, model: nn.Module, val: ClipSet) -> dict[str, float]:
    """Every score is the mean over the heads. Choosing a head by its score would use the true classes."""
    sync_buffers(model.eval())
    rows = assign_videos(run, model, val)
    model.train()
    clustering.note_evidence(run, rows)
    metrics: dict[str, float] = {}
    known = rows["label"] >= 0
    classes = rows["label"][known]
    if len(classes.unique()) > 1:
        for name, prefix in [("both", ""), ("video", "video_"), ("audio", "audio_")]:
            heads = [clustering.against_classes(clusters, classes) for clusters in rows[name][known].T]
            metrics |= {prefix + key: fmean(head[key] for head in heads) for key in heads[0]}
            if name == "both":
                metrics["nmi_head0"] = heads[0]["nmi"]
    metrics["balance"] = fmean(clustering.balance(clusters, cfg.clusters) for clusters in rows["both"].T)
    heard = rows.get("audible", slice(None))
    metrics["agreement"] = fmean(map(clustering.ami, rows["video"][heard].T, rows["audio"][heard].T))
    return metrics


# Export

LOADING_SNIPPET = """\
from common.data.sources import read_source
from common.media.clips import ClipSet
from torch.utils.data import default_collate
from train_av import VIDEO_EXTENSIONS, load_model  # `plainloop copy av .` puts it here

model = load_model(folder)
clip = ClipSet(read_source(video, VIDEO_EXTENSIONS), model.cfg.clip)[0]
out = model(default_collate([clip]))
cluster = (out["video_logits"] + out["audio_logits"])[0, :, 0].argmax()
"""


def load_model(folder: str | os.PathLike[str]) -> SeLaVi:
    """An export, ready to evaluate. Its `cfg` says what it is fed."""
    config, stored = outputs.read_export(Path(folder))
    described = config["model"] | {name: config["preprocessing"][name] for name in INPUT_SETTINGS}
    cfg = outputs.restore_settings(Config, config.get("plainloop_settings", described), Path(folder))
    model = SeLaVi(encoders.with_descriptions(replace(cfg, audio_mask=0.0), Path(folder)))  # masks are for training
    load_weights(model, stored)
    return model.eval()


def export(cfg: Config, run: Run, model: nn.Module, splits: Splits, val: ClipSet) -> dict[str, float]:
    """Write the model, read it back, check it against the live one, score it, and label the videos."""
    folder, stored, settings = run.dir / "model", weights(model), outputs.model_settings(cfg)
    config = {
        "model": {name: settings[name] for name in MODEL_SETTINGS},
        "preprocessing": NORMALISATION | {name: getattr(cfg, name) for name in INPUT_SETTINGS + SOUND_STATISTICS},
        "plainloop_settings": settings,
    }
    on_main(lambda: encoders.export_descriptions(cfg, folder))
    on_main(lambda: outputs.write_export(folder, config, stored))
    exported = load_model(folder).to(run.accelerator.device)
    outputs.check_export(run, plain(val), model, partial(all_logits, model), partial(all_logits, exported))
    metrics = evaluate(cfg, run, exported, val) | retrieval(cfg, run, exported, splits, plain(val))
    _, files, columns = label_videos(run, exported.eval(), replace(val, samples=splits.everything))
    table = zip(files, *columns.values(), strict=True)
    on_main(lambda: write_csv(run.dir / "clusters.csv", ["file", *columns], table))
    say(f"the labels of {len(files)} videos are in {run.dir / 'clusters.csv'}")
    summary = f"Picture and sound encoders that sort videos into {cfg.clusters} clusters, trained with plainloop."
    card = folder, "SeLaVi", summary, metrics, LOADING_SNIPPET, "plainloop"
    on_main(lambda: outputs.write_model_card(*card, run=run, sources=list(encoders.pretrained_names(cfg).values())))
    return metrics


def all_logits(model: nn.Module, batch: Batch) -> Tensor:
    out = model(batch)
    return torch.cat([out["video_logits"], out["audio_logits"]], dim=2)


def label_videos(run: Run, model: SeLaVi, clips: ClipSet) -> tuple[Tensor, list[str], dict[str, list[Any]]]:
    rows = assign_videos(run, model, clips)
    frames = replace(plain(clips), format=replace(clips.format, size=112), cache=None)
    labels = rows["index"], rows["both"][:, 0], typicality(rows["embedding"], rows["both"][:, 0])
    run.illustrate(lambda: contact_sheets(frames, *labels, model.cfg.clusters, rows.get("place"), run.dir))
    columns = {"cluster": rows["both"][:, 0].tolist(), "confidence": rows["confidence"].tolist()}
    return rows["embedding"], [clips.samples[i].title for i in rows["index"].tolist()], columns


def predict(cfg: Config, run: Run, source: str) -> None:
    samples, model = read_source(source, VIDEO_EXTENSIONS, cfg=cfg), load_model(run.dir / "model")
    clips = ClipSet(samples, model.cfg.clip, needs_sound=False)
    embeddings, files, columns = label_videos(run, model.to(run.accelerator.device), clips)
    on_main(lambda: outputs.write_predictions(run.predictions_dir, files, embeddings, **columns))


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


def train(cfg: Config, run: Run, splits: Splits, val: ClipSet) -> None:
    accelerator = run.accelerator
    check_enough(cfg, len(splits.train))
    run.reseed()
    labels = Labels(cfg, len(splits.train)).to(accelerator.device)
    network = build_model(cfg, run)
    val = EncodedClips.of(val) if encoders.are_fixed(network) else val
    train_set = replace(val, samples=splits.train, augment=cfg.augment, classes=())
    model, optimizer = accelerator.prepare(network, make_optimizer(cfg, network))
    forward = torch.compile(model) if cfg.compile else model  # evaluation stays uncompiled
    metric = "nmi" if splits.labelled else "agreement"
    state = {"model": model, "optimizer": optimizer, "labels": labels}
    relabelling_passes = (cfg.rounds - 1) * min(cfg.head_groups, cfg.heads)
    run.start(Shuffled(train_set), splits, metric=metric, state=state, passes=relabelling_passes)
    if run.finished:
        return
    run.advise(config=None if accelerator.device.type == "cuda" else "configs/av/everyday.yaml")
    due = set(relabelling_steps(run.total_steps, 1 if cfg.dry_run else cfg.rounds, cfg.round_power))
    if isinstance(val, EncodedClips):
        replace(val, samples=splits.everything).encode(run, partial(features, model))
    baselines = {}
    if not labels.rounds:
        warm_batch_norm(cfg, run, model, train_set)
        if network.pretrained and not cfg.dry_run:
            baselines = start_with_kmeans(run, model, labels, train_set, val, partial(features, model))
    if run.needs_evaluation:
        say(f"evaluating at step {run.step}")
        run.report(evaluate(cfg, run, model, val), baselines)
    if run.step in due and labels.last_step != run.step:
        relabel(cfg, run, model, labels, train_set)
    stability = labels.report()

    passes = accelerator.num_processes * accelerator.gradient_accumulation_steps  # Accelerate averages over these
    for micro_batches in run.steps():
        lr = learning_rate(cfg, run.step // run.steps_per_epoch)
        set_lr(optimizer, lr)
        total = torch.zeros((), device=accelerator.device)
        for batch in micro_batches:
            with accelerator.accumulate(model):
                with accelerator.autocast():
                    out = forward(batch)
                audible = None if cfg.needs_sound else batch["audible"]  # silence is then no clue to a label
                loss = self_labelling_loss(out, labels.of_videos[batch["index"]], audible) / cfg.batch_size
                accelerator.backward(loss * passes)
            total += loss.detach()

        total = sum_over_ranks(total)
        accelerator.unscale_gradients()
        run.guard(optimizer, total, nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]))
        optimizer.step()
        optimizer.zero_grad()

        run.advance(loss=total, lr=lr, **stability)
        if run.needs_evaluation:
            run.report(evaluate(cfg, run, model, val))
        run.checkpoint()
        if run.step in due:
            relabel(cfg, run, model, labels, train_set)
            stability = labels.report()

    run.load_best()
    run.finish(export(cfg, run, model, splits, val) | stability)


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    cfg = with_stored_statistics(parse(Config, argv, demo=DEMO, description=__doc__))
    if cfg.list_data:
        return list_data(cfg, VIDEO_EXTENSIONS)
    with Run(cfg, make_accelerator(cfg, accumulate=True), writes=["clusters.csv"]) as run:
        if cfg.predict:
            predict(cfg, run, cfg.predict)
            return run.results
        splits = index_splits(cfg, VIDEO_EXTENSIONS, demo=lambda: demo_videos(run))
        val = ClipSet(splits.val, cfg.clip, classes=splits.classes, needs_sound=cfg.needs_sound, cache=ClipCache())
        if cfg.eval_only:
            model = load_model(run.dir / "model").to(run.accelerator.device)
            run.print_scores(evaluate(cfg, run, model, val) | retrieval(cfg, run, model, splits, val))
        else:
            train(cfg, run, splits, val)
    return run.results


if __name__ == "__main__":
    with exit_on_error():
        main()
