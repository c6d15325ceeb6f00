"""Which rank stores which expert, and how rows travel to their experts and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from ..._tensors import send
from ...ranks import sum_over_ranks
from .grouped import run_each


@dataclass(frozen=True)
class Placement:
    """Which rank stores which expert. With more ranks than experts, neighbouring ranks hold copies of one."""

    experts: int
    rank: int = 0
    ranks: int = 1

    def holders(self, expert: int) -> range:
        first = expert * self.ranks // self.experts
        return range(first, max(first + 1, (expert + 1) * self.ranks // self.experts))

    @cached_property
    def local(self) -> list[int]:
        return [expert for expert in range(self.experts) if self.rank in self.holders(expert)]

    @cached_property
    def destinations(self) -> Tensor:
        """[sender, expert]: the rank that gets those rows. Copies share the senders between them."""
        holders = [self.holders(expert) for expert in range(self.experts)]
        return torch.tensor([[ranks[sender % len(ranks)] for ranks in holders] for sender in range(self.ranks)])

    @cached_property
    def copies(self) -> Any:
        """The process group that holds this rank's expert, if there are copies. First use is collective."""
        if not 1 < self.experts < self.ranks:
            return None
        return dist.new_subgroups_by_enumeration([list(self.holders(expert)) for expert in range(self.experts)])[0]


class Exchange(torch.autograd.Function):
    """All-to-all with unpadded rows. Gradients travel back the way the rows came."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, send: list[int], receive: list[int]) -> Tensor:
        ctx.sizes = send, receive
        received = rows.new_empty(sum(receive), rows.shape[1])
        dist.all_to_all_single(received, rows.contiguous(), receive, send)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return Exchange.apply(gradient, *reversed(ctx.sizes)), None, None


def dispatch(placement: Placement, experts: Sequence[nn.Module], rows: Tensor, counts: Tensor) -> Tensor:
    """Each row through its expert, wherever that is. An idle expert runs too: all ranks must exchange.

    `experts` are this rank's. `rows` are sorted by expert, and `counts` says how many each of all experts gets.
    """
    rank, ranks, destinations = placement.rank, placement.ranks, placement.destinations
    if ranks == 1:
        return run_each(experts, rows, counts.tolist())
    own_row = F.pad(counts[None], [0, 0, rank, ranks - 1 - rank])
    table = sum_over_ranks(send(own_row, rows.device)).cpu()  # [sender, expert]
    leaving = table.new_zeros(ranks).index_add_(0, destinations[rank], table[rank]).tolist()
    arriving = (table * (destinations == rank))[:, placement.local]  # [sender, local expert]
    receive = arriving.sum(dim=1).tolist()
    # Rows arrive sender by sender, and the experts need them expert by expert.
    expert_of_row = torch.arange(len(experts)).repeat(ranks).repeat_interleave(arriving.flatten())
    order = send(expert_of_row, rows.device).argsort(stable=True)
    arrived = Exchange.apply(rows, leaving, receive).index_select(0, order)
    outputs = run_each(experts, arrived, arriving.sum(dim=0).tolist())
    return Exchange.apply(outputs.index_select(0, order.argsort()), receive, leaving)
