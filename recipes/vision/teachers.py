"""Frozen pretrained models that turn uint8 pictures into a class vector and a patch grid."""

import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UsageError, explained, raise_if_out_of_memory
from recipes import hub
from recipes.vision.models import Features, Normalize, create_timm, measure_processor, square_grid, timm_grid

_MAX_PREFIX_TOKENS = 16  # class, distillation and register tokens


class Teacher(nn.Module):
    """Takes pictures of `size` pixels square, and applies its own pixel statistics."""

    size: int
    normalize: nn.Module
    widths: tuple[int, int]  # of the class vector and of a patch
    grid: int
    any_shape = False  # a CNN, which also takes pictures that are not `size` square
    response: list[float]  # to a fixed pattern: tells one set of weights from another, on any hardware

    def _features(self, x: Tensor) -> Features:
        raise NotImplementedError

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Features:
        return self.with_gradient(pixels)

    def with_gradient(self, pixels: Tensor) -> Features:
        cls, patch = self._features(self.normalize(pixels))
        return Features(cls.float(), patch.float())

    def _measure(self, size: int) -> None:
        pattern = (torch.arange(3 * size * size) * 7 % 251).to(torch.uint8).reshape(1, 3, size, size)
        self.size = size
        cls, patch = self.eval().requires_grad_(False)(pattern)
        self.widths, self.grid = (cls.shape[-1], patch.shape[-1]), patch.shape[1]
        self.response = (cls / cls.square().mean().sqrt().clamp_min(1e-12))[0, :32].tolist()


def load_teacher(name: str, size: int, pretrained: bool = True) -> Teacher:
    """Load a transformers or timm model, by Hub id, timm name or folder, for pictures of about `size`.

    The size moves to the nearest whole number of patches, since a ViT would silently ignore the
    rest, or to the model's own size if it takes no other. Unless it is `pretrained`, its weights are random.
    """
    config = hub.model_config(name)
    if str(config.get("model_type")).startswith("siglip2"):  # SigLIP 2's other models are of the type "siglip"
        raise UsageError(
            f"{name} is a NaFlex model, which takes patches and no pictures. {hub.timm_twin(name, config)}"
        )
    with explained(f"cannot load the teacher {name}", "It must be a pretrained transformers or timm vision model."):
        if config.get("model_type") in _DENSE_ENCODERS:
            dense = _DenseTeacher(name, _DENSE_ENCODERS[config["model_type"]], size, pretrained)
            dense._measure(dense.encoder.size)
            return dense
        teacher: _TimmTeacher | _TransformersTeacher
        if hub.is_timm(config):
            teacher = _TimmTeacher(name, config, pretrained)
        else:
            teacher = _TransformersTeacher(name, pretrained)
        try:
            teacher._measure(_nearest_multiple(size, teacher.patch_size))
        except Exception as error:
            raise_if_out_of_memory(error)
            teacher._measure(teacher.native_size)
    return teacher


# Image encoders


class _TimmTeacher(Teacher):
    def __init__(self, name: str, config: dict[str, Any], pretrained: bool) -> None:
        import timm

        super().__init__()
        model: Any = create_timm(name, config, pretrained=pretrained, num_classes=0)
        if hasattr(model, "dynamic_img_size") and not model.dynamic_img_size:  # lets it resample its positions
            model = create_timm(name, config, pretrained=pretrained, num_classes=0, dynamic_img_size=True)
        self.model = model
        pixels = timm.data.resolve_model_data_config(model)
        self.normalize, self.native_size = Normalize(pixels["mean"], pixels["std"]), pixels["input_size"][-1]
        embed = getattr(model, "patch_embed", None)
        self.patch_size = _one(embed.feat_ratio() if embed and hasattr(embed, "feat_ratio") else 1)

    def _features(self, x: Tensor) -> Features:
        output = self.model.forward_features(x)
        patch = timm_grid(self.model, output)
        if output.ndim == 4:
            self.any_shape = not self.model.pretrained_cfg.get("fixed_input_size") and self.patch_size == 1
            return Features(patch.mean(dim=(1, 2)), patch)
        # The class token, or what the model was trained to use instead: a normalised mean, an attention pool.
        return Features(self.model.forward_head(output, pre_logits=True), patch)


