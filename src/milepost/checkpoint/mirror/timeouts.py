"""Bounds each wait for a mirror. A hung network file system never returns, and can't be stopped."""

import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Generic, TypeVar

from milepost.errors import UsageError

T = TypeVar("T")

LIMIT_VARIABLE = "MILEPOST_MIRROR_SECONDS"
FIRST_ANSWER_SECONDS = 60.0
_LIMIT_SECONDS = 600.0


def limit() -> float:
    text = os.environ.get(LIMIT_VARIABLE)
    with suppress(ValueError):
        if 0 < (seconds := float(text or _LIMIT_SECONDS)) < math.inf:
            return min(seconds, threading.TIMEOUT_MAX / 2)
    raise UsageError(f"{LIMIT_VARIABLE} must be a number of seconds, like 600. It is {text!r}.")


def start_daemon(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="milepost-mirror", daemon=True)
    thread.start()
    return thread


class Errand(Generic[T]):
    """Does one thing on a thread, which is left behind if it hangs."""

    def __init__(self, action: Callable[[], T]) -> None:
        self._answer: Future[T] = Future()
        self._started = time.monotonic()
        self.thread = start_daemon(lambda: self._run(action))

    def result(self, seconds: float, heard_at: Callable[[], float] = lambda: 0.0) -> T:
        """Raises TimeoutError after a silence of `seconds`. `heard_at` tells of signs of life."""
        while not self._answer.done():
            left = max(self._started, heard_at()) + seconds - time.monotonic()
            if left <= 0:
                raise TimeoutError(f"It gave no answer in {seconds:g} s.")
            self.thread.join(left)
        return self._answer.result()

    def _run(self, action: Callable[[], T]) -> None:
        try:
            self._answer.set_result(action())
        except BaseException as error:
            self._answer.set_exception(error)
