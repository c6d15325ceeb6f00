"""report.html: one page that needs no other file, with a run's scores, curves and settings, and its recipe's figures.

All text is escaped unless it is `Markup`, so the names of files and classes stay text.
"""

import colorsys
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from common.config import RunConfig, marked, to_dict
from common.files import write_csv, write_text
from common.logs import score_rows
from common.owned import EVAL_FOLDER, REPORT_TABLES, is_report, within

_HTML = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined)
_MOST_SKIPPED, _MOST_POINTS, _MOST_IN_LEGEND = 200, 400, 16
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#f0e442", "#777777")  # Okabe and Ito's

_Points = Sequence[tuple[float, float]]
_Marks = Sequence[tuple[float, str]]  # places along the x axis, and what happened there


@dataclass(frozen=True)
class Figure:
    """A section of the report. A `body` that is a plain string is shown as text, and an empty one hides it."""

    title: str
    caption: str
    body: str


class Report:
    """The page and the tables beside it. Only rank 0 writes."""

    def __init__(self, folder: Path, cfg: RunConfig) -> None:
        self._folder, self._cfg, self._next = folder, cfg, 0.0
        self.figures: list[Figure] = []
        self.tables: dict[str, Sequence[Sequence[object]]] = {}

    @property
    def path(self) -> Path:
        return _place(self._folder / "report.html")

    @property
    def due(self) -> bool:
        """While a run goes on, its report may take a hundredth of its time."""
        return time.monotonic() >= self._next

    def write(self, results: Mapping[str, Any], rows: Sequence[Mapping[str, Any]], skipped: Mapping[str, str]) -> None:
        began = time.monotonic()
        figures = [_scores(results, rows), *self.figures, _curves(results, rows), _skipped(skipped)]
        self._write(self._folder, results, figures)
        self._next = began + 100 * (time.monotonic() - began)

    def write_evaluation(self, metrics: Mapping[str, float | None]) -> Path:
        """For --eval_only, which may be of other data. So it has a folder of its own. Returns the page."""
        folder = self._folder / EVAL_FOLDER
        folder.mkdir(exist_ok=True)
        _remove(folder, REPORT_TABLES)
        header, *cells = score_rows({"export": metrics})
        return self._write(folder, {}, [Figure("Scores", "", table(header, cells, "numbers")), *self.figures])

    def forget_export(self) -> None:
        """Remove what describes an export that is about to be replaced."""
        _remove(self._folder, REPORT_TABLES)
        if _remove(self._folder / EVAL_FOLDER, ["report.html", *REPORT_TABLES]):
            with suppress(OSError):  # it may hold other files
                (self._folder / EVAL_FOLDER).rmdir()

    def _write(self, folder: Path, results: Mapping[str, Any], figures: Sequence[Figure]) -> Path:
        run, path = self._folder.resolve().name, _place(folder / "report.html")
        write_text(path, _PAGE.render(name=run, results=results, figures=figures, settings=_settings(self._cfg)) + "\n")
        for name, rows in self.tables.items():
            write_csv(_place(folder / name), REPORT_TABLES[name], rows)
        return path


def _settings(cfg: RunConfig) -> dict[str, Any]:
    """A setting that does not apply mostly keeps its default. For the others, a script's class may have `idle`."""
    defaults, main = to_dict(type(cfg)()), {"batch_size", "lr", "seed", *marked(type(cfg), "model")}
    shown = {name: value for name, value in to_dict(cfg).items() if name in main or value != defaults[name]}
    idle = [*getattr(cfg, "idle", ()), *(["epochs"] if cfg.max_steps else [])]
    return {name: value for name, value in shown.items() if name not in idle and value not in (None, [])}


# A file of the same name that something else has written is left alone.


def is_ours(path: Path) -> bool:
    return is_report(path.name, within(path.parent))


def _aside(path: Path) -> Path:
    return path.with_suffix(f".plainloop{path.suffix}")


def _place(usual: Path) -> Path:
    return _aside(usual) if usual.exists() and not is_ours(usual) else usual


def _remove(folder: Path, names: Iterable[str]) -> list[Path]:
    found = [path for name in names for path in (folder / name, _aside(folder / name)) if is_ours(path)]
    for path in found:
        path.unlink()
    return found


