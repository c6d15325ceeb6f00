"""SeLaVi: an encoder for the picture, one for the sound, and pairs of heads."""

import re

import torch
from torch import Tensor, nn

from ._files import Stored
from ._imported import Imported, Source, count, renamed

_SOURCE = Source("SeLaVi", "facebookresearch/selavi", "CC BY-NC 4.0, non-commercial", "cc-by-nc-4.0")
_CLIPS = {"frames": 30, "fps": 30.0, "image_size": 112, "motion_only": False, "audio_seconds": 1.0}
_CLIPS |= {"sample_rate": 24_000, "mel_bands": 257}
_RAW_LOG_MELS = {"audio_mean": 0.0, "audio_std": 1.0}  # as its launch script trains
_MLP_LAYERS = {"block_forward.2.": "1.", "block_forward.4.": "2.", "block_forward.8.": "5."}


def selavi(stored: Stored) -> Imported:
    weights = renamed(stored.tensors, {r"(video|audio)_network\.base\.": r"\1."})
    mlp = any("block_forward" in name for name in stored.tensors)
    for name, x in stored.tensors.items():
        if head := re.match(r"mlp_([va])(\d*)\.(block_forward\.\d+\.)?(.*)", name):  # a lone head has no number
            layer = _MLP_LAYERS.get(head[3], head[3]) if head[3] else "0."
            weights[f"{'video' if head[1] == 'v' else 'audio'}_heads.{head[2] or 0}.{layer}{head[4]}"] = x
    last = weights.get(f"video_heads.0.{5 if mlp else 0}.weight")
    if last is None:
        raise stored.incomplete("it lacks the head mlp_v0")
    heads, deep = count(weights, r"\w+_heads\.(\d+)\."), stored.has("audio_network.base.layer1.1.")
    weights = stored.check(_expected(heads, len(last), mlp, deep), weights, "SeLaVi")

    model = {"video_model": "r2plus1d_18", "audio_model": "resnet18" if deep else "resnet9"}
    model |= {"head": "mlp" if mlp else "linear", "heads": heads, "clusters": len(last)}  # type: ignore[dict-item]
    settings = {**model, **_CLIPS, **_RAW_LOG_MELS}
    preprocessing = {**_CLIPS, "video_mean": 0.45, "video_std": 0.225, **_RAW_LOG_MELS}
    config = {"model": model, "preprocessing": preprocessing, "plainloop_settings": settings}
    what = f"R(2+1)D-18 and {model['audio_model']}, with {heads} heads of {len(last)} clusters"
    note = "It takes raw log-mels, as the original's launch script trains. The first head gives the labels."
    return Imported(_SOURCE, what, "av", settings, config, weights, note=note)


def _expected(heads: int, clusters: int, mlp: bool, deep: bool) -> dict[str, Tensor]:
    from torchvision.models.resnet import BasicBlock, ResNet
    from torchvision.models.video import r2plus1d_18

    def head() -> nn.Module:
        hidden = [nn.Identity(), nn.Linear(512, 512, bias=False), nn.BatchNorm1d(512), nn.Identity(), nn.Identity()]
        return nn.Sequential(*(hidden if mlp else []), nn.Linear(512, clusters))

    with torch.device("meta"):
        video, audio = r2plus1d_18(), ResNet(BasicBlock, [2 if deep else 1] * 4)
        video.fc, audio.fc, audio.conv1 = nn.Identity(), nn.Identity(), nn.Conv2d(1, 64, 7, bias=False)
        parts = {f"{name}_heads": nn.ModuleList(head() for _ in range(heads)) for name in ("video", "audio")}
    return nn.ModuleDict({"video": video, "audio": audio, **parts}).state_dict()