class _TransformersTeacher(Teacher):
    def __init__(self, name: str, pretrained: bool) -> None:
        super().__init__()
        model, missing = _load_transformers(name, pretrained)
        self.model: Any = getattr(model, "vision_model", model)  # the picture half of CLIP and its kin
        config, arguments = self.model.config, inspect.signature(self.model.forward).parameters
        if "pixel_values" not in arguments or getattr(config, "is_encoder_decoder", False):
            raise ValueError(f"{type(model).__name__} is not an image encoder")
        _refuse_missing([key for key in missing if "pooler" not in key and "mask_token" not in key])
        self.patch_size = _one(getattr(config, "patch_size", None) or 1)
        self._options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in arguments else {}
        self._masks = "noise" in arguments  # MAE hides and shuffles patches, even in evaluation mode
        if self._masks:
            config.mask_ratio = 0.0
        # A pooler is used only where it is known to be trained: ViT's is random after AutoModel loads it.
        self._pooled = getattr(config, "use_mean_pooling", False) and not any("pooler" in key for key in missing)
        self._pooled |= config.model_type.startswith("siglip") and getattr(self.model, "use_head", False)
        self.normalize, self.native_size = _load_processor(name)

    def _features(self, x: Tensor) -> Features:
        patches = (x.shape[-1] // self.patch_size) ** 2
        keep_order = {"noise": torch.arange(patches, device=x.device).expand(len(x), -1).float()} if self._masks else {}
        output = self.model(pixel_values=x, **self._options, **keep_order)
        tokens = output.last_hidden_state
        if tokens.ndim == 4:
            self.any_shape = True
            return Features(tokens.mean(dim=(2, 3)), tokens.permute(0, 2, 3, 1))
        config = self.model.config
        if config.model_type == "hiera":
            levels = len(config.depths) - 1 - config.num_query_pool
            return Features(tokens.mean(dim=1), _hiera_grid(tokens, _one(config.query_stride), levels))
        if "clip" in config.model_type:  # CLIP applies its final norm to the pooled token only
            tokens = self.model.post_layernorm(tokens)
        prefix = tokens.shape[1] - patches
        if not 0 <= prefix <= _MAX_PREFIX_TOKENS:  # a hierarchy, such as Swin, has merged its patches
            prefix = 1 if config.model_type == "dinov3_convnext" else 0  # which puts their mean first
        patch = square_grid(tokens[:, prefix:])
        if self._pooled:
            return Features(output.pooler_output, patch)
        return Features(tokens[:, 0] if prefix else tokens.mean(dim=1), patch)


def _hiera_grid(tokens: Tensor, stride: int, levels: int) -> Tensor:
    """Hiera's tokens as a grid. `levels` is the number of its stages that were prepared for pooling but do not pool.

    Hiera sorts its tokens by their place within each pooling window, finest window first, and only then by row and
    column. Each pooling uses up one level of that. Its MAE form pools once less than it could, so one level remains.
    """
    channels = tokens.shape[-1]
    side = square_grid(tokens).shape[1] // stride**levels
    for _ in range(levels):
        windows = tokens.reshape(-1, stride, stride, side, side, channels)
        tokens = windows.permute(0, 3, 1, 4, 2, 5)  # row, row in the window, column, column in the window
        side *= stride
    return tokens.reshape(-1, side, side, channels)


def _load_transformers(name: str, pretrained: bool) -> tuple[Any, list[str]]:
    """The model, and the names of the weights that its checkpoint lacks."""
    import transformers

    transformers.logging.set_verbosity_error()  # what matters in its load report is checked by the caller
    transformers.logging.disable_progress_bar()
    if not pretrained:
        return transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(name)).float(), []
    model, report = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, output_loading_info=True)
    return model, list(report["missing_keys"])


def _load_processor(name: str) -> tuple[nn.Module, int]:
    import transformers

    return measure_processor(transformers.AutoImageProcessor.from_pretrained(name))


def _refuse_missing(missing: list[str]) -> None:
    if missing:
        raise ValueError(f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}")


def _one(size: int | tuple[int, ...] | list[int]) -> int:
    return size if isinstance(size, int) else size[0]


