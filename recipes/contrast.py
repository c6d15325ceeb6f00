"""What train_contrast.py needs beside its mathematics: CMC's halves, LARS, its start, its scores and its export.

`network` is the script's `Encoder`, and `model` the same as Accelerate has prepared it.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.checkpoint import Checkpoint
from common.errors import UsageError
from common.exports import find_start
from common.logs import say
from common.ranks import concatenate, on_main
from common.run import Run, outputs, parameters
from common.run.report import Figure, chart, table, tag
from common.state import fits, load_weights, subset, unsharded, weights
from readers.images import IMAGE_EXTENSIONS
from readers.samples import Sample
from readers.sources import read_source
from readers.splits import Splits, load_validation
from recipes.reiqa import QualityModel, Viewer
from recipes.vision import evaluation, export, figures
from recipes.vision.models import Blueprint, Normalize

# Two half-width networks inside one timm CNN, one for brightness and one for colour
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
        """The reverse of `joined`. Weights that are in halves already, as a checkpoint's, stay as they are."""
        if not any(self._split.get(name) and x.shape[1] == 3 for name, x in weights.items()):
            return dict(weights)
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


# MoCo v3's LARS, which PyTorch lacks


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


# Before training


def warm_start(network: Any, source: str | Path) -> None:
    """The backbone must fit. A checkpoint or an imported model also has heads, which are taken if they fit too."""
    stored = export.read_start(source)
    if network.halves:
        stored = replace(stored, net=network.halves.parted(stored.net))
    export.load_backbone(stored, network.backbone, network.normalize)
    absent, heads = [], ("heads", "predictors", "jigsaw_heads", "jigsaw_joins")
    parameters.take_what_fits(network, stored.others, str(source), besides=("backbone", "normalize", *heads))
    for name in heads:
        part, own = getattr(network, name), subset(stored.others, name)
        if fits(part, own):
            load_weights(part, own)
        elif own:
            say(f"note: the {name} in {source} do not fit this method, and are left out")
        else:
            absent.append(name)
    if absent:
        note = f"note: {source} has no {' or '.join(absent)}, so they start afresh"
        if stored.card and not stored.others:
            note += ". A contrastive run keeps them only in its checkpoints: use --init_from RUN/checkpoints/step-N"
        say(note)


def backbone_of(source: str | Path) -> dict[str, Any]:
    """The settings that build the backbone which --init_from names, as far as it tells."""
    start = find_start(source)
    if isinstance(start, Checkpoint):
        stored = start.manifest["settings"]
        names = ("backbone", "backbone_args", "image_size", "small_stem") if "backbone" in stored else ()
        return {name: stored[name] for name in names}
    built = export.read(start)[0].blueprint
    args = [f"{key}={json.dumps(value)}" for key, value in built.model_args.items() if key != "img_size"]
    return {"backbone": built.architecture, "backbone_args": args, "image_size": built.image_size, "small_stem": False}


# Scores and figures

_MOST_POINTS = 2000
_COLLAPSED = {"spread": 0.01, "effective_rank": 2}  # less than that
_SETTLED = 100  # updates, after which batch norm's running statistics no longer lag behind the weights


def score(
    run: Run,
    embedder: export.Embedder,
    blueprint: Blueprint,
    splits: Splits,
    quality: QualityModel,
    most: int,
    final: bool = False,
) -> dict[str, float]:
    """By whatever the data has: ratings, labels or neither. Probes are fitted on at `most` so many of `train`."""
    val = evaluation.embed(run, embedder, blueprint.image_size, splits.val, splits.classes)
    metrics = quality.score(run, Viewer(embedder, blueprint.tile), splits, most) if splits.rated else {}
    if evaluation.needs_probes(splits, final):
        known = evaluation.embed(run, embedder, blueprint.image_size, splits.probe_set(most), splits.classes)
        metrics |= evaluation.score_probes(run, splits, known, val, final)
    if final:
        run.illustrate(lambda: figures.neighbours(splits.val, val))
    if final and splits.rated:
        run.illustrate(lambda: _ratings_figure(*quality.scored))

    metrics |= evaluation.collapse_measures(val["embedding"])
    caveat = "Without labels or ratings, only collapse was checked, not how useful the embedding is."
    run.note_caveat("effective_rank", caveat)
    return metrics


