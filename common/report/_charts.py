"""Line and scatter charts as inline SVG."""

import colorsys
import math
from collections.abc import Callable, Mapping, Sequence

from markupsafe import Markup

from ._html import tag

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
