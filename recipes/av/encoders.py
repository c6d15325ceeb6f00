"""The log-mel statistics that a model was trained with, which have to stay with its weights."""

import re
import shutil
from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.config import RunConfig, read_settings
from common.errors import UsageError, explained
from common.exports import export_folder, is_model_folder, read_config
from common.logs import say
from common.orders import Batch
from common.run.parameters import freeze_unreached
from recipes.hub import model_config
from recipes.vision.teachers import load_teacher

# Log-mel features as SeLaVi computes them.


_FFT = 1024
MAX_RATE = 48_000  # 20 ms must fit into the transform


def log_mel(wave: Tensor, rate: int, bands: int) -> Tensor:
    """[..., samples] at int16 scale to [..., bands, frames]: rectangular 20 ms frames every 10 ms."""
    x = wave.float()
    x = x - 0.97 * F.pad(x[..., :-1], [1, 0])
    length, hop = round(0.02 * rate), round(0.01 * rate)
    frames = F.pad(x, [0, max(length - x.shape[-1], -(x.shape[-1] - length) % hop)]).unfold(-1, length, hop)
    spectrum = torch.fft.rfft(frames, _FFT)
    energy = (spectrum.real.square() + spectrum.imag.square()) @ _filters(rate, bands, x.device)
    return energy.masked_fill_(energy == 0, 2.220446e-16).log_().mT


def hide(x: Tensor, spans: Tensor) -> Tensor:
    """Replace some bands and some frames by the mean. `spans` is [clips, bands or frames, from or to], in shares."""
    places = [(torch.arange(length, device=x.device) + 0.5) / length for length in x.shape[1:]]
    bands, frames = ((spans[:, i, :1] <= place) & (place < spans[:, i, 1:]) for i, place in enumerate(places))
    return torch.where(bands[:, :, None] | frames[:, None], x.mean(dim=(1, 2), keepdim=True), x)


