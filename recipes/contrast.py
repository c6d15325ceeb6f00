"""Opening what a contrastive run has left. `model` is the script's `Encoder`."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.checkpoint import read_weights
from common.errors import UsageError
from common.exports import export_folder, read_part
from common.logs import say
from common.run import Run
from common.run.report import Figure, as_image, chart, picture, table, tag
from common.state import fits, load_weights, subset, unsharded
from readers.samples import Sample
from readers.splits import Splits
from recipes.reiqa import QualityModel, Viewer
from recipes.vision.evaluation import collapse_measures, embed, probe
from recipes.vision.export import load_encoder, read_encoder
from recipes.vision.figures import examples, neighbours, thumbnail
from recipes.vision.models import Normalize

# Two half-width networks inside one timm CNN, one for brightness and one for colour.
#
# Splitting every convolution into two groups leaves two networks that never meet, with their
# features side by side. Written out with zeros between the groups, they are an ordinary timm model
# again, so the export needs no code of ours.


RGB_TO_YDBDR = torch.tensor([[0.299, 0.587, 0.114], [-0.45, -0.883, 1.333], [-1.333, 1.116, 0.217]])
_MEAN, _STD = torch.tensor([0.457, -0.082, -0.052]), torch.tensor([0.5, 1.331, 1.333])
# From centred RGB to normalised (Y, 0, Db, Dr): two input channels for each half. It has no offset,
# so it folds into the first convolution exactly, zero padding included.
_TO_HALVES = torch.eye(4)[:, [0, 2, 3]] @ (RGB_TO_YDBDR / _STD[:, None])


class Halves(nn.Module):
    """Splits `model` in place. As a module, it takes the output of `normalize` to the split model's input."""

    matrix: Tensor

    def __init__(self, model: nn.Module, image_size: int) -> None:
        super().__init__()
        self.register_buffer("matrix", _TO_HALVES.clone(), persistent=False)
        self._split: dict[str, bool] = {}  # weight names, and whether that layer reads pixels
        try:
            for name, layer in model.named_modules():
                if isinstance(layer, nn.Conv2d) and layer.groups == 1:
                    self._split[f"{name}.weight"] = layer.in_channels == 3
                    layer.weight = nn.Parameter(self._diagonal(layer.weight.detach(), layer.in_channels == 3))
                    layer.groups, layer.in_channels = 2, 2 * layer.weight.shape[1]
            apart = _halves_are_apart(model, image_size)
        except (RuntimeError, AssertionError):
            apart = False
        if not apart:
            raise UsageError(
                f"{type(model).__name__} mixes its channels outside convolutions, so it cannot be halved for "
                "brightness and colour. Choose a ResNet or a similar CNN as the backbone."
            )

    @staticmethod
    def normalize() -> Normalize:
        return Normalize((RGB_TO_YDBDR.inverse() @ _MEAN).tolist(), [1, 1, 1], channels_last=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.einsum("oc,nchw->nohw", self.matrix, x).contiguous()

    def joined(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The weights of the ordinary RGB model that computes the same features."""
        result = dict(weights)
        for name, reads_pixels in self._split.items():
            first, second = weights[name].chunk(2)
            dense = torch.cat([torch.cat([first, 0 * first], dim=1), torch.cat([0 * second, second], dim=1)])
            result[name] = torch.einsum("oihw,ic->ochw", dense, _TO_HALVES).contiguous() if reads_pixels else dense
        return result

    def parted(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The reverse of `joined`."""
        return {k: self._diagonal(x, self._split[k]) if k in self._split else x for k, x in weights.items()}

    @staticmethod
    def _diagonal(dense: Tensor, reads_pixels: bool) -> Tensor:
        if reads_pixels:
            dense = torch.einsum("ochw,ci->oihw", dense, _TO_HALVES.pinverse())
        first, second = dense.chunk(2)
        return torch.cat([first.chunk(2, dim=1)[0], second.chunk(2, dim=1)[1]]).contiguous()


def _halves_are_apart(model: nn.Module, size: int) -> bool:
    """Poison the colour input. NaN spreads along every path, even one whose weight is still zero."""
    x = torch.zeros(1, 4, size, size)
    x[:, 2:] = torch.nan
    with torch.no_grad():
        brightness, colour = model.eval()(x).chunk(2, dim=1)
    model.train()
    return bool(brightness.isfinite().all() and colour.isnan().all())


# MoCo v3's LARS, which PyTorch lacks.


class LARS(torch.optim.Optimizer):
    """SGD with momentum, in which each weight matrix's step is scaled to the matrix's own norm."""

    _step_supports_amp_scaling = True  # like a fused optimizer, it skips a step when `found_inf` is set

    def __init__(self, parameters: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        skip = getattr(self, "found_inf", torch.tensor(0)) != 0
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                update = p.grad
                if p.ndim > 1:
                    update = update + group["weight_decay"] * p
                    size, step = unsharded(p.norm()), unsharded(update.norm())
                    update = update * torch.where((size > 0) & (step > 0), 0.001 * size / step, 1.0)
                if "velocity" not in self.state[p]:
                    self.state[p]["velocity"] = torch.zeros_like(p)
                velocity = self.state[p]["velocity"]
                velocity.copy_(torch.where(skip, velocity, update.add(velocity, alpha=0.9)))
                p.sub_(velocity * ~skip, alpha=group["lr"])


# The report's figures for contrastive runs.


_MOST_POINTS = 2000


def pairs(samples: Sequence[Sample], view: Any) -> Figure:
    """`view` is a transform whose `finish` turns a batch into views, each with `view.pairs` rows a picture."""
    chosen, batch = examples(samples, view)
    views = [x.unflatten(0, (len(chosen), -1)) for x in view.finish(batch)]
    rows = []
    for i, sample in enumerate(chosen):
        shown = torch.linspace(0, view.pairs - 1, min(4, view.pairs)).long()
        rows.append([thumbnail(sample), *(picture(as_image(x[i, j])) for j in shown for x in views)])
    names = [f"pair {j + 1}, {side}" for j in range(min(4, view.pairs)) for side in ("query", "key")[: len(views)]]
    caption = "Training pictures, and the views of each that the encoder has to match."
    return Figure("Augmented pairs", caption, table(["picture", *names], rows, "pictures"))


def ratings(true: Sequence[float], predicted: Sequence[float]) -> Figure:
    points = list(zip(true, predicted, strict=True))[:: 1 + len(true) // _MOST_POINTS]
    scatter = chart("predicted (up) against true (across)", {"true, predicted": points}, lines=False)
    body = tag("div", scatter, style="max-width:560px")
    return Figure("Predicted and true quality", "One point for each rated validation picture.", body)


# Judging an encoder by whatever the data has: labels, ratings or neither. `cfg` is the script's.


def evaluate(
    cfg: Any, run: Run, viewer: Viewer, size: int, splits: Splits, quality: QualityModel, final: bool = False
) -> dict[str, float]:
    val = embed(run, viewer.embedder, size, splits.val, splits.classes)
    metrics = quality.score(run, viewer, splits, cfg.probe_samples) if splits.rated else {}
    if splits.labelled or (final and splits.has_classes):  # the export keeps the linear probe
        known = embed(run, viewer.embedder, size, splits.probe_set(cfg.probe_samples), splits.classes)
        scores = probe(run, known, val, linear=final, classes=splits.classes)
        metrics |= scores if splits.labelled else {}
    if final:
        run.illustrate(lambda: neighbours(splits.val, val))
    if final and splits.rated:
        run.illustrate(lambda: ratings(*quality.scored))
    metrics |= collapse_measures(val["embedding"])
    caveat = "Without labels or ratings, only collapse was checked, not how useful the embedding is."
    run.note_evidence(
        "effective_rank", val["embedding"], lambda x: collapse_measures(x)["effective_rank"], caveat=caveat
    )
    if run.step and len(val["embedding"]) >= 8 and (metrics["spread"] < 0.01 or metrics["effective_rank"] < 2):
        say("warning: the features have collapsed: pictures get much the same embedding. Lower --lr or augment less.")
    return metrics


def advise(cfg: Any, run: Run, splits: Splits) -> None:
    if run.accelerator.device.type == "cuda":
        config = "reiqa" if splits.rated else cfg.method
    else:
        config = "cpu_reiqa" if splits.rated else "cpu"
    hint = ""
    if cfg.pretrained:
        hint = "" if cfg.fixed_batch_norm else "Add --fixed_batch_norm. "
        hint += (
            "To improve a pretrained model on few pictures, prefer train_distill.py with configs/distill/adapt.yaml."
        )
    run.advise(config=f"configs/contrast/{config}.yaml", if_worse=hint)


def open_export(run: Run) -> tuple[Viewer, int]:
    encoder, blueprint = load_encoder(run.dir / "model")
    return Viewer(encoder.to(run.accelerator.device), blueprint.tile), blueprint.image_size


def warm_start(model: Any, path: Path) -> None:
    """The backbone must fit. A checkpoint also has heads, which are taken if they fit too."""
    stored = read_weights(path)
    if stored and fits(model, stored):
        load_weights(model, stored)
        return
    if stored:
        backbone = subset(stored, "backbone") or subset(stored, "student")  # a distillation run has the latter
        normalize = subset(stored, "normalize")
    else:
        backbone, normalize = read_encoder(path)
        if model.halves:
            backbone = model.halves.parted(backbone)
        _take_imported_heads(model, export_folder(path) / "heads.safetensors")
    load_weights(model.backbone, backbone)
    load_weights(model.normalize, normalize)


def _take_imported_heads(model: Any, file: Path) -> None:
    stored = read_part(file) if file.is_file() else {}
    for name in sorted({key.split(".")[0] for key in stored}):
        if hasattr(model, name) and fits(getattr(model, name), subset(stored, name)):
            load_weights(getattr(model, name), subset(stored, name))
        else:
            say(f"note: the {name} in {file} do not fit this method, and are left out")
