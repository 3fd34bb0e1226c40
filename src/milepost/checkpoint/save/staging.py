"""The host memory that a save passes through, and the order in which its chunks do.

A *chunk* is a range of a file that is hashed and written as one, and lies in memory byte for byte.
The memory is a ring. Where it is smaller than the save, a chunk waits until those that were in its
place have been written. It is reused between saves, since fresh pages cost most of a copy.
"""

import ctypes
import mmap
import os
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from milepost.checkpoint.format import chunks
from milepost.checkpoint.format.tensor_file import aligned
from milepost.checkpoint.save.plan import FileLayout, Slot
from milepost.device import cuda
from milepost.log import Logger
from milepost.runtime.memory import available_bytes
from milepost.storage import ALIGNMENT

logger = Logger(__name__)

AT_ONCE, BEFORE_STEP, AT_LEISURE = range(3)
"""When a tensor must be copied: before `save` returns, before the optimizer's step, or whenever."""

_SPARE_SHARE = 2 / 3
"""How much of a rank's share of the available memory the ring may take."""
_RANKS_ON_A_MACHINE = 8
"""How many ranks are assumed to share the memory, where the launcher doesn't say."""


class Segment(NamedTuple):
    """The bytes of one slot's tensor that lie in one chunk."""

    slot: int
    start: int
    """Where it starts in the tensor's bytes."""
    size: int
    offset: int
    """Where it starts in the chunk."""


Job = tuple[int, list[Segment]]
"""A chunk's index in the schedule, and those of its segments that are copied together."""


class Chunk(NamedTuple):
    """`size` bytes of a file from `start`, with the segments of tensors that fill them."""

    file: FileLayout
    start: int
    size: int
    segments: list[Segment]

    def put_header(self, memory: memoryview) -> None:
        """Writes to the chunk's memory whatever part of the file's header lies in it."""
        header = self.file.header[self.start : self.start + self.size]
        memory[: len(header)] = header


def chunks_of(file: FileLayout, slots: Sequence[Slot], chunk_size: int) -> Iterator[Chunk]:
    """Cuts a file into chunks, in order. `slots` are all those of the plan."""
    starts = range(0, file.size, chunk_size)
    held: list[list[Segment]] = [[] for _ in starts]
    for number in file.slots:
        slot, done = slots[number], 0
        while done < slot.size:
            index, offset = divmod(slot.offset + done, chunk_size)
            size = min(slot.size - done, chunk_size - offset)
            held[index].append(Segment(number, done, size, offset))
            done += size
    for start, segments in zip(starts, held, strict=True):
        yield Chunk(file, start, min(chunk_size, file.size - start), segments)


def joined(segments: Sequence[Segment], may_join: Callable[[int], bool]) -> list[Segment]:
    """Makes one of the segments that touch, if `may_join` says so for their slot.

    Their offsets must all count from one place, such as the start of the ring.
    """
    result: list[Segment] = []
    end = None
    for segment in segments:
        slot, start, size, offset = segment
        if end == (slot, start, offset) and may_join(slot):
            result[-1] = result[-1]._replace(size=result[-1].size + size)
        else:
            result.append(segment)
        end = slot, start + size, offset + size
    return result


