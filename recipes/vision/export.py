"""An image model on disk: writing its export, reading that back, and starting from an export or a checkpoint.

An export is a folder that timm and transformers load without this project: config.json, and the timm model in
model.safetensors. The layers that a script has around that model lie in one further file, under the names that a
checkpoint gives them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor, nn

from common.checkpoint import Checkpoint
from common.config import choose, marked
from common.errors import UsageError, explained
from common.exports import find_start, read_config, read_export, read_part, write_model, write_part
from common.ranks import on_main
from common.run import Run, outputs
from common.state import load_weights, subset, weights
from readers.images import ImageConfig, ImageSet, current_range, training_values
from readers.index import Index, as_column, digest
from readers.samples import Sample
from recipes import hub
from recipes.vision.models import Blueprint, Crop, Normalize

# The further file: a distilled student's projectors, a segmenter's own layers, and any other model's.
PROJECTORS, SEGMENTER, HEADS = "projectors.safetensors", "segmenter.safetensors", "heads.safetensors"

Embedder = Callable[[Tensor], Tensor]  # from uint8 [images, 3, height, width] to [images, channels]

ENCODER_SNIPPET = """\
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

model = AutoModel.from_pretrained(folder).eval()
processor = AutoImageProcessor.from_pretrained(folder)
embedding = model(**processor(Image.open(photo).convert("RGB"))).pooler_output
"""

_RANGE_KEY = "plainloop_pixel_range"  # in config.json, if the training pictures had more than 8 bits
_RANGE_SNIPPET = """\
import numpy as np
from PIL import Image

black, white = {black!r}, {white!r}  # the training pictures had more than 8 bits, and this scale
photo = Image.open(photo)
if photo.mode.startswith(("I", "F")):  # one band; of 16-bit colour, Pillow would drop the low bytes
    values = np.nan_to_num(np.asarray(photo, np.float32), nan=black).clip(black, white)
    photo = Image.fromarray(np.rint((values - black) * (255 / (white - black))).astype(np.uint8))

"""


def with_scale(snippet: str) -> str:
    """For a model card: the snippet, after lines that bring its `photo` to 8 bits if the run had to."""
    if not (pixel_range := current_range()):
        return snippet
    rest = snippet.replace("from PIL import Image\n", "").replace("Image.open(photo)", "photo")
    return _RANGE_SNIPPET.format(black=pixel_range[0], white=pixel_range[1]) + rest


# What an export is


def centre_crop(image: Image.Image, size: int, crop_pct: float = 1.0) -> Tensor:
    """The evaluation view, as uint8. It is exactly what the export's processor does."""
    from torchvision.transforms import functional as TF

    return TF.pil_to_tensor(TF.center_crop(TF.resize(image, int(size / crop_pct), TF.InterpolationMode.BICUBIC), size))


@dataclass(frozen=True)
class View:
    """What evaluation sees of a picture. It holds no tensor, since a loader worker cannot read a GPU's."""

    size: int
    crop: Crop
    padding: list[float]  # a colour

    def __call__(self, image: Image.Image) -> dict[str, Any]:
        if (self.crop.crop_mode, self.crop.interpolation) == ("center", "bicubic"):
            return {"pixels": centre_crop(image, self.size, self.crop.crop_pct)}
        from timm.data import create_transform

        return {"pixels": create_transform(self.size, mean=self.padding, normalize=False, **self.crop._asdict())(image)}


class Projector(NamedTuple):
    """A student's linear map onto its teachers, held in timm's classifier layer."""

    layer: str
    width: int


