"""Brings a directory (the near side) and its mirror (the far side) into agreement."""

import dataclasses
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from itertools import accumulate, takewhile

from milepost.checkpoint.checkpoint import Checkpoint, checkpoint_at, newest_first
from milepost.checkpoint.directory import leases, missing_checkpoints, preservation, retention
from milepost.checkpoint.directory.owner import DirectoryOwner
from milepost.checkpoint.directory.preservation import KnownSave
from milepost.checkpoint.directory.removal import ABANDONED_PREFIX, set_aside
from milepost.checkpoint.directory.repair import repair
from milepost.checkpoint.directory.writer_status import WriterState
from milepost.checkpoint.format import names
from milepost.checkpoint.mirror import history
from milepost.checkpoint.mirror.history import Conflict, History, Turn
from milepost.checkpoint.mirror.note_exchange import NoteExchange
from milepost.checkpoint.mirror.target import MirrorTarget
from milepost.checkpoint.mirror.transfer import Receiver
from milepost.checkpoint.policy import Keep, ScoreName
from milepost.errors import DamagedError, LockedError, SaveError, VanishedError
from milepost.log import Logger
from milepost.storage import LapsedLockError, Location

logger = Logger(__name__)


class _Outdated(Exception):
    """What is being sent may have been retired, or nobody waits for it any more."""


