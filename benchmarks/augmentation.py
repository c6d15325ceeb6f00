"""From a picture to a batch of normalised views, on one thread and without the device."""

import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import default_collate

from common.hardware import keep_freed_memory
from common.loader import Decoder
from readers.augment import to_tensor
from readers.images import IMAGE_EXTENSIONS, ImageSet
from readers.sources import read_source
from recipes.reiqa import DISTORTIONS, QualityPairs, distort
from recipes.vision.models import IMAGENET_MEAN, IMAGENET_STD, Normalize
from train_contrast import Config, Views

from . import inputs
from .harness import Comparison, Setup, apart, interleave, one_thread, peer, timed


def two_views(setup: Setup) -> Iterator[Comparison]:
    """MoCo v2's augmentation. Our side includes seeding each sample, as in a run."""
    peer("lightly")
    (photos, large), (thumbnails, small) = inputs.photos(setup), inputs.thumbnails(setup)
    cases = [
        ("JPEG to 224 px", photos, large, 224, 64, False, 2),
        ("JPEG to 32 px", thumbnails, small, 32, 256, False, 3.5),
        ("decoded 32 px", thumbnails, small, 32, 256, True, 10),
    ]
    for name, folder, what, size, count, decoded, target in cases:
        ours, theirs = apart(_compare_views, folder, size, count, decoded, setup.rounds or 9)
        yield Comparison(f"Two views, {name}", "lightly", target, ours, theirs, notes={"batch": f"{count} {what}"})


def _compare_views(folder: Path, size: int, count: int, decoded: bool, rounds: int) -> list[list[float]]:
    keep_freed_memory()  # as in a run; here it serves both sides
    theirs = _their_views(folder, peer("lightly.transforms").MoCoV2Transform(input_size=size), count, decoded)
    with one_thread():
        return interleave(rounds, timed(_our_views(folder, size, count, decoded)), timed(theirs))


def _our_views(folder: Path, size: int, count: int, decoded: bool) -> Callable[[], object]:
    views, normalize = Views(Config(method="mocov2", image_size=size)), Normalize(IMAGENET_MEAN, IMAGENET_STD)
    samples = read_source(str(folder), IMAGE_EXTENSIONS)[:count]
    kept = ImageSet(samples, views, min_side=views.min_side)  # a data set keeps the thumbnails that it has decoded

    def batch() -> object:
        pictures = kept if decoded else ImageSet(samples, views, min_side=views.min_side)
        loaded, _ = Decoder(pictures, substitute=True)[[(index, random.getrandbits(32)) for index in range(count)]]
        return [normalize(x) for x in views.finish(loaded or {})]

    return batch


def _their_views(folder: Path, transform: Any, count: int, decoded: bool) -> Callable[[], object]:
    files = [sample.file for sample in read_source(str(folder), IMAGE_EXTENSIONS)[:count]]
    kept = [Image.open(file).convert("RGB") for file in files]
    return lambda: default_collate(
        [transform(image) for image in (kept if decoded else (Image.open(file).convert("RGB") for file in files))]
    )


def quality_pairs(setup: Setup) -> Iterator[Comparison]:
    """Both sides use our distortions, so this measures only what is saved by not touching the whole picture."""
    for size, patch in [((1024, 768), 160), ((512, 512), 160), ((512, 512), 64)]:
        folder = inputs.cut_photos(setup.scratch / f"photos-{size[0]}", 2, size)
        ours, theirs = apart(_compare_pairs, folder, patch, setup.rounds or 5)
        work = f"Re-IQA sample, {patch} px patches of a {size[0]}x{size[1]} photo"
        yield Comparison(work, "distorting the whole photo", 4, ours, theirs)


def _compare_pairs(folder: Path, patch: int, rounds: int) -> list[list[float]]:
    keep_freed_memory()
    pictures = [Image.open(file).convert("RGB") for file in sorted(folder.rglob("*.jpg"))]
    pairs = QualityPairs(patch, copies=11, scales=2)
    with one_thread():
        return interleave(rounds, *(_equal_draws(f, pairs, pictures) for f in (QualityPairs.__call__, _whole_picture)))


def _equal_draws(sample: Any, pairs: QualityPairs, pictures: Sequence[Image.Image]) -> Callable[[int], float]:
    """Distortions differ a hundredfold in cost, so in each round both sides get the same 11 kinds."""

    def contestant(number: int) -> float:
        kinds = random.Random(number).sample(list(DISTORTIONS), pairs.copies)
        with mock.patch.object(random, "sample", return_value=kinds):
            return timed(lambda: [sample(pairs, picture) for picture in pictures], warm=False)(number) / len(pictures)

    return contestant


def _whole_picture(pairs: QualityPairs, image: Image.Image) -> list[torch.Tensor]:
    p, pixels, patches = pairs.size, to_tensor(image), []
    kinds = random.sample(list(DISTORTIONS), pairs.copies)
    stack = torch.stack([pixels, *(distort(pixels, kind, random.randrange(5)) for kind in kinds)])
    for scale in range(pairs.scales):
        if scale:
            halved = F.interpolate(stack.float(), scale_factor=0.5, mode="bicubic", align_corners=True)
            stack = halved.round_().clamp_(0, 255).to(torch.uint8)
        y, x = pairs.offset()
        square = pairs.square(stack, p + max(y, x))
        patches += [square[..., :p, :p].clone(), square[..., y : y + p, x : x + p].clone()]
    return patches
