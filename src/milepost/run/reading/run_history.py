"""What a report draws, read from a run's logs and score files."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from milepost.checkpoint import CheckpointFacts, ScoreName
from milepost.run import goodput, job_status
from milepost.run.directory import RunDirectory, RunRecord
from milepost.run.metrics_log import COSTS, metrics_of, read_metrics
from milepost.run.reading.plain_status import current_rows
from milepost.run.reading.run_status import (
    BestCheckpoint,
    RunFacts,
    best_checkpoint,
    collecting_errors,
)
from milepost.run.records import number, read_rollbacks
from milepost.run.scores import Samples, ScoreHistory, latest_samples
from milepost.runtime import memory
from milepost.scrubbing import remember, without_secrets
from milepost.storage import Location

Curve = dict[int, float]
"""Values by step."""

TRAINING = "train"
_CHECKPOINTS = "checkpoints"
_SAMPLES = 6


@dataclass
class History:
    """What a report charts: the curves, and the steps at which something happened."""

    curves: dict[str, dict[str, Curve]] = field(default_factory=dict)
    """By metric, then by its source: `TRAINING`, a sidecar, or the checkpoints' own scores."""
    saves: dict[str, Curve] = field(default_factory=dict)
    """The seconds that each save held the loop (`blocked`) and took in all (`written`)."""
    stages: dict[int, int] = field(default_factory=dict)
    """The index of each stage but the first, by the step after which it began."""
    restarts: list[int] = field(default_factory=list)
    rollbacks: list[int] = field(default_factory=list)
    best: BestCheckpoint | None = None
    best_curve: str = ""
    """The metric in `curves` on which to mark the best checkpoint."""


@dataclass(frozen=True)
class RunReport:
    """Everything that `milepost report` shows."""

    name: str
    facts: RunFacts
    record: RunRecord
    """Empty where `run.json` is missing or damaged."""
    samples: dict[str, Samples]
    """The latest of each sidecar."""
    history: History


def read_report(run: RunDirectory, facts: RunFacts) -> RunReport:
    """Files that can't be read are added to the problems in `facts`."""
    if facts["kind"] == "checkpoints":
        return RunReport(run.root.name, facts, {}, {}, _plain_history(run.root, facts))
    problems = facts["problems"]
    record: RunRecord = {}
    samples = {}
    with collecting_errors(problems):
        record = run.read_record() or {}
    if record:  # An older record may hold a secret.
        remember(record["params"])
        record["params"] = without_secrets(record["params"], marked=True)
    for job in run.sidecar_names():
        with collecting_errors(problems):
            if found := latest_samples(run.sidecar(job), _SAMPLES):
                samples[job] = found
    history = read_history(run, facts["checkpoints"], problems)
    return RunReport(run.root.name, facts, record, samples, history)


def read_history(run: RunDirectory, saved: list[CheckpointFacts], problems: list[str]) -> History:
    """Reads a run's log, scores and attempts. What can't be read is added to `problems`."""
    history = History()
    with collecting_errors(problems), memory.gc_paused():
        _add_training(history, read_metrics(run.train))
    for job in run.sidecar_names():
        with collecting_errors(problems):
            for step, metrics in ScoreHistory(run.sidecar(job)).read().items():
                _add_points(history, job, step, metrics)
    with collecting_errors(problems):
        history.restarts = _restarts(run)
    with collecting_errors(problems):
        entries = read_rollbacks(run.rollbacks) or []
        history.rollbacks = sorted({int(number(entry, "to_step")) for entry in entries})
    with collecting_errors(problems):
        history.best = _best(run.train, saved)
    scorer, metric = ScoreName.parse(history.best.metric if history.best else "")
    history.best_curve = metric if scorer else ""  # Only a sidecar's score has a curve to mark.
    return history


def _plain_history(root: Location, facts: RunFacts) -> History:
    history, saved = History(), facts["checkpoints"]

    def source_and_metric(score: str) -> tuple[str, str]:
        # A metric that was given to `save` may have a slash too, as in `val/loss`.
        name = ScoreName.parse(score)
        return name if name.scorer in facts["sidecars"] else (_CHECKPOINTS, score)

    with collecting_errors(facts["problems"]):
        for row in current_rows(root, saved):
            _add_points(history, TRAINING, row["step"], metrics_of(row))
    for checkpoint in saved:
        for score, value in checkpoint["scores"].items():
            source, metric = source_and_metric(score)
            _add_points(history, source, checkpoint["step"], {metric: value})
    with collecting_errors(facts["problems"]):
        history.restarts = _restarts(RunDirectory(root, is_plain=True))
        history.best = _best(root, saved)
    history.best_curve = source_and_metric(history.best.metric)[1] if history.best else ""
    return history


def _restarts(run: RunDirectory) -> list[int]:
    resumed = goodput.restarts(job_status.read_attempts(run))
    return sorted({step for step in resumed if step is not None})


def _best(root: Location, saved: list[CheckpointFacts]) -> BestCheckpoint | None:
    return best_checkpoint(root, ((c["step"], c["scores"]) for c in saved if not c["damage"]))


def _add_training(history: History, rows: list[dict[str, Any]]) -> None:
    steps = [int(number(row, "step")) for row in rows]
    columns: dict[str, list[tuple[int, Any]]] = defaultdict(list)
    for step, row in zip(steps, rows, strict=True):
        for key, value in row.items():
            columns[key].append((step, value))
    for name, points in metrics_of(columns).items():
        if not name.startswith(COSTS):
            _add_curve(history, TRAINING, name, points)
    total = f"{COSTS}written_seconds"
    for step, (before, row) in zip(steps, itertools.pairwise([{}, *rows]), strict=True):
        # A stage's last step is always logged, so the row before is where the new stage began.
        if before and _differ(before, row, "stage"):
            history.stages[int(number(before, "step"))] = int(number(row, "stage"))
        # The running total grows only where a save has finished since the row before.
        if _differ(before, row, total) and number(row, total):
            for name in ("blocked", "written"):
                seconds = number(row, f"{COSTS}last_{name}_seconds")
                history.saves.setdefault(name, {})[step] = seconds


def _differ(before: dict[str, Any], row: dict[str, Any], key: str) -> bool:
    return before.get(key) != row.get(key) and number(before, key) != number(row, key)


def _add_points(history: History, source: str, step: int, metrics: Mapping[str, Any]) -> None:
    for name, value in metrics.items():
        _add_curve(history, source, name, [(step, value)])


def _add_curve(history: History, source: str, name: str, points: list[tuple[int, Any]]) -> None:
    """Leaves out the values that aren't numbers."""
    curve = {}
    for step, value in points:
        try:
            curve[step] = float(value)
        except (TypeError, ValueError, OverflowError):
            continue
    if curve:
        history.curves.setdefault(name, {}).setdefault(source, {}).update(curve)
