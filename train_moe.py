"""A mixture-of-experts image classifier, with its experts spread over the processes.

Swin-MoE (Hwang et al., "Tutel: Adaptive Mixture-of-Experts at Scale", 2023), for any timm Swin or ViT.

    accelerate launch train_moe.py                          # a one-minute demo on digits
    accelerate launch train_moe.py --data photos --output_dir runs/photos

The same command again resumes the run. See docs/moe.md and docs/runs.md.
"""

import copy
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn

from common.config import PACKAGED, choose, parse, read_settings, setting
from common.errors import UsageError, exit_on_error
from common.hardware import make_accelerator
from common.logs import say
from common.orders import derive_seed
from common.ranks import sum_over_ranks
from common.run import Run, Shuffled, outputs, parameters, speed
from common.schedules import cosine, set_lr
from common.state import load_weights, unsharded
from readers import augment, images
from readers.samples import Sample
from readers.splits import Splits, index_splits, labelled, list_data, load_validation, with_labels
from recipes import moe
from recipes.moe import Placement
from recipes.vision import classifier, export, int8, mixtures, models, onnx
from recipes.vision.optimizer import Muon

# Settings


@dataclass
class Config(images.ImageConfig):
    output_dir: str = setting("runs/moe", "The run's folder. The same command again resumes it", harmless=True)
    batch_size: int = setting(128, "Pictures per update, over all processes", low=1)

    model: str = setting(
        "swin_tiny_patch4_window7_224", "A timm Swin or ViT: name, Hub id or folder", group="Model", model=True
    )
    model_args: list[str] = setting([], "Arguments for the timm model, such as window_size=4")
    pretrained: bool | None = setting(None, "Upcycle the model's weights (default: for a Hub id, folder or name.tag)")
    image_size: int = setting(224, "Side of the model's input", low=8)
    position_bias: Literal["table", "mlp"] = setting("table", "Swin's learned table, or the paper's small MLP")
    mlp_out_bias: bool = setting(True, "Give MLPs and experts an output bias; the paper's have none")
    init_std: float = setting(0.02, "Of new linear weights", low=0)
    drop_path: float = setting(0.1, "Stochastic depth of the last block", low=0, high=0.99)
    source_preprocessing: bool = setting(False, "Resize and crop for evaluation as the model that is upcycled does")
    throughput: bool = setting(False, "Only time the forward pass on validation pictures", harmless=True)

    experts: int = setting(8, "Experts in each layer, over all processes; 1: the dense twin", group="Experts", low=1)
    moe_blocks: list[str] = setting([], "BLOCK or STAGE.BLOCK, from 0 (default: odd ones; in a Swin's last two stages)")
    top_k: int = setting(1, "Experts for each token", low=1)
    shared_expert: bool = setting(False, "Every token also passes one ordinary MLP, beside its experts")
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

    min_crop: float = setting(
        0.08, "Smallest share of the area in a crop, above 32 px", group="Augmentation", low=0.01, high=1
    )
    shift: int = setting(4, "Up to 32 px, pictures are not cropped but shifted by up to this many pixels", low=0)
    flip: bool = setting(False, "Mirror half of the pictures, if left and right do not matter", was=True)
    rand_augment: str | None = setting("rand-m9-mstd0.5-inc1", "timm's RandAugment, or none")
    erasing: float = setting(0.25, "Chance of random erasing", low=0, high=1)
    mixup: float = setting(0.8, "Mixup's alpha; 0: off", low=0)
    cutmix: float = setting(1.0, "CutMix's alpha; 0: off", low=0)
    smoothing: float = setting(0.1, "Label smoothing", low=0, high=1)

    lr: float = setting(5e-4, "Peak learning rate", group="Optimizer", low=0, adjustable=True)
    optimizer: Literal["adamw", "muon"] = setting("adamw", "Muon is for the hidden matrices; the rest keeps AdamW")
    relative_steps: bool = setting(False, "Multiply the steps by each channel's starting size")
    lr_batch_size: int | None = setting(None, "Scale --lr as if meant for this batch size", low=1, adjustable=True)
    warmup: float = setting(0.1, "Share of the run spent warming up", low=0, high=1, adjustable=True)
    weight_decay: float = setting(0.1, "None on biases, norms, positions and cosine routers", low=0, adjustable=True)
    clip_grad: float = setting(3.0, "Largest norm of the whole gradient; 0: no clipping", low=0, adjustable=True)

    onnx: bool = setting(False, "Also write model/model.onnx", group="Export", converts="model.onnx")
    int8: bool = setting(False, "With --onnx: also an 8-bit file, if it scores as well", converts="model.int8.onnx")

    @property
    def starts_pretrained(self) -> bool:
        return models.starts_pretrained(self.model, self.pretrained)

    @property
    def idle(self) -> list[str]:
        """The settings that do not apply, for the report to leave out."""
        if self.experts > 1:
            return ["balance_weight"] if self.balance in ("bias", "off") else ["bias_rate"]
        routing = ["moe_blocks", "top_k", "shared_expert", "router", "noise", "capacity_factor", "prioritize"]
        return [*routing, "normalize_gates", "balance", "balance_weight", "bias_rate", "expert_dropout"]

    def check(self) -> None:
        super().check()
        onnx.check_onnx(self.onnx, self.int8)
        if self.source_preprocessing and not (self.starts_pretrained or self.init_from):
            raise UsageError("--source_preprocessing needs a source. Add --pretrained or --init_from.")
        if self.experts > 1 and self.balance in ("load_importance", "tutel") and self.balance_weight and not self.noise:
            raise UsageError(f"--balance {self.balance} needs --noise above 0. Without noise, use gshard or bias.")
        if self.starts_pretrained and (self.position_bias == "mlp" or not self.mlp_out_bias):
            raise UsageError(
                f"--position_bias mlp and --mlp_out_bias false would discard weights of {self.model}. "
                "Use --position_bias table --mlp_out_bias true, or --pretrained false."
            )
        if self.optimizer == "muon" and self.relative_steps:
            raise UsageError("--optimizer muon does not go with --relative_steps. Drop one.")
        if any(re.search(r"experts\.\d", prefix) for prefix in self.freeze):
            raise UsageError("--freeze cannot single out an expert. End the prefix at `mlp.experts`.")


