"""Threads for saves and restores. Unlike an executor's, they work while the interpreter exits."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


class WaitableThread:
    """A thread that can be waited for again after Ctrl-C has cut a wait short.

    Before Python 3.13, an interrupted `Thread.join` leaves a running thread marked as ended.
    """

    def __init__(self, work: Callable[[], object], name: str, *, daemon: bool = False) -> None:
        self._released, self._ended = threading.Event(), threading.Event()
        # No daemon by default, so a program that ends without closing gets its last checkpoint.
        self._thread = threading.Thread(target=self._run, args=[work], name=name, daemon=daemon)

    @property
    def is_current(self) -> bool:
        """Whether the caller is running on this thread."""
        return self._thread is threading.current_thread()

    @property
    def has_ended(self) -> bool:
        """Whether the work is over, or was never started."""
        return self._ended.is_set() or self._thread.ident is None

    def start(self) -> bool:
        """Starts the work. Returns False if no thread can be started, as at the program's exit."""
        try:
            self._thread.start()
        except RuntimeError:
            return False
        finally:
            self._released.set()
        return True

    def wait(self) -> None:
        """Returns once the work is over, or at once if it was never started."""
        if self._thread.ident is not None:
            self._ended.wait()
            self._thread.join()

    def _run(self, work: Callable[[], object]) -> None:
        try:
            # Let `start` return before the work takes the GIL. The wait is bounded, since a
            # signal's handler may hold `start` up.
            self._released.wait(0.05)
            work()
        finally:
            self._ended.set()


def for_each(
    items: Iterable[T], action: Callable[[T], object], threads: int, *, daemon: bool = False
) -> None:
    """Calls `action` for each item, on up to `threads` threads, of which the caller's is one.

    It stops at the first failure, and raises that once no thread is working any more. With
    `daemon`, a thread that hangs holds up neither the program's exit nor a Ctrl-C during that wait.
    """
    waiting = deque(items)
    failures: list[BaseException] = []

    def work() -> None:
        try:
            while not failures:
                try:
                    item = waiting.popleft()
                except IndexError:
                    return
                action(item)
        except BaseException as error:
            failures.append(error)

    count = min(threads, len(waiting)) - 1
    helpers = [WaitableThread(work, "milepost-io", daemon=daemon) for _ in range(count)]
    try:
        for helper in helpers:
            helper.start()
        work()
    except BaseException as interruption:
        failures.insert(0, interruption)
    while helpers:
        try:
            helpers[-1].wait()
            helpers.pop()
        except BaseException as interruption:
            if daemon:
                raise
            # Wait on, or the caller would close files that a thread still uses.
            failures.insert(0, interruption)
    if failures:
        raise failures[0]
