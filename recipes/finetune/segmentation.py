"""Pictures with masks: as data sets, through a segmenter at their own size, and into predictions and the report.

A `model` here is the script's `Segmenter`, prepared or not.
"""

import io
import math
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageColor, ImageDraw, ImageEnhance, ImageOps
from torch import Tensor

from common.checkpoint import stored_settings
from common.config import RunConfig
from common.errors import Unreadable, UsageError
from common.orders import Batch
from common.ranks import on_main
from common.run import Run, outputs, report
from readers.augment import to_tensor
from readers.images import ImageSet
from readers.samples import Memory, Sample
from readers.splits import Splits, facts_about_masks, fingerprint, having, spread
from recipes.finetune.class_file import find_class_file
from recipes.finetune.legend import IGNORED, Legend, misfit, survey, write_mask
from recipes.vision.figures import as_image, picture
from recipes.vision.models import Blueprint

# Data

_LEGEND, _CONTENTS = "classes or ignored values", "pixels in its masks"  # among the facts about the training data


@dataclass(frozen=True, kw_only=True)
class MaskedSplits(Splits):
    legend: Legend
    shares: list[float]  # of the training pixels, for each class
    missing: dict[str, str]  # the pictures that were left out, for `Run.skip`
    contents: str | None  # a digest of the masks. A run that began without one has none

    @property
    def files(self) -> int:
        return super().files + len(self.missing)

    def fingerprints(self) -> tuple[dict[str, Any], dict[str, Any]]:
        train, val = (
            fingerprint(samples) | {"masks": facts_about_masks(samples)} for samples in (self.train, self.val)
        )
        train |= {"classes": len(self.classes), _LEGEND: asdict(self.legend)}
        return train | ({_CONTENTS: self.contents} if self.contents else {}), val


def with_masks(
    cfg: RunConfig, splits: Splits, class_file: str | None, ignore: Sequence[str], saved: Mapping[str, Any]
) -> MaskedSplits:
    """For training a segmenter: only the pictures that have a mask, and what the masks mean.

    `saved` is the facts about a resumed run's training data. An earlier release's run keeps the legend that it has had.
    """
    if splits.test and not having(splits.test, "mask"):  # as in most competitions
        splits = replace(splits, test=splits.test[:0], unused=splits.unused + splits.test)
    train, val, test = (having(samples, "mask") for samples in (splits.train, splits.val, splits.test))
    for name, kept, samples in [("training", train, splits.train), ("validation", val, splits.val)]:
        if not kept:
            raise UsageError(f"no {name} picture has a mask, such as {samples[0].file}. Check the names, or --masks.")
    stored = Legend(**saved[_LEGEND]) if _LEGEND in saved and _CONTENTS not in saved else None
    if stored:
        before = stored_settings(Path(cfg.output_dir, "checkpoints"))
        if list(ignore) != before["ignore"] or Path(class_file or "").name != Path(before["classes"] or "").name:
            raise UsageError(f"the run in {cfg.output_dir} began with another --ignore or --classes. Start a new one.")
    file = Path(class_file) if class_file else None
    if not file and not stored:
        file = on_main(lambda: find_class_file(cfg.data, cfg.encoding))
    legend, shares, contents = on_main(lambda: survey(train, val, file, cfg.encoding, ignore, stored))
    unmasked = (having(samples, "mask", False) for samples in (splits.train, splits.val, splits.test))
    missing = {sample.file: "it has no mask" for samples in unmasked for sample in samples}
    own: Any = {"legend": legend, "shares": shares, "missing": missing, "contents": None if stored else contents}
    return MaskedSplits(train, val, legend.names, splits.unused, splits, test, **own)


