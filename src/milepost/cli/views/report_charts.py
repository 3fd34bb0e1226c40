"""Draws the charts of `milepost report` with matplotlib, as inline SVG for `report_pages`.

There are three kinds. `plot` draws one run's curves, with its stages and restarts. `overlay` has a
line for each of several runs. `scatter_charts` sets a study's scores against the searched values.
"""

from __future__ import annotations

import html
import io
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, NullLocator

from milepost.cli.views.formatting import BOOKKEEPING_SCORES, as_text, one_line
from milepost.run.reading.run_comparison import Series
from milepost.run.reading.run_history import Curve, History
from milepost.tuning.study_status import StudyFacts

_GREY, GREEN = "#64748b", "#15803d"
MOST_CHARTS = 36
_MOST_POINTS = 800
_LARGEST = 1e100
"""Beyond this a value is left out like an infinite one, as the axes' arithmetic would overflow."""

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
_SOURCE_COLOURS = ("#2563eb", "#ea7a0c", "#0d9488", "#9333ea", "#db2777", "#65a30d")
_RED, _PURPLE = "#dc2626", "#9333ea"

_STYLE: dict[str, Any] = {
    "text.parse_math": False,  # A "$" in a name is a dollar sign.
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": "#cbd5e1",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e8edf3",
    "xtick.color": "#cbd5e1",
    "ytick.left": False,
    "xtick.labelcolor": _GREY,
    "ytick.labelcolor": _GREY,
    "legend.frameon": False,
    "legend.labelcolor": "#334155",
}


@dataclass(frozen=True)
class Pen:
    """How one run is drawn, in every chart and table."""

    label: str
    colour: str
    dashes: tuple[float, ...] = ()
    width: float = 1.4

    @classmethod
    def numbered(cls, label: str, index: int) -> Pen:
        """Returns the pen of the run at `index`. When the colours run out, the dashes change."""
        turn, place = divmod(index, len(COLOURS))
        return cls(label, COLOURS[place], _DASHES[turn % len(_DASHES)])


class Chart(NamedTuple):
    """A drawn chart, with what its card on the page needs: a heading, a note and a width."""

    name: str
    note: str
    svg: str
    is_wide: bool
    has_crosses: bool


@contextmanager
def _drawing(name: str, *, wide: bool) -> Iterator[tuple[Figure, Axes]]:
    """Yields a figure in the report's style. `name` seeds its ids, so it must be unique."""
    # The defaults come first, or the user's own matplotlibrc would apply.
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": name}]):
        figure = Figure((10.6, 3.1) if wide else (3.4, 2.1), layout="constrained")
        yield figure, figure.add_subplot()


def _as_svg(figure: Figure, tooltips: Mapping[str, str] | None = None) -> str:
    """Renders a figure, within `_drawing`. `tooltips` has the text for each artist, by its gid."""
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=no_metadata, transparent=True)
    svg = text.getvalue()

    def group(match: re.Match[str]) -> str:
        tip = (tooltips or {}).get(match[1])
        return f'<g class="hover"><title>{html.escape(tip)}</title>' if tip else f"<g{match[2]}>"

    # Every chart numbers its groups from 1, and a page can't hold an id twice.
    return re.sub(r'<g id="([^"]*)"([^>]*)>', group, svg[svg.index("<svg") :])


def _points(
    curve: Curve, most: int = _MOST_POINTS, limit: float = _LARGEST
) -> tuple[list[int], list[float]]:
    """Thins a long curve to the means of equal stretches. Values beyond `limit` leave a gap."""
    steps = sorted(curve)
    length = math.ceil(len(steps) / most) or 1
    stretches = [steps[start : start + length] for start in range(0, len(steps), length)]
    usable = ([curve[s] for s in stretch if abs(curve[s]) < limit] for stretch in stretches)
    means = [statistics.fmean(values) if values else math.nan for values in usable]
    return [stretch[-1] for stretch in stretches], means


def _cross(axes: Axes, x: float, colour: str, gid: str) -> None:
    """Marks the top edge, for a value that can't be drawn."""
    top = axes.get_xaxis_transform()
    axes.plot(x, 1, "x", mew=1.5, color=colour, gid=gid, transform=top, clip_on=False)


def _scale_values(axes: Axes, values: list[float]) -> None:
    if values and 0 < 100 * min(values) < max(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(numticks=6))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.6g}"))


