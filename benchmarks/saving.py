"""How long a save of 100M parameters and their AdamW state holds up training."""

import tempfile
from collections.abc import Iterator
from statistics import median
from typing import Any

import torch
from torch import nn

from common.config import RunConfig
from common.hardware import make_accelerator
from common.run import Run, Shuffled
from common.run.saver import wait_for_background

from .harness import Comparison, Setup, apart, now


def saving(setup: Setup) -> Iterator[Comparison]:
    blocked, whole, lost = apart(measure, setup.rounds or 5)
    notes = {"training time lost to sharing the cores with the writer": f"{median(lost):.2f} s"}
    yield Comparison("A save of 100M parameters", "waiting for all of it", 0.2, blocked, whole, True, notes)


def measure(rounds: int) -> tuple[list[float], list[float], list[float]]:
    """In each round, one save is waited for, and the next runs beside a fixed amount of arithmetic."""
    samples: Any = [{"x": 0}]
    with tempfile.TemporaryDirectory() as out:
        cfg = RunConfig(output_dir=out, batch_size=1, max_steps=10**6, workers=0, save_every=1, keep=1)
        with Run(cfg, accelerator := make_accelerator(cfg)) as run:
            model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(96))).to(accelerator.device)
            optimizer, x = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(256, 1024)
            run.start(Shuffled(samples), metric="none", state={"model": model, "optimizer": optimizer})
            steps = run.steps()

            def train() -> float:
                began = now()
                for _ in range(3):
                    model(x.to(accelerator.device)).square().mean().backward()
                    optimizer.step()
                    optimizer.zero_grad()
                return now() - began

            def save(wait: bool) -> float:
                next(steps)
                run.advance(lr=0)
                began = now()
                run.checkpoint()
                if wait:
                    wait_for_background()
                return now() - began

            blocked, whole, lost = [], [], []
            train()
            for _ in range(rounds):
                whole.append(save(wait=True))
                alone = train()
                blocked.append(save(wait=False))
                lost.append(train() - alone)
                wait_for_background()
    return blocked, whole, lost
