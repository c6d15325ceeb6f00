"""Generated "speech" for the demo: each letter is a tone, and so is the space."""

import wave
from pathlib import Path

import numpy as np

from common.files import replacing, write_csv

_RATE, _WORDS = 16_000, ("do", "re", "mi", "fa", "so", "la", "ti")
_HERTZ = {letter: 400 + 300 * i for i, letter in enumerate(sorted(set(" ".join(_WORDS))))}


def tones(text: str, rng: np.random.RandomState) -> np.ndarray:
    parts = []
    for letter in f"_{text}_":
        t = np.arange(rng.randint(1200, 2000)) / _RATE
        parts.append(np.sin(2 * np.pi * _HERTZ.get(letter, 0) * t) * rng.uniform(0.3, 0.6))  # "_" is silent
    sound = np.concatenate(parts)
    return sound + 0.02 * rng.randn(len(sound))


def write_wav(path: Path, sound: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary, wave.open(str(temporary), "wb") as file:
        file.setparams((1, 2, _RATE, 0, "NONE", ""))
        file.writeframes((32767 * sound).astype("<i2").tobytes())


def sung_words(folder: Path, train: int = 240, val: int = 40) -> None:
    """train/ and val/, each with WAV files and a metadata.csv."""
    rng = np.random.RandomState(0)
    for split, count in [("train", train), ("val", val)]:
        rows = [(f"{i}.wav", " ".join(rng.choice(_WORDS, rng.randint(1, 5)))) for i in range(count)]
        for name, text in rows:
            write_wav(folder / split / name, tones(text, rng))
        write_csv(folder / split / "metadata.csv", ["file_name", "text"], rows)
