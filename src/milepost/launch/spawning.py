"""Starts a job's process, by forking it from a server where one has been started.

Importing torch takes seconds, and the manager and every job need it. So `milepost run` and `tune`
start a fork server first, and the two import it side by side. A later trial, or a trainer that is
started again, then imports nothing but the user's code. This module imports no torch.
"""

import importlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, NamedTuple

from milepost.lifecycle.watchdog.board import new_file
from milepost.runtime import memory
from milepost.runtime.child_process import ChildProcess
from milepost.runtime.fork_server import ForkedProcess, ForkServer

SERVE = "--serve"
"""Makes the process a fork server."""
TRACING = "torch._dynamo"
"""torch imports this slow module for its first optimizer, or its first traced graph."""
_JOB_MAIN = "milepost.launch.job_main"
_SET_BY_IMPORTS = ("TORCHINDUCTOR_CACHE_DIR", "CRC32C_SW_MODE")
"""Libraries set these as they are imported, and will do the same in the job's process."""


class IdleProcess(NamedTuple):
    """A job's process that has yet to get its orders."""

    process: ChildProcess | ForkedProcess
    board: IO[bytes]
    """Shared memory in which a trainer shows its step, so that it is known however it has died."""
    started: float
    """When the job's start-up began."""


class _Servers:
    """The trainers' fork server, and with `for_many_runs` one for sidecars that it doesn't fit."""

    def __init__(self, *, for_many_runs: bool) -> None:
        self._for_many_runs = for_many_runs
        self.began = None if for_many_runs else time.time()
        """The start of the imports, until the one trainer that has waited for them is started."""
        self._servers: dict[bool, tuple[object, ForkServer]] = {}

    def server_for(self, job: str, threads: int) -> ForkServer | None:
        """Returns a server that was started just as this job's own process would be."""
        surroundings, is_trainer = (os.getcwd(), _variables(threads)), job == "trainer"
        for then, server in self._servers.values():
            if then == surroundings:
                return server
        if not (is_trainer or self._for_many_runs):
            return None
        if is_trainer in self._servers:
            self._servers[is_trainer][1].close()
        server = ForkServer(_JOB_MAIN, SERVE, env=os.environ | surroundings[1])
        self._servers[is_trainer] = surroundings, server
        return server

    def close(self) -> None:
        for _, server in self._servers.values():
            server.close()


_active: list[_Servers] = []


@contextmanager
def forking_jobs(threads: int, *, for_many_runs: bool = False) -> Iterator[None]:
    """Has `spawn` fork trainers within the block, and starts a server with a guess of `threads`.

    Other jobs are forked too if that server fits them. Where it doesn't, they get their own
    only `for_many_runs`.
    """
    if sys.platform == "linux":
        _active.append(servers := _Servers(for_many_runs=for_many_runs))
        servers.server_for("trainer", threads)
    try:
        yield
    finally:
        while _active:
            _active.pop().close()


def preload(*modules: str) -> None:
    """Imports these ahead of the user's code, whose own defaults for variables still apply."""
    unset = [name for name in _SET_BY_IMPORTS if name not in os.environ]
    with memory.importing():
        for module in modules:
            importlib.import_module(module)
    for name in unset:
        os.environ.pop(name, None)


def spawn(job: str, threads: int) -> IdleProcess:
    """Returns a new process for the job, in a session of its own.

    So it doesn't get Ctrl-C, and the manager can pass that on once.
    """
    board, started = new_file(), time.time()
    for servers in _active:
        if job == "trainer" and servers.began:
            started, servers.began = servers.began, None
        server = servers.server_for(job, threads)
        if server and (forked := server.fork(job, [board.fileno()])):
            return IdleProcess(forked, board, started)
    process = ChildProcess(
        _JOB_MAIN,
        flags=["-u"],
        job=job,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=[board.fileno()],
        env=os.environ | _variables(threads),
        start_new_session=True,
    )
    return IdleProcess(process, board, started)


def _variables(threads: int) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name not in _SET_BY_IMPORTS}
    return variables | {"OMP_NUM_THREADS": str(threads)}
