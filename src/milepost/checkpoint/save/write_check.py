"""Proves that an overlapped copy holds the bytes that its tensors had when `save` was called.

PyTorch's version counters can't show that, since they miss a write through `.data` or by a kernel
that is called directly. A second look at the tensors can't either, since a write may have been
undone by then. So every byte is fingerprinted at once, and compared with what is really copied.
"""

from collections.abc import Collection, Sequence

import torch

from milepost.checkpoint.save.devices import Copy, Devices
from milepost.checkpoint.save.staging import Schedule, Stretch
from milepost.device.cuda import CopyStream
from milepost.process.threads import for_each
from milepost.tensors.fingerprints import CheckedReader, hash_of_memory, hash_of_range, threads_for


class WriteCheck:
    """Checks the `deferred` slots of one save. Creating it may raise `torch.OutOfMemoryError`.

    A GPU only queues the work. On a CPU the caller waits, about as long as for the copy itself.
    """

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        devices: Sequence[CopyStream | None],
        deferred: Collection[int],
        schedule: Schedule,
    ) -> None:
        self._readers: dict[CopyStream, dict[int, CheckedReader]] = {}
        self._flags: dict[CopyStream, torch.Tensor] = {}
        for device in Devices.distinct([devices[slot] for slot in deferred]):
            own = [slot for slot in deferred if devices[slot] is device]
            with torch.inference_mode(False):  # Another thread will write to the flags.
                flags = torch.zeros(len(own), dtype=torch.bool, device=tensors[own[0]].device)
                readers = [CheckedReader(tensors[s], f) for s, f in zip(own, flags, strict=True)]
            self._readers[device], self._flags[device] = dict(zip(own, readers, strict=True)), flags
        self._hashes: dict[Stretch, bytes] = {}
        self._changed: list[int] = []

        def note(stretch: Stretch) -> None:
            slot, start, size, _ = stretch
            self._hashes[stretch] = hash_of_range(tensors[slot], start, size)

        stretches = (stretch for _, job in schedule.later for stretch in job)
        on_host = [s for s in stretches if s.slot in deferred and not devices[s.slot]]
        for_each(on_host, note, threads_for(sum(s.size for s in on_host), len(on_host)))

    def reader(self, device: CopyStream, slot: int) -> CheckedReader | None:
        """What a device must copy this slot through, if it is deferred."""
        return self._readers.get(device, {}).get(slot)

    def compare(self, stretch: Stretch, address: int) -> None:
        """Looks at a stretch of a host tensor that has just been copied to `address`."""
        expected = self._hashes.get(stretch)
        if expected and hash_of_memory(address, stretch.size) != expected:
            self._changed.append(stretch.slot)

    def changed_slots(self) -> list[int]:
        """Those whose copy differs. Ask once all have been copied."""
        changed = list(self._changed)
        for device, readers in self._readers.items():
            flags = bytearray(len(readers))
            # They go by the copies' queue, so that this doesn't wait for the training's work.
            wait = device.queue([Copy(memoryview(flags), self._flags[device], 0).begin])
            wait()
            changed += [slot for slot, flag in zip(readers, flags, strict=True) if flag]
        return changed
