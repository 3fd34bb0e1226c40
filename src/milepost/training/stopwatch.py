"""Where a trainer's wall time goes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Activity = Literal["starting", "steps", "data", "saving", "evaluating", "idle"]


class Stopwatch:
    """Every moment is booked to exactly one activity."""

    def __init__(self) -> None:
        self.began = time.time()
        self._seconds = dict.fromkeys(get_args(Activity), 0.0)
        self._running: tuple[Activity, float] = "starting", time.perf_counter()

    def switch(self, activity: Activity) -> Activity:
        """Returns the activity that ends."""
        (ended, since), now = self._running, time.perf_counter()
        self._running = activity, now
        self._seconds[ended] += now - since
        return ended

    @contextmanager
    def doing(self, activity: Activity) -> Iterator[None]:
        outer = self.switch(activity)
        try:
            yield
        finally:
            self.switch(outer)

    def move(self, seconds: float, source: Activity, target: Activity) -> None:
        """Rebooks time that turns out to have gone to another activity."""
        self._seconds[source] -= seconds
        self._seconds[target] += seconds

    def totals(self) -> dict[str, float]:
        seconds = dict(self._seconds)
        activity, since = self._running
        seconds[activity] += time.perf_counter() - since
        return seconds
