"""What a published model expects to have been done to its pictures."""

from typing import Any, NamedTuple

from PIL import Image
from torch import Tensor, nn

from .._hub import explained, is_timm, model_config
from .features import Normalize


class Crop(NamedTuple):
    """In timm's terms."""

    crop_pct: float
    crop_mode: str
    interpolation: str


def source_crop(name: str) -> tuple[int, Crop]:
    """The picture size of a timm model or a transformers ViT, and how pictures are brought to that."""
    import timm

    config = model_config(name)
    with explained(f"cannot tell how {name} prepares its pictures", "Choose another model."):
        if not is_timm(config):
            return _processor_crop(name)
        if config.keys() == {"architecture"} and timm.is_model(name):
            stated = vars(timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg())
        else:
            stated = config.get("pretrained_cfg", config)
        pixels = timm.data.resolve_data_config(pretrained_cfg={"input_size": (3, 224, 224)} | stated)
        return pixels["input_size"][-1], Crop(*(pixels[field] for field in Crop._fields))


def _processor_crop(name: str) -> tuple[int, Crop]:
    from transformers import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(name)
    size, short_side = measure_processor(processor)[1], processor.size.get("shortest_edge")
    resized = short_side or processor.size["height"]
    interpolation = Image.Resampling(processor.resample).name.lower()
    return size, Crop(size / resized, "center" if short_side else "squash", interpolation)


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
