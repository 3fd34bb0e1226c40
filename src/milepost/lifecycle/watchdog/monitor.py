"""The watchdog's own process, which needs neither torch nor the trainer's GIL.

It reads the trainer's `Board` ten times a second, learns how long each activity takes, and marks
the one that has stalled. It ends a trainer that has timed out, or that can't answer a signal.
"""

import math
import os
import signal
import socket
import statistics
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from milepost.errors import STOP_SIGNALS
from milepost.lifecycle.watchdog.board import ACTIVITIES, Activity, Board, activity_at, open_board
from milepost.runtime import launcher
from milepost.runtime.child_process import Parent
from milepost.runtime.signals import ECHO_SECONDS

FACTOR = 10
LEAST_SECONDS = 10.0
"""An activity is stalled after `FACTOR` times its usual time, and at least after this long."""
LEAST_SECONDS_IN_OWN_LOOP = 600.0
"""One's own loop may evaluate between two steps without saying so, which is no stall."""
UNKNOWN_SECONDS = 1800.0
"""The same for one that has no usual time yet."""
FIRST_SECONDS = 60.0
START_SECONDS = 600.0
"""The least time-outs for a first step, save or evaluation, and for starting or closing."""
COMPILE_SECONDS = 3600.0
"""How much compiling doesn't count, in one step. A compiler can hang too."""
HOLD_SECONDS = 15.0
HOLD_FACTOR = 3
"""A signal waits for this many times a step's usual time, and at least `HOLD_SECONDS`."""

_SUSPECT_SECONDS = 4.0
_SIGHTING_SECONDS = 1.0
"""How long the compiler is taken to be at work after it was last seen."""
_STOPPING_SECONDS = 3.0


class Judge:
    """Decides from a board's positions whether the trainer has stalled or timed out.

    `timeout` is the user's `stall_timeout`, and `hold` the least time that a signal waits.
    """

    def __init__(
        self,
        board: Board,
        timeout: float | None,
        *,
        hold: float = HOLD_SECONDS,
        is_own_loop: bool = False,
    ) -> None:
        self._board, self._timeout, self._hold = board, timeout or math.inf, hold
        self._is_own_loop = is_own_loop
        self._recent_steps: deque[float] = deque(maxlen=21)
        self._longest: dict[Activity, list[float]] = {}
        """The two longest times of each activity, in this stage."""
        self._stages, self._compiling = board.stages, board.compiling
        self._excused_for = self._still = self._excused = self._booked = 0.0
        self._limit = math.inf
        self._begin(board.position)

    @property
    def is_stalled(self) -> bool:
        """Whether the activity has taken far longer than it usually does."""
        return self._still >= min(self._alarm, self._limit)

    @property
    def has_timed_out(self) -> bool:
        """Whether the activity has used up the time that `stall_timeout` gives it."""
        return self._still >= self._limit

    @property
    def is_worth_waiting_for(self) -> bool:
        """Whether to wait for a trainer that was told twice to stop. A save gets all its time."""
        if self._activity in ("saving", "closing"):
            return not self.is_stalled
        return self._still + self._excused < max(_STOPPING_SECONDS, FACTOR * self._usual)

    def is_overdue(self, held: float) -> bool:
        """Whether a signal that has waited for `held` seconds should end the run without a save."""
        is_slow_by_nature = self._activity in ("starting", "closing") and not self.is_stalled
        if self._activity == "saving" or is_slow_by_nature:
            return False
        usual = self._usual
        if self._is_own_loop:  # Its longest steps have evaluations in them.
            usual = statistics.median_high(self._recent_steps or [0.0])
        return min(held, self._still) >= max(self._hold, HOLD_FACTOR * usual)

    def tick(self, seconds: float) -> None:
        """Lets this much time pass. The caller leaves out the time of a paused machine."""
        board = self._board
        if board.compiling != self._compiling:
            self._compiling, self._excused_for = board.compiling, _SIGHTING_SECONDS
        if (position := board.position) != self.position:
            times = self._longest.get(self._activity, [])
            self._longest[self._activity] = sorted([*times, self._still])[-2:]
            if self._activity == "steps":
                self._recent_steps.append(self._still)
            self._begin(position)
        elif self._excused_for > 0 and self._excused < COMPILE_SECONDS:
            self._excused += seconds
        elif self._activity != "idle":
            self._still += seconds
        self._excused_for -= seconds
        board.still_seconds = self._still
        if self._still >= min(_SUSPECT_SECONDS, self._limit / 2):
            board.suspect = position
        if self.is_stalled:
            board.stalled_seconds[ACTIVITIES.index(self._activity)] += self._still - self._booked
            board.stalled, self._booked = position, self._still

    def _begin(self, position: int) -> None:
        board, activity = self._board, activity_at(position)
        self.position, self._activity = position, activity
        self._still = self._excused = self._booked = 0.0
        if board.stages != self._stages:
            self._stages, self._longest = board.stages, {}
        done = {
            "steps": board.steps_done,
            "data": board.steps_done,
            "evaluating": board.evaluations_done,
            "saving": board.saves_done,
        }.get(activity, 0)
        # The usual time is the longest that has come twice. So neither a first step nor a single
        # stall sets it, and a hook that is slow now and then soon does.
        times = self._longest.get(activity, [0.0])
        self._usual = times[0] if done > 1 else times[-1]
        if activity == "saving":
            self._usual = max(self._usual, board.save_seconds)
        is_opaque = self._is_own_loop and activity == "steps"
        least = LEAST_SECONDS_IN_OWN_LOOP if is_opaque else LEAST_SECONDS
        self._alarm, self._limit = max(least, FACTOR * self._usual), self._timeout
        if not done:
            least = START_SECONDS if activity in ("starting", "closing") else FIRST_SECONDS
            self._alarm, self._limit = UNKNOWN_SECONDS, max(least, FACTOR * self._timeout)
        elif activity in ("evaluating", "saving"):  # A time-out is chosen with steps in mind.
            self._limit = max(self._timeout, 2 * self._usual)


