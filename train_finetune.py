"""Turn a pretrained image model into a classifier or a segmenter for your own labels.

Training starts from a linear probe on the frozen features (Kumar et al., "Fine-Tuning can Distort Pretrained
Features", 2022). Then it trains that layer alone, or the whole model with layer-wise learning rates.

    accelerate launch train_finetune.py                     # a one-minute demo on digits
    accelerate launch train_finetune.py --data photos --output_dir runs/photos

The same command again resumes the run. See docs/finetune.md and docs/runs.md.
"""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.config import PACKAGED, choose, parse, read_settings, setting, settings_of
from common.data import Samples
from common.errors import UsageError, exit_on_error
from common.hardware import make_accelerator
from common.logs import say
from common.ranks import sum_over_ranks, sync_buffers
from common.run import Run, Shuffled, outputs, parameters
from common.schedules import set_lr, warmup_cosine
from common.state import load_weights
from readers import augment, images
from readers.samples import Sample
from readers.splits import index_splits, labelled, list_data, load_validation, with_labels
from recipes.evidence import identify
from recipes.finetune import models, segmentation
from recipes.finetune.legend import IGNORED, Legend
from recipes.vision import classifier, export, int8, onnx
from recipes.vision.export import Card
from recipes.vision.models import BlockReader, trained_model
from recipes.vision.optimizer import Muon

# Settings


@dataclass
class Config(images.ImageConfig):
    output_dir: str = setting("runs/finetune", "The run's folder. The same command again resumes it", harmless=True)
    epochs: int = setting(20, "Passes over the training data; 0: only fit the probe", low=0, harmless=True)
    batch_size: int = setting(32, "Pictures per update, over all processes", low=1)

    task: Literal["classify", "segment"] = setting("classify", "A label for each picture or pixel", group="Model")
    mode: Literal["full", "probe"] = setting("full", "Train everything, or one linear layer on frozen features")
    model: str = setting(
        "timm/mobilenetv4_conv_small.e2400_r224_in1k", "A timm name, a Hub id, a run or an export", model=True
    )
    model_args: list[str] = setting([], "Arguments for the timm model, such as global_pool=avg")
    pretrained: bool = setting(True, "Start from the model's weights")
    image_size: int | None = setting(None, "The picture's short side (default: the model's own)", low=8)

    lr: float = setting(1e-3, "Peak learning rate of the new layers", group="Fine-tuning", low=0, adjustable=True)
    backbone_rate: float = setting(0.1, "The top backbone layer's rate, as a multiple of --lr", low=0, adjustable=True)
    relative_steps: bool = setting(False, "Scale steps by their channel's size; chosen for a pretrained model")
    layer_decay: float = setting(0.85, "Each layer's rate, as a multiple of the next's", low=0, high=1, adjustable=True)
    class_weights: float = setting(0.0, "A class weighs its frequency to minus this power; 1 evens them", low=0, high=1)
    smoothing: float = setting(0.0, "Label smoothing", low=0, high=1)
    weight_decay: float = setting(0.05, "As in AdamW; none on biases, norms and positions", low=0, adjustable=True)
    warmup: float = setting(0.05, "Share of the run spent warming up", low=0, high=1, adjustable=True)
    clip_grad: float = setting(5.0, "Largest norm of the whole gradient; 0: no clipping", low=0, adjustable=True)
    drop_path: float = setting(0.0, "Stochastic depth of the last block", low=0, high=0.9)
    fixed_batch_norm: bool = setting(True, "Keep pretrained batch-norm statistics, on which the probe was fitted")
    probe_samples: int = setting(10_000, "Most pictures or patches for the probe at the start", low=2, harmless=True)
    flip: bool = setting(False, "Mirror half of the pictures, if no class depends on left and right", was=True)

    min_crop: float = setting(0.3, "Smallest share of the area in a crop", group="Classifying", low=0.01, high=1)
    rand_augment: str | None = setting(None, "timm's RandAugment, such as rand-m7-mstd0.5")

    zoom: float = setting(1.4, "Crops are up to this factor nearer or further", group="Segmenting", low=1, high=8)
    crop_size: int | None = setting(None, "A CNN trains on squares of this side (default: --image_size)", low=8)
    dice: float = setting(1.0, "Weight of the Dice loss", low=0)
    jitter: float = setting(0.3, "Change of brightness, contrast and saturation", low=0, high=1)
    decoder_width: int = setting(64, "Channels of the decoder", low=16)
    masks: str = setting("auto", "The masks' column, folder or file ending, if it is unusual", harmless=True)
    classes: str | None = setting(None, "A file that names them (default: classes.txt)", harmless=True, path=True)
    ignore: list[str] = setting(["auto"], "Values, colours or classes to leave out; auto: 255", harmless=True)

    onnx: bool = setting(False, "Also write model/model.onnx", group="Export", converts="model.onnx")
    int8: bool = setting(False, "With --onnx: also an 8-bit file, if it scores as well", converts="model.int8.onnx")

    def changed(self, *names: str) -> list[str]:
        """Those of the settings `names` that do not have their default."""
        return [name for name in names if getattr(self, name) != getattr(Config(), name)]

    @property
    def idle(self) -> Sequence[str]:
        """For the report to leave out. The other task's settings keep their defaults, and are left out anyway."""
        return BACKBONE_SETTINGS if self.mode == "probe" else ()

    def check(self) -> None:
        super().check()
        onnx.check_onnx(self.onnx, self.int8)
        if self.int8 and self.task == "segment":
            raise UsageError("--int8 is for classifiers and encoders, and cannot score a segmenter. Drop it.")
        if self.task == "classify":
            idle = self.changed("zoom", "crop_size", "dice", "jitter", "decoder_width", "masks", "classes", "ignore")
        else:
            idle = self.changed("min_crop", "rand_augment", "label_column")
        if idle:
            raise UsageError(f"--{idle[0]} has no effect with --task {self.task}. Drop it, or change the task.")


