"""transformers' encoder-decoder recognisers: Moonshine and its like, and Whisper with its languages and timestamps."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.errors import UsageError, some
from common.files import write_json
from common.logs import say
from common.ranks import largest
from common.run.speed import send
from recipes.asr.family import AUTO, LANGUAGE_KEY, Cue, Family, Heard, Inputs, Items, language_code

_UNKNOWN = -100  # in place of a language's token. The loss passes over it
_DECODED_AT_ONCE = 8 * 384 * 4  # windows times width times layers: 150 MB of keys and values
_KEPT_BYTES = 1 << 29  # of a frozen encoder's outputs
_TICK_S = 0.02  # between two timestamp tokens
_MULTILINGUAL_TOKENS = 51865  # an English Whisper has fewer
_SURE = 0.9  # the probability from which an utterance's language counts as known


class EncoderDecoder(Family):
    def __init__(self, model: Any, extractor: Any, tokenizer: Any, flag: str | None) -> None:
        super().__init__(model, extractor, tokenizer, flag)
        settings = [model.generation_config, model.config, tokenizer]
        self.start = _first(settings, "decoder_start_token_id")
        ends = _first(settings, "eos_token_id")
        self.end = ends[0] if isinstance(ends, list) else ends
        positions = getattr(self.config, "max_position_embeddings", 448)
        self.most = getattr(self.config, "max_target_positions", None) or positions

    def labels(self, text: str, length: int, language: str | None) -> list[int]:
        ids = self.tokenizer(text, add_special_tokens=False).input_ids
        if self.tokenizer.unk_token_id in ids:
            raise ValueError("the model's vocabulary cannot spell its transcript")
        return self._fitting([*ids, self.end])

    def _fitting(self, ids: list[int]) -> list[int]:
        if len(ids) > self.most:
            raise ValueError(f"its transcript has {len(ids)} tokens, over the limit of {self.most}")
        return ids

    def given(self, model: Any, inputs: Inputs, labels: Tensor) -> Tensor:
        """The decoder's input for `labels`, which are on the CPU and have -100 for padding."""
        return send(F.pad(labels[:, :-1].clamp(min=0), [1, 0], value=self.start), inputs[self.input_name].device)

    def outputs(self, network: Any, inputs: Inputs) -> Tensor:
        """The logits of the first token."""
        x = inputs[self.input_name]
        start = torch.full((len(x), 1), self.start, device=x.device)
        return network(**inputs, decoder_input_ids=start, use_cache=False).logits

    def decode(self, network: Any, inputs: Inputs, items: Items, timed: bool) -> list[Heard]:
        ids = network.generate(**inputs, num_beams=1, do_sample=False, max_length=self.most)
        return list(map(Heard, self.tokenizer.batch_decode(ids, skip_special_tokens=True)))

    def save(self, folder: Path, model: Any, weights: Mapping[str, Tensor]) -> None:
        """So that `pipeline` writes what was scored. Its own beam search can end in long repetitions."""
        model.generation_config.num_beams = 1
        super().save(folder, model, weights)
        file = folder / "tokenizer_config.json"
        settings = json.loads(file.read_bytes())
        if isinstance(settings.get("extra_special_tokens"), list):  # transformers 4 reads a list only by its old name
            settings["additional_special_tokens"] = settings.pop("extra_special_tokens")
            write_json(file, settings)


def _first(settings: list[Any], name: str) -> Any:
    values = [getattr(each, name, None) for each in settings]
    return next((value for value in values if value is not None), None)


