"""Loading transformers' recognisers."""

import os
from typing import Any

import torch

from .._hub import explained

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
