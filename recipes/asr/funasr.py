"""Paraformer and SenseVoice, through the `funasr` package."""

import io
import json
import logging
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor

from common.checkpoint import write_tensors
from common.errors import UsageError, explained
from common.exports import EXPORT_VERSION, VERSION_KEY, WEIGHTS, read_config
from common.files import could_be_hub_id
from common.run.speed import send
from recipes.asr.ctc import check_frames
from recipes.asr.family import LANGUAGE_KEY, Family, Heard, Inputs, Items, normalise, replacing_files

_IGNORED = -1  # FunASR's padding of labels


class Paraformer(Family):
    library = "funasr"
    snippet = """\
from funasr import AutoModel

model = AutoModel(model=folder, disable_update=True)
text = model.generate(wave)[0]["text"]  # a NumPy array at 16 kHz, or a file name
"""

    def features(self, wave: np.ndarray) -> tuple[Tensor, int]:
        x = self.extractor(torch.tensor(wave, dtype=torch.float32)[None], [len(wave)])[0][0]
        return x, len(x)

    def labels(self, text: str, length: int, language: str | None) -> list[int]:
        ids = self._spelled(text)
        if len(ids) >= length:
            raise ValueError(f"its transcript has {len(ids)} tokens, and its sound gives {length} frames")
        return ids

    def _spelled(self, text: str) -> list[int]:
        """Paraformer's vocabularies have neither capitals nor punctuation."""
        unknown = self.tokenizer.sp.unk_id() if hasattr(self.tokenizer, "sp") else self.tokenizer.unk_id
        for spelling in (text, normalise(text)):
            if (ids := self.tokenizer.encode(spelling)) and unknown not in ids:
                return ids
        raise ValueError("the model's vocabulary cannot spell its transcript")

    def inputs(self, x: Tensor, within: Tensor) -> Inputs:
        return {"speech": x, "speech_lengths": within.sum(dim=1)}

    def loss(self, model: Any, inputs: Inputs, labels: Tensor) -> Tensor:
        device = inputs["speech"].device
        counts = (labels != -100).sum(dim=1)
        text = send(labels.clamp(min=_IGNORED), device)
        loss = model(**inputs, text=text, text_lengths=send(counts, device))[0].sum()
        return loss * (int(counts.sum()) if self.config.mean_over_labels else len(labels))

    def outputs(self, network: Any, inputs: Inputs) -> Tensor:
        x, lengths = network.encode(**inputs)
        weights = network.calc_predictor(x, lengths)[2]
        return torch.cat([network.cal_decoder_with_predictor(x, lengths, x, lengths)[0].flatten(), weights.flatten()])

    def decode(self, network: Any, inputs: Inputs, items: Items, timed: bool) -> list[Heard]:
        heard = []
        for x, item in zip(inputs["speech"], items, strict=True):
            options = {"data_type": "fbank", "device": x.device, "language": item.get("language") or "auto"}
            x, length = x[None, : item["length"]].clone(), torch.tensor(self._length_as_given(item["length"]))
            found = network.inference(x, length, ["utterance"], self.tokenizer, self.extractor, **options)
            heard.append(Heard(re.sub(r"<\|\w+\|>", "", found[0][0]["text"]) if found else ""))
        return heard

    def _length_as_given(self, length: int) -> Any:
        return [[length]]

    def save(self, folder: Path, model: Any, weights: Mapping[str, Tensor]) -> None:
        """FunASR reads model.pt, and the rest of this project the same weights as safetensors."""
        settings = yaml.safe_load(Path(self.config.settings).read_bytes())
        settings["frontend_conf"] = {**settings.get("frontend_conf", {}), "dither": 0.0}
        places: dict[str, Any] = {"init_param": "model.pt", "config": "config.yaml"}
        own = {"model_type": self.config.model_type, LANGUAGE_KEY: self.language, VERSION_KEY: EXPORT_VERSION}
        with replacing_files(folder) as partial:
            for section, name, path in self.config.files:
                shutil.copyfile(path, partial / Path(path).name)
                places.setdefault(section, {})[name] = Path(path).name
                settings.setdefault(section, {})[name] = None
            (partial / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
            (partial / "configuration.json").write_text(json.dumps({"framework": "pytorch", "file_path_metas": places}))
            (partial / "config.json").write_text(json.dumps(own))
            with (partial / "model.pt").open("wb") as file:
                torch.save(dict(weights), file)
            write_tensors(partial / WEIGHTS, weights)


class SenseVoice(Paraformer):
    LANGUAGES = ("zh", "en", "yue", "ja", "ko")

    def language_of(self, stated: str | None) -> str | None:
        if (code := super().language_of(stated)) not in (None, *self.LANGUAGES):
            raise UsageError(f"SenseVoice has no language {code}. It knows {', '.join(self.LANGUAGES)} and auto.")
        return code

    def labels(self, text: str, length: int, language: str | None) -> list[int]:
        """Four tags come first. As in FunASR's trainer, an utterance without them is neutral speech."""
        ids = self._spelled(text)
        check_frames(ids, length)
        tags = [self.tokenizer.sp.piece_to_id(f"<|{tag}|>") for tag in (language, "NEUTRAL", "Speech", "woitn")]
        return [tags[0] if language else _IGNORED, *tags[1:], *ids]

    def outputs(self, network: Any, inputs: Inputs) -> Tensor:
        x = torch.cat([network.embed.weight.expand(len(inputs["speech"]), -1, -1), inputs["speech"]], dim=1)
        return network.ctc.log_softmax(network.encoder(x, inputs["speech_lengths"] + len(network.embed.weight))[0])

    def _length_as_given(self, length: int) -> Any:
        return [length]


FAMILIES = {"Paraformer": Paraformer, "SenseVoiceSmall": SenseVoice}


def find_folder(name: str) -> str | None:
    """For a folder with such a model, or a run that has exported one."""
    for folder in (name, os.path.join(name, "model")):
        if Path(folder, "model.pt").is_file() and Path(folder, "config.yaml").is_file():
            return folder
    return None


def download(name: str) -> str | None:
    """None unless the Hub has such a model under that name."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    if not could_be_hub_id(name):
        return None
    try:
        hf_hub_download(name, "config.yaml")
        return find_folder(snapshot_download(name, ignore_patterns=["*/*", "*.py", "*.onnx", "*.md"]))
    except (OSError, errors.HfHubHTTPError, ValueError):
        return None


def load(folder: str) -> tuple[Any, Any, Any]:
    """The model gets a `config`, and its frontend a `sampling_rate`, as transformers' have."""
    with explained(f"cannot load {folder}", "It must be a Paraformer or SenseVoiceSmall that `funasr` loads."):
        kind = yaml.safe_load(Path(folder, "config.yaml").read_bytes())["model"]
        if kind not in FAMILIES:
            raise ValueError(f"it is a {kind}")
        model, built, printed = _build(os.path.abspath(folder))
        if missing := re.findall(r"miss key in ckpt: (\S+),", printed):
            raise ValueError(f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}")
    sections = {section: built.get(section) or {} for section in ("tokenizer_conf", "frontend_conf")}
    named = [(section, *item) for section, values in sections.items() for item in values.items()]
    model.config = SimpleNamespace(
        model_type=kind,
        settings=os.path.join(folder, "config.yaml"),
        files=[each for each in named if isinstance(each[2], str) and os.path.isfile(each[2])],
        mean_over_labels=model.length_normalized_loss,
    )
    if Path(folder, "config.json").is_file():
        setattr(model.config, LANGUAGE_KEY, read_config(Path(folder)).get(LANGUAGE_KEY, ""))
    model.main_input_name, model.base_model_prefix = "speech", ""
    model.specaug = None  # the script does the masking
    frontend = built["frontend"]
    frontend.sampling_rate = frontend.fs
    frontend.dither = 0.0  # its noise would not follow the seed
    return model, frontend, built["tokenizer"]


def _build(folder: str) -> tuple[Any, dict[str, Any], str]:
    """`AutoModel` itself would ask PyPI for a newer version. Nothing in the folder is run."""
    disabled = logging.root.manager.disable
    with redirect_stdout(io.StringIO()) as printed, torch.random.fork_rng(devices=[]):
        logging.disable(logging.WARNING)
        try:
            from funasr import AutoModel
        except ImportError:
            raise UsageError(f"{folder} is a FunASR model. Run: pip install 'funasr[knf]'") from None
        else:
            options = {"disable_update": True, "trust_remote_code": False, "ignore_init_mismatch": False}
            model, built = AutoModel.build_model(model=folder, device="cpu", ncpu=torch.get_num_threads(), **options)
        finally:
            logging.disable(disabled)
    return model, built, printed.getvalue()