@cache
def _filters(rate: int, bands: int, device: torch.device) -> Tensor:
    """[bins, bands]: triangles between whole bins, so the narrowest are empty. They include the power's scale."""
    mels = np.linspace(0, 2595 * np.log10(1 + rate / 2 / 700), bands + 2)
    edges = np.floor((_FFT + 1) * 700 * (10 ** (mels / 2595) - 1) / rate)
    low, middle, high, bins = edges[:-2], edges[1:-1], edges[2:], np.arange(_FFT // 2 + 1)[:, None]
    rising = (bins - low) / np.maximum(middle - low, 1) * ((low <= bins) & (bins < middle))
    falling = (high - bins) / np.maximum(high - middle, 1) * ((middle <= bins) & (bins < high))
    return torch.from_numpy((rising + falling) / _FFT).float().to(device)


# Pretrained models as encoders: of a clip's frames, of its sound, or of its spectrogram as a picture.


DESCRIPTION = ".architecture"  # ends the name of a folder with a model's settings and no weights
_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")
_RANGE = 18.4  # of a spectrogram's natural logarithm that its picture shows: 80 dB


class Pretrained(nn.Module):
    """Its map is [clips, `width`, ...]. It never drops anything out, and keeps its batch-norm statistics."""

    width: int

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def _finish(self, example: Tensor) -> None:
        output = self.eval()(example)
        freeze_unreached(self, output.square().sum())
        self.width = output.shape[1]


class Frames(Pretrained):
    """From uint8 [clips, 3, frames, side, side]."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        self.net = load_teacher(name, size, pretrained=not name.endswith(DESCRIPTION)).requires_grad_(True)
        self._finish(self._example(size))

    def _example(self, size: int) -> Tensor:
        return torch.zeros(1, 3, 1, size, size, dtype=torch.uint8)

    def _embed(self, pictures: Tensor) -> Tensor:
        if pictures.shape[2:] != (self.net.size, self.net.size):  # a whole number of patches
            pictures = F.interpolate(pictures.float(), [self.net.size] * 2, mode="bilinear", antialias=True)
        x = self.net.with_gradient(pictures).cls
        return F.layer_norm(x, x.shape[1:])

    def forward(self, video: Tensor) -> Tensor:
        frames = self._embed(video.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(video), -1))
        return frames.mT[..., None, None]


class SpectrogramPicture(Frames):
    """From log-mels, [clips, 1, bands, time]."""

    def _example(self, size: int) -> Tensor:
        return torch.zeros(1, 1, size, size)

    def forward(self, log_mels: Tensor) -> Tensor:
        grey = 255 * (1 + (log_mels - log_mels.amax(dim=(2, 3), keepdim=True)) / _RANGE).clamp(min=0)
        return self._embed(grey.flip(2).expand(-1, 3, -1, -1))[..., None]


class Speech(Pretrained):
    """From [clips, samples] at int16 scale."""

    def __init__(self, name: str, rate: int, seconds: float) -> None:
        import transformers

        super().__init__()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with explained(f"cannot load {name}", "It must be a transformers model of sound, or an image model."):
            self.extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
            if name.endswith(DESCRIPTION):
                model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(name)).float()
            else:
                model, report = transformers.AutoModel.from_pretrained(
                    name, dtype=torch.float32, output_loading_info=True
                )
                if missing := [key for key in report["missing_keys"] if "masked_spec" not in key]:
                    raise ValueError(f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}")
            self.whisper = model.config.model_type == "whisper"
            self.net = model.get_encoder() if getattr(model.config, "is_encoder_decoder", False) else model
            if self.extractor.sampling_rate != rate:
                raise UsageError(f"{name} hears another rate. Add --sample_rate {self.extractor.sampling_rate}.")
            if self.whisper and seconds > 30:
                raise UsageError(f"{name} hears at most 30 s. Lower --audio_seconds.")
            self._finish(1000 * torch.arange(round(rate * seconds)).sin()[None])

    def forward(self, wave: Tensor) -> Tensor:
        x = self._features(wave)
        x = self._unpadded_whisper(x) if self.whisper else self.net(x).last_hidden_state
        return F.layer_norm(x.mean(dim=1), x.shape[2:])[..., None]

    @torch.compiler.disable
    def _features(self, wave: Tensor) -> Tensor:
        options: dict[str, Any] = {"sampling_rate": self.extractor.sampling_rate, "return_tensors": "pt"}
        with torch.autocast("cpu", enabled=False):
            waves = list(wave.float().cpu().numpy() / 32768)
            features = self.extractor(waves, **options, **({"padding": "longest"} if self.whisper else {}))
        return features[self.extractor.model_input_names[0]].to(wave.device)

    def _unpadded_whisper(self, x: Tensor) -> Tensor:
        """Its own forward pass insists on 30 s, nearly all of which would be silence."""
        x = F.gelu(self.net.conv2(F.gelu(self.net.conv1(x)))).mT
        x = x + self.net.embed_positions(torch.arange(x.shape[1], device=x.device))
        for layer in self.net.layers:
            x = layer(x, None)
            x = x[0] if isinstance(x, tuple) else x
        return self.net.layer_norm(x)


def sound_encoder(cfg: Any) -> Pretrained:
    from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES

    if model_config(cfg.audio_model).get("model_type") in FEATURE_EXTRACTOR_MAPPING_NAMES:
        return Speech(str(export_folder(cfg.audio_model)), cfg.sample_rate, cfg.audio_seconds)
    return SpectrogramPicture(cfg.audio_model, cfg.image_size)


def describe(name: str, folder: Path) -> None:
    """Copy what it takes to build the model again."""
    from huggingface_hub import try_to_load_from_cache

    if not is_model_folder(name) and "/" not in name:  # timm knows it by that name
        return
    folder.mkdir(parents=True, exist_ok=True)
    for file in _FILES:
        path = export_folder(name) / file if is_model_folder(name) else try_to_load_from_cache(name, file)
        if isinstance(path, str | Path) and Path(path).is_file():
            shutil.copyfile(path, folder / file)


# Stock encoders for the picture and the sound, small ones for a CPU, and pretrained ones. `cfg` is the script's.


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


_Config = TypeVar("_Config", bound=RunConfig)
_NAMES = ("audio_mean", "audio_std")


def with_stored_statistics(cfg: _Config) -> _Config:
    """Unless flags give others: those that the run began with or, for a new one, those of --init_from."""
    if any(getattr(cfg, name) != getattr(type(cfg)(), name) for name in _NAMES):
        return cfg
    begun = any(Path(cfg.output_dir).glob("checkpoints/step-*"))
    source = cfg.output_dir if begun else cfg.init_from
    stored = _stored(Path(source), type(cfg)) if source else {}
    for name in stored.keys() & set(_NAMES):
        setattr(cfg, name, float(stored[name]))
    return cfg


def _stored(path: Path, settings: type[RunConfig]) -> dict[str, Any]:
    """From a run, one of its checkpoints, or an export."""
    run = path.parent.parent if path.parent.name == "checkpoints" else path
    if (run / "config.yaml").is_file():
        return read_settings(settings, run / "config.yaml")
    folder = export_folder(path)
    return read_config(folder).get("preprocessing", {}) if (folder / "config.json").is_file() else {}
