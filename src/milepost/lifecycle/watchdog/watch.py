"""The trainer's side of its watchdog: starts that process, and acts on what it finds."""

from __future__ import annotations

import ctypes
import faulthandler
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from milepost.checkpoint import CheckpointMetrics
from milepost.errors import STOP_SIGNALS, MilepostError
from milepost.lifecycle.watchdog.board import Board, activity_at, new_file, open_board
from milepost.lifecycle.watchdog.monitor import TICK_SECONDS
from milepost.lifecycle.watchdog.peers import Peers
from milepost.log import Logger
from milepost.run import stall
from milepost.run.directory import RunDirectory
from milepost.runtime import distributed, launcher
from milepost.runtime.signals import is_interactive

logger = Logger(__name__)

_STACKS_SIGNAL = signal.SIGRTMAX - 2 if hasattr(signal, "SIGRTMAX") else signal.SIGURG
_COMPILERS = (
    "torch._dynamo.convert_frame",
    "torch._inductor.compile_fx",
    "torch._inductor.runtime.benchmarking",
    "torch.utils.cpp_extension",
    "triton.compiler.compiler",
    "triton.testing",
)
"""A thread that is in one of these modules is compiling, or tuning a kernel."""

_given_board: list[IO[bytes]] = []


def use_board(descriptor: int) -> None:
    """For a job's process under `milepost run`, which reads from it the step that it died in."""
    _given_board[:] = [open(descriptor, "r+b", buffering=0)]  # noqa: SIM115


