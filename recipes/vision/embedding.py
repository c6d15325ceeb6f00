"""`--embedding auto`: which linear map of a student's features its export gives.

A teacher's space suits the subjects that this teacher knows, and the student's own space those that none knows.
Whitening helps where many classes differ in details, and harms where a few differ in much. Each candidate is fitted
without labels. The labels only choose one.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from recipes.vision.evaluation import knn_soft

WIDTH = 384  # at most: more principal axes gained nothing, and each costs a row of weights
_WHITENINGS = (0.25, 0.0, 0.5)  # 1 would give all axes the same variance. The first is the choice without labels
_FLOOR = 0.1  # added to each variance, as a share of their mean, so that whitening does not blow up noise
MOST_ROWS = 5000  # that a choice looks at


class Head(NamedTuple):
    weight: Tensor  # [outputs, the backbone's channels]
    bias: Tensor
    name: str = ""

    def __call__(self, features: Tensor) -> Tensor:
        return F.linear(features.float(), self.weight.to(features.device), self.bias.to(features.device))


def choose(
    features: Tensor,
    projectors: Mapping[str, Tensor],
    known: Mapping[str, Tensor] | None = None,
    val: Mapping[str, Tensor] | None = None,
) -> Head:
    """`features` are the backbone's, of training pictures, and `projectors` the weights that map them to each teacher.

    `known` and `val` are rows with the backbone's `embedding` and a `label`. Without them, the teachers count alike.
    """
    heads = _candidates(_some(features).double(), {name: x.flatten(1).double() for name, x in projectors.items()})
    if known is None or val is None:
        return next(heads)

    def merit(head: Head) -> float:
        both = [{"embedding": head(_some(rows["embedding"])), "label": _some(rows["label"])} for rows in (known, val)]
        return knn_soft(*both)

    return max(heads, key=merit)


def _candidates(features: Tensor, projectors: Mapping[str, Tensor]) -> Iterator[Head]:
    centre = features.mean(dim=0)
    covariance = (features - centre).T @ (features - centre) / len(features)
    if not covariance.isfinite().all():  # the run will report that by its scores
        covariance = torch.eye(len(centre)).double()

    def side_by_side(*maps: Tensor) -> Tensor:
        """Each with the same total variance."""
        return torch.cat([x / (x @ covariance * x).sum().sqrt().clamp_min(1e-12) for x in maps])

    own = torch.eye(len(centre)).double()
    if len(own) > WIDTH:
        own = _principal_axes(covariance)[1].T
    teachers = side_by_side(*projectors.values())
    spaces = {"the teachers' features": teachers}
    if len(projectors) > 1:
        spaces |= {f"the features of {name}": weight for name, weight in projectors.items()}
    spaces |= {"the student's own features": own, "the teachers' and its own features": side_by_side(teachers, own)}

    for name, space in spaces.items():
        variances, axes = _principal_axes(space @ covariance @ space.T)
        for whitening in _WHITENINGS:
            scales = (variances + _FLOOR * variances.mean()).clamp_min(1e-24) ** (-whitening / 2)
            weight = scales[:, None] * axes.T @ space
            if len(space) <= WIDTH:  # turned back, since axes of nearly equal variance are ill-defined
                weight = axes @ weight
            weight = math.sqrt(len(weight)) * side_by_side(weight)  # so that an output's variance is about 1
            yield Head(weight.float(), (-weight @ centre).float(), f"{name}, with whitening {whitening:g}")


def _principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The `WIDTH` largest variances, and their axes as columns."""
    variances, axes = torch.linalg.eigh(covariance)
    return variances.flip(0)[:WIDTH].clamp_min(0), axes.flip(1)[:, :WIDTH]


def _some(rows: Tensor) -> Tensor:
    return rows[:: math.ceil(len(rows) / MOST_ROWS) or 1]
