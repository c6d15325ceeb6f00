"""Embedding a set of pictures on all ranks, and scoring or saving the result."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor

from ..data.samples import Sample
from ..media.images import ImageSet
from ..run import Run
from .export import centre_crop
from .probes import knn_top1, linear_top1

# From uint8 [images, 3, height, width] to [images, channels].
Embedder = Callable[[Tensor], Tensor]


@dataclass
class CentreCrops:
    """The evaluation view of a picture, at each size that a model wants."""

    sizes: Sequence[int]

    def __call__(self, image: Image.Image) -> dict[str, Any]:
        return {"pixels": {size: centre_crop(image, size) for size in set(self.sizes)}}


def embed(
    run: Run, embedder: Embedder, size: int, samples: Sequence[Sample], classes: Sequence[str] = ()
) -> dict[str, Tensor]:
    """`index`, `label` and `embedding` of each readable sample, on the CPU of every rank."""
    pictures = ImageSet(samples, CentreCrops([size]), classes)
    return run.collect(pictures, lambda batch: {"embedding": embedder(batch["pixels"][size]).float()})


def probe(
    run: Run, known: Mapping[str, Tensor], val: Mapping[str, Tensor], column: str = "embedding", linear: bool = False
) -> dict[str, float]:
    """`knn_top1` and, if asked, `linear_top1`, for rows such as those of `embed`."""
    device = run.accelerator.device
    data = known[column].to(device).float(), known["label"], val[column].to(device).float(), val["label"]
    return {"knn_top1": knn_top1(*data)} | ({"linear_top1": linear_top1(*data)} if linear else {})
