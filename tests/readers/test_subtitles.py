"""Subtitles as a source."""

import pytest
from layouts import folder, utterances, wav, zipped

from common.errors import UsageError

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
    files = {"a.wav": wav(tmp_path), name: content}
    assert read(folder(tmp_path / "data", files)) == read(zipped(tmp_path / "a.zip", files)) == CUES
    assert {each.language for each in utterances(tmp_path / "data")} == {"en" if ".en." in name else None}


def test_bad_cues_are_listed(tmp_path):
    times = ["01,000 --> 00:00:09,000", "02,000 --> 00:00:03,000", "08,950 --> 00:00:10,000", "12,000 --> 00:00:11,000"]
    times += ["1x,000 --> 00:00:14,000", "15,000 -> 00:00:16,000", "17,000 --> 00:00:18,000"]
    content = "".join(f"{number}\n00:00:{each}\ncue {number}\n\n" for number, each in enumerate(times))
    found = read(folder(tmp_path / "data", {"a.wav": wav(tmp_path), "a.srt": content, "b.wav": wav(tmp_path)}))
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
    data = folder(tmp_path / "data", {"a.wav": wav(tmp_path), "a.en.srt": SRT, "a.de.vtt": VTT.replace("1984", "x")})
    with pytest.raises(UsageError, match=r"a\.de\.vtt, a\.en\.srt.*--text_column de\.vtt"):
        read(data)
    assert read(data, text_column="en.srt") == CUES
    (data / "a.txt").write_text("all of it")
    assert read(data) == [(None, "all of it")] and "--text_column srt" in capsys.readouterr().out
    assert read(data, text_column="vtt")[-1][1] == "x"


def test_subtitles_and_transcripts_find_their_recording_alike(tmp_path):
    for name, text in [("e\u0301.wav.en.srt", SRT), ("e\u0301.wav.en.txt", "1984")]:
        data = folder(tmp_path / name[-3:], {"\xe9.wav": wav(tmp_path), name: text})
        assert read(data)[-1][1] == "1984"
    other = folder(tmp_path / "other", {"a.wav": wav(tmp_path), "a.srt": SRT, "a.part2.en.srt": SRT})
    assert read(other) == CUES
