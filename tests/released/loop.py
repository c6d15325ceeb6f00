"""The loop that release 0dc087b told people to copy. Never edit it."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch

from common.config import RunConfig, parse, setting
from common.errors import exit_on_error
from common.hardware import make_accelerator
from common.outputs import write_export
from common.ranks import gather_rows, on_main, sum_over_ranks
from common.run import Run
from common.schedules import set_lr, warmup_cosine
from common.state import weights


@dataclass
class Config(RunConfig):
    width: int = setting(32, "Hidden units", low=1)


class Sine:
    def __len__(self):
        return 256

    def __getitem__(self, index):
        x = torch.tensor([index / 40 - 3.2])
        return {"x": x, "y": x.sin()}


@torch.no_grad()
def evaluate(run, model):
    batches = []
    for batch in run.batches(Sine()):
        error = (model(batch["x"]) - batch["y"]).abs()
        batches.append({"index": batch["index"].cpu(), "error": error.cpu()})
    return {"error": gather_rows(batches)["error"].mean().item()}


with exit_on_error():
    cfg = parse(Config)
    with Run(cfg, accelerator := make_accelerator(cfg)) as run:
        run.plan(Sine(), metric="error", higher_is_better=False)
        model = torch.nn.Sequential(torch.nn.Linear(1, cfg.width), torch.nn.Tanh(), torch.nn.Linear(cfg.width, 1))
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
        run.restore(model=model, optimizer=optimizer)
        if run.finished:
            raise SystemExit
        if run.needs_evaluation:
            run.report(evaluate(run, model))

        for micro_batches in run.steps():
            set_lr(optimizer, lr := warmup_cosine(run.step, run.total_steps, 10, cfg.lr))
            total = 0
            for batch in micro_batches:
                with nullcontext() if batch is micro_batches[-1] else accelerator.no_sync(model):
                    loss = (model(batch["x"]) - batch["y"]).square().sum() / cfg.batch_size
                    accelerator.backward(loss * accelerator.num_processes)  # DDP averages the ranks
                total += loss.detach()
            total = sum_over_ranks(total)
            run.guard(optimizer, total, accelerator.clip_grad_norm_(model.parameters(), 1.0))
            optimizer.step()  # does nothing if the loss or its gradient is not finite
            optimizer.zero_grad()
            run.advance(loss=total, lr=lr)
            if run.needs_evaluation:
                run.report(evaluate(run, model))
            run.checkpoint()

        run.load_best()
        trained = weights(model)
        on_main(lambda: write_export(run.dir / "model", {"width": cfg.width}, trained))
        run.finish(evaluate(run, model))
