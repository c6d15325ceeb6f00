"""A mixture-of-experts image classifier, with its experts spread over the processes.

Swin-MoE (Hwang et al., "Tutel: Adaptive Mixture-of-Experts at Scale", 2023), for any timm Swin or ViT.

    accelerate launch train_moe.py                          # a one-minute demo on digits
    accelerate launch train_moe.py --config configs/moe/cpu.yaml --data photos --output_dir runs/photos

The same command again resumes the run. See docs/moe.md and docs/runs.md.
"""

import copy
import json
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

from common.batches import derive_seed
from common.config import RunConfig, parse, setting
from common.errors import Unreadable, UsageError, exit_on_error
from common.hardware import make_accelerator
from common.logs import say
from common.media.images import IMAGE_EXTENSIONS, ImageSet, digits
from common.media.samples import Sample
from common.media.sources import read_source
from common.media.splits import fingerprint, labelled, load_splits, load_validation, with_labels
from common.media.supervised import TINY, Mixer, TrainingView
from common.outputs import write_model_card, write_predictions
from common.parameters import block_names, freeze
from common.ranks import gather_rows, on_main, sum_over_ranks
from common.report import mistakes, pictures
from common.run import Run
from common.schedules import cosine, set_lr
from common.speed import compile_in_pieces
from common.state import load_weights, subset, unsharded
from common.vision.classifier import (
    Card,
    create_classifier,
    multiply_adds,
    read_classifier,
    save_classifier,
    transformer_blocks,
    use_fused_attention,
    warm_start_weights,
)
from common.vision.grouped import run_each

# Settings


@dataclass
class Config(RunConfig):
    output_dir: str = setting("runs/moe", "The run's folder. The same command again resumes it", harmless=True)
    batch_size: int = setting(128, "Pictures per update, over all processes", low=1)
    lr: float = setting(5e-4, "Peak learning rate", low=0)
    model: str = setting("swin_tiny_patch4_window7_224", "A timm Swin or ViT: name, Hub id or folder", path=True)
    model_args: list[str] = setting([], "Arguments for the timm model, such as window_size=4")
    pretrained: bool | None = setting(None, "Upcycle the model's weights (default: for a Hub id, folder or name.tag)")
    image_size: int = setting(224, "Side of the model's input", low=8)
    position_bias: Literal["table", "mlp"] = setting("table", "Swin's learned table, or the paper's small MLP")
    mlp_out_bias: bool = setting(True, "Give MLPs and experts an output bias; the paper's have none")
    init_std: float = setting(0.02, "Of new linear weights", low=0)
    experts: int = setting(8, "Experts in each layer, over all processes; 1 gives the dense twin", low=1)
    moe_blocks: list[str] = setting([], "BLOCK or STAGE.BLOCK, from 0 (default: odd ones; in a Swin's last two stages)")
    top_k: int = setting(1, "Experts for each token", low=1)
    router: Literal["linear", "cosine"] = setting("linear", "How tokens are scored against experts")
    noise: float = setting(1.0, "In training, logits get noise of this size divided by --experts", low=0)
    capacity_factor: float = setting(1.25, "An expert takes this multiple of its fair share; 0: no limit")
    prioritize: bool = setting(True, "A full expert drops its least certain tokens, rather than the last")
    normalize_gates: bool = setting(False, "With --top_k above 1, make a token's gates sum to 1")
    balance: Literal["load_importance", "tutel", "gshard", "bias", "off"] = setting(
        "load_importance", "What keeps the experts equally busy: one of three losses, or a routing bias"
    )
    balance_weight: float = setting(0.01, "Weight of each layer's balance loss", low=0)
    bias_rate: float = setting(1e-3, "For --balance bias: the change in each update", low=0)
    expert_dropout: float = setting(0.1, "On an expert's hidden units", low=0, high=0.99)
    drop_path: float = setting(0.1, "Stochastic depth of the last block", low=0, high=0.99)
    min_crop: float = setting(0.08, "Smallest share of the area in a crop, above 32 px", low=0.01, high=1)
    shift: int = setting(4, "Up to 32 px, pictures are not cropped but shifted by up to this many pixels", low=0)
    flip: bool = setting(True, "Mirror half of the pictures")
    rand_augment: str | None = setting("rand-m9-mstd0.5-inc1", "timm's RandAugment, or none")
    erasing: float = setting(0.25, "Chance of random erasing", low=0, high=1)
    mixup: float = setting(0.8, "Mixup's alpha; 0: off", low=0)
    cutmix: float = setting(1.0, "CutMix's alpha; 0: off", low=0)
    smoothing: float = setting(0.1, "Label smoothing", low=0, high=1)
    lr_batch_size: int | None = setting(None, "If set, --lr is meant for this batch size and is scaled", low=1)
    warmup: float = setting(0.1, "Share of the run spent warming up", low=0, high=1)
    weight_decay: float = setting(0.1, "AdamW's decay; none on biases, norms, positions and cosine routers", low=0)
    clip_grad: float = setting(3.0, "Largest norm of the whole gradient; 0: no clipping", low=0)
    throughput: bool = setting(False, "Only time the model's forward pass on validation pictures", harmless=True)

    @property
    def starts_pretrained(self) -> bool:
        return bool(re.search(r"[./\\]", self.model)) if self.pretrained is None else self.pretrained

    def check(self) -> None:
        super().check()
        if self.experts > 1 and self.balance in ("load_importance", "tutel") and self.balance_weight and not self.noise:
            raise UsageError(f"--balance {self.balance} needs --noise above 0. Without noise, use gshard or bias.")
        if self.starts_pretrained and (self.position_bias == "mlp" or not self.mlp_out_bias):
            raise UsageError(
                f"--position_bias mlp and --mlp_out_bias false would discard weights of {self.model}. "
                "Use --position_bias table --mlp_out_bias true, or --pretrained false."
            )
        if any(re.search(r"experts\.\d", prefix) for prefix in self.freeze):
            raise UsageError("--freeze cannot single out an expert. End the prefix at `mlp.experts`.")