_PAGE = _HTML.from_string("""\
<!doctype html>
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
.numbers th:not(:first-child) { max-width: 170px; overflow-wrap: break-word }
.pictures :is(th, td) { padding: 3px; border: 0; font-size: 12px }
.pictures th { max-width: 112px; overflow-wrap: anywhere; font-weight: normal; vertical-align: bottom }
.matrix :is(th, td) { padding: 1px; border: 0; font-size: 12px; text-align: right; vertical-align: middle }
.matrix th { writing-mode: sideways-lr; text-align: left } .matrix td:first-child { padding-right: 8px }
.matrix b { display: block; min-width: 34px; padding: 7px 0; text-align: center; font-weight: normal }
figure { margin: 0 } figcaption { font-size: 12px; width: 0; min-width: 100%; overflow-wrap: anywhere }
img { display: block; image-rendering: pixelated } figure { width: min-content }
.photos { display: flex; flex-wrap: wrap; gap: 10px }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 18px }
svg text { font-size: 11px; fill: #555 } svg line { stroke: #e6e6e6 } svg polyline { fill: none; stroke-width: 1.5 }
svg .mark { stroke: #555; stroke-dasharray: 3 3 }
.legend { font-size: 12px } .legend span { display: inline-block; margin-right: 10px }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 4px }
del { background: #ffd9d4 } ins { background: #d2ecff }
.settings { columns: 300px; font-size: 13px } .settings div { overflow-wrap: anywhere }
</style>
<title>{{ name }}</title>
<h1>{{ name }}</h1>
{% if not results %}
<p>The export, as --eval_only has scored it. The training's own report and verdict are in the folder above.</p>
{% elif results.ended_early is defined %}
<p>Ended early, at step {{ results.ended_early.step }} of {{ results.total_steps }}.</p>
{% elif results.finished %}
<p>Finished at step {{ results.step }} of {{ results.total_steps }}.</p>
{% elif results.stopped_by is defined %}
<p>Unfinished: stopped by {{ results.stopped_by }} at step {{ results.step }} of {{ results.total_steps }}.</p>
{% else %}
<p>Unfinished: last saved at step {{ results.step }} of {{ results.total_steps }}.</p>
{% endif %}
{% set verdict = results.get("verdict") %}
{% if verdict %}
<p class="verdict {{ verdict.outcome }}"><b>Verdict: {{ verdict.outcome }}. </b>{{ verdict.summary }}</p>
{% endif %}
{% for figure in figures if figure.body %}
<section><h2>{{ figure.title }}</h2><p>{{ figure.caption }}</p>{{ figure.body }}</section>
{% endfor %}
<section><h2>Settings</h2><p>The main ones, and those that differ from the defaults in --help.</p><div class="settings">
{% for name, value in settings.items() %}
<div><b>{{ name }}</b> {{ value | join(" ") if value is sequence and value is not string else value }}</div>
{% endfor %}
</div></section>
""")


# The figures that every run has


