"""A Wav2Vec2 whose lower layers are frozen: computing those once, and giving them a head for another language."""

import copy
import hashlib
import math
import time
from collections.abc import Iterable, Mapping
from types import MethodType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from common.errors import UsageError
from common.run import speed
from recipes.asr.family import Items

_KINDS = ("wav2vec2", "hubert", "data2vec-audio")  # whose layers take nothing but their input and a mask
CACHE_BYTES = 2 << 30  # in each process: seven hours of speech at wav2vec2-base's width


def frozen_depth(network: Any) -> int:
    """How many of its first transformer layers are frozen, if all below them is too."""
    if network.config.model_type not in _KINDS:
        return 0
    base = network.base_model
    below = [base.feature_extractor, base.feature_projection, base.encoder.pos_conv_embed]
    below += [] if _norms_last(base) else [base.encoder.layer_norm]
    trained = [any(p.requires_grad for p in part.parameters()) for part in [*below, *base.encoder.layers]]
    return max(0, [*trained, True].index(True) - len(below))


def _norms_last(base: Any) -> bool:
    return getattr(base.config, "do_stable_layer_norm", False)


def accept_features(network: Any, depth: int) -> None:
    """From now on it also takes what its first `depth` layers give, [utterances, frames, channels], as its input."""
    base = network.base_model
    base.frozen_depth, base.forward = depth, MethodType(_forward, base)


def _forward(base: Any, x: Tensor, attention_mask: Tensor | None = None, **options: Any) -> Any:
    from transformers.masking_utils import create_bidirectional_mask
    from transformers.modeling_outputs import BaseModelOutput

    if x.ndim == 2:  # a waveform
        return type(base).forward(base, x, attention_mask=attention_mask, **options)
    for layer in base.encoder.layers[base.frozen_depth :]:
        x = layer(x, attention_mask=create_bidirectional_mask(base.config, x, attention_mask))
    if _norms_last(base):
        x = base.encoder.layer_norm(x)
    adapter = getattr(base, "adapter", None)
    return BaseModelOutput(last_hidden_state=x if adapter is None else adapter(x))


class Trunk:
    """The frozen layers, with a cache of what they gave. An utterance passes them alone and without dropout.

    So its features depend on nothing else, and a run is the same whether they are kept, or computed again.
    """

    def __init__(self) -> None:
        self._kept: dict[str | bytes, dict[str, Any]] = {}
        self._bytes = 0
        self._spent = 0.0  # seconds on training features, since `saving` was last called

    def __reduce__(self) -> tuple[Any, ...]:
        return Trunk, ()  # a loader worker gets an empty one, and so decodes everything

    def open(self, network: Any, accelerator: Accelerator) -> None:
        """Once the weights are loaded. `autocast` is bf16 on a CPU that has it, and suits the layers above too."""
        base = network.base_model
        left_out = [*base.encoder.layers[base.frozen_depth :], getattr(base, "adapter", None)]
        left_out += [base.encoder.layer_norm] if _norms_last(base) else []
        self._layers = copy.deepcopy(base, {id(part): nn.Identity() for part in left_out if part is not None})
        self._layers.encoder.layers = self._layers.encoder.layers[: base.frozen_depth]
        self._layers.eval().to(accelerator.device)
        self._device, self.autocast = accelerator.device, speed.use_low_precision(self._layers, accelerator)

    def kept(self, key: str) -> dict[str, Any] | None:
        """The item that had this `key`, whose sound need not be decoded again."""
        return {name: x for name, x in self._kept[key].items() if name != "features"} if key in self._kept else None

    def padded(self, items: Items) -> tuple[Tensor, Tensor]:
        """Their features on the device, and their frames on the CPU."""
        began = time.monotonic()
        features = list(map(self._features, items))
        if torch.is_grad_enabled():  # not in an evaluation
            self._spent += time.monotonic() - began
        x = pad_sequence(features, batch_first=True)
        return speed.send(x, self._device).float(), torch.tensor(list(map(len, features)))

    def saving(self, audio_seconds: float) -> float:
        """The seconds of the latest update that the cache will save, once it holds what it can of so much speech."""
        needed = 2 * self._layers.config.hidden_size * 50 * audio_seconds  # bf16, at 50 frames a second
        spent, self._spent = self._spent, 0.0
        return spent * min(1, CACHE_BYTES / needed)

    @torch.no_grad()
    def _features(self, item: Mapping[str, Any]) -> Tensor:
        """[frames, channels]. An item without a `key` is known by its sound."""
        key = item.get("key") or hashlib.sha256(item["input"].contiguous().numpy().data).digest()
        if key in self._kept:
            return self._kept[key]["features"]
        with self.autocast(), torch.random.fork_rng(devices=[]):  # so that a step draws alike, whatever is kept
            features = self._layers(speed.send(item["input"][None], self._device)).last_hidden_state[0]
        features = features.to("cpu", torch.bfloat16)
        if self._bytes + features.nbytes <= CACHE_BYTES:
            self._bytes += features.nbytes
            self._kept[key] = {name: x for name, x in item.items() if name != "input"} | {"features": features}
        return features