# What it takes, beside timm's own config, to build the trained model again.
LAYER_SETTINGS = ("position_bias", "mlp_out_bias", "experts", "moe_blocks", "top_k", "router", "normalize_gates")

DEMO = {
    "output_dir": "runs/moe-demo",
    "model_args": ["patch_size=2", "embed_dim=32", "depths=[1,2]", "num_heads=[2,4]", "window_size=4"],
    "image_size": 16,
    "experts": 4,
    "shift": 1,
    "flip": False,
    "rand_augment": None,
    "erasing": 0.0,
    "mixup": 0.0,
    "cutmix": 0.0,
    "drop_path": 0.0,
    "batch_size": 64,
    "epochs": 30,
    "lr": 3e-3,
    "log_every": 50,
    "eval_every": 250,
    "save_every": 250,
}

# Model: routing and its balance loss


class CosineRouter(nn.Module):
    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 256)
        self.embeddings = nn.Parameter(0.01 * torch.randn(experts, 256))
        self.log_scale = nn.Parameter(torch.tensor([math.log(1 / 0.5)]))

    def forward(self, x: Tensor) -> Tensor:
        cosines = F.normalize(self.project(x), dim=1) @ F.normalize(self.embeddings, dim=1).T
        return cosines * self.log_scale.clamp(max=math.log(100)).exp()


def capacity(tokens: int, experts: int, k: int, factor: float, ranks_per_expert: int = 1) -> int:
    """The rows that one rank may send to one expert.

    In Tutel a negative factor also shrinks the padding to the longest queue. Here there is none to shrink.
    """
    rows = min(k, experts) * int(abs(factor) * math.ceil(tokens / experts))
    return math.ceil(rows / ranks_per_expert) * ranks_per_expert


def queue_up(chosen: Tensor, wanted: Tensor, priority: Tensor | None) -> tuple[Tensor, Tensor]:
    """Sort the choices by expert. Returns their positions in `chosen.flatten()`, and their places in the queue.

    `chosen` is [tokens, k], and `wanted` counts each expert in it. All first choices queue before any second one.
    """
    (count, k), device = chosen.shape, chosen.device
    tokens = torch.arange(count, device=device) if priority is None else priority.argsort(descending=True, stable=True)
    arrivals = (k * tokens + torch.arange(k, device=device)[:, None]).flatten()
    expert, order = chosen.flatten()[arrivals].sort(stable=True)
    return arrivals[order], torch.arange(count * k, device=device) - (wanted.cumsum(0) - wanted)[expert]


