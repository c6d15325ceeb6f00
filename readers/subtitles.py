"""SRT and WebVTT files as utterances: each cue gives what is spoken in its time."""

import html
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile
from typing import NamedTuple

from common.errors import Misread, for_shell, quoted, some
from common.files import TextFile
from readers.layout import nfc
from readers.reading import Notes, Reading
from readers.samples import Sample, raise_unless_damaged
from readers.sidecars import Owners
from readers.trees import Folder

# Whose subtitles, and in which language?

_ENDINGS = (".srt", ".vtt")
_FLAGS = ("sdh", "cc", "forced", "foreign", "default")  # as media servers name them


def asks_for_subtitles(reading: Reading) -> bool:
    """As with --text_column srt, or en.vtt."""
    return len(reading.text_columns) == 1 and f".{reading.text_columns[0].lower()}".endswith(_ENDINGS)


def pair_subtitles(tree: Folder, media: Sequence[str], reading: Reading) -> dict[str, list[str]]:
    """The subtitles of each recording that has any. Their names may add one word, or a language and flags."""
    endings = (f".{reading.text_columns[0].lower()}",) if asks_for_subtitles(reading) else _ENDINGS
    files = [path for path in tree.paths if path.lower().endswith(endings)]
    if not files:
        return {}
    owners = Owners(media)
    found = defaultdict(list)
    for file in files:
        tags = takewhile(lambda word: word.lower() in _FLAGS or _language(word), reversed(file.split(".")[1:-1]))
        recordings = owners.of(file, extra_words=max(1, len(list(tags))))
        if len(recordings) > 1:
            raise Misread(f"{file} could belong to any of {some(recordings, 3)}. Name it {recordings[0]}{file[-4:]}.")
        if recordings:
            found[recordings[0]].append(file)
    return dict(found)


@cache
def _language(word: str) -> str | None:
    """A code of two letters stays as it is, with its region. Nearly any other three letters are some rare language."""
    from iso639 import Language, LanguageNotFoundError

    if not (match := re.fullmatch(r"([A-Za-z]+)([-_]\w{2,4}){0,2}", word)):
        return None
    name = match[1]
    try:
        language = Language.match(name.lower() if len(name) <= 3 else name.title())
    except LanguageNotFoundError:
        return None
    if language.part3 in ("yue", "haw"):  # Whisper has these two
        return language.part3
    return word if len(name) == 2 and language.part1 else language.part1 or None


def _ending(file: str, recording: str) -> str:
    """What the name of its subtitles adds, such as "en.hi.srt"."""
    stem, _, extension = nfc(recording).rpartition(".")
    return nfc(file).removeprefix(f"{stem}.").removeprefix(f"{extension}.")


def _stated_language(ending: str) -> str | None:
    """Beside another language, `hi` is the flag for the hard of hearing."""
    languages = list(filter(None, map(_language, ending.split(".")[:-1])))
    return min(languages, key=lambda language: language.lower() == "hi", default=None)


# From a file to utterances

_OVERLAP_S = 0.1  # less is rounding


class _Cue(NamedTuple):
    span: tuple[float, float] | None
    text: str  # with its line breaks
    problem: str | None = None


