"""The report's figure for distillation."""

import itertools
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from common import exports as _exports
from common.checkpoint import read_weights
from common.errors import UsageError
from common.exports import export_folder, read_part, write_part
from common.files import write_json
from common.hardware import describe
from common.logs import format_table, say
from common.ranks import gather_objects, on_main, sum_over_ranks
from common.run import Run
from common.run.parameters import millions
from common.run.report import Figure, as_image, picture, table
from common.run.speed import use_channels_last, use_low_precision
from common.state import fits, load_weights, plain_name, subset, unwrap, weights
from readers.images import ImageSet
from readers.samples import Sample
from readers.splits import Splits
from recipes.vision.evaluation import CentreCrops, embed, probe
from recipes.vision.export import LOADING_SNIPPET, load_encoder, read_encoder, save_encoder
from recipes.vision.figures import examples
from recipes.vision.models import create_backbone, timm_config
from recipes.vision.teachers import Teacher, load_teacher

# The teachers of a run.


def load_teachers(cfg: Any, run: Run) -> dict[str, Teacher]:
    """--teachers at --teacher_sizes. By short name, in name order, which also settles ties in teacher dropping."""
    teachers: dict[str, Teacher] = {}
    for source, size in zip(cfg.teachers, itertools.cycle(cfg.teacher_sizes or [cfg.image_size])):
        name = re.sub(r"[^\w-]", "_", Path(source).name)
        while name in teachers or hasattr(nn.ModuleDict(), name):  # it will be a key of one
            name += "_"
        # A run keeps the size that it began with, even if a later release can come closer to the one asked for.
        size = run.saved_inputs.get(f"the teacher {name}", {}).get("px", size)
        teacher = teachers[name] = load_teacher(source, size)
        run.expect(f"the teacher {name}", {"px": teacher.size, "weights": teacher.response})
        grid = f"{teacher.grid}x{teacher.grid}x{teacher.widths[1]}"
        say(f"teacher {name}: {millions(teacher)} parameters, {teacher.size} px to {grid}")
        use_low_precision(teacher, run.accelerator)
        use_channels_last(teacher.to(run.accelerator.device), run.accelerator)
    return dict(sorted(teachers.items()))


# The matrix with which PHI-S spreads variance evenly over the channels.


def hadamard(width: int) -> Tensor:
    """An orthonormal matrix with entries of equal size, where Sylvester or Paley give one; else a random one."""
    if width == 1:
        return torch.ones(1, 1, dtype=torch.float64)
    power_of_two = width.bit_count() == 1
    if not power_of_two and width % 4 == 0 and _is_prime(width - 1):
        return _paley(width)
    if width % 2 == 0:  # Sylvester's doubling
        pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64) / math.sqrt(2)
        return torch.kron(pair, hadamard(width // 2).contiguous())
    generator = torch.Generator().manual_seed(0)
    return torch.linalg.qr(torch.randn(width, width, dtype=torch.float64, generator=generator)).Q


def _paley(width: int) -> Tensor:
    prime = width - 1
    numbers = torch.arange(prime)
    is_square = torch.zeros(prime, dtype=torch.bool).index_fill_(0, numbers**2 % prime, True)
    matrix = torch.ones(width, width, dtype=torch.float64)
    matrix[1:, 0] = -1
    matrix[1:, 1:] = torch.where(is_square[(numbers[:, None] - numbers) % prime], 1.0, -1.0)
    return matrix / math.sqrt(width)


def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


# A closed-form start for linear projectors, so that their first gradients do not wreck a pretrained student.


_STRENGTH = 0.3  # the penalty, as a share of the features' mean sum of squares


@torch.no_grad()
def start_by_ridge(run: Run, model: nn.Module, targets: Any, samples: Sequence[Sample], view: Any) -> None:
    """Calibrate `targets`, and fit each projector of a `Distiller` to them, in one pass over a view of each sample."""
    distiller: Any = unwrap(model)
    fits = {(name, kind): _Ridge() for name in targets.teachers for kind in ("cls", "patch")}
    seen = []  # what the projectors read: the student's last level
    first = next(iter(distiller.projectors.values()))
    with first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][-1])):
        for batch in run.batches(ImageSet(samples, view, min_side=view.min_side)):
            pixels, real = view.finish(batch), batch["index"] >= 0  # not a stand-in
            model.eval()(pixels[distiller.blueprint.image_size])
            student = seen.pop()
            for name, wanted in targets.raw(pixels).items():
                targets.cls[name].observe(wanted.cls[real])
                targets.patch[name].observe(wanted.patch[real])
                # The projector resizes its output. Resizing is linear, so it may as well come first.
                patch = F.interpolate(
                    student.patch.permute(0, 3, 1, 2).float(), wanted.patch.shape[1:3], mode="bilinear"
                )
                fits[name, "cls"].add(student.cls[real], wanted.cls[real])
                fits[name, "patch"].add(patch.permute(0, 2, 3, 1)[real], wanted.patch[real])
    targets.update(momentum=1.0)
    stored = weights(model)
    for (name, kind), fit in fits.items():
        # The fit is to raw features, as the statistics were not known yet. Standardising is affine, so it can follow.
        standardize = getattr(targets, kind)[name]
        weight, bias = (x.to(run.accelerator.device) for x in fit.solve())
        weight = (standardize(weight.T) - standardize(torch.zeros_like(bias))).T
        layer = f"projectors.{name}.{kind}"
        stored[f"{layer}.weight"], stored[f"{layer}.bias"] = weight.contiguous().cpu(), standardize(bias).cpu()
    load_weights(model.train(), stored)


