"""Memory for the chunks of a restore that a GPU can fetch directly, with no copy by the host."""

import mmap
from contextlib import suppress

import torch

from milepost.checkpoint.format.chunks import Scratch, address_of

_PORTABLE = 1
"""`cudaHostRegisterPortable`: pinned for every device."""


class PinnedScratch(Scratch):
    """Pins memory of its own, since torch's pinned memory needn't be aligned for direct I/O.

    Where CUDA refuses, the memory stays pageable, which is only slower.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._pinned: set[int] = set()

    def _allocate(self, size: int) -> mmap.mmap:
        memory = super()._allocate(size)
        address = address_of(memory)
        # Without the device, a reader's thread would open a context on GPU 0.
        with torch.cuda.device(self._device):
            if int(torch.cuda.cudart().cudaHostRegister(address, len(memory), _PORTABLE)) == 0:
                self._pinned.add(address)
            else:
                # CUDA reports the refusal again at this thread's next kernel.
                with suppress(RuntimeError):
                    torch.ones(1, device=self._device)
        return memory

    def _free(self, memory: mmap.mmap) -> None:
        if (address := address_of(memory)) in self._pinned:
            self._pinned.remove(address)
            with torch.cuda.device(self._device):
                torch.cuda.cudart().cudaHostUnregister(address)