@dataclass(frozen=True)
class MaskedCrop:
    """A square of `size` from a picture and its mask. At zoom 1 their short side is `image_size`, as in evaluation.

    Every second one shows a class that was drawn evenly from those in the mask, so that small things are seen often.
    """

    image_size: int
    size: int
    zoom: float
    flip: bool
    jitter: float

    def __call__(self, image: Image.Image, mask: np.ndarray) -> dict[str, Any]:
        side = max(1, round(min(image.size) * self.size / self.image_size * self.zoom ** random.uniform(-1, 1)))
        ranges = [(min(0, length - side), max(0, length - side)) for length in image.size]
        if random.random() < 0.5 and (point := _point_of_any_class(mask)):
            ranges = [(max(low, at - side + 1), min(high, at)) for (low, high), at in zip(ranges, point, strict=True)]
        left, top = (random.randint(*each) for each in ranges)
        box, size = (left, top, left + side, top + side), (self.size, self.size)
        # Pillow pads with 0, which is to mean "ignored".
        shifted = Image.fromarray(mask.astype(np.int32) - IGNORED).crop(box).resize(size, Image.Resampling.NEAREST)
        image = image.crop(box).resize(size, Image.Resampling.BICUBIC)
        if self.flip and random.random() < 0.5:
            image, shifted = ImageOps.mirror(image), ImageOps.mirror(shifted)
        if self.jitter:
            for change in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
                image = change(image).enhance(math.exp(random.uniform(-self.jitter, self.jitter)))
        return {"pixels": to_tensor(image), "label": torch.from_numpy(np.array(shifted)).long() + IGNORED}


