"""The training loop: take a step, then call each duty in a fixed order."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from milepost.checkpoint import newest_first
from milepost.data import rng
from milepost.errors import DivergedError, Interrupted, MilepostError, require
from milepost.evaluation.sidecar_job import refuse_other_scoring
from milepost.lifecycle.life_cycle import LifeCycle
from milepost.log import Logger
from milepost.run.withdrawing import has_later_results, set_aside_after
from milepost.trainer.duties.checks import EpochCheck, ResumeCheck
from milepost.trainer.duties.divergence import LossCheck, WeightCheck
from milepost.trainer.duties.duty import Due, Duty, Fault, Progress, Step
from milepost.trainer.duties.evaluating import InlineEvaluation
from milepost.trainer.duties.reporting import Hook, Hooks, IntervalMeans, LogWriter, Totals
from milepost.trainer.duties.rollback import Rollbacks
from milepost.trainer.duties.saving import InlineExport, Saving
from milepost.trainer.duties.stopping import Stopper
from milepost.trainer.first_step import FirstStep
from milepost.trainer.setup import TrainerContext
from milepost.trainer.stage import transitions
from milepost.trainer.stage.active import ActiveStage
from milepost.trainer.stage.following import StageFollower

logger = Logger(__name__)

_NOTHING_DUE = Due(log=False, evaluation=False, export=False, save=False)


class Loop:
    """Takes an experiment's steps, changes its stages, and rolls back after a divergence.

    Call `restore` first, then `run` any number of times, then `conclude` and `close`.
    """

    def __init__(self, context: TrainerContext, cycle: LifeCycle, hooks: Iterable[Hook]) -> None:
        self._run = run = cycle.run
        self._context, self._cycle, self._writer = context, cycle, cycle.writer
        self._experiment = context.experiment
        self._may_go_back = context.experiment.stops_by_sidecar
        self.progress = progress = Progress()
        self.stopper = Stopper(context, cycle)
        self._rollbacks = Rollbacks(run, context.experiment, context.ranks)

        self._loss_check = LossCheck(context, progress)
        totals = Totals(context.ranks)
        self._means = IntervalMeans(context.ranks, totals)
        self._hooks = Hooks(hooks)
        self._weight_check = WeightCheck(context, progress)
        self._first_step = FirstStep(context, run)
        self._follower = StageFollower(context, cycle, self._hooks.objects)
        self.saving = Saving(
            context,
            cycle,
            progress,
            self._loss_check,
            self._rollbacks,
            totals,
            self._means,
            self._follower,
            self._first_step,
        )
        self.log = LogWriter(context, cycle, progress, self._means, self.stopper)
        self.evaluation = InlineEvaluation(
            run, context, progress, self.saving, self.stopper, self._saving_on_failure
        )
        self._exporting = InlineExport(run, context, progress, self.saving)

        self._duties: list[Duty] = [
            self._loss_check,  # First, so that nothing reports or saves a step known to be bad.
            self._means,
            totals,
            self._hooks,
            self._weight_check,  # After the hooks, which may change the weights.
            ResumeCheck(context, self.saving),
            *([EpochCheck(context, progress)] if context.experiment.epoch else []),
            self.log,
            self.evaluation,
            self._exporting,
            self.saving,  # Last, since a resume from this checkpoint repeats none of the above.
        ]

    # Stepping

    def run(self, last_step: int) -> None:
        """Trains up to `last_step`, unless a signal or a reason to stop comes first."""
        self._take_steps(last_step)
        if self.progress.step >= self._experiment.steps:
            self.check_for_stop()
        # More steps follow only if the stop's checkpoint turns out to be damaged.
        while self.go_back_to_stop() and not self.stopper.reason:
            self._take_steps(last_step)

    def _take_steps(self, last_step: int) -> None:
        progress = self.progress
        if progress.owes_evaluation:
            self.saving.save(self.evaluation.evaluate())
        self._means.restart_clock()
        while progress.step < last_step and not self.stopper.should_stop(progress.step):
            if progress.step >= self._stage_end:
                self._begin_next_stage()
            if progress.step == progress.stage.first_step:
                self.evaluation.check_plateau_metric()
            if fault := self._run_duties(self._take_step(last_step)):
                self.check_for_stop()
                if not self._has_passed_stop:
                    self._roll_back(fault)

    def _take_step(self, last_step: int) -> Step:
        progress = self.progress
        stage, number, task = progress.stage, progress.step + 1, self._next_draw()
        self._context.stopwatch.note_step(number, task)
        outcome = stage.take_step(task) if number > 1 else self._first_step.take(stage)
        progress.step = number
        self._cycle.end_step(number)

        # Decided before any duty runs, since the two checks look harder when something is due.
        is_last = number == self._experiment.steps
        evaluation = self.evaluation.is_due(number, is_last)
        progress.owes_evaluation = evaluation  # For a checkpoint that a hook saves before it.
        export = self._exporting.is_due(number, is_last)
        save = self.saving.is_due(number, is_last, evaluation)
        # A run that may go back to end at any checkpoint needs a row of its log there.
        may_be_last = number == last_step or (save and self._may_go_back)
        log = may_be_last or self.log.is_due(number)
        is_busy = log or evaluation or export or save
        due = Due(log, evaluation, export, save) if is_busy else _NOTHING_DUE
        return Step(number, stage, task, outcome, is_last, due)

    def _run_duties(self, step: Step) -> Fault | None:
        for duty in self._duties:
            if fault := duty.after_step(step):
                return fault
        return None

    def _next_draw(self) -> str | None:
        """Skips the data that roll-backs have ruled out, and returns the task whose turn it is."""
        progress, stage = self.progress, self.progress.stage
        progress.draws += 1
        turn = progress.step + 1
        while progress.draws in self._rollbacks.skipped:
            stage.learners[stage.task_at(turn)].skip_step()
            progress.draws, turn = progress.draws + 1, turn + 1
        return stage.task_at(progress.step + 1)

    # Changing the stage, and going back to a checkpoint

    def refuse_edited_code(self) -> None:
        """Raises MismatchError if an edit since the last start changes the loss or the scores."""
        self._first_step.compare()
        experiment, run = self._experiment, self._run
        if experiment.is_scored_in_place(experiment.retention.metric or ""):
            self._context.ranks.on_rank_zero(lambda: refuse_other_scoring(experiment, run))

    def restore(self) -> bool:
        """Goes to the newest intact checkpoint. Without one, starts afresh and returns False."""
        self._rollbacks.carry_out(self._writer)
        self.stopper.reset()
        self.close()
        self._drop_stage()
        self.evaluation.repair()
        self._loss_check.reset()
        job = self._context.job
        rng.seed_all(rng.derive(job.seed, "training", job.rank))
        if stage := self.saving.resume(self._stop_at_slim_checkpoint()):
            self._enter(stage)
            self.saving.pin_for_rollback()
        else:
            self._enter(transitions.start_first_stage(self._context, self._run.train), is_new=True)
        resumed = self._writer.resumed if stage else None
        self._follower.begin_steps(resumed, len(self._rollbacks.decisions()))
        self.log.reopen()
        return stage is not None

    def _stop_at_slim_checkpoint(self) -> int | None:
        """The step of an early stop, if going back to that has left no resumable checkpoint on top.

        Retention drops the optimizers' state from a long backlog. An ended run doesn't need it.
        """

        def slim_step() -> int | None:
            newest = next(newest_first(self._run.train), None)
            return newest.step if newest and not newest.is_resumable else None

        if (step := self._context.ranks.on_rank_zero(slim_step)) is not None:
            self.stopper.should_stop(step)
        return self.stopper.last_step

    def _roll_back(self, fault: Fault) -> None:
        self._writer.wait_unless_dropped()
        self._rollbacks.decide(fault)
        with self._context.stopwatch.doing("starting"):
            self.restore()

    def check_for_stop(self) -> None:
        """Has the stopper read the run's files now."""
        self.stopper.check_soon()
        self.stopper.should_stop(self.progress.step)

    @property
    def _has_passed_stop(self) -> bool:
        return self.stopper.last_step is not None and self.stopper.last_step < self.progress.step

    def go_back_to_stop(self) -> bool:
        """Undoes whatever came after an early stop. Returns whether there was any such thing."""
        step, run, ranks = self.stopper.last_step, self._run, self._context.ranks
        if step is None:
            return False
        self._writer.wait_unless_dropped()  # If it is still needed, `conclude` takes it again.
        if ranks.on_rank_zero(lambda: has_later_results(run, step)):
            # Moving checkpoints in a bucket, and telling a mirror, may take long and is no stall.
            with self._context.stopwatch.unwatched():
                ranks.on_rank_zero(lambda: set_aside_after(run, self._writer, step))
        elif not self._has_passed_stop:
            return False
        with self._context.stopwatch.doing("starting"):
            self.restore()
        self.check_for_stop()
        return True

    def _begin_next_stage(self) -> None:
        context, progress = self._context, self.progress
        self.log.write()
        self.saving.finish_copy()  # The new optimizers may write to tensors of the old stage.
        with self._saving_on_failure(), context.stopwatch.doing("starting"):
            stage = transitions.start_next_stage(context, progress.stage, progress.stage_index + 1)
            self._enter(stage, is_new=True)
            gc.collect()  # Frees the old stage before the new optimizers allocate their state.
        if context.ranks.is_rank_zero:
            logger.info("Stage %d begins after step %d.", progress.stage_index, progress.step)

    def _enter(self, stage: ActiveStage, *, is_new: bool = False) -> None:
        if is_new:
            self._follower.follow(stage)
        experiment = self._experiment
        is_last = stage.index == len(experiment.stages) - 1
        self._stage_end = experiment.steps if is_last else experiment.stage_start(stage.index + 1)
        self.progress.stage, self.progress.stage_index = stage, stage.index
        self._cycle.attempt.facts = self._cycle.attempt.facts | {"stage": stage.index}
        self._context.stopwatch.note_stage()
        self.saving.begin_stage()
        self._hooks.follow(stage)
        if self._context.ranks.is_rank_zero:
            transitions.log_eval_modules(stage.model, stage.optimized)

    def _drop_stage(self) -> None:
        """Frees the model before another is built, since memory may hold only one."""
        if self.progress.has_stage:
            del self.progress.stage
            self._hooks.follow(None)
            self._follower.let_go()
            gc.collect()  # Optimizers and hooks hold the model in reference cycles.

    # Saving outside the interval, and ending

    @property
    def is_over(self) -> bool:
        """Whether the run has taken its last step or stopped early, and owes no evaluation."""
        has_ended = self.progress.step >= self._experiment.steps or self.stopper.reason is not None
        return has_ended and not self.progress.owes_evaluation

    def save_now(self) -> None:
        """Saves at the start, for a signal or a stop, or when asked. A fault rolls back first."""
        resumed = self._writer.resumed
        require(
            not resumed or resumed.is_resumable,
            f"{self._run} has ended at a checkpoint without its optimizers' state, so there is no "
            "whole state to save.",
        )
        while fault := self._loss_check.check() or self._weight_check.check():
            if not self.progress.step:
                raise DivergedError(f"The first weights are unusable: {fault.reason}.")
            self._roll_back(fault)
        if self.stopper.reason:
            self.log.write(is_last=True)
        self.saving.save({})

    def conclude(self) -> None:
        """Leaves this step saved and logged; and exported, if the run has stopped early here."""
        if self._writer.last_step != self.progress.step:
            self.save_now()
        if self.stopper.reason:
            self._exporting.export_last()
        self._cycle.wait(self.save_now)
        self.log.conclude()

    def close(self) -> None:
        """Closes the data, the scores' files and the log. `restore` opens them again."""
        if self.progress.has_stage:
            self.progress.stage.close()
        self.evaluation.close()
        self._cycle.log.close()

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """Saves if the user's code fails or is given up between two steps, where all is whole."""
        try:
            yield
        except (Exception, Interrupted):
            if self._context.ranks.size == 1:  # Other ranks may not have failed, and wouldn't join.
                with suppress(MilepostError):
                    self.save_now()
            raise
