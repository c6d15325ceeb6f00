"""What train_distill.py needs beside its mathematics: its teachers, its start, its export and its comparisons.

`network` is the script's `Distiller`, `model` the same as Accelerate has prepared it, and `targets` its `Targets`.
"""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import default_collate

from common.errors import UsageError
from common.logs import say
from common.orders import Batch
from common.ranks import gather_objects, on_main, sum_over_ranks, sync_buffers
from common.run import Run, outputs, parameters, speed
from common.run.parameters import millions
from common.run.report import Figure, table
from common.run.verdict import DOWNLOAD
from common.state import fits, load_weights, plain_name, prefixed, subset, unwrap, weights
from readers.images import IMAGE_EXTENSIONS, ImageSet
from readers.samples import Sample
from readers.sources import read_source
from readers.splits import Splits, spread
from recipes.vision import costs, embedding, evaluation, export, figures, models
from recipes.vision.embedding import Head
from recipes.vision.models import Features
from recipes.vision.teachers import Teacher, load_teacher

_MOST_REMEMBERED = 1 << 28  # bytes

# Before training


def load_teachers(run: Run, sources: Sequence[str], sizes: Sequence[int]) -> dict[str, Teacher]:
    """With one size for all, or one each. By short name, in name order, which also settles ties in teacher dropping."""
    teachers: dict[str, Teacher] = {}
    for source, size in zip(sources, itertools.cycle(sizes)):
        name = re.sub(r"[^\w-]", "_", Path(source).name)
        while name in teachers or hasattr(nn.ModuleDict(), name):  # it will be a key of one
            name += "_"
        # A run keeps the size that it began with, even if a later release can come closer to the one asked for.
        size = run.saved_inputs.get(f"the teacher {name}", {}).get("px", size)
        teacher = teachers[name] = load_teacher(source, size)
        run.expect(f"the teacher {name}", {"px": teacher.size, "weights": teacher.response})
        grid = f"{teacher.grid}x{teacher.grid}x{teacher.widths[1]}"
        say(f"teacher {name}: {millions(teacher)} parameters, {teacher.size} px to {grid}")
        speed.use_channels_last(teacher.to(run.accelerator.device), run.accelerator)
    return dict(sorted(teachers.items()))


class Remembered:
    """What the teachers make of a sample's centre crop, computed once as long as there is room for it."""

    def __init__(self, compute: Callable[[Mapping[int, Tensor]], dict[str, Features]]) -> None:
        self._compute, self._room = compute, _MOST_REMEMBERED
        self._rows: dict[tuple[str, str], dict[str, Features]] = {}

    def __call__(self, samples: Sequence[Sample], batch: Batch, again: bool = True) -> dict[str, Features]:
        """For a `batch` of those `samples`, which may be asked for `again`."""
        if not batch["index"].is_cpu or (batch["index"] < 0).any():  # a GPU's memory is dearer than its time
            return self._compute(batch["pixels"])
        keys = [(samples[i].file, samples[i].name) for i in batch["index"].tolist()]
        rows = [self._rows.get(key) for key in keys]
        if new := [i for i, row in enumerate(rows) if row is None]:
            found = self._compute({size: x[new] for size, x in batch["pixels"].items()})
            for place, i in enumerate(new):
                rows[i] = row = {name: Features(*(x[place].clone() for x in each)) for name, each in found.items()}
                if again and self._room > 0:
                    self._room -= sum(x.nbytes for each in row.values() for x in each)
                    self._rows[keys[i]] = row
        return default_collate(rows)


def size_for(name: str, multiply_adds: float, args: Sequence[str] = ()) -> int:
    """The size at which that CNN takes about so many for a picture."""
    return _fitting_size(multiply_adds, _multiply_adds(name, 224, args))


def _multiply_adds(name: str, size: int, args: Sequence[str]) -> int:
    net, normalize, _ = models.create_backbone(name, size, args=args)
    return costs.multiply_adds(nn.Sequential(normalize, net).eval().requires_grad_(False), size)


def _fitting_size(multiply_adds: float, at_224: float) -> int:
    """A multiple of 16 px, and 224 at most."""
    return 16 * int(14 * math.sqrt(min(1, multiply_adds / at_224)))


def warm_start(network: Any, source: str | Path) -> None:
    """The student must fit. Each stored projector is taken if it fits too."""
    stored = export.read_start(source)
    export.load_backbone(stored, network.student, network.normalize)
    for name, projector in network.projectors.items():
        own = subset(stored.others, f"projectors.{name}")
        if fits(projector, own):
            load_weights(projector, own)
        else:
            say(f"note: {source} has no matching projector for {name}; it starts afresh")
    parameters.take_what_fits(network, stored.others, str(source), besides=("student", "normalize", "projectors"))


