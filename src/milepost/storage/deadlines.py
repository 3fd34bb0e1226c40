"""Time-outs for storage that may hang, such as a client without one, or a network file system.

A hung call can't be interrupted, so it runs on a daemon thread, and the caller stops waiting.
"""

import os
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

REQUEST_SECONDS = 60.0
LEAST_BYTES_PER_SECOND = 32 << 10
RETRY_SECONDS = 120.0
"""This long after a request's first failure, no further attempt begins."""


def allowance(size: int) -> float:
    """Returns the seconds that one attempt at a request may take, if it moves `size` bytes."""
    return REQUEST_SECONDS + size / LEAST_BYTES_PER_SECOND


def within(seconds: float, subject: Hashable, action: Callable[[], T]) -> T:
    """Returns what `action` does, or raises TimeoutError after `seconds` without progress.

    It runs on a thread, which can't be cancelled. So the next call about the same `subject` first
    waits for that thread, since an overdue write could otherwise land on top of a later one.
    """
    subject = os.getpid(), subject
    if overdue := _overdue.get(subject):
        overdue.wait(seconds)
        _overdue.pop(subject, None)
    try:
        call = TimedCall(action, "milepost-request")
    except RuntimeError:  # Python 3.12 starts no thread once the program is ending.
        return action()
    try:
        call.wait(seconds)
    except BaseException:
        _overdue[subject] = call
        raise
    return call.result(seconds)


def note_progress() -> None:
    """Restarts the time-out of the `TimedCall` that is running this thread, if one is."""
    if isinstance(call := threading.current_thread(), TimedCall):
        call.progressed_at = time.monotonic()


class TimedCall(threading.Thread, Generic[T]):
    """Starts `action` on a daemon thread of this `name`, which is left behind if it hangs."""

    def __init__(self, action: Callable[[], T], name: str) -> None:
        super().__init__(name=name, daemon=True)
        self._action = action
        self._results: list[T] = []
        self._errors: list[BaseException] = []
        self.progressed_at = 0.0
        self.start()

    def run(self) -> None:
        try:
            self._results.append(self._action())
        except BaseException as error:
            self._errors.append(error)

    def wait(self, seconds: float, heard_at: Callable[[], float] = lambda: 0.0) -> None:
        """Waits for the action to end, and raises TimeoutError after `seconds` without progress.

        Progress is a call of `note_progress` by the action, or whatever `heard_at` returns the
        `time.monotonic` of.
        """
        self.progressed_at = time.monotonic()
        while self.is_alive():
            if (left := max(self.progressed_at, heard_at()) + seconds - time.monotonic()) <= 0:
                raise TimeoutError(f"It gave no answer in {round(seconds, 2):g} s.")
            self.join(left)

    def result(self, seconds: float, heard_at: Callable[[], float] = lambda: 0.0) -> T:
        """Waits as `wait` does, and then returns or raises what the action did. Call it once."""
        self.wait(seconds, heard_at)
        if self._errors:  # Left here, it would form a cycle that keeps the callers alive.
            raise self._errors.pop()
        return self._results.pop()


_overdue: dict[Hashable, TimedCall[Any]] = {}
