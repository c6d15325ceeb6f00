"""Accelerate substitutes DDP for FSDP on a CPU. This makes `prepare` shard there as it would on GPUs."""

from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def _prepare(accelerator, model, optimizer):
    mesh = init_device_mesh("cpu", (accelerator.num_processes,))
    names = {parameter: name for name, parameter in model.named_parameters()}
    for parameter in names:  # under real FSDP, the scripts leave out channels-last themselves
        parameter.data = parameter.data.contiguous()
    blocks = [part for part in model.modules() if type(part).__name__ in model._no_split_modules]
    for part in [*reversed(blocks), model]:
        fully_shard(part, mesh=mesh)
    for group in optimizer.param_groups:
        group["params"] = [model.get_parameter(names[parameter]) for parameter in group["params"]]
    return model, optimizer


def shard_on_a_cpu_mesh():
    Accelerator.prepare = _prepare
