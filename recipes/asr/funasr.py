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
from readers.samples import Sample
from readers.speech import Corpus
from recipes.asr.ctc import check_frames
from recipes.asr.family import LANGUAGE_KEY, PUNCTUATED, Family, Heard, Inputs, Items, normalise, styles_of

_IGNORED = -1  # FunASR's padding of labels
_STYLES = ("withitn", "woitn")  # with punctuation and figures, or without
_EMOTIONS = ("HAPPY", "SAD", "ANGRY", "NEUTRAL", "FEARFUL", "DISGUSTED", "SURPRISED", "OTHER", "EMO_UNKNOWN")
_PLAIN_PARAFORMER = "ModelScope's iic/speech_paraformer-large_asr_nat-zh-cn-16k-common-vocab8404-pytorch"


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
        mean, _, among = model(**inputs, text=text, text_lengths=send(counts, device))
        return (mean * among).sum()

    def outputs(self, network: Any, inputs: Inputs) -> Tensor:
        x, lengths = network.encode(**inputs)
        weights = network.calc_predictor(x, lengths)[2]
        return torch.cat([network.cal_decoder_with_predictor(x, lengths, x, lengths)[0].flatten(), weights.flatten()])

    def decode(self, network: Any, inputs: Inputs, items: Items, timed: bool) -> list[Heard]:
        heard = []
        for x, item in zip(inputs["speech"], items, strict=True):
            options = {"data_type": "fbank", "device": x.device, "language": item.get("language") or "auto"}
            options["use_itn"] = self.config.use_itn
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
        own["use_itn"] = self.config.use_itn
        for section, name, path in self.config.files:
            shutil.copyfile(path, folder / Path(path).name)
            places.setdefault(section, {})[name] = Path(path).name
            settings.setdefault(section, {})[name] = None
        (folder / "config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
        (folder / "configuration.json").write_text(json.dumps({"framework": "pytorch", "file_path_metas": places}))
        (folder / "config.json").write_text(json.dumps(own))
        with (folder / "model.pt").open("wb") as file:
            torch.save(dict(weights), file)
        write_tensors(folder / WEIGHTS, weights)


class SenseVoice(Paraformer):
    LANGUAGES = ("zh", "en", "yue", "ja", "ko")

    def language_of(self, stated: str | None) -> str | None:
        if (code := super().language_of(stated)) not in (None, *self.LANGUAGES):
            raise UsageError(f"SenseVoice has no language {code}. It knows {', '.join(self.LANGUAGES)} and auto.")
        return code

    def labels(self, text: str, length: int, language: str | None) -> list[int]:
        """Four tags come first: language, emotion, event and style. One that the data leaves open is not trained."""
        ids = self._spelled(text)
        check_frames(ids, length)
        spoken = self._tag(language) if language else _IGNORED
        return [spoken, _IGNORED, _IGNORED, self._tag(_style_of(text, None)), *ids]

    def with_tags(self, labels: list[int], sample: Sample) -> list[int]:
        for tag in re.findall(r"<\|(.+?)\|>", sample.tags or ""):
            place = 3 if tag in _STYLES else 1 if tag in _EMOTIONS else 2
            labels[place] = self._tag(tag)
        return labels

    def _tag(self, name: str) -> int:
        if (number := self.tokenizer.sp.piece_to_id(f"<|{name}|>")) == self.tokenizer.sp.unk_id():
            raise ValueError(f"the model has no tag <|{name}|>")
        return number

    def look_at(self, corpus: Corpus) -> None:
        """It is asked for the style that most of its training has had."""
        styles = [_style_of(sample.text or "", sample.tags) for sample in corpus.samples[:: len(corpus) // 2000 + 1]]
        self.config.use_itn = 2 * styles.count("withitn") > len(styles)

    def outputs(self, network: Any, inputs: Inputs) -> Tensor:
        x = torch.cat([network.embed.weight.expand(len(inputs["speech"]), -1, -1), inputs["speech"]], dim=1)
        return network.ctc.log_softmax(network.encoder(x, inputs["speech_lengths"] + len(network.embed.weight))[0])

    def _length_as_given(self, length: int) -> Any:
        return [length]


def _style_of(text: str, tags: str | None) -> str:
    stated = [style for style in _STYLES if f"<|{style}|>" in (tags or "")]
    return stated[0] if stated else "withitn" if PUNCTUATED in styles_of(text) else "woitn"


FAMILIES = {"Paraformer": Paraformer, "SenseVoiceSmall": SenseVoice}


def find_folder(name: str) -> str | None:
    """For a folder with such a model, or a run that has exported one."""
    for folder in (name, os.path.join(name, "model")):
        if Path(folder, "model.pt").is_file() and Path(folder, "config.yaml").is_file():
            return folder
    return None


def refuse_short_name(name: str) -> None:
    if re.fullmatch(r"(?i)(paraformer|sensevoice)[\w-]*", name) and not os.path.exists(name):
        raise UsageError(
            f"{name} is a short name of FunASR's. Give a Hub id such as FunAudioLLM/SenseVoiceSmall, or the folder of "
            f"{_PLAIN_PARAFORMER}. FunASR's paraformer-zh is a SeACo model, which is not trained here."
        )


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
            raise UsageError(
                f"{folder} is a {kind}. It must be a SenseVoiceSmall or a plain Paraformer, such as {_PLAIN_PARAFORMER}"
            )
        model, built, printed = _build(os.path.abspath(folder))
        if missing := re.findall(r"miss key in ckpt: (\S+),", printed):
            raise ValueError(f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}")
    sections = {section: built.get(section) or {} for section in ("tokenizer_conf", "frontend_conf")}
    named = [(section, *item) for section, values in sections.items() for item in values.items()]
    model.config = SimpleNamespace(
        model_type=kind,
        settings=os.path.join(folder, "config.yaml"),
        files=[each for each in named if isinstance(each[2], str) and os.path.isfile(each[2])],
        use_itn=False,
    )
    if Path(folder, "config.json").is_file():
        own = read_config(Path(folder))
        vars(model.config).update({LANGUAGE_KEY: own.get(LANGUAGE_KEY, ""), "use_itn": own.get("use_itn", False)})
    if kind == "SenseVoiceSmall" and model.length_normalized_loss:
        # Its text's loss is a mean over the utterances. That of its four tags has to be one too, for passes to add up.
        model.length_normalized_loss = model.criterion_att.normalize_length = False
        model.criterion_att.register_forward_hook(lambda _layer, _inputs, loss: loss / 4)
    for layer in model.modules():
        if isinstance(layer, torch.nn.CTCLoss):
            layer.register_forward_pre_hook(_where_ctc_repeats)
    model.main_input_name, model.base_model_prefix = "speech", ""
    model.specaug = None  # the script does the masking
    frontend = built["frontend"]
    frontend.sampling_rate = frontend.fs
    frontend.dither = 0.0  # its noise would not follow the seed
    return model, frontend, built["tokenizer"]


def _where_ctc_repeats(_layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """CUDA's CTC gradient does not repeat, and MPS may have no CTC."""
    on_cpu = torch.are_deterministic_algorithms_enabled() or inputs[0].is_mps
    return tuple(x.cpu() for x in inputs) if on_cpu else inputs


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
            options: dict[str, Any] = {
                "disable_update": True,
                "trust_remote_code": False,
                "ignore_init_mismatch": False,
            }
            options["init_param"] = os.path.join(folder, "model.pt")  # or those that config.yaml was trained from
            model, built = AutoModel.build_model(model=folder, device="cpu", ncpu=torch.get_num_threads(), **options)
        finally:
            logging.disable(disabled)
    return model, built, printed.getvalue()
