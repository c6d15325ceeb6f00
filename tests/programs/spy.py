"""train_distill.py, noting each rank's samples. With SHARD set, its model is sharded over a CPU mesh."""

import json
import os

from sharding import shard_on_a_cpu_mesh

import train_distill
from common.run import Run

steps = Run.steps


def noted_steps(run):
    for micro_batches in steps(run):
        indices = [index for batch in micro_batches for index in batch["index"].tolist()]
        with (run.dir / f"seen-{run.accelerator.process_index}.jsonl").open("a") as file:
            file.write(json.dumps([run.step, indices]) + "\n")
        yield micro_batches


Run.steps = noted_steps
if os.environ.get("SHARD"):
    shard_on_a_cpu_mesh()
train_distill.main()
