"""Swin-MoE's position bias: Swin v1 attention, with the bias table computed by a small MLP as in Swin v2."""

from typing import Any

import torch
from timm.models.swin_transformer import WindowAttention
from torch import Tensor, nn

from ..errors import UsageError


class _MlpBiasAttention(WindowAttention):
    @property
    def relative_position_bias_table(self) -> Tensor:
        return self.position_mlp(self.offsets)


def use_mlp_position_bias(model: nn.Module) -> None:
    """Replace each attention layer's table. The weights then suit any window size."""
    layers: list[Any] = [layer for layer in model.modules() if type(layer) is WindowAttention]
    if not layers:
        raise UsageError("--position_bias mlp needs a Swin (version 1). Drop it, or choose another --model.")
    for layer in layers:
        axes = [8 * torch.arange(1 - side, side) / max(side - 1, 1) for side in layer.window_size]
        u = torch.cartesian_prod(*axes)  # one row for each row of the table
        del layer.relative_position_bias_table
        layer.register_buffer("offsets", u.sign() * torch.log2(1 + u.abs()) / 3, persistent=False)
        layer.position_mlp = nn.Sequential(nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, layer.num_heads, bias=False))
        layer.__class__ = _MlpBiasAttention
