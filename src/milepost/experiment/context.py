"""Tells a task's builders about the job that calls them, through `mp.context()`.

A job makes one `Context`, and runs the user's code inside `entered`. A `Loader` that is built there
takes its seed and its share of the data from the same context.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from milepost.data import rng, workers
from milepost.device import accelerator
from milepost.runtime import distributed


@dataclass(frozen=True)
class Context:
    """The job in which a task's methods are running.

    Attributes:
        rank: Which share of the data this process takes.
        world_size: How many such shares there are.
        device: The device that the job's model is on.
        seed: The experiment's seed.
    """

    rank: int
    world_size: int
    device: torch.device
    seed: int


_current: ContextVar[Context | None] = ContextVar("context", default=None)


def context() -> Context:
    """Describes the job that is calling a task's builder.

    Returns:
        The job's `rank`, `world_size`, `device` and `seed`. A tensor-parallel group counts as one
        rank, since it takes one share of each batch. Outside a job they are this process's rank and
        world size, the default device and 0.
    """
    return _current.get() or job_context(accelerator.for_trainer(None), 0)


def job_context(device: torch.device, seed: int, peers: int = 1) -> Context:
    """Returns this process's context. `peers` is the size of its tensor-parallel group."""
    return Context(distributed.rank() // peers, distributed.world_size() // peers, device, seed)


@contextmanager
def entered(job: Context) -> Iterator[None]:
    """Makes `job` the current context, which also sets the defaults of data that is built in it."""
    context_token, seed_token = _current.set(job), rng.default_seed.set(job.seed)
    workers_token = workers.is_in_a_job.set(True)
    share_token = distributed.job_share.set((job.rank, job.world_size))
    try:
        with workers.explaining_deaths(), accelerator.as_job_device(job.device):
            yield
    finally:
        distributed.job_share.reset(share_token)
        workers.is_in_a_job.reset(workers_token)
        _current.reset(context_token)
        rng.default_seed.reset(seed_token)
