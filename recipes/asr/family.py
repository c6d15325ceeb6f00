"""What a family of recognisers has to say of itself. It holds no weights, so loader workers can have a copy."""

import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from common.exports import EXPORT_VERSION, VERSION_KEY, WEIGHTS
from common.files import sync

# Names of languages, and what differs between their scripts: letter case, and spaces between words.


AUTO = "auto"
# Han, kana, Thai, Lao, Tibetan, Burmese and Khmer
UNSPACED = "\u3005\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003134f\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"
DOTLESS_I, DOTTED_I = "\u0131", "\u0130"
_DOTTED = ("tr", "tur", "az", "aze")  # these have both, each in both cases


def language_code(name: str) -> str:
    """From "German", "de", "de-AT" or "<|de|>". Anything else comes back in lower case."""
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

    name = name.strip("<|> ").lower()
    return TO_LANGUAGE_CODE.get(name) or {"jv": "jw", "nb": "no"}.get(code := re.split("[-_]", name)[0], code)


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


# In a model's config: a code, AUTO, or "" for none. A model without it is used as release 0dc087b would.
LANGUAGE_KEY = "plainloop_language"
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
    """`flag` is --language. Unless that is unset or `auto`, it overrules what the data says."""

    objective: Literal["ctc", "next token", "its own"]
    window: float | None = None  # the seconds to which every input is padded
    timed = False  # whether `decode` can give cues
    least_budget = 0.0  # the padded seconds that are decoded at once, however small a training pass is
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

    def features(self, wave: np.ndarray) -> tuple[Tensor, int]:
        """[time] or [time, channels], and how much of that is no padding."""
        x = self.extractor(wave, sampling_rate=self.rate, return_tensors="pt")[self.input_name][0]
        return x, len(x)

    def labels(self, text: str, length: int, language: str | None) -> list[int]:
        """Raises ValueError if the model could not write them for an input of that length."""
        raise NotImplementedError

    def inputs(self, x: Tensor, within: Tensor) -> Inputs:
        """From padded `features`, and where they are no padding."""
        return {self.input_name: x, **({"attention_mask": within.long()} if self.masked else {})}

    def outputs(self, network: Any, inputs: Inputs) -> Tensor:
        """Anything that depends on all the weights, for checking an export."""
        return network(**inputs).logits

    def decode(self, network: Any, inputs: Inputs, items: Items, timed: bool) -> list[Heard]:
        """Greedily."""
        raise NotImplementedError

    def spare_frozen(self, network: Any, twin: "tuple[Family, Any] | None" = None) -> None:
        """Let `decode` keep what frozen layers give, where that pays. `twin` has a network with the same ones."""

    def save(self, folder: Path, model: Any, weights: Mapping[str, Tensor]) -> None:
        save_pretrained(folder, model, self.extractor, self.tokenizer, weights)


def save_pretrained(folder: Path, model: Any, extractor: Any, tokenizer: Any, weights: Mapping[str, Tensor]) -> None:
    """As `transformers.pipeline` loads it. Each file is replaced whole, the weights last."""
    tied = (model._tied_weights_keys or ()) if getattr(model.config, "tie_word_embeddings", False) else ()
    setattr(model.config, VERSION_KEY, EXPORT_VERSION)
    with replacing_files(folder) as partial:
        untied = {name: x for name, x in weights.items() if name not in tied}
        model.save_pretrained(partial, state_dict=untied, max_shard_size="10TB")
        extractor.save_pretrained(partial)
        tokenizer.save_pretrained(partial)


@contextmanager
def replacing_files(folder: Path) -> Iterator[Path]:
    partial = folder / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    for file in sorted(partial.iterdir(), key=lambda file: file.name == WEIGHTS):
        file.chmod(folder.stat().st_mode & 0o666)
        sync(file)
        file.replace(folder / file.name)
    partial.rmdir()
