"""Pretrained models as encoders: of a clip's frames, of its sound, or of its spectrogram as a picture."""

import shutil
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._hub import explained, is_model_folder, model_config, model_folder
from ...errors import UsageError
from ...run.parameters import freeze_unreached
from ...vision.teachers import load_teacher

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
        return Speech(model_folder(cfg.audio_model), cfg.sample_rate, cfg.audio_seconds)
    return SpectrogramPicture(cfg.audio_model, cfg.image_size)


def describe(name: str, folder: Path) -> None:
    """Copy what it takes to build the model again."""
    from huggingface_hub import try_to_load_from_cache

    if not is_model_folder(name) and "/" not in name:  # timm knows it by that name
        return
    folder.mkdir(parents=True, exist_ok=True)
    for file in _FILES:
        path = Path(model_folder(name), file) if is_model_folder(name) else try_to_load_from_cache(name, file)
        if isinstance(path, str | Path) and Path(path).is_file():
            shutil.copyfile(path, folder / file)