# How the model departs from timm's, for config.json to say. Loading uses all settings, so add nothing here.
EXPERT_SETTINGS = ("experts", "moe_blocks", "top_k", "shared_expert", "router", "normalize_gates")
LAYER_SETTINGS = ("position_bias", "mlp_out_bias", *EXPERT_SETTINGS)

CONFIGS = PACKAGED / "moe"
DEMO = CONFIGS / "demo.yaml"


def choose_settings(cfg: Config, pictures: int, accelerator: Accelerator) -> None:
    """For what the user has left open: a gentle start from trained weights, or else on a CPU, a small model."""
    on_cpu = accelerator.device.type == "cpu"
    any_model = cfg.unset >= {"model", "model_args"}
    values: dict[str, Any] = {}
    if cfg.starts_pretrained or cfg.init_from:
        if cfg.init_from and any_model:
            values = moe.model_of(cfg.init_from, LAYER_SETTINGS)
        if not cfg.init_from:
            values["source_preprocessing"] = True
        if cfg.relative_steps or (cfg.unset >= {"lr", "relative_steps"} and cfg.optimizer == "adamw"):
            values |= {"relative_steps": True, "lr": 3e-3}
    elif on_cpu and any_model and cfg.unset >= {"image_size", "moe_blocks"}:
        values = read_settings(Config, CONFIGS / ("cpu_dense.yaml" if cfg.experts == 1 else "cpu.yaml"))
        if cfg.relative_steps:  # those are AdamW's
            del values["optimizer"]
        values["batch_size"] = max(values["batch_size"], accelerator.num_processes * cfg.grad_accum)
        batch_size = values["batch_size"] if "batch_size" in cfg.unset else cfg.batch_size
        per_epoch = max(1, pictures // batch_size)
        values["max_steps"] = min(max(values["max_steps"], per_epoch), 500 * per_epoch)  # from 1 to 500 epochs
    choose(cfg, values, f"{pictures} pictures on {'a CPU' if on_cpu else 'an accelerator'}")


# Data


def load_data(cfg: Config) -> Splits:
    return with_labels(index_splits(cfg, images.IMAGE_EXTENSIONS, demo=images.digits))


# Model: routing and its balance loss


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
    count, k = chosen.shape
    device = chosen.device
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
    margin = (clean if kind == "tutel" else logits) - threshold
    load = torch.special.ndtr((margin / sigma).clamp(-8, 8))
    totals = torch.stack([clean.sum(dim=0), load.sum(dim=0)])
    return (totals.var(dim=1) / (totals.mean(dim=1) ** 2 + 1e-10)).mean()


# Model: the expert layer


class MoE(nn.Module):
    """Takes the place of a block's MLP. Its experts start as copies of that, and are named by global index."""

    bias: Tensor
    upcycled: Tensor

    def __init__(self, cfg: Config, mlp: nn.Module, placement: Placement) -> None:
        super().__init__()
        self.cfg, self.placement = cfg, placement
        # Linear: logits = W x. Cosine: logit e = cos(A x + a, embedding e) * exp(min(log_scale, log 100)).
        self.router = mixtures.create_router(cfg.router, mlp, cfg.experts)
        self.experts = nn.ModuleDict({str(expert): copy.deepcopy(mlp) for expert in placement.local})
        for expert in self.experts.values():
            setattr(expert, "drop1" if hasattr(expert, "drop1") else "drop", nn.Dropout(cfg.expert_dropout))
        self.shared = mlp if cfg.shared_expert else None
        self.register_buffer("bias", torch.zeros(cfg.experts))
        self.register_buffer("upcycled", torch.tensor(False))
        # Of the last forward pass:
        self.loss = torch.zeros(())  # the balance loss
        self.counts = torch.zeros(2, cfg.experts, dtype=torch.long)  # each expert's [wanted, kept] rows
        self.chosen = torch.zeros(0, 1, dtype=torch.long)  # each token's experts

    @torch.compiler.disable  # its shapes change with every batch
    def forward(self, x: Tensor) -> Tensor:
        y = self.through_experts(x)
        if self.shared is None:
            return y
        return (y + self.shared(x)) * torch.where(self.upcycled, 0.5, 1.0)  # two copies of an MLP give its output twice

    def through_experts(self, x: Tensor) -> Tensor:
        tokens, device = x.flatten(0, -2), x.device.type
        experts = list(self.experts.values())
        with torch.autocast(device, enabled=False):
            gates, picked = self.route(tokens.float())
        if torch.compiler.is_exporting():  # a graph cannot count rows on the host
            return mixtures.dispatch_in_graph(experts, tokens, picked, gates).view(x.shape)
        owners = picked // gates.shape[1]  # the token of each choice
        if torch.is_autocast_enabled(device):
            tokens = tokens.to(torch.get_autocast_dtype(device))  # half the bytes to send
        rows = moe.dispatch(self.placement, experts, tokens.index_select(0, owners), self.counts[1])
        rows = rows * gates.flatten()[picked, None]
        # A token that was dropped gets zero, and keeps its residual.
        return rows.new_zeros(tokens.shape).index_add_(0, owners, rows).view(x.shape)

    def route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The gates, [tokens, k], and which of them (flattened) found room, sorted by expert.

        In `torch.export`, the second result is each token's experts instead.
        """
        cfg = self.cfg
        k, sigma = min(cfg.top_k, cfg.experts), cfg.noise / cfg.experts
        logits = self.router(tokens)
        noisy = logits + sigma * torch.randn_like(logits) if self.training and sigma else logits
        probabilities = noisy.softmax(dim=1)
        # The bias steers the choice, never the gate.
        scores = probabilities.detach() + self.bias
        chosen = scores.topk(k, dim=1).indices if k > 1 else scores.argmax(dim=1, keepdim=True)  # six times faster
        gates = probabilities.gather(1, chosen)
        # Copies of one MLP give that MLP's output if the gates sum to 1. A lone gate divided by itself would
        # teach the router nothing, so there the divisor counts as a constant.
        total = gates.sum(dim=1, keepdim=True).clamp_min(torch.finfo(torch.float32).eps)
        unit = gates / (total if k > 1 else total.detach())
        scaled = torch.where(self.upcycled | (cfg.normalize_gates and k > 1), unit, gates)
        if torch.compiler.is_exporting():
            return scaled, chosen
        self.chosen = chosen
        if self.training and cfg.balance_weight and cfg.balance not in ("bias", "off"):
            self.loss = balance_loss(cfg.balance, logits, noisy, chosen, sigma)

        wanted = chosen.new_zeros(cfg.experts).index_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())
        limited = self.training and cfg.capacity_factor != 0  # so a prediction never depends on its batch
        copies = max(1, self.placement.ranks // cfg.experts)
        room = max(1, capacity(len(tokens), cfg.experts, k, cfg.capacity_factor, copies)) if limited else len(tokens)
        self.counts = torch.stack([wanted, wanted.clamp(max=room)]).cpu()  # the layer's one wait for the device
        kept = int(self.counts[1].sum())
        if kept == chosen.numel():  # all have room, so their order does not matter
            return scaled, chosen.flatten().argsort(stable=True)
        picked, place = queue_up(chosen, wanted, gates[:, 0].detach() if cfg.prioritize else None)
        return scaled, picked[(place >= room).int().argsort(stable=True)[:kept]]  # those within the room, in order


# Model: the classifier


class Output(NamedTuple):
    logits: Tensor
    embedding: Tensor
    balance_loss: Tensor


class Classifier(nn.Module):
    """A timm model, from normalised pictures to an `Output`. `add_experts` makes it a mixture."""

    def __init__(self, net: Any, card: export.Card) -> None:
        super().__init__()
        self.net, self.normalize, self.card = net, card.normalize, card
        self.mixtures: dict[str, MoE] = {}  # by block
        self._no_split_modules = parameters.block_names(self)

    def forward(self, x: Tensor) -> Output:
        embedding = self.net.forward_head(self.net.forward_features(x), pre_logits=True)
        logits = self.net.get_classifier()(embedding)
        return Output(logits, embedding, sum((layer.loss for layer in self.mixtures.values()), logits.new_zeros(())))

    def expert_parameters(self) -> list[nn.Parameter]:
        return [p for layer in self.mixtures.values() for p in layer.experts.parameters()]

    def counts(self) -> Tensor:
        """[layer, wanted or kept, expert], for the last forward pass."""
        counts = [layer.counts for layer in self.mixtures.values()]
        return torch.stack(counts) if counts else torch.zeros(0, 2, 1)

    def add_experts(self, cfg: Config, placement: Placement) -> None:
        for name, block in moe.choose_blocks(self.net, cfg.moe_blocks).items():
            if cfg.experts > 1:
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
        mixtures.use_mlp_position_bias(net)
    if not cfg.mlp_out_bias:
        for block in moe.transformer_blocks(net).values():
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
    net, card = moe.create_dense(cfg.model, cfg.image_size, labels, pretrained, cfg.drop_path, cfg.model_args)
    work, mlp_work = moe.multiply_adds(net, cfg.image_size)
    apply_swin_moe_changes(cfg, net)
    if not pretrained:
        initialise(net, cfg.init_std, derive_seed(cfg.seed, "shared"))
    stock = cfg.experts == 1 and cfg.position_bias == "table" and cfg.mlp_out_bias
    changes = {} if stock else {name: getattr(cfg, name) for name in LAYER_SETTINGS}
    crop = models.source_crop(cfg.init_from or cfg.model)[1] if cfg.source_preprocessing else card.crop
    model = Classifier(net, replace(card, crop=crop, changes=changes, settings=outputs.model_settings(cfg)))

    # Dense weights are loaded before the experts copy their MLPs, and a mixture's afterwards.
    stored = moe.starting_weights(cfg.init_from, model) if cfg.init_from and not resumed else {}
    dense_start = bool(stored) and not any(".experts." in name for name in stored)
    if dense_start:
        model.load(stored)
    model.add_experts(cfg, placement)
    for name, layer in model.mixtures.items():
        initialise(layer.router, cfg.init_std, derive_seed(cfg.seed, "router", name))
        layer.upcycled.fill_(pretrained or dense_start)
        if not layer.upcycled:
            for number, expert in layer.experts.items():
                initialise(expert, cfg.init_std, derive_seed(cfg.seed, "expert", name, number))
    if stored and not dense_start:
        model.load(stored)
    rows = min(cfg.top_k, cfg.experts) * (abs(cfg.capacity_factor) or 1) + cfg.shared_expert
    moe.print_costs(model, placement, work, mlp_work, rows)
    return model


# Evaluation


def evaluate(run: Run, model: Any, network: Classifier, val: Sequence[Sample], final: bool = False) -> dict[str, float]:
    rows, load = moe.classify(run, model.eval(), network, val)
    if final:
        moe.show_routing(run, network, val)
        classifier.show_mistakes(run, network.card, val, rows)
    model.train()
    metrics = classifier.accuracies(run, val, rows) | {"val_loss": rows["loss"][rows["label"] >= 0].mean().item()}
    if network.mixtures:  # the least used expert of any layer, as a multiple of its fair share
        metrics["min_load"] = (load / load.double().mean(dim=1, keepdim=True)).min().item()
    return metrics


def measure_throughput(cfg: Config, accelerator: Accelerator) -> dict[str, float]:
    splits = load_data(cfg)
    choose_settings(cfg, len(splits.train), accelerator)
    torch.manual_seed(cfg.seed)
    placement = Placement(cfg.experts, accelerator.process_index, accelerator.num_processes)
    model = build_model(cfg, splits.classes, placement)
    return moe.time_forward(accelerator, model, splits.val, cfg.batch_size, cfg.compile)


# Export


def load_classifier(folder: str | os.PathLike[str], rank: int = 0, ranks: int = 1) -> Classifier:
    """An export, ready to evaluate: by default with all its experts, on the CPU."""
    card, stored = classifier.read_export(Path(folder))
    cfg = outputs.restore_settings(Config, card.settings or {"experts": 1, **card.changes}, Path(folder))
    model = Classifier(card.build(), card)
    apply_swin_moe_changes(cfg, model.net)
    model.add_experts(cfg, Placement(cfg.experts, rank, ranks))
    model.load(stored.net)
    model.load_state_dict(stored.others, strict=False)  # any parameters that you have added
    return model.eval()


def load_with_normalisation(folder: Path) -> nn.Module:
    """For ONNX, whose model takes pixels."""
    model = load_classifier(folder)
    return nn.Sequential(model.normalize, model)


def open_export(run: Run) -> Classifier:
    model = load_classifier(run.export_dir, run.accelerator.process_index, run.accelerator.num_processes)
    return model.to(run.accelerator.device)


# Training


def make_optimizer(cfg: Config, model: Classifier) -> torch.optim.Optimizer:
    groups: dict[tuple[float, bool], list[Tensor]] = {}
    positions = model.net.no_weight_decay() if hasattr(model.net, "no_weight_decay") else ()
    spared = {"position_mlp", "project", "embeddings", *positions}  # `project` and `embeddings` are the cosine router's
    for name, p in model.named_parameters():
        if p.requires_grad:
            decayed = p.ndim > 1 and not any(f".{part}." in f".{name}." for part in spared)
            hidden = decayed and p.ndim == 2 and not re.search(r"\.(head|router)\.|_table$", name)
            groups.setdefault((cfg.weight_decay if decayed else 0.0, hidden and cfg.optimizer == "muon"), []).append(p)
    options = [
        {"params": ps, "weight_decay": decay, "relative": cfg.relative_steps, "orthogonal": orthogonal}
        for (decay, orthogonal), ps in groups.items()
    ]
    return Muon(options, fused=True)


def learning_rate(cfg: Config, step: int, total: int) -> float:
    peak = cfg.lr * cfg.batch_size / (cfg.lr_batch_size or cfg.batch_size)
    warmup = round(cfg.warmup * total)
    if step < warmup:
        return peak * (0.001 + 0.999 * step / warmup)
    return cosine(step - warmup, total - warmup, peak, peak / 100)


def finish_gradients(cfg: Config, accelerator: Accelerator, model: Classifier, placement: Placement) -> Tensor:
    """Bring expert gradients to the scale of the shared ones, and clip all by their true norm, which it returns."""
    own = set(model.expert_parameters())
    shared = [p.grad for p in model.parameters() if p.grad is not None and p not in own]
    experts = [p.grad for p in model.parameters() if p.grad is not None and p in own]
    if placement.copies:
        for gradient in experts:
            dist.all_reduce(gradient, group=placement.copies)
    if experts and placement.ranks > 1:
        torch._foreach_div_(experts, placement.ranks)  # an expert got the ranks' sum, where DDP takes their mean

    # Each tensor counts once. Accelerate's clipping would use this rank's norm, and the ranks would drift apart.
    shared_weight = 1 if placement.rank == 0 else 0
    expert_weight = 1 if placement.rank == placement.holders(placement.local[0])[0] else 0
    shared_norm, expert_norm = unsharded(nn.utils.get_total_norm(shared)), nn.utils.get_total_norm(experts)
    norm = sum_over_ranks(shared_weight * shared_norm**2 + expert_weight * expert_norm**2).sqrt()
    # Under fp16 the gradients are still scaled. If they overflowed on any rank, the NaN norm turns them to NaN on
    # every rank, and so every scaler skips the step.
    scale = accelerator.scaler.scale(torch.ones_like(norm)) if accelerator.scaler else 1
    norm = norm.masked_fill(~norm.isfinite(), math.nan) / scale
    nn.utils.clip_grads_with_norm_(model.parameters(), cfg.clip_grad or math.inf, norm)
    return norm


def train(cfg: Config, run: Run) -> None:
    accelerator = run.accelerator
    splits = load_data(cfg)
    choose_settings(cfg, len(splits.train), accelerator)
    export.choose_scale(cfg, splits.train)
    view = augment.TrainingView(cfg.image_size, cfg.min_crop, cfg.shift, cfg.flip, cfg.rand_augment)
    mix = augment.Mixer(len(splits.classes), cfg.mixup, cfg.cutmix, cfg.smoothing, cfg.erasing)
    train_set = images.ImageSet(splits.train, view, splits.classes, view.min_side)

    run.reseed()
    placement = Placement(cfg.experts, accelerator.process_index, accelerator.num_processes)
    network = build_model(cfg, splits.classes, placement, run.resumed)
    if cfg.source_preprocessing:
        crop = network.card.crop
        run.expect("the source's preprocessing", {"crop": f"{crop.crop_pct} {crop.crop_mode}"})
    parameters.set_up(network, cfg, accelerator, within="net", channels_last=False)
    if accelerator.device.type == "cuda":
        moe.use_fused_attention(network)
    model, optimizer = accelerator.prepare(network, make_optimizer(cfg, network))
    forward = speed.compile_in_pieces(model) if cfg.compile else model  # evaluation stays uncompiled
    run.start(Shuffled(train_set), splits, metric="top1", state={"model": model, "optimizer": optimizer})
    if run.finished:
        return
    if cfg.relative_steps:  # a rate that is given alone is a plain one
        run.advise(if_worse="This run's --lr goes with --relative_steps.")
    if run.needs_evaluation:
        say(f"evaluating at step {run.step}")
        if splits.test and run.step == 0:
            run.report_test(evaluate(run, model, network, splits.test))
        run.report(evaluate(run, model, network, splits.val))

    passes = accelerator.num_processes * accelerator.gradient_accumulation_steps  # Accelerate averages over these
    for micro_batches in run.steps():
        lr = learning_rate(cfg, run.step, run.total_steps)
        set_lr(optimizer, lr)
        losses, counts = [], []
        for batch in micro_batches:
            x, targets = mix(network.normalize(batch["pixels"]), batch["label"])
            with accelerator.accumulate(model):
                with accelerator.autocast():
                    logits, _, balance = forward(x)
                loss = F.cross_entropy(logits.float(), targets)  # soft targets cover mixing and smoothing alike
                both = torch.stack([loss, balance]) * len(x) / cfg.batch_size  # micro-batches may be uneven
                accelerator.backward((both[0] + cfg.balance_weight * both[1]) * passes)
            losses.append(both.detach())
            counts.append(speed.send(network.counts(), x.device))

        loss, balance = sum_over_ranks(torch.stack(losses).sum(dim=0))
        count = sum_over_ranks(torch.stack(counts).sum(dim=0))
        norm = finish_gradients(cfg, accelerator, network, placement)
        finite = run.guard(optimizer, loss + balance, norm)
        optimizer.step()
        optimizer.zero_grad()
        if cfg.balance == "bias":  # nudge the choice towards the idle experts
            for layer, (wanted, _) in zip(network.mixtures.values(), count, strict=True):
                layer.bias += torch.where(finite, cfg.bias_rate * (wanted.sum() - cfg.experts * wanted).sign(), 0)

        loads = partial(moe.load_metrics, list(network.mixtures), count)  # computed only for a logged row
        run.advance(loads, loss=loss, lr=lr, balance_loss=balance, grad_norm=norm)
        if run.needs_evaluation:
            run.report(evaluate(run, model, network, splits.val))
        run.checkpoint()

    run.load_best()
    exported = moe.export_model(run, model, network.card, splits.val, read=open_export)
    metrics = evaluate(run, exported, exported, splits.test or splits.val, final=True)
    moe.write_model_card(run, exported, cfg.experts, metrics, cfg.model if cfg.starts_pretrained else None)
    run.finish(metrics)


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    cfg = parse(Config, argv, demo=DEMO, description=__doc__)
    if cfg.action == "list":
        return list_data(cfg, images.IMAGE_EXTENSIONS, needs_labels=True)
    accelerator = make_accelerator(cfg, accumulate=True)
    if accelerator.is_fsdp2 and cfg.experts > 1 and cfg.action not in ("predict", "score"):
        raise UsageError("FSDP cannot shard experts that differ between ranks. Choose DDP in `accelerate config`.")
    if cfg.throughput:
        return measure_throughput(cfg, accelerator)
    with Run(cfg, accelerator) as run, images.one_scale(cfg):
        match cfg.action:
            case "train":
                train(cfg, run)
            case "score":
                model = open_export(run)
                val = load_validation(cfg, images.IMAGE_EXTENSIONS, images.digits, model.card.labels)
                run.print_scores(evaluate(run, model, model, labelled(val, "validation"), final=True))
            case "predict":
                moe.predict(run, open_export(run), str(cfg.predict))
        if cfg.onnx:  # after any of those, or alone
            onnx.export_onnx(run, load_with_normalisation, "logits")
        if cfg.int8:
            int8.export_int8(run, load_data(cfg))
    return run.results


if __name__ == "__main__":
    with exit_on_error():
        main()
