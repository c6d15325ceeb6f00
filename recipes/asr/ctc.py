"""transformers' CTC models, and a vocabulary that fits the data."""

import json
import re
import tempfile
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common.errors import UsageError, explained, some
from common.logs import say
from readers.speech import Corpus
from recipes.asr.family import (
    AUTO,
    LANGUAGE_KEY,
    UNSPACED,
    Cue,
    Family,
    Heard,
    Inputs,
    Items,
    language_code,
    lower,
    styles_of,
    upper,
    within,
)

Case = Callable[[str], str]  # str.upper, str.lower or str

_LONGEST_S = 30  # that is ever decoded
# A cue ends at a pause or after a sentence, and has to fit two lines on a screen.
_PAUSE_S, _CUE_S, _CUE_CHARACTERS = 0.45, 7.0, 84
_WORD_PAUSE_S = 1.0  # ends a word, even if the model wrote no space


class Ctc(Family):
    """`limit` is the longest utterance to train on, in seconds."""

    timed = True

    def __init__(self, model: Any, extractor: Any, tokenizer: Any, flag: str | None, limit: float) -> None:
        super().__init__(model, extractor, tokenizer, flag)
        self.case = letter_case(tokenizer.get_vocab())
        self.styles = styles_of("".join(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)))
        shrink = getattr(model, "_get_feat_extract_output_lengths", None) or model._get_subsampling_output_length
        longest = int(max(2 * limit, _LONGEST_S) + 1) * self.rate  # at half speed
        self.frames = shrink(torch.arange(longest)).int()  # for each input length

    def labels(self, text: str, length: int, language: str | None) -> list[int]:
        text = self.case(text) if self.language is None else in_case(self.case, text, language)
        if delimiter := getattr(self.tokenizer, "word_delimiter_token", None):
            tokens = list(text.replace(" ", delimiter))  # letter by letter, even "<unk>"
        else:
            tokens = self.tokenizer.tokenize(text)
        ids = self.tokenizer.convert_tokens_to_ids(tokens)
        if self.tokenizer.unk_token_id in ids:
            raise ValueError("the model's vocabulary cannot spell its transcript")
        check_frames(ids, int(self.frames[length]))
        return ids

    def decode(self, network: Any, inputs: Inputs, items: Items, timed: bool) -> list[Heard]:
        special = set(self.tokenizer.all_special_ids) - {getattr(self.tokenizer, "word_delimiter_token_id", None)}
        special.add(self.config.pad_token_id)
        if self.trunk:
            x, frames = self.trunk.padded(items)
            inputs = {self.input_name: x, "attention_mask": within(frames, x)}
        heard = []
        for row, item in zip(network(**inputs).logits.argmax(dim=2).cpu(), items, strict=True):
            count = int(self.frames[item["length"]])
            ids, runs = row[:count].unique_consecutive(return_counts=True)
            ends = runs.cumsum(dim=0)
            frame = item["seconds"] / max(1, count)
            found = zip(ids.tolist(), ((ends - runs) * frame).tolist(), (ends * frame).tolist(), strict=True)
            tokens = [token for token in found if token[0] not in special]
            cues = as_cues(self._words(tokens)) if timed else None
            heard.append(Heard(self._text([i for i, *_ in tokens]), cues=cues))
        return heard

    def _text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, group_tokens=False, clean_up_tokenization_spaces=False)

    def _words(self, tokens: list[tuple[int, float, float]]) -> list[Cue]:
        words: list[list[tuple[int, float, float]]] = [[]]
        delimiter = getattr(self.tokenizer, "word_delimiter_token_id", None)
        for token in tokens:
            spelled = self.tokenizer.convert_ids_to_tokens(token[0])
            paused = bool(words[-1]) and token[1] - words[-1][-1][2] > _WORD_PAUSE_S
            if token[0] == delimiter or paused or re.match(f"[\u2581{UNSPACED}]", spelled):
                words.append([])
            if token[0] != delimiter:
                words[-1].append(token)
        return [Cue(word[0][1], word[-1][2], self._text([i for i, *_ in word])) for word in words if word]


