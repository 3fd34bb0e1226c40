"""Watches over a run's processes until all have ended."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable

from milepost.errors import Interrupted
from milepost.process.signals import Signals
from milepost.runners.processes import JobProcess

_TICK_SECONDS = 0.05
_SIDECAR_GRACE_SECONDS = 30.0


def supervise(
    processes: list[JobProcess], signals: Signals, poll: Callable[[], None] | None
) -> tuple[JobProcess | None, BaseException] | None:
    """Returns the first thing that went wrong, and in which job, after stopping the others."""
    running = list(processes)
    while running:
        if signals.received:
            stop(running, signals.received)
            failures = [(process, process.finish()) for process in running]
            real = [(p, error) for p, error in failures if isinstance(error, Exception)]
            # A trainer that couldn't save matters more than the signal does.
            lost = [(p, error) for p, error in real if p.job.kind == "trainer"]
            return lost[0] if lost else (None, Interrupted(signals.received))
        for process in [process for process in running if not process.is_running]:
            running.remove(process)
            if error := process.finish():
                stop(running)
                return process, error
        if poll:
            poll()
        time.sleep(_TICK_SECONDS)
    return None


def stop(processes: list[JobProcess], number: int = signal.SIGTERM) -> None:
    """A trainer gets as long as its step and its save take. Sidecars have nothing to lose."""
    for process in processes:
        process.send(number)
    deadline = time.monotonic() + _SIDECAR_GRACE_SECONDS
    for process in processes:
        while process.is_running:
            if process.job.kind != "trainer" and time.monotonic() > deadline:
                process.send(signal.SIGKILL)
            time.sleep(_TICK_SECONDS)
        process.finish()
