"""--lora: low-rank updates of a frozen recogniser's linear layers (Hu et al., 2021), through peft."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._tensors import plain_name
from ..errors import UsageError

_HEADS = ("lm_head", "ctc_head")  # a CTC model's, which is small and may have new characters
_OUTPUTS = ("proj_out", "output_layer", "ctc_lo", *_HEADS)


def add_lora(model: nn.Module, rank: int) -> dict[str, Any]:
    """To every linear layer that is not frozen yet. Returns facts about the frozen weights, for `Run.expect`."""
    try:
        from peft import LoraConfig, inject_adapter_in_model
    except ImportError:
        raise UsageError("--lora needs peft. Run: pip install -r requirements-lora.txt") from None

    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    targets = [name for name, layer in layers.items() if layer.weight.requires_grad and not name.endswith(_OUTPUTS)]
    if not targets:
        raise UsageError("--freeze leaves no linear layer for --lora. Freeze less.")
    spells = not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    heads = [p for name, p in model.named_parameters() if spells and name.startswith(_HEADS) and p.requires_grad]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets), model)
    for parameter in heads:
        parameter.requires_grad_(True)
    frozen = [p.detach().flatten()[:: p.numel() // 64 + 1] for p in model.parameters() if not p.requires_grad]
    return {"weights": hashlib.sha256(torch.cat(frozen).numpy().tobytes()).hexdigest()[:16]}


def save_only_trained(model: nn.Module) -> None:
    """Leave the frozen weights out of its state. Call it after `accelerator.prepare`, which needs all of them."""
    frozen = {name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}

    def leave_out(_module: nn.Module, state: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
        for name in frozen:
            state.pop(prefix + name, None)

    def excuse(_module: nn.Module, keys: Any) -> None:
        keys.missing_keys[:] = [name for name in keys.missing_keys if name not in frozen]

    model.register_state_dict_post_hook(leave_out)
    model.register_load_state_dict_post_hook(excuse)


@torch.no_grad()
def merged(model: nn.Module, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All weights under their first names, with the updates added in. `model` must have the `trained` ones."""
    every = {plain_name(name): p.detach().cpu() for name, p in model.named_parameters(remove_duplicate=False)}
    every |= trained
    for name, layer in model.named_modules():
        if hasattr(layer, "get_delta_weight"):
            key = plain_name(f"{name}.base_layer.weight")
            every[key] = every[key] + layer.get_delta_weight("default").cpu()
    return {name.replace(".base_layer.", "."): x for name, x in every.items() if ".lora_" not in name}
