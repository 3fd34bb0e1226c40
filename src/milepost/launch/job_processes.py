"""Runs jobs in child processes and supervises them, for the `RunnerManager` and for `check`.

A `JobProcess` starts one job, relays its output and turns its end into an error or None.
`supervise` waits for several, restarts those that the `RestartPolicy` allows, and calls `stop_all`
at a signal or at a failure that the others can't do without.
"""

from __future__ import annotations

import io
import signal
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple

from milepost import errors
from milepost.errors import Interrupted, MilepostError, UsageError
from milepost.experiment.config.provenance import Origin, origin_of
from milepost.experiment.config.run_record import not_importable_advice
from milepost.experiment.experiment import Experiment
from milepost.experiment.ranking import ranking_score
from milepost.launch import cores
from milepost.launch.spawning import spawn
from milepost.lifecycle.watchdog.board import Board, read_board
from milepost.log import Logger
from milepost.run.directory import Job, RunDirectory
from milepost.run.job_status import read_status
from milepost.run.scores import ScoreHistory, last_scored_step
from milepost.runtime.signals import ECHO_SECONDS, Signals

logger = Logger(__name__)

_TICK_SECONDS = 0.05
_SIDECAR_GRACE_SECONDS = 30.0
_SECOND_SIGTERM_GRACE_SECONDS = 10.0
_SIDECAR_NICENESS = 10
_STOP_CODES = {128 + number for number in errors.STOP_SIGNALS}
_CURSOR_UP = "\x1b[A"
_MOST_FAILURES_AT_ONE_STEP = 3
_PERMANENT_ERRORS = (
    errors.UsageError,
    errors.MismatchError,
    errors.DivergedError,
    errors.DamagedError,
    errors.Interrupted,
)
"""A restart would only give these errors again, or would defy a stop signal."""


def importable_origin(experiment: Experiment) -> Origin:
    """Returns how another process can load the experiment, or raises `UsageError` if none can."""
    found = origin_of(experiment)
    if not isinstance(found, Origin):
        raise UsageError(not_importable_advice(found))
    return found


class JobProcess:
    """Starts one job in a child process, whose log records and output are relayed to this one's.

    The child loads the experiment from `origin`, and uses `threads` threads. It calls the function
    that `entry` names with the experiment, the run, the job and the keywords in `options`, which
    must be JSON values. Jobs other than the trainer run at a lower priority. `start_again()`
    returns a new process for the same job.
    """

    def __init__(
        self,
        run: RunDirectory,
        origin: Origin,
        job: Job,
        threads: int,
        options: dict[str, Any],
        entry: str = "milepost.launch.jobs:run_job",
    ) -> None:
        self.job, self._run = job, run
        self.start_again = partial(JobProcess, run, origin, job, threads, options, entry)
        self._last_board = Board()
        self._oom_kills = _count_oom_kills()
        self._process, self._board, started = spawn(job.name, threads)
        self._has_low_priority = job.kind != "trainer"
        self._process.send_orders(
            run=run.root.address,
            source=origin.source,
            overrides=origin.overrides,
            job=job.name,
            entry=entry,
            options=options,
            argv=sys.argv,
            started=started,
            board=self._board.fileno(),
            nice=_SIDECAR_NICENESS if self._has_low_priority else 0,
        )
        stdout, stderr = self._process.stdout, self._process.stderr
        assert stdout and stderr
        self._relays = [
            # Looked up at each line, since a progress bar swaps the streams while it shows.
            relay(stdout, lambda line: sys.stdout.write(line)),
            relay(stderr, lambda line: sys.stderr.write(line)),
        ]
        # If the child did this itself, it could be so late that it undid `restore_priority`.
        if self._has_low_priority:
            cores.set_session_niceness(self._process.pid, _SIDECAR_NICENESS)

    @property
    def is_running(self) -> bool:
        """Whether the process has yet to end."""
        return self._process.poll() is None

    @property
    def is_infeasible(self) -> bool:
        """Whether the job diverged or ran out of memory, which a trial reports as its outcome."""
        return bool(self._process.report.get("infeasible")) or (
            self.was_killed and self._oom_kills < _count_oom_kills()
        )

    @property
    def was_killed(self) -> bool:
        """Whether the process is known to have ended by SIGKILL."""
        return self._process.returncode == -signal.SIGKILL

    @property
    def last_step(self) -> int | None:
        """After `finish`, the step that a trainer had begun or a sidecar had scored, if any."""
        if self.job.kind == "trainer":
            return self._last_board.step or None
        with suppress(OSError):
            return last_scored_step(self._run.sidecar(self.job.name))
        return None

    def send(self, number: int) -> None:
        """Sends the process a signal, unless it has ended."""
        self._process.send_signal(number)

    def restore_priority(self) -> None:
        """Gives a lowered job its normal share of the cores back, where Linux allows it."""
        if self._has_low_priority and self.is_running:
            self._has_low_priority = False
            cores.set_session_niceness(self._process.pid, 0)

    def finish(self) -> BaseException | None:
        """Waits for the end, and returns why the job didn't finish its work, or None if it did.

        That is `Interrupted` after a stop signal, and otherwise a `MilepostError`, of the job's own
        class if it raised one. This may be called more than once.
        """
        code = self._process.wait()
        self._process.close()
        for thread in self._relays:
            thread.join(timeout=2)  # A data worker may hold a pipe for a moment longer.
        if not self._board.closed:
            with self._board:
                self._last_board = read_board(self._board.fileno())
        if self._last_board.exit_code in _STOP_CODES:  # Its watchdog may have had to kill it.
            code = self._last_board.exit_code
        if code == 0:
            return None
        if code in _STOP_CODES or 128 - code in _STOP_CODES:
            return Interrupted(code - 128 if code > 0 else -code)
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        failure = self._process.report
        kind = getattr(errors, failure.get("kind") or "", MilepostError)
        message = failure.get("message") or self._reason() or f"it {how}."
        error: MilepostError = kind(f"{self.job.name} failed: {message}")
        if failure.get("traceback"):
            error.add_note(failure["traceback"].rstrip())
        return error

    def _reason(self) -> str:
        """Returns the reason in the job's status, which is all that its watchdog leaves."""
        with suppress(OSError):
            status = read_status(self._run, self.job.name) or {}
            if status.get("pid") == self._process.pid and status.get("reason"):
                return f"{status['reason']}."
        return ""


