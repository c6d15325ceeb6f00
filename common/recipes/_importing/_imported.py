"""What every kind of checkpoint is turned into."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...vision._timm import Blueprint, timm_config
from ...vision.features import IMAGENET_MEAN, IMAGENET_STD, Normalize
from ._files import Stored

# By width: timm's word for it, the blocks and the heads.
VITS = {192: ("tiny", 12, 3), 384: ("small", 12, 6), 768: ("base", 12, 12), 1024: ("large", 24, 16)}


class Source(NamedTuple):
    name: str
    repository: str | None  # on GitHub
    licence: str
    licence_tag: str  # as the Hub spells it


@dataclass(frozen=True)
class Imported:
    source: Source
    what: str
    recipe: str
    settings: dict[str, Any]  # of that recipe, which build the same model
    config: dict[str, Any]
    weights: dict[str, Tensor]
    extras: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # further files of the export
    note: str = ""


def encoder(
    stored: Stored, blueprint: Blueprint, weights: Mapping[str, Tensor], normalize: Normalize | None = None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and the checked weights of a headless timm model."""
    import timm

    with torch.device("meta"):
        expected = timm.create_model(blueprint.architecture, num_classes=0, **blueprint.model_args).state_dict()
    config = timm_config(blueprint, normalize or Normalize(IMAGENET_MEAN, IMAGENET_STD))
    return config, stored.check(expected, weights, blueprint.architecture)


def vit_shape(stored: Stored, prefix: str) -> tuple[str, int, int]:
    """timm's word for its width, its patch size and its picture size."""
    width, _, patch, _ = stored.need(f"{prefix}.patch_embed.proj.weight").shape
    if width not in VITS:
        raise stored.incomplete(f"its width is {width}, and not one of {', '.join(map(str, VITS))}")
    return VITS[width][0], patch, patch * round((stored.need(f"{prefix}.pos_embed").shape[1] - 1) ** 0.5)


def flags(blueprint: Blueprint) -> list[str]:
    """Its arguments as --model_args has them."""
    given = {key: value for key, value in blueprint.model_args.items() if key != "img_size"}
    return [f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in given.items()]


def renamed(tensors: Mapping[str, Tensor], rules: Mapping[str, str]) -> dict[str, Tensor]:
    """Those whose names start with one of the patterns, with that start replaced."""
    result = {}
    for name, x in tensors.items():
        if pattern := next((each for each in rules if re.match(each, name)), None):
            result[re.sub(f"^{pattern}", rules[pattern], name)] = x
    return result


def count(names: Iterable[str], pattern: str) -> int:
    """Of the numbered parts whose number is the pattern's group: one more than the highest."""
    return 1 + max((int(match[1]) for name in names if (match := re.match(pattern, name))), default=-1)
