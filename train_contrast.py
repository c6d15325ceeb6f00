"""Contrastive pre-training of an image encoder, without labels.

PyContrast's seven methods (InsDis, CMC, MoCo, PIRL, MoCo v2, CMC v2, InfoMin), MoCo v3, SimCLR, and
Re-IQA's quality-aware training with its rating regressor. Each makes two views of a picture agree, against negatives
from a memory or from the batch. They differ only in the six `Parts` below, each of which has a flag.

    accelerate launch train_contrast.py                     # a one-minute demo on digits
    accelerate launch train_contrast.py --data photos --output_dir runs/photos

The same command again resumes the run. See docs/contrast.md and docs/runs.md.
"""

import copy
import math
import random
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from PIL import Image
from torch import Tensor, nn

from common.config import PACKAGED, choose, parse, read_settings, setting
from common.errors import UsageError, exit_on_error
from common.hardware import make_accelerator
from common.logs import say
from common.orders import Batch, derive_seed
from common.ranks import concatenate, on_main, sum_over_ranks, sync_buffers
from common.run import Run, Shuffled, parameters, speed
from common.schedules import cosine, set_lr, warmup_cosine
from common.state import unsharded
from readers import images
from readers.augment import Augment, Blur, Grey, Jitter, RandAugment, Solarize, Step, resize
from readers.splits import Splits, index_splits, list_data
from recipes import contrast, hub, reiqa
from recipes.vision import export, int8, models, onnx
from recipes.vision.optimizer import RelativeAdamW

# Settings

Memory = Literal["bank", "queue", "momentum", "batch"]
Head = Literal["linear", "mlp", "mocov3", "simclr"]
AugmentSet = Literal["a", "b", "c", "d", "e", "mocov3", "simclr", "simclr_small", "reiqa"]
Method = Literal["insdis", "cmc", "moco", "pirl", "mocov2", "cmcv2", "infomin", "mocov3", "simclr", "reiqa"]
Schedule = Literal["cosine", "epoch_cosine", "step"]


@dataclass(frozen=True)
class Parts:
    modality: str
    jigsaw: bool
    memory: Memory
    augment: AugmentSet
    head: Head
    temperature: float


PRESETS = {
    "insdis": Parts("rgb", False, "bank", "a", "linear", 0.07),
    "cmc": Parts("ydbdr", False, "bank", "c", "linear", 0.07),
    "moco": Parts("rgb", False, "queue", "a", "linear", 0.07),
    "pirl": Parts("rgb", True, "bank", "a", "linear", 0.07),
    "mocov2": Parts("rgb", False, "queue", "b", "mlp", 0.2),
    "cmcv2": Parts("ydbdr", False, "queue", "e", "mlp", 0.2),
    "infomin": Parts("rgb", True, "queue", "d", "mlp", 0.15),
    "mocov3": Parts("rgb", False, "momentum", "mocov3", "mocov3", 1.0),
    "simclr": Parts("rgb", False, "batch", "simclr", "simclr", 0.1),
    "reiqa": Parts("rgb", False, "queue", "reiqa", "mlp", 0.2),
}


