"""Subtitles as a source."""

import random
import time

import numpy as np
import pytest
from layouts import folder, utterances, wav, zipped
from videos import write_video

from common.errors import UsageError
from readers.sound import decode_sound, stream_sound

CUES = [((0.5, 2.0), "Tom & Jerry, 2 < 3"), ((2.0, 4.25), "in two lines"), ((61.0, 63.5), "1984")]
SRT = """1
00:00:00,500 --> 00:00:02,000
<i>Tom & Jerry,</i> 2 < 3

2
00:00:02,000 --> 00:00:04,250
{\\an8}- in two
- lines [door slams]

3
00:00:05,000 --> 00:00:06,000
[Music]

4
00:01:01,000 --> 00:01:03,500
1984
"""
VTT = """WEBVTT - a talk
Kind: captions

STYLE
::cue { color: red }

opening
00:00.500 --> 00:02.000 align:start position:0%
<v Ann>Tom &amp; Jerry, 2 &lt; 3</v>

NOTE a remark
in two lines

00:00:02.000 --> 00:00:04.250
in<00:00:02.500><c.red> two</c>
lines

the end
01:01.000 --> 01:03.500
1984"""


def read(source, **settings):
    return [(each.span, each.problem or each.text) for each in utterances(source, **settings)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.srt", SRT),
        ("a.SRT", SRT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.wav.srt", SRT.replace("\n\n", "\n").encode("utf-16")),
        ("a.en.srt", SRT.replace("\n\n", "\n\n\n").replace(",500 ", ".500 ")),
        ("a.vtt", VTT),
        ("a.vtt", VTT.replace("\n", "\r")),
        ("a.vtt", VTT.replace("\n", "\r\r\n")),
        ("a.vtt", "\n" + VTT.replace("\n\n", "\n \n")),
    ],
    ids=["plain", "windows", "no blank lines", "loose", "vtt", "cr", "cr cr lf", "spaces on blank lines"],
)
def test_each_cue_is_an_utterance(tmp_path, name, content):
    files = {"a.wav": wav(tmp_path, 64), name: content}
    assert read(folder(tmp_path / "data", files)) == read(zipped(tmp_path / "a.zip", files)) == CUES
    assert {each.language for each in utterances(tmp_path / "data")} == {"en" if ".en." in name else None}


def test_bad_cues_are_listed(tmp_path):
    times = ["01,000 --> 00:00:09,000", "02,000 --> 00:00:03,000", "08,950 --> 00:00:10,000", "12,000 --> 00:00:11,000"]
    times += ["1x,000 --> 00:00:14,000", "15,000 -> 00:00:16,000", "17,000 --> 00:00:18,000"]
    content = "".join(f"{number}\n00:00:{each}\ncue {number}\n\n" for number, each in enumerate(times))
    found = read(folder(tmp_path / "data", {"a.wav": wav(tmp_path, 64), "a.srt": content, "b.wav": wav(tmp_path, 64)}))
    assert [text.removeprefix("a.srt: ") for _, text in found] == [
        *["the cue overlaps another"] * 2,
        "cue 2",
        "the cue does not end after its start",
        "cue 6",
        *["a cue's times cannot be read"] * 2,
        "it has no subtitles",
    ]
    assert len({each.title for each in utterances(tmp_path / "data")}) == 8


def test_a_choice_of_subtitles_is_the_users(tmp_path, capsys):
    data = folder(
        tmp_path / "data", {"a.wav": wav(tmp_path, 64), "a.en.srt": SRT, "a.de.vtt": VTT.replace("1984", "x")}
    )
    with pytest.raises(UsageError, match=r"a\.de\.vtt, a\.en\.srt.*--text_column de\.vtt"):
        read(data)
    assert read(data, text_column="en.srt") == CUES
    (data / "a.txt").write_text("all of it")
    assert read(data) == [(None, "all of it")] and "--text_column srt" in capsys.readouterr().out
    assert read(data, text_column="vtt")[-1][1] == "x"


