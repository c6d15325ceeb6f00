"""--lora: low-rank updates of a frozen recogniser's linear layers (Hu et al., 2021), through peft."""

import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from common.errors import UsageError, explained, some
from common.exports import export_folder
from common.hardware import return_freed_memory
from common.logs import say
from common.run.parameters import freeze_unreached
from common.state import plain_name
from readers.index import as_texts
from readers.speech import Corpus
from recipes.asr.ctc import Ctc, fit_vocabulary, in_case, letter_tokenizer
from recipes.asr.family import (
    AUTO,
    DOTLESS_I,
    DOTTED_I,
    LANGUAGE_KEY,
    is_known,
    is_unspaced,
    language_code,
    looks_turkish,
)
from recipes.asr.funasr import FAMILIES, download, funasr_folder, load_funasr
from recipes.asr.whisper import EncoderDecoder, Whisper, complete_generation_config, set_language
from recipes.hub import model_config

# Loading transformers' recognisers.


# The script masks features itself, within each utterance's true length. Dropped layers would stall DDP.
_SWITCHED_OFF = ("mask_time_prob", "mask_feature_prob", "layerdrop", "encoder_layerdrop", "decoder_layerdrop")


def load_pretrained(name: str, to_train: bool = True) -> tuple[Any, Any, Any]:
    """The model, its feature extractor and, unless a CTC model has no trained head, its tokenizer."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    remedy = "It must be a transformers CTC model or Whisper, another encoder-decoder recogniser, or one of FunASR's."
    with explained(f"cannot load {name}", remedy):
        config = transformers.AutoConfig.from_pretrained(name)
        _switch_off_masks_and_drops(config)
        if getattr(config, "vocab_size", 1) is None:  # only pre-trained: its head is made later
            config.vocab_size = 1
        writes = getattr(config, "is_encoder_decoder", False)
        kind = transformers.AutoModelForSpeechSeq2Seq if writes else transformers.AutoModelForCTC
        model, report = kind.from_pretrained(name, config=config, dtype=torch.float32, output_loading_info=True)
        if missing := [key for key in report["missing_keys"] if "_head" not in key]:
            raise ValueError(f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}")
        # They map their file. That may change during a long run, and Windows could not replace it.
        if to_train or os.name == "nt":
            for tensor in (*model.parameters(), *model.buffers()):
                tensor.data = tensor.data.clone()
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        trained_head = writes or not report["missing_keys"]
        tokenizer = transformers.AutoTokenizer.from_pretrained(name) if trained_head else None
    return model, extractor, tokenizer


def _switch_off_masks_and_drops(config: Any) -> None:
    config.update({key: 0.0 for key in _SWITCHED_OFF if hasattr(config, key)} | {"apply_spec_augment": False})
    for name in config.sub_configs:  # such as Parakeet's encoder
        if part := getattr(config, name, None):
            _switch_off_masks_and_drops(part)


def scratch() -> tuple[Any, Any]:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    stem = {
        "conv_dim": (32, 32, 64),
        "conv_kernel": (80, 8, 4),
        "conv_stride": (40, 4, 2),
        "feat_extract_norm": "layer",
    }
    config = transformers.Wav2Vec2Config(**sizes, **stem, num_conv_pos_embeddings=8, do_stable_layer_norm=True)
    config.update(dict.fromkeys(_SWITCHED_OFF[:3], 0.0) | {"apply_spec_augment": False})
    return transformers.Wav2Vec2ForCTC(config), transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)


# CTC models and Whisper, as release 0dc087b loaded them. Its runs resume through this; new ones use `families`.


SCRATCH = "scratch"  # a tiny Wav2Vec2 with random weights and no vocabulary


def load_recogniser(name: str, characters: Collection[str] = (), language: str | None = None) -> tuple[Any, Any, Any]:
    """The model, its feature extractor and its tokenizer. A CTC vocabulary gains whichever `characters` it lacks."""
    if name == SCRATCH:
        model, extractor, tokenizer = *scratch(), None
    else:
        name = str(export_folder(name))
        model_config(name)  # for its errors, which say what is wrong with a name
        model, extractor, tokenizer = load_pretrained(name)
    if model.config.model_type == "whisper":
        set_language(model, tokenizer, language)
    elif not getattr(model.config, "is_encoder_decoder", False):
        tokenizer = fit_vocabulary(model, tokenizer, lambda case: "".join(map(case, characters)))
    return model, extractor, tokenizer


# Recognisers behind one interface, `Family`: CTC models, Whisper, other encoder-decoders, and FunASR's.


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
            kind = model_config(str(export_folder(name))).get("model_type")
        except UsageError:
            if not (folder := download(name)):
                raise
        else:
            folder = download(name) if kind in FAMILIES else None
    return load_funasr(folder) if folder else load_pretrained(str(export_folder(name)), to_train)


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


_HEADS = ("lm_head", "ctc_head")  # a CTC model's, which is small and may have new characters
_OUTPUTS = ("proj_out", "output_layer", "ctc_lo", *_HEADS)


def add_lora(model: nn.Module, rank: int) -> dict[str, Any]:
    """To every linear layer that is not frozen yet. Returns facts about the frozen weights, for `Run.expect`."""
    try:
        from peft import LoraConfig, inject_adapter_in_model
    except ImportError:
        raise UsageError("--lora needs peft. Run: pip install peft") from None

    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    targets = [name for name, layer in layers.items() if layer.weight.requires_grad and not name.endswith(_OUTPUTS)]
    if not targets:
        raise UsageError("--freeze leaves no linear layer for --lora. Freeze less.")
    spells = not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    heads = [p for name, p in model.named_parameters() if spells and name.startswith(_HEADS) and p.requires_grad]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets), model)
    for parameter in heads:
        parameter.requires_grad_(True)
    frozen = [p.detach().flatten()[:: p.numel() // 64 + 1] for p in model.parameters() if not p.requires_grad]
    return {"weights": hashlib.sha256(torch.cat(frozen).numpy().tobytes()).hexdigest()[:16]}


def save_only_trained(model: nn.Module) -> None:
    """Leave the frozen weights out of its state. Call it after `accelerator.prepare`, which needs all of them."""
    frozen = {name for name, p in model.named_parameters(remove_duplicate=False) if not p.requires_grad}

    def leave_out(_module: nn.Module, state: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
        for name in frozen:
            state.pop(prefix + name, None)

    def excuse(_module: nn.Module, keys: Any) -> None:
        keys.missing_keys[:] = [name for name in keys.missing_keys if name not in frozen]

    model.register_state_dict_post_hook(leave_out)
    model.register_load_state_dict_post_hook(excuse)


@torch.no_grad()
def merged(model: nn.Module, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All weights under their first names, with the updates added in. `model` must have the `trained` ones."""
    every = {plain_name(name): p.detach().cpu() for name, p in model.named_parameters(remove_duplicate=False)}
    every |= trained
    for name, layer in model.named_modules():
        if hasattr(layer, "get_delta_weight"):
            key = plain_name(f"{name}.base_layer.weight")
            every[key] = every[key] + layer.get_delta_weight("default").cpu()
    return {name.replace(".base_layer.", "."): x for name, x in every.items() if ".lora_" not in name}
