"""Writes a training's log, so that a step which is redone shows once and no row is lost.

The log is `metrics.jsonl`. A Trainer's run also gets TensorBoard's events, which are made anew from
the log wherever they lack a row. Logging never interrupts the training: rows that storage refuses
wait in memory. A resume doesn't log the steps up to its checkpoint again, so rows that still wait
when one is published go into a small file of their own, which the next opening takes in.
"""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from operator import attrgetter

from milepost.errors import MilepostError
from milepost.log import Logger
from milepost.run.directory import RunDirectory
from milepost.run.metrics_log import (
    FILE_NAME,
    WAITING_FILE,
    Line,
    MetricsLog,
    each_once,
    folder_to_log_in,
    iterate_rows,
    line_of,
    numbers_of,
    waiting_lines,
)
from milepost.storage import Location

logger = Logger(__name__)


class TrainingLog:
    """The log of one training process. Only rank 0 opens it, and until then it takes no rows.

    Make it a listener of the CheckpointWriter, which then has it make the rows durable before each
    checkpoint. `is_hosted` says that a plug-in writes it.
    """

    def __init__(self, run: RunDirectory, *, is_hosted: bool = False) -> None:
        if run.is_plain:  # It may lack its checkpoint or its log. A run's record is checked alike.
            run.refuse_unfinished_fork()
        self._run, self._is_hosted, self._folder = run, is_hosted, run.train
        self._valid_until: int | None = None
        """Rows in storage after this step are of an abandoned attempt. None while closed."""
        self._files: LogFiles | None = None
        self._resumed_rows: set[tuple[int, frozenset[str]]] = set()
        """The last step's rows, as found at the opening. A host may log that step again."""
        self._last: Line | None = None
        self._next_try = 0.0
        self._error: OSError | None = None
        """Why the files are incomplete. They are then written anew, and not appended to."""
        self._has_warned = False
        self._has_waiting_file = False
        """Whether that file was written since `open`, so that it has no abandoned rows."""
        self._changing = threading.Lock()
        """Keeps the files from being closed or replaced while a save's thread flushes them."""
        self._unsynced: list[Line] = []
        """The rows that aren't known to be durable, whether or not they were written."""
        self._writing = threading.Lock()
        """Guards `_unsynced`. It isn't `_changing`, so that no step waits for a flush."""

    def open(self, step: int) -> dict[str, float]:
        """Cuts the log back to a step that has just been restored, and returns its last metrics."""
        self.close()
        self._valid_until, self._next_try, self._has_waiting_file = step, 0.0, False
        self._unsynced, self._last = [x for x in self._unsynced if x.step <= step], None
        with self._despite_storage():
            self._folder = folder_to_log_in(self._run, is_hosted=self._is_hosted)
        if not self._run.is_plain or self._error or self._has_rows():
            self._open_files()
        if not self._files:
            return {}
        self._resumed_rows = {(line.step, line.names) for line in self._files.rows.last_rows}
        return self._files.rows.last_means

    def write(self, step: int, stage: int, metrics: Mapping[str, float]) -> None:
        """Adds a row, unless the log is past its step. If storage refuses it, it waits."""
        reached = self._last.step if self._last else self._valid_until
        if self._valid_until is None or step < (reached or 0):
            return
        line = line_of(step, stage, time.time(), metrics)
        if step == self._valid_until and (step, line.names) in self._resumed_rows:
            return
        self._last = line
        with self._writing, self._despite_storage():
            self._unsynced.append(line)
            if self._files and not self._error:
                if not (self._run.is_plain and self._files.rows.was_written_by_another()):
                    self._valid_until = step
                    self._files.write(line)
                    return
                self._folder, self._next_try = self._run.own, 0.0
        self._open_files()

    def add_to_last(self, step: int, costs: Mapping[str, float]) -> None:
        """Adds the costs of saving to the last row, if that is this step's."""
        last, files = self._last, self._files
        if last and last.step == step and files and not self._error:
            row = json.loads(last.text)
            line = line_of(step, row["stage"], last.time, numbers_of(row) | dict(costs))
            with self._despite_storage(), self._changing:
                files.replace_last(line, costs)

    def close(self) -> None:
        """Makes the rows durable and closes the files. It never raises: `end` does."""
        if self._valid_until is None:
            return
        self._before_publishing()
        if self._error:  # Writing the files anew may work where appending doesn't.
            self._next_try = 0.0
            self._open_files()
            self._before_publishing()
        with self._changing:
            self._close_files()
        self._valid_until = None

    def end(self, _step: int) -> None:
        """Closes the log, and raises MilepostError if it lacks rows. The writer calls this."""
        self.close()
        if not (self._error and (self._last or self._unsynced or self._has_waiting_file)):
            return
        problem = f"The logs in {self._folder} are incomplete, as they can't be written"
        remedy = "Once storage works again, the same command completes them."
        if self._unsynced:
            first, last = self._unsynced[0].step, self._unsynced[-1].step
            remedy = f"The rows of steps {first} to {last} may be lost."
        message = f"{problem}: {str(self._error).rstrip('.')}. {remedy}"
        logger.failure("%s", message)  # After a stop signal, the caller gets `Interrupted`.
        raise MilepostError(message)

    def _before_publishing(self) -> None:
        """Makes the rows so far durable: in the log, or else in the waiting file."""
        if self._valid_until is None:
            return
        with self._changing, self._despite_storage():
            with self._writing:
                due = list(self._unsynced)
            if self._files and not self._error:
                with self._despite_storage():
                    self._files.flush()
            if due and (self._error or not self._files):
                text = b"".join(line.text + b"\n" for line in self._with_waiting(due))
                (self._folder / WAITING_FILE).write(text)
                self._has_waiting_file = True
            with self._writing:
                del self._unsynced[: len(due)]

    def _has_rows(self) -> bool:
        """A plain directory gets a log only once it has something to log."""
        with self._despite_storage():
            is_logged = any((self._folder / FILE_NAME).log_pieces())
            return is_logged or bool(self._unsynced or waiting_lines(self._folder))
        return True

    def _with_waiting(self, lines: Sequence[Line]) -> list[Line]:
        """Those rows and the waiting file's, less any that an abandoned attempt has left there."""
        limit = math.inf if self._has_waiting_file else self._valid_until or 0
        earlier = [line for line in waiting_lines(self._folder) if line.step <= limit]
        return list(each_once(sorted([*earlier, *lines], key=attrgetter("step"))))

    def _open_files(self) -> None:
        step, started, is_plain = self._valid_until, time.monotonic(), self._run.is_plain
        if step is None or started < self._next_try:
            return
        with self._changing, self._despite_storage():
            self._close_files()
            if self._folder is self._run.train:  # The program may have begun a log meanwhile.
                self._folder = folder_to_log_in(self._run, is_hosted=self._is_hosted)
            with suppress(OSError):  # A start that was killed may have left half a copy.
                self._folder.clear_partial_writes()
            self._unsynced = self._with_waiting(self._unsynced)
            self._files = files = LogFiles(self._folder, step, self._unsynced, is_plain=is_plain)
            if (waiting := self._folder / WAITING_FILE).exists():
                waiting.remove()
                self._folder.sync()
            self._valid_until = max(step, files.rows.last_step)
            self._unsynced, self._error, self._has_waiting_file = [], None, False
            if is_plain and not files.rows.last_rows:  # An empty file would pass for the program's.
                self._close_files()
                files.rows.file.remove()
                return
        # A bucket is slow to fail, and the training mustn't wait for that at every row.
        self._next_try = started + 20 * (time.monotonic() - started)

    def _close_files(self) -> None:
        files, self._files = self._files, None
        if files:
            with self._despite_storage():
                files.close()

    @contextmanager
    def _despite_storage(self) -> Iterator[None]:
        """A row that can't be written is no reason to lose the training since the last save."""
        try:
            yield
        except OSError as error:
            self._error = error.with_traceback(None)
            if not self._has_warned:
                self._has_warned = True
                logger.trouble(
                    "The logs in %s can't be written for now, so their rows wait in memory: %s",
                    *(self._folder, error),
                )


