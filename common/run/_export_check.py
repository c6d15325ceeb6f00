"""Making sure that an export, read back, is the model that was trained."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

import torch
from torch import Tensor, nn

from .._exports import WEIGHTS
from .._tensors import unwrap
from ..data.batches import Batch, Samples
from ..errors import RunError
from ..ranks import gather_objects, on_main, sync_buffers
from ._run import Run

_BATCHES = 2
_TOLERANCE = {"cpu": 1e-3}  # of a batch's outputs, as a share of their norm
_TOLERANCE_ELSEWHERE = 2e-2  # TF32 and fused kernels round more coarsely


@torch.no_grad()
def check_export(
    run: Run,
    samples: Samples,
    model: nn.Module,
    live: Callable[[Batch], Tensor],
    exported: Callable[[Batch], Tensor],
    batch_size: int | None = None,
) -> None:
    """End the run unless `live` and `exported` give the same outputs on the first batches of `samples`.

    `live` uses the prepared `model`, which is put in evaluation mode and float32 meanwhile.
    """
    differences = [0.0]
    with _evaluating_in_float32(run, model):
        for batch in islice(run.batches(samples, batch_size), _BATCHES):
            differences.append(_difference(live(batch), exported(batch)))
    worst = max(gather_objects(max(differences)))
    if worst > _TOLERANCE.get(run.accelerator.device.type, _TOLERANCE_ELSEWHERE):
        on_main(lambda: (run.dir / "model" / WEIGHTS).unlink(missing_ok=True))
        raise RunError(
            f"the export, read back, differs from the trained model by {worst:.1%}, so its weights were removed. "
            "The script changes the model in a way that loading does not repeat. Mend that, and run the same "
            "command again: the checkpoints are intact."
        )


def _difference(live: Tensor, exported: Tensor) -> float:
    if live.shape != exported.shape or not torch.equal(live.isfinite(), exported.isfinite()):
        return 1.0
    live, exported = (x[live.isfinite()].float() for x in (live, exported))
    return ((live - exported).norm() / live.norm().clamp_min(1e-6)).item()


@contextmanager
def _evaluating_in_float32(run: Run, model: nn.Module) -> Iterator[None]:
    inner, training = unwrap(model), model.training
    autocasting = {name: value for name, value in vars(inner).items() if name in ("forward", "_original_forward")}
    run.accelerator.unwrap_model(inner, keep_fp32_wrapper=False)
    sync_buffers(model.eval())
    try:
        yield
    finally:
        vars(inner).update(autocasting)
        model.train(training)
