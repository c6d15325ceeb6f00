"""Distil several frozen teachers into one student: UNIC (Sariyildiz et al., ECCV 2024).

Student and teachers see the same view of a picture. For each teacher, a projector turns the student's features into a
prediction of that teacher's standardised class vector and patches. Each picture learns from the teacher that it matches
worst, and from the others by chance. DUNE's transformer projector and RADIO's PHI-S are options.

    accelerate launch train_distill.py                      # a two-minute demo on digits
    accelerate launch train_distill.py --data photos --output_dir runs/photos

The same command again resumes the run. See docs/distill.md and docs/runs.md.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from common.config import PACKAGED, choose, completed, parse, read_settings, setting, settings_of
from common.errors import UsageError, exit_on_error
from common.hardware import make_accelerator
from common.logs import say
from common.orders import Batch
from common.ranks import on_main, sum_over_ranks, sync_buffers
from common.run import Reuse, Reused, Run, Shuffled, parameters, speed
from common.schedules import cosine, set_lr, warmup_cosine
from readers import augment, images
from readers.splits import Splits, index_splits, list_data, load_validation, spread
from recipes import distill, hub
from recipes.vision import evaluation, export, figures, int8, models, onnx
from recipes.vision.embedding import Head
from recipes.vision.models import Features
from recipes.vision.optimizer import RelativeAdamW
from recipes.vision.teachers import Teacher

# Settings


@dataclass
class Config(images.ImageConfig):
    output_dir: str = setting("runs/distill", "The run's folder. The same command again resumes it", harmless=True)
    epochs: int = setting(100, "Passes over the training data; 0: only fit the projectors", low=0, harmless=True)

    teachers: list[str] = setting(
        ["facebook/dinov2-small", "timm/resnet18.a1_in1k"],
        "Hub ids, timm names or folders",
        group="Teachers",
        harmless=True,  # they are compared by what they output, so their folders may move
        model=True,
    )
    teacher_sizes: list[int] = setting([], "Picture size: one for all, or one each (default: --image_size)", low=8)
    patches: bool = setting(True, "Learn the teachers' patches too, and not only their class vectors")
    teacher_drop: float = setting(0.5, "Chance of dropping each teacher but an image's hardest", low=0, high=1)
    standardize: Literal["running", "batch", "phi_s"] = setting("running", "Targets as in UNIC, DUNE or RADIO")
    stats_momentum: float = setting(0.05, "Weight of a new batch in the statistics at step 0", low=0.001, high=1)
    calibration_samples: int = setting(1024, "Pictures that set the statistics before step 0", low=0)
    reuse: int = setting(1, "Draw each view about this many times, from a buffer with its teacher features", low=1)
    reuse_buffer: int = setting(1024, "Views in that buffer, over all processes", low=1)
    fill_buffer: bool = setting(False, "Fill it before the first update, so that its first views are not overused")

    student: str = setting("resnet18", "A timm ViT or CNN: name, Hub id or folder", group="Student", model=True)
    student_args: list[str] = setting([], "Arguments for the timm model, such as patch_size=8 depth=6")
    pretrained: bool | None = setting(
        None, "Start from its weights (default: if it is a Hub id, a folder or name.tag)", was=False
    )
    fixed_batch_norm: bool = setting(False, "Keep the batch-norm statistics that the student starts with")
    image_size: int = setting(224, "The student's picture size", low=8)
    start_size: int | None = setting(None, "A CNN's size in the first three quarters of the run", low=8)
    drop_path: float = setting(0.0, "Stochastic depth of the student's last block", low=0, high=0.9)
    projector: Literal["ladder", "transformer", "linear"] = setting("ladder", "From student to teacher features")
    ladder_width: int | None = setting(None, "Hidden width of a rung (default: the student's, at most 768)", low=1)
    ridge_start: bool = setting(False, "Fit linear projectors in closed form before step 0, on --calibration_samples")

    min_crop: float = setting(0.08, "Smallest share of the area in a crop", group="Augmentation", low=0.01, high=1)
    flip: bool = setting(True, "Mirror half of the training crops")
    recrop: float = setting(1.0, "Without --patches: the student crops again, to at least this share", low=0.01, high=1)
    color_augment: float = setting(1.0, "Scales the chances of jitter, grey, blur and solarising", low=0, high=1)

    lr: float = setting(5e-4, "Peak learning rate", group="Optimizer", low=0, adjustable=True)
    relative_steps: bool = setting(False, "Scale steps by their channel's size; chosen for a pretrained student")
    lr_batch_size: int | None = setting(None, "Scale --lr as if meant for this batch size", low=1, adjustable=True)
    min_lr: float = setting(1e-6, "Learning rate at the end", low=0, adjustable=True)
    warmup: float = setting(0.05, "Share of the run spent warming up", low=0, high=1, adjustable=True)
    weight_decay: float = setting(0.03, "AdamW's decay; none on biases and 1-D tensors", low=0, adjustable=True)
    clip_grad: float = setting(0.0, "Largest gradient norm of each tensor; 0: no clipping", low=0, adjustable=True)

    embedding: Literal["backbone", "projector", "auto"] = setting(
        "backbone", "Whose output the export gives; auto: the linear map of those that validates best", group="Export"
    )
    probe_samples: int = setting(50_000, "Most training pictures for the kNN and linear probes", low=1, harmless=True)
    onnx: bool = setting(False, "Also write model/model.onnx", converts="model.onnx")
    int8: bool = setting(False, "With --onnx: also an 8-bit file, if it scores as well", converts="model.int8.onnx")

    @property
    def starts_pretrained(self) -> bool:
        return models.starts_pretrained(self.student, self.pretrained)

    @property
    def needs_linear_projectors(self) -> bool:
        return self.ridge_start or self.embedding != "backbone"

    @property
    def idle(self) -> list[str]:
        """The settings that do not apply, for the report to leave out."""
        return [] if self.projector == "ladder" else ["ladder_width"]

    def check(self) -> None:
        super().check()
        onnx.check_onnx(self.onnx, self.int8)
        if not self.teachers:
            raise UsageError("--teachers is empty. Name at least one model.")
        if len(self.teacher_sizes) not in (0, 1, len(self.teachers)):
            raise UsageError(
                f"--teacher_sizes needs one size for each of the {len(self.teachers)} teachers, or one for all."
            )
        if (self.standardize == "phi_s" or self.ridge_start) and self.calibration_samples < 2:
            raise UsageError("PHI-S and --ridge_start are fitted before training. Raise --calibration_samples.")
        if self.needs_linear_projectors and self.projector != "linear" and "projector" not in self.unset:
            raise UsageError("--ridge_start and --embedding projector or auto need --projector linear. Add that.")
        if self.recrop < 1 and self.patches and "patches" not in self.unset:
            raise UsageError("--recrop would shift the student's patches against the teachers'. Add --patches false.")
        if self.fixed_batch_norm and not (self.starts_pretrained or self.init_from):
            raise UsageError("--fixed_batch_norm needs statistics to keep. Add --pretrained or --init_from.")


CONFIGS = PACKAGED / "distill"
DEMO = CONFIGS / "demo.yaml"
RELATIVE_LR = 6e-3
MULTIPLY_ADDS = 0.15e9  # of a student on a CPU, for one picture
SAVINGS = ("freeze", "start_size", "recrop", "reuse_buffer", "eval_every")  # for mobile.yaml's student, on a CPU
HEADS = ("teachers", "teacher_sizes", "patches", "standardize", "projector", "ladder_width", "embedding")


def choose_settings(cfg: Config, pictures: int, on_cpu: bool) -> None:
    """For what the user has left open: adapt.yaml and mobile.yaml, or from scratch cpu.yaml, as far as they fit."""

    def setting_of(name: str) -> Any:
        return values.get(name, getattr(cfg, name)) if name in cfg.unset else getattr(cfg, name)

    def drop(*names: str) -> None:
        for name in names:
            values.pop(name, None)

    any_student = "student" in cfg.unset and not cfg.student_args
    source = settings_of(cfg.init_from) if cfg.init_from and cfg.unset else {}
    if any_student and "student" not in source and (inherited := models.trained_model(source, "student")):
        choose(cfg, inherited, "the model of --init_from")
        vars(cfg)["unset"], any_student = cfg.unset - inherited.keys(), False
    pretrained = cfg.starts_pretrained or (any_student and cfg.pretrained is None)
    mobile = read_settings(Config, CONFIGS / "mobile.yaml")
    values = read_settings(Config, CONFIGS / "cpu.yaml")
    if pretrained:
        values = read_settings(Config, CONFIGS / "adapt.yaml") | mobile
    values["relative_steps"] = pretrained
    if setting_of("relative_steps"):
        values["lr"] = RELATIVE_LR

    if not pretrained and (cfg.init_from or "teachers" not in cfg.unset or not on_cpu):
        drop(*values.keys() - {"batch_size", "max_steps"})  # the rest suits only those teachers, in a short run
    elif not on_cpu:
        drop(*SAVINGS, "reuse", "fill_buffer", "patches", "batch_size", "calibration_samples", "probe_samples")
        values["teacher_sizes"] = [224]
    if not any_student:
        drop("student")
    if not any_student and "image_size" in cfg.unset and cfg.student != mobile["student"]:
        if not on_cpu or models.has_fixed_size(cfg.student):
            drop("image_size")
        elif pretrained:
            values["image_size"] = max(64, distill.size_for(cfg.student, MULTIPLY_ADDS, cfg.student_args))
    if not {"teachers", "image_size"} & cfg.unset:
        drop("reuse", "fill_buffer", "patches", "teacher_sizes", "teacher_drop")
    if cfg.needs_linear_projectors:
        values["projector"] = "linear"
    if cfg.ladder_width or setting_of("projector") != "linear":
        drop("projector", "ridge_start", "embedding")
    if cfg.calibration_samples < 2:
        drop("ridge_start", "stats_momentum")
    if cfg.standardize == "phi_s":
        drop("calibration_samples")
    if "student" in source and any_student:  # go on with the same student and, if they are not given, its teachers
        source = completed(Config, source)
        values |= {name: source[name] for name in ("student", "student_args", "image_size", "pretrained")}
        if cfg.unset.issuperset(HEADS):
            values |= {name: source[name] for name in HEADS} | {"ridge_start": False}
    if any(setting_of(name) != mobile[name] for name in ("student", "image_size")):
        drop(*SAVINGS)
    if cfg.recrop < 1:
        values["patches"] = False
    if setting_of("patches"):
        drop("recrop", "reuse_buffer")

    epochs = 4 if on_cpu else cfg.epochs
    values["max_steps"] = max(values["max_steps"], epochs * (pictures // setting_of("batch_size")))
    if setting_of("max_steps") != mobile["max_steps"]:
        drop("eval_every")
    student = "a pretrained student" if pretrained else "a student from scratch"
    choose(cfg, values, f"{student} and {pictures} pictures on {'a CPU' if on_cpu else 'an accelerator'}")


# Data


def load_data(cfg: Config) -> Splits:
    return index_splits(cfg, images.IMAGE_EXTENSIONS, demo=images.digits, for_probe=True)


class TrainingView:
    """One augmented view of a picture, at each size that a model wants. Workers crop it, and the device colours it."""

    def __init__(self, cfg: Config, sizes: Sequence[int]) -> None:
        colours = (
            augment.Jitter(0.4, 0.4, 0.2, 0.1, p=0.8 * cfg.color_augment),
            augment.Grey(0.2 * cfg.color_augment),
            augment.Blur(0.2 * cfg.color_augment, (0.1, 5), taps=9),
            augment.Solarize(0.2 * cfg.color_augment),
        )
        self.augment = augment.Augment(cfg.min_crop, colours, cfg.flip, Image.Resampling.BICUBIC)
        self.sizes = set(sizes)
        self.teacher_count = len(cfg.teachers)
        self.min_side = self.augment.min_side(max(sizes))

    def __call__(self, image: Image.Image) -> dict[str, Any]:
        crop = self.augment.crop(image, max(self.sizes))
        # Teacher dropping draws here, with the sample, so that it does not depend on the process count.
        return {"crop": crop, "host": self.augment.draw(), "draws": torch.rand(self.teacher_count)}

    def finish(self, batch: Batch) -> dict[int, Tensor]:
        view = self.augment.colour(batch["crop"], batch["host"])
        return {size: augment.resize(view, size) for size in self.sizes}


def student_view(cfg: Config, pixels: Tensor, progress: float) -> Tensor:
    """From a part of a view, the student must still tell its class vector. Small pictures teach most of that."""
    size = cfg.start_size if cfg.start_size and progress < 0.75 else cfg.image_size
    if cfg.recrop < 1:
        return augment.recrop(pixels, size, cfg.recrop, cfg.flip)
    return augment.resize(pixels, size)


# The teachers' targets


class Standardizer(nn.Module):
    """Brings one kind of token of one teacher to zero mean and unit variance, so that no teacher dominates.

    running  UNIC: (x - mean) / std for each channel, with the statistics from before this batch
    batch    DUNE: the same with this batch's own statistics, and the running ones in evaluation
    phi_s    RADIO: H U^T (x - mean) / phi, with the covariance's eigenvectors U and a Hadamard matrix H
    """

    EPS = 1e-6
    mean: Tensor
    std: Tensor
    rotation: Tensor | None

    def __init__(self, width: int, method: str) -> None:
        super().__init__()
        self.method = method
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("std", torch.ones(width))
        self.register_buffer("rotation", torch.eye(width) if method == "phi_s" else None)
        self._seen: Tensor | None = None

    def forward(self, x: Tensor, training: bool = False) -> Tensor:
        if self.rotation is not None:  # PHI-S is fitted once: a refit would turn the targets under the student
            return (x - self.mean) @ self.rotation.T / self.std
        if training:
            self.observe(x)
        if self.method == "batch":
            mean, std = self._mean_and_std(sum_over_ranks(self._sums(x))) if training else (self.mean, self.std)
            return (x - mean) / std.clamp_min(1e-3)
        # Without a floor, a channel that was silent (ReLU makes many) would come back a million times too large.
        floor = (0.05 * self.std.mean()).clamp_min(1e-3)
        return (x - self.mean) / (self.std + self.EPS).clamp_min(floor)

    def observe(self, x: Tensor) -> None:
        self._seen = self._sums(x) if self._seen is None else self._seen + self._sums(x)

    def update(self, momentum: float) -> None:
        """Move towards what all ranks have observed since the last update. `momentum` weights the new."""
        if self._seen is None:
            return
        sums = sum_over_ranks(self._seen)
        self._seen = None
        mean, std = self._mean_and_std(sums, self.EPS if self.method == "running" else 0.0)
        if self.rotation is not None and sums[0, 0] > 1:
            # Eigenvector signs are arbitrary, so one rank decides them for all.
            self.rotation.copy_(on_main(lambda: self._phi_s_rotation(sums.cpu().double()).float()))
            std = std.square().mean().sqrt().clamp_min(1e-3).expand_as(std)  # phi: one scale for all channels
        self.mean.lerp_(mean, momentum)
        self.std.lerp_(std, momentum)

    def _sums(self, x: Tensor) -> Tensor:
        """Rows of count, sum and sum of squares; then, for PHI-S, of products. Ranks add these, not features."""
        x = x.flatten(0, -2).to(torch.float32 if x.is_mps else torch.float64)
        sums = torch.stack([x.new_full(x.shape[1:], len(x)), x.sum(dim=0), x.square().sum(dim=0)])
        return sums if self.rotation is None else torch.cat([sums, x.T @ x])

    def _mean_and_std(self, sums: Tensor, eps: float = 0.0) -> tuple[Tensor, Tensor]:
        count, mean = sums[0], sums[1] / sums[0]
        std = ((sums[2] - count * mean**2).clamp_min(0) / (count - 1)).sqrt() + eps
        finite = std.isfinite().all()  # not so for a single image, or after an overflow: keep the old state
        return torch.where(finite, mean.float(), self.mean), torch.where(finite, std.float(), self.std)

    @staticmethod
    def _phi_s_rotation(sums: Tensor) -> Tensor:
        count, total, products = sums[0, 0], sums[1], sums[3:]
        covariance = (products - torch.outer(total, total) / count) / (count - 1)
        return distill.hadamard(len(total)) @ torch.linalg.eigh(covariance).eigenvectors.T


class Targets(nn.Module):
    """The teachers' standardised features. Its state is the statistics alone: teachers are never saved."""

    def __init__(self, cfg: Config, run: Run) -> None:
        super().__init__()
        self.teachers = distill.load_teachers(run, cfg.teachers, cfg.teacher_sizes or [cfg.image_size])
        self.sizes = [teacher.size for teacher in self.teachers.values()]
        self.autocasts = {name: speed.use_low_precision(x, run.accelerator) for name, x in self.teachers.items()}
        self.cls: Any = nn.ModuleDict()
        self.patch: Any = nn.ModuleDict()
        for name, teacher in self.teachers.items():
            teacher.grid = teacher.grid if cfg.patches else 1
            self.cls[name] = Standardizer(teacher.widths[0], cfg.standardize)
            self.patch[name] = Standardizer(teacher.widths[1], cfg.standardize)
        self.to(run.accelerator.device)
        self.of_centres = distill.Remembered(self.raw)  # for centre crops, which every evaluation shows again

    def raw(self, pixels: Mapping[int, Tensor]) -> dict[str, Features]:
        """What each teacher makes of the view at its own size, before standardising."""
        raw = {}
        for name, teacher in self.teachers.items():
            with self.autocasts[name]():
                cls, patch = teacher(pixels[teacher.size])
            if teacher.grid == 1:  # so that a buffer of these does not keep all tokens alive
                cls, patch = cls.clone(), patch.mean(dim=(1, 2), keepdim=True)
            raw[name] = Features(cls, patch)
        return raw

    def forward(self, raw: Mapping[str, Features], training: bool = False) -> list[Features]:
        return [Features(self.cls[k](x.cls, training), self.patch[k](x.patch, training)) for k, x in raw.items()]

    def update(self, momentum: float) -> None:
        for name in self.teachers:
            self.cls[name].update(momentum)
            self.patch[name].update(momentum)

    def calibrate(self, batches: Iterable[Batch], view: TrainingView) -> None:
        """UNIC starts from mean 0 and deviation 1. Measuring first spares the student a moving target."""
        for batch in batches:
            real = batch["index"] >= 0  # not a stand-in
            for name, features in self.raw(view.finish(batch)).items():
                self.cls[name].observe(features.cls[real])
                self.patch[name].observe(features.patch[real])
        self.update(momentum=1.0)


