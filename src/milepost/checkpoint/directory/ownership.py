"""The directory's one writer: its lock, and the status from which readers know how it fares."""

import dataclasses
import logging
import operator
import os
import time
from typing import Any, Literal

from milepost.checkpoint.directory.retention import Retention
from milepost.checkpoint.format import names
from milepost.checkpoint.policy import Keep
from milepost.errors import LockedError, UsageError
from milepost.storage import Location, Lock
from milepost.storage.heartbeat import Heartbeat, describe_process, is_alive, stamp

logger = logging.getLogger(__name__)

WriterState = Literal["absent", "expected", "running", "finished", "stopped", "failed", "dead"]

_SWEEP_WAIT_SECONDS = 60.0


def _status_file(root: Location) -> Location:
    return root / names.STORE / "writer.json"


def read_status(root: Location) -> dict[str, Any] | None:
    return _status_file(root).read_record()


def writer_state(status: dict[str, Any] | None) -> WriterState:
    state: WriterState = (status or {}).get("state", "absent")
    return "dead" if state in ("expected", "running") and not is_alive(status) else state


def recorded_keep(status: dict[str, Any] | None) -> Keep | None:
    try:
        return Keep(**(status or {})["keep"])
    except (KeyError, TypeError, UsageError):
        return None


def locked_error(root: Location, status: dict[str, Any] | None) -> LockedError:
    if status and (status.get("machine"), status.get("pid")) == (stamp()["machine"], os.getpid()):
        return LockedError(
            f"{root} is being written by {describe_process(status)}, which is this one. Close the "
            "earlier Checkpointer or Trainer first."
        )
    label = f" ({status['label']})" if status and "label" in status else ""
    return LockedError(
        f"{root} is being written by {describe_process(status)}{label}. A directory has one "
        "writer: stop that one, or use another directory."
    )


def expect_writer(root: Location, keep: Keep) -> None:
    """Says that a writer is about to start, so that followers don't take the last end as final.

    Raises LockedError where one is running.
    """
    Ownership(root, keep, "starting").release("expected")


class Ownership:
    def __init__(self, root: Location, keep: Keep, label: str) -> None:
        self._pid = os.getpid()
        self._status: dict[str, Any] = {
            "state": "running",
            "label": label,
            "keep": {
                name: operator.index(value) if hasattr(value, "__index__") else value
                for name, value in dataclasses.asdict(keep).items()
            },
            "pinned": None,
            "saved": None,
        }
        self._heartbeat = Heartbeat(_status_file(root), self._describe)
        root.make_folder()
        root.sync_ancestors()
        (root / names.STORE).make_folder()
        self._lock = _lock(root)
        deadline = time.monotonic() + _SWEEP_WAIT_SECONDS
        while not self._lock.acquire():
            # Where no writer is running, a follower has the lock for a moment, to sweep.
            status = read_status(root)
            if writer_state(status) == "running" or time.monotonic() > deadline:
                raise locked_error(root, status)
            time.sleep(root.poll_seconds)
        try:
            (root / names.STORE).clear_partial_writes()
            earlier = read_status(root) or {}
            if earlier.get("keep") == self._status["keep"]:
                self._status["saved"] = earlier.get("saved")
            self._heartbeat.start()
        except BaseException:
            self._lock.release()
            raise

    @property
    def pinned(self) -> int | None:
        """A step that stays whatever the rules say."""
        step: int | None = self._status["pinned"]
        return step

    def pin(self, step: int) -> None:
        self._status["pinned"] = step

    def note_save(self, step: int) -> None:
        """Only from here on may followers apply these rules: a mere resume deletes nothing."""
        self._status["saved"] = step

    def _describe(self) -> dict[str, Any]:
        self._lock.check()  # Once the lock is lost, the status is its next holder's.
        return self._status.copy()

    def check(self) -> None:
        self._lock.check()

    def release(self, state: WriterState) -> None:
        if os.getpid() != self._pid or self._status["state"] != "running":
            return
        self._status["state"] = state
        try:
            self._heartbeat.stop()
            self._heartbeat.beat(durable=True)
        except LockedError:
            logger.debug("The status now belongs to the writer that took the lock.")
        finally:
            self._lock.release()


def sweep(root: Location) -> bool:
    """Applies a finished writer's rules, for a follower. False where it should try again."""
    lock = _lock(root)
    if writer_state(read_status(root)) != "finished":
        return True
    if not lock.acquire():
        return False
    try:
        status = read_status(root)
        keep = recorded_keep(status)
        saved = (status or {}).get("saved")
        if status and keep and isinstance(saved, int) and writer_state(status) == "finished":
            spared = [saved, status.get("pinned")]
            Retention(root, keep, lock.check).apply(spared, thorough=True)
    finally:
        lock.release()
    return True


def _lock(root: Location) -> Lock:
    return (root / names.STORE / "writer.lock").lock()