@dataclass
class Config(images.ImageConfig):
    output_dir: str = setting("runs/contrast", "The run's folder. The same command again resumes it", harmless=True)
    epochs: int = setting(100, "Passes over the data; 0: only fit the probe or the regressor", low=0, harmless=True)
    batch_size: int = setting(256, "Pictures per update, over all processes", low=1)

    method: Method = setting("mocov2", "A preset for the next six settings", group="Method")
    modality: Literal["rgb", "ydbdr"] | None = setting(None, "ydbdr contrasts brightness with colour, as in CMC")
    jigsaw: bool | None = setting(None, "Add a query made of nine shuffled patches")
    memory: Memory | None = setting(None, "Negatives: a bank, a queue, the batch's momentum keys, or the batch")
    augment: AugmentSet | None = setting(None, "Augmentation set")
    head: Head | None = setting(None, "From backbone features to the compared vectors")
    temperature: float | None = setting(None, "Divides the similarities", low=1e-3)
    negatives: int = setting(65536, "Length of the queue, or draws from the bank", low=1)
    bank_momentum: float = setting(0.5, "Weight of a bank row's old value", low=0, high=1)
    ema: float | None = setting(None, "Momentum of the key encoder (default: 0.999; mocov3: 0.99 to 1)", low=0, high=1)
    jigsaw_weight: float = setting(0.5, "The jigsaw query's share of the loss", low=0, high=1)

    backbone: str = setting("resnet18", "A timm model: name, Hub id or folder", group="Model", model=True)
    backbone_args: list[str] = setting([], "Arguments for the timm model, such as depth=6")
    pretrained: bool | None = setting(None, "Start from its weights (default: a Hub id, folder or name.tag)", was=False)
    fixed_batch_norm: bool = setting(False, "Keep the batch-norm statistics that the backbone starts with")
    bn_splits: int | None = setting(None, "Batch-norm groups per process (default: 4 for a queue on one)", low=1)
    small_stem: bool | None = setting(None, "Keep more detail in the stem (default: below 64 px, from scratch)")
    head_width: int | None = setting(None, "Hidden width of the head (default: the backbone's; mocov3: 4096)", low=1)

    image_size: int = setting(224, "Size of a view; for Re-IQA, of a patch", group="Views", low=16)
    min_crop: float | None = setting(None, "A crop's smallest share of the area (default: 0.08, 0.2)", low=0.01, high=1)
    flip: bool = setting(True, "Mirror half of the views")
    distortions: int = setting(11, "Re-IQA: distorted copies of a picture", low=1, high=len(reiqa.DISTORTIONS))
    scales: int = setting(2, "Re-IQA: 2 adds pairs at half size", low=1, high=2)
    mix_distortions: float = setting(0.0, "Re-IQA: chance of a second distortion on a copy", low=0, high=1)

    optimizer: Literal["sgd", "adamw", "lars"] = setting("sgd", "SGD and LARS have momentum 0.9", group="Optimizer")
    lr: float = setting(0.03, "Peak learning rate", low=0, adjustable=True)
    relative_steps: bool = setting(False, "With AdamW: multiply the backbone's steps by each channel's starting size")
    lr_batch_size: int | None = setting(None, "Scale --lr as if meant for this batch size", low=1, adjustable=True)
    schedule: Schedule = setting("cosine", "The last two are PyContrast's", adjustable=True)
    warmup: float = setting(0.05, "Share of the run spent warming up", low=0, high=1, adjustable=True)
    weight_decay: float = setting(1e-4, "On every parameter; LARS spares 1-D tensors", low=0, adjustable=True)

    onnx: bool = setting(False, "Also write model/model.onnx", group="Export", converts="model.onnx")
    int8: bool = setting(False, "With --onnx: also an 8-bit file, if it scores as well", converts="model.int8.onnx")
    probe_samples: int = setting(50_000, "Most training pictures for the probes and ridge", low=2, harmless=True)
    content_model: str | None = setting(None, "With ratings: a pretrained model that joins in", model=True, export=True)
    content_levels: bool = setting(False, "Read it at four depths, rather than only at its output")

    @property
    def starts_pretrained(self) -> bool:
        return models.starts_pretrained(self.backbone, self.pretrained)

    @property
    def parts(self) -> Parts:
        preset = PRESETS[self.method]
        flags = {name: getattr(self, name) for name in asdict(preset)}
        return replace(preset, **{name: value for name, value in flags.items() if value is not None})

    def check(self) -> None:
        super().check()
        onnx.check_onnx(self.onnx, self.int8)
        parts = self.parts
        if parts.augment == "reiqa" and (parts.memory == "bank" or parts.jigsaw):
            raise UsageError("Re-IQA's pairs have no bank row and no jigsaw. Use --memory queue and --jigsaw false.")
        if self.relative_steps and self.optimizer != "adamw":
            raise UsageError(f"--relative_steps does not go with --optimizer {self.optimizer}. Use --optimizer adamw.")
        if self.fixed_batch_norm and not (self.starts_pretrained or self.init_from):
            raise UsageError("--fixed_batch_norm needs statistics to keep. Add --pretrained or --init_from.")
        if parts.memory in ("batch", "momentum") and (self.grad_accum > 1 or self.batch_size < 2):
            raise UsageError(
                f"--memory {parts.memory} finds its negatives in the batch, so it needs --batch_size 2 or more, "
                "in one piece. Drop --grad_accum and add processes, or use a queue."
            )


CONFIGS = PACKAGED / "contrast"
DEMO = CONFIGS / "demo.yaml"


