"""Predicting people's quality ratings: whole-picture features at two scales, and a ridge regressor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ..._exports import read_part, write_part
from ...data._selections import having
from ...data.batches import Batch
from ...data.samples import Sample
from ...data.splits import Splits, spread
from ...errors import UsageError
from ...media.augment import to_tensor
from ...media.images import ImageSet
from ...run import Run
from ...vision.embed import Embedder
from ...vision.teachers import load_teacher

MAX_SIDE = 1024  # larger photos are cropped to their centre: shrinking them would hide noise and blur
_MIN_SIDE = 64
_FILE = "regressor.safetensors"


@dataclass(frozen=True)
class Viewer:
    """An embedder, and the one size that it takes if it cannot take whole pictures."""

    embedder: Embedder
    tile: int | None = None

    def __call__(self, picture: Tensor) -> Tensor:
        """uint8 [1, 3, height, width] to [1, channels]."""
        height, width = (max(side, self.tile or _MIN_SIDE) for side in picture.shape[2:])
        picture = F.pad(picture, [0, width - picture.shape[3], 0, height - picture.shape[2]])
        if tile := self.tile:  # tiles that cover the picture, overlapping as little as they can
            tops, lefts = (np.linspace(0, side - tile, math.ceil(side / tile)).astype(int) for side in (height, width))
            picture = torch.cat([picture[:, :, y : y + tile, x : x + tile] for y in tops for x in lefts])
        return self.embedder(picture).float().mean(dim=0, keepdim=True)


def _two_scales(image: Image.Image) -> dict[str, Any]:
    left, top = (max(0, side - MAX_SIDE) // 2 for side in image.size)
    image = image.crop((left, top, min(image.width, left + MAX_SIDE), min(image.height, top + MAX_SIDE)))
    half = image.resize((max(1, image.width // 2), max(1, image.height // 2)), Image.Resampling.BICUBIC)
    return {"scales": [to_tensor(image), to_tensor(half)]}


class QualityModel:
    """A linear score on an encoder's features, joined by those of a pretrained content model if one is named."""

    def __init__(self, content_model: str | None = None) -> None:
        self._content = load_teacher(content_model, 224) if content_model else None
        self._fit: dict[str, Tensor] = {}
        self.scored: tuple[list[float], list[float]] = [], []  # the ratings and predictions of the last `score`

    @property
    def fitted(self) -> bool:
        return bool(self._fit)

    @classmethod
    def load(cls, folder: Path, content_model: str | None) -> "QualityModel":
        """With the export's regressor, if it has one."""
        model = cls(content_model)
        if (folder / _FILE).is_file():
            model._fit = read_part(folder / _FILE)
            stored, now = model._fit["content_response"], model._response()
            if stored.shape != now.shape or not torch.allclose(stored, now, atol=0.02):
                raise UsageError(
                    f"the regressor in {folder} was fitted with another --content_model. "
                    "Run the training command again with this one: it refits without training."
                )
        return model

    def save(self, folder: Path) -> None:
        if self._fit:
            write_part(folder / _FILE, self._fit)

    def score(self, run: Run, viewer: Viewer, splits: Splits, limit: int) -> dict[str, float]:
        """Correlations with the validation ratings. Unless it was loaded, first fit on `limit` training samples."""
        if not self._fit:
            parts, ratings = self._features(run, viewer, spread(having(splits.train, "rating"), limit))
            self._fit = _ridge(torch.cat(parts, dim=1), ratings) | {"content_response": self._response()}
            if self._content:
                self._fit |= {f"encoder_{name}": x for name, x in _ridge(parts[0], ratings).items()}
        parts, ratings = self._features(run, viewer, having(splits.val, "rating"))
        predictions = self._apply(parts)
        metrics, self.scored = _correlations(predictions, ratings), (ratings, predictions.tolist())
        if self._content:
            alone = parts[0] @ self._fit["encoder_weight"] + self._fit["encoder_bias"]
            metrics |= {f"encoder_{name}": value for name, value in _correlations(alone, ratings).items()}
            _note_evidence(run, "encoder_srcc", alone, ratings)  # step 0 was scored without the content model
        else:
            _note_evidence(run, "srcc", predictions, ratings)
        return metrics

    def predict(self, run: Run, viewer: Viewer, samples: Sequence[Sample]) -> list[float]:
        return self._apply(self._features(run, viewer, samples)[0]).tolist()

    def _apply(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=1) @ self._fit["weight"] + self._fit["bias"]

    def _response(self) -> Tensor:
        return torch.tensor(self._content.response if self._content else [])

    def _features(self, run: Run, viewer: Viewer, samples: Sequence[Sample]) -> tuple[list[Tensor], list[Any]]:
        """For the readable samples: each model's native and half-size features side by side, and the ratings."""
        viewers = [viewer]
        if content := self._content:
            content.to(run.accelerator.device)
            viewers.append(Viewer(lambda pixels: content(pixels).cls, None if content.any_shape else content.size))

        def view(batch: Batch) -> dict[str, Tensor]:
            return {str(i): torch.cat([each(x) for x in batch["scales"]], dim=1) for i, each in enumerate(viewers)}

        rows = run.collect(ImageSet(samples, _two_scales), view, batch_size=1)  # photos differ in size
        return [rows[str(i)].double() for i in range(len(viewers))], [samples[i].rating for i in rows["index"].tolist()]


def _note_evidence(run: Run, metric: str, predictions: Tensor, ratings: Sequence[float]) -> None:
    pairs = torch.stack([predictions, torch.tensor(ratings, dtype=predictions.dtype)], dim=1)
    run.note_evidence(metric, pairs, lambda rows: _correlations(rows[:, 0], rows[:, 1].tolist())["srcc"], chance=0.0)


def _ridge(x: Tensor, ratings: Sequence[float]) -> dict[str, Tensor]:
    """Ridge on standardised features. Leave-one-out error on these same samples chooses the penalty."""
    from sklearn.linear_model import RidgeCV

    if len(x) < 2 or not x.isfinite().all():
        return {"weight": x.new_zeros(x.shape[1]), "bias": x.new_full((1,), math.nan)}
    mean, std = x.mean(dim=0), x.std(dim=0)
    std = std.clamp_min(max(0.05 * std.median().item(), 1e-12))  # a nearly dead channel must not be blown up
    ridge = RidgeCV(alphas=np.logspace(-3, 6, 100)).fit(((x - mean) / std).numpy(), np.array(ratings))
    weight = torch.from_numpy(ridge.coef_) / std
    return {"weight": weight, "bias": (ridge.intercept_ - mean @ weight).reshape(1)}


def _correlations(scores: Tensor, ratings: Sequence[float]) -> dict[str, float]:
    from scipy.stats import pearsonr, spearmanr

    if len(set(ratings)) < 2 or not scores.max() > scores.min():
        return {"srcc": math.nan, "plcc": math.nan}
    return {"srcc": float(spearmanr(scores, ratings)[0]), "plcc": float(pearsonr(scores.numpy(), ratings)[0])}
