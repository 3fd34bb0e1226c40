"""The writer's lock on an object store.

The lock is a folder of numbered records, and whoever made the highest holds it. Taking it means
creating the next number with a conditional write, which only one contender can win. The holder
rewrites its record as a heartbeat. Others judge it by how long they see it stay the same, on their
own clock, so the clocks of different machines needn't agree.
"""

from __future__ import annotations

import errno
import json
import os
import sys
import threading
import time
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

from milepost.errors import LockedError
from milepost.log import Logger
from milepost.storage import heartbeat
from milepost.storage.location import LapsedLockError
from milepost.storage.remote.object_store import Store

logger = Logger(__name__)

_DIGITS = 10
_READ_ATTEMPTS = 10
_writes_conditionally: dict[Hashable, bool] = {}


def _now() -> float:
    if sys.platform == "linux":  # On Linux, the monotonic clock stands still during a suspend.
        return time.clock_gettime(time.CLOCK_BOOTTIME)
    return time.monotonic()


class RemoteLock:
    """A `Lock` whose records lie in the folder `key`, each numbered by its *generation*."""

    def __init__(self, store: Store, key: str) -> None:
        self._store = store
        self._folder = key
        self._shown = store.endpoint.shown(key)
        self._period, self._expiry = heartbeat.timing()
        self._owner = ""
        self._holding_pid: int | None = None
        self._lost_to: str | None = None
        self._renewed_at = 0.0
        self._renewing = threading.Lock()
        self._loop: heartbeat.HeartbeatLoop | None = None

    def acquire(self) -> bool:
        if self._holding_pid == os.getpid() and self._lost_to is None:
            return True
        self._owner = os.urandom(16).hex()
        self._store.make_folder(self._folder)
        generation, record = self._latest()
        if not _is_free(record) and not self._wait_for_expiry(generation, record):
            generation, record = self._latest()
            if not _is_free(record):
                return False
        if not self._claim(generation + 1):
            return False
        self._holding_pid, self._lost_to = os.getpid(), None
        self._loop = heartbeat.HeartbeatLoop(self._beat, self._period, self._shown, self._renewing)
        return True

    def check(self) -> None:
        if self._holding_pid != os.getpid():
            raise LockedError(f"This process doesn't hold {self._shown}.")
        with self._renewing:
            try:
                generation = self._confirm()
                if not self._is_fresh():
                    self._renew(generation)
            except OSError as error:
                if self._is_fresh():
                    raise
                raise self._lapsed() from error
            if not self._is_fresh():
                raise self._lapsed()

    def release(self) -> None:
        if self._holding_pid != os.getpid():  # A forked child mustn't free its parent's lock.
            return
        self._holding_pid = None
        if self._loop:
            self._loop.stop(timeout=0)
        with self._renewing, suppress(LockedError):
            try:
                self._store.put(self._key(self._confirm()), self._record(released=True))
            except OSError as error:
                logger.trouble("The lock wasn't released, and will expire instead. %s", error)

    def _wait_for_expiry(self, generation: int, record: dict[str, Any]) -> bool:
        """Watches the holder's record until it changes (False) or expires (True)."""
        period = _seconds(record, "period", self._period)
        expiry = _seconds(record, "expiry", self._expiry)
        first_seen, announced = _now(), False
        while True:
            time.sleep(min(period, self._period) / 5)
            silence = _now() - first_seen
            if self._latest() != (generation, record):
                return False
            if silence > 1.5 * period and not announced:
                announced = True
                heartbeat.warn_of_silence(self._shown, record, expiry - silence)
            if silence >= expiry:
                return True

    def _claim(self, generation: int) -> bool:
        started = _now()
        # A retried create may collide with its own first attempt, so the record is read to learn
        # who won.
        self._create(generation)
        if not self._is_conditional(generation):
            time.sleep(self._period)  # A rival's write that is on its way will have landed.
        # This also catches a late claim to a number that has been used and cleared away.
        if self._latest()[1].get("owner") != self._owner:
            return False
        self._renewed_at = started
        with suppress(OSError):
            for older in self._generations():
                if older < generation:
                    self._store.delete(self._key(older))
        return True

    def _create(self, generation: int) -> bool:
        try:
            self._store.create(self._key(generation), self._record())
        except FileExistsError:
            return False
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            raise self._store.failure(
                errno.ENOSYS,
                self._folder,
                "The store refuses conditional writes (If-None-Match), which the lock needs. "
                "Use a store that has them, or a file system.",
            ) from None
        return True

    def _is_conditional(self, generation: int) -> bool:
        """Some stores ignore the condition, which shows when a record is created twice."""
        if self._store.identity not in _writes_conditionally:
            if self._latest()[1].get("owner") != self._owner:
                return True  # The claim is lost anyway.
            _writes_conditionally[self._store.identity] = not self._create(generation)
            if not _writes_conditionally[self._store.identity]:
                # Both may pass `acquire`, but the record has one owner, and `check` reads it.
                logger.notice(
                    "%s ignores conditional writes. Of two writers that start at the same moment, "
                    "the second may be refused only when it saves.",
                    self._store.endpoint.shown(""),
                )
        return _writes_conditionally[self._store.identity]

    def _beat(self) -> None:
        self._renew(self._confirm())

    def _renew(self, generation: int) -> None:
        if self._is_fresh():
            started = _now()
            self._store.put(self._key(generation), self._record())
            if self._is_fresh():
                self._renewed_at = started
                return
        # After such a silence a contender may be about to take over. Only winning the next
        # number shows that none has, and that none will.
        if not self._claim(generation + 1):
            self._confirm()

    def _confirm(self) -> int:
        """Returns the generation that this process holds, or raises LockedError."""
        if self._lost_to is None:
            generation, record = self._latest()
            if record.get("owner") == self._owner:
                return generation
            holder = heartbeat.describe_process(record)
            self._lost_to = f"taken over by {holder}" if generation else "deleted"
        raise LockedError(
            f"{self._shown} was {self._lost_to}, so this process may no longer write there. "
            "Make sure that only one writer runs, and start it again."
        )

    def _lapsed(self) -> LockedError:
        return LapsedLockError(
            f"{self._shown} couldn't be renewed in time, so another writer may have taken over. "
            "Start again once the store answers promptly."
        )

    def _is_fresh(self) -> bool:
        """Whether half the expiry is left, for a commit that follows `check` to arrive in."""
        return _now() - self._renewed_at < self._expiry / 2

    def _latest(self) -> tuple[int, dict[str, Any]]:
        for _ in range(_READ_ATTEMPTS):
            generation = max(self._generations(), default=0)
            if not generation:
                return 0, {"released": True}
            try:
                record = json.loads(self._store.get(self._key(generation)))
            except FileNotFoundError:
                continue  # Cleared away by a newer holder.
            except ValueError:
                record = None
            return generation, record if isinstance(record, dict) else {}
        raise self._store.failure(errno.EBUSY, self._folder, "Its records vanish when read.")

    def _generations(self) -> list[int]:
        entries = self._store.entries(self._folder)
        files = (name for name, is_folder in entries.items() if not is_folder)
        return [int(name) for name in files if len(name) == _DIGITS and name.isdecimal()]

    def _key(self, generation: int) -> str:
        return f"{self._folder}/{generation:0{_DIGITS}d}"

    def _record(self, *, released: bool = False) -> bytes:
        record = heartbeat.stamp() | {
            "owner": self._owner,
            "beat": os.urandom(8).hex(),
            "period": self._period,
            "expiry": self._expiry,
            "released": released,
        }
        return json.dumps(record).encode()


def _is_free(record: dict[str, Any]) -> bool:
    return record.get("released") is True


def _seconds(record: dict[str, Any], name: str, default: float) -> float:
    """The holder's own timing counts, since it may have been started with another."""
    value = record.get(name)
    return value if isinstance(value, int | float) and value > 0 else default