class StallWatch:
    """The stopwatch writes to `board`. Until `close`, any activity but "idle" can stall."""

    def __init__(self, run: RunDirectory, timeout: float | None) -> None:
        # This comes before the rendezvous, which would wait for a torchrun that has been killed.
        self._lineage = launcher.end_with_launcher()
        self._run, self._timeout, self._pid = run, timeout, os.getpid()
        self._rank = int(os.environ["RANK"]) if distributed.launched_by_torchrun() else None
        if distributed.world_size() > 1:
            self._rank = distributed.rank()
        self._file = _given_board.pop() if _given_board else new_file()
        self._peers: Peers | None = None
        self._saving: CheckpointMetrics | None = None
        self._record_end: Callable[[Any, str], None] = lambda *_: None
        self._behind: list[int] = []
        self._reported = 0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._follow, name="milepost-watch", daemon=True)
        self._watchdog: subprocess.Popen[bytes] | None = None
        self._signals, self._their_signals = socket.socketpair(type=socket.SOCK_DGRAM)
        self._signals.setblocking(False)
        if hasattr(socket, "SO_PASSCRED"):
            self._their_signals.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self.board = Board()
        try:
            self.board = open_board(self._file.fileno())
            self._thread.start()
            self._start_watchdog()
        except OSError as error:
            if timeout:
                self.close()
                raise MilepostError(
                    f"stall_timeout needs a watchdog process, which can't start: {error}"
                ) from None
            logger.trouble("A stall won't be noticed, as the watchdog can't start: %s", error)

    def meet_ranks(self) -> None:
        """Every rank calls this, once the process group is up."""
        if distributed.world_size() > 1:
            self._peers = Peers()

    def follow(self, saving: CheckpointMetrics, record_end: Callable[[Any, str], None]) -> None:
        self._saving, self._record_end = saving, record_end

    def describe(self) -> dict[str, Any]:
        """The fields for the trainer's record."""
        board = self.board
        fields: dict[str, Any] = {"stalled_seconds": board.stalled_by_activity()}
        return fields | {"stall": self._stall()} if board.stalled == board.position else fields

    @contextmanager
    def hearing_signals(self) -> Iterator[None]:
        """Lets the watchdog count them, since a Python handler can't run while a call hangs."""
        is_ours = False
        if threading.current_thread() is threading.main_thread() and not self._closed.is_set():
            with self._signals.dup() as channel:  # Stays open if the block closes the watch.
                before = signal.set_wakeup_fd(channel.fileno(), warn_on_full_buffer=False)
                if not (is_ours := before == -1):  # An event loop needs it, or a caller has it.
                    signal.set_wakeup_fd(before)
                try:
                    yield
                finally:
                    if is_ours and (now := signal.set_wakeup_fd(-1)) != channel.fileno():
                        signal.set_wakeup_fd(now)
        else:
            yield

    def close(self) -> None:
        if os.getpid() != self._pid or self._closed.is_set():
            return
        self._closed.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(1)  # It may be waiting for a store that has gone.
        if self._watchdog:
            self._watchdog.kill()
            self._watchdog.wait()
        for resource in (self._signals, self._their_signals, self._file):
            resource.close()

    def _start_watchdog(self) -> None:
        faulthandler.register(_STACKS_SIGNAL, file=2)
        orders = {
            "pid": self._pid,
            "lineage": list(self._lineage.items()),
            "rank": self._rank,
            "run": None if self._rank else self._run.root.address,
            "timeout": self._timeout,
            "board": self._file.fileno(),
            "signals": self._their_signals.fileno(),
            "ending_signals": [signal.SIGTERM, *([] if is_interactive() else [signal.SIGINT])],
            # Linux signals the thread that is named, so no call of the user's is cut short.
            "thread": self._thread.native_id if sys.platform == "linux" else self._pid,
            "stacks_signal": _STACKS_SIGNAL,
            "kill_signal": _deadly_signal(),
        }
        path = [str(Path(__file__).parents[3]), *map(str, sys.path)]
        # It inherits the mask, and so sits out the signals that a scheduler sends to the whole job.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self._watchdog = watchdog = subprocess.Popen(
                [sys.executable, "-S", "-P", "-m", "milepost.lifecycle.watchdog.monitor"],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[self._file.fileno(), self._their_signals.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert watchdog.stdin
        with watchdog.stdin as stream:
            stream.write(json.dumps(orders).encode())

    def _follow(self) -> None:
        board = self.board
        while not self._closed.wait(TICK_SECONDS):
            board.pulse += 1
            if self._saving:
                board.save_seconds = self._saving.written.last
                board.saves_done = self._saving.written.count
            position, exit_code = board.position, board.exit_code
            try:
                if board.suspect == position:
                    self._look_closer()
                if board.stalled == position != self._reported:
                    self._report(position)
            finally:
                if exit_code:
                    self._end(exit_code)
            if self._watchdog and (self._watchdog.poll() or 0) < 0:  # Someone has killed it.
                with suppress(OSError):
                    self._start_watchdog()

    def _look_closer(self) -> None:
        is_compiling = any(
            frame.f_globals.get("__name__") in _COMPILERS
            for newest in sys._current_frames().values()
            for frame, _ in traceback.walk_stack(newest)
        )
        if self._peers:
            self._peers.post_progress()
            is_compiling = self._peers.is_any_compiling(is_compiling)
        self.board.compiling += is_compiling

    def _report(self, position: int) -> None:
        self._reported = position
        self._behind = self._peers.behind() if self._peers else []
        if self.board.logged != position:
            self.board.logged = position
            sentence = stall.sentence(self._rank, self._stall())
            logger.trouble("%s Its threads are at:\n%s", sentence, _stacks())

    def _end(self, exit_code: int) -> None:
        try:
            state, reason = stall.ending(exit_code, self._stall())
            logger.failure("%s", stall.farewell(self._rank, reason))
            self._record_end(state, reason)
            if self._peers and exit_code == 1:
                # The first to end takes the others with it, which may not have spoken yet.
                time.sleep(1)
        finally:
            os._exit(exit_code)

    def _stall(self) -> stall.Stall:
        board = self.board
        return {
            "activity": activity_at(board.position),
            "step": board.step,
            "seconds": board.still_seconds,
            "ranks_behind": self._behind if self._reported == board.position else [],
        }


def _stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return "".join(
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in frames.items()
    ).rstrip()


def _deadly_signal() -> int:
    """A container's first process can't be killed from within, but it gets a signal that it has a
    handler for. So there the handler is C's `_exit`."""
    if os.getpid() != 1:
        return signal.SIGKILL
    libc = ctypes.CDLL(None)
    libc.signal(_STACKS_SIGNAL - 1, libc._exit)
    return _STACKS_SIGNAL - 1
