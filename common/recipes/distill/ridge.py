"""A closed-form start for linear projectors, so that their first gradients do not wreck a pretrained student."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._tensors import unwrap
from ...data.samples import Sample
from ...media.images import ImageSet
from ...ranks import on_main, sum_over_ranks
from ...run import Run
from ...state import load_weights, weights

_STRENGTH = 0.3  # the penalty, as a share of the features' mean sum of squares


@torch.no_grad()
def start_by_ridge(run: Run, model: nn.Module, targets: Any, samples: Sequence[Sample], view: Any) -> None:
    """Calibrate `targets`, and fit each projector of a `Distiller` to them, in one pass over a view of each sample."""
    distiller: Any = unwrap(model)
    fits = {(name, kind): _Ridge() for name in targets.teachers for kind in ("cls", "patch")}
    seen = []  # what the projectors read: the student's last level
    first = next(iter(distiller.projectors.values()))
    with first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][-1])):
        for batch in run.batches(ImageSet(samples, view, min_side=view.min_side)):
            pixels, real = view.finish(batch), batch["index"] >= 0  # not a stand-in
            model.eval()(pixels[distiller.blueprint.image_size])
            student = seen.pop()
            for name, wanted in targets.raw(pixels).items():
                targets.cls[name].observe(wanted.cls[real])
                targets.patch[name].observe(wanted.patch[real])
                # The projector resizes its output. Resizing is linear, so it may as well come first.
                patch = F.interpolate(
                    student.patch.permute(0, 3, 1, 2).float(), wanted.patch.shape[1:3], mode="bilinear"
                )
                fits[name, "cls"].add(student.cls[real], wanted.cls[real])
                fits[name, "patch"].add(patch.permute(0, 2, 3, 1)[real], wanted.patch[real])
    targets.update(momentum=1.0)
    stored = weights(model)
    for (name, kind), fit in fits.items():
        # The fit is to raw features, as the statistics were not known yet. Standardising is affine, so it can follow.
        standardize = getattr(targets, kind)[name]
        weight, bias = (x.to(run.accelerator.device) for x in fit.solve())
        weight = (standardize(weight.T) - standardize(torch.zeros_like(bias))).T
        layer = f"projectors.{name}.{kind}"
        stored[f"{layer}.weight"], stored[f"{layer}.bias"] = weight.contiguous().cpu(), standardize(bias).cpu()
    load_weights(model.train(), stored)


class _Ridge:
    """Sums of products, which ranks can add. The features carry a last column of ones."""

    def __init__(self) -> None:
        self._xx = self._xy = torch.zeros(())

    def add(self, x: Tensor, y: Tensor) -> None:
        exact = torch.float32 if x.is_mps else torch.float64
        x, y = F.pad(x.flatten(0, -2).to(exact), [0, 1], value=1), y.flatten(0, -2).to(exact)
        self._xx, self._xy = self._xx + x.T @ x, self._xy + x.T @ y

    def solve(self) -> tuple[Tensor, Tensor]:
        """The weight and bias of an `nn.Linear`, the same on every rank. The bias is not penalised."""
        xx, xy = sum_over_ranks(self._xx).cpu().double(), sum_over_ranks(self._xy).cpu().double()
        count = xx[-1, -1]
        mean_x, mean_y = xx[-1, :-1] / count, xy[-1] / count
        gram = xx[:-1, :-1] - count * torch.outer(mean_x, mean_x)
        cross = xy[:-1] - count * torch.outer(mean_x, mean_y)
        penalty = (_STRENGTH * gram.diagonal().mean()).clamp_min(1e-6)
        weight = on_main(lambda: torch.linalg.solve(gram + penalty * torch.eye(len(gram)), cross))
        return weight.T.float(), (mean_y - mean_x @ weight).float()
