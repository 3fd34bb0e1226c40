"""Bounds each wait for a mirror.

A call to a hung network file system never returns and can't be stopped, so each runs on a daemon
thread that the caller can leave behind.
"""

import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from milepost.errors import UsageError
from milepost.storage.deadlines import TimedCall

T = TypeVar("T")

LIMIT_VARIABLE = "MILEPOST_MIRROR_SECONDS"
FIRST_ANSWER_SECONDS = 60.0
_LIMIT_SECONDS = 600.0


def limit() -> float:
    """Returns the most seconds to wait for a mirror. Raises UsageError for a bad setting."""
    text = os.environ.get(LIMIT_VARIABLE)
    with suppress(ValueError):
        if 0 < (seconds := float(text or _LIMIT_SECONDS)) < math.inf:
            return min(seconds, threading.TIMEOUT_MAX / 2)
    raise UsageError(f"{LIMIT_VARIABLE} must be a number of seconds, like 600. It is {text!r}.")


def start_daemon(work: Callable[[], None]) -> threading.Thread:
    """Starts a thread for work on the mirror, which won't hold up the program's exit."""
    thread = threading.Thread(target=work, name="milepost-mirror", daemon=True)
    thread.start()
    return thread


def start_call(action: Callable[[], T]) -> TimedCall[T]:
    """Starts one operation on the mirror, whose `result` can be waited for with a time-out."""
    return TimedCall(action, "milepost-mirror")