@dataclass(frozen=True)
class Card:
    """An export's config.json. With `labels` it is a classifier, with `masks` too a segmenter, and else an encoder."""

    blueprint: Blueprint
    normalize: Normalize
    crop: Crop = Crop()
    labels: Sequence[str] = ()
    changes: Mapping[str, Any] = field(default_factory=dict)  # how it departs from timm's model
    settings: Mapping[str, Any] = field(default_factory=dict)  # all of the script's, which build it again
    masks: Mapping[str, Any] | None = None  # what the values in a segmenter's masks mean
    projector: Projector | None = None

    @property
    def outputs(self) -> int:
        """timm's `num_classes`. A segmenter's own layers are not part of the timm model."""
        if self.projector:
            return self.projector.width
        return 0 if self.masks else len(self.labels)

    @property
    def view(self) -> View:
        padded = self.crop.crop_mode == "border"
        return View(self.blueprint.image_size, self.crop, self.normalize.mean.tolist() if padded else [0.0] * 3)

    def build(self) -> Any:
        """The timm model, untrained and before any `changes`."""
        import timm

        return timm.create_model(self.blueprint.architecture, num_classes=self.outputs, **self.blueprint.model_args)

    def to_config(self) -> dict[str, Any]:
        size = self.blueprint.image_size
        crop = Crop() if self.masks else self.crop  # a segmenter sees the whole picture
        config: dict[str, Any] = {
            # Under its own name, transformers would load a changed model with random layers, and serve it.
            "architecture": (hub.NEEDS_PLAINLOOP if self.changes else "") + self.blueprint.architecture,
            "num_classes": self.outputs,  # here and not in model_args, where transformers would pass it twice
            "model_args": dict(self.blueprint.model_args),
            "pretrained_cfg": {
                "input_size": [3, size, size],
                "fixed_input_size": self.blueprint.tile is not None,
                "interpolation": crop.interpolation,
                "crop_pct": crop.crop_pct,
                "crop_mode": crop.crop_mode,
                "mean": [round(value, 8) for value in self.normalize.mean.tolist()],
                "std": [round(value, 8) for value in self.normalize.std.tolist()],
                "num_classes": self.outputs,
            },
        }
        if self.projector:
            config["pretrained_cfg"]["classifier"] = self.projector.layer
        if self.masks:
            config |= {"plainloop": dict(self.changes), "plainloop_masks": dict(self.masks)}
        elif self.labels:
            config |= {"label_names": list(self.labels), "plainloop": dict(self.changes)}
        if self.settings:
            config["plainloop_settings"] = dict(self.settings)
        return config

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Card":
        pixels, masks = config["pretrained_cfg"], config.get("plainloop_masks")
        labels = masks["names"] if masks else config.get("label_names", ())
        has_projector = pixels.get("classifier") and not labels
        return cls(
            Blueprint(hub.architecture(config), config["model_args"], pixels["input_size"][-1]),
            Normalize(pixels["mean"], pixels["std"]),
            Crop(**{name: pixels[name] for name in Crop._fields if name in pixels}),
            labels,
            changes=config.get("plainloop", {}),
            settings=config.get("plainloop_settings", {}),
            masks=masks,
            projector=Projector(pixels["classifier"], config["num_classes"]) if has_projector else None,
        )


# Writing it, and reading it back


@dataclass(frozen=True)
class Stored:
    """The weights in an export or in a checkpoint, whichever image script wrote them."""

    net: dict[str, Tensor]  # the timm model's, with any head
    normalize: dict[str, Tensor]
    others: dict[str, Tensor]  # the script's layers around those, under the names that a checkpoint gives them
    card: Card | None = None  # an export has one,
    facts: Mapping[str, Any] = field(default_factory=dict)  # and a checkpoint has these about its training data

    def head_labels(self, labels: Sequence[str]) -> list[str]:
        """The classes that the stored head was trained for, or none if that is not known.

        A classifier's checkpoint holds only a digest of their names, which tells whether they are `labels`.
        """
        if self.card:
            return list(self.card.labels)
        if legend := self.facts.get("classes or ignored values"):
            return list(legend["names"])
        return list(labels) if self.facts.get("class names") == digest(as_column(labels)) else []


def around(tensors: Mapping[str, Tensor], net: str) -> dict[str, Tensor]:
    """Of the weights of a script's model, all that belong neither to its timm model `net` nor to its `Normalize`."""
    return {name: x for name, x in tensors.items() if not name.startswith((f"{net}.", "normalize."))}


def write(folder: Path, card: Card, net: Mapping[str, Tensor], others: Mapping[str, Tensor] | None = None) -> None:
    """`net` is the timm model's weights, and `others` those of the script's layers around it. For rank 0."""
    if others:
        write_part(folder / (SEGMENTER if card.masks else HEADS if card.labels else PROJECTORS), others)
    scale = {_RANGE_KEY: current_range()} if current_range() else {}
    write_model(folder, card.to_config() | scale, net)


def read(folder: Path) -> tuple[Card, Stored]:
    with explained(f"cannot read the export in {folder}", "Give the model folder of a finished run."):
        config, net = read_export(folder)
        card = Card.from_config(config)
    others = read_part(folder / SEGMENTER) if card.masks else {}
    for file in (folder / PROJECTORS, folder / HEADS):
        if file.is_file():
            others |= read_part(file)
    return card, Stored(net, dict(card.normalize.state_dict()), others, card)


