"""train_distill.py, noting each rank's samples. With SHARD set, its model is sharded over a CPU mesh."""

import json
import os

import train_distill
from common.run import Run

steps, build_model = Run.steps, train_distill.build_model


def noted_steps(run):
    for micro_batches in steps(run):
        indices = [index for batch in micro_batches for index in batch["index"].tolist()]
        with (run.dir / f"seen-{run.accelerator.process_index}.jsonl").open("a") as file:
            file.write(json.dumps([run.step, indices]) + "\n")
        yield micro_batches


def sharded_model(cfg, run, teachers):
    """Accelerate would substitute DDP on a CPU, so this shards by hand and keeps it from wrapping."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, mesh = build_model(cfg, run, teachers), init_device_mesh("cpu", (run.accelerator.num_processes,))
    for part in [*model.student.blocks, model]:
        fully_shard(part, mesh=mesh)
    run.accelerator.prepare = lambda *objects: objects
    return model


Run.steps = noted_steps
if os.environ.get("SHARD"):
    train_distill.build_model = sharded_model
train_distill.main()