# The matrix with which PHI-S spreads variance evenly over the channels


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


# A closed-form start for linear projectors, so that their first gradients do not wreck a pretrained student

# The penalty, as a multiple of the features' mean sum of squares. A weaker one fits the training pictures so well
# that the student has little left to learn from them.
_STRENGTH = 3.0


@torch.no_grad()
def start_by_ridge(run: Run, model: nn.Module, targets: Any, samples: Sequence[Sample]) -> None:
    """Calibrate `targets`, and fit each projector to them, in one pass over the centre crops of `samples`."""
    network: Any = unwrap(model)
    size = network.blueprint.image_size
    ridges = {(name, kind): _Ridge() for name in targets.teachers for kind in ("cls", "patch")}
    seen = []  # what the projectors read: the student's last level
    first = next(iter(network.projectors.values()))
    with first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][-1])):
        for batch in run.batches(ImageSet(samples, evaluation.CentreCrops([size, *targets.sizes]))):
            real = batch["index"] >= 0  # not a stand-in
            model.eval()(batch["pixels"][size])
            student = seen.pop()
            for name, wanted in targets.of_centres(samples, batch).items():
                targets.cls[name].observe(wanted.cls[real])
                targets.patch[name].observe(wanted.patch[real])
                # The projector resizes its output. Resizing is linear, so it may as well come first.
                patch = student.patch.permute(0, 3, 1, 2).float()
                patch = F.interpolate(patch, wanted.patch.shape[1:3], mode="bilinear")
                ridges[name, "cls"].add(student.cls[real], wanted.cls[real])
                ridges[name, "patch"].add(patch.permute(0, 2, 3, 1)[real], wanted.patch[real])
    targets.update(momentum=1.0)
    stored = weights(model)
    for (name, kind), ridge in ridges.items():
        # The fit is to raw features, as the statistics were not known yet. Standardising is affine, so it can follow.
        standardize = getattr(targets, kind)[name]
        weight, bias = (x.to(run.accelerator.device) for x in ridge.solve())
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


# The export

_PROJECTOR_SNIPPET = """\
import timm
from PIL import Image

model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
embedding = model(transform(Image.open(photo).convert("RGB"))[None])  # the head is a projector, not a classifier
"""


def choose_head(
    run: Run,
    model: nn.Module,
    splits: Splits,
    known: Mapping[str, Tensor] | None = None,
    val: Mapping[str, Tensor] | None = None,
) -> Head:
    """For --embedding auto. `known` and `val` are the backbone's rows for the probe set and `splits.val`."""
    network: Any = unwrap(model)
    most, training = vars(run.cfg)["probe_samples"], model.training

    def embed(samples: Sequence[Sample]) -> dict[str, Tensor]:
        size = network.blueprint.image_size
        return evaluation.embed(run, lambda x: model(x, project=False)[0], size, samples, splits.classes)

    sync_buffers(model.eval())
    if splits.labels_choose:
        known, val = known or embed(splits.probe_set(most)), val or embed(splits.val)
    enough = min(len(splits.train), most, embedding.MOST_ROWS)
    pictures = known if known and len(splits.probe_set(most)) >= enough else embed(spread(splits.train, enough))
    model.train(training)
    trained = weights(model)
    projectors = {name: trained[f"projectors.{name}.cls.weight"].cpu() for name in network.projectors}
    labelled = (known, val) if splits.labels_choose else ()
    return on_main(lambda: embedding.choose(pictures["embedding"], projectors, *labelled))


def export_model(
    run: Run, model: nn.Module, network: Any, targets: Any, val: Sequence[Sample], head: Head | None
) -> None:
    """The student for anyone, checked against the live one. Beside it lie the projectors and the statistics."""

    def embedder(pixels: Tensor) -> Tensor:
        features = model(pixels, project=False)[0]
        return head(features) if head else features

    trained = weights(model)
    net, projector, last = subset(trained, "student"), None, head
    if head:
        say(f"the embedding has {len(head.bias)} numbers: {head.name}")
    if network.embeds_through_projector:  # the teachers' class projectors, one after the other
        layers = [subset(trained, f"projectors.{name}.cls") for name in targets.teachers]
        last = Head(torch.cat([x["weight"] for x in layers]), torch.cat([x["bias"] for x in layers]))
    if last:
        layer, shape = find_head(network)
        net |= {f"{layer}.weight": last.weight.reshape(-1, *shape[1:]).contiguous(), f"{layer}.bias": last.bias}
        projector = export.Projector(layer, len(last.bias))
    card = export.Card(network.blueprint, network.normalize, projector=projector)
    others = export.around(trained, "student") | prefixed(weights(targets), "targets")
    export.write_encoder(run, card, net, others, model=model, embedder=embedder, val=val)


