# SHIM: annotate with `Run`, imported under TYPE_CHECKING.
from typing import Any

Position = Any
