"""Forks child processes from one that has done their slow imports, so that each starts at once.

A `ForkedProcess` is like a `ChildProcess` in a session of its own, with pipes for its output. It is
this process's own child, it outlives the server, and it ends as any interpreter does. That rules
out the server in `multiprocessing`, and needs Linux.
"""

import ctypes
import fcntl
import json
import os
import selectors
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from milepost.log import Logger
from milepost.runtime import signals
from milepost.runtime.child_process import Child

logger = Logger(__name__)

_PR_SET_CHILD_SUBREAPER = 36
_MOST_DESCRIPTORS = 16
_POLL_SECONDS = 0.05


class ForkedProcess(Child):
    """The parent's side of a forked child, with those of `Popen`'s members that supervise one."""

    def __init__(self, pid: int, ends: Sequence[int], their_channel: int, job: str) -> None:
        self.pid = pid
        self.returncode: int | None = None
        self.stdin, self.stdout, self.stderr = map(open, ends, ("wb", "rb", "rb"))
        self._listen(ends[3], their_channel, job, ())

    def poll(self) -> int | None:
        """Returns the exit code, or None while the process runs."""
        return self._reap(os.WNOHANG)

    def wait(self) -> int:
        """Returns the exit code, once the process has ended."""
        code = self._reap(0)
        assert code is not None
        return code

    def send_signal(self, number: int) -> None:
        """Sends the process a signal, unless it has ended."""
        if self.poll() is None:
            os.kill(self.pid, number)

    def _reap(self, flags: int) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, flags))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode


class ForkServer:
    """Runs `python -u -m module arguments...`, which is to call `serve` after its imports.

    The server ends at `close`, or once it finds that this process has ended. What it prints is
    logged as a detail.
    """

    def __init__(self, module: str, *arguments: str, env: Mapping[str, str]) -> None:
        self._socket, theirs = socket.socketpair()
        self._is_ready = False
        # Python notes at its start whether a stream can seek, so these are pipes as a child's are.
        output, their_output = os.pipe()
        with theirs, open(their_output, "wb"):
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", module, *arguments],
                stdin=theirs.fileno(),
                stdout=their_output,
                stderr=their_output,
                env=env,
                start_new_session=True,
            )
        threading.Thread(target=_log, args=[output], name="milepost-server", daemon=True).start()

    def fork(self, job: str, pass_fds: Sequence[int]) -> ForkedProcess | None:
        """Returns a new child once the server is ready.

        If the server has ended, or a stop signal comes first, it closes it and returns None.
        """
        if not self._is_ready and self._process.returncode is None:
            self._is_ready = bool(_read_unless_stopped(self._socket.fileno()))
        if not (child := self._ask(job, pass_fds) if self._is_ready else None):
            self.close()
        return child

    def close(self) -> None:
        """Ends the server, and none of the children."""
        self._is_ready = False
        with self._socket, self._process:
            self._process.kill()

    def _ask(self, job: str, pass_fds: Sequence[int]) -> ForkedProcess | None:
        (their_input, stdin), *outputs, (answer, their_answer) = (os.pipe() for _ in range(5))
        ours = [stdin, *(reading for reading, _ in outputs)]
        theirs = [their_input, *(writing for _, writing in outputs)]
        numbers = json.dumps([0, 1, 2, theirs[3], *pass_fds]).encode()
        with open(answer, "rb"), ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(_adopting_orphans())
                socket.send_fds(self._socket, [numbers], [*theirs, *pass_fds, their_answer])
            _close([*theirs, their_answer])
            if pid := _read_unless_stopped(answer):
                return ForkedProcess(int(pid), ours, theirs[3], job)
        _close(ours)
        return None


def _log(output: int) -> None:
    with open(output, errors="replace") as lines:
        for line in lines:
            logger.debug("The fork server says: %s", line.rstrip())


def _read_unless_stopped(descriptor: int) -> bytes:
    with selectors.DefaultSelector() as selector:
        selector.register(descriptor, selectors.EVENT_READ)
        while not selector.select(_POLL_SECONDS):
            if signals.is_any_waiting():
                return b""
    return os.read(descriptor, 64)


def serve() -> None:
    """The server's side. It returns only in each new child, which then makes its `Parent`.

    It refuses to fork if the imports have left a file open, which every child would then share. A
    GPU's driver keeps files open once it is started, and doesn't survive a fork.
    """
    if len(os.listdir("/proc/self/fd")) > 4:  # Three streams, and the listing's own.
        sys.exit("Its imports have left a file open.")
    requests = socket.socket(fileno=0)
    requests.send(b"ready")
    while True:
        numbers, given, *_ = socket.recv_fds(requests, 1024, _MOST_DESCRIPTORS)
        if not numbers:
            os._exit(0)
        if not (middle := os.fork()):
            break
        _close(given)
        os.waitpid(middle, 0)
    # The process in the middle ends, so that the one that asked adopts the child.
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    os.setsid()
    while os.getppid() == middle:
        time.sleep(0.0005)
    requests.detach()
    with open(given.pop(), "w") as answer:
        answer.write(str(os.getpid()))
    _renumber(given, json.loads(numbers))


def _renumber(descriptors: Sequence[int], numbers: Sequence[int]) -> None:
    """Moves them out of the way first, since one may have the number that another is to get."""
    moved = [fcntl.fcntl(one, fcntl.F_DUPFD, max(numbers) + 1) for one in descriptors]
    _close(descriptors)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
    _close(moved)


def _close(descriptors: Sequence[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


@contextmanager
def _adopting_orphans() -> Iterator[None]:
    prctl = ctypes.CDLL(None, use_errno=True).prctl
    if prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1)):
        raise OSError(ctypes.get_errno(), "This process can't adopt another.")
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