# --new_head. transformers calls these convolutions an adapter, so the export is an ordinary Wav2Vec2.

_HEAD = {"add_adapter": True, "adapter_stride": 1, "adapter_kernel_size": 3, "num_adapter_layers": 6}
_WIDTH, _INPUT_DROPOUT, _DROPOUT = 192, 0.3, 0.1


def add_head(model: Any, layers: int) -> None:
    """Cut it after so many `layers`, and put gated convolutions on top. It then lacks a vocabulary."""
    from transformers.models.wav2vec2.modeling_wav2vec2 import Wav2Vec2Adapter

    config = model.config
    if config.model_type != "wav2vec2" or config.add_adapter or layers > config.num_hidden_layers:
        raise UsageError(f"--new_head {layers} needs a Wav2Vec2 that has so many layers, and no adapter. Drop it.")
    base = model.base_model
    base.encoder.layers = base.encoder.layers[:layers]
    config.update(_HEAD | {"num_hidden_layers": layers, "output_hidden_size": _WIDTH})
    base.adapter = Wav2Vec2Adapter(config)
    for layer in base.adapter.layers:  # so that the signal keeps its size through the gates
        nn.init.normal_(layer.conv.weight, std=1.6 / math.sqrt(3 * _WIDTH))
        nn.init.zeros_(layer.conv.bias)
    model.lm_head = nn.Linear(_WIDTH, 1)


def has_head(model: Any) -> bool:
    return getattr(model.config, "add_adapter", False) and model.config.adapter_stride == 1


def train_only_the_head(model: Any) -> None:
    """With dropout, since it would learn half an hour of speech by heart."""
    base = model.base_model
    for part in (base.feature_extractor, base.feature_projection, base.encoder):
        part.requires_grad_(False)
    for layer, rate in [(base.adapter, _INPUT_DROPOUT), *((layer, _DROPOUT) for layer in base.adapter.layers)]:
        layer.register_forward_pre_hook(lambda layer, inputs, rate=rate: F.dropout(inputs[0], rate, layer.training))


@torch.no_grad()
def standardise(model: Any, extractor: Any, waves: Iterable[np.ndarray]) -> None:
    """Let the last norm give each channel mean 0 and deviation 1 on `waves`. A few would otherwise drown the rest."""
    base = model.base_model
    norm = base.encoder.layer_norm if _norms_last(base) else base.encoder.layers[-1].final_layer_norm
    seen: list[Tensor] = []
    with norm.register_forward_hook(lambda _layer, _inputs, output: seen.append(output[0])):
        for wave in waves:
            base.eval()(extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_values)
    if seen:
        std, mean = torch.std_mean(torch.cat(seen), dim=0)
        norm.weight.div_(std + 1e-5)
        norm.bias.sub_(mean).div_(std + 1e-5)
