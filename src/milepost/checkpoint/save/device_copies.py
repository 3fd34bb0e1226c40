"""How a snapshot copies tensors off a CUDA GPU: on a stream of its own, or from clones.

A clone in the GPU's spare memory is made much faster than a copy to the host, and frees the
training to change the original at once. `device/cuda` has the streams, and decides what is spare.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import torch

from milepost.checkpoint.save.staging import AT_LEISURE
from milepost.device import accelerator
from milepost.device.cuda import CopyStream
from milepost.tensors import private, raw

_ALIGNMENT = 512
_LARGE = 1 << 20
"""From this size on, a tensor is worth a call of its own."""


def begin_copy(target: memoryview, source: torch.Tensor, start: int) -> None:
    """Queues a copy of a tensor's bytes from `start` to the host, on its GPU's current stream."""
    raw.copy_range(torch.frombuffer(target, dtype=torch.uint8), source, start, non_blocking=True)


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
    room = spare = stream.spare_bytes()
    chosen = {}
    for key, tensor in tensors.items():
        if 0 < (size := _padded(tensor)) <= room:
            chosen[key] = tensor
            room -= size
    if not chosen:
        return {}
    try:
        block = stream.spare_block(spare - room)
        return dict(zip(chosen, clones_in(block, list(chosen.values())), strict=True))
    except torch.OutOfMemoryError:
        return {}


@torch.no_grad()
def clones_in(block: torch.Tensor, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies the tensors into a block of bytes, and returns the views that hold them.

    The large ones go first, so that the GPU has work while the host prepares the many small ones.
    """
    typed = {dtype: block.view(dtype) for dtype in {tensor.dtype for tensor in tensors}}
    clones, start = list(tensors), 0
    small: dict[torch.dtype, list[int]] = defaultdict(list)
    for index in sorted(range(len(tensors)), key=lambda index: tensors[index].nbytes < _LARGE):
        tensor = tensors[index]
        first = start // tensor.itemsize
        clones[index] = typed[tensor.dtype][first : first + tensor.numel()].view(tensor.shape)
        start += _padded(tensor)
        # One call can't take two subclasses that know nothing of each other.
        if tensor.nbytes < _LARGE and type(tensor) is torch.Tensor:
            small[tensor.dtype].append(index)
        else:
            clones[index].copy_(tensor)
    for alike in small.values():
        private.copy_each([clones[index] for index in alike], [tensors[index] for index in alike])
    return clones


def _padded(tensor: torch.Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


def clones_by_urgency(
    tensors: list[torch.Tensor], streams: list[CopyStream | None], urgency: list[int]
) -> dict[int, torch.Tensor]:
    """Clones tensors into the GPUs' spare memory, the most urgent first. Returns them by slot."""
    pressing = [
        n for n in sorted(range(len(tensors)), key=urgency.__getitem__) if urgency[n] != AT_LEISURE
    ]
    clones: dict[int, torch.Tensor] = {}
    for stream in CopyStreams.distinct(streams):
        clones |= clones_that_fit(stream, {n: tensors[n] for n in pressing if streams[n] is stream})
    return clones