def find_head(network: Any) -> tuple[str, torch.Size]:
    """The name of the layer in which timm's model can hold a linear map, and its weight's shape for one output."""
    import timm

    blueprint = network.blueprint
    headed = timm.create_model(blueprint.architecture, num_classes=1, **blueprint.model_args).state_dict()
    added = sorted(headed.keys() - set(map(plain_name, network.student.state_dict())))
    layer = added[0].removesuffix(".bias") if added else ""
    if added != [f"{layer}.bias", f"{layer}.weight"]:
        raise UsageError(
            f"{blueprint.architecture} does not end in one linear layer, so it cannot hold a projector. "
            "Use --embedding backbone, or another student."
        )
    return layer, headed[f"{layer}.weight"].shape


def load_export(folder: Path, network: Any, targets: Any) -> Head | None:
    """The reverse of `export_model`."""
    card, stored = export.read(folder)
    export.load_backbone(stored, network.student, network.normalize)
    own = {name: x for name, x in stored.others.items() if not name.startswith("targets.")}
    load_weights(network, weights(network) | own)
    load_weights(targets, subset(stored.others, "targets"))
    if not card.projector or network.embeds_through_projector:
        return None
    layer = subset(stored.net, card.projector.layer)
    return Head(layer["weight"].flatten(1), layer["bias"])


def write_model_card(
    run: Run, network: Any, head: Head | None, metrics: Mapping[str, float], sources: Sequence[str | None]
) -> None:
    blueprint = network.blueprint
    teachers = ", ".join(network.projectors)
    summary = f"An image encoder for {blueprint.image_size} px, distilled with plainloop from {teachers}."
    if head:
        summary += f" Its embedding is a map onto {head.name}."
    snippet = _PROJECTOR_SNIPPET if head or network.embeds_through_projector else export.ENCODER_SNIPPET
    outputs.write_model_card(run, blueprint.architecture, summary, metrics, export.with_scale(snippet), sources=sources)


def predict(run: Run, source: str) -> None:
    samples = read_source(source, IMAGE_EXTENSIONS, cfg=run.cfg)
    encoder, blueprint = export.open_encoder(run)
    evaluation.write_predictions(run, samples, evaluation.embed(run, encoder, blueprint.image_size, samples))


# The student beside its alternatives: the downloads that a user could take instead, and its teachers

_STUDENT = "this student"  # like a download's name it has a space, which no teacher's short name has
_BASELINE = "baseline/"  # before the name of an alternative's embeddings, and of their score
# The best that we have measured at up to 0.2 G multiply-adds. Below that size, it is not worth its parameters.
_RIVAL, _RIVAL_MODEL, _RIVAL_FROM = "the MobileNetV3 download", "timm/mobilenetv3_large_100.ra_in1k", 64
_RIVAL_MULTIPLY_ADDS = 215e6  # at 224 px


class Download(NamedTuple):
    model: nn.Module
    size: int


def load_downloads(run: Run, name: str, size: int, args: Sequence[str]) -> dict[str, Download]:
    """The student with timm's own weights, if it has any; and the rival, at the size at which it costs as much."""
    import timm

    def load(name: str, size: int, args: Sequence[str] = ()) -> Download | None:
        try:
            net, normalize, _ = models.create_backbone(name, size, pretrained=True, args=args)
            loaded = True
        except UsageError:
            loaded = False
        if not all(gather_objects(loaded)):
            say(f"note: the pretrained weights of {name} cannot be loaded, so the run is not compared with them")
            return None
        return Download(nn.Sequential(normalize, net).eval().requires_grad_(False).to(run.accelerator.device), size)

    # Arguments make it another model, unless the run itself starts from those weights.
    published = not args and ("/" in name or timm.is_model_pretrained(name.split(".")[0]))
    found = {}
    if published or models.starts_pretrained(name, vars(run.cfg)["pretrained"]):
        found[DOWNLOAD] = load(name, size, args)
    rival_size = _fitting_size(_multiply_adds(name, size, args), _RIVAL_MULTIPLY_ADDS)
    if rival_size >= _RIVAL_FROM and not name.endswith(_RIVAL_MODEL.removeprefix("timm/")):
        found[_RIVAL] = load(_RIVAL_MODEL, rival_size)
    return {name: download for name, download in found.items() if download}


