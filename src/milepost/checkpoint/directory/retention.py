"""Deletes what no rule keeps. It holds an index, so a save's cost doesn't grow with the store."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from milepost.checkpoint.checkpoint import inspect, read_scores
from milepost.checkpoint.directory import keeping, readers
from milepost.checkpoint.directory.index import Index
from milepost.checkpoint.directory.keeping import KnownSave
from milepost.checkpoint.directory.removal import tidy, unpublish
from milepost.checkpoint.format import names
from milepost.checkpoint.format.manifest import Manifest
from milepost.checkpoint.policy import Keep, ScoreName
from milepost.errors import DamagedError, suggest
from milepost.log import Logger
from milepost.storage import Location

logger = Logger(__name__)

_RECENT = 20
"""How many kept checkpoints are asked for a late score at each save. Missing one keeps more."""


def entry_of(manifest: Manifest) -> KnownSave:
    return KnownSave(manifest.step, manifest.save_id, manifest.time, dict(manifest.scores))


def refresh(
    root: Location, entry: KnownSave, on_copy: Callable[[Location, bytes], object] = lambda *_: None
) -> None:
    """Reads the scores and the followers' marks that other processes have added."""
    folder = root / names.folder_name(entry.step)
    notes = [note for note in names.members(folder.names()) if note.save_id == entry.save_id]
    damage: list[DamagedError] = []
    entry.scores |= read_scores(folder, entry.save_id, notes, damage.append, on_copy)
    entry.damaged_scores = list(map(str, damage))
    entry.done = {note.owner for note in notes if note.kind == "done"}


