"""Runs the copying on a thread, so that a slow or absent mirror never holds the training."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from milepost.checkpoint.directory.owner import DirectoryOwner
from milepost.checkpoint.directory.writer_status import MirrorStatus, WriterState
from milepost.checkpoint.mirror import timeouts
from milepost.checkpoint.mirror.history import Conflict, History
from milepost.checkpoint.mirror.sync import Pair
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
    """The first rank's. Once it is open, the directory holds the newest checkpoint of both."""

    def __init__(
        self, own: History, owner: DirectoryOwner, target: MirrorTarget, keep: Keep, label: str
    ) -> None:
        self._limit, self._pid, self._owner = timeouts.limit(), os.getpid(), owner
        self._pair = Pair(own, owner, target, keep, label)
        self.spares, self.near_changes = self._pair.spares, self._pair.near_changes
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
        """That of the opening, which may still hang."""
        try:
            self._open()
        except BaseException:
            self._give_up()
            raise
        finally:
            self._pair.end_start()
        self._thread = timeouts.start_daemon(self._run)

    def spare_steps(self) -> list[int]:
        return [save.step for save in self.spares() if save.is_resumable]

    def fetch(self, step: int) -> bool:
        """False where the mirror has no intact checkpoint of that step."""
        pair = self._pair
        try:
            return start_call(lambda: pair.fetch(step)).result(self._limit, lambda: pair.heard_at)
        except OSError as error:
            pair.is_given_up = True
            raise SaveError(f"Step {step} couldn't be fetched from {pair.far}: {error}") from error

    def wake(self) -> None:
        self._wake.set()

    def tell_of_retirement(self) -> None:
        """Waits briefly, since a machine lost before the mirror has heard would bring them back."""
        self._has_retired = True
        self.wake()
        deadline = time.monotonic() + min(self._limit, _RETIRING_SECONDS)
        while not self._pair.is_told and not self._status["problem"]:
            if time.monotonic() > deadline:
                break
            time.sleep(0.01)
        if not self._pair.is_told:
            logger.trouble(
                "The mirror %s may still hold retired checkpoints. They go once it answers.",
                self._pair.far,
            )

    def close(self, outcome: WriterState) -> None:
        """Waits within the limit, and raises SaveError if the mirror would resume elsewhere."""
        if self._outcome or os.getpid() != self._pid:
            return
        pair, self._outcome = self._pair, outcome
        self.wake()
        if self._thread is threading.current_thread():  # The garbage collector may call this here.
            return
        try:
            if not self._ended.wait(min(self._limit, 2.0)):
                logger.notice("Waiting up to %g s for the mirror %s.", self._limit, pair.far)
                self._ended.wait(max(0.0, self._limit - 2.0))
        finally:
            pair.is_given_up = True
        latest, is_in_time = pair.latest(), self._ended.is_set()
        if pair.resumes_alike:  # The mirror's followers wait to hear how the run has ended.
            self._ended.wait(min(self._limit, _RELEASING_SECONDS))
        reason = self._status["problem"] or (pair.last_damage if is_in_time else None)
        reason = reason or f"It took over {self._limit:g} s, the limit that {LIMIT_VARIABLE} sets."
        was_there = latest and not pair.far_saves and latest.save_id == self._status["save_id"]
        if latest and not was_there and not pair.has_arrived(latest):
            raise SaveError(
                f"Step {latest.step} is saved in {pair.near}, but hasn't reached the mirror "
                f"{pair.far}: {reason.rstrip('.')}. The next start on this directory sends it."
            )
        if self._has_retired and not pair.is_told:
            raise SaveError(
                f"The mirror {pair.far} still holds checkpoints that {pair.near} has given up: "
                f"{reason.rstrip('.')}. The next start on this directory removes them."
            )
        if self._status["problem"] or not is_in_time:
            logger.trouble("The mirror %s isn't quite up to date: %s", pair.far, reason)

    def _open(self) -> None:
        pair, briefly = self._pair, min(self._limit, timeouts.FIRST_ANSWER_SECONDS)
        may_go_on_alone = pair.holds_the_run
        try:
            may_go_on_alone &= not start_call(pair.look).result(briefly)
            # A dead writer's lock has to expire, and listing a large mirror takes its time.
            seconds = timing()[1] + (briefly if may_go_on_alone else self._limit)
            self._begin(pair.connect).result(seconds)
            fetching = self._begin(pair.bring_back)
            try:
                fetching.result(self._limit, lambda: pair.heard_at)
            except TimeoutError:  # It might wake, and change the directory under the training.
                may_go_on_alone = False
                raise
        except Conflict as conflict:
            raise LockedError(str(conflict)) from None
        except (OSError, LapsedLockError) as error:
            if not may_go_on_alone:
                raise SaveError(
                    f"The mirror {pair.far} can't be opened: {str(error).rstrip('.')}. It may hold "
                    f"later steps than {pair.near}, so start again once it is back."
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
        """Frees the mirror's lock, as soon as the mirror lets it."""
        self._pair.is_given_up, last = True, self._last_call

        def release() -> None:
            if last:
                last.join()
            with suppress(OSError):
                self._pair.release("failed")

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
                self._pair.release(state)
            except OSError as error:
                self._note_failure(error)
            finally:
                self._ended.set()

    def _follow(self) -> bool:
        """Returns whether the mirror was sound at closing, and lacked only older checkpoints."""
        pair, failures, tries_left = self._pair, 0, _TRIES_AT_CLOSING
        poll_seconds = pair.far.poll_seconds
        while tries_left and not pair.is_given_up:
            self._wake.clear()
            is_closing, started = self._outcome is not None, time.monotonic()
            try:
                if not self._is_connected:
                    pair.connect()
                    self._is_connected = True
                is_done = pair.catch_up(thorough=is_closing)
                if is_done and is_closing and self._outcome == "finished":
                    pair.check_last_copies()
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
        return not failures and pair.resumes_alike

    def _note_failure(self, error: Exception) -> None:
        problem = str(error) if isinstance(error, OSError | MilepostError) else repr(error)
        is_new = not self._status["problem"]
        self._report(problem)
        if is_new:
            logger.trouble(
                "The mirror %s is failing, and lags until that ends: %s", self._pair.far, problem
            )

    def _report(self, problem: str | None) -> None:
        status = self._status.copy()
        status["problem"] = problem and censor(problem)
        if (saves := self._pair.far_saves) or not problem:
            status["step"] = saves[-1].step if saves else None
            status["save_id"] = saves[-1].save_id if saves else None
        self._status = status
        self._owner.note_mirror(status)