def balance_loss(kind: str, logits: Tensor, noisy: Tensor, chosen: Tensor, sigma: float) -> Tensor:
    """On this rank's tokens, before any are dropped. Logits are [tokens, experts]."""
    experts = logits.shape[1]
    if kind == "gshard":
        return experts * noisy.softmax(dim=1).mean(dim=0) @ F.one_hot(chosen[:, 0], experts).float().mean(dim=0)
    clean, threshold = logits.softmax(dim=1), noisy.gather(1, chosen[:, -1:])
    # The chance that an expert would be chosen under fresh noise. Tutel compares a probability with a logit here.
    # Past 8 deviations only denormal numbers are left, which a CPU is slow at.
    load = torch.special.ndtr((((clean if kind == "tutel" else logits) - threshold) / sigma).clamp(-8, 8))
    totals = torch.stack([clean.sum(dim=0), load.sum(dim=0)])
    return (totals.var(dim=1) / (totals.mean(dim=1) ** 2 + 1e-10)).mean()


# Model: experts and their exchange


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


class MoE(nn.Module):
    """Takes the place of a block's MLP. Its experts start as copies of that, and are named by global index."""

    bias: Tensor
    upcycled: Tensor

    def __init__(self, cfg: Config, mlp: nn.Module, placement: Placement) -> None:
        super().__init__()
        self.cfg, self.placement = cfg, placement
        width = next(layer.in_features for layer in mlp.children() if isinstance(layer, nn.Linear))
        linear = cfg.router == "linear"
        self.router = nn.Linear(width, cfg.experts, bias=False) if linear else CosineRouter(width, cfg.experts)
        self.experts = nn.ModuleDict({str(expert): copy.deepcopy(mlp) for expert in placement.local})
        for expert in self.experts.values():
            setattr(expert, "drop1" if hasattr(expert, "drop1") else "drop", nn.Dropout(cfg.expert_dropout))
        self.register_buffer("bias", torch.zeros(cfg.experts))
        self.register_buffer("upcycled", torch.tensor(False))
        # Of the last forward pass: the balance loss, each expert's [wanted, kept] rows, and each token's experts.
        self.loss, self.counts = torch.zeros(()), torch.zeros(2, cfg.experts, dtype=torch.long)
        self.chosen = torch.zeros(0, 1, dtype=torch.long)

    @torch.compiler.disable  # its shapes change with every batch
    def forward(self, x: Tensor) -> Tensor:
        tokens, device = x.flatten(0, -2), x.device.type
        with torch.autocast(device, enabled=False):
            gates, picked = self.route(tokens.float())
        owners = picked // gates.shape[1]
        if torch.is_autocast_enabled(device):
            tokens = tokens.to(torch.get_autocast_dtype(device))  # half the bytes to send
        outputs = self.consult(tokens.index_select(0, owners), self.counts[1]) * gates.flatten()[picked, None]
        # A token that was dropped gets zero, and keeps its residual.
        return outputs.new_zeros(tokens.shape).index_add_(0, owners, outputs).view(x.shape)

    def route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The gates, [tokens, k], and which of them (flattened) found room, sorted by expert."""
        cfg, k, sigma = self.cfg, min(self.cfg.top_k, self.cfg.experts), self.cfg.noise / self.cfg.experts
        logits = self.router(tokens)
        noisy = logits + sigma * torch.randn_like(logits) if self.training and sigma else logits
        probabilities = noisy.softmax(dim=1)
        # The bias steers the choice, never the gate.
        chosen = self.chosen = (probabilities + self.bias).topk(k, dim=1).indices
        gates = probabilities.gather(1, chosen)
        if self.training and cfg.balance_weight and cfg.balance not in ("bias", "off"):
            self.loss = balance_loss(cfg.balance, logits, noisy, chosen, sigma)

        wanted = (chosen.reshape(-1, 1) == torch.arange(cfg.experts, device=chosen.device)).sum(dim=0)
        limited = self.training and cfg.capacity_factor != 0  # so a prediction never depends on its batch
        picked, place = queue_up(chosen, wanted, gates[:, 0].detach() if limited and cfg.prioritize else None)
        copies = max(1, self.placement.ranks // cfg.experts)
        room = max(1, capacity(len(tokens), cfg.experts, k, cfg.capacity_factor, copies)) if limited else len(picked)
        self.counts = torch.stack([wanted, wanted.clamp(max=room)]).cpu()  # the layer's one wait for the device
        if (kept := int(self.counts[1].sum())) < len(picked):
            picked = picked[(place >= room).int().argsort(stable=True)[:kept]]

        # Copies of one MLP give that MLP's output if the gates sum to 1. A lone gate divided by itself would
        # teach the router nothing, so there the divisor counts as a constant.
        total = gates.sum(dim=1, keepdim=True).clamp_min(torch.finfo(torch.float32).eps)
        unit = gates / (total if k > 1 else total.detach())
        return torch.where(self.upcycled | (cfg.normalize_gates and k > 1), unit, gates), picked

    def consult(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Each row through its expert, wherever that is. An idle expert runs too: all ranks must exchange."""
        place, experts = self.placement, list(self.experts.values())
        if place.ranks == 1:
            return run_each(experts, rows, counts.tolist())
        table = F.pad(counts[None], [0, 0, place.rank, place.ranks - 1 - place.rank])
        table = sum_over_ranks(table.to(rows.device, non_blocking=True)).cpu()  # [sender, expert]
        send = table.new_zeros(place.ranks).index_add_(0, place.destinations[place.rank], table[place.rank]).tolist()
        arriving = (table * (place.destinations == place.rank))[:, place.local]  # [sender, local expert]
        receive = arriving.sum(dim=1).tolist()
        # Rows arrive sender by sender, and the experts need them expert by expert.
        expert_of_row = torch.arange(len(experts)).repeat(place.ranks).repeat_interleave(arriving.flatten())
        order = expert_of_row.to(rows.device, non_blocking=True).argsort(stable=True)
        arrived = Exchange.apply(rows, send, receive).index_select(0, order)
        outputs = run_each(experts, arrived, arriving.sum(dim=0).tolist())
        return Exchange.apply(outputs.index_select(0, order.argsort()), receive, send)


