"""Seeing through what wrappers, shards and memory layouts do to modules and their tensors."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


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


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """To `device`, without waiting for its queue. Only on CUDA: on MPS, such a copy can read freed memory."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def like(live: Any, stored: Tensor) -> Tensor:
    """`stored` with the device, shards and strides of `live`. Fused optimizers rely on equal strides."""
    if hasattr(live, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(stored.to(live.device), live.device_mesh, live.placements, src_data_rank=None)
    return torch.empty_like(live).copy_(stored)