def _point_of_any_class(mask: np.ndarray) -> tuple[int, int] | None:
    step = max(1, min(mask.shape) // 128)
    coarse = mask[::step, ::step]
    classes = np.unique(coarse[coarse != IGNORED]).tolist()
    if not classes:
        return None
    rows, columns = np.nonzero(coarse == random.choice(classes))
    chosen = random.randrange(len(rows))
    return step * int(columns[chosen]), step * int(rows[chosen])


class MaskSet:
    """Each item is `view(picture, mask)`, where the mask holds each pixel's class or IGNORED."""

    def __init__(self, samples: Sequence[Sample], view: Any, legend: Legend) -> None:
        self.samples, self._view, self._legend = samples, view, legend
        self._pictures = ImageSet(samples, _as_it_is)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample = self.samples[index]
        if not sample.mask:
            raise Unreadable(sample.file, "it has no mask")
        image = self._pictures[index]["image"]
        mask = self._legend.read(sample.mask, image.size)
        if mask.shape != (image.height, image.width):
            raise Unreadable(sample.mask.file, misfit(mask.shape[::-1], image.size))
        return self._view(image, mask)


def _as_it_is(image: Image.Image) -> dict[str, Any]:
    return {"image": image}


def shapes() -> list[Sample]:
    """The demo: a disc (1), a square (2) and a triangle (3), in any colours, on a blotchy background (0)."""
    rng, contents = random.Random(0), []
    for number in range(300):
        blotches = np.random.RandomState(number).randint(0, 110, (4, 5, 3), dtype=np.uint8)
        image, mask = Image.fromarray(blotches).resize((80, 64)), Image.new("L", (80, 64))
        for kind in rng.sample([1, 2, 3], 3):
            circle = rng.randint(12, 68), rng.randint(12, 52), rng.randint(10, 17)
            turn, colour = rng.uniform(0, 360), tuple(rng.randint(110, 255) for _ in range(3))
            corners = {1: 32, 2: 4, 3: 3}[kind]
            ImageDraw.Draw(image).regular_polygon(circle, corners, turn, colour)
            ImageDraw.Draw(mask).regular_polygon(circle, corners, turn, kind)
        for canvas in (image, mask):
            buffer = io.BytesIO()
            canvas.save(buffer, "PNG")
            contents.append(buffer.getvalue())
    store = Memory("shapes", contents)
    files = [Sample(f"{key}.png", store, None, None, len(content), key) for key, content in enumerate(contents)]
    for photo, its_mask in zip(files[::2], files[1::2], strict=True):
        photo.mask = its_mask
    return files[::2]


# Segmenting a picture of any size and shape

_OVERLAP = 1 / 3  # of neighbouring windows, at least
_AT_ONCE = 1 << 22  # logits at the picture's own size


@dataclass(frozen=True)
class WholeView:
    """The picture with its short side at `size`. Pictures differ in shape, so they come one at a time."""

    size: int

    def __call__(self, image: Image.Image, mask: np.ndarray | None = None) -> dict[str, Any]:
        width, height = (round(side * self.size / min(image.size)) for side in image.size)
        pixels = to_tensor(image.resize((width, height), Image.Resampling.BICUBIC))
        item = {"pixels": pixels, "host": torch.tensor([image.height, image.width])}
        return item if mask is None else item | {"mask": torch.from_numpy(mask)}


def segment(model: Any, blueprint: Blueprint, pixels: Tensor, size: list[int]) -> tuple[Tensor, Tensor]:
    """From uint8 [1, 3, height, width]: the class of each pixel at `size`, and the mean of the patch features."""
    tile = blueprint.tile
    if not tile:
        logits, features = model(pixels)
        return _best_class(logits.float(), size), features.float().mean(dim=(1, 2))
    # Overlapping windows along the long side. They make one pass, so that all ranks make equally many.
    dim = 2 if pixels.shape[2] > pixels.shape[3] else 3
    spare = pixels.shape[dim] - tile
    starts = np.linspace(0, spare, math.ceil(spare / (tile * (1 - _OVERLAP))) + 1).round().astype(int).tolist()
    windows, features = model(torch.cat([pixels.narrow(dim, start, tile) for start in starts]))
    logits = torch.zeros(1, windows.shape[1], *pixels.shape[2:], device=pixels.device)
    covered = torch.zeros_like(logits[:, :1])
    for start, window in zip(starts, windows, strict=True):
        logits.narrow(dim, start, tile).add_(window)
        covered.narrow(dim, start, tile).add_(1)
    return _best_class(logits / covered, size), features.float().mean(dim=(0, 1, 2))[None]


def _best_class(logits: Tensor, size: list[int]) -> Tensor:
    """Enlarged bilinearly, a strip of rows at a time: for a photo from a phone, all at once would take gigabytes."""
    (height, width), rows = size, logits[0].permute(1, 2, 0)  # [rows, columns, classes]
    places = ((torch.arange(height, device=rows.device) + 0.5) * (len(rows) / height) - 0.5).clamp(min=0)
    classes = torch.empty(size, dtype=torch.int16, device=rows.device)
    step = max(1, _AT_ONCE // (width * rows.shape[2]))
    for first in range(0, height, step):
        place = places[first : first + step]
        above = place.long()
        strip = rows[above].lerp(rows[(above + 1).clamp(max=len(rows) - 1)], place.frac()[:, None, None])
        strip = F.interpolate(strip.permute(2, 0, 1)[None], (len(place), width), mode="bilinear")
        classes[first : first + step] = strip[0].argmax(dim=0)
    return classes


def count_pixels(
    run: Run, model: Any, blueprint: Blueprint, legend: Legend, samples: Sequence[Sample]
) -> dict[str, Tensor]:
    """`counts` is [pictures, 3, classes]: the pixels that are right, predicted and there. None is ignored."""

    def count(batch: Batch) -> dict[str, Tensor]:
        predicted = segment(model, blueprint, batch["pixels"], batch["host"][0].tolist())[0].cpu()
        counts = torch.zeros(3, len(legend.names), dtype=torch.long)
        parts = (x.flatten().split(_AT_ONCE) for x in (predicted, batch["mask"][0].cpu()))
        for guess, true in zip(*parts, strict=True):
            guess, true = guess[true != IGNORED], true[true != IGNORED]
            counts += torch.stack([x.bincount(minlength=len(legend.names)) for x in (true[true == guess], guess, true)])
        return {"counts": counts[None]}

    return run.collect(MaskSet(samples, WholeView(blueprint.image_size), legend), count, batch_size=1)


def guessed(counts: Tensor) -> Tensor:
    """The `counts` of a model that gives every pixel the commonest class."""
    true = counts[:, 2]
    commonest = torch.arange(true.shape[1]) == true.sum(dim=0).argmax()
    return torch.stack([commonest * true, commonest * true.sum(dim=1, keepdim=True), true], dim=1)


# Predictions


def predict_masks(run: Run, model: Any, blueprint: Blueprint, legend: Legend, samples: Sequence[Sample]) -> None:
    """A PNG for each picture, and predictions.csv, which names them."""
    folder = run.prediction_path("predicted_masks")
    paths = [folder / name for name in outputs.file_names((sample.name for sample in samples), ".png")]
    numbers = np.array(legend.numbers, np.uint16)

    def save(batch: Batch) -> dict[str, Tensor]:
        classes, embedding = segment(model, blueprint, batch["pixels"], batch["host"][0].tolist())
        index = int(batch["index"][0])
        if index >= 0:  # not a stand-in
            write_mask(paths[index], numbers[classes.cpu().numpy()], legend.palette)
        return {"embedding": embedding}

    rows = run.collect(ImageSet(samples, WholeView(blueprint.image_size)), save, batch_size=1)
    read = rows["index"].tolist()
    files, masks = [samples[i].file for i in read], [str(paths[i]) for i in read]
    outputs.write_predictions(run, files, rows["embedding"], mask=masks)


# The report

_EXAMPLES, _WIDTH = 6, 280


def show_masks(
    run: Run, model: Any, blueprint: Blueprint, legend: Legend, samples: Sequence[Sample], counts: Tensor
) -> None:
    """Add a segmenter's figures. `model` must not be prepared: one rank runs it alone."""
    run.illustrate(lambda: _overlays(model, blueprint, legend, samples, run.accelerator.device))
    run.illustrate(lambda: _class_table(legend, counts.sum(dim=0)))


@torch.no_grad()
def _overlays(
    model: Any, blueprint: Blueprint, legend: Legend, samples: Sequence[Sample], device: torch.device
) -> report.Figure:
    names = legend.names
    pictures = MaskSet(spread(samples, _EXAMPLES), WholeView(blueprint.image_size), legend)
    palette = np.array([*(ImageColor.getrgb(report.colour(i)) for i in range(len(names))), (0, 0, 0)], np.uint8)
    rows = []
    for index, sample in enumerate(pictures.samples):
        with suppress(Unreadable):
            item = pictures[index]
            height, width = (max(1, round(side * _WIDTH / max(item["mask"].shape))) for side in item["mask"].shape)
            predicted = segment(model, blueprint, item["pixels"][None].to(device), [height, width])[0].cpu()
            photo = as_image(item["pixels"]).resize((width, height))
            cells = [picture(photo, name=sample.name, side=_WIDTH)]
            step = max(1, len(item["mask"]) // (2 * height))
            for classes in (item["mask"][::step, ::step], predicted):
                tint = Image.fromarray(palette[classes.numpy()]).resize(photo.size, Image.Resampling.NEAREST)
                cells.append(picture(Image.blend(photo.convert("L").convert("RGB"), tint, 0.7), side=_WIDTH))
            rows.append(cells)
    body = report.tag("div", report.legend(names), report.table(["picture", "its mask", "predicted"], rows, "pictures"))
    return report.Figure("Masks", "Scored pictures as the model sees them. Ignored pixels are dark.", body)


def _class_table(legend: Legend, counts: Tensor) -> report.Figure:
    pixels = max(1, int(counts[2].sum()))
    rows = []
    for name, number, (right, predicted, true) in zip(legend.names, legend.numbers, counts.T.tolist(), strict=True):
        shares = [(right, predicted + true - right), (right, predicted), (right, true), (true, pixels)]
        rows.append([name, number, *(f"{part / whole:.3f}" if whole else "" for part, whole in shares)])
    header = ["class", "number", "IoU", "precision", "recall", "share of the pixels"]
    caption = "Over all scored pixels. The number is that in predicted masks."
    return report.Figure("Classes", caption, report.table(header, rows))