def read_cues(
    tree: Folder, recording: Sample, path: str, subtitles: list[str], reading: Reading
) -> tuple[list[Sample], Notes]:
    """Those of the recording at `path`. What cannot be used has a `problem`."""
    notes = Notes()
    if not subtitles:
        return [replace(recording, problem="it has no subtitles")], notes
    file = subtitles[0]
    if len({other.rpartition(".")[0] for other in subtitles}) > 1:  # the same name in both formats counts as one
        example = for_shell(_ending(max(subtitles, key=len), path))
        raise Misread(
            f"{tree.root} has the subtitles {some(subtitles, 4)}. Choose one kind, as in --text_column {example}."
        )
    written = list(_parse(tree.text(file, reading.encoding)))
    timed = sorted((cue for cue in written if cue.span), key=lambda cue: cue.span or ())
    cues, rolls = _without_repeats(timed)
    if rolls:
        notes.add(f"note: the cues of {file} repeat earlier ones, so each keeps only its new words", topic="rolling")
    cues, speakers = _without_speakers(cues)
    if speakers:
        notes.add(f"note: dropping the speakers' names from cues, such as {some(speakers, 4)}", topic="speakers")
    cues = _checked([cue._replace(text=" ".join(cue.text.split())) for cue in cues], _length(recording, cues, reading))
    cues += [cue for cue in written if not cue.span]

    samples, language = [], _stated_language(_ending(file, path))
    for span, text, problem in cues or [_Cue(None, "", "it has no cues")]:
        cue = replace(recording, span=span, text=text, seconds=span and span[1] - span[0], language=language)
        if problem:
            cue.problem = f"{file}: {problem}"
        if text and not span:  # so that each has a line of its own in skipped.csv
            cue.name += f" ({quoted(text)})"
        samples.append(cue)
    return samples, notes


def _length(recording: Sample, cues: list[_Cue], reading: Reading) -> float:
    last_start = max((cue.span[0] for cue in cues if cue.span and cue.text), default=0.0)
    try:
        with recording.open() as file:
            return reading.end_of_sound(file, last_start) if reading.end_of_sound else math.inf
    except Exception as error:  # a damaged recording is listed when it is read
        raise_unless_damaged(error, recording.file)
        return math.inf


def _checked(cues: list[_Cue], length: float) -> list[_Cue]:
    """Those that have words or a problem. Where two overlap, the sound of each has words of the other."""
    latest, until = 0, 0.0  # the cue that ends last so far, and when
    for number, cue in enumerate(cues):
        start, end = cue.span or (0, 0)
        if end <= start:
            cues[number] = cue._replace(problem="the cue does not end after its start")
        elif cue.text and start >= length:
            cues[number] = cue._replace(problem=f"the cue starts after the recording's end, at {length:.1f} s")
        elif cue.text:
            if start < until - _OVERLAP_S:
                for each in (latest, number):
                    cues[each] = cues[each]._replace(problem="the cue overlaps another")
            if end > until:
                latest, until = number, end
    return [cue for cue in cues if cue.text or cue.problem]


# The two formats. Libraries pass over a cue that they cannot read, or take it for the text of the one before.

_MOST_CHARACTERS, _MOST_IN_CUE = 32_000_000, 10_000
_TIME = r"(?:\d{1,4}:)?[0-5]?\d:[0-5]?\d[.,]\d{1,3}"
_TIMES = re.compile(rf"({_TIME})\s*-->\s*({_TIME})(?:\s.*)?")
_DAMAGED_TIMES = re.compile(rf"\W?\w+:\w+[:.,]\w.*->.*|{_TIME}\W+{_TIME}")


def _parse(file: TextFile) -> Iterator[_Cue]:
    """With their markup. Before a line of times may stand a number or, after a blank line, any name."""
    times, body, size, is_vtt = "", list[str](), 0, False
    for line in file.lines():
        if (size := size + len(line)) > _MOST_CHARACTERS:
            raise Misread(f"{file.name} is longer than the limit of {_MOST_CHARACTERS:,} characters. Divide it.")
        line = line.strip()
        is_vtt = is_vtt or (not times and line.startswith("WEBVTT"))
        named = len(body) > 1 and body[-1] and not body[-2]
        numbered = bool(body) and body[-1].isdigit()
        if _DAMAGED_TIMES.fullmatch(line) or (named and numbered and "-->" in line):
            if times:
                yield _cue(times, body[:-1] if named or numbered else body, is_vtt)
            times, body = line, []
        elif line or not body or body[-1]:
            body.append(line)
    if times:
        yield _cue(times, body, is_vtt)


