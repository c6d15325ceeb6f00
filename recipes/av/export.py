"""What train_av.py stores and opens again: the model's folder, a warm start, and the videos' labels and stills."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import torch
import torch.nn.functional as F
from torch import Tensor

from common.checkpoint import Checkpoint
from common.config import RunConfig
from common.errors import Unreadable, UsageError
from common.exports import (
    export_folder,
    find_start,
    is_model_folder,
    read_config,
    read_export,
    starting_weights,
    write_model,
)
from common.files import write_csv
from common.logs import say
from common.ranks import on_main
from common.run import Run, outputs, parameters
from common.run.report import Figure, table, tag
from common.state import load_weights, subset
from readers.clips import ClipSet
from readers.index import as_column, digest
from recipes.av.encoders import DESCRIPTION, pretrained_names
from recipes.av.videos import Rows, plain
from recipes.vision.evaluation import probe_columns
from recipes.vision.figures import as_image, caption_of, picture

_Config = TypeVar("_Config", bound=RunConfig)

# The model's folder

# What config.json says of the networks and of their input. Loading uses all settings, so add nothing here.
_MODEL_SETTINGS = ("video_model", "audio_model", "width", "head", "heads", "clusters")
_INPUT_SETTINGS = ("frames", "fps", "image_size", "motion_only", "audio_seconds", "sample_rate", "mel_bands")
_SOUND_STATISTICS = ("audio_mean", "audio_std")
_DESCRIBING_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")

_SNIPPET = """\
from readers.clips import ClipSet
from readers.sources import read_source
from readers.video import VIDEO_EXTENSIONS
from torch.utils.data import default_collate
from train_av import load_model  # `plainloop copy av .` puts it here

model = load_model(folder)
samples = read_source(video, VIDEO_EXTENSIONS)
count = 8 if model.cfg.scan_seconds else 1  # clips, spread over the video
clips = default_collate([ClipSet(samples, model.cfg.clip, place=(i + 0.5) / count)[0] for i in range(count)])
out = model(clips)
logits = out["video_logits"] + out["audio_logits"] * clips["audible"][:, None, None]
cluster = logits[:, :, 0].softmax(dim=1).mean(dim=0).argmax()
"""


def write(
    folder: Path,
    cfg: RunConfig,
    weights: Mapping[str, Tensor],
    pretrained: Mapping[str, str],
    pixels: dict[str, float],
    classes: Sequence[str],
) -> None:
    """It opens without the `pretrained` models that it began with. `pixels` says how the picture is normalised."""
    for setting, name in pretrained.items():
        _describe(name, folder / f"{setting}{DESCRIPTION}")
    settings = outputs.model_settings(cfg)
    config: dict[str, Any] = {
        "model": {name: settings[name] for name in _MODEL_SETTINGS},
        "preprocessing": pixels | {name: settings[name] for name in _SOUND_STATISTICS + _INPUT_SETTINGS},
        "plainloop_settings": settings,
    }
    write_model(folder, config | ({"label_names": list(classes)} if classes else {}), weights)


def _describe(name: str, folder: Path) -> None:
    """Copy what it takes to build the model again."""
    from huggingface_hub import try_to_load_from_cache

    if not is_model_folder(name) and "/" not in name:  # timm knows it by that name
        return
    folder.mkdir(parents=True, exist_ok=True)
    for file in _DESCRIBING_FILES:
        path = export_folder(name) / file if is_model_folder(name) else try_to_load_from_cache(name, file)
        if isinstance(path, str | Path) and Path(path).is_file():
            shutil.copyfile(path, folder / file)


def read(folder: Path, settings: type[_Config]) -> tuple[_Config, list[str], dict[str, Tensor]]:
    """The settings that build its model, a classifier's classes, and the weights."""
    cfg = outputs.restore_settings(settings, _settings(folder), folder)
    config, weights = read_export(folder)
    return cfg, config.get("label_names", []), weights


def _settings(folder: Path, by_hub_id: bool = False) -> dict[str, Any]:
    """A pretrained model is named by its description in the export, or `by_hub_id` if it has one."""
    config = read_config(folder)
    if not {"model", "preprocessing"} <= config.keys():
        raise UsageError(f"{folder} holds no model of train_av.py. Give a run of that script.")
    described = config["model"] | {name: config["preprocessing"][name] for name in _INPUT_SETTINGS}
    values = config.get("plainloop_settings", described)  # the earliest exports have only the description
    for setting, name in pretrained_names(values["video_model"], values["audio_model"]).items():
        path = folder.absolute() / f"{setting}{DESCRIPTION}"
        if path.is_dir() and not (by_hub_id and "/" in name):
            values[setting] = str(path)
    return values


def write_card(run: Run, model: Any, metrics: Mapping[str, float], pretrained: Mapping[str, str]) -> None:
    kinds, snippet = f"{model.cfg.clusters} clusters", _SNIPPET
    if model.classes:
        kinds, snippet = (
            f"{len(model.classes)} classes",
            _SNIPPET.replace("cluster", "best") + "label = model.classes[best]\n",
        )
    summary = f"Picture and sound encoders that sort videos into {kinds}, trained with plainloop."
    outputs.write_model_card(run, "SeLaVi", summary, metrics, snippet, "plainloop", sources=list(pretrained.values()))


# --init_from


