"""Fills in the HTML templates of `milepost report`: for one run, for several, and for a study.

A page is a single file with no scripts. Users' text is escaped, and their credentials stay out.
"""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jinja2

from milepost.checkpoint import Mode
from milepost.cli.views.formatting import BOOKKEEPING_SCORES, as_text, count, scores_text, size
from milepost.cli.views.report_charts import (
    COLOURS,
    GREEN,
    MOST_CHARTS,
    Chart,
    Pen,
    overlay,
    overlays,
    plot,
    scatter_charts,
    series_in,
)
from milepost.cli.views.status_text import rounded
from milepost.errors import require
from milepost.experiment.config import params
from milepost.run import goodput
from milepost.run.directory import RunRecord
from milepost.run.reading import run_comparison
from milepost.run.reading.run_comparison import ComparedRun, Series, compare_runs, report_of
from milepost.run.reading.run_history import TRAINING, History, RunReport
from milepost.run.reading.run_status import RunFacts
from milepost.run.stall import duration
from milepost.scrubbing import censor, without_secrets
from milepost.storage import Location
from milepost.tuning.study_directory import StudyDirectory
from milepost.tuning.study_report import StudyReport, is_study, read_study_report
from milepost.tuning.study_status import best_of

_MOST_SCORES = 12
_RUNNERS_UP = 4
_OTHERS = {
    "complete": Pen("other complete trials", "#7c8ba1", width=0.9),
    "pruned": Pen("pruned", "#d6b98c", width=0.9),
    "failed": Pen("failed or infeasible", "#ef4444", (1, 1.5), width=0.9),
    "unfinished": Pen("unfinished", "#38bdf8", (5, 2), width=0.9),
}
_MOODS = {
    **dict.fromkeys(("finished", "running", "complete"), "good"),
    **dict.fromkeys(("failed", "dead", "infeasible", "skipped"), "bad"),
}


def page_of(places: list[Location]) -> str:
    """Returns the HTML of the report on one run, several runs or one study.

    It raises `UsageError` if a study is given together with anything else.
    """
    for place in filter(is_study, places):
        require(
            len(places) == 1,
            f"{place} is a study, which has a report of its own. Give it alone, or name its "
            f"trials, such as {StudyDirectory(place).run(0)}.",
        )
        return _study_page(read_study_report(StudyDirectory(place)))
    if len(places) == 1:
        return _run_page(report_of(places[0]))
    return _comparison_page(compare_runs(places))


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(
        text=as_text,
        show=_show_value,
        scrubbed=lambda text: censor(str(text)),
        mood=lambda state: _MOODS.get(state, ""),
        duration=duration,
        size=size,
        scores_text=scores_text,
    )
    now = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    return environment.get_template(template).render(now=now, **values)


def _show_value(value: object, key: str = "") -> str:
    """Formats a parameter's value, less any secret that an older release left in its record."""
    return params.show(without_secrets(value, key, marked=True))


def _troubles(facts: RunFacts) -> list[str]:
    failures = [
        f"{job}: {found['reason']}"
        for job, found in facts["jobs"].items()
        if found["state"] == "failed"
    ]
    return failures + facts["problems"]


def _change_notes(record: RunRecord) -> Iterator[str]:
    changes = record["changes"] if isinstance(record.get("changes"), list) else []
    for change in changes:
        if isinstance(change, dict):
            old, new = (
                _show_value(change.get(side), str(change.get("key"))) for side in ("old", "new")
            )
            yield f"At a resume, {change.get('key')} changed from {old} to {new}."


def _run_page(report: RunReport) -> str:
    facts, history, record = report.facts, report.history, report.record
    charts, unplotted = _run_charts(history)
    return _render(
        "run.html",
        name=report.name,
        state=facts["state"],
        figures=_run_figures(facts, history),
        troubles=_troubles(facts),
        charts=charts,
        unplotted=unplotted,
        time_spent=_time_spent(facts["goodput_seconds"]),
        saves_svg=_saves_svg(history),
        checkpoints=facts["checkpoints"],
        samples=[(job, step, row) for job, (step, rows) in report.samples.items() for row in rows],
        record=record,
        changes=_change_notes(record),
    )


def _run_figures(facts: RunFacts, history: History) -> list[tuple[str, str, str]]:
    """Returns the label, value and note of each headline figure."""
    stages = f", in {facts['stages']} stages" if (facts["stages"] or 1) > 1 else ""
    of = f"of {facts['steps']:,}{stages}" if facts["steps"] else ""
    figures = [("Step", f"{facts['step']:,}", of)]
    if history.best:
        metric, step, value = history.best
        figures.append((f"Best {metric}", f"{value:.4g}", f"at step {step:,}"))
    split = facts["goodput_seconds"]
    if total := sum(split.values()):
        figures += [
            ("Wall time", duration(total), count(facts["restarts"] or 0, "restart")),
            ("Goodput", f"{split['useful'] / total:.1%}", "in useful steps"),
            ("Lost to saving", f"{split['saving'] / total:.2%}", f"{split['saving']:,.2f} s"),
        ]
    return figures


