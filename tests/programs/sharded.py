"""The script named first, with its model sharded over a CPU mesh."""

import runpy
import sys

from sharding import shard_on_a_cpu_mesh

shard_on_a_cpu_mesh()
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
