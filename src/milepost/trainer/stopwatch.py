"""Where a trainer's wall time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from milepost.lifecycle.watchdog.board import ACTIVITIES, Board
from milepost.lifecycle.watchdog.board import Activity as Activity

_STRIDE = len(ACTIVITIES)
_CODES = {activity: code for code, activity in enumerate(ACTIVITIES)}


class Stopwatch:
    """Every moment is booked to exactly one activity. The watchdog sees each switch on `board`."""

    def __init__(self) -> None:
        self.began = time.time()
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._running: tuple[Activity, float] = "starting", time.perf_counter()
        self.board, self._position = Board(), 0
        self._steps_by_task: dict[str | None, int] = {}

    def show_on(self, board: Board) -> None:
        self.board = board
        self.note_progress()

    def switch(self, activity: Activity) -> Activity:
        """Returns the activity that ends."""
        (ended, since), now = self._running, time.perf_counter()
        self._running = activity, now
        self._seconds[ended] += now - since
        self._position += _STRIDE
        self.board.position = self._position + _CODES[activity]
        return ended

    def note_progress(self) -> None:
        """For a long activity that has parts, such as an evaluation's batches."""
        self.switch(self._running[0])

    def note_stage(self) -> None:
        """The first step of a newly built stage may take much longer."""
        self._steps_by_task = {}
        self.board.steps_done = 0
        self.board.stages += 1

    def note_step(self, number: int, task: str | None) -> None:
        """Before the step draws its data."""
        self.board.step = number
        self.board.steps_done = done = self._steps_by_task.get(task, 0)
        self._steps_by_task[task] = done + 1

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        outer = self.switch(activity)
        try:
            yield
        finally:
            self.switch(outer)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """The time is booked as before, but the watchdog takes it for idle."""
        self.board.position = self._position + _STRIDE + _CODES["idle"]
        self._position += _STRIDE
        try:
            yield
        finally:
            self.note_progress()

    def move(self, seconds: float, source: Activity, target: Activity) -> None:
        """Rebooks time that turns out to have gone to another activity."""
        self._seconds[source] -= seconds
        self._seconds[target] += seconds

    def totals(self) -> dict[str, float]:
        seconds = {str(name): spent for name, spent in self._seconds.items()}
        activity, since = self._running
        seconds[activity] += time.perf_counter() - since
        return seconds
