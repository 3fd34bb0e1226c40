"""Saves the training's whole state, and reads it back."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from milepost.checkpoint import Checkpoint, CheckpointWriter, DirectoryView, checkpoint_at
from milepost.data.rng import RNG
from milepost.experiment.builders import PROGRESS
from milepost.experiment.config import params
from milepost.experiment.config.changes import learning_params
from milepost.run.directory import RunDirectory
from milepost.trainer.duties.divergence import LossCheck
from milepost.trainer.duties.duty import Progress, Step
from milepost.trainer.duties.rollback import Rollbacks
from milepost.trainer.duties.totals import Totals
from milepost.trainer.setup import TrainerContext
from milepost.trainer.stage.active import ActiveStage
from milepost.trainer.stage.rebuilding import Resumer


class Saving:
    def __init__(
        self,
        run: RunDirectory,
        context: TrainerContext,
        progress: Progress,
        checkpointer: CheckpointWriter,
        loss_check: LossCheck,
        rollbacks: Rollbacks,
        totals: Totals,
    ) -> None:
        self._totals = totals
        experiment = context.experiment
        self._folder, self._context, self._progress = run.train, context, progress
        self._checkpointer, self._loss_check, self._rollbacks = checkpointer, loss_check, rollbacks
        self._params = learning_params(params.flatten(experiment))
        self._keeps_best = bool(experiment.retention.best)
        self._is_on_interval = experiment.is_on_save_interval
        self._counts_epochs = bool(experiment.save.epochs)
        has_interval = experiment.save.steps or experiment.save.epochs
        self._pins = bool(has_interval and experiment.divergence.rollbacks)
        self._last_save: Future[Checkpoint] | None = None
        self._last_scores: dict[int, dict[str, float]] = {}
        """By the last save's step, in case that has to be taken again."""
        self._is_warm = False
        self._booked_seconds = 0.0
        """How much of the checkpointer's blocked time the stopwatch already has under "saving"."""

    def is_due(self, step: int, is_last: bool, is_evaluated: bool) -> bool:
        """Where the best checkpoints are kept, any step with a score may be one of them."""
        return is_last or self._is_time(step) or (is_evaluated and self._keeps_best)

    def _is_time(self, step: int) -> bool:
        if self._counts_epochs:
            return self._is_on_interval(step) or self._checkpointer.needs_retake()
        return self._checkpointer.is_due(step)

    def after_step(self, step: Step) -> None:
        if step.due.save:
            self.save(step.scores)
        elif not self._is_warm:
            # Only after a stage's first step does the optimizers' state have its full size.
            self._is_warm = True
            with self._timed():
                self._checkpointer.warm(self._state())

    def begin_stage(self) -> None:
        self._is_warm = False

    def save(self, scores: dict[str, float]) -> None:
        progress = self._progress
        with self._timed():
            self._checkpointer.finish_copy()
            progress.stage.check_resumable()
            last = self._last_save
            if last and last.done() and last.exception():  # It was dropped.
                self.pin_for_rollback()
                scores = scores or self._last_scores.get(progress.step, {})
            self._last_scores = {progress.step: scores}
            self._last_save = self._checkpointer.save(progress.step, self._state(), scores)
            if self._pins and self._is_on_interval(progress.step):
                self._checkpointer.pin(progress.step)
            elif last and last.exception():  # That may have shown only while `save` waited for it.
                self.pin_for_rollback()

    def latest(self) -> Checkpoint:
        """The last save, once it is durable."""
        assert self._last_save
        return self._last_save.result()

    def resume(self, last_step: int | None = None) -> ActiveStage | None:
        """Restores the newest intact checkpoint and returns its stage; None where there is none.

        A run that has ended at `last_step` gets that one, even without its optimizers' state.
        """
        progress, resumer = self._progress, Resumer(self._context, self._loop_parts())

        def state_for(checkpoint: Checkpoint) -> dict[str, Any]:
            state = resumer.state_for(checkpoint)
            dropped = () if last_step is None else checkpoint.manifest.dropped
            return {name: part for name, part in state.items() if name not in dropped}

        progress.step = self._checkpointer.resume(state_for, step=last_step)
        resumption = resumer.latest
        self._rollbacks.mend(resumption.progress.get("rollbacks", []) if resumption else [])
        self._totals.restore(resumption.progress.get("totals") if resumption else [])
        if resumption is None:
            progress.draws, progress.owes_evaluation = 0, False
            return None
        progress.draws = resumption.progress["draws"]
        progress.owes_evaluation = resumption.progress["unscored"]
        resumption.finish()
        return resumption.stage

    def pin_for_rollback(self) -> None:
        """Pins the newest checkpoint on the save interval, since a roll-back would go there.

        Otherwise a save between intervals, such as one for a signal, could push it out.
        """
        if self._pins:
            steps = reversed(DirectoryView(self._folder).steps())
            found = (s for s in steps if self._is_on_interval(s) and checkpoint_at(self._folder, s))
            self._checkpointer.pin(next(found, None))

    def finish_copy(self) -> None:
        """Waits for a save's background copy. Call it before anything may change the weights."""
        with self._timed():
            self._checkpointer.finish_copy()

    def book_optimizer_wait(self) -> None:
        """An optimizer's step waits for that copy by itself. That time counts as saving too."""
        blocked = self._checkpointer.metrics.blocked.sum
        if blocked > self._booked_seconds:
            self._context.stopwatch.move(blocked - self._booked_seconds, "steps", "saving")
            self._booked_seconds = blocked

    @contextmanager
    def _timed(self) -> Iterator[None]:
        self.book_optimizer_wait()
        with self._context.stopwatch.doing("saving"):
            try:
                yield
            finally:
                self._booked_seconds = self._checkpointer.metrics.blocked.sum

    def _loop_parts(self) -> dict[str, Any]:
        """The parts of the state that belong to no stage."""
        return {"rng": RNG(), **self._loss_check.parts}

    def _state(self) -> dict[str, Any]:
        progress = self._progress
        notes = {
            "draws": progress.draws,
            "unscored": progress.owes_evaluation,
            "params": self._params,
            "totals": self._totals.shares(),
        }
        experiment = self._context.experiment
        if experiment.epochs and experiment.epoch:
            notes["epoch"] = dataclasses.asdict(experiment.epoch)
        if decisions := self._rollbacks.decisions():
            notes["rollbacks"] = decisions
        parts = progress.stage.parts_to_save() | self._loop_parts()
        return parts | {PROGRESS: progress.stage.notes() | notes}
