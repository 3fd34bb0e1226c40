"""Charts in which several runs share the axes, with a line for each."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from milepost.cli.views.report import charts
from milepost.cli.views.report.rendering import as_text
from milepost.cli.views.text import BOOKKEEPING_SCORES
from milepost.run.reading.run_comparison import Series
from milepost.run.reading.run_history import Curve

COLOURS = (
    *("#2563eb", "#ea7a0c", "#9333ea", "#db2777", "#0d9488"),
    *("#65a30d", "#92400e", "#0f172a", "#38bdf8", "#eab308"),
)
_DASHES = ((), (5, 2), (1, 1.5), (6, 2, 1, 2))
_POINTS_IN_ALL = 6000
_DIVERGING = re.compile(r"loss|grad_norm|perplexity")
_FAR_OUT = 1000
"""A value of this many times the usual run's largest would flatten every other curve."""

_SOURCES = {"job": "by step", "log": "logged, by step", "checkpoints": "of the kept checkpoints"}


@dataclass(frozen=True)
class Pen:
    """How one run is drawn, in every chart and table."""

    label: str
    colour: str
    dashes: tuple[float, ...] = ()
    width: float = 1.4

    @classmethod
    def numbered(cls, label: str, index: int) -> Pen:
        turn, place = divmod(index, len(COLOURS))
        return cls(label, COLOURS[place], _DASHES[turn % len(_DASHES)])


class Chart(NamedTuple):
    name: str
    note: str
    svg: str
    is_wide: bool
    has_crosses: bool


def series_in(runs: Iterable[Mapping[Series, Curve]], ranked_by: Iterable[str]) -> list[Series]:
    """All that say something of the model: the ranking scores first, and then the loss."""
    found = dict.fromkeys(series for curves in runs for series in curves)
    ranking = set(ranked_by)
    return sorted(
        (series for series in found if not series.name.endswith(BOOKKEEPING_SCORES)),
        key=lambda s: (
            s.name not in ranking,
            s.source == "checkpoints",
            s.name != "loss",
            not s.is_score,
        ),
    )


def overlays(
    runs: Sequence[tuple[Pen, Mapping[Series, Curve]]], order: Sequence[Series]
) -> tuple[list[Chart], list[str]]:
    """The charts, and the names that there was no room for. Later runs are drawn on top."""
    drawn = []
    for index, series in enumerate(order[: charts.MOST_CHARTS]):
        lines = [(pen, curves[series]) for pen, curves in runs if series in curves]
        drawn.append(overlay(series, lines, f"overlay-{index}", wide=index < 2))
    return drawn, [series.name for series in order[charts.MOST_CHARTS :]]


def drawable_limit(metric: str, curves: Iterable[Iterable[float]]) -> float:
    """The size from which a value is left out, so that a diverged run doesn't hide the others."""
    if not _DIVERGING.search(metric):  # Of another metric, the largest value may be the best.
        return charts.LARGEST
    sizes = [max((abs(v) for v in values if math.isfinite(v)), default=0.0) for values in curves]
    usual = statistics.median_low([size for size in sizes if size] or [charts.LARGEST])
    return min(_FAR_OUT * max(usual, 1), charts.LARGEST)


def overlay(series: Series, lines: list[tuple[Pen, Curve]], name: str, *, wide: bool) -> Chart:
    limit = drawable_limit(series.name, (curve.values() for _, curve in lines))
    most = min(charts.MOST_POINTS, max(50, _POINTS_IN_ALL // len(lines)))
    tooltips, shown, has_crosses = {}, list[float](), False
    with charts.drawing(name, wide=wide) as (figure, axes):
        for index, (pen, curve) in enumerate(lines):
            steps, values = charts.points(curve, most, limit)
            finite = [value for value in values if not math.isnan(value)]
            shown += finite
            tooltips[gid := f"run-{index}"] = as_text(pen.label)
            # Without a marker, a point between two gaps wouldn't show at all.
            marked = _alone(values) if len(steps) > 30 or len(lines) > 5 else [True] * len(steps)
            (line,) = axes.plot(steps, values, "o-", ms=3, lw=pen.width, color=pen.colour, gid=gid)
            line.set(markevery=marked, linestyle=(0, pen.dashes) if pen.dashes else "-")
            if left_out := [step for step, value in curve.items() if not abs(value) < limit]:
                has_crosses = True
                charts.cross(axes, min(left_out), pen.colour, gid)
        charts.scale_values(axes, shown)
        charts.scale_counts(axes.xaxis, wide=wide)
        svg = charts.as_svg(figure, tooltips)
    return Chart(series.name, _SOURCES[series.source], svg, wide, has_crosses)


def _alone(values: list[float]) -> list[bool]:
    padded = [math.nan, *values, math.nan]
    return [math.isnan(padded[i]) and math.isnan(padded[i + 2]) for i in range(len(values))]
