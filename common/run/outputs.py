"""What a run hands over: the export, its model card, its upload, and predictions.

Every rank calls what takes a `Run`. An export may be published, so paths and addresses appear in it by their last part.
"""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import jinja2
import numpy as np
import torch
import yaml
from markupsafe import Markup
from torch import Tensor, nn

from common.config import RunConfig, completed, marked, to_dict
from common.data import Samples
from common.errors import RunError, UsageError, first_line, for_shell
from common.exports import WEIGHTS, begin_export, export_folder, read_config, replace_export, write_model
from common.files import could_be_hub_id, write_csv, write_text
from common.logins import without_login
from common.logs import format_table, say
from common.orders import Batch
from common.ranks import gather_objects, main_only, on_main, sync_buffers
from common.run.report import name_steps
from common.state import unwrap

if TYPE_CHECKING:
    from common.run.run import Run

_Exported = TypeVar("_Exported")
_Config = TypeVar("_Config", bound=RunConfig)

# The export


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
    """Write a new export, read it back and check it. Returns what was read, for the final scores.

    It lies in `run.export_dir`, where more may be added, until `run.finish` puts it in the place of `model`.
    Only rank 0 calls `write`, so gather the weights beforehand. Both models must `compute` the same from the first
    batches of `samples`. `compute_exported` is for an export that is not called as the live `model` is.
    """
    folder = run.begin_export()
    on_main(lambda: write(folder))
    exported = read(run)
    if len(samples):
        live, read_back = partial(compute, model), partial(compute_exported or compute, exported)
        check_export(run, samples, model, live, read_back, batch_size)
    return exported


def write_export(folder: Path, config: Mapping[str, Any], weights: Mapping[str, Tensor]) -> None:
    """config.json and model.safetensors. They replace the export in `folder` together, and other files stay."""
    write_model(begin_export(folder), config, weights)
    replace_export(folder)


@torch.no_grad()
def check_export(
    run: Run,
    samples: Samples,
    model: nn.Module,
    live: Callable[[Batch], Tensor],
    exported: Callable[[Batch], Tensor],
    batch_size: int | None = None,
) -> None:
    """End the run unless `live` and `exported` give the same outputs on the first two batches of `samples`.

    `live` uses the prepared `model`, which is put in evaluation mode and float32 meanwhile.
    """
    differences = [0.0]
    with _evaluating_in_float32(run, model):
        for batch in islice(run.batches(samples, batch_size), 2):
            differences.append(_difference(live(batch), exported(batch)))
    worst = max(gather_objects(max(differences)))
    tolerance = 1e-3 if run.accelerator.device.type == "cpu" else 2e-2  # TF32 and fused kernels round more coarsely
    if worst > tolerance:
        on_main(lambda: (run.export_dir / WEIGHTS).unlink(missing_ok=True))
        raise RunError(
            f"the export, read back, differs from the trained model by {worst:.1%}, so it was not kept. "
            "The script changes the model in a way that loading does not repeat. Mend that, and run the same "
            "command again: the checkpoints are intact."
        )


def _difference(live: Tensor, exported: Tensor) -> float:
    """As a share of the live outputs' norm."""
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


# The settings that an export stores


def model_settings(cfg: RunConfig) -> dict[str, Any]:
    """Every setting that a model could depend on, for its export to store.

    Left out are those shared flags that may change on a resume, which say where and how a run was made.
    """
    incidental = marked(RunConfig, "harmless")
    sources = marked(type(cfg), "model") | marked(type(cfg), "path")
    settings = {name: value for name, value in to_dict(cfg).items() if name not in incidental}
    return {name: _shareable(value) if name in sources else value for name, value in settings.items()}


def restore_settings(cls: type[_Config], settings: Mapping[str, Any], folder: Path) -> _Config:
    """The reverse of `model_settings`. A script that lacks one of them might build another model, so it is refused."""
    known = {field.name for field in dataclasses.fields(cls)}
    if unknown := [f"--{name}" for name in settings if name not in known]:
        raise UsageError(
            f"{folder} was trained with {', '.join(unknown)}, which this script does not have. "
            "Open it with the script that trained it."
        )
    return cls(**completed(cls, settings))


