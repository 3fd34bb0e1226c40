"""Starts a job's process, or hands over a trainer's process that was given a head start.

Importing torch takes seconds, and both the manager and the trainer need it. So `milepost run`
starts the trainer's process first, and the two import it side by side. This module imports no
torch.
"""

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from milepost.lifecycle.watchdog.board import new_file
from milepost.runtime.child_process import ChildProcess

EARLY = "--early"
"""Has the process import torch before it reads its orders."""
_SET_BY_IMPORTS = ("TORCHINDUCTOR_CACHE_DIR", "CRC32C_SW_MODE")
"""Libraries set these as they are imported, and will do the same in the job's process."""


class IdleProcess(NamedTuple):
    """A job's process that has yet to get its orders."""

    process: ChildProcess
    board: IO[bytes]
    """Shared memory in which a trainer shows its step, so that it is known however it has died."""
    surroundings: tuple[str, dict[str, str]]
    """The working directory and the environment that it was started with."""


_early: list[IdleProcess] = []


@contextmanager
def head_start(threads: int) -> Iterator[None]:
    """Starts a trainer's process now, with a guess of its threads, for `spawn` to hand over.

    If it hasn't been handed over by the end of the block, it is killed.
    """
    _early.append(_spawn("trainer", threads, EARLY))
    try:
        yield
    finally:
        _discard_early()


def spawn(job: str, threads: int) -> IdleProcess:
    """Returns a process for the job: the early one, if a new one would start just as it did."""
    if job == "trainer":
        if _early and _early[0].surroundings == _surroundings(threads):
            return _early.pop()
        _discard_early()
    return _spawn(job, threads)


def _surroundings(threads: int) -> tuple[str, dict[str, str]]:
    variables = {name: value for name, value in os.environ.items() if name not in _SET_BY_IMPORTS}
    return os.getcwd(), variables | {"OMP_NUM_THREADS": str(threads)}


def _spawn(job: str, threads: int, *arguments: str) -> IdleProcess:
    board, surroundings = new_file(), _surroundings(threads)
    process = ChildProcess(
        "milepost.launch.job_main",
        *arguments,
        flags=["-u"],
        job=job,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=[board.fileno()],
        env=os.environ | surroundings[1],
        # In its own session the child doesn't get Ctrl-C, so the manager can pass it on once.
        start_new_session=True,
    )
    return IdleProcess(process, board, surroundings)


def _discard_early() -> None:
    while _early:
        unused = _early.pop()
        with unused.process, unused.board:
            unused.process.kill()
