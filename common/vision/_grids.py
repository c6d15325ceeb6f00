"""Finding the grid of patches in a model's output."""

import math
from typing import Any

from torch import Tensor


def square_grid(tokens: Tensor) -> Tensor:
    """[images, patches, channels] as a grid."""
    side = math.isqrt(tokens.shape[1])
    if side * side != tokens.shape[1]:
        raise ValueError(f"its {tokens.shape[1]} tokens do not form a square grid")
    return tokens.unflatten(1, (side, side))


def hiera_grid(tokens: Tensor, stride: int, levels: int) -> Tensor:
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


def timm_grid(model: Any, output: Tensor) -> Tensor:
    """The patches in the result of timm's `forward_features`, whichever layout the model uses."""
    if not isinstance(output, Tensor) or (
        output.ndim == 3 and output.shape[1] <= getattr(model, "num_prefix_tokens", 0)
    ):
        raise ValueError("its output is not one grid of patches")
    if hasattr(model, "reroll"):  # Hiera, whose tokens are not in picture order
        return model.reroll(output, len(model.blocks) - 1)
    if output.ndim == 3:
        count = output.shape[1]
        return square_grid(output[:, getattr(model, "num_prefix_tokens", count - math.isqrt(count) ** 2) :])
    channels_last = (
        getattr(model, "output_fmt", "") == "NHWC" or output.shape[1] != model.num_features == output.shape[3]
    )
    return output if channels_last else output.permute(0, 2, 3, 1)
