"""What a recogniser writes for a corpus: its transcripts, their error rates, predictions.csv and subtitles."""

import html
import math
import re
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jiwer
import numpy as np
import torch
from markupsafe import Markup
from torch import Tensor

from common.errors import Unreadable
from common.files import write_text
from common.ranks import gather_objects, on_each
from common.run import Run, outputs
from common.run.report import Figure, table, tag
from readers.samples import Sample, located, unreadable
from readers.sound import cut_at_pauses, stream_sound
from readers.speech import Corpus
from recipes.asr.data import PIECE_SECONDS, Utterances, passes, some_texts
from recipes.asr.family import (
    CASED,
    DOTLESS_I,
    PUNCTUATED,
    UNSPACED,
    Cue,
    Family,
    Heard,
    is_unspaced,
    normalise,
    styles_of,
)
from recipes.evidence import identify


@torch.no_grad()
def transcribe(run: Run, network: Any, family: Family, corpus: Corpus, batch_seconds: float) -> dict[int, Heard]:
    """Greedily: each readable utterance by its index, on every rank."""
    accelerator = run.accelerator
    found = {}
    for language in corpus.samples.counts("language"):
        family.language_of(language)  # one that the model lacks is refused
    budget = max(batch_seconds / (accelerator.num_processes * run.cfg.grad_accum), family.least_budget)
    for batch in run.batches(Utterances(corpus, family), batch_size=8):
        # Without a mask, padding would make a transcript depend on its companions.
        for items in passes(batch["host"], budget, most=8 if family.masked or family.window else 1):
            with accelerator.autocast():
                decoded = family.decode(network, family.batch(items, accelerator.device), items, timed=False)
            for item, heard in zip(items, decoded, strict=True):
                item["heard"] = heard
        for index in batch["index"].tolist():
            pieces = [item["heard"] for item in batch["host"] if item["index"] == index]
            text = " ".join(word for piece in pieces for word in piece.text.split())
            found[index] = Heard(text, pieces[0].language if pieces else None)
    for part in gather_objects(found):
        found |= part
    return {index: found[index] for index in sorted(found) if index >= 0}  # a stand-in has index -1


def write_predictions(run: Run, corpus: Corpus, heard: Mapping[int, Heard], **more: Sequence[str]) -> None:
    """With a column of the languages, if any was detected."""
    columns: dict[str, Sequence[object]] = {"text": [each.text for each in heard.values()], **more}
    if any(each.language for each in heard.values()):
        columns["language"] = [each.language for each in heard.values()]
    outputs.write_predictions(run, [corpus.samples[index].title for index in heard], None, **columns)


# Scores

Languages = Sequence[str | None]  # of each transcript
_GREEK_ACCENTS = str.maketrans("\u03ac\u03ad\u03ae\u03af\u03cc\u03cd\u03ce\u0390\u03b0", "αεηιουωϊϋ")
_MOST_SHOWN = 20
_USUAL = 0.1  # texts have a style if this share of them does


def main_metric(family: Family, corpus: Corpus) -> str:
    """Characters count where words have no spaces, except in a run from before models were given a language."""
    return "cer" if family.language is not None and is_unspaced(some_texts(corpus)) else "wer"


def score(
    run: Run,
    family: Family,
    corpus: Corpus,
    heard: Mapping[int, Heard],
    prefix: str,
    judged_by: str | None,
    final: bool,
) -> dict[str, float]:
    """The verdict gets evidence for the rate `judged_by`. The `final` score gives the report its worst transcripts."""
    samples = [corpus.samples[index] for index in heard]
    said = [sample.text or "" for sample in samples]
    written = [each.text for each in heard.values()]
    languages = [family.language_of(sample.language) for sample in samples]
    rates = error_rates(said, written, languages)
    wanted = {style for style, share in _style_shares(said).items() if share >= _USUAL}
    if wanted:
        rates |= {f"{name}_as_written": rate for name, rate in error_rates(said, written, None).items()}
    # No error rate can show whether the model still writes what the references lack.
    rates |= {style: share for style, share in _style_shares(written).items() if style in family.styles - wanted}
    if judged_by:
        counts = _count_errors(judged_by, said, written, languages)
        silence = counts[:, [1, 1]]  # saying nothing gets every word wrong
        identities = identify(corpus.samples, list(heard))
        run.note_evidence(prefix + judged_by, counts, _rate, silence, counts=True, **identities)
    if final:
        files = [sample.name for sample in samples]
        run.illustrate(lambda: worst_transcripts(files, said, written, languages))
        if wanted:
            run.illustrate(lambda: worst_transcripts(files, said, written, None))
    return {prefix + name: rate for name, rate in rates.items()}


def _style_shares(texts: Sequence[str]) -> dict[str, float]:
    counts = Counter(style for text in texts for style in styles_of(text))
    return {style: counts[style] / max(1, len(texts)) for style in (CASED, PUNCTUATED)}


