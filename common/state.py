"""A module's weights as named CPU tensors, and back.

A name never depends on the process count, on wrappers or on torch.compile, and a sharded tensor is
stored whole. So any layout can load what any other saved.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common.errors import UsageError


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


def prefixed(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The reverse of `subset`."""
    return {f"{prefix}.{name}": x for name, x in tensors.items()}


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {plain_name(name): tensor.shape for name, tensor in tensors.items()}


# Seeing through what wrappers, shards and memory layouts do to modules and their tensors.


def unwrap(module: nn.Module) -> nn.Module:
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, DistributedDataParallel):
        module = unwrap(module.module)
    # After a forward pass without a backward pass, FSDP's root still holds its gathered parameters.
    for part in module.modules():
        if callable(reshard := getattr(part, "reshard", None)):
            reshard()
    return module


def plain_name(name: str) -> str:
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def unsharded(tensor: Tensor) -> Tensor:
    """The whole of a tensor that FSDP may have spread over the ranks. Call it on all of them."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def whole_copy(tensor: Tensor) -> Tensor:
    return unsharded(tensor).detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def like(live: Any, stored: Tensor) -> Tensor:
    """`stored` with the device, shards and strides of `live`. Fused optimizers rely on equal strides."""
    if hasattr(live, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(stored.to(live.device), live.device_mesh, live.placements, src_data_rank=None)
    return torch.empty_like(live).copy_(stored)
