"""Starts and ends the processes that send a run's numbers to trackers such as Weights & Biases.

A job never talks to a tracker, or even imports its client, so no tracker can hold it up. Each has a
process of its own, `milepost.trackers`, which reads the run directory.
"""

from __future__ import annotations

import importlib.util
import json
import logging
import math
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

from milepost.errors import Interrupted, UsageError
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.run.records import number
from milepost.storage import Location

logger = Logger(__name__)

PATIENCE_VARIABLE = "MILEPOST_TRACKER_SECONDS"
_PATIENCE_SECONDS = 20.0
_SHARE_AFTER_A_SIGNAL = 0.25

_is_managed = False


def leave_to_manager() -> None:
    """For a job's process under `milepost run`, whose trackers serve all of its jobs."""
    global _is_managed
    _is_managed = True


def is_managed() -> bool:
    return _is_managed


def folder_of(run: RunDirectory) -> Location:
    return run.root / "trackers"


def check_setup(names: Iterable[str]) -> None:
    for name in names:
        _patience()
        # wandb leaves a folder of its name where it runs, which passes for a namespace package.
        if not getattr(importlib.util.find_spec(name), "origin", None):
            raise UsageError(
                f"log.to names {name}, which isn't installed. In your clone of Milepost, run: "
                f'pip install ".[{name}]". Or go on without it, with --log.to "[]".'
            )


def note_start_over(run: RunDirectory) -> None:
    """Gives a run that begins anew its own tracker runs. Its old rows must be gone by now."""
    if (folder := folder_of(run)).names():
        (folder / "starts.json").write_record({"started_over": times_started_over(run) + 1})


def times_started_over(run: RunDirectory) -> int:
    return int(number((folder_of(run) / "starts.json").read_record(), "started_over"))


class Trackers:
    """The senders that accompany one job. Nothing that happens to them fails the job."""

    def __init__(self) -> None:
        self._senders: list[_Sender] = []

    def start(self, run: RunDirectory, names: Iterable[str]) -> None:
        for name in () if _is_managed else names:
            try:
                check_setup([name])
                self._senders.append(_Sender(run, name, _patience()))
            except (UsageError, OSError) as error:
                logger.trouble("This job sends nothing to %s: %s", name, error)

    def release(self) -> None:
        """Tells them to send what is left and then end, without waiting for that."""
        for sender in self._senders:
            sender.release()

    def close(self, error: BaseException | None = None) -> None:
        """Waits a limited time for the last numbers to go; less where a signal ended the job."""
        self.release()
        senders, self._senders, began = self._senders, [], time.monotonic()
        share = _SHARE_AFTER_A_SIGNAL if isinstance(error, Interrupted | KeyboardInterrupt) else 1
        try:
            for sender in senders:
                sender.wait(began + share * sender.patience)
        finally:
            for sender in senders:
                sender.kill()

    def __enter__(self) -> Trackers:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close(error)


class _Sender:
    """One tracker's process. It takes orders on its input, and writes log lines to its output."""

    def __init__(self, run: RunDirectory, name: str, patience: float) -> None:
        self._name, self.patience = name, patience
        self._ended = threading.Event()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "milepost.trackers"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the job, which has its last rows still to log.
        )
        orders = {"run": run.root.address, "tracker": name, "path": list(map(str, sys.path))}
        self._tell(json.dumps(orders | {"job": os.getpid(), "patience": patience}))
        threading.Thread(target=self._relay, name="milepost-tracker", daemon=True).start()

    def release(self) -> None:
        # Closing the pipe wouldn't do, since forked data workers hold it too.
        self._tell("end")

    def wait(self, deadline: float) -> None:
        if not self._ended.wait(max(0.0, deadline - time.monotonic())):
            self._warn_of_unsent("isn't done, and isn't waited for any longer")

    def kill(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1)

    def _tell(self, line: str) -> None:
        assert self._process.stdin
        with suppress(OSError, ValueError):  # It has ended already.
            self._process.stdin.write(f"{line}\n".encode())

    def _relay(self) -> None:
        assert self._process.stdin and self._process.stdout
        with self._process.stdin, self._process.stdout as lines:
            for line in lines:
                with suppress(ValueError, TypeError):
                    level, text = json.loads(line)
                    report = logger.trouble if level >= logging.WARNING else logger.info
                    report("%s", text)
        if (code := self._process.wait()) and not self._ended.is_set():
            self._warn_of_unsent(f"has ended early, with status {code}")
        self._ended.set()

    def _warn_of_unsent(self, what: str) -> None:
        self._ended.set()
        logger.trouble(
            "The process that sends to %s %s. The run directory has every number, and the same "
            "command sends the rest, also once the run has finished.",
            *(self._name, what),
        )


def _patience() -> float:
    text = os.environ.get(PATIENCE_VARIABLE) or str(_PATIENCE_SECONDS)
    with suppress(ValueError):
        if 0 <= (seconds := float(text)) < math.inf:
            return min(seconds, threading.TIMEOUT_MAX / 2)
    raise UsageError(f"{PATIENCE_VARIABLE} must be a number of seconds, like 20. It is {text!r}.")
