"""How a process that isn't training ends at a signal."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from milepost.errors import STOP_SIGNALS, Interrupted


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Until a trainer takes them over, there is nothing to save: unwind, and exit 128 + signal."""

    def leave(number: int, _frame: object) -> None:
        for other in STOP_SIGNALS:  # A scheduler and the manager may both send one.
            signal.signal(other, signal.SIG_DFL if other == signal.SIGINT else signal.SIG_IGN)
        raise Interrupted(number)

    before = {number: signal.signal(number, leave) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
