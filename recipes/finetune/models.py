"""Muon (Jordan et al., 2024) for convolutions too. PyTorch's takes only matrices, and timm's computes in bf16."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.checkpoint import read_weights
from common.errors import UsageError, explained
from common.exports import (
    VERSION_KEY,
    WEIGHTS,
    export_folder,
    is_model_folder,
    read_config,
    read_export,
    read_part,
    write_part,
)
from common.logs import say
from common.orders import Batch
from common.ranks import on_main
from common.run import Run
from common.run.outputs import model_settings, write_export, write_model_card
from common.state import fits, like, load_weights, plain_name, subset, unsharded, weights
from readers.images import ImageSet
from readers.samples import Sample
from readers.splits import spread
from recipes.finetune.legend import IGNORED, Legend
from recipes.finetune.segmentation import MaskedCrop, MaskSet
from recipes.hub import model_config
from recipes.vision.classifier import Card, save_classifier
from recipes.vision.evaluation import fit_probe
from recipes.vision.mixtures import apply_changes, hide_from_timm
from recipes.vision.models import Crop, build_timm, read_timm_config, source_crop, timm_config

# A fine-tuned model on disk. `model` is the script's `Classifier` or `Segmenter`.
#
# A classifier is a timm model. A segmenter is a headless timm model, with its own layers in a file beside that.


_HEAD = "segmenter.safetensors"
_PIPELINE = """\
from transformers import pipeline

label = pipeline("image-classification", folder)(photo)[0]["label"]
"""
_OURS = """\
from PIL import Image
from train_finetune import load_model  # `plainloop copy finetune .` puts it here

model = load_model(folder)
pixels = model.card.view(Image.open(photo).convert("RGB"))["pixels"]
"""
_MIXTURE = _OURS + "label = model.card.labels[model(pixels[None])[0].argmax()]\n"
_SEGMENTER = (
    _OURS
    + "classes = model(pixels[None])[0].argmax(dim=1)[0]  # of the centre, as positions in model.legend.names\n"
    + "# For whole pictures at their own size: python train_finetune.py --output_dir RUN --predict PHOTOS\n"
)


def write_model(folder: Path, model: Any, trained: Mapping[str, Tensor]) -> None:
    """Call it on all ranks."""
    on_main(lambda: _write(folder, model, trained))


def _write(folder: Path, model: Any, trained: Mapping[str, Tensor]) -> None:
    card = model.card
    if not model.legend:
        save_classifier(folder, card, subset(trained, "net"))
        return
    folder.mkdir(exist_ok=True)
    write_part(folder / _HEAD, {name: x for name, x in trained.items() if not name.startswith(("net.", "normalize."))})
    config = timm_config(card.blueprint, card.normalize) | {"plainloop": dict(card.changes)}
    config |= {"plainloop_masks": asdict(model.legend), "plainloop_settings": dict(card.settings)}
    write_export(folder, hide_from_timm(config), subset(trained, "net"))


def read_model(folder: Path) -> tuple[Any, Card, Legend | None, dict[str, Tensor]]:
    """The untrained timm model, what it is, and all weights under the names that a checkpoint gives them."""
    with explained(f"cannot read the model in {folder}", "Give the model folder of a finished run."):
        config, backbone = read_export(folder)
        blueprint, normalize = read_timm_config(config)
        legend = Legend(**config["plainloop_masks"]) if "plainloop_masks" in config else None
        crop_pct, *resizing = (config["pretrained_cfg"][name] for name in Crop._fields)
        changes, settings = config.get("plainloop", {}), config.get("plainloop_settings", {})
        card = Card(blueprint, normalize, crop_pct, config.get("label_names", []), changes, settings, *resizing)
        net = card.build()
        apply_changes(net, changes, backbone)
    stored = {f"net.{name}": x for name, x in backbone.items()}
    stored |= {f"normalize.{name}": x for name, x in normalize.state_dict().items()}
    if legend:
        return net, replace(card, labels=legend.names), legend, stored | read_part(folder / _HEAD)
    return net, card, None, stored


def write_card(run: Run, model: Any, metrics: Mapping[str, float]) -> None:
    cfg: Any = run.cfg
    card, how = model.card, "a linear probe" if cfg.mode == "probe" else "fine-tuned"
    kind, snippet = (
        ("segmenter", _SEGMENTER) if model.legend else ("classifier", _MIXTURE if card.changes else _PIPELINE)
    )
    about = f"A {kind} for {len(card.labels)} classes at {card.blueprint.image_size} px: {how}, made with plainloop."
    library, sources = "timm" if snippet == _PIPELINE else "plainloop", [cfg.model if cfg.pretrained else None]
    described = card.blueprint.architecture, about, metrics, snippet, library
    on_main(lambda: write_model_card(run.dir / "model", *described, run=run, sources=sources))


# Where fine-tuning starts: the pretrained model, and a linear probe on it. `cfg` is the script's.


_MOST_PICTURES = 1000  # whose patches the probe of a segmenter is fitted on


def open_source(cfg: Any, labels: Sequence[str]) -> tuple[Any, Card]:
    """--model with a head for `labels`, or with none for a segmenter; and how it wants its pictures."""
    size, crop = source_crop(cfg.model)
    classes, drop_path = (len(labels) if cfg.task == "classify" else 0), (cfg.drop_path if cfg.mode == "full" else 0)
    remedy = "Check --image_size, --drop_path and --model_args. If it has no published weights, add --pretrained false."
    net, normalize, blueprint = build_timm(
        cfg.model, cfg.image_size or size, classes, cfg.pretrained, drop_path, cfg.model_args, remedy
    )
    if blueprint.tile and cfg.crop_size not in (None, blueprint.tile):
        say(f"note: --crop_size has no effect, because this model takes only squares of {blueprint.tile} px")
    changes = model_config(cfg.model).get("plainloop", {})
    return net, Card(blueprint, normalize, crop.crop_pct, labels, changes, model_settings(cfg), *crop[1:])


def last_layers(net: Any) -> list[nn.Module]:
    """The linear map onto a timm model's classes. A distilled model has two, and averages them."""
    heads = net.get_classifier()
    layers: list[nn.Module] = []
    for head in heads if isinstance(heads, tuple) else [heads]:
        layers += [layer for layer in head.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1:]
    if not layers:
        raise UsageError(f"{type(net).__name__} does not end in a linear layer. Choose another --model.")
    return layers


