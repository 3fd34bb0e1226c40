"""Deletes the checkpoints that no rule keeps, and slims those that needn't be resumable.

`keep_rules` has the rules, and `removal` the safe order of deletions. This module reads the
scores that the rules need, and holds an index, so that a save's cost doesn't grow with the number
of checkpoints.
"""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from milepost.checkpoint.checkpoint import Checkpoint
from milepost.checkpoint.directory import keep_rules, leases
from milepost.checkpoint.directory.keep_rules import BACKLOG, KnownSave
from milepost.checkpoint.directory.removal import (
    drop_optimizers,
    litter_among,
    tidy,
    unpublish,
)
from milepost.checkpoint.directory.retention_index import RetentionIndex
from milepost.checkpoint.format import names, slim
from milepost.checkpoint.format.manifest import Manifest
from milepost.checkpoint.layouts.native import find_manifest, read_scores
from milepost.checkpoint.policy import Keep
from milepost.errors import DamagedError
from milepost.log import Logger
from milepost.storage import Location

logger = Logger(__name__)

_RECENT = 20
"""How many kept checkpoints are asked for a late score at each save. Missing one keeps more."""


class _Choice(NamedTuple):
    """The checkpoints that no plain rule, score or pin keeps, each list oldest first."""

    doomed: list[KnownSave]
    waiting: list[KnownSave]
    """Those that stay until they are scored."""


def entry_of(manifest: Manifest) -> KnownSave:
    """Returns what a manifest tells retention. `refresh` adds what followers have recorded."""
    optimizers = set(map(names.escape, slim.optimizer_parts(manifest)))
    files = manifest.files
    return KnownSave(
        *(manifest.step, manifest.save_id, manifest.time, dict(manifest.scores)),
        given=frozenset(manifest.scores),
        is_resumable=not manifest.dropped,
        nbytes=manifest.nbytes,
        own_bytes=sum(file.size for file in files.values() if not file.sharing),
        optimizer_bytes=sum(f.size for k, f in files.items() if names.part_of(k) in optimizers),
        non_finite=sum(file.non_finite for file in files.values()),
        items=manifest.items,
    )


def last_finite_steps(found: Iterable[Checkpoint]) -> set[int]:
    """Returns the step that retention keeps because the newer of these have diverged, or none."""
    return keep_rules.last_finite([entry_of(one.manifest) for one in found if one.save_id])


def refresh(
    root: Location, entry: KnownSave, on_copy: Callable[[Location, bytes], object] = lambda *_: None
) -> None:
    """Updates an entry with the scores and the marks that followers have added to its folder.

    Where a file of scores is lost and a mark has its copy, `on_copy` gets that file and the bytes.
    """
    folder = root / names.folder_name(entry.step)
    notes = [note for note in names.members(folder.names()) if note.save_id == entry.save_id]
    damage: list[DamagedError] = []
    # It gets a new dict, since its copies share the old one.
    entry.scores = entry.scores | read_scores(folder, entry.save_id, notes, damage.append, on_copy)
    entry.damaged_scores = list(map(str, damage))
    entry.done = {note.owner for note in notes if note.kind == "done"}


