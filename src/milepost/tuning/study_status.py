"""Reads the facts of a study, as `status --json` gives them, from its directory alone."""

from __future__ import annotations

from typing import Literal, TypedDict

from milepost.checkpoint import Mode
from milepost.run.job_status import read_status
from milepost.run.records import number
from milepost.scrubbing import censor
from milepost.tuning.study_directory import (
    ENDED,
    STUDY_FORMAT,
    StudyDirectory,
    TrialRecord,
    best_trial,
)


class TrialFacts(TypedDict):
    """A `TrialRecord`, with where its run is and how far that has trained."""

    number: int
    params: dict[str, str]
    state: str
    value: float | None
    step: int | None
    reason: str
    path: str
    trained_steps: int


class StudyFacts(TypedDict):
    """A study's state, what it searches, and all its trials."""

    kind: Literal["study"]
    path: str
    state: Literal["finished", "running", "idle"]
    planned_trials: int
    metric: str
    mode: Mode
    search: dict[str, str]
    best: int | None
    """The number of the best complete trial."""
    trials: list[TrialFacts]
    problems: list[str]


def describe_study(study: StudyDirectory) -> StudyFacts | None:
    """Reads a study's facts. Returns None if no study has started in that directory."""
    if (record := study.read_record()) is None:
        return None
    trials = study.read_trials()
    lost = [
        f"{study.trial_file(trial.number)} is damaged or missing, so the best trial isn't known. "
        "The study's command rebuilds it."
        for trial in trials
        if trial.state == "unknown" and study.run(trial.number).train.exists()
    ]
    best = None if lost else best_trial(trials, record["mode"])
    ended = sum(trial.state in ENDED for trial in trials)
    is_running = any(trial.state == "running" for trial in trials)
    return {
        "kind": "study",
        "path": str(study),
        "state": "finished" if ended >= record["trials"] else "running" if is_running else "idle",
        "planned_trials": record["trials"],
        "metric": record["metric"],
        "mode": record["mode"],
        "search": record["search"],
        "best": best.number if best else None,
        "trials": [_trial_facts(study, trial) for trial in trials],
        "problems": STUDY_FORMAT.problems(study.record_file, study.record_copy) + lost,
    }


def best_of(facts: StudyFacts) -> TrialFacts | None:
    """Returns the facts of the best complete trial, or None if there is none or it isn't known."""
    return next((trial for trial in facts["trials"] if trial["number"] == facts["best"]), None)


def _trial_facts(study: StudyDirectory, trial: TrialRecord) -> TrialFacts:
    run = study.run(trial.number)
    return {
        "number": trial.number,
        "params": trial.params,
        "state": trial.state,
        "value": trial.value,
        "step": trial.step,
        "reason": censor(trial.reason),
        "path": str(run),
        "trained_steps": int(number(read_status(run, "trainer"), "step")),
    }
