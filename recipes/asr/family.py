"""What all recognisers share: the interface `Family`, and what languages mean for a text.

To add a kind of model, subclass `Family` and name it in `FAMILIES` of models.py.
"""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from common.exports import EXPORT_VERSION, VERSION_KEY, WEIGHTS
from common.run.speed import send
from readers.samples import Sample
from readers.speech import Corpus

AUTO = "auto"
# In a model's config: a code, AUTO, or "" for none. A model without it is used as release 0dc087b would.
LANGUAGE_KEY = "plainloop_language"
CASED, PUNCTUATED = "cased", "punctuated"  # the styles that a text can have
_SHORTEST_S = 0.1  # a shorter sound is padded, so that the convolutions give a frame

Inputs = dict[str, Tensor]
Items = Sequence[Mapping[str, Any]]  # each has the `length` of its features, its `seconds`, and perhaps its `language`


class Cue(NamedTuple):
    start: float  # in seconds
    end: float
    text: str


class Heard(NamedTuple):
    text: str
    language: str | None = None  # if it was detected
    cues: Sequence[Cue] | None = None  # if they were asked for, and the family has times


class Family:
    """It holds no weights, so loader workers can have a copy.

    `flag` is --language. Unless that is unset or `auto`, it overrules what the data says.
    """

    window: float | None = None  # the seconds to which every input is padded
    timed = False  # whether `decode` can give cues
    least_budget = 0.0  # the padded seconds that are decoded at once, however small a training pass is
    styles = frozenset({CASED, PUNCTUATED})  # that its vocabulary allows
    trunk: Any = None  # with --cache_frozen, the `Trunk` of frozen.py, which no worker gets
    library = "transformers"
    snippet = """\
from transformers import pipeline

recognise = pipeline("automatic-speech-recognition", folder)
text = recognise(wave)["text"]  # a NumPy array at 16 kHz; a file name needs FFmpeg on the system
"""

    def __init__(self, model: Any, extractor: Any, tokenizer: Any, flag: str | None) -> None:
        self.config, self.extractor, self.tokenizer = model.config, extractor, tokenizer
        self.rate: int = extractor.sampling_rate
        self.input_name: str = model.main_input_name
        # A model that was trained without an attention mask hears padding as silence.
        self.masked: bool = getattr(extractor, "return_attention_mask", True)
        self.language: str | None = getattr(self.config, LANGUAGE_KEY, None)
        self._follows_data = self.language is not None and (flag or AUTO).lower() == AUTO

    def language_of(self, stated: str | None) -> str | None:
        """The code for an utterance whose data says `stated`. None if it is unknown."""
        if stated and self._follows_data:
            return language_code(stated)
        return None if self.language == AUTO else self.language or None

    def item(self, wave: np.ndarray) -> dict[str, Any]:
        """`input` is what `features` gives, of which `length` is no padding. `cost` is in padded seconds."""
        wave = np.pad(wave, (0, max(0, int(_SHORTEST_S * self.rate) - len(wave))))
        x, length = self.features(wave)
        seconds = len(wave) / self.rate
        return {"input": x, "length": length, "seconds": seconds, "cost": self.window or seconds}

    def batch(self, items: Items, device: torch.device) -> Inputs:
        """The model's inputs, without augmentation."""
        x, lengths = padded(items, device)
        return self.inputs(x, within(lengths, x))

    # What a family fills in

    def features(self, wave: np.ndarray) -> tuple[Tensor, int]:
        """[time] or [time, channels], and how much of that is no padding."""
        x = self.extractor(wave, sampling_rate=self.rate, return_tensors="pt")[self.input_name][0]
        return x, len(x)

    def labels(self, text: str, length: int, language: str | None) -> list[int]:
        """Raises ValueError if the model could not write them for an input of that length."""
        raise NotImplementedError

    def with_tags(self, labels: list[int], sample: Sample) -> list[int]:
        """For a model that also tells what kind of sound it hears."""
        return labels

    def look_at(self, corpus: Corpus) -> None:
        """Before training on it, for whatever the export has to remember of that."""

    def inputs(self, x: Tensor, within: Tensor) -> Inputs:
        """From padded `features`, and where they are no padding."""
        return {self.input_name: x, **({"attention_mask": within.long()} if self.masked else {})}

    def loss(self, model: Any, inputs: Inputs, labels: Tensor) -> Tensor:
        """Summed over the labels, which are on the CPU and have -100 for padding.

        Only for a model that is neither a `Ctc` nor an `EncoderDecoder`: their losses are in the script.
        """
        raise NotImplementedError

    def outputs(self, network: Any, inputs: Inputs) -> Tensor:
        """Anything that depends on all the weights, for checking an export."""
        return network(**inputs).logits

    def decode(self, network: Any, inputs: Inputs, items: Items, timed: bool) -> list[Heard]:
        """Greedily."""
        raise NotImplementedError

    def spare_frozen(self, network: Any, twin: "tuple[Family, Any] | None" = None) -> None:
        """Let `decode` keep what frozen layers give, where that pays. `twin` has a network with the same ones."""

    def save(self, folder: Path, model: Any, weights: Mapping[str, Tensor]) -> None:
        """As `transformers.pipeline` loads it."""
        tied = (model._tied_weights_keys or ()) if getattr(model.config, "tie_word_embeddings", False) else ()
        setattr(model.config, VERSION_KEY, EXPORT_VERSION)
        untied = {name: x for name, x in weights.items() if name not in tied}
        model.save_pretrained(folder, state_dict=untied, max_shard_size="10TB")
        (folder / WEIGHTS).chmod(folder.stat().st_mode & 0o666)  # for whoever can read the folder
        self.extractor.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


