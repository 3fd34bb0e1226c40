"""The one process that may change a directory: it holds the lock, the status and the retention.

A `CheckpointWriter` has a `DirectoryOwner` for its directory, and another for its mirror. The
functions after the class are for processes that take the lock only for a moment.
"""

import dataclasses
import operator
import os
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any

from milepost.checkpoint.checkpoint import Checkpoint, checkpoint_at, newest_first
from milepost.checkpoint.directory import missing_checkpoints
from milepost.checkpoint.directory.keep_rules import Donors, KnownSave
from milepost.checkpoint.directory.removal import ABANDONED_PREFIX, set_aside
from milepost.checkpoint.directory.repair import SharedFileChecker
from milepost.checkpoint.directory.retention import Retention, entry_of
from milepost.checkpoint.directory.writer_status import (
    MirrorStatus,
    WriterState,
    WriterStatus,
    read_status,
    recorded_keep,
    recorded_mirror,
    recorded_pins,
    status_file,
    writer_state,
)
from milepost.checkpoint.format import attached, names
from milepost.checkpoint.format.manifest import Manifest
from milepost.checkpoint.policy import Keep, ScoreName
from milepost.errors import LockedError, UsageError
from milepost.log import Logger
from milepost.storage import Location, Lock
from milepost.storage.heartbeat import (
    Heartbeat,
    describe_process,
    stamp,
)

logger = Logger(__name__)

_SWEEP_WAIT_SECONDS = 60.0