def stop_if_collapsed(run: Run, metrics: Mapping[str, float], pictures: int, queries: Tensor) -> None:
    """`metrics` are of so many validation `pictures`, and `queries` this rank's latest: [modalities, images, width].

    Low measures alone prove nothing. The pictures may be alike, and a young network's batch norm may hide their
    differences in evaluation. So the measures must have halved since step 0, or the queries must be alike too.
    """
    everyone = concatenate(queries.detach(), dim=1)[0][0]
    low = [name for name, limit in _COLLAPSED.items() if pictures >= 8 and metrics[name] < limit]
    initial = run.results["initial"]
    fallen = run.step >= _SETTLED and any(metrics[name] < (initial.get(name) or 0) / 2 for name in low)
    alike = len(everyone) > 1 and evaluation.collapse_measures(everyone.cpu())["spread"] < 1e-3
    if on_main(lambda: fallen or bool(low and alike)):
        run.collapsed("the features have collapsed: pictures get much the same embedding. Lower --lr or augment less.")


def pairs_figure(samples: Sequence[Sample], view: Any) -> Figure:
    """`view` is a transform whose `finish` turns a batch into views, each with `view.pairs` rows a picture."""
    chosen, batch = figures.examples(samples, view)
    views = [x.unflatten(0, (len(chosen), -1)) for x in view.finish(batch)]
    shown = torch.linspace(0, view.pairs - 1, min(4, view.pairs)).long()
    rows = []
    for i, sample in enumerate(chosen):
        pictures = [figures.picture(figures.as_image(x[i, pair])) for pair in shown for x in views]
        rows.append([figures.thumbnail(sample), *pictures])
    names = [f"pair {j + 1}, {side}" for j in range(len(shown)) for side in ("query", "key")[: len(views)]]
    caption = "Training pictures, and the views of each that the encoder has to match."
    return Figure("Augmented pairs", caption, table(["picture", *names], rows, "pictures"))


def _ratings_figure(true: Sequence[float], predicted: Sequence[float]) -> Figure:
    points = list(zip(true, predicted, strict=True))[:: 1 + len(true) // _MOST_POINTS]
    scatter = chart("predicted (up) against true (across)", {"true, predicted": points}, lines=False)
    body = tag("div", scatter, style="max-width:560px")
    return Figure("Predicted and true quality", "One point for each rated picture that was scored.", body)


# The export


def export_model(run: Run, model: nn.Module, network: Any, val: Sequence[Sample]) -> nn.Module:
    """Write the backbone as an ordinary timm model, and return it as read back and checked against the live one."""
    backbone = subset(weights(model), "backbone")
    if network.halves:
        backbone = network.halves.joined(backbone)
    card = export.Card(network.blueprint, network.normalize)
    return export.write_encoder(run, card, backbone, model=model, embedder=embedder_of(model), val=val)


def embedder_of(model: nn.Module) -> export.Embedder:
    return lambda pixels: model([pixels], output="features")[0]


def score_export(run: Run, splits: Splits, quality: QualityModel, most: int) -> dict[str, float]:
    """For --eval_only: on --val_data, or else on what the run's final scores were of."""
    if (
        run.cfg.val_data
        and splits.test
        and splits.test[0].file != load_validation(run.cfg, IMAGE_EXTENSIONS, list)[0].file
    ):
        splits = replace(splits, test=splits.test[:0])  # it is that of --data
    return score(run, *export.open_encoder(run), splits.for_verdict(), quality, most, final=True)


def write_model_card(
    run: Run, blueprint: Blueprint, method: str, metrics: Mapping[str, float], sources: Sequence[str | None]
) -> None:
    summary = f"An image encoder for {blueprint.image_size} px, pre-trained with plainloop's {method}."
    snippet = export.with_scale(export.ENCODER_SNIPPET)
    outputs.write_model_card(run, blueprint.architecture, summary, metrics, snippet, sources=sources)


def predict(run: Run, source: str, quality: QualityModel) -> None:
    samples = read_source(source, IMAGE_EXTENSIONS, cfg=run.cfg)
    embedder, blueprint = export.open_encoder(run)
    rows = evaluation.embed(run, embedder, blueprint.image_size, samples)
    columns = {}
    if quality.loaded:
        readable = [samples[i] for i in rows["index"].tolist()]
        columns["score"] = quality.predict(run, Viewer(embedder, blueprint.tile), readable)
    evaluation.write_predictions(run, samples, rows, **columns)
