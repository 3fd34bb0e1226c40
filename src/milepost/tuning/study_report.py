"""Reads what `milepost report` draws of a study. It needs neither Optuna nor the database.

It is apart from `study_status` because reading the curves takes imports that `status` can't afford.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from milepost.errors import UsageError
from milepost.run.reading.plain_status import is_plain
from milepost.run.reading.run_comparison import Series, read_compared
from milepost.run.reading.run_history import Curve
from milepost.scrubbing import without_secrets
from milepost.storage import Location
from milepost.tuning.study_directory import StudyDirectory
from milepost.tuning.study_status import StudyFacts, describe_study


@dataclass(frozen=True)
class StudyReport:
    """A study's status, with each trial's curves and the parameters that they all share."""

    name: str
    facts: StudyFacts
    curves: dict[int, dict[Series, Curve]]
    """By the number of each trial that has begun to train."""
    ranking: list[int]
    """The complete trials, from the best to the worst."""
    fixed_params: dict[str, Any]
    """Those that aren't searched."""


def is_study(place: Location) -> bool:
    """Whether a study has started in this directory."""
    study = StudyDirectory(place)
    return (study.record_file.exists() or study.record_copy.exists()) and not is_plain(place)


def read_study_report(study: StudyDirectory) -> StudyReport:
    """Reads a study and all its trials' curves, or raises `UsageError` if there is no study.

    Each trial's unreadable files are added to the problems in the facts.
    """
    facts, record = describe_study(study), study.read_record()
    if facts is None or record is None:
        raise UsageError(f"{study} isn't a study.")
    curves = {}
    for number in (trial["number"] for trial in facts["trials"]):
        if (run := study.run(number)).train.exists():
            found = read_compared(run.root, run.root.name)
            facts["problems"] += found.report.facts["problems"]
            curves[number] = _once_trained(found.curves)
    params = without_secrets(record["params"])
    fixed = {key: value for key, value in params.items() if key not in facts["search"]}
    return StudyReport(study.root.name, facts, curves, _ranking(facts), fixed)


def _once_trained(curves: dict[Series, Curve]) -> dict[Series, Curve]:
    """Leaves out step 0, since a study doesn't count the scores of untrained weights."""
    return {
        series: trained
        for series, curve in curves.items()
        if (trained := {step: value for step, value in curve.items() if step})
    }


def _ranking(facts: StudyFacts) -> list[int]:
    complete = (trial for trial in facts["trials"] if trial["state"] == "complete")
    values = {trial["number"]: trial["value"] for trial in complete if trial["value"] is not None}
    return sorted(values, key=values.__getitem__, reverse=facts["mode"] == "max")
