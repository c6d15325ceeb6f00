"""A pretrained model on its way through fine-tuning: opening it, its probe, layers, export and predictions.

`network` is the script's `Classifier` or `Segmenter`, and `model` the same as Accelerate has prepared it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.errors import UsageError, explained
from common.exports import VERSION_KEY, WEIGHTS, export_folder, is_model_folder, read_config, read_part
from common.logs import say
from common.orders import Batch
from common.ranks import on_main
from common.run import Run, outputs
from common.state import fits, load_weights, plain_name, prefixed, subset, unwrap, weights
from readers.images import IMAGE_EXTENSIONS, ImageSet
from readers.samples import Sample
from readers.sources import read_source
from readers.splits import spread
from recipes.finetune.legend import IGNORED
from recipes.finetune.segmentation import MaskedCrop, MaskSet, predict_masks
from recipes.hub import model_config
from recipes.vision import classifier, export, mixtures
from recipes.vision.evaluation import fit_layer
from recipes.vision.export import Card, Stored
from recipes.vision.models import build_timm, source_crop

# Where it starts


def open_source(
    name: str, image_size: int | None, classes: int, pretrained: bool, drop_path: float, args: Sequence[str]
) -> tuple[Any, Card]:
    """The timm model, and how it wants its pictures. Without `classes`, it has no head."""
    own_size, crop = source_crop(name)
    remedy = "Check --image_size, --drop_path and --model_args. If it has no published weights, add --pretrained false."
    net, normalize, blueprint = build_timm(name, image_size or own_size, classes, pretrained, drop_path, args, remedy)
    return net, Card(blueprint, normalize, crop, changes=model_config(name).get("plainloop", {}))


def last_layers(net: Any) -> list[nn.Module]:
    """The linear map onto a timm model's classes. A distilled model has two, and averages them."""
    heads = net.get_classifier()
    layers: list[nn.Module] = []
    for head in heads if isinstance(heads, tuple) else [heads]:
        layers += [layer for layer in head.modules() if isinstance(layer, nn.Linear | nn.Conv2d)][-1:]
    if not layers:
        raise UsageError(f"{type(net).__name__} does not end in a linear layer. Choose another --model.")
    return layers


def warm_start(network: Any, source: str) -> bool:
    """Take the weights of --init_from. Returns whether its head was among them: only one for the same classes is."""
    stored = export.read_start(source)
    labels, whole, live = list(network.card.labels), _joined(stored), weights(network)
    own = {name.partition(".")[0] for name in live} - {"net", "normalize", "linear", "decoder"}  # of an edited script
    whole = {name: x for name, x in live.items() if name.partition(".")[0] in own} | whole
    if stored.head_labels(labels) == labels and fits(network, whole):
        load_weights(network, whole)
        return True
    export.load_backbone(stored, network.net, network.normalize, network.last_layers)
    say(f"note: {source} has no head for these classes, so only its backbone is taken")
    return False


def _joined(stored: Stored) -> dict[str, Tensor]:
    """Under the names that the script's model gives them."""
    return prefixed(stored.net, "net") | prefixed(stored.normalize, "normalize") | stored.others


# The linear probe

_MOST_PICTURES = 1000  # whose patches the probe of a segmenter is fitted on


def start_from_probe(
    run: Run,
    model: Any,
    network: Any,
    samples: Sequence[Sample],
    class_weights: Tensor,
    most: int,
    crop_size: int | None,
    source: str,
) -> None:
    """Set the last layer to a logistic regression on at most `most` pictures or patches. `source` gave the weights."""
    say("fitting a linear probe on the frozen features")
    model.eval()
    if network.legend:
        features, labels = _patch_features(run, model, network, samples, most, crop_size)
    else:
        pictures = ImageSet(spread(samples, most), network.card.view, network.card.labels)
        rows = run.collect(pictures, lambda batch: {"features": model(batch["pixels"])[1].float()})
        features, labels = rows["features"], rows["label"]
    model.train()
    if len(labels.unique()) < 2:
        return
    projector = None if network.legend else _read_projector(source)
    weight, bias = on_main(
        lambda: fit_layer(features.to(run.accelerator.device), labels, len(class_weights), projector)
    )
    bias = bias + class_weights.cpu().log()  # where weighting the loss would move the optimum

    # Through the whole state, because FSDP may have sharded the layer.
    state = weights(model)
    for name, layer in network.named_modules():
        if layer in network.last_layers:
            name = plain_name(name)
            state[f"{name}.weight"] = weight.float().reshape(state[f"{name}.weight"].shape)
            if layer.bias is not None:
                state[f"{name}.bias"] = bias.float()
    load_weights(model, state)


