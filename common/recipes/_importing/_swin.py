"""Swin-MoE: a master file with the shared layers, and a slice of the experts in one file for each rank."""

import re
from typing import Any

import torch
from torch import Tensor

from ...errors import UsageError
from ...state import subset
from ...vision._mixtures import apply_changes, hide_from_timm
from ...vision._timm import Blueprint, timm_config
from ...vision.features import IMAGENET_MEAN, IMAGENET_STD, Normalize
from ._files import Stored, read_file
from ._imported import Imported, Source, count, flags

_SOURCE = Source("Swin-MoE", "microsoft/Swin-Transformer", "MIT", "mit")
_LAYER = "._moe_layer."
_DERIVED = ("relative_coords_table", "relative_position_index", "attn_mask")
_NAMED = {(96, (2, 2, 18, 2)): "small", (128, (2, 2, 18, 2)): "base", (96, (2, 2, 6, 2)): "tiny"}


def swin_moe(stored: Stored) -> Imported:
    import timm

    mlps = list(dict.fromkeys(name.partition(_LAYER)[0] for name in stored.tensors if _LAYER in name))
    ranks = _read_ranks(stored) if mlps else []
    weights = {_shared_name(name): x for name, x in stored.tensors.items() if _LAYER not in name}
    weights = {name: x for name, x in weights.items() if not name.endswith(_DERIVED)}
    for mlp in mlps:
        weights |= {f"{mlp}.{name}": x for name, x in _mixture(stored, ranks, mlp).items()}
    changes = {
        "position_bias": "mlp",
        "mlp_out_bias": stored.has("layers.0.blocks.0.mlp.fc2.bias"),
        "experts": len(weights[f"{mlps[0]}.bias"]) if mlps else 1,
        "moe_blocks": [".".join(re.findall(r"\d+", mlp)) for mlp in mlps],
        "top_k": 1,
        "router": "cosine" if any(name.endswith("sim_matrix") for name in stored.tensors) else "linear",
        "normalize_gates": False,
    }
    blueprint, classes = _blueprint(stored), len(stored.need("head.weight"))
    net = timm.create_model(blueprint.architecture, num_classes=classes, **blueprint.model_args)
    apply_changes(net, changes, weights)
    weights = stored.check(net.state_dict(), weights, "Swin-MoE")

    settings = {"model": blueprint.architecture, "model_args": flags(blueprint), "image_size": blueprint.image_size}
    config = timm_config(blueprint, Normalize(IMAGENET_MEAN, IMAGENET_STD), classes, crop_pct=0.875)
    config |= {"label_names": list(map(str, range(classes))), "plainloop": changes}
    config = hide_from_timm(config) | {"plainloop_settings": settings | changes}
    what = f"{blueprint.architecture} at {blueprint.image_size} px"
    what += f", with {changes['experts']} experts in each of {len(mlps)} blocks" if mlps else ", without experts"
    note = f"The file does not name its {classes} classes, so they are called by their numbers."
    return Imported(_SOURCE, what, "moe", settings | changes, config, weights, note=note)


def _shared_name(name: str) -> str:
    if merging := re.match(r"layers\.(\d+)\.(downsample\..*)", name):  # timm merges at the start of a stage
        return f"layers.{int(merging[1]) + 1}.{merging[2]}"
    return re.sub(r"^head\.", "head.fc.", name).replace(".cpb_mlp.", ".position_mlp.")


def _blueprint(stored: Stored) -> Blueprint:
    tensors, (width, _, patch, _) = stored.tensors, stored.need("patch_embed.proj.weight").shape
    stages = range(count(tensors, r"layers\.(\d+)\."))
    depths = [count(tensors, rf"layers\.{stage}\.blocks\.(\d+)\.") for stage in stages]
    if any(depth % 2 for depth in depths):
        raise stored.incomplete(f"its stages have {depths} blocks, whereas a Swin's come in pairs")
    # Only buffers show the window and the picture size. Without them, they are those of the published files.
    table, mask = tensors.get(f"layers.0.blocks.0.attn.{_DERIVED[0]}"), tensors.get("layers.0.blocks.1.attn_mask")
    window = 12 if table is None else (table.shape[1] + 1) // 2
    size = 192 if mask is None else round(len(mask) ** 0.5) * window * patch
    arguments: dict[str, Any] = {"window_size": window}
    word = _NAMED.get((width, tuple(depths)))  # type: ignore[arg-type]
    if not word:
        heads = [len(stored.need(f"layers.{stage}.blocks.0.attn.cpb_mlp.2.weight")) for stage in stages]
        arguments |= {"patch_size": patch, "embed_dim": width, "depths": depths, "num_heads": heads}
    return Blueprint(f"swin_{word or 'small'}_patch4_window7_224", arguments | {"img_size": size}, size)


def _read_ranks(master: Stored) -> list[Stored]:
    """In numeric order. One file that has been gathered holds the experts itself."""
    if any(name.endswith("batched_fc1_w") for name in master.tensors):
        return [master]
    stem = master.path.name.removesuffix(".master")
    numbers = count((path.name for path in master.path.parent.iterdir()), rf"{re.escape(stem)}\.rank(\d+)$")
    paths = [master.path.with_name(f"{stem}.rank{number}") for number in range(max(1, numbers))]
    if missing := [path for path in paths if not path.is_file()]:
        raise UsageError(f"{missing[0]} is missing, which holds some of the experts. Unpack all files into one folder.")
    return [read_file(path) for path in paths]


def _mixture(master: Stored, ranks: list[Stored], mlp: str) -> dict[str, Tensor]:
    """A rank holds whole experts, or a slice of one's hidden units. Either way, ranks follow each other."""
    gate = f"{mlp}{_LAYER}gates.0"
    if master.has(f"{gate}.sim_matrix"):
        weights = {
            f"router.project.{name}": x for name, x in subset(master.tensors, f"{gate}.cosine_projector").items()
        }
        weights["router.embeddings"] = master.need(f"{gate}.sim_matrix").T
        weights["router.log_scale"] = master.need(f"{gate}.temperature")
    else:
        weights = {"router.weight": master.need(f"{gate}.wg.weight")}
    experts = len(weights.get("router.embeddings", weights.get("router.weight", ())))

    def joined(name: str) -> Tensor:
        return torch.cat([rank.need(f"{mlp}{_LAYER}experts.batched_{name}") for rank in ranks])

    first = joined("fc1_w")
    width = first.shape[-1]
    if first.numel() != experts * 4 * width * width:
        found = f"{len(ranks)} rank files hold {first.numel() / (4 * width * width):.3g} of its {experts} experts"
        raise UsageError(f"{master.path} is incomplete: {found}. Unpack all files into one folder.")
    first, second = first.reshape(experts, -1, width), joined("fc2_w").reshape(experts, -1, width)
    bias = joined("fc1_bias").reshape(experts, -1)
    for file in (master, *ranks):
        if file.tensors.get(f"{mlp}{_LAYER}experts.batched_fc2_bias", torch.zeros(1)).any():
            raise UsageError(f"the experts of {file.path} have an output bias, which no published Swin-MoE has.")
    for number in range(experts):
        own = {"fc1.weight": first[number], "fc1.bias": bias[number], "fc2.weight": second[number].T}
        weights |= {f"experts.{number}.{name}": x for name, x in own.items()}
    return weights | {"bias": torch.zeros(experts), "upcycled": torch.tensor(False)}