def relay(pipe: IO[bytes], use: Callable[[str], object]) -> threading.Thread:
    """Calls `use` with each whole line of a job's output, on a thread that ends with the pipe.

    Only whole lines are passed on, since other jobs and a progress bar share the screen.
    """
    # By default a carriage return would become a newline.
    stream = io.TextIOWrapper(pipe, errors="replace", newline="")

    def pump() -> None:
        with stream:
            for line in _finished_lines(stream):
                with suppress(OSError, ValueError):  # A closed terminal mustn't block the job.
                    use(line)

    thread = threading.Thread(target=pump, name="milepost-relay", daemon=True)
    thread.start()
    return thread


def _finished_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Gives a line that is drawn again and again, such as a tqdm bar, in its last state only.

    A bar is redrawn after a carriage return. An inner one moves down to its row by newlines, and
    then back up.
    """
    line, rows_up = "", 0
    for piece in pieces:
        rows_up += piece.count(_CURSOR_UP)
        if text := piece.rstrip("\r\n"):
            line = text.rpartition(_CURSOR_UP)[2]
        if piece.endswith("\n"):
            if line.strip() or not rows_up:
                yield f"{line}\n"
            line, rows_up = "", max(0, rows_up - 1)
    if line.strip():
        yield f"{line}\n"


class RestartPolicy:
    """Decides whether a failed job is started again, which each job may be `limit` times."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._failed_at: dict[str, list[int | None]] = defaultdict(list)

    def allows(self, job: str, step: int | None, error: BaseException) -> bool:
        """Counts a failure of `job` at `step`, and returns whether to start the job again.

        It refuses a permanent error, and a job that keeps failing at one step or has had all its
        restarts. In the last two cases it adds a note to `error` that says so.
        """
        if not self._limit or isinstance(error, _PERMANENT_ERRORS):
            return False
        (steps := self._failed_at[job]).append(step)
        if steps[-_MOST_FAILURES_AT_ONE_STEP:] == [step] * _MOST_FAILURES_AT_ONE_STEP:
            where = "before its first step" if step is None else f"at step {step}"
            error.add_note(
                f"Giving up: {job} has failed {where} {_MOST_FAILURES_AT_ONE_STEP} times in a row."
            )
            return False
        if len(steps) > self._limit:
            error.add_note(f"Giving up: {job} has had all of its restarts, {self._limit}.")
            return False
        story = "\n".join([*getattr(error, "__notes__", ()), str(error)])
        logger.trouble("%s\nStarting it again: restart %d of %d.", story, len(steps), self._limit)
        return True


class LateFailureError(MilepostError):
    """Jobs other than the trainer have failed after their first results. The rest have finished."""


