"""Shares a machine's cores between the trainer and its sidecars, by threads and by priority."""

import os
import socket
import time
from contextlib import suppress

from milepost.run.directory import RunDirectory
from milepost.run.job_status import read_status
from milepost.run.records import number


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def trainer_threads() -> int:
    """Returns how many threads a trainer uses by default: `OMP_NUM_THREADS`, or most of the cores.

    It leaves an eighth of the cores, and at least one, because a thread that shares its core holds
    up all the others at the end of each operation. Results depend on the thread count, so it is the
    same whether or not sidecars run.
    """
    if chosen := _chosen_threads():
        return chosen
    import torch

    return _less_spare(min(_cores(), torch.get_num_threads()))  # torch counts physical cores.


def likely_trainer_threads(run: RunDirectory) -> int:
    """Guesses the trainer's threads without importing torch.

    The guess is right for a resume, which keeps the recorded count.
    """
    recorded = number(run.record_file.read_record(), "threads")
    return int(recorded) or _chosen_threads() or _less_spare(_cores())


def _chosen_threads() -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    return int(chosen) if chosen.isdigit() else 0


def _less_spare(cores: int) -> int:
    return max(1, cores - max(1, cores // 8))


def sidecar_threads(trainer: int, sidecars: int) -> int:
    """Returns each sidecar's even share, at least 1, of the cores that `trainer` threads leave."""
    return max(1, (_cores() - trainer) // max(1, sidecars))


def follower_threads(run: RunDirectory) -> int:
    """Returns the threads for a sidecar that was started by hand.

    If the run's trainer is running on this machine, that is the cores that it leaves free.
    """
    status, record = read_status(run, "trainer") or {}, run.read_record() or {}
    is_here = status.get("state") == "running" and status.get("host") == socket.gethostname()
    if not is_here or "OMP_NUM_THREADS" in os.environ:
        return trainer_threads()
    return sidecar_threads(record.get("threads", 1) * record.get("world_size", 1), 1)


_TRIES = 100
_RETRY_SECONDS = 0.05


def set_session_niceness(pid: int, increment: int) -> None:
    """Gives the session of process `pid` this process's niceness, plus `increment`.

    Linux may share the cores between sessions first (its "autogroups"). A process's own niceness
    then counts only against others in its session. Only a privileged user can take that one back,
    but anyone can take a session's back, as far as 0.
    """
    niceness = max(0, min(19, os.nice(0) + increment))
    with suppress(OSError), open(f"/proc/{pid}/autogroup", "r+b", buffering=0) as group:
        for _ in range(_TRIES):
            try:
                os.write(group.fileno(), b"%d" % niceness)
                return
            except BlockingIOError:  # The kernel takes ten such changes a second, from all users.
                time.sleep(_RETRY_SECONDS)
