"""What a script adds to the report."""

import base64
import colorsys
import io
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from markupsafe import Markup
from PIL import Image
from torch import Tensor

from common.files import write_text


@dataclass(frozen=True)
class Figure:
    """A section of the report. A `body` that is a plain string is shown as text."""

    title: str
    caption: str
    body: str


# HTML in which all text is escaped, unless it is already `Markup`.


def tag(name: str, *content: Any, **attributes: object) -> Markup:
    """In an attribute's name, an underscore stands for a hyphen, and one at the end is dropped."""
    pairs = (Markup(' {}="{}"').format(key.rstrip("_").replace("_", "-"), value) for key, value in attributes.items())
    return Markup("<{0}{1}>{2}</{0}>").format(name, Markup().join(pairs), Markup().join(content))


def table(header: Sequence[object], rows: Iterable[Sequence[object]], kind: str = "") -> Markup:
    head = tag("tr", *(tag("th", cell) for cell in header)) if header else ""
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("div", tag("table", head, *body, class_=kind), class_="wide")


def picture(image: Image.Image, caption: str = "", name: str = "", side: int = 112) -> Markup:
    """Shown `side` pixels wide. `name` appears on hovering."""
    buffer, image = io.BytesIO(), image.copy()
    image.thumbnail((side, side))
    kind = "png" if max(image.size) <= 64 else "jpeg"  # a small one will be enlarged, and its flaws with it
    image.save(buffer, kind, quality=85)
    source = f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"
    img = Markup('<img src="{0}" alt="{1}" title="{1}" width="{2}">').format(source, name, side)
    return tag("figure", img, tag("figcaption", caption) if caption else "")


def as_image(pixels: Tensor) -> Image.Image:
    """From uint8 [3, height, width]."""
    return Image.fromarray(pixels.permute(1, 2, 0).cpu().contiguous().numpy())


# Line and scatter charts as inline SVG.


_Points = Sequence[tuple[float, float]]
_Marks = Sequence[tuple[float, str]]  # places along the x axis, and what happened there
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _EDGE = 340, 200, 52, 22, 12
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#777777")  # Okabe and Ito's
_MOST_POINTS, _MOST_IN_LEGEND = 400, 16


def colour(number: int) -> str:
    if number < len(_PALETTE):
        return _PALETTE[number]
    return "#" + bytes(round(255 * v) for v in colorsys.hsv_to_rgb(0.618 * number % 1, 0.7, 0.8)).hex()


def legend(names: Sequence[str]) -> Markup:
    keys = (tag("span", tag("i", style=f"background:{colour(i)}"), name) for i, name in enumerate(names))
    return tag("div", *keys, class_="legend") if 1 < len(names) <= _MOST_IN_LEGEND else Markup()


def chart(
    title: str, series: Mapping[str, _Points], lines: bool = True, from_zero: bool = False, marks: _Marks = ()
) -> Markup:
    series = {name: _thinned(points) if lines else points for name, points in series.items()}
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    across, x_ticks = _axis(min(xs), max(xs), _LEFT, _WIDTH - 2 * _EDGE, whole=lines)
    up, y_ticks = _axis(min(*ys, 0) if from_zero else min(ys), max(ys), _HEIGHT - _BOTTOM, _EDGE)
    parts = [tag("line", x1=_LEFT, x2=_WIDTH - _EDGE, y1=up(y), y2=up(y)) for y in y_ticks]
    parts += [tag("text", f"{y:g}", x=_LEFT - 6, y=up(y) + 4, text_anchor="end") for y in y_ticks]
    parts += [tag("text", f"{x:g}", x=across(x), y=_HEIGHT - 4, text_anchor="middle") for x in x_ticks]
    for x, text in marks:
        if min(xs) <= x <= max(xs):
            ends = {"x1": across(x), "x2": across(x), "y1": _EDGE, "y2": _HEIGHT - _BOTTOM}
            parts.append(tag("line", tag("title", text), class_="mark", **ends))
    for number, (name, points) in enumerate(series.items()):
        if lines:
            path = " ".join(f"{across(x)},{up(y)}" for x, y in points)
            parts.append(tag("polyline", tag("title", name), points=path, stroke=colour(number)))
        for x, y in points if len(points) < 12 or not lines else ():
            label = tag("title", f"{name}: {x:g}, {y:.4g}")
            parts.append(tag("circle", label, cx=across(x), cy=up(y), r=2.5, fill=colour(number)))
    drawing = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("div", tag("h3", title), drawing, legend(list(series)), class_="chart")


