"""Carries scores between a run and its mirror, in both ways, since a sidecar may follow either."""

from __future__ import annotations

from collections.abc import Callable, Collection

from milepost.checkpoint import checkpoints
from milepost.run.directory import RunDirectory
from milepost.run.score_journal import Entry, Journal
from milepost.run.score_writer import ScoreWriter, restore_note
from milepost.storage import Location


class _Side:
    """One job's folder, on one side."""

    def __init__(self, folder: Location) -> None:
        self.results, self._journal = ScoreWriter(folder), Journal(folder)
        self.entries: dict[int, Entry] = {}
        self.replaced: set[int] = set()
        """The steps that a sidecar has scored again since they were first seen."""
        self.read()

    def read(self) -> None:
        if self._journal.read():
            before, self.entries = self.entries, dict(self._journal.entries)
            self.replaced |= {at for at, e in self.entries.items() if before.get(at, e) != e}

    def give(self, other: _Side, last_step: int, check: Callable[[], None]) -> int | None:
        """Returns the highest step that it has given."""
        given = None
        for step in sorted(step for step in self.entries if step <= last_step):
            entry, theirs = self.entries[step], other.entries.get(step)
            is_news = theirs and entry.text not in ("", theirs.text)
            if not theirs or (is_news and (step in self.replaced or not theirs.text)):
                check()
                other.results.copy(entry, self.results.folder)
                other.entries[step], given = entry, step
            self.replaced.discard(step)
        return given


class ScoreExchange:
    """`only` limits it to some jobs."""

    def __init__(self, near: RunDirectory, far: RunDirectory, only: Collection[str] | None) -> None:
        self._near, self._far, self._only = near, far, only
        self._sides: dict[str, tuple[_Side, _Side]] = {}

    def send(self, last_step: int, check: Callable[[], None]) -> None:
        for ours, theirs in self._jobs_of(self._near):
            ours.read()
            ours.give(theirs, last_step, check)

    def receive(self, last_step: int, check: Callable[[], None]) -> int | None:
        """Returns the highest step that has come."""
        steps = []
        for ours, theirs in self._jobs_of(self._far):
            ours.read()
            theirs.read()
            steps.append(theirs.give(ours, last_step, check))
        return max((step for step in steps if step is not None), default=None)

    def note_on_checkpoints(self, run: RunDirectory) -> None:
        """One side's copy of one that the other has already deleted would wait on for its score."""
        for checkpoint in checkpoints(run.train):
            for job, (ours, _) in self._sides.items():
                restore_note(checkpoint, job, ours.entries.get(checkpoint.step))

    def has_sent_after(self, step: int) -> bool:
        return any(max(far.entries, default=0) > step for _, far in self._jobs_of(self._far))

    def close(self) -> None:
        sides, self._sides = self._sides, {}
        for pair in sides.values():
            for side in pair:
                side.results.close()

    def _jobs_of(self, run: RunDirectory) -> list[tuple[_Side, _Side]]:
        jobs = [job for job in run.sidecar_names() if self._only is None or job in self._only]
        for job in jobs:
            if job not in self._sides:
                self._sides[job] = _Side(self._near.sidecar(job)), _Side(self._far.sidecar(job))
        return [self._sides[job] for job in jobs]
