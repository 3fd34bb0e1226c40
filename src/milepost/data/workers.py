"""Starts the processes that load data, shields them from signals, and explains their deaths.

Ctrl-C and a scheduler's SIGTERM go to every process of a job, and a worker that died of one would
crash the step before its save. A *shielded* worker ignores the stop signals, except a SIGTERM from
its parent, and ends when its parent does.
"""

import os
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from milepost.data.batches import Pinnable
from milepost.data.fetching import Fetcher, unchanged
from milepost.errors import STOP_SIGNALS, MilepostError

is_in_a_job: ContextVar[bool] = ContextVar("is_in_a_job", default=False)
"""While it is set, any DataLoader's forked workers are shielded, wherever the user keeps it."""

_shielded_process = 0
_DYING_SECONDS = 5.0


class WorkerInit:
    """A `worker_init_fn` that shields its worker, forked or spawned, and calls the user's own."""

    def __init__(self, users_own: Callable[[int], object] | None = None) -> None:
        self._users_own = users_own

    def __call__(self, worker_id: int) -> None:
        _shield()
        worker = get_worker_info()
        if worker and isinstance(worker.dataset, Fetcher):  # Users look for their dataset there.
            object.__setattr__(worker, "dataset", worker.dataset.dataset)
        if self._users_own:
            self._users_own(worker_id)


def in_workers(
    dataset: Any, workers: int, seed: int, *, pins: bool = False, **options: Any
) -> Iterator[Any]:
    """Iterates over a dataset's items, which shielded workers load.

    With `pins`, a thread pins their tensors. `options` are for torch's DataLoader.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        source: DataLoader[Any] = DataLoader(
            dataset,
            batch_size=None,
            num_workers=workers,
            collate_fn=Pinnable if pins else unchanged,
            pin_memory=pins,
            worker_init_fn=WorkerInit(),
            # Without a generator of its own, it would draw from the one that the model uses.
            generator=torch.Generator().manual_seed(seed),
            **options,
        )
        return iter(source)


@contextmanager
def explaining_deaths() -> Iterator[None]:
    """Raises a clear error in place of those that torch gives when a worker has been killed."""
    try:
        try:
            yield
        except Exception as error:
            # A worker's socket closes before its death is signalled. torch's handler then raises a
            # second error wherever this thread is, which must be here and not in the cleanup.
            if _is_cut_off(error):
                time.sleep(_DYING_SECONDS)
            raise
    except Exception as error:
        is_reported = type(error) is RuntimeError and str(error).startswith("DataLoader worker (")
        if is_reported or _is_cut_off(error):
            raise MilepostError(
                "A data worker has died, most likely killed for lack of memory or of shared "
                "memory. Use fewer workers or smaller batches, and start again. torch says: "
                f"{error!r:.200}"
            ) from error
        raise


def _is_cut_off(error: Exception) -> bool:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_reading = any(frame.f_code.co_name == "_try_get_data" for frame in frames)
    return is_reading and isinstance(error, EOFError | ConnectionError | FileNotFoundError)


def shield_workers(loader: Any) -> None:
    """Shields the workers that a user's DataLoader starts from now on. Ignores other iterables."""
    if isinstance(loader, DataLoader):
        loader = getattr(loader, "base_dataloader", loader)  # Accelerate's loaders wrap torch's.
        if loader.num_workers and not isinstance(loader.worker_init_fn, WorkerInit):
            loader.worker_init_fn = WorkerInit(loader.worker_init_fn)


def _shield() -> None:
    global _shielded_process
    if _shielded_process == os.getpid():
        return
    _shielded_process, parent = os.getpid(), os.getppid()
    if not hasattr(signal, "sigtimedwait"):
        for number in {*STOP_SIGNALS} - {signal.SIGTERM}:
            signal.signal(number, signal.SIG_IGN)
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    # torch's own check for a dead parent doesn't run in a worker that is blocked.
    def watch_parent() -> None:
        while os.getppid() == parent:
            received = signal.sigtimedwait(STOP_SIGNALS, 0.5)
            if received and received.si_signo == signal.SIGTERM and received.si_pid == parent:
                break
        os._exit(0)

    threading.Thread(target=watch_parent, daemon=True).start()


def _shield_if_a_worker() -> None:
    """Shields a forked child during a job, if a DataLoader has started it.

    The user's other children, such as a pool's, keep their own handling of signals.
    """
    if is_in_a_job.get():
        frames = traceback.walk_stack(sys._getframe())
        callers = (frame.f_globals.get("__name__", "") for frame, _ in frames)
        if any(name.startswith("torch") and name.endswith("dataloader") for name in callers):
            is_in_a_job.set(False)  # So that this worker's own children aren't shielded.
            _shield()


os.register_at_fork(after_in_child=_shield_if_a_worker)
