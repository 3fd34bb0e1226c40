"""What a job tells the builders that it calls."""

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
    rank: int
    world_size: int
    device: torch.device
    seed: int


_current: ContextVar[Context | None] = ContextVar("context", default=None)


def context() -> Context:
    """The running job's rank, world size, device and seed; outside a job, the defaults.

    A tensor-parallel group counts as one rank, since it takes one share of each batch.
    """
    return _current.get() or job_context(accelerator.for_trainer(None), 0)


def job_context(device: torch.device, seed: int, peers: int = 1) -> Context:
    return Context(distributed.rank() // peers, distributed.world_size() // peers, device, seed)


@contextmanager
def entered(job: Context) -> Iterator[None]:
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
