"""The report's figure for a mixture of experts."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from PIL import Image, ImageColor
from torch import Tensor, nn

from common.errors import Unreadable, UsageError
from common.logs import say
from common.ranks import end_together, on_main, sum_over_ranks
from common.run import Run
from common.run.report import Figure, as_image, colour, legend, picture, table, tag
from common.run.speed import compile_in_pieces, send
from readers.images import ImageSet
from readers.samples import Sample
from recipes.vision.figures import examples

# Many MLPs of one shape, each on rows of its own.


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


# Which rank stores which expert, and how rows travel to their experts and back.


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


# What a mixture costs: parameters, work and time. `cfg` is the script's, and `model` its `Classifier`.


def print_costs(cfg: Any, model: Any, placement: Placement, work: int, mlp_work: Mapping[str, int]) -> None:
    """As the paper counts them. `work` and `mlp_work` are the dense model's `multiply_adds`."""
    own = sum(p.numel() for p in model.expert_parameters())
    shared = sum(p.numel() for p in model.parameters()) - own
    one = own // len(placement.local)  # one expert in each layer
    rows = min(cfg.top_k, cfg.experts) * (abs(cfg.capacity_factor) or 1)  # for each token, at full capacity
    work += round((rows - 1) * sum(mlp_work[name] for name in model.mixtures))
    counts = f"{(shared + one) / 1e6:.2f}M single and {(shared + one * cfg.experts) / 1e6:.2f}M whole parameters"
    say(f"{model.card.blueprint.architecture}: {counts}, {work / 1e9:.4g} GFLOPs for each picture")
    if model.mixtures:
        origin = ", upcycled" if any(moe.upcycled for moe in model.mixtures.values()) else ""
        say(f"{cfg.experts} experts in blocks {' '.join(model.mixtures)}{origin}; {len(placement.local)} on rank 0")


@torch.no_grad()
def time_forward(cfg: Any, accelerator: Accelerator, model: Any, samples: Sequence[Sample]) -> dict[str, float]:
    """50 passes to warm up and 30 timed ones, on one batch. It prints the result, and writes nothing."""
    size = max(1, cfg.batch_size // accelerator.num_processes)
    pictures, views = ImageSet(samples, model.card.view), []
    for index in range(min(size, len(pictures))):
        with suppress(Unreadable):
            views.append(pictures[(accelerator.process_index * size + index) % len(pictures)]["pixels"])
    if not views:
        raise UsageError("none of the first validation pictures can be read. Check the data.")
    model.to(accelerator.device).eval()
    x = model.normalize(torch.stack((views * size)[:size]).to(accelerator.device))
    forward = compile_in_pieces(model) if cfg.compile else model
    for passes in (50, 30):
        began = time.perf_counter()
        with accelerator.autocast():
            for _ in range(passes):
                logits = forward(x).logits
        logits.cpu()  # waits for the device
    result = {"images_per_s_per_process": round(30 * size / (time.perf_counter() - began), 1), "batch": size}
    say(json.dumps(result))
    end_together()
    return result


_MOST_LAYERS = 8


@torch.no_grad()
def show_routing(run: Run, model: Any, samples: Sequence[Sample]) -> None:
    """Add `routing` to the report. `model` is the script's `Classifier`."""
    chosen, batch = on_main(lambda: examples(samples, model.card.view))
    if chosen and model.mixtures:
        model(model.normalize(batch["pixels"].to(run.accelerator.device)))  # on all ranks: they hold the experts
        choices = {name: moe.chosen[:, 0].view(len(chosen), -1) for name, moe in model.mixtures.items()}
        run.illustrate(lambda: routing(chosen, batch["pixels"], choices, model.counts().shape[2]))


def routing(samples: Sequence[Sample], pixels: Tensor, choices: Mapping[str, Tensor], experts: int) -> Figure:
    """For each block, every token's expert: [images, tokens], with any class tokens first."""
    photos, names = [as_image(x) for x in pixels], list(choices)
    palette = torch.tensor([ImageColor.getrgb(colour(expert)) for expert in range(experts)], dtype=torch.uint8)
    columns = {"picture": [picture(photo, name=s.name) for photo, s in zip(photos, samples, strict=True)]}
    for name in names[:: math.ceil(len(names) / _MOST_LAYERS)]:
        side = math.isqrt(choices[name].shape[1])
        grids = palette[choices[name][:, -side * side :].cpu().unflatten(1, (side, side))]
        tints = (Image.fromarray(grid.numpy()).resize(photos[0].size, Image.Resampling.NEAREST) for grid in grids)
        greys = (photo.convert("L").convert("RGB") for photo in photos)
        columns[f"block {name}"] = [picture(Image.blend(*pair, 0.6)) for pair in zip(greys, tints, strict=True)]
    grid = table(list(columns), zip(*columns.values(), strict=True), "pictures")
    body = tag("div", legend([f"expert {expert}" for expert in range(experts)]), grid)
    caption = "Each patch is tinted by the expert that it chose first. "
    caption += "Among the curves, load/BLOCK is each expert's share of that block's tokens."
    return Figure("Patches and their experts", caption, body)
