"""Accelerate substitutes DDP for FSDP on a CPU. This lets its own FSDP2 `prepare` run there instead."""

import os

import torch.distributed as dist
from accelerate import DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh

# What `accelerate launch` sets after the default answers to `accelerate config`.
LAUNCHED = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "2",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
}


def shard_on_a_cpu_mesh():
    initialise, fully_shard = AcceleratorState.__init__, fsdp.fully_shard

    def as_on_gpus(state, *args, **options):
        initialise(state, *args, **options)
        if plugin := options.get("fsdp_plugin"):
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = plugin
            if state.mixed_precision != "no":
                plugin.set_mixed_precision(state.mixed_precision)

    def on_the_mesh(module, **options):
        return fully_shard(module, **options | {"mesh": init_device_mesh("cpu", (dist.get_world_size(),))})

    os.environ.update(LAUNCHED)
    AcceleratorState.__init__, fsdp.fully_shard = as_on_gpus, on_the_mesh
