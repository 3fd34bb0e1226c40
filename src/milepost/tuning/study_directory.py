"""The layout of a study's directory, and the records in it.

`study.json` says what is searched. Each trial is an ordinary run in `trial-NNNN/`, with its values
and outcome in a `trial.json`. These files are enough to show a study, without asking Optuna.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

from milepost.checkpoint import Mode, best_step
from milepost.run.directory import RunDirectory
from milepost.run.records import RecordFormat
from milepost.storage import Location, Lock, Place, locate
from milepost.storage.heartbeat import is_alive

ENDED = ("complete", "pruned", "infeasible", "skipped")
"""The final states of a trial. One in any other is resumed by the next free worker."""

_TRIAL = re.compile(r"trial-([0-9]{4,})")


class StudyRecord(TypedDict):
    """The contents of `study.json`: what the study searches, and how it ranks its trials."""

    format_version: NotRequired[int]
    name: str
    """The study's name in Optuna's storage."""
    storage: NotRequired[str]
    """The kind of database, or "journal". Never its URL, which may hold a password."""
    trials: int
    metric: str
    mode: Mode
    search: dict[str, str]
    """Each searched key's values, as `--search` takes them."""
    params: dict[str, Any]
    keeps_urls: NotRequired[bool]


STUDY_FORMAT = RecordFormat[StudyRecord](
    version=1,
    required={
        "name": str,
        "trials": int,
        "metric": str,
        "mode": str,
        "search": dict,
        "params": dict,
    },
    requires_version=False,
    too_new="is of a newer format. Upgrade Milepost.",
    repair="Each trial's folder can still be used as a run.",
)


@dataclass
class TrialRecord:
    """The contents of `trial.json`, which the trial's worker rewrites at each heartbeat."""

    number: int
    params: dict[str, str] = field(default_factory=dict)
    """Each searched value, as it would be typed."""
    state: str = "running"
    value: float | None = None
    """The best score so far."""
    step: int | None = None
    """The step of that score."""
    reason: str = ""

    def update_best(self, scores: Mapping[int, float], mode: Mode) -> None:
        """Sets `value` and `step` to the best finite score among `scores`, which are by step.

        Untrained weights say nothing of the trial's values, so step 0 doesn't count.
        """
        usable = {at: value for at, value in scores.items() if at and math.isfinite(value)}
        self.step = best_step(usable, mode)
        self.value = None if self.step is None else usable[self.step]


class StudyDirectory:
    """Names, reads and writes a study's files. The directory needn't exist yet."""

    def __init__(self, place: Place) -> None:
        self.root = locate(place)
        self.record_file = self.root / "study.json"
        self.record_copy = self.root / "study.copy.json"
        self.journal = self.root / "journal.log"

    def __str__(self) -> str:
        return str(self.root)

    def run(self, number: int) -> RunDirectory:
        """Returns the run directory of the trial with this number."""
        return RunDirectory(self.root / f"trial-{number:04d}")

    def trial_file(self, number: int) -> Location:
        """Returns where that trial's `trial.json` is."""
        return self.run(number).root / "trial.json"

    def lock(self, name: str) -> Lock:
        """Returns the lock of this name that all workers share, without acquiring it."""
        (self.root / ".locks").make_folder()
        return (self.root / ".locks" / f"{name}.lock").lock()

    def read_record(self) -> StudyRecord | None:
        """Reads `study.json`, or its copy. Returns None if no study has started here."""
        return STUDY_FORMAT.read(self.record_file, self.record_copy)

    def write_record(self, record: StudyRecord) -> None:
        """Writes `study.json` and its copy."""
        STUDY_FORMAT.write(self.record_file, self.record_copy, record)

    def trial_numbers(self) -> list[int]:
        """Returns the numbers of the trials that have a folder, in order."""
        return sorted(int(match[1]) for match in map(_TRIAL.fullmatch, self.root.names()) if match)

    def read_trial(self, number: int) -> TrialRecord:
        """Reads a trial's record, and gives each field that is unusable its default.

        The state is "dead" if its worker's heartbeat has ceased, and "unknown" if the file is
        missing or damaged.
        """
        found = self.trial_file(number).read_record() or {}
        state, value, step = found.get("state"), found.get("value"), found.get("step")
        words = found["params"] if isinstance(found.get("params"), dict) else {}
        if state == "running" and not is_alive(found):
            state = "dead"
        return TrialRecord(
            number,
            {key: str(word) for key, word in words.items()},
            state if state in (*ENDED, "running", "dead", "stopped", "failed") else "unknown",
            value if isinstance(value, int | float) and math.isfinite(value) else None,
            step if isinstance(step, int) else None,
            str(found.get("reason") or ""),
        )

    def read_trials(self) -> list[TrialRecord]:
        """Reads the record of each trial that has a folder, in order."""
        return [self.read_trial(number) for number in self.trial_numbers()]


def best_trial(trials: list[TrialRecord], mode: Mode) -> TrialRecord | None:
    """Returns the complete trial with the best score, or None if there is none."""
    complete = {trial.number: trial for trial in trials if trial.state == "complete"}
    values = {number: trial.value for number, trial in complete.items() if trial.value is not None}
    best = best_step(values, mode)
    return None if best is None else complete[best]
