"""--int8: model.onnx in 8 bits, kept only if it scores as that does on the run's validation data."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import RunError, UsageError
from common.exports import read_config
from common.files import replacing
from common.logs import say
from common.orders import Batch
from common.ranks import on_main
from common.run import Run, outputs
from readers.images import ImageSet
from readers.samples import Sample
from readers.splits import Splits, spread
from recipes.vision import costs, evaluation, onnx
from recipes.vision.export import Card

_CALIBRATION = 256  # training pictures
_NEIGHBOURS = 5000  # most training pictures among which an encoder's validation pictures look for theirs
_MOST_LOST = 0.01
_MOST_ERROR = 0.5  # as a share of the outputs' spread: a few easy pictures can be classified even by a broken file
_MOST_BYTES = 2**30  # the graph is edited in memory, as one message of protobuf


def export_int8(run: Run, splits: Splits) -> None:
    """After `export_onnx`, on all ranks: add model.int8.onnx. The test split takes no part."""
    exact, small = run.dir / "model" / onnx.FILE, run.dir / "model" / onnx.INT8_FILE
    if run.results.get("imported") and not run.cfg.data:
        raise UsageError("--int8 needs pictures, and an imported model has none. Add --eval_only --data PHOTOS.")
    if exact.with_name(f"{exact.name}.data").exists() or exact.stat().st_size > _MOST_BYTES:
        raise UsageError(f"--int8 takes models of up to 1 GB, and {exact} is larger. Drop it.")
    on_main(lambda: _remove(small))
    card = Card.from_config(read_config(exact.parent))
    chosen = ImageSet(spread(splits.train, _CALIBRATION), card.view)
    pixels = run.collect(chosen, lambda batch: {"pixels": batch["pixels"]})["pixels"]
    say(f"quantising to int8 on {len(pixels)} training pictures")
    files = {exact.name: exact.read_bytes(), small.name: on_main(lambda: _quantised(exact, pixels))}

    sessions = {name: onnx.open_session(content) for name, content in files.items()}
    collect = partial(_first_outputs, run, card, splits.classes, sessions)
    val = collect(splits.val)
    metric, scores = _score(card, splits, val, collect)
    before, after = scores.values()
    error = (val[small.name] - val[exact.name]).norm() / (val[exact.name] - val[exact.name].mean(dim=0)).norm()
    result = (
        f"on {len(val['index'])} validation pictures its {metric} is {after:.3f}, where {exact.name} has {before:.3f}, "
        f"and its output is off by {error:.0%} of the spread between pictures"
    )
    loses = not before - after <= _MOST_LOST + 1e-9
    if loses or not error <= _MOST_ERROR:
        why = "loses more than one point" if loses else "strays too far"
        raise RunError(f"{small.name} was not kept, as it {why}: {result}. Use {exact}, which is intact.")
    cost = on_main(lambda: _keep(small, files, card.blueprint.image_size, metric, scores))
    say(f"wrote {small}: {result}.\n{cost}.")
    outputs.upload(run.cfg, run.dir)


def _remove(path: Path) -> None:
    """An earlier launch's file must not outlast a refusal."""
    onnx.refuse_foreign(path)
    path.unlink(missing_ok=True)
    costs.record_files(path.parent.parent, {})


def _quantised(path: Path, pixels: Tensor) -> bytes:
    from onnx import load

    from recipes.vision.quantise import quantise

    with onnx.blaming_the_model("does not go into int8", path.parent):
        content = quantise(load(path), pixels).SerializeToString()
        onnx.open_session(content).run(None, {"pixels": (pixels[:1] / 255).numpy()})
    return content


def _first_outputs(
    run: Run, card: Card, classes: Sequence[str], sessions: Mapping[str, Any], samples: Sequence[Sample]
) -> dict[str, Tensor]:
    """The rows of `Run.collect`, with a column for each file."""

    def compute(batch: Batch) -> dict[str, Tensor]:
        inputs = {"pixels": (batch["pixels"].cpu() / 255).numpy()}
        return {name: torch.from_numpy(session.run(None, inputs)[0]) for name, session in sessions.items()}

    return run.collect(ImageSet(samples, card.view, card.labels or classes), compute, batch_size=8)


def _score(
    card: Card, splits: Splits, val: Mapping[str, Tensor], collect: Callable[[Sequence[Sample]], dict[str, Tensor]]
) -> tuple[str, dict[str, float]]:
    """The metric that suits the model and its data, and the score of the float file and of the int8 one."""
    files, exact, labels = (onnx.FILE, onnx.INT8_FILE), onnx.FILE, val["label"]
    if card.labels:
        return "top1", {name: (val[name].argmax(dim=1) == labels).double().mean().item() for name in files}
    if splits.labelled:
        known = collect(splits.probe_set(_NEIGHBOURS))
        return "knn_top1", {name: evaluation.knn_top1(known[name], known["label"], val[name], labels) for name in files}
    known = collect(spread(splits.train, _NEIGHBOURS))
    scores = {name: neighbour_likeness(known[exact], val[exact], known[name], val[name]) for name in files}
    return "neighbour_likeness", scores


def neighbour_likeness(exact_bank: Tensor, exact_queries: Tensor, bank: Tensor, queries: Tensor) -> float:
    """A score without labels: how alike the nearest neighbours are that a search in `bank` finds for its `queries`.

    The exact embeddings judge. 1 is as alike as the neighbours that they find, and 0 as a random picture.
    So a swap of two that are nearly tied costs nearly nothing.
    """
    exact_bank, bank = F.normalize(exact_bank, dim=1), F.normalize(bank, dim=1)
    found = best = 0.0
    for exact, own in zip(exact_queries.split(1024), queries.split(1024), strict=True):
        cosines = F.normalize(exact, dim=1) @ exact_bank.T
        cosines -= cosines.mean(dim=1, keepdim=True)
        found += cosines.gather(1, (own @ bank.T).argmax(dim=1, keepdim=True)).sum().item()
        best += cosines.amax(dim=1).sum().item()
    return found / best if best > 0 else 0.0


def _keep(path: Path, files: Mapping[str, bytes], size: int, metric: str, scores: Mapping[str, float]) -> str:
    """Write the file, and record its costs beside the float one's. Returns them in words."""
    measured = {}
    for name, content in files.items():
        cost = {"scores": {metric: scores[name]}, "megabytes": len(content) / 1e6, "runtime": "onnxruntime"}
        measured[name] = cost | {"milliseconds": onnx.milliseconds(content, torch.zeros(1, 3, size, size))}
    with replacing(path) as temporary:
        temporary.write_bytes(files[path.name])
    costs.record_files(path.parent.parent, measured)
    exact, small = (f"{cost['megabytes']:.2f} MB and {cost['milliseconds']:.2f} ms" for cost in measured.values())
    return f"It takes {small} on one thread of this CPU, in place of {exact}"