def _cue(times: str, body: list[str], is_vtt: bool) -> _Cue:
    if not (both := _TIMES.fullmatch(times)):
        return _Cue(None, times, "a cue's times cannot be read")
    span, text = (_seconds(both[1]), _seconds(both[2])), "\n".join(body)
    if is_vtt:
        text = re.split(r"(?:^|\n)\n(?:NOTE|STYLE|REGION|WEBVTT)(?!\S)", text, maxsplit=1)[0]
    if len(text) > _MOST_IN_CUE:
        return _Cue(span, "", f"the cue is longer than the limit of {_MOST_IN_CUE:,} characters")
    return _Cue(span, text)


def _seconds(clock: str) -> float:
    *whole, fraction = re.split("[:.,]", clock)
    seconds = sum(int(part) * 60**power for power, part in enumerate(reversed(whole)))
    return (1000 * seconds + int(fraction.ljust(3, "0"))) / 1000


# What is spoken

_BREAK = re.compile(r"(?P<path>\b[A-Za-z]:\\\S*)|\\N|<br */?>|(?P<space>\\h)")
_MARKUP = re.compile(
    r"<r[tp]\b[^<>]*>[^<]*"  # a ruby's reading
    r"|</?[a-z][^<>]*>|< */? *[ibu] *>|<[\d:.]+>"
    r"|\{(?:\\|[a-z]:)[^{}]*\}",
    re.IGNORECASE,
)
_UNSPOKEN = re.compile(
    r"\[[^\[\]]*\]:?|[\u2669-\u266c]|^ *\([^()]*\)(?::|(?= *$| +[-A-Z]))|^ *\uff08[^\uff08\uff09]*\uff09"
    r"|(?<=[.!?]) +\([^().!?]*\) *$|(?<!\S)\*[a-z ]+\*(?!\S)"  # notes on sounds
    r"|(?<=[\u4e00-\u9fff])[(\uff08][\u3041-\u30fc]+[)\uff09]"  # a reading of kanji
    r"|[\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069]",  # marks of direction
    re.MULTILINE,
)
_TURN = re.compile(  # another speaker begins, and a broadcaster may name them
    r"(?:^ *>>+ *| >>+ (?=[A-Z]))(?:[A-Z][\w.'-]*(?: [A-Z\d][\w.'-]*){0,2}:\s(?![a-z]))?"
    r"|^ *[-\u2013\u2014](?!\d)|(?<=[.!?]) (?=[A-Z]{2,}[A-Z\d ]{0,20}:)",
    re.MULTILINE,
)


def _spoken(text: str) -> str:
    """Without markup and notes. A line for each that is shown, and for each turn."""
    text = _BREAK.sub(lambda match: match["path"] or (" " if match["space"] else "\n"), text)
    text = re.sub(r"&#?\w+;", lambda match: html.unescape(match[0]), _MARKUP.sub("", text))
    text = _UNSPOKEN.sub("", _TURN.sub("\n", _UNSPOKEN.sub("", text)))
    return "\n".join(" ".join(line.split()) for line in text.split("\n") if line.strip())


def _without_repeats(written: list[_Cue]) -> tuple[list[_Cue], bool]:
    """What is `_spoken` and, where most cues show the one before again, new. Also whether they do.

    Automatic captions roll up by a line, and others grow or are highlighted word by word. People repeat themselves
    too, so a cue that is just the same again is no sign of that, unless it is too short to be said.
    """
    shown = [cue._replace(text=_spoken(cue.text)) for cue in written]
    new, signs = {}, 0.0
    for number in range(1, len(shown)):
        before, cue = shown[number - 1 : number + 1]
        (_, until), (start, end) = before.span or (0, 0), cue.span or (0, 0)
        words = _after(before.text, cue.text)
        if words:
            new[number] = words
            signs += 1 if cue.text.endswith(f"\n{words}") else 0.9  # "Thank you" may well precede "Thank you all"
        elif words == "" and abs(start - until) <= _OVERLAP_S:
            new[number] = words
            restyled = cue.text == before.text and written[number].text.split() != written[number - 1].text.split()
            signs += restyled or end - start < _OVERLAP_S
    if signs < 2 or 2 * signs < sum(bool(cue.text) for cue in shown):
        return shown, False
    cues = list[_Cue]()
    for number, cue in enumerate(shown):
        if new.get(number) == "" and cue.span and cues[-1].span:
            cues[-1] = cues[-1]._replace(span=(cues[-1].span[0], cue.span[1]))
        else:
            cues.append(cue._replace(text=new.get(number, cue.text)))
    return cues, True