class LogFiles:
    """A folder's `metrics.jsonl` and its events, cut back to a step and open for more rows.

    The `added` rows, which are in the order of their steps, are put in too. A plain directory gets
    no events, since its program logs to TensorBoard by itself if it wants to.
    """

    def __init__(
        self, folder: Location, step: int, added: Sequence[Line] = (), *, is_plain: bool = False
    ) -> None:
        self._folder, self._events = folder, None
        if is_plain:
            self.rows = MetricsLog(folder, step, added, is_plain=True)
            return
        # This imports tensorboardX, which is slow, and of no use to a plain directory.
        from milepost.run.events import EventLog, MissingPoints, Point

        charted = MissingPoints(folder, step)
        self.rows = MetricsLog(folder, step, added, charted.check)
        with ExitStack() as on_failure:
            on_failure.callback(self.rows.close)
            if self.rows.damaged_lines:
                logger.trouble(
                    "%s or its copy has %d damaged lines. Each gets the rows that the other has.",
                    *(self.rows.file, self.rows.damaged_lines),
                )
            if (missing := charted.first_missing) is None:
                self._events = EventLog(folder, step)
            else:
                if missing not in {line.step for line in added}:
                    logger.trouble(
                        "TensorBoard's events in %s are damaged or missing from step %d on, and "
                        "are rebuilt.",
                        *(folder, missing),
                    )
                rest = iterate_rows(folder, after=(intact := min(step, missing - 1)))
                points = (Point(row["step"], time.time(), numbers_of(row)) for row in rest)
                self._events = EventLog(folder, intact, points)
            on_failure.pop_all()

    def write(self, line: Line) -> None:
        """Appends a row."""
        self.rows.write(line)
        if self._events:
            self._events.write(line.step, numbers_of(json.loads(line.text)), line.time)

    def replace_last(self, line: Line, gained: Mapping[str, float]) -> None:
        """Replaces the last row by one that has `gained` metrics. A kill leaves one of the two."""
        if self._events:
            self._events.write(line.step, gained)
        self.rows.flush()
        replaced, self.rows = (
            self.rows,
            MetricsLog(self._folder, line.step, [line], is_plain=not self._events),
        )
        replaced.close()

    def flush(self) -> None:
        """Makes the rows so far durable. Any thread may call it."""
        self.rows.flush()
        if self._events:
            self._events.flush()

    def close(self) -> None:
        """Closes the files, without making them durable."""
        with closing(self.rows):
            if self._events:
                self._events.close()