def _patch_features(
    run: Run, model: Any, network: Any, samples: Sequence[Sample], most: int, crop_size: int | None
) -> tuple[Tensor, Tensor]:
    """Of some patches of each picture, with the classes at their centres."""
    chosen, blueprint = spread(samples, min(_MOST_PICTURES, most)), network.card.blueprint
    side = blueprint.tile or crop_size or blueprint.image_size
    view = MaskedCrop(blueprint.image_size, side, zoom=1.0, flip=False, jitter=0.0)

    def some_patches(batch: Batch) -> dict[str, Tensor]:
        features, mask = model(batch["pixels"])[1].float().cpu(), batch["label"].cpu()
        grid = features.shape[1]
        centres = ((torch.arange(grid) + 0.5) * side / grid).long()
        count = min(grid**2, math.ceil(most / len(chosen)))
        seeded = [torch.Generator().manual_seed(index + 1) for index in batch["index"].tolist()]
        cells = torch.stack([torch.randperm(grid**2, generator=generator)[:count] for generator in seeded])
        pictures, rows, columns = torch.arange(len(cells))[:, None], cells // grid, cells % grid
        return {"features": features[pictures, rows, columns], "label": mask[pictures, centres[rows], centres[columns]]}

    rows = run.collect(MaskSet(chosen, view, network.legend), some_patches)
    scored = rows["label"] != IGNORED
    return rows["features"][scored], rows["label"][scored]


def _read_projector(source: str) -> Tensor | None:
    """A student may embed through a linear map onto its teacher. With few labels, that space is the better one."""
    folder = export_folder(source)
    if not (is_model_folder(source) and (folder / "config.json").is_file()):
        return None
    config = read_config(folder)
    projector = Card.from_config(config).projector if VERSION_KEY in config else None
    return read_part(folder / WEIGHTS)[f"{projector.layer}.weight"].flatten(1) if projector else None


# The optimizer


def layer_depths(network: Any) -> dict[str, int]:
    """For each pretrained parameter, how many layers lie above its own. timm says what belongs to one layer."""
    from timm.models import group_parameters

    new = {p for layer in network.last_layers for p in layer.parameters()}
    layers = group_parameters(network.net, network.net.group_matcher(coarse=False), reverse=True)
    old = {name: layers[name] for name, p in network.net.named_parameters() if p not in new}
    top = max(old.values())
    depths = {f"net.{name}": top - layer for name, layer in old.items()}
    if getattr(network, "decoder", None):  # the probe is then no new layer, but the backbone's top
        depths |= {name: 0 for name, p in network.named_parameters() if p in new}
    return depths


# The export. A classifier is a timm model. A segmenter is a headless one, with its own layers in a file beside that.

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


def export_model(run: Run, model: nn.Module, card: Card, val: Sequence[Sample], read: Callable[[Run], Any]) -> Any:
    """Write the model, `read` it back, and check it against the live one. Only the export is calibrated."""

    def logits(either: Any, batch: Batch) -> Tensor:
        return either(batch["pixels"])[0]

    sharpness = 1.0 if card.masks else classifier.calibrate(run, model, card, val, partial(logits, model))
    trained = weights(model)
    network: Any = unwrap(model)
    net = classifier.sharpened(subset(trained, "net"), network.net, network.last_layers, sharpness)
    return outputs.export(
        run,
        model,
        ImageSet(val, card.view),
        write=lambda folder: export.write(folder, card, net, export.around(trained, "net")),
        read=read,
        compute=lambda live, batch: sharpness * logits(live, batch),
        compute_exported=logits,
    )


def read_model(folder: Path) -> tuple[Any, Card, dict[str, Tensor]]:
    """The untrained timm model, what it is, and all weights of the script's model."""
    card, stored = classifier.read_export(folder)
    with explained(f"cannot read the model in {folder}", "Give the model folder of a finished run."):
        net = card.build()
        mixtures.apply_changes(net, card.changes, stored.net)
    return net, card, _joined(stored)


def write_model_card(run: Run, card: Card, probe: bool, metrics: Mapping[str, float], source: str | None) -> None:
    """`source` is the pretrained model."""
    if card.masks:
        kind, snippet, library = "segmenter", _SEGMENTER, "plainloop"
    elif card.changes:
        kind, snippet, library = "classifier", _MIXTURE, "plainloop"
    else:
        kind, snippet, library = "classifier", _PIPELINE, "timm"
    how = "a linear probe" if probe else "fine-tuned"
    about = f"A {kind} for {len(card.labels)} classes at {card.blueprint.image_size} px: {how}, made with plainloop."
    outputs.write_model_card(
        run, card.blueprint.architecture, about, metrics, export.with_scale(snippet), library, [source]
    )


# Predictions


def classify(run: Run, model: Any, card: Card, samples: Sequence[Sample]) -> dict[str, Tensor]:
    def compute(batch: Batch) -> dict[str, Tensor]:
        logits, features = model(batch["pixels"])
        return {"probabilities": logits.float().softmax(dim=1), "embedding": features.float()}

    return classifier.collect(run, card, samples, compute)


def predict(run: Run, network: Any, source: str) -> None:
    samples = read_source(source, IMAGE_EXTENSIONS, cfg=run.cfg)
    if network.legend:
        predict_masks(run, network, network.card.blueprint, network.legend, samples)
    else:
        classifier.write_predictions(run, network.card, samples, classify(run, network, network.card, samples))
