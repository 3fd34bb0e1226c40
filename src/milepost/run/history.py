"""What a report draws, read from a run's logs and score files."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from milepost.checkpoint import CheckpointFacts, DirectoryView, ranked
from milepost.run import goodput, job_status
from milepost.run.directory import RunDirectory
from milepost.run.metrics_log import read_metrics
from milepost.run.records import number
from milepost.run.scores import ScoreHistory
from milepost.run.status import collecting_errors

Curve = dict[int, float]
"""Values by step."""

TRAINING = "train"
_SAVING = "checkpoint/"


@dataclass
class History:
    curves: dict[str, dict[str, Curve]] = field(default_factory=dict)
    """By metric, then by its source: `TRAINING` or a sidecar."""
    saves: dict[str, Curve] = field(default_factory=dict)
    """Seconds, as `blocked` and `written`."""
    stages: dict[int, int] = field(default_factory=dict)
    """Each later stage, by the step after which it began."""
    restarts: list[int] = field(default_factory=list)
    rollbacks: list[int] = field(default_factory=list)
    best: tuple[str, int, float] | None = None
    """The metric as `Checkpoint.scores` names it, the step and the value."""


def read_history(run: RunDirectory, saved: list[CheckpointFacts], problems: list[str]) -> History:
    history = History()
    with collecting_errors(problems):
        _add_training(history, read_metrics(run.train))
    for job in run.sidecar_names():
        with collecting_errors(problems):
            for step, metrics in ScoreHistory(run.sidecar(job)).read().items():
                _add(history, job, step, metrics)
    with collecting_errors(problems):
        resumed = goodput.restarts(job_status.read_attempts(run))
        history.restarts = sorted({step for step in resumed if step is not None})
    with collecting_errors(problems):
        entries = (run.rollbacks.read_record() or {}).get("rollbacks")
        if isinstance(entries, list):
            history.rollbacks = sorted({int(number(entry, "to_step")) for entry in entries})
    with collecting_errors(problems):
        keep = DirectoryView(run.train).keep()
        if keep and (metric := keep.metric):
            intact = [c for c in saved if not c["damage"]]
            values = {c["step"]: float(c["scores"].get(metric, math.nan)) for c in intact}
            for step in ranked(values, keep.mode)[:1]:
                history.best = metric, step, values[step]
    return history


def _add_training(history: History, rows: list[dict[str, Any]]) -> None:
    before: dict[str, Any] = {}
    for row in rows:
        step = int(number(row, "step"))
        own = {k: v for k, v in row.items() if k not in ("step", "stage", "time")}
        _add(history, TRAINING, step, {k: v for k, v in own.items() if not k.startswith(_SAVING)})
        # A stage's last step is always logged.
        if before and number(row, "stage") != number(before, "stage"):
            history.stages[int(number(before, "step"))] = int(number(row, "stage"))
        total = f"{_SAVING}written_seconds"
        if number(row, total) and number(row, total) != number(before, total):
            for name in ("blocked", "written"):
                seconds = number(row, f"{_SAVING}last_{name}_seconds")
                history.saves.setdefault(name, {})[step] = seconds
        before = row


def _add(history: History, source: str, step: int, metrics: Mapping[str, Any]) -> None:
    for name, value in metrics.items():
        with suppress(TypeError, ValueError, OverflowError):
            plain = float(value)
            history.curves.setdefault(name, {}).setdefault(source, {})[step] = plain
