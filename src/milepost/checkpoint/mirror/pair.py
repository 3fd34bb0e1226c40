"""Brings a directory (the near side) and its mirror (the far side) into agreement."""

import dataclasses
import threading
import time
from collections.abc import Collection
from contextlib import suppress

from milepost.checkpoint.checkpoint import Checkpoint, checkpoint_at, newest_first
from milepost.checkpoint.directory import keeping, readers, remains, retention
from milepost.checkpoint.directory.keeping import KnownSave
from milepost.checkpoint.directory.owner import DirectoryOwner
from milepost.checkpoint.directory.removal import ABANDONED_PREFIX, set_aside
from milepost.checkpoint.directory.writer_status import WriterState
from milepost.checkpoint.format import names
from milepost.checkpoint.mirror import history
from milepost.checkpoint.mirror.history import Turn
from milepost.checkpoint.mirror.notes import NoteExchange
from milepost.checkpoint.mirror.target import MirrorTarget
from milepost.checkpoint.mirror.transfer import Receiver
from milepost.checkpoint.policy import Keep, ScoreName
from milepost.errors import DamagedError, LockedError, SaveError, VanishedError
from milepost.log import Logger
from milepost.storage import LapsedLockError, Location

logger = Logger(__name__)


class Conflict(LockedError):
    """The mirror is another writer's, or another run's. Trying again won't help."""


class _Outdated(Exception):
    """What is being sent may have been retired, or nobody waits for it any more."""


