"""Where a run's wall time went, summed over every start of its trainer."""

import itertools
import math
from collections.abc import Sequence

from milepost.run.job_status import JobRecord
from milepost.run.records import number

LABELS = {
    "useful": "useful steps",
    "redone": "steps redone",
    "saving": "blocked on saving",
    "data": "waiting for data",
    "evaluating": "evaluating",
    "starting": "starting up",
    "stalled": "stalled",
    "down": "down time",
}
_BOOKED = ("saving", "data", "evaluating", "starting")

Attempts = Sequence[JobRecord]
"""The last record of each start of the trainer, oldest first."""


def split_time(attempts: Attempts) -> dict[str, float]:
    """Seconds for each of `LABELS`.

    A killed attempt's last moments, up to a heartbeat's length, count as down time.
    """
    split = dict.fromkeys(LABELS, 0.0)
    attempts = _without_idle_starts(attempts)
    later_start = math.inf
    for attempt in reversed(attempts):
        spent, stalled = attempt.get("seconds"), attempt.get("stalled_seconds")
        seconds = {name: number(spent, name) for name in (*_BOOKED, "steps", "idle")}
        for name in (*_BOOKED, "steps"):
            split["stalled"] += (lost := min(seconds[name], number(stalled, name)))
            seconds[name] -= lost
        for name in _BOOKED:
            split[name] += number(seconds, name)
        split["down"] += number(seconds, "idle")
        if "first_step" in attempt:
            # Steps beyond the point that a later attempt resumed from were done again.
            first, taken = number(attempt, "first_step"), number(attempt, "steps_taken")
            kept = max(0.0, min(number(attempt, "step"), later_start) - first)
            share = min(1.0, kept / taken) if taken else 1.0
            split["useful"] += number(seconds, "steps") * share
            split["redone"] += number(seconds, "steps") * (1 - share)
            later_start = min(later_start, first)
    for earlier, later in itertools.pairwise(attempts):
        # The wait between finishing a run and extending it isn't down time.
        if earlier.get("state") != "finished" and (last_seen := number(earlier, "time")):
            split["down"] += max(0.0, number(later, "started") - last_seen)
    return split


def restarts(attempts: Attempts) -> list[int | None]:
    """Returns the step that each later start resumed from, or None if it didn't get that far."""
    later = _without_idle_starts(attempts)[1:]
    return [int(number(a, "first_step")) if "first_step" in a else None for a in later]


def _without_idle_starts(attempts: Attempts) -> Attempts:
    """Leaves out each start of a finished run that took no step, as one to see its summary."""
    kept: list[JobRecord] = []
    for attempt in attempts:
        after_the_end = kept and kept[-1].get("state") == "finished"
        if not (
            after_the_end and attempt.get("state") != "running" and not attempt.get("steps_taken")
        ):
            kept.append(attempt)
    return kept
