"""What the benchmarks read: the real data sets if they are there, otherwise files made from scikit-learn's photos."""

import random
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from readers.images import IMAGE_EXTENSIONS
from readers.sources import read_source

from .harness import Setup


@cache
def _sample_photos() -> list[Image.Image]:
    from sklearn.datasets import load_sample_images

    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def cut_photos(folder: Path, count: int, size: tuple[int, int]) -> Path:
    """JPEG files in two class folders: random cuts of two photos."""
    rng = random.Random(0)
    for number in range(0 if folder.exists() else count):
        photo, share = _sample_photos()[number % 2], rng.uniform(0.5, 1)
        left, top = (rng.uniform(0, 1 - share) * side for side in photo.size)
        box = left, top, left + share * photo.width, top + share * photo.height
        (folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        photo.resize(size, box=box).save(folder / str(number % 2) / f"{number}.jpg", quality=90)
    return folder


def add_masks(folder: Path) -> Path:
    """Beside each photo, a mask of three classes: its dark, middle and light parts."""
    for file in folder.rglob("*.jpg"):
        Image.open(file).convert("L").point(lambda value: value // 86).save(file.with_name(f"{file.stem}_mask.png"))
    return folder


def photos(setup: Setup) -> tuple[Path, str]:
    """A folder of photos about 320 px wide, and what they are."""
    if real := setup.real("flowers"):
        return real / "train", "flower photos"
    return cut_photos(setup.scratch / "photos", 256, (320, 240)), "generated 320x240 photos"


def thumbnails(setup: Setup, count: int = 4096) -> tuple[Path, str]:
    """A folder of 32 px JPEG files, and what they are."""
    folder, real = setup.scratch / "thumbnails", setup.real("cifar10")
    if not real:
        return cut_photos(folder, count, (32, 32)), "generated thumbnails"
    for number, sample in enumerate([] if folder.exists() else read_source(str(real), IMAGE_EXTENSIONS)[:count]):
        (folder / str(sample.label)).mkdir(parents=True, exist_ok=True)
        (folder / str(sample.label) / f"{number}.jpg").write_bytes(sample.open().read())
    return folder, "CIFAR-10 as JPEG files"


def write_film(path: Path, seconds: int = 10, size: tuple[int, int] = (640, 360), key_every: int = 60) -> Path:
    """A pan over a photo: H.264 at 30 frames a second, with stereo AAC at 44.1 kHz."""
    import av

    photo = np.asarray(_sample_photos()[0].resize((size[0] + 30 * seconds, size[1])))
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        video = container.add_stream("libx264", rate=30, width=size[0], height=size[1])
        video.codec_context.gop_size = key_every
        audio = container.add_stream("aac", rate=44_100, layout="stereo")
        packets = []
        for left in range(30 * seconds):
            packets += video.encode(av.VideoFrame.from_ndarray(photo[:, left : left + size[0]].copy()))
        noise = 0.1 * np.random.RandomState(0).randn(2, 44_100 * seconds).astype(np.float32)
        sound = av.AudioFrame.from_ndarray(noise, format="fltp", layout="stereo")
        sound.sample_rate, sound.pts = 44_100, 0
        packets += [*video.encode(), *audio.encode(sound), *audio.encode()]
        container.mux(sorted(packets, key=lambda packet: float((packet.dts or 0) * (packet.time_base or 0))))
    return path


def speech(setup: Setup) -> tuple[Path, str]:
    """A folder of recordings with a metadata.csv, and what they are."""
    from recipes.asr.data import sung_words

    if real := setup.real("an4"):
        return real / "train", "AN4"
    if not (setup.scratch / "speech").exists():
        sung_words(setup.scratch / "speech", train=1000, val=2)
    return setup.scratch / "speech/train", "generated tones"


def untrained_wav2vec2(folder: Path) -> Path:
    """wav2vec2-base's architecture. Its speed does not depend on its weights, so nothing is downloaded."""
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=False).save_pretrained(folder)
    return folder


SPEECH_KINDS = ("wav2vec2", "hubert", "wavlm", "data2vec-audio", "wav2vec2-conformer", "wav2vec2-bert")


def untrained_recogniser(folder: Path, kind: str) -> Path:
    """A tiny one of the `SPEECH_KINDS`, without a head."""
    import transformers

    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    stem = {"conv_dim": (8, 8), "conv_kernel": (80, 9), "conv_stride": (40, 8), "num_conv_pos_embeddings": 4}
    spectrogram = kind == "wav2vec2-bert"
    config = transformers.AutoConfig.for_model(kind, **sizes, **({} if spectrogram else stem))
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    extractor = transformers.SeamlessM4TFeatureExtractor if spectrogram else transformers.Wav2Vec2FeatureExtractor
    extractor().save_pretrained(folder)
    return folder


def untrained_teacher(folder: Path, name: str) -> Path:
    import timm

    timm.models._hub.save_for_hf(timm.create_model(name, num_classes=0), folder, safe_serialization=True)
    return folder
