"""What a mixture costs: parameters, work and time. `cfg` is the script's, and `model` its `Classifier`."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from accelerate import Accelerator

from ..._processes import end_together
from ...data.samples import Sample
from ...errors import Unreadable, UsageError
from ...logs import say
from ...media.images import ImageSet
from ...run.speed import compile_in_pieces
from .placement import Placement


def print_costs(cfg: Any, model: Any, placement: Placement, work: int, mlp_work: Mapping[str, int]) -> None:
    """As the paper counts them. `work` and `mlp_work` are the dense model's `multiply_adds`."""
    own = sum(p.numel() for p in model.expert_parameters())
    shared = sum(p.numel() for p in model.parameters()) - own
    one = own // len(placement.local)  # one expert in each layer
    rows = min(cfg.top_k, cfg.experts) * (abs(cfg.capacity_factor) or 1)  # for each token, at full capacity
    work += round((rows - 1) * sum(mlp_work[name] for name in model.mixtures))
    counts = f"{(shared + one) / 1e6:.2f}M single and {(shared + one * cfg.experts) / 1e6:.2f}M whole parameters"
    say(f"{model.card.blueprint.architecture}: {counts}, {work / 1e9:.4g} GFLOPs for each picture")
    if model.mixtures:
        origin = ", upcycled" if any(moe.upcycled for moe in model.mixtures.values()) else ""
        say(f"{cfg.experts} experts in blocks {' '.join(model.mixtures)}{origin}; {len(placement.local)} on rank 0")


@torch.no_grad()
def time_forward(cfg: Any, accelerator: Accelerator, model: Any, samples: Sequence[Sample]) -> dict[str, float]:
    """50 passes to warm up and 30 timed ones, on one batch. It prints the result, and writes nothing."""
    size = max(1, cfg.batch_size // accelerator.num_processes)
    pictures, views = ImageSet(samples, model.card.view), []
    for index in range(min(size, len(pictures))):
        with suppress(Unreadable):
            views.append(pictures[(accelerator.process_index * size + index) % len(pictures)]["pixels"])
    if not views:
        raise UsageError("none of the first validation pictures can be read. Check the data.")
    model.to(accelerator.device).eval()
    x = model.normalize(torch.stack((views * size)[:size]).to(accelerator.device))
    forward = compile_in_pieces(model) if cfg.compile else model
    for passes in (50, 30):
        began = time.perf_counter()
        with accelerator.autocast():
            for _ in range(passes):
                logits = forward(x).logits
        logits.cpu()  # waits for the device
    result = {"images_per_s_per_process": round(30 * size / (time.perf_counter() - began), 1), "batch": size}
    say(json.dumps(result))
    end_together()
    return result
