"""The `RunnerManager`, which runs an experiment's jobs. `milepost run` and `tune` stand on it.

Jobs talk to each other only through the run directory. A trial stays in the manager's process, so a
`TrialReporter` reads the directory on its behalf.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from milepost.checkpoint import checkpoint_at, expect_writer, register_follower
from milepost.device import accelerator
from milepost.errors import DivergedError, Interrupted, require, require_count
from milepost.evaluation.sidecar_job import ranks_checkpoints
from milepost.experiment import ranking
from milepost.experiment.config import epoch_length, provenance, run_record
from milepost.experiment.early_stopping import EarlyStopping
from milepost.experiment.experiment import Experiment
from milepost.experiment.trial import Trial, is_infeasible
from milepost.export.checkpoint_choice import WhichCheckpoint
from milepost.export.export_job import run_export
from milepost.launch import cores
from milepost.launch.job_processes import (
    Failure,
    JobProcess,
    has_given_result,
    importable_origin,
    stop_all,
    supervise,
)
from milepost.launch.jobs import default_jobs, run_job
from milepost.run import mirrored_run
from milepost.run.directory import Job, RunDirectory, parse_job
from milepost.run.job_status import read_status
from milepost.run.metrics_log import numbers_of, read_metrics
from milepost.run.records import number
from milepost.run.scores import ScoreHistory, last_scored_step
from milepost.runtime import distributed
from milepost.runtime.check_orders import orders, stand_in_for
from milepost.runtime.signals import Signals
from milepost.storage import Place
from milepost.trackers import supervisor


class TrialReporter:
    """Reports new log rows and scores to the trial, and passes on its request to stop.

    After a restart it reports the whole history again, since the trial may have missed some.
    """

    def __init__(self, run: RunDirectory, experiment: Experiment, trial: Trial) -> None:
        self._run, self._steps, self._trial = run, experiment.steps, trial
        self._history = ScoreHistory(run.sidecar(experiment.reporting_job))
        self._scores: dict[int, dict[str, float]] = {}
        self._logged: set[tuple[int, float]] = set()
        self._stopped = False
        self._next_poll = 0.0

    def poll_if_due(self) -> None:
        """Polls less often as the history grows, so that reading it takes little of a core."""
        if (now := time.monotonic()) >= self._next_poll:
            self.poll()
            cost = time.monotonic() - now
            self._next_poll = now + max(2 * self._run.root.poll_seconds, 20 * cost)

    def poll(self) -> None:
        """Reports whatever is new, and asks the trainer to stop if the trial wants that."""
        wants_stop = [self._trial.should_stop()]
        for row in read_metrics(self._run.train):
            step, moment = row["step"], number(row, "time")
            if (step, moment) not in self._logged:
                self._logged.add((step, moment))
                wants_stop.append(bool(self._trial.report_train(step, numbers_of(row))))
        before, self._scores = self._scores, dict(self._history.read())
        for step, metrics in self._scores.items():
            if before.get(step) is not metrics:
                checkpoint = checkpoint_at(self._run.train, step)
                wants_stop.append(bool(self._trial.report_eval(step, metrics, checkpoint)))
        if any(wants_stop) and not self._stopped:
            self._stopped = True
            self._run.request_stop(self._steps)


class RunnerManager:
    """Runs an experiment's jobs: one in this process, or several side by side in their own.

    The jobs are `controller`, `trainer`, `eval_<split>` and `decoder_<split>`. The attribute
    `experiment` has the run's recorded overrides, or the trial's.

    Args:
        experiment: What to run. For `start`, other processes must be able to import it.
        run_dir: The run's directory, as a path or a URL. A run that is there is resumed.
        trial: A tuner's `Trial`, which overrides parameters, hears of progress and may stop the
            run. Divergence and running out of memory are then reported to it, and not raised.
        allow_change: The parameters, such as "task.lr", that may differ from those that the run was
            trained with.
    """

    def __init__(
        self,
        experiment: Experiment,
        run_dir: Place,
        *,
        trial: Trial | None = None,
        allow_change: Collection[str] = (),
    ) -> None:
        if stand_in := stand_in_for(run_dir):
            run_dir, experiment = stand_in, provenance.kept_local(experiment)
        self._run, self._trial, self._allow_change = RunDirectory(run_dir), trial, allow_change
        is_settled = experiment.origin or mirrored_run.is_mirror(self._run, experiment.mirror)
        recorded_in = (
            self._run if is_settled else mirrored_run.run_to_resume(self._run, experiment.mirror)
        )
        self.experiment = run_record.experiment_to_run(experiment, recorded_in, trial, allow_change)

    def run(
        self,
        job: str,
        once: bool = False,
        *,
        all_checkpoints: bool = False,
        checkpoint: WhichCheckpoint | None = None,
        strict: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Runs one job to its end in this process. All the options are for sidecars.

        Args:
            job: The job's name, such as "trainer" or "eval_dev".
            once: Whether to return after the checkpoints that are there now, and not follow the run
                until it has ended.
            all_checkpoints: Whether to take every checkpoint, oldest first, and not only the
                newest.
            checkpoint: The only checkpoint to take: "newest", "best", a step or a path.
            strict: Whether finding no new checkpoint is an error.
            timeout: How many seconds to wait for a checkpoint before failing. None is no limit.

        Raises:
            UsageError: There is no such job, or the parameters don't fit the run.
            MilepostError: The job failed. An error of the experiment's own code is raised as it is.
        """
        try:
            run_job(
                self.experiment,
                self._run,
                parse_job(job),
                self._trial,
                self._allow_change,
                once=once,
                all_checkpoints=all_checkpoints,
                checkpoint=checkpoint,
                strict=strict,
                timeout=timeout,
            )
        except Exception as error:
            if not (self._trial and job == "trainer" and is_infeasible(error)):
                raise

    def start(self, jobs: Iterable[str] | str | None = None, *, restarts: int = 0) -> None:
        """Runs jobs side by side, in processes that never outlive this one, and waits for them.

        Evaluators score every checkpoint, and decoders the newest. When the trainer fails for good,
        or another job before its first result, the rest are stopped in good order. After any other
        failure they continue to their end. Either way, the error is then raised.

        Args:
            jobs: The jobs' names, as a list or with commas between. By default, the controller, the
                trainer and each of the experiment's sidecars.
            restarts: How many times to start each job again if it crashes, is killed or stalls.

        Raises:
            UsageError: A job is unknown, other processes can't import the experiment, the
                parameters don't fit the run, or this process was started by torchrun.
            MilepostError: A job failed. The message names it.
            Interrupted: A signal stopped the jobs, after the trainer had saved.
        """
        require_count("restarts", restarts, least=0)
        chosen = self._choose_jobs(jobs)
        trains = any(job.kind == "trainer" for job in chosen)
        if trains and orders():  # A check follows the trainer alone, and kills it.
            self.run("trainer")
            return
        source, threads = importable_origin(self.experiment), self._prepare(chosen, trains)
        sidecars = sum(job.kind in ("eval", "decoder") for job in chosen)
        spare_threads = cores.sidecar_threads(threads if trains else 0, sidecars)
        reporter = TrialReporter(self._run, self.experiment, self._trial) if self._trial else None
        signals = Signals()

        def run_all(jobs: list[Job], once: bool = False) -> Failure | None:
            processes: list[JobProcess] = []
            try:
                for job in jobs:
                    options: dict[str, Any] = {"all_checkpoints": job.kind == "eval", "once": once}
                    if job.kind == "trainer":
                        options = {"allow_change": list(self._allow_change)}
                    own_threads = threads if job.kind == "trainer" else spare_threads
                    processes.append(JobProcess(self._run, source, job, own_threads, options))
                poll = reporter.poll_if_due if reporter else None
                is_dispensable = partial(has_given_result, self._run, self.experiment)
                return supervise(processes, signals, poll, restarts, is_dispensable)
            finally:
                stop_all(processes)

        with supervisor.Trackers() as trackers:
            with signals.caught():
                trackers.start(self._run, self.experiment.log.to)
                failure = run_all(chosen)
                if self.experiment.stops_by_sidecar:
                    failure = self._complete_early_stop(chosen, failure, run_all)
            trackers.close(failure.error if failure else None)
        if reporter:
            reporter.poll()
        self._report_or_raise(failure, trains)

    def export(
        self,
        *,
        checkpoint: WhichCheckpoint = "newest",
        signatures: Iterable[str] | str | None = None,
        formats: Iterable[str] | str | None = None,
        output: Place | None = None,
    ) -> list[Path | str]:
        """Writes a checkpoint's model as inference programs and plain weights.

        Args:
            checkpoint: "newest", "best", a step or a path.
            signatures: Which of the task's signatures to export. By default, all.
            formats: Some of "weights", "portable", "accel", "onnx" and "pretrained". By default,
                all but the last.
            output: The folder to write to, in place of the run's `inference_graphs/`.

        Returns:
            The path or URL of each file that was written.

        Raises:
            UsageError: A format or a signature is unknown.
            MilepostError: The checkpoint can't be used, or the model can't be exported.
        """
        paths = run_export(
            self.experiment,
            self._run,
            checkpoint=checkpoint,
            signatures=signatures,
            formats=formats,
            output=output,
        )
        mirrored_run.send_late_results(self._run, self.experiment.mirror)
        return paths

    def _choose_jobs(self, jobs: Iterable[str] | str | None) -> list[Job]:
        names = jobs.split(",") if isinstance(jobs, str) else jobs
        names = default_jobs(self.experiment) if names is None else names
        chosen = [parse_job(name) for name in dict.fromkeys(name.strip() for name in names)]
        require(chosen, "Name at least one job to start.")
        require(
            ranking.can_decode(self.experiment) or all(job.kind != "decoder" for job in chosen),
            "A decoder job needs a task with a decode method.",
        )
        if any(job.kind == "eval" for job in chosen):
            ranking.require_evaluation(self.experiment)
        require(
            not distributed.launched_by_torchrun(),
            "Under torchrun use `milepost train`, and start each sidecar as a job of its own.",
        )
        return chosen

    def _prepare(self, jobs: list[Job], trains: bool) -> int:
        """Checks the parameters, registers the sidecars, and returns the trainer's threads."""
        run, experiment = self._run, self.experiment
        for job in jobs:  # A missing GPU is refused before anything is written.
            if job.kind == "trainer":
                accelerator.for_trainer(experiment.device)
                supervisor.check_setup(experiment.log.to)
                ranking.check_jobs(experiment, run, has_trial=bool(self._trial))
            elif job.kind != "controller":
                accelerator.for_sidecar(experiment.options_of(job).device, experiment.device)
        ahead = mirrored_run.run_to_resume(run, experiment.mirror) if trains else run
        record = run_record.plan_record(
            ahead, experiment, threads=cores.trainer_threads(), allow_change=self._allow_change
        )
        if trains:
            expect_writer(run.train, experiment.retention)
        if ahead is not run:  # The trackers start before the trainer has fetched anything.
            mirrored_run.fetch_records(ahead, run)
        # Only a new run is recorded here. The trainer records a change once it has resumed with it.
        if not run.read_record():
            run.root.make_folder()
            run_record.write_record(run, record)
        for job in jobs:
            if job.kind == "eval" or ranks_checkpoints(experiment, job):
                register_follower(run.train, job.name, experiment.options_of(job).first_step)
        threads: int = record["threads"]
        return threads

    def _complete_early_stop(
        self, jobs: list[Job], failure: Failure | None, run_all: Callable[..., Failure | None]
    ) -> Failure | None:
        """Reruns the jobs that would have ended differently if the scores had come sooner."""
        run, experiment = self._run, epoch_length.with_recorded_epoch(self.experiment, self._run)
        rule = EarlyStopping(run, experiment)
        scorer = [job for job in jobs if job.name == rule.job]
        if failure is None:
            last = rule.decide(experiment).last_step
            behind = [
                job
                for job in jobs
                if job.split
                and last is not None
                and experiment.options_of(job).first_step <= last
                and last_scored_step(run.sidecar(job.name)) != last
            ]
            return run_all(behind, once=True)
        # A divergence doesn't count if the run turns out to have ended before it.
        if isinstance(failure.error, DivergedError) and scorer:
            scoring = run_all(scorer, once=True)
            if scoring and isinstance(scoring.error, Interrupted):
                return scoring
            if rule.decide(experiment).last_step is not None:
                return run_all(jobs)
        return failure

    def _report_or_raise(self, failure: Failure | None, trains: bool) -> None:
        if failure is None:
            if self._trial and trains:
                status = read_status(self._run, "trainer") or {}
                self._trial.report_done(False, status.get("reason", ""))
            return
        process, error = failure
        if not (self._trial and process and process.is_infeasible):
            raise error
        self._trial.report_done(True, str(error))
