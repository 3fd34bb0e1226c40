"""The trainer's two logs, `metrics.jsonl` and TensorBoard's events.

Neither can end a run, and what one has lost is rebuilt from the other.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from milepost.log import Logger
from milepost.run.events import EventLog, Point, Restart, read_scalars, read_steps
from milepost.run.metrics_log import Line, MetricsLog, iterate_rows, line_of, numbers_of
from milepost.storage import Location

logger = Logger(__name__)

_MOST_HELD_ROWS = 10_000


class TrainingLogs:
    """Only the first rank opens them. As a Checkpointer's listener, they keep up with its saves."""

    def __init__(self, folder: Location, stage_after: Callable[[int], int]) -> None:
        self._folder, self._stage_after = folder, stage_after
        self._restored_step: int | None = None
        self._rows: MetricsLog | None = None
        self._events: EventLog | None = None
        self._last_written = 0.0
        self._next_try = 0.0
        self._is_failing = False
        self._changing = threading.Lock()
        """Keeps a log from being closed or replaced while a save's thread flushes it."""
        self._held_rows: deque[Line] = deque(maxlen=_MOST_HELD_ROWS)
        self._held_points: deque[Point] = deque(maxlen=_MOST_HELD_ROWS)
        self._writing = threading.Lock()
        """Guards what is held. It isn't `_changing`, so that no step waits for a flush."""

    def open(self, step: int) -> dict[str, float]:
        """Continues from a step that has just been restored, and returns the last means."""
        self.close()
        self._restored_step, self._next_try = step, 0.0
        with suppress(OSError):  # A start that was killed may have left half a copy of the log.
            self._folder.clear_partial_writes()
        with self._despite_storage():
            self._open_if_closed()
        return self._rows.last_means if self._rows else {}

    def write(self, step: int, stage: int, metrics: Mapping[str, float]) -> None:
        """What storage doesn't take now is held, and written once it does."""
        if self._restored_step is None:
            return
        self._last_written = time.time()
        with self._writing:
            self._held_rows.append(line_of(step, stage, self._last_written, metrics))
            self._held_points.append(Point(step, self._last_written, dict(metrics)))
        with self._despite_storage():
            self._open_if_closed()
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
        if self._held_rows:
            self._next_try = 0.0
            with self._despite_storage():
                self._open_if_closed()
        with self._changing:
            self._write_held()
            logs = self._open_logs()
            self._restored_step = self._events = self._rows = None
            self._held_rows.clear()
            self._held_points.clear()
        for log in logs:
            with self._despite_storage():
                try:
                    log.flush()
                finally:
                    log.close()

    def _before_publishing(self) -> None:
        """A resume logs no step up to its checkpoint again, so those must be durable before it."""
        with self._changing:
            self._write_held()
            for log in self._open_logs():
                with self._despite_storage():
                    log.flush()

    def _write_held(self) -> None:
        with self._writing:
            rows, events = self._rows, self._events
            if not (rows and events and (self._held_rows or self._held_points)):
                return
            with self._despite_storage():
                while self._held_rows:
                    rows.write(self._held_rows[0])
                    self._held_rows.popleft()
            with self._despite_storage():
                while self._held_points:
                    step, moment, scalars = self._held_points[0]
                    events.write(step, scalars, moment)
                    self._held_points.popleft()
            self._is_failing = bool(self._held_rows or self._held_points)

    def _open_logs(self) -> list[MetricsLog | EventLog]:
        return [log for log in (self._rows, self._events) if log]

    def _open_if_closed(self) -> None:
        step, started = self._restored_step, time.monotonic()
        if step is None or self._events or started < self._next_try:
            return
        try:
            self._rows, self._events = open_logs(self._folder, step, self._stage_after)
        except OSError:
            # A bucket is slow to fail, and the training mustn't wait for that at every row.
            self._next_try = started + 20 * (time.monotonic() - started)
            raise

    @contextmanager
    def _despite_storage(self) -> Iterator[None]:
        """A row that can't be written is no reason to lose the training since the last save."""
        try:
            yield
        except OSError as error:
            if not self._is_failing:
                logger.warning(
                    "The logs in %s can't be written for now, so their rows wait in memory: %s",
                    *(self._folder, error),
                )
            self._is_failing = True


def open_logs(
    folder: Location, step: int, stage_after: Callable[[int], int]
) -> tuple[MetricsLog, EventLog]:
    """Both logs, cut back to that step, and each with what only the other still had."""
    comparison = _Comparison(folder, step, stage_after)
    rows = MetricsLog(folder, step, comparison.completed)
    try:
        if comparison.rebuilt or rows.damaged_lines:
            logger.warning(
                "%s is damaged or missing. TensorBoard's events give back %d of its rows.",
                *(rows.file, comparison.rebuilt),
            )
        uncharted = comparison.first_uncharted
        return rows, _chart_from(folder, uncharted) if uncharted else EventLog(folder, step)
    except BaseException:
        with suppress(OSError):
            rows.close()
        raise


def _chart_from(folder: Location, step: int) -> EventLog:
    logger.warning(
        "TensorBoard's events in %s are damaged or missing from step %d on, and are rebuilt.",
        *(folder, step),
    )
    events = EventLog(folder, step - 1)
    try:
        for row in iterate_rows(folder, after=step - 1):
            events.write(row["step"], numbers_of(row))
    except BaseException:
        with suppress(OSError):
            events.close()
        raise
    return events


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
