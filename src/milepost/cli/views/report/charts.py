"""What every chart shares: its style, its axes, and its form as inline SVG."""

from __future__ import annotations

import html
import io
import math
import re
import statistics
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from milepost.run.reading.run_history import Curve

GREY, GREEN = "#64748b", "#15803d"
MOST_CHARTS = 36
MOST_POINTS = 800
LARGEST = 1e100
"""Beyond this a value is left out like an infinite one, as the axes' arithmetic would overflow."""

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
    "xtick.labelcolor": GREY,
    "ytick.labelcolor": GREY,
    "legend.frameon": False,
    "legend.labelcolor": "#334155",
}


@contextmanager
def drawing(name: str, *, wide: bool) -> Iterator[tuple[Figure, Axes]]:
    """`name` must be unique on the page, since the SVG's ids are derived from it."""
    # The defaults come first, or the user's own matplotlibrc would apply.
    with matplotlib.style.context(["default", _STYLE | {"svg.hashsalt": name}]):
        figure = Figure((10.6, 3.1) if wide else (3.4, 2.1), layout="constrained")
        yield figure, figure.add_subplot()


def as_svg(figure: Figure, tooltips: Mapping[str, str] | None = None) -> str:
    """Call it within `drawing`. `tooltips` has the text to show over each artist, by its gid."""
    text = io.StringIO()
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(text, format="svg", metadata=no_metadata, transparent=True)
    svg = text.getvalue()

    def group(match: re.Match[str]) -> str:
        tip = (tooltips or {}).get(match[1])
        return f'<g class="hover"><title>{html.escape(tip)}</title>' if tip else f"<g{match[2]}>"

    # Every chart numbers its groups from 1, and a page can't hold an id twice.
    return re.sub(r'<g id="([^"]*)"([^>]*)>', group, svg[svg.index("<svg") :])


def points(
    curve: Curve, most: int = MOST_POINTS, limit: float = LARGEST
) -> tuple[list[int], list[float]]:
    """A long curve as the means of equal stretches. What isn't within `limit` leaves a gap."""
    steps = sorted(curve)
    length = math.ceil(len(steps) / most) or 1
    stretches = [steps[start : start + length] for start in range(0, len(steps), length)]
    usable = ([curve[s] for s in stretch if abs(curve[s]) < limit] for stretch in stretches)
    means = [statistics.fmean(values) if values else math.nan for values in usable]
    return [stretch[-1] for stretch in stretches], means


def cross(axes: Axes, x: float, colour: str, gid: str) -> None:
    """Marks the top edge, for a value that can't be drawn."""
    top = axes.get_xaxis_transform()
    axes.plot(x, 1, "x", mew=1.5, color=colour, gid=gid, transform=top, clip_on=False)


def scale_values(axes: Axes, values: list[float]) -> None:
    if values and 0 < 100 * min(values) < max(values):
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(numticks=6))
        axes.yaxis.set_minor_locator(NullLocator())
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.6g}"))


def scale_counts(axis: Axis, *, wide: bool) -> None:
    axis.set_major_locator(
        MaxNLocator(10 if wide else 5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
    )
    axis.set_major_formatter(FuncFormatter(lambda count, _: f"{int(count):,}"))