def choose_settings(cfg: Config, splits: Splits, accelerator: Accelerator) -> None:
    """For what the user has left open: cpu.yaml, or with ratings cpu_reiqa.yaml, as far as it fits what is given."""

    def left_open(*names: str) -> bool:
        return cfg.unset.issuperset(names)

    pictures, on_cpu = len(splits.train), accelerator.device.type == "cpu"
    any_method = left_open("method", *asdict(cfg.parts))
    for_quality = cfg.parts.augment == "reiqa" or (splits.rated and any_method)
    advised = read_settings(Config, CONFIGS / ("cpu_reiqa.yaml" if for_quality else "cpu.yaml"))
    values: dict[str, Any] = {"method": "reiqa"} if for_quality and any_method else {}
    if splits.rated and (left_open("content_model") or cfg.content_model == reiqa.CONTENT_MODEL):
        values |= {"content_model": reiqa.CONTENT_MODEL, "content_levels": True}

    def take(*names: str) -> None:
        values.update({name: advised[name] for name in names if name in advised})

    # One accelerator can afford the defaults above, which are MoCo v2's, but not with Re-IQA's many pairs.
    any_backbone = left_open("backbone", "backbone_args", "init_from") and not cfg.pretrained
    small = any_backbone and (on_cpu or for_quality)
    if on_cpu or for_quality:
        take("batch_size")
        if any_method and left_open("negatives", "ema", "bn_splits") and cfg.grad_accum == 1 and cfg.batch_size > 1:
            take("method", "memory", "augment", "head", "temperature", "min_crop", "distortions", "mix_distortions")
            take("head_width")
    if small:
        take("backbone", "backbone_args", "log_every")
        if left_open("image_size"):
            take("image_size", "small_stem")
        if left_open("optimizer"):
            take("optimizer", "lr", "weight_decay")
    elif cfg.init_from and left_open("backbone", "backbone_args"):
        stored = contrast.backbone_of(cfg.init_from)
        values |= {name: value for name, value in stored.items() if name != "small_stem" or left_open("image_size")}
    if cfg.starts_pretrained:
        values["fixed_batch_norm"] = True
    any_steps = left_open("lr", "relative_steps") and (left_open("optimizer") or cfg.optimizer == "adamw")
    if cfg.relative_steps or (any_steps and (cfg.starts_pretrained or cfg.init_from)):
        values |= {"optimizer": "adamw", "relative_steps": True, "lr": 3e-3}

    least = max(2, accelerator.num_processes * cfg.grad_accum)
    values["batch_size"] = max(least, min(pictures, values.get("batch_size", cfg.batch_size)))
    per_epoch = max(1, pictures // (values["batch_size"] if left_open("batch_size") else cfg.batch_size))
    steps = cfg.max_steps or cfg.epochs * per_epoch
    if left_open("max_steps"):
        if not on_cpu:
            steps = max(steps, advised["max_steps"])
        elif small and left_open("image_size"):
            steps = max(per_epoch, advised["max_steps"])
        else:  # a step may take any time
            steps = max(per_epoch, min(steps, advised["max_steps"]))
        values["max_steps"] = steps
    memory = values.get("memory") or replace(cfg, method=values.get("method", cfg.method)).parts.memory
    if memory in ("queue", "momentum") and 0 < steps < 5000:
        values["ema"] = 0.95  # or the momentum encoder would hardly move
    rated = "rated " if splits.rated else ""
    choose(cfg, values, f"{pictures} {rated}pictures on {'a CPU' if on_cpu else 'an accelerator'}")


# Data

MOCO_V3 = (Jitter(0.4, 0.4, 0.2, 0.1, p=0.8), Grey(0.2))
COLOURS: dict[str, list[tuple[Step, ...]]] = {  # for both views, or one entry for each
    "a": [(Jitter(0.4, 0.4, 0.4, 0.4), Grey(0.2))],
    "b": [(Jitter(0.4, 0.4, 0.4, 0.1, p=0.8), Grey(0.2), Blur(0.5))],
    "c": [(Jitter(0.4, 0.4, 0.4, 0.1),)],
    "d": [(Jitter(0.8, 0.8, 0.8, 0.2, p=0.8), Blur(0.5), RandAugment(), Grey(0.2))],
    "e": [(Jitter(0.4, 0.4, 0.4, 0.1, p=0.8), Blur(0.5), RandAugment(RandAugment.KEEPING_COLOURS))],
    "mocov3": [(*MOCO_V3, Blur(1.0)), (*MOCO_V3, Blur(0.1), Solarize(0.2))],
    "simclr": [(Jitter(0.8, 0.8, 0.8, 0.2, p=0.8), Grey(0.2), Blur(0.5))],
    "simclr_small": [(Jitter(0.4, 0.4, 0.4, 0.1, p=0.8), Grey(0.2))],
}


class Views:
    """One view of a picture for a bank, otherwise two; and perhaps a jigsaw."""

    pairs = 1  # of a query and a key, for each picture

    def __init__(self, cfg: Config) -> None:
        self.size = cfg.image_size
        parts = cfg.parts
        area = cfg.min_crop or (0.08 if parts.memory in ("bank", "batch") else 0.2)
        first, second = COLOURS[parts.augment][0], COLOURS[parts.augment][-1]
        colours = [first] if parts.memory == "bank" else [first, second]
        self.augments = [Augment(area, steps, cfg.flip) for steps in colours]
        self.jigsaw = Augment(0.6, flip=cfg.flip) if parts.jigsaw else None
        self.min_side: int | None = self.augments[0].min_side(self.size * 255 // 224)

    def __call__(self, image: Image.Image) -> dict[str, Any]:
        sample: dict[str, Any] = {"views": [augment.crop(image, self.size) for augment in self.augments]}
        if self.jigsaw:
            cell, patch = round(self.size * 85 / 224), round(self.size * 64 / 224)
            board = self.jigsaw.crop(image, 3 * cell)
            corners = [[cell * i + random.randint(0, cell - patch) for i in divmod(n, 3)] for n in range(9)]
            random.shuffle(corners)
            sample["jigsaw"] = torch.stack([board[:, y : y + patch, x : x + patch] for y, x in corners])
        return sample | {"host": [augment.draw() for augment in self.augments]}

    def finish(self, batch: Batch) -> list[Tensor]:
        return [a.colour(x, u) for a, x, u in zip(self.augments, batch["views"], batch["host"], strict=True)]


def make_views(cfg: Config) -> Views | reiqa.QualityPairs:
    if cfg.parts.augment == "reiqa":  # two patches with the same distortion, which colour changes would hide
        return reiqa.QualityPairs(cfg.image_size, cfg.distortions, cfg.scales, cfg.mix_distortions)
    return Views(cfg)


def load_data(cfg: Config) -> Splits:
    splits = index_splits(cfg, images.IMAGE_EXTENSIONS, demo=images.digits, rating_column="mos", for_probe=True)
    if cfg.content_model and not splits.rated:
        raise UsageError("--content_model helps to predict ratings, but the data has no `mos` column. Drop it.")
    return splits


# Model


def normalised_mlp(widths: Sequence[int], last_norm: nn.Module) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths[:-1]):
        layers += [nn.Linear(before, after, bias=False), nn.BatchNorm1d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-2], widths[-1], bias=False), last_norm)


