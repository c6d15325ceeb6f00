"""A model's parameters: which of them train, which are sharded together, and how many there are."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from common.config import RunConfig
from common.errors import UsageError
from common.exports import starting_weights
from common.logs import say
from common.ranks import gather_objects
from common.run.speed import use_channels_last
from common.state import fits, load_weights, unwrap, weights


def set_up(
    model: nn.Module,
    cfg: RunConfig,
    accelerator: Accelerator,
    *,
    within: str = "",
    output: Tensor | None = None,
    may_be_unused: Sequence[nn.Module] = (),
    fixed_batch_norm: nn.Module | None = None,
    views: int = 1,
    channels_last: bool = True,
) -> None:
    """Freeze, settle batch norm and lay out the weights. Call it on the built model, before making the optimizer.

    within            the start of a name that --freeze may leave off, such as "backbone"
    output            a scalar from a trial pass
    may_be_unused     the parts in which what `output` does not depend on is frozen too. Others may serve the loss
    fixed_batch_norm  the part of the model that keeps its statistics
    views             how many inputs one sample adds to a pass
    channels_last     whether the model's input is stored so
    """
    if output is not None:
        freeze_unreached(nn.ModuleList(may_be_unused), output)
    freeze(model, cfg.freeze, within)

    fixed = [] if fixed_batch_norm is None else batch_norms(fixed_batch_norm)
    for layer in fixed:  # whatever `model.train()` says. Scales and shifts still train
        layer.register_forward_pre_hook(_stay_in_evaluation_mode)
    per_pass = cfg.batch_size // (accelerator.num_processes * cfg.grad_accum) * views
    if per_pass < 2 and any(layer not in fixed for layer in batch_norms(model)):
        raise UsageError("this model uses batch norm, which needs 2 samples in each pass. Raise --batch_size.")

    if channels_last:
        use_channels_last(model, accelerator)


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
    if not parameters:
        return
    for parameter, gradient in zip(parameters, torch.autograd.grad(output, parameters, allow_unused=True), strict=True):
        parameter.requires_grad_(gradient is not None)


def take_what_fits(model: nn.Module, stored: Mapping[str, Tensor], source: str, besides: Sequence[str]) -> None:
    """For a warm start: each direct part or parameter of `model` that `stored` has in the same shape."""
    state = weights(model)
    for part in dict.fromkeys(name.partition(".")[0] for name in state):
        if part in besides:
            continue
        own, theirs = (
            {name: x for name, x in each.items() if name.partition(".")[0] == part} for each in (state, stored)
        )
        if {name: x.shape for name, x in own.items()} == {name: x.shape for name, x in theirs.items()}:
            state |= theirs
        else:
            say(f"note: {source} has no {part} of this shape, so that starts afresh")
    load_weights(model, state)


def check_state(state: Mapping[str, Any], cfg: RunConfig, check_start: bool) -> None:
    """On all ranks: refuse a script that would lose a parameter, or pass over --freeze or --init_from."""
    stored = {p for thing in state.values() if isinstance(thing, nn.Module) for p in thing.parameters()}
    for name, thing in state.items():
        groups = thing.param_groups if isinstance(thing, torch.optim.Optimizer) else []
        if lost := [p for group in groups for p in group["params"] if p not in stored]:
            raise UsageError(
                f"the {name} trains a parameter of the shape {list(lost[0].shape)} that no checkpoint would hold. "
                "Make it a part of the model."
            )
    if cfg.freeze and all(p.requires_grad for p in stored):
        raise UsageError("this script does not offer --freeze. Let it call parameters.freeze(model, cfg.freeze).")
    model = state.get("model")
    if check_start and cfg.init_from and isinstance(model, nn.Module):
        live, start = weights(model), {}
        with suppress(UsageError):  # the script may read it in a way of its own
            start = starting_weights(cfg.init_from)
        varied = [name for name, x in start.items() if x.numel() and x.min() < x.max()]
        if varied and fits(model, start) and not any(start[name].equal(live[name]) for name in varied):
            raise UsageError(
                "this script does not offer --init_from. Let it load starting_weights(cfg.init_from) into its model."
            )


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if hasattr(layer, "running_mean")]


def _stay_in_evaluation_mode(layer: nn.Module, _inputs: object) -> None:
    layer.training = False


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