def _scale_counts(axis: Axis, *, wide: bool) -> None:
    axis.set_major_locator(
        MaxNLocator(10 if wide else 5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
    )
    axis.set_major_formatter(FuncFormatter(lambda count, _: f"{int(count):,}"))


def plot(
    curves: Mapping[str, Curve],
    history: History,
    name: str,
    *,
    wide: bool = False,
    best: tuple[int, float] | None = None,
) -> str:
    """Returns the SVG of one metric of one run, with a line for each source in `curves`.

    The run's stages, restarts and roll-backs are marked, and so is `best`, a step and its value.
    `name` must be unique on the page.
    """
    with _drawing(name, wide=wide) as (figure, axes):
        shown: list[float] = []
        for index, (label, curve) in enumerate(curves.items()):
            steps, values = _points(curve)
            shown += [value for value in values if not math.isnan(value)]
            marker = "o" if len(steps) <= 30 else ""
            colour = _SOURCE_COLOURS[index % len(_SOURCE_COLOURS)]
            axes.plot(steps, values, marker=marker, ms=3, lw=1.4, color=colour, label=label)
        _mark_events(axes, history, labelled=wide)
        if best and abs(best[1]) < _LARGEST:
            label = f"best checkpoint, step {best[0]:,}"
            axes.plot(*best, "*", ms=13, color=GREEN, mec="white", mew=0.6, label=label, zorder=5)
        _scale_values(axes, shown)
        _scale_counts(axes.xaxis, wide=wide)
        figure.legend(loc="outside upper left", ncols=6 if wide else 2, borderaxespad=0)
        return _as_svg(figure)


def _mark_events(axes: Axes, history: History, *, labelled: bool) -> None:
    for step, stage in history.stages.items():
        axes.axvline(step, color=_GREY, lw=0.8, alpha=0.6)
        if labelled:
            place = axes.get_xaxis_transform()
            axes.text(step, 0.98, f"\u00a0stage {stage}", transform=place, va="top", color=_GREY)
    for steps, label, colour in (
        (history.restarts, "restart", _RED),
        (history.rollbacks, "roll-back", _PURPLE),
    ):
        for index, step in enumerate(steps):
            shown = label if labelled and not index else None
            axes.axvline(step, color=colour, lw=1, ls=(0, (4, 3)), label=shown)


def series_in(runs: Iterable[Mapping[Series, Curve]], ranked_by: Iterable[str]) -> list[Series]:
    """Returns the series worth drawing: first the scores that rank the runs, and then the loss."""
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
    """Returns a chart for each series in `order`, and the names that there was no room for.

    Later runs are drawn on top.
    """
    drawn = []
    for index, series in enumerate(order[:MOST_CHARTS]):
        lines = [(pen, curves[series]) for pen, curves in runs if series in curves]
        drawn.append(overlay(series, lines, f"overlay-{index}", wide=index < 2))
    return drawn, [series.name for series in order[MOST_CHARTS:]]


def drawable_limit(metric: str, curves: Iterable[Iterable[float]]) -> float:
    """Returns the size from which a value isn't drawn, so that a diverged run hides no others."""
    if not _DIVERGING.search(metric):  # Of another metric, the largest value may be the best.
        return _LARGEST
    sizes = [max((abs(v) for v in values if math.isfinite(v)), default=0.0) for values in curves]
    usual = statistics.median_low([size for size in sizes if size] or [_LARGEST])
    return min(_FAR_OUT * max(usual, 1), _LARGEST)


def overlay(series: Series, lines: list[tuple[Pen, Curve]], name: str, *, wide: bool) -> Chart:
    """Draws one series with a line for each run. `name` must be unique on the page.

    A cross marks each run's first value that is too large to draw, or isn't finite.
    """
    limit = drawable_limit(series.name, (curve.values() for _, curve in lines))
    most = min(_MOST_POINTS, max(50, _POINTS_IN_ALL // len(lines)))
    tooltips, shown, has_crosses = {}, list[float](), False
    with _drawing(name, wide=wide) as (figure, axes):
        for index, (pen, curve) in enumerate(lines):
            steps, values = _points(curve, most, limit)
            finite = [value for value in values if not math.isnan(value)]
            shown += finite
            tooltips[gid := f"run-{index}"] = as_text(pen.label)
            # Without a marker, a point between two gaps wouldn't show at all.
            marked = (
                _is_isolated(values) if len(steps) > 30 or len(lines) > 5 else [True] * len(steps)
            )
            (line,) = axes.plot(steps, values, "o-", ms=3, lw=pen.width, color=pen.colour, gid=gid)
            line.set(markevery=marked, linestyle=(0, pen.dashes) if pen.dashes else "-")
            if left_out := [step for step, value in curve.items() if not abs(value) < limit]:
                has_crosses = True
                _cross(axes, min(left_out), pen.colour, gid)
        _scale_values(axes, shown)
        _scale_counts(axes.xaxis, wide=wide)
        svg = _as_svg(figure, tooltips)
    return Chart(series.name, _SOURCES[series.source], svg, wide, has_crosses)


def _is_isolated(values: list[float]) -> list[bool]:
    padded = [math.nan, *values, math.nan]
    return [math.isnan(padded[i]) and math.isnan(padded[i + 2]) for i in range(len(values))]


def scatter_charts(facts: StudyFacts, pens: Mapping[int, Pen]) -> list[Chart]:
    """Draws each trial's best score against its number, and against each searched value."""
    if all(trial["value"] is None for trial in facts["trials"]):
        return []
    keys = [None, *facts["search"]][:MOST_CHARTS]
    return [_scatter(facts, pens, key, f"scatter-{index}") for index, key in enumerate(keys)]


def _scatter(facts: StudyFacts, pens: Mapping[int, Pen], key: str | None, name: str) -> Chart:
    """Draws the scores against the values of `key`, or against the trials' numbers for None."""
    scores = {t["number"]: t["value"] for t in facts["trials"] if t["value"] is not None}
    limit = drawable_limit(facts["metric"], ([score] for score in scores.values()))
    failed = [t["number"] for t in facts["trials"] if t["state"] == "infeasible"]
    shown = {n: score for n, score in scores.items() if abs(score) < limit}
    tooltips, has_crosses = {}, False
    with _drawing(name, wide=False) as (figure, axes):
        if key is None:
            places = {number: float(number) for number in pens}
            _scale_counts(axes.xaxis, wide=False)
        else:
            words = {t["number"]: t["params"][key] for t in facts["trials"] if key in t["params"]}
            places = _place_values(axes, words, str(facts["search"][key]).partition(":")[0])
        # The pens are in order of merit, and the best must be drawn last.
        for number in (n for n in reversed(list(pens)) if n in places):
            pen, gid = pens[number], f"trial-{number}"
            tooltips[gid] = pen.label
            if number in shown:
                marker, size = ("*", 13) if number == facts["best"] else ("o", 5)
                axes.plot(places[number], shown[number], marker, ms=size, color=pen.colour, gid=gid)
            elif number in scores or number in failed:
                has_crosses = True
                _cross(axes, places[number], pen.colour, gid)
        _scale_values(axes, list(shown.values()))
        svg = _as_svg(figure, tooltips)
    return Chart(key or "trial", "", svg, False, has_crosses)


def _place_values(axes: Axes, words: Mapping[int, str], kind: str) -> dict[int, float]:
    """Sets up the x axis for this kind of search, and returns where each trial lies on it."""
    numbers = {number: _as_number(word) for number, word in words.items()}
    if kind == "choice":
        by_word = {word: numbers[number] for number, word in words.items()}
        choices = sorted(by_word, key=lambda w: (by_word[w] is None, by_word[w] or 0, w))
        room = max(4, 40 // max(1, len(choices)))
        axes.set_xticks(range(len(choices)), [one_line(word, room) for word in choices])
        axes.set_xlim(-0.5, max(1, len(choices)) - 0.5)
        return {number: choices.index(word) for number, word in words.items()}
    is_log = kind.startswith("log")
    places = {n: x for n, x in numbers.items() if x is not None and (x > 0 or not is_log)}
    # Within a factor of ten, a logarithmic axis might have no tick at all.
    if is_log and places and max(places.values()) >= 10 * min(places.values()):
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=kind.endswith("int")))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.6g}"))
    return places


def _as_number(word: str) -> float | None:
    with suppress(ValueError):
        if math.isfinite(value := float(word)):
            return value
    return None