def _shareable(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_shareable, value))
    if not isinstance(value, str) or value.startswith("hf://"):  # which names a data set, as its id does
        return value
    if "://" in value:
        return Path(value.partition("://")[2].partition("/")[2]).name or "a server"
    is_pattern = re.search(r"[*?{]", value)  # these are not made absolute
    return Path(value).name if os.path.isabs(value) or is_pattern else value


# The model card


@main_only
def write_model_card(
    run: Run,
    title: str,
    summary: str,
    scores: Mapping[str, float],
    snippet: str,
    library: str = "timm",
    sources: Sequence[str | None] = (),
) -> None:
    """model/README.md. `snippet` loads the folder with `library`, and `sources` are the pretrained models used."""
    models = [name for name in (*sources, run.cfg.init_from) if name]
    header: dict[str, Any] = {"library_name": library, "tags": ["plainloop"]}
    if library == "timm":
        header["tags"].append("transformers")
    if on_the_hub := [name for name in models if could_be_hub_id(name) and not os.path.exists(name)]:
        header["base_model"] = on_the_hub
    settings = {name: _shareable(value) for name, value in to_dict(run.cfg).items() if name != "output_dir"}
    splits = {"training": run.cfg.data, "validation": run.cfg.val_data or run.cfg.data}
    scored_on = run.results.get("split", "validation")
    card = _MARKDOWN.from_string(_CARD).render(
        title=title,
        summary=summary,
        snippet=snippet,
        scores=format_table({"step 0": run.results.get("initial", {}), "export": scores}, scored_on),
        models=[(_shareable(name), _origin(name)) for name in models],
        data=[(name, _shareable(data), run.inputs.get(f"the {name} data", {})) for name, data in splits.items()],
        updates=run.total_steps,
        steps=name_steps(run.exported_steps),
        settings=yaml.safe_dump(settings, sort_keys=False),
    )
    write_text(run.export_dir / "README.md", f"---\n{yaml.safe_dump(header)}---\n{card}\n")


_CARD = """\
# {{ title }}

{{ summary }}

## Use

`folder` is a local copy of this model.

{{ snippet | block("python") }}

## Scores

{{ scores | block }}

## Source models

{% for name, origin in models %}
- {{ name | code }}{% if origin %}, imported from {{ origin.name }}. Licence: {{ origin.licence }}.{% endif +%}
{% else %}
None: it was trained from scratch.
{% endfor %}

## Data

{% for split, source, facts in data %}
- {{ split | title }}: {{ source | code if source else "the built-in demo data" }}
{%- for name in ("files", "classes") if facts.get(name) %}, {{ facts[name] }} {{ name }}{% endfor +%}
{% endfor %}

## Settings

The weights are {{ steps }} of {{ updates }}.

{{ settings | block("yaml") }}
"""


def _origin(model: str) -> Mapping[str, str] | None:
    """The name and licence of an imported model, whose terms may bind what is trained from it."""
    folder = export_folder(model)
    return read_config(folder).get("plainloop_source") if os.path.isfile(folder / "config.json") else None


def _escape(value: object) -> str:
    """Text may hold the name of a folder, which must not become Markdown. An underscore within a word cannot."""
    if isinstance(value, Markup):
        return value
    return re.sub(r"[\\`*\[\]<>&~$]|\b_|_\b", r"\\\g<0>", " ".join(str(value).split()))


def _code(text: str) -> Markup:
    fence, space = _fence(text, 1), " " if "`" in text else ""
    return Markup(f"{fence}{space}{' '.join(text.splitlines())}{space}{fence}")


def _block(text: str, language: str = "") -> Markup:
    fence = _fence(text, 3)
    return Markup(f"{fence}{language}\n{text.rstrip()}\n{fence}")


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(ticks) + 1 for ticks in re.findall("`+", text))])


