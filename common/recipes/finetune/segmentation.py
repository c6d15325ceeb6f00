"""Scoring and saving a segmenter's masks, each at its picture's own size."""

import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.batches import Batch
from ...data.samples import Sample
from ...errors import UsageError
from ...media.images import ImageSet
from ...ranks import on_main
from ...run import Run
from ...run.outputs import write_predictions
from ._figures import class_table, overlays
from ._legend import IGNORED
from ._mask_files import write_mask
from ._whole_pictures import WholeView, segment
from .masks import MaskSet

_FOLDER, _MARK = "predicted_masks", ".plainloop.masks"


def count_pixels(run: Run, model: Any, network: Any, samples: Sequence[Sample]) -> Tensor:
    """[pictures, 3, classes]: the pixels that are right, that are predicted, and that are there. None is ignored.

    `network` is the script's `Segmenter`, and `model` the same as Accelerate has prepared it.
    """
    blueprint, legend = network.card.blueprint, network.legend

    def count(batch: Batch) -> dict[str, Tensor]:
        predicted = segment(model, blueprint, batch["pixels"], batch["host"][0].tolist())[0].cpu()
        true = batch["mask"][0].cpu().long()
        predicted, true = predicted[true != IGNORED], true[true != IGNORED]
        counts = [x.bincount(minlength=len(legend.names)) for x in (true[true == predicted], predicted, true)]
        return {"counts": torch.stack(counts)[None]}

    return run.collect(MaskSet(samples, WholeView(blueprint.image_size), legend), count, batch_size=1)["counts"]


def show_masks(run: Run, network: Any, samples: Sequence[Sample], counts: Tensor) -> None:
    """Add the figures of a segmentation to the report. `network` must not be prepared: one rank runs it alone."""
    run.illustrate(lambda: overlays(network, samples, run.accelerator.device))
    run.illustrate(lambda: class_table(network.legend, counts.sum(dim=0)))


def predict_masks(run: Run, network: Any, samples: Sequence[Sample]) -> None:
    """A PNG for each picture, and predictions.csv, which names them."""
    blueprint, legend, folder = network.card.blueprint, network.legend, run.predictions_dir.absolute() / _FOLDER
    on_main(lambda: _claim(folder))
    paths, numbers = [folder / name for name in _file_names(samples)], np.array(legend.numbers)

    def save(batch: Batch) -> dict[str, Tensor]:
        classes, embedding = segment(network, blueprint, batch["pixels"], batch["host"][0].tolist())
        if (index := int(batch["index"][0])) >= 0:  # not a stand-in
            write_mask(paths[index], numbers[classes.cpu().numpy()], legend.palette)
        return {"embedding": embedding}

    rows = run.collect(ImageSet(samples, WholeView(blueprint.image_size)), save, batch_size=1)
    read = rows["index"].tolist()
    files, masks = [samples[i].file for i in read], [str(paths[i]) for i in read]
    on_main(lambda: write_predictions(run.predictions_dir, files, rows["embedding"], mask=masks))


def _claim(folder: Path) -> None:
    if folder.exists() and not (folder / _MARK).exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} holds files of its own. Choose another --predict_to.")
    folder.mkdir(exist_ok=True)
    (folder / _MARK).touch()


def _file_names(samples: Sequence[Sample]) -> list[str]:
    """As the pictures are named within their source, but never leading out of the folder, and never twice."""
    names, taken = [], set[str]()
    for sample in samples:
        parts = [
            re.sub(r'[<>:"|?*\x00-\x1f]', "_", part) for part in PurePosixPath(sample.name.replace("\\", "/")).parts
        ]
        stem, suffix = os.path.splitext("/".join(part for part in parts if part.strip("./")))
        stem += suffix if "#" in suffix else ""  # a row of a table
        name, number = f"{stem}.png", 1
        while name.lower() in taken:
            number += 1
            name = f"{stem}-{number}.png"
        taken.add(name.lower())
        names.append(name)
    return names
