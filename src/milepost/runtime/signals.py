"""Turns a request to end the process into a flag, which the loop looks at between steps."""

import _signal  # type: ignore[import-not-found]
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from milepost.errors import STOP_SIGNALS, Interrupted

ECHO_SECONDS = 1.0
"""A scheduler signals every process of a job, and a launcher passes the same signal on. So one that
is repeated within this time is no second request."""

unanswered = 0
"""A signal for which `Interrupted` has been raised. A destructor or the user's code may drop it."""

has_caught_sigterm = False
"""Whether `Signals` has ever had one, so that the process is probably saving or closing."""


def stop_signals() -> list[signal.Signals]:
    """Those to catch. Under `nohup` SIGHUP is ignored, and stays so."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and is_ignored)]


def is_interactive() -> bool:
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


class Signals:
    def __init__(self) -> None:
        self.sigterm_times: list[float] = []
        self._received = 0
        self._withheld = False
        self.are_caught = False
        self._had_sigint = self._is_impatient = False
        self._displaced_handler: Callable[[int, Any], object] | None = None

    @contextmanager
    def caught(self, *, impatient: bool = False) -> Iterator[None]:
        """Within the block, a stop signal only sets `received`. A second Ctrl-C ends at once.

        With `impatient`, so does a second SIGTERM, for where no watchdog would see to that.
        """
        self._is_impatient = impatient
        self._had_sigint, self.are_caught, self._received = False, True, unanswered
        numbers = stop_signals() if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            received, self._received, self.are_caught = self._received, 0, False
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            if received == signal.SIGTERM and self._displaced_handler:
                self._displaced_handler(received, None)

    def reclaim_sigterm(self) -> None:
        """Takes SIGTERM back if a hook has installed a handler. That one runs after the save."""
        # This runs at every step, and `signal.getsignal` raises and catches an error each time.
        handler = _signal.getsignal(signal.SIGTERM)
        if handler == self._handle:
            return
        is_main = threading.current_thread() is threading.main_thread()
        if callable(handler) and self.are_caught and is_main:
            self._displaced_handler = handler
            signal.signal(signal.SIGTERM, self._handle)

    @contextmanager
    def withheld(self) -> Iterator[None]:
        """`received` stays 0 within the block."""
        self._withheld = True
        try:
            yield
        finally:
            self._withheld = False

    @property
    def received(self) -> int:
        """The first signal's number, or 0."""
        return 0 if self._withheld else self._received

    def _handle(self, number: int, _frame: object) -> None:
        global has_caught_sigterm
        if number == signal.SIGINT:
            if self._had_sigint:
                if is_interactive():  # Keep the user's prompt.
                    raise KeyboardInterrupt
                os._exit(128 + number)
            self._had_sigint = True
        elif number == signal.SIGTERM:
            has_caught_sigterm = True
            self.sigterm_times.append(now := time.monotonic())
            if self._is_impatient and now - self.sigterm_times[0] > ECHO_SECONDS:
                os._exit(128 + number)
        self._received = self._received or number


@contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Raises `Interrupted` at a stop signal. Outside training there is nothing to save."""
    global unanswered
    imports, first_heard = _imports_under_way(None), 0.0

    def leave(number: int, frame: FrameType | None) -> None:
        global unanswered
        nonlocal first_heard
        if unanswered:
            # A scheduler and the manager may both send one, which mustn't cut the cleanup short.
            if number == signal.SIGINT or time.monotonic() - first_heard > ECHO_SECONDS:
                os._exit(128 + number)
        elif _imports_under_way(frame) > imports:
            os._exit(128 + number)  # An import may swallow an exception, or crash at one.
        else:
            unanswered, first_heard = number, time.monotonic()
            raise Interrupted(number)

    before = {number: signal.signal(number, leave) for number in stop_signals()}
    try:
        yield
        if unanswered:
            raise Interrupted(unanswered)
    finally:
        unanswered = 0
        for number, handler in before.items():
            signal.signal(number, handler)


def _imports_under_way(newest: FrameType | None) -> int:
    frames = traceback.walk_stack(newest)
    return sum(frame.f_code.co_name == "_find_and_load" for frame, _ in frames)
