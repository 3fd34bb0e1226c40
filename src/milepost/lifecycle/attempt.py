"""Keeps the status record of one *attempt*, which is one start of a training process.

`milepost status`, the progress line and the goodput all come from these records.
"""

from __future__ import annotations

from typing import Any

from milepost.checkpoint import CheckpointMetrics, encode_scores
from milepost.lifecycle.stopwatch import Stopwatch
from milepost.lifecycle.watchdog.watch import StallWatch
from milepost.run.directory import RunDirectory
from milepost.run.job_status import JobState, JobStatus


class Attempt:
    """How far this process has come. From `begin` on, a thread writes that to the run directory."""

    def __init__(
        self, run: RunDirectory, stopwatch: Stopwatch, watch: StallWatch, saving: CheckpointMetrics
    ) -> None:
        self.step = self.steps_taken = 0
        self.first_step: int | None = None
        """The step at which this process first resumed, or 0. None until it has."""
        self.metrics: dict[str, float] = {}
        """The latest that were logged."""
        self.facts: dict[str, int] = {}
        """Whichever of the run's `steps`, its `stages` and its present `stage` the loop knows."""
        self._run, self._stopwatch, self._watch, self._saving = run, stopwatch, watch, saving
        self._status: JobStatus | None = None
        watch.follow(saving, self.end)

    def begin(self) -> None:
        """Replaces the last attempt's record by this one's. Only rank 0 calls it."""
        self._status = JobStatus(self._run, "trainer", self._describe, self._stopwatch.began)

    def end(self, state: JobState, reason: str) -> None:
        """Writes the last record, if this rank has written any."""
        if self._status:
            self._status.end(state, reason)

    def _describe(self) -> dict[str, Any]:
        seconds = self._stopwatch.totals()
        if self._status:  # A job's process has spent time on its imports before that.
            seconds["starting"] += max(0.0, self._stopwatch.began - self._status.started)
        record: dict[str, Any] = {**self.facts, **self._watch.describe()}
        if self.first_step is not None:
            record |= {
                "first_step": self.first_step,
                "step": self.step,
                "steps_taken": self.steps_taken,
                "metrics": encode_scores(self.metrics),
            }
        return record | {"seconds": seconds, "saving": self._saving.scalars()}
