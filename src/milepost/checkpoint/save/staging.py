"""The memory that snapshots are taken into. It is reused, since fresh pages cost most of a copy."""

import ctypes
import logging
import mmap
from contextlib import suppress

import torch

from milepost.checkpoint.format import chunks
from milepost.checkpoint.format.tensor_file import byte_count
from milepost.checkpoint.save.plan import SavePlan

logger = logging.getLogger(__name__)

_PORTABLE = 1
"""`cudaHostRegisterPortable`: pinned for every device."""


class Buffer:
    """Holds each file of a plan byte for byte, at an aligned address."""

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._plan: SavePlan | None = None
        self._pinned_by: torch.device | None = None
        self._pin_tried = self._touched = False
        self.targets: list[torch.Tensor] = []
        """A view for each of the plan's slots."""

    def arrange(self, plan: SavePlan) -> None:
        if plan is self._plan:
            return
        self._plan, self.targets = None, []
        if self._memory is None or len(self._memory) < plan.buffer_size:
            self.release()
            self._memory = chunks.allocate(plan.buffer_size)
            # A forked data worker would otherwise make every page copy-on-write.
            with suppress(AttributeError, OSError):
                self._memory.madvise(mmap.MADV_DONTFORK)
        for file in plan.files:
            self._memory[file.offset : file.offset + len(file.header)] = file.header
        with torch.inference_mode(False):
            raw = torch.frombuffer(self._memory, dtype=torch.uint8)
            for slot in plan.slots:
                dtype = plan.specs[slot.tensor].dtype
                data = raw[slot.offset : slot.offset + byte_count(dtype, slot.shape)]
                self.targets.append(data.view(getattr(torch, dtype)).view(slot.shape))
        self._plan = plan

    def view(self, offset: int, size: int) -> memoryview:
        assert self._memory is not None
        return memoryview(self._memory)[offset : offset + size]

    def touch(self) -> None:
        """Has the kernel supply the pages now. Holds no GIL."""
        if self._plan and self._memory and not self._touched:
            self._touched = True
            address = chunks.address_of(self._memory)
            for file in self._plan.files:
                skipped = len(file.header)
                ctypes.memset(address + file.offset + skipped, 0, file.size - skipped)

    def pin(self, device: torch.device) -> None:
        """Lets CUDA copy into the buffer without the host. Without it, copies merely block."""
        if not self._memory or self._pin_tried:
            return
        self._pin_tried = True
        address, size = chunks.address_of(self._memory), len(self._memory)
        with torch.cuda.device(device):
            if int(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE)) == 0:
                self._pinned_by = device
                return
            # CUDA reports the refusal again at the next kernel, which mustn't be the training's.
            with suppress(RuntimeError):
                torch.ones(1, device=device)
        logger.warning("CUDA refused to pin %s bytes, so saves will block longer.", f"{size:,}")

    def release(self) -> None:
        if self._memory and self._pinned_by:
            with torch.cuda.device(self._pinned_by):
                torch.cuda.cudart().cudaHostUnregister(chunks.address_of(self._memory))
        self._memory, self._plan, self.targets = None, None, []
        self._pinned_by, self._pin_tried, self._touched = None, False, False
