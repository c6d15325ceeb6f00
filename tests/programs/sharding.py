"""Accelerate substitutes DDP for FSDP on a CPU, so this shards a recipe's model by hand."""

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def shard_on_a_cpu_mesh(script):
    build_model = script.build_model

    def sharded_model(cfg, run, *more):
        model, mesh = build_model(cfg, run, *more), init_device_mesh("cpu", (run.accelerator.num_processes,))
        blocks = [part for part in model.modules() if type(part).__name__ in model._no_split_modules]
        for part in [*reversed(blocks), model]:
            fully_shard(part, mesh=mesh)
        run.accelerator.prepare = lambda *objects: objects
        return model

    script.build_model = sharded_model
