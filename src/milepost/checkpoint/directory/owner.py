"""The one process that may change a directory: it holds the lock, the status and the retention."""

import dataclasses
import operator
import os
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from milepost.checkpoint.checkpoint import Checkpoint, newest_first
from milepost.checkpoint.directory import missing_checkpoints
from milepost.checkpoint.directory.preservation import Donors, KnownSave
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
from milepost.checkpoint.format import names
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
    """Takes the lock, or raises LockedError. Of several ranks, only the first has an owner."""

    def __init__(self, root: Location, keep: Keep, label: str, *, keeps_pins: bool = False) -> None:
        self._root, self._keep, self._pid = root, keep, os.getpid()
        self.opening = names.new_id()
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
        """That of this writer's first save. Earlier writers may have had other metrics."""
        self._is_metric_refuted = False
        self._last_bytes = 0
        self.pinned_at_save: frozenset[int] | None = None
        """The steps that were pinned at this writer's last save, which may refer to them."""
        self.before_publishing: Callable[[], None] = lambda: None
        """Makes durable whatever must be so before a checkpoint is, such as a log."""
        self.on_heartbeat: Callable[[], None] = lambda: None
        self._size_checked = 0
        self._refusal: str | None = None
        root.make_folder()
        root.sync_ancestors()
        (root / names.STORE).make_folder()
        self._lock = wait_for_lock(root)
        self._retention = Retention(root, keep, self._lock.check)
        self._checker = SharedFileChecker(root)
        try:
            (root / names.STORE).clear_partial_writes()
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
        """Of the checkpoints whose manifests are intact, whoever saved them."""
        return self._retention.newest_step()

    @property
    def pinned(self) -> frozenset[int]:
        return recorded_pins(self._status)

    def saves(self) -> list[KnownSave]:
        """Copies of the index's entries, oldest first. Any thread may ask."""
        return self._retention.saves()

    def on_deletion(self, call: Callable[[KnownSave], None]) -> None:
        """`call` comes once a checkpoint is unpublished, while its scores can still be read."""
        self._retention.on_deletion = call

    def check_lock(self) -> None:
        if self._refusal:
            raise LockedError(self._refusal)
        self._lock.check()

    def forbid_saving(self, reason: str) -> None:
        """Later saves fail as if the lock were lost."""
        self._refusal = reason

    def take_stock(self) -> None:
        """For a writer that will save. It also clears what earlier ones have left unfinished."""
        self._retention.take_stock()

    def forget(self, step: int) -> None:
        """For a checkpoint that has been set aside."""
        self._retention.forget(step)

    def clear_failed_save(self, step: int) -> None:
        self._retention.recheck(step)

    def donors_for(self, step: int, scores: dict[str, float]) -> Donors:
        new = KnownSave(step, "", time.time(), scores)
        return self._retention.donors_for(new, self.pinned)

    def note_save(self, checkpoint: Checkpoint) -> None:
        """Retention begins with the first durable save, so that a mere resume deletes nothing."""
        self._status["saved"], self.pinned_at_save = checkpoint.step, self.pinned
        self._status["reached"] = max(checkpoint.step, self._status.get("reached") or 0)
        if self._first_step is None:
            self._first_step = checkpoint.step
        self._last_bytes = checkpoint.new_bytes
        # Again where the state has grown, as with an optimizer's first step or a new stage.
        steady = sum(file.size for file in checkpoint.manifest.files.values() if file.sharing)
        if (changing := checkpoint.nbytes - steady) >= 1.5 * self._size_checked:
            self._size_checked = max(changing, 1)
            with suppress(OSError):
                self._warn_of_room(changing, steady)
        self._last_step = checkpoint.step  # First, or a mirror could send it as an older one.
        self._retention.add(entry_of(checkpoint.manifest))

    def note_resume(self, step: int | None) -> None:
        """Refuses a fresh start where there has been progress."""
        missing_checkpoints.check_resume(self._root, step)
        was_unknown, self._status["reached"] = self._status.get("reached") is None, step or 0
        if was_unknown:  # Or a log with no checkpoint yet would look like a run's remains.
            with suppress(OSError):
                self._heartbeat.beat(durable=True)

    def note_copy(self, checkpoint: Checkpoint) -> None:
        """For one that was saved elsewhere, and that starts no retention."""
        self._retention.add(entry_of(checkpoint.manifest))

    def note_mirror(self, mirror: MirrorStatus) -> None:
        self._status["mirror"] = mirror

    def prune(self, *, thorough: bool = False) -> None:
        if self._last_step is not None and not self._is_metric_refuted:
            self._retention.apply(self._last_step, self.pinned, thorough=thorough)
            self._checker.check(self._retention.best_and_pinned(self.pinned))

    def check_last_saves(self) -> None:
        """Repairs what the last checkpoints have shared unread, or else raises DamagedError."""
        if self._first_step is not None:
            self._checker.finish(self.saves()[-2:])

    def check_metric(self, *, is_final: bool = False) -> None:
        """Raises UsageError if the scores of this writer's saves refute `Keep.metric`.

        It does so once, and from then on nothing is pruned.
        """
        if self._first_step is not None and not self._is_metric_refuted:
            try:
                self._retention.check_metric(self._first_step, is_final=is_final)
            except UsageError:
                self._is_metric_refuted = True
                raise

    def make_room(self, needed: int, *, is_over_quota: bool = False) -> None:
        """Call it before writing this many bytes. Only checkpoints that await a score may go."""
        safe = {*self.pinned, *(self.pinned_at_save or ())}
        safe |= set() if self._last_step is None else {self._last_step}
        free = (lambda: 0) if is_over_quota else self._root.free_bytes
        with suppress(OSError, LockedError):  # The save itself will report that, to every rank.
            self._retention.make_room(max(needed, self._last_bytes), safe, free)

    def pin(self, steps: frozenset[int], *, at_once: bool = False) -> None:
        """The status shows them from the next heartbeat on, or `at_once`."""
        is_new = steps != self.pinned
        self._status["pinned"] = sorted(steps) if len(steps) > 1 else min(steps, default=None)
        if at_once and is_new:
            self._heartbeat.beat(durable=True)

    def retire(self, save_ids: Collection[str]) -> None:
        self._last_step = None
        if save_ids:
            left = (save.step for save in self.saves() if save.save_id not in save_ids)
            self._lower_reached(max(left, default=0))
        self._retention.retire(save_ids)

    def abandon_after(self, step: int, sparing: Collection[str] = ()) -> None:
        """Sets the later checkpoints aside, but for the saves in `sparing`."""
        self._last_step = None
        self._lower_reached(step)
        for later in (found for found in newest_first(self._root) if found.step > step):
            if later.save_id not in sparing:
                self.check_lock()
                target = set_aside(later.location, ABANDONED_PREFIX)
                self.forget(later.step)
                logger.info("Step %d is set aside as %s.", later.step, target)

    def _lower_reached(self, step: int) -> None:
        """Before checkpoints go, or after a kill they would seem lost."""
        if step < (self._status.get("reached") or 0):
            self._status["reached"] = step
            self._heartbeat.beat(durable=True)

    def release(self, state: WriterState) -> None:
        """Does nothing the second time, or in a forked process."""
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
    """Replaces a lost status, for one who knows better. It has no rules, so nothing is swept."""
    if (lock := _lock(root)).acquire():
        try:
            if read_status(root).get("state", "unknown") == "unknown":
                status_file(root).write_record(stamp() | {"state": "finished"})
        finally:
            lock.release()


def sweep(root: Location, follower: str | None = None) -> bool:
    """Applies a finished writer's rules, for a follower. False where it should try again.

    Raises UsageError if the writer ranks by a score that this follower should give, and doesn't.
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
    lock, deadline = _lock(root), time.monotonic() + _SWEEP_WAIT_SECONDS
    while not lock.acquire():
        # Where no writer is running, a follower has the lock for a moment, to sweep.
        status = read_status(root)
        if writer_state(status) == "running" or time.monotonic() > deadline:
            raise _locked_error(root, dict(status))
        time.sleep(root.poll_seconds)
    return lock


def _lock(root: Location) -> Lock:
    return (root / names.STORE / "writer.lock").lock()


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