def _after(before: str, text: str) -> str | None:
    """What `text` adds to the last lines of `before`. None if it does not begin with them."""
    lines, flat = before.split("\n")[-8:], text.replace("\n", " ")
    tails = [" ".join(lines[first:]) for first in range(len(lines))] if before else []
    for separator in "\n ":  # whole lines first
        for tail in tails:
            if flat.startswith(tail) and text[len(tail) :].startswith(separator):
                return text[len(tail) + 1 :]
    if flat in tails:
        return ""
    is_unspaced = before[-1:] >= "\u3000"  # as Chinese and Japanese are
    return text[len(before) :] if is_unspaced and text.startswith(before) else None


# Up to five words, such as "Ann Lee (she/her)", and a colon. What is said follows on this line or on the next.
_WORD = r"[^\s:\uff1a!?]{1,40}"
_LABEL = re.compile(rf"^(?!\d{{1,4}}\b)(?P<name>{_WORD}(?: {_WORD}){{0,4}}) ?(?::(?:\s|$)|\uff1a)", re.MULTILINE)


_HEADINGS = {"Note", "Tip", "Warning", "Remember", "Example", "Ok", "Okay", "Ps"}  # said aloud, however they recur


def _without_speakers(cues: list[_Cue]) -> tuple[list[_Cue], list[str]]:
    speakers = _speakers([cue.text for cue in cues if cue.text])

    def unlabelled(text: str) -> str:
        return _LABEL.sub(lambda match: "" if match["name"] in speakers else match[0], text)

    return [cue._replace(text=unlabelled(cue.text)) for cue in cues], sorted(speakers)


def _speakers(texts: list[str]) -> set[str]:
    """Ordinary speech has colons too. So labels must stand out, take turns from the start, or be the file's rule."""
    labels = [(match["name"], text[match.end() :][:1]) for text in texts for match in _LABEL.finditer(text)]
    labels = [(name, after) for name, after in labels if name.title() not in _HEADINGS]
    names = Counter(name for name, after in labels if _is_capitalised(name) and not after.islower())

    in_capitals = Counter(name for name, _ in labels if _is_in_capitals(name))
    if all(text == text.upper() for text in texts):
        in_capitals = Counter({name: count for name, count in in_capitals.items() if count > 1})
    speakers = set(in_capitals) if in_capitals.total() > 1 else set()

    recurring = {name for name, count in names.items() if count > 1}
    first = next(filter(None, map(_LABEL.match, texts[:2])), None)
    if len(recurring) > 1 and first and first["name"] in recurring:
        speakers |= recurring

    opening = Counter(match["name"] for match in map(_LABEL.match, texts) if match and match["name"] not in _HEADINGS)
    usual = {name for name, count in opening.items() if count > 1}
    least = 8 if any(re.search(r" [a-z]", name) for name in usual) else 3  # "He said" may open a few cues
    if opening.total() >= max(least, 0.8 * len(texts)) and 2 * sum(opening[name] for name in usual) >= opening.total():
        speakers |= {name for name in opening if name in usual or name in names or opening.total() == len(texts)}
    full_names = {name for name in opening if re.fullmatch(r"\D+ \D+", name) and _is_capitalised(name)}
    if speakers or full_names & usual:
        speakers |= full_names
    return speakers | {name for name in opening if re.fullmatch(r"(?i)speaker[ _]\w{1,2}", name)}


def _is_capitalised(name: str) -> bool:
    return all(word[0].isupper() or word.isdecimal() for word in name.partition(" (")[0].split())


def _is_in_capitals(name: str) -> bool:
    letters = list(filter(str.isalpha, name.partition(" (")[0]))
    return len(letters) > 1 and all(map(str.isupper, letters))
