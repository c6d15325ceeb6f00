"""Many MLPs of one shape, each on rows of its own."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from ..._tensors import send

_MAX_PADDING = 2.0  # rows computed for each real one


def run_each(mlps: Sequence[nn.Module], rows: Tensor, counts: Sequence[int]) -> Tensor:
    """The first `counts[0]` rows through the first MLP, and so on. One without rows still gets a gradient of zero.

    A GPU takes them all in two batched products. A CPU is faster with one MLP at a time, whose rows fit its cache.
    """
    even = len(mlps) * max(counts) <= _MAX_PADDING * len(rows)
    if rows.is_cuda and len(mlps) > 1 and len(rows) and even and _is_plain(mlps[0]):
        return _batched(mlps, rows, counts)
    return torch.cat([mlp(x) for mlp, x in zip(mlps, rows.split(list(counts)), strict=True)])


def _is_plain(mlp: Any) -> bool:
    from timm.layers import Mlp

    return type(mlp) is Mlp and not any(True for part in (mlp.act, mlp.norm) for _ in part.parameters())


def _batched(mlps: Sequence[Any], rows: Tensor, counts: Sequence[int]) -> Tensor:
    longest, first = -(-max(counts) // 16) * 16, mlps[0]  # whole tiles, and fewer distinct shapes
    gaps = [i * longest - start for i, start in enumerate(accumulate(counts[:-1], initial=0))]
    gap, count = send(torch.tensor([gaps, list(counts)]), rows.device)
    slots = torch.arange(len(rows), device=rows.device) + gap.repeat_interleave(count, output_size=len(rows))
    x = rows.new_zeros(len(mlps) * longest, rows.shape[1]).index_copy_(0, slots, rows).unflatten(0, (-1, longest))
    x = first.norm(first.drop1(first.act(_linear([mlp.fc1 for mlp in mlps], x))))
    return first.drop2(_linear([mlp.fc2 for mlp in mlps], x)).flatten(0, 1).index_select(0, slots)


def _linear(layers: Sequence[nn.Linear], x: Tensor) -> Tensor:
    weight = torch.stack([layer.weight for layer in layers]).mT
    if layers[0].bias is None:
        return torch.bmm(x, weight)
    return torch.baddbmm(torch.stack([layer.bias for layer in layers])[:, None], x, weight)
