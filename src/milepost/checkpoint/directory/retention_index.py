"""A directory's checkpoints in memory, sorted so that retention looks at only a few after a save.

It gives the answers of the rules in `keep_rules`, but is updated one checkpoint at a time.
"""

import copy
import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any

from milepost.checkpoint.directory.keep_rules import KnownSave, Milestones, last_finite, ranking_key
from milepost.checkpoint.policy import Keep


class RetentionIndex:
    """The checkpoints' `entries` by step and their `steps` in order, ranked under one `Keep`."""

    def __init__(self, keep: Keep) -> None:
        self._keep = keep
        self.entries: dict[int, KnownSave] = {}
        self.copies: dict[int, KnownSave] = {}
        """The entries as they were last ranked, for other threads."""
        self.steps: list[int] = []
        self._non_milestones: list[int] = []
        """The steps that neither `every_steps` nor `every_hours` keeps for good."""
        self._milestones = Milestones(keep)
        self._has_milestones = bool(keep.every_steps or keep.every_hours)
        self._is_stale = False
        """Whether `_non_milestones` must be rebuilt, after a change among the older steps."""
        self._ranking: list[tuple[float, int]] = []
        self._ranking_keys: dict[int, tuple[float, int]] = {}
        self._unscored: list[int] = []

    def add(self, entry: KnownSave) -> None:
        """Adds a checkpoint, in place of any other of its step."""
        self.remove(entry.step)
        self.entries[entry.step] = entry
        insort(self.steps, entry.step)
        self._is_stale |= self._has_milestones and entry.step != self.steps[-1]
        self._classify(entry)
        self.rank(entry)

    def remove(self, step: int) -> None:
        """Removes a step, if it is there."""
        if self.entries.pop(step, None):
            del self.copies[step]
            _discard(self.steps, step)
            self._is_stale |= not _discard(self._non_milestones, step) and self._has_milestones
            self._unrank(step)

    def rank(self, entry: KnownSave) -> None:
        """Ranks an entry anew. Call it whenever it may have changed."""
        self.copies[entry.step] = copy.copy(entry)
        self._unrank(entry.step)
        score = entry.scores.get(self._keep.metric or "")
        if score is None:
            insort(self._unscored, entry.step)
        elif key := ranking_key(entry.step, score, self._keep.mode):
            self._ranking_keys[entry.step] = key
            insort(self._ranking, key)

    def best(self) -> set[int]:
        """Returns the steps that `Keep.best` keeps, by the scores that are known so far."""
        return {step for _, step in self._ranking[: self._keep.best]}

    def last_finite(self) -> set[int]:
        """Returns the step that stays because the newer ones have diverged, or none."""
        is_suspect = self.steps and self.entries[self.steps[-1]].non_finite
        return last_finite([self.entries[step] for step in self.steps]) if is_suspect else set()

    def candidates(self, newer: int = 0) -> list[int]:
        """Returns the steps that only a score, a follower or a pin can keep, oldest first.

        With `newer`, that is as it will be after so many more saves.
        """
        self._rebuild_if_stale()
        older = len(self.steps) + newer - (self._keep.last or math.inf)
        limit = self.steps[int(older) - 1] if older > 0 else -1
        return list(takewhile(lambda step: step <= limit, self._non_milestones))

    def is_milestone(self, new: KnownSave) -> bool:
        """Whether `every_steps` or `every_hours` would keep this as the newest checkpoint."""
        self._rebuild_if_stale()
        return bool(copy.copy(self._milestones).reasons(new))

    def newest_unscored(self, count: int | None, other_than: set[int]) -> Iterator[int]:
        """Yields the newest `count` steps without `Keep.metric`, leaving out `other_than`."""
        return islice((step for step in reversed(self._unscored) if step not in other_than), count)

    def _rebuild_if_stale(self) -> None:
        if self._is_stale:
            self._non_milestones, self._milestones, self._is_stale = (
                [],
                Milestones(self._keep),
                False,
            )
            for step in self.steps:
                self._classify(self.entries[step])

    def _classify(self, entry: KnownSave) -> None:
        if not self._milestones.reasons(entry):
            insort(self._non_milestones, entry.step)

    def _unrank(self, step: int) -> None:
        _discard(self._unscored, step)
        if rank := self._ranking_keys.pop(step, None):
            _discard(self._ranking, rank)


def _discard(ordered: list[Any], item: Any) -> bool:
    """Removes an item from a sorted list, and returns whether it was there."""
    position = bisect_left(ordered, item)
    if is_there := ordered[position : position + 1] == [item]:
        del ordered[position]
    return is_there
