"""What one tracker is sent, in the order of sending.

A row is written here before it goes, and keeps its place for good. So the count of rows that a
tracker holds says where to resume, whatever was killed and whenever.
"""

from __future__ import annotations

import json
import math
import os
import time
from contextlib import suppress
from typing import Any, NamedTuple

from milepost.run.directory import RunDirectory
from milepost.run.job_status import read_status
from milepost.run.metrics_log import log_folders, numbers_of, read_metrics
from milepost.run.records import number, read_rollbacks
from milepost.run.scores import ScoreHistory
from milepost.scrubbing import without_secrets
from milepost.storage import Log
from milepost.trackers import supervisor

TRAINING = "train"


class Row(NamedTuple):
    """The metrics of one step, from the training or from a sidecar."""

    source: str
    """`TRAINING`, or a sidecar's name."""
    step: int
    time: float
    metrics: dict[str, float]

    @property
    def named(self) -> dict[str, float]:
        return {f"{self.source}/{name}": value for name, value in self.metrics.items()}


class Outbox:
    """One tracker's rows. Any process may read them, and only the lock's holder may add any."""

    def __init__(self, run: RunDirectory, tracker: str) -> None:
        self.folder = run.trackers
        self.started_over = supervisor.times_started_over(run)
        self._record_file = self.folder / f"{tracker}.json"
        record = self._record_file.read_record() or {}
        if record.get("started_over") != self.started_over or not str(record.get("id")).isalnum():
            record = {}
        self.id = str(record.get("id") or os.urandom(8).hex())
        """Names the tracker's run."""
        self.notes: dict[str, Any] = record | {"id": self.id, "started_over": self.started_over}
        self.rows: list[Row] = []
        self._file = self.folder / f"{tracker}.{self.id}.jsonl"
        self._log: Log | None = None
        self._steps: dict[str, set[int]] = {}
        with suppress(ValueError, TypeError):  # A kill may tear the last line.
            for line in self._file.read_log().splitlines():
                self._remember(Row(*json.loads(line)))

    def steps_of(self, source: str) -> set[int]:
        return self._steps.get(source, set())

    def add(self, rows: list[Row]) -> None:
        if not rows:
            return
        if self._log is None:
            self.note()
            self._log = self._file.open_log(_lines(self.rows))
        self._log.append(_lines(rows))
        self._log.flush()
        for row in rows:
            self._remember(row)

    def note(self, **fields: Any) -> None:
        self.notes |= fields
        self._record_file.write_record(self.notes)

    def close(self) -> None:
        if self._log:
            self._log.close()

    def _remember(self, row: Row) -> None:
        self._steps.setdefault(row.source, set()).add(row.step)
        self.rows.append(row)


def _lines(rows: list[Row]) -> bytes:
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


class Update(NamedTuple):
    """The rows that an outbox doesn't have yet, with the run's parameters and state."""

    rows: list[Row]
    params: dict[str, Any]
    state: str
    """The trainer's."""


def read_update(run: RunDirectory, outbox: Outbox) -> Update:
    """Reads what is new in a run. A step that a resume redoes isn't, since it comes out alike."""
    # A directory that only holds the scores of another run's checkpoints has no trainer.
    unknown = "running" if run.record_file.exists() else "finished"
    state = (read_status(run, "trainer") or {}).get("state", unknown)
    last_sent = max(outbox.steps_of(TRAINING), default=-1)
    logged: dict[int, Row] = {}
    for folder in log_folders(run):
        for row in read_metrics(folder, after=last_sent):
            earlier = logged[step].metrics if (step := row["step"]) in logged else {}
            logged[step] = Row(TRAINING, step, number(row, "time"), earlier | numbers_of(row))
    rows = [logged[step] for step in sorted(logged)]
    if run.is_plain and state == "running":  # There the last step may get more rows.
        del rows[-1:]
    for job in run.sidecar_names():
        history = ScoreHistory(run.sidecar(job)).read()
        for step in sorted(history.keys() - outbox.steps_of(job)):
            rows.append(Row(job, step, time.time(), history[step]))
    # Last, since a trainer records its parameters before it logs anything with them.
    params = without_secrets((run.read_record() or {}).get("params", {}))
    settled = _last_settled_step(run, params, state, max(logged, default=last_sent))
    return Update([row for row in rows if row.step <= settled], params, state)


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
