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

STUDENT, STUDENT_SIZE, BATCH = "timm/mobilenetv4_conv_small.e2400_r224_in1k", 192, 32
TEACHER, TEACHER_SIZE = "facebook/dinov2-small", 168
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
        # LightlyTrain makes one view for both models. At this size, its teacher costs as much as ours does.
        x = F.interpolate(x, TEACHER_SIZE, mode="bicubic", antialias=True)
        tokens = self.model(x).last_hidden_state
        side = math.isqrt(tokens.shape[1] - 1)
        return {"features": tokens[:, 1:].mT.unflatten(2, (side, side)), "cls_token": tokens[:, 0]}

    def forward_pool(self, x: dict[str, Tensor]) -> dict[str, Tensor]:
        return {"pooled_features": x["cls_token"][..., None, None]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"data": Path, "out": Path, "epochs": int, "lr": float, "seed": int}.items():
        parser.add_argument(f"--{name}", type=kind, required=True)
    args = parser.parse_args()

    os.environ |= {"LIGHTLY_TRAIN_EVENTS_DISABLED": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}  # read on import
    import lightly_train

    torch.manual_seed(args.seed)
    student: Any = timm.create_model(f"hf-hub:{STUDENT}", pretrained=True, num_classes=0)
    lightly_train.pretrain(
        out=args.out,
        data=args.data,
        model=student,
        method="distillationv3",
        method_args={"teacher": Teacher()},
        epochs=args.epochs,
        batch_size=BATCH,
        optim_args={"lr": args.lr * math.sqrt(_REFERENCE_BATCH / BATCH)},
        transform_args={"image_size": (STUDENT_SIZE, STUDENT_SIZE)},
        seed=args.seed,
        devices=1,
    )
    torch.save(student.state_dict(), args.out / "student.pt")


if __name__ == "__main__":
    main()