class Retention:
    """For the holder of the directory's lock."""

    def __init__(self, root: Location, keep: Keep, check_lock: Callable[[], None]) -> None:
        self._root = root
        self._keep = keep
        self._check_lock = check_lock
        self.on_deletion: Callable[[KnownSave], None] = lambda _: None
        self._index = Index(keep)
        self._entries = self._index.entries
        self._untidy: set[int] = set()
        self._warned_of_metric = False
        self._warned_of_damage: set[str] = set()
        self._troubles = self._earlier_troubles = 0
        """How many deletions have failed since the last save, and before it."""

    def take_stock(self) -> None:
        """Builds the index, and clears what earlier writers have left unfinished."""
        for step in names.steps_in(self._root.names()):
            found = inspect(self._folder(step))
            if isinstance(found, Manifest):
                self._index.add(entry_of(found))
            members = names.members(self._folder(step).names())
            save_id = found.save_id if isinstance(found, Manifest) else None
            if not found or any(m.save_id != save_id or m.kind == "unfinished" for m in members):
                self._untidy.add(step)
            elif save_id and not self._folder(step).is_link():
                with self._despite_trouble():
                    self._folder(step).clear_partial_writes()
        self._tidy()

    @property
    def count(self) -> int:
        return len(self._entries)

    @property
    def newest_step(self) -> int | None:
        return max(self._index.steps[-1:], default=None)

    def saves(self) -> list[KnownSave]:
        entries = sorted(self._entries.copy().items())  # Another thread may be changing them.
        return [dataclasses.replace(entry, scores=entry.scores.copy()) for _, entry in entries]

    def add(self, entry: KnownSave) -> None:
        if entry.step in self._entries:
            self._untidy.add(entry.step)
        self._index.add(entry)

    def forget(self, step: int) -> None:
        self._index.remove(step)

    def recheck(self, step: int) -> None:
        """Clears up after a failed save, which may have failed just after publishing."""
        self._untidy.add(step)
        self._check_lock()
        found = inspect(self._folder(step))
        if isinstance(found, Manifest):
            self._index.add(entry_of(found))
        else:
            self.forget(step)
        self._tidy()

    def retire(self, save_ids: Collection[str]) -> None:
        """Unpublishes these saves now. A reader keeps the files of one that it holds."""
        for step in self._index.steps[::-1]:
            if self._entries[step].save_id in save_ids:
                self._delete(self._entries[step], despite_leases=True)
        self._tidy()

    def apply(self, just_saved: int, pinned: Collection[int], *, thorough: bool = False) -> None:
        """Deletes each checkpoint that has no reason to stay. What fails is tried the next time.

        Other processes add scores and marks, and reading those costs a request for each checkpoint.
        So they are read only where they could change the outcome, or with `thorough` for all.
        """
        self._earlier_troubles, self._troubles = self._troubles, 0
        with self._despite_trouble():
            doomed, followers = self._choose({just_saved, *pinned}, thorough)
            for entry in doomed:
                with self._despite_trouble():
                    if self._delete(entry):
                        self._warn_if_awaited(entry, followers)
        self._tidy()

    def donors_for(self, new: KnownSave, pinned: Collection[int]) -> keeping.Donors:
        """For a save that is about to be written."""
        steps = self._index.steps
        while steps and not self._folder(steps[-1]).exists():  # Someone has removed it by hand.
            self.forget(steps[-1])
        doomed: set[int] | None = None
        if self._keep.last == 1:
            doomed = set()
            with suppress(OSError):  # Then nothing is shared.
                doomed = self._doomed_by(new, pinned)
        replaced = [new.step] if new.step in self._entries else []
        return keeping.donors_for(new.step, sorted({*replaced, *steps[-4:]}), doomed)

    def _choose(self, safe: set[int], thorough: bool) -> tuple[list[KnownSave], dict[str, int]]:
        """The checkpoints to delete, oldest first, and the registered followers."""
        keep, index = self._keep, self._index
        steps = [step for step in index.in_doubt() if step not in safe]
        followers = readers.registered(self._root, self._warn_once) if steps else {}
        if steps and (keep.best or followers):
            # A safe checkpoint's late score may push one that is in doubt out of the best.
            count = (None if thorough else _RECENT) if keep.best else 0
            self._refresh_with_best({*steps, *index.newest_unscored(count, set(steps))})
        best = index.best()
        rest = [self._entries[step] for step in steps if step not in best]
        reasons = keeping.reasons_to_wait(rest, keep, followers, set())
        for entry in rest:
            if entry.step in reasons.get(keeping.DAMAGED_SCORE, ()):
                self._warn_once(
                    f"{entry.damaged_scores[0]} Step {entry.step} may be the best, so it is kept "
                    "until it is scored again."
                )
            else:
                self._check_metric(entry)
        waiting = set[int]().union(*reasons.values())
        return [entry for entry in rest if entry.step not in waiting], followers

    def _doomed_by(self, new: KnownSave, pinned: Collection[int]) -> set[int]:
        """Those of the newest two that will go once `new` is saved, where `last` is 1."""
        keep, index = self._keep, self._index
        recent, followers = set(index.steps[-2:]) - {new.step}, readers.registered(self._root)
        if keep.best or followers:
            self._refresh_with_best(recent)
        rivals = [self._entries[step] for step in index.best() | recent if step != new.step]
        kept = {*pinned, *keeping.best_steps([*rivals, new], keep)}
        is_newest = new.step > (self.newest_step or 0)
        rest = [self._entries[s] for s in index.in_doubt(int(is_newest)) if s != new.step]
        waiting = keeping.reasons_to_wait(rest, keep, followers, kept)
        return (recent & {entry.step for entry in rest}).difference(kept, *waiting.values())

    @contextmanager
    def _despite_trouble(self) -> Iterator[None]:
        """Keeping too much is no reason to end a run. It warns once for a spell of failures."""
        try:
            yield
        except OSError as error:
            if not (self._troubles or self._earlier_troubles):
                logger.warning(
                    "Older checkpoints in %s can't be deleted for now: %s", self._root, error
                )
            self._troubles += 1

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned_of_damage:
            self._warned_of_damage.add(problem)
            logger.warning("%s", problem)

    def _rebuild_note(self, note: Location, copy: bytes) -> None:
        self._warn_once(f"{note} was damaged or missing, and is rebuilt from its follower's mark.")
        with suppress(OSError):  # The copy stands in until it can be.
            note.write(copy)

    def _warn_if_awaited(self, deleted: KnownSave, followers: Mapping[str, int]) -> None:
        if self._keep.unscored and (awaited := keeping.awaited_by(deleted, self._keep, followers)):
            logger.warning(
                "Step %d is passed over, unscored by %s: more than %d checkpoints were waiting."
                " Raise Keep.unscored to hold more.",
                *(deleted.step, " and ".join(awaited), self._keep.unscored),
            )

    def _refresh_with_best(self, steps: set[int]) -> None:
        """Refreshes these steps, and whichever are then the best, since a score can be replaced."""
        fresh: set[int] = set()
        while True:
            for step in sorted(steps - fresh):
                refresh(self._root, self._entries[step], self._rebuild_note)
                self._index.rank(self._entries[step])
            fresh |= steps
            steps = self._index.best()
            if steps <= fresh:
                return

    def _delete(self, entry: KnownSave, *, despite_leases: bool = False) -> bool:
        self._check_lock()
        self._untidy.add(entry.step)
        if not unpublish(self._folder(entry.step), entry.save_id, despite_leases=despite_leases):
            return False
        self._index.remove(entry.step)
        self.on_deletion(entry)
        return True

    def _tidy(self) -> None:
        for step in sorted(self._untidy):
            with self._despite_trouble():
                self._check_lock()  # A successor's save in flight looks like litter.
                if tidy(self._folder(step)):
                    self._untidy.discard(step)

    def _check_metric(self, entry: KnownSave) -> None:
        metric = self._keep.metric
        if self._warned_of_metric or not metric or not self._keep.best or metric in entry.scores:
            return
        scorer = ScoreName.parse(metric).scorer
        if keeping.has_scores_from(entry, scorer) if scorer else entry.scores:
            self._warned_of_metric = True
            logger.warning(
                "Keep ranks by %s, but step %d has only %s.%s",
                *(metric, entry.step, ", ".join(entry.scores), suggest(metric, entry.scores)),
            )

    def _folder(self, step: int) -> Location:
        return self._root / names.folder_name(step)
