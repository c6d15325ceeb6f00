# SHIM
from recipes.asr.data import sung_words, tones, write_wav  # noqa: F401