# jinja2's `autoescape` knows only HTML. `finalize` does the same for Markdown: it sees every value that is filled in.
_MARKDOWN = jinja2.Environment(finalize=_escape, trim_blocks=True, undefined=jinja2.StrictUndefined)
_MARKDOWN.filters |= {"code": _code, "block": _block}

# --push_to_hub


@main_only
def check_upload(cfg: RunConfig) -> None:
    """What can be known before training, without the network."""
    repo = cfg.push_to_hub
    if not repo:
        return
    from huggingface_hub import constants, get_token
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(repo)
    except ValueError:
        raise UsageError(f"--push_to_hub {repo} is no name for a repository. Write it like owner/name.") from None
    if constants.HF_HUB_OFFLINE:
        raise UsageError("--push_to_hub cannot work with HF_HUB_OFFLINE set. Upload the finished run from elsewhere.")
    if not get_token():
        say("warning: --push_to_hub will need a token. Run `hf auth login`, or set HF_TOKEN.")


@main_only
def upload(cfg: RunConfig, run_dir: Path) -> None:
    """The export is complete on disk by now, so a failure loses nothing."""
    repo, public = cfg.push_to_hub, cfg.public
    if not repo:
        return
    from huggingface_hub import HfApi
    from huggingface_hub.errors import HfHubHTTPError

    card = run_dir / "model" / "README.md"
    if card.is_file():  # an earlier release may have written a password into it
        write_text(card, without_login(card.read_text(encoding="utf-8")))
    api, private = HfApi(), None
    again = f"The model is intact in {run_dir / 'model'}. To try again: "
    again += f"--output_dir {for_shell(run_dir)} --push_to_hub {repo}"
    try:
        repo = api.create_repo(repo, private=not public, exist_ok=True).repo_id
        with suppress(HfHubHTTPError):
            private = api.model_info(repo).private
        if private is False and not public:
            raise ValueError("it exists and is public, which needs --public")
        api.upload_folder(repo_id=repo, folder_path=run_dir / "model", ignore_patterns=[".*", "*/.*"])
    except (Exception, KeyboardInterrupt) as error:
        raise RunError(f"could not upload to {repo}: {first_line(error).rstrip('.')}. {again}") from None
    say(f"uploaded the model to {api.endpoint}/{repo} ({'public' if public and not private else 'private'})")


# Predictions


def write_predictions(run: Run, files: Sequence[str], embeddings: Tensor | None, **columns: Sequence[object]) -> None:
    """predictions.csv and, if there are embeddings, embeddings.npy, row for row. That completes the predictions."""

    def write() -> None:
        write_csv(
            run.predictions_dir / "predictions.csv", ["file", *columns], zip(files, *columns.values(), strict=True)
        )
        if embeddings is not None:
            with (run.predictions_dir / "embeddings.npy").open("wb") as file:
                np.save(file, embeddings.numpy())

    on_main(write)
    say(f"predicted {len(files)} rows")
    run.finish_predictions()


def file_names(names: Iterable[str], suffix: str) -> list[str]:
    """For a file about each of the samples with these `names`: alike, but never outside its folder or twice."""
    found, taken = [], set[str]()
    for name in names:
        portable = re.sub(r'[<>:"|?*\x00-\x1f]', "_", re.sub(r"\.\w{1,5}$", "", name))
        *folders, stem = [part for part in re.split(r"[/\\]", portable) if part.strip(".")] or ["_"]
        folder = "".join(f"{_fitted(part, '')}/" for part in folders)
        unique, number = folder + _fitted(stem, suffix), 1
        while unique.lower() in taken:
            number += 1
            unique = folder + _fitted(stem, f"-{number}{suffix}")
        taken.add(unique.lower())
        found.append(unique)
    return found


def _fitted(stem: str, ending: str) -> str:
    """A name may have 255 bytes."""
    while len(os.fsencode(stem + ending)) > 255:
        stem = stem[: min(len(stem), 256) - 1]
    return stem + ending
