"""A study's facts and its table, from its directory alone: its database isn't asked."""

import dataclasses
from collections import Counter
from contextlib import suppress
from typing import Any

from milepost.cli.views.tables import one_line, paint, table
from milepost.run.goodput import number
from milepost.run.job_status import read_status
from milepost.tuning.directory import ENDED, StudyDirectory, best_trial


def describe_study(study: StudyDirectory) -> dict[str, Any]:
    record, trials = study.read_record() or {}, study.read_trials()
    best, described = best_trial(trials, record["mode"]), []
    for trial in trials:
        run = study.run(trial.number)
        trained = int(number(read_status(run, "trainer"), "step"))
        described.append(dataclasses.asdict(trial) | {"path": str(run), "trained_steps": trained})
    ended = sum(trial.state in ENDED for trial in trials)
    is_running = any(trial.state == "running" for trial in trials)
    return {
        "kind": "study",
        "path": str(study),
        "state": "finished" if ended >= record["trials"] else "running" if is_running else "idle",
        "planned_trials": record["trials"],
        **{name: record[name] for name in ("metric", "mode", "search")},
        "best": best.number if best else None,
        "trials": described,
    }


def study_text(facts: dict[str, Any]) -> str:
    trials, state, keys = facts["trials"], facts["state"], list(facts["search"])
    counts = Counter(trial["state"] for trial in trials)
    if (unbegun := facts["planned_trials"] - len(trials)) > 0:
        counts["to come"] = unbegun
    tally = one_line(", ".join(f"{count} {name}" for name, count in counts.items()))
    name = paint(one_line(facts["path"], 1000), "heading")
    rows = [
        [
            f"{trial['number']}{' *' if trial['number'] == facts['best'] else ''}",
            trial["state"],
            "" if trial["value"] is None else f"{trial['value']:.5g}",
            f"{trial['trained_steps']:,}",
            *(_short(trial["params"].get(key, ""), facts["search"][key]) for key in keys),
            one_line(trial["reason"], 100),
        ]
        for trial in trials
    ]
    heading = ["trial", "state", f"{facts['mode']} {facts['metric']}", "steps", *keys, "note"]
    lines = [f"{name}: {paint(state, state)}, {tally}", "", *table(heading, rows)]
    for best in (trial for trial in trials if trial["number"] == facts["best"]):
        score = f"{facts['metric']} {best['value']:.6g} at step {best['step']}"
        lines += ["", one_line(f"Best: {best['path']} ({score})", 1000)]
    return "\n".join(lines).rstrip()


def _short(word: str, values: object) -> str:
    if str(values).startswith(("float:", "log:")):
        with suppress(ValueError):
            return f"{float(word):.4g}"
    return word
