"""How a snapshot copies tensors off a CUDA GPU: on a stream of its own, or from clones.

A clone in the GPU's spare memory is made much faster than a copy to the host, and frees the
training to change the original at once. `device/cuda` has the streams, and decides what is spare.
"""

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
    """A copy of a tensor's bytes from `start` into host memory, through `reader` if given."""

    target: memoryview
    source: torch.Tensor
    start: int
    reader: CheckedReader | None = None

    def begin(self) -> None:
        """Queues the copy on the GPU's current stream."""
        target, source, start, reader = self
        if reader:
            source, start = reader.read(start, len(target)), 0
        memory = torch.frombuffer(target, dtype=torch.uint8)
        raw.copy_range(memory, source, start, non_blocking=True)


class CopyStreams:
    """One writer's streams for copies, with one for each GPU that it has saved from."""

    def __init__(self) -> None:
        self._known: dict[int, CopyStream] = {}

    def of(self, tensors: Sequence[torch.Tensor]) -> list[CopyStream | None]:
        """Returns each tensor's stream, or None for one that is copied by a blocking call."""
        if accelerator.in_use() != "cuda":
            return [None] * len(tensors)
        indices = [tensor.get_device() if tensor.is_cuda else -1 for tensor in tensors]
        for index in set(indices) - {-1, *self._known}:
            self._known[index] = CopyStream(torch.device("cuda", index))
        return list(map(self._known.get, indices))

    @staticmethod
    def distinct(streams: Sequence[CopyStream | None]) -> list[CopyStream]:
        """Returns each stream in a result of `of` once."""
        return list(filter(None, dict.fromkeys(streams)))

    def drain(self) -> None:
        """Waits for all queued copies, which a failed save may have left on their way."""
        for stream in self._known.values():
            stream.drain()


def clones_that_fit(
    stream: CopyStream, tensors: dict[int, torch.Tensor]
) -> dict[int, torch.Tensor]:
    """Clones as many tensors as fit in the GPU's spare memory, and returns them by their keys.

    The first ones have priority.
    """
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
    """Copies the tensors into a block of bytes, and returns the views that hold them.

    The GPU idles meanwhile, so this makes few calls.
    """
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
