# SHIM
from recipes.asr.data import Buckets  # noqa: F401
