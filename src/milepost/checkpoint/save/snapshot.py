"""Moves one save's tensors into the ring, and hands each chunk to the writer as it arrives.

The loop copies what is due at once. A thread copies the rest, behind the next forward and backward
pass, and a second one joins in whenever the loop has to wait. The loop calls `holding` and
`settle`, and the writer `filling`, `chunk` and `confirm`.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from milepost.checkpoint.format.tensor_file import aligned
from milepost.checkpoint.save.device_copies import CopyStreams, begin_copy
from milepost.checkpoint.save.overlap import WriteCheck
from milepost.checkpoint.save.staging import CopySchedule, Job, Segment, StagingBuffer, joined
from milepost.device.cuda import CopyStream, Wait
from milepost.errors import OvertakenError, SaveError
from milepost.runtime.threads import WaitableThread, for_each
from milepost.tensors import raw
from milepost.tensors.fingerprints import threads_for

_BATCH_BYTES = 64 << 20
"""How much is queued on a GPU at once. The bus takes a chunk faster than Python can queue one."""
_URGENT_BATCH_BYTES = 512 << 20
"""Where the training has to wait for the copies, the bus must stand idle less often."""


class Sources(NamedTuple):
    """The tensors that a snapshot copies, and how."""

    tensors: list[torch.Tensor]
    """The tensor of each of the plan's slots."""
    streams: list[CopyStream | None]
    """Each slot's stream, or None for a blocking copy."""
    deferred: dict[int, str]
    """By slot, the ids of the tensors that mustn't change until `settle`."""