class Retention:
    """Applies a `Keep` to a directory, for the holder of its lock.

    `check_lock` is called before each change, and raises if the lock is lost. A deletion that fails
    is logged, and tried again later.
    """

    def __init__(self, root: Location, keep: Keep, check_lock: Callable[[], None]) -> None:
        self._root = root
        self._keep = keep
        self._check_lock = check_lock
        self.on_deletion: Callable[[KnownSave], None] = lambda _: None
        """Is called once a checkpoint is unpublished, while its scores can still be read."""
        self.step_in_flight: int | None = None
        """That of a save whose attached files are being written, and look like litter."""
        self.counts_pins = False
        """Whether a pinned older checkpoint takes one of the places of `Keep.last`."""
        self._index = RetentionIndex(keep)
        self._entries = self._index.entries
        self._untidy: set[int] = set()
        """The steps whose folders may hold litter."""
        self._followers: dict[str, int] = {}
        self._scored: int | None = None
        """The newest step that has been seen with `Keep.metric`."""
        self._just_read: set[int] = set()
        """The steps whose scores `check_metric` has read, so that `apply` needn't right after."""
        self._backlog_cursor = 0
        """How far the older part of a long backlog has been asked for scores, in turn."""
        self._has_noted_backlog = False
        self._warned_of_damage: set[str] = set()
        self._failures = self._earlier_failures = 0
        """How many deletions have failed since the last save, and before it."""

    def take_stock(self) -> None:
        """Builds the index, and clears what earlier writers have left unfinished."""
        for step in names.steps_in(self._root.names()):
            found = find_manifest(folder := self._folder(step))
            manifest = found if isinstance(found, Manifest) else None
            if manifest:
                self._index.add(entry_of(manifest))
            members = names.members(folder.names())
            is_marked = any(member.kind == "unfinished" for member in members)
            if not found or is_marked or litter_among(members, manifest):
                self._untidy.add(step)
        # A killed follower may have left half a note. In an older folder it goes with the folder.
        for folder in map(self._folder, self._index.steps[-_RECENT:]):
            with self._tolerating_failure():
                if not folder.is_link():
                    folder.clear_partial_writes()
        self._note_scores(list(self._entries.values()))
        self._tidy()

    @property
    def count(self) -> int:
        """The number of checkpoints whose manifests are intact."""
        return len(self._entries)

    def newest_step(self) -> int | None:
        """Returns the highest step in the index whose folder still exists, if there is any."""
        steps = self._index.steps
        with suppress(OSError):  # The save that asks will report that.
            while steps and not self._folder(steps[-1]).exists():  # It was removed by hand.
                self.forget(steps[-1])
        return max(steps[-1:], default=None)

    def has_items(self, step: int) -> bool:
        """Whether there is a checkpoint of this step, with attached files."""
        return step in self._entries and bool(self._entries[step].items)

    def holders_of(self, item: str) -> list[KnownSave]:
        """Returns the entries of the checkpoints that have an attached item of this name."""
        return [entry for entry in self._entries.values() if item in entry.items]

    def best_and_pinned(self, pinned: Collection[int]) -> list[KnownSave]:
        """Returns the entries of the best checkpoints, and of the pinned ones that exist."""
        return [self._entries[s] for s in {*self._index.best(), *pinned} if s in self._entries]

    def saves(self) -> list[KnownSave]:
        """Returns copies of the entries, oldest first. Any thread may call it."""
        copies = self._index.copies.copy()  # Another thread may be changing them.
        return list(map(copies.__getitem__, sorted(copies)))

    def add(self, entry: KnownSave) -> None:
        """Indexes a new checkpoint. The files of a save that it replaces go at the next `apply`."""
        if entry.step in self._entries:
            self._untidy.add(entry.step)
        self.step_in_flight = None
        self._index.add(entry)
        self._note_scores([entry])
        self._just_read = set()

    def forget(self, step: int) -> None:
        """Removes a step from the index, and touches no file."""
        self._index.remove(step)

    def recheck(self, step: int) -> None:
        """Clears up after a failed save, which may have failed just after publishing."""
        self._untidy.add(step)
        self.step_in_flight = None
        self._check_lock()
        found = find_manifest(self._folder(step))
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
        self._earlier_failures, self._failures = self._failures, 0
        safe = {just_saved, *pinned, *self._index.last_finite()}
        fresh, self._just_read = self._just_read, set()
        with self._tolerating_failure():
            doomed, waiting = self._choose(safe, thorough, fresh)
            for entry in doomed:
                with self._tolerating_failure():
                    if self._delete(entry) and self._keep.unscored and self._awaited(entry):
                        logger.notice(
                            "Step %d is passed over, unscored by %s: more than %d checkpoints were "
                            "waiting. Raise Keep.unscored to hold more.",
                            *(entry.step, self._awaited(entry), self._keep.unscored),
                        )
            steps = keep_rules.steps_to_slim(
                self._index.steps, [e.step for e in waiting], self._keep
            )
            if steps and not self._keep.resumable:
                self._note_backlog(waiting[0])
            for entry in map(self._entries.__getitem__, steps):
                if entry.optimizer_bytes and entry.step not in safe:
                    with self._tolerating_failure():
                        self._slim(entry)
        self._tidy()

    def make_room(self, needed: int, safe: set[int], free: Callable[[], int | None]) -> None:
        """Gives up as little of the unscored backlog as lets a save of `needed` bytes be written.

        The optimizers' state goes first, and then the oldest checkpoints, but never the steps in
        `safe`. Nothing goes if even all of it wouldn't do, or if `free` can't tell the free bytes.
        """
        wanted, room = needed + max(needed // 10, 64 << 10), free()  # Logs need room too.
        if room is None or room >= wanted:
            return
        doomed, waiting = self._choose(safe | self._index.last_finite(), thorough=True)
        if not waiting or room + sum(entry.nbytes for entry in doomed + waiting) < needed:
            return
        sacrifices = itertools.chain(
            ((entry, False) for entry in doomed),
            ((entry, True) for entry in waiting if entry.optimizer_bytes),
            ((entry, False) for entry in waiting),
        )
        for entry, is_slimming in sacrifices:
            with self._tolerating_failure():
                if is_slimming:
                    room += self._slim(entry)
                elif self._delete(entry):
                    room += entry.own_bytes
                    if awaited := self._awaited(entry):
                        logger.trouble(
                            "%s is nearly full, so step %d is deleted to make room for a save, "
                            "unscored by %s.",
                            *(self._root, entry.step, awaited),
                        )
            self._tidy()
            # Some file systems report freed space late, so what was deleted is counted as well.
            if max(room, free() or 0) >= wanted:
                return

    def check_metric(self, first_step: int, *, is_final: bool = False) -> None:
        """Raises UsageError if the scores from this step on show that `Keep.metric` is wrong."""
        if not self._keep.best or self._scored is not None:
            return
        steps = [step for step in self._index.steps if step >= first_step]
        steps = sorted({*steps[:1], *steps[-_RECENT:]})  # A scorer begins at either end.
        with self._tolerating_failure():
            self._just_read = self._refresh_with_best(set(steps))
            if self._scored is None:
                entries = [self._entries[step] for step in steps]
                keep_rules.check_metric(
                    self._keep, entries, leases.registered(self._root), is_final
                )

    def donors_for(self, new: KnownSave, pinned: Collection[int]) -> keep_rules.Donors:
        """Returns the checkpoints whose files `new`, which is about to be written, may share."""
        steps, is_newest = self._index.steps, new.step > (self.newest_step() or 0)
        doomed: set[int] | None = None
        if self._keep.last == 1:
            doomed = set()
            with suppress(OSError):  # Then nothing is shared.
                doomed = self._doomed_by(new, pinned, is_newest)
        replaced = [new.step] if new.step in self._entries else []
        donors = keep_rules.donors_for(new.step, sorted({*replaced, *steps[-4:]}), doomed)
        rivals = [self._entries[step] for step in self._index.best() - {new.step}]
        stays = new.step in {*pinned, *keep_rules.best_steps([*rivals, new], self._keep)}
        stays = stays or self._keep.last is None or self._index.is_milestone(new)
        return donors._replace(is_kept_for_good=stays)

    def _choose(self, safe: set[int], thorough: bool, fresh: Collection[int] = ()) -> _Choice:
        """Sorts the candidates, after reading the scores that could matter and aren't `fresh`."""
        keep, index = self._keep, self._index
        older = index.candidates()
        if self.counts_pins and (keep.last or 0) > 1 and safe.intersection(older):
            older = index.candidates(newer=1)
        steps = [step for step in older if step not in safe]
        if not steps:
            return _Choice([], [])
        self._followers = leases.registered(self._root, self._warn_once)
        if keep.best or self._followers:
            # A safe checkpoint's late score may push one that is in doubt out of the best.
            count = (None if thorough else _RECENT) if keep.best else 0
            asked = {*steps, *index.newest_unscored(count, set(steps))}
            if not thorough:
                asked -= self._left_waiting(steps, fresh)
            self._refresh_with_best(asked, fresh)
        best = index.best()
        rest = [self._entries[step] for step in steps if step not in best]
        reasons = keep_rules.reasons_to_wait(rest, keep, self._followers, set(), self._scored)
        for step in sorted(reasons.get(keep_rules.DAMAGED_SCORE, ())):
            self._warn_once(
                f"{self._entries[step].damaged_scores[0]} Step {step} may be the best, so it is "
                "kept until it is scored again."
            )
        waiting = set[int]().union(*reasons.values())
        return _Choice(
            [entry for entry in rest if entry.step not in waiting],
            [entry for entry in rest if entry.step in waiting],
        )

    def _left_waiting(self, steps: list[int], fresh: Collection[int]) -> set[int]:
        """The part of a long backlog that isn't asked for scores this time, and so simply stays."""
        if self._keep.unscored is not None:
            return set()
        backlog = [step for step in steps if self._awaited(self._entries[step])]
        older = [step for step in backlog[:-BACKLOG] if step not in fresh]
        start = self._backlog_cursor if self._backlog_cursor < len(older) else 0
        self._backlog_cursor = start + _RECENT
        return {*older[:start], *older[self._backlog_cursor :]}

    def _awaited(self, entry: KnownSave) -> str:
        return " and ".join(keep_rules.awaited_by(entry, self._keep, self._followers, self._scored))

    def _doomed_by(self, new: KnownSave, pinned: Collection[int], is_newest: bool) -> set[int]:
        """Those of the newest two that will go once `new` is saved, where `last` is 1."""
        keep, index = self._keep, self._index
        recent, followers = set(index.steps[-2:]) - {new.step}, leases.registered(self._root)
        if keep.best or followers:
            self._refresh_with_best(recent)
        rivals = [self._entries[step] for step in index.best() | recent if step != new.step]
        kept = {*pinned, *index.last_finite(), *keep_rules.best_steps([*rivals, new], keep)}
        rest = [self._entries[s] for s in index.candidates(int(is_newest)) if s != new.step]
        waiting = keep_rules.reasons_to_wait(rest, keep, followers, kept, self._scored)
        return (recent & {entry.step for entry in rest}).difference(kept, *waiting.values())

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        """Logs an OSError, once for a spell of them. Keeping too much is no reason to end a run."""
        try:
            yield
        except OSError as error:
            if not (self._failures or self._earlier_failures):
                logger.trouble(
                    "Older checkpoints in %s can't be deleted for now: %s", self._root, error
                )
            self._failures += 1

    def _warn_once(self, problem: str) -> None:
        if problem not in self._warned_of_damage:
            self._warned_of_damage.add(problem)
            logger.trouble("%s", problem)

    def _rebuild_note(self, note: Location, copy: bytes) -> None:
        self._warn_once(f"{note} was damaged or missing, and is rebuilt from its follower's mark.")
        with suppress(OSError):  # The copy stands in until it can be.
            note.write(copy)

    def _note_backlog(self, oldest: KnownSave) -> None:
        if not self._has_noted_backlog:
            self._has_noted_backlog = True
            logger.notice(
                "More than %d checkpoints in %s are waiting for %s. The older ones stay, but "
                "without any optimizer's state. Keep.unscored sets a limit to their number.",
                *(BACKLOG, self._root, self._awaited(oldest) or "a score"),
            )

    def _note_scores(self, entries: list[KnownSave]) -> None:
        if (step := keep_rules.last_scored(self._keep, entries)) is not None:
            self._scored = max(step, self._scored or 0)

    def _refresh_with_best(self, steps: set[int], fresh: Collection[int] = ()) -> set[int]:
        """Refreshes these steps, and whichever are then the best, since a score can be replaced.

        It skips those in `fresh`, and returns all that are fresh afterwards.
        """
        read = set(fresh)
        while True:
            for step in sorted(steps - read):
                refresh(self._root, self._entries[step], self._rebuild_note)
                self._index.rank(self._entries[step])
                self._note_scores([self._entries[step]])
            read |= steps
            steps = self._index.best()
            if steps <= read:
                return read

    def _delete(self, entry: KnownSave, *, despite_leases: bool = False) -> bool:
        self._check_lock()
        self._untidy.add(entry.step)
        folder, has_items = self._folder(entry.step), bool(entry.items)
        if not unpublish(folder, entry.save_id, despite_leases=despite_leases, has_items=has_items):
            return False
        self._index.remove(entry.step)
        self.on_deletion(entry)
        return True

    def _slim(self, entry: KnownSave) -> int:
        """Drops a checkpoint's optimizers, and returns the bytes that this frees."""
        self._check_lock()
        folder, before = self._folder(entry.step), entry.nbytes
        try:
            is_done = drop_optimizers(folder, entry.save_id)
        except OSError:
            self._untidy.add(entry.step)  # Its mark would hold up the readers.
            raise
        if is_done:
            entry.optimizer_bytes = 0
            if isinstance(found := find_manifest(folder), Manifest):
                now = entry_of(found)
                entry.is_resumable, entry.nbytes = now.is_resumable, now.nbytes
                entry.own_bytes = now.own_bytes
            self._index.rank(entry)
        return before - entry.nbytes

    def _tidy(self) -> None:
        for step in sorted(self._untidy - {self.step_in_flight}):
            with self._tolerating_failure():
                self._check_lock()  # A successor's save in flight looks like litter.
                if tidy(self._folder(step)):
                    self._untidy.discard(step)

    def _folder(self, step: int) -> Location:
        return self._root / names.folder_name(step)
