"""What a transformers image processor does to pixels."""

from typing import Any

from PIL import Image
from torch import Tensor, nn

from .features import Normalize


class _ToBGR(nn.Module):
    def forward(self, pixels: Tensor) -> Tensor:
        return pixels.flip(1)


def measure_processor(processor: Any) -> tuple[nn.Module, int]:
    """Its pixel statistics and size, found by showing it plain colours. Their settings are not uniform."""
    cards = [Image.new("RGB", (64, 64), colour) for colour in ("black", "white", "red")]
    outputs = processor(images=cards, return_tensors="pt")["pixel_values"]
    size = outputs.shape[-1]
    black, white, red = outputs[:, :, size // 2, size // 2].double()
    std = 1 / (white - black)
    normalize = Normalize((-black * std).tolist(), std.tolist())
    return (nn.Sequential(_ToBGR(), normalize) if (red - black).abs().argmax() == 2 else normalize), size
