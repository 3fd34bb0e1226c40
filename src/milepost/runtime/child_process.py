"""Starts one of Milepost's modules as a child process, and gives it its orders.

Jobs, trackers and the watchdog each run in a process of their own. The parent makes a
`ChildProcess` and sends it orders, which are one line of JSON on its standard input. The child
makes a `Parent`, which reads them. From then on the child imports from the parent's `sys.path`, and
its log records go back to the parent's loggers through a pipe.

This module imports only the standard library and `milepost.errors`, so a child can start quickly.
"""

import fcntl
import json
import logging
import os
import select
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from milepost.errors import STOP_SIGNALS

_POLL_SECONDS = 0.5
_DRAIN_SECONDS = 2.0
"""How long to wait for a pipe to close after the child ends. A data worker may still hold it."""


class Child:
    """The parent's side of the exchange with a child process, however that was started."""

    stdin: IO[bytes] | None

    def send_orders(self, **orders: Any) -> None:
        """Gives the child the values that become its `Parent.orders`. Call it once."""
        setup = {
            "orders": orders,
            "parent": os.getpid(),
            "path": list(map(str, sys.path)),
            "channel": self._their_channel,
            "ignored_signals": self._ignored,
            "log_level": min(logging.INFO, logging.getLogger("milepost").getEffectiveLevel()),
        }
        self._write_line(json.dumps(setup))

    def release(self) -> None:
        """Makes the child's `Parent.wait_for_release` return."""
        # Closing the pipe wouldn't do, since this process's forked data workers hold it too.
        self._write_line("")

    def close(self) -> None:
        """Closes the child's input, and waits for the last of its log records to be passed on."""
        assert self.stdin
        with suppress(BrokenPipeError):
            self.stdin.close()
        self._receiver.join(_DRAIN_SECONDS)

    def _listen(
        self, reading: int, their_channel: int, job: str | None, ignored: Sequence[int]
    ) -> None:
        self._their_channel, self._job, self._ignored = their_channel, job, ignored
        self.report: dict[str, Any] = {}
        """What the child has passed to `Parent.report`. It is complete after `close`."""
        self._receiver = threading.Thread(
            target=self._receive, args=[reading], name="milepost-child", daemon=True
        )
        self._receiver.start()

    def _write_line(self, line: str) -> None:
        assert self.stdin
        with suppress(BrokenPipeError, ValueError):  # The child has ended already.
            self.stdin.write(f"{line}\n".encode())
            self.stdin.flush()

    def _receive(self, descriptor: int) -> None:
        with open(descriptor, "rb") as lines:
            for line in lines:
                # A kill may tear the last line, and a closed terminal mustn't block the child.
                with suppress(ValueError, OSError):
                    message = json.loads(line)
                    if "log" in message:
                        name, level, category, text = message["log"]
                        extra = {"job": self._job, "category": category}
                        logging.getLogger(name).log(level, "%s", text, extra=extra)
                    else:
                        self.report = message["report"]


class ChildProcess(subprocess.Popen[bytes], Child):
    """Runs `python -m module arguments...`, which then waits for its orders.

    `flags` are the interpreter's own, such as `-u`. With `-S`, the child finds its first imports
    through `PYTHONPATH`. With `ignores_stop_signals`, it ignores the signals that a scheduler sends
    to every process of a job, from its very start. `job` becomes an attribute of each of its log
    records. The other options are `Popen`'s. Call `close` once the process has ended.
    """

    def __init__(
        self,
        module: str,
        *arguments: str,
        flags: Sequence[str] = (),
        ignores_stop_signals: bool = False,
        job: str | None = None,
        pass_fds: Sequence[int] = (),
        **options: Any,
    ) -> None:
        ignored = STOP_SIGNALS if ignores_stop_signals else ()
        if "-S" in flags:
            path = os.pathsep.join(map(str, [Path(__file__).parents[2], *sys.path]))
            options["env"] = options.get("env", os.environ) | {"PYTHONPATH": path}
        reading, their_channel = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ignored)  # The child inherits it.
        try:
            super().__init__(
                [sys.executable, *flags, "-P", "-m", module, *arguments],
                stdin=subprocess.PIPE,
                pass_fds=[their_channel, *pass_fds],
                **options,
            )
        except BaseException:
            os.close(reading)
            raise
        finally:
            os.close(their_channel)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._listen(reading, their_channel, job, ignored)


class Parent:
    """The child's side: waits for `orders` from the process that started this one.

    Making one sets `sys.path`, sends Milepost's log records to the parent, and leaves standard
    input empty. It exits with status 1 if the parent ends without giving orders. The child then
    chooses how to end with its parent: by `die_with`, by `wait_for_release`, or by polling
    `has_ended`.
    """

    def __init__(self) -> None:
        self._lifeline = os.dup(0)
        # Unbuffered, so that a release which follows at once stays in the pipe for `select`.
        with open(self._lifeline, "rb", buffering=0, closefd=False) as stream:
            if not (line := stream.readline()).endswith(b"\n"):
                sys.exit(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        setup = json.loads(line)
        self.orders: dict[str, Any] = setup["orders"]
        self.pid: int = setup["parent"]
        self._channel: int = setup["channel"]
        os.set_inheritable(self._channel, False)
        sys.path[:] = setup["path"]
        for number in setup["ignored_signals"]:
            signal.signal(number, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, setup["ignored_signals"])
        logger = logging.getLogger("milepost")
        logger.setLevel(setup["log_level"])
        logger.propagate = False
        logger.addHandler(_LogForwarder(self._channel))

    @property
    def has_ended(self) -> bool:
        """Whether the parent process has ended, in whatever way."""
        return os.getppid() != self.pid

    def die_with(self) -> None:
        """Has this process group killed as soon as the parent ends or closes its `Child`.

        The process must lead its own group, as it does with `start_new_session`.
        """
        lifeline = self._lifeline

        def wait() -> None:
            while os.read(lifeline, 1):
                pass
            os._exit(1)

        if hasattr(fcntl, "F_SETSIG"):  # Linux then does the killing, whoever holds the GIL.
            fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
            fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)
        threading.Thread(target=wait, daemon=True).start()

    def wait_for_release(self) -> None:
        """Returns once the parent has called `Child.release`, or has ended."""
        while not self.has_ended and not select.select([self._lifeline], [], [], _POLL_SECONDS)[0]:
            pass

    def report(self, **fields: Any) -> None:
        """Sends the values that become the parent's `Child.report`."""
        _send(self._channel, {"report": fields})


class _LogForwarder(logging.Handler):
    def __init__(self, channel: int) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        category = getattr(record, "category", None)
        _send(self._channel, {"log": [record.name, record.levelno, category, record.getMessage()]})


def _send(channel: int, message: dict[str, Any]) -> None:
    # If the parent has gone, there is nobody to tell.
    with suppress(OSError), open(channel, "w", closefd=False) as stream:
        stream.write(json.dumps(message) + "\n")
