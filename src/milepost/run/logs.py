"""The trainer's two logs, `metrics.jsonl` and TensorBoard's events.

What one has lost is rebuilt from the other. Neither can interrupt the training: rows that storage
refuses wait in memory. A resume doesn't log the steps up to its checkpoint again, so rows that
still wait when one is published go into a small file of their own, which the next opening takes in.
A run whose logs are incomplete when it closes raises.
"""

from __future__ import annotations

import heapq
import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress

from milepost.errors import MilepostError
from milepost.log import Logger
from milepost.run.events import EventLog, Point, Restart, read_scalars, read_steps
from milepost.run.metrics_log import (
    WAITING_FILE,
    Line,
    MetricsLog,
    intact_line,
    iterate_rows,
    line_of,
    numbers_of,
)
from milepost.storage import Location

logger = Logger(__name__)


class TrainingLogs:
    """Only the first rank opens them. As a Checkpointer's listener, they keep up with its saves."""

    def __init__(self, folder: Location, stage_after: Callable[[int], int]) -> None:
        self._folder, self._stage_after = folder, stage_after
        self._valid_until: int | None = None
        """Rows in storage after this step are of an abandoned attempt. None while closed."""
        self._rows: MetricsLog | None = None
        self._events: EventLog | None = None
        self._last_written = 0.0
        self._next_try = 0.0
        self._error: OSError | None = None
        """Why the logs are incomplete, for as long as they are."""
        self._has_waiting_file = False
        """Whether that file was written since `open`, so that it has no abandoned rows."""
        self._changing = threading.Lock()
        """Keeps a log from being closed or replaced while a save's thread flushes it."""
        self._unsynced: dict[int, Line] = {}
        """By step, each row that isn't known to be durable, whether it is held or was written."""
        self._held_rows: deque[Line] = deque()
        self._held_points: deque[Point] = deque()
        self._writing = threading.Lock()
        """Guards those three. It isn't `_changing`, so that no step waits for a flush."""

    def open(self, step: int) -> dict[str, float]:
        """Continues from a step that has just been restored, and returns the last means."""
        self.close()
        self._valid_until, self._next_try, self._has_waiting_file = step, 0.0, False
        self._unsynced = {at: line for at, line in self._unsynced.items() if at <= step}
        with suppress(OSError):  # A start that was killed may have left half a copy of the log.
            self._folder.clear_partial_writes()
        self._open_if_closed()
        return self._rows.last_means if self._rows else {}

    def write(self, step: int, stage: int, metrics: Mapping[str, float]) -> None:
        """What storage doesn't take now is held, and written once it does."""
        if self._valid_until is None:
            return
        self._open_if_closed()
        self._last_written = time.time()
        with self._writing:
            self._unsynced[step] = line = line_of(step, stage, self._last_written, metrics)
            if self._rows:
                self._valid_until = step
                self._held_rows.append(line)
                self._held_points.append(Point(step, self._last_written, dict(metrics)))
        self._write_held()

    def add_to_last(
        self, step: int, stage: int, means: Mapping[str, float], costs: Mapping[str, float]
    ) -> None:
        """Adds `costs` to a step that was written without any."""
        rows, events = self._rows, self._events
        if rows and events and rows.last and rows.last.step == step and not self._held_points:
            with self._despite_storage(), self._changing:
                events.write(step, costs)
                rows.replace_last(line_of(step, stage, self._last_written, {**means, **costs}))

    def close(self) -> None:
        """Never raises, since a roll-back closes them too. `end` reports what is missing."""
        if self._valid_until is None:
            return
        self._sync_and_close()
        if self._error:  # Writing the logs anew may work where appending doesn't.
            self._next_try = 0.0
            self._open_if_closed()
            self._sync_and_close()
        self._valid_until = None

    def end(self, _step: int) -> None:
        """Raises MilepostError where the logs lack rows. The Checkpointer calls it as it closes."""
        self.close()
        if not (self._error and (self._last_written or self._unsynced or self._has_waiting_file)):
            return
        problem = f"The logs in {self._folder} are incomplete, as they can't be written"
        remedy = "Once storage works again, the same command completes them."
        if self._unsynced:
            first, last = min(self._unsynced), max(self._unsynced)
            remedy = f"The rows of steps {first} to {last} may be lost."
        message = f"{problem}: {str(self._error).rstrip('.')}. {remedy}"
        logger.failure("%s", message)  # After a stop signal, the caller gets `Interrupted`.
        raise MilepostError(message)

    def _before_publishing(self) -> None:
        """Makes the rows so far durable: in `metrics.jsonl`, or else in the waiting file."""
        if self._valid_until is None:
            return
        with self._changing, self._despite_storage():
            with self._writing:
                due = dict(self._unsynced)
            if not self._sync() and due:
                text = b"".join(line.text + b"\n" for line in self._with_waiting(due))
                (self._folder / WAITING_FILE).write(text)
                self._has_waiting_file = True
            with self._writing:
                for step in due:
                    del self._unsynced[step]

    def _sync(self) -> bool:
        """Returns whether both logs are complete and durable."""
        if not (self._rows and self._events):
            return False
        is_complete = self._write_held()
        with self._despite_storage():
            self._rows.flush()
            self._events.flush()
            if is_complete:
                if self._has_waiting_file:
                    self._remove_waiting_file()
                self._error = None
                return True
        return False

    def _remove_waiting_file(self) -> None:
        if (file := self._folder / WAITING_FILE).exists():
            file.remove()
            self._folder.sync()
        self._has_waiting_file = False

    def _with_waiting(self, lines: Mapping[int, Line]) -> list[Line]:
        """Those rows and the waiting file's, less any that an abandoned attempt has left there."""
        limit = math.inf if self._has_waiting_file else self._valid_until or 0
        earlier = {line.step: line for line in waiting_lines(self._folder) if line.step <= limit}
        return sorted({**earlier, **lines}.values())

    def _sync_and_close(self) -> None:
        self._before_publishing()
        with self._changing:
            for log in [log for log in (self._rows, self._events) if log]:
                with self._despite_storage():
                    log.close()
            self._rows = self._events = None
            self._held_rows.clear()
            self._held_points.clear()

    def _write_held(self) -> bool:
        """Returns whether nothing is held any more."""
        with self._writing:
            rows, events = self._rows, self._events
            if not (rows and events):
                return False
            with self._despite_storage():
                while self._held_rows:
                    rows.write(self._held_rows[0])
                    self._held_rows.popleft()
            with self._despite_storage():
                while self._held_points:
                    step, moment, scalars = self._held_points[0]
                    events.write(step, scalars, moment)
                    self._held_points.popleft()
            return not (self._held_rows or self._held_points)

    def _open_if_closed(self) -> None:
        step, started = self._valid_until, time.monotonic()
        if step is None or self._events or started < self._next_try:
            return
        with self._despite_storage(), self._changing:
            try:
                self._open(step)
            except OSError:
                # A bucket is slow to fail, and the training mustn't wait for that at every row.
                self._next_try = started + 20 * (time.monotonic() - started)
                raise

    def _open(self, step: int) -> None:
        waiting = self._with_waiting(self._unsynced)
        self._unsynced = {line.step: line for line in waiting}
        rows, events = open_logs(self._folder, step, self._stage_after, waiting)
        try:
            self._remove_waiting_file()
        except OSError:
            with closing(rows), closing(events):
                raise
        self._rows, self._events, self._error = rows, events, None
        self._valid_until = max([step, *self._unsynced])
        self._unsynced = {}

    @contextmanager
    def _despite_storage(self) -> Iterator[None]:
        """A row that can't be written is no reason to lose the training since the last save."""
        try:
            yield
        except OSError as error:
            if not self._error:
                logger.trouble(
                    "The logs in %s can't be written for now, so their rows wait in memory: %s",
                    *(self._folder, error),
                )
            self._error = error.with_traceback(None)