def layer_depths(model: Any) -> dict[str, int]:
    """For each pretrained parameter, how many layers lie above its own. timm says what belongs to one layer."""
    from timm.models import group_parameters

    new = {p for layer in model.last_layers for p in layer.parameters()}
    layers = group_parameters(model.net, model.net.group_matcher(coarse=False), reverse=True)
    old = {name: layers[name] for name, p in model.net.named_parameters() if p not in new}
    top = max(old.values())
    depths = {f"net.{name}": top - layer for name, layer in old.items()}
    if getattr(model, "decoder", None):  # the probe is then no new layer, but the backbone's top
        depths |= {name: 0 for name, p in model.named_parameters() if p in new}
    return depths


def warm_start(model: Any, path: Path) -> bool:
    """Take the weights of a run or an export. Returns whether its head was among them."""
    folder = export_folder(path)
    config = read_config(folder) if (folder / "config.json").is_file() else {}
    stored = read_weights(path) or read_model(folder)[3]
    load_weights(model.normalize, subset(stored, "normalize"))
    names = config.get("plainloop_masks", {}).get("names") or config.get("label_names")
    if fits(model, stored) and names in (None, list(model.card.labels)) and (names or not config):
        load_weights(model, stored)
        return True
    backbone = subset(stored, "net") or subset(stored, "student") or subset(stored, "backbone")
    own = weights(model.net)
    heads = tuple(f"{name}." for name, layer in model.net.named_modules() if layer in model.last_layers)
    extra = [name for name in backbone if name not in own and not name.startswith(("head", "fc.", "classifier"))]
    kept = {name: backbone[name] for name in [*own, *extra] if name in backbone and not name.startswith(heads)}
    load_weights(model.net, {name: x for name, x in own.items() if name.startswith(heads)} | kept)
    say(f"note: {path} has no head for these classes, so only its backbone is taken")
    return False


def start_from_probe(run: Run, model: Any, network: Any, samples: Sequence[Sample], class_weights: Tensor) -> None:
    """Fit the last layer on frozen features, so that a random head's gradients never reach the backbone."""
    cfg: Any = run.cfg
    say("fitting a linear probe on the frozen features")
    model.eval()
    features, labels = (_pictures if cfg.task == "classify" else _patches)(run, model, network, samples)
    model.train()
    projector = _projector(cfg.init_from or cfg.model) if cfg.task == "classify" else None
    features, labels = features[labels != IGNORED], labels[labels != IGNORED]
    if len(labels.unique()) < 2:
        return
    weight, bias = on_main(lambda: _fit(features, labels, len(class_weights), projector, run.accelerator.device))
    bias = bias + class_weights.cpu().log()  # where weighting the loss would move the optimum
    stored = weights(model)
    for name, layer in network.named_modules():
        if layer in network.last_layers:
            name = plain_name(name)
            stored[f"{name}.weight"] = weight.float().reshape(stored[f"{name}.weight"].shape)
            stored |= {f"{name}.bias": bias.float()} if layer.bias is not None else {}
    load_weights(model, stored)