# Model: the classifier


class Output(NamedTuple):
    logits: Tensor
    embedding: Tensor
    balance_loss: Tensor


class Classifier(nn.Module):
    """A timm model, from normalised pictures to an `Output`. `add_experts` makes it a mixture."""

    def __init__(self, net: Any, card: Card) -> None:
        super().__init__()
        self.net, self.normalize, self.card = net, card.normalize, card
        self.mixtures: dict[str, MoE] = {}  # by block
        self._no_split_modules = block_names(self)

    def forward(self, x: Tensor) -> Output:
        embedding = self.net.forward_head(self.net.forward_features(x), pre_logits=True)
        logits = self.net.get_classifier()(embedding)
        return Output(logits, embedding, sum((moe.loss for moe in self.mixtures.values()), logits.new_zeros(())))

    def expert_parameters(self) -> list[nn.Parameter]:
        return [p for moe in self.mixtures.values() for p in moe.experts.parameters()]

    def counts(self) -> Tensor:
        """[layer, wanted or kept, expert], for the last forward pass."""
        return torch.stack([moe.counts for moe in self.mixtures.values()]) if self.mixtures else torch.zeros(0, 2, 1)

    def add_experts(self, cfg: Config, placement: Placement) -> None:
        blocks = transformer_blocks(self.net)
        stages = list(dict.fromkeys(name.rpartition(".")[0] for name in blocks))
        usual = [name for name in blocks if name.rpartition(".")[0] in stages[-2:] and int(name[-1]) % 2]
        if unknown := [name for name in cfg.moe_blocks if name not in blocks]:
            raise UsageError(f"--moe_blocks {unknown[0]}: there is no such block. Choose from {' '.join(blocks)}.")
        for name, block in blocks.items():
            if cfg.experts > 1 and name in (cfg.moe_blocks or usual or list(blocks)[-1:]):
                block.mlp = self.mixtures[name] = MoE(cfg, block.mlp, placement)
        # DDP would overwrite these with rank 0's at the start, and average the gradients of different experts.
        own = set(self.expert_parameters())
        self._ddp_params_and_buffers_to_ignore = [name for name, p in self.named_parameters() if p in own]

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """From weights with all the experts, take the shared ones and this rank's."""
        live = self.net.state_dict()
        load_weights(self.net, {name: x for name, x in weights.items() if name in live or ".experts." not in name})


