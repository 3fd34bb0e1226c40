"""Loads a DataLoader's batches so that each one's randomness depends on a given seed alone."""

from __future__ import annotations

import os
import random
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from milepost.errors import STOP_SIGNALS
from milepost.integrations.sketches import sketch

Generators = tuple[Any, Any, torch.Tensor]


def generators_now() -> Generators:
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


@contextmanager
def generators_at(start: Generators | str) -> Iterator[None]:
    """Lends the global generators to a block, at an earlier state or seeded by a text."""
    before = generators_now()
    try:
        if isinstance(start, str):
            random.seed(start)
            np.random.seed(random.getrandbits(32))
            torch.default_generator.manual_seed(random.getrandbits(63))
        else:
            _set_generators(start)
        yield
    finally:
        _set_generators(before)


def _set_generators(state: Generators) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])


class Request(NamedTuple):
    indices: Any
    seed: str
    twice: bool = False
    """Asks for the batch and the sketch of a second loading of it."""


class Fetcher:
    """Stands in for a DataLoader's dataset and its collate function, in a worker too."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any], *, is_batched: bool) -> None:
        self.dataset, self._collate, self._is_batched = dataset, collate, is_batched

    def __getitem__(self, request: Request) -> tuple[Any, float | None]:
        again = sketch(self._fetch(request)) if request.twice else None
        return self._fetch(request), again

    def _fetch(self, request: Request) -> Any:
        dataset, indices = self.dataset, request.indices
        with generators_at(request.seed):
            if not self._is_batched:
                return self._collate(dataset[indices])
            many = getattr(dataset, "__getitems__", None)
            return self._collate(many(indices) if many else [dataset[index] for index in indices])


def unchanged(batch: Any) -> Any:
    return batch


class WorkerStart:
    """A `worker_init_fn` that calls the user's own, and has the worker sit out stop signals.

    A scheduler signals every process of a job, and a dead worker would end it before the save.
    """

    def __init__(self, users_own: Callable[[int], object] | None) -> None:
        self._users_own = users_own

    def __call__(self, worker_id: int) -> None:
        if hasattr(signal, "sigwaitinfo"):
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            threading.Thread(target=_end_when_told_by, args=[os.getppid()], daemon=True).start()
        worker = get_worker_info()
        if worker and isinstance(worker.dataset, Fetcher):  # Users look for their dataset there.
            object.__setattr__(worker, "dataset", worker.dataset.dataset)
        if self._users_own:
            self._users_own(worker_id)


def shield_workers(loader: Any) -> None:
    """For a loader that needn't resume, such as an evaluation's."""
    if isinstance(loader, DataLoader) and not isinstance(loader.worker_init_fn, WorkerStart):
        loader.worker_init_fn = WorkerStart(loader.worker_init_fn)


def _end_when_told_by(parent: int) -> None:
    """Also ends once the parent has, which torch's own check misses in a worker that is blocked."""
    while os.getppid() == parent:
        received = signal.sigtimedwait(STOP_SIGNALS, 0.5)
        if received and (received.si_signo, received.si_pid) == (signal.SIGTERM, parent):
            break
    os._exit(0)
