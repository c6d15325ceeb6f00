"""What the training scripts share: position, files and data. It never calls the training step."""

import os

__version__ = "0.1.0"

# Set before the Hub libraries are imported: both report usage unless told otherwise.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
