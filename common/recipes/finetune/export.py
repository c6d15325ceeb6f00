"""A fine-tuned model on disk. `model` is the script's `Classifier` or `Segmenter`.

A classifier is a timm model. A segmenter is a headless timm model, with its own layers in a file beside that.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..._exports import read_export, read_part, write_export, write_part
from ..._hub import explained
from ...ranks import on_main
from ...run import Run
from ...run.outputs import write_model_card
from ...state import subset
from ...vision._mixtures import apply_changes, hide_from_timm
from ...vision._processors import Crop
from ...vision._timm import read_timm_config, timm_config
from ...vision.classifier import Card, save_classifier
from ._legend import Legend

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
