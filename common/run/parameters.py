"""Deciding which parameters train, and which are sharded together."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from common.errors import UsageError
from common.ranks import gather_objects
from common.state import unwrap


def freeze(model: nn.Module, prefixes: Sequence[str], within: str = "") -> None:
    """Freeze by whole dotted prefix: "blocks.1" is not "blocks.10". The start `within` may be left off."""
    named = dict(model.named_parameters(remove_duplicate=False))
    for prefix in (part.strip(".") for entry in prefixes for part in entry.split(",") if part):
        matched = [p for name, p in named.items() if f"{name}.".startswith((f"{prefix}.", f"{within}.{prefix}."))]
        if not matched:
            examples = list(dict.fromkeys(".".join(name.split(".")[:2]) for name in named))
            raise UsageError(f"--freeze {prefix} matches no parameter. Names start with {', '.join(examples[:16])}.")
        for parameter in matched:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in named.values()):
        raise UsageError("--freeze leaves nothing to train. Freeze less.")


def freeze_unreached(model: nn.Module, output: Tensor) -> None:
    """Freeze what the scalar `output` does not depend on. DDP would wait for those gradients forever."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter, gradient in zip(parameters, torch.autograd.grad(output, parameters, allow_unused=True), strict=True):
        parameter.requires_grad_(gradient is not None)


def block_names(model: nn.Module) -> list[str]:
    """For a model's `_no_split_modules`: under FSDP, Accelerate shards these classes one by one."""
    kinds = {type(module).__name__ for module in model.modules()}
    return sorted(kind for kind in kinds if kind.endswith(("Block", "Bottleneck", "Ladder", "Projector")))


def summary(model: nn.Module) -> str:
    """Counts over all ranks, each parameter once. Call it on all of them."""
    own = {name: (p.numel(), p.requires_grad) for name, p in unwrap(model).named_parameters()}
    sizes = {name: size for rank in gather_objects(own) for name, size in rank.items()}.values()
    total, trainable = sum(size for size, _ in sizes), sum(size for size, trained in sizes if trained)
    return f"model: {total:,} parameters, {trainable:,} trainable ({trainable / max(total, 1):.1%})"


def millions(model: nn.Module) -> str:
    return f"{sum(parameter.numel() for parameter in model.parameters()) / 1e6:.2f}M"


def fix_batch_norm(model: nn.Module) -> None:
    """Keep using the stored statistics, whatever `model.train()` says. Scales and shifts still train."""
    for layer in model.modules():
        if hasattr(layer, "running_mean"):
            layer.register_forward_pre_hook(_stay_in_evaluation_mode)


def _stay_in_evaluation_mode(layer: nn.Module, _inputs: object) -> None:
    layer.training = False