class DirectoryOwner:
    """The writer's hold on a directory, from its creation until `release`.

    Creating it makes the directory and takes the lock, or raises LockedError. It then keeps the
    status fresh on a thread, where `label` says who writes. With `keeps_pins`, the last writer's
    pins stay. Of several ranks, only rank 0 has an owner.
    """

    def __init__(self, root: Location, keep: Keep, label: str, *, keeps_pins: bool = False) -> None:
        self._root, self._keep, self._pid = root, keep, os.getpid()
        self.opening = names.new_id()
        """A random id that tells this writer from every other."""
        self._status = WriterStatus(
            opening=self.opening,
            state="running",
            label=label,
            keep={
                name: operator.index(value) if hasattr(value, "__index__") else value
                for name, value in dataclasses.asdict(keep).items()
            },
            pinned=None,
            saved=None,
        )
        self._heartbeat = Heartbeat(status_file(root), self._describe)
        self._last_step: int | None = None
        self._first_step: int | None = None
        """The step of this writer's first save. Earlier writers may have had other metrics."""
        self._is_metric_refuted = False
        self._last_bytes = 0
        self.pinned_at_save: frozenset[int] | None = None
        """The steps that were pinned at this writer's last save, which may refer to them."""
        self.before_publishing: Callable[[], None] = lambda: None
        """Makes durable whatever must be so before a checkpoint is, such as a log."""
        self.on_heartbeat: Callable[[], None] = lambda: None
        """Is called before each write of the status, mostly on the heartbeat's thread."""
        self._size_checked = 0
        self._refusal: str | None = None
        root.make_folder()
        root.sync_ancestors()
        names.store_of(root).make_folder()
        self._lock = wait_for_lock(root)
        self._retention = Retention(root, keep, self._lock.check)
        self._checker = SharedFileChecker(root)
        try:
            names.store_of(root).clear_partial_writes()
            earlier = read_status(root)
            if earlier.get("state") == "unknown":
                logger.trouble("%s is damaged, and is written anew.", status_file(root))
            self.earlier_mirror = recorded_mirror(earlier)
            self._status["reached"] = missing_checkpoints.step_reached(root)
            if keeps_pins:
                self.pin(recorded_pins(earlier))
            if earlier.get("keep") == self._status["keep"]:
                self._status["saved"] = earlier.get("saved")
            self._heartbeat.start()
        except BaseException:
            self._lock.release()
            raise

    @property
    def last_step(self) -> int | None:
        """The step that this writer last saved, unless it has retired some since."""
        return self._last_step

    @property
    def newest_step(self) -> int | None:
        """The highest step whose manifest is intact, whoever saved it."""
        return self._retention.newest_step()

    @property
    def pinned(self) -> frozenset[int]:
        """The steps that stay whatever the rules say."""
        return recorded_pins(self._status)

    def saves(self) -> list[KnownSave]:
        """Returns copies of what is known of each checkpoint, oldest first. Any thread may ask."""
        return self._retention.saves()

    def on_deletion(self, call: Callable[[KnownSave], None]) -> None:
        """Has `call` told of each unpublished checkpoint, while its scores can still be read."""
        self._retention.on_deletion = call

    def check_lock(self) -> None:
        """Raises LockedError if the lock has been lost, or if saving has been forbidden."""
        if self._refusal:
            raise LockedError(self._refusal)
        self._lock.check()

    def forbid_saving(self, reason: str) -> None:
        """Makes later saves fail with this reason, as if the lock were lost."""
        self._refusal = reason

    def take_stock(self) -> None:
        """Reads the directory's checkpoints, and clears what earlier writers have left unfinished.

        A writer that will save calls it once, at its start.
        """
        self._retention.take_stock()
        # A kill may have come between a manifest and the move. A host knows its own items' turn.
        for save in self.saves()[-1:]:
            if (found := self.manifest_with_items(save.step)) and not found.is_hosted:
                self.move_out(found, found.items)

    def forget(self, step: int) -> None:
        """Stops counting a checkpoint that has been set aside or removed. It touches no file."""
        self._retention.forget(step)

    def begin_attaching(self, step: int) -> None:
        """Makes room for a save whose attached files come first, and leaves its folder alone."""
        self.check_lock()
        self.make_room(0)
        self._retention.step_in_flight = step

    def count_pins_as_last(self) -> None:
        """Has a pinned older checkpoint take one of the places of `Keep.last`."""
        self._retention.counts_pins = True

    def manifest_with_items(self, step: int) -> Manifest | None:
        """Returns the manifest of this step's checkpoint, if there is one with attached files."""
        found = checkpoint_at(self._root, step) if self._retention.has_items(step) else None
        return found.manifest if found and found.save_id else None

    def take_back(self, item: str, *, is_replaced: bool = False, but: str = "") -> bool:
        """Moves a host's file or folder home, and returns whether any checkpoint has that name.

        `but` is the id of a save to leave alone. The rest is as for `attached.move_home`.
        """
        holders = self._retention.holders_of(item)
        for entry in (entry for entry in holders if entry.save_id != but):
            if (found := self.manifest_with_items(entry.step)) and found.save_id == entry.save_id:
                attached.move_home(found, item, is_replaced=is_replaced)
        return bool(holders)

    def move_out(self, manifest: Manifest, items: Iterable[str]) -> None:
        """Gives these items of a checkpoint their names, unless a later step has the same."""
        for item in items:
            home, out = manifest.places_of(item)
            rivals = self._retention.holders_of(item) if manifest.is_hosted else []
            if home.exists() and all(rival.step <= manifest.step for rival in rivals):
                if rivals:
                    self.take_back(item, is_replaced=True, but=manifest.save_id)
                attached.move_out(home, out)

    def clear_failed_save(self, step: int) -> None:
        """Removes what a failed save has left, unless it had been published already."""
        self._retention.recheck(step)

    def donors_for(self, step: int, scores: dict[str, float]) -> Donors:
        """Returns the checkpoints whose files a save of this step, with these scores, may share."""
        new = KnownSave(step, "", time.time(), scores)
        return self._retention.donors_for(new, self.pinned)

    def note_save(self, checkpoint: Checkpoint) -> None:
        """Records a durable save, and warns if the disk won't hold all that the rules keep.

        Retention begins with the first of these, so that a mere resume deletes nothing.
        """
        self._status["saved"], self.pinned_at_save = checkpoint.step, self.pinned
        self._status["reached"] = max(checkpoint.step, self._status.get("reached") or 0)
        if self._first_step is None:
            self._first_step = checkpoint.step
        self._last_bytes = checkpoint.new_bytes
        # The room is checked again once the state has grown, as at an optimizer's first step.
        steady = sum(file.size for file in checkpoint.manifest.files.values() if file.sharing)
        if (changing := checkpoint.nbytes - steady) >= 1.5 * self._size_checked:
            self._size_checked = max(changing, 1)
            with suppress(OSError):
                self._warn_of_room(changing, steady)
        # This comes first. Otherwise the mirror's thread could take the save for an older one.
        self._last_step = checkpoint.step
        self._retention.add(entry_of(checkpoint.manifest))

    def note_resume(self, step: int | None) -> None:
        """Records the step that was resumed, or None for a fresh start.

        Raises DamagedError for a fresh start where there has been progress.
        """
        missing_checkpoints.check_resume(self._root, step)
        was_unknown, self._status["reached"] = self._status.get("reached") is None, step or 0
        if was_unknown:
            # Write the status first. A log without it would look like a run whose checkpoints were
            # deleted.
            with suppress(OSError):
                self._heartbeat.beat(durable=True)

    def note_copy(self, checkpoint: Checkpoint) -> None:
        """Records a checkpoint that was copied here from elsewhere. It doesn't start retention."""
        self._retention.add(entry_of(checkpoint.manifest))

    def note_mirror(self, mirror: MirrorStatus) -> None:
        """Shows how the mirror fares in the status, from the next heartbeat on."""
        self._status["mirror"] = mirror

    def prune(self, *, thorough: bool = False) -> None:
        """Applies the rules, and checks the shared files of the best and the pinned checkpoints.

        With `thorough`, it reads every score that may matter, and not only the likeliest. It does
        nothing while `last_step` is None.
        """
        if self._last_step is not None and not self._is_metric_refuted:
            self._retention.apply(self._last_step, self.pinned, thorough=thorough)
            self._checker.check(self._retention.best_and_pinned(self.pinned))

    def check_last_saves(self) -> None:
        """Checks and repairs the files that the last two checkpoints have shared without reading.

        Call it at a run's end. It raises DamagedError for damage that can't be repaired.
        """
        if self._first_step is not None:
            self._checker.finish(self.saves()[-2:])

    def check_metric(self, *, is_final: bool = False) -> None:
        """Raises UsageError if the scores of this writer's saves show that `Keep.metric` is wrong.

        It does so once, and from then on nothing is pruned. `is_final` says that no more saves will
        come.
        """
        if self._first_step is not None and not self._is_metric_refuted:
            try:
                self._retention.check_metric(self._first_step, is_final=is_final)
            except UsageError:
                self._is_metric_refuted = True
                raise

    def make_room(self, needed: int, *, is_over_quota: bool = False) -> None:
        """Frees space for a save of `needed` bytes, at the cost of checkpoints that await a score.

        With `is_over_quota`, the disk counts as full, whatever free space it reports.
        """
        safe = {*self.pinned, *(self.pinned_at_save or ())}
        safe |= set() if self._last_step is None else {self._last_step}
        free = (lambda: 0) if is_over_quota else self._root.free_bytes
        with suppress(OSError, LockedError):  # The save itself will report that, to every rank.
            self._retention.make_room(max(needed, self._last_bytes), safe, free)

    def pin(self, steps: frozenset[int], *, at_once: bool = False) -> None:
        """Replaces the pinned steps. The status shows them at the next heartbeat, or `at_once`."""
        is_new = steps != self.pinned
        self._status["pinned"] = sorted(steps) if len(steps) > 1 else min(steps, default=None)
        if at_once and is_new:
            self._heartbeat.beat(durable=True)

    def retire(self, save_ids: Collection[str]) -> None:
        """Deletes these saves now, whatever the rules say. Pruning then waits for the next save."""
        self._last_step = None
        if save_ids:
            left = (save.step for save in self.saves() if save.save_id not in save_ids)
            self._lower_reached(max(left, default=0))
        self._retention.retire(save_ids)

    def abandon_after(self, step: int, sparing: Collection[str] = ()) -> None:
        """Sets the checkpoints after `step` aside, except for the save ids in `sparing`."""
        self._last_step = None
        self._lower_reached(step)
        for later in (found for found in newest_first(self._root) if found.step > step):
            if later.save_id not in sparing:
                self.check_lock()
                target = set_aside(later.location, ABANDONED_PREFIX)
                self.forget(later.step)
                logger.info("Step %d is set aside as %s.", later.step, target)

    def _lower_reached(self, step: int) -> None:
        """Call it before checkpoints are removed. Otherwise they would seem lost after a kill."""
        if step < (self._status.get("reached") or 0):
            self._status["reached"] = max(0, step)
            self._heartbeat.beat(durable=True)

    def release(self, state: WriterState) -> None:
        """Writes the writer's last state, and frees the lock.

        It does nothing the second time, or in a forked process.
        """
        if os.getpid() != self._pid or self._status["state"] != "running":
            return
        self._status["state"] = state
        try:
            self._heartbeat.stop()
            self._heartbeat.beat(durable=True)
        except LockedError:
            logger.debug("The status now belongs to the writer that took the lock.")
        finally:
            self._lock.release()

    def _describe(self) -> dict[str, Any]:
        self._lock.check()  # Once the lock is lost, the status is its next holder's.
        self.on_heartbeat()
        return dict(self._status)

    def _warn_of_room(self, changing: int, steady: int) -> None:
        keep, free = self._keep, self._root.free_bytes()
        if free is None:
            return
        # A new checkpoint is whole before an old one goes, hence one more than the rules keep.
        most = (keep.last or 1) + keep.best + 1
        needed = changing * max(1, most - self._retention.count - 1)
        if keep.last != 1 and self._retention.count == 0:  # Steady files have two copies.
            needed += steady
        if needed > free:
            logger.notice(
                "%s has room for %s more bytes, but keeping %d checkpoints while writing another "
                "needs %s. Free some space, or keep fewer.",
                *(self._root, f"{free:,}", most - 1, f"{needed:,}"),
            )


