"""Several runs of train_contrast.py in one launch, since starting processes takes most of a test's time.

Each rank leaves a digest of its memory and its key encoder's parameters in the run's folder.
"""

import hashlib
import json
import os
import sys

from sharding import shard_on_a_cpu_mesh

import train_contrast
from common.run import Run

finish = Run.finish


def noted_finish(run, metrics):
    state = run._saver.state
    tensors = [*state["memory"].buffers()] if "memory" in state else []
    tensors += state["key_encoder"].parameters() if "key_encoder" in state else []
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in tensors)).hexdigest()
    (run.dir / f"shared-{run.accelerator.process_index}.txt").write_text(digest)
    finish(run, metrics)


Run.finish = noted_finish
if os.environ.get("SHARD"):
    shard_on_a_cpu_mesh()
for flags in json.loads(sys.argv[1]):
    train_contrast.main(flags)
