"""Starts and ends the processes that send a run's numbers to trackers such as Weights & Biases.

A job never talks to a tracker, or even imports its client, so no tracker can hold it up. Each has a
process of its own, `milepost.trackers`, which reads the run directory.
"""

from __future__ import annotations

import importlib.util
import math
import os
import subprocess
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from milepost.errors import Interrupted, UsageError
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.run.records import number
from milepost.runtime.child_process import ChildProcess

logger = Logger(__name__)

TIMEOUT_VARIABLE = "MILEPOST_TRACKER_SECONDS"
_TIMEOUT_SECONDS = 20.0
_SHARE_AFTER_A_SIGNAL = 0.25

_is_managed = False


def leave_to_manager() -> None:
    """Keeps this process from starting trackers. Under `milepost run`, the manager's serve all."""
    global _is_managed
    _is_managed = True


def is_managed() -> bool:
    """Whether this process is a job of `milepost run`, whose manager starts the trackers."""
    return _is_managed


def check_setup(names: Iterable[str]) -> None:
    """Raises `UsageError` if a tracker's client isn't installed, or the timeout is no number."""
    for name in names:
        _timeout()
        # wandb leaves a folder of its name where it runs, which passes for a namespace package.
        if not getattr(importlib.util.find_spec(name), "origin", None):
            raise UsageError(
                f"log.to names {name}, which isn't installed. In your clone of Milepost, run: "
                f'pip install ".[{name}]". Or train without it, with --log.to "[]".'
            )


def note_start_over(run: RunDirectory) -> None:
    """Gives a run that starts over new runs at its trackers. Call it once its old log is gone."""
    if (folder := run.trackers).names():
        (folder / "starts.json").write_record({"started_over": times_started_over(run) + 1})


def times_started_over(run: RunDirectory) -> int:
    """Returns how often `note_start_over` has found trackers' files in this run."""
    return int(number((run.trackers / "starts.json").read_record(), "started_over"))


class Trackers:
    """The trackers' processes that accompany one job. Nothing that happens to them fails the job.

    As a context manager, it calls `close` at the end of the block.
    """

    def __init__(self) -> None:
        self._processes: list[_TrackerProcess] = []

    def start(self, run: RunDirectory, names: Iterable[str]) -> None:
        """Starts a process for each named tracker, unless a manager has done so for this job."""
        for name in () if _is_managed else names:
            try:
                check_setup([name])
                self._processes.append(_TrackerProcess(run, name, _timeout()))
            except (UsageError, OSError) as error:
                logger.trouble("This job sends nothing to %s: %s", name, error)

    def release(self) -> None:
        """Tells them to send what is left and then end, without waiting for that."""
        for process in self._processes:
            process.release()

    def close(self, error: BaseException | None = None) -> None:
        """Waits a limited time for the last numbers to go; less where a signal ended the job."""
        self.release()
        processes, self._processes, began = self._processes, [], time.monotonic()
        share = _SHARE_AFTER_A_SIGNAL if isinstance(error, Interrupted | KeyboardInterrupt) else 1
        try:
            for process in processes:
                process.wait(began + share * process.timeout)
        finally:
            for process in processes:
                process.kill()

    def __enter__(self) -> Trackers:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)


class _TrackerProcess:
    """One tracker's process, with a thread that warns if it ends before its work is done."""

    def __init__(self, run: RunDirectory, name: str, timeout: float) -> None:
        self._name, self.timeout = name, timeout
        self._ended = threading.Event()
        self._process = ChildProcess(
            "milepost.trackers",
            # A scheduler signals every process, but the job has its last rows still to log.
            ignores_stop_signals=True,
            start_new_session=True,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._process.send_orders(run=run.address, tracker=name, timeout=timeout)
        threading.Thread(target=self._watch, name="milepost-tracker", daemon=True).start()

    def release(self) -> None:
        """Tells the process to send what is left, and then to end."""
        self._process.release()

    def wait(self, deadline: float) -> None:
        """Waits for its end until `deadline`, a `time.monotonic()`, and warns if that passes."""
        if not self._ended.wait(max(0.0, deadline - time.monotonic())):
            self._warn_of_unsent("isn't done, and isn't waited for any longer")

    def kill(self) -> None:
        """Ends the process at once, if it is still there."""
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)

    def _watch(self) -> None:
        code = self._process.wait()
        self._process.close()
        if code and not self._ended.is_set():
            self._warn_of_unsent(f"has ended early, with status {code}")
        self._ended.set()

    def _warn_of_unsent(self, what: str) -> None:
        self._ended.set()
        logger.trouble(
            "The process that sends to %s %s. The run directory has every number, and the same "
            "command sends the rest, also once the run has finished.",
            self._name,
            what,
        )


def _timeout() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_TIMEOUT_SECONDS)
    with suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return min(seconds, threading.TIMEOUT_MAX / 2)
    raise UsageError(f"{TIMEOUT_VARIABLE} must be a number of seconds, like 20. It is {text!r}.")
