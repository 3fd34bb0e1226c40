"""Fills in `templates/run.html` with a run's figures and plots."""

from __future__ import annotations

from typing import Any

from milepost.cli.views.report.charts import MOST_CHARTS
from milepost.cli.views.report.rendering import change_notes, render, troubles
from milepost.cli.views.report.run_plots import plot
from milepost.cli.views.text import BOOKKEEPING_SCORES, count
from milepost.run import goodput
from milepost.run.reading.run_history import TRAINING, History, RunReport
from milepost.run.reading.run_status import RunFacts
from milepost.run.stall import duration


def page(report: RunReport) -> str:
    facts, history, record = report.facts, report.history, report.record
    curves, unplotted = _curves(history)
    return render(
        "run.html",
        name=report.name,
        state=facts["state"],
        figures=_figures(facts, history),
        troubles=troubles(facts),
        curves=curves,
        unplotted=unplotted,
        time_spent=_time_spent(facts["goodput_seconds"]),
        saves_svg=_saves_svg(history),
        checkpoints=facts["checkpoints"],
        samples=[(job, step, row) for job, (step, rows) in report.samples.items() for row in rows],
        record=record,
        changes=change_notes(record),
    )


def _figures(facts: RunFacts, history: History) -> list[tuple[str, str, str]]:
    """The label, value and note of each headline figure."""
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


def _curves(history: History) -> tuple[list[dict[str, Any]], list[str]]:
    """The plots, and the names of the metrics that there was no room to plot."""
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
        plots.append({"name": name, "is_wide": is_wide, "svg": svg})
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