class _Ridge:
    """Sums of products, which ranks can add. The features carry a last column of ones."""

    def __init__(self) -> None:
        self._xx = self._xy = torch.zeros(())

    def add(self, x: Tensor, y: Tensor) -> None:
        exact = torch.float32 if x.is_mps else torch.float64
        x, y = F.pad(x.flatten(0, -2).to(exact), [0, 1], value=1), y.flatten(0, -2).to(exact)
        self._xx, self._xy = self._xx + x.T @ x, self._xy + x.T @ y

    def solve(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of an `nn.Linear`, the same on every rank. The bias is not penalised."""
        xx, xy = sum_over_ranks(self._xx).cpu().double(), sum_over_ranks(self._xy).cpu().double()
        count = xx[-1, -1]
        mean_x, mean_y = xx[-1, :-1] / count, xy[-1] / count
        gram = xx[:-1, :-1] - count * torch.outer(mean_x, mean_x)
        cross = xy[:-1] - count * torch.outer(mean_x, mean_y)
        penalty = (_STRENGTH * gram.diagonal().mean()).clamp_min(1e-6)
        weight = on_main(lambda: torch.linalg.solve(gram + penalty * torch.eye(len(gram)), cross))
        return weight.T.float(), (mean_y - mean_x @ weight).float()


# The projectors as the classifier layer of an ordinary timm model.


def find_head(model: Any) -> tuple[str, torch.Size]:
    """The name and weight shape of the layer in which timm's model, given as many classes, can hold the projectors."""
    import timm

    blueprint, width = model.blueprint, sum(projector.cls.out_features for projector in model.projectors.values())
    headed = timm.create_model(blueprint.architecture, num_classes=width, **blueprint.model_args).state_dict()
    added = sorted(headed.keys() - set(map(plain_name, model.student.state_dict())))
    layer = added[0].removesuffix(".bias") if added else ""
    if added != [f"{layer}.bias", f"{layer}.weight"]:
        raise UsageError(
            f"{blueprint.architecture} does not end in one linear layer, so it cannot hold a projector. "
            "Use --embedding backbone, or another student."
        )
    return layer, headed[f"{layer}.weight"].shape


def head_weights(model: Any, trained: Mapping[str, Tensor]) -> tuple[str, dict[str, Tensor]]:
    """That layer's name, and its tensors: each teacher's class projector, one after the other."""
    layer, shape = find_head(model)
    weight = torch.cat([trained[f"projectors.{name}.cls.weight"] for name in model.projectors])
    bias = torch.cat([trained[f"projectors.{name}.cls.bias"] for name in model.projectors])
    return layer, {f"{layer}.weight": weight.reshape(shape), f"{layer}.bias": bias}


# A distilled student on disk. `model` is the script's `Distiller`, and `targets` its `Targets`.


_EXTRAS = "projectors.safetensors"
_HEAD_SNIPPET = """\
import timm
from PIL import Image

model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
embedding = model(transform(Image.open(photo).convert("RGB"))[None])  # the head is a projector, not a classifier
"""


def loading_snippet(model: Any) -> str:
    return _HEAD_SNIPPET if model.embeds_through_projector else LOADING_SNIPPET


def check_exportable(model: Any) -> None:
    """Before training, rather than after."""
    if model.embeds_through_projector:
        find_head(model)


def write_export(folder: Path, model: Any, trained: Mapping[str, Tensor], targets: nn.Module) -> None:
    """The student for anyone; beside it the projectors and statistics, which --eval_only needs."""
    student = subset(trained, "student")
    if getattr(model, "embeds_through_projector", False):  # a model of an earlier release lacks the attribute
        layer, head = head_weights(model, trained)
        config = timm_config(model.blueprint, model.normalize, classes=len(head[f"{layer}.bias"]))
        config["pretrained_cfg"]["classifier"] = layer
        _exports.write_export(folder, config, student | head)
    else:
        save_encoder(folder, model.blueprint, student, model.normalize)
    projectors = _under("projectors", subset(trained, "projectors"))
    write_part(folder / _EXTRAS, projectors | _under("targets", weights(targets)))


def read_export(folder: Path) -> dict[str, Tensor]:
    """Under the names that a checkpoint gives them, and the statistics under `targets`."""
    student, normalize = read_encoder(folder)
    extras = read_part(folder / _EXTRAS) if (folder / _EXTRAS).is_file() else {}
    return extras | _under("student", student) | _under("normalize", normalize)


def warm_start(model: Any, path: Path) -> None:
    """The student must fit. Each stored projector is taken if it fits too."""
    stored = read_weights(path) or read_export(export_folder(path))
    load_weights(model.student, subset(stored, "student"))
    load_weights(model.normalize, subset(stored, "normalize"))
    for name, projector in model.projectors.items():
        own = subset(stored, f"projectors.{name}")
        if fits(projector, own):
            load_weights(projector, own)
        else:
            say(f"note: {path} has no matching projector for {name}; it starts afresh")


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": x for name, x in tensors.items()}


# The student beside its alternatives: its own downloaded self, and its teachers. `cfg` is the script's.


_STUDENT, _DOWNLOAD = "this student", "the download"  # no teacher's short name has a space
_SMALL_DATA = 20_000  # pictures: with fewer, no student from scratch catches up with a pretrained one
_MOST_TIMINGS, _TIMING_SECONDS = 20, 1.0


def advise(cfg: Any, run: Run, splits: Splits) -> None:
    config = "cpu" if run.accelerator.device.type != "cuda" else "unic"
    if len(splits.train) < _SMALL_DATA:
        config = "adapt"
    hint = ""
    if cfg.pretrained and not (cfg.ridge_start and cfg.fixed_batch_norm):
        hint = "A pretrained student needs the gentle start of --config configs/distill/adapt.yaml."
    run.advise(config=f"configs/distill/{config}.yaml", if_worse=hint)


def score_download(cfg: Any, run: Run, splits: Splits) -> dict[str, dict[str, float]]:
    """A baseline for `Run.report`: the student with timm's own weights, if there are labels and it can be had."""
    if not splits.labelled or not _has_pretrained_weights(cfg):
        return {}
    try:
        model, normalize, _ = create_backbone(cfg.student, cfg.image_size, pretrained=True, args=cfg.student_args)
        loaded = True
    except UsageError:
        loaded = False
    if not all(gather_objects(loaded)):
        say(f"note: the pretrained weights of {cfg.student} cannot be loaded, so the run is not compared with them")
        return {}
    encoder = nn.Sequential(normalize, model).eval().to(run.accelerator.device)
    known = embed(run, encoder, cfg.image_size, splits.probe_set(cfg.probe_samples), splits.classes)
    return {_DOWNLOAD: probe(run, known, embed(run, encoder, cfg.image_size, splits.val, splits.classes))}


def _has_pretrained_weights(cfg: Any) -> bool:
    import timm

    if cfg.pretrained:
        return True
    if cfg.student_args:  # they make it another model
        return False
    return "/" in cfg.student or timm.is_model_pretrained(cfg.student.split(".")[0])


def compare_costs(cfg: Any, run: Run, teachers: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
    """After the export: what each model scores and costs, on the screen, in the report and in costs.json."""
    costs = on_main(lambda: _measure_all(cfg, run, teachers))
    scores = run.results["baselines"] | {_STUDENT: metrics}
    columns = {}
    for name, cost in costs.items():
        score = scores.get(name, {}).get("knn_top1")
        columns[name] = {} if score is None else {"knn_top1": score}
        columns[name] |= {"parameters (M)": cost["parameters"] / 1e6, "multiply-adds (G)": cost["multiply_adds"] / 1e9}
        columns[name]["time (ms)"] = cost["milliseconds"]
    where = describe(run.accelerator)
    caption = f"For one picture at each model's own size. Timed in a batch of one, in a run of {where}."
    say(f"\n{caption}\n{format_table(columns)}")
    rows = [[row, *(f"{c[row]:.3f}" if row in c else "" for c in columns.values())] for row in columns[_STUDENT]]
    run.illustrate(lambda: Figure("The student and its alternatives", caption, table(["", *columns], rows, "numbers")))
    on_main(lambda: write_json(run.dir / "costs.json", {"hardware": where, "models": costs}))


def _measure_all(cfg: Any, run: Run, teachers: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    models = {_STUDENT: (load_encoder(run.dir / "model")[0], cfg.image_size)}
    if _DOWNLOAD in run.results["baselines"]:  # its cost does not depend on its weights
        models[_DOWNLOAD] = _without_head(load_encoder(run.dir / "model")[0]), cfg.image_size
    models |= {name: (teacher, teacher.size) for name, teacher in teachers.items()}
    with run.accelerator.autocast():
        return {name: _measure(model, size, run.accelerator.device) for name, (model, size) in models.items()}


def _without_head(encoder: Any) -> nn.Module:
    if encoder[1].num_classes:
        encoder[1].reset_classifier(0)
    return encoder


@torch.no_grad()
def _measure(model: nn.Module, size: int, device: torch.device) -> dict[str, float]:
    pixels = torch.zeros(1, 3, size, size, dtype=torch.uint8, device=device)
    model.to(device).requires_grad_(False)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(pixels)
    return {
        "image_size": size,
        "parameters": sum(p.numel() for p in model.parameters()),
        "multiply_adds": counter.get_total_flops() // 2,
        "milliseconds": 1000 * _median_seconds(model, pixels),
    }


def _median_seconds(model: Callable[[Tensor], Any], pixels: Tensor) -> float:
    times: list[float] = []
    while len(times) < 3 or (len(times) < _MOST_TIMINGS and sum(times) < _TIMING_SECONDS):
        began = time.perf_counter()
        model(pixels)[0].cpu()  # waits for the device
        times.append(time.perf_counter() - began)
    return median(times)


@torch.no_grad()
def patch_figure(cfg: Any, run: Run, model: Any, targets: Any, samples: Sequence[Sample]) -> Figure:
    """`feature_maps` of a few samples, through the script's `Distiller` and `Targets`."""
    sizes = [cfg.image_size, *(teacher.size for teacher in targets.teachers.values())]
    chosen, batch = examples(samples, CentreCrops(sizes))
    pixels = {size: x.to(run.accelerator.device) for size, x in batch["pixels"].items()}
    wanted = targets(targets.raw(pixels))
    _, predictions = model.eval()(pixels[cfg.image_size])
    maps = {name: (t.patch, p.patch) for name, t, p in zip(targets.teachers, wanted, predictions, strict=True)}
    return feature_maps(chosen, pixels[max(sizes)], maps)


def feature_maps(samples: Sequence[Sample], pixels: Tensor, maps: Mapping[str, tuple[Tensor, Tensor]]) -> Figure:
    """For each teacher, its patches and the student's prediction of them: [images, rows, columns, channels]."""
    columns = {"picture": [picture(as_image(x), name=s.name) for x, s in zip(pixels, samples, strict=True)]}
    single = [name for name, (target, _) in maps.items() if target.shape[1] == 1]
    for name, both in maps.items():
        if name in single:
            continue
        target, predicted = ((x - x.mean(dim=(1, 2), keepdim=True)).float().cpu() for x in both)
        axes = F.pad(torch.linalg.svd(target.flatten(1, 2), full_matrices=False).Vh.mT, [0, 3])[:, None, :, :3]
        for title, x in [(name, target @ axes), (f"student as {name}", predicted @ axes)]:
            scale = x.square().mean(dim=(1, 2, 3), keepdim=True).sqrt().clamp_min(1e-6)
            colours = (255 * (1.5 * x / scale).sigmoid()).to(torch.uint8)
            columns[title] = [picture(as_image(grid.permute(2, 0, 1))) for grid in colours]
    caption = (
        "The three directions in which a teacher's patches differ most within each picture, as red, green and blue. "
    )
    caption += "A good student shows the same pattern."
    if single:
        caption += f" Left out, with only one patch at this size: {', '.join(single)}."
    return Figure("Patch features", caption, table(list(columns), zip(*columns.values(), strict=True), "pictures"))
