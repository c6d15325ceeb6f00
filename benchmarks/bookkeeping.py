"""What `Run` adds to a loop: seeding, stop requests, the non-finite guard and logging."""

import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

from common.config import RunConfig
from common.hardware import make_accelerator
from common.run import Run, Shuffled
from common.schedules import set_lr, warmup_cosine

from .harness import Comparison, Setup, apart, now

BATCH, STEP_SECONDS, BLOCK = 32, 0.05, 20


class _Noise(torch.utils.data.Dataset[dict[str, Any]]):
    def __init__(self) -> None:
        self.rows = torch.randn(4096, 512)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"x": self.rows[index]}


def bookkeeping(setup: Setup) -> Iterator[Comparison]:
    ours, theirs = apart(_measure, setup.rounds or 11)
    notes = {"step": f"{BATCH} samples, 8 weight tensors, a logged row every {BLOCK} steps"}
    yield Comparison("Bookkeeping", "a bare PyTorch loop", 1.02, ours, theirs, at_most=True, notes=notes)


def _measure(rounds: int) -> tuple[list[float], list[float]]:
    """The two loops alternate step by step, because a shared machine drifts by more than 2% within a second."""
    with tempfile.TemporaryDirectory() as out:
        cfg = RunConfig(output_dir=out, batch_size=BATCH, max_steps=10**6, workers=0, log_every=BLOCK, eval_every=0)
        with Run(cfg, accelerator := make_accelerator(cfg, accumulate=True)) as run:
            data, device = _Noise(), accelerator.device
            layers = [part for _ in range(4) for part in (nn.Linear(512, 512), nn.GELU())]
            plain_model = nn.Sequential(*layers).to(device)
            plain_optimizer = torch.optim.AdamW(plain_model.parameters(), fused=True)
            model, optimizer = accelerator.prepare(plain_model, plain_optimizer)
            run.start(Shuffled(data), metric="none", state={"model": model, "optimizer": optimizer})
            steps, copies = run.steps(), 1
            loader = iter(
                DataLoader(
                    data, BATCH, sampler=RandomSampler(data, num_samples=10**7), pin_memory=device.type == "cuda"
                )
            )

            def bare() -> None:
                x = next(loader)["x"].to(device, non_blocking=True)
                plain_model(x.repeat(copies, 1)).square().mean().backward()
                plain_optimizer.step()
                plain_optimizer.zero_grad()

            def kept() -> None:
                (batch,) = next(steps)
                set_lr(optimizer, lr := warmup_cosine(run.step, run.total_steps, 0, 1e-5))
                with accelerator.accumulate(model):
                    loss = model(batch["x"].repeat(copies, 1)).square().mean()
                    accelerator.backward(loss)
                run.guard(optimizer, loss, nn.utils.get_total_norm([p.grad for p in model.parameters()]))
                optimizer.step()
                optimizer.zero_grad()
                run.advance(loss=loss, lr=lr)
                run.checkpoint()

            def seconds(step: Any) -> float:
                began = now()
                step()
                return now() - began

            kept()
            for _ in range(6):  # as many copies of the batch as make a step take 50 ms
                copies = max(1, round(copies * STEP_SECONDS / min(seconds(bare) for _ in range(3))))
            blocks = torch.tensor([[seconds(kept), seconds(bare)] for _ in range(rounds * BLOCK)])
    ours, theirs = blocks.unflatten(0, (rounds, BLOCK)).mean(dim=1).T.tolist()
    return ours, theirs