def waiting_lines(folder: Location) -> list[Line]:
    """The rows that a trainer has kept aside, since it couldn't add them to `metrics.jsonl`."""
    try:
        return list(filter(None, map(intact_line, (folder / WAITING_FILE).read().splitlines())))
    except FileNotFoundError:
        return []


def open_logs(
    folder: Location, step: int, stage_after: Callable[[int], int], added: Sequence[Line] = ()
) -> tuple[MetricsLog, EventLog]:
    """Both logs, cut back to that step, and each with what only the other still had.

    The `added` rows, which are in order, are put in too, in place of any of the same steps.
    """
    comparison, added_steps = _Comparison(folder, step, stage_after), {line.step for line in added}

    def mend(lines: Iterator[Line]) -> Iterator[Line]:
        others = (line for line in lines if line.step not in added_steps)
        return comparison.completed(heapq.merge(others, added))

    rows = MetricsLog(folder, step, mend)
    try:
        if comparison.rebuilt or rows.damaged_lines:
            logger.trouble(
                "%s is damaged or missing. TensorBoard's events give back %d of its rows.",
                *(rows.file, comparison.rebuilt),
            )
        if not (uncharted := comparison.first_uncharted):
            return rows, EventLog(folder, step)
        if uncharted not in added_steps:
            logger.trouble(
                "TensorBoard's events in %s are damaged or missing from step %d on, and are "
                "rebuilt.",
                *(folder, uncharted),
            )
        charted = min(step, uncharted - 1)
        rest = iterate_rows(folder, after=charted)
        points = (Point(row["step"], time.time(), numbers_of(row)) for row in rest)
        return rows, EventLog(folder, charted, points)
    except BaseException:
        with suppress(OSError):
            rows.close()
        raise