def apply_swin_moe_changes(cfg: Config, net: nn.Module) -> None:
    if cfg.position_bias == "mlp":
        from common.vision.position_bias import use_mlp_position_bias

        use_mlp_position_bias(net)
    for block in [] if cfg.mlp_out_bias else transformer_blocks(net).values():
        block.mlp.fc2.bias = None


@torch.no_grad()
def initialise(module: nn.Module, std: float, seed: int) -> None:
    """With a generator of its own, so that an expert starts the same on whichever rank it lives."""
    generator = torch.Generator().manual_seed(seed)
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.normal_(0, std, generator=generator)
            if layer.bias is not None:
                layer.bias.zero_()


def build_model(cfg: Config, labels: Sequence[str], placement: Placement, resumed: bool = False) -> Classifier:
    pretrained = cfg.starts_pretrained and not (resumed or cfg.init_from)
    net, normalize, blueprint = create_classifier(
        cfg.model, cfg.image_size, len(labels), pretrained=pretrained, drop_path=cfg.drop_path, args=cfg.model_args
    )
    work, mlp_work = multiply_adds(net, cfg.image_size)
    apply_swin_moe_changes(cfg, net)
    if not pretrained:
        initialise(net, cfg.init_std, derive_seed(cfg.seed, "shared"))
    stock = cfg.experts == 1 and cfg.position_bias == "table" and cfg.mlp_out_bias
    changes = {} if stock else {name: getattr(cfg, name) for name in LAYER_SETTINGS}
    model = Classifier(net, Card(blueprint, normalize, 1.0 if cfg.image_size <= TINY else 0.875, labels, changes))

    stored = warm_start_weights(Path(cfg.init_from), net, model.card) if cfg.init_from and not resumed else {}
    dense_start = bool(stored) and not any(".experts." in name for name in stored)
    if dense_start:
        model.load(stored)
    model.add_experts(cfg, placement)
    for name, moe in model.mixtures.items():
        initialise(moe.router, cfg.init_std, derive_seed(cfg.seed, "router", name))
        moe.upcycled.fill_(pretrained or dense_start)
        for number, expert in {} if moe.upcycled else moe.experts.items():
            initialise(expert, cfg.init_std, derive_seed(cfg.seed, "expert", name, number))
    if stored and not dense_start:
        model.load(stored)

    own = sum(p.numel() for p in model.expert_parameters())
    shared, one = sum(p.numel() for p in model.parameters()) - own, own // len(placement.local)
    rows = min(cfg.top_k, cfg.experts) * (abs(cfg.capacity_factor) or 1)  # for each token, at full capacity
    work += round((rows - 1) * sum(mlp_work[name] for name in model.mixtures))
    counts = f"{(shared + one) / 1e6:.2f}M single and {(shared + one * cfg.experts) / 1e6:.2f}M whole parameters"
    say(f"{blueprint.architecture}: {counts}, {work / 1e9:.4g} GFLOPs for each picture")
    if model.mixtures:
        origin = ", upcycled" if pretrained or dense_start else ""
        say(f"{cfg.experts} experts in blocks {' '.join(model.mixtures)}{origin}; {len(placement.local)} on rank 0")
    return model


def load_classifier(folder: str | os.PathLike[str], rank: int = 0, ranks: int = 1) -> Classifier:
    """An export, ready to evaluate: by default with all its experts, on the CPU."""
    card, weights = read_classifier(Path(folder))
    cfg, model = Config(**{"experts": 1, **card.changes}), Classifier(card.build(), card)
    apply_swin_moe_changes(cfg, model.net)
    model.add_experts(cfg, Placement(cfg.experts, rank, ranks))
    model.load(weights)
    return model.eval()


# Evaluation


