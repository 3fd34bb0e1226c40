"""The `Trial` through which a study sets one run's values, and hears its scores."""

from __future__ import annotations

from collections.abc import Mapping

from milepost.checkpoint import Checkpoint, DirectoryView, ScoreName
from milepost.errors import UsageError, suggest
from milepost.experiment.experiment import Experiment
from milepost.experiment.trial import Trial
from milepost.run.directory import TRIAL_STOPPED
from milepost.run.job_status import read_status
from milepost.run.scores import ScoreHistory
from milepost.tuning.space import with_values
from milepost.tuning.study import Study
from milepost.tuning.study_directory import TrialRecord


class UnknownMetricError(UsageError):
    """The reporting job doesn't give the study's metric, so no trial could be ranked."""


class StudyTrial(Trial):
    """Updates `record` in memory. The worker's heartbeat writes it to `trial.json`."""

    def __init__(self, study: Study, record: TrialRecord) -> None:
        self._study, self._record = study, record
        self._run = study.directory.run(record.number)
        self._job, self._metric = ScoreName.parse(study.plan.metric)
        self._scores: dict[int, float] = {}
        self._infeasible: str | None = None
        self.name = self._run.root.name

    def override(self, experiment: Experiment) -> Experiment:
        return with_values(experiment, self._record.params)

    def report_eval(
        self, step: int, metrics: Mapping[str, float], checkpoint: Checkpoint | None
    ) -> bool:
        if self._metric not in metrics:
            raise UnknownMetricError(
                f"{self._job} has no score {self._metric}, only {', '.join(metrics)}."
                f"{suggest(self._metric, metrics)} Name one with --metric, and the study goes on."
            )
        if step == 0:  # Untrained weights say nothing of the trial's values.
            return False
        self._scores[step] = metrics[self._metric]
        self._record.note_best(self._scores, self._study.plan.mode)
        return self._study.report(self._record.number, step, metrics[self._metric])

    def report_done(self, infeasible: bool, reason: str) -> None:
        self._infeasible = reason if infeasible else None

    def conclude(self, steps: int) -> tuple[str, str]:
        """The state and the reason. They come from the run's files, which outlast a worker."""
        self._scores = ScoreHistory(self._run.sidecar(self._job)).of(self._metric)
        self._record.note_best(self._scores, self._study.plan.mode)
        if self._infeasible is not None:
            return "infeasible", self._infeasible
        status = read_status(self._run, "trainer") or {}
        reason = status.get("reason", self._run.stop_reason(steps) or "")
        step = status.get("step", DirectoryView(self._run.train).newest_step() or 0)
        # A trial that was asked to stop, but had taken all its steps by then, isn't pruned.
        if step < steps and reason == TRIAL_STOPPED:
            return "pruned", f"stopped at step {step}"
        if self._record.value is None:
            return "infeasible", f"{self._study.plan.metric} never had a finite value"
        return "complete", reason if step < steps else ""
