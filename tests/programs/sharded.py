"""The script named first, with its model sharded over a CPU mesh."""

import runpy
import sys
from contextlib import nullcontext

from accelerate import Accelerator
from sharding import shard_on_a_cpu_mesh

from common import hardware

make_accelerator = hardware.make_accelerator


def sharding_accelerator(cfg, **options):
    accelerator = make_accelerator(cfg, **options)
    Accelerator.is_fsdp2 = True
    Accelerator.no_sync = lambda *_: nullcontext()
    return accelerator


hardware.make_accelerator = sharding_accelerator
shard_on_a_cpu_mesh()
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