def has_given_result(
    run: RunDirectory, experiment: Experiment, job: Job, error: BaseException
) -> bool:
    """Whether a job that has failed has given a result, in this start or in an earlier one."""
    if job.kind == "trainer":
        return False
    try:
        if job.kind == "controller":
            return (run.control / "model_analysis.txt").exists()
        history, (scorer, metric) = ScoreHistory(run.sidecar(job.name)), ranking_score(experiment)
        # Old scores don't excuse a metric that has been misspelt since.
        is_refusal = isinstance(error, UsageError) and job.name == scorer
        return bool(history.of(metric) if is_refusal else history.read())
    except OSError:  # The outage may be what has ended the job, and the trainer may outlast it.
        return True


class Failure(NamedTuple):
    """The error that ended a set of jobs, with the process that it came from."""

    process: JobProcess | None
    """None where a signal to the manager ended the jobs, and for a `LateFailureError`."""
    error: BaseException


def supervise(
    processes: list[JobProcess],
    signals: Signals,
    poll: Callable[[], None] | None,
    restarts: int,
    is_dispensable: Callable[[Job, BaseException], bool],
) -> Failure | None:
    """Waits until all the jobs have ended, and returns what went wrong for good, or None.

    A failed job is started again up to `restarts` times, and its new process is added to
    `processes`. After that its failure stops the other jobs, unless `is_dispensable` says that they
    can continue without it. A signal caught by `signals` stops them all. `poll` is called many
    times a second.
    """
    policy = RestartPolicy(restarts)
    running, has_trained = list(processes), False
    late: list[BaseException] = []
    while running:
        if signals.received:
            stop_all(running, signals)
            for process in running:
                # A trainer that couldn't save matters more than the signal does.
                if process.job.kind == "trainer" and isinstance(
                    error := process.finish(), Exception
                ):
                    return Failure(process, error)
            return Failure(None, Interrupted(signals.received))
        for process in [process for process in running if not process.is_running]:
            running.remove(process)
            if not (error := process.finish()):
                has_trained |= process.job.kind == "trainer"
                continue
            job = process.job
            if not signals.received and policy.allows(job.name, process.last_step, error):
                running.append(process.start_again())
                processes.append(running[-1])
            elif not signals.received and is_dispensable(job, error):
                if isinstance(error, Interrupted):
                    name = signal.Signals(error.exit_code - 128).name
                    error = MilepostError(f"{job.name} failed: it was stopped by {name}.")
                logger.failure("%s\nThe other jobs continue without it.", error)
                late.append(error)
            else:
                stop_all(running, signals)
                return Failure(process, error)
        if has_trained:  # The user now waits for the other jobs alone.
            for process in running:
                process.restore_priority()
        if poll:
            poll()
        time.sleep(_TICK_SECONDS)
    return Failure(None, _as_one_error(late)) if late else None


def _as_one_error(failures: list[BaseException]) -> LateFailureError:
    advice = "The other jobs have finished. The same command takes up what is left."
    error = LateFailureError("\n".join([*map(str, failures), advice]))
    for failure in failures:
        for note in getattr(failure, "__notes__", ()):
            error.add_note(note)
    return error


def stop_all(processes: list[JobProcess], signals: Signals | None = None) -> None:
    """Signals the jobs to stop, and waits until they have.

    The trainer gets as long as it needs to save. Other jobs are killed after a grace period. A
    second SIGTERM is passed on, and then all jobs are killed after a shorter period.
    """
    for process in processes:
        process.send((signals and signals.received) or signal.SIGTERM)
    began, sigterms = time.monotonic(), signals.sigterm_times if signals else []
    passed_on = min(1, len(sigterms))
    for process in processes:
        while process.is_running:
            now = time.monotonic()
            if len(sigterms) > passed_on:
                passed_on = len(sigterms)
                for other in processes:
                    other.send(signal.SIGTERM)
            has_second_sigterm = passed_on > 1 and sigterms[-1] - sigterms[0] > ECHO_SECONDS
            is_late = process.job.kind != "trainer" and now > began + _SIDECAR_GRACE_SECONDS
            if is_late or (
                has_second_sigterm and now > sigterms[-1] + _SECOND_SIGTERM_GRACE_SECONDS
            ):
                process.send(signal.SIGKILL)
            time.sleep(_TICK_SECONDS)
        process.finish()


def _count_oom_kills() -> int:
    """Counts the processes that the kernel has killed for lack of memory, on the whole machine."""
    with suppress(OSError), open("/proc/vmstat") as lines:
        return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))
    return 0
