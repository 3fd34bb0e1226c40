"""Passes a job's output on as whole lines, since other jobs and a progress bar share the screen."""

import io
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO

_CURSOR_UP = "\x1b[A"


def relay(stream: IO[str], use: Callable[[str], object]) -> threading.Thread:
    """Calls `use` with each line, on a thread that ends when the stream does."""
    assert isinstance(stream, io.TextIOWrapper)
    stream.reconfigure(newline="")  # By default a carriage return would become a newline.

    def pump() -> None:
        with stream:
            for line in _finished_lines(stream):
                with suppress(OSError, ValueError):  # A closed terminal mustn't block the job.
                    use(line)

    thread = threading.Thread(target=pump, name="milepost-relay", daemon=True)
    thread.start()
    return thread


def _finished_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Gives a line that is drawn again and again, such as a tqdm bar, in its last state only.

    A bar is redrawn after a carriage return. An inner one moves down to its row by newlines, and
    then back up.
    """
    line, rows_up = "", 0
    for piece in pieces:
        rows_up += piece.count(_CURSOR_UP)
        if text := piece.rstrip("\r\n"):
            line = text.rpartition(_CURSOR_UP)[2]
        if piece.endswith("\n"):
            if line.strip() or not rows_up:
                yield f"{line}\n"
            line, rows_up = "", max(0, rows_up - 1)
    if line.strip():
        yield f"{line}\n"