def test_subtitles_and_transcripts_find_their_recording_alike(tmp_path):
    for name, text in [("e\u0301.wav.en.srt", SRT), ("e\u0301.wav.en.txt", "1984")]:
        data = folder(tmp_path / name[-3:], {"\xe9.wav": wav(tmp_path, 64), name: text})
        assert read(data)[-1][1] == "1984"
    other = folder(tmp_path / "other", {"a.wav": wav(tmp_path, 64), "a.srt": SRT, "a.part2.en.srt": SRT})
    assert read(other) == CUES


def srt(texts, times=None, header=""):
    """By default, one cue a second."""

    def clock(seconds):
        minutes, rest = divmod(round(1000 * seconds), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{rest // 1000:02},{rest % 1000:03}"

    cues = enumerate(zip(times or [(i, i + 1) for i in range(len(texts))], texts, strict=True), 1)
    return header + "".join(f"{i}\n{clock(start)} --> {clock(end)}\n{text}\n\n" for i, ((start, end), text) in cues)


def spoken(tmp_path, texts, times=None, header=""):
    data = folder(tmp_path / "data", {"a.wav": wav(tmp_path, 64), "a.srt": srt(texts, times, header)})
    return read(data) if times else [text for _, text in read(data)]


def test_text_is_as_a_player_shows_it_less_what_is_not_spoken(tmp_path):
    cases = {
        "<ruby>\u6f22<rp>(</rp><rt>\u304b\u3093</rt><rp>)</rp></ruby><ruby>\u5b57<rt>\u3058</ruby>": "\u6f22\u5b57",
        "\uff08\u7530\u4e2d\uff09\u660e\u65e5(\u3042\u3057\u305f)": "\u660e\u65e5",
        "&lrm;one\u202c two&nbsp;three": "one two three",
        "&gt;&gt; One. >> Two.\n>>> Three": "One. Two. Three",
        "the set {1, 2}": "the set {1, 2}",
        r"open C:\new\home\Notes": r"open C:\new\home\Notes",
        r"{\i1}one\Ntwo\hthree<br>four": "one two three four",
        "from a --> b\nand back": "from a --> b and back",
        "(laughs) Yes, the EU (and Norway)": "Yes, the EU (and Norway)",
        "(narrator): *sighs* Once. (laughs)": "Once.",
        "- (sighs)\n- -5 degrees": "-5 degrees",
        "this&notthat, R&D": "this&notthat, R&D",
        "NOTE this": "NOTE this",
    }
    assert spoken(tmp_path, list(cases)) == list(cases.values())


def test_a_cue_may_be_named_like_a_note(tmp_path):
    content = "WEBVTT\n\nNOTE-1\n00:01.000 --> 00:02.000\none\n\nNOTE\nsee\n\nSTYLES\n00:02.000 --> 00:03.5\ntwo\n"
    data = folder(tmp_path / "data", {"a.wav": wav(tmp_path, 4), "a.vtt": content})
    assert read(data) == [((1, 2), "one"), ((2, 3.5), "two")]


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("form", ["tagged", "untagged", "two lines", "three lines"])
def test_rolling_captions_give_each_line_once(tmp_path, form, seed):
    rng = random.Random(seed)
    lines = [" ".join(rng.choices(["no", "yes", "not"], k=rng.randint(1, 2))) for _ in range(20)]
    texts, times = [], []
    for i, line in enumerate(lines):
        if form.endswith("lines"):
            texts.append("\n".join(lines[max(0, i - (1 if form == "two lines" else 2)) : i + 1]))
            times.append((i, i + 1 - seed % 2 / 2))  # perhaps with pauses
        else:  # with a cue of 10 ms that shows the finished line
            new = line.replace(" ", "<00:00:00.500><c> ") + "</c>" if form == "tagged" else line
            texts += [f"{lines[i - 1] if i else ' '}\n{new}", f"{line}\n "]
            times += [(i, i + 0.99), (i + 0.99, i + 1)]
    spans = times if form.endswith("lines") else [(i, i + 1) for i in range(20)]
    assert spoken(tmp_path, texts, times) == list(zip(spans, lines, strict=True))


@pytest.mark.parametrize(
    ("texts", "wanted"),
    [
        (["a", "a b", "a b c", "a b c d", "e"], [(i, i + 1, word) for i, word in enumerate("abcde")]),
        (
            ["\u4e00\u4e8c\u4e09\u56db"[:n] for n in range(1, 5)],
            [(i, i + 1, "\u4e00\u4e8c\u4e09\u56db"[i]) for i in range(4)],
        ),
        (
            ["<u>a</u> b c", "a <u>b</u> c", "a b <u>c</u>", "<u>d</u> e", "d <u>e</u>"],
            [(0, 3, "a b c"), (3, 5, "d e")],
        ),
    ],
    ids=["growing", "unspaced", "highlighted"],
)
def test_captions_that_go_word_by_word(tmp_path, texts, wanted):
    times = [(i, i + 1) for i in range(len(texts))]
    assert spoken(tmp_path, texts, times) == [((start, end), text) for start, end, text in wanted]


@pytest.mark.parametrize(
    "texts",
    [
        ["No.", "No.", "No.", "No."],
        ["Go", "Go away", "Why?", "Because.", "Run", "Run faster", "I am", "tired"],
        ["Remember: one", "He said: Go.", "At 10:30 we left", "Note: This is it.", "Remember: two", "and so on"],
        ["Step 1: Mix.", "Step 2: Stir.", "Step 3: Bake.", "Step 4: Eat."],
        ["Hello.", "Note: It is hot.", "Example: A pan.", "Note: It is cold.", "Example: Ice.", "Bye.", "Yes."],
        ["NASA: the agency", "\u4ed6\u8bf4\uff1a\u597d", "\u4ed6\u8bf4\uff1a\u4e0d", "one", "two"],
        ["Thank you", "Thank you very much", "Good morning", "Good morning everyone"],
        ["DNA: The code of life.", "OK: I will start.", "AI\u7684\u95ee\u9898\uff1a\u597d", "one"],
        ["Er sagte: Ja.", "Sie sagte: Nein.", "Er sagte: Doch.", "Sie sagte: Gut."],
    ],
    ids=[
        "repeated",
        "echoed",
        "colons",
        "steps",
        "recurring colons",
        "capitals and no case",
        "a drill",
        "acronyms",
        "reported",
    ],
)
def test_ordinary_repeats_and_colons_stay(tmp_path, texts, capsys):
    assert spoken(tmp_path, texts) == texts
    assert "note" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "texts",
    [
        ["|Ann Lee: |One.", "|Bo: |Note: two", "|Ann Lee: |three", "|iPhone (2): |four", "|Bo:\n|Five."],
        ["|Ann: |One.", "|Ann: |Two.", "|Ann: |Three.", "|Cy: |Four.", "he said: five", "six"],
        ["|Ann: |One", "two", "|Bo: |Three", "Remember: four", "|Ann: |Five", "six", "|Bo: |Seven"],
        ["One.", "|MAN 2: |Two.", "|- ANN (off): |Three.", "|[SPEAKER_00]: |Four."],
        ["|ANN: |ONE.", "WARNING: TWO.", "|ANN: |THREE.", "|>> Reporter: |FOUR."],
        ["|JOHN: |hello", "one", "|MARY: |two"],
        ["Welcome.", "|Ann: |One", "|Bo: |Two", "three", "|Ann: |Four", "|Bo: |Five", "six"],
        ["|Ann Lee: |One.", "two", "|Bo Ray: |Three.", "four", "|Ann Lee: |five", "six"],
        ["|15551234567: |One", "|Ann: |Two", "|Ann: |Three"],
        ["|Speaker 1: |one", "|Speaker 2: |two"],
        ["|\u7530\u4e2d\uff1a|\u4e00", "|\u7530\u4e2d\uff1a|\u4e8c", "|\u4f50\u85e4\uff1a|\u4e09"],
    ],
    ids=[
        "meeting",
        "most cues",
        "at turns",
        "capitals",
        "broadcast",
        "lower case",
        "after a jingle",
        "full names",
        "by telephone",
        "numbered",
        "no case",
    ],
)
def test_speakers_names_are_dropped(tmp_path, texts, capsys):
    """What lies between bars is not spoken."""
    found = spoken(tmp_path, [text.replace("|", "") for text in texts])
    assert found == [text.rpartition("|")[2] for text in texts]
    assert "dropping the speakers' names" in capsys.readouterr().out


def test_a_name_gives_a_language_and_flags(tmp_path):
    cases = {"ger": "de", "deu": "de", "German": "de", "pt-BR": "pt-BR", "es-419": "es-419", "yue": "yue", "hi": "hi"}
    cases |= {"en.hi": "en", "hi.eng": "en", "hi.sdh": "hi", "de.sdh": "de", "default.fre.forced": "fr", "EN.CC": "EN"}
    cases |= {"cc": None, "new": None, "transcript": None}
    files = {}
    for number, ending in enumerate(cases):
        files |= {f"Up.S01E{number:02}.wav": wav(tmp_path), f"Up.S01E{number:02}.{ending}.srt": srt(["one"])}
    found = utterances(folder(tmp_path / "data", files))
    assert [(each.text, each.language) for each in found] == [("one", code) for code in cases.values()]

    both = folder(tmp_path / "both", {"a.wav": wav(tmp_path), "a.de.srt": srt(["x"]), "a.de.sdh.srt": srt(["y"])})
    with pytest.raises(UsageError, match=r"--text_column de\.sdh\.srt"):
        read(both)
    assert [read(both, text_column=ending)[0][1] for ending in ("de.srt", "de.sdh.srt")] == ["x", "y"]


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.ts"])
def test_times_count_from_the_start_of_the_picture(tmp_path, name):
    """The sound starts at 2 s, and beeps from 3.6 to 3.8 s."""
    start = 10 if name == "a.ts" else 0
    path = write_video(tmp_path / "data" / name, seconds=5, sound=(2, 5), flash=3.6, start=start)

    def beep(wave):
        return np.flatnonzero(abs(wave) > 0.1)[0] / 8000

    with path.open("rb") as file:
        assert beep(np.concatenate(list(stream_sound(file, 8000)))) == pytest.approx(3.6, abs=0.08)
        for first in (0, 1.5, 2.5, 3.4):
            wave = decode_sound(file, 8000, 60, (first, 4))
            assert first + beep(wave) == pytest.approx(3.6, abs=0.08) and len(wave) == round(8000 * (4 - first))
    (tmp_path / "data/a.srt").write_text(srt(["one", "two"], [(4.5, 5.5), (6, 7)]))
    inside, beyond = read(tmp_path / "data")
    assert inside == ((4.5, 5.5), "one") and "after the recording's end, at 5." in beyond[1]


def test_odd_cues_take_no_time(tmp_path):
    data = folder(tmp_path / "data", {"a.wav": wav(tmp_path, 4)})
    (data / "a.srt").write_text(srt(["one" + "\n" * 50_000 + "two", "[<{(" * 2_400, "many words\n" * 2_000]))
    began = time.process_time()
    assert [text[:50] for _, text in read(data)] == [
        "one two",
        ("[<{(" * 13)[:50],
        "a.srt: the cue is longer than the limit of 10,000 ",
    ]
    assert time.process_time() - began < 2


def test_time_grows_with_the_number_of_cues(tmp_path):
    def seconds(count):
        texts = [f"Ann: word {i}\nword {i + 1}" for i in range(count)]
        data = folder(tmp_path / str(count), {"a.wav": wav(tmp_path), "a.srt": srt(texts)})
        began = time.process_time()
        assert len(read(data)) == count
        return time.process_time() - began

    assert seconds(20_000) < 30 * max(seconds(2_000), 0.05)
