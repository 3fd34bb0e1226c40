"""The part that a sidecar plays in early stopping, if its scores are those that the rule watches.

That sidecar scores the checkpoints in order, and none beyond the stop, so no later score can push
the run's best out. It doesn't mark the stop's checkpoint as done while there are later ones, so
retention keeps that too. If the trainer has finished by then, the sidecar takes the run back to the
stop. The rule itself is in `experiment.early_stopping`.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from contextlib import closing

from milepost.checkpoint import (
    Checkpoint,
    CheckpointWriter,
    DirectoryView,
    checkpoint_at,
    encode_scores,
    writer_state,
)
from milepost.errors import WAITING_LOGGER, MilepostError
from milepost.evaluation.follower import Follower
from milepost.experiment.config import changes, epoch_length, params
from milepost.experiment.early_stopping import EarlyStopping, Stop, StopDecision
from milepost.experiment.experiment import Experiment
from milepost.export.best import export_last
from milepost.log import Logger
from milepost.run import mirrored_run
from milepost.run.directory import RunDirectory
from milepost.run.job_status import read_status, status_file
from milepost.run.scores import scored_steps
from milepost.run.training_log import TrainingLog
from milepost.run.withdrawing import has_later_results, set_aside_after
from milepost.trackers import supervisor

logger, waiting_logger = Logger(__name__), Logger(WAITING_LOGGER)

_LABEL = "early stop"
"""Shows in the writer's status that a sidecar has begun to end the run, in case it is killed."""


class SidecarEarlyStop:
    """Keeps the deciding sidecar from scoring beyond the stop, and ends a finished run there."""

    def __init__(self, run: RunDirectory, experiment: Experiment) -> None:
        self._run, self._experiment = run, experiment
        self._rule = EarlyStopping(run, experiment)
        self._params = params.recorded(experiment)
        self._is_mirror = mirrored_run.is_mirror(run, experiment.mirror)
        self._awaited = ""
        """What the follower waits for, since it has left a checkpoint alone."""

    def counts(self, step: int) -> bool:
        """Returns whether this step is known to belong to the run, so that it may be the best."""
        return self._decide().counts(step)

    def pauses_at(self, checkpoint: Checkpoint) -> bool:
        """Returns whether the follower must neither score this checkpoint now nor mark it done."""
        step, last = checkpoint.step, self._decide().last_step
        if last is not None and (step > last or (step == last and self._is_noted(checkpoint))):
            self._awaited = f"the trainer to end the run at step {last}"
        elif self._is_mirror and (missing := self._missing_before(step)) is not None:
            self._awaited = f"step {missing} to reach the mirror"
        else:
            self._awaited = ""
        return bool(self._awaited)

    def follow(
        self, follower: Follower, follow: Callable[[], int], *, once: bool, timeout: float | None
    ) -> int:
        """Calls `follow` until the run has ended, and returns how many checkpoints it has scored.

        With `once` it doesn't wait. Raises MilepostError after waiting for `timeout` seconds.
        """
        count, idle_since, announced = 0, time.monotonic(), ""
        while True:
            self._awaited = ""
            if scored := follow():
                count, idle_since = count + scored, time.monotonic()
            if self.finish(follower):
                return count + follow()  # That deletes what was kept only for the follower.
            if once or not self._awaited:
                return count
            if self._awaited != announced:
                announced = self._awaited
                waiting_logger.info("Waiting in %s for %s.", self._run, announced)
            if timeout is not None and time.monotonic() - idle_since > timeout:
                raise MilepostError(f"Waited {timeout:g} s in {self._run} for {announced}.")
            time.sleep(5 * self._run.root.poll_seconds)

    def finish(self, follower: Follower) -> bool:
        """Ends the run at the stop if its trainer has finished. Returns whether it acted."""
        stop, last_step, _ = self._decide()
        if stop is None or last_step is None:
            return False
        writer = DirectoryView(self._run.train).writer()
        state = writer_state(writer)
        was_cut_short = writer.get("label") == _LABEL and state not in ("running", "finished")
        if state != "finished" and not was_cut_short:
            return False
        if went_back := was_cut_short or has_later_results(self._run, last_step):
            self._go_back(stop)
        last = checkpoint_at(self._run.train, last_step)
        if last and self._is_noted(last) and not follower.is_done(last):
            follower.mark_done(last)
            return True
        return went_back

    def _decide(self) -> StopDecision:
        if self._trainer_has_other_rule():
            return StopDecision(None, None, math.inf)
        return self._rule.decide(epoch_length.with_recorded_epoch(self._experiment, self._run))

    def _trainer_has_other_rule(self) -> bool:
        """True after a restart with a wider window, say, which this job's old rule mustn't undo."""
        recorded = (self._run.read_record() or {}).get("params", {})
        keys = changes.changed_keys(recorded, self._params)
        if not any(changes.is_under(key, ["early_stop"]) for key in keys):
            return False
        # A trainer that is starting hasn't recorded its rule yet.
        status = read_status(self._run, "trainer") or {}
        is_loading = status.get("state") == "running" and "first_step" not in status
        return not is_loading and self._writer_state() != "expected"

    def _writer_state(self) -> str:
        return writer_state(DirectoryView(self._run.train).writer())

    def _is_noted(self, checkpoint: Checkpoint) -> bool:
        return self._experiment.retention.metric in checkpoint.scores

    def _missing_before(self, step: int) -> int | None:
        """The last regular save before this step, if it is still on its way.

        A mirror that lags gets the newest checkpoint first, and the ones before it afterwards.
        """
        run, experiment = self._run, epoch_length.with_recorded_epoch(self._experiment, self._run)
        if self._writer_state() == "finished":
            return None
        at = experiment.regular_save_before(step)
        if at is None or at < self._rule.first_step or checkpoint_at(run.train, at):
            return None
        return None if at in scored_steps(run.sidecar(self._rule.job)) else at

    def _go_back(self, stop: Stop) -> None:
        """Leaves the run as a trainer does that learns of the stop in time."""
        run, experiment = self._run, epoch_length.with_recorded_epoch(self._experiment, self._run)
        logger.info("%s ends at step %d: %s.", run, stop.step, stop.reason)
        mirror = None if self._is_mirror else experiment.mirror
        with CheckpointWriter(
            run.train,
            keep=DirectoryView(run.train).keep() or experiment.retention,
            label=_LABEL,
            collective=False,
            mirror=mirrored_run.mirror_target(
                run, mirror, fetches_trackers=not supervisor.is_managed()
            ),
        ) as writer:
            set_aside_after(run, writer, stop.step)
            if experiment.export.every_steps:
                export_last(run, experiment, stop.step)
            with closing(TrainingLog(run)) as logs:
                means = logs.open(stop.step)
            file = status_file(run, "trainer")
            if status := file.read_record():
                stage = experiment.stage_after(stop.step - 1)
                status |= {"step": stop.step, "stage": stage, "reason": stop.reason}
                file.write_record(status | {"metrics": encode_scores(means)})