def change_of_style(rate: str, initial: Mapping[str, float | None], final: Mapping[str, float]) -> str:
    """What the `rate` hides of the change since step 0, as it ignores letter case and punctuation."""
    sentences = []
    name = f"{rate}_as_written"
    if name in final and (before := initial.get(name)) is not None:
        sentences.append(f"With letter case and punctuation, {rate} went from {before:.3f} to {final[name]:.3f}.")
    for style, what in {CASED: "letter case", PUNCTUATED: "punctuation"}.items():
        before = initial.get(style) or 0
        if style in final and before - final[style] >= _USUAL:
            sentences.append(
                f"The model has lost {what}, which the data lacks and {rate} ignores: "
                f"{before:.0%} of its transcripts had it, and now {final[style]:.0%}."
            )
    return " ".join(sentences)


def error_rates(references: Sequence[str], predictions: Sequence[str], languages: Languages | None) -> dict[str, float]:
    """All edits over all reference words (or characters, spaces among them), once they are `_comparable`."""
    import datasets
    import evaluate  # it takes seconds, which --predict and the loader's workers are spared

    class ErrorRates(evaluate.Metric):  # `evaluate.load("wer")` would fetch a script from the Hub
        def _info(self) -> evaluate.MetricInfo:
            features = datasets.Features({name: datasets.Value("string") for name in ("predictions", "references")})
            return evaluate.MetricInfo(description="Edits over reference length", citation="", features=features)

        def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
            return {
                "wer": float(jiwer.wer(_as_words(references), _as_words(predictions))),
                "cer": float(jiwer.cer(_as_characters(references), _as_characters(predictions))),
            }

    said, written = _comparable(references, predictions, languages)
    with tempfile.TemporaryDirectory() as folder:
        return ErrorRates(keep_in_memory=True, cache_dir=folder).compute(references=said, predictions=written)


def _count_errors(metric: str, references: Sequence[str], predictions: Sequence[str], languages: Languages) -> Tensor:
    """Each utterance's errors and length."""
    said, written = _comparable(references, predictions, languages)
    edits: Any = map(jiwer.process_words, _as_words(said), _as_words(written))
    if metric == "cer":
        edits = map(jiwer.process_characters, _as_characters(said), _as_characters(written))
    counts = [[each.substitutions + each.deletions + each.insertions, len(each.references[0])] for each in edits]
    return torch.tensor(counts, dtype=torch.int32).reshape(-1, 2)


def _rate(counts: Tensor) -> float:
    errors, length = counts.sum(dim=0).double()
    return (errors / length).item()


def worst_transcripts(
    files: Sequence[str], references: Sequence[str], predictions: Sequence[str], languages: Languages | None
) -> Figure:
    references, predictions = _comparable(references, predictions, languages)
    words = jiwer.process_words(_as_words(references), _as_words(predictions))
    rows = []
    for file, said, heard, chunks in zip(files, words.references, words.hypotheses, words.alignments, strict=True):
        errors, parts = 0, list[str]()
        for chunk in chunks:
            old, new = said[chunk.ref_start_idx : chunk.ref_end_idx], heard[chunk.hyp_start_idx : chunk.hyp_end_idx]
            if chunk.type == "equal":
                parts.append(" ".join(old))
            else:
                errors += max(len(old), len(new))
                parts += [tag(kind, " ".join(text)) for kind, text in [("del", old), ("ins", new)] if text]
        if errors:
            rows.append((errors / max(1, len(said)), [file, f"{errors} in {len(said)}", Markup(" ").join(parts)]))
    worst = [cells for _, cells in sorted(rows, key=lambda row: -row[0])[:_MOST_SHOWN]]
    caption = f"{len(rows)} of {len(files)} scored transcripts have errors. "
    caption += "Struck-out words are in the reference only, underlined ones in the model's text only."
    title = "Worst transcripts, as written" if languages is None else "Worst transcripts"
    return Figure(title, caption, table(["file", "word errors", "text"], worst) if worst else "")


def _comparable(
    references: Sequence[str], predictions: Sequence[str], languages: Languages | None
) -> tuple[list[str], list[str]]:
    """Both, normalised pair by pair. Without `languages`, they keep their letter case and punctuation."""
    if languages is None:
        return list(map(_as_written, references)), list(map(_as_written, predictions))
    said, written = [], []
    for reference, prediction, language in zip(references, predictions, languages, strict=True):
        if not language and DOTLESS_I in reference:
            language = "tr"
        accents = _GREEK_ACCENTS if reference.isupper() or prediction.isupper() else {}  # Greek capitals have none
        said.append(normalise(reference, language).translate(accents))
        written.append(normalise(prediction, language).translate(accents))
    return said, written


def _as_written(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace("\u2019", "'").split())


