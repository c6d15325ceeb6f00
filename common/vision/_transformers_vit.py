"""A ViT saved by transformers, such as google/vit-base-patch16-224, as the same network in timm."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..errors import UsageError

ARCHITECTURE = "vit_base_patch16_224"  # any plain ViT would do: the arguments set every size
_LAYERS = {"patch_embed.proj": "embeddings.patch_embeddings.projection", "norm": "layernorm", "head": "classifier"}
_BLOCK = {
    "norm1": "layernorm_before",
    "attn.proj": "attention.output.dense",
    "norm2": "layernorm_after",
    "mlp.fc1": "intermediate.dense",
    "mlp.fc2": "output.dense",
}


def timm_arguments(name: str, config: Mapping[str, Any]) -> dict[str, Any]:
    if config.get("model_type") != "vit" or config.get("hidden_act", "gelu") != "gelu":
        raise UsageError(f"{name} is a transformers model other than a plain ViT. Use its timm twin.")
    return {
        "patch_size": config["patch_size"],
        "embed_dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratio": config["intermediate_size"] / config["hidden_size"],
        "qkv_bias": config.get("qkv_bias", True),
    }


def load_into(model: Any, name: str) -> None:
    """Positions are resampled to the model's size. The head is taken if it has as many classes."""
    from huggingface_hub import hf_hub_download
    from timm.layers import resample_abs_pos_embed

    file = "model.safetensors"
    path = os.path.join(name, file) if os.path.isdir(name) else hf_hub_download(name, file)
    stored = {key.removeprefix("vit."): x for key, x in load_file(path).items()}
    weights: dict[str, Tensor] = {
        "cls_token": stored["embeddings.cls_token"],
        "pos_embed": resample_abs_pos_embed(stored["embeddings.position_embeddings"], model.patch_embed.grid_size),
    }
    for key, fresh in model.state_dict().items():
        layer, _, kind = key.rpartition(".")
        if layer in _LAYERS:
            theirs = stored.get(f"{_LAYERS[layer]}.{kind}")
            new_head = layer == "head" and (theirs is None or theirs.shape != fresh.shape)
            weights[key] = fresh if new_head else stored[f"{_LAYERS[layer]}.{kind}"]
        elif layer:
            _, number, part = layer.split(".", 2)
            qkv = [f"attention.attention.{role}" for role in ("query", "key", "value")]
            sources = qkv if part == "attn.qkv" else [_BLOCK[part]]
            weights[key] = torch.cat([stored[f"encoder.layer.{number}.{source}.{kind}"] for source in sources])
    model.load_state_dict(weights)
