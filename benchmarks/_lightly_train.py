"""LightlyTrain's side of the race, as a process of its own. It leaves the student's weights in OUT/student.pt."""

import argparse
import math
import os
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

TEACHER, TEACHER_SIZE, STUDENT_SIZE, BATCH = "facebook/dinov2-small", 84, 64, 32
_REFERENCE_BATCH = 1536  # LightlyTrain scales its rate by the root of the batch's share of this


class Teacher(nn.Module):
    """A transformers ViT behind the interface that LightlyTrain asks of a custom model."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(TEACHER)

    def get_model(self) -> nn.Module:
        return self.model

    def feature_dim(self) -> int:
        return self.model.config.hidden_size

    def forward_features(self, x: Tensor) -> dict[str, Tensor]:
        tokens = self.model(x).last_hidden_state
        side = math.isqrt(tokens.shape[1] - 1)
        return {"features": tokens[:, 1:].mT.unflatten(2, (side, side)), "cls_token": tokens[:, 0]}

    def forward_pool(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"pooled_features": x["cls_token"][..., None, None]}


def _shrink(_layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """LightlyTrain makes one view for both models. This lets its teacher see as much detail as ours does."""
    return F.interpolate(inputs[0], STUDENT_SIZE, mode="bicubic", antialias=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"data": Path, "out": Path, "student": str, "epochs": int, "lr": float, "seed": int}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    parser.add_argument("--pretrained", action="store_true")
    args = parser.parse_args()

    os.environ |= {"LIGHTLY_TRAIN_EVENTS_DISABLED": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}  # read on import
    import lightly_train

    torch.manual_seed(args.seed)
    student: Any = timm.create_model(args.student, pretrained=args.pretrained, num_classes=0)
    student.conv1.register_forward_pre_hook(_shrink)
    lightly_train.pretrain(
        out=args.out,
        data=args.data,
        model=student,
        method="distillationv3",
        method_args={"teacher": Teacher()},
        epochs=args.epochs,
        batch_size=BATCH,
        optim_args={"lr": args.lr * math.sqrt(_REFERENCE_BATCH / BATCH)},
        transform_args={"image_size": (TEACHER_SIZE, TEACHER_SIZE)},
        seed=args.seed,
        devices=1,
    )
    torch.save(student.state_dict(), args.out / "student.pt")


if __name__ == "__main__":
    main()