def _thinned(points: _Points) -> _Points:
    """The means of neighbouring points, if there are more than a chart can show."""
    count = math.ceil(len(points) / _MOST_POINTS)
    runs = (points[first : first + count] for first in range(0, len(points), count))
    return [(run[-1][0], sum(y for _, y in run) / len(run)) for run in runs]


def _axis(
    low: float, high: float, start: float, end: float, whole: bool = False
) -> tuple[Callable[[float], float], list[float]]:
    """From a value to its place between `start` and `end`, and round values for ticks."""
    if high - low <= 1e-5 * abs(high) + 1e-30:
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = max(int(whole), next(factor * power for factor in (1, 2, 5, 10) if (high - low) / (factor * power) <= 5))
    ticks: list[float] = [i * gap for i in range(math.ceil(low / gap - 1e-9), math.floor(high / gap + 1e-9) + 1)]
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1), ticks


# The page itself: what every run has, around the recipe's own figures.


_MOST_SKIPPED = 200
_HEAD = """<!doctype html>
<meta charset="utf-8">
<meta name="generator" content="plainloop">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em; color: #1c1e21 }
h1 { margin-bottom: 0; overflow-wrap: anywhere } h2 { margin: 1.6em 0 0 } h3 { margin: 0; font-size: 14px }
p { margin: .2em 0 .8em; color: #555 }
.verdict { padding: .7em 1em; color: inherit; background: #f4f4f4; border-left: 5px solid #777 }
.verdict.better { border-color: #009e73 } .verdict.worse { border-color: #d55e00; background: #fdf0e6 }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: 3px 14px 3px 0; text-align: left; vertical-align: top; border-bottom: 1px solid #e6e6e6 }
.numbers :is(th, td):not(:first-child) { text-align: right }
.pictures :is(th, td) { padding: 3px; border: 0; font-size: 12px }
.pictures th { max-width: 112px; overflow-wrap: anywhere; font-weight: normal; vertical-align: bottom }
.matrix :is(th, td) { padding: 1px; border: 0; font-size: 12px; text-align: right; vertical-align: middle }
.matrix th { writing-mode: sideways-lr; text-align: left } .matrix td:first-child { padding-right: 8px }
.matrix b { display: block; min-width: 34px; padding: 7px 0; text-align: center; font-weight: normal }
figure { margin: 0 } figcaption { font-size: 12px; width: 0; min-width: 100%; overflow-wrap: anywhere }
img { display: block; image-rendering: pixelated } figure { width: min-content }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 18px }
svg text { font-size: 11px; fill: #555 } svg line { stroke: #e6e6e6 } svg polyline { fill: none; stroke-width: 1.5 }
svg .mark { stroke: #555; stroke-dasharray: 3 3 }
.legend { font-size: 12px } .legend span { display: inline-block; margin-right: 10px }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 4px }
del { background: #ffd9d4 } ins { background: #d2ecff }
.settings { columns: 300px; font-size: 13px } .settings div { overflow-wrap: anywhere }
</style>
"""


