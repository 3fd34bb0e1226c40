"""Saves the training's whole state, and reads it back."""

from __future__ import annotations

import dataclasses
from concurrent.futures import Future
from typing import Any

from milepost.checkpoint import (
    RECORD,
    Checkpoint,
    CheckpointWriter,
    DirectoryView,
    Keep,
    checkpoint_at,
)
from milepost.data.rng import RNG
from milepost.experiment.builders import MODEL, PROGRESS
from milepost.experiment.config import params
from milepost.experiment.config.changes import learning_params
from milepost.lifecycle.life_cycle import LifeCycle
from milepost.run.directory import RunDirectory
from milepost.trainer.duties.divergence import LossCheck
from milepost.trainer.duties.duty import Progress, Step
from milepost.trainer.duties.reporting import IntervalMeans, Totals
from milepost.trainer.duties.rollback import Rollbacks
from milepost.trainer.first_step import FirstStep
from milepost.trainer.setup import TrainerContext
from milepost.trainer.stage.active import ActiveStage
from milepost.trainer.stage.following import StageFollower
from milepost.trainer.stage.rebuilding import Resumer


class Saving:
    """The duty that saves. It also knows which parts make up the state, and so resumes."""

    def __init__(
        self,
        context: TrainerContext,
        cycle: LifeCycle,
        progress: Progress,
        loss_check: LossCheck,
        rollbacks: Rollbacks,
        totals: Totals,
        means: IntervalMeans,
        follower: StageFollower,
        first_step: FirstStep,
    ) -> None:
        experiment = context.experiment
        self._context, self._cycle, self._writer = context, cycle, cycle.writer
        self._folder, self._progress, self._totals = cycle.run.train, progress, totals
        self._loss_check, self._rollbacks, self._means = loss_check, rollbacks, means
        self._follower, self._first_step = follower, first_step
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

    def is_due(self, step: int, is_last: bool, is_evaluated: bool) -> bool:
        """Whether to save this step. If the best are kept, any step with a score may be one."""
        is_time = self._cycle.schedule.is_due(step)
        is_epochs_end = self._counts_epochs and self._is_on_interval(step)
        return is_last or is_time or is_epochs_end or (is_evaluated and self._keeps_best)

    def after_step(self, step: Step) -> None:
        if step.due.save:
            self.save(step.scores)
        elif not self._is_warm:
            # Only after a stage's first step does the optimizers' state have its full size.
            self._is_warm = True
            with self._cycle.saving():  # Gathering the state takes time too.
                self._cycle.warm(self._state())

    def begin_stage(self) -> None:
        """Has the buffer prepared again after the next step, for the new stage's state."""
        self._is_warm = False

    def save(self, scores: dict[str, float]) -> None:
        """Starts a save of the present step, with these scores."""
        progress = self._progress
        with self._cycle.saving():
            self._writer.finish_copy()
            progress.stage.check_resumable()
            last = self._last_save
            if last and last.done() and last.exception():  # It was dropped.
                self.pin_for_rollback()
                scores = scores or self._last_scores.get(progress.step, {})
            self._last_scores = {progress.step: scores}
            state = self._cycle.exactness.state_to_save(self._state())
            state[RECORD] |= self._first_step.notes
            self._last_save = self._cycle.save(progress.step, state, scores)
            if self._pins and self._is_on_interval(progress.step):
                self._writer.pin(progress.step)
            elif last and last.exception():  # That may have shown only while `save` waited for it.
                self.pin_for_rollback()

    def latest(self) -> Checkpoint:
        """Returns the last save's checkpoint, once it is durable."""
        assert self._last_save
        return self._last_save.result()

    def resume(self, last_step: int | None = None) -> ActiveStage | None:
        """Restores the newest intact checkpoint and returns its stage; None where there is none.

        A run that has ended at `last_step` gets that one, even without its optimizers' state.
        """
        progress, resumer = (
            self._progress,
            Resumer(self._context, self._loop_parts(), self._follower),
        )

        def state_for(checkpoint: Checkpoint) -> dict[str, Any]:
            state = resumer.state_for(checkpoint)
            dropped = () if last_step is None else checkpoint.manifest.dropped
            return {name: part for name, part in state.items() if name not in dropped}

        progress.step = self._cycle.resume(state_for, last_step)
        resumption = resumer.latest
        self._rollbacks.repair(resumption.progress.get("rollbacks", []) if resumption else [])
        self._totals.restore(resumption.progress.get("totals") if resumption else [])
        self._means.restore(resumption.progress.get("unlogged") if resumption else None)
        if resumption is None:
            progress.draws, progress.owes_evaluation = 0, False
            return None
        progress.draws = resumption.progress["draws"]
        progress.owes_evaluation = resumption.progress["unscored"]
        self._context.ranks.together(resumption.finish)
        return resumption.stage

    def pin_for_rollback(self) -> None:
        """Pins the newest checkpoint on the save interval, since a roll-back would go there.

        Otherwise a save between intervals, such as one for a signal, could push it out.
        """
        if self._pins:
            steps = reversed(DirectoryView(self._folder).steps())
            found = (s for s in steps if self._is_on_interval(s) and checkpoint_at(self._folder, s))
            self._writer.pin(next(found, None))

    def finish_copy(self) -> None:
        """Waits for a save's background copy. Call it before anything may change the weights."""
        with self._cycle.saving():
            self._writer.finish_copy()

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
        if unlogged := self._means.unlogged():
            notes["unlogged"] = unlogged
        if decisions := self._rollbacks.decisions():
            notes["rollbacks"] = decisions
        parts = progress.stage.parts_to_save() | self._loop_parts()
        return parts | {PROGRESS: progress.stage.notes() | notes}


class InlineExport:
    """Comes before `Saving`. Otherwise a kill between the two would lose the export for good."""

    def __init__(
        self, run: RunDirectory, context: TrainerContext, progress: Progress, saving: Saving
    ) -> None:
        self._folder, self._stopwatch, self._ranks = run.exported, context.stopwatch, context.ranks
        self._progress, self._saving = progress, saving
        self._options, self._memory = context.experiment.export, context.experiment.save_memory
        self._last_stage = len(context.experiment.stages) - 1

    def is_due(self, step: int, is_last: bool) -> bool:
        interval = self._options.every_steps
        if interval is None:
            return False
        in_stage = self._options.stages == "all" or self._progress.stage_index == self._last_stage
        return is_last or (step % interval == 0 and in_stage)

    def after_step(self, step: Step) -> None:
        if step.due.export:
            self.export()

    def export_last(self) -> None:
        """For a run that has stopped early at this step. An earlier start may have exported it."""
        step = self._progress.step

        def is_missing() -> bool:
            return checkpoint_at(self._folder, step) is None

        if self.is_due(step, is_last=True) and self._ranks.on_rank_zero(is_missing):
            self.export()

    def export(self) -> None:
        """Returns once the export is durable."""
        self._saving.finish_copy()  # `scored_weights` may move the weights, by `optimizer.eval()`.
        progress, keep = self._progress, Keep(last=self._options.keep)
        with (
            self._stopwatch.doing("saving"),
            CheckpointWriter(
                self._folder, keep=keep, label="export", memory=self._memory, in_order=False
            ) as writer,
        ):
            writer.save(progress.step, {MODEL: progress.stage.scored_weights()})