def as_cues(words: Sequence[Cue]) -> list[Cue]:
    cues: list[Cue] = []
    for word in words:
        last = cues[-1] if cues else None
        if (
            not last
            or word.start - last.end > _PAUSE_S
            or word.end - last.start > _CUE_S
            or len(last.text) + len(word.text) >= _CUE_CHARACTERS
            or last.text.endswith(tuple(".?!\u3002"))
        ):
            cues.append(word)
        else:
            space = "" if re.fullmatch(f"[{UNSPACED}]+", last.text[-1:] + word.text[:1]) else " "
            cues[-1] = Cue(last.start, word.end, last.text + space + word.text)
    return cues


def check_frames(ids: Sequence[int], frames: int) -> None:
    needed = len(ids) + sum(a == b for a, b in pairwise(ids))  # a blank separates a doubled letter
    if needed > frames:
        raise ValueError(f"its transcript needs {needed} frames, and its sound gives {frames}")


# The vocabulary


def letter_case(vocabulary: Collection[str]) -> Case:
    """The function that brings text to the vocabulary's letter case, if it has only one."""
    letters = "".join(token for token in vocabulary if len(token) == 1)
    return str.upper if letters.isupper() else str.lower if letters.islower() else str


def in_case(case: Case, text: str, language: str | None) -> str:
    if case is str.upper:
        return upper(text, language)
    return lower(text, language) if case is str.lower else text


def needed_letters(corpus: Corpus | None, case: Case, code: str | None, follows: bool) -> list[str]:
    """`code` is the model's language, and `follows` says whether an utterance's own overrules it.

    A Greek sigma's form depends on its place, and a Turkish i's case on its utterance's language.
    """
    if not corpus:
        return []
    if "\u03a3" not in corpus.characters and not (follows and code == AUTO):
        return sorted(in_case(case, " ".join(corpus.characters), code))
    letters: set[str] = set()
    for sample in corpus.samples:
        own = language_code(sample.language) if sample.language and follows else code
        letters.update(in_case(case, sample.text or "", own))
    return sorted(letters)


def letter_tokenizer(vocabulary: dict[str, int], like: Any) -> Any:
    """With the special tokens of the tokenizer `like`, unless that is None."""
    from transformers import Wav2Vec2CTCTokenizer

    special: dict[str, Any] = {"pad_token": "<pad>", "unk_token": "<unk>", "word_delimiter_token": "|"}
    special |= {"bos_token": None, "eos_token": None}
    if like:
        special = {name: getattr(like, name) for name in special}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "vocab.json")
        path.write_text(json.dumps(vocabulary))
        return Wav2Vec2CTCTokenizer(str(path), **special)


def fit_vocabulary(model: Any, tokenizer: Any, spell: Callable[[Case], Sequence[str]]) -> Any:
    """`spell(case)` gives the needed characters in that `letter_case`. New ones are added in its order."""
    from transformers import Wav2Vec2CTCTokenizer

    if tokenizer is not None and type(tokenizer) is not Wav2Vec2CTCTokenizer:
        return tokenizer  # word pieces or phonemes: an utterance that they cannot spell gets listed
    old = tokenizer.get_vocab() if tokenizer else {}
    vocabulary = old or {"<pad>": 0, "<unk>": 1, "|": 2}
    needed = dict.fromkeys(spell(letter_case(old) if old else str.lower))
    new = [character for character in needed if character not in vocabulary and character != " "]
    if old and not new:
        tokenizer.do_lower_case = False
        return tokenizer
    say(f"vocabulary: adding {len(new)} characters: {''.join(new[:60])}")
    first = max(len(vocabulary), max(vocabulary.values()) + 1)
    vocabulary = vocabulary | {character: first + i for i, character in enumerate(new)}
    tokenizer = letter_tokenizer(vocabulary, like=tokenizer)

    before = model.lm_head
    head = nn.Linear(before.in_features, first + len(new))
    if old:  # the new characters start too unlikely to change what the model writes
        kept = min(first, len(before.bias))
        with torch.no_grad():
            head.weight.zero_()[:kept] = before.weight[:kept]
            head.bias.fill_(-5)[:kept] = before.bias[:kept]
    model.lm_head = head
    model.config.vocab_size = head.out_features
    model.config.pad_token_id = tokenizer.pad_token_id
    return tokenizer


def load_adapter(model: Any, tokenizer: Any, flag: str | None, chosen: str | None) -> tuple[str, Any]:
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
