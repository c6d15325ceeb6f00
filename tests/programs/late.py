"""One rank comes late to `prepare`, and then works alone for long. Every limit but that for work is one second."""

import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from common import ranks
from common.config import RunConfig
from common.hardware import make_accelerator

new_group = dist.new_group
dist.new_group = lambda timeout, **options: new_group(timeout=timeout / 3600, **options)
accelerator = make_accelerator(RunConfig(output_dir=sys.argv[1]))
dist.barrier()
ranks.gather_objects(None)
dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=1))  # as NCCL's
time.sleep(2.5 * accelerator.process_index)
accelerator.prepare(torch.nn.Linear(1, 1))
ranks.on_main(lambda: time.sleep(2.5))
print("went on")
ranks.end_together()