def _scores(results: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> Figure:
    columns = {"before": results["initial"]}
    tested = results.get("split") == "test"  # while the rows are of the validation data
    scored = [row for row in rows if row["step"] and row.keys() & results["initial"].keys()]
    caption = f"On the {'test split' if tested else 'validation data'}, at step 0 and for the export."
    if results["finished"]:
        columns["after"] = results["final"]
        caption += f" That is {name_steps(results.get('averaged_steps') or [results['exported_step']])}."
    elif scored and not tested:
        columns[f"step {scored[-1]['step']}"] = {name: scored[-1].get(name) for name in results["initial"]}
    header, *cells = score_rows(columns | results["baselines"])
    return Figure("Scores", caption, table(header, cells, "numbers"))


def name_steps(steps: Sequence[int]) -> str:
    listed = ", ".join(map(str, steps))
    return f"the mean of steps {listed}" if len(steps) > 1 else f"step {listed}"


def _curves(results: Mapping[str, Any], rows: Sequence[Mapping[str, Any]]) -> Figure:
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
    changes = [(change["step"], change["text"]) for change in results.get("changes", [])]
    charts = [chart(title, series, from_zero=_are_shares(series), marks=changes) for title, series in groups.items()]
    caption, body = "metrics.jsonl, by step.", tag("div", *charts, class_="charts") if charts else Markup()
    if changes:
        caption += " Dashed lines mark where the run was changed."
        body += table(["step", "change"], changes)
    return Figure("Curves", caption, body)


def _are_shares(series: Mapping[str, _Points]) -> bool:
    """Lines that sum to 1 are drawn from zero, or a slight imbalance would look like a large one."""
    latest = [points[-1][1] for points in series.values()]
    return len(latest) > 1 and min(latest) >= 0 and abs(sum(latest) - 1) < 1e-6


def _skipped(reasons: Mapping[str, str]) -> Figure:
    listed = sorted(reasons.items())
    more = f" These are the first {_MOST_SKIPPED}; skipped.csv has all." if len(listed) > _MOST_SKIPPED else ""
    body = table(["file", "reason"], listed[:_MOST_SKIPPED])
    return Figure("Skipped files", f"{len(listed)} could not be used.{more}", body)


# What figures are made of


def tag(name: str, *content: Any, **attributes: object) -> Markup:
    """In an attribute's name, an underscore stands for a hyphen, and one at the end is dropped."""
    pairs = (Markup(' {}="{}"').format(key.rstrip("_").replace("_", "-"), value) for key, value in attributes.items())
    return Markup("<{0}{1}>{2}</{0}>").format(name, Markup().join(pairs), Markup().join(content))


def table(header: Sequence[object], rows: Iterable[Sequence[object]], kind: str = "") -> Markup:
    """Without rows, it is nothing."""
    head = tag("tr", *(tag("th", cell) for cell in header)) if header else ""
    body = [tag("tr", *(tag("td", cell) for cell in row)) for row in rows]
    return tag("div", tag("table", head, *body, class_=kind), class_="wide") if body else Markup()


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
    """Lines or scattered points, as inline SVG."""
    if lines:
        series = {name: _thinned(points) for name, points in series.items()}
    xs, ys = zip(*(point for points in series.values() for point in points), strict=True)
    across, x_ticks = _axis(min(xs), max(xs), start=52, end=316, whole=lines)
    up, y_ticks = _axis(min(*ys, 0) if from_zero else min(ys), max(ys), start=178, end=12)
    marks = [(x, text) for x, text in marks if min(xs) <= x <= max(xs)]
    axes = {"across": across, "x_ticks": x_ticks, "up": up, "y_ticks": y_ticks}
    drawing = _CHART.render(title=title, series=series, lines=lines, marks=marks, colour=colour, **axes)
    return tag("div", tag("h3", title), Markup(drawing), legend(list(series)), class_="chart")


_CHART = _HTML.from_string("""\
<svg viewBox="0 0 340 200" role="img" aria-label="{{ title }}">
{% for y in y_ticks %}
<line x1="52" x2="328" y1="{{ up(y) }}" y2="{{ up(y) }}"></line>
<text x="46" y="{{ up(y) + 4 }}" text-anchor="end">{{ "%g" % y }}</text>
{% endfor %}
{% for x in x_ticks %}
<text x="{{ across(x) }}" y="196" text-anchor="middle">{{ "%g" % x }}</text>
{% endfor %}
{% for x, text in marks %}
<line class="mark" x1="{{ across(x) }}" x2="{{ across(x) }}" y1="12" y2="178"><title>{{ text }}</title></line>
{% endfor %}
{% for name, points in series.items() %}
  {% set own = colour(loop.index0) %}
  {% if lines %}
<polyline points="{% for x, y in points %}{{ across(x) }},{{ up(y) }} {% endfor %}" stroke="{{ own }}">
<title>{{ name }}</title></polyline>
  {% endif %}
  {% for x, y in points if not lines or points | length < 12 %}
<circle cx="{{ across(x) }}" cy="{{ up(y) }}" r="2.5" fill="{{ own }}">
<title>{{ name }}: {{ "%g, %.4g" % (x, y) }}</title></circle>
  {% endfor %}
{% endfor %}
</svg>""")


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