class Snapshot:
    """The copy of one save's tensors in the ring, whole or still under way.

    Creating it copies, or queues on a GPU, all that is due at once and has room. That may raise
    `torch.OutOfMemoryError`, where a GPU has no memory for the check of deferred copies.
    """

    def __init__(self, sources: Sources, schedule: CopySchedule, buffer: StagingBuffer) -> None:
        self.schedule = schedule
        self._sources, self._buffer = sources, buffer
        self._streams = CopyStreams.distinct(sources.streams)
        self._jobs = deque(schedule.later)
        self._unfilled = deque(index for index, _ in schedule.later)
        self._arrivals: dict[int, list[Wait]] = defaultdict(list)
        """By chunk, the waits for its copies from GPUs."""
        self._written = 0
        """How many chunks, from the first, have all been written."""
        self._written_early: set[int] = set()
        self._has_copier = self._is_over = self.was_interrupted = False
        self._changed = threading.Condition()
        self._failure: BaseException | None = None
        for stream in self._streams:
            buffer.pin(stream.device)
            stream.follow_training()
        threads = 1 if self._streams else threads_for(schedule.bytes_now, schedule.segments_now)
        now, batch = schedule.now, self._chunks_per_batch(0)
        for_each([now[at : at + batch] for at in range(0, len(now), batch)], self._copy, threads)
        self._check = WriteCheck(*sources, schedule)  # A GPU does this beside those copies.
        self._hold_training()

    @property
    def is_deferred(self) -> bool:
        """Whether some copies run on after `save` returns, so that the loop must call `settle`."""
        return bool(self._sources.deferred)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Holds the loop at the block's end, until all that is due at once has been copied.

        The loop starts the writer in the block. The wait takes time only where the ring is too
        small for what is due. An exception meanwhile fails the save, and sets `was_interrupted`.
        """
        if self.schedule.due_at_once == len(self.schedule.now):
            yield
            return
        try:
            yield
            self._wait_for(lambda: self._copy_until(self.schedule.due_at_once))
        except BaseException as error:  # The loop may now change what hasn't been copied.
            self.was_interrupted = True
            self._cut_short(error)
            raise

    def settle(self) -> None:
        """Finishes the deferred copies, before the loop writes to those tensors."""
        if not self._is_over:
            self._wait_for(lambda: self._copy_until(self.schedule.due_before_step))

    @contextmanager
    def filling(self) -> Iterator[None]:
        """Copies the rest in the background, while the writer is in the block and no longer."""
        copier = WaitableThread(self.complete, "milepost-copy") if self._jobs else None
        try:
            self._has_copier = copier is not None and copier.start()
            yield
        except BaseException as error:
            self._fail(error)
            raise
        finally:
            if copier:
                copier.wait()
            for stream in self._streams:  # Until then, they use the sources and the ring.
                stream.drain()
            self._is_over = True

    def complete(self) -> None:
        """Copies all that is left, and drops the sources. `chunk` and `confirm` raise a failure."""
        self._copy_until(len(self.schedule.chunks), paced=True)
        # Clones would hold a GPU's memory until the disk has caught up. torch lets no other stream
        # have it before the queued copies are over.
        self._sources = self._sources._replace(tensors=[])

    @contextmanager
    def chunk(self, index: int) -> Iterator[memoryview]:
        """Lends a chunk once it is whole, padded to an aligned size. Ask for them in order."""
        schedule = self.schedule
        try:
            if not self._has_copier:
                self._fill(index + 1)
            with self._changed:
                self._changed.wait_for(lambda: self._failure or self._is_ready(index))
            if self._failure:
                raise self._failure
            for wait in self._arrivals.get(index, ()):
                wait()
            chunk = schedule.chunks[index]
            memory = self._buffer.view(schedule.offsets[index], aligned(chunk.size))
            chunk.put_header(memory)
            self._check.add_chunk(chunk.segments, memory)
            yield memory
        except BaseException as error:
            self._fail(error)  # Other threads may be waiting for this chunk's place in the ring.
            raise
        with self._changed:
            self._written_early.add(index)
            while self._written in self._written_early:
                self._written_early.remove(self._written)
                self._written += 1
            self._changed.notify_all()

    def confirm(self) -> None:
        """Raises the copy's failure, if any. Call it once every chunk has been written.

        That is OvertakenError if a tensor changed before its copy, since the files would mix two
        steps.
        """
        if self._failure:
            raise self._failure
        if changed := self._check.changed_slots():
            raise OvertakenError(
                f"{self._sources.deferred[min(changed)]} was written outside the optimizer's step "
                "while it was being saved, so the checkpoint would have mixed two steps. Use a "
                'lower overlap ("optimizer" or "none"), or call finish_copy() before such a write.'
            )

    def _wait_for(self, work: Callable[[], None]) -> None:
        """Has another thread do the work, and waits for it.

        A signal's handler runs on the loop's thread, and may wait for the writer. So that thread
        mustn't hold a chunk or a lock that the writer needs.
        """
        helper = WaitableThread(work, "milepost-copy")
        if not helper.start():
            work()
        helper.wait()
        self._hold_training()

    def _copy_until(self, end: int, *, paced: bool = False) -> None:
        try:
            self._fill(end, paced=paced)
        except Exception as error:
            self._cut_short(error)

    def _fill(self, end: int, *, paced: bool = False) -> None:
        """Returns once the first `end` chunks are copied or queued, or the save has failed.

        With `paced`, a GPU's queue runs empty after each batch. The training's own small copies,
        such as for `loss.item()`, get the bus only then.
        """
        while jobs := self._next_jobs(end):
            waits = self._copy(jobs)
            with self._changed:
                for index, _ in jobs:
                    self._unfilled.remove(index)
                self._changed.notify_all()
            for wait in waits if paced else ():
                wait()
        with self._changed:
            self._changed.wait_for(lambda: self._failure or self._is_filled(end))

    def _next_jobs(self, end: int) -> list[Job]:
        taken: list[Job] = []
        with self._changed:
            while not self._failure and self._jobs and self._jobs[0][0] < end:
                index = self._jobs[0][0]
                if len(taken) < self._chunks_per_batch(index) and self._has_room(index):
                    taken.append(self._jobs.popleft())
                elif taken:
                    break
                else:
                    self._changed.wait()
        return taken

    def _chunks_per_batch(self, index: int) -> int:
        """Returns how many chunks are copied together, at this place in the schedule."""
        size = _URGENT_BATCH_BYTES if index < self.schedule.due_before_step else _BATCH_BYTES
        return max(1, size // self.schedule.largest_chunk) if self._streams else 1

    def _copy(self, jobs: Sequence[Job]) -> list[Wait]:
        """Copies from the host, and queues the copies from GPUs, whose waits it returns."""
        tensors, streams, _ = self._sources
        queued: dict[CopyStream, list[Segment]] = defaultdict(list)
        for index, segments in jobs:
            first = self.schedule.offsets[index]
            address = self._buffer.address + first
            for slot, start, size, offset in segments:
                if stream := streams[slot]:
                    queued[stream].append(Segment(slot, start, size, first + offset))
                else:
                    raw.copy_to_host(address + offset, tensors[slot], start, size)
        waits = [self._queue(stream, segments, tensors) for stream, segments in queued.items()]
        for index, _ in jobs if waits else ():
            self._arrivals[index] += waits
        return waits

    def _queue(
        self, stream: CopyStream, segments: list[Segment], tensors: list[torch.Tensor]
    ) -> Wait:
        # A GPU first copies any other tensor's range into memory of that size.
        ranges = joined(segments, lambda slot: raw.is_dense(tensors[slot]))
        return stream.queue(
            partial(begin_copy, self._buffer.view(offset, size), tensors[slot], start)
            for slot, start, size, offset in ranges
        )

    def _has_room(self, index: int) -> bool:
        return self._written >= self.schedule.waits_for[index]

    def _is_filled(self, end: int) -> bool:
        return not self._unfilled or self._unfilled[0] >= end

    def _is_ready(self, index: int) -> bool:
        return self._has_room(index) and self._is_filled(index + 1)

    def _hold_training(self) -> None:
        for stream in self._streams:
            stream.hold_training()

    def _cut_short(self, error: BaseException) -> None:
        self._fail(SaveError(f"The copy of the state was cut short by {error!r}."))

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()
