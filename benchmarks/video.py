"""The two costs of self-labelling beside the networks: assigning labels, and reading clips."""

import random
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from readers.clips import ClipSet
from readers.sources import read_source
from readers.video import VIDEO_EXTENSIONS
from train_av import Config, sinkhorn

from . import inputs
from .harness import Comparison, Setup, interleave, one_thread, timed


def labelling(setup: Setup) -> Iterator[Comparison]:
    videos, clusters, generator = 20_000, 309, torch.Generator().manual_seed(0)
    # Picture and sound both favour a video's class, and some classes are more common than others.
    classes = torch.rand(clusters, generator=generator).add(0.5).multinomial(videos, True, generator=generator)
    logits = torch.randn(2, videos, clusters, generator=generator) + 4 * F.one_hot(classes, clusters)
    log_p = logits.double().log_softmax(dim=2).sum(dim=0).to(setup.device)
    mass, labels = log_p.new_full((clusters,), 1 / clusters), {}

    def ours() -> None:
        labels["ours"] = sinkhorn(log_p, mass, 20)[0]

    def theirs() -> None:
        labels["theirs"] = _plain_sinkhorn(log_p, mass, 20)

    times = interleave(setup.rounds or 3, timed(ours), timed(theirs, warm=log_p.is_cuda))
    notes = {"equal labels": (labels["ours"] == labels["theirs"]).double().mean().item()}
    yield Comparison("Sinkhorn, 20,000 x 309", "plain float64 iteration", 10, times[0], times[1], notes=notes)


def _plain_sinkhorn(log_p: Tensor, mass: Tensor, sharpness: float) -> Tensor:
    kernel, beta = (sharpness / 2 * log_p).exp(), log_p.new_full((len(log_p),), 1 / len(log_p))
    for iteration in range(2000):
        alpha = mass / (beta @ kernel)
        before, beta = beta, 1 / (len(log_p) * (kernel @ alpha))
        if iteration % 10 == 0 and (before / beta - 1).abs().sum() <= 0.1:
            break
    return (kernel * alpha).argmax(dim=1)


def clips(setup: Setup) -> Iterator[Comparison]:
    """SeLaVi's clip: 30 frames at 112 px, and a second of sound at 24 kHz."""
    cfg, path = Config(), inputs.write_film(setup.scratch / "film/film.mp4")
    ours = ClipSet(read_source(str(path), VIDEO_EXTENSIONS), cfg.clip, cfg.augment)
    with one_thread():
        times = interleave(setup.rounds or 7, timed(lambda: ours[0], 5), timed(lambda: _plain_clip(path), 5))
    against, notes = "converting at full size and decoding all the sound", {"file": "H.264, a key frame every 2 s"}
    yield Comparison("One-second clip from a 10 s 360p file", against, 6, times[0], times[1], notes=notes)


def _plain_clip(path: Path) -> tuple[Tensor, Tensor]:
    start, frames = random.uniform(0, 9), []
    with av.open(str(path)) as container:
        video = container.streams.video[0]
        video.codec_context.thread_count = 1
        container.seek(int(start * av.time_base))
        for frame in container.decode(video):
            if frame.time >= start:
                frames.append(frame.reformat(format="rgb24", threads=1).to_ndarray())
            if len(frames) == 30:
                break
    x, side = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2).float(), random.randint(128, 160)
    x = F.interpolate(x, (side, side * x.shape[3] // x.shape[2]), mode="bilinear")
    top, left = (random.randint(0, length - 112) for length in x.shape[2:])
    with av.open(str(path)) as container:
        resampler = av.AudioResampler("s16", "mono", 24_000)
        pieces = [piece.to_ndarray()[0] for sound in container.decode(audio=0) for piece in resampler.resample(sound)]
    wave = np.concatenate(pieces)[round(start * 24_000) :][:24_000]
    return x[..., top : top + 112, left : left + 112].contiguous(), torch.from_numpy(wave).float()
