"""Small checkpoints in the layouts that the papers' repositories save, each made from a model whose output is known."""

import argparse
import re

import numpy as np
import timm
import torch
import torchvision
from torch import nn


def shaken(model):
    with torch.no_grad():  # fresh norms, layer scales and class tokens would hide mistakes
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and (tensor.ndim == 1 or "token" in name):
                tensor.add_(0.1 * torch.rand_like(tensor))
    return model.eval()


def under(prefix, module):
    return {f"{prefix}.{name}": x for name, x in module.state_dict().items()}


def resnet():
    model = shaken(torchvision.models.resnet18())
    model.fc = nn.Identity()
    return model


def mlp(width, hidden, out, act=nn.ReLU):
    return nn.Sequential(nn.Linear(width, hidden), act(), nn.Linear(hidden, out))


def unic(teacher="vit"):
    """ViT-Tiny at 32 px in two chunks, with a ladder onto a teacher of width 24."""
    model = shaken(timm.create_model("vit_tiny_patch16_224", img_size=32, num_classes=0))
    weights = {
        re.sub(r"blocks\.(\d+)", lambda m: f"blocks.{int(m[1]) // 6}.{m[1]}", name): x
        for name, x in under("module.encoder", model).items()
    }
    weights["module.encoder.mask_token"] = torch.zeros(1, 192)
    for kind in ("cls", "patch"):
        for block in range(12):
            rung = mlp(192, 32 if block == 11 else 8, 24, nn.GELU)
            weights |= under(f"module.lp.heads.{teacher}.{kind}.{block}.layers", rung)
    statistics = {teacher: {"cls": {"mean": torch.rand(1, 24)}, "patch": {"mean": torch.rand(1, 1, 24)}}}
    args = argparse.Namespace(arch="vit_tiny", lr_schedule=np.linspace(1, 0, 5), last=np.float64(1), lp_args="exit()")
    return model, {"model": weights, "args": args, "teacher_ft_stats": statistics}


def dune():
    """Its class token has a position, and its registers have none."""
    model = timm.create_model("vit_small_patch14_reg4_dinov2", img_size=28, embed_dim=192, num_heads=3)
    weights = {name.replace("blocks.", "blocks.0."): x for name, x in shaken(model).state_dict().items()}
    position = torch.randn(1, 1, 192)
    weights |= {"cls_token": weights["cls_token"] - position, "register_tokens": weights.pop("reg_token")}
    weights["pos_embed"] = torch.cat([position, weights["pos_embed"]], dim=1)
    return model, {"model": {f"module._orig_mod.encoder.{name}": x for name, x in weights.items()}}


def moco_v3_vit():
    model = shaken(timm.create_model("vit_small_patch16_224", img_size=32, num_heads=12, num_classes=0))
    weights = under("module.base_encoder", model) | {"module.base_encoder.head.0.weight": torch.zeros(8, 384)}
    return model, {"state_dict": weights, "arch": "vit_small"}


def swin_moe(model, folder, slices):
    """`model` is train_moe.py's, with two stages, windows of 2 and 16 px. Each expert is cut into `slices`."""
    weights = model.net.state_dict()
    experts = len(next(iter(model.mixtures.values())).experts)
    master, ranks = {}, [{} for _ in range(experts * slices)]
    for name, x in weights.items():
        if expert := re.fullmatch(r"(.*)\.experts\.(\d+)\.(fc\d)\.(weight|bias)", name):
            key = f"{expert[1]}._moe_layer.experts.batched_{expert[3]}_{'w' if expert[4] == 'weight' else 'bias'}"
            for number, part in enumerate((x.T if expert[3] == "fc2" else x).chunk(slices)):
                ranks[int(expert[2]) * slices + number][key] = part[None] if part.ndim == 2 else part[None, None]
        elif not name.endswith(("mlp.bias", "upcycled")):
            for ours, theirs in {
                "router.weight": "_moe_layer.gates.0.wg.weight",
                "router.project": "_moe_layer.gates.0.cosine_projector",
                "router.embeddings": "_moe_layer.gates.0.sim_matrix",
                "router.log_scale": "_moe_layer.gates.0.temperature",
                "layers.1.downsample": "layers.0.downsample",
                "position_mlp": "cpb_mlp",
                "head.fc": "head",
            }.items():
                name = name.replace(ours, theirs)
            master[name] = x.T if name.endswith("sim_matrix") else x
    master["layers.0.blocks.0.attn.relative_coords_table"] = torch.zeros(1, 3, 3, 2)
    master["layers.0.blocks.1.attn_mask"] = torch.zeros(4, 4, 4)
    folder.mkdir()
    torch.save({"model": master}, folder / "swin.pth.master")
    for number, part in enumerate(ranks):
        torch.save({"model": part}, folder / f"swin.pth.rank{number}")
    return folder / "swin.pth.master"


def selavi(model):
    """`model` is train_av.py's, with MLP heads."""
    weights = {}
    for name, x in model.state_dict().items():
        if head := re.fullmatch(r"([va])\w+_heads\.(\d+)\.(\d)\.(.*)", name):
            layer = {"1": 2, "2": 4, "5": 8}[head[3]]
            weights[f"module.mlp_{head[1]}{head[2]}.block_forward.{layer}.{head[4]}"] = x
        else:
            weights["module." + name.replace(".", "_network.base.", 1)] = x
    return {"model": weights, "selflabels": torch.zeros(3, 2)}
