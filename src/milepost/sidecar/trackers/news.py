"""Reads from a run directory what a tracker hasn't had yet."""

from __future__ import annotations

import math
import time
from typing import Any, NamedTuple

from milepost.run import scores
from milepost.run.directory import RunDirectory
from milepost.run.job_status import read_status
from milepost.run.metrics_log import numbers_of, read_metrics
from milepost.run.records import number, read_rollbacks
from milepost.scrubbing import without_secrets
from milepost.sidecar.trackers.journal import TRAINING, Journal, Row


class News(NamedTuple):
    rows: list[Row]
    params: dict[str, Any]
    state: str
    """The trainer's."""


def read_news(run: RunDirectory, journal: Journal) -> News:
    """A step that a resume redoes isn't news, since it comes out as it did the first time."""
    # A directory that only holds the scores of another run's checkpoints has no trainer.
    unknown = "running" if run.record_file.exists() else "finished"
    state = (read_status(run, "trainer") or {}).get("state", unknown)
    last_sent = max(journal.steps_of(TRAINING), default=0)
    logged = read_metrics(run.train, after=last_sent)
    rows = [Row(TRAINING, row["step"], number(row, "time"), numbers_of(row)) for row in logged]
    for job in run.sidecar_names():
        folder = run.sidecar(job)
        for step in sorted({*scores.scored_steps(folder)} - journal.steps_of(job)):
            if found := scores.read_score(folder, step):
                rows.append(Row(job, step, time.time(), found))
    # Last, since a trainer records its parameters before it logs anything with them.
    params = without_secrets((run.read_record() or {}).get("params", {}))
    settled = _last_settled_step(run, params, state, logged[-1]["step"] if logged else last_sent)
    return News([row for row in rows if row.step <= settled], params, state)


def _last_settled_step(run: RunDirectory, params: dict[str, Any], state: str, step: int) -> float:
    """A tracker can't take a number back, so it gets none that a roll-back could still change.

    A roll-back redoes the steps since a checkpoint, but only the last `skip_steps` with other data.
    """
    allowed = number(params, "divergence.rollbacks")
    if not allowed or state == "finished":
        return math.inf
    if state == "failed" and len(read_rollbacks(run.rollbacks) or []) >= allowed:
        return math.inf
    return step - allowed * number(params, "divergence.skip_steps")