def warm_start(model: Any, source: str) -> bool:
    """Returns whether a classifier has kept its heads. Clusters have no names, so theirs need only the same shape."""
    start, stored = find_start(source), starting_weights(source)
    if isinstance(start, Checkpoint):
        names = start.manifest.get("facts", {}).get("the training data", {}).get("class names")
        same = start.manifest["settings"].get("supervised") and names == digest(as_column(model.classes))
    else:
        same = read_config(start).get("label_names") == model.classes
    for name in ("video", "audio"):
        load_weights(model.get_submodule(name), subset(stored, name))
    new = ("video_heads", "audio_heads") if model.classes and not same else ()
    parameters.take_what_fits(model, stored, source, besides=("video", "audio", *new))
    return bool(same)


def architecture(source: str) -> dict[str, Any]:
    """The settings that its weights depend on."""
    start = find_start(source)
    settings = start.manifest["settings"] if isinstance(start, Checkpoint) else _settings(start, by_hub_id=True)
    return {name: settings[name] for name in _MODEL_SETTINGS + _INPUT_SETTINGS + _SOUND_STATISTICS if name in settings}


def with_stored_statistics(cfg: _Config) -> _Config:
    """The log-mels' statistics have to stay with the weights that were trained on them, unless flags give others."""
    resumes = any(Path(cfg.output_dir).glob("checkpoints/step-*"))
    given = any(getattr(cfg, name) != getattr(type(cfg)(), name) for name in _SOUND_STATISTICS)
    if cfg.action == "train" and cfg.init_from and not resumes and not given:
        stored = architecture(cfg.init_from)
        for name in stored.keys() & set(_SOUND_STATISTICS):
            setattr(cfg, name, float(stored[name]))
    return cfg


# The videos' labels. `rows` has each head's cluster by `both` modalities, and the first head's `confidence`

_PER_CLUSTER, _MOST_STILLS = 8, 1500


def write_clusters(run: Run, clips: ClipSet, rows: Rows, count: int) -> None:
    """clusters.csv, and stills of the `count` clusters for the report."""
    files, columns = _labels(clips, rows)
    path = run.dir / "clusters.csv"
    on_main(lambda: write_csv(path, ["file", *columns], zip(files, *columns.values(), strict=True)))
    say(f"the labels of {len(files)} videos are in {path}")
    run.illustrate(lambda: _contact_sheets(clips, rows, count, run.dir))


def write_predictions(run: Run, clips: ClipSet, rows: Rows, classes: Sequence[str]) -> None:
    """A classifier's `classes` take the clusters' place. A stored probe's come beside them."""
    files, columns = _labels(clips, rows)
    if classes:
        columns = {"label": [classes[number] for number in columns["cluster"]], "confidence": columns["confidence"]}
    elif probe := probe_columns(run, rows["embedding"]):
        columns |= {"label": probe["label"], "label_confidence": probe["confidence"]}
    outputs.write_predictions(run, files, rows["embedding"], **columns)


def _labels(clips: ClipSet, rows: Rows) -> tuple[list[str], dict[str, list[Any]]]:
    files = [clips.samples[i].title for i in rows["index"].tolist()]
    return files, {"cluster": rows["both"][:, 0].tolist(), "confidence": rows["confidence"].tolist()}


def _contact_sheets(clips: ClipSet, rows: Rows, count: int, report: Path) -> Figure:
    """A still is from its video's `place`, or else its middle. It links to the file, from the folder `report`."""
    clips = replace(plain(clips), format=replace(clips.format, size=112), cache=None)
    index, cluster = rows["index"], rows["both"][:, 0]
    typicality = _typicality(rows["embedding"], cluster)
    place = dict(zip(index.tolist(), rows["place"].tolist(), strict=True)) if "place" in rows else {}
    most = max(1, min(_PER_CLUSTER, _MOST_STILLS // count))
    lines = []
    for number in range(count):
        members = index[cluster == number][typicality[cluster == number].argsort(descending=True, stable=True)]
        cells = []
        for i in members[torch.linspace(0, len(members) - 1, min(most, len(members))).long()].tolist():
            with suppress(Unreadable):
                sample = clips.samples[i]
                video = replace(clips, place=place.get(i, 0.5))[i]["video"]
                still = picture(as_image(video[:, video.shape[1] // 2]), caption_of(sample), sample.name)
                cells.append(_linked(still, sample.file, report) if os.path.isfile(sample.file) else still)
        lines.append([f"Cluster {number}: {len(members)} videos", *cells])
    caption = "Stills of each cluster's videos, from its most typical member to its least. Each links to its file."
    return Figure("Clusters", caption, table([], lines, "pictures"))


def _typicality(embeddings: Tensor, cluster: Tensor) -> Tensor:
    """How close each video is to the mean of its cluster. Confidences are nearly all 1, and cannot tell."""
    x = F.normalize(embeddings - embeddings.mean(dim=0))
    centres = x.new_zeros(int(cluster.max()) + 1, x.shape[1]).index_add_(0, cluster, x)
    return (x * F.normalize(centres)[cluster]).sum(dim=1)


def _linked(still: str, file: str, report: Path) -> str:
    try:
        address = "./" + quote(os.fsencode(os.path.relpath(file, report).replace(os.sep, "/")))
    except ValueError:  # on another of Windows' drives
        address = Path(file).absolute().as_uri()
    return tag("a", still, href=address)
