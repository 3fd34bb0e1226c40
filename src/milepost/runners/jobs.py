"""Which jobs a run has, and how each one runs in this process."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from milepost.checkpoint import Checkpoint
from milepost.experiment.experiment import Experiment
from milepost.experiment.trial import Trial
from milepost.run.directory import Job, RunDirectory
from milepost.runners.controller import run_controller
from milepost.sidecar.job import run_sidecar, sidecar_names
from milepost.training.trainer import Trainer


def default_jobs(experiment: Experiment) -> list[str]:
    return ["controller", "trainer", *sidecar_names(experiment)]


def run_job(
    experiment: Experiment,
    run: RunDirectory,
    job: Job,
    trial: Trial | None = None,
    allow_change: Collection[str] = (),
    **sidecar_options: Any,
) -> None:
    """`experiment` has the trial's overrides already."""
    if job.kind == "controller":
        run_controller(experiment, run)
    elif job.kind == "trainer":
        reports = _AlreadyOverridden(trial) if trial else None
        with Trainer(experiment, run.root, trial=reports, allow_change=allow_change) as trainer:
            trainer.train()
    else:
        run_sidecar(experiment, run, job, trial=trial, **sidecar_options)


class _AlreadyOverridden(Trial):
    """Forwards all but `override`, so that the trainer doesn't apply the overrides twice."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial

    def should_stop(self) -> bool:
        return self._trial.should_stop()

    def report_train(self, step: int, metrics: Mapping[str, float]) -> bool | None:
        return self._trial.report_train(step, metrics)

    def report_eval(
        self, step: int, metrics: Mapping[str, float], checkpoint: Checkpoint | None
    ) -> bool | None:
        return self._trial.report_eval(step, metrics, checkpoint)

    def report_done(self, infeasible: bool, reason: str) -> None:
        self._trial.report_done(infeasible, reason)
