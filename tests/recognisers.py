"""Tiny speech models with random weights."""

import json

import torch
import transformers


def save_ctc(folder, masked=False):
    torch.manual_seed(1)
    folder.mkdir(parents=True)
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ADEFILMORST"]
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=masked).save_pretrained(folder)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    stem = {"conv_dim": (8, 8), "conv_kernel": (80, 9), "conv_stride": (40, 8), "num_conv_pos_embeddings": 4}
    dropout = {f"{kind}_dropout": 0.0 for kind in ("hidden", "activation", "attention", "final")}
    norms = {"feat_extract_norm": "layer", "do_stable_layer_norm": True} if masked else {}
    config = transformers.Wav2Vec2Config(vocab_size=16, initializer_range=0.2, **sizes, **stem, **dropout, **norms)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    return str(folder)


def save_whisper(folder):
    """whisper-tiny's tokenizer and settings around a far smaller network."""
    name = "openai/whisper-tiny"
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in [("layers", 1), ("ffn_dim", 8)]}
    sizes |= {"d_model": 8, "encoder_attention_heads": 1, "decoder_attention_heads": 1}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig.from_pretrained(name, **sizes))
    model.generation_config = transformers.GenerationConfig.from_pretrained(name, max_length=10)
    model.save_pretrained(folder)
    transformers.WhisperProcessor.from_pretrained(name).save_pretrained(folder)
    return str(folder)


def save_parakeet(folder):
    """Its layer drop is a setting of its encoder's own configuration."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    encoder = sizes | {"subsampling_conv_channels": 4, "layerdrop": 0.9}
    transformers.ParakeetForCTC(transformers.ParakeetCTCConfig(vocab_size=16, encoder_config=encoder)).save_pretrained(
        folder
    )
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    tokens = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ADEFILMORST"]
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(tokens)}))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")).save_pretrained(folder)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "Wav2Vec2CTCTokenizer"}))
    return str(folder)
