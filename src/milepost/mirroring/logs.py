"""Carries the trainer's rows between a run and its mirror. Events are made from them anew."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from milepost.checkpoint import DirectoryView
from milepost.run.metrics_log import FILE_NAME, Line, intact_line, waiting_lines
from milepost.run.training_log import LogFiles
from milepost.storage import Location


class _Logs(LogFiles):
    """Both logs of one folder, cut back to a step."""

    def __init__(self, folder: Location, last_step: int) -> None:
        folder.make_folder()
        super().__init__(folder, last_step)

    @property
    def last_step(self) -> int:
        return max(0, self.rows.last_step)

    def extend(self, lines: Iterable[Line], check: Callable[[], None]) -> None:
        """Returns once they are durable."""
        before = self.last_step
        for line in lines:
            if line.step > self.last_step:
                check()
                self.write(line)
        if self.last_step != before:
            self.flush()


def mend_logs(folder: Location, step: int) -> None:
    _Logs(folder, step).close()


def copy_logs(
    source: Location,
    target: Location,
    step: int,
    check: Callable[[], None] = lambda: None,
) -> None:
    """Up to `step`. The target keeps its own rows as far as its checkpoints vouch for them."""
    waiting = waiting_lines(source)
    written = filter(None, map(intact_line, (source / FILE_NAME).read_log().splitlines()))
    lines = heapq.merge(written, waiting)
    with closing(_Logs(target, DirectoryView(target).newest_step() or 0)) as logs:
        logs.extend((line for line in lines if line.step <= step), check)


class LogSender:
    """Reads on from where it has stopped, so that a pass costs the same however long the run."""

    def __init__(self, near: Location, far: Location) -> None:
        self._near, self._far = near, far
        self._file = Path(near.path) / FILE_NAME
        self._logs: _Logs | None = None
        self._offset, self._last_text = 0, b""

    def send(self, step: int, check: Callable[[], None]) -> None:
        if self._logs and not self._is_in_place():
            self._open(self._logs.last_step - 1)
        elif not self._logs:
            # Later rows may have come from a machine that was lost before their checkpoint did.
            self._open(DirectoryView(self._far).newest_step() or 0)
        assert self._logs
        try:
            # These are read first, since their file is removed once the log has them.
            waiting = [line for line in waiting_lines(self._near) if line.step <= step]
            self._logs.extend(heapq.merge(self._read_on(step), waiting), check)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        logs, self._logs = self._logs, None
        if logs:
            with suppress(OSError):
                logs.close()

    def _open(self, last_step: int) -> None:
        self.close()
        self._offset, self._last_text = 0, b""
        self._logs = _Logs(self._far, last_step)

    def _is_in_place(self) -> bool:
        """False once the last row that was read has been redone, or has got its save's costs."""
        with suppress(FileNotFoundError), self._file.open("rb") as file:
            file.seek(self._offset - len(self._last_text))
            return file.read(len(self._last_text)) == self._last_text
        return True

    def _read_on(self, step: int) -> Iterator[Line]:
        with suppress(FileNotFoundError), self._file.open("rb") as file:
            file.seek(self._offset)
            for text in itertools.takewhile(lambda text: text.endswith(b"\n"), file):
                if line := intact_line(text[:-1]):
                    if line.step > step:
                        return
                    yield line
                self._offset, self._last_text = self._offset + len(text), text