def _pictures(run: Run, model: Any, network: Any, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    cfg: Any = run.cfg
    pictures = ImageSet(spread(samples, cfg.probe_samples), network.card.view, network.card.labels)
    rows = run.collect(pictures, lambda batch: {"features": model(batch["pixels"])[1].float()})
    return rows["features"], rows["label"]


def _patches(run: Run, model: Any, network: Any, samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    """Some patches of each picture, with the class at their centres."""
    cfg: Any = run.cfg
    chosen = spread(samples, min(_MOST_PICTURES, cfg.probe_samples))
    blueprint = network.card.blueprint
    size = blueprint.image_size
    view = MaskedCrop(size, blueprint.tile or cfg.crop_size or size, zoom=1.0, flip=False, jitter=0.0)

    def some_patches(batch: Batch) -> dict[str, Tensor]:
        features, mask = model(batch["pixels"])[1].float().cpu(), batch["label"].cpu()
        grid, side = features.shape[1], mask.shape[1]
        centres = ((torch.arange(grid) + 0.5) * side / grid).long()
        count = min(grid**2, math.ceil(cfg.probe_samples / len(chosen)))
        seeded = [torch.Generator().manual_seed(index + 1) for index in batch["index"].tolist()]
        cells = torch.stack([torch.randperm(grid**2, generator=generator)[:count] for generator in seeded])
        pictures, rows, columns = torch.arange(len(cells))[:, None], cells // grid, cells % grid
        return {"features": features[pictures, rows, columns], "label": mask[pictures, centres[rows], centres[columns]]}

    rows = run.collect(MaskSet(chosen, view, network.legend), some_patches)
    return rows["features"].flatten(0, 1), rows["label"].flatten()


def _projector(source: str) -> Tensor | None:
    """A student may embed through a linear map onto its teacher. With few labels, that space is the better one."""
    folder = export_folder(source)
    config = read_config(folder) if is_model_folder(source) and (folder / "config.json").is_file() else {}
    layer = config.get("pretrained_cfg", {}).get("classifier")
    if VERSION_KEY not in config or "label_names" in config or not layer:
        return None
    return read_part(folder / WEIGHTS)[f"{layer}.weight"].flatten(1)


def _fit(x: Tensor, labels: Tensor, classes: int, projector: Tensor | None, device: Any) -> tuple[Tensor, Tensor]:
    """A class without an example gets no weights, and the lowest bias. A fit would push it out of training's reach."""
    present, renumbered = labels.unique(return_inverse=True)
    layer = fit_probe((x if projector is None else x @ projector.T).to(device), renumbered.to(device)).as_layer()
    fitted = layer["weight"] if projector is None else layer["weight"] @ projector.double()
    weight = torch.zeros(classes, x.shape[1], dtype=torch.float64).index_copy(0, present, fitted)
    lowest = (x.double().mean(dim=0) @ fitted.T + layer["bias"]).min()
    return weight, lowest.repeat(classes).index_copy(0, present, layer["bias"])


class Muon(torch.optim.AdamW):
    """AdamW, except in the groups marked `orthogonal`. Their layers learn equally fast in every direction."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        skip = getattr(self, "found_inf", torch.tensor(0)) != 0
        for group in self.param_groups:
            for p in group["params"]:
                if group["orthogonal"] and p.grad is not None:
                    self._update(p, p.grad, group, skip)
                    p.grad = None  # so that AdamW passes over it
        return super().step()

    def _update(self, p: Tensor, gradient: Tensor, group: dict[str, Any], skip: Tensor) -> None:
        if not self.state[p]:  # AdamW loads no state that lacks a step
            self.state[p] = {"step": torch.zeros((), device=p.device), "exp_avg": torch.zeros_like(p)}
        momentum = self.state[p]["exp_avg"]
        momentum.copy_(torch.where(skip, momentum, momentum.lerp(gradient, 0.1)))
        direction = _orthogonalized(unsharded(gradient.lerp(momentum, 0.9)).flatten(1))
        # Its elements are then about as large as AdamW's, so that one --lr serves both.
        update = like(p, 0.3 * math.sqrt(max(direction.shape)) * direction.reshape(p.shape))
        p.copy_(torch.where(skip, p, p - group["lr"] * (update + group["weight_decay"] * p)))


def _orthogonalized(x: Tensor) -> Tensor:
    """`x` with its singular values moved close to 1, by five Newton-Schulz steps."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalized(x.T).T
    x = x / x.norm().clamp_min(1e-12)
    identity = torch.eye(len(x), device=x.device)
    for steps in (2, 3):  # on the small Gram matrix, which is taken afresh once so that rounding does not build up
        gram, total = x @ x.T, identity
        for _ in range(steps):
            factor = 3.4445 * identity - 4.775 * gram + 2.0315 * gram @ gram
            gram, total = factor @ gram @ factor, factor @ total
        x = total @ x
    return x
