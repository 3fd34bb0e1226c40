"""Tries again after storage errors that tend to pass."""

import errno
import functools
import math
import random
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from milepost.log import Logger

logger = Logger(__name__)

T = TypeVar("T")
Arguments = ParamSpec("Arguments")

ATTEMPTS = 7
FIRST_DELAY_SECONDS = 0.25
LONGEST_DELAY_SECONDS = 8.0

# What a network file system says while its server, or a file that it has cached, is changing.
_PASSING_ON_DISK = {
    errno.EAGAIN,
    errno.EBUSY,
    errno.ECONNABORTED,
    errno.ECONNRESET,
    errno.EHOSTDOWN,
    errno.EHOSTUNREACH,
    errno.ENETDOWN,
    errno.ENETUNREACH,
    errno.ESHUTDOWN,
    errno.ESTALE,
    errno.ETIMEDOUT,
}
_TRANSIENT = _PASSING_ON_DISK | {errno.EIO}
_GIVEN_UP = "milepost_retried"
"""Marks an error that has had its attempts, so that an outer `retrying` adds none."""
_jitter = random.SystemRandom()  # The global generator belongs to the training.


def is_transient(error: BaseException) -> bool:
    if isinstance(error, ConnectionError | TimeoutError):
        return True
    return isinstance(error, OSError) and error.errno in _TRANSIENT


def is_read_only(error: OSError) -> bool:
    return isinstance(error, PermissionError) or error.errno in (
        errno.EACCES,
        errno.EPERM,
        errno.EROFS,
    )


def retrying(
    action: Callable[[], T],
    sleep: Callable[[float], None] = time.sleep,
    passes: Callable[[OSError], bool] = is_transient,
    seconds: float = math.inf,
) -> T:
    """Runs `action`, which must be safe to repeat, with capped and jittered back-off.

    No attempt begins more than `seconds` after the first failure.
    """
    deadline, attempts = math.inf, 0
    while True:
        try:
            return action()
        except OSError as error:
            if not passes(error) or getattr(error, _GIVEN_UP, False):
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
    """A disk's `EIO` is left to the caller, since the kernel has tried again already."""
    try:
        return action()
    except OSError as error:
        if not _passes_on_disk(error) or getattr(error, _GIVEN_UP, False):
            raise
    # The second try needs no pause or warning: on NFS, reading a file just replaced is routine.
    return retrying(action, passes=_passes_on_disk)


def repeatable(method: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Marks an operation on a disk that starts from a path, and so is safe to try again."""

    @functools.wraps(method)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> T:
        return retrying_on_disk(lambda: method(*arguments, **options))

    return call


def _passes_on_disk(error: OSError) -> bool:
    return error.errno in _PASSING_ON_DISK
