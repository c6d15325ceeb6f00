"""--subtitles: a file of timed cues for each recording, however long that is."""

import html
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common.errors import Unreadable, UsageError
from common.files import write_csv, write_text
from common.logs import say
from common.ranks import on_each, on_main
from common.run import Run
from readers.samples import located, unreadable
from readers.sound import cut_at_pauses, stream_sound
from readers.speech import Corpus, Utterance
from recipes.asr.family import Cue

_MARK = ".plainloop.subtitles"
_PIECE_S, _UNTIMED_PIECE_S = 30, 7  # a model that gives no times gets one cue for each piece
_SHORTEST_CUE_S = 0.1


@torch.no_grad()
def write_subtitles(run: Run, network: Any, recipe: Any, corpus: Corpus, form: str) -> None:
    """And predictions.csv, which names them. `recipe` is the script's. The ranks share out the recordings."""
    folder, accelerator = run.predictions_dir / "subtitles", run.accelerator
    on_main(lambda: _claim(folder))
    files = [folder / f"{name}.{form}" for name in _names(corpus)]

    def mine() -> dict[int, Any]:
        found: dict[int, Any] = {}
        for index in range(accelerator.process_index, len(corpus), accelerator.num_processes):
            try:
                with accelerator.autocast():
                    cues, language = _transcribe(network, recipe, corpus[index], accelerator.device)
            except Unreadable as error:
                found[index] = error.reason
                continue
            files[index].parent.mkdir(parents=True, exist_ok=True)
            write_text(files[index], _as_file(cues, form))
            found[index] = [corpus[index].file, " ".join(cue.text for cue in cues), str(files[index]), language]
        return found

    found = dict(sorted(pair for part in on_each(mine) for pair in part.items()))
    run.skip({corpus[index].file: reason for index, reason in found.items() if isinstance(reason, str)})
    rows = [row for row in found.values() if isinstance(row, list)]
    header = ["file", "text", "subtitles", "language"][: 4 if any(row[3] for row in rows) else 3]
    on_main(lambda: write_csv(run.predictions_dir / "predictions.csv", header, [row[: len(header)] for row in rows]))
    say(f"wrote {len(rows)} files to {folder}, and their texts to {run.predictions_dir / 'predictions.csv'}")


def _claim(folder: Path) -> None:
    if folder.exists() and not (folder / _MARK).exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder} holds files of its own. Choose another --predict_to.")
    folder.mkdir(exist_ok=True)
    (folder / _MARK).touch()


def _names(corpus: Corpus) -> list[str]:
    """As the recordings are named, so that a player finds them; but always within the folder, and each only once."""
    names, taken = [], set[str]()
    for utterance in corpus:
        parts = re.split(r"[/\\]", re.sub(r"\.\w{1,5}$", "", utterance.sample.name))
        name = "/".join(re.sub(r'[:*?"<>|\0]', "_", part)[:200] for part in parts if part.strip(".")) or "recording"
        unique, number = name, 1
        while unique.lower() in taken:
            number += 1
            unique = f"{name}-{number}"
        names.append(unique)
        taken.add(unique.lower())
    return names


def _transcribe(network: Any, recipe: Any, utterance: Utterance, device: torch.device) -> tuple[list[Cue], str | None]:
    """With the language that was detected most often, if any was."""
    family, cues, languages = recipe.family, list[Cue](), Counter[str]()
    for start, wave in _pieces(utterance, recipe.rate, _PIECE_S if family.timed else _UNTIMED_PIECE_S):
        if not wave.any():
            continue
        items = [recipe.item(wave) | {"language": family.language_of(utterance.sample.language)}]
        (heard,) = family.decode(network, recipe.inputs(items, device), items, timed=True)
        seconds = len(wave) / recipe.rate
        languages.update([heard.language] if heard.language else [])
        for cue in [Cue(0, seconds, heard.text)] if heard.cues is None else heard.cues:
            if (text := " ".join(cue.text.split())) and cue.start < seconds:
                first = max(start + cue.start, cues[-1].end if cues else 0)
                cues.append(Cue(first, max(first + _SHORTEST_CUE_S, start + min(cue.end, seconds)), text))
    return cues, next((language for language, _ in languages.most_common(1)), None)


def _pieces(utterance: Utterance, rate: int, seconds: float) -> Iterator[tuple[float, np.ndarray]]:
    """Each with its start in the recording. They end at pauses."""
    first, last = (time * rate for time in utterance.span or (0, math.inf))
    held, read, start = np.zeros(0, np.float32), 0, round(first)
    try:
        with located(utterance.sample).open() as file:
            for chunk in stream_sound(file, rate, utterance.sample.channel):
                wanted = chunk[max(0, round(first) - read) : round(min(len(chunk), last - read))]
                *whole, held = cut_at_pauses(np.concatenate([held, wanted]), rate, seconds)
                for piece in whole:
                    yield start / rate, piece
                    start += len(piece)
                if (read := read + len(chunk)) >= last:
                    break
        if not len(held):
            raise ValueError("it holds no sound")
    except Exception as error:  # decoders fail on damaged files in every way imaginable
        raise unreadable(error, utterance.file) from None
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
