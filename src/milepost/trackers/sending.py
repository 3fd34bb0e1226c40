"""Follows a run directory from a tracker's process, and keeps that tracker's run up to date.

Every job of a run may have such a process, and the one that holds the tracker's lock sends. Each
row goes into the outbox before it is sent, so a kill neither loses nor repeats one.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, Protocol

from milepost.experiment.config.params import same
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.scrubbing import censor
from milepost.storage import Lock
from milepost.trackers import supervisor
from milepost.trackers.mlflow_run import MlflowRun
from milepost.trackers.outbox import Outbox, Row, read_update
from milepost.trackers.wandb_run import WandbRun

logger = Logger(__name__)

_POLL_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60.0
_READING_SHARE = 0.02
"""The largest share of its time that the process spends on reading a long log again."""


class TrackerRun(Protocol):
    """A run at a tracker, created or resumed. Each call may fail, or never return."""

    row_count: int
    """How many of the outbox's rows the tracker has."""
    address: str
    """Where a person can find the run, for the log."""

    def set_params(self, params: dict[str, Any]) -> None:
        """Records the run's parameters. It is called again whenever they change."""

    def send(self, rows: list[Row]) -> None:
        """Adds the rows that follow the first `row_count`, and raises that count as it goes."""

    def close(self, state: str) -> None:
        """Returns once the tracker has everything. `state` is the trainer's, such as "failed"."""


_TRACKERS: dict[str, Callable[[Outbox, str], TrackerRun]] = {
    "wandb": WandbRun,
    "mlflow": MlflowRun,
}


def follow(run: RunDirectory, tracker: str, ending: threading.Event) -> None:
    """Sends the run's numbers to the named tracker until `ending` is set, and once more after that.

    A failure is logged and retried after a growing pause. It is never raised.
    """
    pause, is_failing = _POLL_SECONDS, False

    def on_sent() -> None:
        nonlocal pause, is_failing
        if is_failing:
            logger.info("Sending to %s works again.", tracker)
        pause, is_failing = _POLL_SECONDS, False

    while True:
        is_last = ending.is_set()
        try:
            if _send_under_lock(run, tracker, ending, on_sent):
                return
        except Exception as error:  # Each client has errors of its own.
            cause = f"{type(error).__name__}: {censor(' '.join(str(error).split()))}"
            if is_last:
                outlook = "The same command sends the rest, also once the run has finished"
                logger.trouble("%s hasn't got everything. %s. %.400s", tracker, outlook, cause)
                return
            if not is_failing:
                logger.trouble("Sending to %s fails, and will be retried. %.400s", tracker, cause)
            pause, is_failing = min(2 * pause, _LONGEST_PAUSE_SECONDS), True
        if is_last:
            time.sleep(_POLL_SECONDS / 4)
        ending.wait(max(pause, 5 * run.root.poll_seconds))


def _send_under_lock(
    run: RunDirectory, tracker: str, ending: threading.Event, on_sent: Callable[[], None]
) -> bool:
    """Sends if this process gets the tracker's lock, and returns whether its work is done.

    A failure frees the lock, since a job on another machine may be able to reach the tracker.
    """
    folder = run.trackers
    folder.make_folder()
    lock = (folder / f".{tracker}.lock").lock()
    if not lock.acquire():
        return ending.is_set() and not read_update(run, Outbox(run, tracker)).rows
    try:
        with closing(Outbox(run, tracker)) as outbox:
            return _Sender(run, tracker, outbox, lock).follow(ending, on_sent)
    finally:
        lock.release()


class _Sender:
    """Sends while the lock is held. It opens the tracker's run only once there is a row."""

    def __init__(self, run: RunDirectory, tracker: str, outbox: Outbox, lock: Lock) -> None:
        self._run, self._tracker, self._outbox, self._lock = run, tracker, outbox, lock
        self._opened: TrackerRun | None = None
        self._params: dict[str, Any] | None = None

    def follow(self, ending: threading.Event, on_sent: Callable[[], None]) -> bool:
        """Sends until `ending` is set. Returns False if the run has started over before that."""
        outbox = self._outbox
        while True:
            is_last, began = ending.is_set(), time.monotonic()
            update = read_update(self._run, outbox)
            reading = time.monotonic() - began
            if supervisor.times_started_over(self._run) != outbox.started_over:
                with suppress(Exception):
                    if self._opened:
                        self._opened.close("stopped")
                return False
            self._lock.check()
            outbox.add(update.rows)
            summary = {"rows": len(outbox.rows), "state": update.state, "params": update.params}
            if self._opened or (outbox.rows and _has_changed(summary, outbox.notes.get("closed"))):
                opened = self._send(update.params)
                on_sent()
                if is_last:
                    opened.close(update.state)
                    outbox.note(closed=summary)
            if is_last:
                return True
            ending.wait(max(_POLL_SECONDS, reading / _READING_SHARE))

    def _send(self, params: dict[str, Any]) -> TrackerRun:
        outbox = self._outbox
        if self._opened is None:
            outbox.note(closed=None)
            self._opened = _TRACKERS[self._tracker](outbox, self._run.root.name)
            logger.info("Sending to %s: %s", self._tracker, self._opened.address)
        if not same(params, self._params):
            self._opened.set_params(params)
            self._params = params
        self._opened.send(outbox.rows[self._opened.row_count :])
        return self._opened


def _has_changed(summary: dict[str, Any], closed: object) -> bool:
    """Whether `summary` differs from the one noted at the last close, by more than a restart."""
    if not isinstance(closed, dict):
        return True
    return not same(
        summary, closed | {"state": "running"} if summary["state"] == "running" else closed
    )
