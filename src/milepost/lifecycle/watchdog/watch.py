"""The trainer's side of its watchdog: starts that process, and acts on what it finds."""

from __future__ import annotations

import ctypes
import faulthandler
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any

from milepost.checkpoint import CheckpointMetrics
from milepost.errors import MilepostError
from milepost.lifecycle.watchdog import monitor
from milepost.lifecycle.watchdog.board import Board, activity_at, new_file, open_board
from milepost.lifecycle.watchdog.peers import Peers
from milepost.log import Logger
from milepost.run import stall
from milepost.run.directory import RunDirectory
from milepost.runtime import distributed, launcher
from milepost.runtime.child_process import ChildProcess
from milepost.runtime.signals import Signals, is_interactive, is_main_thread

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
_DELAY_SECONDS = 1.0
"""A watchdog that nothing calls for at once starts after this long, so a short run needs none."""

_given_board: list[IO[bytes]] = []
_spawning = threading.RLock()
"""A data worker that was forked meanwhile would hold the pipe for whose closing `Popen` waits."""
os.register_at_fork(
    before=_spawning.acquire, after_in_parent=_spawning.release, after_in_child=_spawning.release
)


def use_board(descriptor: int) -> None:
    """Makes the next StallWatch use this file, from which `milepost run` reads the last step."""
    _given_board[:] = [open(descriptor, "r+b", buffering=0)]  # noqa: SIM115