# Model
#
# A projector reads `Features` from each block of the student, and predicts one teacher's on that teacher's `grid`.
# Its `widths` and `out` are pairs: the channels of the class vector, and of a patch.


def resize_grid(patch: Tensor, grid: int) -> Tensor:
    if patch.shape[1] == grid:
        return patch
    return F.interpolate(patch.permute(0, 3, 1, 2), size=(grid, grid), mode="bilinear").permute(0, 2, 3, 1)


class Ladder(nn.Module):
    """UNIC's projector: an MLP on every block's output, all summed into one prediction."""

    def __init__(self, widths: Sequence[tuple[int, int]], out: tuple[int, int], hidden: int, grid: int) -> None:
        super().__init__()
        self.grid = grid
        hiddens = [hidden] * (len(widths) - 1) + [4 * hidden]
        self.cls = nn.ModuleList(self.rung(w, h, out[0]) for (w, _), h in zip(widths, hiddens, strict=True))
        self.patch = nn.ModuleList(self.rung(w, h, out[1]) for (_, w), h in zip(widths, hiddens, strict=True))

    @staticmethod
    def rung(width: int, hidden: int, out: int) -> nn.Module:
        up, down = nn.Linear(width, hidden), nn.Linear(hidden, out)
        for layer in (up, down):
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        return nn.Sequential(up, nn.GELU(), down)

    def forward(self, levels: Sequence[Features]) -> Features:
        cls = torch.stack([rung(level.cls) for rung, level in zip(self.cls, levels, strict=True)]).sum(dim=0)
        by_grid: dict[int, Tensor] = {}  # summed before resizing, which is linear
        for rung, (_, patch) in zip(self.patch, levels, strict=True):
            # A CNN's early maps are far finer than any target, and would cost more than the student itself.
            factor = patch.shape[1] // max(self.grid, levels[-1].patch.shape[1])
            if factor > 1:
                patch = F.avg_pool2d(patch.permute(0, 3, 1, 2), factor, ceil_mode=True).permute(0, 2, 3, 1)
            by_grid[patch.shape[1]] = by_grid.get(patch.shape[1], 0) + rung(patch).float()
        return Features(cls, torch.stack([resize_grid(x, self.grid) for x in by_grid.values()]).sum(dim=0))