def _as_words(texts: Sequence[str]) -> list[str]:
    """Where a script has no spaces, each character counts as a word."""
    return [" ".join(re.sub(f"[{UNSPACED}]", r" \g<0> ", text).split()) for text in texts]


def _as_characters(texts: Sequence[str]) -> list[str]:
    """Spaces count only between the words of a script that has them."""
    return [re.sub(f"(?<=[{UNSPACED}]) | (?=[{UNSPACED}])", "", text) for text in texts]


# --subtitles: a file of timed cues for each recording, however long that is

_UNTIMED_PIECE_S = 7  # a model that gives no times gets one cue for each piece
_SHORTEST_CUE_S = 0.1


@torch.no_grad()
def write_subtitles(run: Run, network: Any, family: Family, corpus: Corpus, form: str) -> None:
    """And predictions.csv, which names them. The ranks share out the recordings."""
    folder, accelerator = run.prediction_path("subtitles"), run.accelerator
    samples = corpus.samples
    files = [folder / name for name in outputs.file_names((sample.name for sample in samples), f".{form}")]

    def mine() -> dict[int, Heard | str]:
        found: dict[int, Heard | str] = {}  # or why it cannot be read
        for index in range(accelerator.process_index, len(corpus), accelerator.num_processes):
            try:
                with accelerator.autocast():
                    cues, language = _timed_cues(network, family, samples[index], accelerator.device)
            except Unreadable as error:
                found[index] = error.reason
                continue
            files[index].parent.mkdir(parents=True, exist_ok=True)
            write_text(files[index], _as_file(cues, form))
            found[index] = Heard(" ".join(cue.text for cue in cues), language)
        return found

    found = dict(sorted(pair for part in on_each(mine) for pair in part.items()))
    run.skip({samples[index].title: reason for index, reason in found.items() if isinstance(reason, str)})
    heard = {index: each for index, each in found.items() if isinstance(each, Heard)}
    write_predictions(run, corpus, heard, subtitles=[str(files[index]) for index in heard])


def _timed_cues(network: Any, family: Family, sample: Sample, device: torch.device) -> tuple[list[Cue], str | None]:
    """With the language that was detected most often, if any was."""
    cues, languages = list[Cue](), Counter[str]()
    for start, wave in _pieces(sample, family.rate, PIECE_SECONDS if family.timed else _UNTIMED_PIECE_S):
        if not wave.any():
            continue
        items = [family.item(wave) | {"language": family.language_of(sample.language)}]
        (heard,) = family.decode(network, family.batch(items, device), items, timed=True)
        seconds = len(wave) / family.rate
        if heard.language:
            languages[heard.language] += 1
        own = [Cue(0, seconds, heard.text)] if heard.cues is None else heard.cues
        for cue in own:
            text = " ".join(cue.text.split())
            if text and cue.start < seconds:
                first = max(start + cue.start, cues[-1].end if cues else 0)
                cues.append(Cue(first, max(first + _SHORTEST_CUE_S, start + min(cue.end, seconds)), text))
    return cues, languages.most_common(1)[0][0] if languages else None


def _pieces(sample: Sample, rate: int, seconds: float) -> Iterator[tuple[float, np.ndarray]]:
    """Each with its start in the recording. They end at pauses."""
    first, last = (time * rate for time in sample.span or (0, math.inf))
    held = np.zeros(0, np.float32)  # the sound that is not in a piece yet
    read, start = 0, round(first)  # in samples
    try:
        with located(sample).open() as file:
            for chunk in stream_sound(file, rate, sample.channel):
                wanted = chunk[max(0, round(first) - read) : round(min(len(chunk), last - read))]
                *whole, held = cut_at_pauses(np.concatenate([held, wanted]), rate, seconds)
                for piece in whole:
                    yield start / rate, piece
                    start += len(piece)
                read += len(chunk)
                if read >= last:
                    break
        if not len(held):
            raise ValueError("it holds no sound")
    except Exception as error:  # decoders fail on damaged files in every way imaginable
        raise unreadable(error, sample.title) from None
    yield start / rate, held


def _as_file(cues: list[Cue], form: str) -> str:
    def clock(seconds: float) -> str:
        minutes, rest = divmod(round(1000 * seconds), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02}{',' if form == 'srt' else '.'}{rest % 1000:03}"

    blocks = ["WEBVTT\n\n"] if form == "vtt" else []
    for number, (start, end, text) in enumerate(cues, 1):
        # SRT has no escapes, so a space keeps text from becoming a tag or a line of times.
        text = html.escape(text, quote=False) if form == "vtt" else re.sub(r"[<{](?=\S)|--(?=>)", r"\g<0> ", text)
        blocks.append(f"{number}\n{clock(start)} --> {clock(end)}\n{text}\n\n")
    return "".join(blocks)