class StallWatch:
    """Keeps a watchdog beside this process, from `start` until `close`.

    The stopwatch writes to `board`, and any activity there but "idle" can stall. A thread logs the
    stacks at a stall, reminds the loop of an overdue signal, and ends the process at a time-out.
    """

    def __init__(self, run: RunDirectory, timeout: float | None, *, is_own_loop: bool) -> None:
        # This comes before the rendezvous, which would wait for a torchrun that has been killed.
        self._lineage = launcher.end_with_launcher()
        self._run, self._timeout, self._is_own_loop = run, timeout, is_own_loop
        self._pid, self._rank = os.getpid(), None
        if distributed.world_size() > 1:
            self._rank = distributed.rank()
        elif distributed.launched_by_torchrun():
            self._rank = int(os.environ["RANK"])
        self.board = Board()
        self.signals = Signals()
        """Where a stop signal waits for a step to end."""
        self._peers: Peers | None = None
        self._saving: CheckpointMetrics | None = None
        self._record_end: Callable[[Any, str], None] = lambda *_: None
        self._behind: list[int] = []
        self._reported = self._reminded = 0
        self._is_reminding = False
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._watchdog: ChildProcess | None = None
        self._resources = ExitStack()

    @property
    def is_overdue(self) -> bool:
        """Whether a signal has waited too long for the present activity to end."""
        return self.board.overdue == self.board.position

    def start(self, *, at_once: bool = False) -> None:
        """Replaces `board` by a shared one, and begins to watch that.

        Raises MilepostError if there is a time-out, and the watchdog can't start.
        """
        keep = self._resources.enter_context
        with self._explaining_failure():
            self._file = keep(_given_board.pop() if _given_board else new_file())
            self._ours, self._theirs = map(keep, socket.socketpair(type=socket.SOCK_DGRAM))
            self._ours.setblocking(False)
            self._theirs.setblocking(False)
            if hasattr(socket, "SO_PASSCRED"):
                self._theirs.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            self.board = open_board(self._file.fileno())
            self._thread = threading.Thread(target=self._follow, name="milepost-watch", daemon=True)
            self._thread.start()
            if at_once or self._timeout or self._rank is not None:
                self._start_watchdog()

    def meet_ranks(self) -> None:
        """Lets a stall name the ranks that are behind. Call it once the process group is up."""
        if distributed.world_size() > 1:
            with suppress(RuntimeError):  # Some stores can't be cloned.
                self._peers = Peers()

    def follow(self, saving: CheckpointMetrics, record_end: Callable[[Any, str], None]) -> None:
        """Takes the times of the saves, and what to call before the watchdog ends the process."""
        self._saving, self._record_end = saving, record_end

    def describe(self) -> dict[str, Any]:
        """Returns the fields for the trainer's status record."""
        board = self.board
        fields: dict[str, Any] = {"stalled_seconds": board.stalled_by_activity()}
        return fields | {"stall": self._stall()} if board.stalled == board.position else fields

    @contextmanager
    def hearing_signals(self) -> Iterator[None]:
        """Lets the watchdog count signals, since a Python handler can't run while a call hangs."""
        if not (self._thread and is_main_thread()) or self._closed.is_set():
            yield
            return
        with self._ours.dup() as channel:  # Stays open if the block closes the watch.
            before = signal.set_wakeup_fd(channel.fileno(), warn_on_full_buffer=False)
            if before != -1:  # An event loop needs it, or a caller has it.
                signal.set_wakeup_fd(before)
            try:
                yield
            finally:
                if not is_main_thread():  # Python keeps writing to it, so it must stay open.
                    channel.detach()
                elif before == -1 and (now := signal.set_wakeup_fd(-1)) != channel.fileno():
                    signal.set_wakeup_fd(now)

    def hear(self, number: int) -> bool:
        """Notes a signal in its handler, and returns whether it is only this watch's reminder."""
        is_reminder, self._is_reminding = self._is_reminding, False
        self.board.held_signal = self.board.held_signal or number
        if is_reminder:
            self.board.reminded = self.board.overdue
        return is_reminder

    def forget_signals(self) -> None:
        """Tells the watchdog that the signals so far no longer count."""
        with suppress(OSError):  # The socket is empty, or closed.
            while self._thread and os.getpid() == self._pid:
                self._theirs.recv(1)
        self.board.held_signal = 0
        self.board.calls += 1

    def close(self) -> None:
        """Ends the watchdog. In a forked child it does nothing."""
        if os.getpid() != self._pid or self._closed.is_set():
            return
        self._closed.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(1)  # It may be waiting for a store that has gone.
        with _spawning:
            self._end_watchdog()
        self._resources.close()

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if self._timeout and self._thread is not threading.current_thread():
                self.close()
                raise MilepostError(
                    f"stall_timeout needs a watchdog process, which can't start: {error}"
                ) from None
            logger.trouble("A stall won't be noticed, as the watchdog can't start: %s", error)

    def _start_watchdog(self) -> None:
        assert self._thread
        with _spawning:
            self._end_watchdog()
            if self._closed.is_set():
                return
            faulthandler.register(_STACKS_SIGNAL, file=2)
            self._watchdog = ChildProcess(
                monitor.__name__,
                flags=["-S"],
                ignores_stop_signals=True,
                stdout=subprocess.DEVNULL,
                pass_fds=[self._file.fileno(), self._theirs.fileno()],
            )
            self._watchdog.send_orders(
                lineage=list(self._lineage.items()),
                rank=self._rank,
                run=None if self._rank else self._run.address,
                timeout=self._timeout,
                judging={"hold": monitor.HOLD_SECONDS, "is_own_loop": self._is_own_loop},
                board=self._file.fileno(),
                signals=self._theirs.fileno(),
                ending_signals=[signal.SIGTERM, *([] if is_interactive() else [signal.SIGINT])],
                # Linux signals the thread that is named, so no call of the user's is cut short.
                thread=self._thread.native_id if sys.platform == "linux" else self._pid,
                stacks_signal=_STACKS_SIGNAL,
                kill_signal=_deadly_signal(),
            )

    def _end_watchdog(self) -> None:
        watchdog, self._watchdog = self._watchdog, None
        if watchdog:
            watchdog.kill()
            watchdog.wait()
            watchdog.close()

    def _follow(self) -> None:
        board, due = self.board, time.monotonic() + _DELAY_SECONDS
        while not self._closed.wait(monitor.TICK_SECONDS):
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
                if board.overdue == position != self._reminded:
                    self._remind(position)
            finally:
                if exit_code:
                    self._end(exit_code)
            watchdog = self._watchdog  # A negative status means that someone has killed it.
            if (watchdog.poll() or 0) < 0 if watchdog else time.monotonic() > due:
                due = math.inf
                with self._explaining_failure():
                    self._start_watchdog()

    def _remind(self, position: int) -> None:
        """Repeats the held signal to the main thread, whose handler then gives up the step."""
        self._reminded, number = position, self.board.held_signal
        if number and self.signals.handles(number):
            self._is_reminding = True
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        else:  # The script's own handler has had it.
            self.board.overdue = self._reminded = 0
            self.forget_signals()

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
            state, reason = stall.ending(exit_code, self._stall(), is_overdue=self.is_overdue)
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
