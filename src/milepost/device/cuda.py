"""What only CUDA has, and `torch.accelerator` lacks.

Saves and restores pin memory in place, and copy on a `CopyStream`, with waits that sleep. A sidecar
limits its share of a GPU through `SoleGpu`. CUDA graphs and cuDNN's dropout need care too.
"""

import functools
import mmap
import os
import subprocess
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

SPARE_MEMORY_VARIABLE = "MILEPOST_GPU_SNAPSHOT"

_PORTABLE = 1
"""`cudaHostRegisterPortable`: pinned for every device."""
_LEAST_PREFETCHED_BYTES = 1 << 20
"""A smaller copy is over sooner than a change of streams."""
_LEAST_MARGIN = 2 << 30
_QUERY = "--query-gpu=index,uuid,name,memory.free,memory.total,compute_mode"

Wait = Callable[[], object]
"""Returns once some queued work is over."""

_still_pinned: dict[int, torch.Tensor] = {}
"""By address, memory that couldn't be unpinned, and so must never be unmapped."""


class Pin:
    """Pins host memory in place, so that CUDA copies it by itself, until this is closed or dropped.

    It keeps the memory mapped for as long. CUDA knows pinned memory by its address, so copies to
    whatever was mapped there next would silently land in the old pages. torch's own pinned memory
    wouldn't do, since it needn't be aligned for direct I/O.
    """

    def __init__(self, memory: mmap.mmap, device: torch.device) -> None:
        block = torch.frombuffer(memory, dtype=torch.uint8)
        register = torch.cuda.cudart().cudaHostRegister
        arguments = block.data_ptr(), len(block), _PORTABLE
        # This comes first, since pinning is slow, and a signal's handler may raise as it ends.
        self._unpin = weakref.finalize(self, _unpin, block, device, os.getpid())
        self._unpin.atexit = False
        self.is_refused = not _succeeds(partial(register, *arguments), device)
        if self.is_refused:
            self._unpin.detach()

    def close(self) -> None:
        """Unpins the memory. Call it once no copy is using it."""
        self._unpin()


def _unpin(block: torch.Tensor, device: torch.device, owner: int) -> None:
    _still_pinned[address := block.data_ptr()] = block
    if os.getpid() != owner:  # A forked worker mustn't call CUDA.
        return
    if _succeeds(partial(torch.cuda.cudart().cudaHostUnregister, address), device):
        del _still_pinned[address]


def _succeeds(call: Callable[[], Any], device: torch.device) -> bool:
    with torch.cuda.device(device):  # Without this, a new thread would open a context on GPU 0.
        if int(call()) == 0:
            return True
        # CUDA reports the refusal again at the next kernel, which mustn't be the training's.
        with suppress(RuntimeError):
            torch.ones(1, device=device)
    return False