def expect_writer(root: Location, keep: Keep) -> None:
    """Says that a writer is about to start, so that followers don't take the last end as final.

    Raises LockedError where one is running.
    """
    DirectoryOwner(root, keep, "starting").release("expected")


def note_writer_finished(root: Location) -> None:
    """Replaces a lost or damaged status with "finished", for a caller who knows that the run is.

    The new status has no rules, so `sweep` then deletes nothing. A directory that is locked is
    left.
    """
    if (lock := _lock(root)).acquire():
        try:
            if read_status(root).get("state", "unknown") == "unknown":
                status_file(root).write_record(stamp() | {"state": "finished"})
        finally:
            lock.release()


def sweep(root: Location, follower: str | None = None) -> bool:
    """Applies a finished writer's rules, for a follower that has scored what was waiting for it.

    Returns False where the lock was taken, so that it should try again. Raises UsageError if the
    writer ranks by a score that this follower should give, and doesn't.
    """
    lock = _lock(root)
    if writer_state(read_status(root)) != "finished":
        return True
    if not lock.acquire():
        return False
    try:
        status = read_status(root)
        keep, saved = recorded_keep(status), status.get("saved")
        if keep and isinstance(saved, int) and writer_state(status) == "finished":
            retention = Retention(root, keep, lock.check)
            retention.take_stock()
            if follower and follower == ScoreName.parse(keep.metric or "").scorer:
                retention.check_metric(saved)
            retention.apply(saved, recorded_pins(status), thorough=True)
    finally:
        lock.release()
    return True


def wait_for_lock(root: Location) -> Lock:
    """Takes the directory's lock, and returns it for the caller to release.

    It waits for a follower's sweep, but raises LockedError at once where a writer is running.
    """
    lock, deadline = _lock(root), time.monotonic() + _SWEEP_WAIT_SECONDS
    while not lock.acquire():
        # Where no writer is running, a follower has the lock for a moment, to sweep.
        status = read_status(root)
        if writer_state(status) == "running" or time.monotonic() > deadline:
            raise _locked_error(root, dict(status))
        time.sleep(root.poll_seconds)
    return lock


def _lock(root: Location) -> Lock:
    return (names.store_of(root) / "writer.lock").lock()


def _locked_error(root: Location, status: dict[str, Any]) -> LockedError:
    if (status.get("machine"), status.get("pid")) == (stamp()["machine"], os.getpid()):
        return LockedError(
            f"{root} is being written by {describe_process(status)}, which is this one. Close the "
            "earlier Checkpointer or Trainer first, or give the new one take_over=True."
        )
    label = f" ({status['label']})" if "label" in status else ""
    return LockedError(
        f"{root} is being written by {describe_process(status)}{label}. A directory has one "
        "writer: stop that one, or use another directory."
    )
