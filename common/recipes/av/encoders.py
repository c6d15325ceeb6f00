"""Stock encoders for the picture and the sound, small ones for a CPU, and pretrained ones. `cfg` is the script's."""

import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...data.batches import Batch
from ...logs import say
from ._pretrained import DESCRIPTION, Frames, Speech, describe, sound_encoder
from .mel import hide, log_mel

_OWN = {"video_model": ("r2plus1d_18", "small"), "audio_model": ("resnet9", "resnet18", "small")}


def settle_names(cfg: Any) -> None:
    """The script's own encoders may be named in any letter case, and with or without hyphens."""
    for setting, names in _OWN.items():
        plain = {name.replace("_", ""): name for name in names}
        setattr(cfg, setting, plain.get(re.sub("[-_]", "", getattr(cfg, setting).lower()), getattr(cfg, setting)))


def pretrained_names(cfg: Any) -> dict[str, str]:
    """By setting."""
    chosen = {setting: getattr(cfg, setting, "small") for setting in _OWN}
    return {setting: name for setting, name in chosen.items() if name not in _OWN[setting]}


def are_fixed(model: Any) -> bool:
    """Whether both encoders of the script's model are pretrained and frozen, so that their features never change."""
    trained = any(p.requires_grad for encoder in (model.video, model.audio) for p in encoder.parameters())
    return len(model.pretrained) == 2 and not trained


def note_idle_settings(model: Any) -> None:
    """Name the settings that were changed, and that the pretrained encoders of the script's model pass over."""
    idle = set()
    if "video_model" in model.pretrained:
        idle |= {"motion_only"}
    if "audio_model" in model.pretrained:
        idle |= {"audio_mean", "audio_std"}
    if isinstance(model.audio, Speech):
        idle |= {"mel_bands", "audio_mask"}
    if are_fixed(model):
        idle |= {"min_zoom", "max_zoom", "colour_jitter", "grey", "volume_jitter", "audio_shift", "audio_mask"}
    given, defaults = vars(model.cfg), vars(type(model.cfg)())
    if flags := [f"--{name}" for name in defaults if name in idle and given[name] != defaults[name]]:
        say(f"note: these pretrained encoders ignore {', '.join(flags)}")


def export_descriptions(cfg: Any, folder: Path) -> None:
    """So that the export opens without the models that it began with."""
    for setting, name in pretrained_names(cfg).items():
        describe(name, folder / f"{setting}{DESCRIPTION}")


def with_descriptions(cfg: Any, folder: Path) -> Any:
    found = {setting: folder.absolute() / f"{setting}{DESCRIPTION}" for setting in pretrained_names(cfg)}
    return replace(cfg, **{setting: str(path) for setting, path in found.items() if path.is_dir()})


def pretrained_sound(cfg: Any, encoder: nn.Module, batch: Batch) -> Tensor:
    """A speech model hears the wave, and an image model sees its spectrogram."""
    if isinstance(encoder, Speech):
        return encoder(batch["wave"])
    with torch.autocast(batch["wave"].device.type, enabled=False):
        x = log_mel(batch["wave"], cfg.sample_rate, cfg.mel_bands)
    return encoder((hide(x, batch["hidden"]) if cfg.audio_mask else x)[:, None])


def video_encoder(cfg: Any) -> nn.Module:
    """From [clips, 3, frames, height, width] to the last convolutional map."""
    if "video_model" in pretrained_names(cfg):
        return Frames(cfg.video_model, cfg.image_size)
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
    if "audio_model" in pretrained_names(cfg):
        return sound_encoder(cfg)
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
