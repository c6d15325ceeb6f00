"""Stock encoders for the picture and the sound, and small ones for a CPU. `cfg` is the script's."""

from itertools import pairwise
from typing import Any

from torch import nn


def video_encoder(cfg: Any) -> nn.Module:
    """From [clips, 3, frames, height, width] to the last convolutional map."""
    if cfg.video_model == "r2plus1d_18":
        from torchvision.models.video import r2plus1d_18

        return trunk(r2plus1d_18())
    layers, widths = nn.Sequential(), [3, cfg.width // 4, cfg.width // 2, cfg.width]
    shapes: Any = [((3, 4, 4), (2, 4, 4), (1, 0, 0)), (3, (1, 2, 2), 1), (3, 2, 1)]
    for (before, after), (kernel, stride, padding) in zip(pairwise(widths), shapes, strict=True):
        layers.extend([nn.Conv3d(before, after, kernel, stride, padding, bias=False), nn.BatchNorm3d(after), nn.ReLU()])
    return layers


def audio_encoder(cfg: Any) -> nn.Module:
    """From [clips, 1, bands, time] to the last convolutional map."""
    if cfg.audio_model != "small":
        from torchvision.models.resnet import BasicBlock, ResNet

        net = ResNet(BasicBlock, [1 if cfg.audio_model == "resnet9" else 2] * 4)
        net.conv1 = nn.Conv2d(1, 64, 7, stride=2, padding=3, bias=False)
        return trunk(net)
    # The bands are the channels: unlike a place in a picture, a frequency means something by itself.
    layers, before = nn.Sequential(nn.Flatten(1, 2), nn.BatchNorm1d(cfg.mel_bands)), cfg.mel_bands
    for stride in (1, 2, 2):
        layers.extend([nn.Conv1d(before, cfg.width, 5, stride, 2, bias=False), nn.BatchNorm1d(cfg.width), nn.ReLU()])
        before = cfg.width
    return layers


def trunk(net: nn.Module) -> nn.Module:
    """A torchvision ResNet without its pooling and classifier, under the same names."""
    layers = nn.Sequential()
    for name, layer in list(net.named_children())[:-2]:
        layers.add_module(name, layer)
    return layers
