"""The encoders of a clip's picture and sound: the paper's, small ones for a CPU, and pretrained ones.

Each gives its last map, [clips, features, ...]. The sound reaches most of them as the log-mels at the end of this file.
"""

import re
from collections import OrderedDict
from functools import cache
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.config import RunConfig
from common.errors import UsageError, explained
from common.exports import export_folder, is_model_folder
from common.logs import say
from common.run import parameters
from readers.clips import ClipFormat
from recipes.hub import model_config
from recipes.vision.teachers import load_teacher

# Any other name is that of a pretrained model.
OWN_VIDEO = ("r2plus1d_18", "small")
OWN_AUDIO = ("resnet9", "resnet18", "small")


def own_spelling(name: str, own: tuple[str, ...]) -> str:
    """Our own encoders may be named in any letter case, and with or without hyphens."""
    spellings = {each.replace("_", ""): each for each in own}
    return spellings.get(re.sub("[-_]", "", name.lower()), name)


def pretrained_names(video_model: str, audio_model: str) -> dict[str, str]:
    """Those of the two that are pretrained models, by their setting."""
    chosen = [("video_model", video_model, OWN_VIDEO), ("audio_model", audio_model, OWN_AUDIO)]
    return {setting: name for setting, name, own in chosen if name not in own}


def video_encoder(name: str, clip: ClipFormat, width: int) -> nn.Module:
    """From [clips, 3, frames, side, side]. `width` is for the small one."""
    if name not in OWN_VIDEO:
        return Frames(name, clip.size)
    if name == "r2plus1d_18":
        from torchvision.models.video import r2plus1d_18

        return _trunk(r2plus1d_18())
    layers = nn.Sequential()
    widths = [3, width // 4, width // 2, width]
    shapes: Any = [((3, 4, 4), (2, 4, 4), (1, 0, 0)), (3, (1, 2, 2), 1), (3, 2, 1)]
    for (before, after), (kernel, stride, padding) in zip(pairwise(widths), shapes, strict=True):
        layers.extend([nn.Conv3d(before, after, kernel, stride, padding, bias=False), nn.BatchNorm3d(after), nn.ReLU()])
    return layers


def audio_encoder(name: str, clip: ClipFormat, width: int, bands: int) -> nn.Module:
    """From log-mels, [clips, 1, bands, time], unless it is a `Speech`. `width` is for the small one."""
    if name not in OWN_AUDIO:
        from transformers.models.auto.feature_extraction_auto import FEATURE_EXTRACTOR_MAPPING_NAMES

        if model_config(name).get("model_type") in FEATURE_EXTRACTOR_MAPPING_NAMES:
            source = str(export_folder(name)) if is_model_folder(name) else name
            return Speech(source, clip.sample_rate, clip.audio_seconds)
        return SpectrogramPicture(name, clip.size)
    if name != "small":
        from torchvision.models.resnet import BasicBlock, ResNet

        net = ResNet(BasicBlock, [1 if name == "resnet9" else 2] * 4)
        net.conv1 = nn.Conv2d(1, 64, 7, stride=2, padding=3, bias=False)
        return _trunk(net)
    # The bands are the channels: unlike a place in a picture, a frequency means something by itself.
    layers = nn.Sequential(nn.Flatten(1, 2), nn.BatchNorm1d(bands))
    for before, stride in [(bands, 1), (width, 2), (width, 2)]:
        layers.extend([nn.Conv1d(before, width, 5, stride, 2, bias=False), nn.BatchNorm1d(width), nn.ReLU()])
    return layers


def _trunk(net: nn.Module) -> nn.Module:
    """A torchvision ResNet without its pooling and classifier, under the same names."""
    return nn.Sequential(OrderedDict(list(net.named_children())[:-2]))


def width_of(encoder: nn.Module) -> int:
    """How many features it gives."""
    if isinstance(encoder, Pretrained):
        return encoder.width
    return [layer.num_features for layer in encoder.modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)][-1]


# Pretrained models as encoders: of a clip's frames, of its sound, or of its spectrogram as a picture

DESCRIPTION = ".architecture"  # ends the name of a folder with a model's settings and no weights
_RANGE = 18.4  # of a spectrogram's natural logarithm that its picture shows: 80 dB


class Pretrained(nn.Module):
    """Its map is [clips, `width`, ...]. It never drops anything out, and keeps its batch-norm statistics."""

    width: int

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def _finish(self, example: Tensor) -> None:
        output = self.eval()(example)
        parameters.freeze_unreached(self, output.square().sum())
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


def are_fixed(*encoders: nn.Module) -> bool:
    """Whether they are all pretrained and frozen, so that their features never change."""
    trained = any(p.requires_grad for encoder in encoders for p in encoder.parameters())
    return all(isinstance(encoder, Pretrained) for encoder in encoders) and not trained


def note_ignored_flags(cfg: RunConfig, video: nn.Module, audio: nn.Module) -> None:
    """Name the settings that were changed, and that these encoders pass over because they are pretrained."""
    ignored = set()
    if isinstance(video, Pretrained):
        ignored |= {"motion_only"}
    if isinstance(audio, Pretrained):
        ignored |= {"audio_mean", "audio_std"}
    if isinstance(audio, Speech):
        ignored |= {"mel_bands", "audio_mask"}
    if are_fixed(video, audio):
        ignored |= {"min_zoom", "max_zoom", "colour_jitter", "grey", "volume_jitter", "audio_shift", "audio_mask"}
    given, defaults = vars(cfg), vars(type(cfg)())
    if flags := [f"--{name}" for name in defaults if name in ignored and given[name] != defaults[name]]:
        say(f"note: these pretrained encoders ignore {', '.join(flags)}")


# Log-mel features as SeLaVi computes them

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
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(_FFT // 2 + 1)[:, None]
    rising = (bins - low) / np.maximum(middle - low, 1) * ((low <= bins) & (bins < middle))
    falling = (high - bins) / np.maximum(high - middle, 1) * ((middle <= bins) & (bins < high))
    return torch.from_numpy((rising + falling) / _FFT).float().to(device)
