"""Settings, schedules, checkpoints, logs and the run. It knows no picture, sound, table or model.

It never calls the training step. docs/code.md is the map.
"""

import os

__version__ = "0.1.0"

# Set before the Hub libraries are imported: both report usage unless told otherwise.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
# On CUDA, transformers would fetch code from the Hub in the middle of a run, and fail where that is out of reach.
os.environ.setdefault("USE_HUB_KERNELS", "0")