def _nearest_multiple(size: int, step: int) -> int:
    return max(1, math.floor(size / step + 0.5)) * step


# The image encoders inside transformers' segmenters and detectors


class _DenseEncoder(nn.Module):
    """Built from the whole model and the size that was asked for. It keeps only the part that reads the picture.

    It returns [images, channels, rows, columns].
    """

    model: Any
    size: int  # the nearest that it takes


class _Sam(_DenseEncoder):
    """The image embedding that the mask decoder reads."""

    def __init__(self, model: Any, size: int) -> None:
        super().__init__()
        self.model = model.vision_encoder
        self.size = _nearest_multiple(size, self.model.config.patch_size)
        side = self.size // self.model.config.patch_size
        # SAM resamples its relative positions by itself. The absolute ones are resampled as timm does for its SAM.
        self.model.patch_embed.image_size = (self.size, self.size)
        if self.model.pos_embed is not None and self.model.pos_embed.shape[1] != side:
            positions = self.model.pos_embed.detach().permute(0, 3, 1, 2)
            positions = F.interpolate(positions, (side, side), mode="bicubic", antialias=True)
            self.model.pos_embed = nn.Parameter(positions.permute(0, 2, 3, 1).contiguous())

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).last_hidden_state


class _Sam2(_DenseEncoder):
    """The coarsest level of the feature pyramid, which is the image embedding that the mask decoder reads."""

    def __init__(self, model: Any, size: int) -> None:
        super().__init__()
        self.model = getattr(model, "vision_encoder", model)
        self.size = _whole_windows(size, self.model.backbone.config)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).fpn_hidden_states[-1]


class _Sam2Trunk(_DenseEncoder):
    """SAM 2's Hiera, saved without the pyramid. Its map has the channels last."""

    def __init__(self, model: Any, size: int) -> None:
        super().__init__()
        self.model = model
        self.size = _whole_windows(size, model.config)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).last_hidden_state.permute(0, 3, 1, 2)


class _Detr(_DenseEncoder):
    """The output of the transformer encoder, which has one token for each cell of the CNN's last map."""

    def __init__(self, model: Any, size: int) -> None:
        super().__init__()
        self.model, self.size = model, size
        # Only `forward` is the same throughout the family, and it runs the decoder too. One layer satisfies it.
        model.decoder.layers = model.decoder.layers[:1]

    def forward(self, x: Tensor) -> Tensor:
        return square_grid(self.model(pixel_values=x).encoder_last_hidden_state).permute(0, 3, 1, 2)


_DENSE_ENCODERS: dict[str, type[_DenseEncoder]] = {  # by the `model_type` in config.json
    "sam": _Sam,
    "sam_vision_model": _Sam,
    "sam_hq": _Sam,
    "sam_hq_vision_model": _Sam,
    "sam2": _Sam2,
    "sam2_video": _Sam2,
    "sam2_vision_model": _Sam2,
    "sam2_hiera_det_model": _Sam2Trunk,
    "detr": _Detr,
    "conditional_detr": _Detr,
    "table-transformer": _Detr,
}


def _whole_windows(size: int, config: Any) -> int:
    """SAM 2 tiles the picture with the position embedding of one window."""
    return _nearest_multiple(size, _one(config.patch_stride) * config.window_size_per_stage[0])


class _DenseTeacher(Teacher):
    """The image encoder of a segmenter or a detector. It has no class token."""

    def __init__(self, name: str, encoder: type[_DenseEncoder], size: int, pretrained: bool) -> None:
        super().__init__()
        model, missing = _load_transformers(name, pretrained)
        weights = model.state_dict(keep_vars=True)
        self.encoder = encoder(model, size)
        kept = {id(weight) for weight in self.encoder.state_dict(keep_vars=True).values()}
        # What was dropped, such as a mask decoder, may be missing. A weight that the encoder resampled may not.
        _refuse_missing([key for key in missing if id(weights.get(key)) in kept or key.endswith(".pos_embed")])
        self.normalize, _ = _load_processor(name)

    def _features(self, x: Tensor) -> Features:
        feature_map = self.encoder(x)
        return Features(feature_map.mean(dim=(2, 3)), feature_map.permute(0, 2, 3, 1))