TICK_SECONDS = 0.1
_LONGEST_TICK_SECONDS = 0.5
"""A longer one means that the machine or the job was paused."""
_SILENCE_SECONDS = 2.0
"""How long the trainer's thread has to answer."""
_FAREWELL_SECONDS = 5.0
"""How long a last record may hold up the end, and how long a reminded trainer has to answer."""
_RECORD_SECONDS = 1.0


class Watchdog:
    """Watches the parent process until that ends, by the orders that its `StallWatch` has sent."""

    def __init__(self, parent: Parent) -> None:
        self._orders = orders = parent.orders
        self._pid = parent.pid
        self._board = open_board(orders["board"])
        self._judge = Judge(self._board, orders["timeout"], **orders["judging"])
        self._signals = socket.socket(fileno=orders["signals"])
        self._signals.settimeout(TICK_SECONDS)
        self._now = self._answered = self._recorded = 0.0
        """On a clock that stands still while the trainer is paused."""
        self._pulse, self._calls = self._board.pulse, self._board.calls
        self._first_signals: dict[int, float] = {}
        self._repeated_signal = 0
        self._held = self._overdue = 0.0
        """For how long a signal has waited, and for how much of that it has been overdue."""
        self._lineage, self._launcher_seen = dict(orders["lineage"]), 0.0
        self._writing: threading.Thread | None = None

    def run(self) -> None:
        """Returns once it has ended the trainer. If that ends by itself, the process exits."""
        board, judge = self._board, self._judge
        while not board.exit_code:
            judge.tick(seconds := self._tick())
            self._time_held_signal(seconds)
            self._end_orphan()
            if judge.has_timed_out:
                board.exit_code = 1
            elif self._repeated_signal and not judge.is_worth_waiting_for:
                board.exit_code = 128 + self._repeated_signal
            elif judge.is_stalled and self._is_silent:
                self._log_stacks()
                if self._now - self._recorded > _RECORD_SECONDS:
                    self._record()
        deadline = self._now + _FAREWELL_SECONDS
        while self._now < deadline and not self._is_silent:
            self._tick()
        self._end_trainer()

    @property
    def _is_silent(self) -> bool:
        return self._now - self._answered > _SILENCE_SECONDS

    def _tick(self) -> float:
        """Waits a moment, and returns how much of it counts. Exits once the trainer has gone."""
        began, received = time.monotonic(), self._receive_signal()
        if os.getppid() != self._pid:
            os._exit(0)
        seconds = 0.0 if self._is_paused() else min(time.monotonic() - began, _LONGEST_TICK_SECONDS)
        self._now += seconds
        board = self._board
        if board.pulse != self._pulse:
            self._pulse, self._answered = board.pulse, self._now
        if board.calls != self._calls or activity_at(board.position) == "idle":
            self._calls, self._first_signals, self._repeated_signal = board.calls, {}, 0
        if board.overdue == board.position:  # The trainer repeats the signal to itself then.
            return seconds
        if received in STOP_SIGNALS:
            board.held_signal = board.held_signal or received
        if received in self._first_signals:
            self._repeated_signal = received
            if self._now - self._first_signals[received] > ECHO_SECONDS:
                board.exit_code = board.exit_code or 128 + received
        elif received in self._orders["ending_signals"]:
            self._first_signals[received] = self._now
        return seconds

    def _time_held_signal(self, seconds: float) -> None:
        """Has the trainer give up a step that doesn't end, and ends a trainer that can't do so."""
        board, number = self._board, self._board.held_signal
        self._held = self._held + seconds if number else 0.0
        if not self._judge.is_overdue(self._held):
            self._overdue = 0.0
            return
        board.overdue, self._overdue = self._judge.position, self._overdue + seconds
        may_end = number != signal.SIGINT or number in self._orders["ending_signals"]
        if may_end and self._overdue > _FAREWELL_SECONDS and board.reminded != board.overdue:
            board.exit_code = 128 + number

    def _end_orphan(self) -> None:
        """A trainer ends itself after its launcher, unless it hangs with the GIL."""
        if not launcher.is_broken(self._lineage):
            self._launcher_seen = self._now
        elif self._now - self._launcher_seen > launcher.grace_seconds():
            os.kill(self._pid, self._orders["kill_signal"])

    def _receive_signal(self) -> int:
        """Python's handler in C sends each signal's number here, and so does a forked child's."""
        try:
            number, extras, _, _ = self._signals.recvmsg(1, socket.CMSG_SPACE(12))
        except TimeoutError:
            return 0
        senders = [int.from_bytes(credentials[:4], sys.byteorder) for _, _, credentials in extras]
        return number[0] if number and senders in ([], [self._pid]) else 0

    def _is_paused(self) -> bool:
        """As by SIGSTOP or a debugger."""
        with suppress(OSError), open(f"/proc/{self._pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
        return False

    def _log_stacks(self) -> None:
        """Has `faulthandler` print them, which it does from within a signal handler."""
        board = self._board
        if board.logged != board.position:
            board.logged = board.position
            from milepost.run import stall

            self._say(f"{stall.sentence(self._orders['rank'], self._stall())} Its threads are at:")
            with suppress(OSError):
                os.kill(self._orders["thread"], self._orders["stacks_signal"])

    def _end_trainer(self) -> None:
        try:
            from milepost.run import stall

            if self._judge.is_stalled:
                self._log_stacks()
            is_overdue = self._board.overdue == self._board.position
            state, reason = stall.ending(
                self._board.exit_code, self._stall(), is_overdue=is_overdue
            )
            self._say(stall.farewell(self._orders["rank"], reason))
            self._await_record()
            self._record(state=state, reason=reason)
            self._await_record()
            time.sleep(3 * TICK_SECONDS)  # For the stacks.
        finally:
            if os.getppid() == self._pid:
                os.kill(self._pid, self._orders["kill_signal"])

    def _stall(self) -> Any:
        board, rank = self._board, self._orders["rank"]
        return {
            "activity": activity_at(board.position),
            "step": board.step,
            "seconds": board.still_seconds,
            "ranks_behind": [] if rank is None else [rank],
        }

    def _record(self, **ending: str) -> None:
        """On a thread, since the storage may hang too."""
        if self._orders["run"] and not (self._writing and self._writing.is_alive()):
            fields = {"stalled_seconds": self._board.stalled_by_activity(), **ending}
            self._recorded = self._now
            self._writing = threading.Thread(target=self._write, args=[fields], daemon=True)
            self._writing.start()

    def _write(self, fields: dict[str, Any]) -> None:
        from milepost.errors import MilepostError
        from milepost.run.directory import RunDirectory
        from milepost.run.job_status import record_for_trainer

        with suppress(OSError, MilepostError):
            record_for_trainer(RunDirectory(*self._orders["run"]), self._pid, self._stall(), fields)

    def _await_record(self) -> None:
        if self._writing:
            self._writing.join(_FAREWELL_SECONDS)

    def _say(self, text: str) -> None:
        def write() -> None:
            with suppress(OSError):
                os.write(2, f"warning: {text}\n".encode())

        # A pipe that nobody reads may be the very reason for the stall.
        writer = threading.Thread(target=write, daemon=True)
        writer.start()
        writer.join(_SILENCE_SECONDS)


if __name__ == "__main__":
    Watchdog(Parent()).run()
    os._exit(0)