class _Comparison:
    """Walks the two logs side by side, up to `last_step`, so that neither is ever held whole."""

    def __init__(self, folder: Location, last_step: int, stage_after: Callable[[int], int]) -> None:
        self._stage_after = stage_after
        self._charted = _Points(_surviving(lambda: read_steps(folder), last_step))
        self._checked = _Points(_surviving(lambda: read_scalars(folder), last_step))
        self.rebuilt = 0
        self.first_uncharted: int | None = None

    def completed(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines, and one for each step that only the events have."""
        for line in lines:
            yield from self._rebuild_before(line.step)
            # An older point is a withdrawn one, whose withdrawal has been lost.
            if not any(point.time > line.time - 0.001 for point in self._charted.take(line.step)):
                self.first_uncharted = self.first_uncharted or line.step
            yield line
        yield from self._rebuild_before(math.inf)

    def _rebuild_before(self, end: float) -> Iterator[Line]:
        while (step := self._charted.next_step()) is not None and step < end:
            self._charted.take(step)
            if points := self._checked.take(step):
                self.rebuilt += 1
                scalars = {name: value for point in points for name, value in point.scalars.items()}
                yield line_of(step, self._stage_after(step - 1), points[0].time, scalars)


class _Points:
    """Reads no further than it is asked to."""

    def __init__(self, points: Iterator[Point]) -> None:
        self._points = points
        self._next: Point | None = None

    def next_step(self) -> int | None:
        self._next = self._next or next(self._points, None)
        return self._next.step if self._next else None

    def take(self, step: int) -> list[Point]:
        """That step's points. Earlier ones are passed over."""
        found = []
        while (at := self.next_step()) is not None and at <= step:
            found += [self._next] if self._next and at == step else []
            self._next = None
        return found


def _surviving(read: Callable[[], Iterator[Point | Restart]], last_step: int) -> Iterator[Point]:
    """The points up to a step that no later start has dropped, as far as they can be read."""
    with suppress(OSError):
        restarts = [record.step - 1 for record in read() if isinstance(record, Restart)]
        limits = list(itertools.accumulate([last_step, *reversed(restarts)], min))
        latest = 1
        for record in read():
            if isinstance(record, Restart):
                del limits[max(1, len(limits) - 1) :]
            elif latest <= record.step <= limits[-1]:
                latest = record.step
                yield record
