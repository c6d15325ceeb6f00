"""The image encoders inside transformers' segmenters and detectors. Each returns [images, channels, rows, columns]."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ._grids import square_grid


class DenseEncoder(nn.Module):
    """Built from the whole model and the size that was asked for. It keeps only the part that reads the picture."""

    model: Any
    size: int  # the nearest that it takes


class _Sam(DenseEncoder):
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


class _Sam2(DenseEncoder):
    """The coarsest level of the feature pyramid, which is the image embedding that the mask decoder reads."""

    def __init__(self, model: Any, size: int) -> None:
        super().__init__()
        self.model = getattr(model, "vision_encoder", model)
        self.size = _whole_windows(size, self.model.backbone.config)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).fpn_hidden_states[-1]


class _Sam2Trunk(DenseEncoder):
    """SAM 2's Hiera, saved without the pyramid. Its map has the channels last."""

    def __init__(self, model: Any, size: int) -> None:
        super().__init__()
        self.model = model
        self.size = _whole_windows(size, model.config)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).last_hidden_state.permute(0, 3, 1, 2)


class _Detr(DenseEncoder):
    """The output of the transformer encoder, which has one token for each cell of the CNN's last map."""

    def __init__(self, model: Any, size: int) -> None:
        super().__init__()
        self.model, self.size = model, size
        # Only `forward` is the same throughout the family, and it runs the decoder too. One layer satisfies it.
        model.decoder.layers = model.decoder.layers[:1]

    def forward(self, x: Tensor) -> Tensor:
        return square_grid(self.model(pixel_values=x).encoder_last_hidden_state).permute(0, 3, 1, 2)


DENSE_ENCODERS: dict[str, type[DenseEncoder]] = {  # by the `model_type` in config.json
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
    stride = config.patch_stride if isinstance(config.patch_stride, int) else config.patch_stride[0]
    return _nearest_multiple(size, stride * config.window_size_per_stage[0])


def _nearest_multiple(size: int, step: int) -> int:
    return max(1, math.floor(size / step + 0.5)) * step
