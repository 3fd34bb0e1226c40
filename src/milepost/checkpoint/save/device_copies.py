"""Which GPU each of a snapshot's tensors is copied from, and the clones in its spare memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from milepost.device import accelerator
from milepost.device.cuda import CopyStream
from milepost.tensors import private, raw
from milepost.tensors.fingerprints import CheckedReader

_ALIGNMENT = 512


class DeviceCopy(NamedTuple):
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


class CopyStreams:
    """Holds one Checkpointer's stream for copies on each GPU that it has saved from."""

    def __init__(self) -> None:
        self._known: dict[int, CopyStream] = {}

    def of(self, tensors: Sequence[torch.Tensor]) -> list[CopyStream | None]:
        """None for a tensor that is copied with a plain, blocking call."""
        if accelerator.in_use() != "cuda":
            return [None] * len(tensors)
        indices = [tensor.get_device() if tensor.is_cuda else -1 for tensor in tensors]
        for index in set(indices) - {-1, *self._known}:
            self._known[index] = CopyStream(torch.device("cuda", index))
        return list(map(self._known.get, indices))

    @staticmethod
    def distinct(streams: Sequence[CopyStream | None]) -> list[CopyStream]:
        """Each of those from `of` once."""
        return list(filter(None, dict.fromkeys(streams)))

    def drain(self) -> None:
        """A save that failed early may have left copies on their way into the ring."""
        for stream in self._known.values():
            stream.drain()


def clones_that_fit(
    stream: CopyStream, tensors: dict[int, torch.Tensor]
) -> dict[int, torch.Tensor]:
    """Clones, in the device's spare memory, of as many as fit. The first ones have priority."""
    room, chosen = stream.spare_bytes(), {}
    for key, tensor in tensors.items():
        if 0 < _padded(tensor) <= room:
            chosen[key] = tensor
            room -= _padded(tensor)
    if not chosen:
        return {}
    try:
        block = stream.spare_block(sum(map(_padded, chosen.values())))
        return dict(zip(chosen, clones_in(block, list(chosen.values())), strict=True))
    except torch.OutOfMemoryError:
        return {}


def clones_in(block: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies them into a block of bytes. The GPU idles meanwhile, so this makes few calls."""
    clones: dict[int, torch.Tensor] = {}
    start = 0
    for dtype in {tensor.dtype for tensor in tensors}:
        alike = {index: tensor for index, tensor in enumerate(tensors) if tensor.dtype == dtype}
        typed = block.view(dtype)
        for index, tensor in alike.items():
            first = start // dtype.itemsize
            clones[index] = typed[first : first + tensor.numel()].view(tensor.shape)
            start += _padded(tensor)
        private.copy_each([clones[index] for index in alike], list(alike.values()))
    return [clones[index] for index in range(len(tensors))]


def _padded(tensor: torch.Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT
