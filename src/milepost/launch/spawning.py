"""Starts a job's process, or hands over one that was started ahead of need. Imports no torch."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from milepost.lifecycle.watchdog.board import new_file

EARLY = "--early"
"""Has the process import torch before it reads its orders."""
_SET_BY_IMPORTS = ("TORCHINDUCTOR_CACHE_DIR", "CRC32C_SW_MODE")
"""Libraries set these as they are imported, and will do the same in the job's process."""


class Spawned(NamedTuple):
    process: "subprocess.Popen[str]"
    messages: int
    """This end of the pipe for its logs and its failure."""
    channel: int
    """The number that the other end has there."""
    board: IO[bytes]
    """For a trainer to show its step on, which can then be read however it has died."""
    surroundings: tuple[str, dict[str, str]]


_early: list[Spawned] = []


@contextmanager
def head_start(threads: int) -> Iterator[None]:
    """Lets a trainer import torch while this process does, on a guess of its threads."""
    _early.append(_spawn(threads, EARLY))
    try:
        yield
    finally:
        _discard_early()


def spawn(threads: int, *, is_trainer: bool) -> Spawned:
    """The early process serves only if a new one would start just as it did."""
    if is_trainer:
        if _early and _early[0].surroundings == _surroundings(threads):
            return _early.pop()
        _discard_early()
    return _spawn(threads)


def _surroundings(threads: int) -> tuple[str, dict[str, str]]:
    variables = {name: value for name, value in os.environ.items() if name not in _SET_BY_IMPORTS}
    return os.getcwd(), variables | {"OMP_NUM_THREADS": str(threads)}


def _spawn(threads: int, *flags: str) -> Spawned:
    (reading, writing), surroundings = os.pipe(), _surroundings(threads)
    board = new_file()
    process = subprocess.Popen(
        [sys.executable, "-u", "-P", "-m", "milepost.launch.child", *flags],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=[writing, board.fileno()],
        env=os.environ | surroundings[1],
        # In its own session the child doesn't get Ctrl-C, so the manager can pass it on once.
        start_new_session=True,
        text=True,
        errors="replace",
    )
    os.close(writing)
    return Spawned(process, reading, writing, board, surroundings)


def _discard_early() -> None:
    while _early:
        unused = _early.pop()
        with unused.process:
            unused.process.kill()
        os.close(unused.messages)
        unused.board.close()