@torch.no_grad()
def classify(
    run: Run, model: Any, classifier: Classifier, samples: Sequence[Sample]
) -> tuple[dict[str, Tensor], Tensor]:
    """One row for each readable sample, and the tokens that each expert got: [layer, expert]."""
    card, batches, loads = classifier.card, [], []
    for batch in run.batches(ImageSet(samples, card.view, card.labels)):
        logits, embedding, _ = model(classifier.normalize(batch["pixels"]))
        log_p, label = logits.float().log_softmax(dim=1), batch["label"]
        best = log_p.topk(min(5, len(card.labels)), dim=1)
        rows = {"index": batch["index"], "label": label, "best": best.indices, "confidence": best.values[:, 0].exp()}
        rows |= {"loss": F.nll_loss(log_p, label, ignore_index=-1, reduction="none")}
        rows |= {"embedding": embedding.float()} if run.cfg.predict else {}
        batches.append({name: x.to("cpu", copy=True) for name, x in rows.items()})
        loads.append(classifier.counts()[:, 0].to(label.device) * (batch["index"][0] >= 0))  # not a stand-in's
    return gather_rows(batches), sum_over_ranks(torch.stack(loads).sum(dim=0))


@torch.no_grad()
def show_routing(run: Run, model: Classifier, samples: Sequence[Sample]) -> None:
    chosen, batch = on_main(lambda: pictures.examples(samples, model.card.view))
    if chosen and model.mixtures:
        model(model.normalize(batch["pixels"].to(run.accelerator.device)))  # on all ranks: they hold the experts
        choices = {name: moe.chosen[:, 0].view(len(chosen), -1) for name, moe in model.mixtures.items()}
        run.illustrate(lambda: pictures.routing(chosen, batch["pixels"], choices, model.counts().shape[2]))


def evaluate(
    run: Run, model: Any, classifier: Classifier, samples: Sequence[Sample], final: bool = False
) -> dict[str, float]:
    rows, load = classify(run, model.eval(), classifier, samples)
    if final:
        show_routing(run, classifier, samples)
        run.illustrate(lambda: mistakes.confusion(classifier.card.labels, rows["label"], rows["best"][:, 0]))
    model.train()
    hits = (rows["best"] == rows["label"][:, None]).double()  # a class without training samples has label -1
    metrics = {
        "top1": hits[:, 0].mean(),
        "top5": hits.sum(1).mean(),
        "val_loss": rows["loss"][rows["label"] >= 0].mean(),
    }
    if len(load):
        metrics["min_load"] = (load / load.double().mean(dim=1, keepdim=True)).min()
    return {name: value.item() for name, value in metrics.items()}


