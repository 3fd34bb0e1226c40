"""Runs a mirror's sync on a thread, so that a slow or absent mirror never delays the training.

This module has the waiting, the retries and the reports, and `sync` has the decisions. The caller
waits for the mirror only at the opening, for a fetch, after a retirement and at the close, and each
of those waits has a limit.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from milepost.checkpoint.directory.owner import DirectoryOwner
from milepost.checkpoint.directory.writer_status import MirrorStatus, WriterState
from milepost.checkpoint.mirror import timeouts
from milepost.checkpoint.mirror.history import Conflict, History
from milepost.checkpoint.mirror.sync import Sync
from milepost.checkpoint.mirror.target import MirrorTarget
from milepost.checkpoint.mirror.timeouts import LIMIT_VARIABLE, start_call
from milepost.checkpoint.policy import Keep
from milepost.errors import LockedError, MilepostError, SaveError
from milepost.log import Logger
from milepost.scrubbing import censor
from milepost.storage import LapsedLockError
from milepost.storage.deadlines import TimedCall
from milepost.storage.heartbeat import timing

logger = Logger(__name__)

_RETIRING_SECONDS = 10.0
_RELEASING_SECONDS = 10.0
_LONGEST_PAUSE_SECONDS = 30.0
_TRIES_AT_CLOSING = 3


class Mirror:
    """A writer's open mirror, and the thread that keeps it up to date. Only rank 0 has one.

    Once it is created, the directory holds the newest checkpoint of both sides. That raises
    LockedError if the mirror is another writer's or another run's. If the mirror can't be reached
    it raises SaveError, unless the directory has the run's checkpoints to start from.
    """

    def __init__(
        self, own: History, owner: DirectoryOwner, target: MirrorTarget, keep: Keep, label: str
    ) -> None:
        self._limit, self._pid, self._owner = timeouts.limit(), os.getpid(), owner
        self._sync = Sync(own, owner, target, keep, label)
        self.spares, self.local_changes = self._sync.spares, self._sync.local_changes
        earlier = owner.earlier_mirror
        self._status = MirrorStatus(
            path=str(target.top.path), step=None, save_id=None, problem=None
        )
        if earlier.get("path") == self._status["path"]:
            self._status.update({"step": earlier.get("step"), "save_id": earlier.get("save_id")})
        self._is_connected = self._has_retired = False
        self._outcome: WriterState | None = None
        self._wake, self._ended = threading.Event(), threading.Event()
        self._last_call: threading.Thread | None = None
        """The thread of the last call that was made while opening, which may still hang."""
        try:
            self._open()
        except BaseException:
            self._give_up()
            raise
        finally:
            self._sync.end_start()
        self._thread = timeouts.start_daemon(self._run)

    def spare_steps(self) -> list[int]:
        """Returns the mirror's steps that a resume may fetch."""
        return [save.step for save in self.spares() if save.is_resumable]

    def fetch(self, step: int) -> bool:
        """Copies a step to the directory, and returns False if the mirror has no intact one.

        Raises SaveError if the mirror fails, or makes no progress within the limit.
        """
        sync = self._sync
        try:
            return start_call(lambda: sync.fetch(step)).result(
                self._limit, lambda: sync.progressed_at
            )
        except OSError as error:
            sync.is_given_up = True
            raise SaveError(
                f"Step {step} couldn't be fetched from {sync.mirror}: {error}"
            ) from error

    def wake(self) -> None:
        """Has the thread start a pass now, as after a save."""
        self._wake.set()

    def sync_retirement(self) -> None:
        """Waits briefly for the mirror to drop the checkpoints that were retired or set aside.

        If this machine were lost before that, the next one would resume from them.
        """
        self._has_retired = True
        self.wake()
        deadline = time.monotonic() + min(self._limit, _RETIRING_SECONDS)
        while not self._sync.has_applied_retirements and not self._status["problem"]:
            if time.monotonic() > deadline:
                break
            time.sleep(0.01)
        if not self._sync.has_applied_retirements:
            logger.trouble(
                "The mirror %s may still hold retired checkpoints. They go once it answers.",
                self._sync.mirror,
            )

    def close(self, outcome: WriterState) -> None:
        """Waits within the limit for the mirror to catch up, and frees it.

        Raises SaveError if a resume from the mirror would begin at another checkpoint than one from
        the directory. Anything else that is missing there is only logged.
        """
        if self._outcome or os.getpid() != self._pid:
            return
        sync, self._outcome = self._sync, outcome
        self.wake()
        if self._thread is threading.current_thread():  # The garbage collector may call this here.
            return
        try:
            if not self._ended.wait(min(self._limit, 2.0)):
                logger.notice("Waiting up to %g s for the mirror %s.", self._limit, sync.mirror)
                self._ended.wait(max(0.0, self._limit - 2.0))
        finally:
            sync.is_given_up = True
        latest, is_in_time = sync.latest(), self._ended.is_set()
        if sync.resumes_alike:  # The mirror's followers wait to hear how the run has ended.
            self._ended.wait(min(self._limit, _RELEASING_SECONDS))
        reason = self._status["problem"] or (sync.last_damage if is_in_time else None)
        reason = reason or f"It took over {self._limit:g} s, the limit that {LIMIT_VARIABLE} sets."
        was_there = latest and not sync.mirror_saves and latest.save_id == self._status["save_id"]
        if latest and not was_there and not sync.has_arrived(latest):
            raise SaveError(
                f"Step {latest.step} is saved in {sync.local}, but hasn't reached the mirror "
                f"{sync.mirror}: {reason.rstrip('.')}. The next start on this directory sends it."
            )
        if self._has_retired and not sync.has_applied_retirements:
            raise SaveError(
                f"The mirror {sync.mirror} still holds checkpoints that {sync.local} has given up: "
                f"{reason.rstrip('.')}. The next start on this directory removes them."
            )
        if self._status["problem"] or not is_in_time:
            logger.trouble("The mirror %s isn't quite up to date: %s", sync.mirror, reason)

    def _open(self) -> None:
        sync, briefly = self._sync, min(self._limit, timeouts.FIRST_ANSWER_SECONDS)
        may_start_alone = sync.holds_the_run
        try:
            may_start_alone &= not start_call(sync.is_mirror_ahead).result(briefly)
            # A dead writer's lock has to expire, and listing a large mirror takes its time.
            seconds = timing()[1] + (briefly if may_start_alone else self._limit)
            self._begin(sync.connect).result(seconds)
            fetching = self._begin(sync.fetch_needed)
            try:
                fetching.result(self._limit, lambda: sync.progressed_at)
            except TimeoutError:  # It might wake, and change the directory under the training.
                may_start_alone = False
                raise
        except Conflict as conflict:
            raise LockedError(str(conflict)) from None
        except (OSError, LapsedLockError) as error:
            if not may_start_alone:
                raise SaveError(
                    f"The mirror {sync.mirror} can't be opened: {str(error).rstrip('.')}. It may "
                    f"hold later steps than {sync.local}, so start again once it is back."
                ) from error
            self._note_failure(error)
        else:
            self._is_connected = True
            self._report(None)

    def _begin(self, action: Callable[[], None]) -> TimedCall[None]:
        call = start_call(action)
        self._last_call = call
        return call

    def _give_up(self) -> None:
        """Frees the mirror's lock after a failed opening, as soon as the mirror answers."""
        self._sync.is_given_up, last = True, self._last_call

        def release() -> None:
            if last:
                last.join()
            with suppress(OSError):
                self._sync.release("failed")

        timeouts.start_daemon(release).join(min(self._limit, _RELEASING_SECONDS))

    def _run(self) -> None:
        if self._last_call:
            self._last_call.join()
        state: WriterState = "failed"
        try:
            if self._follow() and self._outcome:
                state = self._outcome
        except Conflict as conflict:
            self._owner.forbid_saving(str(conflict))
            self._report(str(conflict))
            logger.failure("No more can be saved: %s", conflict)
        finally:
            try:
                self._sync.release(state)
            except OSError as error:
                self._note_failure(error)
            finally:
                self._ended.set()

    def _follow(self) -> bool:
        """Runs passes until the close. Returns whether the mirror then lacks only older steps."""
        sync, failures, tries_left = self._sync, 0, _TRIES_AT_CLOSING
        poll_seconds = sync.mirror.poll_seconds
        while tries_left and not sync.is_given_up:
            self._wake.clear()
            is_closing, started = self._outcome is not None, time.monotonic()
            try:
                if not self._is_connected:
                    sync.connect()
                    self._is_connected = True
                is_done = sync.run_pass(thorough=is_closing)
                if is_done and is_closing and self._outcome == "finished":
                    sync.check_last_copies()
            except Conflict:
                raise
            except Exception as error:
                # Connecting anew takes the lock again, and clears what the failure has left.
                self._is_connected, failures = False, min(failures + 1, 10)
                tries_left -= is_closing
                self._note_failure(error)
                pause = poll_seconds * (1 if is_closing else 2**failures)
                self._wake.wait(min(pause, _LONGEST_PAUSE_SECONDS))
                continue
            failures = 0
            self._report(None)
            if is_done and is_closing:
                return True
            if is_done:  # Nothing announces a new score, so look for them now and then.
                self._wake.wait(max(10 * poll_seconds, 20 * (time.monotonic() - started)))
        return not failures and sync.resumes_alike

    def _note_failure(self, error: Exception) -> None:
        problem = str(error) if isinstance(error, OSError | MilepostError) else repr(error)
        is_new = not self._status["problem"]
        self._report(problem)
        if is_new:
            logger.trouble(
                "The mirror %s is failing, and lags until that ends: %s", self._sync.mirror, problem
            )

    def _report(self, problem: str | None) -> None:
        status = self._status.copy()
        status["problem"] = problem and censor(problem)
        if (saves := self._sync.mirror_saves) or not problem:
            status["step"] = saves[-1].step if saves else None
            status["save_id"] = saves[-1].save_id if saves else None
        self._status = status
        self._owner.note_mirror(status)
