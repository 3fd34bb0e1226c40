"""Starts jobs as processes, watches them until they end, and stops them in good order."""

from __future__ import annotations

import json
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, NamedTuple

from milepost import errors
from milepost.config.origin import Origin, origin_of
from milepost.config.recording import not_importable_advice
from milepost.errors import Interrupted, MilepostError, UsageError
from milepost.experiment.experiment import Experiment
from milepost.process.signals import Signals
from milepost.run.directory import Job, RunDirectory
from milepost.runners.spawning import spawn

_TICK_SECONDS = 0.05
_SIDECAR_GRACE_SECONDS = 30.0
_SIDECAR_NICENESS = 10
_STOP_CODES = {128 + number for number in errors.STOP_SIGNALS}


def importable_origin(experiment: Experiment) -> Origin:
    found = origin_of(experiment)
    if not isinstance(found, Origin):
        raise UsageError(not_importable_advice(found))
    return found


class JobProcess:
    """One job in a child process. Its log records and its output are relayed to the manager's."""

    def __init__(
        self, run: RunDirectory, origin: Origin, job: Job, threads: int, options: dict[str, Any]
    ) -> None:
        self.job = job
        self._failure: dict[str, Any] = {}
        self._oom_kills = _count_oom_kills()
        self._process, reading, writing, _ = spawn(threads, is_trainer=job.kind == "trainer")
        orders = {
            "run": run.root.address,
            "source": origin.source,
            "overrides": origin.overrides,
            "job": job.name,
            "options": options,
            "path": sys.path,
            "argv": sys.argv,
            "channel": writing,
            "log_level": logging.getLogger("milepost").getEffectiveLevel(),
            "nice": 0 if job.kind == "trainer" else _SIDECAR_NICENESS,
        }
        stdin, stdout, stderr = self._process.stdin, self._process.stdout, self._process.stderr
        assert stdin and stdout and stderr
        self._lifeline = stdin  # The child ends itself when this pipe closes.
        with suppress(BrokenPipeError):
            print(json.dumps(orders), file=stdin, flush=True)
        self._relays = [
            _relay(os.fdopen(reading), self._receive),
            # Looked up at each line, since a progress bar swaps the streams while it shows.
            _relay(stdout, lambda line: sys.stdout.write(line)),
            _relay(stderr, lambda line: sys.stderr.write(line)),
        ]

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def is_infeasible(self) -> bool:
        """Whether the job diverged or ran out of memory, which a trial reports as its outcome."""
        return bool(self._failure.get("infeasible")) or (
            self.was_killed and self._oom_kills < _count_oom_kills()
        )

    @property
    def was_killed(self) -> bool:
        return self._process.returncode == -signal.SIGKILL

    def send(self, number: int) -> None:
        self._process.send_signal(number)

    def finish(self) -> BaseException | None:
        """Waits for the end, and returns why the job didn't finish its work, if it didn't."""
        code = self._process.wait()
        with suppress(BrokenPipeError):
            self._lifeline.close()
        for relay in self._relays:
            relay.join(timeout=2)  # A data worker may hold a pipe for a moment longer.
        if code == 0:
            return None
        if code in _STOP_CODES or 128 - code in _STOP_CODES:
            return Interrupted(code - 128 if code > 0 else -code)
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        kind = getattr(errors, self._failure.get("kind") or "", MilepostError)
        error: MilepostError = kind(
            f"{self.job.name} failed: {self._failure.get('message') or f'it {how}.'}"
        )
        if self._failure.get("traceback"):
            error.add_note(self._failure["traceback"].rstrip())
        return error

    def _receive(self, line: str) -> None:
        with suppress(ValueError):  # A kill may tear the last line.
            message = json.loads(line)
            if "log" in message:
                name, level, text = message["log"]
                logging.getLogger(name).log(level, "%s", text, extra={"job": self.job.name})
            else:
                self._failure = message["failure"]


class Failure(NamedTuple):
    process: JobProcess | None
    """None where a signal to the manager ended the jobs."""
    error: BaseException


def supervise(
    processes: list[JobProcess], signals: Signals, poll: Callable[[], None] | None
) -> Failure | None:
    """Returns the first thing that went wrong, and in which job, after stopping the others."""
    running = list(processes)
    while running:
        if signals.received:
            stop_all(running, signals.received)
            for process in running:
                # A trainer that couldn't save matters more than the signal does.
                if process.job.kind == "trainer" and isinstance(
                    error := process.finish(), Exception
                ):
                    return Failure(process, error)
            return Failure(None, Interrupted(signals.received))
        for process in [process for process in running if not process.is_running]:
            running.remove(process)
            if error := process.finish():
                stop_all(running)
                return Failure(process, error)
        if poll:
            poll()
        time.sleep(_TICK_SECONDS)
    return None


def stop_all(processes: list[JobProcess], number: int = signal.SIGTERM) -> None:
    """Waits as long as the trainer needs to save. Other jobs are killed after a grace period."""
    for process in processes:
        process.send(number)
    deadline = time.monotonic() + _SIDECAR_GRACE_SECONDS
    for process in processes:
        while process.is_running:
            if process.job.kind != "trainer" and time.monotonic() > deadline:
                process.send(signal.SIGKILL)
            time.sleep(_TICK_SECONDS)
        process.finish()


def _relay(stream: IO[str], use: Callable[[str], object]) -> threading.Thread:
    def pump() -> None:
        with stream:
            for line in stream:
                with suppress(OSError, ValueError):  # A closed terminal mustn't block the job.
                    use(line)

    thread = threading.Thread(target=pump, name="milepost-relay", daemon=True)
    thread.start()
    return thread


def _count_oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory. It doesn't say which ones."""
    with suppress(OSError), open("/proc/vmstat") as lines:
        return sum(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))
    return 0