BACKBONE_SETTINGS = ("backbone_rate", "relative_steps", "layer_decay", "drop_path", "decoder_width", "fixed_batch_norm")
CONFIGS = PACKAGED / "finetune"
DEMO, SEGMENT_DEMO = CONFIGS / "demo.yaml", CONFIGS / "demo_segment.yaml"
RELATIVE_RATES = {"classify": 6.0, "segment": 1.2}  # --backbone_rate: either gives 0.006 at its config's --lr


def demo_for(given: Mapping[str, Any]) -> Path:
    return SEGMENT_DEMO if given.get("task") == "segment" else DEMO


def choose_settings(cfg: Config, pictures: int, on_cpu: bool) -> None:
    """For what the user has left open: the task's packaged config, as far as it fits what is given."""
    values = read_settings(Config, CONFIGS / ("cpu_segment.yaml" if cfg.task == "segment" else "cpu.yaml"))
    values.setdefault("image_size", 192)  # for 0.14 G multiply-adds, as a distilled student has
    values["relative_steps"] = cfg.pretrained or bool(cfg.init_from)
    if "relative_steps" not in cfg.unset:
        values["relative_steps"] = cfg.relative_steps
    if values["relative_steps"]:
        values["backbone_rate"] = RELATIVE_RATES[cfg.task]
    elif not (cfg.pretrained or cfg.init_from):
        values["backbone_rate"] = 1.0

    unfit = []
    if not on_cpu:
        unfit += ["image_size", "freeze", "batch_size", "probe_samples"]
    if "model" not in cfg.unset:  # it keeps its own size, and is trained
        unfit += ["image_size", "freeze"]
    if not cfg.pretrained or not {"backbone_rate", "layer_decay", "drop_path"} <= cfg.unset:
        unfit += ["freeze"]
    if cfg.mode == "probe":
        unfit += [*BACKBONE_SETTINGS, "freeze"]
    values = {name: value for name, value in values.items() if name not in unfit}
    source = settings_of(cfg.init_from) if cfg.init_from and cfg.unset else {}
    if source.get("task") == cfg.task:  # or its head would not fit
        values |= {name: source[name] for name in ("image_size", "decoder_width") if name in source}
    if cfg.unset >= {"model", "model_args"}:
        values |= trained_model(source, "model")
        if "task" in source or ("student" in source and cfg.task == "classify"):
            values["image_size"] = source.get("image_size")

    batch_size = values.get("batch_size", cfg.batch_size) if "batch_size" in cfg.unset else cfg.batch_size
    epochs = 1 if on_cpu else cfg.epochs
    values["max_steps"] = max(values["max_steps"], epochs * (pictures // batch_size))
    choose(cfg, values, f"{pictures} pictures on {'a CPU' if on_cpu else 'an accelerator'}")


# Data


def load_data(cfg: Config, run: Run | None = None) -> tuple[Any, Legend | None, Tensor]:
    """The splits, what the values in their masks mean, and each class's share of the training labels."""
    if cfg.task == "segment":
        splits = index_splits(cfg, images.IMAGE_EXTENSIONS, demo=segmentation.shapes, masks=cfg.masks)
        saved = run.saved_inputs.get("the training data", {}) if run else {}
        masked = segmentation.with_masks(cfg, splits, cfg.classes, cfg.ignore, saved)
        return masked, masked.legend, torch.tensor(masked.shares)
    splits = with_labels(index_splits(cfg, images.IMAGE_EXTENSIONS, demo=images.digits))
    return splits, None, torch.tensor([count / len(splits.train) for count in splits.counts])


def training_set(cfg: Config, samples: Sequence[Sample], card: Card, legend: Legend | None) -> Samples:
    size = card.blueprint.image_size
    if legend:
        side = card.blueprint.tile or cfg.crop_size or size
        crop = segmentation.MaskedCrop(size, side, cfg.zoom, cfg.flip, cfg.jitter)
        return segmentation.MaskSet(samples, crop, legend)
    view = augment.TrainingView(size, cfg.min_crop, size // 16, cfg.flip, cfg.rand_augment)
    return images.ImageSet(samples, view, card.labels, view.min_side)


# Model


class Classifier(nn.Module):
    """From pixels between 0 and 255 to logits, and the features that the last layer reads."""

    def __init__(self, cfg: Config, net: Any, card: Card) -> None:
        super().__init__()
        self.net, self.normalize, self.card = net, card.normalize, card
        self.legend = Legend(**card.masks) if card.masks else None
        self.frozen = cfg.mode == "probe"
        self._no_split_modules = parameters.block_names(self)

    @property
    def last_layers(self) -> list[nn.Module]:
        return models.last_layers(self.net)

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.frozen)  # frozen features have no dropout, and no batch statistics

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        x = self.net.forward_features(self.normalize(pixels))
        return self.net.forward_head(x), self.net.forward_head(x, pre_logits=True).detach()


def resized(x: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(x, like.shape[2:], mode="bilinear")


def conv(before: int, after: int, kernel: int, stride: int = 1) -> nn.Module:
    """Normalised pixel by pixel, so that a result depends neither on the batch nor on how much of a picture is seen."""
    from timm.layers import LayerNorm2d

    return nn.Sequential(nn.Conv2d(before, after, kernel, stride, kernel // 2), LayerNorm2d(after), nn.ReLU())


class Decoder(nn.Module):
    """A light U-Net half: from the coarsest map to the finest, and then to half of the picture's resolution."""

    def __init__(self, widths: Sequence[int], width: int, classes: int) -> None:
        super().__init__()
        self.lateral = nn.ModuleList(conv(before, width, 1) for before in widths)
        self.merge = nn.ModuleList(conv(width, width, 3) for _ in widths[1:])
        self.detail, self.narrow = conv(3, width // 2, 5, stride=2), nn.Conv2d(width, width // 2, 1)
        self.refine, self.out = conv(width // 2, width // 2, 3), nn.Conv2d(width // 2, classes, 1, bias=False)
        nn.init.zeros_(self.out.weight)  # it adds to the probe's logits, and at first adds nothing

    def forward(self, pixels: Tensor, maps: Sequence[Tensor]) -> Tensor:
        x, *finer = (lateral(each) for lateral, each in zip(self.lateral, maps, strict=True))
        for merge, skip in zip(self.merge, finer, strict=True):
            x = merge(resized(x, skip) + skip)
        detail = self.detail(pixels)
        return self.out(self.refine(resized(self.narrow(x), detail) + detail))


class Segmenter(Classifier):
    """Logits are [pictures, classes, height, width], and features [pictures, rows, columns, channels]."""

    def __init__(self, cfg: Config, net: Any, card: Card) -> None:
        super().__init__(cfg, net, card)
        self.any_size = card.blueprint.tile is None
        self.read = BlockReader(net, card.blueprint.image_size)
        self.read.raw_class_token = False  # the probe reads the patches after the final norm
        # Four maps, the last first: a CNN's last stages, or the ends of a ViT's quarters.
        widths = [patch for _, patch in self.read.widths]
        self.levels = list(range(len(widths) - 1, -1, -max(1, len(widths) // 4)))[:4]
        self.linear = nn.Conv2d(widths[-1], len(card.labels), 1)
        chosen = [widths[level] for level in self.levels]
        self.decoder = None if self.frozen else Decoder(chosen, cfg.decoder_width, len(card.labels))

    @property
    def last_layers(self) -> list[nn.Module]:
        return [self.linear]

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        height, width = pixels.shape[2:]
        if self.any_size:  # whole cells of the coarsest map, or the maps would not line up
            pixels = F.pad(pixels, [0, (width + 31) // 32 * 32 - width, 0, (height + 31) // 32 * 32 - height])
        x = self.normalize(pixels)
        levels = self.read(self.net, x)[1]
        maps = [levels[level].patch.permute(0, 3, 1, 2) for level in self.levels]
        logits = self.linear(maps[0])
        if self.decoder:
            correction = self.decoder(x, maps)
            logits = resized(logits, correction) + correction
        return resized(logits.contiguous(), x)[:, :, :height, :width], levels[-1].patch.detach()


def build_model(cfg: Config, run: Run, labels: Sequence[str], legend: Legend | None) -> Classifier:
    classes = 0 if legend else len(labels)
    drop_path = cfg.drop_path if cfg.mode == "full" else 0
    net, card = models.open_source(cfg.model, cfg.image_size, classes, cfg.pretrained, drop_path, cfg.model_args)
    card = replace(card, labels=labels, settings=outputs.model_settings(cfg), masks=asdict(legend) if legend else None)
    if cfg.crop_size and card.blueprint.tile not in (None, cfg.crop_size):
        say(f"note: --crop_size has no effect, because this model takes only squares of {card.blueprint.tile} px")
    model = (Segmenter if legend else Classifier)(cfg, net, card)
    if model.frozen:
        for name in cfg.changed(*BACKBONE_SETTINGS):
            say(f"note: --{name} has no effect with --mode probe")
        net.requires_grad_(False)
        for layer in model.last_layers:
            layer.requires_grad_(True)
    # A trial pass shows which parameters the loss can reach.
    output = model.eval()(torch.zeros(2, 3, card.blueprint.image_size, card.blueprint.image_size))[0].sum()
    fixed = model if model.frozen or (cfg.fixed_batch_norm and (cfg.pretrained or cfg.init_from)) else None
    parameters.set_up(
        model, cfg, run.accelerator, within="net", output=output, may_be_unused=[net], fixed_batch_norm=fixed
    )
    return model.train()


# Loss


def weigh_classes(shares: Tensor, power: float) -> Tensor:
    """Scaled so that the mean weight of a training label is 1. A class that training lacks gets the least."""
    raw = torch.where(shares > 0, shares, shares.max()) ** -power
    return raw / (raw * shares).sum()


def picture_losses(cfg: Config, logits: Tensor, labels: Tensor, class_weights: Tensor) -> Tensor:
    """Cross-entropy, as the mean over each picture's pixels. A classifier's picture counts as one pixel."""
    log_p = logits.float().reshape(*logits.shape[:2], -1).log_softmax(dim=1)  # [pictures, classes, pixels]
    labels = labels.reshape(len(labels), 1, -1)
    true = labels == torch.arange(log_p.shape[1], device=labels.device)[:, None]
    scored = labels != IGNORED
    losses = -torch.lerp((true * log_p).sum(dim=1, keepdim=True), log_p.mean(dim=1, keepdim=True), cfg.smoothing)
    losses = (scored * class_weights[labels] * losses).mean(dim=(1, 2))
    if cfg.task == "classify" or not cfg.dice:
        return losses
    # Dice: one minus the soft overlap, averaged over the classes in each mask. A pole counts as much as the sky.
    predicted, there = scored * log_p.exp(), true.sum(dim=2)
    dice = 1 - 2 * (true * predicted).sum(dim=2) / (predicted.sum(dim=2) + there).clamp_min(1)
    return losses + cfg.dice * ((there > 0) * dice).sum(dim=1) / (there > 0).sum(dim=1).clamp_min(1)


# Evaluation


def mean_iou(counts: Tensor) -> float:
    """Over the pixels of all pictures together, and the classes that occur or are predicted."""
    right, predicted, true = counts.sum(dim=0).double()
    return (right / (predicted + true - right)).nanmean().item()


def evaluate(run: Run, model: Any, network: Classifier, val: Sequence[Sample], final: bool = False) -> dict[str, float]:
    card, legend = network.card, network.legend
    sync_buffers(model.eval())
    if legend:
        rows = segmentation.count_pixels(run, model, card.blueprint, legend, val)
        counts = rows["counts"]  # [pictures, right or predicted or true, classes]
        chance = segmentation.guessed(counts)
        run.note_evidence("miou", counts, mean_iou, chance, counts=True, **identify(val, rows["index"]))
        metrics = {"miou": mean_iou(counts), "pixel_accuracy": float(counts[:, 0].sum().double() / counts[:, 2].sum())}
        if final:
            segmentation.show_masks(run, network, card.blueprint, legend, val, counts)
    else:
        rows = models.classify(run, model, card, val)
        metrics = classifier.accuracies(run, val, rows) | {"mean_recall": classifier.mean_recall(rows)}
        if final:
            classifier.show_mistakes(run, card, val, rows)
    model.train()
    return metrics


# Export


def load_model(folder: str | os.PathLike[str]) -> Classifier:
    """An export, ready to evaluate."""
    net, card, stored = models.read_model(Path(folder))
    cfg = outputs.restore_settings(Config, card.settings, Path(folder))
    model = (Segmenter if card.masks else Classifier)(cfg, net, card)
    load_weights(model, stored)
    return model.eval()


def open_export(run: Run) -> Classifier:
    return load_model(run.export_dir).to(run.accelerator.device)


# Training


def make_optimizer(cfg: Config, model: Classifier) -> torch.optim.Optimizer:
    """AdamW, with Muon for a decoder's hidden layers. A group's `rate` multiplies the schedule's learning rate."""
    depths = models.layer_depths(model)  # 0 is the backbone's top; new layers have no depth
    positions = model.net.no_weight_decay() if hasattr(model.net, "no_weight_decay") else ()
    spared = [f"net.{name}" for name in positions]
    groups = defaultdict(list)
    for name, p in model.named_parameters():
        if p.requires_grad:
            rate = cfg.backbone_rate * cfg.layer_decay ** depths[name] if name in depths else 1.0
            decay = cfg.weight_decay if p.ndim > 1 and name not in spared else 0.0
            orthogonal = p.ndim > 1 and name.startswith("decoder.") and name != "decoder.out.weight"
            groups[rate, cfg.relative_steps and name in depths, decay, orthogonal].append(p)
    options = [
        {"params": ps, "rate": rate, "relative": relative, "weight_decay": decay, "orthogonal": orthogonal}
        for (rate, relative, decay, orthogonal), ps in groups.items()
    ]
    return Muon(options, fused=True)


def train(cfg: Config, run: Run) -> None:
    accelerator = run.accelerator
    splits, legend, shares = load_data(cfg, run)
    choose_settings(cfg, len(splits.train), on_cpu=accelerator.device.type == "cpu")
    export.choose_scale(cfg, splits.train)
    class_weights = weigh_classes(shares, cfg.class_weights).to(accelerator.device)

    run.reseed()
    network = build_model(cfg, run, splits.classes, legend)
    has_head = cfg.init_from and not run.resumed and models.warm_start(network, cfg.init_from)
    model, optimizer = accelerator.prepare(network, make_optimizer(cfg, network))
    forward = torch.compile(model) if cfg.compile else model  # evaluation stays uncompiled
    order = Shuffled(training_set(cfg, splits.train, network.card, legend))
    run.start(order, splits, metric="miou" if legend else "top1", state={"model": model, "optimizer": optimizer})
    if run.finished:
        return
    if legend:
        run.skip(splits.missing)
    if not (run.resumed or has_head) and (cfg.pretrained or cfg.init_from or network.frozen):
        # Fit the last layer on frozen features, so that a random head's gradients never reach the backbone.
        most, source = cfg.probe_samples, cfg.init_from or cfg.model
        models.start_from_probe(run, model, network, splits.train, class_weights, most, cfg.crop_size, source)
    if run.needs_evaluation:
        say(f"evaluating at step {run.step}")
        if splits.test and run.step == 0:
            run.report_test(evaluate(run, model, network, splits.test))
        run.report(evaluate(run, model, network, splits.val))

    passes = accelerator.num_processes * accelerator.gradient_accumulation_steps  # Accelerate averages over these
    for micro_batches in run.steps():
        lr = warmup_cosine(run.step, run.total_steps, round(cfg.warmup * run.total_steps), cfg.lr)
        set_lr(optimizer, lr)
        total = torch.zeros((), device=accelerator.device)
        for batch in micro_batches:
            with accelerator.accumulate(model):
                with accelerator.autocast():
                    logits, _ = forward(batch["pixels"])
                loss = picture_losses(cfg, logits, batch["label"], class_weights).sum() / cfg.batch_size
                accelerator.backward(loss * passes)
            total += loss.detach()

        total = sum_over_ranks(total)
        run.guard(optimizer, total, accelerator.clip_grad_norm_(model.parameters(), cfg.clip_grad or torch.inf))
        optimizer.step()
        optimizer.zero_grad()

        run.advance(loss=total, lr=lr)
        if run.needs_evaluation:
            run.report(evaluate(run, model, network, splits.val))
        run.checkpoint()

    run.load_best()
    exported = models.export_model(run, model, network.card, splits.val, read=open_export)
    metrics = evaluate(run, exported, exported, splits.test or splits.val, final=True)
    models.write_model_card(run, network.card, network.frozen, metrics, cfg.model if cfg.pretrained else None)
    run.finish(metrics)


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    cfg = parse(Config, argv, demo=demo_for, description=__doc__)
    masks = cfg.masks if cfg.task == "segment" else None
    if cfg.action == "list":
        return list_data(cfg, images.IMAGE_EXTENSIONS, needs_labels=not masks, masks=masks)
    with Run(cfg, make_accelerator(cfg, accumulate=True)) as run, images.one_scale(cfg):
        match cfg.action:
            case "train":
                train(cfg, run)
            case "score":
                model = open_export(run)
                demo = segmentation.shapes if masks else images.digits
                val = load_validation(cfg, images.IMAGE_EXTENSIONS, demo, model.card.labels, masks)
                run.print_scores(evaluate(run, model, model, val if masks else labelled(val, "validation"), final=True))
            case "predict":
                models.predict(run, open_export(run), str(cfg.predict))
        if cfg.onnx:  # after any of those, or alone
            onnx.export_onnx(run, load_model, "logits")
        if cfg.int8:
            int8.export_int8(run, load_data(cfg)[0])
    return run.results


if __name__ == "__main__":
    with exit_on_error():
        main()
