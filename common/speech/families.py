"""Recognisers behind one interface, `Family`: CTC models, Whisper, other encoder-decoders, and FunASR's."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from .._host import return_freed_memory
from .._hub import explained, model_config, model_folder
from .._messages import some
from ..data._texts import as_texts
from ..errors import UsageError
from ..logs import say
from ..run.parameters import freeze_unreached
from ._ctc import Ctc, fit_vocabulary, in_case, letter_tokenizer
from ._decoders import EncoderDecoder
from ._family import LANGUAGE_KEY, Family
from ._funasr import FAMILIES, download, funasr_folder, load_funasr
from ._languages import AUTO, DOTLESS_I, DOTTED_I, is_known, is_unspaced, language_code, looks_turkish
from ._transformers import load_pretrained, scratch
from ._whisper import Whisper, complete_generation_config, set_language
from .corpus import Corpus
from .models import SCRATCH

__all__ = ["Family", "family_of", "main_metric", "open_recogniser"]

_LOOKED_AT = 2000  # transcripts, to judge their script


def family_of(model: Any, extractor: Any, tokenizer: Any, language: str | None = None, limit: float = 60) -> Any:
    """`language` is the flag, and `limit` the longest utterance to train on."""
    kind = {"whisper": Whisper, **FAMILIES}.get(model.config.model_type)
    if kind or getattr(model.config, "is_encoder_decoder", False):
        return (kind or EncoderDecoder)(model, extractor, tokenizer, language)
    return Ctc(model, extractor, tokenizer, language, limit)


def main_metric(corpus: Corpus) -> str:
    return "cer" if is_unspaced(_some_texts(corpus)) else "wer"


def open_recogniser(name: str, language: str | None = None, corpus: Corpus | None = None) -> tuple[Any, Any, Any]:
    """The model, its feature extractor and its tokenizer, set to `language`.

    To train on a `corpus`, it is set to the languages of that, and a CTC vocabulary gains the characters that it lacks.
    """
    model, extractor, tokenizer = _load(name, to_train=bool(corpus))
    stated = sorted(corpus.samples.counts("language")) if corpus else []
    if stated and language and language.lower() != AUTO:
        say(f"note: --language {language} overrules the data's languages, {some(stated)}")
    chosen = language or _language_of_all(corpus, stated)
    if model.config.model_type == "whisper":
        code = _whisper_language(model, tokenizer, chosen, language, stated, training=bool(corpus))
    elif corpus and getattr(model.config, "adapter_attn_dim", None) and hasattr(tokenizer, "set_target_lang"):
        code, tokenizer = _load_adapter(model, tokenizer, language, chosen)
    else:
        code = _plain_language(model, language, chosen, corpus)
    setattr(model.config, LANGUAGE_KEY, code)

    if tokenizer is None or isinstance(family := family_of(model, extractor, tokenizer, language, 0), Ctc):
        follows = (language or AUTO).lower() == AUTO
        return model, extractor, fit_vocabulary(model, tokenizer, lambda case: _spelled(corpus, case, code, follows))
    for each in [*stated, None]:
        family.language_of(each)
    if corpus and family.objective == "its own":  # which parts it uses depends on its settings
        x = family.features(torch.linspace(0, 9000, 2 * family.rate).sin().numpy())[0][None]
        labels = torch.tensor([_any_labels(family, corpus, x.shape[1])])
        freeze_unreached(model, family.loss(model, family.inputs(x, torch.ones(x.shape[:2], dtype=torch.bool)), labels))
    return model, extractor, tokenizer


def _load(name: str, to_train: bool) -> tuple[Any, Any, Any]:
    return_freed_memory()
    if name == SCRATCH:
        return *scratch(), None
    if not (folder := funasr_folder(name)):
        try:
            kind = model_config(model_folder(name)).get("model_type")
        except UsageError:
            if not (folder := download(name)):
                raise
        else:
            folder = download(name) if kind in FAMILIES else None
    return load_funasr(folder) if folder else load_pretrained(model_folder(name), to_train)


def _language_of_all(corpus: Corpus | None, stated: Sequence[str]) -> str | None:
    if not corpus or not stated:
        return None
    same = len(set(map(language_code, stated))) == 1 and corpus.samples.count_filled("language") == len(corpus)
    return stated[0] if same else AUTO


def _whisper_language(
    model: Any, tokenizer: Any, chosen: str | None, flag: str | None, stated: Sequence[str], training: bool
) -> str | None:
    if not training and not flag and not hasattr(model.generation_config, "is_multilingual"):
        set_language(model, tokenizer, None)
        return None  # an earlier release has trained it without a language's token
    complete_generation_config(model, tokenizer)
    known = {token.strip("<|>") for token in getattr(model.generation_config, "lang_to_id", None) or ["en"]}
    if not flag and (others := [each for each in stated if language_code(each) not in known]):
        raise UsageError(
            f"this Whisper has no language {some(others)}. Correct the data, or overrule it with --language."
        )
    if flag and not model.generation_config.is_multilingual and language_code(flag) not in ("en", AUTO):
        raise UsageError(f"this Whisper knows only English, and not --language {flag}. Choose a multilingual one.")
    return set_language(model, tokenizer, chosen)


def _load_adapter(model: Any, tokenizer: Any, flag: str | None, chosen: str | None) -> tuple[str, Any]:
    """MMS has an adapter and a vocabulary for each language. The export has only the chosen ones."""
    own = getattr(model.config, LANGUAGE_KEY, None) or tokenizer.target_lang or ""
    offered = [code for code, vocabulary in tokenizer.vocab.items() if isinstance(vocabulary, dict)] or [own]
    code = next((each for each in offered if each.lower() == (chosen or own).lower()), None)
    if code is None:
        near = [each for each in offered if each[:2] == (chosen or "")[:2].lower()] or offered
        what = f"--language {flag}" if flag else "the data's languages"
        raise UsageError(
            f"this model has no adapter for {what}. Give --language one of its codes, such as {some(near)}."
        )
    if code != own:
        with explained(f"cannot load the adapter for {code}", "Check that the model has its file."):
            model.load_adapter(code)
        tokenizer.set_target_lang(code)
    say(f"language: the adapter {code}")
    return code, letter_tokenizer(tokenizer.encoder, like=tokenizer)


def _plain_language(model: Any, flag: str | None, chosen: str | None, corpus: Corpus | None) -> str:
    """Most models are told no language. It still decides their letter case and their scores."""
    own = getattr(model.config, LANGUAGE_KEY, None)
    code = language_code(chosen) if chosen else own or ""
    if flag and own and getattr(model.config, "adapter_attn_dim", None):
        if flag.lower() != own.lower():
            raise UsageError(f"this model has only its adapter for {own}, and none for --language {flag}.")
        return own
    if flag and code != AUTO and not is_known(code) and (corpus or own is not None):
        raise UsageError(f"--language {flag} is unknown. Give a name or a code, such as german or de, or drop it.")
    if flag and model.config.model_type != "SenseVoiceSmall":
        say("note: this model is told no language, so --language affects only letter case and scores")
    if not code and corpus and corpus.characters & {DOTLESS_I, DOTTED_I} and looks_turkish(_some_texts(corpus)):
        say("note: the transcripts look Turkish, so I and i are different letters (--language overrules that)")
        return "tr"
    return code


def _spelled(corpus: Corpus | None, case: Any, code: str | None, follows: bool) -> Collection[str]:
    """A Greek sigma's form depends on its place, and a Turkish i's case on its utterance's language."""
    if not corpus:
        return ()
    if "\u03a3" not in corpus.characters and not (follows and code == AUTO):
        return in_case(case, " ".join(corpus.characters), code)
    letters: set[str] = set()
    for sample in corpus.samples:
        own = language_code(sample.language) if sample.language and follows else code
        letters.update(in_case(case, sample.text or "", own))
    return letters


def _some_texts(corpus: Corpus) -> list[str]:
    return as_texts(corpus.samples[:: len(corpus) // _LOOKED_AT + 1].column("text"))


def _any_labels(family: Any, corpus: Corpus, frames: int) -> list[int]:
    for text in _some_texts(corpus):
        try:
            return family.labels(text, 1 << 20, None)[: frames // 3]
        except ValueError:
            continue
    raise UsageError("the model's vocabulary cannot spell any transcript. Choose a model for their language.")
