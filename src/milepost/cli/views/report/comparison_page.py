"""Fills in `templates/comparison.html` with several runs' curves, scores and parameters."""

from __future__ import annotations

from typing import Any

from milepost.checkpoint import Mode
from milepost.cli.views.report.overlays import Pen, overlays, series_in
from milepost.cli.views.report.rendering import change_notes, render, show, troubles
from milepost.cli.views.text import count
from milepost.run.reading import run_comparison
from milepost.run.reading.run_comparison import ComparedRun, Series

_MOST_SCORES = 12


def page(runs: list[ComparedRun]) -> str:
    drawn = [(Pen.numbered(run.label, index), run) for index, run in enumerate(runs)]
    ranked_by = {name for run in runs for name in run.modes}
    order = series_in((run.curves for run in runs), ranked_by)
    charts, unplotted = overlays([(pen, run.curves) for pen, run in drawn], order)
    scores = [series for series in order if series.is_score or series.name in {"loss", *ranked_by}]
    recorded = [(pen, run.report.record["params"]) for pen, run in drawn if run.report.record]
    return render(
        "comparison.html",
        name=count(len(runs), "run"),
        state="",
        figures=[],
        troubles=[f"{run.label}: {text}" for run in runs for text in troubles(run.report.facts)],
        runs=drawn,
        charts=charts,
        unplotted=unplotted,
        scores=[_score_columns(series, runs) for series in scores[:_MOST_SCORES]],
        unlisted=[series.name for series in scores[_MOST_SCORES:]],
        thinned=[run.label for run in runs if run.has_only_kept_scores],
        recorded=[pen for pen, _ in recorded],
        unrecorded=[run.label for run in runs if not run.report.record],
        differing=run_comparison.differing_params([values for _, values in recorded], show),
        changes=[
            f"{run.label}: {note}" for run in runs for note in change_notes(run.report.record)
        ],
    )


def _score_columns(series: Series, runs: list[ComparedRun]) -> dict[str, Any]:
    """Each column has a point or None for each run. Where no way is better, both ends are given."""
    curves = [run.curves.get(series, {}) for run in runs]
    mode = run_comparison.mode_of(series, runs)
    ends: dict[str, Mode] = {"best": mode} if mode else {"lowest": "min", "highest": "max"}
    columns = {
        heading: [run_comparison.best_point(curve, way) for curve in curves]
        for heading, way in ends.items()
    }
    columns["last"] = [run_comparison.last_point(curve) if curve else None for curve in curves]
    values = [point.value for point in columns.get("best", []) if point]
    winner = (max if mode == "max" else min)(values) if len(values) > 1 else None
    return {"series": series, "columns": columns, "winner": winner}
