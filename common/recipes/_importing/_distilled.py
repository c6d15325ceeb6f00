"""UNIC and DUNE: a ViT, its projectors, and its teachers' statistics."""

import re
from typing import Any

from torch import Tensor

from ...state import subset
from ...vision._timm import Blueprint
from ._files import Stored
from ._imported import Imported, Source, encoder, flags, renamed, vit_shape

_UNIC = Source("UNIC", "naver/unic", "CC BY-NC-SA 4.0, non-commercial", "cc-by-nc-sa-4.0")
_DUNE = Source("DUNE", "naver/dune", "NAVER's own, non-commercial", "other")


def unic(stored: Stored) -> Imported:
    word, patch, size = vit_shape(stored, "encoder")
    usual = 14 if word == "large" and patch == 14 else 16
    arguments = {"img_size": size} | ({} if patch == usual else {"patch_size": patch})
    blueprint = Blueprint(f"vit_{word}_patch{usual}_224", arguments, size)
    ladder = renamed(stored.tensors, {r"lp\.heads\.([\w-]+)\.(cls|patch)\.(\d+)\.layers\.": r"projectors.\1.\2.\3."})
    settings: dict[str, Any] = {"projector": "ladder"}
    if hidden := [len(x) for name, x in ladder.items() if name.endswith(".cls.0.0.weight")]:
        settings["ladder_width"] = hidden[0]
    statistics: dict[str, Tensor] = {}
    for teacher, kinds in _dictionary(stored.beside.get("teacher_ft_stats")).items():
        for kind, values in _dictionary(kinds).items():
            found = {name: x for name, x in _dictionary(values).items() if isinstance(x, Tensor)}
            statistics |= {f"targets.{kind}.{teacher}.{name}": x.flatten() for name, x in found.items()}
    return _student(_UNIC, stored, blueprint, _backbone(stored), ladder | statistics, settings)


def dune(stored: Stored) -> Imported:
    word, _, size = vit_shape(stored, "encoder")
    if word == "tiny":  # timm has no such DINOv2
        blueprint = Blueprint(
            "vit_small_patch14_reg4_dinov2", {"img_size": size, "embed_dim": 192, "num_heads": 3}, size
        )
    else:
        blueprint = Blueprint(f"vit_{word}_patch14_reg4_dinov2", {"img_size": size}, size)
    weights = _backbone(stored)
    weights["reg_token"] = weights.pop("register_tokens")
    # With registers, timm gives positions to the patches alone.
    weights["cls_token"] = stored.need("encoder.cls_token") + weights["pos_embed"][:, :1]
    weights["pos_embed"] = weights["pos_embed"][:, 1:]
    rules = {
        r"projectors\.([\w-]+)\.blocks\.0\.": r"projectors.\1.block.",
        r"projectors\.([\w-]+)\.linear\.": r"projectors.\1.out.",
        r"teacher_norms\.([\w-]+)\.normalizers\.(cls|patch)\.": r"targets.\2.\1.",
    }
    settings = {"projector": "transformer", "standardize": "batch"}
    return _student(_DUNE, stored, blueprint, weights, renamed(stored.tensors, rules), settings)


def _dictionary(value: object) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def _backbone(stored: Stored) -> dict[str, Tensor]:
    """Blocks lie in chunks, but keep their numbers over all chunks."""
    weights = {name: x for name, x in subset(stored.tensors, "encoder").items() if name != "mask_token"}
    return {re.sub(r"^blocks\.\d+\.(?=\d)", "blocks.", name): x for name, x in weights.items()}


def _student(
    source: Source,
    stored: Stored,
    blueprint: Blueprint,
    weights: dict[str, Tensor],
    projectors: dict[str, Tensor],
    settings: dict[str, Any],
) -> Imported:
    student = {"student": blueprint.architecture, "student_args": flags(blueprint), "image_size": blueprint.image_size}
    what = f"{blueprint.architecture} at {blueprint.image_size} px"
    teachers = sorted({name.split(".")[0] for name in subset(projectors, "projectors")})
    note = f"projectors.safetensors has its projectors onto {', '.join(teachers)}." if teachers else ""
    extras = {"projectors.safetensors": projectors} if projectors else {}
    return Imported(source, what, "distill", student | settings, *encoder(stored, blueprint, weights), extras, note)
