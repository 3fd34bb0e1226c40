"""Brings a local directory and its mirror into agreement.

At the start, `connect` takes the mirror's lock and compares the two histories, and `fetch_needed`
brings back what the directory lacks. From then on, each `run_pass` applies the new turns to the
mirror, sends checkpoints and the files beside them, and prunes there. `background` makes these
calls, and repeats them after a failure.
"""

import dataclasses
import threading
import time
from collections.abc import Collection
from contextlib import suppress
from itertools import accumulate, takewhile

from milepost.checkpoint.checkpoint import Checkpoint, checkpoint_at, newest_first
from milepost.checkpoint.directory import keep_rules, leases, missing_checkpoints, retention
from milepost.checkpoint.directory.keep_rules import KnownSave
from milepost.checkpoint.directory.owner import DirectoryOwner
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


class _Cancelled(Exception):
    """What is being sent may have been retired, or nobody waits for it any more."""


class Sync:
    """What a writer knows of its mirror, and the operations that bring the two into agreement.

    One thread at a time may use the mirror, except that `fetch` may run beside it. Whatever uses
    the mirror may raise OSError or hang.
    """

    def __init__(
        self, own: History, owner: DirectoryOwner, target: MirrorTarget, keep: Keep, label: str
    ) -> None:
        self._history, self.local, self.mirror = own, own.root, target.checkpoints
        self._target = target
        self.mirror_saves: list[KnownSave] = []
        """The mirror's checkpoints as last seen, oldest first."""
        self.is_given_up = False
        """Set it to cancel the work, once nobody waits for it any more."""
        self.progressed_at = 0.0
        """When a fetch last made progress, by `time.monotonic()`."""
        self._is_starting = True
        self.last_damage: str | None = None
        """Why the last checkpoint that was found damaged here couldn't be sent."""
        self._keep, self._label = keep, label
        self._local_owner = owner
        self._mirror_owner: DirectoryOwner | None = None
        self._receiver: Receiver | None = None
        self.local_changes = threading.Lock()
        """Is held while a turn is added and carried out, so that the mirror gets both or neither.
        It is never held for work in the mirror, which might hang."""
        self._mirror_turns: list[Turn] = []
        self._sent: set[str] = set()
        self._found_local = {save.save_id for save in owner.saves()}
        """What the directory held before anything was fetched."""
        self._damaged_local: set[str] = set()
        self._damaged_mirror: dict[int, str | None] = {}
        self._notes = NoteExchange(self.local, self.mirror, self._send_files)
        owner.on_deletion(self._notes.rescue)

    @property
    def has_applied_retirements(self) -> bool:
        """Whether the mirror has dropped all that this side has retired or set aside."""
        return not self._pending_retirements(self._turns)

    @property
    def holds_the_run(self) -> bool:
        """Whether the directory holds checkpoints of a mirrored run."""
        return bool(self._turns and self._local_owner.saves())

    @property
    def resumes_alike(self) -> bool:
        """Whether a resume from the mirror would begin where one from the directory does."""
        latest = self.latest()
        return self.has_applied_retirements and (latest is None or self.has_arrived(latest))

    def latest(self) -> KnownSave | None:
        """Returns the directory's last save, which need not have the highest step."""
        return self._latest(self._local_owner.saves())

    def has_arrived(self, save: KnownSave) -> bool:
        """Returns whether the mirror was last seen with this save, and not just a slim copy."""
        copies = (copy for copy in reversed(self.mirror_saves) if copy.save_id == save.save_id)
        return any(copy.is_resumable or not save.is_resumable for copy in copies)

    def is_mirror_ahead(self) -> bool:
        """Returns whether the run has continued in the mirror without this directory.

        It changes nothing. Raises OSError if the mirror is out of reach, and Conflict if it belongs
        to a copy of the directory.
        """
        own, top = self._history, self._target.top
        own.refuse_if_copy(top)
        self._target.require_mounted(has_held_run=len(self._turns) > 1 and own.is_last_mirror(top))
        self.mirror.names()  # A missing bucket shows in a listing, and not in a read.
        theirs = history.read_turns(self.mirror)
        own.refuse_if_copy(top, theirs)
        return own.is_overtaken(self.mirror, theirs)

    def end_start(self) -> None:
        """Notes that the training now uses the directory, which can't adopt a history any more."""
        with self.local_changes:
            self._is_starting = False

    def connect(self) -> None:
        """Takes the mirror's lock anew, and reconciles the two histories.

        Raises Conflict if the mirror has another writer or another run, or has overtaken a
        directory that is already being trained in.
        """
        self.is_mirror_ahead()
        with suppress(OSError):
            self.release("stopped")
        try:
            owner = self._mirror_owner = DirectoryOwner(
                self.mirror, self._keep, self._label, keeps_pins=True
            )
        except LapsedLockError:
            raise
        except LockedError as error:
            raise Conflict(str(error)) from None
        owner.take_stock()
        owner.on_deletion(self._notes.exchange)
        self._receiver = Receiver(self.mirror, owner, self._check_wanted, self._send_files)
        self._match_histories(owner.saves())
        self._apply_turns(owner)
        self._history.mirror_step = self._mirror_step

    def release(self, state: WriterState) -> None:
        """Records `state` in the mirror and frees its lock, if that is held."""
        owner, self._mirror_owner = self._mirror_owner, None
        if owner:
            self._target.close_rules()
            owner.release(state)

    def fetch_needed(self) -> None:
        """Fetches the newest checkpoint that can be resumed, and all else that the run may need.

        Raises DamagedError if the run has had checkpoints and neither side has an intact one.
        """
        newest = max((save.step for save in self._local_owner.saves()), default=-1)
        mirror_step, has_other_turns = (
            self._mirror_step,
            history.read_turns(self.local) != self._turns,
        )
        if mirror_step is None:
            logger.info(
                "The mirror %s has no checkpoint yet, and is filled from here.", self._target.top
            )
        elif mirror_step > newest or has_other_turns:
            # The other files come first, so that a directory with the checkpoint has them too.
            for rule in self._target.rules:
                rule.fetch(mirror_step, self._note_progress)
        if mirror_step is not None and mirror_step > newest:
            self._local_owner.make_room(self.mirror_saves[-1].nbytes)
        for checkpoint in takewhile(lambda found: found.step > newest, newest_first(self.mirror)):
            # A run that was stopped early may end in a slim one.
            is_wanted = checkpoint.is_resumable or checkpoint.step == mirror_step
            if is_wanted and self._fetch(checkpoint) and checkpoint.is_resumable:
                break
        local = self._local_owner.saves()
        if not local:
            self._refuse_if_lost()
        # The turns come last, since only now is the directory as far along as they say.
        if has_other_turns:
            history.write_turns(self.local, self._turns)
        self._history.record_home(self._target.top, self._target.relative_path)
        needed = self._needed(local)
        for save in reversed(self.spares()):
            if save.step in needed:
                self.fetch(save.step)

    def spares(self) -> list[KnownSave]:
        """Returns the mirror's saves that `fetch` may be asked for, oldest first."""
        pending, saves = self._pending_retirements(self._turns), self.mirror_saves
        gone = history.abandoned(saves, pending, self._local_owner.saves())
        return [
            save for save in saves if save not in gone and save.step not in self._damaged_mirror
        ]

    def fetch(self, step: int) -> bool:
        """Copies a step to the directory, and returns False if the mirror has no intact one."""
        found = checkpoint_at(self.mirror, step)
        return found is not None and self._fetch(found)

    def run_pass(self, *, thorough: bool) -> bool:
        """Sends the latest checkpoint and some older ones. Returns whether none was left to send.

        With `thorough`, as at the close, it compares every checkpoint's notes.
        """
        owner = self._mirror_owner
        assert owner is not None
        owner.on_heartbeat = self._on_heartbeat
        self._history.record_home(self._target.top, self._target.relative_path)
        self._set_damaged_aside(owner)
        for save in self.mirror_saves[-1:]:
            if not (self.mirror / names.folder_name(save.step) / names.MANIFEST).exists():
                owner.forget(save.step)  # Someone has removed it, so it is sent again.
        at_save = self._local_owner.pinned_at_save
        local = self._apply_turns(owner)
        # A program that hasn't saved yet may not have pinned yet either.
        pins = self._local_owner.pinned | (owner.pinned if at_save is None else at_save)
        owner.pin(owner.pinned | pins, at_once=True)
        wanted = self._wanted(local, pins)
        try:
            is_all_sent = self._send_some(owner, wanted, local)
            thorough &= is_all_sent  # A thorough pass asks the mirror about every checkpoint.
            self._send_files()
            self._notes.exchange_all(
                self._local_owner.saves(), self.mirror_saves, thorough=thorough
            )
            owner.pin(self._local_owner.pinned if thorough and at_save is not None else pins)
            owner.prune(thorough=thorough)
            self.mirror_saves = owner.saves()
            if is_all_sent:  # This writes to the local disk, so it fails while that is full.
                self._receive_files()
        except _Cancelled:
            return False
        return not wanted

    def check_last_copies(self) -> None:
        """At a run's end, checks and repairs the files that the mirror's newest two steps share."""
        assert self._mirror_owner is not None
        try:
            self._mirror_owner.check_last_saves()
        except DamagedError:  # The mirror has no intact twin, but the directory may have one.
            for checkpoint in newest_first(self.mirror):
                repair(checkpoint, next(newest_first(self.local), None))
            self._mirror_owner.check_last_saves()

    @property
    def _turns(self) -> list[Turn]:
        return self._history.turns

    @property
    def _mirror_step(self) -> int | None:
        return self.mirror_saves[-1].step if self.mirror_saves else None

    def _needed(self, local: list[KnownSave]) -> set[int]:
        """The steps that only the mirror has, and that are pinned, best, recent or unscored."""
        assert self._mirror_owner is not None
        keep, taken = self._keep, {save.step for save in local}
        others = [save for save in self.mirror_saves if save.step not in taken]
        needed = set(self._mirror_owner.pinned)
        if look_back := self._target.look_back:
            since = max(taken, default=0) - look_back
            steps = sorted({*taken, *(save.step for save in others)})
            needed |= {*(s for s in steps if s > since), *[s for s in steps if s <= since][-1:]}
        if keep.best:
            for root, saves in ((self.local, local), (self.mirror, others)):
                for save in saves:
                    self._note_progress()
                    retention.refresh(root, save)
            needed |= keep_rules.best_steps(local + others, keep)
            # Unless their scorer follows the mirror, it can only get at them here.
            scorer = ScoreName.parse(keep.metric or "").scorer
            if scorer and scorer not in leases.registered(self.mirror):
                waiting = [s for s in reversed(others) if keep_rules.awaited_by(s, keep, {})]
                needed.update(self._with_room(waiting[: keep.unscored], local))
        return needed - taken

    def _with_room(self, waiting: list[KnownSave], local: list[KnownSave]) -> list[int]:
        """The steps of as many as leave the disk room for two saves. A bucket may hold more."""
        free, reserve = self.local.free_bytes(), 2 * max((save.nbytes for save in local), default=0)
        totals = zip(waiting, accumulate(save.nbytes for save in waiting), strict=True)
        steps = [save.step for save, total in totals if free is None or total + reserve <= free]
        if len(steps) < len(waiting):
            logger.trouble(
                "%s has no room for %d checkpoints that await their score. They stay in the mirror "
                "%s, where they can be scored.",
                *(self.local, len(waiting) - len(steps), self.mirror),
            )
        return steps

    def _send_files(self, arriving: int | None = None) -> None:
        """Sends the files beside the checkpoints. `arriving` is a step about to be published."""
        owner, step, latest = self._mirror_owner, self._mirror_step, self.latest()
        assert owner is not None

        def check() -> None:
            owner.check_lock()
            self._check_wanted()

        # A directory that has lost its newest step has cut its log, which the mirror's still needs.
        if step is None or (latest and latest.step >= step):
            self._target.send_files(step if arriving is None else max(arriving, step or 0), check)

    def _receive_files(self) -> None:
        self._check_wanted()
        steps = [step for rule in self._target.rules if (step := rule.receive()) is not None]
        with self.local_changes:  # A retirement may have come while they were on their way.
            after = _earliest_end(self._pending_retirements(self._turns))
        if after is not None and any(step > after for step in steps):
            self._withdraw_after(self.local, after)

    def _on_heartbeat(self) -> None:
        for rule in self._target.rules:
            rule.on_heartbeat()

    def _withdraw_after(self, checkpoints: Location, step: int) -> None:
        """The rules are closed first, so that they read both sides again and cut the log."""
        self._target.close_rules()
        self._target.withdraw_after(checkpoints, step)

    def _match_histories(self, mirror: list[KnownSave]) -> None:
        """Decides whose turns count, and raises Conflict if the sides hold different runs."""
        theirs, local = history.read_turns(self.mirror), self._local_owner.saves()
        ours = self._turns
        if ours and theirs and ours[0] == theirs[0]:
            if self._history.is_overtaken(self.mirror, theirs):
                others, mirror_ids = (
                    {*ours} ^ {*theirs},
                    {save.step: save.save_id for save in mirror},
                )
                gone = history.abandoned(local, others, mirror)
                gone = [
                    s for s in local if s in gone or mirror_ids.get(s.step, s.save_id) != s.save_id
                ]
                self._adopt(theirs, gone, _earliest_end(others))
            self._mirror_turns = theirs
            return
        # One side is new, or its record is lost, so only the checkpoints can show that they fit.
        is_ours = not mirror or mirror[-1].save_id in {save.save_id for save in local} | self._sent
        is_behind = local and local[-1].save_id in {save.save_id for save in mirror}
        is_behind = is_behind and not history.history_file(self.local).exists()
        if local and not is_ours and not is_behind:
            raise Conflict(
                f"{self.local} (up to step {local[-1].step}) and its mirror {self.mirror} (up to "
                f"step {mirror[-1].step}) don't seem to hold the same run. Use another mirror, or "
                "move away the one that you don't want to resume from."
            )
        if local and mirror and theirs and not self._history.is_last_mirror(self._target.top):
            self._history.refuse_if_taken(self._target.top, theirs)
        if not (ours and is_ours) or (self._is_starting and theirs and not local):
            # The first checkpoints to arrive begin a new run, whoever opened the mirror before.
            is_new_run = not theirs or (local and not mirror)
            self._adopt([self._history.new_turn()] if is_new_run else theirs, [], None)
            history.write_turns(self.local, self._turns)
        self._mirror_turns = self._turns
        if self._mirror_turns != theirs:
            history.write_turns(self.mirror, self._mirror_turns)

    def _adopt(self, turns: list[Turn], abandoned: list[KnownSave], after: int | None) -> None:
        """Takes over these turns, and gives up the local `abandoned` and results after `after`."""
        with self.local_changes:
            if not self._is_starting:
                raise Conflict(
                    f"another writer has continued the run in the mirror {self.mirror} while that "
                    "was out of reach. Start again, to resume from there."
                )
            for save in reversed(abandoned):
                target = set_aside(self.local / names.folder_name(save.step), ABANDONED_PREFIX)
                self._local_owner.forget(save.step)
                logger.notice(
                    "The run has continued in %s without step %d, which is set aside as %s.",
                    *(self.mirror, save.step, target),
                )
            if after is not None:
                self._withdraw_after(self.local, after)
            self._history.turns = turns

    def _refuse_if_lost(self) -> None:
        """Raises DamagedError if a run without any checkpoint has had some before."""
        was_damaged = any(name.startswith(names.DAMAGED_PREFIX) for name in self.mirror.names())
        has_held = self._turns[-1].has_base or missing_checkpoints.step_reached(self.mirror)
        if self._damaged_mirror or was_damaged or has_held:
            raise DamagedError(
                f"{self.mirror} has held this run's checkpoints, but none there is intact, and "
                f"{self.local} has none. Put back a copy of one, or start afresh with another "
                "directory and mirror."
            )

    def _fetch(self, checkpoint: Checkpoint) -> bool:
        logger.info("Fetching %s.", checkpoint.location)
        try:
            copy = Receiver(self.local, self._local_owner, self._note_progress).receive(checkpoint)
        except VanishedError:
            return False
        except DamagedError as error:
            logger.trouble("%s It isn't fetched from the mirror.", error)
            self._damaged_mirror[checkpoint.step] = checkpoint.save_id
            return False
        except OSError as error:
            raise SaveError(
                f"{checkpoint.location} couldn't be fetched to {self.local}: {error}"
            ) from error
        self._local_owner.note_copy(copy)
        return True

    def _set_damaged_aside(self, owner: DirectoryOwner) -> None:
        for step, save_id in list(self._damaged_mirror.items()):
            owner.check_lock()
            if (found := checkpoint_at(self.mirror, step)) and found.save_id == save_id:
                set_aside(found.location)
                owner.forget(step)
            del self._damaged_mirror[step]

    def _apply_turns(self, owner: DirectoryOwner) -> list[KnownSave]:
        """Applies new turns to the mirror, and returns the directory's saves as of those turns."""
        with self.local_changes:
            turns, local = self._turns, self._local_owner.saves()
        pending = self._pending_retirements(turns)
        if (step := _earliest_end([turn for turn in pending if turn.is_return])) is not None:
            owner.abandon_after(step, sparing={save.save_id for save in local})
        if gone := history.abandoned(owner.saves(), pending, local):
            owner.retire({save.save_id for save in gone})
        if (after := _earliest_end(pending)) is not None:
            owner.check_lock()
            self._withdraw_after(self.mirror, after)
        self.mirror_saves = owner.saves()
        if turns != self._mirror_turns:
            owner.check_lock()
            history.write_turns(self.mirror, turns)
            self._mirror_turns = turns
        return [save for save in local if save.save_id not in self._damaged_local]

    def _pending_retirements(self, turns: list[Turn]) -> list[Turn]:
        return [turn for turn in turns[len(self._mirror_turns) :] if turn.retired or turn.is_return]

    def _latest(self, saves: list[KnownSave]) -> KnownSave | None:
        """The one last saved, which need not have the highest step. `saves` are oldest first."""
        just_saved = self._local_owner.last_step
        found = (save for save in reversed(saves) if save.step == just_saved)
        return next(found, saves[-1] if saves else None)

    def _wanted(self, local: list[KnownSave], pins: Collection[int]) -> list[KnownSave]:
        """The latest, and then those that were skipped and that a rule besides `last` keeps."""
        latest, there = self._latest(local), {save.save_id for save in self.mirror_saves}
        first = [latest] if latest and not self.has_arrived(latest) else []
        too_slim = there & {s.save_id for s in local if s.step in pins and not self.has_arrived(s)}
        there = (there | self._sent) - too_slim
        skipped = [save for save in local if save is not latest and save.save_id not in there]
        if not skipped:
            return first
        keep = dataclasses.replace(self._keep, last=self._keep.last and 1)
        followers = leases.registered(self.mirror)
        # Retention reads older ones' scores in turn, and until then they count as awaited.
        recent = {
            save.step: save
            for save in local[-keep_rules.BACKLOG :] + skipped[-keep_rules.BACKLOG :]
        }
        for save in recent.values() if keep.best or followers else ():
            retention.refresh(self.local, save)
        reasons = keep_rules.reasons_to_keep(local, keep, followers, pins)
        kept = set[int]().union(*reasons.values())
        skipped.sort(key=lambda save: (save.step not in reasons[keep_rules.BEST], -save.step))
        return first + [save for save in skipped if save.step in kept]

    def _send_some(
        self, owner: DirectoryOwner, wanted: list[KnownSave], local: list[KnownSave]
    ) -> bool:
        """Sends some of `wanted`, and returns whether that was all. A new save ends it early.

        The rest of a pass costs more with a longer backlog, so a pass sends a fixed share of it.
        """
        just_saved = self._local_owner.last_step
        for count, save in enumerate(wanted):
            if count >= 2 and (
                count > len(wanted) / 4 or self._local_owner.last_step != just_saved
            ):
                return False
            self._send(owner, save, local)
        return True

    def _send(self, owner: DirectoryOwner, save: KnownSave, local: list[KnownSave]) -> None:
        assert self._receiver is not None
        source = checkpoint_at(self.local, save.step)
        if source is None or source.save_id not in (save.save_id, None):
            self._damaged_local.add(save.save_id)
            return
        self._set_other_save_aside(owner, save)
        if is_latest := save is self._latest(local):  # Nothing is deleted for an older one.
            owner.make_room(save.own_bytes)
        try:
            copy = self._receiver.receive(source)
        except VanishedError:  # The next pass sends it if it has only been slimmed.
            return
        except DamagedError as error:
            self._damaged_local.add(save.save_id)
            self.last_damage = str(error)
            logger.trouble("%s It isn't sent to the mirror.", error)
            return
        self._sent.add(save.save_id)
        (owner.note_save if is_latest else owner.note_copy)(copy)
        self.mirror_saves = owner.saves()

    def _set_other_save_aside(self, owner: DirectoryOwner, save: KnownSave) -> None:
        """Keeps the mirror's save of this step, unless this directory had it and has redone it."""
        other = checkpoint_at(self.mirror, save.step)
        if other and other.save_id not in {None, save.save_id, *self._found_local, *self._sent}:
            owner.check_lock()
            target = set_aside(other.location, ABANDONED_PREFIX)
            owner.forget(save.step)
            logger.notice("Another save of step %d is set aside as %s.", save.step, target)

    def _check_wanted(self) -> None:
        if self.is_given_up or not self.has_applied_retirements:
            raise _Cancelled

    def _note_progress(self) -> None:
        self.progressed_at = time.monotonic()
        if self.is_given_up:
            raise _Cancelled


def _earliest_end(turns: Collection[Turn]) -> int | None:
    return min((turn.after for turn in turns if turn.after is not None), default=None)