class Report:
    """Used by rank 0 only."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._next = folder, 0.0
        self.figures: list[Figure] = []

    @property
    def path(self) -> Path:
        """A report.html that something else has written is left alone."""
        usual = self._folder / "report.html"
        try:
            with usual.open("rb") as file:
                ours = b'content="plainloop"' in file.read(200)
        except OSError:
            ours = not usual.exists()
        return usual if ours else self._folder / "report.plainloop.html"

    @property
    def due(self) -> bool:
        """While a run goes on, its report may take a hundredth of its time."""
        return time.monotonic() >= self._next

    def write(
        self,
        results: Mapping[str, Any],
        rows: Sequence[Mapping[str, Any]],
        settings: Mapping[str, Any],
        skipped: Mapping[str, str],
    ) -> None:
        began, name = time.monotonic(), self._folder.resolve().name
        sections = [
            _scores(results, rows),
            *self.figures,
            _curves(rows, [(change["step"], change["text"]) for change in results.get("changes", [])]),
            _skipped(skipped),
            _settings(settings),
        ]
        page = [tag("title", name), tag("h1", name), tag("p", _status(results))]
        if verdict := results.get("verdict"):
            headline = tag("b", f"Verdict: {verdict['outcome']}. ")
            page.append(tag("p", headline, verdict["summary"], class_=f"verdict {verdict['outcome']}"))
        page += [tag("section", tag("h2", s.title), tag("p", s.caption), s.body) for s in sections]
        write_text(self.path, _HEAD + "\n".join(page) + "\n")
        self._next = began + 100 * (time.monotonic() - began)


def _status(results: Mapping[str, Any]) -> str:
    if results["finished"]:
        state = "Finished"
    elif "stopped_by" in results:
        state = f"Unfinished: stopped by {results['stopped_by']}"
    else:
        state = "Unfinished: last saved"
    return f"{state} at step {results['step']} of {results['total_steps']}."


def _scores(results: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> Figure:
    columns = {"before": results["initial"]}
    if results["finished"]:
        columns["after"] = results["final"]
    elif scored := [row for row in rows if row["step"] and row.keys() & results["initial"].keys()]:
        columns[f"step {scored[-1]['step']}"] = {name: scored[-1].get(name) for name in results["initial"]}
    columns |= results["baselines"]
    names = dict.fromkeys(name for scores in columns.values() for name in scores)
    cells = ([name, *("" if (v := c.get(name)) is None else f"{v:.3f}" for c in columns.values())] for name in names)
    return Figure("Scores", "At step 0, and for the export.", table(["", *columns], cells, "numbers"))


def _curves(rows: Sequence[Mapping[str, Any]], changes: Sequence[tuple[int, str]]) -> Figure:
    """Names that agree up to their last slash share a chart."""
    columns: dict[str, list[tuple[float, float]]] = {"loss": []}
    for row in rows:
        for name, value in row.items():
            if name != "step" and value is not None:
                columns.setdefault(name, []).append((row["step"], value))
    groups: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for name, points in columns.items():
        if len(points) > 1 or (points and name == "loss"):
            group, _, own = name.rpartition("/")
            groups.setdefault(group or own, {})[own] = points
    charts = (chart(title, series, from_zero=_are_shares(series), marks=changes) for title, series in groups.items())
    caption, body = "metrics.jsonl, by step.", tag("div", *charts, class_="charts")
    if changes:
        caption += " Dashed lines mark where the run was changed."
        body += table(["step", "change"], [(str(step), text) for step, text in changes])
    return Figure("Curves", caption, body)


def _are_shares(series: Mapping[str, Sequence[tuple[float, float]]]) -> bool:
    """Lines that sum to 1 are drawn from zero, or a slight imbalance would look like a large one."""
    latest = [points[-1][1] for points in series.values()]
    return len(latest) > 1 and min(latest) >= 0 and abs(sum(latest) - 1) < 1e-6


def _skipped(reasons: Mapping[str, str]) -> Figure:
    listed = sorted(reasons.items())
    if not listed:
        return Figure("Skipped files", "None.", "")
    more = f" These are the first {_MOST_SKIPPED}; skipped.csv has all." if len(listed) > _MOST_SKIPPED else ""
    body = table(["file", "reason"], listed[:_MOST_SKIPPED])
    return Figure("Skipped files", f"{len(listed)} could not be used.{more}", body)


def _settings(settings: Mapping[str, Any]) -> Figure:
    def shown(value: Any) -> str:
        return " ".join(map(str, value)) if isinstance(value, list) else str(value)

    lines = (tag("div", tag("b", name), Markup(" "), shown(v)) for name, v in settings.items() if v not in (None, []))
    return Figure("Settings", "As in config.yaml.", tag("div", *lines, class_="settings"))
