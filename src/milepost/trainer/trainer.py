"""Trains an experiment in a run directory, and resumes it by itself."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import (
    ExitStack,
    closing,
    contextmanager,
    suppress,
)
from functools import partial
from types import TracebackType
from typing import Any, Self

import torch
from torch import nn

from milepost.checkpoint import Checkpoint, CheckpointMetrics, Outcome, folder_name
from milepost.data.rng import RNG
from milepost.errors import require, require_count
from milepost.evaluation.scorer import GivenUp
from milepost.experiment import ranking
from milepost.experiment.config import provenance, run_record
from milepost.experiment.context import entered
from milepost.experiment.experiment import Experiment
from milepost.experiment.trial import Trial, is_infeasible
from milepost.export.best_pretrained import rehearse
from milepost.lifecycle.life_cycle import LifeCycle, is_clean_exit
from milepost.lifecycle.stopwatch import Activity
from milepost.lifecycle.writer_registry import take_over_from_idle
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.run.job_status import ending
from milepost.run.mirrored_run import run_to_resume
from milepost.runtime.allowances import Allowances
from milepost.runtime.check_orders import stand_in_for
from milepost.runtime.distributed import Ranks
from milepost.storage import Place
from milepost.tensors import modes, wrappers
from milepost.trainer import setup, startup
from milepost.trainer.duties.reporting import Hook
from milepost.trainer.loop import Loop
from milepost.trainer.setup import TrainerContext

logger = Logger(__name__)


class Trainer:
    """Trains an experiment, from the newest checkpoint in its run directory if there is one.

    Use it in a `with` block, which saves on a clean exit.

    Args:
        experiment: What to train, and how.
        run_dir: A path or a URL, for the checkpoints, the logs and the scores.
        trial: The tuning trial to report to, which may stop the run.
        hooks: Functions that are called with each step's `StepResult`.
        listeners: As for a `Checkpointer`.
        allow_change: What may differ from the run that is resumed: a parameter, or `"optimizer"`,
            `"schedule"`, `"data"` or `"code"` for an edit that no parameter shows.
        take_over: Whether to close an idle writer of this process that has the directory.

    Raises:
        LockedError: Another writer has the directory.
        MismatchError: The run was trained with other parameters, or its checkpoint doesn't fit.
    """

    def __init__(
        self,
        experiment: Experiment,
        run_dir: Place,
        *,
        trial: Trial | None = None,
        hooks: Iterable[Hook] = (),
        listeners: Iterable[object] = (),
        allow_change: Collection[str] = (),
        take_over: bool = False,
    ) -> None:
        require(not callable(hooks), "hooks must be a list of functions.")
        if stand_in := stand_in_for(run_dir):
            run_dir, experiment = stand_in, provenance.kept_local(experiment)
        run = RunDirectory(run_dir)
        if take_over:
            take_over_from_idle(run.train)
        # A command has applied the recorded overrides already.
        recorded_in = run if experiment.origin else run_to_resume(run, experiment.mirror)
        self.experiment = experiment = run_record.with_recorded_overrides(
            experiment, recorded_in, trial, allow_change
        )
        self._cycle = cycle = LifeCycle(run, "Trainer", experiment.stall_timeout)
        cycle.watch_for_stalls(at_once=bool(experiment.origin))
        try:
            self._start(run, trial, hooks, listeners, allow_change)
        except BaseException as error:
            setup.note_ending(error)
            cycle.watch.close()
            raise
        cycle.stopwatch.switch("idle")

    def _start(
        self,
        run: RunDirectory,
        trial: Trial | None,
        hooks: Iterable[Hook],
        listeners: Iterable[object],
        allow_change: Collection[str],
    ) -> None:
        cycle, job = self._cycle, setup.set_up_process(self.experiment)
        cycle.watch.meet_ranks()
        ranks = cycle.resources.enter_context(closing(Ranks(shares=job.world_size)))
        self.experiment = experiment = setup.with_epoch_length(self.experiment, job, ranks)
        ranks.on_rank_zero(lambda: ranking.check_jobs(experiment, run, has_trial=bool(trial)))
        ranks.on_rank_zero(lambda: startup.refuse_misplaced_checkpoint(run, experiment))
        if experiment.mirror:
            startup.require_same_parameters(experiment, ranks)
        plan_record = partial(
            run_record.plan_record,
            experiment=experiment,
            threads=torch.get_num_threads(),
            world_size=ranks.size,
            allow_change=allow_change,
        )
        record = ranks.on_rank_zero(lambda: plan_record(run_to_resume(run, experiment.mirror)))
        self._threads: int = record["threads"]
        self._generators: dict[str, Any] | None = None
        """The training's random generators, kept here while the caller's code runs."""
        self._in_evaluation_mode: set[nn.Module] | None = None
        """The modules that the training left in evaluation mode, for the same span."""
        self._is_active = False
        self._is_mid_step = False
        """Whether `train` may have left a step half done. Such a state must never be saved."""
        params_before = (
            startup.recorded_params(run) if experiment.mirror and ranks.is_rank_zero else {}
        )
        allowances = Allowances.of(allow_change, experiment.exact, has_flags=True)
        cycle.open(
            self,
            every=None if experiment.save.epochs else experiment.save,
            log=experiment.log,
            allowances=allowances,
            listeners=listeners,
            leave=self.close,
            keep=experiment.retention,
            overlap=experiment.overlap,
            memory=experiment.save_memory,
            mirror=experiment.mirror,
            look_back=experiment.divergence.rollbacks * experiment.divergence.skip_steps,
        )
        own_trial = trial if ranks.is_rank_zero else None
        self._context = TrainerContext(
            experiment,
            job,
            ranks,
            cycle.stopwatch,
            allowances,
            own_trial,
            cycle.exactness.note_batch,
        )
        cycle.writer.checks_metric = False  # The scoring does, and it knows of stages.
        cycle.attempt.facts = {"steps": experiment.steps, "stages": len(experiment.stages)}
        try:
            if experiment.mirror:  # It may have answered only now.
                ranks.on_rank_zero(lambda: startup.warn_of_fetched_params(run, params_before))
                record = ranks.on_rank_zero(lambda: plan_record(run))
                self._threads = record["threads"]
            ranks.on_rank_zero(lambda: startup.begin_attempt(cycle, record, experiment))
            self._loop = Loop(self._context, cycle, hooks)
            with self._active("starting"):
                self._loop.refuse_edited_code()
                resumed = self._loop.restore()
                step = self.step if resumed else None
                ranks.on_rank_zero(lambda: startup.record_start(run, record, step))
                if not resumed:
                    self._loop.save_now()
                if experiment.export.pretrained and self.step < experiment.steps:
                    self._rehearse_export()
            cycle.start_trackers()
        except BaseException as error:
            self._shut_down(error)
            raise

    @property
    def step(self) -> int:
        """How many steps the run has taken."""
        return self._loop.progress.step

    @property
    def stage(self) -> int:
        """The stage of the last step. The next one begins with its first step."""
        return self._loop.progress.stage_index

    @property
    def is_last_stage(self) -> bool:
        """Whether `stage` is the experiment's last."""
        return self.stage == len(self.experiment.stages) - 1

    @property
    def model(self) -> nn.Module:
        """The present stage's model. A roll-back or a new stage replaces it."""
        return self._loop.progress.stage.model

    @property
    def optimizer(self) -> Any:
        """The optimizer that the task built. For a MultiTask, a dict of them by task."""
        stage = self._loop.progress.stage
        return stage.by_task({name: x.optimization.built for name, x in stage.learners.items()})

    @property
    def train_data(self) -> Any:
        """A copy of the training data, so that looking into it doesn't move the position."""
        stage = self._loop.progress.stage
        return stage.by_task({name: x.data.copy() for name, x in stage.learners.items()})

    @property
    def checkpoint_metrics(self) -> CheckpointMetrics:
        """How long the saves and restores have taken, and how large the checkpoints were."""
        return self._cycle.writer.metrics

    def train(self, steps: int | None = None) -> dict[str, float]:
        """Takes `steps` more steps, or all that are left.

        Returns:
            The metrics' means over the last logging interval.

        Raises:
            Interrupted: SIGTERM, SIGINT, SIGHUP or SIGUSR1 has come, and the step is saved.
            DivergedError: The loss or the weights aren't finite, and no roll-back is left.
        """
        require_count("steps", steps, least=0, optional=True)
        require(not self._is_active, "train can't be called from a hook.")
        loop, end = self._loop, self.experiment.steps
        with self._active("steps"), self._interruptible():
            last_step = end if steps is None else min(end, loop.progress.step + steps)
            self._is_mid_step = True
            loop.run(last_step)
            if loop.is_over:
                loop.conclude()
            self._is_mid_step = False
        return _with_loss_named(self._cycle.attempt.metrics, "training_loss")

    def evaluate(self, steps: int | None = None, split: str = "dev") -> dict[str, float]:
        """Scores the weights now, over at most `steps` batches, and changes no later training."""
        require_count("steps", steps, optional=True)
        scores: dict[str, float] = {}
        with self._active("evaluating"), self._interruptible(), suppress(GivenUp):
            self._loop.saving.finish_copy()
            scores = self._loop.evaluation.score(split, steps)
        return _with_loss_named(scores, "validation_loss")

    def save(self) -> Checkpoint:
        """Saves this step, and returns the checkpoint once it is durable."""
        with self._active("saving"):
            self._loop.save_now()
            self._cycle.wait(self._loop.save_now)
            return self._loop.saving.latest()

    def close(self) -> None:
        """Saves this step, unless it was left half done, and frees the directory."""
        if self._cycle.is_closed:
            return
        try:
            if not self._is_mid_step:
                with self._active("saving"), self._interruptible():
                    # Jobs that follow the run need to know whether it has ended or only paused.
                    self._loop.check_for_stop()
                    self._loop.go_back_to_stop()
                    self._loop.conclude()
        except BaseException as error:
            self._shut_down(error)
            raise
        self._shut_down(None)
        self._loop.evaluation.complete_events()

    def __enter__(self) -> Self:
        self._cycle.registration.__enter__()
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._cycle.registration.__exit__()
        if error is None or is_clean_exit(error):
            self.close()
        elif not self._cycle.is_closed:
            self._shut_down(error)

    def _restore_modes(self) -> None:
        """Undoes any `eval()` that the caller has called on the model or an optimizer."""
        if self._in_evaluation_mode is not None:
            if not self.model.training:
                modes.switch(self.model, self._in_evaluation_mode)
            modes.train_optimizers(self._loop.progress.stage.optimizers)
        self._in_evaluation_mode = None  # Or a roll-back couldn't free the model.

    def _note_modes(self) -> None:
        if self._loop.progress.has_stage:
            self._in_evaluation_mode = modes.in_evaluation_mode(self.model)

    def _rehearse_export(self) -> None:
        """From this step's checkpoint, which has any warm start, and whole weights on any rank."""
        self._cycle.writer.wait()
        optimized = self._loop.progress.stage.optimized
        named = wrappers.named_parameters(self.model)
        names = {name for name, p in named.items() if p.requires_grad and p in optimized}
        start = self._cycle.run.train / folder_name(self.step)
        self._context.ranks.on_rank_zero(
            lambda: rehearse(self.experiment, Checkpoint(start), names)
        )

    @contextmanager
    def _active(self, activity: Activity) -> Iterator[None]:
        """Wraps each public call: swaps in the training's random generators and settings.

        So nothing that the caller does between two calls changes the result. A call from a hook
        finds them in place already.
        """
        self._cycle.registration.require_not_taken()
        require(not self._cycle.is_closed, "This Trainer is closed.")
        if self._is_active:
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(self._cycle.registration)
            stack.enter_context(self._context.stopwatch.doing(activity))
            self._cycle.watch.forget_signals()
            stack.enter_context(self._cycle.watch.hearing_signals())
            stack.enter_context(entered(self._context.job))
            stack.enter_context(setup.numerics(self._threads, self.experiment.deterministic))
            generators = RNG()
            stack.callback(generators.load_state_dict, generators.state_dict())
            if self._generators:
                generators.load_state_dict(self._generators)
            stack.callback(lambda: setattr(self, "_generators", generators.state_dict()))
            stack.callback(setattr, self, "_is_active", False)
            # The caller may write to the weights next.
            stack.callback(self._loop.saving.finish_copy)
            stack.callback(self._note_modes)
            self._restore_modes()
            self._is_active = True
            if self._is_mid_step:
                logger.notice("A step failed midway, so training goes back to its last checkpoint.")
                self._loop.restore()
                self._is_mid_step = False
            yield

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Defers a stop signal to the block's end, and then saves and raises `Interrupted`."""
        cycle = self._cycle
        if cycle.is_listening:
            # This call comes from a hook. The loop handles the signal once the step is over.
            with cycle.signals.withheld():
                yield
            return
        cycle.listen()
        try:
            yield
            if number := cycle.stop_signal():
                self._loop.conclude()
                cycle.stop(number)
        finally:
            cycle.stop_listening()

    def _shut_down(self, error: BaseException | None) -> None:
        """Records how the run ended and frees everything, without saving."""
        setup.note_ending(error)
        loop: Loop | None = getattr(self, "_loop", None)
        state: Outcome = "stopped"
        reason = "its program left it before the end"
        if loop and loop.is_over and not self._is_mid_step and not isinstance(error, Exception):
            state, reason = "finished", loop.stopper.reason or ""
        elif error:
            state, reason = ending(error)
        self._cycle.close(state, reason, error, first=loop.close if loop else None)
        trial = self._context.trial
        if trial and (state == "finished" or is_infeasible(error)):
            trial.report_done(state != "finished", reason)


def _with_loss_named(metrics: dict[str, float], loss_name: str) -> dict[str, float]:
    return {loss_name if name == "loss" else name: value for name, value in metrics.items()}
