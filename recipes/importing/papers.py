"""From each paper's checkpoint to the export and the settings of the recipe that trains such a model."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from common.errors import UsageError, explained, some
from common.state import prefixed, subset
from recipes.importing.files import Stored, read_file
from recipes.vision.export import HEADS, PROJECTORS, Card
from recipes.vision.mixtures import apply_changes
from recipes.vision.models import IMAGENET_MEAN, IMAGENET_STD, Blueprint, Crop, Normalize, build_timm, source_crop


class Source(NamedTuple):
    name: str
    repository: str | None  # on GitHub
    licence: str
    licence_tag: str  # as the Hub spells it


@dataclass(frozen=True)
class Imported:
    source: Source
    what: str
    recipe: str
    settings: dict[str, Any]  # of that recipe, which build the same model
    config: dict[str, Any]
    weights: dict[str, Tensor]
    extras: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # further files of the export
    note: str = ""


_VITS = {192: "tiny", 384: "small", 768: "base", 1024: "large"}  # timm's word for each width


def _vit_shape(stored: Stored, prefix: str) -> tuple[str, int, int]:
    """timm's word for its width, its patch size and its picture size."""
    width, _, patch, _ = stored.need(f"{prefix}.patch_embed.proj.weight").shape
    if width not in _VITS:
        raise stored.incomplete(f"its width is {width}, and not one of {', '.join(map(str, _VITS))}")
    return _VITS[width], patch, patch * round((stored.need(f"{prefix}.pos_embed").shape[1] - 1) ** 0.5)


def _checked(
    stored: Stored, blueprint: Blueprint, weights: Mapping[str, Tensor], classes: int = 0
) -> dict[str, Tensor]:
    """`weights`, if they are exactly those of that timm model."""
    import timm

    with torch.device("meta"):
        expected = timm.create_model(blueprint.architecture, num_classes=classes, **blueprint.model_args).state_dict()
    return stored.check(expected, weights, blueprint.architecture)


def _flags(blueprint: Blueprint) -> list[str]:
    """Its arguments as --model_args has them."""
    given = {key: value for key, value in blueprint.model_args.items() if key != "img_size"}
    return [f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in given.items()]


def _count(names: Iterable[str], pattern: str) -> int:
    """Of the numbered parts whose number is the pattern's group: one more than the highest."""
    matches = (re.match(pattern, name) for name in names)
    return 1 + max((int(match[1]) for match in matches if match), default=-1)


# PyContrast, Re-IQA and MoCo: a backbone, and the heads that it was trained through.

_SOURCES = {
    "pycontrast": Source("PyContrast", "HobbitLong/PyContrast", "BSD-style", "bsd"),
    "reiqa-quality": Source("Re-IQA's quality-aware encoder", "avinabsaha/ReIQA", "MIT", "mit"),
    "reiqa-content": Source("Re-IQA's content-aware encoder", "avinabsaha/ReIQA", "MIT", "mit"),
    "moco": Source("MoCo", "facebookresearch/moco", "MIT", "mit"),
    "mocov3": Source("MoCo v3", "facebookresearch/moco-v3", "CC BY-NC 4.0, non-commercial", "cc-by-nc-4.0"),
}
_DEPTHS: dict[tuple[int, ...], int] = {(2, 2, 2, 2): 18, (3, 4, 6, 3): 50, (3, 4, 23, 3): 101, (3, 8, 36, 3): 152}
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
    backbone, heads = subset(stored.tensors, "encoder"), stored.renamed(rules)
    return _with_heads(kind, stored, _resnet(stored, "encoder"), backbone, heads, {"method": method}, normalize)


def moco(stored: Stored) -> Imported:
    backbone = {name: x for name, x in subset(stored.tensors, "encoder_q").items() if not name.startswith("fc.")}
    heads = stored.renamed({r"encoder_q\.fc\.": "heads.0."})
    method = "moco" if stored.has("encoder_q.fc.weight") else "mocov2"
    return _with_heads("moco", stored, _resnet(stored, "encoder_q"), backbone, heads, {"method": method})


