"""Opening a recogniser of any family, set to its languages: to train it, with or without LoRA, or from an export."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import jiwer
import numpy as np
import torch
from torch import Tensor, nn

from common.checkpoint import Checkpoint
from common.errors import Unreadable, UsageError, explained, some
from common.exports import export_folder, find_start, is_model_folder
from common.hardware import return_freed_memory
from common.logs import say
from common.ranks import on_main
from common.run import Run, parameters
from common.state import load_weights, plain_name
from readers.speech import Corpus
from recipes.asr import ctc, frozen, funasr, whisper
from recipes.asr.data import PIECE_SECONDS, some_texts, some_waves
from recipes.asr.family import (
    AUTO,
    DOTLESS_I,
    DOTTED_I,
    LANGUAGE_KEY,
    Family,
    is_known,
    language_code,
    looks_turkish,
    normalise,
)
from recipes.hub import model_config

Parts = tuple[Any, Any, Any]  # a model, its feature extractor and its tokenizer

SCRATCH = "scratch"  # a tiny Wav2Vec2 with random weights and no vocabulary
# By `model_type`. Any other model is an `EncoderDecoder` or a `Ctc`.
FAMILIES: dict[str, type[Family]] = {"whisper": whisper.Whisper, **funasr.FAMILIES}
_LISTENED_TO, _LISTENED_SECONDS = 10, 5  # utterances, and how long they should be
_PLACES = "places for its characters"  # a fact of "the vocabulary", which the checkpoints of earlier releases lack


def open_to_train(
    run: Run, name: str, language: str | None, corpus: Corpus, limit: float, lora: bool, new_head: int | None
) -> tuple[Any, Family]:
    """--model `name`, or what --init_from stands for. A resume must find the same language and vocabulary."""
    saved = run.saved_inputs
    name, checkpoint = _starting_point(run, name)
    if run.resumed and not lora:  # its own checkpoint has every weight
        checkpoint = None

    def heard(model: Any, extractor: Any) -> str:
        if run.resumed:
            return str(saved["the language"]["code"])
        waves = some_waves(corpus, extractor.sampling_rate)
        return on_main(lambda: whisper.detect_language(model, extractor, waves, run.accelerator.device))

    if run.resumed and "the language" not in saved:  # begun by release 0dc087b
        model, extractor, tokenizer = load_recogniser(name, corpus.characters, language)
    else:
        earlier = saved.get("the vocabulary", {}).get(_PLACES, "")
        model, extractor, tokenizer = open_recogniser(name, language, corpus, checkpoint, earlier, heard, new_head)
    family = family_of(model, extractor, tokenizer, language, limit)
    if not lora:  # which freezes all these anyway
        _freeze_unreached(model, family, [model])
    family.look_at(corpus)
    if family.language is not None and (not run.resumed or "the language" in saved):
        run.expect("the language", {"code": family.language})
    if hasattr(tokenizer, "get_vocab") and (not run.resumed or "the vocabulary" in saved):
        places = {token: place for token, place in tokenizer.get_vocab().items() if len(token) == 1}
        in_order = sorted(places, key=lambda character: (places[character], character))
        run.expect("the vocabulary", {"characters": "".join(sorted(places)), _PLACES: "".join(in_order)})
    return model, family


def open_export(run: Run, language: str | None, limit: float) -> tuple[Any, Family]:
    """At the end of training, the export has to remember its language. Afterwards, --language may overrule it."""
    overruling = None if run.cfg.action == "train" else language
    model, extractor, tokenizer = open_recogniser(str(run.export_dir), overruling)
    return model.to(run.accelerator.device).eval(), family_of(model, extractor, tokenizer, language, limit)


def family_of(model: Any, extractor: Any, tokenizer: Any, language: str | None, limit: float) -> Family:
    """`language` is the flag, and `limit` the longest utterance to train on."""
    if _is_ctc(model):
        return ctc.Ctc(model, extractor, tokenizer, language, limit)
    return FAMILIES.get(model.config.model_type, whisper.EncoderDecoder)(model, extractor, tokenizer, language)


def _is_ctc(model: Any) -> bool:
    return model.config.model_type not in FAMILIES and not getattr(model.config, "is_encoder_decoder", False)


def open_recogniser(
    name: str,
    language: str | None = None,
    corpus: Corpus | None = None,
    checkpoint: Checkpoint | None = None,
    earlier: str = "",
    heard: Callable[[Any, Any], str] | None = None,
    new_head: int | None = None,
) -> Parts:
    """Set to `language`, and with the weights of a `checkpoint` that was trained from it.

    To train on a `corpus`, it is set to the languages of that, and a CTC vocabulary gains the characters that it lacks:
    first those of an `earlier` launch, so that each row of the head stays with its character.
    If nothing states a Whisper's language, `heard(model, extractor)` gives it.
    With `new_head`, so many of its layers stay, and get such a head unless they have one.
    """
    model, extractor, tokenizer = _load(name, to_train=bool(corpus))
    stated = sorted(corpus.samples.counts("language")) if corpus else []
    if stated and language and language.lower() != AUTO:
        say(f"note: --language {language} overrules the data's languages, {some(stated)}")
    chosen = language or _language_of_all(corpus, stated)
    if model.config.model_type == "whisper":
        if heard and not chosen and whisper.lacks_language(model, tokenizer):
            chosen = heard(model, extractor)
        code = whisper.settle_language(model, tokenizer, chosen, language, stated, training=bool(corpus))
    elif corpus and getattr(model.config, "adapter_attn_dim", None) and hasattr(tokenizer, "set_target_lang"):
        code, tokenizer = ctc.load_adapter(model, tokenizer, language, chosen)
    else:
        code = _plain_language(model, language, chosen, corpus)
    setattr(model.config, LANGUAGE_KEY, code)

    if _is_ctc(model):
        follows = (language or AUTO).lower() == AUTO

        def spell(case: ctc.Case) -> list[str]:
            return [*earlier, *ctc.needed_letters(corpus, case, code, follows)]

        if checkpoint:  # its head fits the vocabulary that it had
            facts = checkpoint.manifest.get("facts", {}).get("the vocabulary", {})
            known = facts.get(_PLACES) or facts.get("characters")
            if (layers := checkpoint.manifest["settings"].get("new_head")) and not frozen.has_head(model):
                frozen.add_head(model, layers)
                tokenizer = None
            tokenizer = ctc.fit_vocabulary(model, tokenizer, lambda case: known or spell(case))
            _load_checkpoint(model, checkpoint)
        if new_head and frozen.has_head(model) and new_head != (layers := model.config.num_hidden_layers):
            raise UsageError(f"--new_head {new_head}: the model already has such a head, on {layers} layers. Drop it.")
        if corpus and new_head and not frozen.has_head(model):
            frozen.add_head(model, new_head)
            frozen.standardise(model, extractor, some_waves(corpus, extractor.sampling_rate))
            tokenizer = ctc.fit_vocabulary(model, None, spell)
            model.lm_head.bias.data[tokenizer.pad_token_id] = 3.0  # so that it starts by writing nothing
        return model, extractor, ctc.fit_vocabulary(model, tokenizer, spell)
    if new_head:
        raise UsageError("--new_head is for a Wav2Vec2. Drop it.")

    family = family_of(model, extractor, tokenizer, language, 0)
    for each in [*stated, None]:
        family.language_of(each)  # one that the model lacks is refused
    if corpus and not isinstance(family, whisper.EncoderDecoder):
        _freeze_unused(model, family, corpus)
    if checkpoint:
        _load_checkpoint(model, checkpoint)
    return model, extractor, tokenizer


def load_recogniser(name: str, characters: Collection[str] = (), language: str | None = None) -> Parts:
    """A CTC model or Whisper as release 0dc087b opened it, for its runs. A vocabulary gains the `characters`."""
    model, extractor, tokenizer = _load(name, to_train=True)
    if model.config.model_type == "whisper":
        whisper.set_language(model, tokenizer, language)
    elif _is_ctc(model):
        tokenizer = ctc.fit_vocabulary(model, tokenizer, lambda case: sorted("".join(map(case, characters))))
    return model, extractor, tokenizer


def _freeze_unused(model: Any, family: Family, corpus: Corpus) -> None:
    """Which parts a model's own loss uses depends on its settings. A trial pass shows it."""
    x = family.features(torch.linspace(0, 9000, 2 * family.rate).sin().numpy())[0][None]
    inputs = family.inputs(x, torch.ones(x.shape[:2], dtype=torch.bool))
    for text in some_texts(corpus):
        try:
            labels = family.labels(text, 1 << 20, None)[: x.shape[1] // 3]
        except ValueError:
            continue
        parameters.freeze_unreached(model, family.loss(model, inputs, torch.tensor([labels])))
        return
    raise UsageError("the model's vocabulary cannot spell any transcript. Choose a model for their language.")


def _freeze_unreached(model: Any, family: Family, parts: Sequence[nn.Module]) -> None:
    """In these `parts`. A Conformer has a layer that it never calls, and WavLM passes its attention's adapters by."""
    if isinstance(family, ctc.Ctc | whisper.EncoderDecoder) and not family.window:  # 30 s would take long
        items, training = [family.item(torch.linspace(0, 4500, family.rate).sin().numpy())], model.training
        with torch.random.fork_rng(devices=[]):
            output = family.outputs(model.eval(), family.batch(items, torch.device("cpu")))
        parameters.freeze_unreached(nn.ModuleList(parts), output.sum())
        model.train(training)


# Languages


def is_for_whisper(flag: str | None, corpus: Corpus) -> bool:
    """Whether --language, or else the data, states languages beyond English, and Whisper has them all."""
    stated = [flag] if flag and flag.lower() != AUTO else corpus.samples.counts("language")
    codes = set(map(language_code, stated))
    return bool(codes - {"en"}) and codes <= whisper.all_languages()


@torch.no_grad()
def misspelled_share(name: str, corpus: Corpus) -> float:
    """The `cer` of a CTC model on a few short utterances of `corpus`."""
    model, extractor, tokenizer = open_recogniser(name)
    family = family_of(model.eval(), extractor, tokenizer, None, _LISTENED_SECONDS)
    short = np.flatnonzero(corpus.seconds <= max(_LISTENED_SECONDS, np.quantile(corpus.seconds, 0.1)))
    said, written = [], []
    for index in short[:: len(short) // _LISTENED_TO + 1].tolist():
        with suppress(Unreadable):  # training will list it
            items = [family.item(corpus.wave(index, family.rate, PIECE_SECONDS))]
            (heard,) = family.decode(model, family.batch(items, torch.device("cpu")), items, timed=False)
            written.append(normalise(heard.text))
            said.append(normalise(corpus.samples[index].text or ""))
    return float(jiwer.cer(said, written)) if said else 0.0


def _language_of_all(corpus: Corpus | None, stated: Sequence[str]) -> str | None:
    if not corpus or not stated:
        return None
    same = len(set(map(language_code, stated))) == 1 and corpus.samples.count_filled("language") == len(corpus)
    return stated[0] if same else AUTO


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
    if not code and corpus and corpus.characters & {DOTLESS_I, DOTTED_I} and looks_turkish(some_texts(corpus)):
        say("note: the transcripts look Turkish, so I and i are different letters (--language overrules that)")
        return "tr"
    return code


# Loading

# The script masks features itself, within each utterance's true length. Dropped layers would stall DDP.
_SWITCHED_OFF = ("mask_time_prob", "mask_feature_prob", "layerdrop", "encoder_layerdrop", "decoder_layerdrop")
_PARTS = {  # any of these files shows that a folder has it
    "feature extractor": ("preprocessor_config.json", "processor_config.json"),
    "tokenizer": ("tokenizer.json", "vocab.json", "tokenizer.model"),
}


def _load(name: str, to_train: bool) -> Parts:
    return_freed_memory()
    if name == SCRATCH:
        return _scratch()
    funasr.refuse_short_name(name)
    if folder := funasr.find_folder(name):
        return funasr.load(folder)
    try:
        kind = model_config(name).get("model_type")
    except UsageError:  # FunASR's own repositories have no config.json
        if folder := funasr.download(name):
            return funasr.load(folder)
        raise
    if kind in funasr.FAMILIES and (folder := funasr.download(name)):
        return funasr.load(folder)
    if is_model_folder(name):  # a Hub id must not become a path, which on Windows has backslashes
        name = str(export_folder(name))
    return _load_pretrained(name, to_train)


def _load_pretrained(name: str, to_train: bool) -> Parts:
    """A CTC model without a trained head has no tokenizer."""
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
        extractor = transformers.AutoFeatureExtractor.from_pretrained(_place_of("feature extractor", name))
        trained_head = writes or not report["missing_keys"]
        tokenizer = transformers.AutoTokenizer.from_pretrained(_place_of("tokenizer", name)) if trained_head else None
        if config.model_type == "whisper" and tokenizer is not None and "<|notimestamps|>" not in tokenizer.get_vocab():
            raise _lacks("tokenizer", name)
    return model, extractor, tokenizer


def _place_of(part: str, name: str) -> str:
    """transformers' Trainer may leave that part in the folder above its checkpoints, or out."""
    if not os.path.isdir(name):
        return name
    is_checkpoint = os.path.isfile(os.path.join(name, "trainer_state.json"))
    for folder in [name, os.path.dirname(os.path.abspath(name))] if is_checkpoint else [name]:
        if any(os.path.isfile(os.path.join(folder, file)) for file in _PARTS[part]):
            return folder
    raise _lacks(part, name)


def _lacks(part: str, name: str) -> UsageError:
    files = "tokenizer_config.json, and tokenizer.json or vocab.json" if part == "tokenizer" else _PARTS[part][0]
    return UsageError(f"{name} has no {part}. Copy in its files from the model that it was trained from: {files}.")


def _switch_off_masks_and_drops(config: Any) -> None:
    config.update({key: 0.0 for key in _SWITCHED_OFF if hasattr(config, key)} | {"apply_spec_augment": False})
    for name in config.sub_configs:  # such as Parakeet's encoder
        if part := getattr(config, name, None):
            _switch_off_masks_and_drops(part)


def _scratch() -> Parts:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    stem = {"conv_dim": (32, 32, 64), "conv_kernel": (80, 8, 4), "conv_stride": (40, 4, 2)}
    norms = {"feat_extract_norm": "layer", "do_stable_layer_norm": True}
    config = transformers.Wav2Vec2Config(**sizes, **stem, **norms, num_conv_pos_embeddings=8)
    _switch_off_masks_and_drops(config)
    return transformers.Wav2Vec2ForCTC(config), transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True), None


# --init_from


def _starting_point(run: Run, name: str) -> tuple[str, Checkpoint | None]:
    """The model to open and, for an unfinished run, the checkpoint to load into it.

    It is needed on a resume too: it may be another model than --model, and --lora saves no frozen weight.
    """
    source = run.cfg.init_from
    if not source:
        return name, None
    try:
        start = find_start(source)
    except UsageError:
        if not run.resumed:
            raise
        _warn_if_places_are_unknown(source, run.saved_inputs)
        return name, None  # --model may do as well. If not, the run's facts differ
    if not isinstance(start, Checkpoint):
        return str(start), None
    # A checkpoint describes no model. An earlier export of its run does, but adapters need the weights they began on.
    settings = start.manifest["settings"]
    origin = settings.get("init_from")
    for each in (None if settings.get("lora") else source, origin):
        if each and (export_folder(each) / "config.json").is_file():
            return str(export_folder(each)), start
    if origin and not os.path.exists(origin):
        _warn_if_places_are_unknown(origin, start.manifest.get("facts", {}))
    return name, start


def _warn_if_places_are_unknown(lost: str, facts: Mapping[str, Mapping[str, Any]]) -> None:
    if _PLACES not in facts.get("the vocabulary", {}):
        say(f"warning: {lost} is gone. If it had added characters to a CTC vocabulary, they may now be mixed up")


def _load_checkpoint(model: nn.Module, checkpoint: Checkpoint) -> None:
    stored = checkpoint.read("model").tensors
    if checkpoint.manifest["settings"].get("lora"):
        fixed = [p for name, p in model.named_parameters() if name not in stored]
        if _fingerprint(fixed) != checkpoint.manifest["facts"]["the frozen model"]:
            raise UsageError(
                f"the adapters in {checkpoint.path} belong to other weights. Give the --model of their run."
            )
        stored = merged(model, stored)
    load_weights(model, stored)


# --lora: low-rank updates of the linear layers (Hu et al., 2021), through peft

_SCALE = 2  # of an update: alpha over the rank
HEADS = ("lm_head", "ctc_head")  # a CTC model's, which is small and may have new characters
_OUTPUTS = ("proj_out", "output_layer", "ctc_lo", *HEADS)


def add_lora(model: nn.Module, rank: int, family: Family) -> dict[str, Any]:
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
    heads = [p for name, p in model.named_parameters() if spells and name.startswith(HEADS) and p.requires_grad]
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=_SCALE * rank, target_modules=targets), model)
    for parameter in heads:
        parameter.requires_grad_(True)
    facts = _fingerprint(p for p in model.parameters() if not p.requires_grad)
    _freeze_unreached(model, family, [layer for name, layer in model.named_modules() if ".lora_" in name])
    return facts


