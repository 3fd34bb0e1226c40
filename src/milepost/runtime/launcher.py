"""Ends a rank whose launcher, such as torchrun, has been killed.

A launcher that gets SIGKILL can't stop its ranks. They would train on, and hold the GPUs and the
directory's lock against the next start. So a rank does to itself what torchrun does at a shutdown:
it sends SIGTERM, which lets it save, and SIGKILL if it is still there after a grace period.

Only a process that is known to have a launcher is watched, since any other may outlive its parent
on purpose, as under `nohup`. The parents are polled, because Linux's `PR_SET_PDEATHSIG` follows one
thread of the parent, and can't see past a wrapper script.
"""

import multiprocessing
import os
import re
import signal
import threading
import time
from contextlib import suppress

from milepost.errors import MilepostError
from milepost.runtime import signals

Lineage = dict[int, int]
"""The parent of each process from a rank up to its launcher, by process id."""

_POLL_SECONDS = 0.1
_TORCHRUN_VARIABLE = "TORCHELASTIC_ERROR_FILE"
"""torchrun gives each rank its own value. Unlike RANK, nobody sets it by hand."""
_ACCELERATE = re.compile(rb"accelerate(\0|-|\.commands\.|\.commands\.accelerate_cli\0)launch\0")

_lineages: dict[int, Lineage] = {}
"""The watched lineage by process id, since a forked child needs a thread of its own."""


def end_with_launcher() -> Lineage:
    """From now on, this process ends when its launcher does. It may be called more than once.

    Returns:
        The processes that are watched, which are none where there is no launcher.

    Raises:
        MilepostError: torchrun has been killed already.
    """
    if (pid := os.getpid()) not in _lineages:
        _lineages[pid] = _find_lineage()
        if _lineages[pid]:
            threading.Thread(target=_watch, name="milepost-launcher", daemon=True).start()
    return _lineages[pid]


def is_broken(lineage: Lineage) -> bool:
    """Whether the launcher or a wrapper has ended, which gives its child another parent."""
    return any(_parent_of(pid) not in (parent, None) for pid, parent in lineage.items())


def grace_seconds() -> float:
    """Returns how long torchrun lets its ranks take after SIGTERM, before it kills them."""
    with suppress(KeyError, ValueError):
        return int(os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"])
    return 30


def _watch() -> None:
    while not is_broken(_lineages[os.getpid()]):
        time.sleep(_POLL_SECONDS)
    # A wrapper may have died of a signal that this process has had too. A second one would cut
    # its save short.
    if not signals.has_caught_sigterm:
        os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(grace_seconds())
    os.kill(os.getpid(), signal.SIGKILL)


def _find_lineage() -> Lineage:
    lineage, pid = Lineage(), os.getpid()
    if multiprocessing.parent_process() and _TORCHRUN_VARIABLE in os.environ:
        return {pid: os.getppid()}  # `torchrun --run-path` starts ranks in this way.
    with suppress(OSError):
        while parent := _parent_of(pid):
            lineage[pid] = parent
            if _ACCELERATE.search(_read(parent, "cmdline")):
                return lineage
            if os.getsid(pid) == pid:  # torchrun starts a session for each rank.
                return lineage if _is_from_torchrun(pid, parent) else {}
            if b"libtorch" in _read(parent, "maps"):  # That is a rank, and not a wrapper script.
                break
            pid = parent
    return {}


def _is_from_torchrun(pid: int, parent: int) -> bool:
    if _torchrun_value(pid) in (None, _torchrun_value(parent)):
        return False
    program = _read(parent, "cmdline").partition(b"\0")[0]
    # An orphan passes to init, or to its user's systemd. In a container, torchrun may be init.
    if (parent == 1 and b"python" not in program) or program.endswith(b"/systemd"):
        raise MilepostError(
            "torchrun, which started this process, has been killed. Start the job again."
        )
    return True


def _torchrun_value(pid: int) -> str | None:
    if pid == os.getpid():
        return os.environ.get(_TORCHRUN_VARIABLE)
    entries = (entry.partition("=") for entry in os.fsdecode(_read(pid, "environ")).split("\0"))
    return next((value for name, _, value in entries if name == _TORCHRUN_VARIABLE), None)


def _parent_of(pid: int) -> int | None:
    if pid == os.getpid():
        return os.getppid()
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    return int(fields[1]) if fields else None


def _read(pid: int, name: str) -> bytes:
    """Returns a process's file in /proc, or nothing if it has gone, is hidden, or there is none."""
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()
    return b""
