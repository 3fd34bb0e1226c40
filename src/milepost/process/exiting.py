"""How a process that isn't training ends at a signal."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from milepost.errors import STOP_SIGNALS, Interrupted


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Raises `Interrupted` at a stop signal. Outside training there is nothing to save."""

    def leave(number: int, _frame: object) -> None:
        # A scheduler and the manager may both send one. Only Ctrl-C may cut the cleanup short.
        for other in STOP_SIGNALS:
            signal.signal(other, signal.SIG_DFL if other == signal.SIGINT else signal.SIG_IGN)
        raise Interrupted(number)

    before = {number: signal.signal(number, leave) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
