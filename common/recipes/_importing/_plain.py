"""A plain state dict of a timm model, with or without its classifier."""

from typing import Any

import torch

from ..._hub import explained
from ..._messages import some
from ...state import subset
from ...vision._processors import source_crop
from ...vision._timm import Blueprint, build_timm, timm_config
from ...vision.features import Normalize
from ._files import Stored
from ._imported import Imported, Source, encoder

_SOURCE = Source("A state dict", None, "unknown: see where the file came from", "unknown")


def plain_state_dict(stored: Stored, name: str) -> Imported:
    import timm

    with explained(f"cannot build {name}", "Check --as."), torch.device("meta"):
        net: Any = timm.create_model(name)
    expected, (size, crop) = net.state_dict(), source_crop(name)
    # The model may have been a part of another: backbone.conv1.weight.
    first = next(iter(expected))
    prefixes = [key.removesuffix(f".{first}") for key in stored.tensors if key.endswith(f".{first}")]
    weights = subset(stored.tensors, prefixes[0]) if first not in stored.tensors and prefixes else stored.tensors
    if (positions := weights.get("pos_embed")) is not None and hasattr(net, "no_embed_class"):
        patches = positions.shape[1] - (0 if net.no_embed_class else net.num_prefix_tokens)
        size = round(patches**0.5) * net.patch_embed.patch_size[0]
    blueprint = build_timm(name, size, 0, False, 0.0, [], "Check --as.")[2]

    classifiers = net.pretrained_cfg.get("classifier") or ()
    classifiers = (classifiers,) if isinstance(classifiers, str) else tuple(classifiers)
    head = weights.get(f"{classifiers[0]}.weight") if classifiers else None
    # Any other head is left out. What lies within one of the model's own parts is not: it shows a wrong --as.
    parts = {key.split(".")[0] for key in expected if not key.startswith(tuple(f"{each}." for each in classifiers))}
    kept = {key: x for key, x in weights.items() if key.split(".")[0] in parts or key in expected}
    left_out = [key for key in weights if key not in kept]
    if tokens := [
        key for key in left_out if key.split(".")[0] in ("reg_token", "register_tokens", "dist_token", "fc_norm")
    ]:
        raise stored.incomplete(f"it has {tokens[0]}, which {name} lacks")
    normalize = Normalize(net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
    note = f"The file does not say how pixels were normalised. These are timm's for {name}: "
    note += f"mean {list(net.pretrained_cfg['mean'])}, deviation {list(net.pretrained_cfg['std'])}."
    note += f" Left out: {some(left_out, 3)}." if left_out else ""
    what = f"{blueprint.architecture} at {size} px"
    if head is None:
        settings = {"student": blueprint.architecture, "image_size": size}
        return Imported(_SOURCE, what, "distill", settings, *encoder(stored, blueprint, kept, normalize), note=note)
    config, checked = _classifier(stored, blueprint, kept, normalize, len(head))
    config["pretrained_cfg"] |= crop._asdict()
    settings = {"model": name, "pretrained": False, "image_size": size}
    return Imported(_SOURCE, f"{what}, with {len(head)} classes", "finetune", settings, config, checked, note=note)


def _classifier(
    stored: Stored, blueprint: Blueprint, weights: dict[str, torch.Tensor], normalize: Normalize, classes: int
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    import timm

    with torch.device("meta"):
        expected = timm.create_model(blueprint.architecture, num_classes=classes, **blueprint.model_args).state_dict()
    config = timm_config(blueprint, normalize, classes) | {
        "label_names": list(map(str, range(classes))),
        "plainloop": {},
    }
    return config, stored.check(expected, weights, blueprint.architecture)