class TransformerProjector(nn.Module):
    """DUNE's projector: the last block's class and patch tokens share one transformer block."""

    def __init__(self, widths: tuple[int, int], out: tuple[int, int], heads: int, grid: int) -> None:
        from timm.models.vision_transformer import Block

        super().__init__()
        self.grid = grid
        width = widths[1]
        self.join = nn.Identity() if widths[0] == width else nn.Linear(widths[0], width)  # for CNNs with a wide head
        norm: Any = partial(nn.LayerNorm, eps=1e-6)
        self.block = Block(width, heads, qkv_bias=True, init_values=1e-4, norm_layer=norm)
        self.out = nn.Linear(width, out[1])
        self.out_cls = None if out[0] == out[1] else nn.Linear(width, out[0])

    def forward(self, levels: Sequence[Features]) -> Features:
        cls, patch = levels[-1]
        tokens = self.block(torch.cat([self.join(cls)[:, None], patch.flatten(1, 2)], dim=1))
        patch = self.out(tokens[:, 1:]).unflatten(1, patch.shape[1:3])
        return Features((self.out_cls or self.out)(tokens[:, 0]), resize_grid(patch, self.grid))


class LinearProjector(nn.Module):
    def __init__(self, widths: tuple[int, int], out: tuple[int, int], grid: int) -> None:
        super().__init__()
        self.grid = grid
        self.cls, self.patch = nn.Linear(widths[0], out[0]), nn.Linear(widths[1], out[1])

    def forward(self, levels: Sequence[Features]) -> Features:
        return Features(self.cls(levels[-1].cls), resize_grid(self.patch(levels[-1].patch), self.grid))


