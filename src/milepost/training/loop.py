"""The training loop."""

from __future__ import annotations

import gc
import itertools
import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from milepost.building.builders import PROGRESS
from milepost.checkpoint import Checkpoint
from milepost.config import params
from milepost.config.changes import learning_params
from milepost.data import seeding
from milepost.data.seeding import RNG
from milepost.errors import DivergedError, MilepostError
from milepost.experiment.trial import Trial
from milepost.run.directory import RunDirectory
from milepost.scoring.evaluation import GivenUp
from milepost.training.duties.divergence import Fault, Guard
from milepost.training.duties.evaluating import InlineEvaluation
from milepost.training.duties.reporting import Hook, Reporter
from milepost.training.duties.rollback import Rollbacks
from milepost.training.duties.stopping import Stopper
from milepost.training.saver import RunSaver
from milepost.training.setup import TrainerContext
from milepost.training.stage import transitions
from milepost.training.stage.active import ActiveStage
from milepost.training.stage.resumption import Resumption

logger = logging.getLogger(__name__)


class Loop:
    stage: ActiveStage

    def __init__(
        self,
        run: RunDirectory,
        context: TrainerContext,
        saver: RunSaver,
        trial: Trial | None,
        hooks: Iterable[Hook],
    ) -> None:
        self.step = 0
        self.stage_index = 0
        self.steps_taken = 0
        self.stopper = Stopper(run, context.experiment, trial, context.ranks)
        self.reporter = Reporter(run.train, hooks, context.ranks)
        self.in_place = InlineEvaluation(run, context, self.stopper.signals)
        self._run, self._context, self._saver = run, context, saver
        self._experiment = context.experiment
        self._trial, self._device = trial, context.job.device
        self._rollbacks = Rollbacks(run, context.experiment, context.ranks)
        self._params = learning_params(params.flatten(context.experiment))
        self._draws = 0
        self._is_warm = self._is_unscored = False

    @property
    def is_over(self) -> bool:
        has_ended = self.step >= self._experiment.steps or self.stopper.reason is not None
        return has_ended and not self._is_unscored

    def run(self, last_step: int) -> None:
        if self._is_unscored:
            self._save(self._evaluate())
        self.reporter.restart_clock()
        while self.step < last_step and not self.stopper.should_stop(self.step):
            if fault := self._advance(last_step):
                self._roll_back(fault)

    def _advance(self, last_step: int) -> Fault | None:
        if self.step >= self._stage_end:
            self._next_stage()
        stage, step, task = self.stage, self.step + 1, self._next_draw()
        outcome = stage.take_step(task)
        self.step, self.steps_taken = step, self.steps_taken + 1

        is_last = step == self._experiment.steps
        logs = step == last_step or step % self._experiment.log.every_steps == 0
        evaluates = self.in_place.evaluation_is_due(step, is_last)
        exports = self.in_place.export_is_due(step, stage, is_last)
        saves = is_last or self._saver.is_due(step) or (evaluates and self._ranks_by_score)
        publishes = saves or exports or evaluates
        fault = self._guard.observe(
            step, self._draws, (stage.index, task), outcome.metrics, now=logs or publishes
        )
        if fault:
            return fault
        self.reporter.notify(step, stage.index, task, outcome)
        if publishes and (fault := self._check_weights()):
            return fault
        if stage.proof.is_due():
            self._saver.finish_copy()
            with self._context.stopwatch.doing("starting"), seeding.isolated(device=self._device):
                stage.prove_resumable()
                transitions.warn_of_idle_modules(stage)

        if logs and not is_last:
            self.log()
        scores = self._evaluate() if evaluates else {}
        if exports:
            self._export()
        if saves:
            self._save(scores)
        elif not self._is_warm:
            self._warm()
        return None

    def restore(self) -> bool:
        """Comes up at the newest intact checkpoint; or afresh, and then returns False."""
        self._rollbacks.carry_out(self._saver)
        self.close()
        self._drop_stage()
        job = self._context.job
        self._guard = Guard(self._experiment.divergence, self._context.ranks, job.device)
        seeding.seed_all(seeding.derive(job.seed, "training", job.rank))
        attempts: list[Resumption] = []

        def state_for(checkpoint: Checkpoint) -> dict[str, Any]:
            if attempts:
                attempts.clear()
                gc.collect()  # One model at a time.
            attempts.append(Resumption(self._context, checkpoint, self._own_parts()))
            return attempts[0].parts

        self.step = self._saver.resume(state_for)
        progress: dict[str, Any] = (
            attempts[0].progress if attempts else {"draws": 0, "unscored": False}
        )
        self._draws, self._is_unscored = progress["draws"], progress["unscored"]
        if attempts:
            attempts[0].finish()
            self._enter(attempts[0].stage)
            self._saver.keep_for_rollback(self.step)
        else:
            self._enter(transitions.start_afresh(self._context, self._run.train))
        self.reporter.go_on_from(self.step)
        return self._saver.resumed is not None

    def save_now(self) -> None:
        """Saves off the interval: at the start, for a signal or a stop, or when asked."""
        while fault := self._guard.flush() or self._check_weights():
            if not self.step:
                raise DivergedError(f"The first weights are unusable: {fault.reason}.")
            self._roll_back(fault)
        self._save({})

    def conclude(self) -> None:
        """Leaves this step saved and logged, with what a run's last step is due."""
        if not self._saver.has_saved(self.step):
            self.save_now()
        if self.stopper.reason and self.in_place.export_is_due(self.step, self.stage, True):
            self._export()
        with self._context.stopwatch.doing("saving"):
            self._saver.wait()
        self.log()

    def log(self) -> None:
        means = self.reporter.log(self.step, self.stage.index, self._saver.metrics)
        if means and self._trial and self._trial.report_train(self.step, means):
            self.stopper.stop_for_trial()

    def close(self) -> None:
        if hasattr(self, "stage"):
            self.stage.close()
        self.reporter.close()

    def _drop_stage(self) -> None:
        """There may be room for only one model. Optimizers and hooks hold it in cycles."""
        if hasattr(self, "stage"):
            del self.stage
            self.reporter.follow(None)
            gc.collect()

    def _next_draw(self) -> str | None:
        """Moves past the data that roll-backs have ruled out, and returns whose turn it is."""
        self._draws += 1
        turns = map(self.stage.choose, itertools.count(self.step + 1))
        while self._draws in self._rollbacks.skipped:
            self.stage.learners[next(turns)].skip_step()
            self._draws += 1
        return self.stage.choose(self.step + 1)

    def _next_stage(self) -> None:
        self.log()
        self._saver.finish_copy()  # The new optimizers may write to tensors of the old stage.
        with self._saving_on_failure(), self._context.stopwatch.doing("starting"):
            self._enter(transitions.grow_into(self._context, self.stage, self.stage.index + 1))
            gc.collect()  # The old stage, before the new optimizers make their state.
        if self._context.ranks.is_first:
            logger.info("Stage %d begins after step %d.", self.stage.index, self.step)

    def _enter(self, stage: ActiveStage) -> None:
        experiment = self._experiment
        is_last = stage.index == len(experiment.stages) - 1
        self._stage_end = experiment.steps if is_last else experiment.stage_start(stage.index + 1)
        self._ranks_by_score = bool(experiment.retention.best)
        self.stage, self._is_warm = stage, False
        self.stage_index = stage.index
        self.reporter.follow(stage)
        if self._context.ranks.is_first:
            transitions.announce_modes(stage.model, stage.optimized)

    def _roll_back(self, fault: Fault) -> None:
        self._saver.wait()
        self._rollbacks.decide(fault)
        with self._context.stopwatch.doing("starting"):
            self.restore()
        self.stopper.forget_scores()

    def _check_weights(self) -> Fault | None:
        return self._guard.check_weights(self.step, self._draws, self.stage.model)

    def _own_parts(self) -> dict[str, Any]:
        guard = {"guard": self._guard.means} if self._experiment.divergence.spike else {}
        return {"rng": RNG(), **guard}

    def _state(self) -> dict[str, Any]:
        progress = {"draws": self._draws, "unscored": self._is_unscored, "params": self._params}
        parts = self.stage.parts_to_save() | self._own_parts()
        return parts | {PROGRESS: self.stage.notes() | progress}

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """For the user's code between two steps, whose failure needn't cost the steps before."""
        try:
            yield
        except Exception:
            if self._context.ranks.size == 1:  # Other ranks may not have failed, and wouldn't join.
                with suppress(MilepostError):
                    self.save_now()
            raise

    def _save(self, scores: dict[str, float]) -> None:
        with self._context.stopwatch.doing("saving"):
            self._saver.finish_copy()
            self.stage.proof.look_again(self.stage.model)
            self._saver.save(self.step, self._state(), scores)
            self._saver.keep_for_rollback(self.step)

    def _warm(self) -> None:
        """After a stage's first step, when the optimizers' state has its full size."""
        self._is_warm = True
        with self._context.stopwatch.doing("saving"):
            self._saver.warm(self._state())

    def _export(self) -> None:
        self._saver.finish_copy()  # Finding an optimizer's evaluation point moves the weights.
        with self._context.stopwatch.doing("saving"):
            self.in_place.export(self.step, self.stage)

    def _evaluate(self) -> dict[str, float]:
        """An evaluation that doesn't get through is owed, and is made when training goes on."""
        self._saver.finish_copy()
        self._is_unscored = True
        with self._saving_on_failure():
            try:
                scores = self.in_place.evaluate_and_publish(self.step, self.stage)
            except GivenUp:
                return {}
        self._is_unscored = False
        self.stopper.look_again()
        prefix = f"{self._experiment.reporting_job}/"
        reported = {k.removeprefix(prefix): v for k, v in scores.items() if k.startswith(prefix)}
        if reported and self._trial and self._trial.report_eval(self.step, reported, None):
            self.stopper.stop_for_trial()
        return scores
