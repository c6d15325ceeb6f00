"""PyContrast, Re-IQA and MoCo: a backbone, and the heads that it was trained through."""

from typing import Any

from torch import Tensor

from ...state import subset
from ...vision._timm import Blueprint
from ...vision.features import Normalize
from ._files import Stored
from ._imported import Imported, Source, count, encoder, flags, renamed, vit_shape

_SOURCES = {
    "pycontrast": Source("PyContrast", "HobbitLong/PyContrast", "BSD-style", "bsd"),
    "reiqa-quality": Source("Re-IQA's quality-aware encoder", "avinabsaha/ReIQA", "MIT", "mit"),
    "reiqa-content": Source("Re-IQA's content-aware encoder", "avinabsaha/ReIQA", "MIT", "mit"),
    "moco": Source("MoCo", "facebookresearch/moco", "MIT", "mit"),
    "mocov3": Source("MoCo v3", "facebookresearch/moco-v3", "CC BY-NC 4.0, non-commercial", "cc-by-nc-4.0"),
}
_DEPTHS = {(2, 2, 2, 2): 18, (3, 4, 6, 3): 50, (3, 4, 23, 3): 101, (3, 8, 36, 3): 152}
_RESNEXTS = {(50, 32, 4), (101, 32, 4), (101, 32, 8), (101, 64, 4)}  # that timm has a name for


def pycontrast(stored: Stored, kind: str) -> Imported:
    rules = {
        r"head\.": "heads.0." if stored.has("head.2.") else "heads.",
        r"head_jig\.fc1\.": "jigsaw_heads.0.",
        r"head_jig\.fc2\.": "jigsaw_joins.0.",
    }
    if stored.has("head_jig."):
        method = "infomin" if stored.has("head.2.") else "pirl"
    else:
        method = "moco" if stored.has("head.0.") and not stored.has("head.2.") else "mocov2"
    normalize = None
    if kind == "reiqa-quality":
        method, normalize = "reiqa", Normalize([0, 0, 0], [1, 1, 1])
    backbone, heads = subset(stored.tensors, "encoder"), renamed(stored.tensors, rules)
    return _with_heads(kind, stored, _resnet(stored, "encoder"), backbone, heads, {"method": method}, normalize)


def moco(stored: Stored) -> Imported:
    backbone = {name: x for name, x in subset(stored.tensors, "encoder_q").items() if not name.startswith("fc.")}
    heads = renamed(stored.tensors, {r"encoder_q\.fc\.": "heads.0."})
    method = "moco" if stored.has("encoder_q.fc.weight") else "mocov2"
    return _with_heads("moco", stored, _resnet(stored, "encoder_q"), backbone, heads, {"method": method})


def moco_v3(stored: Stored) -> Imported:
    weights = subset(stored.tensors, "base_encoder")
    backbone = {name: x for name, x in weights.items() if not name.startswith(("fc.", "head."))}
    heads = renamed(stored.tensors, {r"base_encoder\.(fc|head)\.": "heads.0.", r"predictor\.": "predictors.0."})
    if "cls_token" in backbone:
        word, patch, size = vit_shape(stored, "base_encoder")
        more_heads = {"num_heads": 12} if word == "small" else {}  # no shape shows it
        blueprint = Blueprint(f"vit_{word}_patch{patch}_224", {"img_size": size} | more_heads, size)
    else:
        blueprint = _resnet(stored, "base_encoder")
    return _with_heads("mocov3", stored, blueprint, backbone, heads, {"method": "mocov3"})


def _resnet(stored: Stored, prefix: str) -> Blueprint:
    """Only the usual depths, so that a file that has lost its last blocks cannot pass for a shallower network."""
    layers = [count(stored.tensors, rf"{prefix}\.layer{stage}\.(\d+)\.") for stage in range(1, 5)]
    depth = _DEPTHS.get((layers[0], layers[1], layers[2], layers[3]))
    if not depth:
        raise stored.incomplete(f"its stages have {layers} blocks, which is no usual ResNet")
    if not stored.has(f"{prefix}.layer1.0.conv3."):
        return Blueprint("resnet18" if depth == 18 else "resnet34", {}, 224)
    width, group_width = stored.need(f"{prefix}.layer1.0.conv2.weight").shape[:2]
    groups = width // group_width
    if groups == 1:
        return Blueprint(f"resnet{depth}", {} if width == 64 else {"base_width": width}, 224)
    if (depth, groups, group_width) in _RESNEXTS:
        return Blueprint(f"resnext{depth}_{groups}x{group_width}d", {}, 224)
    return Blueprint("resnext101_32x4d", {"layers": layers, "cardinality": groups, "base_width": group_width}, 224)


def _with_heads(
    kind: str,
    stored: Stored,
    blueprint: Blueprint,
    backbone: dict[str, Tensor],
    heads: dict[str, Tensor],
    settings: dict[str, Any],
    normalize: Normalize | None = None,
) -> Imported:
    settings = settings | {"backbone": blueprint.architecture, "backbone_args": flags(blueprint)}
    settings["image_size"] = blueprint.image_size
    what = f"{blueprint.architecture}, for {'pixels from 0 to 1' if normalize else 'ImageNet-normalised pixels'}"
    extras = {"heads.safetensors": heads} if heads else {}
    return Imported(
        _SOURCES[kind], what, "contrast", settings, *encoder(stored, blueprint, backbone, normalize), extras
    )
