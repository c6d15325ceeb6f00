"""A module's weights as named CPU tensors, and back.

A name never depends on the process count, on wrappers or on torch.compile, and a sharded tensor is
stored whole. So any layout can load what any other saved.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ._tensors import like, plain_name, unsharded, unwrap, whole_copy
from .errors import UsageError

__all__ = ["fits", "load_weights", "subset", "unsharded", "weights"]


def weights(module: nn.Module) -> dict[str, Tensor]:
    """A CPU copy of the state dict under plain names. Call it on all ranks: it gathers shards."""
    return {plain_name(name): whole_copy(tensor) for name, tensor in unwrap(module).state_dict().items()}


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """The reverse of `weights`. Every name and shape must match."""
    module = unwrap(module)
    live = module.state_dict()
    shapes = _shapes(live)
    for name in sorted(shapes.keys() | tensors.keys()):
        here, stored = shapes.get(name), tensors[name].shape if name in tensors else None
        if here != stored:
            was, now = ("absent" if shape is None else list(shape) for shape in (stored, here))
            raise UsageError(
                f"the stored weights do not fit this model: {name} is {was} there and {now} here. "
                "Use the model settings that they were trained with."
            )
    module.load_state_dict({name: like(tensor, tensors[plain_name(name)]) for name, tensor in live.items()})


def fits(module: nn.Module, tensors: Mapping[str, Tensor]) -> bool:
    """Whether `load_weights` would take them."""
    return _shapes(unwrap(module).state_dict()) == _shapes(tensors)


def subset(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The weights of the submodule `prefix`, under its own names."""
    return {name.removeprefix(f"{prefix}."): x for name, x in tensors.items() if name.startswith(f"{prefix}.")}


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {plain_name(name): tensor.shape for name, tensor in tensors.items()}
