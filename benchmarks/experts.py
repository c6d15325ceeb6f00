"""An expert layer's forward and backward pass, with its routing and balance loss, against one dense MLP."""

from collections.abc import Callable, Iterator

import torch
from torch import nn

from common.hardware import keep_freed_memory
from train_moe import Config, MoE, Placement

from .harness import Comparison, Setup, apart, interleave, timed

TOKENS, WIDTH = 6272, 192


def expert_layer(setup: Setup) -> Iterator[Comparison]:
    large = [(8 * TOKENS, 4 * WIDTH)] if setup.device.type == "cuda" else []  # the small one only measures launches
    for tokens, width in [(TOKENS, WIDTH), *large]:
        for experts, target in [(8, 1.15), (32, 1.25)]:
            ours, theirs, dropped = apart(measure, setup, tokens, width, experts)
            work = f"Expert layer, {experts} experts, {tokens} tokens of width {width}"
            yield Comparison(work, "a dense MLP", target, ours, theirs, True, {"tokens dropped": dropped})


def measure(setup: Setup, tokens: int, width: int, experts: int) -> tuple[list[float], list[float], int]:
    from timm.layers import Mlp

    keep_freed_memory()  # as in a run. Without it, the dense MLP's large blocks would cost it page faults
    torch.manual_seed(0)
    device, dense = setup.device, Mlp(width, 4 * width)
    # Room for every token and no dropout, so that both do the same work.
    moe = MoE(Config(experts=experts, expert_dropout=0, capacity_factor=2), dense, Placement(experts))
    x = torch.randn(tokens, width, device=device, requires_grad=True)

    def step(layer: nn.Module) -> Callable[[], None]:
        def forward_and_backward() -> None:
            with torch.autocast("cuda", torch.bfloat16, enabled=device.type == "cuda"):
                y = layer(x)
            (y.float().mean() + getattr(layer, "loss", 0)).backward()
            layer.zero_grad()
            x.grad = None

        layer.to(device)
        return forward_and_backward

    repeats = 20 if device.type == "cuda" else 2
    ours, theirs = interleave(setup.rounds or 11, timed(step(moe), repeats), timed(step(dense), repeats))
    return ours, theirs, int((moe.counts[0] - moe.counts[1]).sum())
