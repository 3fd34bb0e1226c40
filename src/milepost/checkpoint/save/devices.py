"""All that a snapshot asks of a GPU. The scheduling makes no CUDA call, so a CPU can test it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from milepost.checkpoint.save.staging import Buffer
from milepost.tensors import private, raw
from milepost.tensors.fingerprints import CheckedReader
from milepost.tensors.gpu import margin_of

SPARE_MEMORY_VARIABLE = "MILEPOST_GPU_SNAPSHOT"
_ALIGNMENT = 512

Wait = Callable[[], object]
"""Returns once some queued work is over."""


class Copy(NamedTuple):
    """Fills host memory with a tensor's bytes from `start`, through `reader` if there is one."""

    target: memoryview
    source: torch.Tensor
    start: int
    reader: CheckedReader | None = None

    def begin(self) -> None:
        """Queues the copy on the device's current stream."""
        target, source, start, reader = self
        if reader:
            source, start = reader.read(start, len(target)), 0
        memory = torch.frombuffer(target, dtype=torch.uint8)
        raw.copy_range(memory, source, start, non_blocking=True)


class Device(Protocol):
    """Has the training's queue of work, and a second one for copies to the host."""

    def spare_bytes(self) -> int:
        """How much memory a save may take, with no risk to the training."""

    def set_aside(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Clones them in the training's queue. May raise `torch.OutOfMemoryError`."""

    def begin(self, buffer: Buffer) -> None:
        """Later copies into this buffer wait for what the training has queued so far."""

    def queue(self, copies: Sequence[Copy]) -> Wait: ...

    def hold_training(self) -> None:
        """What the training queues next waits for the copies so far. The host doesn't wait."""

    def drain(self) -> None:
        """Returns once every queued copy is over."""


class Devices:
    """One Checkpointer's."""

    def __init__(self) -> None:
        self._known: dict[int, Device] = {}

    def of(self, tensors: Sequence[torch.Tensor]) -> list[Device | None]:
        """None for a tensor that is copied with a plain, blocking call."""
        if not torch.cuda.is_initialized():
            return [None] * len(tensors)
        indices = [tensor.get_device() if tensor.is_cuda else -1 for tensor in tensors]
        for index in set(indices) - {-1, *self._known}:
            self._known[index] = _Cuda(torch.device("cuda", index))
        return list(map(self._known.get, indices))

    @staticmethod
    def distinct(devices: Sequence[Device | None]) -> list[Device]:
        """Each of those from `of` once."""
        return list(filter(None, dict.fromkeys(devices)))

    def drain(self) -> None:
        """A save that failed early may have left copies on their way into the ring."""
        for device in self._known.values():
            device.drain()


def clones_that_fit(device: Device, tensors: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
    """Clones, in the device's spare memory, of as many as fit. The first ones have priority."""
    room, chosen = device.spare_bytes(), {}
    for key, tensor in tensors.items():
        if 0 < _padded(tensor) <= room:
            chosen[key] = tensor
            room -= _padded(tensor)
    try:
        clones = device.set_aside(list(chosen.values())) if chosen else []
    except torch.OutOfMemoryError:
        return {}
    return dict(zip(chosen, clones, strict=True))


def clones_in(block: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies them into a block of bytes. The GPU idles meanwhile, so this makes few calls."""
    clones: dict[int, torch.Tensor] = {}
    start = 0
    for dtype in {tensor.dtype for tensor in tensors}:
        alike = {place: tensor for place, tensor in enumerate(tensors) if tensor.dtype == dtype}
        typed = block.view(dtype)
        for place, tensor in alike.items():
            first = start // dtype.itemsize
            clones[place] = typed[first : first + tensor.numel()].view(tensor.shape)
            start += _padded(tensor)
        private.copy_each([clones[place] for place in alike], list(alike.values()))
    return [clones[place] for place in range(len(tensors))]


def room_beside_training(
    *, free: int, allowed: int, reserved: int, peak: int, cached: int = 0
) -> int:
    """What is left once the training is back at its peak, less a margin.

    `free` is the driver's figure, and `allowed` the most that this process may reserve. `cached`
    is an earlier save's block, which `reserved` and `peak` include, and which is reused only whole.
    """
    capacity = min(free + reserved, allowed) - margin_of(allowed)
    return max(0, capacity - peak, cached if reserved <= capacity else 0)


def _padded(tensor: torch.Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


class _Cuda:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._side = torch.cuda.Stream(device)
        self._block_size = self._frees = 0
        self._block: Callable[[], object] = lambda: None

    def spare_bytes(self) -> int:
        if os.environ.get(SPARE_MEMORY_VARIABLE) != "1":
            return 0
        statistics = torch.cuda.memory_stats(self._device)
        free, total = torch.cuda.mem_get_info(self._device)
        # The last save's block stays in torch's cache until the training runs short of memory.
        is_cached = self._block() is None and statistics.get("num_device_free") == self._frees
        is_cached &= torch.cuda.get_allocator_backend() == "native"
        return room_beside_training(
            free=free,
            allowed=int(total * torch.cuda.get_per_process_memory_fraction(self._device)),
            reserved=statistics["reserved_bytes.all.current"],
            peak=statistics["reserved_bytes.all.peak"],
            cached=self._block_size if is_cached else 0,
        )

    def set_aside(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        size = sum(map(_padded, tensors))
        # torch's cache is by stream, so the training's own tensors never split this block.
        with torch.cuda.stream(self._side):
            block = torch.empty(size, dtype=torch.uint8, device=self._device)
        self.hold_training()  # In deterministic mode, `empty` has queued a fill.
        clones = clones_in(block, tensors)
        self._block, self._block_size = weakref.ref(block.untyped_storage()), size
        self._frees = torch.cuda.memory_stats(self._device).get("num_device_free", -1)
        return clones

    def begin(self, buffer: Buffer) -> None:
        buffer.pin(self._device)
        self._side.wait_stream(torch.cuda.current_stream(self._device))

    def queue(self, copies: Sequence[Copy]) -> Wait:
        # The device is set too, or another thread would open a context on GPU 0.
        with torch.cuda.device(self._device), torch.cuda.stream(self._side):
            for copy in copies:
                copy.begin()
            done = torch.cuda.Event(blocking=True)  # A waiting thread sleeps rather than spins.
            done.record(self._side)

        def wait() -> None:
            with torch.cuda.device(self._device):
                done.synchronize()

        return wait

    def hold_training(self) -> None:
        torch.cuda.current_stream(self._device).wait_stream(self._side)

    def drain(self) -> None:
        with torch.cuda.device(self._device):
            self._side.synchronize()