def load_encoder(folder: Path) -> tuple[nn.Module, Blueprint]:
    """An export as a module from uint8 pictures to embeddings, loaded as its users will load it; and what it is."""
    import timm

    with explained(f"cannot load the export in {folder}", "Delete it and run the training command again."):
        model: Any = timm.create_model(f"local-dir:{folder}", pretrained=True)
        card = Card.from_config(read_config(folder))
    return nn.Sequential(card.normalize, model).eval(), card.blueprint


def open_encoder(run: Run) -> tuple[nn.Module, Blueprint]:
    """`load_encoder` for the run's own export, on its device."""
    encoder, blueprint = load_encoder(run.export_dir)
    return encoder.to(run.accelerator.device), blueprint


def write_encoder(
    run: Run,
    card: Card,
    net: Mapping[str, Tensor],
    others: Mapping[str, Tensor] | None = None,
    *,
    model: nn.Module,
    embedder: Embedder,
    val: Sequence[Sample],
) -> nn.Module:
    """`write` the run's export and open it. It must embed `val` as `embedder` does, which uses the live `model`."""
    return outputs.export(
        run,
        model,
        ImageSet(val, card.view),
        write=lambda folder: write(folder, card, net, others),
        read=lambda run: open_encoder(run)[0],
        compute=lambda _, batch: embedder(batch["pixels"]),
        compute_exported=lambda encoder, batch: encoder(batch["pixels"]),
    )


# Starting from it


_NET_NAMES = ("net", "student", "backbone")  # what the scripts call their timm model
_HEAD_NAMES = ("head", "fc.", "classifier")  # how the names of timm's last layers begin


def read_start(source: str | Path) -> Stored:
    """What --init_from names: an export, a finished run (its export), or a checkpoint or an unfinished run."""
    start = find_start(source)
    if not isinstance(start, Checkpoint):
        return read(start)[1]
    model = start.read("model").tensors
    name = next((name for name in _NET_NAMES if subset(model, name)), None)
    if name is None:
        raise UsageError(f"--init_from {source} holds no image model. Give a run of one of the image scripts.")
    facts = start.manifest.get("facts", {}).get("the training data", {})
    return Stored(subset(model, name), subset(model, "normalize"), around(model, name), facts=facts)


def choose_scale(cfg: ImageConfig, train: Index) -> None:
    """--pixel_range, for pictures of more than 8 bits: that of a model that the run builds on, or else their own."""
    if "pixel_range" not in cfg.unset or not (values := training_values(train)):
        return
    why = f"pictures with values from {values.low:g} to {values.high:g}"
    earlier = on_main(lambda: _earlier_range(cfg))
    if earlier and values.fit_into(*earlier):
        choose(cfg, {"pixel_range": earlier}, f"{why}, as the model that this run builds on had it")
    else:
        choose(cfg, {"pixel_range": values.pixel_range}, why)


def _earlier_range(cfg: ImageConfig) -> list[float] | None:
    if cfg.init_from:
        start = find_start(cfg.init_from)
        if isinstance(start, Checkpoint):
            return start.manifest["settings"].get("pixel_range")
        return read_config(start).get(_RANGE_KEY)
    for setting in sorted(marked(type(cfg), "model")):
        names = getattr(cfg, setting) or []
        for name in [names] if isinstance(names, str) else names:
            if "/" in name and (found := hub.model_config(name).get(_RANGE_KEY)):  # a folder or a Hub id
                return found
    return None


def load_backbone(stored: Stored, net: nn.Module, normalize: nn.Module, head: Sequence[nn.Module] = ()) -> None:
    """Take the pixel statistics, and the timm model without its head. All of that must fit.

    `head` are the last layers of `net`, if it has any. They stay as they are.
    """
    own = weights(net)
    own_head = tuple(f"{name}." for name, layer in net.named_modules() if layer in head)
    projector = stored.card and stored.card.projector
    stored_head = (*_HEAD_NAMES, f"{projector.layer}.") if projector else _HEAD_NAMES
    backbone = {name: x for name, x in stored.net.items() if name in own or not name.startswith(stored_head)}
    load_weights(net, backbone | {name: x for name, x in own.items() if name.startswith(own_head)})
    load_weights(normalize, stored.normalize)
