"""What train_moe.py needs beside its mathematics: the dense model, dispatch, costs, predictions, the export.

`network` is the script's `Classifier`, and `model` the same as Accelerate has prepared it.
"""

import json
import math
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from PIL import Image, ImageColor
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from common.checkpoint import Checkpoint
from common.errors import Unreadable, UsageError
from common.exports import find_start
from common.logs import say
from common.orders import Batch
from common.ranks import end_together, on_main, sum_over_ranks
from common.run import Run, outputs, parameters
from common.run.report import Figure, colour, legend, table, tag
from common.run.speed import compile_in_pieces, send
from common.state import load_weights, subset, unwrap
from readers.augment import TINY
from readers.images import IMAGE_EXTENSIONS, ImageSet
from readers.samples import Sample
from readers.sources import read_source
from recipes.hub import model_config
from recipes.vision import classifier, export
from recipes.vision.export import Card
from recipes.vision.figures import as_image, examples, picture
from recipes.vision.models import Crop, build_timm

# The dense model: a timm Swin or ViT with a head


def create_dense(
    name: str, image_size: int, labels: Sequence[str], pretrained: bool, drop_path: float, args: Sequence[str]
) -> tuple[Any, Card]:
    """By timm name, Hub id or folder. A plain transformers ViT is converted. `args` are `key=value`.

    A row of a pretrained head is kept for a class of the same name. The other classes start at zero.
    """
    config = model_config(name)
    if config.get("plainloop"):
        raise UsageError(f"{name} has layers that timm cannot build. Give it as --init_from, with its run's settings.")
    remedy = "It must be a Swin or a ViT that suits the size and --model_args."
    known = _head_labels(name, config, labels) if pretrained else []
    net, normalize, blueprint = build_timm(name, image_size, len(known or labels), pretrained, drop_path, args, remedy)
    if blueprint.tile is None or not transformer_blocks(net):
        raise UsageError(f"{name} has no transformer blocks with an MLP. It must be a Swin or a ViT.")
    if not isinstance(net.get_classifier(), nn.Linear):
        raise UsageError(f"{name} does not end in one linear head. Choose a model without a distillation token.")
    if pretrained:
        weights = net.state_dict()
        net.reset_classifier(len(labels))
        load_weights(net, _with_head_for(labels, net, weights, known, name))
    return net, Card(blueprint, normalize, Crop(crop_pct=1.0 if image_size <= TINY else 0.875), labels)


def _head_labels(name: str, config: Mapping[str, Any], labels: Sequence[str]) -> list[str]:
    """The classes of a pretrained model's head, if any of them is among `labels`. ImageNet's go by WordNet id too."""
    import timm

    known = config.get("label_names") or [
        x for _, x in sorted((int(i), x) for i, x in config.get("id2label", {}).items())
    ]
    if "label_names" not in config and set(known).isdisjoint(labels):
        registered = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
        count = len(known) or config.get("num_classes") or (registered and registered.num_classes)
        if imagenet := timm.data.infer_imagenet_subset({"num_classes": count}):
            known = timm.data.ImageNetInfo(imagenet).label_names()
    return [] if set(known).isdisjoint(labels) else list(known)


def _with_head_for(
    labels: Sequence[str], net: Any, stored: Mapping[str, Tensor], known: Sequence[str], source: str
) -> dict[str, Tensor]:
    """The `stored` weights, whose head is for the `known` classes, with that which `net` needs for `labels`."""
    if set(known).isdisjoint(labels):
        say(f"note: {source} has no head for these classes, so only its backbone is taken")
    weights, head = dict(stored), net.get_classifier()
    head_name = next(name for name, layer in net.named_modules() if layer is head)
    for name, fresh in head.named_parameters(prefix=head_name):
        old = weights.get(name, torch.zeros_like(fresh))  # an encoder has no head
        rows = dict(zip(known, old, strict=False))
        weights[name] = torch.stack([rows.get(label, torch.zeros_like(old[0])) for label in labels])
    return weights


def transformer_blocks(net: nn.Module) -> dict[str, Any]:
    """The blocks that have an `mlp`, in order: "5" is a ViT's sixth, "2.5" the sixth of a Swin's third stage."""
    return {
        ".".join(re.findall(r"\d+", name)): block
        for name, block in net.named_modules()
        if re.fullmatch(r"((layers|stages)\.\d+\.)?blocks\.\d+", name)
        and isinstance(getattr(block, "mlp", None), nn.Module)
        and any(isinstance(layer, nn.Linear) for layer in block.get_submodule("mlp").children())
    }


