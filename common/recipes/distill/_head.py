"""The projectors as the classifier layer of an ordinary timm model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..._tensors import plain_name
from ...errors import UsageError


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
