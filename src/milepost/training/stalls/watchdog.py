"""The program of a trainer's watchdog, a small process that doesn't need the trainer's GIL.

It keeps the time, and leaves the talking and the ending to the trainer's own thread in `watch`.
Where that thread can't run, it does both in its place.
"""

import json
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from milepost.process import launcher
from milepost.process.signals import ECHO_SECONDS
from milepost.training.stalls.board import activity_at, open_board
from milepost.training.stalls.judge import Judge

TICK_SECONDS = 0.1
_LONGEST_TICK_SECONDS = 0.5
"""A longer one means that the machine or the job was paused."""
_SILENCE_SECONDS = 2.0
"""How long the trainer's thread has to answer."""
_FAREWELL_SECONDS = 5.0
"""How long a last record may hold up the end."""
_RECORD_SECONDS = 1.0


class Watchdog:
    def __init__(self, orders: dict[str, Any]) -> None:
        self._orders, self._pid = orders, orders["pid"]
        self._board = open_board(orders["board"])
        self._judge = Judge(self._board, orders["timeout"])
        self._signals = socket.socket(fileno=orders["signals"])
        self._signals.settimeout(TICK_SECONDS)
        self._now = self._answered = self._recorded = 0.0
        """On a clock that stands still while the trainer is paused."""
        self._pulse, self._calls = self._board.pulse, self._board.calls
        self._first_signals: dict[int, float] = {}
        self._repeated_signal = 0
        self._lineage, self._launcher_seen = dict(orders["lineage"]), 0.0
        self._writing: threading.Thread | None = None

    def run(self) -> None:
        board, judge = self._board, self._judge
        while not board.exit_code:
            judge.tick(self._tick())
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
        if received in self._first_signals:
            self._repeated_signal = received
            if self._now - self._first_signals[received] > ECHO_SECONDS:
                board.exit_code = board.exit_code or 128 + received
        elif received in self._orders["ending_signals"]:
            self._first_signals[received] = self._now
        return seconds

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
            state, reason = stall.ending(self._board.exit_code, self._stall())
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
            record_for_trainer(RunDirectory(self._orders["run"]), self._pid, self._stall(), fields)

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
    if text := sys.stdin.read():
        Watchdog(json.loads(text)).run()
    os._exit(0)
