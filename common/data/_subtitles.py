"""Recordings with SRT or WebVTT files beside them. Each cue is a sample."""

import html
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from .._messages import Misread, quoted, some
from ._cells import as_transcript, nfc
from ._reading import Reading
from ._record import watch
from ._stores import Refused
from ._trees import Folder
from .samples import Sample

_SUFFIXES = (".srt", ".vtt")
_OVERLAP_S = 0.1  # less is rounding
_TIME = r"(\d+:)?[0-5]?\d:[0-5]?\d[.,]\d{1,3}"
# Sounds that are described and not said, and a dialogue's dashes.
_UNSPOKEN = re.compile(r"\[[^\]]*\]|[\u266a\u266b]|^\s*[-\u2013](?!\d)|^\s*\([^)]*\)\s*$", re.MULTILINE)


class _Cue(NamedTuple):
    span: tuple[float, float] | None
    text: str
    problem: str | None = None


def asks_for_subtitles(reading: Reading) -> bool:
    """As with --text_column srt, or en.vtt."""
    return len(reading.text_columns) == 1 and f".{reading.text_columns[0].lower()}".endswith(_SUFFIXES)


def subtitled(
    tree: Folder, samples: Sequence[Sample], media: Sequence[str], reading: Reading, needed: bool
) -> list[tuple[Sample, str]]:
    """Each cue with its recording's path. Empty if there are no subtitles, or if they are not `needed`."""
    ending = (f".{reading.text_columns[0].lower()}",) if asks_for_subtitles(reading) else _SUFFIXES
    files = _by_recording([path for path in tree.paths if path.lower().endswith(ending)], media)
    if files and not needed:
        reading.tell("note: there are transcripts, so the subtitles are not read. To read them: --text_column srt")
    if not files or not needed:
        return []
    reading.tell("layout: recordings with subtitles, and one utterance for each cue")
    rows = []
    for sample, path in zip(samples, media, strict=True):
        if path not in files:
            rows.append((replace(sample, _store=Refused(sample.store.root, "it has no subtitles")), path))
            continue
        file = _only_one(files[path], tree)
        # As in talk.de.srt. Other words stand there too, so it has to look like a code.
        code = re.fullmatch(r"\.([a-z]{2}(?:[-_][A-Za-z]{2,4})?)\.\w+", file[path.rfind(".") :])
        for span, text, problem in _checked(list(_cues(tree, file, reading))) or [_Cue(None, "", "it has no cues")]:
            cue = replace(sample, span=span, text=text, seconds=span and span[1] - span[0], language=code and code[1])
            if problem:
                name = f"{cue.name} ({quoted(text)})" if text and not span else cue.name
                cue = replace(cue, name=name, _store=Refused(cue.store.root, f"{file}: {problem}"))
            rows.append((cue, path))
    return rows


def _by_recording(subtitles: list[str], media: Sequence[str]) -> dict[str, list[str]]:
    """talk.srt, talk.en.srt and talk.mp3.srt all belong to talk.mp3."""
    owners, found = defaultdict(list), defaultdict(list)
    for path in media if subtitles else ():
        owners[nfc(path)].append(path)
        owners[nfc(path.rpartition(".")[0])].append(path)
    for file in subtitles:
        stem = nfc(file.rpartition(".")[0])
        recordings = owners.get(stem) or owners.get(stem.rpartition(".")[0], [])
        if len(recordings) > 1:
            raise Misread(f"{file} could belong to any of {some(recordings, 3)}. Name it {recordings[0]}{file[-4:]}.")
        for recording in recordings:
            found[recording].append(file)
    return dict(found)


def _only_one(files: list[str], tree: Folder) -> str:
    """The same name in both formats counts as one."""
    if len({file.rpartition(".")[0] for file in files}) > 1:
        example = ".".join(max(files, key=len).split(".")[-2:])
        raise Misread(
            f"{tree.root} has the subtitles {some(files, 4)}. Choose one kind, as in --text_column {example}."
        )
    return files[0]


def _cues(tree: Folder, file: str, reading: Reading) -> Iterator[_Cue]:
    """The library passes over a cue that it cannot read, or takes it for text, so it is given one at a time."""
    import pysubs2

    watch(tree.where(file))
    content = "".join(reading.text_file(tree.where(file), lambda: tree.open(file)).lines())
    if content.lstrip().startswith("WEBVTT"):
        content = re.sub(r"(?m)^[ \t]*\n(NOTE|STYLE|REGION)\b.*(\n[ \t]*\S.*)*", "", content)
    # A line of times may follow a number or, after a blank line, any name.
    parts = re.split(rf"(?m)(?:^[ \t]*\n.+\n|^ *\d+ *\n)?^(.*-->.*|[ \t]*{_TIME}\W+{_TIME}[ \t]*)$", content)
    for times, body in zip(parts[1::4], parts[4::4], strict=True):
        both = re.fullmatch(rf"\s*(?P<start>{_TIME})\s*-->\s*(?P<end>{_TIME})(\s.*)?", times)
        if not both:
            yield _Cue(None, times.strip(), "a cue's times cannot be read")
            continue
        start, end = (re.sub(r"^(?=\d+:\d+[.,])", "00:", both[name]) for name in ("start", "end"))
        lines = re.sub(r"<[\d:.]+>|</?c[.\w]*>", "", body).strip()
        # The last line keeps the library from taking a spoken number for that of the next cue.
        event = pysubs2.SSAFile.from_string(f"{start} --> {end}\n{lines}\n{{}}", format_="srt")[0]
        text = as_transcript(_UNSPOKEN.sub("", html.unescape(event.plaintext)))
        yield _Cue((event.start / 1000, event.end / 1000), text)


def _checked(cues: list[_Cue]) -> list[_Cue]:
    """In the order of their times. Where two overlap, the sound of each has words of the other."""
    timed = sorted((cue for cue in cues if cue.span), key=lambda cue: cue.span or ())
    latest, until = 0, 0.0  # the cue that ends last so far, and when
    for number, cue in enumerate(timed):
        start, end = cue.span or (0, 0)
        if end <= start:
            timed[number] = cue._replace(problem="the cue does not end after its start")
        elif cue.text:
            if start < until - _OVERLAP_S:
                for each in (latest, number):
                    timed[each] = timed[each]._replace(problem="the cue overlaps another")
            if end > until:
                latest, until = number, end
    return [cue for cue in timed if cue.text or cue.problem] + [cue for cue in cues if not cue.span]