def moco_v3(stored: Stored) -> Imported:
    weights = subset(stored.tensors, "base_encoder")
    backbone = {name: x for name, x in weights.items() if not name.startswith(("fc.", "head."))}
    heads = stored.renamed({r"base_encoder\.(fc|head)\.": "heads.0.", r"predictor\.": "predictors.0."})
    if "cls_token" in backbone:
        word, patch, size = _vit_shape(stored, "base_encoder")
        more_heads = {"num_heads": 12} if word == "small" else {}  # no shape shows it
        blueprint = Blueprint(f"vit_{word}_patch{patch}_224", {"img_size": size} | more_heads, size)
    else:
        blueprint = _resnet(stored, "base_encoder")
    return _with_heads("mocov3", stored, blueprint, backbone, heads, {"method": "mocov3"})


def _resnet(stored: Stored, prefix: str) -> Blueprint:
    """Only the usual depths, so that a file that has lost its last blocks cannot pass for a shallower network."""
    layers = [_count(stored.tensors, rf"{prefix}\.layer{stage}\.(\d+)\.") for stage in range(1, 5)]
    depth = _DEPTHS.get(tuple(layers))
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
    settings = settings | {"backbone": blueprint.architecture, "backbone_args": _flags(blueprint)}
    settings["image_size"] = blueprint.image_size
    what = f"{blueprint.architecture}, for {'pixels from 0 to 1' if normalize else 'ImageNet-normalised pixels'}"
    extras = {HEADS: heads} if heads else {}
    config = Card(blueprint, normalize or Normalize(IMAGENET_MEAN, IMAGENET_STD)).to_config()
    return Imported(_SOURCES[kind], what, "contrast", settings, config, _checked(stored, blueprint, backbone), extras)


# UNIC and DUNE: a ViT, its projectors, and its teachers' statistics.

_UNIC = Source("UNIC", "naver/unic", "CC BY-NC-SA 4.0, non-commercial", "cc-by-nc-sa-4.0")
_DUNE = Source("DUNE", "naver/dune", "NAVER's own, non-commercial", "other")


def unic(stored: Stored) -> Imported:
    word, patch, size = _vit_shape(stored, "encoder")
    usual = 14 if word == "large" and patch == 14 else 16
    arguments = {"img_size": size} | ({} if patch == usual else {"patch_size": patch})
    blueprint = Blueprint(f"vit_{word}_patch{usual}_224", arguments, size)
    ladder = stored.renamed({r"lp\.heads\.([\w-]+)\.(cls|patch)\.(\d+)\.layers\.": r"projectors.\1.\2.\3."})
    settings: dict[str, Any] = {"projector": "ladder"}
    if hidden := [len(x) for name, x in ladder.items() if name.endswith(".cls.0.0.weight")]:
        settings["ladder_width"] = hidden[0]
    statistics: dict[str, Tensor] = {}
    for teacher, kinds in _dictionary(stored.beside.get("teacher_ft_stats")).items():
        for kind, values in _dictionary(kinds).items():
            found = {name: x for name, x in _dictionary(values).items() if isinstance(x, Tensor)}
            statistics |= {f"targets.{kind}.{teacher}.{name}": x.flatten() for name, x in found.items()}
    return _student(_UNIC, stored, blueprint, _student_weights(stored), ladder | statistics, settings)


def dune(stored: Stored) -> Imported:
    word, _, size = _vit_shape(stored, "encoder")
    if word == "tiny":  # timm has no such DINOv2
        arguments = {"img_size": size, "embed_dim": 192, "num_heads": 3}
        blueprint = Blueprint("vit_small_patch14_reg4_dinov2", arguments, size)
    else:
        blueprint = Blueprint(f"vit_{word}_patch14_reg4_dinov2", {"img_size": size}, size)
    weights = _student_weights(stored)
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
    return _student(_DUNE, stored, blueprint, weights, stored.renamed(rules), settings)