def _run_charts(history: History) -> tuple[list[Chart], list[str]]:
    """Returns the charts, and the names of the metrics that there was no room for."""
    best_name = history.best_curve
    leading = [name for name in dict.fromkeys(["loss", best_name]) if name in history.curves]
    others = [
        name for name in history.curves if name not in leading and name not in BOOKKEEPING_SCORES
    ]
    # Scores come before the metrics that only training logs.
    others.sort(key=lambda name: list(history.curves[name]) == [TRAINING])
    names, plots = leading + others, []
    for index, name in enumerate(names[:MOST_CHARTS]):
        is_wide, curves = name in leading or not index, history.curves[name]
        best = history.best[1:] if history.best and name == best_name else None
        svg = plot(curves, history, f"curve-{index}", wide=is_wide, best=best)
        plots.append(Chart(name, "by step", svg, is_wide, has_crosses=False))
    return plots, names[MOST_CHARTS:]


def _time_spent(split: dict[str, float]) -> list[dict[str, Any]]:
    if not (total := sum(split.values())):
        return []
    return [
        {"name": name, "label": goodput.LABELS[name], "seconds": seconds, "share": seconds / total}
        for name, seconds in split.items()
    ]


def _saves_svg(history: History) -> str:
    if not history.saves:
        return ""
    labels = {"blocked": "loop blocked", "written": "until durable"}
    curves = {
        labels[name]: {step: 1000 * seconds for step, seconds in curve.items()}
        for name, curve in history.saves.items()
    }
    return plot(curves, history, "saves")


def _comparison_page(runs: list[ComparedRun]) -> str:
    drawn = [(Pen.numbered(run.label, index), run) for index, run in enumerate(runs)]
    ranked_by = {name for run in runs for name in run.modes}
    order = series_in((run.curves for run in runs), ranked_by)
    charts, unplotted = overlays([(pen, run.curves) for pen, run in drawn], order)
    scores = [series for series in order if series.is_score or series.name in {"loss", *ranked_by}]
    recorded = [(pen, run.report.record["params"]) for pen, run in drawn if run.report.record]
    return _render(
        "comparison.html",
        name=count(len(runs), "run"),
        state="",
        figures=[],
        troubles=[f"{run.label}: {text}" for run in runs for text in _troubles(run.report.facts)],
        runs=drawn,
        charts=charts,
        unplotted=unplotted,
        scores=[_score_columns(series, runs) for series in scores[:_MOST_SCORES]],
        unlisted=[series.name for series in scores[_MOST_SCORES:]],
        thinned=[run.label for run in runs if run.has_only_kept_scores],
        recorded=[pen for pen, _ in recorded],
        unrecorded=[run.label for run in runs if not run.report.record],
        differing=run_comparison.differing_params([values for _, values in recorded], _show_value),
        changes=[
            f"{run.label}: {note}" for run in runs for note in _change_notes(run.report.record)
        ],
    )


def _score_columns(series: Series, runs: list[ComparedRun]) -> dict[str, Any]:
    """Returns a score's columns in the table, each with a point or None for each run.

    If it isn't known which way is better, both the lowest and the highest are given.
    """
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


def _study_page(report: StudyReport) -> str:
    facts = report.facts
    pens, key = _pens(report)
    # The best trials come last, so that they are drawn on top.
    numbers = [n for n in pens if n not in report.ranking] + report.ranking[::-1]
    charts, unplotted = overlays(
        [(pens[n], report.curves.get(n, {})) for n in numbers],
        series_in(report.curves.values(), [facts["metric"]]),
    )
    places = {number: place for place, number in enumerate(report.ranking)}
    return _render(
        "study.html",
        name=report.name,
        state=facts["state"],
        figures=_study_figures(report),
        troubles=facts["problems"],
        facts=facts,
        best=best_of(facts),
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
    """Draws the leading trials alone, since poor ones stretch the axis until those look alike."""
    series, leaders = Series(report.facts["metric"], "job"), report.ranking[: 1 + _RUNNERS_UP]
    curves = {n: report.curves.get(n, {}).get(series) for n in reversed(leaders)}
    lines = [(pens[number], curve) for number, curve in curves.items() if curve]
    if len(lines) < 2 or len(report.curves) <= len(lines):
        return []
    chart = overlay(series, lines, "close-up", wide=True)
    return [chart._replace(note=f"of the best {len(lines)} trials alone")]


def _pens(report: StudyReport) -> tuple[dict[int, Pen], list[Pen]]:
    """Returns each trial's pen, and the legend. Only the leaders have a colour to themselves."""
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


def _study_figures(report: StudyReport) -> list[tuple[str, str, str]]:
    """Returns the label, value and note of each headline figure."""
    facts, trials = report.facts, report.facts["trials"]
    states = Counter(trial["state"] for trial in trials)
    tally = ", ".join(f"{count} {state}" for state, count in states.most_common())
    figures = [("Trials", f"{len(trials):,} of {facts['planned_trials']:,}", tally)]
    if best := best_of(facts):
        end = "Highest" if facts["mode"] == "max" else "Lowest"
        figures += [
            ("Best trial", str(best["number"]), f"of {states['complete']:,} complete"),
            (f"{end} {facts['metric']}", f"{best['value']:.5g}", f"at step {best['step'] or 0:,}"),
        ]
    return figures
