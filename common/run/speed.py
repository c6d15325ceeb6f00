"""Ways to hold and move tensors that are faster, and change results by rounding at most."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn

from .._tensors import send
from ._layouts import crashes_channels_last

__all__ = ["WorkingCopy", "compile_in_pieces", "compile_layers", "send", "use_channels_last", "use_low_precision"]


def use_channels_last(model: nn.Module, accelerator: Accelerator) -> None:
    """Store convolutions as their input is stored, so that no call has to reorder them. Call it before `prepare`."""
    if accelerator.is_fsdp2 or any(map(crashes_channels_last, model.modules())):  # FSDP takes no other layout
        return
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            layout = torch.channels_last if isinstance(layer, nn.Conv2d) else torch.channels_last_3d
            layer.weight.data = layer.weight.data.contiguous(memory_format=layout)


def use_low_precision(frozen: nn.Module, accelerator: Accelerator) -> None:
    """For a model that only runs under autocast: round the weights once, which autocast would do in every call."""
    for parameter, dtype in _autocast_weights(frozen, accelerator):
        parameter.data = parameter.data.to(dtype)


def compile_layers(model: nn.Module) -> None:
    """Compile the training pass of a transformer's repeated layers, in place, for inputs of any length.

    They share one graph, so a deep model compiles as fast as a shallow one. Convolutions stay uncompiled:
    Inductor would build their backward pass anew for every length.
    """
    for child in model.children():
        if isinstance(model, nn.ModuleList) and any(isinstance(part, nn.Linear) for part in child.modules()):
            _compile_training_pass(child)
        else:
            compile_layers(child)


def compile_in_pieces(model: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    """`torch.compile` for a model that has uncompiled layers inside its blocks.

    Each block then becomes a variant of one function, and by default PyTorch gives up after eight of those.
    """
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, 128)
    return torch.compile(model, dynamic=dynamic)


class WorkingCopy:
    """Runs a frozen but changing model, such as a momentum encoder, on weights in autocast's precision.

    The model itself stays in float32: a step of a thousandth would be lost in rounding. The copy shares
    its buffers and norms. Call `refresh` after its weights have changed.
    """

    def __init__(self, model: nn.Module, accelerator: Accelerator, compile: bool = False) -> None:
        lowered = {id(p): nn.Parameter(p.to(dtype), False) for p, dtype in _autocast_weights(model, accelerator)}
        self._exact = [p for p in model.parameters() if id(p) in lowered]
        self._rounded = [lowered[id(p)] for p in self._exact]
        twin = copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())} | lowered)
        self._forward = torch.compile(twin) if compile else twin

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._forward(*args, **options)

    def refresh(self) -> None:
        if self._exact:
            torch._foreach_copy_(list(self._rounded), list(self._exact))


def _compile_training_pass(layer: nn.Module) -> None:
    for part in layer.modules():
        if isinstance(part, nn.Conv1d | nn.Conv2d):
            part.forward = torch.compiler.disable(part.forward)  # type: ignore[method-assign]
    plain, compiled = layer.forward, torch.compile(layer.forward, dynamic=True)
    layer.forward = lambda *args, **options: (compiled if layer.training else plain)(*args, **options)


def _autocast_weights(model: nn.Module, accelerator: Accelerator) -> list[tuple[nn.Parameter, torch.dtype]]:
    with accelerator.autocast():
        if not torch.is_autocast_enabled(accelerator.device.type):
            return []
        dtype = torch.get_autocast_dtype(accelerator.device.type)
    layers = [layer for layer in model.modules() if type(layer) in (nn.Linear, nn.Conv2d)]
    return [(parameter, dtype) for layer in layers for parameter in layer.parameters(recurse=False)]
