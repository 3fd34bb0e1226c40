"""Heartbeats: records that a process keeps rewriting, so that others can tell when it has died.

Status files and readers' leases are `Heartbeat`s. The two locks keep their records in their own
ways, on the same `HeartbeatLoop`. On this machine a dead process shows at once, by its process id,
and on another only when its record expires.
"""

from __future__ import annotations

import functools
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from milepost.errors import LockedError, UsageError
from milepost.log import Logger
from milepost.storage.location import Location

logger = Logger(__name__)

PERIOD_SECONDS = 5.0
EXPIRY_SECONDS = 60.0
"""A process on another machine counts as dead after this long a silence."""

TIMING_VARIABLE = "MILEPOST_HEARTBEAT_SECONDS"


def timing() -> tuple[float, float]:
    """Returns the heartbeats' period and expiry, in seconds.

    `MILEPOST_HEARTBEAT_SECONDS` may set them, as `PERIOD` or `PERIOD,EXPIRY`. An unusable value
    raises UsageError.
    """
    text = os.environ.get(TIMING_VARIABLE)
    if not text:
        return PERIOD_SECONDS, EXPIRY_SECONDS
    first, _, second = text.partition(",")
    with suppress(ValueError):
        period = float(first)
        expiry = float(second) if second else period * EXPIRY_SECONDS / PERIOD_SECONDS
        if 0 < 4 * period <= expiry < math.inf:
            return period, expiry
    raise UsageError(
        f"{TIMING_VARIABLE} must be a period in seconds, like 5, or a period and an expiry at "
        f"least four times as long, like 5,60. It is {text!r}."
    )


class HeartbeatLoop:
    """Calls `beat` every `period` seconds on a daemon thread, from now until `stop`.

    An `OSError` costs one beat, and a `LockedError` ends the loop, since another process has taken
    over. `subject` names what is written, for the log. Each beat holds `guard`, so whoever takes
    that after `stop` knows that no beat is under way or will follow.
    """

    def __init__(
        self,
        beat: Callable[[], object],
        period: float,
        subject: object,
        guard: AbstractContextManager[object] | None = None,
    ) -> None:
        self._beat, self._period, self._subject = beat, period, subject
        self._guard = guard or nullcontext()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="milepost-heartbeat", daemon=True)
        self._thread.start()

    def stop(self, timeout: float | None = None) -> None:
        """Ends the loop, and waits for a beat under way, for at most `timeout` seconds if given."""
        self._stopped.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout)

    def _run(self) -> None:
        while not self._stopped.wait(self._period):
            try:
                with self._guard:
                    if not self._stopped.is_set():
                        self._beat()
            except LockedError:
                return
            except OSError as error:
                logger.debug("A heartbeat to %s failed: %s", self._subject, error)


class Heartbeat:
    """Keeps rewriting a JSON record, so that others can tell by `is_alive` that this process runs.

    The record holds a `stamp` and the fields that `describe` returns, which is called on the
    heartbeat's thread. `period` is in seconds, and by default that of `timing`.
    """

    def __init__(
        self,
        location: Location,
        describe: Callable[[], dict[str, Any]] = dict,
        period: float | None = None,
    ) -> None:
        self._location = location
        self._describe = describe
        self._period = period or timing()[0]
        self._writing = threading.Lock()
        self._loop: HeartbeatLoop | None = None

    def start(self) -> None:
        """Writes the record, and then keeps it fresh. It may be called again after `stop`."""
        self.beat()
        self._loop = HeartbeatLoop(self.beat, self._period, self._location)

    def beat(self, *, durable: bool = False) -> None:
        """Writes the record now, on the caller's thread, and raises if that fails."""
        with self._writing:
            self._location.write_record(stamp() | self._describe(), durable=durable)

    def stop(self) -> None:
        """Stops rewriting the record, which stays as it is and so expires."""
        if loop := self._loop:
            loop.stop()
            self._loop = None


def stamp() -> dict[str, Any]:
    """Returns a heartbeat's fields: this process's identity, the time and the expiry."""
    now = time.time()
    return {
        "host": socket.gethostname(),
        "machine": _machine(),
        "pid": os.getpid(),
        "time": now,
        "expires": now + timing()[1],
    }


def is_alive(record: dict[str, Any] | None) -> bool:
    """Whether the process that wrote a heartbeat's record may still be running."""
    if record is None:
        return False
    expires, pid = record.get("expires"), record.get("pid")
    if not isinstance(expires, int | float) or not expires > time.time():
        return False
    if _machine() and record.get("machine") == _machine() and isinstance(pid, int):
        return _is_running(pid)
    return True


def is_from_another_machine(record: Mapping[str, Any]) -> bool:
    """Whether a record is from another kernel. Containers on one kernel share its locks."""
    ours, theirs = _machine(), record.get("machine")
    if ours and isinstance(theirs, str):
        return theirs.partition("/")[0] != ours.partition("/")[0]
    return record.get("host") != socket.gethostname()


def describe_process(record: dict[str, Any] | None) -> str:
    """Names a record's writer for a message, as in "process 12 on node7"."""
    return f"process {record.get('pid')} on {record.get('host')}" if record else "another process"


def warn_of_silence(lock: str, holder: dict[str, Any], seconds_left: float) -> None:
    """Logs why this process is waiting for a lock whose holder has stopped its heartbeat."""
    logger.trouble(
        "%s is held by %s, which has fallen silent. Waiting %.0f s for it to expire.",
        *(lock, describe_process(holder), max(0, seconds_left)),
    )


@functools.cache
def _machine() -> str | None:
    """Names this machine and container, so that a process id is only looked up within them."""
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    return None


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except (ProcessLookupError, OverflowError):
        return False
    except OSError:  # Another user's process may be hidden from us.
        return True
