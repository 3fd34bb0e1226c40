"""Runs a function on several ranks of a process group on this machine.

Ranks are forked from a server that has imported torch and Milepost, so only the first launch
is slow.
"""

import contextlib
import faulthandler
import functools
import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

ROOT = Path(__file__).parent.parent


class Died(NamedTuple):
    """The result of a rank that was killed, or that exited."""

    exit_code: int


@functools.cache
def fork_server():
    """A `multiprocessing` context whose processes start with `tests.preloaded` imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    with contextlib.chdir(ROOT):  # The server finds `tests` in its working directory.
        multiprocessing.forkserver.ensure_running()
    return context


def start_as_a_program(environment):
    """Makes a child of the fork server like a user's program that has this environment.

    Left alone, the child would have the variables of whichever test started the server, and would
    start each data worker with a new import of torch.
    """
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)


def run_ranks(size, function, *arguments, deaths=False, timeout=240, backend="gloo"):
    """Each rank's result of `function(*arguments)`, which must be at the top of a module.

    A rank's exception, a hang and, unless `deaths` are expected, a rank's death fail the test.
    """
    context = fork_server()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        job = size, backend, folder, dict(os.environ), function, arguments
        processes = [context.Process(target=_run_rank, args=(rank, *job)) for rank in range(size)]
        try:
            for process in processes:
                process.start()
            _wait_for_all(processes, folder, deaths, time.monotonic() + timeout)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        files = [folder / f"{rank}.result" for rank in range(size)]
        return [
            pickle.loads(file.read_bytes()) if file.exists() else Died(process.exitcode)
            for file, process in zip(files, processes, strict=True)
        ]


def _wait_for_all(processes, folder, deaths, deadline):
    running = {process.sentinel: process for process in processes}
    while running:
        ended = wait(list(running), deadline - time.monotonic())
        assert ended, f"{len(running)} of {len(processes)} ranks hang."
        for process in map(running.pop, ended):
            process.join()
            failures = [file.read_text() for file in sorted(folder.glob("*.failure"))]
            assert not failures, "\n".join(failures)
            assert deaths or process.exitcode == 0, f"A rank exited with {process.exitcode}."


def _give_gloo_one_thread():
    """Has torch make this process's gloo groups with one worker thread, where it would take two.

    In torch 2.13 both write the name of the last collective to one string, without a lock. Now and
    then that corrupts the heap, if the name is long, as that of a DTensor's `full_tensor` is.
    """
    gloo, create = dist.ProcessGroupGloo, dist.ProcessGroupGloo.__init__

    def with_one_thread(group, store, rank, size, options=None, *, timeout=None):
        if options is None:  # Milepost's own channels bring theirs, and stay as they are.
            options = gloo._Options()
            options._devices = [gloo.create_device(interface="lo")]
            options._timeout, options._threads = timeout, 1
        create(group, store, rank, size, options)

    gloo.__init__ = with_one_thread


def _run_rank(rank, size, backend, folder, environment, function, arguments):
    start_as_a_program(environment | {"GLOO_SOCKET_IFNAME": "lo"})
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    faulthandler.enable()
    _give_gloo_one_thread()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        if backend == "nccl":
            torch.cuda.set_device(rank)
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
        dist.barrier()  # Or a quick rank could leave while a slow one is still connecting.
        (folder / f"{rank}.result").write_bytes(pickle.dumps(function(*arguments)))
    except SystemExit:
        raise
    except BaseException:
        (folder / f"{rank}.failure").write_text(f"Rank {rank}: {traceback.format_exc()}")
        os._exit(1)  # Without waiting for a thread that waits for the other ranks.