def make_head(kind: Head, width: int, hidden: int, out: int, vit: bool) -> nn.Module:
    if kind == "linear":
        return nn.Linear(width, out)
    if kind == "mlp":
        return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, out))
    layers = 3 if kind == "simclr" or vit else 2
    return normalised_mlp([width, *[hidden] * (layers - 1), out], nn.BatchNorm1d(out, affine=kind == "simclr"))


class Encoder(nn.Module):
    """The backbone, and for each modality its heads. Vectors are unit length: [modalities, images, width]."""

    def __init__(self, cfg: Config) -> None:
        super().__init__()
        parts, size, args = cfg.parts, cfg.image_size, cfg.backbone_args
        if cfg.small_stem or (cfg.small_stem is None and size < 64 and not cfg.starts_pretrained):
            size, args = models.small_image_stem(cfg.backbone, size, args, enlarge=parts.augment != "reiqa")
        self.backbone, self.normalize, self.blueprint = models.create_backbone(
            cfg.backbone, size, pretrained=cfg.starts_pretrained, args=args
        )
        self.enlarge = size / cfg.image_size
        self.splits = 1  # batch-norm groups
        self.joint = parts.memory == "batch"  # SimCLR sends both views through in one pass
        with torch.no_grad():
            width = self.backbone.eval()(torch.zeros(1, 3, size, size)).shape[1]
        self.backbone.train()
        self.halves = contrast.Halves(self.backbone, size) if parts.modality == "ydbdr" else None
        if self.halves:
            self.normalize = self.halves.normalize()
            width //= 2
        elif parts.augment == "reiqa" and not cfg.starts_pretrained:
            self.normalize = models.Normalize([0, 0, 0], [1, 1, 1], self.normalize.channels_last)

        vit = self.blueprint.tile is not None
        modalities = range(2 if self.halves else 1)
        hidden = cfg.head_width or (4096 if parts.head == "mocov3" else width)
        self.width = 256 if parts.head == "mocov3" else 128
        self.heads = nn.ModuleList(make_head(parts.head, width, hidden, self.width, vit) for _ in modalities)
        self.predictors, self.jigsaw_heads, self.jigsaw_joins = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for _ in modalities:
            if parts.memory == "momentum":
                last_norm = nn.BatchNorm1d(self.width, affine=False) if vit else nn.Identity()
                self.predictors.append(normalised_mlp([self.width, hidden, self.width], last_norm))
            if parts.jigsaw:
                self.jigsaw_heads.append(make_head(parts.head, width, hidden, self.width, vit))
                self.jigsaw_joins.append(nn.Linear(9 * self.width, self.width))
        self._no_split_modules = parameters.block_names(self)

    def features(self, pixels: Tensor) -> Tensor:
        x = self.normalize(pixels)
        return self.backbone(self.halves(x) if self.halves else x)

    def project(self, pixels: Tensor, heads: nn.ModuleList) -> list[Tensor]:
        pixels = resize(pixels, self.blueprint.tile or round(pixels.shape[-1] * self.enlarge))
        # Split batch norm: each group has statistics of its own, as if it were on a device of its own.
        groups = max(1, min(self.splits, len(pixels) // 2))
        features = torch.cat([self.features(x) for x in pixels.tensor_split(groups)])
        return [head(x) for head, x in zip(heads, features.chunk(len(heads), dim=1), strict=True)]

    def forward(self, views: Sequence[Tensor], jigsaw: Tensor | None = None, output: str = "queries") -> list[Tensor]:
        """Vectors for each view, then for the jigsaw. With `output="features"`, the backbone's alone."""
        if output == "features":
            return [self.features(pixels) for pixels in views]
        if self.joint:
            together = self.project(torch.cat(list(views)), self.heads)
            by_modality = [x.chunk(len(views)) for x in together]
            vectors = [list(view) for view in zip(*by_modality, strict=True)]
        else:
            vectors = [self.project(pixels, self.heads) for pixels in views]
        if self.predictors and output == "queries":
            vectors = [[predict(x) for predict, x in zip(self.predictors, view, strict=True)] for view in vectors]
        if jigsaw is not None:
            nines = [x.reshape(len(jigsaw), -1) for x in self.project(jigsaw.flatten(0, 1), self.jigsaw_heads)]
            vectors.append([join(x) for join, x in zip(self.jigsaw_joins, nines, strict=True)])
        return [F.normalize(torch.stack(view).float(), dim=-1) for view in vectors]


def build_model(cfg: Config, run: Run, pairs: int) -> Encoder:
    accelerator, parts = run.accelerator, cfg.parts
    model = Encoder(cfg)
    if cfg.init_from and not run.resumed:
        contrast.warm_start(model, cfg.init_from)
    # A trial pass shows which parameters the loss can reach.
    blank = torch.zeros(2, 9, 3, cfg.image_size, cfg.image_size, dtype=torch.uint8)
    output = torch.stack(model.eval()([blank[:, 0]], blank if parts.jigsaw else None)).sum()
    if parameters.batch_norms(model):
        several = accelerator.num_processes > 1
        model.splits = cfg.bn_splits or (4 if parts.memory == "queue" and not several else 1)
        if parts.memory in ("batch", "momentum"):
            models.synchronise_batch_norms(model, accelerator)
    parameters.set_up(
        model,
        cfg,
        accelerator,
        within="backbone",
        output=output,
        may_be_unused=[model.backbone],
        fixed_batch_norm=model.backbone if cfg.fixed_batch_norm else None,
        views=pairs,
        channels_last=model.normalize.channels_last,
    )
    say(f"{cfg.method}: " + ", ".join(f"{name} {value}" for name, value in asdict(parts).items()))
    count = parameters.millions(model.backbone)
    start = "" if cfg.starts_pretrained or cfg.init_from else ", from random weights"
    say(f"backbone {cfg.backbone}{start}: {count} parameters, {model.blueprint.image_size} px input")
    return model.train()


def make_key_encoder(model: Encoder) -> Encoder:
    """A copy in evaluation mode, except that batch norm uses the batch's statistics."""
    key_encoder = copy.deepcopy(model).requires_grad_(False).eval()
    for module in key_encoder.modules():
        module.training = hasattr(module, "running_mean")
    return key_encoder


@torch.no_grad()
def update_momentum_encoder(key_encoder: Encoder, model: Encoder, momentum: float) -> None:
    torch._foreach_lerp_(list(key_encoder.parameters()), [unsharded(p) for p in model.parameters()], 1 - momentum)


@torch.no_grad()
def shuffled_keys(key_encoder: Encoder | speed.WorkingCopy, pixels: Tensor, seed: int) -> Tensor:
    """Shuffled batch norm: a key is encoded in other company than its query, so statistics cannot pair them."""
    everyone, mine = concatenate(pixels)
    order = torch.randperm(len(everyone), generator=torch.Generator().manual_seed(seed))
    order = speed.send(order, pixels.device)
    keys, _ = concatenate(key_encoder([everyone[order[mine]]], output="keys")[0], dim=1)
    return keys[:, order.argsort()[mine]]


# Memory


class Rows(nn.Module):
    """Unit vectors, [modalities, rows, width], the same on every rank."""

    rows: Tensor

    def __init__(self, modalities: int, rows: int, width: int) -> None:
        super().__init__()
        self.register_buffer("rows", F.normalize(torch.randn(modalities, rows, width), dim=-1))

    def replace(self, slots: Tensor, vectors: Tensor) -> None:
        """Unless any is non-finite: it would poison every later loss."""
        self.rows[:, slots] = torch.where(vectors.isfinite().all(), vectors, self.rows[:, slots])


class Queue(Rows):
    """The latest keys."""

    pointer: Tensor

    def __init__(self, modalities: int, rows: int, width: int) -> None:
        super().__init__(modalities, rows, width)
        self.register_buffer("pointer", torch.tensor(0))

    def similarities(self, queries: Tensor, keys: Tensor, modality: int) -> Tensor:
        """[images, 1 + negatives]: the positive comes first."""
        return torch.cat([(queries * keys[modality]).sum(dim=1, keepdim=True), queries @ self.rows[modality].T], dim=1)

    def write(self, keys: Tensor) -> None:
        count, length = keys.shape[1], self.rows.shape[1]
        slots = (self.pointer + torch.arange(count, device=keys.device)) % length
        self.replace(slots[-length:], keys[:, -length:])  # of a batch longer than the queue, the end remains
        self.pointer.copy_((self.pointer + count) % length)

    def carry_over(self, stored: dict[str, Tensor], _earlier: Tensor) -> dict[str, Tensor]:
        """For --accept_changes. The cap on its length follows the data, so it keeps the newest keys that fit."""
        oldest_first = stored["rows"].roll(-int(stored["pointer"]), dims=1)
        rows = torch.cat([self.rows.cpu(), oldest_first], dim=1)[:, -self.rows.shape[1] :]
        return {"rows": rows, "pointer": torch.tensor(0)}


class Bank(Rows):
    """A running vector for each training picture."""

    def similarities(self, queries: Tensor, rows: Tensor, modality: int) -> Tensor:
        """`rows` is [images, 1 + negatives]. Indexing the bank first would hold images x negatives x width."""
        return (queries @ self.rows[modality].T).gather(1, rows)

    def write(self, vectors: Tensor, index: Tensor, momentum: float) -> None:
        # A picture can come twice in a batch. Its last vector counts, on every rank alike.
        index, order = index.sort(stable=True)
        last = order[torch.searchsorted(index, index, right=True) - 1]
        self.replace(index, F.normalize(torch.lerp(vectors[:, last], self.rows[:, index], momentum), dim=-1))

    def carry_over(self, stored: dict[str, Tensor], earlier: Tensor) -> dict[str, Tensor]:
        """For --accept_changes. `earlier` is each picture's old row, or -1 for a new one, which starts at random."""
        return {"rows": torch.where(earlier[:, None] >= 0, stored["rows"][:, earlier], self.rows.cpu())}


def cap_negatives(cfg: Config, samples: int, pairs: int) -> int:
    """With as many negatives as samples, a picture's own old keys would be among them."""
    if cfg.negatives < samples * pairs or cfg.parts.memory not in ("bank", "queue"):
        return cfg.negatives
    capped = max(1, samples * pairs // 2)
    say(f"note: --negatives {cfg.negatives} is too many for {samples} pictures; capped to {capped}")
    return capped


# Loss


def memory_loss(memory: Queue | Bank, queries: Tensor, positives: Tensor, temperature: float) -> Tensor:
    """InfoNCE. With two modalities, each one's query meets the other's positive and negatives."""
    losses = []
    for modality, query in enumerate(queries):
        logits = memory.similarities(query, positives, (modality + 1) % len(queries)) / temperature
        losses.append(-logits.log_softmax(dim=1)[:, 0].mean())
    return torch.stack(losses).sum()


def momentum_loss(queries: Tensor, keys: Tensor, temperature: float) -> Tensor:
    """One direction of MoCo v3: pick your own key among those of all ranks."""
    keys, mine = concatenate(keys, dim=1)
    logits = queries @ keys.flip(0).mT / temperature
    return 2 * temperature * -logits.log_softmax(dim=-1).diagonal(mine.start, 1, 2).mean(dim=1).sum()


def batch_loss(first: Tensor, second: Tensor, temperature: float) -> Tensor:
    """SimCLR's NT-Xent: each vector picks its partner among all the others, whose gradients flow back too."""
    pairs, mine = concatenate(torch.stack([first, second], dim=2), dim=1)
    vectors = pairs.flatten(1, 2)  # partners are neighbours
    own = torch.arange(2 * mine.start, 2 * mine.stop, device=vectors.device)
    logits = vectors[:, 2 * mine.start : 2 * mine.stop] @ vectors.flip(0).mT / temperature
    logits = logits.masked_fill(own[:, None] == torch.arange(vectors.shape[1], device=own.device), -math.inf)
    partners = own ^ 1  # 0 and 1, 2 and 3, ...
    return torch.stack([F.cross_entropy(x, partners) for x in logits]).sum()


def encode(
    cfg: Config, step: int, model: Any, key_encoder: Any, views: list[Tensor], batch: Batch
) -> tuple[list[Tensor], list[Tensor]]:
    """The queries, of which the last may be the jigsaw's, and the keys. Without a key encoder, those are the same."""
    kind = cfg.parts.memory
    queries = model(views[:1] if kind in ("bank", "queue") else views, batch.get("jigsaw"))
    if kind == "queue":
        return queries, [shuffled_keys(key_encoder, views[1], derive_seed(cfg.seed, "shuffle", step))]
    if kind == "momentum":
        return queries, key_encoder(views, output="keys")
    return queries, queries


def contrastive_loss(cfg: Config, queries: list[Tensor], keys: list[Tensor], memory: Any, index: Tensor) -> Tensor:
    """A micro-batch's mean loss. `index` says which training pictures it holds."""
    kind, temperature = cfg.parts.memory, cfg.parts.temperature
    positives = keys[0]
    if kind == "bank":  # rows of the bank: each picture's own, then random ones
        drawn = torch.randint(memory.rows.shape[1], (len(index), cfg.negatives), device=index.device)
        positives = torch.cat([index[:, None], drawn], dim=1)

    def loss_for(query: Tensor) -> Tensor:  # the first view's, or the jigsaw's in its place
        if kind in ("bank", "queue"):
            return memory_loss(memory, query, positives, temperature)
        if kind == "momentum":
            return momentum_loss(query, keys[1], temperature) + momentum_loss(queries[1], keys[0], temperature)
        return batch_loss(query, queries[1], temperature)

    loss = loss_for(queries[0])
    return torch.lerp(loss, loss_for(queries[-1]), cfg.jigsaw_weight) if cfg.parts.jigsaw else loss


# Evaluation


def evaluate(
    cfg: Config, run: Run, model: nn.Module, blueprint: models.Blueprint, splits: Splits, quality: reiqa.QualityModel
) -> dict[str, float]:
    """Probes and the regressor are fitted afresh on `splits.train`, and scored on `splits.val`."""
    sync_buffers(model.eval())
    metrics = contrast.score(run, contrast.embedder_of(model), blueprint, splits, quality, cfg.probe_samples)
    model.train()
    return metrics


def load_regressor(cfg: Config, run: Run) -> reiqa.QualityModel:
    return reiqa.QualityModel.load(run.export_dir, cfg.content_model, cfg.content_levels)


# Training


def make_optimizer(cfg: Config, model: Encoder) -> torch.optim.Optimizer:
    trained = [p for p in model.parameters() if p.requires_grad]
    if cfg.optimizer == "lars":
        return contrast.LARS(trained, cfg.weight_decay)
    if cfg.relative_steps:  # the heads are new, so their size means nothing
        backbone = set(model.backbone.parameters())
        groups = [{"params": [p for p in trained if (p in backbone) == old], "relative": old} for old in (True, False)]
        return RelativeAdamW(groups, weight_decay=cfg.weight_decay, fused=True)
    if cfg.optimizer == "adamw":
        return torch.optim.AdamW(trained, weight_decay=cfg.weight_decay, fused=True)
    return torch.optim.SGD(trained, momentum=0.9, weight_decay=cfg.weight_decay, fused=True)


def learning_rate(cfg: Config, step: int, total: int, per_epoch: int) -> float:
    peak = cfg.lr * cfg.batch_size / (cfg.lr_batch_size or cfg.batch_size)
    warmup = round(cfg.warmup * total)
    if cfg.schedule == "cosine":
        return warmup_cosine(step, total, warmup, peak)
    epochs = math.ceil(total / per_epoch)
    epoch = max(step, warmup - 1) // per_epoch + 1  # PyContrast counts from 1
    if cfg.schedule == "step":
        passed = [milestone for milestone in (0.6, 0.8) if epoch - 1 >= milestone * epochs]
        lr = peak * 0.1 ** len(passed)
    else:
        lr = cosine(epoch, epochs, peak, peak * 0.1**3)
    start = min(0.01, lr / 3)  # the original always starts at 0.01, which may be above an AdamW rate
    return start + (lr - start) * step / warmup if step < warmup else lr


def key_momentum(cfg: Config, step: int, total: int) -> float:
    """MoCo v3 raises it to 1 over the run. With a queue it is constant."""
    if cfg.parts.memory == "momentum":
        return cosine(step, total, 0.99 if cfg.ema is None else cfg.ema, 1.0)
    return 0.999 if cfg.ema is None else cfg.ema


def train(cfg: Config, run: Run) -> None:
    splits = load_data(cfg)
    choose_settings(cfg, splits, run.accelerator)
    export.choose_scale(cfg, splits.train)
    accelerator, kind = run.accelerator, cfg.parts.memory
    hub.check_model_names(cfg.backbone)
    quality = reiqa.QualityModel(cfg.content_model, cfg.content_levels)
    judge = quality.for_steps(run.results.get("initial", {}) if run.resumed else {})
    view = make_views(cfg)
    train_set = images.ImageSet(splits.train, view, min_side=view.min_side)
    cfg = replace(cfg, negatives=cap_negatives(cfg, len(train_set), view.pairs))

    run.reseed()  # the same on every rank, so all start with one model and one memory
    network = build_model(cfg, run, view.pairs)
    key_encoder = make_key_encoder(network).to(accelerator.device) if kind in ("queue", "momentum") else None
    memory: Bank | Queue | None = None
    if kind == "bank":
        memory = Bank(len(network.heads), len(train_set), network.width).to(accelerator.device)
    elif kind == "queue":
        memory = Queue(len(network.heads), cfg.negatives, network.width).to(accelerator.device)
    model, optimizer = accelerator.prepare(network, make_optimizer(cfg, network))
    forward = torch.compile(model) if cfg.compile else model  # evaluation stays uncompiled
    metric = judge.metric if splits.rated else "knn_top1" if splits.labelled else "effective_rank"
    state = {"model": model, "optimizer": optimizer, "key_encoder": key_encoder, "memory": memory}
    run.start(Shuffled(train_set), splits, metric=metric, trusted=splits.rated or splits.labels_choose, state=state)
    if run.finished:
        return
    if cfg.relative_steps:  # a rate that is given alone is a plain one
        run.advise(if_worse="This run's --lr goes with --relative_steps --optimizer adamw.")
    encode_keys = speed.WorkingCopy(key_encoder, accelerator, cfg.compile) if key_encoder else None
    if run.needs_evaluation:
        say(f"evaluating at step {run.step}")
        if splits.test and run.step == 0:
            run.report_test(evaluate(cfg, run, model, network.blueprint, splits.for_verdict(), judge))
        run.report(evaluate(cfg, run, model, network.blueprint, splits, judge))

    passes = accelerator.num_processes * accelerator.gradient_accumulation_steps  # Accelerate averages over these
    for micro_batches in run.steps():
        lr = learning_rate(cfg, run.step, run.total_steps, run.steps_per_epoch)
        set_lr(optimizer, lr)
        total = torch.zeros((), device=accelerator.device)
        new_keys = []
        for batch in micro_batches:
            views = view.finish(batch)
            with accelerator.accumulate(model):
                with accelerator.autocast():
                    queries, keys = encode(cfg, run.step, forward, encode_keys, views, batch)
                loss = contrastive_loss(cfg, queries, keys, memory, batch["index"])
                loss = loss * len(batch["index"]) / cfg.batch_size  # micro-batches may be uneven
                accelerator.backward(loss * passes)
            total += loss.detach()
            new_keys.append(keys[0].detach())

        total = sum_over_ranks(total)
        accelerator.unscale_gradients()
        run.guard(optimizer, total, nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]))
        optimizer.step()
        optimizer.zero_grad()

        # Once per update and after its backward passes, so that accumulation changes nothing.
        if key_encoder and encode_keys:
            update_momentum_encoder(key_encoder, network, key_momentum(cfg, run.step + 1, run.total_steps))
            encode_keys.refresh()
        if memory:
            vectors, _ = concatenate(torch.cat(new_keys, dim=1), dim=1)
            if isinstance(memory, Bank):
                index, _ = concatenate(torch.cat([batch["index"] for batch in micro_batches]))
                memory.write(vectors, index, cfg.bank_momentum)
            else:
                memory.write(vectors)

        run.advance(loss=total, lr=lr)
        if run.needs_evaluation:
            metrics = evaluate(cfg, run, model, network.blueprint, splits, judge)
            contrast.stop_if_collapsed(run, metrics, len(splits.val), queries[0])
            run.report(metrics)
        run.checkpoint()

    run.load_best()
    run.illustrate(lambda: contrast.pairs_figure(splits.train, view))
    exported = contrast.export_model(run, model, network, splits.val)
    scored = splits.for_verdict()
    metrics = contrast.score(run, exported, network.blueprint, scored, quality, cfg.probe_samples, final=True)
    on_main(lambda: quality.save(run.export_dir))  # the regressor, which that has fitted
    sources = [cfg.backbone if cfg.starts_pretrained else None, cfg.content_model]
    contrast.write_model_card(run, network.blueprint, cfg.method, metrics, sources)
    run.finish(metrics)


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    cfg = parse(Config, argv, demo=DEMO, description=__doc__)
    if cfg.action == "list":
        return list_data(cfg, images.IMAGE_EXTENSIONS, rating_column="mos", for_probe=True)
    with Run(cfg, make_accelerator(cfg, accumulate=True)) as run, images.one_scale(cfg):
        match cfg.action:
            case "train":
                train(cfg, run)
            case "score":
                run.print_scores(
                    contrast.score_export(run, load_data(cfg), load_regressor(cfg, run), cfg.probe_samples)
                )
            case "predict":
                contrast.predict(run, str(cfg.predict), load_regressor(cfg, run))
        if cfg.onnx:  # after any of those, or alone
            onnx.export_onnx(run)
        if cfg.int8:
            int8.export_int8(run, load_data(cfg))
    return run.results


if __name__ == "__main__":
    with exit_on_error():
        main()