@torch.no_grad()
def measure_throughput(cfg: Config, accelerator: Accelerator) -> None:
    """50 passes to warm up and 30 timed ones, on one batch. Nothing is written."""
    splits, device = with_labels(load_splits(cfg, IMAGE_EXTENSIONS, demo=digits)), accelerator.device
    torch.manual_seed(cfg.seed)
    placement = Placement(cfg.experts, accelerator.process_index, accelerator.num_processes)
    model, size = build_model(cfg, splits.classes, placement), max(1, cfg.batch_size // placement.ranks)
    samples, views = ImageSet(splits.val, model.card.view), []
    for index in range(min(size, len(samples))):
        with suppress(Unreadable):
            views.append(samples[(placement.rank * size + index) % len(samples)]["pixels"])
    if not views:
        raise UsageError("none of the first validation pictures can be read. Check the data.")
    x = model.to(device).eval().normalize(torch.stack((views * size)[:size]).to(device))
    forward = compile_in_pieces(model) if cfg.compile else model
    for passes in (50, 30):
        began = time.perf_counter()
        with accelerator.autocast():
            for _ in range(passes):
                logits = forward(x).logits
        logits.cpu()  # waits for the device
    say(json.dumps({"images_per_s_per_process": round(30 * size / (time.perf_counter() - began), 1), "batch": size}))
    accelerator.end_training()


# Export

LOADING_SNIPPET = """\
from PIL import Image
from train_moe import load_classifier  # `plainloop copy moe .` puts it here

model = load_classifier(folder)
pixels = model.card.view(Image.open(photo).convert("RGB"))["pixels"]
label = model.card.labels[model(model.normalize(pixels[None])).logits.argmax()]
"""


def open_export(run: Run) -> Classifier:
    model = load_classifier(run.dir / "model", run.accelerator.process_index, run.accelerator.num_processes)
    return model.to(run.accelerator.device)


def export(cfg: Config, run: Run, card: Card, val: Sequence[Sample]) -> dict[str, float]:
    """Only checkpoints have every rank's experts. Write them to one file, read that back, and score it."""
    folder = run.dir / "model"
    on_main(lambda: save_classifier(folder, card, subset(run.best_weights(), "net")))
    model = open_export(run)
    metrics = evaluate(run, model, model, val, final=True)
    layers = f"{cfg.experts} experts in each of {len(model.mixtures)} blocks" if model.mixtures else "no experts"
    summary = (
        f"A classifier for {len(card.labels)} classes at {cfg.image_size} px with {layers}, trained with plainloop."
    )
    title, sources = card.blueprint.architecture, [cfg.model if cfg.starts_pretrained else None]
    on_main(
        lambda: write_model_card(
            folder, title, summary, metrics, LOADING_SNIPPET, "plainloop", run=run, sources=sources
        )
    )
    return metrics


def predict(cfg: Config, run: Run, source: str) -> None:
    samples, model = read_source(source, IMAGE_EXTENSIONS, file_column=cfg.file_column), open_export(run)
    rows, _ = classify(run, model, model, samples)
    files = [samples[i].file for i in rows["index"].tolist()]
    labels, confidence = [model.card.labels[i] for i in rows["best"][:, 0]], rows["confidence"].tolist()
    on_main(lambda: write_predictions(run.dir, files, rows["embedding"], label=labels, confidence=confidence))


# Training


def make_optimizer(cfg: Config, model: Classifier) -> torch.optim.Optimizer:
    groups: dict[float, list[Tensor]] = {}
    positions = model.net.no_weight_decay() if hasattr(model.net, "no_weight_decay") else ()
    spared = {"position_mlp", "project", "embeddings", *positions}  # `project` and `embeddings` are the cosine router's
    for name, p in model.net.named_parameters():
        if p.requires_grad:
            decayed = p.ndim > 1 and not any(f".{part}." in f".{name}." for part in spared)
            groups.setdefault(cfg.weight_decay * decayed, []).append(p)
    return torch.optim.AdamW([{"params": ps, "weight_decay": decay} for decay, ps in groups.items()], fused=True)


def learning_rate(cfg: Config, step: int, total: int) -> float:
    peak, warmup = cfg.lr * cfg.batch_size / (cfg.lr_batch_size or cfg.batch_size), round(cfg.warmup * total)
    if step < warmup:
        return peak * (0.001 + 0.999 * step / warmup)
    return cosine(step - warmup, total - warmup, peak, peak / 100)


def finish_gradients(cfg: Config, accelerator: Accelerator, model: Classifier, placement: Placement) -> Tensor:
    """Bring expert gradients to the scale of the shared ones, and clip all by their true norm, which it returns."""
    parameters, own = [p for p in model.parameters() if p.grad is not None], set(model.expert_parameters())
    shared, experts = ([p.grad for p in parameters if p.grad is not None and (p in own) == x] for x in (False, True))
    for gradient in experts if placement.copies else []:
        dist.all_reduce(gradient, group=placement.copies)
    if experts and placement.ranks > 1:
        torch._foreach_div_(experts, placement.ranks)  # an expert got the ranks' sum, where DDP takes their mean

    # Each tensor counts once. Accelerate's clipping would use this rank's norm, and the ranks would drift apart.
    squares = [unsharded(nn.utils.get_total_norm(part)) ** 2 for part in (shared, experts)]
    first_copy = placement.holders(placement.local[0])[0] == placement.rank
    norm = sum_over_ranks(squares[0] * (placement.rank == 0) + squares[1] * first_copy).sqrt()
    # Under fp16 the gradients are still scaled. If they overflowed on any rank, the NaN norm turns them to NaN on
    # every rank, and so every scaler skips the step.
    scale = accelerator.scaler.scale(torch.ones_like(norm)) if accelerator.scaler else 1
    norm = norm.masked_fill(~norm.isfinite(), math.nan) / scale
    nn.utils.clip_grads_with_norm_(parameters, cfg.clip_grad or math.inf, norm)
    return norm


def load_report(model: Classifier, counts: Tensor) -> dict[str, float]:
    """Each expert's share of its layer's choices, and the share that found no room."""
    report: dict[str, float] = {}
    for name, (wanted, kept) in zip(model.mixtures, counts.tolist(), strict=True):
        report |= {f"load/{name}/{expert}": rows / sum(wanted) for expert, rows in enumerate(wanted)}
        report[f"dropped/{name}"] = 1 - sum(kept) / sum(wanted)
    return report


def train(cfg: Config, run: Run) -> None:
    accelerator, splits = run.accelerator, with_labels(load_splits(cfg, IMAGE_EXTENSIONS, demo=digits))
    run.expect("the training data", fingerprint(splits.train))
    run.expect("the validation data", fingerprint(splits.val))
    view = TrainingView(cfg.image_size, cfg.min_crop, cfg.shift, cfg.flip, cfg.rand_augment)
    mix = Mixer(len(splits.classes), cfg.mixup, cfg.cutmix, cfg.smoothing, cfg.erasing)
    train_set = ImageSet(splits.train, view, splits.classes, view.min_side)
    run.plan(train_set, metric="top1", files=len(train_set) + len(splits.val))

    run.reseed()
    placement = Placement(cfg.experts, accelerator.process_index, accelerator.num_processes)
    network = build_model(cfg, splits.classes, placement, run.resumed)
    freeze(network, cfg.freeze, within="net")
    if accelerator.device.type == "cuda":
        use_fused_attention(network)
    model, optimizer = accelerator.prepare(network, make_optimizer(cfg, network))
    forward = compile_in_pieces(model) if cfg.compile else model  # evaluation stays uncompiled
    run.restore(model=model, optimizer=optimizer)
    if run.finished:
        return
    if run.needs_evaluation:
        say(f"evaluating at step {run.step}")
        run.report(evaluate(run, model, network, splits.val))

    for micro_batches in run.steps():
        lr = learning_rate(cfg, run.step, run.total_steps)
        set_lr(optimizer, lr)
        losses, counts = [], []
        for batch in micro_batches:
            x, targets = mix(network.normalize(batch["pixels"]), batch["label"])
            with nullcontext() if batch is micro_batches[-1] else accelerator.no_sync(model):
                logits, _, balance = forward(x)
                # Soft targets cover mixing, smoothing and plain labels alike.
                parts = torch.stack([F.cross_entropy(logits.float(), targets), balance]) * len(x) / cfg.batch_size
                accelerator.backward((parts[0] + cfg.balance_weight * parts[1]) * accelerator.num_processes)
            losses.append(parts.detach())
            counts.append(network.counts().to(x.device, non_blocking=True))

        (loss, balance), count = (sum_over_ranks(torch.stack(each).sum(dim=0)) for each in (losses, counts))
        norm = finish_gradients(cfg, accelerator, network, placement)
        sound = run.guard(optimizer, loss + balance, norm)
        optimizer.step()
        optimizer.zero_grad()
        if cfg.balance == "bias":  # nudge the choice towards the idle experts
            for moe, (wanted, _) in zip(network.mixtures.values(), count, strict=True):
                moe.bias += sound * cfg.bias_rate * (wanted.sum() - cfg.experts * wanted).sign()

        run.advance(partial(load_report, network, count), loss=loss, lr=lr, balance_loss=balance, grad_norm=norm)
        if run.needs_evaluation:
            run.report(evaluate(run, model, network, splits.val))
        run.checkpoint()

    run.finish(export(cfg, run, network.card, splits.val))


def main(argv: Sequence[str] | None = None) -> None:
    cfg = parse(Config, argv, demo=DEMO, description=__doc__)
    accelerator = make_accelerator(cfg)
    if accelerator.is_fsdp2 and cfg.experts > 1 and not (cfg.eval_only or cfg.predict):
        raise UsageError("FSDP cannot shard experts that differ between ranks. Choose DDP in `accelerate config`.")
    if cfg.throughput:
        return measure_throughput(cfg, accelerator)
    with Run(cfg, accelerator) as run:
        if cfg.predict:
            return predict(cfg, run, cfg.predict)
        if cfg.eval_only:
            model, val = open_export(run), load_validation(cfg, IMAGE_EXTENSIONS, demo=digits)
            return say(json.dumps(evaluate(run, model, model, labelled(val, "validation"))))
        train(cfg, run)


if __name__ == "__main__":
    with exit_on_error():
        main()