def _fingerprint(fixed: Iterable[Tensor]) -> dict[str, Any]:
    some_values = [p.detach().flatten()[:: p.numel() // 64 + 1] for p in fixed]
    return {"weights": hashlib.sha256(torch.cat(some_values).numpy().tobytes()).hexdigest()[:16]}


def save_only_trained(model: nn.Module) -> None:
    """Leave the frozen weights out of its state. Call it after `accelerator.prepare`, which needs all of them."""
    every = model.named_parameters(remove_duplicate=False)
    fixed = {name for name, p in every if not p.requires_grad and ".lora_" not in name}

    def leave_out(_module: nn.Module, state: dict[str, Tensor], prefix: str, _metadata: Any) -> None:
        for name in fixed:
            state.pop(prefix + name, None)

    def excuse(_module: nn.Module, keys: Any) -> None:
        keys.missing_keys[:] = [name for name in keys.missing_keys if name not in fixed]

    model.register_state_dict_post_hook(leave_out)
    model.register_load_state_dict_post_hook(excuse)


def merged(model: nn.Module, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All weights under their first names, with the `trained` updates added in. `model` gives the frozen ones."""
    device = next(model.parameters()).device
    every = {plain_name(name): p.detach().cpu() for name, p in model.named_parameters(remove_duplicate=False)}
    every.update(trained)
    every = {name.replace(".base_layer.", "."): x for name, x in every.items() if ".lora_" not in name}
    for name, down in trained.items():
        if name.endswith(".lora_A.default.weight"):
            layer = name.removesuffix(".lora_A.default.weight")
            up = trained[f"{layer}.lora_B.default.weight"]
            every[f"{layer}.weight"] = every[f"{layer}.weight"] + (up.to(device) @ down.to(device) * _SCALE).cpu()
    return every
