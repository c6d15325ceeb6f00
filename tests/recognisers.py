"""Tiny speech models with random weights."""

import json

import torch
import transformers

PLAIN = ["--masks", 0, "--optimizer", "sgd", "--lr", 0.05]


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


def save_moonshine(folder):
    """With a tokenizer of single letters."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    torch.manual_seed(1)
    vocabulary = {token: i for i, token in enumerate(["<unk>", "<s>", "</s>", *" adefilmorst"])}
    letters = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, **special).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True, do_normalize=False).save_pretrained(folder)
    sizes = {
        f"{side}_num_{key}": n
        for side in ("encoder", "decoder")
        for key, n in [("hidden_layers", 1), ("attention_heads", 2)]
    }
    config = transformers.MoonshineConfig(
        vocab_size=15, hidden_size=32, intermediate_size=32, max_position_embeddings=20, **sizes
    )
    transformers.MoonshineForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)


def save_mms(folder):
    """A vocabulary and an adapter for each of two languages."""
    from safetensors.torch import save_file

    save_ctc(folder, masked=True)
    special = ["<pad>", "<s>", "</s>", "<unk>", "|"]
    letters = {"eng": "adefilmorst", "fra": "\xe9tsromlifeda"}
    nested = {code: {token: i for i, token in enumerate([*special, *own])} for code, own in letters.items()}
    (folder / "vocab.json").write_text(json.dumps(nested))
    transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), target_lang="eng").save_pretrained(folder)
    for code in ("fra", "eng"):
        config = transformers.Wav2Vec2Config.from_pretrained(folder, adapter_attn_dim=4, vocab_size=len(nested[code]))
        model = transformers.Wav2Vec2ForCTC(config)
        save_file(
            {name: x.detach() for name, x in model._get_adapters().items()}, folder / f"adapter.{code}.safetensors"
        )
    model.save_pretrained(folder)
    return str(folder)


def save_funasr(folder, kind, words, width=32, blocks=1):
    """Built from the package's own classes, and laid out as its published models are."""
    import yaml
    from funasr import AutoModel

    folder.mkdir(parents=True)
    encoder = {
        "output_size": width,
        "attention_heads": 2,
        "linear_units": 2 * width,
        "num_blocks": blocks,
        "input_layer": "pe",
    }
    settings = {
        "model": kind,
        "frontend": "WavFrontend",
        "specaug": "SpecAugLFR",
        "specaug_conf": {"time_mask_width_range": 2},
    }
    settings["frontend_conf"] = {"fs": 16000, "n_mels": 40, "lfr_m": 7, "lfr_n": 3}
    numbers = {"AddShift": -12, "Rescale": 0.2}
    lines = (f"<{name}> 280 280\n<LearnRateCoef> 0 [ {f'{value} ' * 280}]\n" for name, value in numbers.items())
    (folder / "am.mvn").write_text("".join(lines))
    if kind == "Paraformer":
        (folder / "tokens.json").write_text(json.dumps(["<blank>", "<s>", "</s>", *words, "<unk>"]))
        (folder / "seg_dict").write_text("".join(f"{word} {word}\n" for word in words))
        files = {"token_list": "tokens.json", "seg_dict_file": "seg_dict"}
        settings |= {"tokenizer": "CharTokenizer", "encoder": "SANMEncoder", "encoder_conf": encoder}
        settings["model_conf"] = {
            "ctc_weight": 0.0,
            "predictor_weight": 1.0,
            "predictor_bias": 1,
            "sampling_ratio": 0.75,
            "length_normalized_loss": True,
        }
        decoder = {"attention_heads": 2, "linear_units": 2 * width, "num_blocks": 1, "att_layer_num": 1}
        settings |= {"decoder": "ParaformerSANMDecoder", "decoder_conf": decoder, "predictor": "CifPredictorV2"}
        settings["predictor_conf"] = {"idim": width, "l_order": 1, "r_order": 1, "tail_threshold": 0.45}
    else:
        files = {"bpemodel": _sense_voice_pieces(folder / "pieces.bpe.model", words).name}
        settings |= {"tokenizer": "SentencepiecesTokenizer", "encoder": "SenseVoiceEncoderSmall"}
        settings |= {"encoder_conf": encoder | {"tp_blocks": 0}, "model_conf": {"length_normalized_loss": True}}
    settings["tokenizer_conf"] = {"unk_symbol": "<unk>"}
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    places = {
        "init_param": "model.pt",
        "config": "config.yaml",
        "tokenizer_conf": files,
        "frontend_conf": {"cmvn_file": "am.mvn"},
    }
    (folder / "configuration.json").write_text(json.dumps({"file_path_metas": places}))
    model, _ = AutoModel.build_model(model=str(folder), device="cpu", ncpu=torch.get_num_threads())
    torch.save(model.state_dict(), folder / "model.pt")
    return str(folder)


def _sense_voice_pieces(path, words):
    """The model expects its tags at certain numbers."""
    from sentencepiece import sentencepiece_model_pb2 as pb

    tags = {24884: "zh", 24885: "en", 24993: "Speech", 25004: "NEUTRAL", 25016: "withitn", 25017: "woitn"}
    tags |= {24995: "BGM", 25001: "HAPPY"}
    pieces = {0: "<unk>", 1: "<s>", 2: "</s>"} | {3 + i: f"\u2581{word}" for i, word in enumerate(words)}
    pieces |= {number: f"<|{tag}|>" for number, tag in tags.items()}
    model = pb.ModelProto()
    for number in range(25018):
        model.pieces.add(piece=pieces.get(number, f"<{number}>"), type=2 if number == 0 else 3 if number < 3 else 1)
    path.write_bytes(model.SerializeToString())
    return path
