"""--gradient_checkpointing: a block keeps only its input, and computes the rest again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from ..config import RunConfig
from ..logs import say
from .parameters import summary
from .speed import compile_in_pieces

_LISTS = (nn.Sequential, nn.ModuleList)


def set_up_model(cfg: RunConfig, model: object) -> None:
    """For what a script gives `Run` as its `model`: say its size, and apply --gradient_checkpointing."""
    if isinstance(model, nn.Module):
        say(summary(model))
    if cfg.gradient_checkpointing:
        recompute_blocks(model if isinstance(model, nn.Module) else nn.Identity(), cfg.compile)


def recompute_blocks(model: nn.Module, compile: bool) -> None:
    blocks = _blocks(model)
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
    found = []
    for child in module.children():
        layers = sum(any(True for _ in part.parameters(recurse=False)) for part in child.modules())
        is_block = isinstance(module, _LISTS) and not isinstance(child, _LISTS) and layers > 1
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
