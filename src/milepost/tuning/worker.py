"""Runs a study's trials, one at a time, beside any number of other workers.

A trial belongs to whoever holds its lock. One that is unfinished and unlocked has lost its worker,
and is taken up before any new one is begun.
"""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress

from milepost.checkpoint import DirectoryView, writer_state
from milepost.errors import MilepostError, UsageError
from milepost.launch.job_processes import LateFailureError
from milepost.launch.manager import RunnerManager
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.run.job_status import ending
from milepost.storage import Lock
from milepost.storage.heartbeat import Heartbeat, describe_process
from milepost.tuning.study import Study
from milepost.tuning.study_directory import ENDED, TrialRecord
from milepost.tuning.study_plan import needed_jobs
from milepost.tuning.study_trial import StudyTrial, UnknownMetricError

logger = Logger(__name__)


class StudyWorker:
    """`watching` is entered while a trial's jobs run."""

    def __init__(
        self,
        study: Study,
        *,
        skip_failed: bool = False,
        watching: Callable[[RunDirectory], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self._study, self._directory = study, study.directory
        self._skip_failed, self._watching = skip_failed, watching
        self._put_off: dict[int, LateFailureError] = {}
        """The trials that are trained, but whose sidecars have failed."""

    def work(self) -> None:
        """Returns when every trial has ended, so that it can stand in for a worker that dies.

        A trial whose sidecar fails after its first score stays unfinished. Its error is raised at
        the end, so that it costs the other trials nothing.
        """
        awaited: list[int] = []
        while True:
            if any(map(self._take, self._unfinished())) or self._study.add_trial():
                continue
            if not (unfinished := self._unfinished()):
                break
            if unfinished != awaited:
                awaited = unfinished
                logger.info("Waiting for other workers: trial %s.", ", ".join(map(str, awaited)))
            time.sleep(5 * self._directory.root.poll_seconds)
        self._study.mend_trials()
        if left := [self._put_off[n] for n in self._study.unfinished() if n in self._put_off]:
            left[-1].args = ("\n".join(map(str, left)),)
            raise left[-1]

    def _unfinished(self) -> list[int]:
        return [number for number in self._study.unfinished() if number not in self._put_off]

    def _take(self, number: int) -> bool:
        """Runs the trial to its end. False where another worker has it."""
        # This only saves time: on an object store, failing to get a lock takes seconds.
        if self._directory.read_trial(number).state == "running":
            return False
        lock = self._directory.lock(f"trial-{number:04d}")
        if not lock.acquire():
            return False
        try:
            if number in self._study.unfinished():
                self._finish(number, lock)
        except LateFailureError as error:
            self._put_off[number] = error
        finally:
            lock.release()
        return True

    def _finish(self, number: int, lock: Lock) -> None:
        """Writes the outcome to its file before telling Optuna, so that a kill can't lose it."""
        record = self._directory.read_trial(number)
        if record.state not in ENDED:
            verb = "begins" if record.state == "unknown" else "goes on"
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
                    "--skip-failed, the study goes on without the trials that fail.",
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
        with self._watching(run):
            manager.start(needed_jobs(manager.experiment))
        return trial.conclude(manager.experiment.steps)


def _wait_for_old_trainer(run: RunDirectory) -> None:
    """A dead worker's trainer ends a moment later. Other machines take a minute to see that."""
    announced = False
    while writer_state(status := DirectoryView(run.train).writer()) == "running":
        if not announced:
            announced = True
            logger.info("Waiting for %s to leave %s.", describe_process(dict(status)), run)
        time.sleep(run.root.poll_seconds)
