"""Memory for the chunks of a restore that a GPU can fetch directly, with no copy by the host."""

import mmap

import torch

from milepost.checkpoint.format.chunks import Scratch, address_of
from milepost.device import cuda


class PinnedScratch(Scratch):
    """Where CUDA refuses, the memory stays pageable, which is only slower."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._pinned: set[int] = set()

    def _allocate(self, size: int) -> mmap.mmap:
        memory = super()._allocate(size)
        if cuda.pin(address_of(memory), len(memory), self._device):
            self._pinned.add(address_of(memory))
        return memory

    def _free(self, memory: mmap.mmap) -> None:
        if (address := address_of(memory)) in self._pinned:
            self._pinned.remove(address)
            cuda.unpin(address, self._device)