class Pair:
    """One thread at a time talks to the mirror. `retire` and `fetch` may be called beside it."""

    def __init__(
        self, near: Location, owner: DirectoryOwner, target: MirrorTarget, keep: Keep, label: str
    ) -> None:
        self.near, self.far = near, target.checkpoints
        self._target, self._companion = target, target.companion
        self.far_saves: list[KnownSave] = []
        """As last seen, oldest first."""
        self.is_given_up = False
        self.heard_at = 0.0
        """When the work last made progress."""
        self._is_starting = True
        self.last_damage: str | None = None
        self._keep, self._label = keep, label
        self._near_owner = owner
        self._far_owner: DirectoryOwner | None = None
        self._receiver: Receiver | None = None
        # Held only for work on the near side, so that a hung mirror can't hold up the loop.
        self._near_changes = threading.Lock()
        self._turns = history.read_turns(near)
        self._far_turns: list[Turn] = []
        self._has_own_turn = False
        self._sent: set[str] = set()
        self._damaged_near: set[str] = set()
        self._damaged_far: dict[int, str | None] = {}
        self._notes = NoteExchange(near, self.far, self._send_files)
        owner.on_deletion(self._notes.rescue)

    @property
    def is_told(self) -> bool:
        """Whether the mirror has heard of every retirement."""
        return not self._untold_retirements(self._turns)

    def holds_the_run(self, far_turns: list[Turn]) -> bool:
        """Whether the directory holds a mirrored run, and isn't known to be out of date."""
        return bool(self._turns and self._near_owner.saves()) and {*far_turns} <= {*self._turns}

    def latest(self) -> KnownSave | None:
        return self._latest(self._near_owner.saves())

    def look(self) -> list[Turn]:
        """Raises OSError where the mirror is out of reach. It changes nothing."""
        self._target.require_mounted(has_held_run=len(self._turns) > 1)
        self.far.names()  # A missing bucket shows in a listing, and not in a read.
        return history.read_turns(self.far)

    def end_start(self) -> None:
        """The training may now use the directory, which can no longer take another history."""
        with self._near_changes:
            self._is_starting = False

    def connect(self) -> None:
        """Takes the mirror's lock anew."""
        self.look()
        with suppress(OSError):
            self.release("stopped")
        try:
            owner = self._far_owner = DirectoryOwner(
                self.far, self._keep, self._label, keeps_pins=True
            )
        except LapsedLockError:
            raise
        except LockedError as error:
            raise Conflict(str(error)) from None
        owner.take_stock()
        owner.on_deletion(self._notes.exchange)
        self._receiver = Receiver(self.far, owner, self._carry_on, self._send_files)
        self._match_histories(owner.saves())
        self._tell(owner)

    def release(self, state: WriterState) -> None:
        owner, self._far_owner = self._far_owner, None
        if owner:
            self._companion.disconnect()
            owner.release(state)

    def bring_back(self) -> None:
        """Fetches the newest intact checkpoint, and the others that the run may yet need."""
        newest = max((save.step for save in self._near_owner.saves()), default=-1)
        far_step, has_other_turns = self._far_step, history.read_turns(self.near) != self._turns
        is_behind = far_step is not None and (far_step > newest or has_other_turns)
        # The other files come first, so that a directory with the checkpoint has them too.
        self._companion.fetch(far_step, is_behind, self._keep_fetching)
        for checkpoint in newest_first(self.far):
            if checkpoint.step <= newest or self._fetch(checkpoint):
                break
        near = self._near_owner.saves()
        if not near:
            self._refuse_if_lost()
        # Only now is the directory as far along as these turns say.
        if has_other_turns:
            history.write_turns(self.near, self._turns)
        for step in sorted(self._needed(near).intersection(self.spare_steps()), reverse=True):
            self.fetch(step)

    def spare_steps(self) -> list[int]:
        """Those that `fetch` may be asked for."""
        untold, saves = self._untold_retirements(self._turns), self.far_saves
        gone = history.abandoned(saves, untold, self._near_owner.saves())
        return [s.step for s in saves if s not in gone and s.step not in self._damaged_far]

    def fetch(self, step: int) -> bool:
        """False where the mirror has no intact checkpoint of that step."""
        found = checkpoint_at(self.far, step)
        return found is not None and self._fetch(found)

    def retire(self, save_ids: Collection[str]) -> None:
        with self._near_changes:
            saves = self._near_owner.saves()
            self._turns = history.note_retirement(self.near, self._turns, saves, save_ids)
            self._near_owner.retire(save_ids)

    def abandon_after(self, step: int) -> None:
        with self._near_changes:
            self._turns = history.note_return(self.near, self._turns, step)
            self._near_owner.abandon_after(step)

    def catch_up(self, *, thorough: bool) -> bool:
        """Sends the latest checkpoint and at most one other. True once nothing is left to send."""
        owner = self._far_owner
        assert owner is not None
        owner.on_heartbeat = self._companion.beat
        self._set_damaged_aside(owner)
        for save in self.far_saves[-1:]:
            if not (self.far / names.folder_name(save.step) / names.MANIFEST).exists():
                owner.forget(save.step)  # Someone has removed it, so it is sent again.
        at_save = self._near_owner.pinned_at_save
        near = self._tell(owner)
        # A program that hasn't saved yet may not have pinned yet either.
        pins = self._near_owner.pinned | (owner.pinned if at_save is None else at_save)
        owner.pin(owner.pinned | pins, at_once=True)
        wanted = self._wanted(near, pins)
        try:
            for save in wanted[:2]:
                self._send(owner, save, near)
            self._send_files()
            self._notes.exchange_all(self._near_owner.saves(), self.far_saves, thorough=thorough)
            self._receive_files()
            owner.pin(self._near_owner.pinned if thorough and at_save is not None else pins)
            owner.prune(thorough=thorough)
        except _Outdated:
            return False
        self.far_saves = owner.saves()
        return not wanted

    @property
    def _far_step(self) -> int | None:
        return self.far_saves[-1].step if self.far_saves else None

    def _needed(self, near: list[KnownSave]) -> set[int]:
        """The steps that only the mirror has, and that are pinned, best, recent or unscored."""
        assert self._far_owner is not None
        keep, taken = self._keep, {save.step for save in near}
        others = [save for save in self.far_saves if save.step not in taken]
        needed = set(self._far_owner.pinned)
        if look_back := self._target.look_back:
            since = max(taken, default=0) - look_back
            steps = sorted({*taken, *(save.step for save in others)})
            needed |= {*(s for s in steps if s > since), *[s for s in steps if s <= since][-1:]}
        if keep.best:
            for root, saves in ((self.near, near), (self.far, others)):
                for save in saves:
                    self._keep_fetching()
                    retention.refresh(root, save)
            needed |= keeping.best_steps(near + others, keep)
            # Unless their scorer follows the mirror, it can only get at them here.
            scorer = ScoreName.parse(keep.metric or "").scorer
            if scorer and scorer not in readers.registered(self.far):
                waiting = [s.step for s in reversed(others) if keeping.awaited_by(s, keep, {})]
                needed.update(waiting[: keep.unscored])
        return needed - taken

    def _send_files(self, arriving: int | None = None) -> None:
        """Those beside the checkpoints. `arriving` is a step whose manifest is about to follow."""
        owner, step, latest = self._far_owner, self._far_step, self.latest()
        assert owner is not None

        def check() -> None:
            owner.check_lock()
            self._carry_on()

        # A directory that has lost its newest step has cut its log, which the mirror's still needs.
        if step is None or (latest and latest.step >= step):
            self._companion.send(step if arriving is None else max(arriving, step or 0), check)

    def _receive_files(self) -> None:
        self._carry_on()
        step = self._companion.receive()
        with self._near_changes:  # A retirement may have come while they were on their way.
            after = _earliest_end(self._untold_retirements(self._turns))
        if step is not None and after is not None and step > after:
            self._companion.withdraw_after(self.near, after)

    def _match_histories(self, far: list[KnownSave]) -> None:
        theirs, near = history.read_turns(self.far), self._near_owner.saves()
        ours = self._turns
        if ours and theirs and ours[0] == theirs[0]:
            if not {*theirs} <= {*ours}:
                others = {*ours} ^ {*theirs}
                self._adopt(theirs, history.abandoned(near, others, far), _earliest_end(others))
            self._far_turns = theirs
            return
        # One side is new, or its record is lost, so only the checkpoints can show that they fit.
        near_ids, far_ids = ({save.save_id for save in saves} for saves in (near, far))
        is_ours = not far or far[-1].save_id in near_ids | self._sent
        is_copy = near and near[-1].save_id in far_ids
        is_copy = is_copy and not history.history_file(self.near).exists()
        if near and not is_ours and not is_copy:
            raise Conflict(
                f"{self.near} (up to step {near[-1].step}) and its mirror {self.far} (up to step "
                f"{far[-1].step}) don't seem to hold the same run. Use another mirror, or move "
                "away the one that you don't want to go on from."
            )
        if not (ours and is_ours) or (self._is_starting and theirs and not near):
            self._adopt(theirs or [Turn(names.new_id())], [], None)
            history.write_turns(self.near, self._turns)
        self._far_turns = self._turns
        if self._far_turns != theirs:
            history.write_turns(self.far, self._far_turns)

    def _adopt(self, turns: list[Turn], abandoned: list[KnownSave], after: int | None) -> None:
        """The directory's own line of the run ends at `after`."""
        with self._near_changes:
            if not self._is_starting:
                raise Conflict(
                    f"another writer has gone on in the mirror {self.far} while it was out of "
                    "reach. Start again, to resume from there."
                )
            for save in reversed(abandoned):
                target = set_aside(self.near / names.folder_name(save.step), ABANDONED_PREFIX)
                self._near_owner.forget(save.step)
                logger.warning(
                    "The run has gone on in %s without step %d, which is set aside as %s.",
                    *(self.far, save.step, target),
                )
            if after is not None:
                self._companion.withdraw_after(self.near, after)
            self._turns = turns

    def _refuse_if_lost(self) -> None:
        """For when neither side has given a checkpoint."""
        was_damaged = any(name.startswith(names.DAMAGED_PREFIX) for name in self.far.names())
        has_held = self._turns[-1].has_base or remains.step_reached(self.far)
        if self._damaged_far or was_damaged or has_held:
            raise DamagedError(
                f"{self.far} has held this run's checkpoints, but none there is intact, and "
                f"{self.near} has none. Put back a copy of one, or start afresh with another "
                "directory and mirror."
            )

    def _fetch(self, checkpoint: Checkpoint) -> bool:
        logger.info("Fetching %s.", checkpoint.location)
        try:
            with readers.leasing(checkpoint):
                copy = Receiver(self.near, self._near_owner, self._keep_fetching).receive(
                    checkpoint
                )
        except VanishedError:
            return False
        except DamagedError as error:
            logger.warning("%s", error)
            self._damaged_far[checkpoint.step] = checkpoint.save_id
            return False
        except OSError as error:
            raise SaveError(
                f"{checkpoint.location} couldn't be fetched to {self.near}: {error}"
            ) from error
        self._near_owner.note_copy(copy)
        return True

    def _set_damaged_aside(self, owner: DirectoryOwner) -> None:
        for step, save_id in list(self._damaged_far.items()):
            owner.check_lock()
            if (found := checkpoint_at(self.far, step)) and found.save_id == save_id:
                set_aside(found.location)
                owner.forget(step)
            del self._damaged_far[step]

    def _tell(self, owner: DirectoryOwner) -> list[KnownSave]:
        """Applies new turns to the mirror, and returns the directory's saves as of those turns."""
        with self._near_changes:
            turns, near = self._turns, self._near_owner.saves()
        untold = self._untold_retirements(turns)
        if (step := _earliest_end([turn for turn in untold if turn.is_return])) is not None:
            owner.abandon_after(step, sparing={save.save_id for save in near})
        if gone := history.abandoned(owner.saves(), untold, near):
            owner.retire({save.save_id for save in gone})
        if (after := _earliest_end(untold)) is not None:
            owner.check_lock()
            self._companion.withdraw_after(self.far, after)
        self.far_saves = owner.saves()
        if turns != self._far_turns:
            owner.check_lock()
            history.write_turns(self.far, turns)
            self._far_turns = turns
        return [save for save in near if save.save_id not in self._damaged_near]

    def _untold_retirements(self, turns: list[Turn]) -> list[Turn]:
        return [turn for turn in turns[len(self._far_turns) :] if turn.retired or turn.is_return]

    def _latest(self, saves: list[KnownSave]) -> KnownSave | None:
        """The one last saved, which need not have the highest step."""
        just_saved = self._near_owner.last_step
        return max(saves, key=lambda save: (save.step == just_saved, save.step), default=None)

    def _wanted(self, near: list[KnownSave], pins: Collection[int]) -> list[KnownSave]:
        """The latest, and then those that were skipped and that a rule besides `last` keeps."""
        latest, there = self._latest(near), {save.save_id for save in self.far_saves}
        first = [latest] if latest and latest.save_id not in there else []
        there |= self._sent
        skipped = [save for save in near if save is not latest and save.save_id not in there]
        if not skipped:
            return first
        keep = dataclasses.replace(self._keep, last=self._keep.last and 1)
        followers = readers.registered(self.far)
        for save in near if keep.best or followers else ():
            retention.refresh(self.near, save)
        reasons = keeping.reasons_to_keep(near, keep, followers, pins)
        kept = set[int]().union(*reasons.values())
        skipped.sort(key=lambda save: (save.step not in reasons[keeping.BEST], -save.step))
        return first + [save for save in skipped if save.step in kept]

    def _send(self, owner: DirectoryOwner, save: KnownSave, near: list[KnownSave]) -> None:
        assert self._receiver is not None
        if not self._has_own_turn:
            self._take_turn(owner, near)
        source = checkpoint_at(self.near, save.step)
        try:
            if source is None or source.save_id not in (save.save_id, None):
                raise VanishedError
            with readers.leasing(source):
                copy = self._receiver.receive(source)
        except (DamagedError, VanishedError) as error:
            self._damaged_near.add(save.save_id)
            if isinstance(error, DamagedError):
                self.last_damage = str(error)
                logger.warning("%s It isn't sent to the mirror.", error)
            return
        self._sent.add(save.save_id)
        (owner.note_save if save is self._latest(near) else owner.note_copy)(copy)
        self.far_saves = owner.saves()

    def _take_turn(self, owner: DirectoryOwner, near: list[KnownSave]) -> None:
        """Tells the run's directories on other machines that their unsent steps are abandoned."""
        latest, far = self._latest(near), self.far_saves
        assert latest is not None
        turn = Turn(names.new_id(), min(far[-1].step if far else -1, latest.step - 1), bool(far))
        with self._near_changes:
            self._carry_on()
            history.write_turns(self.near, turns := [*self._turns, turn])
            self._turns = turns
        owner.check_lock()
        history.write_turns(self.far, turns)
        self._far_turns, self._has_own_turn = turns, True

    def _carry_on(self) -> None:
        if self.is_given_up or not self.is_told:
            raise _Outdated

    def _keep_fetching(self) -> None:
        self.heard_at = time.monotonic()
        if self.is_given_up:
            raise _Outdated


def _earliest_end(turns: Collection[Turn]) -> int | None:
    return min((turn.after for turn in turns if turn.after is not None), default=None)
