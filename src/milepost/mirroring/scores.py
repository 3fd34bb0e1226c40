"""Carries scores between a run and its mirror, in both ways, since a sidecar may follow either."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import closing

from milepost.checkpoint import checkpoints
from milepost.run.directory import RunDirectory
from milepost.run.results import Results
from milepost.run.score_journal import Entry, Journal, Withdrawals
from milepost.run.scores import parse_score, scored_steps
from milepost.storage import Location


class _Side:
    """One job's folder, on one side."""

    def __init__(self, folder: Location) -> None:
        self.results, self._journal = Results(folder), Journal(folder)
        self._withdrawals = Withdrawals()
        self.entries: dict[int, Entry] = {}
        self.replaced: set[int] = set()
        """The steps that a sidecar has scored again since they were first seen."""
        if not self._journal.read() and scored_steps(folder):  # The first release has no journal.
            with closing(Results(folder)) as results:
                results.catch_up()
        self.read(is_first=True)

    def read(self, *, is_first: bool = False) -> None:
        has_changed, withdrawals = (
            self._journal.read(),
            Withdrawals.read(self.results.folder.parent),
        )
        if is_first or has_changed or withdrawals != self._withdrawals:
            before, self._withdrawals = self.entries, withdrawals
            entries = self._journal.entries.items()
            self.entries = {at: e for at, e in entries if not withdrawals.undo(at, e.since)}
            self.replaced |= {at for at, e in self.entries.items() if before.get(at, e) != e}

    def give(self, other: _Side, last_step: int, check: Callable[[], None]) -> int | None:
        """Returns the highest step that it has given."""
        given = None
        for step in sorted(step for step in self.entries if step <= last_step):
            entry, theirs = self.entries[step], other.entries.get(step)
            is_news = theirs and entry.text not in ("", theirs.text)
            if not theirs or (is_news and (step in self.replaced or not theirs.text)):
                check()
                other.results.take(entry, self.results.folder)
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
                entry = ours.entries.get(checkpoint.step)
                is_noted = any(name.startswith(f"{job}/") for name in checkpoint.scores)
                if entry and entry.text and entry.save_id == checkpoint.save_id and not is_noted:
                    checkpoint.record(job, parse_score(entry.text))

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