def fetch(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Queues a copy to the host. The function that it returns waits for that, on any thread."""
    copy = tensor.to("cpu", non_blocking=True)
    wait = _wait_for(torch.cuda.current_stream(tensor.device))

    def result() -> torch.Tensor:
        wait()
        return copy

    return result


def prefetch(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Queues a pinned tensor's copy, which runs beside the work that the GPU still has to do.

    The host is ahead of the GPU, so a batch arrives during the step before its own. What the
    current stream queues next waits for it.
    """
    if tensor.nbytes < _LEAST_PREFETCHED_BYTES or tensor.requires_grad or is_capturing():
        return tensor.to(device, non_blocking=True)
    training = torch.cuda.current_stream(device)
    with torch.cuda.stream(side := _prefetching_stream(training.device)):
        copy = tensor.to(device, non_blocking=True)
    training.wait_stream(side)
    copy.record_stream(training)  # Or the next batch could get its memory too early.
    return copy


@functools.cache
def _prefetching_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _wait_for(stream: torch.cuda.Stream) -> Wait:
    """Returns a function that waits for the work that is in the stream now."""
    done = torch.cuda.Event(blocking=True)  # A waiting thread sleeps rather than spins.
    done.record(stream)

    def wait() -> None:
        with torch.cuda.device(stream.device):
            done.synchronize()

    return wait


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def resumable_rnn_dropout(model: nn.Module) -> ExitStack:
    """Under deterministic algorithms, has each RNN's dropout depend on torch's generator alone.

    cuDNN keeps a state of its own for that, which can't be read. It seeds the state from the
    generator whenever that has been set, as by a resume. So the generator is set before each call,
    until the result is closed.
    """
    hooks = ExitStack()
    for module in model.modules() if torch.are_deterministic_algorithms_enabled() else ():
        if isinstance(module, nn.RNNBase) and module.dropout and next(module.parameters()).is_cuda:
            hooks.enter_context(module.register_forward_pre_hook(_reseed_dropout))
    return hooks


def _reseed_dropout(module: nn.Module, _inputs: object) -> None:
    device = next(module.parameters()).device
    if module.training and device.type == "cuda" and not is_capturing():
        torch.cuda.set_rng_state(torch.cuda.get_rng_state(device), device)


class CopyStream:
    """A second stream on one GPU, for a save's copies. "The training" is the current stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._side = torch.cuda.Stream(device)
        self._block_size = self._peak = 0
        self._frees = _statistics_of(device).get("num_device_free")
        """How often torch had given memory back to the driver, at the last save."""
        self._block: Callable[[], object] = lambda: None

    def follow_training(self) -> None:
        """Makes later copies wait for what the training has queued so far, but not the host."""
        self._side.wait_stream(torch.cuda.current_stream(self.device))

    def queue(self, copies: Iterable[Callable[[], None]]) -> Wait:
        """Calls each function with this stream current, and returns a wait for what they queued."""
        # The device is set too, or another thread would open a context on GPU 0.
        with torch.cuda.device(self.device), torch.cuda.stream(self._side):
            for copy in copies:
                copy()
            return _wait_for(self._side)

    def hold_training(self) -> None:
        """Makes what the training queues next wait for the copies so far, but not the host."""
        torch.cuda.current_stream(self.device).wait_stream(self._side)

    def drain(self) -> None:
        """Returns once every queued copy is over."""
        with torch.cuda.device(self.device):
            self._side.synchronize()

    def spare_bytes(self) -> int:
        """Returns how much of the GPU's memory a save may take, with no risk to the training.

        Ask once for each save, after a step. It is none if `MILEPOST_GPU_SNAPSHOT` is 0, and if
        torch's cache has been emptied since the last save: that script is short of memory, or has
        other uses for it, and it may have reset the peak too.
        """
        is_wanted = os.environ.get(SPARE_MEMORY_VARIABLE) != "0"
        if not (is_wanted and (statistics := _statistics_of(self.device))):
            return 0
        self._peak = max(self._peak, statistics["reserved_bytes.all.peak"])
        earlier, self._frees = self._frees, statistics["num_device_free"]
        if earlier != self._frees:
            self._block_size = 0
            return 0
        free, total = torch.cuda.mem_get_info(self.device)
        return room_beside_training(
            free=free,
            allowed=int(total * torch.cuda.get_per_process_memory_fraction(self.device)),
            reserved=statistics["reserved_bytes.all.current"],
            peak=self._peak,
            # The last save's block stays in torch's cache until the training runs short of memory.
            cached=self._block_size if self._block() is None else 0,
        )

    def spare_block(self, size: int) -> torch.Tensor:
        """Allocates `size` bytes, which the training's stream fills with a snapshot.

        It may raise `torch.OutOfMemoryError`.
        """
        # torch's cache is by stream, so the training's own tensors never split this block.
        with torch.cuda.stream(self._side):
            block = torch.empty(size, dtype=torch.uint8, device=self.device)
        self.hold_training()  # In deterministic mode, `empty` has queued a fill.
        self._block, self._block_size = weakref.ref(block.untyped_storage()), size
        return block


def _statistics_of(device: torch.device) -> dict[str, int]:
    """They are empty unless the allocator is torch's own. Others keep few statistics, or none."""
    return torch.cuda.memory_stats(device) if torch.cuda.get_allocator_backend() == "native" else {}


def room_beside_training(
    *, free: int, allowed: int, reserved: int, peak: int, cached: int = 0
) -> int:
    """Returns the bytes that are left once the training is back at its peak, less a margin.

    `free` is the driver's figure, and `allowed` the most that this process may reserve. `cached` is
    an earlier save's block, which `reserved` and `peak` include, and which is reused only whole.
    """
    capacity = min(free + reserved, allowed) - margin_of(allowed)
    return max(0, capacity - peak, cached if reserved <= capacity else 0)


def margin_of(capacity: int) -> int:
    """Returns the bytes to leave free for needs that the training hasn't shown yet.

    Its longest batch, for one, may still be to come.
    """
    return max(_LEAST_MARGIN, capacity // 10)


class Memory(NamedTuple):
    """A GPU's free and total memory, in bytes."""

    free: int
    total: int


class SoleGpu:
    """A machine's only GPU, of which this process may take a limited share."""

    device = torch.device("cuda", 0)

    def __init__(self) -> None:
        self._earlier_limit: float | None = None

    def is_candidate(self) -> bool:
        """Whether there is exactly one GPU, and nothing in this process is using its memory.

        A limit is for the whole process, so it would also bind any such user.
        """
        return torch.cuda.device_count() == 1 and not torch.cuda.memory_reserved(0)

    def memory(self) -> Memory | None:
        """Returns the GPU's memory as nvidia-smi shows it, or None if it can't tell.

        Asking CUDA would open a context, which takes memory that the trainer may need.
        """
        command = ["nvidia-smi", _QUERY, "--format=csv,noheader,nounits"]
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            table = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
            return memory_in(table.stdout, os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        return None

    def limit_memory(self, fraction: float) -> None:
        """Limits this process to a fraction of the GPU's memory. A lower limit stays in force."""
        self._earlier_limit = torch.cuda.get_per_process_memory_fraction(0)
        torch.cuda.set_per_process_memory_fraction(min(fraction, self._earlier_limit), 0)

    def lift_limit(self) -> None:
        """Undoes `limit_memory`, and returns torch's cached memory to the driver."""
        limit, self._earlier_limit = self._earlier_limit, None
        if limit is not None:
            with suppress(RuntimeError):  # After some errors, every CUDA call fails.
                torch.cuda.set_per_process_memory_fraction(limit, 0)
                torch.cuda.empty_cache()


def memory_in(table: str, visible: str) -> Memory | None:
    """Finds a GPU's memory in nvidia-smi's `table`. `visible` is `CUDA_VISIBLE_DEVICES`.

    Returns None if it isn't certain which GPU is meant, or if that takes one process only.
    """
    rows = [[cell.strip() for cell in line.split(",")] for line in table.splitlines()]
    # CUDA numbers cards as nvidia-smi does only if they are all of one kind.
    are_alike = len({name for _, _, name, *_ in rows}) == 1
    for index, uuid, _, free, total, mode in rows:
        is_named = visible.startswith("GPU-") and uuid.startswith(visible)
        is_meant = is_named or len(rows) == 1 or (are_alike and visible == index)
        if is_meant and mode == "Default" and not visible.startswith("MIG-"):
            return Memory(int(free) << 20, int(total) << 20)
    return None
