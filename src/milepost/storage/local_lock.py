"""A lock on a file system, which holds whether `flock` spans all machines, one, or none.

Beside `NAME`, which it locks with `flock` where it can, a holder keeps a *claim*: an empty folder
in `NAME.held`, whose name is a heartbeat's record. A contender makes its claim and then looks for
others, so of two at least one sees the other. A heartbeat renames the claim, and a takeover removes
the expired name, so only one of those can succeed. Renaming also works on a full disk.
"""

from __future__ import annotations

import errno
import fcntl
import os
import random
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

from milepost.errors import LockedError
from milepost.storage import heartbeat
from milepost.storage.failures import (
    is_unsupported,
    raising_storage_errors,
    refusing_without_renames,
)
from milepost.storage.retry import retrying_on_disk

_POLL_SECONDS = 0.05
_TURN_POLLS = 200
_jitter = random.SystemRandom()  # The global generator belongs to the training.


@contextmanager
def taking_turns(folder: Path) -> Iterator[None]:
    """Holds a folder's `flock` within the block, so that short changes to its files don't overlap.

    The block runs without it where the file system has no `flock`, and after ten seconds of waiting
    for a holder that may be paused. So the files must be able to survive an overlap.
    """
    with ExitStack() as stack:
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            for _ in range(_TURN_POLLS):
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    # Closing alone wouldn't free it in a child that has been forked meanwhile.
                    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                    break
                time.sleep(_POLL_SECONDS)
        yield


@raising_storage_errors
class LocalLock:
    """A `Lock` at a path. Its holder has a claim, and the `flock` if there is one."""

    def __init__(self, path: str) -> None:
        import filelock  # Slow to import, and readers never lock.

        self._path = path
        # Without `flock`, filelock would leave a marker that no other machine ever clears.
        self._flock = filelock.FileLock(path, thread_local=False, fallback_to_soft=False)
        self._claim: _Claim | None = None

    def acquire(self) -> bool:
        if self._claim:
            return True
        device: int | None = None
        try:
            retrying_on_disk(lambda: self._flock.acquire(blocking=False))
            device = os.stat(self._path).st_dev
        except TimeoutError:
            return False
        except OSError as error:
            if not is_unsupported(error, errno.ENOLCK):
                raise
        claim = _Claim(self._path, device)
        try:
            if claim.acquire():
                self._claim = claim
        except OSError as error:
            if error.filename:  # A claim's name would only bewilder.
                raise type(error)(error.errno, error.strerror, self._path) from None
            raise
        finally:
            if not self._claim:
                claim.release()
                self._flock.release()
        return self._claim is not None

    def check(self) -> None:
        if claim := self._claim:
            claim.confirm()

    def release(self) -> None:
        claim, self._claim = self._claim, None
        if claim:
            claim.release()
        self._flock.release()


