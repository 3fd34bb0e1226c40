"""Sets a process up for training, and holds what all parts of one trainer share."""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout
from torch.distributed.rendezvous import rendezvous

from milepost.device import accelerator
from milepost.errors import Interrupted, require, require_choice
from milepost.experiment.builders import TENSOR_PARALLEL, MeshShape, batches_in_epoch, mesh_shape
from milepost.experiment.config import epoch_length
from milepost.experiment.context import Context, job_context
from milepost.experiment.experiment import Experiment
from milepost.experiment.trial import Trial
from milepost.lifecycle.stopwatch import Stopwatch
from milepost.runtime import distributed, memory
from milepost.runtime.allowances import Allowances
from milepost.runtime.distributed import Ranks
from milepost.runtime.rendezvous import meet

_has_failed = threading.Event()


@dataclass(frozen=True)
class TrainerContext:
    """What all stages, tasks and duties of one trainer share."""

    experiment: Experiment
    job: Context
    ranks: Ranks
    stopwatch: Stopwatch
    allowances: Allowances
    trial: Trial | None
    """None on every rank but the first."""
    note_batch: Callable[[Any], None]
    """Is called with each batch that the training draws."""

    @property
    def parallel(self) -> str | None:
        if self.ranks.size == 1:
            return None
        return self.experiment.parallel or ("fsdp" if self.mesh_shape else "ddp")

    @property
    def numerics(self) -> tuple[object, ...]:
        """The parameters that may change unasked, and may change which random numbers are drawn."""
        return self.experiment.compile, self.experiment.deterministic, self.parallel

    @cached_property
    def mesh_shape(self) -> MeshShape:
        return mesh_shape(self.experiment, self.ranks.size)


def set_up_process(experiment: Experiment) -> Context:
    """Chooses the device, and joins torchrun's process group unless the user already has."""
    device = accelerator.for_trainer(experiment.device, int(os.environ.get("LOCAL_RANK", 0)))
    with memory.gc_paused():
        # This imports torch's compiler, as the first optimizer would with the collector running.
        torch.compiler.disable(lambda: None)
    if isinstance(experiment.compile, str):
        require_choice("compile", experiment.compile, torch.compiler.list_backends(exclude_tags=()))
    accelerator.make_current(device)
    if distributed.launched_by_torchrun() and not dist.is_initialized():
        store, rank, world_size = next(rendezvous("env://"))
        dist.init_process_group(
            dist.get_default_backend_for_device(device),
            store=meet(store, "training", rank, world_size, default_pg_timeout),
            rank=rank,
            world_size=world_size,
        )
        atexit.register(_leave_process_group, device)
    peers = dict(mesh_shape(experiment, distributed.world_size())).get(TENSOR_PARALLEL, 1)
    return job_context(device, experiment.seed, peers)


def note_ending(error: BaseException | None) -> None:
    """Takes what has ended a trainer, which its program may catch. All ranks stop at a signal."""
    if error and not isinstance(error, Interrupted):
        _has_failed.set()


def _leave_process_group(device: torch.device) -> None:
    """After a failure, the other ranks may be in a collective, and NCCL would wait for them.

    The process then simply exits, so that its launcher can end and restart the others.
    """
    has_failed = _has_failed.is_set() or hasattr(sys, "last_value")
    if dist.is_initialized() and (device.type == "cpu" or not has_failed):
        dist.destroy_process_group()


def with_epoch_length(experiment: Experiment, job: Context, ranks: Ranks) -> Experiment:
    """The experiment with its `epoch`, if it counts in those. A rank may have its own loader."""
    if not experiment.in_epochs:
        return experiment
    counts = ranks.exchange(ranks.together(lambda: batches_in_epoch(experiment, job)))
    require(
        len(set(counts)) == 1,
        f"The ranks' training data has from {min(counts)} to {max(counts)} batches, so their "
        "epochs would end at different steps. Use a Loader, which divides the data evenly, or "
        f"{experiment.advice_on_steps}.",
    )
    return epoch_length.with_epoch(experiment, counts[0])


@contextmanager
def numerics(threads: int, deterministic: bool) -> Iterator[None]:
    """Sets the thread count and choice of kernels, which affect results, within the block."""
    threads_before, benchmark_before = torch.get_num_threads(), torch.backends.cudnn.benchmark
    turn_on = deterministic and not torch.are_deterministic_algorithms_enabled()
    if threads != threads_before:
        torch.set_num_threads(threads)
    if turn_on:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        if threads != threads_before:
            torch.set_num_threads(threads_before)
        if turn_on:
            torch.use_deterministic_algorithms(False)
            torch.backends.cudnn.benchmark = benchmark_before
