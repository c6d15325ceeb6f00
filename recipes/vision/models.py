"""timm models: the pixels that they take, building one from its name, and reading the output of each of its blocks."""

import inspect
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import yaml
from accelerate import Accelerator
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn

from common.errors import UsageError, explained, raise_if_out_of_memory
from common.exports import VERSION_KEY
from common.run.speed import crashes_channels_last
from recipes import hub

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# What a model expects to have been done to its pictures


class Normalize(nn.Module):
    """uint8 [images, 3, height, width] to a model's input. Pictures travel as bytes up to this point.

    Convolutions follow the memory layout of their input, and channels-last is the faster one.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], channels_last: bool = True) -> None:
        super().__init__()
        self.channels_last = channels_last
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32))

    def forward(self, pixels: Tensor) -> Tensor:
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        # As wide as a row and in its layout: a CPU is slow at broadcasting over three adjacent values.
        factors = torch.stack([1 / (255 * self.std), self.mean / self.std])[:, :, None, None]
        scale, shift = factors.expand(-1, -1, -1, pixels.shape[-1]).contiguous(memory_format=layout)
        x = pixels.contiguous(memory_format=layout).to(scale.dtype, copy=True)
        return x.mul_(scale).sub_(shift)


class Crop(NamedTuple):
    """How a picture is resized and cropped for evaluation, in timm's terms."""

    crop_pct: float = 1.0
    crop_mode: str = "center"
    interpolation: str = "bicubic"


def source_crop(name: str) -> tuple[int, Crop]:
    """The picture size of a timm model or a transformers ViT, and how pictures are brought to that."""
    import timm

    config = hub.model_config(name)
    with explained(f"cannot tell how {name} prepares its pictures", "Choose another model."):
        if not hub.is_timm(config):
            _vit_arguments(name, config)  # which refuses any other
            return _processor_crop(name)
        stated = {"input_size": (3, 224, 224)} | _stated_pixels(name, config)
        pixels = timm.data.resolve_data_config(pretrained_cfg=stated)
        return pixels["input_size"][-1], Crop(*(pixels[field] for field in Crop._fields))


def has_fixed_size(name: str) -> bool:
    """Whether a timm model is built for one picture size, as a ViT is."""
    config = hub.model_config(name)
    with explained(f"cannot tell how {name} prepares its pictures", "Choose another model."):
        return bool(_stated_pixels(name, config).get("fixed_input_size"))


def _stated_pixels(name: str, config: dict[str, Any]) -> dict[str, Any]:
    import timm

    if config.keys() == {"architecture"} and timm.is_model(name):
        return vars(timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg())
    return config.get("pretrained_cfg", config)


def _processor_crop(name: str) -> tuple[int, Crop]:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(name)
    size, short_side = measure_processor(processor)[1], processor.size.get("shortest_edge")
    resized = short_side or processor.size["height"]
    interpolation = Image.Resampling(processor.resample).name.lower()
    return size, Crop(size / resized, "center" if short_side else "squash", interpolation)