class Whisper(EncoderDecoder):
    window = 30
    timed = True

    def __init__(self, model: Any, extractor: Any, tokenizer: Any, flag: str | None) -> None:
        super().__init__(model, extractor, tokenizer, flag)
        self.masked = False
        self._generation = model.generation_config
        self._tokens = _language_tokens(self._generation)
        self.least_budget = 30 * (_DECODED_AT_ONCE // (self.config.d_model * self.config.decoder_layers))
        self._encodings: dict[bytes, Tensor] | None = None  # by a digest of the input

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_encodings": None}

    def spare_frozen(self, network: Any, twin: tuple[Any, Any] | None = None) -> None:
        """On a CPU, the encoder takes three quarters of an evaluation."""
        own = list(network.get_encoder().parameters())
        if not twin:
            self._encodings = None if any(p.requires_grad for p in own) else {}
        elif twin[0]._encodings and all(map(torch.equal, own, twin[1].get_encoder().parameters())):
            self._encodings = twin[0]._encodings

    def _encoded(self, network: Any, inputs: Inputs) -> dict[str, Any]:
        from transformers.modeling_outputs import BaseModelOutput

        x = inputs[self.input_name]
        if self._encodings is None or not x.is_cpu:
            return inputs
        key = hashlib.sha256(x.contiguous().numpy().data).digest()
        if (encoding := self._encodings.get(key)) is None:
            encoding = network.get_encoder()(x).last_hidden_state
            if sum(each.nbytes for each in self._encodings.values()) + encoding.nbytes <= _KEPT_BYTES:
                self._encodings[key] = encoding
        return {"encoder_outputs": BaseModelOutput(last_hidden_state=encoding)}

    def language_of(self, stated: str | None) -> str | None:
        code = super().language_of(stated)
        if code and code not in (self._tokens or ["en"]):
            raise UsageError(
                f"this Whisper has no language {stated}. Correct the data, or overrule it with --language."
            )
        return code

    def features(self, wave: np.ndarray) -> tuple[Tensor, int]:
        return super().features(wave)[0].T, len(wave) // self.extractor.hop_length

    def inputs(self, x: Tensor, within: Tensor) -> Inputs:
        return {self.input_name: x.mT}

    def labels(self, text: str, length: int, language: str | None) -> list[int]:
        if self.language is None:
            return self._fitting(self.tokenizer(" " + text).input_ids[1:])  # the decoder is given its start token
        plain = self._generation.no_timestamps_token_id
        return self._fitting([*self._prefix(language), plain, *self._text(text), self.end])

    def timed_labels(self, cues: Sequence[Cue], language: str | None) -> list[int]:
        zero = self._generation.no_timestamps_token_id + 1  # the token for 0 s
        ids = self._prefix(language)
        for start, end, text in cues:
            ids += [zero + round(start / _TICK_S), *self._text(text), zero + round(end / _TICK_S)]
        return self._fitting([*ids, self.end])

    def _prefix(self, language: str | None) -> list[int]:
        if not self._tokens:
            return []
        return [self._tokens[language] if language else _UNKNOWN, self._generation.task_to_id["transcribe"]]

    def _text(self, text: str) -> list[int]:
        return self.tokenizer(" " + text, add_special_tokens=False, split_special_tokens=True).input_ids

    def given(self, model: Any, inputs: Inputs, labels: Tensor) -> Tensor:
        """An utterance of unknown language is given the one that the model now takes it for."""
        given = super().given(model, inputs, labels)
        unknown = labels[:, 0] == _UNKNOWN
        if self.language == AUTO and largest(bool(unknown.any()))[0]:  # under FSDP, all ranks take part
            given[:, 1] = torch.where(send(unknown, given.device), self._detect(model, inputs), given[:, 1])
        return given

    @torch.no_grad()
    def _detect(self, model: Any, inputs: Inputs) -> Tensor:
        logits = self.outputs(model, inputs)[:, 0]
        tokens = send(torch.tensor(list(self._tokens.values())), logits.device)
        return tokens[logits[:, tokens].argmax(dim=1)]

    def decode(self, network: Any, inputs: Inputs, items: Items, timed: bool) -> list[Heard]:
        stated, detected = [item.get("language") for item in items], [None] * len(items)
        if self.language == AUTO and not all(stated):
            codes: Any = {token: code for code, token in self._tokens.items()}
            detected = [codes[token] for token in self._detect(network, inputs).tolist()]
        languages = [own or guess or self.language for own, guess in zip(stated, detected, strict=True)]
        options = {"num_beams": 1, **({"language": languages} if self._tokens and self.language else {})}
        shown = languages if self.language == AUTO else detected
        if not timed:
            ids = network.generate(**self._encoded(network, inputs), **options, return_timestamps=False)
            return list(map(Heard, self.tokenizer.batch_decode(ids, skip_special_tokens=True), shown))
        frames = torch.arange(inputs[self.input_name].shape[2]) < torch.tensor([[item["length"]] for item in items])
        options |= {"attention_mask": send(frames.long(), inputs[self.input_name].device), "return_segments": True}
        written = network.generate(**inputs, **options, return_timestamps=True)["segments"]
        heard = []
        for segments, language in zip(written, shown, strict=True):
            cues = [self._cue(segment) for segment in segments]
            heard.append(Heard(" ".join(cue.text for cue in cues), language, cues))
        return heard

    def _cue(self, segment: Mapping[str, Any]) -> Cue:
        text = self.tokenizer.decode(segment["tokens"], skip_special_tokens=True).strip()
        return Cue(float(segment["start"]), float(segment["end"]), text)


# Whisper's languages


def all_languages() -> set[str]:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return set(LANGUAGES)


def lacks_language(model: Any, tokenizer: Any) -> bool:
    """Whether it knows several, and remembers none from its training."""
    _complete_generation_config(model, tokenizer)
    return model.generation_config.is_multilingual and not _remembered_language(model)


def _remembered_language(model: Any) -> str | None:
    return getattr(model.generation_config, "language", None) or getattr(model.config, LANGUAGE_KEY, None)


@torch.no_grad()
def detect_language(model: Any, extractor: Any, waves: Iterable[np.ndarray], device: torch.device) -> str:
    """The likeliest over all `waves`, or AUTO if the model is sure of different ones."""
    tokens = _language_tokens(model.generation_config)
    start = torch.tensor([[model.generation_config.decoder_start_token_id]], device=device)
    model.to(device)
    rows = []
    for wave in waves:
        x = extractor(wave, sampling_rate=extractor.sampling_rate, return_tensors="pt").input_features
        logits = model(x.to(device), decoder_input_ids=start, use_cache=False).logits
        rows.append(logits[0, 0, list(tokens.values())].softmax(dim=0).cpu())
    model.cpu()
    sure = {int(row.argmax()) for row in rows if row.max() >= _SURE}
    say(f"note: the data states no language, so Whisper has listened to {len(rows)} utterances (see --language)")
    if not rows or len(sure) > 1:
        return AUTO
    return list(tokens)[int(torch.stack(rows).sum(dim=0).argmax())]


def settle_language(
    model: Any, tokenizer: Any, chosen: str | None, flag: str | None, stated: Sequence[str], training: bool
) -> str | None:
    """`set_language` to `chosen`, if the model knows --language or the languages `stated` in the data."""
    if not training and not flag and not hasattr(model.generation_config, "is_multilingual"):
        set_language(model, tokenizer, None)
        return None  # an earlier release has trained it without a language's token
    _complete_generation_config(model, tokenizer)
    known = {token.strip("<|>") for token in getattr(model.generation_config, "lang_to_id", None) or ["en"]}
    if not flag and (others := [each for each in stated if language_code(each) not in known]):
        raise UsageError(
            f"this Whisper has no language {some(others)}. Correct the data, or overrule it with --language."
        )
    if flag and not model.generation_config.is_multilingual and language_code(flag) not in ("en", AUTO):
        raise UsageError(f"this Whisper knows only English, and not --language {flag}. Choose a multilingual one.")
    return set_language(model, tokenizer, chosen)


def _language_tokens(generation: Any) -> dict[str, int]:
    multilingual = getattr(generation, "is_multilingual", False)
    return {token.strip("<|>"): i for token, i in generation.lang_to_id.items()} if multilingual else {}


def _complete_generation_config(model: Any, tokenizer: Any) -> None:
    """Older fine-tunes were published without one. All that it says is in their vocabulary."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    generation, known = model.generation_config, tokenizer.get_vocab()
    found: dict[str, Any] = {"no_timestamps_token_id": known["<|notimestamps|>"], "max_initial_timestamp_index": 50}
    found["is_multilingual"] = model.config.vocab_size >= _MULTILINGUAL_TOKENS
    if found["is_multilingual"]:
        found["lang_to_id"] = {f"<|{code}|>": known[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in known}
        found["task_to_id"] = {task: known[f"<|{task}|>"] for task in ("transcribe", "translate")}
    for name, value in found.items():
        if getattr(generation, name, None) is None:
            setattr(generation, name, value)
            generation._from_model_config = False  # or transformers would make it anew


def set_language(model: Any, tokenizer: Any, language: str | None) -> str:
    """For the labels, and for `generate` here and wherever the export is used. Returns its code."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    generation = model.generation_config
    generation.forced_decoder_ids = model.config.forced_decoder_ids = None
    if not (tokens := _language_tokens(generation)):
        return "en"
    chosen = language or _remembered_language(model) or "en"
    if (code := language_code(chosen)) not in (AUTO, *tokens):
        raise UsageError(
            f"this Whisper has no --language {chosen.lower()}. Give a name or a code, such as german or de."
        )
    generation.language = None if code == AUTO else code
    generation.task = "transcribe"
    tokenizer.set_prefix_tokens(language=generation.language, task="transcribe")
    say(f"language: {LANGUAGES.get(code, 'as the data says for each utterance, or else detected')}")
    return code
