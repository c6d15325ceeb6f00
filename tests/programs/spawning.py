"""The script named first, with loader workers started as on macOS and Windows. It says how many there were."""

import multiprocessing
import runpy
import sys

start, started = multiprocessing.process.BaseProcess.start, []
multiprocessing.process.BaseProcess.start = lambda process: started.append(process) or start(process)
multiprocessing.set_start_method("spawn", force=True)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
print(f"started {len(started)} workers")
