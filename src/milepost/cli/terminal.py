"""How the command writes to people. The library itself only logs."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Literal, TextIO

from milepost.errors import WAITING_LOGGER


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text, job = record.getMessage(), getattr(record, "job", None)
        is_routine = record.levelno < logging.WARNING
        # Under `run`, the user can see that the sidecars are waiting for the trainer.
        if job and is_routine and record.name == WAITING_LOGGER:
            return
        prefix = "" if is_routine else f"{record.levelname.lower()}: "
        # Looked up each time, since a progress bar swaps the stream while it shows.
        print(prefix + text, file=sys.stderr, flush=True)


class _Forgiving:
    """A stream that drops what it can't write, as on a full disk or to a closed pipe."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def as_a_log(name: Literal["stdout", "stderr"]) -> Iterator[None]:
    """A failure to write to this stream neither ends the command nor changes its exit code."""
    stream = getattr(sys, name)
    setattr(sys, name, _Forgiving(stream))
    try:
        yield
    finally:
        setattr(sys, name, stream)
        try:
            stream.flush()
        except OSError:
            discard(stream)


def discard(stream: TextIO) -> None:
    """Python flushes once more at exit, and would exit with 120 if that failed."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def logging_to_terminal() -> Iterator[None]:
    logger, handler = logging.getLogger("milepost"), _Lines()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 9.95 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24} d {hours % 24} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s"


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that it can't drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