def choose_blocks(net: nn.Module, wanted: Sequence[str]) -> dict[str, Any]:
    """Those that --moe_blocks names. By default, as in the paper, the odd ones; in a Swin, of its last two stages."""
    blocks = transformer_blocks(net)
    if unknown := [name for name in wanted if name not in blocks]:
        raise UsageError(f"--moe_blocks {unknown[0]}: there is no such block. Choose from {' '.join(blocks)}.")
    stages = list(dict.fromkeys(name.rpartition(".")[0] for name in blocks))
    odd = [name for name in blocks if name.rpartition(".")[0] in stages[-2:] and int(name[-1]) % 2 == 1]
    chosen = wanted or odd or list(blocks)[-1:]
    return {name: block for name, block in blocks.items() if name in chosen}


def use_fused_attention(net: Any) -> None:
    """For GPUs. timm does so by default in a ViT, but not in a Swin."""
    for layer in net.modules():
        if type(layer).__name__.endswith(("WindowAttention", "BiasAttention")) and hasattr(layer, "fused_attn"):
            layer.fused_attn = True


def starting_weights(source: str, network: Any) -> dict[str, Tensor]:
    """What --init_from holds for the timm model, with or without experts. The rest of `network` is loaded now."""
    stored, net, card = export.read_start(source), network.net, network.card
    parameters.take_what_fits(network, stored.others, source, besides=("net", "normalize"))
    load_weights(card.normalize, stored.normalize)
    return _with_head_for(card.labels, net, stored.net, stored.head_labels(card.labels), source)


def model_of(source: str, layer_settings: Sequence[str]) -> dict[str, Any]:
    """The settings that build what --init_from names, as far as it tells. A dense model may get any experts."""
    start = find_start(source)
    if isinstance(start, Checkpoint):
        stored = start.manifest["settings"] if "experts" in start.manifest["settings"] else {}
    else:
        card = export.read(start)[0]
        args = [f"{key}={json.dumps(value)}" for key, value in card.blueprint.model_args.items() if key != "img_size"]
        stored = {"model": card.blueprint.architecture, "model_args": args}
        stored |= {"image_size": card.blueprint.image_size, **card.changes}
    names = ["model", "model_args", "image_size", "position_bias", "mlp_out_bias"]
    if stored.get("experts", 1) > 1:
        names += layer_settings
    return {name: stored[name] for name in names if name in stored}


# Which rank stores which expert, and how rows travel to their experts and back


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
    def forward(ctx: Any, rows: Tensor, leave: list[int], receive: list[int]) -> Tensor:
        ctx.sizes = leave, receive
        received = rows.new_empty(sum(receive), rows.shape[1])
        dist.all_to_all_single(received, rows.contiguous(), receive, leave)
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
        return _run_each(experts, rows, counts.tolist())
    own_row = F.pad(counts[None], [0, 0, rank, ranks - 1 - rank])
    sent = sum_over_ranks(send(own_row, rows.device)).cpu()  # [sender, expert]
    leaving = sent.new_zeros(ranks).index_add_(0, destinations[rank], sent[rank]).tolist()
    arriving = (sent * (destinations == rank))[:, placement.local]  # [sender, local expert]
    receive = arriving.sum(dim=1).tolist()
    # Rows arrive sender by sender, and the experts need them expert by expert.
    expert_of_row = torch.arange(len(experts)).repeat(ranks).repeat_interleave(arriving.flatten())
    order = send(expert_of_row, rows.device).argsort(stable=True)
    arrived = Exchange.apply(rows, leaving, receive).index_select(0, order)
    results = _run_each(experts, arrived, arriving.sum(dim=0).tolist())
    return Exchange.apply(results.index_select(0, order.argsort()), receive, leaving)


# Many MLPs of one shape, each on rows of its own

_MAX_PADDING = 2.0  # rows computed for each real one


def _run_each(mlps: Sequence[nn.Module], rows: Tensor, counts: Sequence[int]) -> Tensor:
    """The first `counts[0]` rows through the first MLP, and so on. One without rows still gets a gradient of zero.

    A GPU takes them all in two batched products. A CPU is faster without their padding.
    """
    if len(mlps) > 1 and len(rows) and _is_plain(mlps[0]):
        if rows.is_cuda and len(mlps) * max(counts) <= _MAX_PADDING * len(rows):
            return _batched(mlps, rows, counts)
        if rows.is_cpu and not torch.is_autocast_enabled("cpu"):
            return _grouped(mlps, rows, counts)
    return torch.cat([mlp(x) for mlp, x in zip(mlps, rows.split(list(counts)), strict=True)])