def _dictionary(value: object) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def _student_weights(stored: Stored) -> dict[str, Tensor]:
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
    student = {"student": blueprint.architecture, "student_args": _flags(blueprint), "image_size": blueprint.image_size}
    what = f"{blueprint.architecture} at {blueprint.image_size} px"
    teachers = sorted({name.split(".")[0] for name in subset(projectors, "projectors")})
    note = f"{PROJECTORS} has its projectors onto {', '.join(teachers)}." if teachers else ""
    extras = {PROJECTORS: projectors} if projectors else {}
    config = Card(blueprint, Normalize(IMAGENET_MEAN, IMAGENET_STD)).to_config()
    weights = _checked(stored, blueprint, weights)
    return Imported(source, what, "distill", student | settings, config, weights, extras, note)


# SeLaVi: an encoder for the picture, one for the sound, and pairs of heads.

_SELAVI = Source("SeLaVi", "facebookresearch/selavi", "CC BY-NC 4.0, non-commercial", "cc-by-nc-4.0")
_CLIPS = {"frames": 30, "fps": 30.0, "image_size": 112, "motion_only": False, "audio_seconds": 1.0}
_CLIPS |= {"sample_rate": 24_000, "mel_bands": 257}
_RAW_LOG_MELS = {"audio_mean": 0.0, "audio_std": 1.0}  # as its launch script trains
_MLP_LAYERS = {"block_forward.2.": "1.", "block_forward.4.": "2.", "block_forward.8.": "5."}


def selavi(stored: Stored) -> Imported:
    weights = stored.renamed({r"(video|audio)_network\.base\.": r"\1."})
    mlp = any("block_forward" in name for name in stored.tensors)
    for name, x in stored.tensors.items():
        if head := re.match(r"mlp_([va])(\d*)\.(block_forward\.\d+\.)?(.*)", name):  # a lone head has no number
            layer = _MLP_LAYERS.get(head[3], head[3]) if head[3] else "0."
            weights[f"{'video' if head[1] == 'v' else 'audio'}_heads.{head[2] or 0}.{layer}{head[4]}"] = x
    last = weights.get(f"video_heads.0.{5 if mlp else 0}.weight")
    if last is None:
        raise stored.incomplete("it lacks the head mlp_v0")
    heads, deep = _count(weights, r"\w+_heads\.(\d+)\."), stored.has("audio_network.base.layer1.1.")
    weights = stored.check(_selavi_shapes(heads, len(last), mlp, deep), weights, "SeLaVi")

    model: dict[str, Any] = {"video_model": "r2plus1d_18", "audio_model": "resnet18" if deep else "resnet9"}
    model |= {"head": "mlp" if mlp else "linear", "heads": heads, "clusters": len(last)}
    settings = {**model, **_CLIPS, **_RAW_LOG_MELS, "scan_seconds": 1.0, "needs_sound": False}
    preprocessing = {**_CLIPS, "video_mean": 0.45, "video_std": 0.225, **_RAW_LOG_MELS}
    config = {"model": model, "preprocessing": preprocessing, "plainloop_settings": settings}
    what = f"R(2+1)D-18 and {model['audio_model']}, with {heads} heads of {len(last)} clusters"
    note = "It takes raw log-mels, as the original's launch script trains. The first head gives the labels."
    return Imported(_SELAVI, what, "av", settings, config, weights, note=note)


def _selavi_shapes(heads: int, clusters: int, mlp: bool, deep: bool) -> dict[str, Tensor]:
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


# Swin-MoE: a master file with the shared layers, and a slice of the experts in one file for each rank.

_SWIN_MOE = Source("Swin-MoE", "microsoft/Swin-Transformer", "MIT", "mit")
_LAYER = "._moe_layer."
_DERIVED = ("relative_coords_table", "relative_position_index", "attn_mask")
# timm's word for each width and the depths of the stages
_SWINS: dict[tuple[int, ...], str] = {(96, 2, 2, 18, 2): "small", (128, 2, 2, 18, 2): "base", (96, 2, 2, 6, 2): "tiny"}


