"""Handles the signals that ask a process to stop.

While it trains, `Signals` holds one back until the step has ended and is saved. Any other work has
nothing to save, and `exiting_on_signals` ends it at once.
"""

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
from typing import Any, NoReturn, TypeGuard

from milepost.errors import STOP_SIGNALS, Interrupted

ECHO_SECONDS = 1.0
"""A scheduler signals every process of a job, and a launcher passes the same signal on. So one that
is repeated within this time is no second request."""

unanswered = 0
"""A signal for which `Interrupted` has been raised. A destructor or the user's code may drop it."""

has_caught_sigterm = False
"""Whether `Signals` has ever had one, so that the process is probably saving or closing."""


def stop_signals() -> list[signal.Signals]:
    """The signals to catch. Under `nohup` SIGHUP is ignored, and stays so."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and is_ignored)]


def is_interactive() -> bool:
    """Whether this process is a prompt or a notebook's kernel, which Ctrl-C mustn't end."""
    return hasattr(sys, "ps1") or "ipykernel" in sys.modules


def is_main_thread() -> bool:
    """Whether this thread is the one that can set signal handlers, and that runs them."""
    return threading.current_thread() is threading.main_thread()


class KeyboardInterrupted(Interrupted, KeyboardInterrupt):
    """What Ctrl-C raises after the save, so that a script's `except KeyboardInterrupt` runs."""


class Signals:
    """Turns a stop signal into a flag, `received`, which a loop looks at between two steps."""

    def __init__(self) -> None:
        self.sigterm_times: list[float] = []
        self.intercept: Callable[[int], bool] = lambda _: False
        """The handler calls it with each signal's number, and does no more if it says True."""
        self._received = self._holders = 0
        self._withheld = self._had_sigint = self._is_impatient = False
        self._earlier: dict[int, Any] = {}
        """The handler that each signal had before it was caught."""
        self._displaced: Callable[[int, Any], object] | None = None
        """A handler for SIGTERM that someone has installed since."""

    @property
    def received(self) -> int:
        """The number of the first signal that hasn't been answered, or 0."""
        return 0 if self._withheld else self._received

    @contextmanager
    def caught(self, *, impatient: bool = False) -> Iterator[None]:
        """Within the block, a stop signal only sets `received`. A second Ctrl-C ends at once.

        With `impatient`, so does a second SIGTERM, for where no watchdog would see to that.
        Blocks may overlap, and the earlier handlers come back when the last one ends.
        """
        if not self._holders:
            self._had_sigint, self._received, self._displaced = False, unanswered, None
            self.sigterm_times.clear()
        for number in stop_signals() if is_main_thread() else ():
            if (earlier := signal.signal(number, self._handle)) != self._handle:
                self._earlier[number] = earlier
        self._holders, self._is_impatient = self._holders + 1, impatient
        _catching.add(self)
        try:
            yield
        finally:
            self._holders, self._is_impatient = max(0, self._holders - 1), False
            if not self._holders:
                self._release()

    def reclaim_sigterm(self) -> None:
        """Takes SIGTERM back if a library has installed a handler. `answer` calls that one."""
        # This runs at every step, and `signal.getsignal` raises and catches an error each time.
        handler = _signal.getsignal(signal.SIGTERM)
        if handler != self._handle and callable(handler) and self._holders and is_main_thread():
            self._displaced = handler
            signal.signal(signal.SIGTERM, self._handle)

    @contextmanager
    def withheld(self) -> Iterator[None]:
        """Hides any signal within the block, in which `received` is 0."""
        self._withheld = True
        try:
            yield
        finally:
            self._withheld = False

    def handles(self, number: int) -> bool:
        """Whether this object's handler is the one that is installed for that signal."""
        return bool(_signal.getsignal(number) == self._handle)

    def answer(
        self,
        number: int,
        *,
        passes_on: bool = True,
        ctrl_c: type[Interrupted] = KeyboardInterrupted,
    ) -> NoReturn:
        """Calls the script's own handler, unless `passes_on` is False, and raises `Interrupted`.

        For SIGINT, the class of the error is `ctrl_c`.
        """
        handler = (number == signal.SIGTERM and self._displaced) or self._earlier.get(number)
        try:
            if passes_on and _is_the_scripts(handler):
                with self.withheld():
                    handler(number, None)
        finally:
            self._received, self._had_sigint = 0, False
            self.sigterm_times.clear()
        raise (ctrl_c if number == signal.SIGINT else Interrupted)(number)

    def _release(self) -> None:
        self._received = self._holders = 0
        _catching.discard(self)
        for number, earlier in self._earlier.items() if is_main_thread() else ():
            if signal.getsignal(number) == self._handle:
                handler = (number == signal.SIGTERM and self._displaced) or earlier
                signal.signal(number, handler or signal.SIG_DFL)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        global has_caught_sigterm
        if not self._holders:
            # Another thread couldn't remove this handler, or a later handler has called it.
            self._release()
            if callable(earlier := self._earlier.get(number)):
                earlier(number, frame)
            elif earlier != signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
            return
        if self._withheld and self._received == number and frame is None:
            return  # The script's handler, which `answer` has called, passes it back.
        if self.intercept(number):
            return
        if number == signal.SIGINT:
            if self._had_sigint:
                if is_interactive():  # Keep the user's prompt.
                    self._received, self._had_sigint = 0, False
                    raise KeyboardInterrupt
                os._exit(128 + number)
            self._had_sigint = True
        elif number == signal.SIGTERM:
            has_caught_sigterm = True
            self.sigterm_times.append(now := time.monotonic())
            if self._is_impatient and now - self.sigterm_times[0] > ECHO_SECONDS:
                os._exit(128 + number)
        self._received = self._received or number


_catching: set[Signals] = set()


def is_any_waiting() -> bool:
    """Whether a stop signal has been caught, and has yet to be answered."""
    return any(signals.received for signals in list(_catching))


def _release_in_child() -> None:
    """No step ends in a forked process, such as a pool's, so it gets the earlier handlers back."""
    for signals in list(_catching):
        signals._release()


os.register_at_fork(after_in_child=_release_in_child)


def _is_the_scripts(handler: object) -> TypeGuard[Callable[[int, Any], object]]:
    """Whether it is neither Python's handler for Ctrl-C nor one of this module's."""
    is_ours = getattr(handler, "__module__", None) == __name__
    return callable(handler) and handler is not signal.default_int_handler and not is_ours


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
