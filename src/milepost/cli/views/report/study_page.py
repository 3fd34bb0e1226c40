"""Fills in `templates/study.html` with a study's trials, their curves and their values."""

from __future__ import annotations

from collections import Counter

from milepost.cli.views.report.charts import GREEN
from milepost.cli.views.report.overlays import COLOURS, Chart, Pen, overlay, overlays, series_in
from milepost.cli.views.report.rendering import render
from milepost.cli.views.report.study_plots import scatter_charts
from milepost.cli.views.status_study import rounded
from milepost.run.reading.run_comparison import Series
from milepost.tuning.report import StudyReport

_RUNNERS_UP = 4
_OTHERS = {
    "complete": Pen("other complete trials", "#7c8ba1", width=0.9),
    "pruned": Pen("pruned", "#d6b98c", width=0.9),
    "failed": Pen("failed or infeasible", "#ef4444", (1, 1.5), width=0.9),
    "unfinished": Pen("unfinished", "#38bdf8", (5, 2), width=0.9),
}


def page(report: StudyReport) -> str:
    facts = report.facts
    pens, key = _pens(report)
    # The best trials come last, so that they are drawn on top.
    numbers = [n for n in pens if n not in report.ranking] + report.ranking[::-1]
    charts, unplotted = overlays(
        [(pens[n], report.curves.get(n, {})) for n in numbers],
        series_in(report.curves.values(), [facts["metric"]]),
    )
    places = {number: place for place, number in enumerate(report.ranking)}
    return render(
        "study.html",
        name=report.name,
        state=facts["state"],
        figures=_figures(report),
        troubles=facts["problems"],
        facts=facts,
        best=next((trial for trial in facts["trials"] if trial["number"] == facts["best"]), None),
        trials=sorted(facts["trials"], key=lambda trial: places.get(trial["number"], len(places))),
        pens=pens,
        key=key,
        rounded=rounded,
        charts=charts[:1] + _close_up(report, pens) + charts[1:],
        unplotted=unplotted,
        scatters=scatter_charts(facts, pens),
        fixed_params=report.fixed_params,
    )


def _close_up(report: StudyReport, pens: dict[int, Pen]) -> list[Chart]:
    """The leading trials alone, since the poor ones stretch the axis until those look alike."""
    series, leaders = Series(report.facts["metric"], "job"), report.ranking[: 1 + _RUNNERS_UP]
    curves = {n: report.curves.get(n, {}).get(series) for n in reversed(leaders)}
    lines = [(pens[number], curve) for number, curve in curves.items() if curve]
    if len(lines) < 2 or len(report.curves) <= len(lines):
        return []
    chart = overlay(series, lines, "close-up", wide=True)
    return [chart._replace(note=f"of the best {len(lines)} trials alone")]


def _pens(report: StudyReport) -> tuple[dict[int, Pen], list[Pen]]:
    """Each trial's pen, and the key to them. Only the leaders have a colour to themselves."""
    leading = {}
    if (best := report.facts["best"]) is not None:
        leading[best] = Pen(f"trial {best}, the best", GREEN, width=2.6)
        for number, colour in zip(report.ranking[1:], COLOURS[:_RUNNERS_UP], strict=False):
            leading[number] = Pen(f"trial {number}", colour)
    pens, used = dict(leading), set()
    for trial in report.facts["trials"]:
        if (number := trial["number"]) not in leading:
            state = trial["state"]
            group = "failed" if state in ("infeasible", "skipped") else state
            used.add(pen := _OTHERS.get(group, _OTHERS["unfinished"]))
            pens[number] = Pen(f"trial {number}, {state}", pen.colour, pen.dashes, pen.width)
    return pens, [*leading.values(), *(pen for pen in _OTHERS.values() if pen in used)]


def _figures(report: StudyReport) -> list[tuple[str, str, str]]:
    """The label, value and note of each headline figure."""
    facts, trials = report.facts, report.facts["trials"]
    states = Counter(trial["state"] for trial in trials)
    tally = ", ".join(f"{count} {state}" for state, count in states.most_common())
    figures = [("Trials", f"{len(trials):,} of {facts['planned_trials']:,}", tally)]
    for best in (trial for trial in trials if trial["number"] == facts["best"]):
        end = "Highest" if facts["mode"] == "max" else "Lowest"
        figures += [
            ("Best trial", str(best["number"]), f"of {states['complete']:,} complete"),
            (f"{end} {facts['metric']}", f"{best['value']:.5g}", f"at step {best['step'] or 0:,}"),
        ]
    return figures