def swin_moe(stored: Stored) -> Imported:
    import timm

    mlps = list(dict.fromkeys(name.partition(_LAYER)[0] for name in stored.tensors if _LAYER in name))
    ranks = _read_ranks(stored) if mlps else []
    weights = {_shared_name(name): x for name, x in stored.tensors.items() if _LAYER not in name}
    weights = {name: x for name, x in weights.items() if not name.endswith(_DERIVED)}
    for mlp in mlps:
        weights |= prefixed(_mixture(stored, ranks, mlp), mlp)
    changes = {
        "position_bias": "mlp",
        "mlp_out_bias": stored.has("layers.0.blocks.0.mlp.fc2.bias"),
        "experts": len(weights[f"{mlps[0]}.bias"]) if mlps else 1,
        "moe_blocks": [".".join(re.findall(r"\d+", mlp)) for mlp in mlps],
        "top_k": 1,
        "router": "cosine" if any(name.endswith("sim_matrix") for name in stored.tensors) else "linear",
        "normalize_gates": False,
    }
    blueprint, classes = _swin(stored), len(stored.need("head.weight"))
    net = timm.create_model(blueprint.architecture, num_classes=classes, **blueprint.model_args)
    apply_changes(net, changes, weights)
    weights = stored.check(net.state_dict(), weights, "Swin-MoE")

    settings = {"model": blueprint.architecture, "model_args": _flags(blueprint), "image_size": blueprint.image_size}
    settings |= changes
    normalize, labels = Normalize(IMAGENET_MEAN, IMAGENET_STD), list(map(str, range(classes)))
    card = Card(blueprint, normalize, Crop(crop_pct=0.875), labels, changes, settings)
    what = f"{blueprint.architecture} at {blueprint.image_size} px"
    what += f", with {changes['experts']} experts in each of {len(mlps)} blocks" if mlps else ", without experts"
    note = f"The file does not name its {classes} classes, so they are called by their numbers."
    return Imported(_SWIN_MOE, what, "moe", settings | {"flip": False}, card.to_config(), weights, note=note)


def _shared_name(name: str) -> str:
    if merging := re.match(r"layers\.(\d+)\.(downsample\..*)", name):  # timm merges at the start of a stage
        return f"layers.{int(merging[1]) + 1}.{merging[2]}"
    return re.sub(r"^head\.", "head.fc.", name).replace(".cpb_mlp.", ".position_mlp.")


def _swin(stored: Stored) -> Blueprint:
    tensors = stored.tensors
    width, _, patch, _ = stored.need("patch_embed.proj.weight").shape
    stages = range(_count(tensors, r"layers\.(\d+)\."))
    depths = [_count(tensors, rf"layers\.{stage}\.blocks\.(\d+)\.") for stage in stages]
    if any(depth % 2 for depth in depths):
        raise stored.incomplete(f"its stages have {depths} blocks, whereas a Swin's come in pairs")
    # Only buffers show the window and the picture size. Without them, they are those of the published files.
    table, mask = tensors.get(f"layers.0.blocks.0.attn.{_DERIVED[0]}"), tensors.get("layers.0.blocks.1.attn_mask")
    window = 12 if table is None else (table.shape[1] + 1) // 2
    size = 192 if mask is None else round(len(mask) ** 0.5) * window * patch
    arguments: dict[str, Any] = {"window_size": window}
    word = _SWINS.get((width, *depths))
    if not word:
        heads = [len(stored.need(f"layers.{stage}.blocks.0.attn.cpb_mlp.2.weight")) for stage in stages]
        arguments |= {"patch_size": patch, "embed_dim": width, "depths": depths, "num_heads": heads}
    return Blueprint(f"swin_{word or 'small'}_patch4_window7_224", arguments | {"img_size": size}, size)


def _read_ranks(master: Stored) -> list[Stored]:
    """In numeric order. One file that has been gathered holds the experts itself."""
    if any(name.endswith("batched_fc1_w") for name in master.tensors):
        return [master]
    stem = master.path.name.removesuffix(".master")
    numbers = _count((path.name for path in master.path.parent.iterdir()), rf"{re.escape(stem)}\.rank(\d+)$")
    paths = [master.path.with_name(f"{stem}.rank{number}") for number in range(max(1, numbers))]
    if missing := [path for path in paths if not path.is_file()]:
        raise UsageError(f"{missing[0]} is missing, which holds some of the experts. Unpack all files into one folder.")
    return [read_file(path) for path in paths]