class _Claim:
    """One process's folder in `NAME.held`, which it renames at each heartbeat."""

    def __init__(self, lock: str, device: int | None) -> None:
        """`device` is that of the lock's file, if this process has its `flock`."""
        self._lock, self._folder, self._device = lock, f"{lock}.held", str(device or "")
        self._period, self._expiry = heartbeat.timing()
        self._pid = os.getpid()
        self._name = ""
        self._renewed_at = 0.0
        self._renewing = threading.RLock()  # A garbage collection may release it on any thread.
        self._loop: heartbeat.HeartbeatLoop | None = None

    def acquire(self) -> bool:
        """Makes the claim and starts its heartbeat. Returns False if another holder is alive."""
        while True:
            for name, record in self._others().items():
                if not self._wait_for_expiry(name, record):
                    return False
            self._name = self._new_name()
            # A holder that leaves just now takes the folder along.
            with suppress(FileNotFoundError, FileExistsError):
                retrying_on_disk(lambda: os.makedirs(self._path(self._name), exist_ok=True))
                if not self._others():
                    break
                os.rmdir(self._path(self._name))
            time.sleep(_jitter.uniform(0, _POLL_SECONDS))
        with refusing_without_renames(os.path.dirname(self._lock), "folders"):
            self._renew()
        self._loop = heartbeat.HeartbeatLoop(self._renew, self._period, self._lock, self._renewing)
        return True

    def confirm(self) -> None:
        """Raises LockedError, or leaves half the expiry for what the holder does next."""
        with self._renewing:
            if not 0 <= time.time() - self._renewed_at < self._expiry / 2 or not self._exists():
                self._renew()

    def release(self) -> None:
        if os.getpid() != self._pid or not self._name:  # A forked child's copy isn't its own.
            return
        if self._loop:
            self._loop.stop(self._period)
        with self._renewing, suppress(OSError):  # One that stays behind expires.
            os.rmdir(self._path(self._name))
            os.rmdir(self._folder)

    def _wait_for_expiry(self, name: str, record: dict[str, Any]) -> bool:
        """Waits until another's claim is renewed (False), or is gone or dead (True)."""
        is_remote = heartbeat.is_from_another_machine(record)
        # The same kernel and mount would have refused our `flock` while that process had its own.
        is_dead = not is_remote and self._device and record.get("device") == self._device
        since, announced = time.monotonic(), False
        while not is_dead:
            if name not in (others := self._others()):
                return not others
            # Another machine's clock may be ahead of ours or behind, so we also time its silence.
            silence, least = time.monotonic() - since, 2 * record["period"] * is_remote
            if silence >= (record["expiry"] if heartbeat.is_alive(record) else least):
                break
            if silence > 1.5 * record["period"] and not announced and heartbeat.is_alive(record):
                announced = True
                left = min(record["expires"] - time.time(), record["expiry"] - silence)
                heartbeat.warn_of_silence(self._lock, record, left)
            time.sleep(_POLL_SECONDS)
        # If it has been renewed at the last moment, the look after our own claim finds it.
        with suppress(FileNotFoundError):
            retrying_on_disk(lambda: os.rmdir(self._path(name)))
        return True

    def _renew(self) -> None:
        started, name = time.time(), self._new_name()
        try:
            retrying_on_disk(lambda: os.replace(self._path(self._name), self._path(name)))
        except (FileNotFoundError, NotADirectoryError):
            # NFS reports this also where a rename went through and only its answer was lost.
            if not os.path.isdir(self._path(name)):
                raise self._lost() from None
        self._name, self._renewed_at = name, started

    def _exists(self) -> bool:
        return os.path.isdir(self._path(self._name))

    def _lost(self) -> LockedError:
        holder = next(iter(self._others().values()), None)
        by = f", and {heartbeat.describe_process(holder)} has it now" if holder else ""
        return LockedError(
            f"The lock {self._lock} was taken over, moved or deleted while this process held it"
            f"{by}. Make sure that only one writer runs, and start it again to resume."
        )

    def _others(self) -> dict[str, dict[str, Any]]:
        try:
            names = retrying_on_disk(lambda: os.listdir(self._folder))
        except (FileNotFoundError, NotADirectoryError):
            return {}
        return {name: record for name in names if name != self._name and (record := _parse(name))}

    def _new_name(self) -> str:
        stamp = heartbeat.stamp()
        fields = {
            "host": stamp["host"][:64],
            "machine": stamp["machine"] or "",
            "pid": stamp["pid"],
            "device": self._device,
            "expires": f"{stamp['expires']:.3f}",
            "period": f"{self._period:g}",
            "expiry": f"{self._expiry:g}",
            "beat": os.urandom(4).hex(),
        }
        return urlencode(fields)

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)


def _parse(name: str) -> dict[str, Any] | None:
    """None for a stranger's file."""
    record: dict[str, Any] = dict(parse_qsl(name))
    try:
        times = {key: float(record[key]) for key in ("expires", "period", "expiry")}
        return record | times | {"pid": int(record["pid"])}
    except (KeyError, ValueError):
        return None
