"""Ways to make a step faster or to hold less in memory. They change results by rounding at most."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from common.logs import say

Autocast = Callable[[], AbstractContextManager[Any]]
_WORTH_BF16 = 5_000_000  # weights in linear layers, as in a ViT-Tiny. MobileNets are slower in it


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """To `device`, without waiting for its queue. Only on CUDA: on MPS, such a copy can read freed memory."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


# How weights are stored


def use_channels_last(model: nn.Module, accelerator: Accelerator) -> None:
    """Store convolutions as their input is stored, so that no call has to reorder them. Call it before `prepare`."""
    if accelerator.is_fsdp2 or any(map(crashes_channels_last, model.modules())):  # FSDP takes no other layout
        return
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            layout = torch.channels_last if isinstance(layer, nn.Conv2d) else torch.channels_last_3d
            layer.weight.data = layer.weight.data.contiguous(memory_format=layout)


def crashes_channels_last(layer: nn.Module) -> bool:
    """On a CPU, PyTorch 2.14 corrupts memory in this layer's backward pass. RepVGG and FastViT begin with one."""
    return (
        isinstance(layer, nn.Conv2d | nn.Conv3d)
        and max(layer.kernel_size) == 1
        and max(layer.stride) > 1
        and layer.in_channels < 8
    )


def use_low_precision(frozen: nn.Module, accelerator: Accelerator) -> Autocast:
    """Returns the autocast under which to run it, and rounds its weights once, which that would do in every call.

    It is the run's precision, or else bf16 on a CPU that computes in that: for large matrices it is far faster.
    """
    in_matrices = sum(layer.weight.numel() for layer in frozen.modules() if isinstance(layer, nn.Linear))
    autocast: Autocast = accelerator.autocast
    if accelerator.device.type == "cpu" and in_matrices >= _WORTH_BF16 and has_bf16():
        autocast = partial(torch.autocast, "cpu", torch.bfloat16)
    for parameter, dtype in _autocast_weights(frozen, autocast, accelerator.device):
        parameter.data = parameter.data.to(dtype)
    return autocast


def has_bf16() -> bool:
    """Other processors imitate it, several times slower than float32."""
    return torch.cpu._is_avx512_bf16_supported()


class WorkingCopy:
    """Runs a frozen but changing model, such as a momentum encoder, on weights in autocast's precision.

    The model itself stays in float32: a step of a thousandth would be lost in rounding. The copy shares
    its buffers and norms. Call `refresh` after its weights have changed.
    """

    def __init__(self, model: nn.Module, accelerator: Accelerator, compile: bool = False) -> None:
        weights = _autocast_weights(model, accelerator.autocast, accelerator.device)
        lowered = {id(p): nn.Parameter(p.to(dtype), False) for p, dtype in weights}
        self._exact = [p for p in model.parameters() if id(p) in lowered]
        self._rounded = [lowered[id(p)] for p in self._exact]
        twin = copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())} | lowered)
        self._forward = torch.compile(twin) if compile else twin

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._forward(*args, **options)

    def refresh(self) -> None:
        if self._exact:
            torch._foreach_copy_(list(self._rounded), list(self._exact))


def _autocast_weights(
    model: nn.Module, autocast: Autocast, device: torch.device
) -> list[tuple[nn.Parameter, torch.dtype]]:
    with autocast():
        if not torch.is_autocast_enabled(device.type):
            return []
        dtype = torch.get_autocast_dtype(device.type)
    layers = [layer for layer in model.modules() if type(layer) in (nn.Linear, nn.Conv2d)]
    return [(parameter, dtype) for layer in layers for parameter in layer.parameters(recurse=False)]


# --compile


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


def _compile_training_pass(layer: nn.Module) -> None:
    for part in layer.modules():
        if isinstance(part, nn.Conv1d | nn.Conv2d):
            part.forward = torch.compiler.disable(part.forward)  # type: ignore[method-assign]
    plain, compiled = layer.forward, torch.compile(layer.forward, dynamic=True)
    layer.forward = lambda *args, **options: (compiled if layer.training else plain)(*args, **options)


def compile_in_pieces(model: Callable[..., Any], dynamic: bool | None = None) -> Callable[..., Any]:
    """`torch.compile` for a model that has uncompiled layers inside its blocks.

    Each block then becomes a variant of one function, and by default PyTorch gives up after eight of those.
    """
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, 128)
    return torch.compile(model, dynamic=dynamic)


# --gradient_checkpointing


def recompute_blocks(model: object, compile: bool) -> None:
    """A block keeps only its input, and computes the rest again in the backward pass."""
    blocks = _blocks(model) if isinstance(model, nn.Module) else []
    compiled_by_the_script = any("forward" in vars(block) for block in blocks)  # as `compile_layers` does
    for block in blocks:
        forward: Any = block.forward
        if compile and not compiled_by_the_script:  # block by block, so that both passes run the same code
            forward = compile_in_pieces(forward, dynamic=False)  # blocks share their code, but not their shapes
        recomputing = partial(_recomputing, block, forward)
        block.forward = torch.compiler.disable(recomputing) if compile else recomputing
    if blocks:
        say(f"gradient checkpointing: {len(blocks)} blocks are computed twice")
    else:
        say("note: --gradient_checkpointing has no effect, because this model has no list of blocks")


def _blocks(module: nn.Module) -> list[nn.Module]:
    """The innermost members of lists that have a class of their own and several layers with weights."""
    found, lists = [], (nn.Sequential, nn.ModuleList)
    for child in module.children():
        layers = sum(any(True for _ in part.parameters(recurse=False)) for part in child.modules())
        is_block = isinstance(module, lists) and not isinstance(child, lists) and layers > 1
        found += _blocks(child) or ([child] if is_block else [])
    return list(dict.fromkeys(found))


def _recomputing(block: nn.Module, forward: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **options)
    # To its end, because a block with experts exchanges tokens, and every rank must take part in that.
    with set_checkpoint_early_stop(False):
        return checkpoint(
            partial(forward, **options),
            *args,
            use_reentrant=False,
            context_fn=lambda: (nullcontext(), _spare_statistics(block)),
        )


@contextmanager
def _spare_statistics(block: nn.Module) -> Iterator[None]:
    """Batch norm has counted this batch already, so the second pass updates copies."""
    norms = [layer for layer in block.modules() if hasattr(layer, "running_mean")]
    buffers = [(layer, name, x) for layer in norms for name, x in layer.named_buffers(recurse=False)]
    for layer, name, x in buffers:
        setattr(layer, name, x.clone())
    try:
        yield
    finally:
        for layer, name, x in buffers:
            setattr(layer, name, x)
