"""An attempt is one start of the trainer. Its status file tells other processes how it goes."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from milepost.checkpoint import CheckpointMetrics, CheckpointWriter, encode_scores
from milepost.lifecycle.watchdog.watch import StallWatch
from milepost.run.directory import RunDirectory
from milepost.run.job_status import JobState, JobStatus
from milepost.trackers.supervisor import Trackers
from milepost.trainer.loop import Loop
from milepost.trainer.setup import TrainerContext


class Attempt:
    def __init__(
        self,
        run: RunDirectory,
        context: TrainerContext,
        saving: CheckpointMetrics,
        watch: StallWatch,
    ) -> None:
        self._watch = watch
        watch.follow(saving, self.end)
        self._run, self._context, self._saving = run, context, saving
        self._status: JobStatus | None = None
        self._loop: Loop | None = None
        self._first_step: int | None = None

    def begin(self) -> None:
        self._status = JobStatus(self._run, "trainer", self._describe)

    def follow(self, loop: Loop) -> None:
        self._loop, self._first_step = loop, loop.progress.step

    def end(self, state: JobState, reason: str) -> None:
        if self._status:
            self._status.end(state, reason)

    def abandon(self, checkpointer: CheckpointWriter, trackers: Trackers, pid: int) -> None:
        """Frees the directory of a Trainer that was never closed. A forked data worker mustn't."""
        if os.getpid() == pid:
            self.end("stopped", "its program never closed it")
            trackers.release()
            self._watch.close()
            with suppress(Exception):  # A finalizer has no caller to raise to.
                checkpointer.close(outcome="stopped")

    def _describe(self) -> dict[str, Any]:
        experiment, stopwatch, loop = self._context.experiment, self._context.stopwatch, self._loop
        seconds = stopwatch.totals()
        if self._status:  # The time from the start of the process to that of the Trainer.
            seconds["starting"] += max(0.0, stopwatch.began - self._status.started)
        record: dict[str, Any] = {"steps": experiment.steps, "stages": len(experiment.stages)}
        if loop:
            record |= {
                "first_step": self._first_step,
                "step": loop.progress.step,
                "stage": loop.progress.stage_index,
                "steps_taken": loop.progress.steps_taken,
                "metrics": encode_scores(loop.log.latest),
            }
        return (
            record | self._watch.describe() | {"seconds": seconds, "saving": self._saving.scalars()}
        )
