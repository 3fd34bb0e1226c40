"""Shows Milepost's log on the terminal, and decides what a failure to print means.

The library itself only logs. For most commands, output is just a log, so a full disk or a closed
pipe mustn't end them. For those that exist to print, it must.
"""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal, TextIO

from milepost.errors import WAITING_LOGGER, MilepostError


class _Lines(logging.Handler):
    """Prints each record on standard error, with its level if it is a warning or worse."""

    def emit(self, record: logging.LogRecord) -> None:
        text, job = record.getMessage(), getattr(record, "job", None)
        is_routine = record.levelno < logging.WARNING
        # Under `run`, the user can see that the sidecars are waiting for the trainer.
        if job and is_routine and record.name == WAITING_LOGGER:
            return
        prefix = "" if is_routine else f"{record.levelname.lower()}: "
        # Looked up each time, since a progress bar swaps the stream while it shows.
        print(printable(prefix + text), file=sys.stderr, flush=True)


class _Guarded:
    """A stream whose failures, as on a full disk or to a closed pipe, go to `on_failure`."""

    def __init__(self, stream: TextIO, on_failure: Callable[[OSError], None]) -> None:
        self._stream, self._on_failure = stream, on_failure

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except OSError as error:
            self._on_failure(error)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        try:
            self._stream.flush()
        except OSError as error:
            self._on_failure(error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def as_a_log(name: Literal["stdout", "stderr"]) -> AbstractContextManager[None]:
    """Within the block, a failure to write to this stream is ignored."""
    return _guarding(name, lambda _: None)


def as_a_result() -> AbstractContextManager[None]:
    """Within the block, a failure to write to standard output fails the command."""

    def fail(error: OSError) -> None:
        if isinstance(error, BrokenPipeError):
            raise error
        raise MilepostError(f"Standard output can't be written: {error}") from None

    return _guarding("stdout", fail)


@contextmanager
def _guarding(name: str, on_failure: Callable[[OSError], None]) -> Iterator[None]:
    # For a closed descriptor Python has no stream. The next file to be opened would get its
    # number, and with it whatever a library prints.
    stream = getattr(sys, name) or open(os.devnull, "w")  # noqa: SIM115
    setattr(sys, name, guarded := _Guarded(stream, on_failure))
    try:
        yield
        guarded.flush()
    finally:
        setattr(sys, name, stream)
        try:
            stream.flush()
        except OSError:
            discard(stream)


def discard(stream: TextIO) -> None:
    """Points a broken stream at /dev/null, or Python's last flush would make the exit code 120."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def logging_to_terminal() -> Iterator[None]:
    """Within the block, Milepost's log from INFO up goes to standard error, and only there."""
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


def printable(text: str) -> str:
    """Spells out the control characters in users' text, so that it can't drive the terminal."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