def baseline_embeddings(
    downloads: Mapping[str, Download], pixels: Mapping[int, Tensor], raw: Mapping[str, Features]
) -> dict[str, Tensor]:
    """Further columns for `Run.collect`. `raw` is what the teachers made of the same pictures."""
    found = {name: model(pixels[size]) for name, (model, size) in downloads.items()}
    found |= {name: features.cls for name, features in raw.items()}
    return {_BASELINE + name: x for name, x in found.items()}


def score_baselines(
    run: Run, samples: Sequence[Sample], known: Mapping[str, Tensor], val: Mapping[str, Tensor]
) -> dict[str, float]:
    """The `knn_top1` of each of those columns that the rows have, under the column's name."""
    scores = {}
    for column in known:
        if column.startswith(_BASELINE):
            its_known, its_val = ({**rows, "embedding": rows[column]} for rows in (known, val))
            scores[column] = evaluation.score_knn(run, samples, its_known, its_val, column.removeprefix(_BASELINE))
    return scores


def split_off_baselines(scores: Mapping[str, float]) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    """The student's own scores, and each baseline's, as `Run.report` takes them."""
    own = {name: x for name, x in scores.items() if not name.startswith(_BASELINE)}
    return own, {name.removeprefix(_BASELINE): {"knn_top1": x} for name, x in scores.items() if name not in own}


def compare_costs(run: Run, teachers: Mapping[str, Teacher], metrics: Mapping[str, float]) -> None:
    """After the export, when the teachers have done their work: what each model scores and costs."""
    encoder, blueprint = export.load_encoder(run.export_dir)
    size, scored = blueprint.image_size, run.results["baselines"]
    candidates = {_STUDENT: (encoder, size)}
    if DOWNLOAD in scored:  # a cost does not depend on the weights
        headless: Any = export.load_encoder(run.export_dir)[0]
        if headless[1].num_classes:
            headless[1].reset_classifier(0)
        candidates[DOWNLOAD] = headless, size
    if _RIVAL in scored:
        size = _fitting_size(costs.multiply_adds(candidates.get(DOWNLOAD, (encoder,))[0], size), _RIVAL_MULTIPLY_ADDS)
        net, normalize, _ = models.create_backbone(_RIVAL_MODEL.removeprefix("timm/"), size)
        candidates[_RIVAL] = nn.Sequential(normalize, net), size
    candidates |= {name: (teacher.float(), teacher.size) for name, teacher in teachers.items()}
    costs.compare(run, candidates, run.results["baselines"] | {_STUDENT: metrics})


@torch.no_grad()
def patch_figure(run: Run, network: Any, targets: Any, samples: Sequence[Sample]) -> Figure:
    """For a few samples, each teacher's patches beside the student's prediction of them."""
    size = network.blueprint.image_size
    chosen, batch = figures.examples(samples, evaluation.CentreCrops([size, *targets.sizes]))
    pixels = {side: x.to(run.accelerator.device) for side, x in batch["pixels"].items()}
    _, predictions = network.eval()(pixels[size])

    largest = map(figures.as_image, pixels[max(pixels)])
    columns = {"picture": [figures.picture(x, name=sample.name) for x, sample in zip(largest, chosen, strict=True)]}
    left_out = []
    for name, wanted, predicted in zip(targets.teachers, targets(targets.raw(pixels)), predictions, strict=True):
        if wanted.patch.shape[1] == 1:
            left_out.append(name)
        else:
            columns[name], columns[f"student as {name}"] = _principal_colours(wanted.patch, predicted.patch)
    caption = (
        "The three directions in which a teacher's patches differ most within each picture, as red, green and blue. "
        "A good student shows the same pattern."
    )
    if left_out:
        caption += f" Left out, with only one patch at this size: {', '.join(left_out)}."
    return Figure("Patch features", caption, table(list(columns), zip(*columns.values(), strict=True), "pictures"))


def _principal_colours(target: Tensor, predicted: Tensor) -> list[list[Any]]:
    """Pictures of both, [images, rows, columns, channels], along each target's three principal axes."""
    target, predicted = ((x - x.mean(dim=(1, 2), keepdim=True)).float().cpu() for x in (target, predicted))
    axes = F.pad(torch.linalg.svd(target.flatten(1, 2), full_matrices=False).Vh.mT, [0, 3])[:, None, :, :3]
    pictures = []
    for x in (target @ axes, predicted @ axes):
        scale = x.square().mean(dim=(1, 2, 3), keepdim=True).sqrt().clamp_min(1e-6)
        colours = (255 * (1.5 * x / scale).sigmoid()).to(torch.uint8)
        pictures.append([figures.picture(figures.as_image(grid.permute(2, 0, 1))) for grid in colours])
    return pictures
