"""MoCo v2 from JPEG files to updated weights: our script against a loop made of lightly's parts."""

import copy
from collections.abc import Iterator
from pathlib import Path

import torch
from joblib import cpu_count
from torch import nn
from torch.utils.data import DataLoader

from recipes.vision.models import create_backbone

from . import inputs
from .harness import Comparison, Setup, apart, interleave, now, peer, train

BACKBONE, ARGS = "resnet14t", ["stem_width=16", "channels=[24,48,64,96]"]  # that of configs/contrast/cpu.yaml
BATCH, QUEUE, STEPS = 256, 1024, 16  # an epoch to warm up, and one that is timed


def moco(setup: Setup) -> Iterator[Comparison]:
    peer("lightly")
    folder, what = inputs.thumbnails(setup)
    cores = cpu_count()
    tried = {workers: apart(_lightly, folder, workers, setup.device) for workers in (0, min(cores, 12))}
    workers = min(tried, key=lambda count: tried[count])
    flags = ["--data", folder, "--val_data", next(folder.rglob("*.jpg")), "--method", "mocov2", "--bn_splits", 1]
    flags += ["--hold_out", "files"]  # its one validation picture is from training
    flags += ["--backbone", BACKBONE, "--backbone_args", *ARGS, "--small_stem", "false", "--image_size", 32]
    flags += ["--batch_size", BATCH, "--negatives", QUEUE, "--log_every", STEPS, "--stop_at", 2 * STEPS]
    ours, theirs = interleave(
        setup.rounds or 3,
        lambda _: BATCH / apart(train, "contrast", flags)[-1]["samples_per_s"],
        lambda _: apart(_lightly, folder, workers, setup.device),
    )
    notes = {"step": f"{BATCH} of {what}", "lightly's workers, the faster choice": workers}
    yield Comparison("MoCo v2 end to end, 32 px", "lightly", 1.5, ours, theirs, notes=notes)


def _lightly(folder: Path, workers: int, device: torch.device) -> float:
    from lightly.data import LightlyDataset
    from lightly.loss import NTXentLoss
    from lightly.models.modules import MoCoProjectionHead
    from lightly.models.utils import deactivate_requires_grad, update_momentum
    from lightly.transforms import MoCoV2Transform

    backbone = create_backbone(BACKBONE, 32, args=ARGS)[0]
    model = nn.Sequential(backbone, MoCoProjectionHead(backbone.num_features, backbone.num_features, 128)).to(device)
    deactivate_requires_grad(momentum_model := copy.deepcopy(model))
    criterion = NTXentLoss(temperature=0.2, memory_bank_size=(QUEUE, 128)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-4)
    pictures, gpu = LightlyDataset(str(folder), transform=MoCoV2Transform(input_size=32)), device.type == "cuda"
    # One long epoch, so that its workers never pause between two.
    sampler = torch.utils.data.RandomSampler(pictures, num_samples=100 * len(pictures))
    loader, began = DataLoader(pictures, BATCH, sampler=sampler, num_workers=workers, pin_memory=gpu), 0.0
    for step, (views, _, _) in enumerate(loader, 1):
        update_momentum(model, momentum_model, m=0.999)
        with torch.autocast("cuda", torch.bfloat16, enabled=gpu):
            query, key = (
                model(views[0].to(device, non_blocking=True)),
                momentum_model(views[1].to(device, non_blocking=True)),
            )
        criterion(query.float(), key.float()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == STEPS:
            began = now()
        if step == 2 * STEPS:
            break
    return (now() - began) / STEPS
