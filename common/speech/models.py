"""CTC models and Whisper, as release 0dc087b loaded them. Its runs resume through this; new ones use `families`."""

from collections.abc import Collection
from typing import Any

from .._hub import model_config, model_folder
from ._ctc import fit_vocabulary, letter_case
from ._family import save_pretrained as save_recogniser
from ._transformers import load_pretrained, scratch
from ._whisper import set_language

__all__ = ["SCRATCH", "letter_case", "load_recogniser", "save_recogniser"]

SCRATCH = "scratch"  # a tiny Wav2Vec2 with random weights and no vocabulary


def load_recogniser(name: str, characters: Collection[str] = (), language: str | None = None) -> tuple[Any, Any, Any]:
    """The model, its feature extractor and its tokenizer. A CTC vocabulary gains whichever `characters` it lacks."""
    if name == SCRATCH:
        model, extractor, tokenizer = *scratch(), None
    else:
        name = model_folder(name)
        model_config(name)  # for its errors, which say what is wrong with a name
        model, extractor, tokenizer = load_pretrained(name)
    if model.config.model_type == "whisper":
        set_language(model, tokenizer, language)
    elif not getattr(model.config, "is_encoder_decoder", False):
        tokenizer = fit_vocabulary(model, tokenizer, lambda case: "".join(map(case, characters)))
    return model, extractor, tokenizer