class CopySchedule:
    """A save's chunks in the order of their urgency, each with its offset in the ring.

    `urgency` has a level for each slot, such as `AT_ONCE`. `ring_for` is given the bytes that all
    chunks take and the least that will do, and returns the ring's size.
    """

    def __init__(
        self, unordered: list[Chunk], urgency: Sequence[int], ring_for: Callable[[int, int], int]
    ) -> None:
        levels = [
            min((urgency[segment.slot] for segment in chunk.segments), default=AT_LEISURE)
            for chunk in unordered
        ]
        self.chunks = [unordered[i] for i in sorted(range(len(levels)), key=levels.__getitem__)]
        self.due_at_once = levels.count(AT_ONCE)
        """How many chunks, from the first, must be copied before `save` returns."""
        self.due_before_step = self.due_at_once + levels.count(BEFORE_STEP)
        """How many chunks, from the first, must be copied before the optimizer's step."""
        sizes = [aligned(chunk.size) for chunk in self.chunks]
        self.largest_chunk = max(sizes, default=ALIGNMENT)
        self.needs = sum(sizes), min(sum(sizes), 2 * self.largest_chunk)
        self.ring_size = ring_for(*self.needs)
        self.offsets: list[int] = []
        self.waits_for: list[int] = []
        """For each chunk, how many must have been written before its place is free."""
        self._place(sizes)
        self.now: list[Job] = []
        """By chunk, the segments that are due at once and have room. `later` has the rest."""
        self.later: list[Job] = []
        for index, chunk in enumerate(self.chunks):
            rest = chunk.segments
            if index < self.due_at_once and not self.waits_for[index]:
                self.now.append((index, [s for s in rest if urgency[s.slot] == AT_ONCE]))
                rest = [s for s in rest if urgency[s.slot] != AT_ONCE]
            if rest:
                self.later.append((index, rest))
        self.bytes_now = sum(segment.size for _, job in self.now for segment in job)
        self.segments_now = sum(len(job) for _, job in self.now)

    def _place(self, sizes: list[int]) -> None:
        """Positions count on from lap to lap, and no chunk lies across the ring's end."""
        ring, position = self.ring_size, 0
        positions: list[int] = []
        for size in sizes:
            if position % ring + size > ring:
                position += -position % ring
            self.offsets.append(position % ring)
            self.waits_for.append(bisect_left(positions, position + size - ring))
            positions.append(position)
            position += size


class StagingBuffer:
    """The ring's memory: aligned, of at most `limit` bytes, and at most what can be spared."""

    def __init__(self, limit: int | None = None, world_size: int = 1) -> None:
        self.size = self.address = 0
        self._limit = limit
        self.sibling: StagingBuffer | None = None
        """Another ring that counts towards the same limit."""
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", _RANKS_ON_A_MACHINE))
        self._neighbours = min(world_size, neighbours)
        self._memory: mmap.mmap | None = None
        self._pin: cuda.Pin | None = None
        self._touched = False

    def reserve(self, wanted: int, least: int) -> int:
        """Makes room for `wanted` bytes if it can, and always for `least`. Returns its new size.

        The memory that it has stays if its size is near enough. Otherwise its contents are lost.
        """
        taken = self.sibling.size if self.sibling else 0
        allowed = min(wanted, self._limit - taken if self._limit else wanted)
        size = allowed = max(least, allowed - allowed % ALIGNMENT, ALIGNMENT)
        if allowed <= self.size <= 4 * allowed:
            return self.size
        if (available := available_bytes()) is not None:
            spare = int(_SPARE_SHARE * (self.size + available / self._neighbours))
            size = max(least, min(allowed, spare - spare % ALIGNMENT), ALIGNMENT)
        # What is spare varies a little from save to save, which isn't worth fresh pages.
        is_close = least <= self.size and 0.8 * size <= self.size <= 1.25 * size
        if size == allowed or not is_close:
            self._allocate(size)
        return self.size

    def release_if_scarce(self) -> None:
        """Frees a large buffer if the machine is short of memory. The next save reserves less."""
        available = available_bytes() if self.size > 64 << 20 else None
        if available is not None and available / self._neighbours < self.size / 8:
            self.release()

    def view(self, offset: int, size: int) -> memoryview:
        """Returns a writable view of this range of the reserved memory."""
        assert self._memory is not None
        return memoryview(self._memory)[offset : offset + size]

    def touch(self) -> None:
        """Has the kernel supply the pages now, and not during a save. It doesn't hold the GIL."""
        if self._memory and not self._touched:
            self._touched = True
            ctypes.memset(self.address, 0, self.size)

    def pin(self, device: torch.device) -> None:
        """Page-locks the memory. Otherwise copies from a GPU hold the thread that queues them."""
        if not self._memory or self._pin:
            return
        self._pin = cuda.Pin(self._memory, device)
        if self._pin.is_refused:
            logger.trouble("CUDA refused to pin %s bytes, so saves will block.", f"{self.size:,}")

    def release(self) -> None:
        """Unpins and frees the memory. `reserve` may allocate it again."""
        if self._pin:
            self._pin.close()
        self._memory, self.size, self.address = None, 0, 0
        self._pin, self._touched = None, False

    def _allocate(self, size: int) -> None:
        self.release()
        self._memory = chunks.allocate(size)
        self.size, self.address = size, chunks.address_of(self._memory)
        # A forked data worker would otherwise make every page copy-on-write.
        with suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_DONTFORK)