def measure_processor(processor: Any) -> tuple[nn.Module, int]:
    """Its pixel statistics and size, found by showing it plain colours. Their settings are not uniform."""
    cards = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    outputs = processor(images=cards, return_tensors="pt")["pixel_values"]
    size = outputs.shape[-1]
    black, white, red = outputs[:, :, size // 2, size // 2].double()
    std = 1 / (white - black)
    normalize = Normalize((-black * std).tolist(), std.tolist())
    if (red - black).abs().argmax() == 2:
        return nn.Sequential(_ToBGR(), normalize), size
    return normalize, size


class _ToBGR(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.flip(1)


# Building a trainable model


@dataclass(frozen=True)
class Blueprint:
    """What it takes to build the same network again, without this project."""

    architecture: str
    model_args: Mapping[str, Any]
    image_size: int

    @property
    def tile(self) -> int | None:
        """The one size that the model takes, or None if it takes any."""
        return self.image_size if "img_size" in self.model_args else None


def starts_pretrained(name: str, pretrained: bool | None = None) -> bool:
    """What --pretrained says, or else whether `name` stands for weights: a Hub id, a folder or timm's name.tag."""
    return bool(re.search(r"[./\\]", name)) if pretrained is None else pretrained


def trained_model(settings: Mapping[str, Any], flag: str) -> dict[str, Any]:
    """The model in the `settings` of any image script's run, as settings for a script that names its own by `flag`."""
    theirs = next((name for name in ("model", "student", "backbone") if name in settings), None)
    if not theirs:
        return {}
    name = settings[theirs]
    found = {flag: name, f"{flag}_args": settings.get(f"{theirs}_args", [])}
    found["pretrained"] = starts_pretrained(name, settings.get("pretrained"))
    if settings.get("image_size") and has_fixed_size(name):
        found["image_size"] = settings["image_size"]
    return found


def create_backbone(
    name: str, image_size: int, *, pretrained: bool = False, drop_path: float = 0.0, args: Sequence[str] = ()
) -> tuple[Any, Normalize, Blueprint]:
    """A headless timm model, by timm name, Hub id or folder. `args` are `key=value` constructor arguments."""
    config = hub.model_config(name)
    if config.get("plainloop"):
        raise UsageError(f"{name} has layers that timm cannot build. Give it to --teachers or train_finetune.py.")
    if not hub.is_timm(config):
        raise UsageError(
            f"{name} is a transformers model, and the trained one must be timm's. {hub.timm_twin(name, config)}"
        )
    remedy = "Check the size, drop path and model arguments."
    if pretrained:
        remedy += " To do without its weights, add --pretrained false."
    model, normalize, blueprint = build_timm(name, image_size, 0, pretrained, drop_path, args, remedy)
    normalize.channels_last = not any(map(crashes_channels_last, model.modules()))
    return model, normalize, blueprint


def build_timm(
    name: str, image_size: int, classes: int, pretrained: bool, drop_path: float, args: Sequence[str], remedy: str
) -> tuple[Any, Any, Blueprint]:
    """The model, its `Normalize` and its blueprint. Without `classes`, no head. A transformers ViT is converted."""
    import timm

    config = hub.model_config(name)
    native = hub.is_timm(config)
    if native:
        architecture, stored = hub.architecture(config), config.get("model_args") or {}
        create = partial(create_timm, name, config)
    else:
        architecture = _PLAIN_VIT
        create = partial(timm.create_model, architecture)
        stored = _vit_arguments(name, config)
    model_args = _model_arguments(stored, args)
    options: dict[str, Any] = {"pretrained": pretrained and native}
    if drop_path:
        options["drop_path_rate"] = drop_path
    if not classes:
        options["num_classes"] = 0

    with explained(f"cannot build {name} for {image_size} px", remedy):
        try:
            model = create(img_size=image_size, **options, **model_args)
            model_args["img_size"] = image_size
        except TypeError:  # a CNN takes any size, and no argument for it
            model = create(**options, **model_args)
        if classes and model.num_classes != classes:  # otherwise a pretrained head is kept
            model.reset_classifier(classes)
        normalize: Any = Normalize(IMAGENET_MEAN, IMAGENET_STD)
        if pretrained and native:
            normalize = Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
        elif pretrained:
            from transformers import AutoImageProcessor

            _load_vit(model, name)
            normalize = measure_processor(AutoImageProcessor.from_pretrained(name))[0]
        with torch.no_grad():
            model.eval()(torch.zeros(2, 3, image_size, image_size))
    _check_patches(model, name, image_size)
    if not drop_path:
        for layer in model.modules():
            if isinstance(layer, timm.layers.DropPath):  # Swin's default is not 0
                layer.drop_prob = 0.0
    return model.train(), normalize, Blueprint(architecture, model_args, image_size)


def create_timm(name: str, config: Mapping[str, Any], **options: Any) -> Any:
    """`timm.create_model`, also for those of our exports that timm cannot open, or not without their head."""
    import timm

    if "label_names" not in config or not config.keys() & {VERSION_KEY, "plainloop"}:
        return timm.create_model(hub.timm_name(name), **options)
    classes = options.pop("num_classes", None)
    if config.get("plainloop"):
        from recipes.vision import mixtures

        model = mixtures.open_mixture(name, config, **options)
    else:
        model = timm.create_model(hub.timm_name(name), **options)
    if classes is not None:
        model.reset_classifier(classes)
    return model


def small_image_stem(name: str, size: int, args: Sequence[str], enlarge: bool = True) -> tuple[int, list[str]]:
    """The input size and model arguments that keep a small picture's detail through the stem.

    A ViT gets patches for an 8x8 grid. For other models the picture is doubled, which halves the
    stem's stride. Editing their layers instead would give an export that timm cannot rebuild.
    """
    config = hub.model_config(name)
    patch = re.search(r"patch(\d+)", config.get("architecture", ""))
    if not patch or int(patch[1]) < 8:
        return (2 * size if enlarge else size), list(args)
    if "patch_size" in (config.get("model_args") or {}) or any(arg.startswith("patch_size=") for arg in args):
        return size, list(args)
    fitting = max(side for side in range(1, size // 8 + 1) if size % side == 0)
    return size, [*args, f"patch_size={min(fitting, int(patch[1]))}"]


def _check_patches(model: nn.Module, name: str, image_size: int) -> None:
    embed = getattr(model, "patch_embed", None)
    if embed is not None and hasattr(embed, "feat_ratio") and image_size % (patch := embed.feat_ratio()):
        raise UsageError(f"{name} has {patch} px patches and would ignore part of {image_size} px. Use a multiple.")


def _model_arguments(stored: Mapping[str, Any], given: Sequence[str]) -> dict[str, Any]:
    """A config's arguments and the user's, without those that have flags of their own."""
    merged = {**stored, **dict(map(_argument, given))}
    return {key: value for key, value in merged.items() if key not in ("num_classes", "drop_path_rate", "img_size")}


def _argument(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    try:
        if equals and key.isidentifier():
            parsed = yaml.safe_load(value)
            # YAML reads 1e-5 as text, because it has no decimal point.
            return key, float(value) if isinstance(parsed, str) and value[0].isdigit() else parsed
    except (yaml.YAMLError, ValueError):
        pass
    raise UsageError(f"cannot read the model argument {text!r}. Write key=value, such as patch_size=8.")


# A ViT saved by transformers, such as google/vit-base-patch16-224, as the same network in timm

_PLAIN_VIT = "vit_base_patch16_224"  # any plain ViT would do: the arguments set every size
_LAYERS = {"patch_embed.proj": "embeddings.patch_embeddings.projection", "norm": "layernorm", "head": "classifier"}
_BLOCK = {
    "norm1": "layernorm_before",
    "attn.proj": "attention.output.dense",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def _vit_arguments(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    if config.get("model_type") != "vit" or config.get("hidden_act", "gelu") != "gelu":
        raise UsageError(f"{name} is a transformers model other than a plain ViT. {hub.timm_twin(name, config)}")
    return {
        "patch_size": config["patch_size"],
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": config["intermediate_size"] / config["hidden_size"],
        "qkv_bias": config.get("qkv_bias", True),
    }


def _load_vit(model: Any, name: str) -> None:
    """Positions are resampled to the model's size. The head is taken if it has as many classes."""
    from huggingface_hub import hf_hub_download
    from timm.layers import resample_abs_pos_embed

    file = "model.safetensors"
    path = os.path.join(name, file) if os.path.isdir(name) else hf_hub_download(name, file)
    stored = {key.removeprefix("vit."): x for key, x in load_file(path).items()}
    weights: dict[str, Tensor] = {
        "cls_token": stored["embeddings.cls_token"],
        "pos_embed": resample_abs_pos_embed(stored["embeddings.position_embeddings"], model.patch_embed.grid_size),
    }
    for key, fresh in model.state_dict().items():
        layer, _, kind = key.rpartition(".")
        if layer in _LAYERS:
            theirs = stored.get(f"{_LAYERS[layer]}.{kind}")
            new_head = layer == "head" and (theirs is None or theirs.shape != fresh.shape)
            weights[key] = fresh if new_head else stored[f"{_LAYERS[layer]}.{kind}"]
        elif layer:
            _, number, part = layer.split(".", 2)
            qkv = [f"attention.attention.{role}" for role in ("query", "key", "value")]
            sources = qkv if part == "attn.qkv" else [_BLOCK[part]]
            weights[key] = torch.cat([stored[f"encoder.layer.{number}.{source}.{kind}"] for source in sources])
    model.load_state_dict(weights)


# Reading features, in one shape for ViTs and CNNs


class Features(NamedTuple):
    cls: Tensor  # [images, channels]
    patch: Tensor  # [images, rows, columns, channels]


class BlockReader:
    """Runs a timm model and returns its embedding and each block's (for a CNN, each stage's) output.

    The embedding is what `model(x)` returns. For a ViT with a class token, the blocks' outputs are
    raw. For any other model the last level's class vector is the embedding itself, so that whatever
    pools and projects it gets trained too.
    """

    def __init__(self, model: Any, image_size: int) -> None:
        reader = getattr(model, "forward_intermediates", None)
        self._tokens = reader is not None and "return_prefix_tokens" in inspect.signature(reader).parameters
        self._tokens &= getattr(model, "cls_token", None) is not None and getattr(model, "num_prefix_tokens", 0) > 0
        self.raw_class_token = self._tokens and getattr(model, "global_pool", None) == "token"
        self._all_levels = True
        training = model.training
        x = torch.linspace(-2, 2, 6 * image_size**2).reshape(2, 3, image_size, image_size)
        with torch.no_grad(), explained(f"cannot read features from {type(model).__name__}", "Choose another model."):
            expected = model.eval()(x)
            try:
                self._all_levels = torch.allclose(self(model, x)[0], expected, atol=1e-4, rtol=1e-3)
            except (AttributeError, AssertionError, RuntimeError, TypeError, ValueError) as error:
                raise_if_out_of_memory(error)
                self._all_levels = False  # a few families only hand out their last feature map
            levels = self(model, x)[1]
        model.train(training)
        self.widths = [(level.cls.shape[-1], level.patch.shape[-1]) for level in levels]

    def __call__(self, model: Any, x: Tensor) -> tuple[Tensor, list[Features]]:
        if not self._all_levels:
            output, levels = model.forward_features(x), []
        elif self._tokens:
            output, blocks = model.forward_intermediates(x, return_prefix_tokens=True, output_fmt="NLC")
            levels = [Features(prefix[:, 0], square_grid(patches)) for patches, prefix in blocks]  # no registers
        else:
            output, maps = model.forward_intermediates(x)
            levels = [Features(stage.mean(dim=(2, 3)), stage.permute(0, 2, 3, 1)) for stage in maps]
        embedding = model.forward_head(output)
        if self.raw_class_token and levels:
            return embedding, levels
        # A few families return several branches (CrossViT) or a class token alone (PiT) instead of a map.
        no_map = not isinstance(output, Tensor) or (output.ndim == 3 and output.shape[1] <= 2)
        patch = levels[-1].patch if no_map and levels else timm_grid(model, output)
        return embedding, [*levels[:-1], Features(embedding, patch)]


def timm_grid(model: Any, output: Tensor) -> Tensor:
    """The patches in the result of timm's `forward_features`, whichever layout the model uses."""
    prefix = getattr(model, "num_prefix_tokens", 0)
    if not isinstance(output, Tensor) or (output.ndim == 3 and output.shape[1] <= prefix):
        raise ValueError("its output is not one grid of patches")
    if hasattr(model, "reroll"):  # Hiera, whose tokens are not in picture order
        return model.reroll(output, len(model.blocks) - 1)
    if output.ndim == 3:
        count = output.shape[1]
        return square_grid(output[:, getattr(model, "num_prefix_tokens", count - math.isqrt(count) ** 2) :])
    if getattr(model, "output_fmt", "") == "NHWC" or output.shape[1] != model.num_features == output.shape[3]:
        return output
    return output.permute(0, 2, 3, 1)


def square_grid(tokens: Tensor) -> Tensor:
    """[images, patches, channels] as a grid."""
    side = math.isqrt(tokens.shape[1])
    if side * side != tokens.shape[1]:
        raise ValueError(f"its {tokens.shape[1]} tokens do not form a square grid")
    return tokens.unflatten(1, (side, side))


def synchronise_batch_norms(model: nn.Module, accelerator: Accelerator) -> None:
    """Over several GPUs. PyTorch's own converter would drop the activation that timm keeps inside the layer."""
    if accelerator.num_processes > 1 and accelerator.device.type == "cuda":
        from timm.layers import convert_sync_batchnorm

        modes = {name: layer.training for name, layer in model.named_modules()}
        convert_sync_batchnorm(model)
        for name, layer in model.named_modules():
            layer.training = modes.get(name, layer.training)
