"""Runs a study's trials, one at a time, beside any number of other workers.

A trial belongs to whoever holds its lock. One that is unfinished and unlocked has lost its worker,
and is resumed before any new one is begun. Each trial is a run under a `RunnerManager`, which a
`StudyTrial` connects to the study.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress

from milepost.checkpoint import Checkpoint, DirectoryView, ScoreName, writer_state
from milepost.errors import MilepostError, UsageError, suggest
from milepost.experiment.experiment import Experiment
from milepost.experiment.trial import Trial
from milepost.launch.job_processes import LateFailureError
from milepost.launch.manager import RunnerManager
from milepost.log import Logger
from milepost.run.directory import TRIAL_STOPPED, RunDirectory
from milepost.run.job_status import ending, read_status
from milepost.run.scores import ScoreHistory
from milepost.storage import Lock
from milepost.storage.heartbeat import Heartbeat, describe_process
from milepost.tuning.space import with_values
from milepost.tuning.study import Study
from milepost.tuning.study_directory import ENDED, TrialRecord
from milepost.tuning.study_plan import needed_jobs

logger = Logger(__name__)


class StudyWorker:
    """One of the processes that work on a study.

    With `skip_failed`, a trial that crashes is marked as skipped, and its error isn't raised.
    `while_running` gives a context to enter while a trial's jobs run, such as a progress bar.
    """

    def __init__(
        self,
        study: Study,
        *,
        skip_failed: bool = False,
        while_running: Callable[[RunDirectory], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._study, self._directory = study, study.directory
        self._skip_failed, self._while_running = skip_failed, while_running
        self._deferred: dict[int, LateFailureError] = {}
        """The trials that are trained, but whose sidecars have failed."""

    def work(self) -> None:
        """Runs trials until all have ended. It waits for other workers' too, in case they die.

        A trial whose sidecar fails after its first score stays unfinished. Its error is raised at
        the end, so that it costs the other trials nothing.
        """
        awaited: list[int] = []
        while True:
            if any(map(self._try_trial, self._unfinished())) or self._study.add_trial():
                continue
            if not (unfinished := self._unfinished()):
                break
            if unfinished != awaited:
                awaited = unfinished
                logger.info("Waiting for other workers: trial %s.", ", ".join(map(str, awaited)))
            time.sleep(5 * self._directory.root.poll_seconds)
        self._study.repair_trial_files()
        if left := [self._deferred[n] for n in self._study.unfinished() if n in self._deferred]:
            left[-1].args = ("\n".join(map(str, left)),)
            raise left[-1]

    def _unfinished(self) -> list[int]:
        return [number for number in self._study.unfinished() if number not in self._deferred]

    def _try_trial(self, number: int) -> bool:
        """Runs the trial to its end, or returns False if another worker has it."""
        # This only saves time: on an object store, failing to get a lock takes seconds.
        if self._directory.read_trial(number).state == "running":
            return False
        lock = self._directory.lock(f"trial-{number:04d}")
        if not lock.acquire():
            return False
        try:
            if number in self._study.unfinished():
                self._finish_trial(number, lock)
        except LateFailureError as error:
            self._deferred[number] = error
        finally:
            lock.release()
        return True

    def _finish_trial(self, number: int, lock: Lock) -> None:
        """Writes the outcome to its file before telling Optuna, so that a kill can't lose it."""
        record = self._directory.read_trial(number)
        if record.state not in ENDED:
            verb = "begins" if record.state == "unknown" else "resumes"
            record = TrialRecord(number, self._study.draw(number))
            values = " ".join(f"{key}={word}" for key, word in record.params.items())
            logger.info("Trial %d %s: %s", number, verb, values)
            self._run_and_record(record)
        lock.check()
        self._study.end(record)
        score = "" if record.value is None else f", {self._study.plan.metric} {record.value:.6g}"
        reason = f" ({record.reason})" if record.reason else ""
        logger.info("Trial %d is %s%s%s.", number, record.state, score, reason)

    def _run_and_record(self, record: TrialRecord) -> None:
        run = self._directory.run(record.number)
        run.root.make_folder()
        file = self._directory.trial_file(record.number)
        heartbeat = Heartbeat(file, lambda: dataclasses.asdict(record))
        heartbeat.start()
        try:
            record.state, record.reason = self._run(run, record)
        except BaseException as error:
            record.state, record.reason = ending(error)
            if not isinstance(error, MilepostError) or isinstance(error, UnknownMetricError):
                raise
            if not self._skip_failed:
                error.args = (
                    f"Trial {record.number}: {error}\nThe same command tries it again. With "
                    "--skip-failed, the study continues without the trials that fail.",
                )
                raise
            record.state = "skipped"
        finally:
            heartbeat.stop()
            # A failure to record the trial's error mustn't hide it.
            with nullcontext() if record.state in ENDED else suppress(OSError):
                heartbeat.beat(durable=True)

    def _run(self, run: RunDirectory, record: TrialRecord) -> tuple[str, str]:
        trial = StudyTrial(self._study, record)
        try:
            manager = RunnerManager(self._study.plan.experiment, run.root, trial=trial)
        except UsageError as error:  # Each value was checked, but not every combination.
            return "infeasible", str(error)
        _wait_for_old_trainer(run)
        with self._while_running(run):
            manager.start(needed_jobs(manager.experiment))
        return trial.outcome(manager.experiment.steps)


def _wait_for_old_trainer(run: RunDirectory) -> None:
    """Waits for a dead worker's trainer to end, which other machines take a minute to see."""
    announced = False
    while writer_state(status := DirectoryView(run.train).writer()) == "running":
        if not announced:
            announced = True
            logger.info("Waiting for %s to leave %s.", describe_process(dict(status)), run)
        time.sleep(run.root.poll_seconds)


class UnknownMetricError(UsageError):
    """The reporting job doesn't give the study's metric, so no trial could be ranked."""


class StudyTrial(Trial):
    """The `Trial` through which a study sets one run's values, and hears its scores.

    It updates `record` in memory, and the worker's heartbeat writes that to `trial.json`.
    """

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
                f"{suggest(self._metric, metrics)} Name one with --metric, and the study continues."
            )
        if step == 0:  # Untrained weights say nothing of the trial's values.
            return False
        self._scores[step] = metrics[self._metric]
        self._record.update_best(self._scores, self._study.plan.mode)
        return self._study.report(self._record.number, step, metrics[self._metric])

    def report_done(self, infeasible: bool, reason: str) -> None:
        self._infeasible = reason if infeasible else None

    def outcome(self, steps: int) -> tuple[str, str]:
        """Returns the ended trial's state and the reason. `steps` is the run's full length.

        They come from the run's files, which outlast a worker.
        """
        self._scores = ScoreHistory(self._run.sidecar(self._job)).of(self._metric)
        self._record.update_best(self._scores, self._study.plan.mode)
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