class Distiller(nn.Module):
    """The student and one projector for each teacher."""

    def __init__(self, cfg: Config, teachers: Mapping[str, Teacher]) -> None:
        super().__init__()
        self.student, self.normalize, self.blueprint = models.create_backbone(
            cfg.student,
            cfg.image_size,
            pretrained=cfg.starts_pretrained,
            drop_path=cfg.drop_path,
            args=cfg.student_args,
        )
        self.read = models.BlockReader(self.student, cfg.image_size)
        self.embeds_through_projector, self.patches = cfg.embedding == "projector", cfg.patches
        if cfg.embedding != "backbone":  # a projector has to read what a timm model's head reads: after the final norm
            self.read.raw_class_token = False
        self.projectors = nn.ModuleDict({name: self.projector(cfg, teacher) for name, teacher in teachers.items()})
        self._no_split_modules = parameters.block_names(self)

    def projector(self, cfg: Config, teacher: Teacher) -> nn.Module:
        widths, width = self.read.widths, self.read.widths[-1][1]
        if cfg.projector == "ladder":
            return Ladder(widths, teacher.widths, cfg.ladder_width or min(width, 768), teacher.grid)
        if cfg.projector == "transformer":
            own = [m.num_heads for m in self.student.modules() if isinstance(getattr(m, "num_heads", None), int)]
            heads = math.gcd(width, own[-1] if own else max(1, width // 64))
            return TransformerProjector(widths[-1], teacher.widths, heads, teacher.grid)
        return LinearProjector(widths[-1], teacher.widths, teacher.grid)

    def forward(self, pixels: Tensor, project: bool = True) -> tuple[Tensor, list[Features]]:
        """The embedding, and a prediction for each teacher. Unless asked to `project`, it may leave those out."""
        embedding, levels = self.read(self.student, self.normalize(pixels))
        if not project and not self.embeds_through_projector:
            return embedding.detach(), []
        if not self.patches:
            levels = [Features(cls, patch.mean(dim=(1, 2), keepdim=True)) for cls, patch in levels]
        predictions = [projector(levels) for projector in self.projectors.values()]
        if self.embeds_through_projector:
            embedding = torch.cat([prediction.cls for prediction in predictions], dim=1)
        return embedding.detach(), predictions


def build_model(cfg: Config, run: Run, teachers: Mapping[str, Teacher]) -> Distiller:
    model = Distiller(cfg, teachers)
    if cfg.start_size and model.blueprint.tile:
        raise UsageError(f"{cfg.student} takes pictures of one size only. Drop --start_size.")
    if cfg.embedding != "backbone":
        try:
            distill.find_head(model)  # refuses now what the export could not hold
        except UsageError:
            if "embedding" not in cfg.unset:
                raise
            choose(cfg, {"embedding": "backbone"}, "a student that does not end in one linear layer")
            model = Distiller(cfg, teachers)
    if cfg.init_from and not run.resumed:
        distill.warm_start(model, cfg.init_from)
    if model.read.raw_class_token:
        # The final norm is applied to embeddings but gets no gradient, so pretrained values would go stale.
        for norm in (model.student.norm, getattr(model.student, "fc_norm", None)):
            if norm is not None and hasattr(norm, "reset_parameters"):
                norm.reset_parameters()
    # A trial pass shows which parameters the loss can reach.
    _, predictions = model.eval()(torch.zeros(2, 3, cfg.image_size, cfg.image_size, dtype=torch.uint8))
    output = torch.stack([cls.sum() + patch.sum() if cfg.patches else cls.sum() for cls, patch in predictions]).sum()
    fixed = model.student if cfg.fixed_batch_norm else None
    spare = [model.student, *(layer for layer in model.projectors.modules() if isinstance(layer, nn.Linear))]
    parameters.set_up(
        model, cfg, run.accelerator, within="student", output=output, may_be_unused=spare, fixed_batch_norm=fixed
    )
    student, projectors = parameters.millions(model.student), parameters.millions(model.projectors)
    start = "" if cfg.starts_pretrained or cfg.init_from else ", from random weights"
    say(f"student {cfg.student}{start}: {student} parameters, and {projectors} in projectors")
    return model.train()


# Loss


def token_loss(prediction: Tensor, target: Tensor) -> Tensor:
    """Half cosine distance and half smooth L1, over the channels of each token."""
    prediction = prediction.float()
    smooth_l1 = F.smooth_l1_loss(prediction, target, reduction="none").mean(dim=-1)
    return 0.5 * (1 - F.cosine_similarity(prediction, target, dim=-1)) + 0.5 * smooth_l1


def teacher_losses(predictions: Sequence[Features], targets: Sequence[Features], patches: bool = True) -> Tensor:
    """[teachers, images]: the mean of the class loss and, with `patches`, the mean patch loss."""
    losses = []
    for prediction, target in zip(predictions, targets, strict=True):
        loss = token_loss(prediction.cls, target.cls)
        if patches:
            loss = (loss + token_loss(prediction.patch, target.patch).flatten(1).mean(dim=1)) / 2
        losses.append(loss)
    return torch.stack(losses)


def keep_teachers(losses: Tensor, draws: Tensor, drop: float) -> Tensor:
    """Teacher dropping: each image keeps the teacher that it matches worst, and each other by chance."""
    hardest = torch.arange(len(losses), device=losses.device)[:, None] == losses.argmax(dim=0)
    return hardest | (draws >= drop)


# Evaluation


def evaluate(
    cfg: Config,
    run: Run,
    model: nn.Module,
    targets: Targets,
    splits: Splits,
    head: Head | None = None,
    final: bool = False,
) -> dict[str, float]:
    """How like each teacher the student is, with none dropped; and, given labels, how well its embedding classifies.

    Probes are fitted on `splits.train` and scored on `splits.val`. If that gives the verdict, the baselines are scored
    at step 0 too, in the same passes over the pictures. Unless a `head` is given, --embedding auto chooses one.
    """
    size, bank = cfg.image_size, splits.probe_set(cfg.probe_samples)
    with_baselines = splits.labelled and run.step == 0 and not final and not splits.test
    downloads = distill.load_downloads(run, cfg.student, size, cfg.student_args) if with_baselines else {}

    def embed(batch: Batch) -> dict[str, Tensor]:
        rows = {"embedding": model(batch["pixels"][size], project=False)[0]}
        if with_baselines:
            rows |= distill.baseline_embeddings(downloads, batch["pixels"], targets.of_centres(bank, batch, False))
        return rows

    def compare(batch: Batch) -> dict[str, Tensor]:
        embedding, predictions = model(batch["pixels"][size])
        raw = targets.of_centres(splits.val, batch)
        wanted = targets(raw)
        rows = {"embedding": embedding, "val_loss": teacher_losses(predictions, wanted, cfg.patches).mean(dim=0)}
        if with_baselines:
            rows |= distill.baseline_embeddings(downloads, batch["pixels"], raw)
        for name, p, t in zip(targets.teachers, predictions, wanted, strict=True):
            rows[f"cls_similarity/{name}"] = F.cosine_similarity(p.cls, t.cls, dim=-1)
            if cfg.patches:
                rows[f"patch_similarity/{name}"] = F.cosine_similarity(p.patch, t.patch, dim=-1).mean(dim=(1, 2))
        return rows

    sync_buffers(model.eval())
    crops = evaluation.CentreCrops([size, *targets.sizes, *(each.size for each in downloads.values())])
    val = run.collect(images.ImageSet(splits.val, crops, splits.classes), compare)
    metrics = {}
    if evaluation.needs_probes(splits, final):
        crops = crops if with_baselines else evaluation.CentreCrops([size])
        known = run.collect(images.ImageSet(bank, crops, splits.classes), embed)
        if cfg.embedding == "auto" and not (head or final):
            head = distill.choose_head(run, model, splits, known, val)
        if head:
            known, val = ({**rows, "embedding": head(rows["embedding"])} for rows in (known, val))
        metrics = evaluation.score_probes(run, splits, known, val, final)
        if head and splits.labelled:
            metrics["knn_soft"] = evaluation.knn_soft(known, val)
        metrics |= distill.score_baselines(run, splits.val, known, val)
    elif head:
        val["embedding"] = head(val["embedding"])
    if final:
        run.illustrate(lambda: figures.neighbours(splits.val, val))
    model.train()

    cosines = {name: x for name, x in val.items() if "_similarity/" in name}
    caveat = "Without labels, only likeness to the teachers was checked, not how useful the embedding is."
    run.note_caveat("similarity", caveat)
    similarities = {name: x.double().mean().item() for name, x in cosines.items()}
    metrics["val_loss"] = val["val_loss"].double().mean().item()
    metrics["similarity"] = sum(similarities.values()) / len(similarities)
    return metrics | similarities


# Export


def score_export(cfg: Config, run: Run, targets: Targets, splits: Splits) -> dict[str, float]:
    """Read back from disk and run in float32, so that these are the scores that its users will get."""
    model = Distiller(replace(cfg, student=str(run.export_dir), pretrained=False), targets.teachers)
    head = distill.load_export(run.export_dir, model, targets)
    model.to(run.accelerator.device)
    if cfg.patches:
        run.illustrate(lambda: distill.patch_figure(run, model, targets, splits.val))
    return evaluate(cfg, run, model, targets, splits, head, final=True)


# Training

GOLDEN_FRACTION = (5**0.5 - 1) / 2  # its multiples spread evenly over 0 to 1


def make_optimizer(cfg: Config, model: nn.Module) -> torch.optim.Optimizer:
    groups = defaultdict(list)
    for name, p in model.named_parameters():
        if p.requires_grad:
            decay = cfg.weight_decay if p.ndim > 1 and not name.endswith("bias") else 0.0
            relative = float(cfg.relative_steps)
            if name.startswith("projectors."):  # ridge has shrunk them, and the size of random ones means nothing
                relative *= 4 if cfg.ridge_start else 0
            groups[decay, relative].append(p)
    options = [{"params": ps, "weight_decay": decay, "relative": relative} for (decay, relative), ps in groups.items()]
    return RelativeAdamW(options, betas=(0.9, 0.99), eps=1e-8, fused=True)


def learning_rate(cfg: Config, step: int, total: int) -> float:
    peak = cfg.lr * cfg.batch_size / (cfg.lr_batch_size or cfg.batch_size)
    return warmup_cosine(step, total, round(cfg.warmup * total), peak, min(cfg.min_lr, peak))


def train(cfg: Config, run: Run) -> None:
    accelerator = run.accelerator
    splits = load_data(cfg)
    choose_settings(cfg, len(splits.train), on_cpu=accelerator.device.type == "cpu")
    export.choose_scale(cfg, splits.train)
    hub.check_model_names(cfg.student, *cfg.teachers)
    targets = Targets(cfg, run)
    view = TrainingView(cfg, [cfg.image_size, *targets.sizes])
    train_set = images.ImageSet(splits.train, view, min_side=view.min_side)
    reuse = None
    if cfg.reuse > 1:
        rank, ranks = accelerator.process_index, accelerator.num_processes
        reuse = Reuse(cfg.reuse, cfg.reuse_buffer, cfg.batch_size, cfg.seed, rank, ranks, cfg.fill_buffer)
    order = Reused(train_set, reuse) if reuse else Shuffled(train_set)

    run.reseed()  # loading a teacher draws random numbers, and how many is up to its library
    network = build_model(cfg, run, targets.teachers)
    model, optimizer = accelerator.prepare(network, make_optimizer(cfg, network))
    forward = torch.compile(model) if cfg.compile else model  # evaluation stays uncompiled
    run_teachers = torch.compile(targets.raw) if cfg.compile else targets.raw
    trained = [p for p in model.parameters() if p.requires_grad]
    metric = "knn_top1" if splits.labels_choose else "similarity"
    state = {"model": model, "optimizer": optimizer, "targets": targets}
    steadier = "knn_soft" if splits.labels_choose and cfg.embedding == "auto" else None
    run.start(order, splits, metric=metric, state=state, steadier=steadier)
    if run.finished:
        return

    if cfg.calibration_samples and not run.resumed:
        samples = spread(splits.train, cfg.calibration_samples)
        if cfg.ridge_start:
            say("measuring the teachers' statistics, and fitting the projectors")
            distill.start_by_ridge(run, model, targets, samples)
        else:
            say("measuring the teachers' statistics")
            targets.calibrate(run.batches(images.ImageSet(samples, view, min_side=view.min_side)), view)
    if run.needs_evaluation:
        say(f"evaluating at step {run.step}")
        if splits.test and run.step == 0:
            head = distill.choose_head(run, model, splits) if cfg.embedding == "auto" else None
            scores = evaluate(cfg, run, model, targets, splits.for_verdict(), head)
            run.report_test(*distill.split_off_baselines(scores))
        run.report(*distill.split_off_baselines(evaluate(cfg, run, model, targets, splits)))

    def teacher_pass(batch: Batch) -> tuple[Tensor, dict[str, Features], Tensor]:
        pixels = view.finish(batch)
        return pixels[cfg.image_size], run_teachers(pixels), batch["draws"]

    passes = accelerator.num_processes * accelerator.gradient_accumulation_steps  # Accelerate averages over these
    for loaded in run.steps():
        lr = learning_rate(cfg, run.step, run.total_steps)
        set_lr(optimizer, lr)
        micro_batches: Iterable[Any] = map(teacher_pass, loaded)
        if reuse:  # a few new views join a buffer, from which the batch is drawn
            micro_batches = reuse.mix(run.step, micro_batches, cfg.grad_accum)
        sums = torch.zeros(2, device=accelerator.device)  # of the kept losses, and of their count
        for pixels, raw, draws in micro_batches:
            pixels = student_view(cfg, pixels, run.step / run.total_steps)
            wanted = targets(raw, training=True)
            if reuse:  # so that each use of a view drops other teachers
                draws = (draws + run.step * GOLDEN_FRACTION % 1) % 1
            with accelerator.accumulate(model):
                with accelerator.autocast():
                    _, predictions = forward(pixels)
                losses = teacher_losses(predictions, wanted, cfg.patches)
                keep = keep_teachers(losses.detach(), draws.T, cfg.teacher_drop)
                kept_loss = (keep * losses).sum()
                accelerator.backward(kept_loss * passes / cfg.batch_size)
            sums += torch.stack([kept_loss.detach(), keep.sum()])
        targets.update(momentum=cosine(run.step, run.total_steps, cfg.stats_momentum, 0.001))

        # The loss is a mean over the kept pairs of the whole batch, whose number is known only now.
        # (UNIC divides on each rank, which makes the result depend on how the batch is split.)
        total, kept = sum_over_ranks(sums)
        accelerator.unscale_gradients()
        gradients = [p.grad for p in trained if p.grad is not None]
        torch._foreach_mul_(gradients, cfg.batch_size / kept)
        run.guard(optimizer, total, nn.utils.get_total_norm(gradients))
        if cfg.clip_grad:
            for parameter in trained:  # each tensor by its own norm, as in UNIC
                nn.utils.clip_grad_norm_(parameter, cfg.clip_grad)
        optimizer.step()
        optimizer.zero_grad()

        run.advance(loss=total / kept, lr=lr)
        if run.needs_evaluation:
            run.report(evaluate(cfg, run, model, targets, splits))
        run.checkpoint()

    run.load_best()
    head = distill.choose_head(run, model, splits) if cfg.embedding == "auto" else None
    distill.export_model(run, model, network, targets, splits.val, head)
    metrics = score_export(cfg, run, targets, splits.for_verdict())
    distill.compare_costs(run, targets.teachers, metrics)
    sources = [*cfg.teachers, cfg.student if cfg.starts_pretrained else None]
    distill.write_model_card(run, network, head, metrics, sources)
    run.finish(metrics)


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    cfg = parse(Config, argv, demo=DEMO, description=__doc__)
    if cfg.action == "list":
        return list_data(cfg, images.IMAGE_EXTENSIONS, for_probe=True)
    with Run(cfg, make_accelerator(cfg, accumulate=True), writes=["costs.json"]) as run, images.one_scale(cfg):
        match cfg.action:
            case "train":
                train(cfg, run)
            case "score":
                splits = load_data(cfg)
                if cfg.val_data and splits.test:  # which may be that of --data
                    splits = replace(splits, test=load_validation(cfg, images.IMAGE_EXTENSIONS, images.digits))
                run.print_scores(score_export(cfg, run, Targets(cfg, run), splits.for_verdict()))
            case "predict":
                distill.predict(run, str(cfg.predict))
        if cfg.onnx:  # after any of those, or alone
            onnx.export_onnx(run)
        if cfg.int8:
            int8.export_int8(run, load_data(cfg))
    return run.results


if __name__ == "__main__":
    with exit_on_error():
        main()
