"""transformers' CTC models and Whisper: loading them with a vocabulary that fits the data, and exporting them."""

import json
import os
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._exports import EXPORT_VERSION, VERSION_KEY
from .._hub import explained, model_config, model_folder
from ..errors import UsageError
from ..files import sync
from ..logs import say

SCRATCH = "scratch"  # a tiny Wav2Vec2 with random weights and no vocabulary
# The script masks features itself, within each utterance's true length. Dropped layers would stall DDP.
_SWITCHED_OFF = ("mask_time_prob", "mask_feature_prob", "layerdrop", "encoder_layerdrop", "decoder_layerdrop")


def load_recogniser(name: str, characters: Collection[str] = (), language: str | None = None) -> tuple[Any, Any, Any]:
    """The model, its feature extractor and its tokenizer. A CTC vocabulary gains whichever `characters` it lacks."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if name == SCRATCH:
        model, extractor = _scratch()
        return model, extractor, _fit_vocabulary(model, None, characters)
    name = model_folder(name)
    whisper = model_config(name).get("model_type") == "whisper"
    with explained(f"cannot load {name}", "It must be a transformers CTC model or Whisper."):
        config = transformers.AutoConfig.from_pretrained(name)
        _switch_off_masks_and_drops(config)
        if getattr(config, "vocab_size", 1) is None:  # only pre-trained: its head is made below
            config.vocab_size = 1
        kind = transformers.WhisperForConditionalGeneration if whisper else transformers.AutoModelForCTC
        model, report = kind.from_pretrained(name, config=config, dtype=torch.float32, output_loading_info=True)
        if missing := [key for key in report["missing_keys"] if "_head" not in key]:
            raise ValueError(f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}")
        for tensor in (*model.parameters(), *model.buffers()):
            tensor.data = tensor.data.clone()  # they map their file, which Windows could then not replace
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        trained_head = whisper or not report["missing_keys"]
        tokenizer = transformers.AutoTokenizer.from_pretrained(name) if trained_head else None
    if whisper:
        _set_language(model, tokenizer, language)
        return model, extractor, tokenizer
    return model, extractor, _fit_vocabulary(model, tokenizer, characters)


def _switch_off_masks_and_drops(config: Any) -> None:
    config.update({key: 0.0 for key in _SWITCHED_OFF if hasattr(config, key)} | {"apply_spec_augment": False})
    for name in config.sub_configs:  # such as Parakeet's encoder
        if part := getattr(config, name, None):
            _switch_off_masks_and_drops(part)


def _scratch() -> tuple[Any, Any]:
    import transformers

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


def _set_language(model: Any, tokenizer: Any, language: str | None) -> None:
    """For the labels, and for `generate` here and wherever the export is used."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    generation = model.generation_config
    generation.forced_decoder_ids = model.config.forced_decoder_ids = None
    if getattr(generation, "is_multilingual", False):
        chosen = (language or getattr(generation, "language", None) or "en").lower()
        if (
            code := TO_LANGUAGE_CODE.get(chosen, chosen)
        ) not in LANGUAGES or f"<|{code}|>" not in generation.lang_to_id:
            raise UsageError(f"this Whisper has no --language {chosen}. Give a name or a code, such as german or de.")
        generation.language, generation.task = code, "transcribe"
        tokenizer.set_prefix_tokens(language=code, task="transcribe")
        say(f"language: {LANGUAGES[code]}")


def letter_case(vocabulary: Collection[str]) -> Any:
    """The function that brings text to the vocabulary's letter case, if it has only one."""
    letters = "".join(token for token in vocabulary if len(token) == 1)
    return str.upper if letters.isupper() else str.lower if letters.islower() else str


def _fit_vocabulary(model: Any, tokenizer: Any, characters: Collection[str]) -> Any:
    from transformers import Wav2Vec2CTCTokenizer

    if tokenizer is not None and type(tokenizer) is not Wav2Vec2CTCTokenizer:
        return tokenizer  # word pieces or phonemes: an utterance that they cannot spell gets listed
    old = tokenizer.get_vocab() if tokenizer else {}
    names = ("pad_token", "unk_token", "bos_token", "eos_token", "word_delimiter_token")
    special = (
        {name: getattr(tokenizer, name) for name in names}
        if tokenizer
        else dict(zip(names, ("<pad>", "<unk>", None, None, "|"), strict=True))
    )
    vocabulary = old or {"<pad>": 0, "<unk>": 1, "|": 2}
    needed = set("".join(map(letter_case(old) if old else str.lower, characters)))
    if not (new := sorted(needed - vocabulary.keys() - {" "})) and old:
        tokenizer.do_lower_case = False
        return tokenizer
    say(f"vocabulary: adding {len(new)} characters: {''.join(new[:60])}")
    first = max(len(vocabulary), max(vocabulary.values()) + 1)
    vocabulary = vocabulary | {character: first + i for i, character in enumerate(new)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.json").write_text(json.dumps(vocabulary))
        tokenizer = Wav2Vec2CTCTokenizer(os.path.join(folder, "vocab.json"), **special)

    before, head = model.lm_head, nn.Linear(model.lm_head.in_features, first + len(new))
    if old:  # the new characters start too unlikely to change what the model writes
        kept = min(first, len(before.bias))
        with torch.no_grad():
            head.weight.zero_()[:kept], head.bias.fill_(-5)[:kept] = before.weight[:kept], before.bias[:kept]
    model.lm_head, model.config.vocab_size, model.config.pad_token_id = head, len(head.bias), tokenizer.pad_token_id
    return tokenizer


def save_recogniser(folder: Path, model: Any, extractor: Any, tokenizer: Any, weights: Mapping[str, Tensor]) -> None:
    """As `transformers.pipeline` loads it. Each file is replaced whole, the weights last."""
    partial = folder / ".partial"
    shutil.rmtree(partial, ignore_errors=True)
    untied = {
        name: x for name, x in weights.items() if name != "proj_out.weight" or not model.config.tie_word_embeddings
    }
    setattr(model.config, VERSION_KEY, EXPORT_VERSION)
    model.save_pretrained(partial, state_dict=untied, max_shard_size="10TB")
    extractor.save_pretrained(partial)
    tokenizer.save_pretrained(partial)
    for file in sorted(partial.iterdir(), key=lambda file: file.name == "model.safetensors"):
        file.chmod(folder.stat().st_mode & 0o666)
        sync(file)
        file.replace(folder / file.name)
    partial.rmdir()