def _mixture(master: Stored, ranks: list[Stored], mlp: str) -> dict[str, Tensor]:
    """A rank holds whole experts, or a slice of one's hidden units. Either way, ranks follow each other."""
    gate = f"{mlp}{_LAYER}gates.0"
    if master.has(f"{gate}.sim_matrix"):
        weights = prefixed(subset(master.tensors, f"{gate}.cosine_projector"), "router.project")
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
        weights |= prefixed(own, f"experts.{number}")
    return weights | {"bias": torch.zeros(experts), "upcycled": torch.tensor(False)}


# A plain state dict of a timm model, with or without its classifier.

_UNKNOWN = Source("A state dict", None, "unknown: see where the file came from", "unknown")


def plain_state_dict(stored: Stored, name: str) -> Imported:
    import timm

    with explained(f"cannot build {name}", "Check --as."), torch.device("meta"):
        net: Any = timm.create_model(name)
    expected = net.state_dict()
    size, crop = source_crop(name)
    # The model may have been a part of another: backbone.conv1.weight.
    first = next(iter(expected))
    prefixes = [key.removesuffix(f".{first}") for key in stored.tensors if key.endswith(f".{first}")]
    prefixes = [each for each in prefixes if not each.startswith(tuple(f"{other}." for other in prefixes))]
    if first not in stored.tensors and len(prefixes) > 1:
        raise UsageError(
            f"{stored.path} holds several models, under {some(prefixes)}. Save the state dict of one, and import that."
        )
    weights = subset(stored.tensors, prefixes[0]) if first not in stored.tensors and prefixes else stored.tensors
    if (positions := weights.get("pos_embed")) is not None and hasattr(net, "no_embed_class"):
        patches = positions.shape[1] - (0 if net.no_embed_class else net.num_prefix_tokens)
        size = round(patches**0.5) * net.patch_embed.patch_size[0]
    blueprint = build_timm(name, size, 0, False, 0.0, [], "Check --as.")[2]

    classifiers = net.pretrained_cfg.get("classifier") or ()
    classifiers = (classifiers,) if isinstance(classifiers, str) else tuple(classifiers)
    head = weights.get(f"{classifiers[0]}.weight") if classifiers else None
    # Any other head is left out. What lies within one of the model's own parts is not: it shows a wrong --as.
    parts = {key.split(".")[0] for key in expected if not key.startswith(tuple(f"{each}." for each in classifiers))}
    kept = {key: x for key, x in weights.items() if key.split(".")[0] in parts or key in expected}
    left_out = [key for key in weights if key not in kept]
    for key in left_out:
        if key.split(".")[0] in ("reg_token", "register_tokens", "dist_token", "fc_norm"):
            raise stored.incomplete(f"it has {key}, which {name} lacks")
    normalize = Normalize(net.pretrained_cfg["mean"], net.pretrained_cfg["std"])
    note = f"The file does not say how pixels were normalised. These are timm's for {name}: "
    note += f"mean {list(net.pretrained_cfg['mean'])}, deviation {list(net.pretrained_cfg['std'])}."
    note += f" Left out: {some(left_out, 3)}." if left_out else ""
    what = f"{blueprint.architecture} at {size} px"
    if head is not None and len(head) == 1:
        note += " Its head is left out: one output could be a probability or a quantity, and is no choice of classes."
        kept = {key: x for key, x in kept.items() if key.rpartition(".")[0] not in classifiers}
        head = None
    if head is None:
        settings = {"student": blueprint.architecture, "image_size": size}
        config = Card(blueprint, normalize).to_config()
        return Imported(_UNKNOWN, what, "distill", settings, config, _checked(stored, blueprint, kept), note=note)
    classes = len(head)
    settings = {"model": name, "pretrained": False, "image_size": size, "flip": False}
    config = Card(blueprint, normalize, crop, list(map(str, range(classes)))).to_config()
    weights = _checked(stored, blueprint, kept, classes)
    return Imported(_UNKNOWN, f"{what}, with {classes} classes", "finetune", settings, config, weights, note=note)
