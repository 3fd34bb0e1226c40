"""Books a training process's wall time to its activities, for the goodput and the watchdog."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from milepost.lifecycle.watchdog.board import ACTIVITIES, Board
from milepost.lifecycle.watchdog.board import Activity as Activity

_STRIDE = len(ACTIVITIES)
_CODES = {activity: code for code, activity in enumerate(ACTIVITIES)}


class Stopwatch:
    """Books every moment to exactly one activity. The watchdog sees each switch on `board`."""

    def __init__(self) -> None:
        self.began = time.time()
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self._running: tuple[Activity, float] = "starting", time.perf_counter()
        self.board, self._position = Board(), 0
        self._steps_by_task: dict[str | None, int] = {}

    def show_on(self, board: Board) -> None:
        """Shows the activities on this board from now on."""
        self.board = board
        self.note_progress()

    def switch(self, activity: Activity) -> Activity:
        """Begins an activity, and returns the one that ends."""
        (ended, since), now = self._running, time.perf_counter()
        self._running = activity, now
        self._seconds[ended] += now - since
        self._position += _STRIDE
        self.board.position = self._position + _CODES[activity]
        return ended

    def note_progress(self) -> None:
        """Shows that a long activity has finished a part, such as an evaluation's batch."""
        self.switch(self._running[0])

    def note_stage(self) -> None:
        """Notes that a model has been built, whose first step may take much longer."""
        self._steps_by_task = {}
        self.board.steps_done = 0
        self.board.stages += 1

    def note_step(self, number: int, task: str | None = None) -> None:
        """Notes that this step is the next. Call it before the step draws its data."""
        self.board.step = number
        self.board.steps_done = done = self._steps_by_task.get(task, 0)
        self._steps_by_task[task] = done + 1

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        """Books the block to this activity, and then returns to the one before."""
        outer = self.switch(activity)
        try:
            yield
        finally:
            self.switch(outer)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        """Books the block as before, but has the watchdog take it for idle."""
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
        """Returns the seconds of each activity so far. Any thread may call it."""
        seconds = {str(name): spent for name, spent in self._seconds.items()}
        activity, since = self._running
        seconds[activity] += time.perf_counter() - since
        return seconds