class Pair:
    """One thread at a time talks to the mirror. `fetch` may be called beside it."""

    def __init__(
        self, own: History, owner: DirectoryOwner, target: MirrorTarget, keep: Keep, label: str
    ) -> None:
        self._history, self.near, self.far = own, own.root, target.checkpoints
        self._target = target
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
        self.near_changes = threading.Lock()
        """Held around a new turn and its deed, so that the mirror hears of both or neither. It is
        never held for work in the mirror, which might hang."""
        self._far_turns: list[Turn] = []
        self._sent: set[str] = set()
        self._found_near = {save.save_id for save in owner.saves()}
        """What the directory held before anything was fetched."""
        self._damaged_near: set[str] = set()
        self._damaged_far: dict[int, str | None] = {}
        self._notes = NoteExchange(self.near, self.far, self._send_files)
        owner.on_deletion(self._notes.rescue)

    @property
    def is_told(self) -> bool:
        """Whether the mirror has heard of every retirement."""
        return not self._untold_retirements(self._turns)

    @property
    def holds_the_run(self) -> bool:
        """Whether the directory holds checkpoints of a mirrored run."""
        return bool(self._turns and self._near_owner.saves())

    @property
    def resumes_alike(self) -> bool:
        """Whether a resume from the mirror would begin where one from the directory does."""
        latest = self.latest()
        return self.is_told and (latest is None or self.has_arrived(latest))

    def latest(self) -> KnownSave | None:
        return self._latest(self._near_owner.saves())

    def has_arrived(self, save: KnownSave) -> bool:
        """Whether the mirror was last seen with it. A slim copy doesn't do for a whole one."""
        copies = (copy for copy in self.far_saves if copy.save_id == save.save_id)
        return any(copy.is_resumable or not save.is_resumable for copy in copies)

    def look(self) -> bool:
        """Whether the run has gone on in the mirror without this directory. It changes nothing.

        Raises OSError where the mirror is out of reach, and Conflict where it is another's.
        """
        own, top = self._history, self._target.top
        own.refuse_if_copy(top)
        self._target.require_mounted(has_held_run=len(self._turns) > 1 and own.has_met(top))
        self.far.names()  # A missing bucket shows in a listing, and not in a read.
        theirs = history.read_turns(self.far)
        own.refuse_if_copy(top, theirs)
        return own.is_overtaken(self.far, theirs)

    def end_start(self) -> None:
        """The training may now use the directory, which can no longer take another history."""
        with self.near_changes:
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
        self._history.mirror_step = self._far_step

    def release(self, state: WriterState) -> None:
        owner, self._far_owner = self._far_owner, None
        if owner:
            self._target.close_rules()
            owner.release(state)

    def bring_back(self) -> None:
        """Fetches the newest checkpoint that can be resumed, and others that the run may need."""
        newest = max((save.step for save in self._near_owner.saves()), default=-1)
        far_step, has_other_turns = self._far_step, history.read_turns(self.near) != self._turns
        if far_step is None:
            logger.info(
                "The mirror %s has no checkpoint yet, and is filled from here.", self._target.top
            )
        elif far_step > newest or has_other_turns:
            # The other files come first, so that a directory with the checkpoint has them too.
            for rule in self._target.rules:
                rule.fetch(far_step, self._keep_fetching)
        if far_step is not None and far_step > newest:
            self._near_owner.make_room(self.far_saves[-1].nbytes)
        for checkpoint in takewhile(lambda found: found.step > newest, newest_first(self.far)):
            # A run that was stopped early may end in a slim one.
            is_wanted = checkpoint.is_resumable or checkpoint.step == far_step
            if is_wanted and self._fetch(checkpoint) and checkpoint.is_resumable:
                break
        near = self._near_owner.saves()
        if not near:
            self._refuse_if_lost()
        # Only now is the directory as far along as these turns say.
        if has_other_turns:
            history.write_turns(self.near, self._turns)
        self._history.note_meeting(self._target.top, self._target.relative_path)
        needed = self._needed(near)
        for save in reversed(self.spares()):
            if save.step in needed:
                self.fetch(save.step)

    def spares(self) -> list[KnownSave]:
        """Those of the mirror's that `fetch` may be asked for, oldest first."""
        untold, saves = self._untold_retirements(self._turns), self.far_saves
        gone = history.abandoned(saves, untold, self._near_owner.saves())
        return [save for save in saves if save not in gone and save.step not in self._damaged_far]

    def fetch(self, step: int) -> bool:
        """False where the mirror has no intact checkpoint of that step."""
        found = checkpoint_at(self.far, step)
        return found is not None and self._fetch(found)

    def catch_up(self, *, thorough: bool) -> bool:
        """Sends the latest checkpoint and some older ones. True once nothing is left to send."""
        owner = self._far_owner
        assert owner is not None
        owner.on_heartbeat = self._on_heartbeat
        self._history.note_meeting(self._target.top, self._target.relative_path)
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
            is_all_sent = self._send_some(owner, wanted, near)
            thorough &= is_all_sent  # That asks the mirror about every checkpoint.
            self._send_files()
            self._notes.exchange_all(self._near_owner.saves(), self.far_saves, thorough=thorough)
            owner.pin(self._near_owner.pinned if thorough and at_save is not None else pins)
            owner.prune(thorough=thorough)
            self.far_saves = owner.saves()
            if is_all_sent:  # This writes to the local disk, so it fails while that is full.
                self._receive_files()
        except _Outdated:
            return False
        return not wanted

    def check_last_copies(self) -> None:
        """For the end of a run. Reads the files that the mirror's newest two share unchecked."""
        assert self._far_owner is not None
        try:
            self._far_owner.check_last_saves()
        except DamagedError:  # The mirror has no intact twin, but the directory may have one.
            for checkpoint in newest_first(self.far):
                repair(checkpoint, next(newest_first(self.near), None))
            self._far_owner.check_last_saves()

    @property
    def _turns(self) -> list[Turn]:
        return self._history.turns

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
            needed |= preservation.best_steps(near + others, keep)
            # Unless their scorer follows the mirror, it can only get at them here.
            scorer = ScoreName.parse(keep.metric or "").scorer
            if scorer and scorer not in leases.registered(self.far):
                waiting = [s for s in reversed(others) if preservation.awaited_by(s, keep, {})]
                needed.update(self._with_room(waiting[: keep.unscored], near))
        return needed - taken

    def _with_room(self, waiting: list[KnownSave], near: list[KnownSave]) -> list[int]:
        """The steps of as many as leave the disk room for two saves. A bucket may hold more."""
        free, reserve = self.near.free_bytes(), 2 * max((save.nbytes for save in near), default=0)
        totals = zip(waiting, accumulate(save.nbytes for save in waiting), strict=True)
        steps = [save.step for save, total in totals if free is None or total + reserve <= free]
        if len(steps) < len(waiting):
            logger.trouble(
                "%s has no room for %d checkpoints that await their score. They stay in the mirror "
                "%s, where they can be scored.",
                *(self.near, len(waiting) - len(steps), self.far),
            )
        return steps

    def _send_files(self, arriving: int | None = None) -> None:
        """Those beside the checkpoints. `arriving` is a step whose manifest is about to follow."""
        owner, step, latest = self._far_owner, self._far_step, self.latest()
        assert owner is not None

        def check() -> None:
            owner.check_lock()
            self._carry_on()

        # A directory that has lost its newest step has cut its log, which the mirror's still needs.
        if step is None or (latest and latest.step >= step):
            self._target.send_files(step if arriving is None else max(arriving, step or 0), check)

    def _receive_files(self) -> None:
        self._carry_on()
        steps = [step for rule in self._target.rules if (step := rule.receive()) is not None]
        with self.near_changes:  # A retirement may have come while they were on their way.
            after = _earliest_end(self._untold_retirements(self._turns))
        if after is not None and any(step > after for step in steps):
            self._withdraw_after(self.near, after)

    def _on_heartbeat(self) -> None:
        for rule in self._target.rules:
            rule.on_heartbeat()

    def _withdraw_after(self, checkpoints: Location, step: int) -> None:
        """The rules are closed first, so that they read both sides again and cut the log."""
        self._target.close_rules()
        self._target.withdraw_after(checkpoints, step)

    def _match_histories(self, far: list[KnownSave]) -> None:
        theirs, near = history.read_turns(self.far), self._near_owner.saves()
        ours = self._turns
        if ours and theirs and ours[0] == theirs[0]:
            if self._history.is_overtaken(self.far, theirs):
                others, far_ids = {*ours} ^ {*theirs}, {save.step: save.save_id for save in far}
                gone = history.abandoned(near, others, far)
                gone = [s for s in near if s in gone or far_ids.get(s.step, s.save_id) != s.save_id]
                self._adopt(theirs, gone, _earliest_end(others))
            self._far_turns = theirs
            return
        # One side is new, or its record is lost, so only the checkpoints can show that they fit.
        is_ours = not far or far[-1].save_id in {save.save_id for save in near} | self._sent
        is_behind = near and near[-1].save_id in {save.save_id for save in far}
        is_behind = is_behind and not history.history_file(self.near).exists()
        if near and not is_ours and not is_behind:
            raise Conflict(
                f"{self.near} (up to step {near[-1].step}) and its mirror {self.far} (up to step "
                f"{far[-1].step}) don't seem to hold the same run. Use another mirror, or move "
                "away the one that you don't want to go on from."
            )
        if near and far and theirs and not self._history.has_met(self._target.top):
            self._history.refuse_if_taken(self._target.top, theirs)
        if not (ours and is_ours) or (self._is_starting and theirs and not near):
            # Checkpoints that are the first to arrive owe nothing to whoever opened the mirror.
            is_new_run = not theirs or (near and not far)
            self._adopt([self._history.new_turn()] if is_new_run else theirs, [], None)
            history.write_turns(self.near, self._turns)
        self._far_turns = self._turns
        if self._far_turns != theirs:
            history.write_turns(self.far, self._far_turns)

    def _adopt(self, turns: list[Turn], abandoned: list[KnownSave], after: int | None) -> None:
        """The directory's own line of the run ends at `after`."""
        with self.near_changes:
            if not self._is_starting:
                raise Conflict(
                    f"another writer has gone on in the mirror {self.far} while it was out of "
                    "reach. Start again, to resume from there."
                )
            for save in reversed(abandoned):
                target = set_aside(self.near / names.folder_name(save.step), ABANDONED_PREFIX)
                self._near_owner.forget(save.step)
                logger.notice(
                    "The run has gone on in %s without step %d, which is set aside as %s.",
                    *(self.far, save.step, target),
                )
            if after is not None:
                self._withdraw_after(self.near, after)
            self._history.turns = turns

    def _refuse_if_lost(self) -> None:
        """For when neither side has given a checkpoint."""
        was_damaged = any(name.startswith(names.DAMAGED_PREFIX) for name in self.far.names())
        has_held = self._turns[-1].has_base or missing_checkpoints.step_reached(self.far)
        if self._damaged_far or was_damaged or has_held:
            raise DamagedError(
                f"{self.far} has held this run's checkpoints, but none there is intact, and "
                f"{self.near} has none. Put back a copy of one, or start afresh with another "
                "directory and mirror."
            )

    def _fetch(self, checkpoint: Checkpoint) -> bool:
        logger.info("Fetching %s.", checkpoint.location)
        try:
            copy = Receiver(self.near, self._near_owner, self._keep_fetching).receive(checkpoint)
        except VanishedError:
            return False
        except DamagedError as error:
            logger.trouble("%s It isn't fetched from the mirror.", error)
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
        with self.near_changes:
            turns, near = self._turns, self._near_owner.saves()
        untold = self._untold_retirements(turns)
        if (step := _earliest_end([turn for turn in untold if turn.is_return])) is not None:
            owner.abandon_after(step, sparing={save.save_id for save in near})
        if gone := history.abandoned(owner.saves(), untold, near):
            owner.retire({save.save_id for save in gone})
        if (after := _earliest_end(untold)) is not None:
            owner.check_lock()
            self._withdraw_after(self.far, after)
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
        first = [latest] if latest and not self.has_arrived(latest) else []
        too_slim = there & {s.save_id for s in near if s.step in pins and not self.has_arrived(s)}
        there = (there | self._sent) - too_slim
        skipped = [save for save in near if save is not latest and save.save_id not in there]
        if not skipped:
            return first
        keep = dataclasses.replace(self._keep, last=self._keep.last and 1)
        followers = leases.registered(self.far)
        # Retention reads older ones' scores in turn, and until then they count as awaited.
        recent = {
            save.step: save
            for save in near[-preservation.BACKLOG :] + skipped[-preservation.BACKLOG :]
        }
        for save in recent.values() if keep.best or followers else ():
            retention.refresh(self.near, save)
        reasons = preservation.reasons_to_keep(near, keep, followers, pins)
        kept = set[int]().union(*reasons.values())
        skipped.sort(key=lambda save: (save.step not in reasons[preservation.BEST], -save.step))
        return first + [save for save in skipped if save.step in kept]

    def _send_some(
        self, owner: DirectoryOwner, wanted: list[KnownSave], near: list[KnownSave]
    ) -> bool:
        """Returns whether that was all. It stops early for a new save, which is more urgent.

        The rest of a pass costs more with a longer backlog, so a pass sends a fixed share of it.
        """
        just_saved = self._near_owner.last_step
        for count, save in enumerate(wanted):
            if count >= 2 and (count > len(wanted) / 4 or self._near_owner.last_step != just_saved):
                return False
            self._send(owner, save, near)
        return True

    def _send(self, owner: DirectoryOwner, save: KnownSave, near: list[KnownSave]) -> None:
        assert self._receiver is not None
        source = checkpoint_at(self.near, save.step)
        if source is None or source.save_id not in (save.save_id, None):
            self._damaged_near.add(save.save_id)
            return
        self._set_rival_aside(owner, save)
        if is_latest := save is self._latest(near):  # An older one is worth no other's deletion.
            owner.make_room(save.own_bytes)
        try:
            copy = self._receiver.receive(source)
        except VanishedError:  # The next pass sends it if it has only been slimmed.
            return
        except DamagedError as error:
            self._damaged_near.add(save.save_id)
            self.last_damage = str(error)
            logger.trouble("%s It isn't sent to the mirror.", error)
            return
        self._sent.add(save.save_id)
        (owner.note_save if is_latest else owner.note_copy)(copy)
        self.far_saves = owner.saves()

    def _set_rival_aside(self, owner: DirectoryOwner, save: KnownSave) -> None:
        """Only a checkpoint that this directory had or sent, and has saved again, is replaced."""
        rival = checkpoint_at(self.far, save.step)
        if rival and rival.save_id not in {None, save.save_id, *self._found_near, *self._sent}:
            owner.check_lock()
            target = set_aside(rival.location, ABANDONED_PREFIX)
            owner.forget(save.step)
            logger.notice("Another save of step %d is set aside as %s.", save.step, target)

    def _carry_on(self) -> None:
        if self.is_given_up or not self.is_told:
            raise _Outdated

    def _keep_fetching(self) -> None:
        self.heard_at = time.monotonic()
        if self.is_given_up:
            raise _Outdated


def _earliest_end(turns: Collection[Turn]) -> int | None:
    return min((turn.after for turn in turns if turn.after is not None), default=None)
