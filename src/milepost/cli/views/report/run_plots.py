"""One run's curves, marked with its stages, restarts and best checkpoint."""

from __future__ import annotations

import math
from collections.abc import Mapping

from matplotlib.axes import Axes

from milepost.cli.views.report import charts
from milepost.cli.views.report.charts import GREEN, GREY
from milepost.run.reading.run_history import Curve, History

_COLOURS = ("#2563eb", "#ea7a0c", "#0d9488", "#9333ea", "#db2777", "#65a30d")
_RED, _PURPLE = "#dc2626", "#9333ea"


def plot(
    curves: Mapping[str, Curve],
    history: History,
    name: str,
    *,
    wide: bool = False,
    best: tuple[int, float] | None = None,
) -> str:
    with charts.drawing(name, wide=wide) as (figure, axes):
        shown: list[float] = []
        for index, (label, curve) in enumerate(curves.items()):
            steps, values = charts.points(curve)
            shown += [value for value in values if not math.isnan(value)]
            marker = "o" if len(steps) <= 30 else ""
            colour = _COLOURS[index % len(_COLOURS)]
            axes.plot(steps, values, marker=marker, ms=3, lw=1.4, color=colour, label=label)
        _mark(axes, history, labelled=wide)
        if best and abs(best[1]) < charts.LARGEST:
            label = f"best checkpoint, step {best[0]:,}"
            axes.plot(*best, "*", ms=13, color=GREEN, mec="white", mew=0.6, label=label, zorder=5)
        charts.scale_values(axes, shown)
        charts.scale_counts(axes.xaxis, wide=wide)
        figure.legend(loc="outside upper left", ncols=6 if wide else 2, borderaxespad=0)
        return charts.as_svg(figure)


def _mark(axes: Axes, history: History, *, labelled: bool) -> None:
    for step, stage in history.stages.items():
        axes.axvline(step, color=GREY, lw=0.8, alpha=0.6)
        if labelled:
            place = axes.get_xaxis_transform()
            axes.text(step, 0.98, f"\u00a0stage {stage}", transform=place, va="top", color=GREY)
    for steps, label, colour in (
        (history.restarts, "restart", _RED),
        (history.rollbacks, "roll-back", _PURPLE),
    ):
        for index, step in enumerate(steps):
            shown = label if labelled and not index else None
            axes.axvline(step, color=colour, lw=1, ls=(0, (4, 3)), label=shown)