def _is_plain(mlp: Any) -> bool:
    from timm.layers import Mlp

    return type(mlp) is Mlp and not [*mlp.act.parameters(), *mlp.norm.parameters()]


def _grouped(mlps: Sequence[Any], rows: Tensor, counts: Sequence[int]) -> Tensor:
    """With one activation for all rows: PyTorch compiles a GELU for each new size, which an expert has in each step."""

    def linear(layers: Sequence[nn.Linear], x: Tensor) -> Tensor:
        return _GroupedLinear.apply(x, counts, *(each.weight for each in layers), *(each.bias for each in layers))

    first = mlps[0]
    x = first.norm(first.drop1(first.act(linear([mlp.fc1 for mlp in mlps], rows))))
    return first.drop2(linear([mlp.fc2 for mlp in mlps], x))


class _GroupedLinear(torch.autograd.Function):
    """Each run of rows through its own weight and bias, straight into its part of one result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, counts: list[int], *parameters: Tensor) -> Tensor:
        weights, biases = parameters[: len(counts)], parameters[len(counts) :]
        ctx.counts, ctx.has_bias = counts, biases[0] is not None
        ctx.save_for_backward(x, *weights)
        y = x.new_empty(len(x), len(weights[0]))
        for rows, out, weight, bias in zip(x.split(counts), y.split(counts), weights, biases, strict=True):
            torch.addmm(bias if ctx.has_bias else x.new_zeros(()), rows, weight.T, out=out)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        of_x, of_weights, of_biases = x.new_empty(x.shape), [], []
        parts = (each.split(ctx.counts) for each in (x, gradient, of_x))
        for weight, rows, part, out in zip(weights, *parts, strict=True):
            torch.mm(part, weight, out=out)
            of_weights.append(part.T @ rows)
            of_biases.append(part.sum(dim=0) if ctx.has_bias else None)
        return of_x, None, *of_weights, *of_biases


def _batched(mlps: Sequence[Any], rows: Tensor, counts: Sequence[int]) -> Tensor:
    first = mlps[0]
    longest = 16 * math.ceil(max(counts) / 16)  # whole tiles, and fewer distinct shapes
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


# What a mixture costs: work, parameters and time


@torch.no_grad()
def multiply_adds(net: nn.Module, image_size: int) -> tuple[int, dict[str, int]]:
    """Swin's "FLOPs" for one picture: matrix products, plus one for each normalised value. Also each MLP's."""
    norms = {torch.ops.aten.native_layer_norm: lambda shape, *_, **__: 2 * math.prod(shape)}
    training = net.training
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=norms) as counter:
        net.eval()(torch.zeros(1, 3, image_size, image_size))
    net.train(training)
    counts = {name.partition(".")[2]: sum(ops.values()) // 2 for name, ops in counter.get_flop_counts().items()}
    names = {module: name for name, module in net.named_modules()}
    mlps = {name: counts[names[block.mlp]] for name, block in transformer_blocks(net).items()}
    return counter.get_total_flops() // 2, mlps


def print_costs(network: Any, placement: Placement, work: int, mlp_work: Mapping[str, int], rows: float) -> None:
    """As the paper counts them. `work` and `mlp_work` are the dense model's `multiply_adds`.

    `rows` is how many rows the experts compute for each token, at full capacity.
    """
    own = sum(p.numel() for p in network.expert_parameters())
    shared = sum(p.numel() for p in network.parameters()) - own
    one = own // len(placement.local)  # one expert in each layer
    single, whole = shared + one, shared + one * placement.experts
    work += round((rows - 1) * sum(mlp_work[name] for name in network.mixtures))
    counts = f"{single / 1e6:.2f}M single and {whole / 1e6:.2f}M whole parameters"
    say(f"{network.card.blueprint.architecture}: {counts}, {work / 1e9:.4g} GFLOPs for each picture")
    if network.mixtures:
        origin = ", upcycled" if any(layer.upcycled for layer in network.mixtures.values()) else ""
        blocks = " ".join(network.mixtures)
        say(f"{placement.experts} experts in blocks {blocks}{origin}; {len(placement.local)} on rank 0")


@torch.no_grad()
def time_forward(
    accelerator: Accelerator, network: Any, samples: Sequence[Sample], batch_size: int, compiled: bool
) -> dict[str, float]:
    """50 passes to warm up and 30 timed ones, on one batch. It prints the result, and writes nothing."""
    size = max(1, batch_size // accelerator.num_processes)
    pictures = ImageSet(samples, network.card.view)
    views = []
    for index in range(min(size, len(pictures))):
        with suppress(Unreadable):
            views.append(pictures[(accelerator.process_index * size + index) % len(pictures)]["pixels"])
    if not views:
        raise UsageError("none of the first validation pictures can be read. Check the data.")
    network.to(accelerator.device).eval()
    x = network.normalize(torch.stack((views * size)[:size]).to(accelerator.device))
    forward = compile_in_pieces(network) if compiled else network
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


# Predictions


def classify(run: Run, model: Any, network: Any, samples: Sequence[Sample]) -> tuple[dict[str, Tensor], Tensor]:
    """One row for each readable sample, and the tokens that each expert got: [layer, expert]."""
    loads = []

    def compute(batch: Batch) -> dict[str, Tensor]:
        logits, embedding, _ = model(network.normalize(batch["pixels"]))
        real = batch["index"][0] >= 0  # not a stand-in
        loads.append(network.counts()[:, 0].to(logits.device) * real)
        log_p = logits.float().log_softmax(dim=1)
        loss = F.nll_loss(log_p, batch["label"], ignore_index=-1, reduction="none")
        return {"probabilities": log_p.exp(), "embedding": embedding.float(), "loss": loss}

    rows = classifier.collect(run, network.card, samples, compute)
    return rows, sum_over_ranks(torch.stack(loads).sum(dim=0)).cpu()


def predict(run: Run, network: Any, source: str) -> None:
    samples = read_source(source, IMAGE_EXTENSIONS, cfg=run.cfg)
    rows, _ = classify(run, network, network, samples)
    classifier.write_predictions(run, network.card, samples, rows)


# The log and the report

_MOST_LAYERS = 8  # in the report's figure


def load_metrics(blocks: Sequence[str], counts: Tensor) -> dict[str, float]:
    """Each expert's share of its layer's choices, and the share that found no room."""
    metrics: dict[str, float] = {}
    for name, (wanted, kept) in zip(blocks, counts.tolist(), strict=True):
        metrics |= {f"load/{name}/{expert}": rows / sum(wanted) for expert, rows in enumerate(wanted)}
        metrics[f"dropped/{name}"] = 1 - sum(kept) / sum(wanted)
    return metrics


@torch.no_grad()
def show_routing(run: Run, network: Any, samples: Sequence[Sample]) -> None:
    """Add `routing` to the report."""
    chosen, batch = on_main(lambda: examples(samples, network.card.view))
    if chosen and network.mixtures:
        network(network.normalize(batch["pixels"].to(run.accelerator.device)))  # on all ranks: they hold the experts
        choices = {name: layer.chosen[:, 0].view(len(chosen), -1) for name, layer in network.mixtures.items()}
        run.illustrate(lambda: routing(chosen, batch["pixels"], choices, network.counts().shape[2]))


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


# The export

_SNIPPET = """\
from PIL import Image
from train_moe import load_classifier  # `plainloop copy moe .` puts it here