def padded(items: Items, device: torch.device) -> tuple[Tensor, Tensor]:
    """Their features on the device, [utterances, time, ...], and their true lengths on the CPU."""
    x = pad_sequence([item["input"] for item in items], batch_first=True)
    return send(x, device), torch.tensor([item["length"] for item in items])


def within(lengths: Tensor, x: Tensor) -> Tensor:
    """[utterances, time]: where `x` is no padding."""
    return torch.arange(x.shape[1], device=x.device) < send(lengths, x.device)[:, None]


# Names of languages, and what differs between their scripts: letter case, and spaces between words

# Han, kana, Thai, Lao, Tibetan, Burmese and Khmer
UNSPACED = "\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
DOTLESS_I, DOTTED_I = "\u0131", "\u0130"
_DOTTED = ("tr", "tur", "az", "aze")  # these have both, each in both cases
# NFKC takes the vowel AM of Thai and of Lao apart. Greek writes one letter in two ways.
_SAME = {"\u0e4d\u0e32": "\u0e33", "\u0ecd\u0eb2": "\u0eb3", "\u03c2": "\u03c3", "\u2019": "'", "\u200b": ""}


def language_code(name: str) -> str:
    """From "German", "de", "de-AT" or "<|de|>". Anything else comes back in lower case."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    name = name.strip("<|> ").lower()
    code = re.split("[-_]", name)[0]
    return TO_LANGUAGE_CODE.get(name) or {"jv": "jw", "nb": "no"}.get(code, code)


def is_known(code: str) -> bool:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return code in LANGUAGES or code in _DOTTED


def lower(text: str, code: str | None) -> str:
    """Python would add a dot to a dotted capital I."""
    return (text.replace("I", DOTLESS_I) if code in _DOTTED else text).replace(DOTTED_I, "i").lower()


def upper(text: str, code: str | None) -> str:
    """Letter for letter. Python would turn a sharp s into SS, for example."""
    text = (text.replace("i", DOTTED_I) if code in _DOTTED else text).replace("\u00df", "\u1e9e")
    if len(capitals := text.upper()) == len(text):
        return capitals
    return "".join(letter if len(letter.upper()) > 1 else letter.upper() for letter in text)


def looks_turkish(texts: Sequence[str]) -> bool:
    text = "".join(texts)
    return 10 * (text.count(DOTLESS_I) + text.count(DOTTED_I)) > text.count("i") + text.count("I")


def is_unspaced(texts: Sequence[str]) -> bool:
    """For most of them. A Latin word counts as much as a Chinese character."""
    text = " ".join(texts)
    return len(re.findall(f"[{UNSPACED}]", text)) > len(re.findall(rf"[^\W{UNSPACED}]+", text))


def styles_of(text: str) -> frozenset[str]:
    """A cased text has both capitals and small letters. Apostrophes and hyphens are spelling, and no punctuation."""
    cased = any(map(str.isupper, text)) and any(map(str.islower, text))
    punctuated = any(unicodedata.category(c).startswith("P") and c not in "'\u2019-_" for c in text)
    return frozenset(style for style, found in [(CASED, cased), (PUNCTUATED, punctuated)] if found)


def normalise(text: str, language: str | None = None) -> str:
    """What is compared: no letter case, and no punctuation but an apostrophe inside a word."""
    text = lower(unicodedata.normalize("NFKC", text), language and language_code(language))
    for written, meant in _SAME.items():
        text = text.replace(written, meant)
    kept = "".join(" " if c != "'" and unicodedata.category(c).startswith("P") else c for c in text)
    words = [word.strip("'") for word in kept.split()]
    return " ".join(word for word in words if word)
