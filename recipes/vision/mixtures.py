"""The layers that a mixture of experts adds to a timm model, for every script that opens one.

A mixture's export can be a teacher, or the start of fine-tuning. Then all its experts are at hand, and no token is
dropped. train_moe.py has the layer that learns to route, with its noise, capacity and balance.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import UsageError
from common.exports import WEIGHTS, export_folder, is_model_folder, read_part
from common.state import load_weights
from recipes import hub

# Layers


class CosineRouter(nn.Module):
    """A token's logit for an expert is the cosine between their embeddings, times a learned scale of at most 100."""

    def __init__(self, width: int, experts: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 256)
        self.embeddings = nn.Parameter(0.01 * torch.randn(experts, 256))
        self.log_scale = nn.Parameter(torch.tensor([math.log(1 / 0.5)]))

    def forward(self, x: Tensor) -> Tensor:
        cosines = F.normalize(self.project(x), dim=1) @ F.normalize(self.embeddings, dim=1).T
        return cosines * self.log_scale.clamp(max=math.log(100)).exp()


def create_router(kind: str, mlp: nn.Module, experts: int) -> nn.Module:
    """A "linear" or a "cosine" one, from the tokens that `mlp` takes to a logit for each expert."""
    width = next(layer.in_features for layer in mlp.children() if isinstance(layer, nn.Linear))
    return CosineRouter(width, experts) if kind == "cosine" else nn.Linear(width, experts, bias=False)


class Mixture(nn.Module):
    """Computes what train_moe.py's `MoE` does in evaluation, from weights of the same names."""

    bias: Tensor
    upcycled: Tensor

    def __init__(self, mlp: nn.Module, changes: Mapping[str, Any]) -> None:
        super().__init__()
        experts = changes["experts"]
        self.k = min(changes["top_k"], experts)
        self.normalize_gates = changes["normalize_gates"] and self.k > 1
        self.router = create_router(changes["router"], mlp, experts)
        self.experts = nn.ModuleList(copy.deepcopy(mlp) for _ in range(experts))
        self.shared = mlp if changes.get("shared_expert") else None
        self.register_buffer("bias", torch.zeros(experts))
        self.register_buffer("upcycled", torch.tensor(False))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        with torch.autocast(x.device.type, enabled=False):
            probabilities = self.router(tokens.to(next(self.router.parameters()).dtype)).float().softmax(dim=1)
        chosen = (probabilities + self.bias).topk(self.k, dim=1).indices
        gates = probabilities.gather(1, chosen)
        total = gates.sum(dim=1, keepdim=True).clamp_min(torch.finfo(torch.float32).eps)
        gates = torch.where(self.upcycled | self.normalize_gates, gates / total, gates)
        y = dispatch_in_graph(list(self.experts), tokens, chosen, gates).view(x.shape)
        return y if self.shared is None else (y + self.shared(x)) * torch.where(self.upcycled, 0.5, 1.0)


def dispatch_in_graph(experts: Sequence[nn.Module], tokens: Tensor, chosen: Tensor, gates: Tensor) -> Tensor:
    """Each token through its experts only, in operations that `torch.export` and ONNX can hold.

    `chosen` and `gates` are [tokens, k].
    """
    output = torch.zeros_like(tokens, dtype=gates.dtype)
    for number, expert in enumerate(experts):
        picked = chosen == number
        rows = picked.any(dim=1).nonzero()[:, 0]
        gate = (gates * picked).sum(dim=1, keepdim=True).index_select(0, rows)
        output = output.index_add(0, rows, gate * expert(tokens.index_select(0, rows)))
    return output


def use_mlp_position_bias(model: nn.Module) -> None:
    """Swin-MoE's attention: Swin v1's, with the bias table computed by a small MLP as in Swin v2.

    The weights then suit any window size.
    """
    from timm.models.swin_transformer import WindowAttention

    class MlpBiasAttention(WindowAttention):
        @property
        def relative_position_bias_table(self) -> Tensor:
            return self.position_mlp(self.offsets)

    layers: list[Any] = [layer for layer in model.modules() if type(layer) is WindowAttention]
    if not layers:
        raise UsageError("--position_bias mlp needs a Swin (version 1). Drop it, or choose another --model.")
    for layer in layers:
        axes = [8 * torch.arange(1 - side, side) / max(side - 1, 1) for side in layer.window_size]
        u = torch.cartesian_prod(*axes)  # one row for each row of the table
        del layer.relative_position_bias_table
        layer.register_buffer("offsets", u.sign() * torch.log2(1 + u.abs()) / 3, persistent=False)
        layer.position_mlp = nn.Sequential(nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, layer.num_heads, bias=False))
        layer.__class__ = MlpBiasAttention


# Opening an export. Under "plainloop", its config.json holds the `changes`: how the model departs from timm's.


def apply_changes(net: nn.Module, changes: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    """Give timm's model the layers that `weights` are for."""
    if changes.get("position_bias") == "mlp":
        use_mlp_position_bias(net)
    blocks: list[tuple[str, Any]] = [(name, each) for name, each in net.named_modules() if hasattr(each, "mlp")]
    for name, block in blocks:
        if not changes.get("mlp_out_bias", True):
            block.mlp.fc2.bias = None
        if f"{name}.mlp.upcycled" in weights:
            block.mlp = Mixture(block.mlp, changes)


def open_mixture(name: str, config: Mapping[str, Any], pretrained: bool, **options: Any) -> Any:
    """What `timm.create_model` would give for this folder or Hub id, if it knew the changes. `options` are timm's."""
    import timm
    from huggingface_hub import hf_hub_download

    arguments = {"num_classes": config["num_classes"], **config["model_args"], **options}
    net: Any = timm.create_model(hub.architecture(config), **arguments)
    net.pretrained_cfg = net.pretrained_cfg | config["pretrained_cfg"]
    file = export_folder(name) / WEIGHTS if is_model_folder(name) else Path(hf_hub_download(name, WEIGHTS))
    weights = read_part(file)
    apply_changes(net, config["plainloop"], weights)
    if pretrained:
        if "pos_embed" in weights:
            prefix_tokens = 0 if net.no_embed_class else net.num_prefix_tokens
            grid = net.patch_embed.grid_size
            weights["pos_embed"] = timm.layers.resample_abs_pos_embed(weights["pos_embed"], grid, None, prefix_tokens)
        load_weights(net, weights)
    return net