model = load_classifier(folder)
pixels = model.card.view(Image.open(photo).convert("RGB"))["pixels"]
label = model.card.labels[model(model.normalize(pixels[None])).logits.argmax()]
"""


def export_model(run: Run, model: nn.Module, card: Card, val: Sequence[Sample], read: Callable[[Run], Any]) -> Any:
    """Only checkpoints have every rank's experts. Write them to one file, `read` it back, and check it.

    Only the export is calibrated.
    """

    def logits(batch: Batch) -> Tensor:
        return model(card.normalize(batch["pixels"])).logits

    def write(folder: Path) -> None:
        net: Any = unwrap(model).net
        trained = run.best_weights()
        calibrated = classifier.sharpened(subset(trained, "net"), net, [net.get_classifier()], sharpness)
        export.write(folder, card, calibrated, export.around(trained, "net"))

    sharpness = classifier.calibrate(run, model, card, val, logits)
    return outputs.export(
        run,
        model,
        ImageSet(val, card.view),
        write=write,
        read=read,
        compute=lambda _, batch: sharpness * logits(batch),
        compute_exported=lambda exported, batch: exported(exported.normalize(batch["pixels"])).logits,
    )


def write_model_card(run: Run, network: Any, experts: int, metrics: Mapping[str, float], source: str | None) -> None:
    """`source` is the pretrained model that was upcycled."""
    classes, blueprint = len(network.card.labels), network.card.blueprint
    layers = f"{experts} experts in each of {len(network.mixtures)} blocks" if network.mixtures else "no experts"
    about = f"A classifier for {classes} classes at {blueprint.image_size} px with {layers}, trained with plainloop."
    outputs.write_model_card(
        run, blueprint.architecture, about, metrics, export.with_scale(_SNIPPET), "plainloop", [source]
    )
