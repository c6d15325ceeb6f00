"""What a run hands over: the export, its model card, and predictions."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import yaml
from torch import Tensor, nn

from common.config import RunConfig, marked, to_dict
from common.errors import RunError, UsageError
from common.exports import EXPORT_VERSION, VERSION_KEY, WEIGHTS, export_folder, read_config, write_part
from common.files import could_be_hub_id, replacing, write_csv, write_json, write_text
from common.logs import format_table, say
from common.orders import Batch, Samples
from common.ranks import gather_objects, on_main, sync_buffers
from common.run.run import Run
from common.state import unwrap


_Exported = TypeVar("_Exported")


def export(
    run: Run,
    model: nn.Module,
    samples: Samples,
    *,
    write: Callable[[Path], None],
    read: Callable[[Run], _Exported],
    compute: Callable[[Any, Batch], Tensor],
    compute_exported: Callable[[_Exported, Batch], Tensor] | None = None,
    batch_size: int | None = None,
) -> _Exported:
    """Write the run's `model` folder, read it back and check it. Returns what was read, for the final scores.

    Only rank 0 calls `write`, so gather the weights beforehand. Both models must `compute` the same from the first
    batches of `samples`. `compute_exported` is for an export that is not called as the live `model` is.
    """
    on_main(lambda: write(run.dir / "model"))
    exported = read(run)
    if len(samples):
        live, read_back = partial(compute, model), partial(compute_exported or compute, exported)
        check_export(run, samples, model, live, read_back, batch_size)
    return exported


def write_export(folder: Path, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    """config.json and model.safetensors. Each is replaced whole; other files in the folder are left alone."""
    folder.mkdir(exist_ok=True)
    write_json(folder / "config.json", {**config, VERSION_KEY: EXPORT_VERSION})
    write_part(folder / WEIGHTS, weights)


# Making sure that an export, read back, is the model that was trained.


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


_Config = TypeVar("_Config", bound=RunConfig)


def model_settings(cfg: RunConfig) -> dict[str, Any]:
    """Every setting that a model could depend on, for its export to store.

    Left out are those shared flags that may change on a resume, which say where and how a run was made. An export
    may be published, so a local path to a `model` appears by its last part only.
    """
    incidental, models = marked(RunConfig, "harmless"), marked(type(cfg), "model")
    settings = {name: value for name, value in to_dict(cfg).items() if name not in incidental}
    return {name: _shareable(value) if name in models else value for name, value in settings.items()}


def restore_settings(cls: type[_Config], settings: Mapping[str, Any], folder: Path) -> _Config:
    """The reverse of `model_settings`. A script that lacks one of them might build another model, so it is refused."""
    known = {field.name for field in dataclasses.fields(cls)}
    if unknown := [f"--{name}" for name in settings if name not in known]:
        raise UsageError(
            f"{folder} was trained with {', '.join(unknown)}, which this script does not have. "
            "Open it with the script that trained it."
        )
    return cls(**settings)


def write_model_card(
    run: Any,
    title: str,
    summary: str,
    scores: Mapping[str, float],
    snippet: str,
    library: str = "timm",
    sources: Sequence[str | None] = (),
) -> None:
    on_main(lambda: _card(run.dir / "model", title, summary, scores, snippet, library, run=run, sources=sources))


_write_model_card = write_model_card  # SHIM


def write_model_card(first: Any, *args: Any, **options: Any) -> None:  # type: ignore[no-redef]  # SHIM
    (_card if isinstance(first, Path) else _write_model_card)(first, *args, **options)


def _card(
    folder: Path,
    title: str,
    summary: str,
    scores: Mapping[str, float],
    snippet: str,
    library: str = "timm",
    *,
    run: Run | None = None,
    sources: Sequence[str | None] = (),
) -> None:
    """`library` is the one that loads the folder. `run` adds its data and settings, `sources` the pretrained models.

    The card may be published, so local paths appear by their last part only.
    """
    models = [name for name in (*sources, run and run.cfg.init_from) if name]
    tags = ["plainloop", "transformers"] if library == "timm" else ["plainloop"]
    header: dict[str, Any] = {"library_name": library, "tags": tags}
    if on_the_hub := [name for name in models if could_be_hub_id(name) and not os.path.exists(name)]:
        header["base_model"] = on_the_hub
    before = {"step 0": run.results.get("initial", {})} if run else {}
    table = format_table({**before, "validation": scores})
    sections = {
        "Use": f"`folder` is a local copy of this model.\n\n```python\n{snippet}```",
        "Scores": _block(table),
        "Source models": "\n".join(f"- {_code(_shareable(name))}{_licence(name)}" for name in models)
        or "None: it was trained from scratch.",
    }
    if run:
        settings = {name: _shareable(value) for name, value in to_dict(run.cfg).items() if name != "output_dir"}
        sections["Data"] = _data_sources(run)
        listed = _block(yaml.safe_dump(settings, sort_keys=False), "yaml")
        sections["Settings"] = f"{run.total_steps} updates.\n\n{listed}"
    body = "".join(f"\n## {name}\n\n{text}\n" for name, text in sections.items())
    write_text(
        folder / "README.md", f"---\n{yaml.safe_dump(header)}---\n# {_plain(title)}\n\n{_plain(summary)}\n{body}"
    )


def _licence(model: str) -> str:
    """Of an imported model, whose terms may bind what is trained from it."""
    folder = export_folder(Path(model))
    source = read_config(folder).get("plainloop_source") if os.path.isfile(folder / "config.json") else None
    return _plain(f", imported from {source['name']}. Licence: {source['licence']}.") if source else ""


def _plain(text: str) -> str:
    """It may hold the name of a folder, which must not become Markdown. An underscore within a word cannot."""
    return re.sub(r"[\\`*\[\]<>&~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def _code(text: str) -> str:
    if "`" not in text:
        return f"`{' '.join(text.splitlines())}`"
    return f"{_fence(text, 1)} {' '.join(text.splitlines())} {_fence(text, 1)}"


def _block(text: str, language: str = "") -> str:
    return f"{_fence(text, 3)}{language}\n{text.rstrip()}\n{_fence(text, 3)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _data_sources(run: Run) -> str:
    lines, data = [], run.cfg.data
    for split, source in [("training", data), ("validation", run.cfg.val_data or data)]:
        facts = run.inputs.get(f"the {split} data", {})
        counts = "".join(f", {facts[name]} {name}" for name in ("files", "classes") if facts.get(name))
        lines.append(f"- {split.title()}: {_code(_shareable(source)) if source else 'the built-in demo data'}{counts}")
    return "\n".join(lines)


def _shareable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_shareable, value))
    return Path(value).name if isinstance(value, str) and os.path.isabs(value) else value


def write_predictions(run: Run, files: Sequence[str], embeddings: Tensor | None, **columns: Sequence[object]) -> None:
    """predictions.csv and, if there are embeddings, embeddings.npy, row for row. Call it on all ranks."""
    if isinstance(run, Path):  # SHIM
        return _write_predictions(run, files, embeddings, columns)
    on_main(lambda: _write_predictions(run.predictions_dir, files, embeddings, columns))


def _write_predictions(
    folder: Path, files: Sequence[str], embeddings: Tensor | None, columns: Mapping[str, Sequence[object]]
) -> None:
    table, array = folder / "predictions.csv", folder / "embeddings.npy"
    header, rows = ["file", *columns], zip(files, *columns.values(), strict=True)
    if embeddings is None:
        write_csv(table, header, rows)
        say(f"wrote {len(files)} rows to {table}")
        return
    with replacing(array) as temporary:  # so that a failure leaves both files as they were
        with temporary.open("wb") as file:
            np.save(file, embeddings.numpy())
        write_csv(table, header, rows)
    say(f"wrote {len(files)} rows to {table} and {array}")
