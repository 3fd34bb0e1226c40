"""Retries operations after storage errors that tend to pass, which `failures` tells apart."""

import functools
import math
import random
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from milepost.log import Logger
from milepost.storage.failures import is_network_trouble, is_transient

logger = Logger(__name__)

T = TypeVar("T")
Arguments = ParamSpec("Arguments")

ATTEMPTS = 7
FIRST_DELAY_SECONDS = 0.25
LONGEST_DELAY_SECONDS = 8.0

_GIVEN_UP = "milepost_retried"
"""Marks an error that has had its attempts, so that an outer `retrying` adds none."""
_jitter = random.SystemRandom()  # The global generator belongs to the training.


def retrying(
    action: Callable[[], T],
    sleep: Callable[[float], None] = time.sleep,
    is_retryable: Callable[[OSError], bool] = is_transient,
    seconds: float = math.inf,
) -> T:
    """Returns what `action` does, and calls it again after each `OSError` that `is_retryable`.

    The action must be safe to repeat. The pauses grow, with jitter and a cap. The last error is
    raised after `ATTEMPTS`, or when the next would begin more than `seconds` after the first
    failure. An outer `retrying` doesn't try that error again.
    """
    deadline, attempts = math.inf, 0
    while True:
        try:
            return action()
        except OSError as error:
            if not is_retryable(error) or getattr(error, _GIVEN_UP, False):
                raise
            longest = min(LONGEST_DELAY_SECONDS, FIRST_DELAY_SECONDS * 2**attempts)
            delay = _jitter.uniform(longest / 2, longest)
            deadline, attempts = min(deadline, time.monotonic() + seconds), attempts + 1
            if attempts >= ATTEMPTS or time.monotonic() + delay > deadline:
                setattr(error, _GIVEN_UP, True)
                raise
            logger.trouble("Storage failed (%s). Trying again in %.1f s.", error, delay)
        sleep(delay)


def retrying_on_disk(action: Callable[[], T]) -> T:
    """Runs `action` as `retrying` does, but retries only a network file system's trouble.

    A disk's `EIO` is raised at once, since the kernel has tried again already.
    """
    try:
        return action()
    except OSError as error:
        if not is_network_trouble(error) or getattr(error, _GIVEN_UP, False):
            raise
    # The second try needs no pause or warning: on NFS, reading a file just replaced is routine.
    return retrying(action, is_retryable=is_network_trouble)


def repeatable(method: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Decorates a disk operation that is safe to repeat, so that it runs in `retrying_on_disk`."""

    @functools.wraps(method)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> T:
        return retrying_on_disk(lambda: method(*arguments, **options))

    return call
